"""Tests the detection of data leakage: shared patients and near-duplicates that inflate metrics."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from lgffn_jax.config import apply_overrides, load_config
from lgffn_jax.workflows.training import dataset
from lgffn_jax.workflows.training.run_config import DataConfig
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics, write_csv_rows
from tests.support.images import make_patch, save_image

IMAGE_SIZE_FLAG = "--config.data.image_size=32"
NO_PAPER_SPLIT_FLAG = "--config.data.paper_split=false"
SOURCE_IMAGE_COUNT = 30


def write_cohort(directory, seed, patient_ids, patches_per_patient=4):
    """Writes patches of alternating classes for each patient, and returns the manifest's path."""
    rows = []
    row_patient_ids = np.repeat(patient_ids, patches_per_patient)
    for patch_seed, patient_id in enumerate(row_patient_ids, start=seed + 1):
        path = save_image(directory / f"{patient_id}_{patch_seed}.png", make_patch(patch_seed))
        label = ("Normal", "Abnormal")[patch_seed % 2]
        rows.append({"path": path, "label": label, "Patient No": patient_id})
    return write_csv_rows(directory / "cohort.csv", rows)


def run_evaluation(data_path, model, output_directory, *flags):
    return run_cli("evaluate", data_path, "--model", model, "--out", output_directory, *flags)


def read_groups(predictions_path):
    return {row["group"] for row in read_csv_rows(predictions_path)}


@pytest.fixture(scope="module")
def cohort_run(build_once):
    """The directory of a run on the patients Patient0x to Patient9x. Read-only."""

    def train_on_cohort(directory):
        manifest_path = write_cohort(directory, 0, [f"Patient{index}x" for index in range(10)])
        run_training(manifest_path, directory / "run").assert_success()

    return build_once("leakage_cohort", train_on_cohort) / "run"


@pytest.mark.slow
def test_new_patches_of_training_patients_are_excluded_from_testing(tmp_path, cohort_run):
    patient_ids = [f"Patient{index}x" for index in range(12)]
    manifest_path = write_cohort(tmp_path, 500, patient_ids, patches_per_patient=2)
    output_directory = tmp_path / "evaluation"
    stdout = run_evaluation(manifest_path, cohort_run, output_directory).assert_success()
    test_patients = read_groups(cohort_run / "test/predictions.csv")
    evaluated_patients = read_groups(output_directory / "predictions.csv")
    assert evaluated_patients == test_patients | {"Patient10x", "Patient11x"}
    metrics = read_json(output_directory / "metrics.json")
    assert metrics["left_out_by_patient"] == 24 - 2 * len(evaluated_patients)
    assert "--keep-same-ids" in stdout

    result = run_evaluation(manifest_path, cohort_run, output_directory, "--keep-same-ids")
    stdout = result.assert_success()
    assert "Kept" in stdout
    assert "coincidence" in stdout
    assert read_json(output_directory / "metrics.json")["count"] == 24

    workdir = tmp_path / "finetuned"
    flags = f"--config.model.pretrained={cohort_run}", "--config.data.folds=2"
    run_training(manifest_path, workdir, *flags).assert_success()
    assert read_groups(workdir / "test/predictions.csv") <= evaluated_patients


@pytest.mark.slow
def test_model_directory_has_no_patient_ids_and_warns_outside_its_run(tmp_path, cohort_run):
    assert not any(b"atient0x" in path.read_bytes() for path in (cohort_run / "model").iterdir())
    model_directory = shutil.copytree(cohort_run / "model", tmp_path / "model_copy")
    manifest_path = write_cohort(tmp_path, 500, ["Patient0x"])
    stdout = run_evaluation(manifest_path, model_directory, tmp_path / "out").assert_success()
    assert "outside its run" in stdout
    assert "outside its run" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_calibration_patients_are_excluded_from_evaluation(tmp_path, cohort_run):
    workdir = shutil.copytree(cohort_run, tmp_path / "run")
    calibration_manifest = write_cohort(tmp_path / "a", 500, ["SiteP"], patches_per_patient=20)
    run_cli("calibrate", calibration_manifest, "--model", workdir).assert_success()
    assert not any(b"SiteP" in path.read_bytes() for path in (workdir / "model").iterdir())
    evaluation_manifest = write_cohort(tmp_path / "b", 600, ["sitep"])
    result = run_evaluation(evaluation_manifest, workdir, tmp_path / "out")
    result.assert_user_error("patients", "--keep-same-ids")


