"""Computes the metrics, tables and curves of an evaluation from its predictions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.imaging.decoding import RgbImage, decode_image
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.clusters import CasePredictions, aggregate_by_case, compute_cluster_ids
from lgffn_jax.metrics.curves import compute_class_curves, compute_reliability_bins
from lgffn_jax.metrics.dice import OverlapAreas, summarize_dice
from lgffn_jax.metrics.summary import compute_group_metrics, summarize_metrics
from lgffn_jax.metrics.threshold_shift import find_shifted_classes
from lgffn_jax.reports.columns import get_flag_columns, get_prediction_columns
from lgffn_jax.reports.evaluation_report import EvaluationReport, Misclassification
from lgffn_jax.reports.formatting import get_item_name

MAX_DISPLAYED_ERRORS = 24
TILE_BOX_COLUMNS = ("x", "y", "width", "height")

PatchLoader = Callable[[pd.Series], tuple[str, RgbImage]]
"""A function that returns the display name and the pixels of a row's patch."""


def _load_patch_file(row: pd.Series) -> tuple[str, RgbImage]:
    """Returns the file name and the decoded pixels of the image at `row["path"]`."""
    return Path(row["path"]).name, decode_image(row["path"])


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's predictions on a test set, before any metric is computed."""

    rows: pd.DataFrame
    """The `path`, `group`, `pixel_hash`, `copy_set` and flag columns of each scored image."""
    classes: tuple[str, ...]
    labeled_predictions: LabeledPredictions
    metadata: dict[str, Any]
    """The record of how the predictions were made. It is copied into metrics.json."""
    explained_examples: Sequence[Mapping[str, str]] = ()
    """Examples for the report, each with its `image_uri`, `name` and `label`."""
    load_patch: PatchLoader = _load_patch_file
    overlap_areas_mm2: Mapping[str, OverlapAreas] = dataclasses.field(default_factory=dict)
    """The areas for the Dice score by slide name, if the rows are tiles."""


def compute_evaluation_report(evaluation: Evaluation) -> EvaluationReport:
    """Computes everything that the evaluation's output files show. It writes nothing."""
    labeled_predictions = evaluation.labeled_predictions
    groups = list(evaluation.rows["group"])
    metrics, cases = compute_evaluation_metrics(
        labeled_predictions,
        evaluation.classes,
        groups,
        evaluation.rows["copy_set"].to_numpy(),
        evaluation.metadata,
    )
    overlap_areas = evaluation.overlap_areas_mm2
    return EvaluationReport(
        metrics=metrics | evaluation.metadata,
        prediction_table=_build_prediction_table(evaluation),
        case_table=_build_case_table(evaluation, cases) if cases else None,
        group_metrics=compute_group_metrics(labeled_predictions, groups) if any(groups) else [],
        curves=compute_class_curves(labeled_predictions, evaluation.classes),
        reliability_bins=compute_reliability_bins(labeled_predictions),
        dice=summarize_dice(overlap_areas) if overlap_areas else None,
        confident_errors=_select_confident_errors(evaluation),
        explained_examples=evaluation.explained_examples,
    )


def compute_evaluation_metrics(
    labeled_predictions: LabeledPredictions,
    classes: Sequence[str],
    groups: Sequence[str],
    duplicate_groups: Int[np.ndarray, " images"],
    metadata: Mapping[str, Any],
) -> tuple[dict[str, Any], CasePredictions | None]:
    """Computes the entries of metrics.json other than `metadata`, and any case predictions."""
    ordered = bool(metadata.get("ordered"))
    metrics = summarize_metrics(
        labeled_predictions,
        classes,
        groups,
        duplicate_groups,
        ordered=ordered,
        item_name=get_item_name(metadata),
    )
    cluster_ids = compute_cluster_ids(groups, duplicate_groups)
    metrics["shift"] = find_shifted_classes(labeled_predictions, cluster_ids, metrics) or None
    metrics["cases"] = None
    calibration = Calibration.from_json(metadata["calibration"])
    cases = aggregate_by_case(labeled_predictions, groups, calibration.predict_labels)
    if cases:
        metrics["cases"] = summarize_metrics(
            cases.labeled_predictions,
            classes,
            [groups[index] for index in cases.first_row_indices],
            cluster_ids[cases.first_row_indices],
            ordered=ordered,
        )
    return metrics, cases


