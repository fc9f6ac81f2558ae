"""Provides local filters and binary morphology. Kernels are squares of 2 * `radius` + 1 pixels.

OpenCV is imported inside each function: see `limit_opencv_threads`.
"""

import functools
from collections.abc import Iterator

import numpy as np

from lgffn_jax.imaging.blank_detection import FloatImage, Mask

RegionSlices = tuple[slice, slice]


def convert_to_pixels(microns: float, mpp: float, min_pixels: int = 1) -> int:
    """Converts a length in µm to whole pixels of `mpp` µm, but at least `min_pixels`."""
    return max(min_pixels, round(microns / mpp))


def compute_brightness(image: np.ndarray) -> FloatImage:
    """Computes the mean of each pixel's three channels."""
    import cv2

    return cv2.transform(image.astype(np.float32), np.full((1, 3), 1 / 3))


def box_filter(image: np.ndarray, radius: int) -> np.ndarray:
    """Computes the float32 mean of each pixel's neighborhood, in an image or a mask."""
    import cv2

    return cv2.boxFilter(_view_bool_as_uint8(image), cv2.CV_32F, (2 * radius + 1,) * 2)


def compute_local_contrast(image: FloatImage) -> FloatImage:
    """Computes each pixel's distance from its 5 x 5 mean, which is 0 on a linear gradient."""
    return np.abs(image - box_filter(image, 2))


def compute_second_difference(image: FloatImage, row_offset: int, column_offset: int) -> FloatImage:
    """Computes each pixel's distance from the mean of the two pixels at plus and minus an offset.

    `row_offset` and `column_offset` must be from -2 to 2.
    """
    import cv2

    height, width = image.shape
    padded = np.pad(image, 2, "reflect")
    forward = padded[2 + row_offset :, 2 + column_offset :][:height, :width]
    backward = padded[2 - row_offset :, 2 - column_offset :][:height, :width]
    return cv2.absdiff(image, (forward + backward) / 2)


def compute_texture(image: FloatImage) -> FloatImage:
    """Computes the local second difference in the smoothest of 8 directions.

    Cells vary in every direction, whereas a pen stroke's edges and streaks are smooth along it.
    """
    offsets = (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (2, -1), (2, -2), (1, -2)
    differences = (box_filter(compute_second_difference(image, *offset), 2) for offset in offsets)
    return functools.reduce(np.minimum, differences)


def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Expands the foreground by `radius` pixels."""
    import cv2

    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.dilate(_view_bool_as_uint8(mask), kernel).view(bool)


def erode_mask(mask: Mask, radius: int) -> Mask:
    """Shrinks the foreground by `radius` pixels."""
    return ~dilate_mask(~mask, radius)


def close_mask(mask: Mask, radius: int) -> Mask:
    """Fills the gaps that are narrower than the kernel (morphological closing)."""
    return erode_mask(dilate_mask(mask, radius), radius)


def open_mask(mask: Mask, radius: int) -> Mask:
    """Removes the foreground that is narrower than the kernel (morphological opening)."""
    return dilate_mask(erode_mask(mask, radius), radius)


def remove_small_objects(mask: Mask, min_pixels: int) -> Mask:
    """Removes the connected components that have fewer than `min_pixels` pixels."""
    import cv2

    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (stats[:, cv2.CC_STAT_AREA] >= min_pixels)[labels]


def iter_connected_components(
    mask: Mask, min_pixels: int, margin: int = 0
) -> Iterator[tuple[RegionSlices, Mask]]:
    """Yields each component of at least `min_pixels` as a box padded by `margin`, and its mask."""
    import cv2

    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    for label in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_pixels) + 1:
        x, y, width, height, _ = stats[label]
        box = np.s_[
            max(y - margin, 0) : y + height + margin,
            max(x - margin, 0) : x + width + margin,
        ]
        yield box, labels[box] == label


def downsample_image(image: np.ndarray, factor: float) -> np.ndarray:
    """Shrinks `image` by `factor` with area interpolation. A `factor` under 1 is treated as 1."""
    import cv2

    size = [max(1, round(length / max(factor, 1))) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def resize_mask(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """Resizes `mask` to the height and width in `shape`, by nearest-neighbor interpolation."""
    import cv2

    resized = cv2.resize(
        _view_bool_as_uint8(mask), shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )
    return resized.view(bool)


def _view_bool_as_uint8(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint8) if array.dtype == bool else array
