"""Scores a model on labeled images, each exactly once, in float32.

It also maps the model's classes and decision threshold to the labels of the data.
"""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from lgffn_jax.artifacts.leakage import FilteredRows
from lgffn_jax.artifacts.metadata import TTA_SAMPLE_FILENAME, Calibration, ModelMetadata, TtaSample
from lgffn_jax.compute.accelerator import has_accelerator
from lgffn_jax.compute.devices import gather_from_processes
from lgffn_jax.data.class_map import IGNORE_INDEX, REST_KEYWORD, ClassMap, build_class_map
from lgffn_jax.data.classes import parse_label_mapping
from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.data.manifest import Manifest, compute_data_fingerprint, rows_to_image_files
from lgffn_jax.data.parallel_read import read_files_or_raise
from lgffn_jax.imaging.decoding import RgbImage, compute_pixel_hash
from lgffn_jax.imaging.mpp import ImageFile
from lgffn_jax.inference.explain.explanation import render_explanation
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.tta_margins import MAX_SAMPLE_IMAGE_COUNT, MIN_SAMPLE_IMAGE_COUNT
from lgffn_jax.inference.tta_scheduler import run_passes
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.reports.html import encode_jpeg_uri
from lgffn_jax.system.console import show_progress_bar, track_progress
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import serialize_dataclass
from lgffn_jax.workflows.evaluation import Evaluation, PatchLoader, argsort_by_confidence

MAX_EXAMPLES_PER_OUTCOME = 2
"""The maximum number of correct predictions, and of errors, that the report explains."""
UNUSED_THRESHOLD_NOTE = (
    "The model's decision threshold isn't used, because it was fitted for a different grouping of "
    "classes than this --map defines. `lgffn calibrate` with the same --map fits one."
)


def build_model_class_map(
    metadata: ModelMetadata, labels: Sequence[str], label_mapping: Mapping[str, str]
) -> ClassMap:
    """Builds the map from a model's classes to `labels`, given the `--map` flags `label_mapping`.

    Earlier mappings needn't be repeated. The labels that training merged or excluded are treated
    the same way here. If `label_mapping` is empty, the one stored by `calibrate` is used, provided
    that there are unknown labels and it covers them all.
    """
    data_config = metadata.training["data"]
    calibration = metadata.calibration
    unique_labels = sorted(set(labels))
    aliases = parse_label_mapping(
        data_config.get("merge_classes"),
        data_config.get("leave_out_classes"),
        unique_labels,
        strict=False,
    )
    known_labels = set(map(normalize_name, (*metadata.classes, *aliases)))
    unknown_labels = set(map(normalize_name, unique_labels)) - known_labels
    calibration_labels = set(map(normalize_name, calibration.label_map))
    if unknown_labels and not label_mapping and unknown_labels <= calibration_labels:
        label_mapping = calibration.label_map
    has_positive_class = calibration.threshold is not None or len(metadata.classes) == 2
    positive_indices = calibration.positive_indices if has_positive_class else ()
    return build_class_map(
        metadata.classes,
        labels,
        label_mapping,
        aliases=aliases,
        positive_indices=positive_indices,
        ordered=metadata.is_ordered,
    )


def remap_calibration(class_map: ClassMap, calibration: Calibration) -> Calibration:
    """Adapts `calibration` to the summed probabilities of the output classes of `class_map`.

    The threshold is dropped if an output class mixes positive and negative model classes.
    """
    positive_indices = class_map.find_exact_cover(calibration.positive_indices)
    if calibration.threshold is None or positive_indices is None:
        return dataclasses.replace(calibration, threshold=None, positive_indices=(1,))
    return dataclasses.replace(calibration, positive_indices=positive_indices)


