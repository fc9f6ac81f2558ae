"""Runs the paper's command once, and times its phases by the files that it creates."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lgffn_jax.system.cache import get_cache_root
from tools.benchmark.profiling import CommandProfile, profile_command

DOWNLOAD_PHASE = "download"
EXTRACTION_PHASE = "extraction"


def get_phase_markers(workdir: Path) -> dict[str, Path]:
    """Returns, for each phase in order, the path whose existence shows that it has started."""
    download_directory = get_cache_root() / "downloads"
    return {
        DOWNLOAD_PHASE: download_directory / "GasHisSDB.rar.partial",
        EXTRACTION_PHASE: download_directory / "GasHisSDB.rar",
        "listing, decoding and split": download_directory / "gashissdb-160",
        "compiling, epoch and validation": workdir / "split.csv",
        "test": workdir / "history.csv",
        "report": workdir / "test/predictions.csv",
    }


def has_extracted_images(image_count: int) -> bool:
    """Returns whether an unfinished extraction has written `image_count` Abnormal images."""
    directory = get_cache_root() / "downloads/gashissdb-160.partial/Abnormal"
    return os.path.exists(directory / f"Abnormal-{image_count:05}.png")


@dataclasses.dataclass
class RunAttempt:
    """One execution of the command, which finished or was killed."""

    title: str
    profile: CommandProfile
    phase_start_seconds: dict[str, float]

    def iter_phase_timings(self) -> Iterator[tuple[str, float, float]]:
        """Yields each phase's name, and its duration and longest output gap in seconds.

        The first phase may have started in an earlier attempt.
        """
        end_seconds = [*list(self.phase_start_seconds.values())[1:], self.profile.wall_seconds]
        for (phase, start), end in zip(self.phase_start_seconds.items(), end_seconds, strict=True):
            if end > start:
                yield phase, end - start, self.profile.compute_max_output_gap(start, end)

    @property
    def last_phase(self) -> str:
        """The phase in which the attempt ended."""
        return list(self.phase_start_seconds)[-1]


def run_attempt(
    title: str, argv: Sequence[object], workdir: Path, should_kill: Callable[[], bool]
) -> RunAttempt:
    """Runs `python ARGV` until it exits or `should_kill()` is true, and records its phases.

    If an earlier attempt started this attempt's first phase, that phase includes Python's startup.
    """
    print(f"\n{title}:", flush=True)
    markers = get_phase_markers(workdir)
    previous_phases = [phase for phase, path in markers.items() if path.exists()]
    first_phase = previous_phases[-1] if previous_phases else "startup"
    phase_start_seconds = {first_phase: 0.0}

    def poll_phases(seconds: float) -> bool:
        """Records newly started phases at `seconds`, and returns whether to kill the command."""
        # Evaluated before the markers, so that the phase in which the kill occurs is recorded.
        is_kill_due = should_kill()
        for phase, path in markers.items():
            if phase not in previous_phases and path.exists():
                phase_start_seconds.setdefault(phase, seconds)
        return is_kill_due

    profile = profile_command(*argv, should_kill=poll_phases, echo_output=True)
    return RunAttempt(title, profile, phase_start_seconds)
