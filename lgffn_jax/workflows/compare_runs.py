"""Implements `lgffn compare`, which compares models that were evaluated on one test set."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lgffn_jax.config import normalize_stored_config
from lgffn_jax.data.discovery import PathLike
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.clusters import ClusterIds
from lgffn_jax.metrics.curves import compute_micro_average_curve
from lgffn_jax.metrics.paired_tests import apply_holm_correction, run_delong_test, run_mcnemar_test
from lgffn_jax.metrics.sample_size import (
    MetricSampleSizes,
    describe_cluster_unit,
    explain_missing_p_values,
)
from lgffn_jax.metrics.summary import convert_nan_to_none
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.reports.comparison_report import (
    CASE_COLUMN_PREFIX,
    COMPARED_METRICS,
    PUBLISHED_GASHISSDB_SUBSET,
    PUBLISHED_METRICS,
    ComparisonReport,
    write_comparison_report,
)
from lgffn_jax.reports.evaluation_report import FIGURES_DIRECTORY_NAME
from lgffn_jax.reports.formatting import get_item_name
from lgffn_jax.reports.plotting import list_figure_files
from lgffn_jax.system.errors import UserError, format_name_suggestion, format_truncated_list
from lgffn_jax.system.serialization import compute_digest
from lgffn_jax.workflows.evaluation_result import EvaluationResult, load_evaluation_result
from lgffn_jax.workflows.output_guard import guard_outputs

COMPARISON_FILENAMES = (
    *(f"comparison.{suffix}" for suffix in ("csv", "md", "tex", "html")),
    "tests.csv",
    *list_figure_files(FIGURES_DIRECTORY_NAME, ("roc", "pr")),
)
_MAX_LISTED_CLASSES = 12


@dataclasses.dataclass(frozen=True)
class RunGroup:
    """The results of runs that differ only in their seed: one row of the comparison."""

    name: str
    results: list[EvaluationResult]


def compare(runs: Sequence[PathLike], out: PathLike, reference: str | None = None) -> None:
    """Compares models on one test set, and writes the tables, paired tests, figures and report.

    Runs that differ only in their seed are averaged as one model.

    Args:
        runs: Directories of finished runs, or output directories of `evaluate`.
        out: The output directory.
        reference: The model that the paired tests compare against: its name in the table, or one
            of its directories. The default is the first.

    Returns:
        None. The main tables are also printed.

    Raises:
        UserError: If a directory has no results or is listed twice, the test sets differ,
            `reference` matches no model, or `out` can't be written safely.
    """
    output_directory = Path(out).expanduser()
    with guard_outputs("compare", output_directory, COMPARISON_FILENAMES):
        results = [load_evaluation_result(Path(run).expanduser()) for run in runs]
        write_comparison_report(compute_comparison_report(results, reference), output_directory)


def compute_comparison_report(
    results: Sequence[EvaluationResult], reference_name: str | None = None
) -> ComparisonReport:
    """Computes each model's metrics over its seeds, its curves, and the paired tests."""
    run_groups = group_runs_by_config(results)
    reference = select_reference_group(run_groups, reference_name)
    metric_rows = [build_metrics_row(run_group) for run_group in run_groups]
    if reference.results[0].metrics["data"]["gashissdb_subset"] == PUBLISHED_GASHISSDB_SUBSET:
        metric_rows += _build_published_rows()
    curves = {}
    for run_group in run_groups:
        curve = compute_micro_average_curve(run_group.results[0].labeled_predictions)
        if curve is not None:
            curves[run_group.name] = curve
    return ComparisonReport(
        metrics_by_model={
            run_group.name: [result.metrics for result in run_group.results]
            for run_group in run_groups
        },
        reference_name=reference.name,
        metric_rows=metric_rows,
        test_rows=run_paired_tests(run_groups, reference),
        skipped_test_notes=explain_skipped_tests(run_groups) if len(run_groups) > 1 else [],
        curves=curves,
    )


def _build_published_rows() -> list[dict[str, Any]]:
    """Builds a row of comparison.csv for each model in `PUBLISHED_METRICS`, in fractions."""
    return [
        {
            "model": f"{model_name} (the paper's figures)",
            **{name: round(percentage / 100, 5) for name, percentage in percentages.items()},
        }
        for model_name, percentages in PUBLISHED_METRICS.items()
    ]


def _get_training_record(result: EvaluationResult) -> dict[str, Any]:
    """Returns the config and provenance of the model, as in `ModelMetadata.training`."""
    return result.metrics["model"]["training"]


def _get_seed(result: EvaluationResult) -> int:
    return _get_training_record(result)["seed"]


