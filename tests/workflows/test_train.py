"""Tests the outputs of a finished training run, and the commands that use them."""

import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lgffn_jax.data.image_cache import ImageCache
from lgffn_jax.data.sources.factory import load_manifest
from lgffn_jax.metrics.classification import ALL_METRICS
from lgffn_jax.system.cache import get_cache_root
from tests.support.cli import build_train_argv, run_cli, run_in_subprocess, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics
from tests.support.images import write_patch_dataset


def swap_class_directories(directory):
    for old_name, new_name in (("Normal", "temp"), ("Abnormal", "Normal"), ("temp", "Abnormal")):
        (directory / old_name).rename(directory / new_name)


def read_validation_losses(workdir):
    return [float(row["val_loss"]) for row in read_csv_rows(workdir / "history.csv")]


def test_run_directory_has_history_config_split_metadata_figures_and_report(trained_run):
    history = read_csv_rows(trained_run / "history.csv")
    assert (
        ",".join(history[0])
        == "epoch,train_loss,train_accuracy,val_loss,val_accuracy,seconds,images_per_second"
    )
    assert [row["epoch"] for row in history] == list("123456")
    assert float(history[-1]["train_loss"]) < float(history[0]["train_loss"])

    config = read_json(trained_run / "config.json")
    assert (config["train"]["epochs"], config["data"]["image_size"]) == (6, 32)
    assert config["versions"]["jax"]
    assert config["device"] == "1 x cpu"
    assert ",".join(read_csv_rows(trained_run / "split.csv")[0]) == "path,label,group,split"

    metadata = read_json(trained_run / "model/model.json")
    assert (metadata["format_version"], metadata["positive_class"]) == (3, "Abnormal")
    assert (metadata["classes"], metadata["patch_microns"]) == (["Normal", "Abnormal"], None)
    assert str(trained_run.parents[1]) not in (trained_run / "model/model.json").read_text()

    for name in ("accuracy", "loss", "confusion", "roc", "pr", "reliability"):
        assert np.asarray(Image.open(trained_run / f"test/figures/{name}.png")).std() > 10
        assert (trained_run / f"test/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    report_html = (trained_run / "test/report.html").read_text()
    assert read_test_metrics(trained_run)["data"]["fingerprint"] in report_html
    assert report_html.count('src="') == report_html.count('src="data:') >= 6


def test_metrics_match_the_predictions_on_the_test_split(trained_run):
    metrics = read_test_metrics(trained_run)
    prediction_rows = read_csv_rows(trained_run / "test/predictions.csv")
    split_rows = read_csv_rows(trained_run / "split.csv")
    test_paths = [row["path"] for row in split_rows if row["split"] == "test"]
    assert [row["path"] for row in prediction_rows] == test_paths
    assert metrics["count"] == 16
    is_correct = [row["label"] == row["prediction"] for row in prediction_rows]
    assert metrics["accuracy"] == np.mean(is_correct)
    is_positive = [row["label"] == "Abnormal" for row in prediction_rows]
    probabilities = [float(row["prob_Abnormal"]) for row in prediction_rows]
    assert metrics["roc_auc"] == pytest.approx(roc_auc_score(is_positive, probabilities))
    assert set(metrics["intervals"]) == set(ALL_METRICS)
    assert metrics["engine"]["precision"] == "float32"


def test_report_sorts_misclassified_images_by_confidence_across_classes(tmp_path, trained_run):
    data_directory = write_patch_dataset(tmp_path / "data", 8, seed=3)
    swap_class_directories(data_directory)
    for path in list(data_directory.rglob("*.png")):
        path.rename(path.with_name(f"{path.parent.name}-{path.name}"))
    argv = "evaluate", data_directory, "--model", trained_run, "--out", tmp_path / "out"
    run_cli(*argv).assert_success()
    prediction_rows = read_csv_rows(tmp_path / "out/predictions.csv")
    misclassified_rows = [row for row in prediction_rows if row["label"] != row["prediction"]]
    misclassified_rows.sort(key=lambda row: -float(row[f"prob_{row['prediction']}"]))
    expected_filenames = [Path(row["path"]).name for row in misclassified_rows]
    report_html = (tmp_path / "out/report.html").read_text()
    assert re.findall(r'alt="(\S+png)"', report_html) == expected_filenames
    assert re.findall(r'attention for (\S+png)"', report_html)[-2:] == expected_filenames[:2]


def test_tensorboard_events_have_the_expected_tags_and_match_the_history(trained_run):
    events = EventAccumulator(str(trained_run), {"tensors": 0}).Reload()
    step_scalars = "loss", "accuracy", "learning_rate", "gradient_norm", "images_per_second"
    assert set(events.Tags()["tensors"]) >= {
        *(f"train/{name}" for name in step_scalars),
        *(f"epoch/{split}_{name}" for split in ("train", "val") for name in ("loss", "accuracy")),
        *(f"figures/{name}" for name in ("accuracy", "loss", "confusion", "roc", "pr")),
        *("samples/Normal", "samples/Abnormal", "test/roc_auc", "_hparams_/session_start_info"),
    }
    logged_losses = [
        np.frombuffer(event.tensor_proto.tensor_content, np.float32)[0]
        for event in events.Tensors("epoch/val_loss")
    ]
    assert logged_losses == pytest.approx(read_validation_losses(trained_run))


@pytest.mark.slow
def test_epoch_with_lowest_validation_loss_is_saved_and_tested_after_resuming(tmp_path):
    data_directory = tmp_path / "data"
    workdir = tmp_path / "run"
    write_patch_dataset(data_directory / "train", 20)
    # These splits have the training images with swapped labels, so training increases their loss.
    for split in ("val", "test"):
        swap_class_directories(write_patch_dataset(data_directory / split, 20))
    run_training(data_directory, workdir, epochs=4).assert_success()
    stdout = run_training(data_directory, workdir, epochs=6).assert_success()
    assert "duplicates of training" in stdout

    validation_losses = read_validation_losses(workdir)
    saved_epoch = read_json(workdir / "model/model.json")["training"]["epoch"]
    assert saved_epoch == np.argmin(validation_losses) + 1 < 4
    prediction_rows = read_csv_rows(workdir / "test/predictions.csv")
    test_loss = np.mean([-np.log(float(row[f"prob_{row['label']}"])) for row in prediction_rows])
    assert test_loss == pytest.approx(min(validation_losses), abs=1e-5)
    assert len(list((workdir / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_bfloat16_training_prints_no_library_logs(tmp_path, patch_directory):
    argv = build_train_argv(
        patch_directory, tmp_path, "--config.train.precision=bfloat16", epochs=2
    )
    result = run_in_subprocess(argv)
    assert result.assert_success().count("Epoch ") == 2
    assert "ROC AUC" in result.stdout
    assert result.stderr == ""
    assert read_json(tmp_path / "config.json")["precision_used"] == "bfloat16"


def test_evaluate_excludes_training_and_validation_images(tmp_path, patch_directory, trained_run):
    model_directory = shutil.copytree(trained_run / "model", tmp_path / "model_copy")
    argv = "evaluate", patch_directory, "--model", model_directory, "--out", tmp_path / "all"
    assert "Excluded: 64 images" in run_cli(*argv).assert_success()
    expected_rows = read_csv_rows(trained_run / "test/predictions.csv")
    assert read_csv_rows(tmp_path / "all/predictions.csv") == expected_rows

    overlap_directory = tmp_path / "overlap"
    for row in read_csv_rows(trained_run / "split.csv")[:20]:
        if row["split"] != "test":
            (overlap_directory / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(row["path"], overlap_directory / row["label"])
    argv = "evaluate", overlap_directory, "--model", model_directory, "--out", tmp_path / "none"
    run_cli(*argv).assert_user_error("trained or selected")


def test_cache_is_owner_only_and_can_be_listed_and_cleared(tmp_path, monkeypatch, patch_directory):
    monkeypatch.setenv("LGFFN_CACHE", str(tmp_path))
    user_directory = tmp_path / "decoded"  # Has the name of a directory inside the cache.
    user_directory.mkdir()
    ImageCache(load_manifest(str(patch_directory)), None, False, 32)
    (pixels_path,) = get_cache_root().rglob("pixels")
    assert stat.S_IMODE(get_cache_root().stat().st_mode) == 0o700
    assert stat.S_IMODE(pixels_path.stat().st_mode) == 0o600
    assert f"80 images at 32 px from {patch_directory}" in run_cli("cache").assert_success()
    assert str(patch_directory) not in run_cli("cache", "--clear").assert_success()
    assert not pixels_path.exists()
    assert user_directory.exists()