def argsort_by_confidence(
    rows: pd.DataFrame, labeled_predictions: LabeledPredictions
) -> Int[np.ndarray, " images"]:
    """Returns row indices by decreasing probability of the predicted class.

    Each duplicate group contributes at most one correct and one incorrect prediction.
    """
    labels, predictions, probabilities = labeled_predictions
    confidences = probabilities[np.arange(len(rows)), predictions]
    sorted_indices = np.argsort(-confidences, kind="stable")
    keys = rows[["copy_set"]].assign(is_correct=labels == predictions)
    return sorted_indices[~keys.iloc[sorted_indices].duplicated()]


def _build_prediction_columns(
    labeled_predictions: LabeledPredictions, classes: Sequence[str]
) -> dict[str, np.ndarray]:
    """Builds the `prediction`, `prob_CLASS` and `label` columns."""
    class_names = np.array(classes, object)
    labels, predictions, probabilities = labeled_predictions
    values = [class_names[predictions], *probabilities.T]
    columns = dict(zip(get_prediction_columns(classes), values, strict=True))
    return columns | {"label": class_names[labels]}


def _build_prediction_table(evaluation: Evaluation) -> pd.DataFrame:
    """Builds the rows of predictions.csv."""
    rows = evaluation.rows
    columns = {name: rows[name] for name in ("path", *TILE_BOX_COLUMNS) if name in rows}
    columns |= _build_prediction_columns(evaluation.labeled_predictions, evaluation.classes)
    if any(rows["group"]):
        columns["group"] = rows["group"]
    columns |= {name: rows[name] for name in get_flag_columns(evaluation.metadata["resize_any"])}
    has_duplicate = rows.duplicated("copy_set", keep=False)
    if has_duplicate.any():
        duplicate_group_numbers = pd.factorize(rows["copy_set"].where(has_duplicate))[0] + 1
        columns["copy_set"] = np.where(has_duplicate, duplicate_group_numbers.astype(str), "")
    return pd.DataFrame(columns).reset_index(drop=True)


def _build_case_table(evaluation: Evaluation, cases: CasePredictions) -> pd.DataFrame:
    """Builds the rows of cases.csv, sorted by group."""
    columns = {
        "group": evaluation.rows["group"].to_numpy()[cases.first_row_indices],
        "count": cases.image_counts,
        **_build_prediction_columns(cases.labeled_predictions, evaluation.classes),
    }
    return pd.DataFrame(columns).sort_values("group")


def _select_confident_errors(evaluation: Evaluation) -> list[Misclassification]:
    """Selects the `MAX_DISPLAYED_ERRORS` most confident errors, and loads their patches."""
    labels, predictions, probabilities = evaluation.labeled_predictions
    sorted_indices = argsort_by_confidence(evaluation.rows, evaluation.labeled_predictions)
    error_indices = sorted_indices[labels[sorted_indices] != predictions[sorted_indices]]
    errors = []
    for index in error_indices[:MAX_DISPLAYED_ERRORS]:
        row = evaluation.rows.iloc[index]
        if get_item_name(evaluation.metadata) == "slide":
            name, patch = Path(row["path"]).name, None
        else:
            name, patch = evaluation.load_patch(row)
        errors.append(
            Misclassification(
                name=name,
                patch=patch,
                label=evaluation.classes[labels[index]],
                prediction=evaluation.classes[predictions[index]],
                probability=float(probabilities[index, predictions[index]]),
                is_ood=bool(row["unfamiliar"]),
            )
        )
    return errors
