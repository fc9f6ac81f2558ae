"""Detects patches that are out-of-distribution (OOD) relative to a model's training patches.

It uses pixel statistics, because a network is trained to ignore ink and blur in its features.
"""

import dataclasses
import warnings
from typing import ClassVar

import numpy as np
from jaxtyping import Float, UInt8

from lgffn_jax.imaging.stain_normalization import (
    EOSIN_VECTOR,
    HEMATOXYLIN_VECTOR,
    OPTICAL_DENSITY_TABLE,
)

OodFeatures = Float[np.ndarray, "*images features"]

OOD_FALSE_POSITIVE_RATE = 0.01
"""The maximum fraction of training patches, and of validation patches, above the threshold."""
OOD_WARNING_FRACTION = 0.05
SAMPLED_LINE_COUNT = 16
"""The number of rows, and of columns, that are sampled from a patch."""
CONTRAST_OFFSETS = (1, 2, 4, 8)
IMAGES_PER_COMPONENT = 100
MAX_COMPONENTS = 24
MAX_FIT_IMAGES = 20_000

# The third concentration is the residual that neither stain explains, such as ink.
_DECONVOLUTION_MATRIX = np.linalg.inv(
    [HEMATOXYLIN_VECTOR, EOSIN_VECTOR, np.cross(HEMATOXYLIN_VECTOR, EOSIN_VECTOR)]
).T.astype(np.float32)


def extract_ood_features(pixels: UInt8[np.ndarray, "size size 3"]) -> OodFeatures:
    """Extracts each stain's mean and std, the contrast at `CONTRAST_OFFSETS`, and color noise."""
    stride = len(pixels) // SAMPLED_LINE_COUNT
    line_slice = slice(stride // 2, None, stride)
    lines = np.concatenate([pixels[line_slice].T, pixels[:, line_slice].transpose(2, 0, 1)], 2)
    concentrations = _DECONVOLUTION_MATRIX @ OPTICAL_DENSITY_TABLE.take(lines).reshape(3, -1)
    green = lines[1].astype(np.float32)  # Both stains absorb green.
    contrasts = [
        np.abs(green[offset:] - green[:-offset]).mean() / 255 for offset in CONTRAST_OFFSETS
    ]
    color_noise = np.abs(np.diff(concentrations[2].reshape(green.shape), axis=0)).mean()
    dispersions = np.array([*concentrations.std(1), *contrasts, color_noise], float)
    return np.concatenate([concentrations.mean(1), np.log(dispersions + 1e-3)])


@dataclasses.dataclass(frozen=True)
class OodDetector:
    """A Gaussian mixture over `extract_ood_features`. It stores a few hundred numbers, no images.

    The covariance is tied. Otherwise, a wide component for atypical patches would accept ink too.
    """

    means: Float[np.ndarray, "components features"]
    negative_log_weights: Float[np.ndarray, " components"]
    whitening: Float[np.ndarray, "features features"]
    threshold: Float[np.ndarray, " 1"]

    STORED_KEYS: ClassVar = {"negative_log_weights": "rarities", "threshold": "limit"}

    @classmethod
    def fit(cls, train_features: OodFeatures, validation_features: OodFeatures) -> "OodDetector":
        """Fits the mixture to `train_features`, and sets the threshold from both splits."""
        from sklearn.mixture import GaussianMixture  # Late: prediction doesn't need it.

        train_sample = np.random.default_rng(0).permutation(train_features)[:MAX_FIT_IMAGES]
        validation_sample = validation_features[:: len(validation_features) // MAX_FIT_IMAGES + 1]
        component_count = np.clip(len(train_sample) // IMAGES_PER_COMPONENT, 1, MAX_COMPONENTS)
        mixture = GaussianMixture(
            component_count, covariance_type="tied", reg_covar=1e-5, random_state=0
        )
        with warnings.catch_warnings(action="ignore"):  # An approximate fit is sufficient.
            mixture.fit(train_sample)
        detector = cls(
            means=mixture.means_,
            negative_log_weights=-np.log(mixture.weights_),
            whitening=np.ascontiguousarray(mixture.precisions_cholesky_),
            threshold=np.zeros(1),
        )
        threshold = max(
            np.quantile(
                detector.compute_ood_score(features), 1 - OOD_FALSE_POSITIVE_RATE, method="higher"
            )
            for features in (train_sample, validation_sample)
        )
        return dataclasses.replace(detector, threshold=np.array([threshold * (1 + 1e-6)]))

    def compute_ood_score(self, features: OodFeatures) -> Float[np.ndarray, "*images"]:
        """Computes the negative log density under the most likely component, up to a constant."""
        whitened = (features[..., None, :] - self.means) @ self.whitening
        return (np.square(whitened).sum(-1) / 2 + self.negative_log_weights).min(-1)

    def is_ood(self, features: OodFeatures) -> bool:
        """Returns whether the score of one patch's `features` exceeds the threshold."""
        return bool(self.compute_ood_score(features) > self.threshold[0])


def format_ood_note(ood_fraction: float) -> str:
    """Formats the fraction of OOD patches, with a warning above `OOD_WARNING_FRACTION`."""
    note = f"Unfamiliar (out-of-distribution, unlike the training patches): {ood_fraction:.1%}."
    if ood_fraction > OOD_WARNING_FRACTION:
        note += (
            " Their predictions can't be trusted: look for ink, blur, or another stain, "
            "scale or organ."
        )
    return note
