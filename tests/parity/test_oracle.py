"""Runs the PyTorch oracle, and compares every element of its outputs with JAX's."""

import numpy as np
import pytest

from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from oracle import cases, jax_trace
from oracle.pytorch.trace import compute_full_trace

parametrize_ops = pytest.mark.parametrize(
    "ops", [CpuOps(), ReferenceOps()], ids=["cpu", "reference"]
)


@pytest.fixture(scope="module", params=cases.IMAGE_SIZES)
def image_size(request):
    return request.param


@pytest.fixture(scope="module")
def oracle_trace(image_size):
    return compute_full_trace(image_size)


def compute_max_absolute_error(actual, expected):
    return max(np.abs(array - expected[key]).max() for key, array in actual.items())


def exclude_logits(trace):
    return {key: array for key, array in trace.items() if "logits" not in key}


@parametrize_ops
def test_float32_logits_match_oracle(image_size, oracle_trace, ops):
    actual = jax_trace.trace_logits(image_size, ops)
    cases.assert_logits_close(actual, oracle_trace)
    print(f"\nlogits: {compute_max_absolute_error(actual, oracle_trace):.1e}")


@parametrize_ops
def test_blocks_gradients_batch_stats_and_adamw_updates_match_oracle(image_size, oracle_trace, ops):
    trace = jax_trace.trace_blocks(image_size, ops) | jax_trace.trace_training(image_size, ops)
    for category in ("block", "loss", "gradient", "statistics", "update"):
        actual = cases.filter_trace(trace, category)
        expected = cases.filter_trace(oracle_trace, category)
        cases.assert_traces_close(actual, expected)
        max_error = cases.compute_max_relative_error(actual, expected)
        print(f"\n{category}, {len(actual)} arrays: {max_error:.1e}", end="")


def test_grad_cam_matches_oracle(image_size, oracle_trace):
    actual = jax_trace.trace_grad_cam(image_size)
    cases.assert_logits_close(actual, oracle_trace)
    print(f"\nGrad-CAM: {compute_max_absolute_error(actual, oracle_trace):.1e}")


def test_recording_matches_oracle(image_size, oracle_trace):
    sketch = cases.sketch_trace(oracle_trace)
    recording = cases.load_recording(image_size)
    cases.assert_logits_close(cases.filter_trace(sketch, "logits"), recording)
    cases.assert_traces_close(exclude_logits(sketch), exclude_logits(recording))
