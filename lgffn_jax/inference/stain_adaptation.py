"""Decides whether to stain-normalize a set of images, and fits the normalization."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lgffn_jax.artifacts.metadata import ModelMetadata
from lgffn_jax.imaging.blank_detection import is_blank
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.ood import OOD_WARNING_FRACTION, OodDetector
from lgffn_jax.imaging.stain_normalization import StainFit, fit_stains, sample_fit_indices
from lgffn_jax.system.errors import UserError

MIN_TISSUE_PATCH_COUNT = 20
MIN_OOD_PATCH_COUNT = 4
"""The number of out-of-distribution (OOD) patches that a stain fit requires. Even in a small
sample from the training site, one or two patches are flagged by chance."""
CALIBRATE_HINT = (
    "Run `lgffn calibrate` on a sample of the site's classes to store one stain fit for all "
    "commands"
)
SINGLE_CLASS_NOTE = (
    "These images are all of one class, so the stain fit confounds that class's colour with the "
    f"site's, and the scores may be biased in either direction. {CALIBRATE_HINT}."
)


class StainAdaptation(NamedTuple):
    """The stain normalization for the images of one site or slide."""

    stain_fit: StainFit | None
    """The stains of those images, or None to leave the images unchanged."""
    note: str
    """A message for the user that says whether stains are normalized, and how."""


def fit_reference_stains(
    method: str, read_images: Callable[[np.ndarray], np.ndarray], row_indices: np.ndarray
) -> StainFit | None:
    """Fits the stains of the training patches, which other sites' images are normalized to.

    The training patches define the reference, so they are not normalized themselves.

    Args:
        method: The value of `model.stain_normalisation`. For "none", the result is None.
        read_images: A function that returns the images at an array of row indices.
        row_indices: The training rows, from which a sample is read.
    """
    if method == "none":
        return None
    sampled_rows = row_indices[sample_fit_indices(len(row_indices))]
    stain_fit = fit_stains(method, read_images(sampled_rows))
    if stain_fit is None:
        raise UserError(
            f"model.stain_normalisation={method} can't separate two stains in the training images. "
            "Set --config.model.stain_normalisation=none."
        )
    return stain_fit


def get_stored_stain_adaptation(metadata: ModelMetadata) -> StainAdaptation | None:
    """Returns the stain normalization that `lgffn calibrate` stored in the model, if any."""
    stain_fit = metadata.calibration.stain_fit
    if not (metadata.reference_stain_fit and stain_fit):
        return None
    note = f"{_describe_method(stain_fit)}, as fitted on {metadata.calibration.fitted_on}."
    return StainAdaptation(stain_fit, note)


def fit_stain_adaptation(
    patches: Sequence[RgbImage], metadata: ModelMetadata, ood_detector: OodDetector | None
) -> StainAdaptation:
    """Fits stain normalization on `patches`, unless they are too few or already in-distribution.

    `patches` is a sample from one slide or site, already cropped to the model's scale.
    """
    assert metadata.reference_stain_fit
    input_spec = metadata.input_spec
    tissue_patches = [patch for patch in patches if not is_blank(patch)]
    tissue_count = len(tissue_patches)
    if tissue_count < MIN_TISSUE_PATCH_COUNT:
        return _build_identity_adaptation(
            f"a stain fit needs {MIN_TISSUE_PATCH_COUNT} patches with tissue. {CALIBRATE_HINT}"
        )
    # At the training site, normalization could only remove the color differences between classes.
    ood_count = sum(bool(input_spec.is_ood(patch, ood_detector)) for patch in tissue_patches)
    if ood_detector and ood_count < max(OOD_WARNING_FRACTION * tissue_count, MIN_OOD_PATCH_COUNT):
        return _build_identity_adaptation("the colours already match the training distribution")
    stain_fit = fit_stains(
        metadata.reference_stain_fit.method, map(input_spec.resize_for_network, tissue_patches)
    )
    if stain_fit is None:
        return _build_identity_adaptation("two stains can't be separated in these images")
    return StainAdaptation(
        stain_fit,
        f"{_describe_method(stain_fit)}, with one fit on {tissue_count} of these patches, of which "
        f"{ood_count / tissue_count:.0%} were out-of-distribution before normalisation. This "
        "assumes that they come from one site, with a tissue mix like that of the training data.",
    )


def _describe_method(stain_fit: StainFit) -> str:
    """Returns the start of a note that names the normalization method."""
    return f"Stains are normalised by {stain_fit.method.title()}'s method"


def _build_identity_adaptation(reason: str) -> StainAdaptation:
    """Builds an adaptation that leaves images unchanged, with `reason` in its note."""
    return StainAdaptation(None, f"Stains aren't normalised, because {reason}.")
