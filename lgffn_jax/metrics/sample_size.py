"""Counts the independent clusters behind each metric, and explains where there are too few.

For example, a class's recall depends only on the patients who have that class, however large the
test set is. A metric with too few clusters gets no confidence interval or p-value.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lgffn_jax.metrics.classification import METRIC_TITLES, LabeledPredictions
from lgffn_jax.metrics.clusters import ClusterIds
from lgffn_jax.system.errors import format_truncated_list

MIN_CLUSTER_COUNT = 5
"""The variance between fewer clusters can't be estimated reliably."""
MIN_EFFECTIVE_CLUSTER_COUNT = 4
MAX_RARE_CLASS_FRACTION = 0.05
"""A class with at most this fraction of the samples can't change a mean over samples by more."""


class SampleSize(NamedTuple):
    """The number of independent clusters in a subset of the test set."""

    description_template: str
    """The subset's name in messages, in which `{0}` stands for the name of class 0."""
    cluster_count: int
    effective_cluster_count: float
    """Kish's effective sample size: the equivalent number of equally sized clusters."""

    @property
    def is_sufficient(self) -> bool:
        """Whether there are enough clusters for a confidence interval or a p-value."""
        return (
            self.cluster_count >= MIN_CLUSTER_COUNT
            and self.effective_cluster_count >= MIN_EFFECTIVE_CLUSTER_COUNT
        )

    def explain_insufficiency(self, classes: Sequence[str], unit_name: str) -> str:
        """Returns a clause that says why `is_sufficient` is false. `unit_name` is a plural."""
        subset_name = self.description_template.format(*classes)
        if self.cluster_count < MIN_CLUSTER_COUNT:
            return (
                f"{subset_name} has {self.cluster_count} of the {MIN_CLUSTER_COUNT} {unit_name} "
                "that are needed"
            )
        rounded_down_count = np.floor(10 * self.effective_cluster_count) / 10
        return (
            f"{subset_name} has {self.cluster_count:,} {unit_name}, but the largest dominate, so "
            f"the effective sample size is {rounded_down_count:g} where "
            f"{MIN_EFFECTIVE_CLUSTER_COUNT} is needed"
        )


def _compute_sample_size(description_template: str, cluster_ids: ClusterIds) -> SampleSize:
    """Counts the actual and effective clusters among the samples that have `cluster_ids`."""
    cluster_sizes = np.bincount(cluster_ids).astype(float)
    effective_count = len(cluster_ids) ** 2 / max(cluster_sizes @ cluster_sizes, 1)
    return SampleSize(
        description_template, int(np.count_nonzero(cluster_sizes)), float(effective_count)
    )


def _select_smallest(*sample_sizes: SampleSize) -> SampleSize:
    """Returns the sample size with the lowest effective count, preferring insufficient ones."""
    return min(sample_sizes, key=lambda size: (size.is_sufficient, size.effective_cluster_count))


class MetricSampleSizes:
    """The limiting sample size of each metric: the smallest of the subsets that it depends on.

    Attributes:
        by_class: For each class, the sample size by metric name.
        overall: The sample size of each overall metric, by name.
    """

    def __init__(self, labeled_predictions: LabeledPredictions, cluster_ids: ClusterIds) -> None:
        labels, predictions, _ = labeled_predictions
        num_classes = labeled_predictions.num_classes
        class_sizes = [
            _compute_sample_size(f"the class {{{index}}}", cluster_ids[labels == index])
            for index in range(num_classes)
        ]
        self.by_class: list[dict[str, SampleSize]] = []
        for index, positive_size in enumerate(class_sizes):
            if num_classes == 2:
                negative_size = class_sizes[1 - index]
            else:
                negative_size = _compute_sample_size(
                    f"the test set without {{{index}}}", cluster_ids[labels != index]
                )
            predicted_size = _compute_sample_size(
                f"the subset predicted as {{{index}}}", cluster_ids[predictions == index]
            )
            one_vs_rest_size = _select_smallest(positive_size, negative_size)
            self.by_class.append(
                {
                    "precision": _select_smallest(one_vs_rest_size, predicted_size),
                    "recall": positive_size,
                    "specificity": negative_size,
                    **dict.fromkeys(("f1", "roc_auc", "pr_auc"), one_vs_rest_size),
                }
            )

        class_fractions = np.bincount(labels, minlength=num_classes) / len(labels)
        min_class_size = _select_smallest(
            *(class_sizes[index] for index in np.flatnonzero(class_fractions))
        )
        self.overall = dict(self.by_class[1])
        if num_classes > 2:
            self.overall = dict.fromkeys(self.overall, min_class_size)
        self.overall |= dict.fromkeys(("mcc", "balanced_accuracy", "kappa"), min_class_size)

        # A mean over samples is limited by a class only if that class's few clusters are large.
        limiting_sizes = []
        if _has_multi_sample_clusters(cluster_ids):
            limiting_sizes = [
                size
                for size, fraction in zip(class_sizes, class_fractions, strict=True)
                if fraction > MAX_RARE_CLASS_FRACTION and not size.is_sufficient
            ]
        test_set_size = _compute_sample_size("the test set", cluster_ids)
        self.overall |= dict.fromkeys(
            ("accuracy", "brier", "calibration_error"),
            _select_smallest(*limiting_sizes, test_set_size),
        )
        if not test_set_size.is_sufficient:
            self.overall = dict.fromkeys(self.overall, test_set_size)


