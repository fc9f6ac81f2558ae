"""Writes the outputs of an evaluation: metrics.json, CSV files, tables, figures and report.html."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.metrics.classification import ALL_METRICS
from lgffn_jax.metrics.curves import CurvePoints, ReliabilityBins
from lgffn_jax.metrics.dice import DiceSummary
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.reports import formatting, plotting
from lgffn_jax.reports.html import (
    encode_data_uri,
    encode_jpeg_uri,
    encode_thumbnail_uri,
    write_html_page,
)
from lgffn_jax.reports.methods_paragraph import format_methods_paragraph
from lgffn_jax.reports.metric_tables import (
    LONG_FORMAT_COLUMNS,
    PERCENT_METRICS,
    build_group_table,
    build_manuscript_tables,
    format_manuscript_interval,
    format_manuscript_value,
    iter_long_format_rows,
)
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.console import log_message, print_table
from lgffn_jax.system.serialization import flatten_mapping
from lgffn_jax.system.tables import DisplayTable, write_csv, write_latex, write_markdown

METRICS_FILENAME = "metrics.json"
PREDICTIONS_FILENAME = "predictions.csv"
GROUPS_FILENAME = "groups.csv"
CASES_FILENAME = "cases.csv"
DICE_FILENAME = "dice.csv"
SCORES_FILENAME = "scores.csv"
MARKDOWN_TABLES_FILENAME = "tables.md"
LATEX_TABLES_FILENAME = "tables.tex"
METHODS_FILENAME = "methods.md"
EVALUATION_REPORT_FILENAME = "report.html"
ERROR_MAP_FILENAME = "errors.png"
FIGURES_DIRECTORY_NAME = "figures"
EVALUATION_FILENAMES = (
    METRICS_FILENAME,
    PREDICTIONS_FILENAME,
    GROUPS_FILENAME,
    CASES_FILENAME,
    DICE_FILENAME,
    SCORES_FILENAME,
    MARKDOWN_TABLES_FILENAME,
    LATEX_TABLES_FILENAME,
    METHODS_FILENAME,
    EVALUATION_REPORT_FILENAME,
    *plotting.list_figure_files(FIGURES_DIRECTORY_NAME),
)
"""Every file that `write_evaluation_report` may write, with metrics.json first."""

BINARY_KEY_METRICS = ("accuracy", "balanced_accuracy", "recall", "specificity", "roc_auc")
MULTICLASS_KEY_METRICS = ("accuracy", "balanced_accuracy", "kappa", "roc_auc")
MAIN_FIGURE_COUNT = 3
"""The number of figures at the top of report.html. The others come after the examples."""
MAX_DICE_TABLE_SLIDES = 50
MAX_DISPLAYED_ERROR_MAPS = 6


class KeyMetric(NamedTuple):
    """A metric at the top of report.html, formatted for display."""

    title: str
    value: str
    interval: str


class Misclassification(NamedTuple):
    """An incorrect prediction that the report displays."""

    name: str
    patch: RgbImage | None
    """The pixels, or None for a slide."""
    label: str
    prediction: str
    probability: float
    """The probability of the predicted class."""
    is_ood: bool


@dataclasses.dataclass(frozen=True)
class EvaluationReport:
    """The computed contents of an evaluation's output files."""

    metrics: dict[str, Any]
    """The contents of metrics.json."""
    prediction_table: pd.DataFrame
    """The rows of predictions.csv."""
    case_table: pd.DataFrame | None
    """The rows of cases.csv, if there are case-level metrics."""
    group_metrics: list[dict[str, Any]]
    """The rows of groups.csv. It is empty if the data has no groups."""
    curves: Mapping[str, CurvePoints]
    """The ROC and PR curves by class name."""
    reliability_bins: ReliabilityBins
    dice: DiceSummary | None
    """The Dice scores, if the rows are tiles of annotated slides."""
    confident_errors: Sequence[Misclassification]
    explained_examples: Sequence[Mapping[str, str]]
    """Examples with their `image_uri` (of the explanation), `name` and `label`."""