def build_annotation_class_map(
    metadata: ModelMetadata, label_mapping: Mapping[str, str], unannotated_label: str | None
) -> tuple[ClassMap, Mapping[str, str]]:
    """Builds the class map for annotated slides, and the renaming of their annotation labels.

    A slide's labels are known only once it is read, so the output classes are the model's own
    unless `label_mapping` sums classes.

    Returns:
        The class map, and the label under which to read each mapped annotation label. Labels of
        the same output class get the same one, so that their annotations are merged.
    """
    class_names = set(map(normalize_name, metadata.classes))
    non_class_targets = set(map(normalize_name, label_mapping.values())) - class_names
    has_summed_classes = any(
        "+" in target or target == REST_KEYWORD for target in non_class_targets
    )
    if not has_summed_classes:
        return ClassMap.create_identity(metadata.classes), label_mapping
    labels = [unannotated_label] if unannotated_label else []
    class_map = build_model_class_map(metadata, labels, label_mapping)
    class_indices = class_map.encode_labels(label_mapping).tolist()
    index_by_label = dict(zip(label_mapping, class_indices, strict=True))
    # The last label of each output class represents it. Ignored labels map to the keyword.
    label_by_index = {
        index: label_mapping[label] if index == IGNORE_INDEX else label
        for label, index in index_by_label.items()
    }
    return class_map, {label: label_by_index[index] for label, index in index_by_label.items()}


def select_split_rows(manifest: Manifest, split: str) -> pd.DataFrame:
    """Returns the rows of `split`, or all rows if `manifest` has no splits."""
    rows = manifest.rows
    if manifest.has_splits:
        rows = rows[rows["split"] == split].reset_index(drop=True)
    if rows.empty:
        raise UserError(
            f"{manifest.source} has splits, but none named {split}. "
            "Pass one split's directory, or a CSV without the split column."
        )
    return rows


def prepare_labeled_rows(
    predictor: Predictor,
    manifest: Manifest,
    split: str,
    resize_any: bool,
    class_map: ClassMap | None = None,
) -> pd.DataFrame:
    """Validates the images of `split`, and returns their rows with `pixel_hash` and class `index`.

    Rows whose label `class_map` excludes are dropped.

    Raises:
        UserError: If no row remains, a label is unknown, or an image can't be read; or, unless
            `resize_any`, if an image's size or scale doesn't suit the model.
    """
    rows = select_split_rows(manifest, split)
    input_spec = predictor.metadata.input_spec
    class_map = class_map or build_model_class_map(predictor.metadata, list(rows["label"]), {})
    rows = rows.assign(index=class_map.encode_labels(rows["label"]))
    rows = rows[rows["index"] != IGNORE_INDEX].reset_index(drop=True)
    if rows.empty:
        raise UserError(f"No image of {manifest.source} remains. {' '.join(class_map.notes)}")
    if "pixel_hash" in rows:  # The rows are slides, whose features are already validated.
        return rows

    def validate_and_hash_image(file: ImageFile) -> int:
        """Checks that the image's size and scale suit the model, and returns its pixel hash."""
        patch, mpp = file.read_image()
        input_spec.crop_to_scale(file.path, patch, mpp, None if resize_any else "--resize-any")
        return compute_pixel_hash(patch)

    hashes = read_files_or_raise(validate_and_hash_image, rows_to_image_files(rows), "Checking")
    return rows.assign(pixel_hash=np.fromiter(hashes, np.int64))


def compute_row_logits(
    predictor: Predictor, rows: pd.DataFrame
) -> Float[np.ndarray, "images classes"]:
    """Computes the logits of the images in `rows`, first fitting their stains if necessary."""
    logits, _ = _compute_logits_and_flags(predictor.at_site(rows_to_image_files(rows)), rows)
    return logits


def _compute_logits_and_flags(
    predictor: Predictor, rows: pd.DataFrame
) -> tuple[Float[np.ndarray, "images classes"], Bool[np.ndarray, "flags images"]]:
    """Computes the logits of the images in `rows`, and their `is_ood` and `is_force_resized` flags.

    In a multi-host run, each process scores one shard, and every process returns all the results.
    """
    # Call this before querying JAX, since only then is a plugin's failure reported.
    has_accelerator()
    files = rows_to_image_files(rows)
    process_count = jax.process_count()
    shard_files = files[jax.process_index() :: process_count]
    # Each row holds the logits and then the flags. Every shard is padded to the same length.
    class_count = len(predictor.classes)
    flag_count = 2
    shard_size = math.ceil(len(files) / process_count)
    shard_outputs = np.zeros((shard_size, class_count + flag_count), np.float32)
    predictions = predictor.iter_predictions(shard_files, resize_any=True)
    for index, prediction in enumerate(track_progress(predictions, "Scoring", len(shard_files))):
        flags = (bool(prediction.is_ood), prediction.is_force_resized)
        shard_outputs[index] = (*prediction.logits, *flags)
    # Interleave the shards to restore the order of `files`, and drop the padding.
    outputs = gather_from_processes(shard_outputs).swapaxes(0, 1)
    outputs = outputs.reshape(-1, class_count + flag_count)[: len(files)]
    return outputs[:, :class_count], outputs[:, class_count:].T.astype(bool)


