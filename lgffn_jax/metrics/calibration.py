"""Fits a softmax temperature and a decision threshold to labeled predictions."""

import math

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

TEMPERATURE_BOUNDS = (0.05, 20.0)
MIN_NEXT_PROBABILITY_RATIO = 0.98
"""Keeps a threshold within 1% of the probability of the last detected positive."""


def fit_temperature(
    logits: Float[np.ndarray, "samples outputs"],
    labels: Int[np.ndarray, " samples"],
    membership_matrix: Float[np.ndarray, "outputs classes"] | None = None,
) -> float:
    """Returns the temperature within `TEMPERATURE_BOUNDS` that minimizes the cross-entropy.

    The targets are smoothed with one pseudo-count per class, as in Platt scaling. Otherwise data
    without errors would drive the temperature to zero and every probability to 0 or 1.

    Args:
        logits: The model's uncalibrated outputs.
        labels: The true class indices.
        membership_matrix: 1 where an output's probability is summed into a class of `labels`.
            None means that the outputs are the classes.
    """
    if membership_matrix is None:
        membership_matrix = np.eye(logits.shape[1])
    sample_count = len(logits)
    num_classes = membership_matrix.shape[1]
    targets = (np.eye(num_classes)[labels] * sample_count + 1) / (sample_count + num_classes)

    def compute_loss(log_temperature: float) -> float:
        """Computes the cross-entropy with `targets` at temperature exp(`log_temperature`)."""
        scaled_logits = logits.astype(float) / np.exp(log_temperature)
        class_probabilities = special.softmax(scaled_logits, axis=1) @ membership_matrix
        return -(targets * np.log(class_probabilities.clip(1e-300))).sum()

    return math.exp(optimize.minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS)).x)


def find_sensitivity_threshold(
    positive_probabilities: Float[np.ndarray, " positives"], target: float
) -> float:
    """Returns a threshold with a sensitivity of at least `target`.

    The threshold is midway between the last detected positive and the next lower probability, so
    that rounding errors don't change a prediction.

    Args:
        positive_probabilities: The positive class's probability for each positive sample.
        target: The minimum sensitivity, from 0 to 1.
    """
    descending = np.sort(positive_probabilities)[::-1]
    detected_count = max(math.ceil(target * len(descending) - 1e-9), 1)
    last_detected = descending[detected_count - 1]
    next_lower = descending[descending < last_detected].max(
        initial=MIN_NEXT_PROBABILITY_RATIO * last_detected
    )
    return float((last_detected + next_lower) / 2)


def find_specificity_threshold(
    negative_probabilities: Float[np.ndarray, " negatives"], target: float
) -> float:
    """Returns a threshold with a specificity of at least `target`.

    Args:
        negative_probabilities: The positive class's probability for each negative sample.
        target: The minimum specificity, from 0 to 1.
    """
    return 1 - find_sensitivity_threshold(1 - negative_probabilities, target)
