"""Segments a slide into tissue, ink and background.

Tissue is detected by color, or by texture where it has little color. The background color is
estimated from the slide, but the thresholds are fixed: an adaptive threshold such as Otsu's would
find tissue on a blank slide, and background in a field that is all tissue.
"""

from typing import NamedTuple

import numpy as np

from lgffn_jax.imaging.background import Background, estimate_background
from lgffn_jax.imaging.blank_detection import (
    MIN_STAIN_CHROMA,
    FloatImage,
    Mask,
    compute_residual_chroma,
)
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.ink import CELL_SCALE_MPP, MAX_RESIDUE_DISTANCE_MICRONS, segment_ink
from lgffn_jax.imaging.morphology import (
    box_filter,
    close_mask,
    compute_brightness,
    compute_local_contrast,
    compute_second_difference,
    compute_texture,
    convert_to_pixels,
    dilate_mask,
    downsample_image,
    erode_mask,
    iter_connected_components,
    open_mask,
    remove_small_objects,
    resize_mask,
)
from lgffn_jax.system.environment import limit_opencv_threads

MAX_SEGMENTATION_SIZE = 2048
"""The size to which a larger image is downsampled, which bounds the time and the memory."""
MIN_OBJECT_PIXELS, MIN_OBJECT_WIDTH_MICRONS = 20, 12
"""The area, and the width of a cell, under which an object is debris."""
ADIPOCYTE_DIAMETER_MICRONS = 100
MIN_ADIPOSE_PINK_CHROMA, MIN_ADIPOSE_CONTRAST = 0.6, 0.6
"""The minimum means over an adipocyte's width, in 8-bit levels."""
MIN_FADED_CHROMA = 3
"""The minimum chroma of a faded stain, in 8-bit levels."""
MAX_FADED_CHROMA, MAX_FADED_DARKNESS = 35, 55
"""The upper bounds for nearly all the tissue of a faded slide, in 8-bit levels."""
MIN_FADED_TISSUE_FRACTION = 0.002
"""The fraction of the image that must be tissue for a slide to be reported as faded."""
MIN_GRAY_TISSUE_DARKNESS, MIN_GRAY_TISSUE_CONTRAST = 25, 2.0
"""The lower bounds for tissue without chroma, in 8-bit levels."""
MAX_FRINGE_TEXTURE = 0.5
"""The maximum `compute_texture` of a pen stroke's blurred fringe without noise, in 8-bit levels."""
MAX_SPECK_WIDTH_MICRONS = 30
MAX_OCCLUSION_WIDTH_MICRONS = 2000
"""The width of a broad pen's stroke, across which tissue is assumed to continue."""


class Segmentation(NamedTuple):
    """The tissue and ink masks of an image."""

    tissue_mask: Mask
    ink_mask: Mask
    """The ink, which never overlaps `tissue_mask`, even where there is tissue under it."""
    notes: list[str]
    """Warnings for the user."""


class _PixelFeatures(NamedTuple):
    """The differences of each pixel from the background, in 8-bit levels."""

    chroma: FloatImage
    pink_chroma: FloatImage
    darkness: FloatImage
    contrast: FloatImage


@limit_opencv_threads()
def segment_tissue_and_ink(
    image: RgbImage, mpp: float, scanned_mask: Mask | None = None, detect_ink: bool = True
) -> Segmentation:
    """Segments the tissue and the pen ink in a slide's thumbnail.

    Args:
        image: The thumbnail. The masks have its height and width.
        mpp: Its resolution in µm per pixel.
        scanned_mask: The pixels that the scanner captured, or None for all. Others are background.
        detect_ink: If False, the ink mask is empty, and tissue under ink stays tissue.
    """
    downsampled = downsample_image(image, max(image.shape[:2]) / MAX_SEGMENTATION_SIZE)
    downsampled_mpp = mpp * max(image.shape[:2]) / max(downsampled.shape[:2])
    if scanned_mask is not None:
        downsampled = downsampled.copy()
        downsampled[~resize_mask(scanned_mask, downsampled.shape)] = 255
    background = estimate_background(downsampled)
    ink_mask = np.zeros(downsampled.shape[:2], bool)
    if detect_ink:
        ink_mask = segment_ink(downsampled, background.colors[0], downsampled_mpp)
    tissue_mask, is_faded = _segment_tissue(
        downsampled, background, ink_mask, downsampled_mpp, detect_ink
    )
    tissue_mask = resize_mask(tissue_mask, image.shape)
    ink_mask = resize_mask(ink_mask, image.shape)
    if scanned_mask is not None:
        tissue_mask = tissue_mask & scanned_mask
        ink_mask = ink_mask & scanned_mask
    notes = []
    if is_faded:
        notes.append("The stain is very pale or has faded, so the scores may be less reliable.")
    return Segmentation(tissue_mask, ink_mask, notes)


