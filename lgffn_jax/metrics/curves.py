"""Computes the points of ROC curves, precision-recall (PR) curves and reliability diagrams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lgffn_jax.metrics.classification import (
    LabeledPredictions,
    ThresholdCurve,
    compute_calibration_inputs,
)


class CurvePoints(NamedTuple):
    """The points of one ROC curve and one PR curve, by decreasing threshold, and their areas."""

    false_positive_rate: Float[np.ndarray, " thresholds"]
    recall: Float[np.ndarray, " thresholds"]
    precision: Float[np.ndarray, " thresholds"]
    roc_auc: float
    pr_auc: float


class ReliabilityBins(NamedTuple):
    """The non-empty probability bins of a reliability diagram."""

    mean_probabilities: Float[np.ndarray, " bins"]
    observed_frequencies: Float[np.ndarray, " bins"]
    sample_counts: Int[np.ndarray, " bins"]


def _compute_curve_points(
    is_positive: Bool[np.ndarray, " samples"], scores: Float[np.ndarray, " samples"]
) -> CurvePoints | None:
    """Computes the ROC and PR curves, or returns None without both positives and negatives."""
    curve = ThresholdCurve(is_positive, scores)
    weights = np.ones((1, len(scores)))
    (true_positives,), (false_positives,) = curve.count_true_and_false_positives(weights)
    if not true_positives[-1] or not false_positives[-1]:
        return None
    (roc_auc,), (pr_auc,) = curve.compute_roc_and_pr_auc(weights)
    # The first threshold predicts no positives, so it takes the precision of the second.
    precision = true_positives[1:] / (true_positives + false_positives)[1:]
    return CurvePoints(
        false_positive_rate=false_positives / false_positives[-1],
        recall=true_positives / true_positives[-1],
        precision=np.append(precision[0], precision),
        roc_auc=float(roc_auc),
        pr_auc=float(pr_auc),
    )


def compute_class_curves(
    labeled_predictions: LabeledPredictions, classes: Sequence[str]
) -> dict[str, CurvePoints]:
    """Computes the one-vs-rest curves of each scored class that has them, by class name."""
    labels, _, probabilities = labeled_predictions
    curves = {}
    for index in labeled_predictions.scored_class_indices:
        points = _compute_curve_points(labels == index, probabilities[:, index])
        if points is not None:
            curves[classes[index]] = points
    return curves


def compute_micro_average_curve(labeled_predictions: LabeledPredictions) -> CurvePoints | None:
    """Computes the curves pooled over the scored classes, or returns None if undefined."""
    labels, _, probabilities = labeled_predictions
    class_indices = labeled_predictions.scored_class_indices
    is_positive = labels[:, None] == np.array(class_indices)
    return _compute_curve_points(is_positive.ravel(), probabilities[:, class_indices].ravel())


def compute_reliability_bins(labeled_predictions: LabeledPredictions) -> ReliabilityBins:
    """Computes the mean predicted probability and the observed frequency in each bin."""
    probabilities, is_observed, bin_indices = compute_calibration_inputs(labeled_predictions)
    is_populated = np.bincount(bin_indices) > 0
    sample_counts = np.bincount(bin_indices)[is_populated]
    return ReliabilityBins(
        mean_probabilities=np.bincount(bin_indices, probabilities)[is_populated] / sample_counts,
        observed_frequencies=np.bincount(bin_indices, is_observed)[is_populated] / sample_counts,
        sample_counts=sample_counts,
    )
