"""Tests sharing a model: its model card, its privacy, and loading it from the Hugging Face Hub."""

import json
import shutil

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import lgffn_jax
from lgffn_jax.artifacts.hub import resolve_model_directory
from lgffn_jax.artifacts.metadata import load_metadata
from lgffn_jax.data.feature_files import FeatureSpec
from lgffn_jax.reports.model_card import update_generated_sections, wrap_generated_section
from lgffn_jax.workflows.training.model_card import update_model_card
from tests.support.cli import run_cli, run_training
from tests.support.files import read_json, read_test_metrics
from tests.support.hub import serve_mock_hub
from tests.support.images import make_patch, write_patch_dataset
from tests.support.mil_models import write_mil_model


@pytest.fixture
def run_copy(trained_run, tmp_path):
    """A writable copy of `trained_run`, without its checkpoints and TensorBoard events."""
    ignore = shutil.ignore_patterns("checkpoints", "events.*")
    return shutil.copytree(trained_run, tmp_path / "run", ignore=ignore)


def read_model_card(model_directory):
    return (model_directory / "README.md").read_text("utf-8")


def test_model_card_loads_in_huggingface_hub_and_has_the_test_metrics(trained_run):
    model_card = huggingface_hub.ModelCard.load(trained_run / "model/README.md")
    metrics = read_test_metrics(trained_run)
    reported_metrics = {
        result.metric_type: result.metric_value for result in model_card.data.eval_results
    }
    assert reported_metrics["roc_auc"] == pytest.approx(metrics["roc_auc"], abs=1e-4)
    assert model_card.data.library_name == "lgffn_jax"
    assert model_card.data["classes"] == metrics["classes"]
    for expected in ("| All images | 48 | 16 | 16 |", "32 x 32 px", "95% CI", "random weights"):
        assert expected in model_card.text


def test_model_card_escapes_class_names(run_copy):
    classes = ["no", "<b>*a* | [b](c) --> `d`\n---\n<!-- lgffn end model -->"]
    metadata_path = run_copy / "model/model.json"
    metadata_path.write_text(json.dumps(read_json(metadata_path) | {"classes": classes}))
    for _ in range(2):
        update_model_card(run_copy / "model")
        model_card = huggingface_hub.ModelCard.load(run_copy / "model/README.md")
        assert model_card.data["classes"] == classes
    html = MarkdownIt("gfm-like", {"linkify": False}).render(model_card.text)
    assert html.count("&lt;b&gt;*a* | [b](c) --&gt; `d` --- &lt;!-- lgffn end model --&gt;") == 2


def test_model_card_lists_the_license_of_each_pretrained_source_or_unknown(run_copy):
    metadata = read_json(run_copy / "model/model.json")
    metadata["training"]["model"]["pretrained"] = "net,local"
    (run_copy / "model/model.json").write_text(json.dumps(metadata))
    (run_copy / "start").mkdir(exist_ok=True)
    sources = [
        {"name": "lab/net", "licence": "cc-by-nc-4.0"},
        {"name": None, "licence": None},
    ]
    (run_copy / "start/sources.json").write_text(json.dumps(sources))
    update_model_card(run_copy / "model")
    model_card = huggingface_hub.ModelCard.load(run_copy / "model/README.md")
    assert (model_card.data.base_model, model_card.data.license) == (["lab/net"], None)
    assert "| lab/net | cc-by-nc-4.0 |\n| Weights from a local file | unknown |" in model_card.text


def test_calibrating_a_copied_model_preserves_model_card_metrics_and_user_edits(run_copy, tmp_path):
    model_directory = shutil.copytree(run_copy / "model", tmp_path / "copy")
    readme_path = model_directory / "README.md"
    reset_argv = "calibrate", "--reset", "--model", model_directory
    edited_text = read_model_card(model_directory)
    for old_text, new_text in (
        ("---\n", "---\nlicense: mit\n"),
        ("a medical device", "a toy"),
        ("## Input", "Stained in Zürich.\n\n## Input"),
    ):
        assert old_text in edited_text
        edited_text = edited_text.replace(old_text, new_text, 1)
    readme_path.write_text(edited_text, "utf-8", newline="\r\n")
    run_cli(*reset_argv).assert_success()
    assert read_model_card(model_directory) == edited_text

    metadata = read_json(model_directory / "model.json")
    metadata["calibration"] |= {"temperature": 1.5, "fitted_on": "40 images"}
    (model_directory / "model.json").write_text(json.dumps(metadata))
    update_model_card(model_directory)
    updated_text = read_model_card(model_directory)
    assert "temperature of 1.5" in updated_text
    assert updated_text.split("## Decisions")[0] == edited_text.split("## Decisions")[0]
    assert updated_text.split("## Limits")[1] == edited_text.split("## Limits")[1]

    edited_text = updated_text.replace("of 1.5", "of one and a half")
    readme_path.write_text(edited_text)
    assert "up to date: Decisions" in run_cli(*reset_argv).assert_success()
    assert read_model_card(model_directory) == edited_text

    user_content = "Entirely rewritten".encode("utf-16")
    readme_path.write_bytes(user_content)
    assert "your own text" in run_cli(*reset_argv).assert_success()
    assert readme_path.read_bytes() == user_content


