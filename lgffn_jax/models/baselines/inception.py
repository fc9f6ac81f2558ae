"""Defines Inception-V3 as in torchvision, without the auxiliary head, which needs 299 px images."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import Classifier, FeatureMaps, Images, Logits, global_average_pool
from lgffn_jax.models.initializers import normal, pytorch_uniform
from lgffn_jax.models.layers import BatchNorm, Conv, Linear, MaxPool, dropout


class ConvSpec(NamedTuple):
    """The specification of a convolution followed by BatchNorm and ReLU."""

    out_channels: int
    kernel_size: int | tuple[int, int] = 1
    stride: int = 1
    padding: int | None = None


class BranchesSpec:
    """The specification of parallel branches that share an input, with concatenated outputs."""

    def __init__(self, *branches: list["LayerSpec"]) -> None:
        self.branches = branches


LayerSpec = ConvSpec | BranchesSpec | str
MAX_POOL = "max"
AVERAGE_POOL = "average"
ROW_KERNEL = (1, 7)
COLUMN_KERNEL = (7, 1)


def _create_strided_conv_spec(out_channels: int) -> ConvSpec:
    """Returns an unpadded 3x3 convolution of stride 2."""
    return ConvSpec(out_channels, 3, stride=2, padding=0)


def _create_block_a_spec(pool_channels: int) -> BranchesSpec:
    """Returns torchvision's `InceptionA` block."""
    return BranchesSpec(
        [ConvSpec(64)],
        [ConvSpec(48), ConvSpec(64, 5)],
        [ConvSpec(64), ConvSpec(96, 3), ConvSpec(96, 3)],
        [AVERAGE_POOL, ConvSpec(pool_channels)],
    )


def _create_block_c_spec(mid_channels: int) -> BranchesSpec:
    """Returns torchvision's `InceptionC` block, with factorized 7x7 convolutions."""
    return BranchesSpec(
        [ConvSpec(192)],
        [ConvSpec(mid_channels), ConvSpec(mid_channels, ROW_KERNEL), ConvSpec(192, COLUMN_KERNEL)],
        [
            ConvSpec(mid_channels),
            ConvSpec(mid_channels, COLUMN_KERNEL),
            ConvSpec(mid_channels, ROW_KERNEL),
            ConvSpec(mid_channels, COLUMN_KERNEL),
            ConvSpec(192, ROW_KERNEL),
        ],
        [AVERAGE_POOL, ConvSpec(192)],
    )


_ROW_AND_COLUMN_CONVS = BranchesSpec([ConvSpec(384, (1, 3))], [ConvSpec(384, (3, 1))])
_BLOCK_B = BranchesSpec(
    [_create_strided_conv_spec(384)],
    [ConvSpec(64), ConvSpec(96, 3), _create_strided_conv_spec(96)],
    [MAX_POOL],
)
_BLOCK_D = BranchesSpec(
    [ConvSpec(192), _create_strided_conv_spec(320)],
    [
        ConvSpec(192),
        ConvSpec(192, ROW_KERNEL),
        ConvSpec(192, COLUMN_KERNEL),
        _create_strided_conv_spec(192),
    ],
    [MAX_POOL],
)
_BLOCK_E = BranchesSpec(
    [ConvSpec(320)],
    [ConvSpec(384), _ROW_AND_COLUMN_CONVS],
    [ConvSpec(448), ConvSpec(384, 3), _ROW_AND_COLUMN_CONVS],
    [AVERAGE_POOL, ConvSpec(192)],
)
LAYER_SPECS: list[LayerSpec] = [
    _create_strided_conv_spec(32),
    ConvSpec(32, 3, padding=0),
    ConvSpec(64, 3),
    MAX_POOL,
    ConvSpec(80),
    ConvSpec(192, 3, padding=0),
    MAX_POOL,
    _create_block_a_spec(32),
    _create_block_a_spec(64),
    _create_block_a_spec(64),
    _BLOCK_B,
    _create_block_c_spec(128),
    _create_block_c_spec(160),
    _create_block_c_spec(160),
    _create_block_c_spec(192),
    _BLOCK_D,
    _BLOCK_E,
    _BLOCK_E,
]


class ParallelBranches(nnx.Module):
    """A module that applies each branch to the input, and concatenates the outputs' channels."""

    def __init__(self, branches: list[nnx.Sequential]) -> None:
        self.branches = nnx.List(branches)

    def __call__(self, x: FeatureMap) -> Array:
        return jnp.concatenate([branch(x) for branch in self.branches], axis=3)


def _average_pool_3x3(x: FeatureMap) -> FeatureMap:
    """Applies 3x3 average pooling with stride 1, counting the zero padding as PyTorch does."""
    return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME") / 9


def _build_layers(
    specs: list[LayerSpec], channels: int, rng: Generator
) -> tuple[nnx.Sequential, int]:
    """Builds `specs` for an input of `channels`, and returns the layers and output channels."""
    layers: list[Callable[[Array], Array]] = []
    for spec in specs:
        if isinstance(spec, ConvSpec):
            conv = Conv(
                channels,
                spec.out_channels,
                spec.kernel_size,
                spec.stride,
                padding=spec.padding,
                kernel_init=normal(0.1),
                rng=rng,
            )
            layers += [conv, BatchNorm(spec.out_channels, epsilon=1e-3), jax.nn.relu]
            channels = spec.out_channels
        elif isinstance(spec, BranchesSpec):
            branches, branch_channels = zip(
                *(_build_layers(branch_specs, channels, rng) for branch_specs in spec.branches),
                strict=True,
            )
            layers.append(ParallelBranches(list(branches)))
            channels = sum(branch_channels)
        else:
            layers.append(MaxPool(3, stride=2) if spec == MAX_POOL else _average_pool_3x3)
    return nnx.Sequential(*layers), channels


class InceptionV3(Classifier):
    """Inception-V3, with dropout before its linear head."""

    def __init__(self, _: Architecture, num_classes: int, rng: Generator) -> None:
        self.stack, channels = _build_layers(LAYER_SPECS, 3, rng)
        self.linear = Linear(
            channels, num_classes, rng, kernel_init=normal(0.1), bias_init=pytorch_uniform(channels)
        )

    def forward_features(self, images: Images) -> FeatureMaps:
        return {"local": self.stack(images)}

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.linear(dropout(global_average_pool(features["local"]), dropout_key))
