"""Implements `lgffn calibrate`, which fits a model's temperature and decision threshold."""

import dataclasses

import numpy as np
import pandas as pd

from lgffn_jax.artifacts.hub import validate_outside_hub_cache
from lgffn_jax.artifacts.leakage import TrainingDataIndex, save_calibration_index
from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.data.class_map import ClassMap, LabelMapping, normalize_label_mapping
from lgffn_jax.data.discovery import DataSource, PathLike
from lgffn_jax.data.manifest import (
    TRAIN,
    VAL,
    compute_data_fingerprint,
    format_label_counts,
    rows_to_image_files,
)
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.metrics.calibration import (
    find_sensitivity_threshold,
    find_specificity_threshold,
    fit_temperature,
)
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.summary import compute_overall_metrics
from lgffn_jax.reports.formatting import METRIC_TITLES, format_score
from lgffn_jax.system.console import log_message, print_table
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows.inputs import ModelLike, load_labeled_manifest, resolve_predictor
from lgffn_jax.workflows.scoring import (
    build_model_class_map,
    compute_row_logits,
    prepare_labeled_rows,
    remap_calibration,
    select_split_rows,
)
from lgffn_jax.workflows.training.model_card import update_model_card

MIN_SAMPLES_PER_CLASS = 10
"""The number of images or slides that at least two classes must have."""
DISPLAYED_METRICS = ("accuracy", "recall", "specificity", "brier", "calibration_error")


def calibrate(
    model: ModelLike,
    data: DataSource | None = None,
    *,
    group_pattern: str | None = None,
    subset: int | None = None,
    mpp: float | None = None,
    resize_any: bool = False,
    batch_size: int | None = None,
    keep_same_ids: bool = False,
    label_column: str | None = None,
    slides_in: PathLike | None = None,
    rename: LabelMapping | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    reset: bool = False,
) -> None:
    """Fits a softmax temperature and an optional decision threshold, and stores them in the model.

    It uses the validation split of `data`, or all of `data` if that has no splits. Images that the
    model was trained on are always excluded.

    Args:
        model: A model from `load`, or a run or model directory.
        data: A directory of class directories, a manifest or a DataFrame; for a multiple-instance
            learning (MIL) model, a table of slides. The default is the run's split.csv.
        group_pattern: A regular expression that extracts the patient ID from each file name.
        subset: The GasHisSDB subset: 160, 120 or 80. The default is the one used in training.
        mpp: The images' µm per pixel. It overrides the files' metadata.
        resize_any: Whether to resize, rather than reject, an image whose size or scale is far from
            that of the training patches.
        batch_size: The number of images per batch on each device.
        keep_same_ids: Whether to keep images whose patient ID also occurs in the training split.
        label_column: For a MIL model, the table column with the slide-level labels.
        slides_in: For a MIL model, the directory of the slides that the table lists.
        rename: The model class, or classes, that each label of `data` maps to (`--map`).
        sensitivity: The sensitivity, in (0, 1], that the decision threshold must reach.
        specificity: The specificity to reach, as an alternative to `sensitivity`.
        reset: Whether to remove the stored calibration instead of fitting one.

    Returns:
        None. The metrics before and after calibration are printed.

    Raises:
        UserError: If `model` or `data` is invalid, the model is in the Hugging Face cache, both
            `sensitivity` and `specificity` are set or one is out of range, or fewer than two
            classes have 10 samples.
    """
    predictor = resolve_predictor(model, "float32", batch_size, allow_mil=True)
    validate_outside_hub_cache(predictor.directory)
    item_name = predictor.metadata.item_name
    if reset:
        _save_calibration(model, predictor, Calibration(), None)
        log_message(f"{predictor.directory} is uncalibrated again.")
        return
    targets = [target for target in (sensitivity, specificity) if target is not None]
    if len(targets) > 1 or not all(0 < target <= 1 for target in targets):
        raise UserError(
            "Pass either --sensitivity or --specificity, as a fraction in (0, 1] such as 0.95. "
            f"Got sensitivity={sensitivity} and specificity={specificity}."
        )
    manifest = load_labeled_manifest(
        predictor,
        data,
        subset=subset,
        group_pattern=group_pattern,
        mpp=mpp,
        split=VAL,
        label_column=label_column,
        slides_in=slides_in,
    )
    label_names = list(select_split_rows(manifest, VAL)["label"])
    class_map = build_model_class_map(
        predictor.metadata, label_names, normalize_label_mapping(rename)
    )
    if targets:
        class_map = class_map.to_binary()
    rows = prepare_labeled_rows(predictor, manifest, VAL, resize_any, class_map)
    filtered_rows = TrainingDataIndex.from_model_directory(predictor.directory).exclude_overlap(
        rows, [TRAIN], keep_same_ids, "--keep-same-ids"
    )
    if filtered_rows.excluded_by_hash_count:
        log_message(
            f"Excluded: {filtered_rows.excluded_by_hash_count:,} {item_name} that the model was "
            "trained on."
        )
    rows = filtered_rows.rows
    classes = class_map.classes
    labels = rows["index"].to_numpy()
    second_largest_class_size = np.sort(np.bincount(labels, minlength=2))[-2]
    if second_largest_class_size < MIN_SAMPLES_PER_CLASS:
        label_counts = format_label_counts((classes[label] for label in labels), classes)
        raise UserError(
            f"Calibration needs at least {MIN_SAMPLES_PER_CLASS} {item_name} in each of two "
            f"classes, but has: {label_counts}."
        )
    # Discard any earlier stain fit, so that the stains are fitted on these images.
    adapted_predictor = predictor.copy_with_stain_adaptation(None).at_site(
        rows_to_image_files(rows)
    )
    stain_adaptation = adapted_predictor.site
    notes = [*manifest.notes, *class_map.notes, *filtered_rows.notes]
    if stain_adaptation:
        notes.append(stain_adaptation.note)
    for note in notes:
        log_message(note)

    logits = compute_row_logits(adapted_predictor, rows)
    # Model directories get shared, so identify the data by its pixel hashes, not by its path.
    fingerprint = compute_data_fingerprint(rows["pixel_hash"])
    calibration = Calibration(
        temperature=fit_temperature(logits, labels, class_map.membership_matrix),
        fitted_on=f"{len(rows):,} {item_name} (set {fingerprint[:8]})",
        label_map=dict(class_map.label_mapping),
        stain_fit=stain_adaptation.stain_fit if stain_adaptation else None,
    )
    if targets:
        probabilities = calibration.compute_probabilities(logits) @ class_map.membership_matrix
        positive_probabilities = probabilities[:, 1]
        if sensitivity:
            threshold = find_sensitivity_threshold(positive_probabilities[labels == 1], sensitivity)
        else:
            threshold = find_specificity_threshold(positive_probabilities[labels == 0], targets[0])
        calibration = dataclasses.replace(
            calibration,
            threshold=threshold,
            positive_indices=tuple(sorted(class_map.member_indices[1])),
            binary_class_names=classes if len(predictor.classes) > 2 else (),
        )
    _save_calibration(model, predictor, calibration, rows)
    _print_calibration_summary(calibration, class_map, logits, labels, item_name)
    log_message(f"Stored in {predictor.directory}. Results written earlier are not updated.")


