"""Implements `lgffn slide`: writes a heatmap and tile scores per slide, and a cohort report."""

import contextlib
import dataclasses
import functools
import glob
import hashlib
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lgffn_jax.artifacts.metadata import WEIGHTS_FILENAME, ModelMetadata
from lgffn_jax.data.discovery import DataSource, PathLike, to_absolute_path
from lgffn_jax.data.feature_files import is_feature_file
from lgffn_jax.imaging.mpp import validate_mpp
from lgffn_jax.imaging.ood import OOD_WARNING_FRACTION
from lgffn_jax.inference.mil_predictor import MilPredictor
from lgffn_jax.inference.npy_writer import open_embedding_writer
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.slide_features import resolve_ink_mode
from lgffn_jax.inference.tile_scores import (
    TileScores,
    adapt_stains_to_slide,
    build_tissue_summary_row,
    score_tiles,
)
from lgffn_jax.reports.cohort_report import COHORT_REPORT_FILENAME, write_cohort_report
from lgffn_jax.reports.heatmap import THUMBNAIL_FILENAME, TOP_TILE_FILENAMES, plot_heatmap
from lgffn_jax.reports.tile_export import build_tile_score_table, write_tile_csv, write_tile_geojson
from lgffn_jax.slides.discovery import find_slides
from lgffn_jax.slides.feature_coords import SourceSlideFinder
from lgffn_jax.slides.job_state import (
    EMBEDDINGS_FILENAME,
    HEATMAP_FILENAME,
    JOB_STATE_FILENAME,
    SLIDES_CSV_FILENAME,
    STATUS_ERROR,
    TILES_CSV_FILENAME,
    TILES_GEOJSON_FILENAME,
    JobState,
    SlideSummaryRow,
    compute_input_fingerprint,
    find_completed_row,
    read_previous_rows,
)
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, TiledSlide, tile_slide
from lgffn_jax.system.console import log_message, show_progress_bar
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import compute_digest, serialize_dataclass
from lgffn_jax.workflows.evaluation_result import read_prediction_csv
from lgffn_jax.workflows.inputs import ModelLike, open_output_directory, resolve_predictor
from lgffn_jax.workflows.mil_outputs import (
    predict_slide_from_feature_file,
    predict_slide_from_tiles,
)
from lgffn_jax.workflows.output_guard import OutputGuard, guard_outputs
from lgffn_jax.workflows.predict_files import prepare_int8_model
from lgffn_jax.workflows.slide_runner import get_model_name, process_slides, raise_on_failed_slides

STANDARD_OUTPUT_FILENAMES = (
    TILES_CSV_FILENAME,
    TILES_GEOJSON_FILENAME,
    HEATMAP_FILENAME,
    THUMBNAIL_FILENAME,
)
OPTIONAL_OUTPUT_FILENAMES = (JOB_STATE_FILENAME, EMBEDDINGS_FILENAME, *TOP_TILE_FILENAMES)
COHORT_REPORT_INTERVAL_SECONDS = 10
"""The minimum time between updates of slides.csv and the cohort report, except for the last."""
MAX_LOGGED_CLASSES = 4


@dataclasses.dataclass(frozen=True, repr=False)
class ScoredSlides:
    """The result of `score_slide`. A notebook shows one slide's heatmap, or else the table."""

    slides: pd.DataFrame
    """The rows of slides.csv for the requested slides."""
    failed: dict[Path, str]
    """The error message of each slide that failed, completely or partially."""
    directory: Path
    """The output directory. Without `out`, it is deleted when this result is garbage-collected."""

    @functools.cached_property
    def tiles(self) -> pd.DataFrame:
        """The rows of each slide's tiles.csv, with a `slide` column if there are several slides."""
        tables = [
            read_prediction_csv(self.directory / name / TILES_CSV_FILENAME).assign(slide=name)
            for name in self._scored_slide_names
        ]
        tiles = pd.concat(tables, ignore_index=True)
        float_columns = [name for name in tiles if name.startswith(("evidence_", "attention"))]
        tiles = tiles.astype(dict.fromkeys(float_columns, float))
        return tiles if len(self.slides) > 1 else tiles.drop(columns="slide")

    @property
    def _scored_slide_names(self) -> list[str]:
        """The names of the requested slides whose status isn't `STATUS_ERROR`."""
        return list(self.slides["slide"][self.slides["status"] != STATUS_ERROR])

    def _repr_png_(self) -> bytes | None:
        heatmap_path = self.directory / self._scored_slide_names[0] / HEATMAP_FILENAME
        if len(self.slides) == 1 and heatmap_path.exists():
            return heatmap_path.read_bytes()
        return None

    def _repr_html_(self) -> str | None:
        return None if self._repr_png_() else self.slides.to_html()


