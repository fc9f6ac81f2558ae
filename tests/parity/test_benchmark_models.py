"""Tests that the benchmark's PyTorch models are the same networks as the JAX models."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from lgffn_jax.inference.engines.jax_engine import compute_reference_logits
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import assign_arrays
from lgffn_jax.models.registry import build_model
from tests.support.images import make_patch
from tools.benchmark.cases import RECIPE_FILENAME, RECIPE_NAMES, WEIGHTS_FILENAME
from tools.benchmark.jax_runner import write_recipe_files
from tools.benchmark.torch_finetune import TorchFinetuner


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_pytorch_benchmark_model_matches_jax_logits(tmp_path, recipe_name):
    write_recipe_files(recipe_name, tmp_path, pretrained=False)
    rng = np.random.default_rng(0)
    arrays = safetensors.numpy.load_file(tmp_path / WEIGHTS_FILENAME)
    for array in arrays.values():
        if array.ndim == 1:  # Makes the fusion gates nonzero, and no normalization the identity.
            array += rng.uniform(0, 0.2, array.shape).astype(np.float32)
    safetensors.numpy.save_file(arrays, tmp_path / WEIGHTS_FILENAME)
    recipe = json.loads((tmp_path / RECIPE_FILENAME).read_bytes())
    network = build_model(Architecture.from_json(recipe["architecture"]), 2)
    assign_arrays(network, arrays)
    pixels = make_patch(image_size=64)[None]
    finetuner = TorchFinetuner(tmp_path, "float32", compiled=False)
    expected = compute_reference_logits(network, pixels, 2)
    for weights in (finetuner.averaged_weights, finetuner.get_inference_weights()):
        actual = finetuner.compute_logits(weights, torch.from_numpy(pixels), 2)
        np.testing.assert_allclose(actual, expected, atol=1e-4 * max(1, np.abs(expected).max()))
