"""Writes the outputs of `lgffn compare`: tables in four formats, and curves on shared axes.

The main table compares models on one test set, as Table 1 of Li and Liu (2022) does, and adds
confidence intervals. Paired tests against a reference model follow it.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lgffn_jax.metrics.classification import MAIN_METRICS, METRIC_TITLES, PAPER_METRICS
from lgffn_jax.metrics.curves import CurvePoints
from lgffn_jax.reports import formatting, plotting
from lgffn_jax.reports.evaluation_report import FIGURES_DIRECTORY_NAME
from lgffn_jax.reports.html import encode_data_uri, write_html_page
from lgffn_jax.system.console import log_message, print_table
from lgffn_jax.system.errors import format_truncated_list
from lgffn_jax.system.tables import DisplayTable, write_csv, write_latex, write_markdown

_PUBLISHED_METRIC_NAMES = (*PAPER_METRICS, "roc_auc")
# Except for accuracy and AUC, the values of ResNet18 and PVT-Tiny (the two branches of LGFFN-GHI)
# are derived from the improvements over them that the paper's text reports.
_PUBLISHED_VALUES = {
    "LGFFN-GHI": (96.814, 97.183, 94.664, 98.214, 95.907, 93.322, 99.3),
    "ResNet18": (94.426, 92.429, 93.521, 95.014, 92.972, 88.358, 98.9),
    "PVT-Tiny": (92.833, 89.921, 92.149, 93.278, 91.022, 85.077, 98.1),
    "Inception-V3": (84.960,),
}
PUBLISHED_METRICS = {
    model_name: dict(zip(_PUBLISHED_METRIC_NAMES, values, strict=False))
    for model_name, values in _PUBLISHED_VALUES.items()
}
"""The metrics on GasHisSDB in the text of Li and Liu (2022), in percent, by model name."""
PUBLISHED_GASHISSDB_SUBSET = 160
"""The patch size in pixels of the subset that `PUBLISHED_METRICS` were measured on."""

COMPARED_METRICS = (*MAIN_METRICS, "balanced_accuracy", "kappa")
METRICS_WITH_INTERVALS = ("accuracy", "roc_auc")
"""The metrics whose confidence intervals the tables display. The console shows only these."""
CASE_COLUMN_PREFIX = "case_"
MIN_DISPLAYED_P_VALUE = 0.001

ComparisonRow = Mapping[str, Any]
"""A row of comparison.csv or tests.csv, by column name."""


@dataclasses.dataclass(frozen=True)
class ComparisonReport:
    """The computed contents of a comparison's output files."""

    metrics_by_model: Mapping[str, Sequence[Mapping[str, Any]]]
    """The contents of each run's metrics.json, by model name."""
    reference_name: str
    metric_rows: Sequence[ComparisonRow]
    """The rows of comparison.csv: one for each model, then any published results."""
    test_rows: Sequence[ComparisonRow]
    """The rows of tests.csv."""
    skipped_test_notes: Sequence[str]
    """The reasons for missing p-values."""
    curves: Mapping[str, CurvePoints]
    """The ROC and PR curves of each model's first seed, by model name."""