def group_runs_by_config(results: Sequence[EvaluationResult]) -> list[RunGroup]:
    """Groups the results that differ only in their seed, in the first result's class order.

    A group is named after its architecture, and also its directory if that name isn't unique.

    Raises:
        UserError: If a result is listed twice, or the test sets differ.
    """
    _validate_same_test_set(results)
    results = [_reorder_classes(result, results[0].metrics["classes"]) for result in results]
    results_by_key: dict[tuple[str, int], list[EvaluationResult]] = collections.defaultdict(list)
    seed_counts: collections.Counter[tuple[str, int]] = collections.Counter()
    for result in results:
        config_digest = _compute_config_digest(result)
        seed = _get_seed(result)
        # A repeated seed isn't an independent sample, so it goes in a separate group.
        seed_counts[config_digest, seed] += 1
        results_by_key[config_digest, seed_counts[config_digest, seed]].append(result)
    display_names = [
        Architecture.from_json(_get_training_record(group_results[0])["model"]).display_name
        for group_results in results_by_key.values()
    ]
    run_groups = []
    for name, group_results in zip(display_names, results_by_key.values(), strict=True):
        if display_names.count(name) > 1:
            name = f"{name} in {group_results[0].input_directory}"
        run_groups.append(RunGroup(name, group_results))
    return run_groups


def _compute_config_digest(result: EvaluationResult) -> str:
    """Hashes the training and evaluation settings, except the seed and the test batch size."""
    metrics = result.metrics
    training_record = _get_training_record(result)
    ignored_keys = dict.fromkeys(("seed", "train.test_batch_size"))
    return compute_digest(
        [
            normalize_stored_config(training_record) | ignored_keys,
            training_record["data_fingerprint"],
            *(metrics.get(name) for name in ("mapping", "stain", "ordered")),
            metrics["model"].get("features"),
            training_record.get("start_fingerprint"),
            metrics["calibration"]["fitted_on"],
            metrics["calibration"]["threshold"] is None,
        ]
    )


def _validate_same_test_set(results: Sequence[EvaluationResult]) -> None:
    """Raises `UserError` unless `results` are distinct and have the same classes and test set."""
    first_result = results[0]
    first_directory = first_result.input_directory
    first_classes = first_result.metrics["classes"]
    for index, result in enumerate(results[1:], 1):
        directory = result.input_directory
        if directory.resolve() in (
            previous_result.input_directory.resolve() for previous_result in results[:index]
        ):
            raise UserError(f"{directory} is given twice.")
        classes = result.metrics["classes"]
        if set(first_classes) != set(classes):
            raise UserError(
                f"{first_directory} has the classes "
                f"{format_truncated_list(first_classes, _MAX_LISTED_CLASSES)}, and {directory} has "
                f"{format_truncated_list(classes, _MAX_LISTED_CLASSES)}. Run `lgffn evaluate` for "
                "each on the same data, with a --map that gives both the same classes, and compare "
                "the output directories."
            )
        is_same_test_set = (
            result.metrics["data"]["fingerprint"] == first_result.metrics["data"]["fingerprint"]
            and result.metrics["positive_class"] == first_result.metrics["positive_class"]
            and result.prediction_rows["group"].equals(first_result.prediction_rows["group"])
        )
        if not is_same_test_set:
            raise UserError(
                f"The test sets of {first_directory} ({len(first_result.prediction_rows):,} "
                f"images) and {directory} ({len(result.prediction_rows):,}) differ in images, "
                "labels, groups or positive class. Run `lgffn evaluate` for each on the same data, "
                "and compare the output directories."
            )


def _reorder_classes(result: EvaluationResult, classes: Sequence[str]) -> EvaluationResult:
    """Returns `result` with `labeled_predictions` indexed in the order of `classes`.

    The order may differ between results because of `--map` or data.class_order.
    """
    old_indices = [result.metrics["classes"].index(name) for name in classes]
    new_indices = np.argsort(old_indices)
    labels, predictions, probabilities = result.labeled_predictions
    labeled_predictions = LabeledPredictions(
        new_indices[labels], new_indices[predictions], probabilities[:, old_indices]
    )
    return dataclasses.replace(result, labeled_predictions=labeled_predictions)


def select_reference_group(run_groups: Sequence[RunGroup], name: str | None) -> RunGroup:
    """Returns the group that has `name` as its name or as a directory, or the first for None."""
    if name is None:
        return run_groups[0]
    for run_group in run_groups:
        if name == run_group.name or Path(name).resolve() in (
            result.input_directory.resolve() for result in run_group.results
        ):
            return run_group
    suggestion = format_name_suggestion(name, (run_group.name for run_group in run_groups))
    raise UserError(f"--reference {name} is not among the compared models. {suggestion}")


