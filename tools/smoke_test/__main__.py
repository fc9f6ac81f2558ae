"""Runs `lgffn --config paper` for one epoch, on a synthetic archive from a loopback server.

An uninterrupted run stops after writing its split. A second run, from an empty cache, is killed
during the download and during the extraction, and then finishes. Any --config.KEY=VALUE flag is
passed to both.
"""

import argparse
import collections
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from lgffn_jax.data.sources.gashissdb import CLASSES
from lgffn_jax.system.cache import CACHE_ENV_VAR, get_cache_root
from lgffn_jax.system.console import log_message, print_table, show_progress_bar
from lgffn_jax.system.environment import silence_library_logs
from tools.mock_figshare import MockFigshareServer, serve_mock_figshare
from tools.smoke_test.archive import PAPER_SUBSET, write_synthetic_archive
from tools.smoke_test.phases import (
    DOWNLOAD_PHASE,
    EXTRACTION_PHASE,
    RunAttempt,
    has_extracted_images,
    run_attempt,
)
from tools.smoke_test.scaled import scale_image_counts

MAX_OUTPUT_GAP_SECONDS = 5
FULL_SCALE_TEST_COUNTS = {"Normal": 4032, "Abnormal": 2624}
SPLIT_BY_TFDS_SPLIT = {"train": "train", "validation": "val", "test": "test"}

Check = tuple[str, bool]
"""A check's description, and whether it passed."""


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    """Returns the smoke test's arguments, and the config flags to pass to `lgffn`."""
    parser = argparse.ArgumentParser(
        "python -m tools.smoke_test", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "directory", type=Path, help="directory for the archive, which is kept, and temporary files"
    )
    parser.add_argument(
        "--scale", type=float, default=1.0, help="fraction of the real dataset's image counts"
    )
    parser.add_argument("--until-split", action="store_true", help="skip the epoch and the test")
    parser.add_argument("--no-tfds", action="store_true", help="skip the TFDS builder")
    args, config_flags = parser.parse_known_args()
    for flag in config_flags:
        if not (flag.startswith("--config.") and "=" in flag):
            parser.error(f"{flag} is not of the form --config.KEY=VALUE")
    if not 0.01 <= args.scale <= 1:
        parser.error(f"--scale must be from 0.01 to 1, got {args.scale:g}")
    return args, config_flags