@pytest.fixture(scope="module")
def near_duplicate_directory(build_once):
    """15 JPEGs per class, each with a rotated and shifted near-duplicate. Read-only."""

    def write_near_duplicates(directory):
        for seed in range(SOURCE_IMAGE_COUNT):
            source_image = Image.fromarray(make_patch(seed, 200))
            class_directory = directory / "GasHisSDB/160" / ("Normal", "Abnormal")[seed % 2]
            for angle, offset in ((0, 36), (11 * seed + 7, 40)):
                crop_box = offset, offset, offset + 128, offset + 128
                patch = source_image.rotate(angle, Image.BICUBIC).crop(crop_box)
                save_image(class_directory / f"{seed}-{angle}.jpg", patch)

    return build_once("leakage_near_duplicates", write_near_duplicates) / "GasHisSDB/160"


def get_source_image_id(row):
    return row["path"].rpartition("/")[2].partition("-")[0]


def count_cross_split_pairs(split_rows):
    """Counts the near-duplicate pairs whose two images are in different splits."""
    source_splits = {(get_source_image_id(row), row["split"]) for row in split_rows}
    return len(source_splits) - SOURCE_IMAGE_COUNT


def test_near_duplicates_share_a_split_except_in_the_paper_split(near_duplicate_directory):
    def compute_split_rows(config_name, overrides):
        overrides = {"data.path": near_duplicate_directory, **overrides}
        data_config = DataConfig(**apply_overrides(load_config(config_name), overrides).data)
        return dataset.load_patch_dataset(data_config, 32).rows.to_dict("records")

    assert count_cross_split_pairs(compute_split_rows("finetune", {})) == 0
    assert count_cross_split_pairs(compute_split_rows("finetune", {"data.folds": 3})) == 0
    paper_rows = compute_split_rows("paper", {})
    flagged_count = sum(row["copy_crosses"] for row in paper_rows)
    assert flagged_count == 2 * count_cross_split_pairs(paper_rows) > 0


@pytest.mark.slow
def test_duplicate_group_is_one_cluster_and_is_reported_if_it_crosses_predefined_splits(
    tmp_path, near_duplicate_directory
):
    workdir = tmp_path / "run"
    flags = IMAGE_SIZE_FLAG, NO_PAPER_SPLIT_FLAG
    run_training(near_duplicate_directory, workdir, *flags).assert_success()
    metrics = read_test_metrics(workdir)
    assert (metrics["count"], metrics["units"]) == (12, 6)

    split_rows = read_csv_rows(workdir / "split.csv")
    first_train_row = next(row for row in split_rows if row["split"] == "train")
    first_train_row["split"] = "test"
    manifest_path = write_csv_rows(tmp_path / "predefined.csv", split_rows)
    stdout = run_training(manifest_path, tmp_path / "leaky_run", IMAGE_SIZE_FLAG).assert_success()
    assert "1 test images are duplicates" in stdout
    run_cli("inspect", manifest_path, "--out", tmp_path / "out").assert_success()
    assert read_json(tmp_path / "out/inspection.json")["sets_crossing_splits"] == 1
    duplicate_rows = read_csv_rows(tmp_path / "out/near_copies.csv")
    assert len(duplicate_rows) == 60
    assert len({(get_source_image_id(row), row["set"]) for row in duplicate_rows}) == 30


@pytest.mark.slow
def test_run_that_predates_near_duplicate_detection_resumes_with_its_stored_split(
    tmp_path, near_duplicate_directory, monkeypatch
):
    arguments = near_duplicate_directory, tmp_path, IMAGE_SIZE_FLAG, NO_PAPER_SPLIT_FLAG
    with monkeypatch.context() as old_release:
        old_release.setattr(dataset, "find_duplicate_groups", lambda paths: np.arange(len(paths)))
        run_training(*arguments).assert_success()
    split_rows = read_csv_rows(tmp_path / "split.csv")
    run_record = read_json(tmp_path / "config.json")
    del run_record["split_rule"]
    (tmp_path / "config.json").write_text(json.dumps(run_record))

    stdout = run_training(*arguments, epochs=2).assert_success()
    assert "Resuming" in stdout
    assert dataset.RESTORED_SPLIT_NOTE in stdout
    assert re.search("another split.*leakage", stdout)
    assert read_csv_rows(tmp_path / "split.csv") == split_rows
    assert count_cross_split_pairs(split_rows) > 0
