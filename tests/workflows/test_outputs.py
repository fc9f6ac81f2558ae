"""Tests that a command overwrites or deletes only files that it wrote itself."""

import os
import shutil
from pathlib import Path

import pytest

from lgffn_jax.system.atomic_io import write_atomically, write_bytes
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows.output_guard import guard_outputs
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows
from tests.support.images import write_patch_dataset

STORED_MODEL = Path(__file__).parents[1] / "stored/format_2/run/model"
RESERVED_PATH_ERROR = "belongs to a model or a run"


@pytest.fixture
def run_copy(tmp_path, trained_run):
    """A writable copy of `trained_run`, without its checkpoints."""
    return shutil.copytree(
        trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")
    )


@pytest.fixture
def data_directory(tmp_path):
    return write_patch_dataset(tmp_path / "data", 3, seed=5)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_commands_never_overwrite_input_model_or_run_files(tmp_path, run_copy, data_directory):
    (tmp_path / "link.csv").symlink_to(run_copy / "history.csv")
    user_file = tmp_path / "user.npy"
    user_file.write_text("user content")
    original_files = read_all_files(tmp_path)
    for command, output_path, expected_error in (
        ("predict", run_copy / "model/weights.safetensors", RESERVED_PATH_ERROR),
        ("predict", run_copy / "split.csv", RESERVED_PATH_ERROR),
        ("predict", tmp_path / "link.csv", RESERVED_PATH_ERROR),
        ("predict", run_copy / "model/int8.json", RESERVED_PATH_ERROR),
        ("predict", data_directory / "Normal/synthetic-00000.png", "overwrite the input"),
        ("predict", data_directory, "is a directory"),
        ("evaluate", run_copy / "test", RESERVED_PATH_ERROR),
        ("evaluate", run_copy / "model", RESERVED_PATH_ERROR),
        ("explain", user_file, "is a file"),
    ):
        result = run_cli(command, data_directory, "--model", run_copy, "--out", output_path)
        result.assert_user_error(expected_error)
    result = run_cli("export", "--model", run_copy, "--out", run_copy / "model/int8.onnx")
    result.assert_user_error(RESERVED_PATH_ERROR)
    run_cli("compare", run_copy, "--out", run_copy / "test").assert_user_error(RESERVED_PATH_ERROR)
    assert read_all_files(tmp_path) == original_files

    output_flags = "--out", tmp_path / "predictions.csv", "--embeddings", user_file
    result = run_cli("predict", data_directory, "--model", run_copy, *output_flags)
    result.assert_user_error("--embeddings", user_file.name)
    assert original_files.items() <= read_all_files(tmp_path).items()


@pytest.mark.parametrize(
    ("command", "filename"),
    [
        ("evaluate", "groups.csv"),
        ("evaluate", "figures/roc.pdf"),
        ("inspect", "near_copies.csv"),
        ("explain", "explanations.csv"),
        ("compare", "tests.csv"),
        ("predict", "out.csv"),
        ("export", "out.onnx"),
    ],
)
def test_rerun_overwrites_command_outputs_but_not_user_files(
    tmp_path, trained_run, data_directory, command, filename
):
    input_arguments = {
        "evaluate": [data_directory, "--model", trained_run],
        "inspect": [data_directory],
        "explain": [data_directory, "--model", trained_run],
        "compare": [trained_run],
        "predict": [data_directory, "--model", trained_run],
        "export": ["--model", trained_run],
    }
    output_directory = tmp_path / "out"
    writes_single_file = command in ("predict", "export")
    output_path = output_directory / filename if writes_single_file else output_directory
    argv = command, *input_arguments[command], "--out", output_path
    for _ in range(2):
        run_cli(*argv).assert_success()
    (output_directory / filename).write_text("user content")
    original_files = read_all_files(output_directory)
    run_cli(*argv).assert_user_error(filename, "didn't write")
    assert read_all_files(output_directory) == original_files


def test_concurrent_command_with_the_same_output_is_rejected(tmp_path, data_directory):
    output_path = tmp_path / "predictions.csv"
    with guard_outputs("predict", output_path), write_atomically(output_path) as temp_path:
        temp_path.write_text("path\nfirst\n")
        result = run_cli("predict", data_directory, "--model", STORED_MODEL, "--out", output_path)
        result.assert_user_error("Another run", output_path)
    assert read_csv_rows(output_path) == [{"path": "first"}]


def test_concurrent_atomic_writes_do_not_interleave(tmp_path):
    path = tmp_path / "a"
    with write_atomically(path) as temp_path, temp_path.open("w") as file:
        file.write("first ")
        file.flush()
        write_bytes(path, b"the second writer")
        file.write("writer")
    assert path.read_text() == "first writer"


def test_output_ownership_is_per_command_and_survives_copying(tmp_path):
    output_directory = tmp_path / "out"
    user_file = output_directory / "user_file"
    with guard_outputs("a", output_directory, ["*"]) as guard:
        write_bytes(output_directory / "x", b"output")
        user_file.write_text("user content")  # Appears after the guard's initial validation.
        with pytest.raises(UserError, match=user_file.name):
            guard.remove_output(user_file)
        with pytest.raises(UserError, match=user_file.name):
            write_bytes(user_file, b"output")

    copied_directory = shutil.copytree(output_directory, tmp_path / "copy")
    os.utime(copied_directory / "x", (0, 0))
    with guard_outputs("a", copied_directory, ["x"]):
        write_bytes(copied_directory / "x", b"newer output")
    with (
        pytest.raises(UserError, match="`lgffn b` didn't write"),
        guard_outputs("b", copied_directory, ["x"]),
    ):
        pass
