"""Detects background (empty glass), which is bright, pale and smooth, and tinted by the lamp."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from lgffn_jax.imaging.decoding import RgbImage

Mask = Bool[np.ndarray, "height width"]
FloatImage = Float[np.ndarray, "height width"]
RgbValues = Float[np.ndarray, "*pixels 3"]

MIN_BACKGROUND_INTENSITY = 110
CLIPPED_INTENSITY = 253
"""The intensity from which a pixel was clipped or never scanned, so doesn't show the tint."""
MAX_BACKGROUND_SATURATION = 0.27
"""The maximum range of the background's three channels, as a fraction of the brightest."""
MAX_BACKGROUND_GREEN_DEFICIT = 0.066
"""The maximum `compute_green_deficit` of an empty field. A higher value indicates eosin."""
MIN_STAIN_CHROMA = 10
"""The minimum distance of a clearly stained pixel from the background tint, in 8-bit levels."""
MIN_BLANK_FRACTION = 0.9
BLOCKS_PER_AXIS = 16
MAX_BLOCK_SIZE = 3
TINTED_BACKGROUND_TOLERANCE = 3
"""The brightness variation allowed within a patch of tinted background, in 8-bit levels."""
GRAY_BACKGROUND_TOLERANCE = 20
"""The brightness variation allowed within a patch of gray background, in 8-bit levels."""


def is_background_color(colors: RgbValues) -> Bool[np.ndarray, "*pixels"]:
    """Returns whether each color is bright and unsaturated enough to be background."""
    min_channel = colors.min(-1)
    max_channel = colors.max(-1)
    return (min_channel > MIN_BACKGROUND_INTENSITY) & (
        min_channel > (1 - MAX_BACKGROUND_SATURATION) * max_channel
    )


def compute_green_deficit(colors: RgbValues) -> Float[np.ndarray, "*pixels"]:
    """Computes the fraction by which green is below the mean of red and blue.

    This measures staining, because hematoxylin and eosin both absorb green the most.
    """
    return 1 - 2 * colors[..., 1] / (colors[..., 0] + colors[..., 2] + 1)


def compute_residual_chroma(
    colors: RgbValues, background_color: RgbValues
) -> tuple[np.ndarray, np.ndarray]:
    """Computes red - green and blue - green, minus the part that the background tint explains.

    The results are in 8-bit levels. Shadows, dust and white borders have all, part or none of
    that tint, so their residual is 0.
    """
    red, green, blue = (colors[..., channel].astype(np.float32) for channel in range(3))
    red = red - green
    blue = blue - green
    red_tint = float(background_color[0] / background_color[1] - 1)
    blue_tint = float(background_color[2] / background_color[1] - 1)
    projection = (red * red_tint + blue * blue_tint) / (red_tint**2 + blue_tint**2 + 1e-9)
    projection = np.clip(projection, 0, green)
    return red - projection * red_tint, blue - projection * blue_tint


def is_blank(patch: RgbImage) -> bool:
    """Returns whether at least `MIN_BLANK_FRACTION` of `patch` is background."""
    blocks = _sample_block_colors(patch)
    unclipped = blocks[blocks.min(1) < CLIPPED_INTENSITY]
    max_tissue_blocks = (1 - MIN_BLANK_FRACTION) * len(blocks)
    if len(unclipped) <= max_tissue_blocks:
        return True
    brightness = unclipped.mean(1)
    median_color = unclipped[np.argsort(brightness)[len(unclipped) // 2]]
    if (
        not is_background_color(median_color)
        or compute_green_deficit(median_color) > MAX_BACKGROUND_GREEN_DEFICIT
    ):
        return False
    # A tint may be a faded stain, which only its texture distinguishes from background.
    is_tinted = np.ptp(median_color) > TINTED_BACKGROUND_TOLERANCE
    tolerance = TINTED_BACKGROUND_TOLERANCE if is_tinted else GRAY_BACKGROUND_TOLERANCE
    is_textured = np.abs(brightness - median_color.mean()) > tolerance
    is_stained = np.hypot(*compute_residual_chroma(unclipped, median_color)) >= MIN_STAIN_CHROMA
    return bool((is_textured | is_stained).sum() <= max_tissue_blocks)


def _sample_block_colors(patch: RgbImage) -> RgbValues:
    """Returns the mean colors of small blocks on a regular grid. Averaging reduces sensor noise."""
    grid_size = min(BLOCKS_PER_AXIS, *patch.shape[:2])
    block_size = min(MAX_BLOCK_SIZE, min(patch.shape[:2]) // grid_size)
    rows, columns = (
        np.arange(grid_size) * (length - block_size) // max(grid_size - 1, 1)
        for length in patch.shape[:2]
    )
    row_sums: Any = sum((patch[rows + offset] for offset in range(block_size)), np.float32(0))
    block_sums = np.sum([row_sums[:, columns + offset] for offset in range(block_size)], 0)
    return block_sums.reshape(-1, 3) / block_size**2
