"""Computes the RGB histogram of a patch."""

import numpy as np
from jaxtyping import Float

from lgffn_jax.imaging.decoding import RgbImage

BINS_PER_CHANNEL = 16


def compute_color_histogram(patch: RgbImage) -> Float[np.ndarray, " bins"]:
    """Computes the square root of the fraction of pixels in each RGB bin.

    The square root gives weight to rare colors too, as in the Hellinger distance.
    """
    channel_bins = patch.reshape(-1, 3) // (256 // BINS_PER_CHANNEL)
    bin_indices = channel_bins @ np.array([BINS_PER_CHANNEL**2, BINS_PER_CHANNEL, 1])
    counts = np.bincount(bin_indices, minlength=BINS_PER_CHANNEL**3)
    return np.sqrt(counts / len(bin_indices)).astype(np.float32)
