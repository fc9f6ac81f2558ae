"""Segments marker pen ink, distinguishing it from stain.

Color only selects candidate regions, since blood is as red as a pen and nuclei are as blue. A
candidate is ink if it has a pen mark's size in µm, and adds optical density (OD) but no texture.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lgffn_jax.imaging.blank_detection import FloatImage, Mask, RgbValues
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.morphology import (
    RegionSlices,
    box_filter,
    close_mask,
    compute_texture,
    convert_to_pixels,
    dilate_mask,
    downsample_image,
    iter_connected_components,
    open_mask,
    resize_mask,
)

CELL_SCALE_MPP = 4
"""The finest resolution at which texture is measured: at a finer one, a nucleus is smooth."""
MIN_STROKE_WIDTH_MICRONS, MAX_STROKE_WIDTH_MICRONS = 80, 6000
"""A fine pen draws 300 µm wide. Nuclei, fibers and most epithelia are under the minimum."""
MIN_MARK_AREA_MM2 = 0.1
"""The area of a stroke of 100 µm by 1 mm, or of a dot of 360 µm. A gland is smaller."""
MIN_STROKE_LENGTH_MICRONS = 250
"""The length of a small handwritten character, which is ink only on bare background."""
MIN_STROKE_ELONGATION = 5
EDGE_WIDTH_MICRONS = 75
"""The width of a stroke's edge, which is blurred because the coverslip is out of focus."""
MAX_RESIDUE_DISTANCE_MICRONS = 800
"""The distance from a stroke within which its dry streaks, specks and fringe lie."""
MIN_COMPONENT_PIXELS = 40
"""The area under which a region's shape can't be measured."""
MIN_TEXTURE_WIDTH_PIXELS = 7
"""The width under which a region's texture can't be measured."""
STRAY_LIGHT_INTENSITY = 6
"""An offset in 8-bit levels, without which the OD of a dark pixel is mostly noise."""
MAX_BACKGROUND_DENSITY = 0.15
"""The OD under which a pixel is background."""
PEN_THRESHOLDS = {
    "cool": (0.12, 0.3, 0.6, 1.0),
    "red": (0.15, 0.3, 0.5, 0.9),
    "black": (0.5, 1.0, 1.5),
}
"""Thresholds of the pen score, one of which separates a stroke from the tissue that it crosses.

Green and blue pens are both "cool": they absorb red, which H&E hardly does.
"""
ADJACENT_TISSUE_MAX_RATIOS = {"cool": 0.4, "red": 0.4, "black": 0.6}
"""The maximum pen score of textured tissue that touches ink of its color, relative to the ink's."""
MAX_CONTOUR_ROUGHNESS = 0.11
"""The `contour_roughness` under which a contour is regular."""
MAX_RELATIVE_TEXTURE = 0.03
"""The maximum texture of ink, as a fraction of its OD."""
MIN_SAME_HUE_COSINE = 0.99
"""The cosine similarity of OD vectors that are 8° apart."""
MIN_SIMILAR_HUE_COSINE = 0.985
"""The cosine similarity of OD vectors that are 10° apart."""


class _DensityImage(NamedTuple):
    """An image as OD relative to the background."""

    mpp: float
    density: RgbValues
    blurred_density: RgbValues
    texture: FloatImage
    """The `compute_texture` of the highest OD of each pixel's channels."""
    is_smooth: Mask
    is_background: Mask


class _Candidate(NamedTuple):
    """A connected region that has the color of a pen."""

    box: RegionSlices
    mask: Mask
    """The region's pixels within `box`."""
    density: RgbValues
    """The region's median OD."""
    added_density: RgbValues
    """The region's median OD minus that of its surroundings."""
    added_texture: float
    """The region's median texture minus that of its surroundings."""
    smooth_fraction: float
    background_fraction: float
    """The fraction of the region's surroundings that is background."""
    contour_roughness: float
    """The mean distance from the contour to a smoothed one, relative to the smoothing radius."""
    width_microns: float
    length_microns: float


