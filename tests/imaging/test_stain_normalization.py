"""Tests stain normalization on synthetic patches with known stain vectors."""

import numpy as np
import pytest

from lgffn_jax.imaging.stain_normalization import (
    STAIN_METHODS,
    fit_stains,
    normalize_stains,
    parse_stain_fit,
)
from lgffn_jax.system.serialization import serialize_dataclass
from tests.support.images import REFERENCE_STAIN_MATRIX, SOURCE_STAIN_MATRIX, make_stained_patches


def compute_mean_absolute_error(actual, expected):
    return np.abs(np.subtract(actual, expected, dtype=float)).mean()


@pytest.mark.parametrize(
    "stain_matrix", [SOURCE_STAIN_MATRIX, np.array([[0.42, 0.54, 0.72], [0.47, 0.86, 0.2]])]
)
def test_macenko_recovers_stain_vectors(stain_matrix):
    stain_fit = fit_stains("macenko", make_stained_patches(stain_matrix))
    expected = stain_matrix / np.linalg.norm(stain_matrix, axis=1, keepdims=True)
    np.testing.assert_allclose([stain_fit.hematoxylin, stain_fit.eosin], expected, atol=0.02)


def test_macenko_inverts_a_change_of_stain_vectors():
    expected_patches = make_stained_patches(REFERENCE_STAIN_MATRIX)
    source_patches = make_stained_patches(SOURCE_STAIN_MATRIX)
    reference_fit = fit_stains("macenko", make_stained_patches(REFERENCE_STAIN_MATRIX, seed=1))
    source_fit = fit_stains("macenko", source_patches)
    normalized = [normalize_stains(patch, source_fit, reference_fit) for patch in source_patches]
    assert compute_mean_absolute_error(source_patches, expected_patches) > 20
    assert compute_mean_absolute_error(normalized, expected_patches) < 2


def test_reinhard_matches_reference_mean_and_std():
    source_patches = make_stained_patches(SOURCE_STAIN_MATRIX)
    reference_fit = fit_stains("reinhard", make_stained_patches(REFERENCE_STAIN_MATRIX))
    source_fit = fit_stains("reinhard", source_patches)
    normalized = (normalize_stains(patch, source_fit, reference_fit) for patch in source_patches)
    normalized_fit = fit_stains("reinhard", normalized)
    half_gray_level = 100 / 255 / 2  # Lightness ranges from 0 to 100.
    np.testing.assert_allclose(
        (normalized_fit.mean, normalized_fit.std),
        (reference_fit.mean, reference_fit.std),
        atol=half_gray_level,
    )


@pytest.mark.parametrize("method", STAIN_METHODS)
def test_fit_round_trips_and_normalizing_to_itself_is_identity(method):
    patches = make_stained_patches(SOURCE_STAIN_MATRIX)
    stain_fit = fit_stains(method, patches)
    np.testing.assert_array_equal(normalize_stains(patches[0], stain_fit, stain_fit), patches[0])
    assert parse_stain_fit(serialize_dataclass(stain_fit)) == stain_fit


@pytest.mark.parametrize("method", STAIN_METHODS)
def test_background_is_excluded_from_fit_and_left_unchanged(method):
    patches = make_stained_patches(SOURCE_STAIN_MATRIX)
    reference_fit = fit_stains(method, make_stained_patches(REFERENCE_STAIN_MATRIX))
    background_colors = 255, (236, 224, 238), (165, 155, 140)
    blank_patches = [np.full((32, 32, 3), color, np.uint8) for color in background_colors]
    source_fit = fit_stains(method, patches)
    assert fit_stains(method, [*patches, *blank_patches * 30]) == source_fit
    for patch in blank_patches:
        np.testing.assert_array_equal(normalize_stains(patch, source_fit, reference_fit), patch)
    patches[0, :16] = 255
    assert normalize_stains(patches[0], source_fit, reference_fit)[:16].min() == 255


@pytest.mark.parametrize("method", STAIN_METHODS)
def test_fit_is_none_for_images_without_two_stains(method):
    gray_patches = make_stained_patches(REFERENCE_STAIN_MATRIX)[..., 1:2].repeat(3, -1)
    for patches in ([], gray_patches, np.zeros_like(gray_patches), np.full_like(gray_patches, 255)):
        assert fit_stains(method, patches) is None
