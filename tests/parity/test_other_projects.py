"""Compares the ResNet and PVT blocks with those of torchvision and Hugging Face Transformers."""

import jax
import numpy as np
import pytest
import torch
from torchvision.models.resnet import BasicBlock
from transformers.models.pvt.modeling_pvt import PvtConfig, PvtLayer

from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.models.base import assign_arrays
from lgffn_jax.models.pvt import PvtBlock
from lgffn_jax.models.resnet import ResidualBlock
from oracle import cases, jax_trace
from oracle.pytorch.trace import to_channels_first, to_channels_last
from oracle.pytorch.weights import KEY_RENAME_RULES, assign_seeded_weights, get_jax_layout_views

pytestmark = pytest.mark.parametrize("ops", [CpuOps(), ReferenceOps()], ids=["cpu", "reference"])

HUGGING_FACE_RENAME_RULES = [
    (r"attention\.self\.sequence_reduction", "attention.reduce"),
    (r"attention\.self\.layer_norm", "attention.reduce.norm"),
    (r"attention\.self", "attention"),
    (r"output\.dense", "out"),
    ("layer_norm_", "norm"),
    (r"mlp\.dense1", "feed_forward.expand"),
    (r"mlp\.dense2", "feed_forward.contract"),
    *KEY_RENAME_RULES,
]


def copy_torch_weights(torch_block, block, rename_rules):
    weights = get_jax_layout_views(torch_block.state_dict().items(), rename_rules)
    assign_arrays(block, {key: view.numpy().copy() for key, view in weights.items()})


def apply_in_float64(block, ops, x, *, training):
    with jax.enable_x64():
        return np.array(jax_trace.apply_module(block, ops, x, training=training))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("stage_index", range(4))
def test_residual_block_matches_torchvision(stage_index, training, ops):
    width = cases.STAGE_WIDTHS[stage_index]
    x = cases.make_block_inputs(160, stage_index)[1]
    torch_block = assign_seeded_weights(BasicBlock(width, width)).double().train(training)
    block = ResidualBlock(width, np.random.default_rng(0))
    copy_torch_weights(torch_block, block, KEY_RENAME_RULES)
    actual = apply_in_float64(block, ops, x, training=training)
    expected = to_channels_last(torch_block(to_channels_first(x)))
    cases.assert_traces_close({"output": actual}, {"output": expected})


@pytest.mark.parametrize(
    ("stage_index", "num_heads", "mlp_ratio", "reduction_ratio"),
    [(0, 1, 8, 8), (1, 2, 8, 4), (2, 4, 4, 2), (3, 8, 4, 1)],
)
def test_pvt_block_matches_hugging_face(stage_index, num_heads, mlp_ratio, reduction_ratio, ops):
    width = cases.STAGE_WIDTHS[stage_index]
    z = cases.make_block_inputs(160, stage_index)[1]
    torch_block = PvtLayer(PvtConfig(), width, num_heads, 0.0, reduction_ratio, mlp_ratio)
    torch_block = assign_seeded_weights(torch_block, HUGGING_FACE_RENAME_RULES).double().eval()
    if reduction_ratio > 1:
        # Hugging Face uses one epsilon throughout, but the original PVT code uses 1e-5 here.
        torch_block.attention.self.layer_norm.eps = 1e-5
    block = PvtBlock(width, num_heads, mlp_ratio, reduction_ratio, np.random.default_rng(0))
    copy_torch_weights(torch_block, block, HUGGING_FACE_RENAME_RULES)
    actual = apply_in_float64(block, ops, z, training=False)
    (torch_output,) = torch_block(torch.from_numpy(z).flatten(1, 2), *z.shape[1:3])
    expected = torch_output.detach().numpy().reshape(z.shape)
    cases.assert_traces_close({"output": actual}, {"output": expected})