def segment_ink(image: RgbImage, background_color: RgbValues, mpp: float) -> Mask:
    """Returns the mask of the pen ink in an image.

    Args:
        image: A slide's thumbnail. The mask has its height and width.
        background_color: The color of its background.
        mpp: Its resolution in µm per pixel.
    """
    density_image = _compute_density_image(
        downsample_image(image, CELL_SCALE_MPP / mpp), background_color, max(mpp, CELL_SCALE_MPP)
    )
    ink_mask = np.zeros_like(density_image.is_background)
    for pen_color in PEN_THRESHOLDS:
        candidates = list(_iter_candidates(density_image, pen_color))
        if seeds := _select_seeds(candidates, pen_color, ink_mask.shape):
            ink_mask |= _grow_seeds(seeds, candidates, density_image)
    return resize_mask(ink_mask, image.shape)


def _compute_density_image(
    image: RgbImage, background_color: RgbValues, mpp: float
) -> _DensityImage:
    """Converts `image` to OD, and finds its smooth pixels and its background."""
    import cv2  # Late, here and below: see `limit_opencv_threads`.

    intensities = np.arange(256)[:, None] + STRAY_LIGHT_INTENSITY
    density_table = np.log((background_color + STRAY_LIGHT_INTENSITY) / intensities).clip(0)
    density = cv2.LUT(image, density_table[None].astype(np.float32))
    max_density = np.maximum(np.maximum(density[..., 0], density[..., 1]), density[..., 2])
    texture = compute_texture(max_density)
    return _DensityImage(
        mpp,
        density,
        blurred_density=box_filter(density, 1),
        texture=texture,
        is_smooth=texture < MAX_RELATIVE_TEXTURE * max_density,
        is_background=max_density < MAX_BACKGROUND_DENSITY,
    )


def _iter_candidates(image: _DensityImage, pen_color: str) -> Iterator[_Candidate]:
    """Yields the regions that have `pen_color`, at each of its `PEN_THRESHOLDS`."""
    import cv2

    pen_score = _compute_pen_score(image.blurred_density, pen_color)
    is_film = dilate_mask(box_filter(image.is_smooth, 3) > 0.7, 4)
    margin = 2 * convert_to_pixels(EDGE_WIDTH_MICRONS, image.mpp, min_pixels=3)
    for threshold in PEN_THRESHOLDS[pen_color]:
        thresholded = close_mask(pen_score > threshold, 1)
        for box, mask in iter_connected_components(thresholded, MIN_COMPONENT_PIXELS, margin):
            mean_density = np.array(cv2.mean(image.blurred_density[box], mask.view(np.uint8))[:3])
            if not _has_pen_color(mean_density, pen_color):
                continue
            candidate = _measure_region(image, box, mask, pen_color)
            if candidate is None:
                continue
            ink_score = np.quantile(pen_score[box][mask], 0.7)
            is_dense = pen_score[box] > ADJACENT_TISSUE_MAX_RATIOS[pen_color] * ink_score
            radius = min(3, int(0.1 * candidate.width_microns / image.mpp))
            yield candidate._replace(mask=mask & (open_mask(is_dense, radius) | is_film[box]))


def _compute_pen_score(density: RgbValues, pen_color: str) -> FloatImage:
    """Computes how much each pixel's OD resembles that of `pen_color`."""
    import cv2

    red, green, blue = cv2.split(density)
    if pen_color == "cool":
        return red - 0.4 * (green + blue)
    if pen_color == "red":
        return np.minimum(blue, green) - red
    return np.minimum(np.minimum(red, green), blue)


def _has_pen_color(density: RgbValues, pen_color: str) -> bool:
    """Returns whether one OD vector has the hue of `pen_color`."""
    red, green, blue = density
    if pen_color == "cool":
        is_green = red > 1.25 * green and red > 0.75 * blue
        # Hematoxylin absorbs as much green as a violet-blue pen does, but more blue.
        is_violet = red > 0.8 * green and red > min(2.2 * blue, blue + 0.8)
        is_blue = red > max(green, 1.15 * blue)
        return is_green or is_violet or is_blue
    if pen_color == "red":
        return red < 0.35 * green and 0.55 * green < blue < 1.2 * green
    return density.min() > 0.72 * density.max()