def write_comparison_report(report: ComparisonReport, output_directory: Path) -> None:
    """Writes the files of `report` to `output_directory`, and prints its main tables and notes."""
    reference_metrics = report.metrics_by_model[report.reference_name][0]
    metric_rows = report.metric_rows
    test_rows = report.test_rows
    _write_rows_as_csv(output_directory / "comparison.csv", metric_rows)
    _write_rows_as_csv(output_directory / "tests.csv", test_rows)

    tables = {"Metrics, in percent": _build_metrics_table(metric_rows)}
    if reference_metrics["cases"]:
        measured_rows = metric_rows[: len(report.metrics_by_model)]
        tables["Case-level metrics, in percent"] = _build_metrics_table(
            measured_rows, column_prefix=CASE_COLUMN_PREFIX
        )
    tables["Size and throughput"] = _build_throughput_table(
        metric_rows, formatting.get_item_name(reference_metrics)
    )
    paired_test_title = f"Paired tests against {report.reference_name}"
    if test_rows:
        tables[paired_test_title] = _build_paired_test_table(test_rows)
    methods_paragraph = _format_comparison_methods(reference_metrics)
    notes = _collect_comparison_notes(report)
    write_markdown(output_directory / "comparison.md", tables, [methods_paragraph, *notes])
    write_latex(output_directory / "comparison.tex", tables)
    pngs = plotting.save_figures(
        plotting.plot_roc_and_pr_curves(report.curves), output_directory / FIGURES_DIRECTORY_NAME
    )
    # These are matched as suffixes, since a note may be prefixed with the names of its models.
    informational_suffixes = tuple(
        note
        for model_runs in report.metrics_by_model.values()
        for run_metrics in model_runs
        for note in formatting.collect_informational_notes(run_metrics)
    )
    html_path = output_directory / "comparison.html"
    write_html_page(
        html_path,
        "comparison.html",
        title=f"Models compared on {Path(reference_metrics['data']['source']).name}",
        subtitle=formatting.describe_test_set(reference_metrics),
        notes=notes,
        informational_notes=[note for note in notes if note.endswith(informational_suffixes)],
        tables=tables,
        methods_paragraph=methods_paragraph,
        figures={name: encode_data_uri(png) for name, png in pngs.items()},
    )
    print_table(*_build_metrics_table(metric_rows, METRICS_WITH_INTERVALS))
    if test_rows:
        log_message(f"{paired_test_title}:")
        print_table(*tables[paired_test_title])
    for note in notes:
        log_message(note)
    log_message(f"Comparison: {html_path}")


def _write_rows_as_csv(path: Path, rows: Sequence[ComparisonRow]) -> None:
    """Writes `rows` under the union of their keys, or only the header "model" if there are none."""
    header = list(dict.fromkeys(key for row in rows for key in row)) or ["model"]
    write_csv(path, header, ([row.get(key) for key in header] for row in rows))


def _format_percent(fraction: float | None, *, signed: bool = False) -> str:
    """Formats `fraction` in percent with two decimals, or as "n/a" if it is None."""
    if fraction is None:
        return "n/a"
    return f"{100 * fraction:+.2f}" if signed else f"{100 * fraction:.2f}"


def _format_p_value(p_value: float | None) -> str:
    """Formats `p_value` with three decimals, as an upper bound if it is tiny, or as "n/a"."""
    if p_value is None:
        return "n/a"
    if p_value < MIN_DISPLAYED_P_VALUE:
        return f"<{MIN_DISPLAYED_P_VALUE}"
    return f"{p_value:.3f}"


def _build_metrics_table(
    metric_rows: Sequence[ComparisonRow],
    metric_names: Sequence[str] = COMPARED_METRICS,
    column_prefix: str = "",
) -> DisplayTable:
    """Builds a table of each model's metrics, with standard deviations and confidence intervals.

    A metric that no model has is omitted. `column_prefix=CASE_COLUMN_PREFIX` selects the case-level
    metrics.
    """
    metric_names = [name for name in metric_names if any(name in row for row in metric_rows)]

    def format_cell(row: ComparisonRow, metric_name: str) -> str:
        """Formats one metric as "MEAN ± SD (LOW to HIGH)", omitting the parts it lacks."""
        column = column_prefix + metric_name
        text = _format_percent(row.get(column))
        if row.get(f"{column}_sd") is not None:
            text += f" ± {_format_percent(row[f'{column}_sd'])}"
        if metric_name in METRICS_WITH_INTERVALS and row.get(f"{column}_low") is not None:
            lower_bound = _format_percent(row[f"{column}_low"])
            upper_bound = _format_percent(row[f"{column}_high"])
            text += f" ({lower_bound} to {upper_bound})"
        return text

    rows = [
        [row["model"], row.get("seeds", ""), *(format_cell(row, name) for name in metric_names)]
        for row in metric_rows
    ]
    return DisplayTable(("Model", "Seeds", *(METRIC_TITLES[name] for name in metric_names)), rows)


