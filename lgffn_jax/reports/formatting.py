"""Formats the contents of metrics.json as tables and notes, for both the console and the reports.

Terms that the report modules share:

- An item is what one row of the predictions describes: an image or a slide.
- A case is a group whose items all have one label.
- A level is the unit that a set of metrics counts: "image", "slide" or "case".
"""

import shlex
from collections.abc import Mapping
from typing import Any

from lgffn_jax.data.class_map import IGNORE_KEYWORDS, REST_KEYWORD
from lgffn_jax.data.classes import is_negative_class
from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.imaging.ood import OOD_WARNING_FRACTION, format_ood_note
from lgffn_jax.metrics.classification import ALL_METRICS, METRIC_TITLES
from lgffn_jax.metrics.intervals import ConfidenceInterval
from lgffn_jax.system.errors import format_truncated_list
from lgffn_jax.system.tables import DisplayTable

PER_CLASS_PROPORTION_METRICS: tuple[str, ...] = ("precision", "recall", "specificity", "f1")
PER_CLASS_METRICS = (*PER_CLASS_PROPORTION_METRICS, "roc_auc", "pr_auc")
CASE_LEVEL = "case"
MAX_CONSOLE_COLUMNS = 7
"""The number of numeric columns that fit in a terminal."""
MAX_LISTED_NAMES = 3
"""The number of class or model names that a note lists before it truncates the list."""
MAX_TARGET_RECALL = 0.95
"""The highest recall that a suggested `lgffn calibrate` command requests. A calibration sample of
typical size is too small to fit a threshold for a higher one."""


def format_score(value: float | None) -> str:
    """Formats a metric with four decimals, or as "n/a" if it is undefined."""
    return "n/a" if value is None else f"{value:.4f}"


def format_interval(interval: ConfidenceInterval | None) -> str:
    """Formats a confidence interval with four decimals, or as "n/a" if there is none."""
    return "n/a" if interval is None else f"{interval[0]:.4f} to {interval[1]:.4f}"


def get_item_name(metadata: Mapping[str, Any]) -> str:
    """Returns "slide" for the evaluation of a multiple-instance learning model, else "image"."""
    return "slide" if metadata["model"].get("features") else "image"