def write_tta_sample(predictor: Predictor, validation_rows: pd.DataFrame) -> None:
    """Saves per-view logits of validation images, for adaptive test-time augmentation (TTA).

    The "auto" precision needs them to stop before the last view. Nothing is written if the model
    has one view or already has a sample, or there are fewer than `MIN_SAMPLE_IMAGE_COUNT` rows.
    """
    metadata = predictor.metadata
    if (
        metadata.tta_view_count == 1
        or len(validation_rows) < MIN_SAMPLE_IMAGE_COUNT
        or (predictor.directory / TTA_SAMPLE_FILENAME).exists()
    ):
        return
    rows = validation_rows.sample(min(len(validation_rows), MAX_SAMPLE_IMAGE_COUNT), random_state=0)
    images = read_files_or_raise(
        lambda file: predictor.preprocess_image(file, resize_any=True),
        rows_to_image_files(rows),
        "Comparing TTA views",
    )
    results = run_passes(
        ((image.pixels, predictor.inference_plan.per_view_passes) for image in images),
        metadata.calibration,
    )
    logits = [[output.logits for output in result.outputs] for result in results if result]
    TtaSample(np.array(logits), rows["index"].to_numpy(copy=True)).save(predictor.directory)


def evaluate_rows(
    predictor: Predictor,
    manifest: Manifest,
    filtered_rows: FilteredRows,
    resize_any: bool,
    class_map: ClassMap | None = None,
) -> Evaluation:
    """Runs timed inference on `filtered_rows`, and builds the `Evaluation` of the predictions."""
    rows = filtered_rows.rows
    predictor = predictor.at_site(rows_to_image_files(rows))
    # Warm up on one image, which also keeps the model's preparation out of the timing.
    with show_progress_bar("Preparing the model", None):
        predictor.predict_logits(rows_to_image_files(rows[:1]), resize_any=True)
    start_time = time.perf_counter()
    logits, (is_ood, is_force_resized) = _compute_logits_and_flags(predictor, rows)
    rows = rows.assign(
        unfamiliar=is_ood if predictor.ood_detector else None, resized_anyway=is_force_resized
    )
    inference_seconds = time.perf_counter() - start_time
    probabilities = predictor.metadata.calibration.compute_probabilities(logits)

    def load_patch(row: pd.Series) -> tuple[str, RgbImage]:
        """Returns the file name of the row's image, and its pixels cropped to the model's scale."""
        (file,) = rows_to_image_files(row.to_frame().T.astype({"mpp": float}))
        return Path(file.path).name, predictor.load_and_crop_image(file, resize_any=True).patch

    notes = [
        *filtered_rows.notes,
        *predictor.get_input_notes(rows_to_image_files(rows)),
        *predictor.get_label_notes(rows["index"]),
    ]
    return build_evaluation(
        predictor,
        manifest,
        filtered_rows=filtered_rows._replace(rows=rows, notes=notes),
        probabilities=probabilities,
        inference_seconds=inference_seconds,
        load_patch=load_patch,
        resize_any=resize_any,
        class_map=class_map,
    )


