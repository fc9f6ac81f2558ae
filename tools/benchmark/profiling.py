"""Measures a command's wall time, peak memory and longest gap between output lines."""

import itertools
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

POLL_INTERVAL_SECONDS = 0.01


class CommandProfile(NamedTuple):
    """The measurements and output of a command that has ended."""

    wall_seconds: float
    peak_memory_gigabytes: float
    timestamped_lines: list[tuple[float, str]]
    """Each output line, with the seconds from the start until it was read from the pipe."""
    was_killed: bool

    @property
    def output(self) -> str:
        """The command's stdout and stderr, interleaved."""
        return "".join(line for _, line in self.timestamped_lines)

    def compute_max_output_gap(
        self, start_seconds: float = 0.0, end_seconds: float = math.inf
    ) -> float:
        """Returns the longest time without output, in seconds, that overlaps the interval.

        A gap that extends beyond the interval counts in full.
        """
        timestamps = [0.0, *(seconds for seconds, _ in self.timestamped_lines), self.wall_seconds]
        gaps = (
            gap_end - gap_start
            for gap_start, gap_end in itertools.pairwise(timestamps)
            if gap_end > start_seconds and gap_start < end_seconds
        )
        return max(gaps, default=0.0)


def profile_command(
    *argv: object,
    should_kill: Callable[[float], bool] = lambda _: False,
    echo_output: bool = False,
) -> CommandProfile:
    """Runs and measures `python ARGV`, outside the checkout so that it uses the installed package.

    Args:
        *argv: The interpreter's arguments, each converted with `str`.
        should_kill: Polled with the seconds since the start. True sends SIGKILL to the command.
        echo_output: Whether to print each output line, with its timestamp.

    Raises:
        SystemExit: The command failed, other than by `should_kill`.
    """
    command = [sys.executable, *map(str, argv)]
    start_time = time.perf_counter()
    lines: list[tuple[float, str]] = []

    def read_output(pipe: Iterable[str]) -> None:
        """Appends each line of `pipe` to `lines` with its timestamp, until the pipe closes."""
        for line in pipe:
            seconds = time.perf_counter() - start_time
            lines.append((seconds, line))
            if echo_output:
                print(f"{seconds:7.1f}  {line}", end="", flush=True)

    with (
        tempfile.TemporaryDirectory() as temp_directory,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=temp_directory, text=True
        ) as process,
    ):
        reader_thread = threading.Thread(target=read_output, args=(process.stdout,))
        reader_thread.start()
        was_killed = False
        while True:
            exited_pid, wait_status, usage = os.wait4(process.pid, os.WNOHANG)
            if exited_pid:
                break
            if not was_killed and should_kill(time.perf_counter() - start_time):
                was_killed = True
                os.kill(process.pid, signal.SIGKILL)
            time.sleep(POLL_INTERVAL_SECONDS)
        wall_seconds = time.perf_counter() - start_time
        reader_thread.join()
    profile = CommandProfile(wall_seconds, usage.ru_maxrss * 1024 / 1e9, lines, was_killed)
    if wait_status and not was_killed:
        raise SystemExit(f"{' '.join(command)} failed:\n{profile.output}")
    return profile


def profile_cli(*argv: object) -> CommandProfile:
    """Runs and measures `lgffn ARGV`."""
    return profile_command("-m", "lgffn_jax.main", *argv)
