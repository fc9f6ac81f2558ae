"""Fits L2-regularized logistic regression on frozen features, selecting `C` by validation loss."""

from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from lgffn_jax.training.history import MetricAccumulator

C_GRID = np.logspace(-4, 2, 13)
"""The candidates for C, the inverse of the L2 penalty, starting at the strongest regularization."""
MAX_FITS_WITHOUT_IMPROVEMENT = 2
"""The limit that ends the search early, because the weakest regularization is slowest to fit."""


class LabeledFeatures(NamedTuple):
    """The feature vector and the class index of each image."""

    features: Float[np.ndarray, "images width"]
    labels: Int[np.ndarray, " images"]


class LinearHead(NamedTuple):
    """A linear classifier of unstandardized features, and the `C` that it was fitted with."""

    kernel: Float[np.ndarray, "width classes"]
    bias: Float[np.ndarray, " classes"]
    inverse_regularization: float

    def compute_metrics(
        self, examples: LabeledFeatures, class_weights: np.ndarray
    ) -> MetricAccumulator:
        """Computes the accuracy and the class-weighted cross-entropy on `examples`."""
        logits = examples.features @ self.kernel + self.bias
        labels = examples.labels
        losses = -scipy.special.log_softmax(logits, 1)[np.arange(len(labels)), labels]
        return MetricAccumulator(
            step_count=1,
            image_count=len(labels),
            correct_count=int((logits.argmax(1) == labels).sum()),
            loss_sum=float(losses @ class_weights[labels]),
        )


def fit_linear_head(
    training: LabeledFeatures, validation: LabeledFeatures, class_weights: np.ndarray
) -> LinearHead:
    """Fits heads along `C_GRID` on `training`, and returns that with the lowest validation loss."""
    scaler = StandardScaler().fit(training.features)
    features = scaler.transform(training.features)
    regression = LogisticRegression(max_iter=2000, warm_start=True)
    heads: list[LinearHead] = []
    validation_losses: list[float] = []
    for inverse_regularization in C_GRID:
        regression.set_params(alpha=1 / inverse_regularization)
        regression.fit(features, training.labels, class_weights[training.labels])
        # Fold the standardization into the kernel and the bias.
        kernel = regression.coef_.T / scaler.scale_[:, None]
        bias = regression.intercept_ - scaler.mean_ @ kernel
        if len(bias) == 1:  # For two classes scikit-learn fits the difference of the logits.
            kernel = kernel * [-0.5, 0.5]
            bias = bias * [-0.5, 0.5]
        head = LinearHead(
            kernel.astype(np.float32), bias.astype(np.float32), float(inverse_regularization)
        )
        heads.append(head)
        validation_losses.append(head.compute_metrics(validation, class_weights).loss)
        best_index = int(np.argmin(validation_losses))
        if len(heads) > best_index + MAX_FITS_WITHOUT_IMPROVEMENT:
            break
    return heads[best_index]
