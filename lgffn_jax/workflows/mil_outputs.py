"""Classifies one slide with a multiple-instance learning (MIL) model, and writes its outputs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lgffn_jax.data.feature_files import FeatureMatrix, open_feature_file
from lgffn_jax.inference.mil_predictor import MilPredictor
from lgffn_jax.inference.slide_features import read_summary_row, validate_corrupt_tile_fraction
from lgffn_jax.inference.tile_scores import TileAttribution, TileScores, build_tissue_summary_row
from lgffn_jax.reports.columns import get_prediction_columns
from lgffn_jax.reports.heatmap import THUMBNAIL_FILENAME, plot_attribution_map, plot_heatmap
from lgffn_jax.reports.tile_export import (
    build_attribution_table,
    write_tile_csv,
    write_tile_geojson,
)
from lgffn_jax.slides.feature_coords import SourceSlideFinder, build_tiles_from_coords
from lgffn_jax.slides.job_state import (
    HEATMAP_FILENAME,
    STATUS_OK,
    TILES_CSV_FILENAME,
    TILES_GEOJSON_FILENAME,
    SlideSummaryRow,
)
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import TiledSlide


def predict_slide_from_tiles(
    model: MilPredictor,
    slide: SlideFile,
    tiled_slide: TiledSlide,
    scores: TileScores,
    features: Sequence[np.ndarray],
    notes: Sequence[str],
    slide_directory: Path,
) -> SlideSummaryRow:
    """Classifies a slide from its embedded tiles, writes its outputs and returns its summary row.

    `scores` and `features` are the outputs of the model's encoder, for the readable tiles.
    """
    row = build_tissue_summary_row(tiled_slide, scores)
    validate_corrupt_tile_fraction(row)
    attribution, prediction_row = _predict_with_attribution(
        model, np.array(features), scores.ood_mask
    )
    table = build_attribution_table(attribution, scores.tiles.boxes)
    write_tile_csv(table, slide_directory / TILES_CSV_FILENAME)
    write_tile_geojson(table, tiled_slide.reader.bounds, slide_directory / TILES_GEOJSON_FILENAME)
    if not prediction_row:
        top_tiles = plot_heatmap(slide.path.name, tiled_slide, scores, notes, slide_directory)
        return row | {"shown": top_tiles}
    top_tiles = plot_attribution_map(
        slide.path.name,
        dataclasses.replace(tiled_slide, tiles=scores.tiles),
        attribution,
        notes,
        slide_directory,
        scores.corrupt_tiles.thumbnail_cells,
    )
    return row | prediction_row | {"shown": top_tiles}


def predict_slide_from_feature_file(
    model: MilPredictor,
    slide: SlideFile,
    slide_finder: SourceSlideFinder,
    notes: Sequence[str],
    slide_directory: Path,
) -> SlideSummaryRow:
    """Classifies a slide from its feature file, writes its outputs and returns its summary row.

    The row's "absent" lists the standard output files that these features can't produce.
    """
    feature_file = open_feature_file(slide.path)
    stored_row = read_summary_row(feature_file)
    row = stored_row or {"status": STATUS_OK, "tiles": feature_file.tile_count, "message": ""}
    validate_corrupt_tile_fraction(row)
    attribution, prediction_row = _predict_with_attribution(
        model, feature_file.read_features(), ood_mask=None
    )
    source_path = Path(stored_row["path"]) if stored_row else None
    tiled_slide = build_tiles_from_coords(feature_file, slide_finder, slide.mpp, source_path)
    table = build_attribution_table(attribution, tiled_slide.tiles.boxes if tiled_slide else None)
    write_tile_csv(table, slide_directory / TILES_CSV_FILENAME)
    if tiled_slide is None:
        heatmap_notes = ["There is no heatmap, since the file has no usable tile coordinates."]
        top_tiles = []
        absent_filenames = [TILES_GEOJSON_FILENAME, HEATMAP_FILENAME, THUMBNAIL_FILENAME]
    else:
        heatmap_notes = tiled_slide.notes
        top_tiles = plot_attribution_map(
            slide.path.name, tiled_slide, attribution, [*notes, *heatmap_notes], slide_directory
        )
        if tiled_slide.has_micron_coords:  # The GeoJSON file needs coordinates in pixels.
            absent_filenames = [TILES_GEOJSON_FILENAME]
        else:
            absent_filenames = []
            write_tile_geojson(
                table, tiled_slide.reader.bounds, slide_directory / TILES_GEOJSON_FILENAME
            )
    return {
        **row,
        **prediction_row,
        "shown": top_tiles,
        "absent": absent_filenames,
        "message": " ".join([row["message"], *heatmap_notes]).strip(),
    }


def _predict_with_attribution(
    model: MilPredictor, features: FeatureMatrix, ood_mask: np.ndarray | None
) -> tuple[TileAttribution, SlideSummaryRow]:
    """Returns the tiles' attribution, and the prediction columns of the slide's summary row.

    A slide without tiles has no prediction, so both are then empty.
    """
    classes = model.classes
    if not len(features):
        empty_attribution = TileAttribution(
            classes=classes,
            prediction=-1,
            probability=np.nan,
            attention=np.empty(0),
            evidence=np.empty((0, len(classes))),
            ood_mask=None,
        )
        return empty_attribution, {}
    prediction = model.weigh(features)
    class_index = int(model.metadata.calibration.predict_labels(prediction.probabilities[None])[0])
    probabilities = prediction.probabilities.tolist()
    prediction_row: SlideSummaryRow = dict(
        zip(get_prediction_columns(classes), [classes[class_index], *probabilities], strict=True)
    )
    attribution = TileAttribution(
        classes=classes,
        prediction=class_index,
        probability=probabilities[class_index],
        attention=prediction.attention,
        evidence=prediction.evidence,
        ood_mask=ood_mask,
    )
    return attribution, prediction_row
