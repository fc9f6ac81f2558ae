"""Tests whether two models differ significantly on the same test set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special, stats

from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.clusters import ClusterIds
from lgffn_jax.metrics.sample_size import MetricSampleSizes

MIN_AUC_STANDARD_ERROR = 1e-10
"""A lower standard error of an AUC difference is treated as zero."""


class PairedTestResult(NamedTuple):
    """The result of a paired test of one metric."""

    difference: float
    """The first model's metric minus the second's."""
    p_value: float
    """The two-sided p-value, or NaN if the data is insufficient."""


def run_mcnemar_test(
    first: LabeledPredictions, second: LabeledPredictions, cluster_ids: ClusterIds
) -> PairedTestResult:
    """Tests the difference in accuracy with an exact sign-flip permutation test over clusters.

    Under the null hypothesis, each cluster's net difference in correct predictions is equally
    likely to have either sign. With one sample per cluster, this is McNemar's exact test.
    """
    is_first_correct = first.predictions == first.labels
    is_second_correct = second.predictions == second.labels
    differences = is_first_correct.astype(int) - is_second_correct
    accuracy_difference = float(differences.mean())
    if not MetricSampleSizes(first, cluster_ids).overall["accuracy"].is_sufficient:
        return PairedTestResult(accuracy_difference, np.nan)
    magnitudes = np.abs(np.bincount(cluster_ids, differences)).astype(int)
    # The statistic is the summed magnitude of the clusters that favor the less accurate model.
    statistic = (magnitudes.sum() - abs(differences.sum())) // 2
    null_probabilities = stats.binom.pmf(np.arange(statistic + 1), (magnitudes == 1).sum(), 0.5)
    for magnitude in magnitudes[magnitudes > 1]:
        null_probabilities[magnitude:] += null_probabilities[:-magnitude].copy()
        null_probabilities /= 2
    return PairedTestResult(accuracy_difference, min(1.0, float(2 * null_probabilities.sum())))


def _compute_auc_and_influences(
    is_positive: Bool[np.ndarray, " samples"],
    scores: Float[np.ndarray, " samples"],
    cluster_ids: ClusterIds,
) -> tuple[float, Float[np.ndarray, " samples"]]:
    """Computes ROC AUC and each sample's influence on it, from DeLong's midrank placements.

    The variance of the AUC is the sum of squares of each cluster's total influence.
    """
    ranks = stats.rankdata(scores)
    influences = np.zeros(len(scores))
    # The positives come last, because their mean placement is the AUC.
    for class_mask, sign in ((~is_positive, -1), (is_positive, 1)):
        class_size = class_mask.sum()
        class_clusters = cluster_ids[class_mask]
        class_ranks = stats.rankdata(scores[class_mask])
        placements = (ranks[class_mask] - class_ranks) / (len(scores) - class_size)
        mean_placement = placements.mean()
        # A cluster shifts the mean toward itself, which understates its residuals.
        out_of_cluster_counts = np.maximum(
            class_size - np.bincount(class_clusters)[class_clusters], 1
        )
        influences[class_mask] = (
            sign * (placements - mean_placement) / np.sqrt(class_size * out_of_cluster_counts)
        )
    return mean_placement, influences


def run_delong_test(
    first: LabeledPredictions, second: LabeledPredictions, cluster_ids: ClusterIds
) -> PairedTestResult:
    """Tests the difference in ROC AUC (DeLong et al. 1988), macro-averaged if multiclass.

    Influences are summed within each cluster before squaring, as in Obuchowski (1997).
    """
    auc_differences = []
    influence_differences = []
    for index in first.scored_class_indices:
        is_positive = first.labels == index
        if is_positive.any() and not is_positive.all():
            first_auc, first_influences = _compute_auc_and_influences(
                is_positive, first.probabilities[:, index], cluster_ids
            )
            second_auc, second_influences = _compute_auc_and_influences(
                is_positive, second.probabilities[:, index], cluster_ids
            )
            auc_differences.append(first_auc - second_auc)
            influence_differences.append(first_influences - second_influences)
    if not auc_differences:
        return PairedTestResult(np.nan, np.nan)
    difference = float(np.mean(auc_differences))
    sample_size = MetricSampleSizes(first, cluster_ids).overall["roc_auc"]
    if not sample_size.is_sufficient:
        return PairedTestResult(difference, np.nan)
    cluster_influences = np.bincount(cluster_ids, np.mean(influence_differences, axis=0))
    standard_error = np.linalg.norm(cluster_influences)
    if standard_error < MIN_AUC_STANDARD_ERROR:
        return PairedTestResult(difference, np.nan if difference else 1.0)
    degrees_of_freedom = sample_size.effective_cluster_count - 1
    tail_probability = special.stdtr(degrees_of_freedom, -abs(difference) / standard_error)
    return PairedTestResult(difference, float(2 * tail_probability))


def apply_holm_correction(p_values: Sequence[float]) -> Float[np.ndarray, " tests"]:
    """Adjusts p-values for multiple tests by Holm's method. A NaN stays, and isn't counted."""
    corrected = np.array(p_values, float)
    order = np.argsort(corrected)[: np.isfinite(corrected).sum()]
    scaled = corrected[order] * np.arange(len(order), 0, -1)
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected
