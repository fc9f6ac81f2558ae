"""Implements `lgffn evaluate`, which tests a model on labeled patches or slides."""

import glob
from collections.abc import Mapping
from pathlib import Path

from lgffn_jax.artifacts.leakage import FITTED_SPLITS, FilteredRows, TrainingDataIndex
from lgffn_jax.data.class_map import ClassMap, LabelMapping, normalize_label_mapping
from lgffn_jax.data.discovery import DataSource, PathLike, ensure_list
from lgffn_jax.data.duplicates import find_duplicate_groups
from lgffn_jax.data.manifest import TEST, Manifest, add_duplicate_columns
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.reports.evaluation_report import ERROR_MAP_FILENAME, EVALUATION_FILENAMES
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows.evaluation_result import EvaluationResult, save_evaluation
from lgffn_jax.workflows.inputs import (
    ModelLike,
    load_labeled_manifest,
    open_output_directory,
    resolve_predictor,
    select_input_paths,
)
from lgffn_jax.workflows.output_guard import guard_outputs
from lgffn_jax.workflows.scoring import (
    build_model_class_map,
    evaluate_rows,
    prepare_labeled_rows,
    select_split_rows,
)


def evaluate(
    model: ModelLike,
    data: DataSource,
    out: PathLike | None = None,
    *,
    group_pattern: str | None = None,
    subset: int | None = None,
    mpp: float | None = None,
    resize_any: bool = False,
    keep_same_ids: bool = False,
    batch_size: int | None = None,
    label_column: str | None = None,
    annotations: PathLike | None = None,
    unannotated: str | None = None,
    rename: LabelMapping | None = None,
    slides_in: PathLike | None = None,
    model_mpp: float | None = None,
    ink: str | None = None,
) -> EvaluationResult:
    """Evaluates a model on the test split of `data`, or on all of `data` if it has no splits.

    Images and patients that the model was trained, selected or calibrated on are excluded.

    Args:
        model: A model from `load`, a run or model directory, or "hf:OWNER/NAME".
        data: A directory of class directories, a manifest or a DataFrame. For a multiple-instance
            learning (MIL) model, a table of slides. With `annotations`, one or more slides,
            directories of slides or tables of slides.
        out: The output directory. If it is None, no file is kept.
        group_pattern: A regular expression that extracts the patient ID from each file name.
        subset: The GasHisSDB subset: 160, 120 or 80. The default is the one used in training.
        mpp: The µm per pixel of the images or slides. It overrides the files' metadata.
        resize_any: Whether to resize, rather than reject, an image whose size or scale is far from
            that of the training patches.
        keep_same_ids: Whether to keep images whose patient ID also occurs in the training data.
        batch_size: The number of images per batch on each device.
        label_column: For a MIL model, the table column with the slide-level labels.
        annotations: An annotation file, or a directory with one per slide. A patch-level model is
            then evaluated on the slides' tiles, which the annotations label.
        unannotated: With `annotations`, the label of the tissue outside every annotation. By
            default that tissue is excluded.
        rename: The model class, or classes, that each label of `data` maps to (`--map`).
        slides_in: The directory of the slides that a table lists.
        model_mpp: With `annotations`, the training patches' µm per pixel. It is required if the
            model doesn't record it.
        ink: With `annotations`, "remove" (the default) to exclude the tiles under pen ink, or
            "keep".

    Returns:
        A result with `metrics` (a dict, as in metrics.json), and the DataFrames `predictions` and
        `history`. A notebook displays it as the report.

    Raises:
        UserError: If `model` or `data` is invalid, a label matches no class, no image remains after
            the exclusions, an argument requires `annotations`, or `out` can't be written safely.
    """
    predictor = resolve_predictor(model, "float32", batch_size, allow_mil=not annotations)
    label_mapping = normalize_label_mapping(rename)
    if annotations:
        with open_output_directory(out) as output_directory:
            return _evaluate_annotated_slides(
                predictor,
                slides=data,
                annotations=annotations,
                output_directory=output_directory,
                slides_in=slides_in,
                mpp=mpp,
                model_mpp=model_mpp,
                unannotated_label=unannotated,
                label_mapping=label_mapping,
                keep_same_ids=keep_same_ids,
                ink=ink,
            )
    if ink is not None:
        raise UserError(
            f"--ink {ink} needs --annotations. Ink is not detected in patches, and a slide-level "
            "model uses the data.ink that it was trained with."
        )
    if unannotated or model_mpp or len(ensure_list(data)) > 1:
        raise UserError(
            "Multiple DATA arguments, --unannotated and --model-mpp need --annotations."
        )
    if slides_in and not predictor.metadata.feature_spec:
        raise UserError(f"With a patch-level model, --slides-in {slides_in} needs --annotations.")
    with (
        open_output_directory(out) as output_directory,
        guard_outputs(
            "evaluate",
            output_directory,
            EVALUATION_FILENAMES,
            input_paths=select_input_paths(ensure_list(data)),
        ),
    ):
        manifest = load_labeled_manifest(
            predictor,
            ensure_list(data)[0],
            subset=subset,
            group_pattern=group_pattern,
            mpp=mpp,
            split=TEST,
            label_column=label_column,
            slides_in=slides_in,
        )
        class_map = build_model_class_map(
            predictor.metadata, list(select_split_rows(manifest, TEST)["label"]), label_mapping
        )
        test_rows = _select_held_out_rows(predictor, manifest, class_map, resize_any, keep_same_ids)
        evaluation = evaluate_rows(predictor, manifest, test_rows, resize_any, class_map)
        evaluation.metadata["calibrate_flags"] = _build_calibrate_flags(
            class_map,
            model=predictor.directory if isinstance(model, Predictor) else model,
            group_pattern=group_pattern,
            subset=subset,
            mpp=mpp,
            resize_any=resize_any,
            keep_same_ids=keep_same_ids,
            label_column=label_column,
            slides_in=slides_in,
        )
        return save_evaluation(evaluation, output_directory)