def _build_throughput_table(metric_rows: Sequence[ComparisonRow], item_name: str) -> DisplayTable:
    """Builds a table of each model's parameter count and throughput, without published results."""
    column_titles = {
        "parameters": "Parameters",
        "training_images_per_second": f"Training, {item_name}s/s",
        "test_images_per_second": f"Testing, {item_name}s/s",
    }
    rows = [
        [row["model"], *(f"{row[column]:,.0f}" for column in column_titles)]
        for row in metric_rows
        if "parameters" in row
    ]
    return DisplayTable(("Model", *column_titles.values()), rows)


def _build_paired_test_table(test_rows: Sequence[ComparisonRow]) -> DisplayTable:
    """Builds a table of each run's differences from the reference, with Holm-corrected p-values."""
    rows = [
        [
            row["model"],
            row["seed"],
            _format_percent(row["accuracy_difference"], signed=True),
            _format_p_value(row["mcnemar_p_holm"]),
            _format_percent(row["roc_auc_difference"], signed=True),
            _format_p_value(row["delong_p_holm"]),
        ]
        for row in test_rows
    ]
    return DisplayTable(("Model", "Seed", "Accuracy", "McNemar p", "ROC AUC", "DeLong p"), rows)


def _format_comparison_methods(metrics: Mapping[str, Any]) -> str:
    """Formats the paragraph on how the tables and curves were computed, from one run's metrics."""
    sentences = [
        "Metrics are reported as the mean ± standard deviation over seeds, with the mean of the "
        "per-seed confidence intervals in parentheses.",
        formatting.describe_interval_method(metrics),
    ]
    if metrics["cases"]:
        sentences.append(formatting.describe_case_aggregation(metrics))
    curve_averaging = " and micro-averaged over the classes" if len(metrics["classes"]) > 2 else ""
    sentences += [
        "Differences are in percentage points. The p-values of McNemar's test (accuracy) and of "
        "DeLong's test (ROC AUC) were separately Holm-corrected for multiple comparisons. These "
        "tests assess whether two trained models differ on the test "
        f"{formatting.get_item_name(metrics)}s, not whether another seed would give the same "
        "ranking.",
        f"Curves were computed from each model's first seed{curve_averaging}.",
        "Throughput was measured during each run.",
    ]
    return " ".join(sentences)


def _collect_comparison_notes(report: ComparisonReport) -> list[str]:
    """Collects each distinct note of the runs, and then the caveats of the comparison itself.

    A note that applies to only some models is prefixed with their names.
    """
    model_names_by_note = collections.defaultdict(list)
    for model_name, model_runs in report.metrics_by_model.items():
        distinct_notes = dict.fromkeys(
            note for run_metrics in model_runs for note in formatting.collect_all_notes(run_metrics)
        )
        for note in distinct_notes:
            model_names_by_note[note].append(model_name)
    notes = []
    for note, model_names in model_names_by_note.items():
        if len(model_names) == len(report.metrics_by_model):
            notes.append(note)
        else:
            prefix = format_truncated_list(model_names, formatting.MAX_LISTED_NAMES)
            notes.append(f"{prefix}: {note}")
    notes += report.skipped_test_notes
    all_runs = [
        run_metrics for model_runs in report.metrics_by_model.values() for run_metrics in model_runs
    ]
    if all_runs[0]["data"]["gashissdb_subset"] == PUBLISHED_GASHISSDB_SUBSET:
        notes.append(
            "The paper's figures are quoted from Li and Liu (2022), who used their own test split."
        )
    if len({run_metrics["model"]["training"]["device"] for run_metrics in all_runs}) > 1:
        notes.append("The runs used different devices, so their throughputs are not comparable.")
    return notes
