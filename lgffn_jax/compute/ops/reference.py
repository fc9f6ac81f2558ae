"""Defines the reference ops, which follow the paper's equations and the textbook definitions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from einops.array_api import rearrange, reduce
from jax import Array, lax
from jaxtyping import Float

FeatureMap = Float[Array, "batch height width channels"]
Tokens = Float[Array, "batch tokens channels"]
KeyTokens = Float[Array, "batch keys channels"]
Moments = tuple[Array, Array]
Padding = tuple[int, int]
LinearParams = tuple[Array, Array]
"""The (kernel, bias) of a linear layer."""


@dataclasses.dataclass(frozen=True)
class ReferenceOps:
    """The reference implementation of each op. Subclasses compute the same functions faster."""

    bfloat16: bool = False
    """Whether to use mixed precision. Weights, norm statistics and softmax stay float32."""

    def matmul(
        self, x: Float[Array, "*rows in_features"], kernel: Float[Array, "in_features out_features"]
    ) -> Float[Array, "*rows out_features"]:
        """Multiplies the last axis of `x` by `kernel`."""
        return self._cast_operand(x) @ self._cast_operand(kernel)

    def convolve(
        self,
        x: FeatureMap,
        kernel: Float[Array, "kernel_height kernel_width channels out_channels"],
        stride: int,
        padding: Padding,
    ) -> Float[Array, "batch new_height new_width out_channels"]:
        """Applies a 2D convolution, with zero `padding` (vertical, horizontal) at both ends."""
        return lax.conv_general_dilated(
            self._cast_operand(x),
            self._cast_operand(kernel),
            window_strides=(stride, stride),
            # Explicit, since "SAME" pads asymmetrically at stride 2.
            padding=[(amount, amount) for amount in padding],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    def convolve_depthwise(
        self, x: FeatureMap, kernel: Float[Array, "3 3 1 channels"]
    ) -> FeatureMap:
        """Applies a 3x3 depthwise convolution with stride 1 and zero padding 1."""
        return lax.conv_general_dilated(
            self._cast_operand(x),
            self._cast_operand(kernel),
            window_strides=(1, 1),
            padding=[(1, 1), (1, 1)],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1],
        )

    def project_then_reduce(
        self,
        x: FeatureMap,
        projection: Float[Array, "channels out_channels"],
        reduction: Float[Array, "ratio ratio out_channels out_channels"],
    ) -> Float[Array, "batch new_height new_width out_channels"]:
        """Computes Reshape(x W, R) W^S, the linear part of SR(x W) in equations 5 and 6.

        `projection` is W, and `reduction` is W^S as a convolution kernel of size and stride R.
        """
        projected = self.matmul(x, projection)
        return self.convolve(projected, reduction, stride=len(reduction), padding=(0, 0))

    def attention(
        self, queries: Tokens, keys: KeyTokens, values: KeyTokens, num_heads: int = 1
    ) -> Tokens:
        """Computes scaled dot-product attention (equation 4) per head, and concatenates them."""
        q, k, v = (
            rearrange(self._cast_operand(x), "b n (h d) -> b h n d", h=num_heads)
            for x in (queries, keys, values)
        )
        scores = promote_to_float32(q @ k.mT) / math.sqrt(q.shape[-1])
        return rearrange(self._cast_operand(self.softmax(scores)) @ v, "b h n d -> b n (h d)")

    def projected_attention(
        self,
        x: Tokens,
        query_params: LinearParams,
        keys: KeyTokens,
        values: KeyTokens,
        out_params: LinearParams,
        num_heads: int,
    ) -> Tokens:
        """Computes attention with its query and output projections (equations 1 and 2).

        `keys` and `values` are already projected.
        """
        queries = self.affine(x, *query_params)
        return self.affine(self.attention(queries, keys, values, num_heads), *out_params)

    def affine(self, x: Array, kernel: Array, bias: Array) -> Array:
        """Computes `x @ kernel + bias`."""
        product = self.matmul(x, kernel)
        return product + bias.astype(product.dtype)

    def feed_forward(
        self, x: Array, expand_params: LinearParams, contract_params: LinearParams
    ) -> Array:
        """Applies a two-layer MLP: linear, GELU, linear."""
        return self.affine(self.gelu(self.affine(x, *expand_params)), *contract_params)

    def gelu(self, x: Array) -> Array:
        """Applies the exact GELU, not the tanh approximation."""
        return jax.nn.gelu(x, approximate=False)

    def softmax(self, scores: Array) -> Array:
        """Applies softmax over the last axis."""
        return jax.nn.softmax(scores)

    def layer_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
        """Applies layer normalization over the last axis."""
        return apply_normalization(x, *compute_moments(x, (x.ndim - 1,)), scale, bias, epsilon)

    def batch_norm(
        self, x: FeatureMap, scale: Array, bias: Array, epsilon: float
    ) -> tuple[FeatureMap, Moments]:
        """Normalizes `x` by the batch's mean and biased variance.

        Returns:
            The normalized feature map, and the (mean, variance) with gradients stopped.
        """
        moments = compute_moments(x, (0, 1, 2))
        y = apply_normalization(x, *moments, scale, bias, epsilon)
        return y, lax.stop_gradient(moments)

    def max_pool(
        self, x: FeatureMap, kernel_size: int, stride: int, padding: int
    ) -> Float[Array, "batch new_height new_width channels"]:
        """Applies max pooling over square windows, padding with negative infinity."""
        pad_widths = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
        return lax.reduce_window(
            x,
            -jnp.inf,
            lax.max,
            (1, kernel_size, kernel_size, 1),
            (1, stride, stride, 1),
            pad_widths,
        )

    def average_pool(self, x: FeatureMap) -> Float[Array, "batch half_height half_width channels"]:
        """Applies 2x2 average pooling with stride 2."""
        return reduce(x, "b (h 2) (w 2) c -> b h w c", "mean")

    def apply_to_pair[Tree](
        self, function: Callable[[Any], Array], first_weights: Tree, second_weights: Tree
    ) -> tuple[Array, Array]:
        """Applies `function` to each of two sets of weights, such as the key and value weights.

        A subclass may call `function` once, with both sets stacked along the second-to-last axis.
        `function` must preserve that axis.
        """
        return function(first_weights), function(second_weights)

    def compute_gradient_norm[Tree](self, gradients: Tree) -> tuple[Tree, Array]:
        """Returns the gradients to pass to the optimizer, and their global L2 norm."""
        return gradients, optax.tree.norm(gradients)

    def _cast_operand(self, x: Array) -> Array:
        """Casts an operand of a matmul or convolution to bfloat16 in mixed precision."""
        return x.astype(jnp.bfloat16) if self.bfloat16 else x


def is_patchify_conv(x: FeatureMap, kernel: Array, stride: int, padding: Padding) -> bool:
    """Returns whether the windows cover `x` exactly once, so that the convolution is a matmul."""
    is_divisible = x.shape[1] % stride == x.shape[2] % stride == 0
    return kernel.shape[:2] == (stride, stride) and padding == (0, 0) and is_divisible


def compute_moments(x: Array, axes: tuple[int, ...]) -> Moments:
    """Returns the mean and biased variance over `axes`, in at least float32 and with `keepdims`."""
    mean = promote_to_float32(x).mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def apply_normalization(
    x: Array, mean: Array, variance: Array, scale: Array, bias: Array, epsilon: float
) -> Array:
    """Standardizes `x` in at least float32, applies `scale` and `bias`, and restores the dtype."""
    standardized = (promote_to_float32(x) - mean) * lax.rsqrt(variance + epsilon)
    return (standardized * scale + bias).astype(x.dtype)


def promote_to_float32(x: Array) -> Array:
    """Casts `x` to at least float32, the precision that statistics need."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