def _segment_tissue(
    image: RgbImage, background: Background, ink_mask: Mask, mpp: float, detect_ink: bool
) -> tuple[Mask, bool]:
    """Returns the mask of the tissue outside `ink_mask`, and whether its stain has faded."""
    features = _compute_pixel_features(image, background)
    noise_level = background.noise_level
    has_chroma = features.chroma >= np.maximum(MIN_STAIN_CHROMA, 0.1 * features.darkness)
    stained_mask = (has_chroma | _segment_gray_tissue(features, noise_level, ink_mask)) & ~ink_mask
    is_strongly_stained = stained_mask & (
        (features.chroma > MAX_FADED_CHROMA) | (features.darkness > MAX_FADED_DARKNESS)
    )
    min_strong_area = 0.001 * stained_mask.size + 0.05 * stained_mask.sum()
    is_faded = is_strongly_stained.sum() < min_strong_area
    pale_mask = _segment_pale_tissue(features, noise_level, stained_mask, ink_mask, is_faded)
    tissue_mask = close_mask(stained_mask | pale_mask, 3 if is_faded else 1)
    adipose_mask = _segment_adipose_tissue(
        features, noise_level, tissue_mask if is_faded else stained_mask, ink_mask, mpp
    )
    min_pixels = max(MIN_OBJECT_PIXELS, round((MIN_OBJECT_WIDTH_MICRONS / mpp) ** 2))
    tissue_mask = remove_small_objects((tissue_mask | adipose_mask) & ~ink_mask, min_pixels)
    if detect_ink:
        tissue_mask &= ~_segment_ink_residue(features, noise_level, tissue_mask, ink_mask, mpp)
    else:
        # Black ink hides the stain's chroma, so add the dark pixels that lie between tissue.
        radius = convert_to_pixels(MAX_OCCLUSION_WIDTH_MICRONS / 2, mpp)
        is_dark = features.darkness > background.colors[0].mean() / 2
        tissue_mask |= is_dark & close_mask(tissue_mask, min(radius, max(image.shape) // 4))
    return tissue_mask, bool(is_faded and tissue_mask.mean() > MIN_FADED_TISSUE_FRACTION)


def _compute_chroma(image: np.ndarray, background: Background) -> tuple[FloatImage, FloatImage]:
    """Computes the chroma that no background color explains, and its pink (red, no yellow) part."""
    import cv2  # Late: see `limit_opencv_threads`.

    chroma, pink_chroma = np.full((2, *image.shape[:2]), np.inf, np.float32)
    for color in background.colors:
        red, blue = compute_residual_chroma(image, color)
        np.minimum(chroma, cv2.magnitude(red, blue), out=chroma)
        np.minimum(pink_chroma, red + np.minimum(1.5 * blue, 0), out=pink_chroma)
    return chroma, pink_chroma


def _compute_pixel_features(image: RgbImage, background: Background) -> _PixelFeatures:
    """Computes each pixel's chroma, darkness and local contrast."""
    brightness = compute_brightness(image)
    chroma, pink_chroma = _compute_chroma(box_filter(image, 1), background)
    # The blurred chroma suppresses noise, and the unblurred chroma keeps the contours sharp.
    chroma = np.minimum(chroma, _compute_chroma(image, background)[0])
    darkness = background.colors[0].mean() - brightness
    # Mountant and dust darken all channels about equally, so count only the pink beyond that.
    pink_chroma = pink_chroma - 0.12 * np.maximum(darkness, 0)
    return _PixelFeatures(chroma, pink_chroma, darkness, compute_local_contrast(brightness))


def _segment_gray_tissue(features: _PixelFeatures, noise_level: float, ink_mask: Mask) -> Mask:
    """Segments tissue without chroma, as in a silver stain, which is dark and textured."""
    # A coverslip's edge has contrast in one direction, and tissue in both.
    horizontal_contrast = box_filter(compute_second_difference(features.darkness, 0, 2), 2)
    vertical_contrast = box_filter(compute_second_difference(features.darkness, 2, 0), 2)
    contrast = np.minimum(horizontal_contrast, vertical_contrast)
    gray_mask = (
        (contrast > MIN_GRAY_TISSUE_CONTRAST + 2 * noise_level)
        & (features.darkness > MIN_GRAY_TISSUE_DARKNESS)
        & ~ink_mask
    )
    # Dust is textured too, but only in small spots.
    gray_mask = open_mask(box_filter(gray_mask, 3) > 0.5, 5)
    return remove_small_objects(gray_mask, 20 * MIN_OBJECT_PIXELS)


def _segment_pale_tissue(
    features: _PixelFeatures, noise_level: float, stained_mask: Mask, ink_mask: Mask, is_faded: bool
) -> Mask:
    """Segments tissue that has only faint chroma, but is textured over a wide enough area."""
    pale_mask = features.pink_chroma > MIN_FADED_CHROMA / 2 + 1.5 * noise_level
    is_pink_stain = (features.pink_chroma[stained_mask] > 0).sum() > 0.7 * stained_mask.sum()
    # Dried mountant has as much chroma as a pale counterstain, so skip this for unfaded H&E.
    if is_faded or not is_pink_stain:
        pale_mask |= features.chroma > MIN_FADED_CHROMA + 1.5 * noise_level
    min_contrast = np.hypot(MIN_ADIPOSE_CONTRAST / 2, 1.2 * noise_level)
    pale_mask &= box_filter(features.contrast, 5) > min_contrast
    pale_mask &= ~dilate_mask(ink_mask, 4) & (features.darkness > MIN_FADED_CHROMA / 2)
    return open_mask(box_filter(pale_mask | stained_mask, 2) > 0.6, 3)


def _segment_ink_residue(
    features: _PixelFeatures, noise_level: float, tissue_mask: Mask, ink_mask: Mask, mpp: float
) -> Mask:
    """Segments the parts of `tissue_mask` that are a pen stroke's blurred fringe or its specks."""
    darkness = downsample_image(features.darkness, CELL_SCALE_MPP / mpp)
    max_texture = MAX_FRINGE_TEXTURE + 1.5 * noise_level + 0.01 * darkness
    is_smooth = resize_mask(box_filter(compute_texture(darkness), 2) < max_texture, ink_mask.shape)
    is_near_ink = dilate_mask(ink_mask, convert_to_pixels(MAX_RESIDUE_DISTANCE_MICRONS, mpp))
    residue_mask = np.zeros_like(tissue_mask)
    for box, mask in iter_connected_components(
        ink_mask | (is_near_ink & is_smooth & tissue_mask), 1
    ):
        if ink_mask[box][mask].any():
            residue_mask[box] |= mask
    speck_radius = convert_to_pixels(MAX_SPECK_WIDTH_MICRONS / 2, mpp, min_pixels=3)
    tissue_mask = tissue_mask & ~residue_mask
    is_interior = erode_mask(tissue_mask, speck_radius)
    for box, mask in iter_connected_components(tissue_mask, 1):
        is_speck = is_near_ink[box][mask].all() and not is_interior[box][mask].any()
        # A stroke that is too pale to be ink, or mostly outside the scan, leaves only a fringe.
        is_fringe = is_smooth[box][mask].mean() > 0.8 and features.pink_chroma[box][mask].mean() < 0
        if is_speck or is_fringe:
            residue_mask[box] |= mask
    return residue_mask


def _segment_adipose_tissue(
    features: _PixelFeatures, noise_level: float, stained_mask: Mask, ink_mask: Mask, mpp: float
) -> Mask:
    """Segments adipose tissue, which is a mesh of thin pink membranes around empty cells."""
    max_radius = max(4, min(stained_mask.shape) / 8)
    radius = int(np.clip(ADIPOCYTE_DIAMETER_MICRONS / 2 / mpp, 4, max_radius))
    solid_tissue = open_mask(close_mask(stained_mask, 1), max(3, radius // 5))
    is_excluded = dilate_mask(solid_tissue | ink_mask, 2)
    included_fraction = np.maximum(box_filter(~is_excluded, radius), 0.3)

    def compute_local_mean(values: FloatImage, max_value: float) -> FloatImage:
        """Averages `values`, capped at `max_value`, over the included pixels within `radius`."""
        clipped = np.where(is_excluded, 0, np.minimum(values, max_value))
        return box_filter(clipped, radius) / included_fraction

    mean_pink_chroma = compute_local_mean(features.pink_chroma, 3 * MIN_STAIN_CHROMA)
    mean_contrast = compute_local_mean(features.contrast, 8 + 3 * noise_level)
    is_pink = mean_pink_chroma > MIN_ADIPOSE_PINK_CHROMA
    is_textured = mean_contrast > np.hypot(MIN_ADIPOSE_CONTRAST, 1.2 * noise_level)
    mesh = close_mask(is_pink & is_textured & (included_fraction > 0.4), radius)
    mesh = open_mask(mesh, 3 * radius // 2)
    mesh = close_mask(mesh | (dilate_mask(mesh, 2 * radius) & is_textured), radius)
    # The local means extend `radius` past the tissue, so trim the mesh to its outermost membranes.
    is_membrane = (
        (box_filter(features.contrast, 1) > 1 + 2 * noise_level)
        & (features.pink_chroma > 1)
        & ~is_excluded
    )
    mesh = mesh & close_mask(is_membrane, radius + 3)
    adipose_mask = open_mask(mesh | is_excluded, radius // 2) & ~is_excluded
    return close_mask(adipose_mask | stained_mask, 3) & dilate_mask(adipose_mask, 3)
