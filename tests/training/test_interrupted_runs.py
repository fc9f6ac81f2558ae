"""Resuming after SIGKILL, other signals, a full disk or a move, and rejecting invalid resumes."""

import random
import resource
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import pytest

import lgffn_jax
from lgffn_jax.system.atomic_io import lock_output
from lgffn_jax.training.steps import StepFunctions
from tests.support.cli import (
    build_train_argv,
    run_cli,
    run_in_subprocess,
    run_training,
    start_cli_process,
    wait_until,
)
from tests.support.files import read_csv_rows, read_json, read_run_results
from tests.support.images import make_patch, save_image, write_patch_dataset

CHECKPOINTS_PER_EPOCH = 13
"""One for each of the 12 training steps on `patch_directory`, and one after validation."""
FINAL_CHECKPOINT = 6 * CHECKPOINTS_PER_EPOCH


def get_latest_checkpoint(run_directory):
    names = (path.name for path in run_directory.glob("checkpoints/*"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def has_incomplete_checkpoint(run_directory):
    return any(run_directory.glob("checkpoints/*tmp*"))


def test_resume_after_ten_sigkills_matches_uninterrupted_run(
    tmp_path, patch_directory, trained_run
):
    argv = build_train_argv(patch_directory, tmp_path, "--config.train.save_minutes=0", epochs=6)
    rng = random.Random(0)
    resumed_checkpoints = []
    interrupted_save_count = 0
    for kill_index in range(10):
        # The first nine kills are spread over training, and the last is during the test phase.
        if kill_index < 9:
            target = max(get_latest_checkpoint(tmp_path) + 1, 7 * kill_index + rng.randrange(4))
        else:
            target = FINAL_CHECKPOINT
        with start_cli_process(argv) as process:
            wait_until(lambda target=target: get_latest_checkpoint(tmp_path) >= target, process)
            if kill_index % 3 == 1:
                wait_until(lambda: has_incomplete_checkpoint(tmp_path), process)
            else:
                time.sleep(rng.uniform(0, 0.15))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        if has_incomplete_checkpoint(tmp_path):
            interrupted_save_count += 1
        resumed_checkpoints.append(get_latest_checkpoint(tmp_path))
    assert interrupted_save_count >= 2
    # At least one resume must start in the middle of an epoch.
    assert any(checkpoint % CHECKPOINTS_PER_EPOCH for checkpoint in resumed_checkpoints)
    run_cli(*argv).assert_success()
    assert read_run_results(tmp_path) == read_run_results(trained_run)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"]
)
def test_signal_saves_checkpoint_and_resume_matches_uninterrupted_run(
    tmp_path, patch_directory, trained_run, signal_number
):
    with start_cli_process(build_train_argv(patch_directory, tmp_path, epochs=6)) as process:
        wait_until((tmp_path / "history.csv").exists, process)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_number
    assert "saved" in stderr
    assert "same command resumes" in stderr
    assert "Traceback" not in stderr
    assert "Resuming" in run_training(patch_directory, tmp_path, epochs=6).assert_success()
    assert read_run_results(tmp_path) == read_run_results(trained_run)


@pytest.fixture(scope="module")
def one_epoch_run(build_once, patch_directory):
    """The run directory of a run like `trained_run`, but of one epoch. Read-only."""
    return build_once(
        "one_epoch_run", lambda path: run_training(patch_directory, path).assert_success()
    )


@pytest.mark.parametrize(
    "max_file_bytes", [20_000, 150_000], ids=["model_write_fails", "checkpoint_write_fails"]
)
def test_full_disk_is_reported_and_preserves_model_and_checkpoint(
    tmp_path, patch_directory, one_epoch_run, trained_run, max_file_bytes
):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    run_directory = shutil.copytree(one_epoch_run, tmp_path / "run")
    argv = build_train_argv(patch_directory, run_directory, epochs=6)
    result = run_in_subprocess(argv, preexec_fn=limit_file_size)
    assert result.exit_code == 2, result
    assert "File too large" in result.stderr
    assert len(result.stderr.splitlines()) <= 2, result.stderr
    assert get_latest_checkpoint(run_directory) >= get_latest_checkpoint(one_epoch_run)
    assert lgffn_jax.load(run_directory).predict(make_patch()[None]).shape == (1, 2)
    run_cli(*argv).assert_success()
    assert read_run_results(run_directory) == read_run_results(trained_run)


def test_resume_rejects_changed_config_or_data_and_reports_the_difference(
    tmp_path, patch_directory, trained_run
):
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    data_directory = shutil.copytree(patch_directory, tmp_path / "data")

    def resume_training(*flags, epochs=6):
        return run_training(data_directory, run_directory, *flags, epochs=epochs)

    resume_training("--config.seed=1").assert_user_error("seed was 0, now 1")
    resume_training("--config.train.learning_rate=0.1").assert_user_error("was 0.001, now 0.1")
    resume_training(epochs=5).assert_user_error("train.epochs was 6, now 5")
    assert "finished already" in resume_training().assert_success()
    save_image(data_directory / "Normal/synthetic-00000.png", make_patch())
    resume_training().assert_user_error("images, labels or split differ")
    assert read_run_results(run_directory) == read_run_results(trained_run)


def test_training_does_not_overwrite_user_files_in_workdir(tmp_path, patch_directory):
    (tmp_path / "split.csv").write_text("user content")
    run_training(patch_directory, tmp_path).assert_user_error("isn't a run directory", "split.csv")
    assert (tmp_path / "split.csv").read_text() == "user content"


def test_training_rejects_locked_workdir(tmp_path, patch_directory):
    with lock_output(tmp_path, "--workdir"):
        result = run_in_subprocess(build_train_argv(patch_directory, tmp_path))
    result.assert_user_error("Another run is using")


def test_run_with_relative_paths_resumes_with_more_epochs_after_move(
    tmp_path, monkeypatch, trained_run
):
    original_directory = tmp_path / "original"
    write_patch_dataset(original_directory / "data", 40)
    monkeypatch.chdir(original_directory)
    run_training("data", "run", epochs=2).assert_success()
    moved_directory = original_directory.rename(tmp_path / "moved")
    monkeypatch.chdir(moved_directory)
    assert "Resuming at step 24" in run_training("data", "run", epochs=6).assert_success()
    actual = read_run_results(moved_directory / "run")
    expected = read_run_results(trained_run)
    assert actual["weights"] == expected["weights"]
    assert actual["history"] == expected["history"]


@pytest.mark.slow
def test_nan_loss_stops_training_and_retains_best_model(tmp_path, patch_directory, monkeypatch):
    original_train_step = StepFunctions._train_step

    def train_step_with_nan_in_epoch_3(self, state, batch):
        offset = jnp.where(state.step == 30, jnp.nan, 0)
        parameters = jax.tree.map(lambda x: x + offset, state.parameters)
        return original_train_step(self, state._replace(parameters=parameters), batch)

    monkeypatch.setattr(StepFunctions, "_train_step", train_step_with_nan_in_epoch_3)
    result = run_training(patch_directory, tmp_path, epochs=6)
    assert result.exit_code == 2
    for phrase in ("NaN", "epoch 3", "is kept"):
        assert phrase in result.stderr
    losses = [float(row["val_loss"]) for row in read_csv_rows(tmp_path / "history.csv")]
    best_epoch = 1 + losses.index(min(losses))
    assert read_json(tmp_path / "model/model.json")["training"]["epoch"] == best_epoch
    assert lgffn_jax.load(tmp_path).predict(make_patch()[None]).sum() == pytest.approx(1)
