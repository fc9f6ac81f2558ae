"""Detects and describes keypoints that are invariant to rotation, reflection and scale.

Keypoints are extrema of the difference of Gaussians (DoG; Lowe 2004). Points are complex numbers,
x + iy, so that a rotation with scaling is one multiplication, and a reflection is a conjugate.
OpenCV is imported inside each function: see `limit_opencv_threads`.
"""

import numpy as np
from jaxtyping import Bool, Complex, Float, Int, UInt8

from lgffn_jax.imaging.decoding import RgbImage

GrayThumbnail = UInt8[np.ndarray, "size size"]

GRAY_THUMBNAIL_SIZE = 96
"""The height and width in pixels. Compression and resampling preserve detail this coarse."""
PADDING_VALUE = 0
KEYPOINTS_PER_IMAGE = 64
LEVELS_PER_OCTAVE = 3
GAUSSIAN_SIGMAS = 0.9 * 2 ** (np.arange(8) / LEVELS_PER_OCTAVE)
MIN_KEYPOINT_RESPONSE = 0.4  # In gray levels.
FLOOD_FILL_TOLERANCE = 4
MIN_FILL_PIXELS = 12
MAX_BLACK_INTENSITY = 16
MIN_BACKGROUND_INTENSITY = 200
MIN_WHITE_INTENSITY = 250

# A descriptor samples rings around the keypoint. The radii are in units of the keypoint's scale.
SAMPLE_COUNTS_BY_RADIUS = {1.7: 6, 3.3: 10, 4.9: 14, 6.5: 18}
DESCRIPTOR_OFFSETS = np.concatenate(
    [
        radius * np.exp(2j * np.pi * np.arange(count) / count)
        for radius, count in SAMPLE_COUNTS_BY_RADIUS.items()
    ]
)
_GAUSSIAN_WEIGHTS = np.exp(-(abs(DESCRIPTOR_OFFSETS) ** 2) / 50)
ORIENTATION_WEIGHTS = DESCRIPTOR_OFFSETS / abs(DESCRIPTOR_OFFSETS) * _GAUSSIAN_WEIGHTS
CHIRALITY_WEIGHTS = (
    ORIENTATION_WEIGHTS.imag * abs(DESCRIPTOR_OFFSETS) / 6
    + (ORIENTATION_WEIGHTS**2).imag / _GAUSSIAN_WEIGHTS
)
# Detection and alignment make all descriptors similar in these directions, so they are removed.
_UNINFORMATIVE_BASIS = np.linalg.qr(
    np.stack(
        [
            abs(DESCRIPTOR_OFFSETS) < 2,
            abs(DESCRIPTOR_OFFSETS) < 4,
            ORIENTATION_WEIGHTS.real,
            CHIRALITY_WEIGHTS,
        ],
        1,
    )
)[0]
DESCRIPTOR_NORM = 127

KEYPOINT_DTYPE = np.dtype(
    [
        ("position", np.complex64),
        ("orientation", np.complex64),  # Its magnitude is the keypoint's scale.
        ("mirrored", np.bool_),
        ("descriptor", np.int8, len(DESCRIPTOR_OFFSETS)),
    ]
)


def create_gray_thumbnail(patch: RgbImage) -> GrayThumbnail:
    """Converts `patch` to a square grayscale thumbnail.

    `PADDING_VALUE` marks the pixels beyond its edges, and corners that a rotation filled in.
    """
    import cv2

    scale = min(1, GRAY_THUMBNAIL_SIZE / max(patch.shape[:2]))
    height, width = (max(1, round(length * scale)) for length in patch.shape[:2])
    gray = cv2.cvtColor(np.ascontiguousarray(patch), cv2.COLOR_RGB2GRAY)
    gray = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)
    fill_mask = np.zeros((height + 2, width + 2), np.uint8)
    connectivity = 4
    flags = connectivity | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
    for corner in ((0, 0), (width - 1, 0), (0, height - 1), (width - 1, height - 1)):
        corner_mask = np.zeros_like(fill_mask)
        area = cv2.floodFill(
            gray,
            corner_mask,
            seedPoint=corner,
            newVal=0,
            loDiff=FLOOD_FILL_TOLERANCE,
            upDiff=FLOOD_FILL_TOLERANCE,
            flags=flags,
        )[0]
        if area >= MIN_FILL_PIXELS and _is_fill_color(
            gray[corner_mask[1:-1, 1:-1] > 0], gray[corner[::-1]]
        ):
            fill_mask |= corner_mask
    # The pixels at the edge of a filled region are blended with the fill color.
    fill_mask = cv2.dilate(fill_mask[1:-1, 1:-1], np.ones((3, 3), np.uint8))
    thumbnail = np.full((GRAY_THUMBNAIL_SIZE, GRAY_THUMBNAIL_SIZE), PADDING_VALUE, np.uint8)
    thumbnail[:height, :width] = np.where(fill_mask, PADDING_VALUE, np.maximum(gray, 1))
    return thumbnail


def _is_fill_color(intensities: UInt8[np.ndarray, " pixels"], corner_intensity: int) -> bool:
    """Returns whether a flat corner region is artificial fill: black, white or a constant gray.

    Smooth tissue is never constant. Background must be kept, because sparse tissue is recognized
    by its contour against it.
    """
    if not MAX_BLACK_INTENSITY < corner_intensity < MIN_WHITE_INTENSITY:
        return True
    is_constant = np.mean(intensities == corner_intensity) > 0.7
    return bool(corner_intensity < MIN_BACKGROUND_INTENSITY and is_constant)