def score_slide(
    model: ModelLike,
    slides: DataSource | Iterable[DataSource],
    out: PathLike | None = None,
    *,
    mpp: float | None = None,
    model_mpp: float | None = None,
    slides_in: PathLike | None = None,
    region: PathLike | None = None,
    overlap: float = 0.0,
    embeddings: bool = False,
    precision: str | None = None,
    batch_size: int | None = None,
    ink: str | None = None,
) -> ScoredSlides:
    """Scores the tiles of each slide and writes its heatmap and tables, as `lgffn slide` does.

    A multiple-instance learning (MIL) model also gives a slide-level prediction. Slides that are
    already finished in `out`, with the same model, settings and inputs, are skipped.

    Args:
        model: A model from `lgffn_jax.load`, its path, or "hf:OWNER/NAME".
        slides: Slide files, directories of slides, or tables that list slides. A MIL model also
            accepts feature files.
        out: The output directory. If None, a temporary one lasts as long as the result.
        mpp: The resolution of the slides in µm per pixel. It overrides their metadata.
        model_mpp: The resolution of the training patches in µm per pixel. It is required if the
            model doesn't record one, and is not accepted for a MIL model.
        slides_in: The directory of a table's slides, or of the slides that feature files came from.
        region: A mask image or annotation file of the region to score instead of the detected
            tissue, or a directory with one file per slide.
        overlap: The overlap of adjacent tiles as a fraction of the tile size, from 0 to 0.9.
        embeddings: Whether to also write the embedding of each tile to embeddings.npy.
        precision: The numeric precision of inference. If None, a loaded model's, or else "auto".
        batch_size: The number of tiles per inference batch on each device.
        ink: "remove" to exclude the tiles under pen ink, or "keep". The default is "remove", or
            the `data.ink` of a MIL model. It has no effect on feature files.

    Returns:
        The tables of slides and tiles. Check `failed`, since one failed slide raises no error.

    Raises:
        UserError: If an argument is invalid, `out` would overwrite a file that this command didn't
            write, or every slide fails.
    """
    predictor = resolve_predictor(model, precision, batch_size, allow_mil=True)
    is_mil = isinstance(predictor, MilPredictor)
    if is_mil and model_mpp is not None:
        raise UserError(
            f"--model-mpp {model_mpp} is not supported for a multiple-instance learning (MIL) "
            "model, which always uses its training resolution. Remove --model-mpp."
        )
    if is_mil:
        tile_microns = predictor.metadata.patch_microns
    else:
        tile_microns = resolve_tile_microns(predictor.metadata, model_mpp)
    settings = SlideSettings(
        tile_microns=tile_microns or 0,
        mpp=mpp,
        overlap=overlap,
        embeddings=embeddings,
        precision=predictor.precision,
        ink=resolve_ink_mode(predictor.metadata, ink),
    )
    with contextlib.ExitStack() as exit_stack:
        output_directory = to_absolute_path(exit_stack.enter_context(open_output_directory(out)))
        discovered = find_slides(
            slides,
            output_directory,
            slides_in=slides_in,
            region=region,
            include_feature_files=is_mil,
        )
        slide_names = [slide.name for slide in discovered.slides]
        slide_output_patterns = [
            f"{glob.escape(slide_name)}/{filename}"
            for slide_name in slide_names
            for filename in (*STANDARD_OUTPUT_FILENAMES, *OPTIONAL_OUTPUT_FILENAMES)
        ]
        if not is_mil:
            # This writes to the model directory, which may be inside `out`, so it precedes the
            # output guard.
            prepare_int8_model(predictor)
        with guard_outputs(
            "slide",
            output_directory,
            [SLIDES_CSV_FILENAME, COHORT_REPORT_FILENAME, *slide_output_patterns],
            input_paths=discovered.input_paths,
        ) as guard:
            slide_finder = SourceSlideFinder(to_absolute_path(slides_in) if slides_in else None)
            scorer = _CohortScorer(predictor, settings, output_directory, guard, slide_finder)
            cohort_table, failures = scorer.score_slides(discovered.slides)
        requested_rows = cohort_table[cohort_table["slide"].isin(slide_names)]
        if (requested_rows["status"] == STATUS_ERROR).all():
            raise_on_failed_slides(failures)
        result = ScoredSlides(requested_rows.reset_index(drop=True), failures, output_directory)
        weakref.finalize(result, exit_stack.pop_all().close)
    return result


