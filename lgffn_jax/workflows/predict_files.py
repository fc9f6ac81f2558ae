"""Implements `lgffn predict`, which classifies image files and writes a CSV file."""

import collections
import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from lgffn_jax.artifacts.metadata import (
    INT8_MODEL_FILENAME,
    TTA_SAMPLE_FILENAME,
    format_int8_metrics,
    load_int8_metrics,
)
from lgffn_jax.data.discovery import DataSource, PathLike, ensure_list
from lgffn_jax.data.parallel_read import build_unreadable_files_error
from lgffn_jax.data.sources.unlabeled import collect_input_images
from lgffn_jax.imaging.decoding import UnreadableImageError
from lgffn_jax.imaging.mpp import ImageFile
from lgffn_jax.imaging.ood import format_ood_note
from lgffn_jax.inference.npy_writer import EmbeddingCallback, open_embedding_writer
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.tta_margins import MIN_SAMPLE_IMAGE_COUNT
from lgffn_jax.reports.columns import get_flag_columns, get_prediction_columns
from lgffn_jax.system.console import log_message, track_progress
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.tables import write_csv
from lgffn_jax.workflows.inputs import (
    ModelLike,
    find_run_split_file,
    resolve_predictor,
    select_input_paths,
)
from lgffn_jax.workflows.output_guard import guard_outputs

ADAPTIVE_TTA_UNAVAILABLE_NOTE = (
    "Every patch used all test-time augmentation (TTA) views. Adaptive TTA needs "
    f"{MIN_SAMPLE_IMAGE_COUNT} validation patches; for a model from an earlier release, also run "
    "its training command again."
)


def predict(
    model: ModelLike,
    inputs: DataSource | Iterable[DataSource],
    out: PathLike,
    *,
    embeddings: PathLike | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    resize_any: bool = False,
    mpp: float | None = None,
) -> None:
    """Classifies image files, and streams the predictions to a CSV file in constant memory.

    Args:
        model: A patch-level model from `load`, a run or model directory, or "hf:OWNER/NAME".
        inputs: One or more image files, directories, manifests or DataFrames.
        out: The output CSV file.
        embeddings: A .npy file in which to also write an embedding for each row of the CSV.
        precision: "auto", "float32", "bfloat16" or "int8". The default is the precision of a loaded
            `model`, or else "auto".
        batch_size: The number of images per batch on each device.
        resize_any: Whether to resize, rather than reject, an image whose size or scale is far from
            that of the training patches.
        mpp: The images' µm per pixel. It overrides the files' metadata.

    Returns:
        None. For arrays, call the loaded model's `predict` method.

    Raises:
        UserError: If an argument is invalid, or an output file can't be written safely. Unusable
            images are listed in one error, after all the others have been scored.
    """
    csv_path = Path(out).expanduser()
    embeddings_path = Path(embeddings).expanduser() if embeddings else None
    if embeddings_path and (embeddings_path.suffix != ".npy" or embeddings_path == csv_path):
        raise UserError(
            f"--embeddings must be a .npy file that differs from --out, not {embeddings_path}."
        )
    if csv_path.suffix.lower() in (".xlsx", ".xlsm"):
        raise UserError(f"--out must be a CSV file, such as predictions.csv, not {csv_path}.")
    predictor = resolve_predictor(model, precision, batch_size)
    sources = ensure_list(inputs)
    label_by_file = collect_input_images(sources, predictor.classes, mpp)
    input_paths: list[str | Path] = [
        *select_input_paths(sources),
        *(file.path for file in label_by_file),
    ]
    with contextlib.ExitStack() as exit_stack:
        for flag, path in (("--out", csv_path), ("--embeddings", embeddings_path)):
            if path:
                exit_stack.enter_context(
                    guard_outputs("predict", path, input_paths=input_paths, flag=flag)
                )
        prepare_int8_model(predictor, resize_any)
        write_predictions_csv(
            predictor.at_site(label_by_file), label_by_file, csv_path, resize_any, embeddings_path
        )


def prepare_int8_model(predictor: Predictor, resize_any: bool = False) -> None:
    """Logs the accuracy of an int8 predictor. It does nothing at another precision.

    A model that has no int8 file yet is quantized first, if it is inside its run directory.
    """
    if predictor.precision != "int8":
        return
    if (predictor.directory / INT8_MODEL_FILENAME).exists():
        if int8_metrics := load_int8_metrics(predictor.directory):
            log_message(format_int8_metrics(int8_metrics))
    elif find_run_split_file(predictor):
        # Imported lazily, because it imports JAX.
        from lgffn_jax.workflows.quantize_model import quantise

        quantise(predictor, resize_any=resize_any)