def masked_gaussian_blur(
    image: Float[np.ndarray, "size size"], mask: Float[np.ndarray, "size size"], sigma: float
) -> Float[np.ndarray, "size size"]:
    """Blurs `image` using only the pixels in `mask`, so that its boundary creates no detail."""
    import cv2

    kernel_size = (2 * round(3 * sigma) + 1,) * 2
    weighted_sum = cv2.GaussianBlur(
        image * mask, kernel_size, sigma, borderType=cv2.BORDER_CONSTANT
    )
    weight = cv2.GaussianBlur(mask, kernel_size, sigma, borderType=cv2.BORDER_CONSTANT)
    return weighted_sum / (weight + 1e-6)


def detect_keypoints(thumbnail: GrayThumbnail) -> np.ndarray:
    """Returns `KEYPOINTS_PER_IMAGE` records of `KEYPOINT_DTYPE`, the strongest first.

    If the thumbnail has fewer keypoints, the remaining records are zero.
    """
    import cv2

    is_valid = thumbnail != PADDING_VALUE
    gray = thumbnail.astype(np.float32)
    mask = is_valid.astype(np.float32)
    blurred_levels = [masked_gaussian_blur(gray, mask, sigma) for sigma in GAUSSIAN_SIGMAS]
    dog_levels = np.diff(blurred_levels, axis=0) * mask
    levels, positions = _find_extrema(dog_levels, is_valid)
    keypoints = np.zeros(KEYPOINTS_PER_IMAGE, KEYPOINT_DTYPE)
    count = len(positions)
    if not count:
        return keypoints
    scales = GAUSSIAN_SIGMAS[0] * 2 ** (levels / LEVELS_PER_OCTAVE)
    stacked_levels = dog_levels.reshape(-1, GRAY_THUMBNAIL_SIZE)
    row_offsets = GRAY_THUMBNAIL_SIZE * np.rint(levels)[:, None]

    def sample_dog(
        offsets: Complex[np.ndarray, "keypoints samples"],
    ) -> Float[np.ndarray, "keypoints samples"]:
        """Interpolates each keypoint's DoG level at `offsets` from its position."""
        points = positions[:, None] + offsets
        x = points.real.clip(0, GRAY_THUMBNAIL_SIZE - 1)
        y = points.imag.clip(0, GRAY_THUMBNAIL_SIZE - 1) + row_offsets
        return cv2.remap(
            stacked_levels, x.astype(np.float32), y.astype(np.float32), cv2.INTER_LINEAR
        )

    # Align each descriptor with its gradient, and mirror it if needed to give all one chirality.
    gradients = (sample_dog(scales[:, None] * DESCRIPTOR_OFFSETS) * ORIENTATION_WEIGHTS).sum(1)
    orientations = scales * np.exp(1j * np.angle(gradients))
    descriptors = sample_dog(orientations[:, None] * DESCRIPTOR_OFFSETS)
    is_mirrored = descriptors @ CHIRALITY_WEIGHTS < 0
    mirrored_descriptors = sample_dog(orientations[:, None] * DESCRIPTOR_OFFSETS.conj())
    descriptors = np.where(is_mirrored[:, None], mirrored_descriptors, descriptors)
    descriptors -= descriptors @ _UNINFORMATIVE_BASIS @ _UNINFORMATIVE_BASIS.T
    descriptors *= DESCRIPTOR_NORM / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)
    keypoints["position"][:count] = positions
    keypoints["orientation"][:count] = orientations
    keypoints["mirrored"][:count] = is_mirrored
    keypoints["descriptor"][:count] = np.rint(descriptors)
    return keypoints


def _find_extrema(
    dog_levels: Float[np.ndarray, "levels size size"], is_valid: Bool[np.ndarray, "size size"]
) -> tuple[Float[np.ndarray, " keypoints"], Complex[np.ndarray, " keypoints"]]:
    """Finds the strongest DoG extrema, and returns their fractional levels and positions."""
    import cv2

    pixels_per_level = GRAY_THUMBNAIL_SIZE**2
    response = abs(dog_levels)
    spatial_max = cv2.dilate(
        response.reshape(-1, GRAY_THUMBNAIL_SIZE), np.ones((3, 3), np.uint8)
    ).reshape(dog_levels.shape)
    min_peak_response = np.maximum(
        np.maximum(spatial_max[:-2], spatial_max[2:]),
        np.maximum(spatial_max[1:-1], MIN_KEYPOINT_RESPONSE),
    )
    padded_mask = np.pad(is_valid, 1).astype(np.uint8)
    edge_distance = cv2.distanceTransform(padded_mask, cv2.DIST_L2, 3)[1:-1, 1:-1]
    is_interior = edge_distance > (4 * GAUSSIAN_SIGMAS[1:-2, None, None]).astype(np.float32)
    indices = np.flatnonzero((response[1:-1] >= min_peak_response) & is_interior) + pixels_per_level
    response = response.ravel()
    scores = response[indices] * GAUSSIAN_SIGMAS[indices // pixels_per_level]
    indices = indices[np.argsort(-scores, kind="stable")[:KEYPOINTS_PER_IMAGE]]

    # Refine each coordinate to the vertex of a parabola through the peak and its two neighbors.
    strides: Int[np.ndarray, "3 1"] = np.array([[pixels_per_level], [GRAY_THUMBNAIL_SIZE], [1]])
    before = response[indices - strides]
    peak = response[indices]
    after = response[indices + strides]
    vertex_offsets = (after - before) / (2 * (2 * peak - before - after) + 1e-6)
    levels, y, x = np.unravel_index(indices, dog_levels.shape) + vertex_offsets
    return levels, x + 1j * y