def resolve_tile_microns(metadata: ModelMetadata, model_mpp: float | None) -> float:
    """Returns the tile width in µm, from `model_mpp` if it is set, or else from `metadata`."""
    validate_mpp("--model-mpp", model_mpp)
    if model_mpp:
        return model_mpp * metadata.patch_size[0]
    if metadata.patch_microns is None:
        raise UserError(
            "The model's resolution is unknown, since it was trained without data.mpp. "
            "Set --model-mpp to the µm per pixel of its training patches."
        )
    return metadata.patch_microns


def format_model_description(predictor: Predictor) -> str:
    """Returns a sentence that names the model and its network, or a MIL model's pooling."""
    architecture_name = predictor.metadata.architecture.display_name
    if predictor.metadata.feature_spec:
        description = f"{architecture_name} pooling"
    else:
        description = f"the network {architecture_name}"
    return f"Model: {get_model_name(predictor.directory)}, with {description}."


def format_heatmap_notes(
    predictor: Predictor, tiled_slide: TiledSlide, settings: SlideSettings
) -> list[str]:
    """Returns the notes for a slide's figure: the model, the resolution and the tiling's notes."""
    resolution_note = (
        f"Tiles of {settings.tile_microns:.3g} µm, "
        f"from a scan at {tiled_slide.mpp:.3g} µm per pixel."
    )
    return [format_model_description(predictor), resolution_note, *tiled_slide.notes]


def _compute_model_fingerprint(predictor: Predictor) -> str:
    """Hashes the weights and the metadata that affect a slide's results, for slide.json."""
    with (predictor.directory / WEIGHTS_FILENAME).open("rb") as weights_file:
        weights_checksum = hashlib.file_digest(weights_file, "sha256").hexdigest()
    metadata = predictor.metadata
    has_ood_detector = predictor.ood_detector is not None
    required_values = (
        weights_checksum,
        metadata.classes,
        metadata.image_size,
        metadata.tta_view_count,
        metadata.calibration,
        has_ood_detector,
    )
    optional_values = (
        metadata.feature_spec,
        metadata.reference_stain_fit,
        metadata.calibration.stain_fit,
    )
    return compute_digest([*required_values, *filter(None, optional_values)])


