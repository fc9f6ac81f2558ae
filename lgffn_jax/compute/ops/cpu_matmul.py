"""Implements matmuls in the operand layouts that XLA's fast CPU kernels accept.

Those kernels don't support a transposed left operand, which every weight gradient has, so the
backward passes are custom VJPs. In mixed precision only the operands are bfloat16: a CPU multiplies
them twice as fast, but is slower at every other operation in that dtype.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Float

from lgffn_jax.compute.ops.reference import LinearParams

InputMatrix = Float[Array, "rows in_features"]
Residuals = tuple[Array, ...]


def cast_operand(x: Array, bfloat16: bool) -> Array:
    """Casts float32 `x` to bfloat16 if `bfloat16` is true.

    It rounds to nearest even with integer operations, which matches `astype` for any number but is
    much faster.
    """
    if not bfloat16:
        return x
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return lax.bitcast_convert_type(rounded.astype(jnp.uint16), jnp.bfloat16)


def batched_matmul(left: Array, right: Array, *, transpose_right: bool = False) -> Array:
    """Computes `left @ right`, or `left @ right.mT` with `transpose_right`, in at least float32.

    The transpose is part of the `dot_general`, since XLA doesn't use bfloat16 after a separate one.
    """
    batch_axes = tuple(range(left.ndim - 2))
    last_axis = left.ndim - 1
    contracting_axes = (last_axis,), (last_axis if transpose_right else last_axis - 1,)
    dimension_numbers = contracting_axes, (batch_axes, batch_axes)
    result_dtype = jnp.promote_types(left.dtype, jnp.float32)
    return lax.dot_general(left, right, dimension_numbers, preferred_element_type=result_dtype)


def force_row_major(x: Array) -> Array:
    """Makes XLA store `x` in row-major order instead of folding a transpose into a slow matmul."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _compute_weight_gradients(
    x: InputMatrix, gradient: Float[Array, "rows out_features"]
) -> LinearParams:
    """Returns the gradients of a linear layer's kernel (`x.T @ gradient`) and bias.

    Only the narrower of `x` and `gradient` is transposed.
    """
    if x.shape[-1] <= gradient.shape[-1]:
        stacked_gradients = batched_matmul(_transpose_and_append_ones(x), gradient)
        return stacked_gradients[:-1], stacked_gradients[-1]
    d_kernel = force_row_major(batched_matmul(_transpose_and_append_ones(gradient), x))[:-1].T
    return d_kernel, gradient.sum(0, dtype=d_kernel.dtype)


def _transpose_and_append_ones(x: InputMatrix) -> Float[Array, "in_features+1 rows"]:
    """Returns `x.T` with a row of ones appended.

    In a matmul the extra row sums the other operand at no cost, and 65 rows run twice as fast as
    64.
    """
    append_ones = functools.partial(jnp.pad, pad_width=[(0, 1), (0, 0)], constant_values=1)
    if x.dtype != jnp.bfloat16:
        return force_row_major(append_ones(force_row_major(x).T))
    # XLA's transpose is fast only in float32, and only when nothing is fused with it.
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16
    x_float32 = lax.optimization_barrier(
        force_row_major(lax.bitcast_convert_type(bits, jnp.float32))
    )
    return cast_operand(
        append_ones(lax.optimization_barrier(force_row_major(x_float32.T))), bfloat16=True
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(
    bfloat16: bool, x: InputMatrix, kernel: Float[Array, "in_features out_features"]
) -> Float[Array, "rows out_features"]:
    """Computes `x @ kernel`, with bfloat16 operands if `bfloat16` is true."""
    return _matmul_forward(bfloat16, x, kernel)[0]


def _matmul_forward(bfloat16: bool, x: Array, kernel: Array) -> tuple[Array, Residuals]:
    """Returns the output of `matmul`, and the residuals for its backward pass."""
    x, kernel = cast_operand(x, bfloat16), cast_operand(kernel, bfloat16)
    return batched_matmul(x, kernel), (x, kernel)


def _matmul_backward(bfloat16: bool, residuals: Residuals, gradient: Array) -> tuple[Array, Array]:
    """Returns the gradients of `matmul` with respect to `x` and `kernel`."""
    x, kernel = residuals
    gradient = cast_operand(gradient, bfloat16)
    d_x = batched_matmul(gradient, kernel, transpose_right=True)
    d_kernel, _ = _compute_weight_gradients(x, gradient)
    return d_x, d_kernel


matmul.defvjp(_matmul_forward, _matmul_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def feed_forward(
    bfloat16: bool, x: InputMatrix, expand_params: LinearParams, contract_params: LinearParams
) -> InputMatrix:
    """Applies a two-layer MLP: linear, GELU, linear.

    Its hidden activations are the network's largest array, so the custom VJP limits the passes over
    them.
    """
    return _feed_forward_forward(bfloat16, x, expand_params, contract_params)[0]


def _compute_normal_cdf(x: Array) -> Array:
    """Computes the normal CDF with erf, which XLA runs far faster than `jax.nn.gelu`'s erfc."""
    return 0.5 * (1 + lax.erf(x / math.sqrt(2)))


def _feed_forward_forward(
    bfloat16: bool, x: Array, expand_params: LinearParams, contract_params: LinearParams
) -> tuple[Array, Residuals]:
    """Returns the output of `feed_forward`, and the residuals for its backward pass."""
    expand_kernel, expand_bias = expand_params
    contract_kernel, contract_bias = contract_params
    x, expand_kernel, contract_kernel = (
        cast_operand(array, bfloat16) for array in (x, expand_kernel, contract_kernel)
    )
    hidden_without_bias = batched_matmul(x, expand_kernel)
    hidden = hidden_without_bias + expand_bias
    activations = cast_operand(hidden * _compute_normal_cdf(hidden), bfloat16)
    residuals = x, expand_kernel, expand_bias, contract_kernel, hidden_without_bias, activations
    return batched_matmul(activations, contract_kernel) + contract_bias, residuals


def _feed_forward_backward(
    bfloat16: bool, residuals: Residuals, gradient: Array
) -> tuple[Array, LinearParams, LinearParams]:
    """Returns the gradients of `feed_forward` with respect to `x` and both layers' parameters."""
    x, expand_kernel, expand_bias, contract_kernel, hidden_without_bias, activations = residuals
    # Without the barrier XLA stores the forward pass's erf, which costs more than recomputing it.
    expand_bias, gradient = lax.optimization_barrier(
        (expand_bias, cast_operand(gradient, bfloat16))
    )
    hidden = hidden_without_bias + expand_bias
    gelu_derivative = _compute_normal_cdf(hidden) + hidden * jnp.exp(-0.5 * hidden**2) / math.sqrt(
        2 * math.pi
    )
    d_hidden = cast_operand(
        batched_matmul(gradient, contract_kernel, transpose_right=True) * gelu_derivative, bfloat16
    )
    d_x = batched_matmul(d_hidden, expand_kernel, transpose_right=True)
    return (
        d_x,
        _compute_weight_gradients(x, d_hidden),
        _compute_weight_gradients(activations, gradient),
    )


feed_forward.defvjp(_feed_forward_forward, _feed_forward_backward)