def build_evaluation(
    predictor: Predictor,
    manifest: Manifest,
    filtered_rows: FilteredRows,
    probabilities: Float[np.ndarray, "images classes"],
    inference_seconds: float,
    load_patch: PatchLoader,
    resize_any: bool = False,
    class_map: ClassMap | None = None,
) -> Evaluation:
    """Builds an `Evaluation` from probabilities, with its metadata and explained examples.

    Args:
        predictor: The model that computed `probabilities`.
        manifest: The data that the rows come from.
        filtered_rows: The scored rows, with their class `index`, duplicate and flag columns.
        probabilities: The probabilities of the model's own classes, before `class_map` sums them.
        inference_seconds: The time that scoring took, for the throughput.
        load_patch: The function that loads a row's patch for the report.
        resize_any: Whether `--resize-any` was set.
        class_map: The map to the output classes. The default keeps the model's classes.
    """
    rows = filtered_rows.rows
    model_metadata = predictor.metadata
    class_map = class_map or ClassMap.create_identity(model_metadata.classes)
    calibration = remap_calibration(class_map, model_metadata.calibration)
    summed_probabilities = probabilities @ class_map.membership_matrix
    labeled_predictions = LabeledPredictions(
        rows["index"].to_numpy(),
        calibration.predict_labels(summed_probabilities),
        summed_probabilities,
    )
    label_names = [class_map.classes[index] for index in labeled_predictions.labels]
    model_record = {
        name: value
        for name, value in serialize_dataclass(model_metadata).items()
        if name != "calibration"
    }
    stain_fit = predictor.site.stain_fit if predictor.site else None
    notes = [*manifest.notes, *class_map.notes, *filtered_rows.notes]
    if calibration.threshold != model_metadata.calibration.threshold:
        notes.append(UNUSED_THRESHOLD_NOTE)
    is_ordered = (
        model_metadata.is_ordered and len(class_map.classes) > 2 and class_map.is_order_preserving
    )
    is_identity_map = class_map.member_names == {name: [name] for name in model_metadata.classes}
    evaluation_metadata = {
        "left_out": filtered_rows.excluded_by_hash_count,
        "left_out_by_patient": filtered_rows.excluded_by_patient_count,
        "copies_of_seen_images": int(rows["copy_crosses"].sum()),
        "unfamiliar_share": float(rows["unfamiliar"].mean()) if predictor.ood_detector else None,
        "resize_any": resize_any,
        "resized_anyway": int(rows["resized_anyway"].sum()),
        "notes": notes,
        "item": model_metadata.item_name.removesuffix("s"),
        "ordered": is_ordered,
        "mapping": None if is_identity_map else class_map.member_names,
        "stain": stain_fit.method.title() if stain_fit else None,
        "images_per_second": len(rows) / inference_seconds,
        "engine": {
            "name": predictor.inference_plan.engine.name,
            "precision": predictor.inference_plan.precision,
        },
        "calibration": serialize_dataclass(calibration),
        "data": {
            "source": manifest.source,
            "fingerprint": compute_data_fingerprint(rows["pixel_hash"], label_names),
            "synthetic": manifest.is_synthetic,
            "gashissdb_subset": manifest.gashissdb_subset,
        },
        "model": model_record,
    }
    explained_examples: Sequence[Mapping[str, str]] = ()
    if not model_metadata.feature_spec:
        explained_examples = _explain_examples(
            predictor, rows, class_map.classes, labeled_predictions, load_patch
        )
    return Evaluation(
        rows=rows,
        classes=class_map.classes,
        labeled_predictions=labeled_predictions,
        metadata=evaluation_metadata,
        explained_examples=explained_examples,
        load_patch=load_patch,
    )


def _explain_examples(
    predictor: Predictor,
    rows: pd.DataFrame,
    classes: Sequence[str],
    labeled_predictions: LabeledPredictions,
    load_patch: PatchLoader,
) -> list[dict[str, str]]:
    """Renders explanations of the most confident correct predictions, then of such errors.

    There are at most `MAX_EXAMPLES_PER_OUTCOME` of each, and one correct prediction per class.
    """
    labels, predictions, _ = labeled_predictions
    sorted_indices = argsort_by_confidence(rows, labeled_predictions)
    is_correct = labels[sorted_indices] == predictions[sorted_indices]
    correct_indices = sorted_indices[is_correct]
    _, first_index_per_class = np.unique(labels[correct_indices], return_index=True)
    correct_indices = correct_indices[np.sort(first_index_per_class)]
    error_indices = sorted_indices[~is_correct]
    example_indices = [
        *correct_indices[:MAX_EXAMPLES_PER_OUTCOME],
        *error_indices[:MAX_EXAMPLES_PER_OUTCOME],
    ]
    names, patches = zip(*(load_patch(rows.iloc[index]) for index in example_indices), strict=True)
    with show_progress_bar("Explaining examples", None):
        explanations = predictor.explain(patches, resize_any=True)
    return [
        {
            "image_uri": encode_jpeg_uri(render_explanation(explanation)),
            "name": name,
            "label": classes[labels[index]],
        }
        for index, name, explanation in zip(example_indices, names, explanations, strict=True)
    ]