@dataclasses.dataclass
class _CohortScorer:
    """A scorer of several slides with one model, into one output directory."""

    predictor: Predictor
    slide_settings: SlideSettings
    output_directory: Path
    guard: OutputGuard
    slide_finder: SourceSlideFinder

    def score_slides(self, slides: Sequence[SlideFile]) -> tuple[pd.DataFrame, dict[Path, str]]:
        """Scores `slides`, and periodically rewrites slides.csv and the cohort report.

        Returns:
            All of slides.csv, including the slides that earlier commands scored with this model,
            and the error message of each slide that failed.
        """
        predictor = self.predictor
        model_fingerprint = _compute_model_fingerprint(predictor)
        rows = read_previous_rows(self.output_directory, model_fingerprint)
        failures: dict[Path, str] = {}
        process_slide = functools.partial(self._score_slide_unless_finished, model_fingerprint)
        last_write_time = 0.0
        is_mil = isinstance(predictor, MilPredictor)
        for slide, row in process_slides(slides, process_slide, failures):
            rows[slide.name] = row
            is_report_due = time.monotonic() - last_write_time > COHORT_REPORT_INTERVAL_SECONDS
            if slide is slides[-1] or is_report_due:
                cohort_table = write_cohort_report(
                    rows,
                    predictor.classes,
                    format_model_description(predictor),
                    self.output_directory,
                    is_mil,
                )
                last_write_time = time.monotonic()
        return cohort_table, failures

    def _score_slide_unless_finished(
        self, model_fingerprint: str, slide: SlideFile, title: str
    ) -> SlideSummaryRow:
        """Returns the slide's stored row if its results are up to date, or else scores it."""
        slide_directory = self.output_directory / slide.name
        settings = self.slide_settings
        model = self.predictor
        input_fingerprint = compute_input_fingerprint(slide)
        if is_feature_file(slide.path):
            # Another --slides-in may contain the source slide, over which the heatmap is drawn.
            input_fingerprint = compute_digest(
                [input_fingerprint, self.slide_finder.slides_directory]
            )
        expected_state = JobState(
            model_fingerprint, serialize_dataclass(settings), input_fingerprint
        )
        expected_filenames = list(STANDARD_OUTPUT_FILENAMES)
        if settings.embeddings:
            expected_filenames.append(EMBEDDINGS_FILENAME)
        row = find_completed_row(slide_directory, slide, expected_state, expected_filenames)
        if row:
            log_message(f"{title}: finished already.")
            return row
        if isinstance(model, MilPredictor) and is_feature_file(slide.path):
            start_time = time.perf_counter()
            row = self._score_feature_file(model, slide, slide_directory)
        else:
            tile_predictor = model.encoder if isinstance(model, MilPredictor) else model
            # Load the engine first, so that the first slide's `seconds` doesn't include it.
            _ = tile_predictor.inference_plan
            start_time = time.perf_counter()
            row = self._score_slide_image(tile_predictor, slide, title, slide_directory)
        row |= {"seconds": round(time.perf_counter() - start_time, 2), "path": str(slide.path)}
        dataclasses.replace(expected_state, summary_row=row).save(slide_directory)
        log_message(f"{title}: {_format_slide_summary(row, model.classes)}")
        return row

    def _score_slide_image(
        self, tile_predictor: Predictor, slide: SlideFile, title: str, slide_directory: Path
    ) -> SlideSummaryRow:
        """Tiles a slide, scores the tiles and writes the outputs.

        `tile_predictor` is the patch-level model itself, or a MIL model's encoder.
        """
        model = self.predictor
        settings = self.slide_settings
        features: list[np.ndarray] = []
        with show_progress_bar(f"{title}: detecting tissue", None):
            tiled_slide = tile_slide(
                slide, settings, model.metadata.patch_size[0], slide.annotation_path
            )
        tile_predictor, tiled_slide = adapt_stains_to_slide(tile_predictor, tiled_slide)
        self._remove_outputs(slide_directory, OPTIONAL_OUTPUT_FILENAMES)
        embeddings_path = slide_directory / EMBEDDINGS_FILENAME if settings.embeddings else None
        with open_embedding_writer(embeddings_path, tile_predictor) as write_embedding:

            def store_embedding(embedding: np.ndarray) -> None:
                """Writes `embedding` to the .npy file, if any, and keeps it for a MIL model."""
                if write_embedding:
                    write_embedding(embedding)
                if model.metadata.feature_spec:
                    features.append(embedding)

            needs_embeddings = bool(write_embedding or model.metadata.feature_spec)
            scores = score_tiles(
                tile_predictor,
                tiled_slide.reader,
                tiled_slide.tiles,
                title,
                on_embedding=store_embedding if needs_embeddings else None,
            )
        notes = format_heatmap_notes(model, tiled_slide, settings)
        if isinstance(model, MilPredictor):
            # An earlier slide-level prediction must not remain if the slide now gets none.
            self._remove_outputs(slide_directory, STANDARD_OUTPUT_FILENAMES)
            return predict_slide_from_tiles(
                model, slide, tiled_slide, scores, features, notes, slide_directory
            )
        table = build_tile_score_table(scores)
        write_tile_csv(table, slide_directory / TILES_CSV_FILENAME)
        write_tile_geojson(
            table, tiled_slide.reader.bounds, slide_directory / TILES_GEOJSON_FILENAME
        )
        top_tiles = plot_heatmap(slide.path.name, tiled_slide, scores, notes, slide_directory)
        return {**build_summary_row(tiled_slide, scores), "shown": top_tiles}

    def _score_feature_file(
        self, model: MilPredictor, slide: SlideFile, slide_directory: Path
    ) -> SlideSummaryRow:
        """Classifies a slide from the feature file at `slide.path`, and writes the outputs."""
        if slide.annotation_path or self.slide_settings.overlap or self.slide_settings.embeddings:
            raise UserError(
                "--region, --overlap and --embeddings require the slide, not its feature file"
            )
        model.validate_feature_file(slide.path)
        self._remove_outputs(
            slide_directory, [*OPTIONAL_OUTPUT_FILENAMES, *STANDARD_OUTPUT_FILENAMES]
        )
        slide = dataclasses.replace(slide, mpp=self.slide_settings.mpp or slide.mpp)
        return predict_slide_from_feature_file(
            model, slide, self.slide_finder, [format_model_description(model)], slide_directory
        )

    def _remove_outputs(self, slide_directory: Path, filenames: Iterable[str]) -> None:
        """Deletes a slide's earlier outputs, in the order of `filenames`.

        slide.json must be deleted first and written last, since it marks the others as complete.
        """
        for filename in filenames:
            self.guard.remove_output(slide_directory / filename)


