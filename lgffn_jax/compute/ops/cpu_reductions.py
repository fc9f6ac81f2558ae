"""Implements normalization, softmax and max pooling for the CPU.

The custom backward passes read each feature map fewer times than automatic differentiation does.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from lgffn_jax.compute.ops.cpu_matmul import force_row_major
from lgffn_jax.compute.ops.reference import Moments, ReferenceOps, compute_moments

Residuals = tuple[Array, ...]
NormGradients = tuple[Array, Array, Array]
"""The gradients of the input, the scale and the bias."""

# The position of the maximum within a pooling window of three pixels.
ARGMAX_BEFORE, ARGMAX_CENTER, ARGMAX_AFTER = range(3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def batch_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, Moments]:
    """Computes `ReferenceOps.batch_norm`, with a faster backward pass."""
    return ReferenceOps().batch_norm(x, scale, bias, epsilon)


def _batch_norm_forward(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[tuple[Array, Moments], Residuals]:
    """Returns the output of `batch_norm`, and the residuals for its backward pass."""
    y, moments = ReferenceOps().batch_norm(x, scale, bias, epsilon)
    return (y, moments), (x, scale, *moments)


def _batch_norm_backward(
    epsilon: float, residuals: Residuals, gradients: tuple[Array, Moments]
) -> NormGradients:
    """Returns the gradients of `x`, `scale` and `bias`. The first reuses the other two's sums."""
    x, scale, mean, variance = residuals
    gradient = gradients[0]
    inverse_std = lax.rsqrt(variance + epsilon)
    count = x.size // len(scale)
    # The barrier makes XLA recompute this here instead of storing a second feature map.
    centered = x - lax.optimization_barrier(mean)
    d_bias = gradient.sum((0, 1, 2))
    d_scale = (gradient * centered).sum((0, 1, 2)) * inverse_std.ravel()
    d_x = (
        scale
        * inverse_std
        * (gradient - d_bias / count - centered * (inverse_std * d_scale / count))
    )
    return d_x, d_scale, d_bias


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Computes `ReferenceOps.layer_norm`, with a faster backward pass."""
    return ReferenceOps().layer_norm(x, scale, bias, epsilon)


def _layer_norm_forward(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[Array, Residuals]:
    """Returns the output of `layer_norm`, and the residuals for its backward pass."""
    mean, variance = compute_moments(x, (x.ndim - 1,))
    inverse_std = lax.rsqrt(variance + epsilon)
    standardized = (x - lax.optimization_barrier(mean)) * inverse_std
    return standardized * scale + bias, (standardized, inverse_std, scale)


def _layer_norm_backward(_epsilon: float, residuals: Residuals, gradient: Array) -> NormGradients:
    """Returns the gradients of `layer_norm` with respect to `x`, `scale` and `bias`."""
    standardized, inverse_std, scale = residuals
    row_axes = tuple(range(gradient.ndim - 1))
    weighted_gradient = gradient * standardized
    gradient_mean, weighted_mean = lax.optimization_barrier(
        [(array @ (scale / len(scale)))[..., None] for array in (gradient, weighted_gradient)]
    )
    d_x = inverse_std * (gradient * scale - gradient_mean - standardized * weighted_mean)
    return d_x, weighted_gradient.sum(row_axes), gradient.sum(row_axes)


layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


@jax.custom_vjp
def softmax(scores: Array) -> Array:
    """Applies softmax over the last axis.

    The optimization barriers stop XLA from fusing whole expressions into its reductions, which are
    slow on short rows.
    """
    return _softmax_forward(scores)[0]


def _softmax_forward(scores: Array) -> tuple[Array, Array]:
    """Returns the output of `softmax` twice, since it is also the backward pass's residual."""
    barrier = lax.optimization_barrier
    exponentials = barrier(jnp.exp(scores - barrier(scores.max(-1, keepdims=True))))
    weights = exponentials / barrier(exponentials.sum(-1, keepdims=True))
    return weights, weights


def _softmax_backward(weights: Array, gradient: Array) -> tuple[Array]:
    """Returns the gradient of `softmax` with respect to `scores`."""
    weighted_gradient = lax.optimization_barrier(weights * gradient)
    return (
        weighted_gradient
        - weights * lax.optimization_barrier(weighted_gradient.sum(-1, keepdims=True)),
    )


softmax.defvjp(_softmax_forward, _softmax_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool_1d(x: Array, axis: int) -> Array:
    """Applies max pooling of size 3, stride 2 and padding 1 along `axis`, whose length is even."""
    return _max_pool_1d_forward(x, axis)[0]


def shift_along_axis(x: Array, axis: int, offset: int, fill_value: float) -> Array:
    """Shifts `x` by `offset` toward higher indices of `axis`, and fills in with `fill_value`."""
    padding = [(offset, -offset, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill_value, x.dtype), padding)


def _max_pool_1d_forward(x: Array, axis: int) -> tuple[Array, Array]:
    """Returns each window's maximum, and its position as one of the `ARGMAX_` constants."""
    center, after = (lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1))
    before = shift_along_axis(after, axis, offset=1, fill_value=-jnp.inf)
    max_center_after = jnp.maximum(center, after)
    # Ties are common in slide background. As in PyTorch, the first maximum gets the whole gradient.
    # No value is compared for equality with the maximum, which XLA may compute separately and round
    # differently.
    argmax = jnp.where(
        before >= max_center_after,
        ARGMAX_BEFORE,
        jnp.where(center >= after, ARGMAX_CENTER, ARGMAX_AFTER),
    )
    return lax.optimization_barrier(
        (jnp.maximum(before, max_center_after), argmax.astype(jnp.int8))
    )


def _max_pool_1d_backward(axis: int, argmax: Array, gradient: Array) -> tuple[Array]:
    """Routes each window's gradient to the input pixel that was its maximum."""
    # A new axis of length 2 holds each window's center pixel and the pixel after it.
    pair_axis = axis + 1
    window_gradient = jnp.expand_dims(gradient, pair_axis)
    window_argmax = jnp.expand_dims(argmax, pair_axis)
    pair_shape = (*gradient.shape[:pair_axis], 2, *gradient.shape[pair_axis:])
    position = ARGMAX_CENTER + lax.broadcasted_iota(jnp.int8, pair_shape, pair_axis)
    # The pixel after one window's center is also the pixel before the next window's center.
    before_gradient = jnp.where(argmax == ARGMAX_BEFORE, gradient, 0)
    next_gradient = jnp.expand_dims(
        shift_along_axis(before_gradient, axis, offset=-1, fill_value=0), pair_axis
    )
    from_this_window = jnp.where(window_argmax == position, window_gradient, 0)
    from_next_window = jnp.where(position == ARGMAX_AFTER, next_gradient, 0)
    return (lax.collapse(force_row_major(from_this_window + from_next_window), axis, axis + 2),)


max_pool_1d.defvjp(_max_pool_1d_forward, _max_pool_1d_backward)
