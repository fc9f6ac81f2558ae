"""Multi-device, multi-process and simulated-GPU runs match a run on one CPU device."""

import dataclasses
import os
import shutil
import socket
import sys

import numpy as np
import pytest

import lgffn_jax
from lgffn_jax.artifacts.metadata import Calibration, load_metadata
from tests.support.cli import (
    build_train_argv,
    run_in_subprocess,
    run_training,
    start_cli_process,
    wait_until,
)
from tests.support.files import read_csv_rows, read_json, read_test_metrics
from tests.support.images import make_patch, save_image, write_patch_dataset

pytestmark = pytest.mark.slow

# The batch is the whole training split, so each epoch is one step.
# The learning rate is the paper's. At 100 times that, one ReLU input whose sign changes by rounding
# makes two float32 runs diverge within five steps, on any number of devices.
TRAINING_FLAGS = (
    "--config.model.widths=8,16",
    "--config.train.batch_size=8",
    "--config.train.learning_rate=1e-5",
)


def read_float_column(csv_path, column):
    return np.array([float(row[column]) for row in read_csv_rows(csv_path)])


@pytest.fixture(scope="module")
def uneven_dataset(build_once):
    """Split directories of 8, 11 and 13 patches, so validation and test batches are uneven."""

    def write_dataset(directory):
        for seed, (split, class_size) in enumerate((("train", 4), ("val", 5), ("test", 6))):
            write_patch_dataset(directory / split, class_size, seed)
            if split != "train":
                save_image(directory / split / "Normal/odd.png", make_patch(seed))

    return build_once("uneven_dataset", write_dataset)


@pytest.fixture(scope="module")
def single_device_run(build_once, uneven_dataset):
    """The run directory of the reference run, on one CPU device. Read-only."""

    def train_model(run_directory):
        run_training(uneven_dataset, run_directory, *TRAINING_FLAGS, epochs=5).assert_success()
        losses = read_float_column(run_directory / "history.csv", "train_loss")
        # The loss must fall by far more than the tolerance, so that a wrong update is detected.
        assert losses[0] - losses[-1] > 3e-3

    return build_once("single_device_run", train_model)


def assert_runs_match(actual_run, expected_run):
    for filename, column, row_count in (
        ("history.csv", "train_loss", 5),
        ("history.csv", "val_loss", 5),
        ("test/predictions.csv", "prob_Abnormal", 13),
    ):
        actual = read_float_column(actual_run / filename, column)
        expected = read_float_column(expected_run / filename, column)
        assert len(actual) == len(expected) == row_count
        print(f"{filename}, {column}: max difference {np.abs(actual - expected).max():.1e}")
        assert actual == pytest.approx(expected, abs=1e-4)
    for name in ("accuracy", "roc_auc", "confusion", "count"):
        assert read_test_metrics(actual_run)[name] == read_test_metrics(expected_run)[name]


def test_two_device_run_matches_single_device_run_and_resumes_on_one_device(
    tmp_path, uneven_dataset, single_device_run
):
    argv = build_train_argv(uneven_dataset, tmp_path, *TRAINING_FLAGS, epochs=5)
    run_in_subprocess(argv, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}).assert_success()
    assert read_json(tmp_path / "config.json")["device"] == "2 x cpu"
    assert_runs_match(tmp_path, single_device_run)
    stdout = run_training(uneven_dataset, tmp_path, *TRAINING_FLAGS, epochs=6).assert_success()
    assert "Resuming at step 5" in stdout


