"""Implements `lgffn embed`: writes a file of tile features for each slide.

Any number of processes can write to the same output directory concurrently.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from lgffn_jax.data.discovery import DataSource, PathLike, list_visible_entries, to_absolute_path
from lgffn_jax.data.feature_files import (
    DATASET_NAME_BY_LAYOUT,
    DEFAULT_LAYOUT,
    STAMP_LAYOUT,
    FeatureSpec,
    open_feature_file,
)
from lgffn_jax.imaging.decoding import UnreadableImageError
from lgffn_jax.imaging.mpp import ImageFile, validate_mpp
from lgffn_jax.inference.mil_predictor import MilPredictor
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.slide_features import (
    SlideLockedError,
    build_feature_spec,
    describe_feature_mismatch,
    embed_slide,
    link_features_into_cache,
    register_encoder_directory,
    resolve_ink_mode,
)
from lgffn_jax.slides.discovery import find_slides
from lgffn_jax.slides.job_state import SLIDES_CSV_FILENAME, STATUS_ERROR, SlideSummaryRow
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError, format_name_suggestion
from lgffn_jax.system.tables import read_csv, write_csv
from lgffn_jax.workflows.encoders import compute_encoder_id, load_encoder
from lgffn_jax.workflows.inputs import ModelLike, resolve_predictor
from lgffn_jax.workflows.output_guard import guard_outputs
from lgffn_jax.workflows.slide_runner import get_model_name, process_slides, raise_on_failed_slides

SUMMARY_COLUMNS = (
    "slide",
    "features",
    "patient",
    "status",
    "tiles",
    "damaged_tiles",
    "tissue_mm2",
    "ink_mm2",
    "unfamiliar_share",
    "mpp",
    "level",
    "seconds",
    "path",
    "message",
)
STATUS_BUSY = "busy"
"""The temporary status of a slide that another process has locked."""
SUMMARY_INTERVAL_SECONDS = 60
"""The interval between updates of slides.csv, and the timeout for the output directory's lock."""


@dataclasses.dataclass(frozen=True, repr=False)
class EmbeddedSlides:
    """The result of `embed`."""

    slides: pd.DataFrame
    """The rows of slides.csv for the requested slides, with absolute paths in `features`."""
    failed: dict[Path, str]
    """The error message of each slide that failed, completely or partially."""

    def _repr_html_(self) -> str:
        return self.slides.to_html()