def _average_over_seeds(
    seed_metrics: Sequence[dict[str, Any]], column_prefix: str
) -> dict[str, float | None]:
    """Computes each metric's mean, standard deviation and confidence interval over the seeds.

    The interval's bounds are the means of the per-seed bounds, so it describes a typical run.
    """
    row = {}
    for name in COMPARED_METRICS:
        if name not in seed_metrics[0]:
            continue
        column = column_prefix + name
        values = np.array([metrics[name] for metrics in seed_metrics], float)
        intervals = [metrics["intervals"][name] or (np.nan, np.nan) for metrics in seed_metrics]
        lower_bound, upper_bound = np.mean(intervals, axis=0)
        row[column] = convert_nan_to_none(values.mean())
        row[f"{column}_sd"] = convert_nan_to_none(values.std(ddof=1)) if len(values) > 1 else None
        row[f"{column}_low"] = convert_nan_to_none(lower_bound)
        row[f"{column}_high"] = convert_nan_to_none(upper_bound)
    return row


def build_metrics_row(run_group: RunGroup) -> dict[str, Any]:
    """Builds a model's row of comparison.csv: its metrics, parameter count and throughput."""
    seed_metrics = [result.metrics for result in run_group.results]
    row: dict[str, Any] = {"model": run_group.name, "seeds": len(seed_metrics)}
    row |= _average_over_seeds(seed_metrics, "")
    if seed_metrics[0]["cases"]:
        case_metrics = [metrics["cases"] for metrics in seed_metrics]
        row |= _average_over_seeds(case_metrics, CASE_COLUMN_PREFIX)
    training_throughputs = [
        _get_training_record(result)["images_per_second"] for result in run_group.results
    ]
    test_throughputs = [metrics["images_per_second"] for metrics in seed_metrics]
    return row | {
        "parameters": seed_metrics[0]["model"]["parameters"],
        "training_images_per_second": float(np.mean(training_throughputs)),
        "test_images_per_second": float(np.mean(test_throughputs)),
    }


def _select_coarsest_cluster_ids(run_groups: Sequence[RunGroup]) -> ClusterIds:
    """Returns the clustering with the fewest clusters, since a result may not mark duplicates."""
    return min(
        (result.cluster_ids for run_group in run_groups for result in run_group.results), key=np.max
    )


def explain_skipped_tests(run_groups: Sequence[RunGroup]) -> list[str]:
    """Returns notes on the paired tests that have no p-value because the sample is too small."""
    first_result = run_groups[0].results[0]
    cluster_ids = _select_coarsest_cluster_ids(run_groups)
    unit_name = describe_cluster_unit(
        list(first_result.prediction_rows["group"]),
        cluster_ids,
        get_item_name(first_result.metrics),
    )
    sample_sizes = MetricSampleSizes(first_result.labeled_predictions, cluster_ids)
    return explain_missing_p_values(sample_sizes, first_result.metrics["classes"], unit_name)


def run_paired_tests(run_groups: Sequence[RunGroup], reference: RunGroup) -> list[dict[str, Any]]:
    """Runs McNemar's and DeLong's tests against `reference`, and returns the rows of tests.csv.

    Each run is paired with the reference's run of the same seed, or else with its first run.
    """
    reference_by_seed = {_get_seed(result): result for result in reference.results}
    cluster_ids = _select_coarsest_cluster_ids(run_groups)
    rows: list[dict[str, Any]] = []
    prediction_pairs = []
    for run_group in run_groups:
        if run_group is reference:
            continue
        for result in run_group.results:
            reference_result = reference_by_seed.get(_get_seed(result), reference.results[0])
            prediction_pairs.append(
                (result.labeled_predictions, reference_result.labeled_predictions)
            )
            rows.append(
                {
                    "model": run_group.name,
                    "seed": _get_seed(result),
                    "reference": reference.name,
                    "reference_seed": _get_seed(reference_result),
                }
            )
    for test_name, run_test, metric_name in (
        ("mcnemar", run_mcnemar_test, "accuracy"),
        ("delong", run_delong_test, "roc_auc"),
    ):
        test_results = [
            run_test(predictions, reference_predictions, cluster_ids)
            for predictions, reference_predictions in prediction_pairs
        ]
        holm_p_values = apply_holm_correction([test_result.p_value for test_result in test_results])
        for row, test_result, holm_p_value in zip(rows, test_results, holm_p_values, strict=True):
            row[f"{metric_name}_difference"] = convert_nan_to_none(test_result.difference)
            row[f"{test_name}_p"] = convert_nan_to_none(test_result.p_value)
            row[f"{test_name}_p_holm"] = convert_nan_to_none(holm_p_value)
    return rows
