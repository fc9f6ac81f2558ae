"""Compares stain normalization with torchstain.

torchstain fits on every pixel of one image, so both receive one image of only tissue pixels.
"""

import numpy as np
import pytest
from torchstain.numpy.normalizers import NumpyMacenkoNormalizer, NumpyReinhardNormalizer

from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.imaging.stain_normalization import Macenko, Reinhard, sample_tissue_pixels
from tests.support.images import REFERENCE_STAIN_MATRIX, SOURCE_STAIN_MATRIX, make_stained_patches

BACKGROUND_INTENSITY = 256


@pytest.fixture(params=["synthetic", "real"])
def tissue_pixels(request):
    """The source pixels, which are to be normalized, and the reference pixels."""
    if request.param == "synthetic":
        source_images = make_stained_patches(SOURCE_STAIN_MATRIX)
        reference_images = make_stained_patches(REFERENCE_STAIN_MATRIX)
    else:
        data_directory = request.getfixturevalue("real_data")
        source_images = map(decode_image, sorted(data_directory.glob("kather/*/*.tif")))
        reference_images = map(decode_image, sorted(data_directory.glob("pcam/train/*/*"))[::40])
    return sample_tissue_pixels(source_images), sample_tissue_pixels(reference_images)


def assert_within_one_level(actual_pixels, torchstain_image):
    """Compares 8-bit intensities, with an offset of 0.5 since torchstain rounds down."""
    max_error = np.abs(actual_pixels.clip(0, 255) - 0.5 - torchstain_image[0]).max()
    print(f"Largest difference: {max_error:.2f} levels")
    assert max_error <= 1


def test_macenko_matches_torchstain(tissue_pixels):
    source_pixels, _ = tissue_pixels
    source_fit, reference_fit = map(Macenko.fit, tissue_pixels)
    normalizer = NumpyMacenkoNormalizer()
    for fit, pixels in zip((source_fit, reference_fit), tissue_pixels, strict=True):
        normalizer.fit(pixels[None], Io=BACKGROUND_INTENSITY)
        np.testing.assert_allclose([fit.hematoxylin, fit.eosin], normalizer.HERef.T, atol=1e-5)
        np.testing.assert_allclose(fit.max_concentrations, normalizer.maxCRef, rtol=1e-5)

    # torchstain discards the residual that neither stain explains, and `Macenko` keeps it, so
    # project the optical density onto the two stain vectors before comparing.
    stain_matrix = np.array([reference_fit.hematoxylin, reference_fit.eosin])
    normalized_pixels = source_fit.normalize_pixels(reference_fit, source_pixels)
    density = -np.log((normalized_pixels + 1) / BACKGROUND_INTENSITY)
    actual = BACKGROUND_INTENSITY * np.exp(-density @ np.linalg.pinv(stain_matrix) @ stain_matrix)
    expected = normalizer.normalize(source_pixels[None], Io=BACKGROUND_INTENSITY, stains=False)[0]
    assert_within_one_level(actual, expected)


def test_reinhard_matches_torchstain(tissue_pixels):
    source_pixels, reference_pixels = tissue_pixels
    source_fit, reference_fit = map(Reinhard.fit, tissue_pixels)
    normalizer = NumpyReinhardNormalizer()
    normalizer.fit(reference_pixels[None])
    np.testing.assert_allclose(reference_fit.mean, normalizer.target_means, atol=0.02)
    np.testing.assert_allclose(reference_fit.std, normalizer.target_stds, atol=0.02)
    actual = source_fit.normalize_pixels(reference_fit, source_pixels)
    assert_within_one_level(actual, normalizer.normalize(source_pixels[None]))