def _measure_region(
    image: _DensityImage, box: RegionSlices, mask: Mask, pen_color: str
) -> _Candidate | None:
    """Measures the shape, OD and texture of the region that is `mask` within `box`.

    Returns None if it is wider than any pen, or if it lies mostly along the image's edge and is
    black, as a scan's border is, or textured, as a field of tissue is.
    """
    import cv2

    perimeter = (dilate_mask(mask, 1) & ~mask).sum()
    smooth_fraction = image.is_smooth[box][mask].mean()
    is_along_edge = mask[[0, -1]].sum() + mask[:, [0, -1]].sum() > perimeter / 2
    if is_along_edge and (pen_color == "black" or smooth_fraction < 0.8):
        return None
    contour_distances = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)[mask]
    # In a stroke, the mean distance is a quarter of the width plus half a pixel.
    width = (4 * float(contour_distances.mean()) - 2) * image.mpp
    radius = convert_to_pixels(min(width / 4, EDGE_WIDTH_MICRONS), image.mpp, min_pixels=3)
    surroundings = dilate_mask(mask, 2 * radius) & ~dilate_mask(mask, radius)
    if pen_color == "cool":
        # A mesh of nuclei is as thin as handwriting, but its gaps are stained.
        surroundings |= close_mask(mask, radius) & ~mask
    if width > MAX_STROKE_WIDTH_MICRONS or not surroundings.any():
        return None
    density, texture = image.density[box], image.texture[box]
    median_density = np.median(density[mask][::3], 0)
    return _Candidate(
        box,
        mask,
        density=median_density,
        added_density=median_density - np.median(density[surroundings], 0),
        added_texture=np.median(texture[mask]) - np.median(texture[surroundings]),
        smooth_fraction=smooth_fraction,
        background_fraction=image.is_background[box][surroundings].mean(),
        contour_roughness=((box_filter(mask, radius) > 0.5) ^ mask).sum() / perimeter / radius,
        width_microns=width,
        length_microns=mask.sum() * image.mpp**2 / width,
    )


def _has_hematoxylin_hue(candidate: _Candidate) -> bool:
    """Returns whether `candidate` is violet-blue, as both nuclei and some pens are."""
    red, green, blue = candidate.density
    return bool(blue < 0.7 * red and red < 1.4 * green)


def _is_stroke(candidate: _Candidate) -> bool:
    """Returns whether `candidate` is as long and as elongated as a pen stroke."""
    min_length = max(MIN_STROKE_LENGTH_MICRONS, MIN_STROKE_ELONGATION * candidate.width_microns)
    return candidate.length_microns > min_length


def _is_ink(candidate: _Candidate, pen_color: str) -> bool:
    """Classifies one candidate by its size, shape, texture, OD and surroundings."""
    width, length = candidate.width_microns, candidate.length_microns
    background_fraction = candidate.background_fraction
    added_density = candidate.added_density
    is_stroke = _is_stroke(candidate)
    is_regular = candidate.contour_roughness < MAX_CONTOUR_ROUGHNESS
    is_dense = added_density.max() > 0.5 and added_density.min() > -0.3
    # Densely packed nuclei are partly smooth, so a mark of their hue must be mostly smooth.
    is_film = candidate.smooth_fraction > (0.6 if _has_hematoxylin_hue(candidate) else 0.25)
    adds_no_texture = candidate.added_texture < MAX_RELATIVE_TEXTURE / 2 * added_density.max()
    covers_tissue = is_regular and is_dense and adds_no_texture
    has_pen_size = width > MIN_STROKE_WIDTH_MICRONS and width * length > 1e6 * MIN_MARK_AREA_MM2
    is_thin = candidate.mask.sum() * width / length < MIN_TEXTURE_WIDTH_PIXELS**2
    is_handwriting = (
        background_fraction > 0.85 and is_stroke and (is_film or (is_dense and is_thin))
    )
    if pen_color != "red":
        return is_handwriting or (has_pen_size and (is_film or covers_tissue))
    # Blood is as smooth, but it forms pools, and unlike a red pen it absorbs some red light.
    red, green, _ = candidate.density
    is_pure_red = red < 0.14 * green
    is_dry_stroke = is_stroke and green > 0.9 and background_fraction > 0.7
    is_on_background = is_dry_stroke or (is_film and background_fraction > 0.3)
    if is_pure_red and (is_handwriting or (has_pen_size and is_on_background)):
        return True
    adds_red_hue = added_density[0] < 0.28 * added_density[1]
    return has_pen_size and is_stroke and adds_red_hue and (is_film or covers_tissue)


