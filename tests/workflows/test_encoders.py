"""Tests the linear probe and a fine-tuned ViT, using a tiny ViT in a published weight format."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lgffn_jax
from lgffn_jax.inference import engine_selection
from lgffn_jax.inference.onnx import converter
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.training.logistic_regression import LabeledFeatures, fit_linear_head
from lgffn_jax.workflows.encoders import compute_encoder_id, load_encoder
from oracle.tiny_vits import write_tiny_vit
from tests.support.cli import run_cli, run_in_subprocess
from tests.support.files import read_csv_rows, read_json, read_test_metrics
from tests.support.images import make_patch

STORED_PROBE = Path(__file__).parents[1] / "stored/format_3/probe"


def build_pretrained_argv(config, data_path, workdir, pretrained_source, *extra_overrides):
    overrides = (
        f"data.path={data_path}",
        f"model.pretrained={pretrained_source}",
        "train.precision=float32",
        "data.least_image_size=32",
        *extra_overrides,
    )
    flags = [f"--config.{override}" for override in overrides]
    return ["--config", config, "--workdir", workdir, *flags]


@pytest.fixture(scope="module")
def vit_directory(build_once):
    """The weights and config of a tiny ViT. Read-only."""
    return build_once("encoders_vit", write_tiny_vit)


@pytest.fixture(scope="module")
def probe_cache_directory(shared_directory):
    """The cache that `probe_run` fills. The default cache is private to each xdist worker."""
    return shared_directory / "encoders_probe_cache"


@pytest.fixture(scope="module")
def probe_run(build_once, patch_directory, vit_directory, probe_cache_directory):
    """The run directory of a linear probe on the tiny ViT. Read-only."""

    def train_probe(workdir):
        argv = build_pretrained_argv("probe", patch_directory, workdir, vit_directory)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("LGFFN_CACHE", str(probe_cache_directory))
            run_cli(*argv).assert_success()

    return build_once("encoders_probe", train_probe)


@pytest.mark.slow
def test_probe_loads_as_a_model_and_matches_sklearn_logistic_regression(
    probe_run, patch_directory, vit_directory
):
    train_rows = [row for row in read_csv_rows(probe_run / "split.csv") if row["split"] == "train"]
    test_rows = read_csv_rows(probe_run / "test/predictions.csv")
    train_paths = [patch_directory / row["path"] for row in train_rows]
    test_paths = [patch_directory / row["path"] for row in test_rows]
    encoder = load_encoder(vit_directory, 32, "float32")
    model = lgffn_jax.load(probe_run, "float32")
    regression = LogisticRegression(
        alpha=1 / model.metadata.training["probe_c"], tol=1e-8, max_iter=5000
    )
    reference = make_pipeline(StandardScaler(), regression)
    reference.fit(encoder.embed(train_paths), [row["label"] == "Abnormal" for row in train_rows])
    expected = reference.predict_proba(encoder.embed(test_paths))[:, 1]

    actual = model.predict(test_paths)[:, 1]
    np.testing.assert_allclose(actual, expected, atol=0.01)
    np.testing.assert_allclose(
        actual, [float(row["prob_Abnormal"]) for row in test_rows], atol=1e-3
    )
    assert compute_encoder_id(model) == compute_encoder_id(encoder)
    assert compute_encoder_id(model) != compute_encoder_id(load_encoder(vit_directory, 42))


@pytest.mark.slow
def test_probe_with_another_split_seed_uses_cached_features_and_loads_no_engine(
    tmp_path, probe_run, probe_cache_directory, patch_directory, vit_directory, monkeypatch
):
    monkeypatch.setenv("LGFFN_CACHE", str(probe_cache_directory))
    monkeypatch.delattr("lgffn_jax.inference.onnx.cache.load_onnx_engine")
    argv = build_pretrained_argv(
        "probe", patch_directory, tmp_path, vit_directory, "data.split_seed=1"
    )
    run_cli(*argv).assert_success()
    assert read_csv_rows(tmp_path / "split.csv") != read_csv_rows(probe_run / "split.csv")


def test_probe_uses_a_trained_lgffn_as_a_frozen_encoder(tmp_path, trained_run, patch_directory):
    argv = build_pretrained_argv("probe", patch_directory, tmp_path, trained_run)
    run_cli(*argv).assert_success()
    encoder = lgffn_jax.load(trained_run, "float32")
    probe = lgffn_jax.load(tmp_path, "float32")
    images = [make_patch()]
    assert probe.metadata.architecture.encoder == Architecture(widths=(8,))
    np.testing.assert_allclose(probe.embed(images), encoder.embed(images), atol=1e-5)
    assert read_test_metrics(tmp_path)["count"] == read_test_metrics(trained_run)["count"]


def test_linear_head_selects_regularization_by_validation_loss():
    rng = np.random.default_rng(0)

    def sample_features(class_separation):
        labels = np.arange(90) % 3
        features = rng.normal(size=(90, 40)) + class_separation * np.eye(40)[labels]
        return LabeledFeatures(features, labels)

    head_on_noise = fit_linear_head(sample_features(0), sample_features(0), np.ones(3))
    head_on_separable = fit_linear_head(sample_features(8), sample_features(8), np.ones(3))
    assert head_on_noise.inverse_regularization <= 0.01
    assert head_on_separable.inverse_regularization >= 1


def test_model_over_the_onnx_size_limit_predicts_in_jax_and_fails_to_export(tmp_path, monkeypatch):
    expected = lgffn_jax.load(STORED_PROBE, "float32").predict([make_patch()])
    for module in (engine_selection, converter):
        monkeypatch.setattr(module, "MAX_ONNX_PARAMETERS", 100)
    model = lgffn_jax.load(STORED_PROBE, "float32")
    np.testing.assert_allclose(model.predict([make_patch()]), expected, atol=1e-3)
    assert model.inference_plan.engine.name == "jax"
    result = run_cli("export", "--model", STORED_PROBE, "--out", tmp_path / "a.onnx")
    result.assert_user_error("2 GB")


@pytest.mark.slow
def test_lgffn_vit_trains_on_two_devices_then_embeds_explains_and_exports(
    tmp_path, patch_directory, vit_directory
):
    workdir = tmp_path / "run"
    pretrained_source = shutil.copytree(vit_directory, tmp_path / "vit")
    model_overrides = "model.widths=8", "model.views=2", "model.vit_depth=1"
    train_overrides = "train.epochs=1", "train.batch_size=8"
    argv = build_pretrained_argv(
        "finetune:lgffn_vit",
        patch_directory,
        workdir,
        pretrained_source,
        *model_overrides,
        *train_overrides,
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    assert "2 x cpu" in run_in_subprocess(argv, env=environment).assert_success()
    weights = safetensors.numpy.load_file(workdir / "model/weights.safetensors")
    for direction in ("global_to_local", "local_to_global"):
        assert weights[f"fuse_blocks.0.{direction}.gate"].any()
    assert read_json(workdir / "start/sources.json") == [{"name": None, "licence": None}]
    shutil.rmtree(pretrained_source)
    assert "finished already" in run_cli(*argv).assert_success()

    model = lgffn_jax.load(workdir, "float32")
    images = np.stack([make_patch(1), make_patch(2)])
    assert model.embed(images).shape == (2, 8 + 2 * 16)
    (explanation,) = model.explain(images[:1])
    grad_cam_shapes = {branch: heatmap.shape for branch, heatmap in explanation.grad_cam.items()}
    assert grad_cam_shapes == {"local": (8, 8), "global": (3, 3)}
    onnx_path = tmp_path / "a.onnx"
    run_cli("export", "--model", workdir, "--out", onnx_path).assert_success()
    (onnx_probabilities,) = onnxruntime.InferenceSession(onnx_path).run(None, {"images": images})
    np.testing.assert_allclose(onnx_probabilities, model.predict(images), atol=1e-4)
