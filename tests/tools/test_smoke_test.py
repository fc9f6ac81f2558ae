"""Tests the components of the smoke test, which is too slow to run in full here."""

import numpy as np

from lgffn_jax.data.sources.gashissdb import read_gashissdb
from lgffn_jax.imaging.decoding import decode_image
from tools.benchmark.profiling import CommandProfile, profile_command
from tools.smoke_test.__main__ import report_results
from tools.smoke_test.archive import BACKGROUND_INTENSITY, write_synthetic_archive
from tools.smoke_test.phases import RunAttempt
from tools.smoke_test.scaled import scale_image_counts


def make_attempt(second_line_seconds):
    """Returns a 10 s attempt with output lines at 1 s and at `second_line_seconds`."""
    profile = CommandProfile(
        wall_seconds=10.0,
        peak_memory_gigabytes=1.0,
        timestamped_lines=[(1.0, "a\n"), (second_line_seconds, "b\n")],
        was_killed=False,
    )
    return RunAttempt("Run", profile, {"download": 0.0, "extraction": 0.5, "test": 6.5})


def test_synthetic_archive_has_distinct_patches_and_separable_classes(tmp_path):
    image_counts = scale_image_counts(0.004)
    archive_path = tmp_path / "a.rar"
    write_synthetic_archive(archive_path, image_counts)
    assert b"__MACOSX\\GasHisSDB\\160\\Normal\\._Normal-00001.png" in archive_path.read_bytes()
    rows = read_gashissdb(archive_path, 160).rows
    assert rows["label"].value_counts().to_dict() == image_counts[160]
    patches = np.stack([decode_image(path) for path in rows["path"]])
    assert len({patch.tobytes() for patch in patches}) == len(rows)
    tissue_fractions = (patches != BACKGROUND_INTENSITY).any(-1).mean((1, 2))
    assert 0.1 < (tissue_fractions < 0.2).mean() < 0.4
    dark_fractions = (patches[..., 0] < 100).mean((1, 2)) / tissue_fractions
    is_abnormal = (rows["label"] == "Abnormal").to_numpy()
    roc_auc = (dark_fractions[is_abnormal, None] > dark_fractions[~is_abnormal]).mean()
    assert roc_auc > 0.9


def test_profile_command_timestamps_output_and_kills_on_request(tmp_path):
    script = (
        "import sys, time; print(1, flush=True); time.sleep(0.5); open(sys.argv[1], 'w')\n"
        "time.sleep(60)"
    )
    marker_path = tmp_path / "marker"
    profile = profile_command("-c", script, marker_path, should_kill=lambda _: marker_path.exists())
    assert profile.was_killed and profile.output == "1\n"
    assert profile.timestamped_lines[0][0] < profile.wall_seconds < 60


def test_phase_timings_count_overlapping_output_gaps_in_full():
    expected = [("download", 0.5, 1), ("extraction", 6, 5.25), ("test", 3.5, 3.75)]
    assert list(make_attempt(6.25).iter_phase_timings()) == expected


def test_smoke_test_fails_on_long_output_gap_or_failed_check():
    assert report_results([make_attempt(6.0)], [("A check", True)])
    assert not report_results([make_attempt(6.25)], [("A check", True)])
    assert not report_results([make_attempt(6.0)], [("A check", False)])
