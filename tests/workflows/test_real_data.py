"""Tests on real tissue: pcam/ and kather/ in LGFFN_TEST_DATA (see docs/development.md)."""

import collections
import hashlib

import pytest

from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics


@pytest.fixture(autouse=True)
def shared_cache(monkeypatch, shared_directory):
    """Shares one cache among the xdist workers, so that pcam is searched for duplicates once."""
    monkeypatch.setenv("LGFFN_CACHE", str(shared_directory / "real_data_cache"))


def test_inspect_finds_the_duplicate_pcam_patches(tmp_path, real_data):
    image_paths = (real_data / "pcam").rglob("*.jpg")
    digests = {str(path): hashlib.sha256(path.read_bytes()).digest() for path in image_paths}
    digest_counts = collections.Counter(digests.values())
    expected_paths = {path for path, digest in digests.items() if digest_counts[digest] > 1}
    run_cli("inspect", real_data / "pcam", "--out", tmp_path).assert_success()
    assert expected_paths
    assert {row["path"] for row in read_csv_rows(tmp_path / "duplicates.csv")} == expected_paths


def test_narrow_network_learns_pcam_and_predict_agrees_with_its_test(tmp_path, real_data):
    flags = (
        "--config.data.image_size=32",
        "--config.train.batch_size=32",
        "--config.model.widths=16",
    )
    run_training(real_data / "pcam", tmp_path, *flags, epochs=2).assert_success()
    metrics = read_test_metrics(tmp_path)
    assert (metrics["count"], metrics["positive_class"]) == (2000, "tumor")
    assert metrics["roc_auc"] > 0.75
    assert metrics["unfamiliar_share"] <= 0.03

    # `predict` defaults to the fastest safe precision, whereas the run was tested in float32.
    output_path = tmp_path / "auto_precision.csv"
    argv = "predict", real_data / "pcam/test", "--model", tmp_path, "--out", output_path
    run_cli(*argv).assert_success()
    actual_rows = read_csv_rows(output_path)
    expected_rows = read_csv_rows(tmp_path / "test/predictions.csv")
    agreement_count = sum(
        actual["prediction"] == expected["prediction"]
        for actual, expected in zip(actual_rows, expected_rows, strict=True)
    )
    assert agreement_count >= 1990


def test_kather_split_by_slide_reports_classes_missing_from_the_test_split(tmp_path, real_data):
    flags = r"--config.data.group_pattern=CRC-Prim-HE-(\d+)", "--config.data.image_size=32"
    stdout = run_training(real_data / "kather", tmp_path, *flags).assert_success()
    split_rows = read_csv_rows(tmp_path / "split.csv")
    metrics = read_test_metrics(tmp_path)
    assert len({(row["group"], row["split"]) for row in split_rows}) == 10
    assert len(metrics["per_class"]) == 8
    assert len(read_json(tmp_path / "model/model.json")["classes"]) == 8
    test_classes = {row["label"] for row in split_rows if row["split"] == "test"}
    missing_classes = sorted({row["label"] for row in split_rows} - test_classes)
    assert missing_classes
    assert metrics["missing_classes"] == missing_classes
    assert f"test split has no images of {', '.join(missing_classes)}" in stdout
    assert "F1 (macro)" in stdout
    assert metrics["f1"] is not None
