"""Builds the result of an evaluation, from its predictions or from an earlier process's files."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from lgffn_jax.artifacts.run_directory import TEST_DIRECTORY_NAME
from lgffn_jax.data.classes import encode_labels
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.clusters import ClusterIds, compute_cluster_ids, factorize_names
from lgffn_jax.reports.columns import get_flag_columns, get_prediction_columns
from lgffn_jax.reports.evaluation_report import (
    EVALUATION_REPORT_FILENAME,
    METRICS_FILENAME,
    PREDICTIONS_FILENAME,
    write_evaluation_report,
)
from lgffn_jax.reports.html import wrap_in_iframe
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.tables import read_csv
from lgffn_jax.workflows.evaluation import (
    TILE_BOX_COLUMNS,
    Evaluation,
    compute_evaluation_metrics,
    compute_evaluation_report,
)

OPTIONAL_TEXT_COLUMNS = ("group", "copy_set")
"""The columns that predictions.csv omits when they are empty."""


@dataclasses.dataclass(frozen=True, repr=False)
class EvaluationResult:
    """A model's metrics and predictions on a test set."""

    input_directory: Path
    """The run directory, or the output directory of `evaluate`."""
    metrics: dict[str, Any]
    """The contents of metrics.json."""
    prediction_rows: pd.DataFrame
    """The rows of predictions.csv, with `OPTIONAL_TEXT_COLUMNS` even if they are empty."""
    labeled_predictions: LabeledPredictions
    report_html: str

    @property
    def predictions(self) -> pd.DataFrame:
        """The rows of predictions.csv."""
        rows = self.prediction_rows
        return rows.drop(columns=[name for name in OPTIONAL_TEXT_COLUMNS if not any(rows[name])])

    @property
    def history(self) -> pd.DataFrame:
        """The rows of history.csv of the model's run."""
        return pd.DataFrame(self.metrics["model"]["training"].get("history", []))

    @property
    def cluster_ids(self) -> ClusterIds:
        """The cluster of each row. Rows that share a group or a duplicate group share a cluster."""
        return compute_cluster_ids(
            list(self.prediction_rows["group"]),
            factorize_names(list(self.prediction_rows["copy_set"])),
        )

    def _repr_html_(self) -> str:
        return wrap_in_iframe(self.report_html)


def save_evaluation(evaluation: Evaluation, output_directory: Path) -> EvaluationResult:
    """Computes the result of `evaluation`, writes its files and returns it.

    The result equals what `load_evaluation_result(output_directory)` returns afterwards.
    """
    report = compute_evaluation_report(evaluation)
    report_html = write_evaluation_report(report, output_directory)
    rows = report.prediction_table.astype(_get_prediction_dtypes(report.prediction_table))
    return EvaluationResult(
        input_directory=output_directory,
        metrics=_convert_to_json_types(report.metrics),
        prediction_rows=_add_optional_columns(rows),
        labeled_predictions=evaluation.labeled_predictions,
        report_html=report_html,
    )


def load_evaluation_result(input_directory: Path) -> EvaluationResult:
    """Loads the result that an earlier process wrote to a run's or `evaluate`'s directory."""
    directory = _find_result_directory(input_directory)
    try:
        metrics = json.loads((directory / METRICS_FILENAME).read_bytes())
        rows = read_prediction_csv(directory / PREDICTIONS_FILENAME)
        classes = metrics["classes"]
        prediction_column, *probability_columns = get_prediction_columns(classes)
        labeled_predictions = LabeledPredictions(
            encode_labels(rows["label"], classes),
            encode_labels(rows[prediction_column], classes),
            rows[probability_columns].to_numpy(float),
        )
        if len(rows) != metrics["count"]:
            raise ValueError(f"{len(rows)} predictions for {metrics['count']} images")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The results in {directory} are corrupt ({error}). Evaluate again."
        ) from None
    rows = _add_optional_columns(rows)
    # Earlier releases lacked some metrics, and 0.2.0 gave confidence intervals from too few groups.
    if not {"units", "cases"} <= set(metrics):
        duplicate_groups = factorize_names(list(rows["copy_set"]))
        recomputed_metrics, _ = compute_evaluation_metrics(
            labeled_predictions, classes, list(rows["group"]), duplicate_groups, metrics
        )
        metrics |= recomputed_metrics
    report_path = directory / EVALUATION_REPORT_FILENAME
    report_html = report_path.read_bytes().decode() if report_path.exists() else ""
    return EvaluationResult(input_directory, metrics, rows, labeled_predictions, report_html)


def read_prediction_csv(path: Path) -> pd.DataFrame:
    """Reads predictions.csv or tiles.csv, converting probabilities, tile boxes and flags."""
    table = read_csv(path)
    for name in get_flag_columns(resize_any=True):
        if name in table:
            table[name] = table[name].map({"true": True, "false": False})
    return table.astype(_get_prediction_dtypes(table))


def _find_result_directory(input_directory: Path) -> Path:
    """Returns `input_directory` or its test subdirectory, whichever has metrics.json."""
    for directory in (input_directory, input_directory / TEST_DIRECTORY_NAME):
        if (directory / METRICS_FILENAME).is_file():
            return directory
    raise UserError(
        f"{input_directory} has no {METRICS_FILENAME}. "
        "Pass a finished run's directory, or an output directory of `lgffn evaluate`."
    )


def _get_prediction_dtypes(columns: Iterable[str]) -> dict[str, type | str]:
    """Returns the dtype of each column. Paths, labels and groups are text, even if numeric."""
    dtypes: dict[str, type | str] = {}
    for name in columns:
        if name.startswith("prob_"):
            dtypes[name] = float
        elif name in TILE_BOX_COLUMNS:
            dtypes[name] = int
        elif name in get_flag_columns(resize_any=True):
            dtypes[name] = "boolean"
        else:
            dtypes[name] = object
    return dtypes


def _add_optional_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds each of `OPTIONAL_TEXT_COLUMNS` that `rows` lacks, filled with empty strings."""
    return rows.assign(**{name: rows.get(name, "") for name in OPTIONAL_TEXT_COLUMNS})


def _convert_to_json_types(value: Any) -> Any:
    """Returns a deep copy of `value` with lists for tuples and Python floats for NumPy's."""
    if isinstance(value, dict):
        return {key: _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_types(item) for item in value]
    if isinstance(value, float):
        return float(value)
    return value
