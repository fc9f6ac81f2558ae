"""Summarizes the metrics of one set of predictions, in the format of metrics.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from lgffn_jax.metrics.classification import (
    LabeledPredictions,
    MetricCalculator,
    compute_confusion_matrices,
)
from lgffn_jax.metrics.clusters import compute_cluster_ids
from lgffn_jax.metrics.intervals import compute_confidence_intervals
from lgffn_jax.metrics.sample_size import (
    MetricSampleSizes,
    describe_cluster_unit,
    explain_missing_intervals,
)


def convert_nan_to_none(value: float) -> float | None:
    """Returns `value` as a Python float, or None if it is NaN."""
    return None if np.isnan(value) else float(value)


def summarize_metrics(
    labeled_predictions: LabeledPredictions,
    classes: Sequence[str],
    groups: Sequence[str],
    duplicate_groups: Int[np.ndarray, " samples"] | None = None,
    *,
    ordered: bool = False,
    item_name: str = "image",
) -> dict[str, Any]:
    """Computes the overall and per-class metrics, with their counts and confidence intervals.

    Args:
        labeled_predictions: The predictions to score.
        classes: The class names, by index.
        groups: The group of each sample, or "" if it has none.
        duplicate_groups: An ID for each sample, which its duplicates share.
        ordered: Whether the classes are ordinal, which adds quadratic kappa.
        item_name: The noun for one sample in the notes, such as "image" or "slide".
    """
    uniform_weights = np.ones((1, len(groups)))
    cluster_ids = compute_cluster_ids(groups, duplicate_groups)
    overall_metrics, class_metrics = MetricCalculator(labeled_predictions, ordered)(uniform_weights)
    confusion = compute_confusion_matrices(labeled_predictions, uniform_weights)[0].astype(int)
    overall_intervals, class_intervals = compute_confidence_intervals(
        labeled_predictions, cluster_ids, ordered
    )
    class_counts = dict(zip(classes, confusion.sum(1).tolist(), strict=True))
    group_array = np.asarray(groups, object)
    labels = labeled_predictions.labels
    summary = {
        **{name: convert_nan_to_none(values[0]) for name, values in overall_metrics.items()},
        "count": len(groups),
        "groups": len(set(groups) - {""}) or None,
        "units": int(cluster_ids.max()) + 1,
        "classes": list(classes),
        "positive_class": classes[1] if len(classes) == 2 else None,
        "missing_classes": [name for name, count in class_counts.items() if not count],
        "confusion": confusion.tolist(),
        "intervals": overall_intervals,
        "per_class": {
            class_name: {
                "count": class_counts[class_name],
                "groups": len(set(group_array[labels == index])) if any(groups) else None,
                **{
                    name: convert_nan_to_none(values[0, index])
                    for name, values in class_metrics.items()
                },
                "intervals": class_intervals[index],
            }
            for index, class_name in enumerate(classes)
        },
    }
    notes = explain_missing_intervals(
        summary,
        MetricSampleSizes(labeled_predictions, cluster_ids),
        describe_cluster_unit(groups, cluster_ids, item_name),
    )
    return summary | {"interval_notes": notes}


def compute_overall_metrics(labeled_predictions: LabeledPredictions) -> dict[str, float | None]:
    """Computes the overall metrics without confidence intervals. An undefined one is None."""
    uniform_weights = np.ones((1, len(labeled_predictions.labels)))
    overall_metrics, _ = MetricCalculator(labeled_predictions)(uniform_weights)
    return {name: convert_nan_to_none(values[0]) for name, values in overall_metrics.items()}


def compute_group_metrics(
    labeled_predictions: LabeledPredictions, groups: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns the name, sample count and overall metrics of each group, sorted by name."""
    rows_by_group = pd.Series(groups).groupby(np.asarray(groups, object)).indices
    return [
        {
            "group": name,
            "count": len(rows),
            **compute_overall_metrics(labeled_predictions.select_rows(rows)),
        }
        for name, rows in sorted(rows_by_group.items())
    ]
