"""Implements `lgffn evaluate --annotations`: evaluates a patch-level model on annotated slides."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from lgffn_jax.artifacts.leakage import FITTED_SPLITS, FilteredRows, TrainingDataIndex
from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.data.manifest import Manifest
from lgffn_jax.imaging.decoding import (
    RgbImage,
    composite_on_white,
    compute_pixel_hash,
    resize_image,
)
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.tile_scores import TileScores, adapt_stains_to_slide, score_tiles
from lgffn_jax.metrics.dice import (
    OverlapAreas,
    compute_overlap_areas,
    summarize_dice,
)
from lgffn_jax.reports.evaluation_report import ERROR_MAP_FILENAME
from lgffn_jax.reports.tile_figure import plot_error_map
from lgffn_jax.slides.annotations import (
    UNCLASSIFIED_CLASS,
    Annotations,
    compute_intersection_areas,
    read_annotations,
    validate_mapped_names,
)
from lgffn_jax.slides.discovery import DiscoveredSlides
from lgffn_jax.slides.factory import open_slide
from lgffn_jax.slides.job_state import (
    STATUS_OK,
    JobState,
    SlideSummaryRow,
    compute_input_fingerprint,
)
from lgffn_jax.slides.labeling import LabeledTiles, label_tiles
from lgffn_jax.slides.reader import BoundingBox, SlideReader
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, tile_slide
from lgffn_jax.system.console import log_message, show_progress_bar
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.workflows.evaluation import Evaluation
from lgffn_jax.workflows.score_slides import build_summary_row, format_heatmap_notes
from lgffn_jax.workflows.scoring import (
    build_annotation_class_map,
    build_evaluation,
    remap_calibration,
)
from lgffn_jax.workflows.slide_runner import process_slides, raise_on_failed_slides

UNANNOTATED_TISSUE_NOTE = (
    "Tissue outside the annotations is not evaluated, so false positives there are not counted. "
    "If it all belongs to one class, name that class with --unannotated."
)
MICRONS_PER_MM = 1000
MAX_OPEN_SLIDES = 2
"""The number of slides that stay open while the report's example tiles are read."""