def write_predictions_csv(
    predictor: Predictor,
    label_by_file: dict[ImageFile, str],
    csv_path: Path,
    resize_any: bool,
    embeddings_path: Path | None = None,
) -> None:
    """Scores the files of `label_by_file`, writes each row as it is ready, and logs a summary.

    Raises:
        UserError: At the end, if any file was unusable. It lists those files.
    """
    plan = predictor.inference_plan
    calibration = predictor.metadata.calibration
    max_view_count = predictor.metadata.tta_view_count
    has_labels = any(label_by_file.values())
    flag_columns = get_flag_columns(resize_any)
    if max_view_count > 1:
        flag_columns = [*flag_columns, "views"]
    read_errors = []
    totals: collections.Counter[str] = collections.Counter()

    def iter_rows(write_embedding: EmbeddingCallback | None) -> Iterator[list[object]]:
        """Yields the row of each usable file, and updates `read_errors` and `totals`."""
        results = predictor.iter_predictions_or_errors(
            label_by_file, resize_any, adaptive=not write_embedding
        )
        tracked_results = track_progress(results, "Predicting", len(label_by_file))
        for (file, label), result in zip(label_by_file.items(), tracked_results, strict=True):
            if isinstance(result, UnreadableImageError):
                read_errors.append(result)
                continue
            if write_embedding:
                write_embedding(result.embeddings)
            totals.update(ood_images=bool(result.is_ood), tta_views=result.tta_view_count)
            probabilities = calibration.compute_probabilities(result.logits[None])
            row = [file.path, *predictor.decide(probabilities), *probabilities[0].tolist()]
            if calibration.binary_class_names:
                predicted_index = calibration.predict_labels(probabilities)[0]
                is_positive = predicted_index in calibration.positive_indices
                row.append(calibration.binary_class_names[int(is_positive)])
                row.append(calibration.sum_positive_probabilities(probabilities).item())
            if has_labels:
                row.append(label)
            flags_by_column = {
                "unfamiliar": result.is_ood,
                "resized_anyway": result.is_force_resized,
                "views": result.tta_view_count,
            }
            flags = [flags_by_column[name] for name in flag_columns]
            yield [*row, plan.engine.name, plan.precision, *flags]
        # Raise while the CSV is being written, so that an existing file isn't replaced.
        if len(read_errors) == len(label_by_file):
            raise build_unreadable_files_error(read_errors, "Nothing was scored. Fix {}")

    start_time = time.perf_counter()
    columns = ["path", *get_prediction_columns(predictor.classes)]
    if calibration.binary_class_names:
        columns += ["answer", "probability_of_yes"]
    if has_labels:
        columns.append("label")
    columns += ["engine", "precision", *flag_columns]
    with open_embedding_writer(embeddings_path, predictor) as write_embedding:
        write_csv(csv_path, columns, iter_rows(write_embedding))
    elapsed_seconds = time.perf_counter() - start_time
    image_count = len(label_by_file) - len(read_errors)
    noun = "image" if image_count == 1 else "images"
    log_message(
        f"Scored {image_count:,} {noun} with {plan.engine.name} in {plan.precision}, "
        f"at {image_count / elapsed_seconds:,.1f} per second: {csv_path}"
    )
    if totals["tta_views"] < max_view_count * image_count:
        log_message(
            f"Adaptive test-time augmentation (TTA) used {totals['tta_views'] / image_count:.1f} "
            f"of the {max_view_count} views on average."
        )
    elif (
        max_view_count > 1
        and predictor.precision == "auto"
        and not (predictor.directory / TTA_SAMPLE_FILENAME).exists()
    ):
        log_message(ADAPTIVE_TTA_UNAVAILABLE_NOTE)
    if predictor.ood_detector:
        log_message(format_ood_note(totals["ood_images"] / image_count))
    for note in (
        *predictor.get_input_notes(label_by_file),
        *predictor.get_label_notes(label_by_file.values()),
    ):
        log_message(note)
    if read_errors:
        raise build_unreadable_files_error(read_errors, "The rest were scored, but not {}")
