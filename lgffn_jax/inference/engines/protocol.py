"""Defines the interface between the predictor and an inference engine."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, UInt8

PixelBatch = UInt8[np.ndarray, "batch image_size image_size 3"]
Logits = Float[np.ndarray, "batch classes"]
IMAGES_PER_ACCELERATOR = 256
"""The default batch size on each accelerator, counting each TTA view as an image."""
IMAGES_PER_CPU = 4
"""The default batch size on a CPU, counted likewise. Larger batches don't fit in the CPU cache."""


class EngineOutputs(NamedTuple):
    """The network's outputs for a batch, or for one image."""

    logits: Float[np.ndarray, "*batch classes"]
    embeddings: Float[np.ndarray, "*batch width"]


class Engine(Protocol):
    """A runtime that runs a network asynchronously on batches of uint8 images."""

    name: str
    precision: str
    batch_size: int
    """The size of every batch, so that one compiled program serves any number of images."""
    max_pending_batches: int
    """The number of submitted batches that keeps the engine fully utilized."""

    def submit_batch(self, pixels: PixelBatch) -> Callable[[], EngineOutputs]:
        """Starts inference without blocking, and returns a function that waits for the outputs."""
        ...