@given(prefix=st.text(), suffix=st.text(), old_body=st.text("ab \n#-"), new_body=st.text("cd \n#-"))
def test_updating_a_generated_section_preserves_surrounding_text(
    tmp_path_factory, prefix, suffix, old_body, new_body
):
    def encode_document(body):
        return f"{prefix}\n{wrap_generated_section('section', body)}\n{suffix}".encode()

    new_body += "e"  # Makes it nonblank, and different from `old_body`.
    path = tmp_path_factory.getbasetemp() / "generated_section.md"
    path.write_bytes(encode_document(old_body))
    assert update_generated_sections(path, {"section": new_body}) == []
    assert path.read_bytes() == encode_document(new_body)


@pytest.mark.slow
def test_model_directory_contains_no_paths_or_patient_ids(tmp_path, patch_directory):
    data_directory = shutil.copytree(patch_directory, tmp_path / "StMarys")
    workdir = tmp_path / "StMarys_run"
    for path in list(data_directory.rglob("*.png")):
        path.rename(path.with_stem(f"Doe{path.stem[-1]}_{path.stem}"))
    run_training(data_directory, workdir, r"--config.data.group_pattern=Doe\d").assert_success()
    site_directory = write_patch_dataset(tmp_path / "StJohns", 10, seed=5)
    run_cli("calibrate", site_directory, "--model", workdir, "--sensitivity=0.9").assert_success()
    assert "| Groups | 6 | 2 | 2 |" in read_model_card(workdir / "model")
    assert "The threshold is" in read_model_card(workdir / "model")
    private_strings = "StMarys", "StJohns", "Doe0", r"Doe\\d", "synthetic-0", tmp_path.name
    for path in (workdir / "model").iterdir():
        for private_string in private_strings:
            assert private_string.encode() not in path.read_bytes(), (path.name, private_string)


@pytest.fixture
def hub_requests(run_copy, tmp_path):
    """The (method, filename) requests to a loopback Hub that serves `run_copy` as lab/net."""
    with serve_mock_hub(tmp_path / "hub", {"main": ("0" * 40, run_copy / "model")}) as requests:
        yield requests


def test_hub_model_is_downloaded_once_without_code_and_is_never_modified(
    run_copy, hub_requests, tmp_path
):
    def read_hub_cache_mtimes():
        return {path: path.lstat().st_mtime_ns for path in (tmp_path / "hub").rglob("*")}

    model_filenames = sorted(path.name for path in (run_copy / "model").iterdir())
    (run_copy / "model/modeling.py").write_text("raise SystemExit")
    result = run_cli("export", "--model=lab/net", "--out", tmp_path / "a.onnx")
    result.assert_user_error("hf:lab/net")
    assert not hub_requests

    images = [make_patch()]
    model = lgffn_jax.load("hf:lab/net", "float32")
    assert (model.predict(images) == lgffn_jax.load(run_copy, "float32").predict(images)).all()
    original_mtimes = read_hub_cache_mtimes()
    for argv in (("calibrate", "--reset"), ("quantise", run_copy / "split.csv")):
        for model_source in ("hf:lab/net", model.directory):
            result = run_cli(*argv, "--model", model_source)
            result.assert_user_error("hf download lab/net --local-dir")
    assert read_hub_cache_mtimes() == original_mtimes
    assert sorted(name for method, name in hub_requests if method == "GET") == model_filenames
    result = run_cli("calibrate", "--reset", "--model=hf:lab/other")
    result.assert_user_error("lab/other", "no weights.safetensors")


@pytest.mark.usefixtures("hub_requests")
def test_hub_mil_model_is_downloaded_with_its_encoder_and_model_card(run_copy, trained_run):
    shutil.rmtree(run_copy / "model")
    write_mil_model(run_copy / "model", FeatureSpec(8), trained_run / "model")
    update_model_card(run_copy / "model")
    model_directory = resolve_model_directory("hf:lab/net")
    assert "lgffn slide" in read_model_card(model_directory)
    assert "8 features" in read_model_card(model_directory)
    assert load_metadata(model_directory / "encoder") == load_metadata(trained_run / "model")