def build_summary_row(tiled_slide: TiledSlide, scores: TileScores) -> SlideSummaryRow:
    """Builds a row of slides.csv, with each class's tissue fraction and maximum probability."""
    row = build_tissue_summary_row(tiled_slide, scores)
    if row["tiles"]:
        for class_name, fraction, max_probability in zip(
            scores.classes,
            scores.class_fractions.tolist(),
            scores.probabilities.max(0).tolist(),
            strict=True,
        ):
            row[f"share_{class_name}"] = fraction
            row[f"max_prob_{class_name}"] = max_probability
    return row


def _format_slide_summary(row: SlideSummaryRow, classes: Sequence[str]) -> str:
    """Formats a slide's log line: its slide-level prediction, or its largest class fractions."""
    if not row["tiles"]:
        return row["message"] or "no tissue was found."
    if prediction := row.get("prediction"):
        results = [f"{prediction}, with probability {row[f'prob_{prediction}']:.3f}"]
    else:
        top_classes = sorted(classes, key=lambda name: -row[f"share_{name}"])[:MAX_LOGGED_CLASSES]
        results = [f"{name} {row[f'share_{name}']:.1%}" for name in top_classes]
    # Above this fraction, the row's message already contains a warning.
    if row.get("unfamiliar_share", 1) <= OOD_WARNING_FRACTION:
        results.append(f"out-of-distribution {row['unfamiliar_share']:.1%}")
    timing = f"{row['tiles']:,} tiles in {row['seconds']:.1f} s"
    return f"{timing}; {', '.join(results)}. {row['message']}".strip()
