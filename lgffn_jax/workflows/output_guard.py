"""Guards all outputs, so that a command replaces or deletes only files that it wrote itself.

A hidden log records each file as it is written through `write_atomically`. A file that is not in
the log, or that has changed since, belongs to the user.
"""

import contextlib
import functools
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from lgffn_jax.artifacts.metadata import METADATA_FILENAME, MODEL_FILENAMES
from lgffn_jax.artifacts.run_directory import (
    MODEL_DIRECTORY_NAME,
    RUN_ENTRY_NAMES,
    is_run_directory,
)
from lgffn_jax.system.atomic_io import PRE_REPLACE_HOOKS, get_hidden_path, lock_output
from lgffn_jax.system.cache import get_cache_root
from lgffn_jax.system.errors import UserError

OUTPUT_LOG_NAME = "lgffn-outputs"


class OutputGuard:
    """A log of the files that a command wrote to an output, used to decide what it may replace.

    Each line of the log is a JSON array: command, relative path, size, mtime in ns, and checksum.
    """

    def __init__(self, command: str, output_path: Path, flag: str, *, is_file: bool) -> None:
        self._command = command
        self._output_path = output_path
        self._flag = flag
        self._directory = output_path.parent if is_file else output_path
        self._log_path = get_hidden_path(output_path, OUTPUT_LOG_NAME, is_file=is_file)
        self._log_lock = threading.Lock()
        # The cache is not guarded, though it may be inside the output, as with `--out ~`.
        self._cache_directory = get_cache_root()
        self._signatures_by_name: dict[str, list[list]] = {}
        log_lines = self._log_path.read_bytes().splitlines() if self._log_path.is_file() else []
        for line in log_lines:
            with contextlib.suppress(ValueError):  # A killed process may leave a truncated line.
                logged_command, name, *signature = json.loads(line)
                if logged_command == command:
                    self._signatures_by_name.setdefault(name, []).append(signature)

    def validate_overwrite(self, path: Path) -> None:
        """Raises `UserError` unless `path` is absent, empty, or as this command wrote it.

        A path that belongs to a model or a run is always rejected.
        """
        _validate_not_reserved(path, self._flag)
        if not os.path.lexists(path) or self._is_overwritable(path):
            return
        raise UserError(
            f"{self._flag} would overwrite {path}, which `lgffn {self._command}` didn't write, or "
            f"which has been changed since. Choose another {self._flag}, or move that file."
        )

    def remove_output(self, path: Path) -> None:
        """Deletes a stale output, after the same check as for overwriting it."""
        self.validate_overwrite(path)
        path.unlink(missing_ok=True)

    def record_write(self, path: Path, temp_path: Path) -> None:
        """Validates and logs that `temp_path` is about to replace `path`, if `path` is guarded.

        Logging precedes the rename, so that a killed process never leaves an unlogged output.
        """
        if not path.is_relative_to(self._output_path) or path.is_relative_to(self._cache_directory):
            return
        self.validate_overwrite(path)
        stat = temp_path.stat()
        name = str(path.relative_to(self._directory))
        signature = [stat.st_size, stat.st_mtime_ns, _compute_checksum(temp_path)]
        with self._log_lock, self._log_path.open("a") as log_file:
            log_file.write(f"\n{json.dumps([self._command, name, *signature])}")
            self._signatures_by_name.setdefault(name, []).append(signature)

    def _is_overwritable(self, path: Path) -> bool:
        """Returns whether `path` is a regular file that is empty or matches a logged signature."""
        if path.is_symlink() or not path.is_file():
            return False
        stat = path.stat()
        if not stat.st_size:
            return True
        signatures = self._signatures_by_name.get(str(path.relative_to(self._directory)), ())
        return any(
            size == stat.st_size
            and (mtime_ns == stat.st_mtime_ns or checksum == _compute_checksum(path))
            for size, mtime_ns, checksum in signatures
        )


def _compute_checksum(path: Path) -> str:
    """Returns the first 32 hexadecimal digits of a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _validate_not_reserved(path: Path, flag: str) -> None:
    """Raises `UserError` if `path` belongs to a model or a run.

    This includes paths that don't exist yet, such as the test results of an unfinished run.
    """
    real_path = Path(os.path.realpath(path))
    is_model_file = (
        real_path.name in MODEL_FILENAMES and real_path.with_name(METADATA_FILENAME).exists()
    )
    # Inside a run's model directory, only the model's own files are reserved.
    if is_model_file or any(
        entry.name in RUN_ENTRY_NAMES
        and is_run_directory(entry.parent)
        and (entry.name != MODEL_DIRECTORY_NAME or entry == real_path)
        for entry in (real_path, *real_path.parents)
    ):
        raise UserError(f"{path} belongs to a model or a run. Choose another {flag}.")


def validate_outputs(
    command: str,
    output_path: Path,
    output_patterns: Iterable[str] | None = None,
    *,
    input_paths: Iterable[str | Path] = (),
    flag: str = "--out",
) -> OutputGuard:
    """Checks that `command` may write its outputs, and returns a guard for them.

    Args:
        command: The name of the subcommand, such as "slide".
        output_path: The output file or, if `output_patterns` is not None, the output directory.
        output_patterns: Glob patterns of the files that may be written in that directory. Other
            files are guarded too, but are only checked when they are about to be replaced.
        input_paths: The command's input files, which must not be overwritten.
        flag: The flag that supplied `output_path`, for error messages.

    Raises:
        UserError: If an output file is a directory, or an output would overwrite an input, a file
            of a model or a run, or a file that `command` didn't write or that has changed since.
    """
    if output_patterns is None:
        if output_path.is_dir():
            raise UserError(f"{flag} {output_path} is a directory. Choose a file.")
        paths = [output_path]
    else:
        paths = [path for pattern in output_patterns for path in output_path.glob(pattern)]
    existing_paths = {os.path.realpath(path) for path in paths if path.exists()}
    if existing_paths:
        for input_path in input_paths:
            if os.path.realpath(input_path) in existing_paths:
                raise UserError(
                    f"{flag} would overwrite the input {input_path}. Choose another {flag}."
                )
    _validate_not_reserved(output_path, flag)
    guard = OutputGuard(command, output_path, flag, is_file=output_patterns is None)
    for path in paths:
        guard.validate_overwrite(path)
    return guard


@contextlib.contextmanager
def guard_outputs(
    command: str,
    output_path: Path,
    output_patterns: Iterable[str] | None = None,
    *,
    input_paths: Iterable[str | Path] = (),
    flag: str = "--out",
    timeout_seconds: float = 0,
) -> Iterator[OutputGuard]:
    """Validates the outputs, locks them against other commands, and logs each file written.

    Enter it before doing any work. Commands that share an output set `timeout_seconds`, the time
    that each waits for the lock. The other arguments are those of `validate_outputs`.
    """
    validate_patterns = functools.partial(
        validate_outputs, command, output_path, input_paths=input_paths, flag=flag
    )
    # Validate before locking, so that a rejected output doesn't even get a lock file. Another
    # process may be writing a shared output, so its files are only validated under the lock.
    guard = validate_patterns(() if timeout_seconds else output_patterns)
    with lock_output(
        output_path, flag, is_file=output_patterns is None, timeout_seconds=timeout_seconds
    ):
        if timeout_seconds:
            guard = validate_patterns(output_patterns)
        PRE_REPLACE_HOOKS.append(guard.record_write)
        try:
            yield guard
        finally:
            PRE_REPLACE_HOOKS.remove(guard.record_write)