def run_smoke_test(
    server: MockFigshareServer,
    temp_directory: Path,
    args: argparse.Namespace,
    config_flags: list[str],
) -> tuple[list[RunAttempt], list[Check]]:
    """Runs the command four times with injected errors, and returns the attempts and the checks."""
    workdir = temp_directory / "run"
    split_path = workdir / "split.csv"
    class_counts = scale_image_counts(args.scale)[PAPER_SUBSET]
    module = ["lgffn_jax.main"] if args.scale == 1 else ["tools.smoke_test.scaled", args.scale]
    argv = ["-m", *module, "--config=paper", "--config.train.epochs=1", *config_flags]
    argv += ["--workdir", workdir]

    server.api_errors = [202, 429]
    server.link_errors = ["cut", 503]
    server.link_lifetime_seconds = 10
    # This is longer than both a link's lifetime and the allowed output gap.
    server.retry_after_seconds = 12
    uninterrupted = run_attempt("Uninterrupted, up to the split", argv, workdir, split_path.exists)
    resumed_after_expiry = server.expired_request_count > 0 and server.range_start_offsets[-1] > 0
    checks = [("The download resumed after its link expired", resumed_after_expiry)]
    expected_data = _read_split_and_fingerprint(workdir)
    shutil.rmtree(get_cache_root())
    shutil.rmtree(workdir)

    server.link_errors = ["cut", "stall"]
    server.retry_after_seconds = 1
    downloading = run_attempt("Killed while downloading", argv, workdir, server.stall_event.is_set)
    server.api_errors = [503]
    server.range_start_offsets = []
    extracting = run_attempt(
        "Killed while extracting",
        argv,
        workdir,
        should_kill=lambda: has_extracted_images(class_counts["Abnormal"] // 2),
    )
    resumed = run_attempt(
        "Resumed", argv, workdir, should_kill=lambda: args.until_split and split_path.exists()
    )
    checks += [
        (
            "An attempt was killed during the download",
            downloading.profile.was_killed and downloading.last_phase == DOWNLOAD_PHASE,
        ),
        (
            "An attempt was killed during the extraction",
            extracting.profile.was_killed and extracting.last_phase == EXTRACTION_PHASE,
        ),
        (
            "The download resumed, and was not repeated",
            len(server.range_start_offsets) == 1 and server.range_start_offsets[0] > 0,
        ),
        (
            "The split and the data fingerprint equal the uninterrupted run's",
            _read_split_and_fingerprint(workdir) == expected_data,
        ),
    ]

    rows = pd.read_csv(split_path)
    test_counts = collections.Counter(rows[rows["split"] == "test"]["label"])
    if args.scale == 1:
        expected_counts = FULL_SCALE_TEST_COUNTS
    else:
        expected_counts = {label: count // 5 for label, count in class_counts.items()}
    checks.append((f"The test split has {expected_counts}", test_counts == expected_counts))
    if not args.until_split:
        checks += _iter_output_checks(workdir, expected_counts)
    if not args.no_tfds:
        is_same_split = _is_tfds_split_equal(workdir, temp_directory)
        checks.append(("The TFDS builder gives the same split", is_same_split))
    return [uninterrupted, downloading, extracting, resumed], checks


def _read_split_and_fingerprint(workdir: Path) -> tuple[bytes, str]:
    """Returns a run's split.csv and the fingerprint of its data."""
    run_record = json.loads((workdir / "config.json").read_bytes())
    return (workdir / "split.csv").read_bytes(), run_record["data_fingerprint"]


def _iter_output_checks(workdir: Path, expected_counts: dict[str, int]) -> Iterator[Check]:
    """Yields the checks of a finished run's test metrics and report."""
    metrics = json.loads((workdir / "test/metrics.json").read_bytes())
    actual_counts = dict(zip(metrics["classes"], map(sum, metrics["confusion"]), strict=True))
    image_count = sum(expected_counts.values())
    yield f"{image_count:,} test images were evaluated", actual_counts == expected_counts
    yield "The report was written", (workdir / "test/report.html").exists()


def _is_tfds_split_equal(workdir: Path, temp_directory: Path) -> bool:
    """Prepares the TFDS dataset, and returns whether its files, labels and splits are the run's."""
    silence_library_logs()
    from lgffn_jax.data.tfds_builder import GasHisSDB, tfds

    split_seed = json.loads((workdir / "config.json").read_bytes())["data"]["split_seed"]
    with show_progress_bar("Preparing the TFDS dataset", None):
        builder = GasHisSDB(None, split_seed=split_seed, data_dir=temp_directory / "tfds")
        builder.download_and_prepare()
        datasets = builder.as_dataset(decoders={"image": tfds.decode.SkipDecoding()})
        tfds_rows = [
            (example["file_name"].decode(), CLASSES[example["label"]], split)
            for tfds_split, split in SPLIT_BY_TFDS_SPLIT.items()
            for example in datasets[tfds_split].as_numpy_iterator()
        ]
    run_rows = [
        (Path(row.path).name, row.label, row.split)
        for row in pd.read_csv(workdir / "split.csv").itertuples()
    ]
    return sorted(tfds_rows) == sorted(run_rows)


def report_results(attempts: list[RunAttempt], checks: list[Check]) -> bool:
    """Prints the timings and the checks, and returns whether all passed.

    It adds a check of each attempt's longest output gap.
    """
    checks = list(checks)
    rows = []
    for attempt in attempts:
        max_gap_seconds = attempt.profile.compute_max_output_gap()
        rows.append(
            (
                attempt.title,
                f"{attempt.profile.wall_seconds:.1f}",
                f"{max_gap_seconds:.1f}",
                f"{attempt.profile.peak_memory_gigabytes:.2f}",
            )
        )
        rows += [
            (f"  {phase}", f"{seconds:.1f}", f"{gap_seconds:.1f}", "")
            for phase, seconds, gap_seconds in attempt.iter_phase_timings()
        ]
        description = f"{attempt.title}: no output gap over {MAX_OUTPUT_GAP_SECONDS} s"
        checks.append((description, max_gap_seconds <= MAX_OUTPUT_GAP_SECONDS))
    print_table(("Synthetic data", "Seconds", "Longest output gap, s", "Peak memory, GB"), rows)
    for description, passed in checks:
        log_message(f"{'ok' if passed else 'FAILED':<6} {description}")
    return all(passed for _, passed in checks)


def main() -> int:
    """Builds the archive if it is missing, runs the smoke test, and returns the exit status."""
    args, config_flags = parse_args()
    directory = args.directory.absolute()
    archive_path = directory / f"synthetic-{args.scale:g}.rar"
    if not archive_path.exists():
        write_synthetic_archive(archive_path, scale_image_counts(args.scale))
    archive_gigabytes = archive_path.stat().st_size / 1e9
    log_message(f"The synthetic archive is {archive_path}, {archive_gigabytes:.2f} GB.")
    with (
        tempfile.TemporaryDirectory(dir=directory) as temp_directory,
        serve_mock_figshare(archive_path) as server,
    ):
        os.environ.update(server.environment)
        os.environ.update({CACHE_ENV_VAR: temp_directory, "PYTHONPATH": os.getcwd()})
        # As in a batch job, the command must flush its own output.
        os.environ.pop("PYTHONUNBUFFERED", None)
        attempts, checks = run_smoke_test(server, Path(temp_directory), args, config_flags)
        return 0 if report_results(attempts, checks) else 1


if __name__ == "__main__":
    sys.exit(main())