def embed(
    slides: DataSource | Iterable[DataSource],
    out: PathLike,
    *,
    model: ModelLike | None = None,
    encoder: PathLike | None = None,
    tile_mpp: float | None = None,
    mpp: float | None = None,
    slides_in: PathLike | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    ink: str | None = None,
    layout: str = DEFAULT_LAYOUT,
) -> EmbeddedSlides:
    """Embeds the tiles of each slide and writes them to an .h5 file, as `lgffn embed` does.

    Exactly one of `model` and `encoder` is required. Slides whose files are up to date are skipped.

    Args:
        slides: Slide files, directories of slides, or tables that list slides.
        out: The output directory.
        model: A model from `lgffn_jax.load`, its path, or "hf:OWNER/NAME". A multiple-instance
            learning (MIL) model supplies its encoder and its tile resolution.
        encoder: Pretrained weights: a name on the Hugging Face Hub, a directory or a weights file.
        tile_mpp: The resolution of the tiles in µm per pixel. The default is the training
            resolution of `model`, or 0.5 for `encoder`. It is not accepted for a MIL model.
        mpp: The resolution of the slides in µm per pixel. It overrides their metadata.
        slides_in: The directory of a table's slides, if it isn't the table's own.
        precision: The numeric precision of inference, other than "int8". If None, a loaded
            model's, or else "auto".
        batch_size: The number of tiles per inference batch on each device.
        ink: "remove" to exclude the tiles under pen ink, or "keep". The default is "remove", or
            the `data.ink` of a MIL model. A file that has the other mode is recomputed.
        layout: "trident" for case.svs.h5 with coords in level-0 pixels, or "stamp" for case.h5
            with coords in µm, as STAMP reads it.

    Returns:
        The table of slides. Check `failed`, since one failed slide raises no error.

    Raises:
        UserError: If an argument is invalid, `out` contains features of another encoder or
            resolution, or every slide fails.
    """
    validate_mpp("--mpp", mpp)
    validate_mpp("--tile-mpp", tile_mpp)
    output_directory = to_absolute_path(out)
    discovered = find_slides(slides, slides_in=slides_in)
    filenames = _build_feature_filenames(discovered.slides, layout)
    source_model = _load_model_or_encoder(model, encoder, precision, batch_size)
    ink_mode = resolve_ink_mode(source_model.metadata, ink)
    predictor, feature_spec = _resolve_encoder(source_model, tile_mpp, is_trained=model is not None)
    feature_paths = {name: output_directory / filename for name, filename in filenames.items()}
    with guard_outputs(
        "embed",
        output_directory,
        [SLIDES_CSV_FILENAME],
        input_paths=discovered.input_paths,
        timeout_seconds=SUMMARY_INTERVAL_SECONDS,
    ):
        mpp_by_path = {feature_paths[slide.name]: mpp or slide.mpp for slide in discovered.slides}
        _validate_existing_features(output_directory, feature_spec, mpp_by_path, layout)
    register_encoder_directory(feature_spec.encoder_id, predictor.directory)
    log_message(f"Features per tile: {feature_spec}.")
    rows: dict[str, SlideSummaryRow] = {}
    failures: dict[Path, str] = {}
    last_write_time = time.monotonic()

    def embed_pending_slides(
        pending_slides: Sequence[SlideFile], wait: bool
    ) -> Iterator[tuple[SlideFile, SlideSummaryRow]]:
        """Yields each slide with its row. Unless `wait` is set, locked slides are deferred."""

        def process_slide(slide: SlideFile, title: str) -> SlideSummaryRow:
            """Embeds `slide`, or returns `STATUS_BUSY` if another process has locked it."""
            with contextlib.suppress(SlideLockedError):
                return embed_slide(
                    predictor,
                    feature_spec,
                    slide,
                    feature_paths[slide.name],
                    title,
                    mpp,
                    wait,
                    ink_mode,
                    layout,
                )
            return {"status": STATUS_BUSY}

        locked_slides = []
        for slide, row in process_slides(pending_slides, process_slide, failures):
            if row["status"] == STATUS_BUSY:
                locked_slides.append(slide)
            else:
                yield slide, row
        if locked_slides:
            # Wait for these last, to get their final status and to embed any whose process died.
            yield from embed_pending_slides(locked_slides, wait=True)

    for slide, row in embed_pending_slides(discovered.slides, wait=False):
        feature_filename = filenames[slide.name] if row.get("tiles") else None
        if feature_filename:
            source_file = ImageFile(str(slide.path), mpp or slide.mpp)
            link_features_into_cache(feature_spec, source_file, feature_paths[slide.name], ink_mode)
        rows[slide.name] = row | {
            "slide": slide.name,
            "features": feature_filename,
            "patient": slide.patient,
        }
        is_last_slide = len(rows) == len(feature_paths)
        if is_last_slide or time.monotonic() - last_write_time > SUMMARY_INTERVAL_SECONDS:
            _update_slides_csv(output_directory, rows)
            last_write_time = time.monotonic()
    table = pd.DataFrame([rows[name] for name in feature_paths], columns=SUMMARY_COLUMNS)
    if (table["status"] == STATUS_ERROR).all():
        raise_on_failed_slides(failures)
    absolute_paths = [
        str(path) if rows[name]["features"] else None for name, path in feature_paths.items()
    ]
    return EmbeddedSlides(table.assign(features=absolute_paths), failures)


def _build_feature_filenames(slides: Sequence[SlideFile], layout: str) -> dict[str, str]:
    """Maps each slide's name to the path of its .h5 file, relative to the output directory.

    Raises:
        UserError: If `layout` is unknown, or gives two slides the same file.
    """
    if layout not in DATASET_NAME_BY_LAYOUT:
        suggestion = format_name_suggestion(str(layout), DATASET_NAME_BY_LAYOUT)
        raise UserError(f"Unknown --layout {layout}. {suggestion}")
    if layout != STAMP_LAYOUT:
        return {slide.name: f"{slide.name}.h5" for slide in slides}
    filenames = {slide.name: Path(slide.name).with_suffix(".h5").as_posix() for slide in slides}
    first_name_by_filename: dict[str, str] = {}
    for name, filename in filenames.items():
        first_name = first_name_by_filename.setdefault(filename.casefold(), name)
        if first_name != name:
            raise UserError(
                f"With --layout {layout}, {first_name} and {name} would both be written to "
                f"{filename}. Rename one of the slides."
            )
    return filenames


