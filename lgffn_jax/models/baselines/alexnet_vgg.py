"""Defines AlexNet and VGG16 as in torchvision: convolutions, then three dense layers."""

import math
from collections.abc import Callable

import jax
import numpy as np
from einops.array_api import rearrange
from flax import nnx
from jax import Array
from jaxtyping import Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import Classifier, FeatureMaps, Images, Logits
from lgffn_jax.models.initializers import normal, pytorch_uniform, zeros
from lgffn_jax.models.layers import Conv, Linear, MaxPool, create_pytorch_linear, dropout

HIDDEN_WIDTH = 4096
VGG_STAGE_WIDTHS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))


def adaptive_average_pool(x: FeatureMap, output_size: int) -> Float[Array, "batch features"]:
    """Applies PyTorch's adaptive average pooling, and flattens the result channels first.

    The pooled height and width are `output_size`, which may exceed those of `x`.
    """

    def build_pooling_matrix(length: int) -> np.ndarray:
        """Builds the (`length`, `output_size`) matrix that averages the windows of one axis."""
        matrix = np.zeros((length, output_size), np.float32)
        for index in range(output_size):
            matrix[
                index * length // output_size : math.ceil((index + 1) * length / output_size), index
            ] = 1
        return matrix / matrix.sum(0)

    pooled_width = rearrange(x, "b h w c -> b c h w") @ build_pooling_matrix(x.shape[2])
    return rearrange(pooled_width.mT @ build_pooling_matrix(x.shape[1]), "b c w h -> b (c h w)")


class AlexNet(Classifier):
    """AlexNet, with PyTorch's default initialization."""

    def __init__(self, _: Architecture, num_classes: int, rng: Generator) -> None:
        def create_conv_relu(
            in_channels: int,
            out_channels: int,
            kernel_size: int,
            stride: int = 1,
            padding: int | None = None,
        ) -> nnx.Sequential:
            initializer = pytorch_uniform(kernel_size * kernel_size * in_channels)
            layer = Conv(
                in_channels,
                out_channels,
                kernel_size,
                stride,
                padding=padding,
                kernel_init=initializer,
                bias_init=initializer,
                rng=rng,
            )
            return nnx.Sequential(layer, jax.nn.relu)

        self.stack = nnx.Sequential(
            create_conv_relu(3, 64, kernel_size=11, stride=4, padding=2),
            MaxPool(3, stride=2),
            create_conv_relu(64, 192, kernel_size=5),
            MaxPool(3, stride=2),
            create_conv_relu(192, 384, kernel_size=3),
            create_conv_relu(384, 256, kernel_size=3),
            create_conv_relu(256, 256, kernel_size=3),
        )
        self.pool = MaxPool(3, stride=2)
        self.dense1 = create_pytorch_linear(256 * 6 * 6, HIDDEN_WIDTH, rng)
        self.dense2 = create_pytorch_linear(HIDDEN_WIDTH, HIDDEN_WIDTH, rng)
        self.linear = create_pytorch_linear(HIDDEN_WIDTH, num_classes, rng)

    def forward_features(self, images: Images) -> FeatureMaps:
        return {"local": self.stack(images)}

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        x = adaptive_average_pool(self.pool(features["local"]), output_size=6)
        x = jax.nn.relu(self.dense1(dropout(x, dropout_key, layer_index=1)))
        x = jax.nn.relu(self.dense2(dropout(x, dropout_key, layer_index=2)))
        return self.linear(x)


class Vgg16(Classifier):
    """VGG16 without batch normalization."""

    def __init__(self, _: Architecture, num_classes: int, rng: Generator) -> None:
        layers: list[Callable[[Array], Array]] = []
        in_channels = 3
        for stage_widths in VGG_STAGE_WIDTHS:
            for out_channels in stage_widths:
                layers += [
                    Conv(in_channels, out_channels, kernel_size=3, bias_init=zeros, rng=rng),
                    jax.nn.relu,
                ]
                in_channels = out_channels
            layers.append(MaxPool(2, stride=2))
        *feature_layers, self.pool = layers
        self.stack = nnx.Sequential(*feature_layers)
        self.dense1 = Linear(512 * 7 * 7, HIDDEN_WIDTH, rng, kernel_init=normal(0.01))
        self.dense2 = Linear(HIDDEN_WIDTH, HIDDEN_WIDTH, rng, kernel_init=normal(0.01))
        self.linear = Linear(HIDDEN_WIDTH, num_classes, rng, kernel_init=normal(0.01))

    def forward_features(self, images: Images) -> FeatureMaps:
        return {"local": self.stack(images)}

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        x = adaptive_average_pool(self.pool(features["local"]), output_size=7)
        x = dropout(jax.nn.relu(self.dense1(x)), dropout_key, layer_index=1)
        x = dropout(jax.nn.relu(self.dense2(x)), dropout_key, layer_index=2)
        return self.linear(x)
