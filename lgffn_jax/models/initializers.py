"""Implements the weight initializers of PyTorch, torchvision and PVT.

They sample with NumPy, so a seed gives the same weights on any device, and nothing is compiled.
"""

import math
from collections.abc import Callable

import numpy as np
from flax import nnx
from numpy.random import Generator

Shape = tuple[int, ...]
Initializer = Callable[[Generator, Shape], np.ndarray]


def create_parameter(initializer: Initializer, rng: Generator, *shape: int) -> nnx.Param:
    """Creates a parameter of `shape`, with values from `initializer`."""
    return nnx.Param(initializer(rng, shape))


def normal(std: float) -> Initializer:
    """Returns an initializer that samples a normal distribution with mean 0 and `std`."""
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * std


def he_normal(rng: Generator, shape: Shape) -> np.ndarray:
    """Samples a (height, width, in_channels, out_channels) kernel: He normal, fan-out mode."""
    height, width, _, out_channels = shape
    fan_out = height * width * out_channels
    return normal(math.sqrt(2 / fan_out))(rng, shape)


def pytorch_uniform(fan_in: int) -> Initializer:
    """Returns PyTorch's default kernel and bias initializer: uniform within 1 / sqrt(`fan_in`)."""
    return lambda rng, shape: (2 * rng.random(shape, np.float32) - 1) / math.sqrt(fan_in)


def zeros(_: Generator, shape: Shape) -> np.ndarray:
    """Returns float32 zeros, without consuming random numbers."""
    return np.zeros(shape, np.float32)


transformer_normal = normal(0.02)