def _load_model_or_encoder(
    model: ModelLike | None,
    encoder_source: PathLike | None,
    precision: str | None,
    batch_size: int | None,
) -> Predictor:
    """Loads whichever of `model` and `encoder_source` is set."""
    if encoder_source is not None and model is None:
        return load_encoder(encoder_source, precision=precision or "auto", batch_size=batch_size)
    if model is not None and encoder_source is None:
        return resolve_predictor(model, precision, batch_size, allow_mil=True)
    raise UserError("Pass either --model or --encoder, but not both.")


def _resolve_encoder(
    predictor: Predictor, tile_mpp: float | None, is_trained: bool
) -> tuple[Predictor, FeatureSpec]:
    """Returns the tile encoder of `predictor`, and its feature spec.

    `is_trained` is whether `predictor` is from --model, which has no default resolution.
    """
    if isinstance(predictor, MilPredictor):
        if tile_mpp is not None:
            raise UserError(
                f"--tile-mpp {tile_mpp} is not supported for a multiple-instance learning (MIL) "
                "model, which always uses its training resolution. Remove --tile-mpp."
            )
        return predictor.encoder, predictor.feature_spec
    if is_trained and predictor.metadata.patch_microns is None and tile_mpp is None:
        raise UserError(
            "The model's resolution is unknown, since it was trained without data.mpp. "
            "Set --tile-mpp to the µm per pixel of its training patches."
        )
    if predictor.precision == "int8":
        raise UserError(
            "--precision int8 is not supported, since it would change the encoder's features. "
            "Remove --precision."
        )
    encoder_name = predictor.metadata.training.get("encoder") or get_model_name(predictor.directory)
    encoder_id = compute_encoder_id(predictor)
    return predictor, build_feature_spec(predictor, encoder_name, encoder_id, tile_mpp)


def _validate_existing_features(
    output_directory: Path,
    feature_spec: FeatureSpec,
    mpp_by_path: Mapping[Path, float | None],
    layout: str,
) -> None:
    """Raises `UserError` if new features would replace, or be mixed with, different ones.

    Args:
        output_directory: The directory whose .h5 files are checked.
        feature_spec: The encoder and tile resolution of the new features.
        mpp_by_path: The feature files to write, each with its slide's user-specified µm per pixel.
        layout: The layout of the new files.
    """
    existing_paths = {
        Path(entry.path)
        for entry in list_visible_entries(output_directory)
        if entry.name.endswith(".h5")
    }
    for path in sorted(existing_paths | set(filter(Path.exists, mpp_by_path))):
        try:
            feature_file = open_feature_file(path)
        except UnreadableImageError:
            continue  # If this is a slide's output path, only that slide fails, later.
        mismatch = describe_feature_mismatch(feature_file, feature_spec, mpp_by_path.get(path))
        if mismatch and (
            path in mpp_by_path or not feature_file.feature_spec.is_compatible_with(feature_spec)
        ):
            raise UserError(
                f"{mismatch}. Features are never mixed or replaced: choose another --out."
            )
        if feature_file.has_micron_coords != (layout == STAMP_LAYOUT):
            raise UserError(
                f"{path} isn't in the layout of --layout {layout}. Layouts are never mixed: "
                "choose another --out or --layout."
            )


def _update_slides_csv(output_directory: Path, rows: Mapping[str, SlideSummaryRow]) -> None:
    """Merges `rows` into slides.csv. Other rows remain unless their feature files are gone."""
    with guard_outputs(
        "embed", output_directory, [SLIDES_CSV_FILENAME], timeout_seconds=SUMMARY_INTERVAL_SECONDS
    ):
        csv_path = output_directory / SLIDES_CSV_FILENAME
        previous_rows = read_csv(csv_path).to_dict("records") if csv_path.exists() else []
        retained_rows = {
            row["slide"]: row
            for row in previous_rows
            if (output_directory / row["features"]).exists()
        }
        merged_rows = {**retained_rows, **rows}
        write_csv(
            csv_path,
            SUMMARY_COLUMNS,
            (map(row.get, SUMMARY_COLUMNS) for _, row in sorted(merged_rows.items())),
        )