def get_metrics_by_level(metrics: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the item-level metrics, followed by any case-level metrics, keyed by level."""
    metrics_by_level = {get_item_name(metrics): metrics}
    if metrics.get("cases"):
        metrics_by_level[CASE_LEVEL] = metrics["cases"]
    return metrics_by_level


def get_overall_metric_titles(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Returns the title of each overall metric in display order, marking macro averages."""
    macro_averaged_metrics = PER_CLASS_METRICS if len(metrics["classes"]) > 2 else ()
    return {
        name: METRIC_TITLES[name] + (" (macro)" if name in macro_averaged_metrics else "")
        for name in ("accuracy", "balanced_accuracy", "kappa", *ALL_METRICS)
        if name in metrics
    }


def build_metrics_table(metrics: Mapping[str, Any]) -> DisplayTable:
    """Builds the table of overall metrics, with a value and a confidence interval per level."""
    metrics_by_level = get_metrics_by_level(metrics)
    header = ["Metric"]
    for level in metrics_by_level:
        header += [f"{level.capitalize()}s" if len(metrics_by_level) > 1 else "Value", "95% CI"]
    rows = []
    for name, title in get_overall_metric_titles(metrics).items():
        row = [title]
        for level_metrics in metrics_by_level.values():
            row.append(format_score(level_metrics[name]))
            row.append(format_interval(level_metrics["intervals"][name]))
        rows.append(row)
    return DisplayTable(header, rows)


def get_count_column_titles(level_metrics: Mapping[str, Any], level: str) -> dict[str, str]:
    """Returns the titles of a per-class table's count columns, by their key in `per_class`."""
    titles = {"count": f"{level.capitalize()}s"}
    if level != CASE_LEVEL and any(
        class_metrics.get("groups") for class_metrics in level_metrics["per_class"].values()
    ):
        titles["groups"] = "Cases" if level_metrics.get("cases") else "Groups"
    return titles


def build_class_table(metrics: Mapping[str, Any]) -> DisplayTable:
    """Builds the table of item-level counts and metrics by class, narrow enough for a terminal."""
    count_titles = get_count_column_titles(metrics, get_item_name(metrics))
    is_multiclass = len(metrics["classes"]) > 2
    metric_names = PER_CLASS_METRICS if is_multiclass else PER_CLASS_PROPORTION_METRICS
    metric_names = metric_names[: MAX_CONSOLE_COLUMNS - len(count_titles)]
    rows = [
        (
            class_name,
            *(f"{class_metrics[key]:,}" for key in count_titles),
            *(format_score(class_metrics[name]) for name in metric_names),
        )
        for class_name, class_metrics in metrics["per_class"].items()
    ]
    header = ("Class", *count_titles.values(), *(METRIC_TITLES[name] for name in metric_names))
    return DisplayTable(header, rows)


def describe_test_set_size(metrics: Mapping[str, Any]) -> str:
    """Describes the number of test items and groups, as in "160 images in 40 groups"."""
    description = f"{metrics['count']:,} {get_item_name(metrics)}s"
    if metrics["groups"]:
        description += f" in {metrics['groups']:,} groups"
    return description


def describe_test_set(metrics: Mapping[str, Any]) -> str:
    """Describes the test set's size, the positive class and the inference engine in one line."""
    clauses = [describe_test_set_size(metrics)]
    if metrics["positive_class"]:
        clauses.append(f"positive class {metrics['positive_class']}")
    engine = metrics["engine"]
    clauses.append(f"inference with {engine['name']} in {engine['precision']}")
    return "; ".join(clauses)


def describe_jackknife(metrics: Mapping[str, Any]) -> str:
    """Describes the estimator of the confidence intervals and its clusters, in one sentence."""
    item_name = get_item_name(metrics)
    if metrics["groups"]:
        clusters = f"{item_name}s clustered by group"
    else:
        clusters = f"each {item_name} or set of duplicates as one cluster"
    return f"The 95% confidence intervals were estimated by a cluster jackknife, with {clusters}."


def describe_interval_method(metrics: Mapping[str, Any]) -> str:
    """Describes how the confidence intervals were estimated, with a caveat for ungrouped data."""
    description = describe_jackknife(metrics)
    if not metrics["groups"]:
        item_name = get_item_name(metrics)
        source = "patient or slide" if item_name == "image" else "patient"
        description += f" They are too narrow if several {item_name}s come from the same {source}."
    return description


def describe_case_aggregation(metrics: Mapping[str, Any]) -> str:
    """Describes how case-level predictions were derived from item-level probabilities."""
    item_name = get_item_name(metrics)
    return (
        "Each group (e.g. patient) was treated as one case. Case-level "
        f"predictions were made from the mean of the {item_name}-level probabilities, with the "
        f"same decision rule as for a single {item_name}."
    )


def describe_false_negatives(metrics: Mapping[str, Any], class_name: str) -> str:
    """Describes how many items of `class_name` were misclassified, and most often as what."""
    classes = metrics["classes"]
    confusion_row = metrics["confusion"][classes.index(class_name)]
    error_counts = dict(zip(classes, confusion_row, strict=True))
    del error_counts[class_name]
    error_count = sum(error_counts.values())
    confused_class = max(error_counts, key=error_counts.__getitem__)
    subject = f"{error_count:,} of its {sum(confusion_row):,} {get_item_name(metrics)}s"
    if error_counts[confused_class] == error_count:
        verb = "was" if error_count == 1 else "were"
        return f"{subject} {verb} misclassified as {confused_class}"
    return (
        f"{subject} were misclassified, {error_counts[confused_class]:,} of them as "
        f"{confused_class}"
    )


def format_shift_warning(metrics: Mapping[str, Any]) -> tuple[str, str] | None:
    """Formats the warning on classes with a high ROC AUC but a low sensitivity.

    Returns:
        The warning and the `lgffn calibrate` command that corrects the threshold, or None if no
        class is shifted.
    """
    if not metrics["shift"]:
        return None
    worst_shift, *other_shifts = metrics["shift"]
    class_name = worst_shift["class"]
    achievable_recall = worst_shift["reachable_recall"]
    sentences = [
        f"Discrimination is preserved, but the decisions have shifted away from {class_name}: "
        f"{describe_false_negatives(metrics, class_name)}, although its ROC AUC is "
        f"{worst_shift['roc_auc']:.2f}."
    ]
    if other_shifts:
        other_classes = [shift["class"] for shift in other_shifts]
        sentences.append(
            f"The same applies to {format_truncated_list(other_classes, MAX_LISTED_NAMES)}."
        )
    sentences.append(
        f"Another decision threshold could give about {achievable_recall:.0%} sensitivity and "
        "specificity. Fit one on a labelled SAMPLE of other patients from this site, and evaluate "
        "again:"
    )
    return " ".join(sentences), build_calibrate_command(metrics, class_name, achievable_recall)


def describe_decision_rule(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a sentence on the class mapping and one on the calibration, where they apply."""
    sentences = []
    if class_mapping := metrics.get("mapping"):
        equations = "; ".join(
            f"{class_name} = {' + '.join(model_classes)}"
            for class_name, model_classes in class_mapping.items()
        )
        sentences.append(
            f"The model's probabilities were summed into the classes of the test set: {equations}."
        )
    calibration = metrics["calibration"]
    if calibration["fitted_on"]:
        fitted_values = f"a softmax temperature of {calibration['temperature']:.3g}"
        if calibration["threshold"] is not None:
            fitted_values += f" and a decision threshold of {calibration['threshold']:.3g}"
            if binary_class_names := calibration.get("answers"):
                fitted_values += f" on the probability of {binary_class_names[1]}"
        sentences.append(
            f"The model was calibrated on {calibration['fitted_on']}, giving {fitted_values}."
        )
    return sentences


def collect_evaluation_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Collects the caveats for quoting the metrics, except that of `format_shift_warning`."""
    item_name = get_item_name(metrics)
    notes = []
    ood_fraction = metrics.get("unfamiliar_share")
    if ood_fraction is not None:
        notes.append(format_ood_note(ood_fraction))
    if metrics["data"]["synthetic"]:
        notes.append(
            "The data is synthetic, so these metrics do not measure performance on real tissue."
        )
    if excluded_count := metrics["left_out"]:
        notes.append(
            f"Excluded: {excluded_count:,} {item_name}s that the model was trained, selected or "
            "calibrated on."
        )
    if duplicate_count := metrics["copies_of_seen_images"]:
        notes.append(
            f"{duplicate_count:,} test {item_name}s are duplicates or near-duplicates "
            f"of training or validation {item_name}s, which inflates the metrics."
        )
    if resized_count := metrics.get("resized_anyway"):
        notes.append(
            f"{resized_count:,} images of the wrong size or scale were resized, as requested."
        )
    if missing_classes := metrics["missing_classes"]:
        notes.append(f"The test set has no {item_name}s of {', '.join(missing_classes)}.")
    notes += [*metrics.get("interval_notes", ()), *metrics.get("notes", ())]
    if fold_count := metrics.get("pooled_folds"):
        notes.append(
            f"Pooled over {fold_count} cross-validation folds: each {item_name} was classified by "
            "the model from which it was held out."
        )
    return notes + describe_decision_rule(metrics)


def collect_informational_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Collects the notes of `collect_evaluation_notes` that are not warnings."""
    notes = []
    ood_fraction = metrics.get("unfamiliar_share")
    if ood_fraction is not None and ood_fraction <= OOD_WARNING_FRACTION:
        notes.append(format_ood_note(ood_fraction))
    return notes + describe_decision_rule(metrics)


def collect_all_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Collects any shift warning, joined with its command, and then the evaluation notes."""
    notes = []
    if shift_warning := format_shift_warning(metrics):
        notes.append(" ".join(shift_warning))
    return notes + collect_evaluation_notes(metrics)


def collect_table_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Collects the footnotes of the manuscript tables, on confidence intervals and cases."""
    return [
        f"Confidence intervals are in parentheses. {describe_interval_method(metrics)}",
        *collect_case_notes(metrics),
    ]


def collect_case_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Collects the notes on how cases were aggregated, or on why they couldn't be.

    The reasons for missing case-level confidence intervals follow, except those that the
    item-level notes already give.
    """
    if not metrics["cases"]:
        has_multi_item_groups = metrics["groups"] and metrics["groups"] < metrics["count"]
        if has_multi_item_groups:
            return ["There are no case-level metrics, because a group has more than one label."]
        return []
    interval_notes = [
        f"At the case level: {note}"
        for note in metrics["cases"]["interval_notes"]
        if note not in metrics["interval_notes"]
    ]
    return [describe_case_aggregation(metrics), *interval_notes]


def build_calibrate_command(
    metrics: Mapping[str, Any], class_name: str, target_recall: float
) -> str:
    """Builds the `lgffn calibrate` command line that restores the recall of `class_name`.

    It passes `target_recall`, capped at `MAX_TARGET_RECALL`, as `--sensitivity` if `class_name` is
    the positive class, and otherwise as `--specificity`.
    """
    flags = list(metrics.get("calibrate_flags") or ["--model", "MODEL"])
    is_positive = metrics["positive_class"] == class_name
    if len(metrics["classes"]) > 2:
        model_classes = (metrics.get("mapping") or {}).get(class_name, [class_name])
        flags, is_positive = _build_one_vs_rest_flags(flags, class_name, model_classes)
    target_flag = "--sensitivity" if is_positive else "--specificity"
    target_value = f"{min(target_recall, MAX_TARGET_RECALL):.2f}"
    return shlex.join(["lgffn", "calibrate", "SAMPLE", *flags, target_flag, target_value])


def _build_one_vs_rest_flags(
    flags: list[str], class_name: str, model_classes: list[str]
) -> tuple[list[str], bool]:
    """Rewrites the `--map` flags so that `calibrate` separates `class_name` from all other classes.

    `calibrate` takes the first mapped label as the positive class, unless that label names healthy
    tissue. So the labels of `class_name` go first, and if it is healthy, the other mapped labels
    are mapped to `REST_KEYWORD`.

    Args:
        flags: The flags for `calibrate`, with any `--map LABEL=CLASSES` of the evaluation.
        class_name: A class of the evaluation.
        model_classes: The model's classes whose probabilities are summed into `class_name`.

    Returns:
        The new flags, and whether `class_name` is the positive class under them.
    """
    value_indices = [index + 1 for index, flag in enumerate(flags) if flag == "--map"]
    new_flags = [
        flag
        for index, flag in enumerate(flags)
        if index not in value_indices and index + 1 not in value_indices
    ]
    label_map = {}
    for index in value_indices:
        label, _, target = flags[index].partition("=")
        label_map[label] = target

    normalized_names = {normalize_name(name) for name in (class_name, *class_name.split("+"))}
    class_labels = [label for label in label_map if normalize_name(label) in normalized_names]
    if not class_labels:
        class_labels = [class_name]
    other_labels = [
        label
        for label, target in label_map.items()
        if label not in class_labels and normalize_name(target) not in IGNORE_KEYWORDS
    ]
    is_negative = bool(other_labels) and any(map(is_negative_class, [class_name, *model_classes]))

    new_label_map = dict.fromkeys(class_labels, "+".join(model_classes)) | label_map
    if is_negative:
        new_label_map |= dict.fromkeys(other_labels, REST_KEYWORD)
    for label, target in new_label_map.items():
        new_flags += ["--map", f"{label}={target}"]
    return new_flags, not is_negative