def _build_calibrate_flags(class_map: ClassMap, **options: object) -> list[str]:
    """Converts `options` and the label mapping to flags for the report's `calibrate` command."""
    argv = []
    for name, value in options.items():
        if not value:
            continue
        argv.append(f"--{name.replace('_', '-')}")
        if value is not True:
            argv.append(str(value))
    for label, target in class_map.label_mapping.items():
        argv += ["--map", f"{label}={target}"]
    return argv


def _evaluate_annotated_slides(
    predictor: Predictor,
    *,
    slides: DataSource,
    annotations: PathLike,
    output_directory: Path,
    slides_in: PathLike | None,
    mpp: float | None,
    model_mpp: float | None,
    unannotated_label: str | None,
    label_mapping: Mapping[str, str],
    keep_same_ids: bool,
    ink: str | None,
) -> EvaluationResult:
    """Evaluates a patch-level model on the tiles of `slides`, and writes the result."""
    # Imported lazily, because evaluating patches doesn't need a slide reader.
    from lgffn_jax.inference.slide_features import resolve_ink_mode
    from lgffn_jax.slides.discovery import find_slides
    from lgffn_jax.slides.job_state import JOB_STATE_FILENAME
    from lgffn_jax.slides.tiling import SlideSettings
    from lgffn_jax.workflows.evaluate_annotations import AnnotationEvaluator
    from lgffn_jax.workflows.score_slides import resolve_tile_microns

    discovered_slides = find_slides(
        slides, output_directory, slides_in=slides_in, annotations=annotations
    )
    settings = SlideSettings(
        resolve_tile_microns(predictor.metadata, model_mpp),
        mpp,
        ink=resolve_ink_mode(predictor.metadata, ink),
    )
    evaluator = AnnotationEvaluator(
        predictor, settings, unannotated_label, label_mapping, keep_same_ids, output_directory
    )
    slide_output_patterns = [
        f"{glob.escape(slide.name)}/{filename}"
        for slide in discovered_slides.slides
        for filename in (ERROR_MAP_FILENAME, JOB_STATE_FILENAME)
    ]
    with guard_outputs(
        "evaluate",
        output_directory,
        [*EVALUATION_FILENAMES, *slide_output_patterns],
        input_paths=discovered_slides.input_paths,
    ):
        input_paths = select_input_paths(ensure_list(slides))
        source_name = str(input_paths[0]) if input_paths else "slides"
        evaluation = evaluator.evaluate_slides(discovered_slides, source_name)
        return save_evaluation(evaluation, output_directory)


def _select_held_out_rows(
    predictor: Predictor,
    manifest: Manifest,
    class_map: ClassMap,
    resize_any: bool,
    keep_same_ids: bool,
) -> FilteredRows:
    """Returns the test rows that the model wasn't fitted on, with their near-duplicates marked."""
    rows = prepare_labeled_rows(predictor, manifest, TEST, resize_any, class_map)
    filtered_rows = TrainingDataIndex.from_model_directory(predictor.directory).exclude_overlap(
        rows, FITTED_SPLITS, keep_same_ids, "--keep-same-ids"
    )
    if "copy_set" in rows:  # A manifest of slides already has the duplicate columns.
        return filtered_rows
    duplicate_groups = find_duplicate_groups(list(manifest.rows["path"]))
    rows_by_path = add_duplicate_columns(manifest.rows, duplicate_groups).set_index("path")
    duplicate_columns = rows_by_path.loc[filtered_rows.rows["path"], ["copy_set", "copy_crosses"]]
    return filtered_rows._replace(
        rows=filtered_rows.rows.join(duplicate_columns.reset_index(drop=True))
    )