@dataclasses.dataclass
class AnnotationEvaluator:
    """An evaluator that accumulates tile predictions and Dice areas over annotated slides."""

    predictor: Predictor
    slide_settings: SlideSettings
    unannotated_label: str | None
    """The class of the tissue outside every annotation. None excludes that tissue."""
    label_map: Mapping[str, str]
    """The class mapping from --map."""
    keep_same_ids: bool
    """Whether to keep a slide whose patient ID or name is a group of the training data."""
    output_directory: Path

    def __post_init__(self) -> None:
        self._class_map, self._annotation_label_map = build_annotation_class_map(
            self.predictor.metadata, self.label_map, self.unannotated_label
        )
        if self.unannotated_label:
            self._class_map.encode_labels([self.unannotated_label])  # Raises if it is no class.
        self._stain_method: str | None = None
        self._training_index = TrainingDataIndex.from_model_directory(self.predictor.directory)
        self._inference_seconds = 0.0
        self._excluded_slide_names: list[str] = []
        self._tile_tables: list[pd.DataFrame] = []
        self._probabilities: list[np.ndarray] = []
        self._overlaps_by_slide: dict[str, OverlapAreas] = {}

    def evaluate_slides(self, discovered: DiscoveredSlides, source: str) -> Evaluation:
        """Writes each slide's error map, and returns the evaluation of all slides' labeled tiles.

        Args:
            discovered: The slides, each with its annotation file.
            source: The name of the data, for the report.

        Raises:
            UserError: If `label_map` names an unknown class, or no slide yields a labeled tile.
        """
        # `label_map` may also assign the model's classes to the unannotated tissue.
        unannotated_key = normalize_name(self.unannotated_label or "")
        validate_mapped_names(
            (name for name in self.label_map if normalize_name(name) != unannotated_key),
            (slide.annotation_path for slide in discovered.slides),
        )
        failures: dict[Path, str] = {}
        unlabeled_tile_count = sum(
            row.get("no_class", 0)
            for _, row in process_slides(discovered.slides, self._evaluate_slide, failures)
        )
        exclusion_note = (
            "Slides excluded because they or their patients were used for training or model "
            f"selection: {format_truncated_list(self._excluded_slide_names)}. "
            "If the IDs match only by coincidence, add --keep-same-ids."
        )
        if not any(map(len, self._tile_tables)):
            raise_on_failed_slides(failures)
            if self._excluded_slide_names:
                raise UserError(exclusion_note)
            raise UserError("No tile has a class. Check the annotations.")
        rows = pd.concat(self._tile_tables, ignore_index=True)
        rows = rows.assign(copy_set=rows.index, copy_crosses=False, resized_anyway=False)

        notes = list(discovered.notes)
        if self._excluded_slide_names:
            notes.append(exclusion_note)
        notes += self._training_index.get_leakage_warnings(rows)
        if self.unannotated_label is None:
            notes.append(UNANNOTATED_TISSUE_NOTE)
        if unlabeled_tile_count:
            notes.append(
                "Tiles without a single class, which count only toward the Dice score: "
                f"{unlabeled_tile_count:,}."
            )
        for path, message in failures.items():
            notes.append(f"{path.name} failed, completely or partially: {message}")

        probabilities = np.concatenate(self._probabilities)
        manifest = Manifest(rows, source)
        open_cached_slide = functools.lru_cache(MAX_OPEN_SLIDES)(open_slide)
        evaluation = build_evaluation(
            self.predictor,
            manifest,
            FilteredRows(rows, notes=notes),
            probabilities,
            self._inference_seconds,
            functools.partial(_read_example_tile, open_cached_slide),
            class_map=self._class_map,
        )
        classes = self._class_map.classes
        pooled_scores = summarize_dice(self._overlaps_by_slide).pooled_scores
        evaluation.metadata.update(
            dice=dict(zip(classes, pooled_scores, strict=True)),
            stain=self._stain_method,
            left_out_slides=self._excluded_slide_names,
            failed_slides={str(path): message for path, message in failures.items()},
        )
        return dataclasses.replace(evaluation, overlap_areas_mm2=self._overlaps_by_slide)

    def _evaluate_slide(self, slide: SlideFile, title: str) -> SlideSummaryRow:
        """Scores a slide's annotated tiles, accumulates the results and writes its error map."""
        group = slide.patient or slide.name
        patch_size = self.predictor.metadata.patch_size[0]
        if (
            not self.keep_same_ids
            and self._training_index.get_known_group_mask([group], FITTED_SPLITS)[0]
        ):
            return self._exclude_slide(slide, title)
        input_fingerprint = compute_input_fingerprint(slide)
        with show_progress_bar(f"{title}: detecting tissue", None):
            tiled_slide = tile_slide(slide, self.slide_settings, patch_size)
            annotations = read_annotations(
                Path(str(slide.annotation_path)),
                tiled_slide.reader.bounds,
                self._annotation_label_map,
                self.unannotated_label,
            )
            labeled_tiles = label_tiles(
                tiled_slide, annotations, unannotated_label=self.unannotated_label
            )
        predictor, tiled_slide = adapt_stains_to_slide(self.predictor, tiled_slide)
        if predictor.site and predictor.site.stain_fit:
            self._stain_method = predictor.site.stain_fit.method.title()

        pixel_area_mm2 = (tiled_slide.mpp / MICRONS_PER_MM) ** 2
        class_areas_mm2 = self._compute_class_areas(labeled_tiles, annotations) * pixel_area_mm2
        selected_indices = np.flatnonzero(class_areas_mm2.any(1) | (labeled_tiles.labels != ""))
        pixel_hashes: list[int] = []

        def record_pixel_hash(tile: RgbImage) -> None:
            """Appends the hash of `tile`, resized to the training patch size, to `pixel_hashes`."""
            pixel_hashes.append(compute_pixel_hash(resize_image(tile, patch_size)))

        start_time = time.perf_counter()
        scores = score_tiles(
            predictor,
            tiled_slide.reader,
            labeled_tiles.tiles.select_rows(selected_indices),
            title,
            on_patch=record_pixel_hash,
        )
        # One matching tile shows that the slide was in the training data, under whatever name.
        if np.isin(pixel_hashes, self._training_index.get_hashes(FITTED_SPLITS)).any():
            return self._exclude_slide(slide, title)
        self._inference_seconds += time.perf_counter() - start_time

        scored_indices = selected_indices[scores.readable_mask]
        label_names = labeled_tiles.labels[scored_indices]
        labels = np.full(len(scores.tiles), -1)  # -1 marks a tile without a single class.
        labels[label_names != ""] = self._class_map.encode_labels(label_names[label_names != ""])
        is_labeled = labels >= 0
        self._probabilities.append(scores.probabilities[is_labeled])
        mapped_probabilities = scores.probabilities @ self._class_map.membership_matrix
        calibration = remap_calibration(self._class_map, predictor.metadata.calibration)
        scores = dataclasses.replace(
            scores,
            classes=self._class_map.classes,
            probabilities=mapped_probabilities,
            predictions=calibration.predict_labels(mapped_probabilities),
        )
        self._overlaps_by_slide[slide.name] = compute_overlap_areas(
            class_areas_mm2[scored_indices], scores.predictions
        )
        tile_table = _build_tile_table(slide, group, scores, labels, pixel_hashes)
        self._tile_tables.append(tile_table[is_labeled])

        notes = [
            *format_heatmap_notes(predictor, tiled_slide, self.slide_settings),
            *labeled_tiles.notes,
        ]
        row = {
            **build_summary_row(tiled_slide, scores),
            "path": str(slide.path),
            "no_class": int((~is_labeled).sum()),
        }
        slide_directory = self.output_directory / slide.name
        # slide.json marks the directory as an output, so that its images aren't taken for slides.
        JobState("", {}, input_fingerprint, row).save(slide_directory)
        plot_error_map(
            slide.name,
            tiled_slide,
            annotations,
            scores,
            labels,
            notes,
            slide_directory / ERROR_MAP_FILENAME,
        )
        error_count = (is_labeled & (labels != scores.predictions)).sum()
        log_message(f"{title}: {error_count:,} of {is_labeled.sum():,} tiles are misclassified.")
        return row

    def _exclude_slide(self, slide: SlideFile, title: str) -> SlideSummaryRow:
        """Records `slide` as excluded because of data leakage, and returns a placeholder row."""
        self._excluded_slide_names.append(slide.name)
        log_message(f"{title}: excluded, since the model was trained or selected on it.")
        return {"status": STATUS_OK}

    def _compute_class_areas(
        self, labeled_tiles: LabeledTiles, annotations: Annotations
    ) -> np.ndarray:
        """Apportions each tile's tissue area among the classes, in level-0 pixels.

        Returns:
            A (tiles, classes) array, in proportion to the area that each class covers.
        """
        classes = self._class_map.classes
        tiles = labeled_tiles.tiles
        tile_areas = tiles.boxes[:, 2:].prod(1)
        class_indices = self._class_map.encode_labels(labeled_tiles.classes)
        class_areas = labeled_tiles.class_areas @ np.eye(len(classes))[class_indices]
        if self.unannotated_label is not None:
            excluded_geometries = [annotations.ignored_geometry]
            if unclassified_geometry := annotations.class_geometries.get(UNCLASSIFIED_CLASS):
                excluded_geometries.append(unclassified_geometry)
            excluded_areas = sum(
                compute_intersection_areas(geometry, tiles.boxes)
                for geometry in excluded_geometries
            )
            unannotated_areas = tile_areas - class_areas.sum(1) - excluded_areas
            unannotated_index = self._class_map.encode_labels([self.unannotated_label])[0]
            class_areas[:, unannotated_index] += unannotated_areas.clip(0)
        return class_areas * (tiles.tissue_areas / tile_areas)[:, None]


def _build_tile_table(
    slide: SlideFile, group: str, scores: TileScores, labels: np.ndarray, pixel_hashes: list[int]
) -> pd.DataFrame:
    """Builds a manifest row for each scored tile, with its bounding box in the slide."""
    return pd.DataFrame(scores.tiles.boxes, columns=BoundingBox._fields).assign(
        path=str(slide.path),
        group=group,
        index=labels,
        pixel_hash=np.array(pixel_hashes, np.int64),
        unfamiliar=scores.ood_mask,
    )


def _read_example_tile(
    open_reader: Callable[[Path], SlideReader], row: pd.Series
) -> tuple[str, RgbImage]:
    """Returns the caption and the level-0 pixels of the tile in a manifest `row`."""
    box = BoundingBox(*(int(row[name]) for name in BoundingBox._fields))
    path = Path(row["path"])
    caption = f"{path.name}, x {box.x}, y {box.y}"
    return caption, composite_on_white(open_reader(path).read_region(box, 0))
