"""Builds the metric tables for a manuscript, with confidence intervals, and scores.csv's rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from lgffn_jax.metrics.classification import METRIC_TITLES
from lgffn_jax.reports import formatting
from lgffn_jax.system.tables import DisplayTable

MetricSummary = Mapping[str, Any]
"""An object in metrics.json that has `intervals`: the root, its `cases`, or one class of either."""

PERCENT_METRICS = ("accuracy", "balanced_accuracy", "precision", "recall", "specificity", "f1")
BINARY_CLASS_TABLE_METRICS = ("recall", "specificity", "precision", "f1")
"""The per-class columns for two classes, whose ROC AUC would only repeat the overall one."""
MULTICLASS_CLASS_TABLE_METRICS = (*BINARY_CLASS_TABLE_METRICS, "roc_auc")
GROUP_TABLE_METRICS = ("accuracy", "recall", "specificity", "roc_auc")
MAX_DISPLAYED_GROUPS = 200
LONG_FORMAT_COLUMNS = ("level", "class", "count", "metric", "value", "low", "high")


def format_manuscript_value(metric_name: str, value: float | None) -> str:
    """Formats `value` in percent for `PERCENT_METRICS`, and otherwise with three decimals."""
    if value is None:
        return "n/a"
    return f"{100 * value:.1f}" if metric_name in PERCENT_METRICS else f"{value:.3f}"


def format_manuscript_interval(summary: MetricSummary, metric_name: str) -> str:
    """Formats a metric's confidence interval as "LOW to HIGH", or as "" if it has none."""
    bounds = summary["intervals"][metric_name] or ()
    return " to ".join(format_manuscript_value(metric_name, bound) for bound in bounds)


def _format_value_with_interval(summary: MetricSummary, metric_name: str) -> str:
    """Formats a metric, followed in parentheses by its confidence interval if it has one."""
    value = format_manuscript_value(metric_name, summary[metric_name])
    interval = format_manuscript_interval(summary, metric_name)
    return f"{value} ({interval})" if interval else value


def _append_unit(title: str, metric_name: str) -> str:
    """Appends ", %" to `title` if the metric is displayed in percent."""
    return f"{title}, %" if metric_name in PERCENT_METRICS else title


def _format_column_titles(metric_names: Sequence[str]) -> list[str]:
    """Formats the title of each metric, with its unit."""
    return [_append_unit(METRIC_TITLES[name], name) for name in metric_names]


def build_manuscript_tables(metrics: MetricSummary) -> dict[str, DisplayTable]:
    """Builds the table of overall metrics and a per-class table for each level, keyed by title."""
    class_tables = {
        f"By class, at the {level} level": _build_class_table(level_metrics, level)
        for level, level_metrics in formatting.get_metrics_by_level(metrics).items()
    }
    return {"Overall": _build_overall_table(metrics), **class_tables}


def _build_overall_table(metrics: MetricSummary) -> DisplayTable:
    """Builds a table with a row for each overall metric and a column for each level."""
    metrics_by_level = formatting.get_metrics_by_level(metrics)
    rows = [
        (
            _append_unit(title, name),
            *(_format_value_with_interval(summary, name) for summary in metrics_by_level.values()),
        )
        for name, title in formatting.get_overall_metric_titles(metrics).items()
    ]
    level_titles = [
        f"{level.capitalize()}s (n = {summary['count']:,})"
        for level, summary in metrics_by_level.items()
    ]
    return DisplayTable(("Metric", *level_titles), rows)


def _build_class_table(level_metrics: MetricSummary, level: str) -> DisplayTable:
    """Builds a table of each class's counts and metrics at one level."""
    is_multiclass = len(level_metrics["classes"]) > 2
    metric_names = MULTICLASS_CLASS_TABLE_METRICS if is_multiclass else BINARY_CLASS_TABLE_METRICS
    count_titles = formatting.get_count_column_titles(level_metrics, level)
    rows = [
        (
            class_name,
            *(f"{class_metrics[key]:,}" for key in count_titles),
            *(_format_value_with_interval(class_metrics, name) for name in metric_names),
        )
        for class_name, class_metrics in level_metrics["per_class"].items()
    ]
    header = ("Class", *count_titles.values(), *_format_column_titles(metric_names))
    return DisplayTable(header, rows)


def build_group_table(
    group_metrics: Sequence[Mapping[str, Any]], case_table: pd.DataFrame | None, item_name: str
) -> DisplayTable:
    """Builds a table of up to `MAX_DISPLAYED_GROUPS` groups, by increasing accuracy.

    With a `case_table`, each group has a single label, so its case-level prediction replaces the
    metrics other than accuracy.
    """
    sorted_groups = sorted(group_metrics, key=lambda group: group["accuracy"])
    metric_names = GROUP_TABLE_METRICS if case_table is None else ("accuracy",)
    header = ["Group", f"{item_name.capitalize()}s", *_format_column_titles(metric_names)]
    rows = [
        [
            group["group"],
            f"{group['count']:,}",
            *(format_manuscript_value(name, group[name]) for name in metric_names),
        ]
        for group in sorted_groups[:MAX_DISPLAYED_GROUPS]
    ]
    if case_table is not None:
        header += ["Label", "Case prediction", "Probability"]
        cases_by_group = {case["group"]: case for case in case_table.to_dict("records")}
        for row in rows:
            case = cases_by_group[row[0]]
            prediction = case["prediction"]
            probability = case[f"prob_{prediction}"]
            row += [case["label"], prediction, f"{probability:.3f}"]
    return DisplayTable(header, rows)


def iter_long_format_rows(metrics: MetricSummary) -> Iterator[tuple[object, ...]]:
    """Yields each metric unrounded, as a row of `LONG_FORMAT_COLUMNS`.

    The class of an overall metric is an empty string.
    """
    for level, level_metrics in formatting.get_metrics_by_level(metrics).items():
        for class_name, summary in (("", level_metrics), *level_metrics["per_class"].items()):
            for metric_name, interval in summary["intervals"].items():
                bounds = interval or (None, None)
                value = summary[metric_name]
                yield level, class_name, summary["count"], metric_name, value, *bounds
