"""Implements the functions of `ReferenceOps` in the forms that compile to the fewest GPU kernels.

A training step has so few FLOPs for a GPU that the number of kernels, more than their work, is
expected to determine its duration.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops.array_api import rearrange
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from lgffn_jax.compute.ops.reference import (
    FeatureMap,
    KeyTokens,
    Moments,
    Padding,
    ReferenceOps,
    Tokens,
    apply_normalization,
    compute_moments,
    is_patchify_conv,
    promote_to_float32,
)

Axes = tuple[int, ...]

MAX_MASKED_KEYS = 256
"""The limit on heads times keys for masked attention, whose FLOPs grow with the number of heads."""


def _sum_pair(first: Array, second: Array, axes: Axes) -> tuple[Array, Array]:
    """Sums `first` and `second` over `axes` in a single reduction."""
    zero = jnp.zeros((), first.dtype)
    return lax.reduce(
        (first, second),
        (zero, zero),
        lambda left, right: (left[0] + right[0], left[1] + right[1]),
        axes,
    )


def _is_per_channel(x: Array, axes: Axes) -> bool:
    """Returns whether reducing over `axes` gives per-channel statistics, as in BatchNorm."""
    return x.ndim - 1 not in axes


def _compute_fused_moments(x: Array, axes: Axes) -> Moments:
    """Returns the mean and biased variance, in a single pass for BatchNorm of bfloat16 `x`.

    E[x^2] - E[x]^2 suffers from cancellation, which float32 sums can tolerate only if `x` is
    bfloat16. LayerNorm's reduction of a row takes one kernel in either form.
    """
    if x.dtype != jnp.bfloat16 or not _is_per_channel(x, axes):
        return compute_moments(x, axes)
    count = math.prod(x.shape[:-1])
    mean, mean_square = (
        total / count
        for total in _sum_pair(promote_to_float32(x), jnp.square(promote_to_float32(x)), axes)
    )
    return mean, jnp.maximum(mean_square - jnp.square(mean), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def normalize_over_axes(
    x: Array, scale: Array, bias: Array, epsilon: float, axes: Axes
) -> tuple[Array, Moments]:
    """Applies LayerNorm if `axes` is the last axis, or BatchNorm if it is all the others.

    Sums are computed in pairs, each pair in one pass over `x`.

    Returns:
        The normalized array, and the (mean, variance), through which no gradient flows.
    """
    return _normalize_forward(x, scale, bias, epsilon, axes)[0]


def _normalize_forward(
    x: Array, scale: Array, bias: Array, epsilon: float, axes: Axes
) -> tuple[tuple[Array, Moments], tuple[Array, ...]]:
    """Returns the output of `normalize_over_axes`, and the residuals for its backward pass."""
    moments = _compute_fused_moments(x, axes)
    y = apply_normalization(x, *moments, scale, bias, epsilon)
    return (y, moments), (x, scale, *moments)


def _normalize_backward(
    epsilon: float, axes: Axes, residuals: tuple[Array, ...], gradients: tuple[Array, Moments]
) -> tuple[Array, Array, Array]:
    """Returns the gradients of `normalize_over_axes` with respect to `x`, `scale` and `bias`."""
    x, scale, mean, variance = residuals
    gradient = promote_to_float32(gradients[0])
    inverse_std = lax.rsqrt(variance + epsilon)
    standardized = (x - mean) * inverse_std
    summands = gradient, gradient * standardized
    d_bias, d_scale = _sum_pair(*summands, tuple(range(x.ndim - 1)))
    if _is_per_channel(x, axes):
        gradient_mean, weighted_mean = (
            term * scale / math.prod(x.shape[:-1]) for term in (d_bias, d_scale)
        )
    else:
        gradient_mean, weighted_mean = (
            (term * scale).mean(axes, keepdims=True) for term in summands
        )
    d_x = inverse_std * (gradient * scale - gradient_mean - standardized * weighted_mean)
    return d_x.astype(x.dtype), d_scale, d_bias


normalize_over_axes.defvjp(_normalize_forward, _normalize_backward)


@dataclasses.dataclass(frozen=True)
class GpuOps(ReferenceOps):
    """The ops for GPUs."""

    def matmul(self, x: Array, kernel: Array) -> Array:
        return jnp.tensordot(self._cast_operand(x), self._cast_operand(kernel), 1)

    def convolve(self, x: FeatureMap, kernel: Array, stride: int, padding: Padding) -> Array:
        """Applies a convolution, as a matmul if its windows cover `x` exactly once.

        For such a convolution XLA's gradients would transpose whole feature maps for cuDNN.
        """
        if not is_patchify_conv(x, kernel, stride, padding):
            return super().convolve(x, kernel, stride, padding)
        patches = rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=stride, j=stride)
        return self.matmul(patches, kernel.reshape(-1, kernel.shape[-1]))

    def project_then_reduce(self, x: FeatureMap, projection: Array, reduction: Array) -> Array:
        """Multiplies `projection` into the `reduction` kernel, as `FusedProjectionOps` does.

        It uses one matmul per position in the window, which needs no transposes.
        """
        ratio, _, projected_channels, out_channels = reduction.shape
        projection_rows = self._cast_operand(projection).reshape(-1, projected_channels)
        kernel_by_position = self._cast_operand(reduction).reshape(
            ratio**2, projected_channels, out_channels
        )
        fused_kernel = (
            jnp.broadcast_to(projection_rows, (ratio**2, *projection_rows.shape))
            @ kernel_by_position
        )
        kernel = fused_kernel.reshape(ratio, ratio, len(projection), -1)
        y = self.convolve(x, kernel, stride=ratio, padding=(0, 0))
        return y.reshape(*y.shape[:-1], *projection.shape[1:-1], out_channels)

    def attention(
        self, queries: Tokens, keys: KeyTokens, values: KeyTokens, num_heads: int = 1
    ) -> Tokens:
        """Computes multi-head attention without transposing the tokens, if there are few keys.

        Each head gets a copy of the keys and values that is zero outside the head's channels.
        """
        if num_heads * keys.shape[1] > MAX_MASKED_KEYS:
            return super().attention(queries, keys, values, num_heads)
        head_dim = queries.shape[-1] // num_heads
        head_mask = np.eye(num_heads, dtype=bool).repeat(head_dim, 1)[:, None]
        k, v = (
            lax.collapse(jnp.where(head_mask, self._cast_operand(array)[:, None], 0), 1, 3)
            for array in (keys, values)
        )
        dot_products = jnp.einsum("btc,bnc->btn", self._cast_operand(queries), k)
        scores = promote_to_float32(dot_products) / math.sqrt(head_dim)
        weights = self.softmax(rearrange(scores, "b t (h n) -> b t h n", h=num_heads))
        return self._cast_operand(weights).reshape(scores.shape) @ v

    def softmax(self, scores: Array) -> Array:
        with jax.softmax_custom_jvp(True):  # The gradient then needs only the output.
            return jax.nn.softmax(scores)

    def layer_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
        return normalize_over_axes(x, scale, bias, epsilon, (x.ndim - 1,))[0]

    def batch_norm(
        self, x: FeatureMap, scale: Array, bias: Array, epsilon: float
    ) -> tuple[FeatureMap, Moments]:
        return normalize_over_axes(x, scale, bias, epsilon, (0, 1, 2))

    def apply_to_pair[Tree](
        self, function: Callable[[Any], Array], first_weights: Tree, second_weights: Tree
    ) -> tuple[Array, Array]:
        """Calls `function` once, with both sets of weights stacked on the second-to-last axis."""
        stacked_outputs = function(
            jax.tree.map(lambda *pair: jnp.stack(pair, -2), first_weights, second_weights)
        )
        # XLA would fuse these slices into the next matmul, and then can't always compile it.
        return lax.optimization_barrier((stacked_outputs[..., 0, :], stacked_outputs[..., 1, :]))

    def compute_gradient_norm[Tree](self, gradients: Tree) -> tuple[Tree, Array]:
        """Returns the gradients as slices of one flat buffer, and their global L2 norm.

        XLA merges kernels that read the same buffer, so the optimizer needs one kernel per array
        size instead of several per array. The optimizer state keeps its structure.
        """
        flat_gradients, unravel = ravel_pytree(gradients)
        flat_gradients = lax.optimization_barrier(flat_gradients)
        return unravel(flat_gradients), jnp.linalg.norm(flat_gradients)