def _has_multi_sample_clusters(cluster_ids: ClusterIds) -> bool:
    return bool(cluster_ids.max() + 1 < len(cluster_ids))


def describe_cluster_unit(groups: Sequence[str], cluster_ids: ClusterIds, item_name: str) -> str:
    """Returns the plural noun for the clusters in messages, such as "groups" or "images"."""
    if any(groups):
        return "groups" if cluster_ids.max() + 1 == len(set(groups)) else "independent groups"
    if _has_multi_sample_clusters(cluster_ids):
        return f"non-duplicate {item_name}s"
    return f"{item_name}s"


def _list_metrics_without_interval(metrics: Mapping[str, Any]) -> list[str]:
    """Returns the names of the metrics that have a value but no confidence interval."""
    return [
        name
        for name, interval in metrics["intervals"].items()
        if not interval and metrics[name] is not None
    ]


def explain_missing_intervals(
    summary: Mapping[str, Any], sample_sizes: MetricSampleSizes, unit_name: str
) -> list[str]:
    """Returns notes that say which metrics in `summary` have no confidence interval, and why."""
    titles_by_reason = collections.defaultdict(list)
    for name in _list_metrics_without_interval(summary):
        sample_size = sample_sizes.overall[name]
        if sample_size.is_sufficient:
            reason = f"its variance among the {unit_name} can't be estimated"
        else:
            reason = sample_size.explain_insufficiency(summary["classes"], unit_name)
        titles_by_reason[reason].append(METRIC_TITLES[name])
    notes = []
    for reason, titles in titles_by_reason.items():
        affects_all_metrics = len(titles) == len(summary["intervals"])
        metric_list = "any overall score" if affects_all_metrics else ", ".join(titles)
        notes.append(f"No confidence interval for {metric_list}: {reason}.")

    class_descriptions = []
    for (class_name, class_metrics), class_sizes in zip(
        summary["per_class"].items(), sample_sizes.by_class, strict=True
    ):
        titles = [
            METRIC_TITLES[name]
            for name in _list_metrics_without_interval(class_metrics)
            if not class_sizes[name].is_sufficient
        ]
        if titles:
            class_descriptions.append(f"{class_name} ({', '.join(titles)})")
    if class_descriptions:
        notes.append(
            f"By class, no confidence interval for {format_truncated_list(class_descriptions, 3)}: "
            f"each depends on fewer than {MIN_CLUSTER_COUNT} {unit_name}, or on an effective "
            f"sample size below {MIN_EFFECTIVE_CLUSTER_COUNT}."
        )
    return notes


def explain_missing_p_values(
    sample_sizes: MetricSampleSizes, classes: Sequence[str], unit_name: str
) -> list[str]:
    """Returns a note for each paired test that has too few clusters for a p-value."""
    notes = []
    for name in ("accuracy", "roc_auc"):
        sample_size = sample_sizes.overall[name]
        if not sample_size.is_sufficient:
            reason = sample_size.explain_insufficiency(classes, unit_name)
            notes.append(f"No p-value for {METRIC_TITLES[name]}: {reason}.")
    return notes
