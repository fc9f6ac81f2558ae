"""Computes 95% confidence intervals with a leave-one-cluster-out jackknife.

Bootstrap percentile intervals are too narrow with few patients, and the bootstrap's repeated
samples bias a metric until the interval excludes its own estimate. These intervals always contain
the estimate.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy import special

from lgffn_jax.metrics.classification import (
    CALIBRATION_BIN_COUNT,
    LabeledPredictions,
    MetricArrays,
    MetricCalculator,
    SampleWeights,
    compute_calibration_inputs,
    compute_confusion_matrices,
    compute_proportion_terms,
)
from lgffn_jax.metrics.clusters import ClusterIds
from lgffn_jax.metrics.sample_size import MIN_CLUSTER_COUNT, MetricSampleSizes, SampleSize

ConfidenceInterval = tuple[float, float]
IntervalsByMetric = dict[str, ConfidenceInterval | None]

MAX_RESAMPLES = 1000
TAIL_PROBABILITY = 0.025
MAX_WEIGHTS_PER_CHUNK = 1 << 20
MIN_STANDARD_ERROR = 1e-9
"""A metric with a lower standard error is treated as constant across the clusters."""


def compute_confidence_intervals(
    labeled_predictions: LabeledPredictions, cluster_ids: ClusterIds, ordered: bool = False
) -> tuple[IntervalsByMetric, list[IntervalsByMetric]]:
    """Returns the confidence intervals of the overall metrics, and those of each class.

    An interval is None where the data is insufficient. `ordered` adds quadratic kappa.
    """
    num_classes = labeled_predictions.num_classes
    calculator = MetricCalculator(labeled_predictions, ordered)
    sample_sizes = MetricSampleSizes(labeled_predictions, cluster_ids)
    uniform_weights = np.ones((1, len(cluster_ids)))
    overall_metrics, class_metrics = calculator(uniform_weights)
    if cluster_ids.max() + 1 < MIN_CLUSTER_COUNT:
        empty_class_intervals = [dict.fromkeys(class_metrics) for _ in sample_sizes.by_class]
        return dict.fromkeys(overall_metrics), empty_class_intervals

    block_ids = _assign_jackknife_blocks(cluster_ids)
    chunks = map(calculator, _iter_jackknife_weights(block_ids, num_classes))
    overall_chunks, class_chunks = zip(*chunks, strict=True)
    overall_replicates = _concatenate_chunks(overall_chunks)
    class_replicates = _concatenate_chunks(class_chunks)
    confusion = compute_confusion_matrices(labeled_predictions, uniform_weights)
    # F1 is not a binomial proportion, so it has no Wilson interval.
    trial_counts = {
        name: denominator[0]
        for name, (_, denominator) in compute_proportion_terms(confusion).items()
        if name != "f1"
    }

    bounds = {"mcc": (-1, 1), "kappa": (-1, 1), "brier": (0, 1 if num_classes == 2 else 2)}
    biases = {
        "calibration_error": _estimate_calibration_bias(labeled_predictions, block_ids),
        # A few clusters with large errors dominate the Brier score, and a small test set often
        # has one too few of them. So the interval extends up by the worst block's contribution.
        "brier": overall_replicates["brier"].min() - overall_metrics["brier"][0],
    }
    overall_intervals = {
        name: _compute_jackknife_interval(
            overall_metrics[name][0],
            replicates,
            sample_sizes.overall[name],
            bounds=bounds.get(name, (0, 1)),
            bias=biases.get(name),
        )
        for name, replicates in overall_replicates.items()
    }
    overall_intervals["accuracy"] = _widen_to_wilson_interval(
        overall_intervals["accuracy"],
        proportion=overall_metrics["accuracy"][0],
        trial_count=len(cluster_ids),
        sample_size=sample_sizes.overall["accuracy"],
    )
    if sample_sizes.overall["balanced_accuracy"].is_sufficient:
        effective_counts = [
            sizes["recall"].effective_cluster_count for sizes in sample_sizes.by_class
        ]
        overall_intervals["balanced_accuracy"] = _widen_to_wilson_interval(
            overall_intervals["balanced_accuracy"],
            proportion=overall_metrics["balanced_accuracy"][0],
            trial_count=_compute_equivalent_sample_size(trial_counts["recall"]),
            sample_size=sample_sizes.overall["balanced_accuracy"]._replace(
                effective_cluster_count=_compute_equivalent_sample_size(np.array(effective_counts))
            ),
        )
    if num_classes > 2:  # Macro-averaged recall equals balanced accuracy.
        overall_intervals["recall"] = overall_intervals["balanced_accuracy"]

    class_intervals: list[IntervalsByMetric] = [{} for _ in sample_sizes.by_class]
    for index, class_sizes in enumerate(sample_sizes.by_class):
        for name, replicates in class_replicates.items():
            estimate = class_metrics[name][0, index]
            sample_size = class_sizes[name]
            interval = _compute_jackknife_interval(estimate, replicates[:, index], sample_size)
            if name in trial_counts:
                trial_count = trial_counts[name][index]
                interval = _widen_to_wilson_interval(interval, estimate, trial_count, sample_size)
            class_intervals[index][name] = interval
    if num_classes == 2:
        overall_intervals |= class_intervals[1]
    return overall_intervals, class_intervals


def _compute_equivalent_sample_size(class_sizes: Float[np.ndarray, " classes"]) -> float:
    """Returns the sample size at which one proportion has the variance of the classes' mean."""
    return float(np.count_nonzero(class_sizes) ** 2 / (1 / class_sizes[class_sizes > 0]).sum())


