"""Implements spatial-reduction attention (section 3.2, equations 1 to 4)."""

from einops.array_api import rearrange
from jax import Array
from jaxtyping import Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap, KeyTokens, Tokens
from lgffn_jax.models.initializers import create_parameter, pytorch_uniform
from lgffn_jax.models.layers import Layer, LayerNorm, Linear


def flatten_to_tokens(x: FeatureMap) -> Tokens:
    """Flattens the spatial axes of `x` into one token axis."""
    return rearrange(x, "b h w c -> b (h w) c")


class PatchProjection(Layer):
    """Norm(Reshape(x, R) W): PVT's patch embedding, and the spatial reduction SR of equation 3."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        patch_size: int,
        rng: Generator,
        overlap: bool = False,
    ) -> None:
        super().__init__()
        # PVTv2 extends each window into its neighbors and pads with zeros.
        margin = patch_size - 1 if overlap else 0
        self.stride = patch_size
        self.padding = (margin, margin)
        kernel_size = patch_size + margin
        # PVT keeps PyTorch's default initialization for its convolutions.
        initializer = pytorch_uniform(kernel_size * kernel_size * in_channels)
        self.kernel = create_parameter(
            initializer, rng, kernel_size, kernel_size, in_channels, out_channels
        )
        self.bias = create_parameter(initializer, rng, out_channels)
        self.norm = LayerNorm(out_channels)

    def __call__(
        self, x: FeatureMap, projection: Float[Array, "channels *pair projected"] | None = None
    ) -> Float[Array, "batch new_height new_width *pair out_channels"]:
        """Computes SR(x), or SR(x W) for a `projection` W.

        `projection` may stack two matrices along a middle axis: see `ReferenceOps.apply_to_pair`.
        """
        if projection is None:
            patches = self.ops.convolve(x, self.kernel[...], self.stride, self.padding)
        else:
            patches = self.ops.project_then_reduce(x, projection, self.kernel[...])
        return self.norm(patches + self.bias[...].astype(patches.dtype))


class SpatialReductionAttention(Layer):
    """Multi-head self-attention with keys and values downsampled by `reduction_ratio`."""

    def __init__(self, dim: int, num_heads: int, reduction_ratio: int, rng: Generator) -> None:
        super().__init__()
        self.query = Linear(dim, dim, rng)
        self.key = Linear(dim, dim, rng)
        self.value = Linear(dim, dim, rng)
        self.out = Linear(dim, dim, rng)
        # PVT has no reduction at a ratio of 1.
        self.reduce = (
            PatchProjection(dim, dim, reduction_ratio, rng) if reduction_ratio > 1 else None
        )
        self.num_heads = num_heads

    def __call__(self, x: FeatureMap) -> FeatureMap:
        reduced: KeyTokens = flatten_to_tokens(self.reduce(x) if self.reduce else x)
        keys, values = self.ops.apply_to_pair(
            lambda weights: self.ops.affine(reduced, *weights),
            self.key.weights,
            self.value.weights,
        )
        attended = self.ops.projected_attention(
            flatten_to_tokens(x), self.query.weights, keys, values, self.out.weights, self.num_heads
        )
        return attended.reshape(x.shape)