def run_in_two_processes(argv, on_start=lambda processes: None):
    """Runs `argv` as two JAX processes, and returns their exit codes and (stdout, stderr)."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    flags = f"--coordinator=127.0.0.1:{free_port}", "--processes=2"
    processes = [start_cli_process([*argv, *flags, f"--process-id={index}"]) for index in range(2)]
    try:
        on_start(processes)
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def test_sigterm_to_one_of_two_processes_saves_and_resume_matches_single_device_run(
    tmp_path, uneven_dataset, single_device_run, monkeypatch
):
    def terminate_second_process(processes):
        wait_until((tmp_path / "history.csv").exists, processes[0])
        processes[1].terminate()

    argv = build_train_argv(uneven_dataset, tmp_path, *TRAINING_FLAGS, epochs=5)
    exit_codes, outputs = run_in_two_processes(argv, terminate_second_process)
    assert exit_codes == [143, 143], outputs
    _, lead_stderr = outputs[0]
    assert "Stopped and saved" in lead_stderr
    assert len(read_csv_rows(tmp_path / "history.csv")) < 5

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    exit_codes, outputs = run_in_two_processes(argv)
    assert exit_codes == [0, 0], outputs
    (lead_stdout, _), (second_stdout, _) = outputs
    assert "Resuming at step" in lead_stdout
    assert "Resuming at step" not in second_stdout
    assert "4 of the 6 devices" in lead_stdout
    # Only the lead process writes a TensorBoard event file, once at each start.
    assert len(list(tmp_path.glob("events.*"))) == 2
    assert_runs_match(tmp_path, single_device_run)


def run_on_three_simulated_gpus(argv):
    command = [sys.executable, "-m", "tests.support.simulated_gpu"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    return run_in_subprocess(argv, command, env=env).assert_success()


def test_gpu_run_trains_in_bfloat16_and_tests_in_float32(
    tmp_path, uneven_dataset, single_device_run
):
    flags = *TRAINING_FLAGS, "--config.train.precision=auto", "--config.train.test_batch_size=2"
    argv = build_train_argv(uneven_dataset, tmp_path, *flags, epochs=5)
    stdout = run_on_three_simulated_gpus(argv)
    assert "in bfloat16 on 2 x cpu, batch 8" in stdout
    assert "2 of the 3 devices" in stdout
    assert read_test_metrics(tmp_path)["engine"] == {"name": "jax", "precision": "float32"}
    for column in ("val_loss", "train_loss"):
        actual = read_float_column(tmp_path / "history.csv", column)
        expected = read_float_column(single_device_run / "history.csv", column)
        np.testing.assert_allclose(actual, expected, rtol=2**-6)  # A few bfloat16 rounding errors.
    # That tolerance would hide five small wrong updates, so compare the decrease in train_loss too.
    assert actual[0] - actual[-1] == pytest.approx(expected[0] - expected[-1], rel=0.25)

    predictions_path = tmp_path / "test/predictions.csv"
    image_paths = [row["path"] for row in read_csv_rows(predictions_path)]
    jax_probabilities = read_float_column(predictions_path, "prob_Abnormal")
    openvino_probabilities = lgffn_jax.load(tmp_path, "float32").predict(image_paths)[:, 1]
    np.testing.assert_allclose(jax_probabilities, openvino_probabilities, atol=1e-5)
    reference_probabilities = read_float_column(
        single_device_run / "test/predictions.csv", "prob_Abnormal"
    )
    np.testing.assert_allclose(openvino_probabilities, reference_probabilities, atol=2**-8)


def test_gpu_prediction_with_tta_rescores_borderline_patch_in_float32(tmp_path, trained_run):
    model_directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    metadata = dataclasses.replace(load_metadata(model_directory), tta_view_count=8)
    metadata.save(model_directory)
    image_paths = [row["path"] for row in read_csv_rows(trained_run / "test/predictions.csv")]
    model = lgffn_jax.load(model_directory, "float32")
    expected_probabilities = model.predict(image_paths)[:, 1]
    expected_embeddings = model.embed(image_paths)
    # This threshold makes the last image, which is in a partial batch, borderline.
    threshold = float(expected_probabilities[-1]) - 1e-4
    dataclasses.replace(metadata, calibration=Calibration(1, threshold)).save(model_directory)

    csv_path = tmp_path / "out.csv"
    npy_path = tmp_path / "out.npy"
    flags = "--batch-size=2", "--out", csv_path, "--embeddings", npy_path
    run_on_three_simulated_gpus(["predict", *image_paths, "--model", model_directory, *flags])
    rows = read_csv_rows(csv_path)
    assert {(row["engine"], row["precision"]) for row in rows} == {("jax", "bfloat16+float32")}
    errors = np.abs(read_float_column(csv_path, "prob_Abnormal") - expected_probabilities)
    assert errors[-1] < 2e-6
    assert 1e-5 < errors.max() < 0.02
    is_abnormal = [row["prediction"] == "Abnormal" for row in rows]
    assert is_abnormal == list(expected_probabilities > threshold)
    np.testing.assert_allclose(np.load(npy_path), expected_embeddings, atol=0.05)
