"""Implements the Feature Fuse Block (section 3.4, equations 5 and 6)."""

import functools
import math
from collections.abc import Iterable

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap
from lgffn_jax.models.attention import PatchProjection, flatten_to_tokens
from lgffn_jax.models.initializers import create_parameter, transformer_normal, zeros
from lgffn_jax.models.layers import Layer

OtherFeatureMap = Float[Array, "batch other_height other_width other_channels"]


class CrossAttention(Layer):
    """Single-head Attention(target, SR(source W^K), SR(source W^V)), so d_head is C.

    With `gated`, a learned per-channel gate scales the values.
    """

    def __init__(
        self, dim: int, source_dim: int, reduction_ratio: int, gated: bool, rng: Generator
    ) -> None:
        super().__init__()
        self.key = create_parameter(transformer_normal, rng, source_dim, dim)
        self.value = create_parameter(transformer_normal, rng, source_dim, dim)
        self.reduce = PatchProjection(dim, dim, reduction_ratio, rng)
        # Initialized to zero, so that fusion initially leaves a pretrained branch unchanged.
        self.gate = create_parameter(zeros, rng, dim) if gated else None

    def __call__(self, target: FeatureMap, source: OtherFeatureMap) -> FeatureMap:
        projections = jnp.asarray(self.key[...]), jnp.asarray(self.value[...])
        reduced = self.ops.apply_to_pair(functools.partial(self.reduce, source), *projections)
        keys, values = map(flatten_to_tokens, reduced)
        if self.gate is not None:
            values = values * self.gate[...].astype(values.dtype)
        return self.ops.attention(flatten_to_tokens(target), keys, values).reshape(target.shape)

    def compute_received_attention(
        self, target: FeatureMap, source: OtherFeatureMap
    ) -> Float[Array, "batch rows columns"]:
        """Returns the attention weight of each `source` region, averaged over `target` tokens."""
        keys = self.reduce(source, jnp.asarray(self.key[...]))
        scores = (
            flatten_to_tokens(target) @ flatten_to_tokens(keys).mT / math.sqrt(target.shape[-1])
        )
        return self.ops.softmax(scores).mean(1).reshape(keys.shape[:-1])


class FeatureFuseBlock(nnx.Module):
    """Residual cross-attention between the local (ResNet) and global (transformer) feature maps."""

    def __init__(
        self,
        dims: tuple[int, int],
        reduction_ratios: tuple[int, int],
        fusion: str,
        gated: bool,
        rng: Generator,
    ) -> None:
        """Creates the cross-attention layers.

        Args:
            dims: The channels of the local and the global feature map.
            reduction_ratios: The spatial reduction of the local and the global feature map.
            fusion: The directions to fuse in, one of `FUSION_MODES`.
            gated: Whether each direction has a gate that is initialized to zero.
            rng: The generator of the initial weights.
        """

        def create_attention(
            direction: str, dim: int, source_dim: int, reduction_ratio: int
        ) -> CrossAttention | None:
            """Creates the layer for `direction`, or returns None if `fusion` disables it."""
            if fusion not in (direction, "both"):
                return None
            return CrossAttention(dim, source_dim, reduction_ratio, gated, rng)

        local_dim, global_dim = dims
        local_ratio, global_ratio = reduction_ratios
        self.global_to_local = create_attention(
            "global_to_local", local_dim, global_dim, global_ratio
        )
        self.local_to_global = create_attention(
            "local_to_global", global_dim, local_dim, local_ratio
        )

    def __call__(
        self, local_map: FeatureMap, global_map: OtherFeatureMap
    ) -> tuple[FeatureMap, OtherFeatureMap]:
        """Returns the fused local and global maps. Both directions read the unfused inputs."""
        fused_local, fused_global = local_map, global_map
        if self.global_to_local:
            fused_local = self.global_to_local(local_map, global_map) + local_map  # Equation 5
        if self.local_to_global:
            fused_global = self.local_to_global(global_map, local_map) + global_map  # Equation 6
        return fused_local, fused_global

    def compute_attention_maps(
        self, local_map: FeatureMap, global_map: OtherFeatureMap
    ) -> dict[str, Array]:
        """Returns the attention that the source map receives, for each enabled fusion direction."""
        maps = {}
        if self.global_to_local:
            maps["global_to_local"] = self.global_to_local.compute_received_attention(
                local_map, global_map
            )
        if self.local_to_global:
            maps["local_to_global"] = self.local_to_global.compute_received_attention(
                global_map, local_map
            )
        return maps


def stack_attention_maps(
    blocks: Iterable[FeatureFuseBlock], block_inputs: Iterable[tuple[Array, Array]]
) -> dict[str, Float[Array, "batch _ _ stages"]]:
    """Returns each fusion direction's attention maps, with the stages stacked on the last axis."""
    maps_by_stage = [
        block.compute_attention_maps(*feature_maps)
        for block, feature_maps in zip(blocks, block_inputs, strict=True)
    ]
    return {
        direction: jnp.stack([stage_maps[direction] for stage_maps in maps_by_stage], -1)
        for direction in maps_by_stage[0]
    }
