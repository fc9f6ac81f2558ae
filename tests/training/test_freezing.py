"""`train.frozen_stages`: the pretrained parameters that training doesn't update."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from lgffn_jax.models.architecture import Architecture, VitConfig
from lgffn_jax.models.base import flatten_state
from lgffn_jax.models.registry import build_model
from lgffn_jax.training.optimizer import select_frozen_parameters
from tests.support.cli import run_finetuning
from tests.support.files import read_run_results

VIT_CONFIG = VitConfig(width=8, depth=8, num_heads=1, mlp_width=8, grid_size=2)
VIT_FIRST_STAGE_PREFIXES = "embed.", "positions", "prefix", "blocks.0.", "blocks.1."


@pytest.mark.parametrize(
    ("model_name", "stage_count", "expected_prefixes"),
    [
        ("resnet18_stock", 0, ()),
        ("resnet18_stock", 1, ("stages.0.",)),
        ("resnet18_stock", 3, ("stages.0.", "stages.1.")),
        ("lgffn_slim", 1, ("resnet.stages.0.",)),
        ("vit", 0, ()),
        ("vit", 1, VIT_FIRST_STAGE_PREFIXES),
        (
            "lgffn_vit",
            1,
            (
                "resnet.stages.0.",
                "fuse_blocks.0.",
                *(f"vit.{prefix}" for prefix in VIT_FIRST_STAGE_PREFIXES),
            ),
        ),
    ],
)
def test_only_pretrained_parameters_of_first_stages_are_frozen(
    model_name, stage_count, expected_prefixes
):
    options = {} if model_name == "vit" else {"widths": (8, 8, 8)}
    model = build_model(Architecture(model_name, vit=VIT_CONFIG, **options), 2)
    names = list(flatten_state(nnx.state(model, nnx.Param)))
    pretrained_names = [name for name in names if not name.startswith(("pvt.", "fuse_blocks."))]
    expected = {name for name in names if name.startswith(expected_prefixes)}
    assert select_frozen_parameters(model, stage_count, pretrained_names) == expected
    assert not select_frozen_parameters(model, stage_count, ())


@pytest.mark.slow
def test_training_and_resuming_update_only_unfrozen_parameters(tmp_path, patch_directory):
    def train_and_load_weights(run_name, *overrides):
        settings = (
            "model.name=resnet18_stock",
            "data.least_image_size=32",
            "train.schedule=constant",
            "train.frozen_stages=1",
            "model.views=1",
            *overrides,
        )
        flags = (f"--config.{setting}" for setting in settings)
        run_finetuning(patch_directory, tmp_path / run_name, *flags).assert_success()
        return safetensors.numpy.load_file(tmp_path / run_name / "model/weights.safetensors")

    initial_weights = train_and_load_weights("pretraining", "train.epochs=1")
    source_directory = shutil.copytree(tmp_path / "pretraining/model", tmp_path / "source/model")
    pretrained_setting = f"model.pretrained={source_directory}"
    final_weights = train_and_load_weights("uninterrupted", pretrained_setting)
    parameter_names = [name for name in initial_weights if not name.endswith(("mean", "variance"))]
    unchanged_names = {
        name
        for name in parameter_names
        if np.array_equal(initial_weights[name], final_weights[name])
    }
    assert unchanged_names == {name for name in parameter_names if name.startswith("stages.0.")}
    frozen_count = sum(initial_weights[name].size for name in unchanged_names)
    methods_text = (tmp_path / "uninterrupted/test/methods.md").read_text()
    assert f"first stage, {frozen_count:,} parameters" in methods_text

    train_and_load_weights("resumed", pretrained_setting, "train.epochs=1")
    shutil.rmtree(source_directory)  # Resuming must not need the pretrained source.
    train_and_load_weights("resumed", pretrained_setting)
    assert read_run_results(tmp_path / "resumed") == read_run_results(tmp_path / "uninterrupted")
