"""Implements the functions of `ReferenceOps` in the forms that XLA runs fastest on a CPU."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops.array_api import rearrange
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from lgffn_jax.compute.ops import cpu_matmul, cpu_reductions, winograd
from lgffn_jax.compute.ops.fused_projections import FusedProjectionOps
from lgffn_jax.compute.ops.reference import (
    FeatureMap,
    LinearParams,
    Moments,
    Padding,
    ReferenceOps,
    is_patchify_conv,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_stem(x: FeatureMap, kernel: Array, stride: int, padding: Padding) -> Array:
    """Applies a convolution of few channels, like ResNet's first, with a fast kernel gradient."""
    return ReferenceOps().convolve(x, kernel, stride, padding)


def _convolve_stem_forward(
    x: Array, kernel: Array, stride: int, padding: Padding
) -> tuple[Array, tuple[Array, Array]]:
    """Returns the output of `_convolve_stem`, and the residuals for its backward pass."""
    return ReferenceOps().convolve(x, kernel, stride, padding), (x, kernel)


def _convolve_stem_backward(
    stride: int, padding: Padding, residuals: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    """Returns the gradients of `x` and `kernel`. The kernel's is one im2col matmul."""
    x, kernel = residuals
    _, input_vjp = jax.vjp(lambda x: ReferenceOps().convolve(x, kernel, stride, padding), x)
    (d_x,) = input_vjp(gradient)

    # With one plane per channel and stride phase, the pixels of each kernel tap are contiguous.
    pad_widths = [
        (pad, pad + -(length + 2 * pad) % stride)
        for length, pad in zip(x.shape[1:3], padding, strict=True)
    ]
    padded = jnp.pad(x, [(0, 0), *pad_widths, (0, 0)])
    planes = lax.optimization_barrier(
        rearrange(padded, "b (h i) (w j) c -> i j c b h w", i=stride, j=stride)
    )
    _, height, width, out_channels = gradient.shape
    offsets = [divmod(tap, stride) for tap in range(len(kernel))]
    taps = [
        planes[i, j, ..., top : top + height, left : left + width]
        for top, i in offsets
        for left, j in offsets
    ]
    gradient_rows = gradient.reshape(-1, out_channels)
    tap_matrix = jnp.stack(taps).reshape(-1, len(gradient_rows))
    d_kernel = cpu_matmul.batched_matmul(tap_matrix, gradient_rows).reshape(kernel.shape)
    return d_x, d_kernel


_convolve_stem.defvjp(_convolve_stem_forward, _convolve_stem_backward)


def _extract_patches(x: FeatureMap, patch_size: int) -> Array:
    """Flattens each non-overlapping square patch of `x` into the last axis.

    The patches are materialized before their axes are merged, which XLA copies twice as fast.
    """
    patches = rearrange(
        cpu_matmul.force_row_major(x), "b (h i) (w j) c -> b h w i j c", i=patch_size, j=patch_size
    )
    return lax.collapse(cpu_matmul.force_row_major(patches), 3)


def _extract_strided_windows(x: FeatureMap) -> Array:
    """Flattens each 3x3 window of `x`, at stride 2 and padding 1, into the last axis (im2col).

    It uses only unstrided slices, whose gradients are fast.
    """
    _, height, width, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    phases = rearrange(padded, "b (h i) (w j) c -> i j b h w c", i=2, j=2)
    taps = [
        phases[i % 2, j % 2, :, i // 2 : i // 2 + height // 2, j // 2 : j // 2 + width // 2]
        for i, j in itertools.product(range(3), repeat=2)
    ]
    return jnp.concatenate(taps, -1)


@dataclasses.dataclass(frozen=True)
class CpuOps(FusedProjectionOps):
    """The ops for one CPU device.

    In mixed precision the feature maps stay float32. So do the matmuls of Winograd convolution,
    which amplifies rounding error.
    """

    def matmul(self, x: Array, kernel: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        return cpu_matmul.matmul(self.bfloat16, rows, kernel).reshape(*x.shape[:-1], -1)

    def convolve(self, x: FeatureMap, kernel: Array, stride: int, padding: Padding) -> Array:
        """Dispatches to the fastest algorithm for the kernel's shape, `stride` and `padding`."""
        height, width, in_channels, out_channels = kernel.shape
        if is_patchify_conv(x, kernel, stride, padding):
            return self.matmul(_extract_patches(x, stride), kernel.reshape(-1, out_channels))
        if in_channels == 3 and height == width:
            return _convolve_stem(x, kernel, stride, padding)
        if (height, width, stride, padding) == (3, 3, 1, (1, 1)):
            return winograd.convolve(x, kernel)
        if (height, width, padding) == (1, 1, (0, 0)):
            return self.matmul(x[:, ::stride, ::stride], kernel[0, 0])
        has_even_size = x.shape[1] % 2 == x.shape[2] % 2 == 0
        if (height, width, stride, padding) == (3, 3, 2, (1, 1)) and has_even_size:
            return self.matmul(_extract_strided_windows(x), kernel.reshape(-1, out_channels))
        return ReferenceOps().convolve(x, kernel, stride, padding)

    def convolve_depthwise(self, x: FeatureMap, kernel: Array) -> Array:
        """Sums nine shifted elementwise products, since XLA has no fast grouped convolution."""
        _, height, width, _ = x.shape
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        taps = itertools.product(range(3), repeat=2)
        products = (padded[:, i : i + height, j : j + width] * kernel[i, j] for i, j in taps)
        return functools.reduce(jnp.add, products)

    def _cast_operand(self, x: Array) -> Array:
        """Returns `x` unchanged: attention's matmuls are too small to benefit from bfloat16."""
        return x

    def feed_forward(
        self, x: Array, expand_params: LinearParams, contract_params: LinearParams
    ) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        y = cpu_matmul.feed_forward(self.bfloat16, rows, expand_params, contract_params)
        return y.reshape(x.shape)

    def softmax(self, scores: Array) -> Array:
        return cpu_reductions.softmax(scores)

    def layer_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
        return cpu_reductions.layer_norm(x, scale, bias, epsilon)

    def batch_norm(
        self, x: FeatureMap, scale: Array, bias: Array, epsilon: float
    ) -> tuple[FeatureMap, Moments]:
        return cpu_reductions.batch_norm(x, scale, bias, epsilon)

    def max_pool(self, x: FeatureMap, kernel_size: int, stride: int, padding: int) -> Array:
        """Applies max pooling, one axis at a time in the case that `max_pool_1d` supports."""
        if (kernel_size, stride, padding) == (3, 2, 1) and x.shape[1] % 2 == x.shape[2] % 2 == 0:
            return cpu_reductions.max_pool_1d(cpu_reductions.max_pool_1d(x, axis=2), axis=1)
        return super().max_pool(x, kernel_size, stride, padding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedCpuOps(CpuOps):
    """The ops for several CPU devices, as in multi-host training without GPUs.

    `CpuOps` merges the batch axis with other axes, so XLA would gather the whole batch on every
    device. Here `shard_map` applies those ops to each device's shard instead.
    """

    batch_sharding: NamedSharding

    def _apply_per_shard(self, operation: Callable[..., Array], x: Array, *weights: Any) -> Array:
        """Applies `operation` to each device's shard of `x`, with `weights` replicated."""
        batch_spec = self.batch_sharding.spec
        in_specs = batch_spec, *[PartitionSpec()] * len(weights)
        sharded_operation = jax.shard_map(
            operation,
            mesh=self.batch_sharding.mesh,
            in_specs=in_specs,
            out_specs=batch_spec,
            check_vma=False,
        )
        return sharded_operation(x, *weights)

    def matmul(self, x: Array, kernel: Array) -> Array:
        if x.ndim == 2:  # A product of two weights, or a head, whose rows XLA can shard itself.
            return super().matmul(x, kernel)
        return self._apply_per_shard(CpuOps(self.bfloat16).matmul, x, kernel)

    def convolve(self, x: FeatureMap, kernel: Array, stride: int, padding: Padding) -> Array:
        return self._apply_per_shard(
            lambda x, kernel: CpuOps(self.bfloat16).convolve(x, kernel, stride, padding), x, kernel
        )

    def feed_forward(
        self, x: Array, expand_params: LinearParams, contract_params: LinearParams
    ) -> Array:
        return self._apply_per_shard(
            CpuOps(self.bfloat16).feed_forward, x, expand_params, contract_params
        )

    def max_pool(self, x: FeatureMap, kernel_size: int, stride: int, padding: int) -> Array:
        return self._apply_per_shard(
            lambda x: CpuOps().max_pool(x, kernel_size, stride, padding), x
        )