def write_evaluation_report(report: EvaluationReport, output_directory: Path) -> str:
    """Writes the files of `report` to `output_directory`, and returns the HTML of report.html.

    metrics.json is deleted first and written last, so its presence means that all are complete.
    """
    for filename in EVALUATION_FILENAMES:
        (output_directory / filename).unlink(missing_ok=True)
    metrics = report.metrics
    _write_csv_files(report, output_directory)

    tables = build_manuscript_tables(metrics)
    table_notes = formatting.collect_table_notes(metrics)
    methods_paragraph = format_methods_paragraph(metrics)
    write_markdown(
        output_directory / MARKDOWN_TABLES_FILENAME,
        tables,
        [*table_notes, *formatting.collect_all_notes(metrics)],
    )
    write_latex(output_directory / LATEX_TABLES_FILENAME, tables)
    write_markdown(output_directory / METHODS_FILENAME, {}, [methods_paragraph])

    pngs = plotting.save_figures(_plot_figures(report), output_directory / FIGURES_DIRECTORY_NAME)
    figure_uris = [(name, encode_data_uri(png)) for name, png in pngs.items()]
    dice_section = None
    if report.dice:
        dice_section = build_dice_section(report.dice, metrics["classes"], output_directory)
    model_name = Architecture.from_json(metrics["model"]["architecture"]).display_name
    report_html = write_html_page(
        output_directory / EVALUATION_REPORT_FILENAME,
        "report.html",
        title=f"{model_name} on {Path(metrics['data']['source']).name}",
        subtitle=formatting.describe_test_set(metrics),
        accuracy_summary=format_accuracy_summary(metrics),
        key_metrics=format_key_metrics(metrics),
        shift_warning=formatting.format_shift_warning(metrics),
        notes=formatting.collect_evaluation_notes(metrics),
        informational_notes=formatting.collect_informational_notes(metrics),
        main_figures=dict(figure_uris[:MAIN_FIGURE_COUNT]),
        additional_figures=dict(figure_uris[MAIN_FIGURE_COUNT:]),
        dice_section=dice_section,
        confident_errors=[_format_misclassification(error) for error in report.confident_errors],
        explained_examples=report.explained_examples,
        tables=tables,
        table_notes=table_notes,
        group_table=build_group_table(
            report.group_metrics, report.case_table, formatting.get_item_name(metrics)
        ),
        methods_paragraph=methods_paragraph,
        provenance=_collect_provenance(metrics),
    )
    write_json(output_directory / METRICS_FILENAME, metrics)
    return report_html


def print_evaluation_summary(metrics: Mapping[str, Any], output_directory: Path) -> None:
    """Prints the warnings and metric tables of an evaluation, and the path of its report."""
    log_message(f"\nTest: {formatting.describe_test_set(metrics)}")
    log_message(format_accuracy_summary(metrics))
    shift_warning = formatting.format_shift_warning(metrics)
    if shift_warning:
        log_message("\n  ".join(shift_warning))
    for note in formatting.collect_evaluation_notes(metrics):
        log_message(note)
    print_table(*formatting.build_metrics_table(metrics))
    if len(metrics["classes"]) > 2 or metrics["groups"]:
        print_table(*formatting.build_class_table(metrics))
    if dice_scores := metrics.get("dice"):
        print_table(
            ("Class", "Dice, by area"),
            ((name, formatting.format_score(score)) for name, score in dice_scores.items()),
        )
    for note in formatting.collect_case_notes(metrics):
        log_message(note)
    if shift_warning:  # The tables may have scrolled the warning off the screen.
        log_message("The decisions have shifted: see the warning above the tables.")
    log_message(f"Report: {output_directory / EVALUATION_REPORT_FILENAME}")


def format_accuracy_summary(metrics: Mapping[str, Any]) -> str:
    """Formats the number of correct predictions and the errors of the class with the lowest recall.

    That class is named because a high accuracy can hide a class that is nearly always missed.
    """
    item_name = formatting.get_item_name(metrics)
    correct_count = sum(row[index] for index, row in enumerate(metrics["confusion"]))
    summary = f"{correct_count:,} of {metrics['count']:,} {item_name}s were classified correctly."
    # If there is a shift, its warning already names the class.
    if correct_count == metrics["count"] or metrics["shift"]:
        return summary
    recalls = {
        class_name: class_metrics["recall"]
        for class_name, class_metrics in metrics["per_class"].items()
        if class_metrics["count"]
    }
    worst_class = min(recalls, key=recalls.__getitem__)
    false_negatives = formatting.describe_false_negatives(metrics, worst_class)
    return f"{summary} Sensitivity was lowest for {worst_class}: {false_negatives}."


def format_key_metrics(metrics: Mapping[str, Any]) -> dict[str, list[KeyMetric]]:
    """Formats the defined key metrics of each level, keyed by a caption such as "48 images"."""
    titles = formatting.get_overall_metric_titles(metrics)
    metric_names = BINARY_KEY_METRICS if len(metrics["classes"]) == 2 else MULTICLASS_KEY_METRICS

    def format_key_metric(level_metrics: Mapping[str, Any], name: str) -> KeyMetric:
        value = format_manuscript_value(name, level_metrics[name])
        if name in PERCENT_METRICS:
            value += "%"
        interval = format_manuscript_interval(level_metrics, name) or "no interval"
        return KeyMetric(titles[name], value, interval)

    return {
        f"{level_metrics['count']:,} {level}s": [
            format_key_metric(level_metrics, name)
            for name in metric_names
            if level_metrics.get(name) is not None
        ]
        for level, level_metrics in formatting.get_metrics_by_level(metrics).items()
    }