def _select_seeds(
    candidates: list[_Candidate], pen_color: str, shape: tuple[int, ...]
) -> list[_Candidate]:
    """Selects the candidates that are ink with high confidence.

    If most of the area of their hue is not classified as ink, that hue is the slide's stain, and
    only smooth candidates are selected.
    """
    seeds = [candidate for candidate in candidates if _is_ink(candidate, pen_color)]
    if not seeds:
        return []
    seed_mask = _merge_masks(seeds, shape)
    largest_seed = max(seeds, key=lambda seed: seed.mask.sum())
    similar_candidates = [
        candidate
        for candidate in candidates
        if _compute_cosine(candidate.density, largest_seed.density) > MIN_SIMILAR_HUE_COSINE
        and candidate.density.max() > 0.6 * largest_seed.density.max()
    ]
    rejected_area = (_merge_masks(similar_candidates, shape) & ~seed_mask).sum()
    if rejected_area < 2 * seed_mask.sum():
        return seeds
    return [seed for seed in seeds if seed.smooth_fraction > 0.5]


def _merge_masks(candidates: list[_Candidate], shape: tuple[int, ...]) -> Mask:
    """Returns the union of the candidates' masks, in an image of `shape`."""
    union = np.zeros(shape, bool)
    for candidate in candidates:
        union[candidate.box] |= candidate.mask
    return union


def _compute_cosine(density: RgbValues, reference: RgbValues) -> np.ndarray:
    """Computes the cosine similarity of each OD vector in `density` to one `reference` vector."""
    norms = np.sqrt(np.einsum("...c,...c", density, density) * (reference @ reference))
    return density @ reference / (norms + 1e-6)


def _grow_seeds(
    seeds: list[_Candidate], candidates: list[_Candidate], image: _DensityImage
) -> Mask:
    """Returns the mask of `seeds` and of the dry streaks and pale edges of their hue."""
    stroke_mask = _merge_masks(seeds, image.is_background.shape)
    seed_area = stroke_mask.sum()
    pen_density = max(seeds, key=lambda seed: seed.mask.sum() * seed.smooth_fraction).added_density
    same_pen_candidates = [
        candidate
        for candidate in candidates
        if _compute_cosine(candidate.added_density, pen_density) > MIN_SAME_HUE_COSINE
        and candidate.added_density.max() > 0.45
        and candidate.mask.sum() < seed_area
        and (candidate.smooth_fraction > 0.25 or not _has_hematoxylin_hue(candidate))
    ]
    for candidate in same_pen_candidates:
        if candidate.background_fraction > 0.6:
            stroke_mask[candidate.box] |= candidate.mask
    is_near = dilate_mask(stroke_mask, convert_to_pixels(MAX_RESIDUE_DISTANCE_MICRONS, image.mpp))
    for candidate in same_pen_candidates:
        if _is_stroke(candidate) and is_near[candidate.box][candidate.mask].any():
            stroke_mask[candidate.box] |= candidate.mask
    has_pen_hue = _compute_cosine(image.blurred_density, pen_density) > MIN_SIMILAR_HUE_COSINE
    is_edge = dilate_mask(stroke_mask, convert_to_pixels(EDGE_WIDTH_MICRONS / 2, image.mpp, 3))
    return dilate_mask(stroke_mask | (is_edge & has_pen_hue & ~image.is_background), 1)
