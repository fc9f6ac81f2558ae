"""Implements `lgffn explain`, which writes a Grad-CAM and attention figure for each patch."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

from lgffn_jax.data.discovery import DataSource, PathLike, build_unique_names, ensure_list
from lgffn_jax.data.parallel_read import build_unreadable_files_error
from lgffn_jax.data.sources.unlabeled import collect_input_images
from lgffn_jax.imaging.decoding import RgbImage, UnreadableImageError, catch_unreadable_images
from lgffn_jax.imaging.ood import format_ood_note
from lgffn_jax.inference.explain.explanation import render_explanation
from lgffn_jax.reports.columns import get_flag_columns, get_prediction_columns
from lgffn_jax.system.atomic_io import write_atomically
from lgffn_jax.system.console import log_message, track_progress
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.tables import write_csv
from lgffn_jax.workflows.inputs import ModelLike, resolve_predictor, select_input_paths
from lgffn_jax.workflows.output_guard import guard_outputs

EXPLANATIONS_FILENAME = "explanations.csv"
EXPLANATION_SUFFIX = ".explained.png"


def explain(
    model: ModelLike,
    inputs: DataSource | Iterable[DataSource],
    out: PathLike,
    *,
    target: str | None = None,
    resize_any: bool = False,
    mpp: float | None = None,
) -> None:
    """Writes a Grad-CAM and attention figure for each patch, and a CSV file that lists them.

    Args:
        model: A patch-level model from `load`, a run or model directory, or "hf:OWNER/NAME".
        inputs: One or more image files, directories, manifests or DataFrames. Figures from an
            earlier call (*.explained.png) are skipped.
        out: The output directory.
        target: The name of the class that Grad-CAM explains. The default is each image's predicted
            class.
        resize_any: Whether to resize, rather than reject, an image whose size or scale is far from
            that of the training patches.
        mpp: The images' µm per pixel. It overrides the files' metadata.

    Returns:
        None. For arrays, call the loaded model's `explain` method.

    Raises:
        UserError: If `model`, `inputs` or `target` is invalid, or `out` can't be written safely.
            Unusable images are listed in one error, after all the others have been explained.
    """
    predictor = resolve_predictor(model, "float32")
    sources = ensure_list(inputs)
    output_directory = Path(out).expanduser()
    label_by_file = collect_input_images(sources, predictor.classes, mpp)
    files = [file for file in label_by_file if not file.path.endswith(EXPLANATION_SUFFIX)]
    if not files:
        raise UserError(
            f"The inputs are all explanations already (*{EXPLANATION_SUFFIX}). "
            "Pass the original patches."
        )
    predictor = predictor.at_site(files)
    name_by_path = build_unique_names(file.path for file in files)
    read_errors = []
    # The path and `is_force_resized` flag of each patch, in the order of the explanations.
    loaded_files: list[tuple[str, bool]] = []
    ood_flags: list[bool | None] = []
    target_index = None if target is None else predictor.get_class_index(target)
    load_crop_or_error = catch_unreadable_images(
        lambda file: predictor.load_and_crop_image(file, resize_any)
    )

    def iter_patches() -> Iterator[RgbImage]:
        """Yields each usable patch, and records its file in `loaded_files`."""
        for file in track_progress(files, "Explaining", len(files)):
            crop = load_crop_or_error(file)
            if isinstance(crop, UnreadableImageError):
                read_errors.append(crop)
            else:
                loaded_files.append((file.path, crop.is_force_resized))
                yield predictor.normalize_stains(crop.patch)

    def write_figures_and_yield_rows() -> Iterator[list[object]]:
        """Writes each patch's figure, and yields its row of explanations.csv."""
        explanations = predictor.explainer.explain(iter_patches(), target_index)
        for index, explanation in enumerate(explanations):
            path, is_force_resized = loaded_files[index]
            figure_filename = name_by_path[path] + EXPLANATION_SUFFIX
            with write_atomically(output_directory / figure_filename, skip_fsync=True) as temp_path:
                render_explanation(explanation).save(temp_path, compress_level=1)
            ood_flags.append(explanation.is_ood)
            row = [path, explanation.prediction, *explanation.probabilities.tolist()]
            row += [explanation.target, figure_filename, explanation.is_ood]
            if resize_any:
                row.append(is_force_resized)
            yield row
        if not loaded_files:
            raise build_unreadable_files_error(read_errors, "Nothing was explained. Fix {}")

    csv_path = output_directory / EXPLANATIONS_FILENAME
    columns = (
        "path",
        *get_prediction_columns(predictor.classes),
        "explained_class",
        "picture",
        *get_flag_columns(resize_any),
    )
    output_patterns = [
        EXPLANATIONS_FILENAME,
        *(glob.escape(name + EXPLANATION_SUFFIX) for name in name_by_path.values()),
    ]
    with guard_outputs(
        "explain", output_directory, output_patterns, input_paths=select_input_paths(sources)
    ):
        write_csv(csv_path, columns, write_figures_and_yield_rows())
    noun = "image" if len(loaded_files) == 1 else "images"
    log_message(f"Explained {len(loaded_files):,} {noun}: {csv_path}")
    if predictor.ood_detector:
        log_message(format_ood_note(ood_flags.count(True) / len(ood_flags)))
    for note in (
        *predictor.get_input_notes(files),
        *predictor.get_label_notes(label_by_file.values()),
    ):
        log_message(note)
    if read_errors:
        raise build_unreadable_files_error(read_errors, "The rest were explained, but not {}")
