"""Compares imported weights with timm. The ResNet18 weights are downloaded from Hugging Face."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING
from oracle import cases, jax_trace, timm_weights
from oracle.pytorch.timm_trace import trace_timm_model
from oracle.pytorch.trace import normalize_pixels


@torch.no_grad()
def assert_logits_match_timm(model_name, timm_model, weights_path):
    pixels = cases.make_batch(160, 0)[0]
    expected = timm_model.eval()(normalize_pixels(pixels, torch.float32)).numpy()
    network = timm_weights.load_timm_network(model_name, weights_path)
    for ops in (ReferenceOps(), CpuOps()):
        actual = jax_trace.apply_module(
            network, ops, IMAGENET_PREPROCESSING(pixels), training=False
        )
        max_error = np.abs(actual - expected).max()
        print(f"\n{model_name}, {type(ops).__name__}: {max_error:.1e}", end="")
        np.testing.assert_allclose(actual, expected, rtol=0, atol=cases.LOGIT_TOLERANCE)


@pytest.mark.parametrize("repo_id", ["timm/resnet18.tv_in1k", "timm/resnet18.a1_in1k"])
def test_pretrained_resnet18_matches_timm(repo_id, weights_path):
    timm_model = timm.create_model("resnet18")
    timm_model.load_state_dict(safetensors.torch.load_file(weights_path))
    assert_logits_match_timm("resnet18_stock", timm_model, weights_path)


def test_randomly_initialized_pvt_v2_b1_matches_timm(tmp_path):
    torch.manual_seed(0)
    timm_model = timm.create_model("pvt_v2_b1")
    safetensors.torch.save_file(timm_model.state_dict(), tmp_path / "pvt.safetensors")
    assert_logits_match_timm("pvt_v2_b1", timm_model, tmp_path / "pvt.safetensors")


@pytest.mark.parametrize("model_name", timm_weights.TIMM_NAMES)
def test_recording_matches_timm(model_name):
    trace = trace_timm_model(model_name)
    recording = timm_weights.load_recording(model_name)
    assert trace["shapes"] == recording["shapes"]
    np.testing.assert_allclose(trace["logits"], recording["logits"], rtol=1e-4, atol=1e-5)
