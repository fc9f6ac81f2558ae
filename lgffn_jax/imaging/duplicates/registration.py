"""Tests whether two images show the same tissue.

Keypoint matches give candidate transforms, and the aligned pixels must then correlate.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from lgffn_jax.imaging.duplicates.keypoints import (
    DESCRIPTOR_NORM,
    GRAY_THUMBNAIL_SIZE,
    MIN_BACKGROUND_INTENSITY,
    PADDING_VALUE,
    GrayThumbnail,
    masked_gaussian_blur,
)

HYPOTHESIS_COUNT = 6
MAX_TRANSFORMS_PER_PAIR = 2
"""More than one, as the best may align a common watermark, or tissue reflected into a corner."""
MIN_MATCH_SIMILARITY = 0.55
MIN_INLIER_COUNT = 3
MAX_RESIDUAL_PIXELS = 1.5
MAX_RELATIVE_POSITION_ERROR = 0.25
"""The extra position error allowed to an inlier, per pixel of distance from the hypothesis."""
MAX_RELATIVE_ROTATION_ERROR = 0.4
"""The error allowed in an inlier's scaled rotation, relative to that of the hypothesis."""
MAX_SCALE_RATIO = 2.5
MIN_OVERLAP_FRACTION = 0.53
"""A fraction of the smaller image. At 0.5, tiles that overlap by half would link a whole slide."""
FINE_SIGMA = 0.8
COARSE_SIGMA = 2.0
CORRELATION_WINDOW_SIZE = 11
MAX_BACKGROUND_VARIANCE = 0.5  # In squared gray levels.
MIN_CORRELATION = 0.8
MIN_CORRELATED_FRACTION = 0.7
MIN_CORRELATED_PIXELS = 1000


class SimilarityTransform(NamedTuple):
    """The map z -> `scaled_rotation` * z + `translation`, with z conjugated if `is_mirrored`."""

    scaled_rotation: complex
    translation: complex
    is_mirrored: bool


def iter_candidate_transforms(
    source_keypoints: np.ndarray, target_keypoints: np.ndarray
) -> Iterator[tuple[int, SimilarityTransform]]:
    """Yields (pair index, transform) for each transform that several keypoint matches support.

    Both arguments have one row of `KEYPOINT_DTYPE` records for each pair of images.
    """
    products = (
        source_keypoints["descriptor"].astype(np.float32)
        @ target_keypoints["descriptor"].astype(np.float32).mT
    )
    match_indices = products.argmax(2)
    best_products = np.take_along_axis(products, match_indices[..., None], 2)[..., 0]
    similarities = best_products / DESCRIPTOR_NORM**2
    target_positions, target_orientations, is_target_mirrored = (
        np.take_along_axis(target_keypoints[field], match_indices, 1)
        for field in ("position", "orientation", "mirrored")
    )
    is_mirrored = source_keypoints["mirrored"] != is_target_mirrored
    source_positions, source_orientations = (
        np.where(is_mirrored, source_keypoints[field].conj(), source_keypoints[field])
        for field in ("position", "orientation")
    )
    rotations = target_orientations / (source_orientations + 1e-6)

    for _ in range(MAX_TRANSFORMS_PER_PAIR):
        # Each of the best matches is a hypothesis for the transform, on which all matches vote.
        hypotheses = np.argsort(-similarities, axis=1, kind="stable")[:, :HYPOTHESIS_COUNT]
        hypothesis_source, hypothesis_target, hypothesis_rotation, is_hypothesis_mirrored = (
            np.take_along_axis(values, hypotheses, 1)[..., None]
            for values in (source_positions, target_positions, rotations, is_mirrored)
        )
        expected_offsets = hypothesis_rotation * (source_positions[:, None] - hypothesis_source)
        position_errors = abs(target_positions[:, None] - hypothesis_target - expected_offsets)
        tolerances = MAX_RESIDUAL_PIXELS + MAX_RELATIVE_POSITION_ERROR * abs(expected_offsets)
        rotation_errors = abs(rotations[:, None] - hypothesis_rotation)
        is_inlier = (
            (position_errors < tolerances)
            & (rotation_errors < MAX_RELATIVE_ROTATION_ERROR * abs(hypothesis_rotation))
            & (is_mirrored[:, None] == is_hypothesis_mirrored)
            & (similarities[:, None] > MIN_MATCH_SIMILARITY)
        )
        best_inliers = is_inlier[np.arange(len(is_inlier)), is_inlier.sum(2).argmax(1)]
        for pair_index in np.flatnonzero(best_inliers.sum(1) >= MIN_INLIER_COUNT):
            inliers = pair_index, best_inliers[pair_index]
            if fit := _fit_transform(source_positions[inliers], target_positions[inliers]):
                yield int(pair_index), SimilarityTransform(*fit, bool(is_mirrored[inliers][0]))
        similarities[best_inliers] = 0


