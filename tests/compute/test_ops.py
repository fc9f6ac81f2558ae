"""Compares the values and gradients of the optimized CPU and GPU ops with `ReferenceOps`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import zscore

from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.cpu_matmul import cast_operand
from lgffn_jax.compute.ops.gpu import GpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.data.loader import Batch
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import assign_arrays, clone_with_ops, flatten_state
from lgffn_jax.models.registry import build_model
from lgffn_jax.training.optimizer import create_adamw
from lgffn_jax.training.steps import StepFunctions

CPU_OPS = CpuOps()
GPU_OPS = GpuOps()
OPTIMIZED_OPS = (CPU_OPS, GPU_OPS)
BATCH = Batch(np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8), np.arange(8) % 2)


def sample_normal(*shape):
    """Returns standard normal samples, seeded by `shape`."""
    return np.random.default_rng(shape).normal(size=shape)


def assert_matches_reference(operation, *inputs, implementations=(CPU_OPS,)):
    """Compares `operation(ops, *inputs)` and its gradients with `ReferenceOps`, in float64."""

    def compute_value_and_gradients(ops):
        @jax.jit
        def run_forward_and_backward(*inputs):
            value, vjp_function = jax.vjp(functools.partial(operation, ops), *inputs)
            return value, vjp_function(sample_normal(*value.shape))

        return jax.tree.leaves(run_forward_and_backward(*inputs))

    with jax.enable_x64():
        expected_arrays = compute_value_and_gradients(ReferenceOps())
        for ops in implementations:
            actual_arrays = compute_value_and_gradients(ops)
            for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@settings(max_examples=15)
@given(height=st.integers(1, 17), width=st.integers(1, 17), out_channels=st.integers(1, 6))
def test_winograd_convolution_matches_reference_at_any_size(height, width, out_channels):
    x = sample_normal(2, height, width, 4)
    kernel = sample_normal(3, 3, 4, out_channels)
    assert_matches_reference(lambda ops, *args: ops.convolve(*args, 1, (1, 1)), x, kernel)


@pytest.mark.parametrize(
    ("in_channels", "kernel_size", "stride", "padding"),
    [
        (3, 7, 2, 3),
        (3, 7, 4, 3),
        (3, 11, 4, 2),
        (3, 3, 2, 0),
        (3, 3, 1, 1),
        (3, 4, 4, 0),
        (5, 2, 2, 0),
        (9, 1, 1, 0),
        (5, 1, 2, 0),
        (5, 3, 2, 1),
    ],
)
def test_convolution_matches_reference(in_channels, kernel_size, stride, padding):
    assert_matches_reference(
        lambda ops, *args: ops.convolve(*args, stride, (padding, padding)),
        sample_normal(2, 16, 20, in_channels),
        sample_normal(kernel_size, kernel_size, in_channels, 6),
        implementations=OPTIMIZED_OPS,
    )


def test_depthwise_convolution_matches_reference():
    x = sample_normal(2, 5, 6, 4)
    kernel = sample_normal(3, 3, 1, 4)
    assert_matches_reference(lambda ops, *args: ops.convolve_depthwise(*args), x, kernel)


def test_max_pool_matches_reference():
    assert_matches_reference(lambda ops, x: ops.max_pool(x, 3, 2, 1), sample_normal(2, 8, 12, 3))


def test_max_pool_propagates_gradient_once_per_window_on_ties():
    gradient = jax.grad(lambda x: CPU_OPS.max_pool(x, 3, 2, 1).sum())(jnp.ones((1, 8, 8, 1)))
    assert gradient.sum() == 16


def test_batch_norm_layer_norm_and_softmax_match_reference():
    assert_matches = functools.partial(assert_matches_reference, implementations=OPTIMIZED_OPS)
    x = sample_normal(2, 3, 4, 5) + 3
    scale, bias = sample_normal(2, 5)
    assert_matches(lambda ops, *args: ops.batch_norm(*args, 1e-5)[0], x, scale, bias)
    assert_matches(lambda ops, *args: ops.layer_norm(*args, 1e-5), x, scale, bias)
    assert_matches(lambda ops, scores: ops.softmax(scores), 300 * sample_normal(2, 3, 5))


@pytest.mark.parametrize("input_mean", [0, 1, 10, 100])
def test_one_pass_moments_error_is_below_bfloat16_rounding_error(input_mean):
    exact_input = input_mean + sample_normal(8, 20, 20, 4)
    rounded_input = exact_input.astype(jnp.bfloat16)
    scale, bias = np.ones((2, 4), np.float32)
    _, (mean, variance) = GPU_OPS.batch_norm(rounded_input, scale, bias, 0)
    x = rounded_input.astype(float)
    one_pass_output = (x - mean) / np.sqrt(variance)
    two_pass_output = zscore(x, (0, 1, 2))
    exact_output = zscore(exact_input, (0, 1, 2))
    assert np.std(one_pass_output - two_pass_output) < np.std(two_pass_output - exact_output)


@pytest.mark.parametrize(("num_heads", "key_count"), [(1, 3), (4, 3), (4, 70)])
def test_gpu_attention_with_masked_keys_matches_reference(num_heads, key_count):
    queries = sample_normal(2, 5, 8)
    keys, values = sample_normal(2, 2, key_count, 8)
    assert_matches_reference(
        lambda ops, *args: ops.attention(*args, num_heads),
        queries,
        keys,
        values,
        implementations=[GPU_OPS],
    )


def test_bitwise_bfloat16_rounding_matches_astype():
    bits = np.random.default_rng(0).integers(0, 2**32, 10_000, np.uint32)
    x = np.concatenate([bits, bits & 0xFFFF8000]).view(np.float32)  # The second half has ties.
    x = np.append(x[np.isfinite(x)], np.float32([np.nan, np.inf]))
    actual = np.asarray(cast_operand(x, bfloat16=True))
    expected = x.astype(jnp.bfloat16)
    np.testing.assert_array_equal(actual.view(np.uint16), expected.view(np.uint16))


def test_feed_forward_matches_reference():
    x = sample_normal(2, 3, 5, 4)
    expand = sample_normal(4, 12), sample_normal(12)
    contract = sample_normal(12, 4), sample_normal(4)
    assert_matches_reference(lambda ops, *args: ops.feed_forward(*args), x, expand, contract)


def test_fused_project_then_reduce_matches_reference():
    inputs = sample_normal(2, 4, 6, 5), sample_normal(5, 3), sample_normal(2, 2, 3, 3)
    assert_matches_reference(
        lambda ops, *args: ops.project_then_reduce(*args), *inputs, implementations=OPTIMIZED_OPS
    )


@pytest.mark.parametrize("num_heads", [1, 4])
def test_fused_projected_attention_matches_reference(num_heads):
    keys, values = sample_normal(2, 2, 3, 8)
    kernels = sample_normal(2, 8, 8)
    biases = sample_normal(2, 8)
    query_projection, output_projection = zip(kernels, biases, strict=True)
    inputs = sample_normal(2, 20, 8), query_projection, keys, values, output_projection
    assert_matches_reference(lambda ops, *args: ops.projected_attention(*args, num_heads), *inputs)


@pytest.mark.slow
def test_gpu_train_step_matches_reference_state():
    """Every array must match, so that a checkpoint is portable between a CPU and a GPU."""
    model = build_model(Architecture("lgffn_slim", (8, 16)), 2)
    # The fusion gates are initialized to zero, and the noise makes them nonzero.
    perturbed_arrays = {
        name: array + sample_normal(*array.shape) / 10
        for name, array in flatten_state(nnx.state(model)).items()
    }
    assign_arrays(model, perturbed_arrays)

    def run_train_step(ops):
        steps = StepFunctions(model, create_adamw(1e-3, 0.1), DeviceMesh(), ops)
        return steps.train_step(steps.create_initial_state(), BATCH)

    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-9, strict=True)
    with jax.enable_x64():
        jax.tree.map(assert_close, run_train_step(GPU_OPS), run_train_step(ReferenceOps()))


@functools.cache
def compute_flat_gradient(ops):
    """Returns all gradients as one vector, and asserts that they and the statistics are float32."""
    model = build_model(Architecture(widths=(16, 32)), 2)
    steps = StepFunctions(model, create_adamw(1e-3, 0), DeviceMesh(), ops)
    batch = BATCH._replace(inputs=BATCH.inputs[:, :32, :32])
    state = steps.create_initial_state()
    gradients, batch_stats, _ = jax.jit(steps.compute_gradients)(state, batch)
    dtypes = {leaf.dtype for leaf in jax.tree.leaves((gradients, batch_stats))}
    assert dtypes == {np.dtype(np.float32)}
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradients)])


@pytest.mark.slow
@pytest.mark.parametrize("ops_class", [CpuOps, GpuOps, ReferenceOps])
def test_mixed_precision_keeps_float32_state_and_gradient_direction(ops_class):
    actual = compute_flat_gradient(ops_class(bfloat16=True))
    expected = compute_flat_gradient(ReferenceOps())
    assert not np.array_equal(actual, expected)
    cosine_similarity = actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected)
    assert cosine_similarity > 0.95


@pytest.mark.parametrize("ops_class", [CpuOps, GpuOps, ReferenceOps])
def test_mixed_precision_runs_head_in_float32(ops_class):
    model = build_model(Architecture(widths=(16,)), 2)
    local_map, global_map = jnp.asarray(sample_normal(2, 3, 2, 2, 16))
    features = {"local": local_map, "global": global_map}
    logits = clone_with_ops(model, ops_class(bfloat16=True), training=False).forward_head(features)
    np.testing.assert_allclose(logits, model.forward_head(features), atol=1e-6, strict=True)


def test_max_pool_gradient_finds_argmax_when_xla_recomputes_batch_norm():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 80, 80, 64), np.float32)
    loss_weights = rng.standard_normal((2, 40, 40, 64), np.float32)
    scale, bias = rng.standard_normal((2, 64), np.float32)

    def compute_gradient(ops):
        def compute_loss(x):
            normalized, _ = ops.batch_norm(x, scale, bias, 1e-5)
            return (ops.max_pool(normalized, 3, 2, 1) * loss_weights).sum()

        return jax.jit(jax.grad(compute_loss))(x)

    np.testing.assert_allclose(
        compute_gradient(CPU_OPS), compute_gradient(ReferenceOps()), atol=1e-4
    )
