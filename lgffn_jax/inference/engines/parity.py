"""Checks an engine's logits against the reference logits of a few test images."""

import math
from typing import NamedTuple

import numpy as np

from lgffn_jax.inference.engines.protocol import Engine, Logits, PixelBatch

PARITY_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05, "int8": 0.05}
"""The limits on `ParityCheck.compute_relative_error`. The reference for int8 is its fake-quantized
float32 graph, so int8 may differ only by the bfloat16 operations between its matrix products."""


class ParityCheck(NamedTuple):
    """Test images and their expected logits. The field names are keys in the cached .npz file."""

    pixels: PixelBatch
    expected: Logits

    def compute_relative_error(self, actual: Logits) -> float:
        """Computes the largest absolute error, divided by max(1, the largest |`expected`|)."""
        return float(np.abs(actual - self.expected).max() / max(1, np.abs(self.expected).max()))

    def measure_engine_error(self, engine: Engine) -> float:
        """Runs `engine` on the test images, and returns the relative error of its logits.

        The images repeat to fill whole batches, so every image and every batch row is checked.
        """
        image_count = len(self.pixels)
        batch_count = math.ceil(image_count / engine.batch_size)
        batch_indices = np.resize(np.arange(image_count), (batch_count, engine.batch_size))
        pending_batches = [engine.submit_batch(self.pixels[indices]) for indices in batch_indices]
        actual = np.concatenate([wait_for_outputs().logits for wait_for_outputs in pending_batches])
        expected = self.expected[batch_indices.ravel()]
        return self._replace(expected=expected).compute_relative_error(actual)

    def is_within_tolerance(self, engine: Engine) -> bool:
        """Returns whether the error of `engine` is within the tolerance for its precision."""
        return self.measure_engine_error(engine) <= PARITY_TOLERANCES[engine.precision]


def generate_parity_images(image_size: int) -> PixelBatch:
    """Generates four deterministic test images: three synthetic patches and uniform noise."""
    # Imported lazily, because a cached `ParityCheck` already has its pixels.
    from lgffn_jax.data.sources.synthetic import synthetic_patch

    rng = np.random.default_rng(0)
    patches = [synthetic_patch(rng, image_size, is_abnormal) for is_abnormal in (False, True, True)]
    return np.stack([*patches, rng.integers(0, 256, (image_size, image_size, 3), np.uint8)])
