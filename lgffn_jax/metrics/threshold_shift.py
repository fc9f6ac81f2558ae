"""Detects classes that a model still ranks well but predicts too rarely.

This happens under a domain shift, such as another laboratory's stain. ROC AUC doesn't reveal it,
because it is independent of the decision threshold.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lgffn_jax.metrics.classification import LabeledPredictions, ThresholdCurve
from lgffn_jax.metrics.clusters import ClusterIds

MIN_ROC_AUC = 0.8
CHANCE_ROC_AUC = 0.5
MIN_RECALL_GAP = 0.1
"""The minimum gain from the recall's upper confidence bound to the recall at another threshold."""
MAX_PREDICTION_RATIO = 0.7
"""A shifted class has the highest probability less often than this, per true occurrence."""


def find_shifted_classes(
    labeled_predictions: LabeledPredictions, cluster_ids: ClusterIds, summary: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the classes whose recall another threshold would restore, lowest recall first.

    `summary` is the result of `summarize_metrics` for the same predictions.
    """
    class_metrics = list(summary["per_class"].values())
    prediction_ratios = _compute_prediction_ratio_upper_bounds(labeled_predictions, cluster_ids)
    shifted_classes = []
    for index in np.flatnonzero(prediction_ratios < MAX_PREDICTION_RATIO).tolist():
        recall_interval = class_metrics[index]["intervals"]["recall"]
        specificity_interval = class_metrics[index]["intervals"]["specificity"]
        if not (recall_interval and specificity_interval):
            continue  # The positives or the negatives have too few clusters.
        auc_metrics = class_metrics[1 if labeled_predictions.num_classes == 2 else index]
        auc = auc_metrics["roc_auc"]
        auc_interval = auc_metrics["intervals"]["roc_auc"]
        if auc < MIN_ROC_AUC or (auc_interval and auc_interval[0] <= CHANCE_ROC_AUC):
            continue
        reachable_recall = _compute_recall_at_equal_error_rate(labeled_predictions, index)
        if reachable_recall - recall_interval[1] >= MIN_RECALL_GAP:
            shifted_classes.append(
                {
                    "class": summary["classes"][index],
                    "roc_auc": auc,
                    "recall": class_metrics[index]["recall"],
                    "reachable_recall": reachable_recall,
                }
            )
    return sorted(shifted_classes, key=lambda shifted_class: shifted_class["recall"])


def _compute_prediction_ratio_upper_bounds(
    labeled_predictions: LabeledPredictions, cluster_ids: ClusterIds
) -> Float[np.ndarray, " classes"]:
    """Returns each class's ratio of predicted to true frequency, plus two standard errors.

    The margin is added because one of many small classes is always low by chance. The classes are
    weighted equally, so a change in prevalence is not a shift. A prediction here is the argmax and
    not the thresholded decision, because a threshold may be asymmetric on purpose.
    """
    labels, _, probabilities = labeled_predictions
    class_indices = np.arange(labeled_predictions.num_classes)
    is_argmax = pd.DataFrame(probabilities.argmax(1)[:, None] == class_indices)
    residuals = is_argmax - is_argmax.groupby(labels).transform("mean")
    influences = residuals / np.bincount(labels)[labels, None]
    standard_errors = np.linalg.norm(influences.groupby(cluster_ids).sum(), axis=0)
    return is_argmax.groupby(labels).mean().sum().to_numpy() + 2 * standard_errors


def _compute_recall_at_equal_error_rate(
    labeled_predictions: LabeledPredictions, class_index: int
) -> float:
    """Returns the recall at the threshold where it equals the specificity.

    The recall at the best threshold would be optimistically biased by that threshold's selection.
    """
    labels, _, probabilities = labeled_predictions
    curve = ThresholdCurve(labels == class_index, probabilities[:, class_index])
    uniform_weights = np.ones((1, len(labels)))
    (true_positives,), (false_positives,) = curve.count_true_and_false_positives(uniform_weights)
    recall = true_positives / true_positives[-1]
    false_positive_rate = false_positives / false_positives[-1]
    return float(np.interp(1, recall + false_positive_rate, recall))
