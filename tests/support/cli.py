"""Runs the `lgffn` command in this process or a subprocess, and captures its output."""

import contextlib
import io
import subprocess
import sys
import time
from typing import NamedTuple

from lgffn_jax.main import main

CLI_COMMAND = [sys.executable, "-m", "lgffn_jax.main"]
USER_ERROR_EXIT_CODE = 2
MAX_UNINDENTED_ERROR_LINES = 2
WAIT_TIMEOUT_SECONDS = 200
POLL_INTERVAL_SECONDS = 0.002


class CommandResult(NamedTuple):
    """The exit code and the captured output of a command."""

    exit_code: int
    stdout: str
    stderr: str

    def assert_success(self):
        """Asserts that the exit code is 0, and returns stdout."""
        assert self.exit_code == 0, self.stdout + self.stderr
        return self.stdout

    def assert_user_error(self, *phrases):
        """Asserts that the command failed with a concise user error before any training epoch.

        Each of `phrases` must be in stderr, which is returned.
        """
        assert self.exit_code == USER_ERROR_EXIT_CODE, self.stdout + self.stderr
        assert "Traceback" not in self.stderr
        assert "Epoch" not in self.stdout
        unindented_lines = [line for line in self.stderr.splitlines() if not line.startswith("  ")]
        assert len(unindented_lines) <= MAX_UNINDENTED_ERROR_LINES
        for phrase in phrases:
            assert str(phrase) in self.stderr, self.stderr
        return self.stderr


def run_cli(*argv):
    """Runs the command in this process, and returns its `CommandResult`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_code = main(list(map(str, argv)))
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_in_subprocess(argv, command=CLI_COMMAND, **subprocess_options):
    """Runs `command` with `argv` in a subprocess, and returns its `CommandResult`."""
    process = subprocess.run(
        [*command, *map(str, argv)], capture_output=True, text=True, **subprocess_options
    )
    return CommandResult(process.returncode, process.stdout, process.stderr)


def build_train_argv(data, workdir, *extra_flags, epochs=1):
    """Builds the arguments that train a narrow LGFFN with the `paper` config.

    If `data` is None, data.path is left unset.
    """
    data_flags = [f"--config.data.path={data}"] if data else []
    return [
        *("--config", "paper"),
        *("--workdir", str(workdir)),
        "--config.model.widths=8",
        *data_flags,
        f"--config.train.epochs={epochs}",
        "--config.train.batch_size=4",
        "--config.train.learning_rate=1e-3",
        *map(str, extra_flags),
    ]


def run_training(data, workdir, *extra_flags, epochs=1):
    """Trains a narrow LGFFN with the `paper` config, in this process."""
    return run_cli(*build_train_argv(data, workdir, *extra_flags, epochs=epochs))


def run_finetuning(data, workdir, *extra_flags):
    """Trains a narrow model for 2 epochs with the `finetune` config, without pretrained weights."""
    return run_cli(
        "--config=finetune",
        *("--workdir", workdir),
        "--config.model.widths=8,16",
        "--config.model.pretrained=None",
        "--config.data.least_image_size=64",
        "--config.train.epochs=2",
        "--config.train.batch_size=8",
        "--config.train.precision=float32",
        f"--config.data.path={data}",
        *extra_flags,
    )


def wait_until(condition, process):
    """Polls until `condition()` is true. Fails on timeout, or if `process` exits first."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, f"timed out after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(POLL_INTERVAL_SECONDS)


def start_cli_process(argv):
    """Starts the command in a subprocess with piped output, and returns its `Popen`."""
    return subprocess.Popen(
        [*CLI_COMMAND, *argv], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