def _print_calibration_summary(
    fitted_calibration: Calibration,
    class_map: ClassMap,
    logits: np.ndarray,
    labels: np.ndarray,
    item_name: str,
) -> None:
    """Prints `DISPLAYED_METRICS` before and after calibration, and the fitted parameters."""

    def compute_metrics(calibration: Calibration) -> dict[str, float | None]:
        """Computes the overall metrics of `logits` with `calibration` applied."""
        probabilities = calibration.compute_probabilities(logits) @ class_map.membership_matrix
        predictions = remap_calibration(class_map, calibration).predict_labels(probabilities)
        return compute_overall_metrics(LabeledPredictions(labels, predictions, probabilities))

    metrics_before = compute_metrics(Calibration())
    metrics_after = compute_metrics(fitted_calibration)
    print_table(
        (f"On these {item_name}", "Uncalibrated", "Calibrated"),
        [
            (
                METRIC_TITLES[name],
                format_score(metrics_before[name]),
                format_score(metrics_after[name]),
            )
            for name in DISPLAYED_METRICS
        ],
    )
    message = f"Temperature {fitted_calibration.temperature:.3g}"
    if fitted_calibration.threshold:
        message += f", threshold {fitted_calibration.threshold:.3g}"
    log_message(message)
    if fitted_calibration.binary_class_names:
        positive_name = fitted_calibration.binary_class_names[1]
        member_names = " + ".join(class_map.member_names[positive_name])
        log_message(f"The threshold is on the probability of {positive_name}: {member_names}.")


def _save_calibration(
    model: ModelLike, predictor: Predictor, calibration: Calibration, rows: pd.DataFrame | None
) -> None:
    """Writes `calibration` to the model directory, and reloads `model` if it is a `Predictor`.

    The pixel hashes and patient IDs of `rows` are recorded, so that `evaluate` excludes them.
    """
    save_calibration_index(predictor.directory, rows)
    metadata = dataclasses.replace(predictor.metadata, calibration=calibration)
    metadata.save(predictor.directory)
    if isinstance(model, Predictor):
        model.reload_metadata()
    update_model_card(predictor.directory, metadata)