def _assign_jackknife_blocks(cluster_ids: ClusterIds) -> ClusterIds:
    """Returns the block of each sample. The jackknife leaves out one block at a time.

    A block is one cluster, or a seeded random set of them if there are over `MAX_RESAMPLES`.
    """
    return np.random.default_rng(0).permutation(cluster_ids.max() + 1)[cluster_ids] % MAX_RESAMPLES


def _iter_jackknife_weights(block_ids: ClusterIds, num_classes: int) -> Iterator[SampleWeights]:
    """Yields chunks of weight rows, each row with 0 for one block and 1 for all other samples."""
    blocks = np.arange(block_ids.max() + 1)
    chunk_size = max(1, MAX_WEIGHTS_PER_CHUNK // max(len(block_ids), num_classes**2))
    for start in range(0, len(blocks), chunk_size):
        yield (block_ids != blocks[start : start + chunk_size, None]).astype(float)


def _concatenate_chunks(chunks: tuple[MetricArrays, ...]) -> MetricArrays:
    """Concatenates each metric's arrays from all `chunks` along the resample axis."""
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _compute_jackknife_interval(
    estimate: float,
    replicates: Float[np.ndarray, " resamples"],
    sample_size: SampleSize,
    bounds: tuple[float, float] = (0, 1),
    bias: float | None = None,
) -> ConfidenceInterval | None:
    """Computes Student's t interval on the logit scale, and extends it by the bias.

    The logit scale is used because the error of a metric near its bound is skewed. The bias is
    included because averaging over many small classes doesn't reduce it.

    Args:
        estimate: The metric on all samples.
        replicates: The metric with each block left out.
        sample_size: The clusters that the metric depends on.
        bounds: The metric's minimum and maximum.
        bias: The metric's bias, or None for the jackknife's estimate of it.

    Returns:
        The interval, or None if there are too few clusters, the replicates don't vary, or
        `estimate` is NaN or at a bound.
    """
    jackknife_factor = len(replicates) - 1
    standard_error = np.sqrt(jackknife_factor * replicates.var())
    min_value, max_value = bounds
    value_range = max_value - min_value
    fraction = (estimate - min_value) / value_range
    if not (sample_size.is_sufficient and standard_error > MIN_STANDARD_ERROR and 0 < fraction < 1):
        return None
    if bias is None:
        bias = jackknife_factor * (replicates.mean() - estimate)
    t_quantile = special.stdtrit(sample_size.effective_cluster_count - 1, 1 - TAIL_PROBABILITY)
    logit_margin = t_quantile * standard_error / value_range / (fraction * (1 - fraction))
    logit_endpoints = special.logit(fraction) + np.array([-logit_margin, logit_margin])
    endpoints = min_value + value_range * special.expit(logit_endpoints)
    lower, upper = np.clip(endpoints - [max(bias, 0), min(bias, 0)], min_value, max_value)
    return float(min(lower, estimate)), float(max(upper, estimate))


def _estimate_calibration_bias(
    labeled_predictions: LabeledPredictions, block_ids: ClusterIds
) -> float:
    """Estimates how much sampling noise adds to the calibration error.

    The metric sums the bins' absolute errors, so noise never cancels. A jackknife can't detect it.
    """
    probabilities, is_observed, bin_indices = compute_calibration_inputs(labeled_predictions)
    block_count = block_ids.max() + 1
    cell_indices = block_ids * CALIBRATION_BIN_COUNT + bin_indices
    residuals = (probabilities - is_observed) / len(block_ids)
    cell_errors = np.bincount(cell_indices, residuals, block_count * CALIBRATION_BIN_COUNT)
    errors_by_block = cell_errors.reshape(block_count, -1)
    bin_errors = np.abs(errors_by_block.sum(0))
    standard_errors = np.sqrt(block_count * errors_by_block.var(0, ddof=1))
    return float(np.minimum(bin_errors, standard_errors).sum())


def _widen_to_wilson_interval(
    interval: ConfidenceInterval | None,
    proportion: float,
    trial_count: float,
    sample_size: SampleSize,
) -> ConfidenceInterval | None:
    """Returns the union of `interval` and the Wilson score interval, or None with too few clusters.

    With few or no errors the replicates hardly vary, so the jackknife interval is too narrow.
    """
    if not sample_size.is_sufficient:
        return None
    if interval is None:
        # Without variation the intra-cluster correlation is unknown, so a cluster is one trial.
        trial_count = min(trial_count, sample_size.effective_cluster_count)
    z = special.ndtri(1 - TAIL_PROBABILITY)
    center = proportion * trial_count + z**2 / 2
    margin = z * np.sqrt(trial_count * proportion * (1 - proportion) + z**2 / 4)
    denominator = trial_count + z**2
    endpoints = [(center - margin) / denominator, (center + margin) / denominator]
    endpoints.extend([proportion] if interval is None else interval)
    return float(max(min(endpoints), 0)), float(min(max(endpoints), 1))
