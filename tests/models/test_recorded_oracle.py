"""Compares LGFFN with recorded outputs of the PyTorch oracle, which tests/parity runs live."""

import math

import pytest

from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps, promote_to_float32
from lgffn_jax.models.attention import flatten_to_tokens
from lgffn_jax.models.fusion import CrossAttention
from lgffn_jax.models.pvt import Pvt, PvtBlock
from oracle import cases, jax_trace

# The CPU ops run at the paper's image size, and the reference ops at the other recorded size.
parametrize_size_and_ops = pytest.mark.parametrize(
    ("image_size", "ops"), [(160, CpuOps()), (96, ReferenceOps())], ids=["160-cpu", "96-reference"]
)


@parametrize_size_and_ops
def test_float32_logits_match_recording(image_size, ops):
    actual = jax_trace.trace_logits(image_size, ops)
    cases.assert_logits_close(actual, cases.load_recording(image_size))


@parametrize_size_and_ops
def test_block_outputs_match_recording(image_size, ops):
    actual = cases.sketch_trace(jax_trace.trace_blocks(image_size, ops))
    expected = cases.filter_trace(cases.load_recording(image_size), "block")
    cases.assert_traces_close(actual, expected)


@pytest.mark.slow
@parametrize_size_and_ops
def test_loss_gradients_batch_stats_and_adamw_updates_match_recording(image_size, ops):
    actual = cases.sketch_trace(jax_trace.trace_training(image_size, ops))
    expected = cases.load_recording(image_size)
    for category in ("loss", "gradient", "statistics", "update"):
        cases.assert_traces_close(
            cases.filter_trace(actual, category), cases.filter_trace(expected, category)
        )


def test_grad_cam_matches_recording():
    actual = cases.sketch_trace(jax_trace.trace_grad_cam(96))
    assert all(actual[f"grad_cam/{branch}.0"].any() for branch in ("local", "global"))
    cases.assert_logits_close(actual, cases.load_recording(96))


def attend_with_head_width_scale(self, target, source):
    """Scales the scores by 1 / sqrt(d_head) as in equation 4, not the fuse block's 1 / sqrt(C)."""
    num_heads = (1, 2, 4, 8)[cases.STAGE_WIDTHS.index(target.shape[-1])]
    keys = flatten_to_tokens(self.reduce(source, self.key[...]))
    values = flatten_to_tokens(self.reduce(source, self.value[...]))
    queries = flatten_to_tokens(target) * math.sqrt(num_heads)
    return self.ops.attention(queries, keys, values).reshape(target.shape)


def normalize_after_feed_forward(self, z):
    z = z + self.attention(self.norm1(z))
    return self.norm2(z + self.feed_forward(z))


def normalize_after_pooling(self, z):
    return self.norm(promote_to_float32(z).mean((1, 2), keepdims=True))


@pytest.mark.parametrize(
    ("module_class", "method_name", "mutated_method", "affected_blocks"),
    [
        (CrossAttention, "__call__", attend_with_head_width_scale, {"fuse"}),
        (PvtBlock, "__call__", normalize_after_feed_forward, {"encoder0", "encoder1"}),
        (Pvt, "apply_final_norm", normalize_after_pooling, set()),
    ],
)
def test_recording_detects_mutated_network(
    monkeypatch, module_class, method_name, mutated_method, affected_blocks
):
    monkeypatch.setattr(module_class, method_name, mutated_method)
    expected = cases.load_recording(96)
    with pytest.raises(AssertionError, match="logits/lgffn"):
        cases.assert_logits_close(jax_trace.trace_logits(96, ReferenceOps(), ["lgffn"]), expected)
    actual = cases.sketch_trace(jax_trace.trace_blocks(96, ReferenceOps(), stage_indices=[1]))
    errors = cases.compute_relative_errors(actual, {key: expected[key] for key in actual})
    failed_keys = {key for key, error in errors.items() if error > cases.RELATIVE_TOLERANCE}
    assert failed_keys == {f"block/1.{name}" for name in affected_blocks}
