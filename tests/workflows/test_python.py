"""Tests the public Python API and the example notebook."""

import inspect
import re
import sys

import nbclient
import nbformat
import pandas as pd
import pytest

import lgffn_jax
from tests.support.cli import run_cli, run_in_subprocess
from tests.support.files import read_json, read_run_results
from tests.support.images import write_patch_dataset

# These equal the flags that `trained_run` is trained with.
TINY_RUN_OVERRIDES = {"model.widths": (8,), "train.batch_size": 4, "train.learning_rate": 1e-3}
PUBLIC_FUNCTION_NAMES = [name for name in lgffn_jax.__all__ if name != "UserError"]


def build_manifest_dataframe(directory):
    """Lists the images of class directories, in the reverse of the order of file discovery."""
    paths = sorted(directory.glob("*/*.png"), reverse=True)
    return pd.DataFrame({"Path": paths, "label": [path.parent.name for path in paths]})


def parse_docstring_sections(function):
    """Returns the indented body of each Google-style section of a docstring, keyed by title."""
    docstring = inspect.getdoc(function) or ""
    return dict(re.findall(r"^(\w+):\n((?: {4}.+\n?)+)", docstring, re.MULTILINE))


@pytest.mark.parametrize("function_name", PUBLIC_FUNCTION_NAMES)
def test_public_function_documents_its_args_returns_and_raises(function_name):
    function = getattr(lgffn_jax, function_name)
    signature = inspect.signature(function)
    sections = parse_docstring_sections(function)
    assert "Args" in sections
    documented_parameters = re.findall(r"^ {4}\*{0,2}(\w+):\s+\S", sections["Args"], re.MULTILINE)
    assert sorted(documented_parameters) == sorted(signature.parameters)
    assert "Raises" in sections
    if signature.return_annotation is not None:
        assert "Returns" in sections


def test_training_on_a_dataframe_matches_the_command(tmp_path, patch_directory, trained_run):
    manifest = build_manifest_dataframe(patch_directory)
    result = lgffn_jax.train("paper", manifest, tmp_path, TINY_RUN_OVERRIDES | {"train.epochs": 6})
    assert read_run_results(tmp_path) == read_run_results(trained_run)
    assert result.metrics == read_json(tmp_path / "test/metrics.json")
    assert list(result.history["epoch"]) == [1, 2, 3, 4, 5, 6]


def test_evaluate_and_inspect_return_command_results_without_writing_files(
    tmp_path, trained_run, monkeypatch
):
    data_directory = write_patch_dataset(tmp_path / "data", 6, seed=7)
    argv = "evaluate", data_directory, "--model", trained_run, "--out", tmp_path / "out"
    run_cli(*argv).assert_success()
    expected_predictions = pd.read_csv(tmp_path / "out/predictions.csv")
    expected_metrics = read_json(tmp_path / "out/metrics.json")
    model = lgffn_jax.load(trained_run)
    monkeypatch.chdir(data_directory)
    original_paths = set(tmp_path.rglob("*"))
    relative_manifest = build_manifest_dataframe(data_directory.relative_to(data_directory))
    for data_source in (data_directory, relative_manifest):
        result = lgffn_jax.evaluate(model, data_source)
        pd.testing.assert_frame_equal(result.predictions, expected_predictions, check_dtype=False)
        assert result.metrics["roc_auc"] == expected_metrics["roc_auc"]
        assert lgffn_jax.inspect(data_source).summary["classes"] == {"Abnormal": 6, "Normal": 6}
    assert set(tmp_path.rglob("*")) == original_paths
    assert (model.predict(relative_manifest)[::-1] == model.predict(data_directory)).all()


def test_dataframe_cells_are_read_as_strings_and_errors_name_the_row(patch_directory):
    manifest = build_manifest_dataframe(patch_directory)[:4].assign(
        label=[0, 1, 1, 0], patient=[7.0, 7.0, 8.0, 9.0]
    )
    assert lgffn_jax.inspect(manifest).summary["groups"] == {"7": 2, "8": 1, "9": 1}
    with pytest.raises(lgffn_jax.UserError, match=r"DataFrame.*row 2\b.*no label"):
        lgffn_jax.inspect(manifest.assign(label=[0, 1, None, 0]))


def test_invalid_arguments_raise_user_error_instead_of_exiting(
    tmp_path, trained_run, patch_directory
):
    (tmp_path / "file").touch()
    for invalid_call in (
        lambda: lgffn_jax.train("paper", patch_directory, tmp_path, {"train.epoch": 1}),
        lambda: lgffn_jax.evaluate(tmp_path, patch_directory),
        lambda: lgffn_jax.evaluate(trained_run, [7]),
        lambda: lgffn_jax.inspect(patch_directory, tmp_path / "file/child"),
        lambda: lgffn_jax.score_slide(trained_run, tmp_path / "file", model_mpp=0.5),
        lambda: lgffn_jax.calibrate(trained_run, sensitivity=95),
    ):
        with pytest.raises(lgffn_jax.UserError):
            invalid_call()


@pytest.mark.slow
def test_library_imports_lazily_and_does_not_change_process_state(tmp_path, patch_directory):
    script = f"""
import logging, signal, sys
import lgffn_jax
from lgffn_jax.system import allocator

assert not {{"jax", "numpy", "pandas"}} & set(sys.modules)
import jax

def get_process_state():
    signal_handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    log_handlers = list(logging.getLogger("jax").handlers)
    return signal_handlers, dict(jax.config.values), log_handlers, allocator._tuned_libc

initial_state = get_process_state()
lgffn_jax.train("paper", sys.argv[1], sys.argv[2], {TINY_RUN_OVERRIDES | {"train.epochs": 1}})
assert get_process_state() == initial_state
assert "tensorflow_datasets" not in sys.modules
"""
    run_in_subprocess(["-c", script, patch_directory, tmp_path], [sys.executable]).assert_success()


@pytest.mark.slow
def test_example_notebook_runs_and_displays_its_results(request, tmp_path, monkeypatch):
    notebook = nbformat.read(request.config.rootpath / "docs/example.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    nbclient.execute(notebook, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    mime_bundles = [output.data for output in outputs if output.output_type == "execute_result"]
    assert sum("<iframe" in bundle.get("text/html", "") for bundle in mime_bundles) == 2
    assert sum("image/png" in bundle for bundle in mime_bundles) == 2
    stream_text = "".join(output.text for output in outputs if output.output_type == "stream")
    assert "Epoch 4/4" in stream_text
    assert "\x1b" not in stream_text  # No ANSI escape sequences.
