"""Tests the dataset audit of `lgffn inspect`."""

import numpy as np

from lgffn_jax.imaging.decoding import decode_image
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows, read_json
from tests.support.images import IMAGE_SIZE, make_patch, save_image, write_patch_dataset


def test_inspect_reports_duplicates_leakage_and_blank_oversized_and_corrupt_images(tmp_path):
    data_directory = tmp_path / "data"
    write_patch_dataset(data_directory / "train", 6)
    write_patch_dataset(data_directory / "test", 3, seed=1)
    rotated_image = np.rot90(decode_image(data_directory / "train/Normal/synthetic-00000.png"))
    flipped_image = decode_image(data_directory / "train/Normal/synthetic-00001.png")[::-1]
    blank_image = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), 240, np.uint8)
    save_image(data_directory / "test/Normal/rotated-00100.bmp", rotated_image.copy())
    save_image(data_directory / "train/Abnormal/flipped-00101.png", flipped_image.copy())
    save_image(data_directory / "train/Normal/blank-00102.png", blank_image)
    save_image(data_directory / "train/Abnormal/large-00103.png", make_patch(image_size=100))
    (data_directory / "train/Abnormal/corrupt-00104.png").touch()

    result = run_cli("inspect", data_directory, "--group-pattern", r"\d+", "--out", tmp_path)
    stdout = result.assert_success()
    summary = read_json(tmp_path / "inspection.json")
    assert summary["classes"] == {"Abnormal": 12, "Normal": 11}
    assert summary["splits"] == {"test": 7, "train": 16}
    assert summary["blank_share"] == {"Abnormal": 0, "Normal": 1 / 11}
    assert list(summary["unreadable"].values()) == ["an empty file"]
    assert summary["duplicate_sets"] == 2
    assert summary["sets_crossing_splits"] == 1
    assert summary["sets_with_two_labels"] == 1
    assert summary["groups_crossing_splits"] == ["00000", "00001", "00002"]
    assert len(read_csv_rows(tmp_path / "duplicates.csv")) == 4
    report_html = (tmp_path / "inspection.html").read_text()
    findings = "corrupt-00104.png", "100 x 100", "BMP", "conflicting labels", "most common size"
    for finding in findings:
        assert finding in stdout
        assert finding in report_html
    assert report_html.count("<img") == 22 + 4  # Each readable image, and each duplicate again.


def test_inspect_handles_clean_and_entirely_unreadable_datasets(tmp_path, patch_directory):
    stdout = run_cli("inspect", patch_directory, "--out", tmp_path / "out").assert_success()
    assert "No unreadable files" in stdout

    (tmp_path / "data/a").mkdir(parents=True)
    (tmp_path / "data/a/x.png").touch()
    stdout = run_cli("inspect", tmp_path / "data", "--out", tmp_path / "out").assert_success()
    assert "Unreadable files: 1" in stdout