def _fit_transform(
    source: Complex[np.ndarray, " matches"], target: Complex[np.ndarray, " matches"]
) -> tuple[complex, complex] | None:
    """Fits a scaled rotation and a translation by least squares, repeatedly removing outliers.

    Returns None if too few matches remain, or if the scale is beyond `MAX_SCALE_RATIO`.
    """
    while len(source) >= MIN_INLIER_COUNT:
        centered = source - source.mean()
        scaled_rotation = np.vdot(centered, target) / (np.vdot(centered, centered) + 1e-6)
        translation = target.mean() - scaled_rotation * source.mean()
        residuals = abs(scaled_rotation * source + translation - target)
        if residuals.max() < MAX_RESIDUAL_PIXELS:
            if 1 / MAX_SCALE_RATIO < abs(scaled_rotation) < MAX_SCALE_RATIO:
                return scaled_rotation, translation
            return None
        is_inlier = residuals < max(MAX_RESIDUAL_PIXELS, 0.7 * residuals.max())
        source = source[is_inlier]
        target = target[is_inlier]
    return None


def compute_alignment_scores(
    source: GrayThumbnail, target: GrayThumbnail, transform: SimilarityTransform
) -> tuple[float, float, int]:
    """Measures how well `transform` aligns `source` with `target`.

    Each pixel has equal weight whatever its contrast, so a common border or watermark counts for
    no more than its area.

    Returns:
        The overlap as a fraction of the smaller image, and the fraction and the count of the
        overlap's tissue pixels whose local correlation exceeds `MIN_CORRELATION`.
    """
    import cv2  # Late: see `limit_opencv_threads`.

    rotation = transform.scaled_rotation
    translation = transform.translation
    mirror_sign = -1 if transform.is_mirrored else 1
    matrix = np.array(
        [
            [rotation.real, -mirror_sign * rotation.imag, translation.real],
            [rotation.imag, mirror_sign * rotation.real, translation.imag],
        ]
    )
    scale = abs(rotation)
    if scale > 1:  # Compare at the coarser resolution, whose detail both images have.
        source, target = target, source
        matrix = cv2.invertAffineTransform(matrix)
        scale = 1 / scale
    warped_source, warped_mask = (
        cv2.warpAffine(image.astype(np.float32), matrix, (GRAY_THUMBNAIL_SIZE, GRAY_THUMBNAIL_SIZE))
        for image in (source, source != PADDING_VALUE)
    )
    is_overlap = (warped_mask > 0.999) & (target != PADDING_VALUE)
    smaller_area = min(np.count_nonzero(source) * scale**2, np.count_nonzero(target))
    overlap_fraction = float(warped_mask[target != PADDING_VALUE].sum() / smaller_area)

    overlap_mask = is_overlap.astype(np.float32)

    def apply_band_pass(image: np.ndarray) -> np.ndarray:
        """Returns the difference of Gaussians of `image` within `overlap_mask`."""
        fine = masked_gaussian_blur(image, overlap_mask, FINE_SIGMA)
        coarse = masked_gaussian_blur(image, overlap_mask, COARSE_SIGMA)
        return (fine - coarse) * overlap_mask

    source_detail = apply_band_pass(warped_source)
    target_detail = apply_band_pass(target.astype(np.float32))
    covariance, source_variance, target_variance = (
        cv2.blur(product, (CORRELATION_WINDOW_SIZE,) * 2)
        for product in (source_detail * target_detail, source_detail**2, target_detail**2)
    )
    is_background = (target >= MIN_BACKGROUND_INTENSITY) & (
        np.maximum(source_variance, target_variance) < MAX_BACKGROUND_VARIANCE
    )
    is_tissue = is_overlap & ~is_background
    is_correlated = covariance > MIN_CORRELATION * np.sqrt(abs(source_variance * target_variance))
    correlated_count = int(np.count_nonzero(is_tissue & is_correlated))
    tissue_count = int(np.count_nonzero(is_tissue))
    return overlap_fraction, correlated_count / max(1, tissue_count), correlated_count


def is_near_duplicate(
    source: GrayThumbnail, target: GrayThumbnail, transform: SimilarityTransform
) -> bool:
    """Returns whether the two images overlap and correlate enough under `transform`."""
    overlap_fraction, correlated_fraction, correlated_count = compute_alignment_scores(
        source, target, transform
    )
    return (
        overlap_fraction >= MIN_OVERLAP_FRACTION
        and correlated_fraction >= MIN_CORRELATED_FRACTION
        and correlated_count >= MIN_CORRELATED_PIXELS
    )
