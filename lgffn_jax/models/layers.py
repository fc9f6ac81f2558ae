"""Defines layers with PyTorch's conventions, which the paper used and which differ from Flax's."""

import math

import jax
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import (
    FeatureMap,
    LinearParams,
    ReferenceOps,
    apply_normalization,
)
from lgffn_jax.models.initializers import (
    Initializer,
    create_parameter,
    he_normal,
    pytorch_uniform,
    transformer_normal,
    zeros,
)


class Layer(nnx.Module):
    """A module with `ops` and `training` attributes, which `clone_with_ops` sets model-wide."""

    def __init__(self) -> None:
        self.ops = ReferenceOps()
        self.training = False


class Linear(Layer):
    """A fully connected layer, by default with a transformer's initialization."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rng: Generator,
        kernel_init: Initializer = transformer_normal,
        bias_init: Initializer = zeros,
    ) -> None:
        super().__init__()
        self.kernel = create_parameter(kernel_init, rng, in_features, out_features)
        self.bias = create_parameter(bias_init, rng, out_features)

    @property
    def weights(self) -> LinearParams:
        """The (kernel, bias)."""
        return self.kernel[...], self.bias[...]

    def __call__(self, x: Float[Array, "*rows in_features"]) -> Float[Array, "*rows out_features"]:
        return self.ops.affine(x, *self.weights)


def create_pytorch_linear(in_features: int, out_features: int, rng: Generator) -> Linear:
    """Creates a `Linear` with PyTorch's default initialization."""
    initializer = pytorch_uniform(in_features)
    return Linear(in_features, out_features, rng, kernel_init=initializer, bias_init=initializer)


class Conv(Layer):
    """A 2D convolution.

    The defaults are ResNet's: padding of half the kernel size, and no bias since BatchNorm follows.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int = 1,
        *,
        padding: int | None = None,
        kernel_init: Initializer = he_normal,
        bias_init: Initializer | None = None,
        rng: Generator,
    ) -> None:
        super().__init__()
        height, width = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        self.kernel = create_parameter(kernel_init, rng, height, width, in_channels, out_channels)
        self.bias = create_parameter(bias_init, rng, out_channels) if bias_init else None
        self.stride = stride
        self.padding = (height // 2, width // 2) if padding is None else (padding, padding)

    def __call__(self, x: FeatureMap) -> Float[Array, "batch new_height new_width out_channels"]:
        y = self.ops.convolve(x, self.kernel[...], self.stride, self.padding)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class MaxPool(Layer):
    """A 2D max pooling layer with square windows."""

    def __init__(self, kernel_size: int, stride: int, padding: int = 0) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding

    def __call__(self, x: FeatureMap) -> Float[Array, "batch new_height new_width channels"]:
        return self.ops.max_pool(x, self.kernel_size, self.stride, self.padding)


def dropout(x: Array, key: Array | None, layer_index: int = 0) -> Array:
    """Applies dropout at a rate of 0.5, or returns `x` if `key` is None.

    Only the training step passes a key. `layer_index` is folded into it, so each layer has an
    independent mask.
    """
    if key is None:
        return x
    return 2 * x * jax.random.bernoulli(jax.random.fold_in(key, layer_index), 0.5, x.shape)


class Norm(Layer):
    """The base class of the normalization layers, with a per-channel scale and bias."""

    def __init__(self, num_features: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.scale = nnx.Param(np.ones(num_features, np.float32))
        self.bias = nnx.Param(np.zeros(num_features, np.float32))
        self.epsilon = epsilon

    @property
    def norm_arguments(self) -> tuple[Array, Array, float]:
        """The (scale, bias, epsilon) that the normalization ops take."""
        return self.scale[...], self.bias[...], self.epsilon


class LayerNorm(Norm):
    """Layer normalization over the channel axis."""

    def __call__(self, x: Float[Array, "*rows channels"]) -> Float[Array, "*rows channels"]:
        return self.ops.layer_norm(x, *self.norm_arguments)


class BatchNorm(Norm):
    """Batch normalization, with statistics over the whole batch across all devices."""

    MOMENTUM = 0.9

    def __init__(self, num_features: int, epsilon: float = 1e-5) -> None:
        super().__init__(num_features, epsilon)
        self.mean = nnx.BatchStat(np.zeros(num_features, np.float32))
        self.variance = nnx.BatchStat(np.ones(num_features, np.float32))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        """Normalizes `x`. In training mode it also updates the running statistics."""
        if not self.training:
            return apply_normalization(x, self.mean[...], self.variance[...], *self.norm_arguments)
        y, (mean, variance) = self.ops.batch_norm(x, *self.norm_arguments)
        count = math.prod(x.shape[:-1])
        # PyTorch's running variance is unbiased, unlike Flax's.
        unbiased_variance = variance * (count / max(count - 1, 1))
        for running_statistic, batch_statistic in (
            (self.mean, mean),
            (self.variance, unbiased_variance),
        ):
            running_statistic[...] = (
                self.MOMENTUM * running_statistic[...]
                + (1 - self.MOMENTUM) * batch_statistic.ravel()
            )
        return y
