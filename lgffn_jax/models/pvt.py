"""Defines the global branch, a Pyramid Vision Transformer (PVT; sections 3.2 and 3.3).

The paper's is PVT-Tiny without position embeddings or a class token.
"""

import math
from typing import NamedTuple

from flax import nnx
from jax import Array
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap, promote_to_float32
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.attention import PatchProjection, SpatialReductionAttention
from lgffn_jax.models.base import Classifier, FeatureMaps, Images, Logits, global_average_pool
from lgffn_jax.models.initializers import create_parameter, normal, zeros
from lgffn_jax.models.layers import Layer, LayerNorm, Linear

PATCH_SIZES = (4, 2, 2, 2)
MLP_RATIOS = (8, 8, 4, 4)
REDUCTION_RATIOS = (8, 4, 2, 1)
LAYER_NORM_EPSILON = 1e-6


class PvtConfig(NamedTuple):
    """A PVT's hyperparameters. `widths` and `num_heads` have one entry per stage."""

    widths: tuple[int, ...]
    overlapping_patches: bool = False
    num_heads: tuple[int, ...] = (1, 2, 4, 8)
    blocks_per_stage: int = 2
    version: int = 1
    """1 or 2. Version 2 has a convolution in each MLP, and a LayerNorm after each stage."""


PVT_V2_B1_CONFIG = PvtConfig(
    (64, 128, 320, 512), overlapping_patches=True, num_heads=(1, 2, 5, 8), version=2
)


class FeedForward(Layer):
    """A two-layer MLP: linear, exact GELU, linear."""

    def __init__(self, dim: int, mlp_ratio: int, rng: Generator) -> None:
        super().__init__()
        self.expand = Linear(dim, mlp_ratio * dim, rng)
        self.contract = Linear(mlp_ratio * dim, dim, rng)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.ops.feed_forward(x, self.expand.weights, self.contract.weights)


class ConvolutionalFeedForward(FeedForward):
    """PVTv2's MLP, which has a 3x3 depthwise convolution before the GELU."""

    def __init__(self, dim: int, mlp_ratio: int, rng: Generator) -> None:
        super().__init__(dim, mlp_ratio, rng)
        self.kernel = create_parameter(normal(math.sqrt(2 / 9)), rng, 3, 3, 1, mlp_ratio * dim)
        self.bias = create_parameter(zeros, rng, mlp_ratio * dim)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        hidden = self.ops.convolve_depthwise(self.expand(x), self.kernel[...])
        return self.contract(self.ops.gelu(hidden + self.bias[...].astype(hidden.dtype)))


class PvtBlock(nnx.Module):
    """A pre-norm transformer encoder block with spatial-reduction attention."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        mlp_ratio: int,
        reduction_ratio: int,
        rng: Generator,
        version: int = 1,
    ) -> None:
        self.norm1 = LayerNorm(dim, LAYER_NORM_EPSILON)
        self.attention = SpatialReductionAttention(dim, num_heads, reduction_ratio, rng)
        self.norm2 = LayerNorm(dim, LAYER_NORM_EPSILON)
        feed_forward_class = FeedForward if version == 1 else ConvolutionalFeedForward
        self.feed_forward = feed_forward_class(dim, mlp_ratio, rng)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = x + self.attention(self.norm1(x))
        return x + self.feed_forward(self.norm2(x))


class PvtStage(nnx.Module):
    """One stage. `embed` and `encoders` are separate so that a fuse block can run in between."""

    def __init__(self, config: PvtConfig, stage_index: int, rng: Generator) -> None:
        in_channels, dim = (3, *config.widths)[stage_index : stage_index + 2]
        self.embed = PatchProjection(
            in_channels, dim, PATCH_SIZES[stage_index], rng, config.overlapping_patches
        )
        layers: list[PvtBlock | LayerNorm] = [
            PvtBlock(
                dim,
                num_heads=config.num_heads[stage_index],
                mlp_ratio=MLP_RATIOS[stage_index],
                reduction_ratio=REDUCTION_RATIOS[stage_index],
                rng=rng,
                version=config.version,
            )
            for _ in range(config.blocks_per_stage)
        ]
        # The last stage's LayerNorm is `Pvt.norm`.
        if config.version == 2 and stage_index < len(config.widths) - 1:
            layers.append(LayerNorm(dim, LAYER_NORM_EPSILON))
        self.encoders = nnx.Sequential(*layers)


class Pvt(Classifier):
    """A PVT classifier, whose feature map is named `global`."""

    def __init__(self, config: PvtConfig, num_classes: int, rng: Generator) -> None:
        self.widths = config.widths
        self.stages = nnx.List(
            PvtStage(config, stage_index, rng) for stage_index in range(len(self.widths))
        )
        self.norm = LayerNorm(self.widths[-1], LAYER_NORM_EPSILON)
        self.linear = Linear(self.widths[-1], num_classes, rng)

    def forward_features(self, images: Images) -> FeatureMaps:
        x = images
        for stage in self.stages:
            x = stage.encoders(stage.embed(x))
        return {"global": self.apply_final_norm(x)}

    def apply_final_norm(self, x: FeatureMap) -> FeatureMap:
        """Applies the final LayerNorm, in at least float32, to give the input of the head.

        It is part of the features because Grad-CAM on the input of a LayerNorm would cancel out.
        """
        return self.norm(promote_to_float32(x))

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.linear(global_average_pool(features["global"]))


def build_pvt_tiny(architecture: Architecture, num_classes: int, rng: Generator) -> Pvt:
    """Builds the paper's PVT-Tiny."""
    return Pvt(PvtConfig(architecture.widths, architecture.overlapping_patches), num_classes, rng)


def build_pvt_v2_b1(_: Architecture, num_classes: int, rng: Generator) -> Pvt:
    """Builds the standard PVTv2-B1, which can load pretrained weights."""
    return Pvt(PVT_V2_B1_CONFIG, num_classes, rng)