def write_dice_csv(dice: DiceSummary, classes: Sequence[str], path: Path) -> None:
    """Writes the Dice score and the areas of each slide and class."""
    rows = [
        [slide_name, class_name, score, *class_areas]
        for slide_name, areas in dice.areas_by_slide.items()
        for class_name, score, class_areas in zip(
            classes, dice.scores_by_slide[slide_name], areas.T.tolist(), strict=True
        )
    ]
    write_csv(path, ("slide", "class", "dice", "outlined_mm2", "predicted_mm2", "both_mm2"), rows)


def build_dice_section(
    dice: DiceSummary, classes: Sequence[str], output_directory: Path
) -> dict[str, Any]:
    """Builds report.html's Dice table and embeds the slides' error maps, the worst slide first."""
    rows = [["All, by area", *map(formatting.format_score, dice.pooled_scores)]]
    for slide_name in dice.ranked_slides[:MAX_DICE_TABLE_SLIDES]:
        rows.append([slide_name, *map(formatting.format_score, dice.scores_by_slide[slide_name])])
    error_map_uris = {}
    for slide_name in dice.ranked_slides[:MAX_DISPLAYED_ERROR_MAPS]:
        with Image.open(output_directory / slide_name / ERROR_MAP_FILENAME) as error_map:
            error_map_uris[slide_name] = encode_jpeg_uri(error_map.convert("RGB"))
    return {"table": DisplayTable(("Slide", *classes), rows), "error_map_uris": error_map_uris}


def _write_csv_files(report: EvaluationReport, output_directory: Path) -> None:
    """Writes predictions.csv and scores.csv, and the CSV files of any groups, cases and Dice."""
    metrics = report.metrics
    _write_dataframe(output_directory / PREDICTIONS_FILENAME, report.prediction_table)
    if report.group_metrics:
        group_rows = map(dict.values, report.group_metrics)
        write_csv(output_directory / GROUPS_FILENAME, ("group", "count", *ALL_METRICS), group_rows)
    if report.case_table is not None:
        _write_dataframe(output_directory / CASES_FILENAME, report.case_table)
    if report.dice:
        write_dice_csv(report.dice, metrics["classes"], output_directory / DICE_FILENAME)
    write_csv(
        output_directory / SCORES_FILENAME, LONG_FORMAT_COLUMNS, iter_long_format_rows(metrics)
    )


def _write_dataframe(path: Path, table: pd.DataFrame) -> None:
    """Writes `table` as a CSV file, without its index."""
    write_csv(path, list(table), table.itertuples(index=False))


def _plot_figures(report: EvaluationReport) -> dict[str, plotting.Figure]:
    """Plots the figures of `report` in display order, keyed by file stem."""
    metrics = report.metrics
    classes = metrics["classes"]
    figures = {}
    for level, level_metrics in formatting.get_metrics_by_level(metrics).items():
        name = "case_confusion" if level == formatting.CASE_LEVEL else "confusion"
        confusion_matrix = np.array(level_metrics["confusion"])
        figures[name] = plotting.plot_confusion_matrix(confusion_matrix, classes, level)
    figures |= plotting.plot_roc_and_pr_curves(report.curves)
    figures["reliability"] = plotting.plot_reliability_diagram(report.reliability_bins, classes)
    training = metrics["model"]["training"]
    if training.get("history") and "probe_c" not in training:  # A linear probe has no epochs.
        for metric_name in ("accuracy", "loss"):
            figures[metric_name] = plotting.plot_learning_curves(
                training["history"], training["epoch"], metric_name
            )
    return figures


def _format_misclassification(error: Misclassification) -> dict[str, str]:
    """Formats the thumbnail and the caption fields of one error for report.html."""
    probability = f"{error.probability:.3f}"
    if error.is_ood:
        probability += ", out-of-distribution"
    return {
        "name": error.name,
        "thumbnail_uri": "" if error.patch is None else encode_thumbnail_uri(error.patch),
        "label": error.label,
        "prediction": error.prediction,
        "probability": probability,
    }


def _collect_provenance(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Collects the test data's record, the parameter count and the training settings, flattened."""
    model_metadata = metrics["model"]
    training = {key: value for key, value in model_metadata["training"].items() if key != "history"}
    provenance = {
        "test": metrics["data"],
        "parameters": f"{model_metadata['parameters']:,}",
        **training,
    }
    return {key: value for key, value in flatten_mapping(provenance) if value is not None}
