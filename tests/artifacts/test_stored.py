"""Tests backward compatibility with files that releases wrote. Never regenerate tests/stored."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lgffn_jax
from lgffn_jax.imaging.stain_normalization import Macenko
from lgffn_jax.models.architecture import VIT_POOLING_MODES, VitConfig
from lgffn_jax.system.serialization import (
    compute_digest,
    deserialize_dataclass,
    serialize_dataclass,
)
from tests.support.cli import run_cli, run_finetuning, run_training
from tests.support.files import read_csv_rows, read_json

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FORMAT_3_DIRECTORY = STORED_DIRECTORY / "format_3"
DATA_DIRECTORY = STORED_DIRECTORY / "format_1/data"
# Each format's run was stopped after step 1. These commands resume it and train until step 3.
RESUME_COMMANDS = {
    "format_1": lambda run_directory: run_training(DATA_DIRECTORY, run_directory, epochs=3),
    "format_2": lambda run_directory: run_finetuning(
        DATA_DIRECTORY,
        run_directory,
        "--config.model.widths=8",
        "--config.train.epochs=3",
        "--config.train.frozen_stages=1",  # A config now sets this, but the run began without it.
    ),
    "format_3": lambda run_directory: run_training(
        DATA_DIRECTORY,
        run_directory,
        "--config.model.name=lgffn_vit",
        "--config.model.pretrained=vit",
        epochs=3,
    ),
}
# Each command's output directory and flags, as when format_3/slide_outputs was written.
SLIDE_COMMANDS = {
    "embed": ("features", "--model", FORMAT_3_DIRECTORY / "probe", "--tile-mpp=4"),
    "slide": ("maps", "--model", FORMAT_3_DIRECTORY / "calibrated", "--precision=float32"),
    "tiles": (
        *("tiles", "--annotations=inputs/case.geojson", "--size=32", "--tile-mpp=4"),
        *("--unannotated=Normal", "--max-tiles=2"),
    ),
}
INPUT_MTIME = 1_800_000_000  # Part of a slide's fingerprint, which git doesn't preserve.

parametrize_formats = pytest.mark.parametrize("format_name", RESUME_COMMANDS)


@parametrize_formats
def test_stored_model_reproduces_probabilities_and_excludes_training_images(tmp_path, format_name):
    run_directory = STORED_DIRECTORY / format_name / "run"
    expected = read_json(STORED_DIRECTORY / format_name / "probabilities.json")
    model = lgffn_jax.load(run_directory, "float32")
    actual = model.predict([DATA_DIRECTORY / name for name in expected])
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-5)

    result = run_cli("evaluate", DATA_DIRECTORY, "--model", run_directory, "--out", tmp_path)
    assert re.search(r": 8 images .*was trained", result.assert_success())


@pytest.mark.slow
@parametrize_formats
def test_stored_run_resumes_on_original_split(tmp_path, format_name):
    run_directory = shutil.copytree(STORED_DIRECTORY / format_name / "run", tmp_path / "run")
    assert "Resuming at step 1" in RESUME_COMMANDS[format_name](run_directory).assert_success()
    actual = [float(row["train_loss"]) for row in read_csv_rows(run_directory / "history.csv")]
    expected = read_json(STORED_DIRECTORY / format_name / "losses.json")
    assert actual == pytest.approx(expected, abs=1e-3)


def test_stored_model_reproduces_adaptive_tta_margins_and_probabilities():
    expected = read_json(FORMAT_3_DIRECTORY / "views.json")
    model = lgffn_jax.load(FORMAT_3_DIRECTORY / "views")
    passes = model.inference_plan.adaptive_passes[:2]
    margins = [inference_pass.min_margin for inference_pass in passes]
    assert margins == pytest.approx(expected["margins"])
    probabilities = lgffn_jax.load(model.directory, "float32").predict(DATA_DIRECTORY)
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)


def test_stored_linear_probe_and_mil_model_reproduce_probabilities():
    expected = read_json(FORMAT_3_DIRECTORY / "others.json")
    probe = lgffn_jax.load(FORMAT_3_DIRECTORY / "probe", "float32")
    np.testing.assert_allclose(probe.predict(DATA_DIRECTORY), expected["probe"], atol=1e-4)

    mil_model = lgffn_jax.load(FORMAT_3_DIRECTORY / "slides", "float32")
    bag = np.random.default_rng(0).normal(size=(20, mil_model.feature_spec.feature_dim))
    np.testing.assert_allclose(mil_model.predict([bag]), expected["slides"], atol=1e-5)


@pytest.fixture
def slide_outputs(tmp_path, monkeypatch):
    """A copy of the stored outputs of `embed`, `slide` and `tiles`, as the working directory."""
    directory = shutil.copytree(FORMAT_3_DIRECTORY / "slide_outputs", tmp_path / "slide_outputs")
    for path in (directory / "inputs").iterdir():
        os.utime(path, (INPUT_MTIME, INPUT_MTIME))
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize("command", SLIDE_COMMANDS)
def test_stored_slide_outputs_are_not_recomputed(slide_outputs, command):
    output_directory, *flags = SLIDE_COMMANDS[command]
    suffixes = (".h5", ".png", ".jpg", ".geojson")
    paths = [path for path in Path(output_directory).rglob("*") if path.suffix in suffixes]
    assert paths
    modification_times = [path.stat().st_mtime_ns for path in paths]
    result = run_cli(command, "inputs/case.tiff", "--out", output_directory, *flags)
    assert "finished already" in result.assert_success()
    assert [path.stat().st_mtime_ns for path in paths] == modification_times


def test_stored_mil_model_accepts_stored_and_new_features(slide_outputs):
    expected = read_json(FORMAT_3_DIRECTORY / "mil_with_encoder.json")
    model = lgffn_jax.load(FORMAT_3_DIRECTORY / "mil_with_encoder", "float32")
    np.testing.assert_allclose(model.predict(["features/case.tiff.h5"]), expected, atol=1e-5)

    probe = FORMAT_3_DIRECTORY / "probe"
    lgffn_jax.embed("inputs/case.tiff", "new", model=probe, tile_mpp=4, precision="float32")
    np.testing.assert_allclose(model.predict(["new/case.tiff.h5"]), expected, atol=1e-4)


def test_macenko_digest_matches_released_value():
    """The digests in users' slide.json and .h5 files include the model's stain fit.

    The stored outputs cover only `Reinhard`. The released code computed this value, from fields
    named `haematoxylin`, `eosin` and `amounts`.
    """
    stain_fit = Macenko(
        hematoxylin=(0.65, 0.7, 0.29), eosin=(0.07, 0.99, 0.11), max_concentrations=(1.9, 1.03)
    )
    assert compute_digest([stain_fit]) == "61d868aff9f758d42f8c7cace6b6777a"


POSITIVE_INTEGERS = st.integers(1, 4096)
RGB_STATISTICS = st.tuples(st.floats(0, 1), st.floats(0, 1), st.floats(0, 1))


@given(  # The Hypothesis profile in tests/conftest.py fixes the seed.
    st.builds(
        VitConfig,
        width=POSITIVE_INTEGERS,
        depth=POSITIVE_INTEGERS,
        num_heads=POSITIVE_INTEGERS,
        mlp_width=POSITIVE_INTEGERS,
        patch_size=POSITIVE_INTEGERS,
        grid_size=POSITIVE_INTEGERS,
        num_registers=st.integers(0, 16),
        layer_scale=st.booleans(),
        swiglu=st.booleans(),
        epsilon=st.floats(1e-12, 1e-3),
        antialias=st.booleans(),
        pooling=st.sampled_from(VIT_POOLING_MODES),
        image_size=st.none() | POSITIVE_INTEGERS,
        mean=RGB_STATISTICS,
        std=RGB_STATISTICS,
    )
)
def test_deserialize_dataclass_inverts_serialize_dataclass(vit_config):
    assert deserialize_dataclass(VitConfig, serialize_dataclass(vit_config)) == vit_config
