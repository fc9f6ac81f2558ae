"""Defines ResNet18, which is the local branch (sections 3.1 and 3.3), and the ResNet50 baseline."""

import jax
from flax import nnx
from jax import Array
from jaxtyping import Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import Classifier, FeatureMaps, Images, Logits, global_average_pool
from lgffn_jax.models.layers import BatchNorm, Conv, Layer, MaxPool, create_pytorch_linear

RESNET18_BLOCKS_PER_STAGE = 2
RESNET50_STAGE_SPECS = ((64, 3), (128, 4), (256, 6), (512, 3))
"""The (bottleneck channels, block count) of each stage."""
BOTTLENECK_EXPANSION = 4


class Stem(nnx.Module):
    """ResNet's first layers, which downsample by 4: 7x7 convolution, BatchNorm, max pool, ReLU."""

    def __init__(self, in_channels: int, out_channels: int, rng: Generator) -> None:
        self.conv = Conv(in_channels, out_channels, kernel_size=7, stride=2, rng=rng)
        self.norm = BatchNorm(out_channels)
        self.pool = MaxPool(3, stride=2, padding=1)

    def __call__(self, images: Images) -> Float[Array, "batch height//4 width//4 channels"]:
        # ReLU commutes with max pooling, and after pooling it has a quarter of the elements.
        return jax.nn.relu(self.pool(self.norm(self.conv(images))))


class Transition(Layer):
    """The paper's downsampling block: conv, BatchNorm, ReLU, BatchNorm, average pool.

    It replaces `StridedBlock`.
    """

    def __init__(self, in_channels: int, out_channels: int, rng: Generator) -> None:
        super().__init__()
        self.conv = Conv(in_channels, out_channels, kernel_size=1, rng=rng)
        self.norm1 = BatchNorm(out_channels)
        self.norm2 = BatchNorm(out_channels)

    def __call__(self, x: FeatureMap) -> Float[Array, "batch height//2 width//2 out_channels"]:
        x = self.norm2(jax.nn.relu(self.norm1(self.conv(x))))
        return self.ops.average_pool(x)


class ResidualBlock(nnx.Module):
    """ResNet's basic block: two 3x3 convolutions with an identity shortcut."""

    def __init__(self, channels: int, rng: Generator) -> None:
        self.conv1 = Conv(channels, channels, kernel_size=3, rng=rng)
        self.norm1 = BatchNorm(channels)
        self.conv2 = Conv(channels, channels, kernel_size=3, rng=rng)
        self.norm2 = BatchNorm(channels)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        hidden = jax.nn.relu(self.norm1(self.conv1(x)))
        return jax.nn.relu(x + self.norm2(self.conv2(hidden)))


class StridedBlock(nnx.Module):
    """The standard ResNet18's downsampling block. No layer has the name of one in `Transition`."""

    def __init__(self, in_channels: int, out_channels: int, rng: Generator) -> None:
        self.conv1 = Conv(in_channels, out_channels, kernel_size=3, stride=2, rng=rng)
        self.conv1_norm = BatchNorm(out_channels)
        self.conv2 = Conv(out_channels, out_channels, kernel_size=3, rng=rng)
        self.conv2_norm = BatchNorm(out_channels)
        self.shortcut = Conv(in_channels, out_channels, kernel_size=1, stride=2, rng=rng)
        self.shortcut_norm = BatchNorm(out_channels)

    def __call__(self, x: FeatureMap) -> Float[Array, "batch height//2 width//2 out_channels"]:
        hidden = jax.nn.relu(self.conv1_norm(self.conv1(x)))
        shortcut = self.shortcut_norm(self.shortcut(x))
        return jax.nn.relu(shortcut + self.conv2_norm(self.conv2(hidden)))


class ResNetStage(nnx.Module):
    """One stage. `downsample` and `blocks` are separate so that a fuse block can run in between."""

    def __init__(
        self, downsample: Stem | Transition | StridedBlock, channels: int, rng: Generator
    ) -> None:
        self.downsample = downsample
        block_count = RESNET18_BLOCKS_PER_STAGE
        if isinstance(downsample, StridedBlock):  # It counts as the stage's first block.
            block_count -= 1
        self.blocks = nnx.Sequential(*(ResidualBlock(channels, rng) for _ in range(block_count)))


class ResNet18(Classifier):
    """The paper's ResNet18 with `Transition` modules, or with `stock` the standard ResNet18.

    Only the standard one matches published pretrained weights.
    """

    def __init__(
        self, architecture: Architecture, num_classes: int, rng: Generator, stock: bool = False
    ) -> None:
        self.widths = architecture.widths
        self.stages: nnx.List[ResNetStage] = nnx.List()
        for in_channels, out_channels in zip((3, *self.widths), self.widths, strict=False):
            downsample_class: type[Stem | StridedBlock | Transition]
            if not self.stages:
                downsample_class = Stem
            elif stock:
                downsample_class = StridedBlock
            else:
                downsample_class = Transition
            self.stages.append(
                ResNetStage(downsample_class(in_channels, out_channels, rng), out_channels, rng)
            )
        self.linear = create_pytorch_linear(self.widths[-1], num_classes, rng)

    def forward_features(self, images: Images) -> FeatureMaps:
        x = images
        for stage in self.stages:
            x = stage.blocks(stage.downsample(x))
        return {"local": x}

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.linear(global_average_pool(features["local"]))


class Bottleneck(nnx.Module):
    """ResNet50's block: 1x1, 3x3 and 1x1 convolutions with a shortcut."""

    def __init__(self, in_channels: int, mid_channels: int, stride: int, rng: Generator) -> None:
        def create_conv_norm(
            in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
        ) -> nnx.Sequential:
            return nnx.Sequential(
                Conv(in_channels, out_channels, kernel_size, stride, rng=rng),
                BatchNorm(out_channels),
            )

        out_channels = BOTTLENECK_EXPANSION * mid_channels
        self.narrow = create_conv_norm(in_channels, mid_channels, kernel_size=1)
        self.spatial = create_conv_norm(mid_channels, mid_channels, kernel_size=3, stride=stride)
        self.widen = create_conv_norm(mid_channels, out_channels, kernel_size=1)
        self.shortcut = (
            create_conv_norm(in_channels, out_channels, kernel_size=1, stride=stride)
            if in_channels != out_channels
            else None
        )

    def __call__(self, x: FeatureMap) -> Float[Array, "batch new_height new_width out_channels"]:
        residual = self.widen(jax.nn.relu(self.spatial(jax.nn.relu(self.narrow(x)))))
        return jax.nn.relu(residual + (self.shortcut(x) if self.shortcut else x))


class ResNet50(Classifier):
    """ResNet50 as in torchvision, with the stride in each bottleneck's 3x3 convolution."""

    def __init__(self, _: Architecture, num_classes: int, rng: Generator) -> None:
        self.stem = Stem(3, 64, rng)
        blocks = []
        in_channels = 64
        for stage_index, (mid_channels, block_count) in enumerate(RESNET50_STAGE_SPECS):
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                blocks.append(Bottleneck(in_channels, mid_channels, stride, rng))
                in_channels = BOTTLENECK_EXPANSION * mid_channels
        self.blocks = nnx.Sequential(*blocks)
        self.linear = create_pytorch_linear(in_channels, num_classes, rng)

    def forward_features(self, images: Images) -> FeatureMaps:
        return {"local": self.blocks(self.stem(images))}

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.linear(global_average_pool(features["local"]))
