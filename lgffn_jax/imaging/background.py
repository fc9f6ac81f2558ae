"""Estimates a slide's background colors from its pale, smooth regions."""

from typing import NamedTuple

import numpy as np

from lgffn_jax.imaging.blank_detection import (
    CLIPPED_INTENSITY,
    MAX_BACKGROUND_GREEN_DEFICIT,
    RgbValues,
    compute_green_deficit,
    is_background_color,
)
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.morphology import (
    box_filter,
    compute_brightness,
    compute_local_contrast,
    downsample_image,
)

MAX_BLOCKS_PER_AXIS = 256
MIN_BLOCK_SIZE = 4
DEFAULT_BACKGROUND_INTENSITY = 245
"""The fallback for an image that is all tissue."""
MAX_BACKGROUND_CONTRAST = 0.4
"""The maximum local contrast of background, in 8-bit levels, after block averaging."""
MIN_PRIMARY_BACKGROUND_FRACTION = 0.01
"""The fraction of the image that must be pale and smooth to give a first background color."""
MIN_SECONDARY_BACKGROUND_FRACTION = 0.04
"""The fraction that must remain to give each further color."""
UNIFORM_IMAGE_FRACTION = 0.98
"""The fraction of smooth blocks above which an image is considered to show only one material."""
TINT_BIN_WIDTH = 2
MAX_TINT_DISTANCE = 4
"""The distance within which two tints are the same color, in 8-bit levels."""
GREEN_DEFICIT_MARGIN = 0.015
"""The amount by which a background color's green deficit may exceed the brightest one's."""
MIN_STAIN_SLOPE = 0.25
"""The minimum chroma that a stain gains for each level by which it is darker."""


class Background(NamedTuple):
    """The background of one slide."""

    colors: list[RgbValues]
    """Its colors, the most frequent first."""
    noise_level: float
    """The median local contrast of the most frequent color, in 8-bit levels."""


def estimate_background(image: RgbImage) -> Background:
    """Estimates the background colors of `image` and their noise level.

    There may be several colors: inside and outside the coverslip, or a scanner's fill color.
    """
    import cv2  # Late: see `limit_opencv_threads`.

    block_size = max(max(image.shape[:2]) / MAX_BLOCKS_PER_AXIS, MIN_BLOCK_SIZE)
    blocks = downsample_image(image.astype(np.float32), block_size)
    pixel_contrast = cv2.resize(
        compute_local_contrast(compute_brightness(image)),
        blocks.shape[1::-1],
        interpolation=cv2.INTER_AREA,
    )
    is_clipped = blocks.min(-1) >= CLIPPED_INTENSITY
    is_pale = (
        is_background_color(blocks)
        & ~is_clipped
        & (compute_green_deficit(blocks) < 1.5 * MAX_BACKGROUND_GREEN_DEFICIT)
    )
    # Sensor noise, unlike texture, falls to a quarter in the mean of 4 x 4 pixels.
    max_contrast = np.clip(
        0.32 * pixel_contrast, MAX_BACKGROUND_CONTRAST, 3 * MAX_BACKGROUND_CONTRAST
    )
    high_pass = blocks - box_filter(blocks, 2)
    is_smooth = box_filter(np.abs(compute_brightness(high_pass)), 2) < max_contrast
    if is_smooth.mean() > UNIFORM_IMAGE_FRACTION:
        # With nothing else in the image to compare with, a deeper pink counts as tissue.
        is_pale &= compute_green_deficit(blocks) <= MAX_BACKGROUND_GREEN_DEFICIT
    # One complex number holds red / green and blue / green, so tints can be counted and compared.
    tints = 255 * (blocks[..., ::2] / (blocks[..., 1:2] + 1e-3) - 1) @ [1, 1j]

    candidates: list[tuple[RgbValues, float]] = []
    min_fraction = MIN_PRIMARY_BACKGROUND_FRACTION
    while (is_pale & is_smooth).mean() >= min_fraction:
        tint_bins, counts = np.unique(
            np.rint(tints[is_pale & is_smooth] / TINT_BIN_WIDTH), return_counts=True
        )
        modal_tint = TINT_BIN_WIDTH * tint_bins[counts.argmax()]
        has_tint = is_pale & (np.abs(tints - modal_tint) < MAX_TINT_DISTANCE)
        is_sample = has_tint & is_smooth
        noise_level = np.median(pixel_contrast[is_sample])
        is_textured = noise_level > MAX_BACKGROUND_CONTRAST and is_smooth[has_tint].mean() < 0.8
        if not (is_textured and _is_stain(high_pass[is_sample])):
            candidates.append((np.median(blocks[is_sample], 0), float(noise_level)))
            min_fraction = MIN_SECONDARY_BACKGROUND_FRACTION
        is_pale &= ~has_tint
    if not candidates:
        intensity = 255 if is_clipped.any() else DEFAULT_BACKGROUND_INTENSITY
        return Background([np.full(3, intensity, np.float32)], 0)

    # A candidate that is pinker than the brightest one is smooth tissue.
    brightest_color = max((color for color, _ in candidates), key=np.sum)
    max_deficit = max(float(compute_green_deficit(brightest_color)), 0) + GREEN_DEFICIT_MARGIN
    accepted = [
        (color, noise) for color, noise in candidates if compute_green_deficit(color) < max_deficit
    ]
    colors, noise_levels = zip(*accepted, strict=True)
    return Background(list(colors), noise_levels[0])


def _is_stain(high_pass: RgbValues) -> bool:
    """Returns whether the chroma of high-pass filtered blocks varies with their brightness.

    A stain, however faded, has more chroma where it is darker. Background has a constant tint.
    """
    brightness = high_pass.mean(1)
    slopes = brightness @ (high_pass[:, ::2] - high_pass[:, 1:2]) / (brightness**2 + 0.05).sum()
    # JPEG quantization gives background a slope too, but a faint one, and not pinker where darker.
    is_textured = brightness.std() > MAX_BACKGROUND_CONTRAST or slopes.max() < 0
    return bool(is_textured and np.hypot(*slopes) > MIN_STAIN_SLOPE)
