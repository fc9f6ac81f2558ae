"""Scores every tile of a slide with a patch-level model."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.ood import OOD_WARNING_FRACTION, format_ood_note
from lgffn_jax.imaging.stain_normalization import sample_fit_indices
from lgffn_jax.inference.npy_writer import EmbeddingCallback
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.slides.grid import TileSet, read_tiles
from lgffn_jax.slides.job_state import (
    STATUS_DAMAGED_TILES,
    STATUS_NO_TISSUE,
    STATUS_OK,
    SlideSummaryRow,
)
from lgffn_jax.slides.reader import SlideReader
from lgffn_jax.slides.tiling import TiledSlide
from lgffn_jax.system.console import track_progress

MICRONS_PER_MM = 1000


@dataclasses.dataclass(frozen=True)
class TileScores:
    """The patch-level predictions for the tiles of one slide."""

    classes: tuple[str, ...]
    readable_mask: Bool[np.ndarray, " input_tiles"]
    """Whether each tile that was passed to `score_tiles` could be read."""
    tiles: TileSet
    """The tiles that could be read. The arrays below have one row for each."""
    corrupt_tiles: TileSet
    probabilities: Float[np.ndarray, "tiles classes"]
    predictions: Int[np.ndarray, " tiles"]
    ood_mask: Bool[np.ndarray, " tiles"] | None
    """Whether each tile is out-of-distribution, or None if the model has no OOD detector."""

    @property
    def class_fractions(self) -> Float[np.ndarray, " classes"]:
        """The fraction of the scored tissue area that is predicted as each class."""
        areas = np.bincount(self.predictions, self.tiles.tissue_areas, len(self.classes))
        return areas / max(areas.sum(), 1e-9)


@dataclasses.dataclass(frozen=True)
class TileAttribution:
    """A slide-level prediction, with each tile's contribution to it.

    The slide's log-odds are `attention @ evidence`.
    """

    classes: tuple[str, ...]
    prediction: int
    probability: float
    attention: Float[np.ndarray, " tiles"]
    evidence: Float[np.ndarray, "tiles classes"]
    ood_mask: Bool[np.ndarray, " tiles"] | None


def adapt_stains_to_slide(
    predictor: Predictor, tiled_slide: TiledSlide
) -> tuple[Predictor, TiledSlide]:
    """Fits stain normalization on a sample of the slide's tiles, treating the slide as one site.

    Nothing is fitted if the model doesn't normalize stains, or has a stored fit.

    Returns:
        The adapted predictor, and `tiled_slide` with a note on any stain normalization.
    """
    sampled_tiles = tiled_slide.tiles.select_rows(sample_fit_indices(len(tiled_slide.tiles)))
    patches = read_tiles(tiled_slide.reader, sampled_tiles)
    predictor = predictor.at_site(patch for patch in patches if patch is not None)
    notes = [predictor.site.note] if predictor.site and len(tiled_slide.tiles) else []
    return predictor, dataclasses.replace(tiled_slide, notes=tiled_slide.notes + notes)


def score_tiles(
    predictor: Predictor,
    reader: SlideReader,
    tiles: TileSet,
    title: str,
    on_embedding: EmbeddingCallback | None = None,
    on_patch: Callable[[RgbImage], object] = lambda _: None,
) -> TileScores:
    """Predicts the class of each tile, skipping those that can't be read.

    Args:
        predictor: A patch-level model.
        reader: The open slide.
        tiles: The tiles to score.
        title: The label of the progress bar.
        on_embedding: A callback for each scored tile's embedding. It disables adaptive TTA.
        on_patch: A callback for each scored tile's pixels.
    """
    calibration = predictor.metadata.calibration
    readable_mask = np.zeros(len(tiles), bool)
    ood_mask = np.zeros(len(tiles), bool)

    def iter_readable_patches() -> Iterator[RgbImage]:
        """Yields each readable tile's pixels, sets its `readable_mask` and calls `on_patch`."""
        for index, patch in enumerate(track_progress(read_tiles(reader, tiles), title, len(tiles))):
            if patch is not None:
                readable_mask[index] = True
                on_patch(patch)
                yield patch

    logits = np.empty((len(tiles), len(predictor.classes)), np.float32)
    predictions = predictor.iter_predictions(
        iter_readable_patches(), resize_any=True, adaptive=not on_embedding
    )
    for index, prediction in enumerate(predictions):
        logits[index] = prediction.logits
        ood_mask[index] = prediction.is_ood
        if on_embedding:
            on_embedding(prediction.embeddings)
    readable_count = readable_mask.sum()
    probabilities = calibration.compute_probabilities(logits[:readable_count])
    return TileScores(
        classes=predictor.classes,
        readable_mask=readable_mask,
        tiles=tiles.select_rows(readable_mask),
        corrupt_tiles=tiles.select_rows(~readable_mask),
        probabilities=probabilities,
        predictions=calibration.predict_labels(probabilities),
        ood_mask=ood_mask[:readable_count] if predictor.ood_detector else None,
    )


def build_tissue_summary_row(tiled_slide: TiledSlide, scores: TileScores) -> SlideSummaryRow:
    """Builds the part of a slide's row in slides.csv that is common to scoring and embedding."""
    scored_count = len(scores.tiles)
    corrupt_count = len(scores.corrupt_tiles)
    notes = []
    if corrupt_count:
        status = STATUS_DAMAGED_TILES
        notes.append(f"{corrupt_count:,} of {scored_count + corrupt_count:,} tiles are corrupt.")
    elif scored_count:
        status = STATUS_OK
    else:
        status = STATUS_NO_TISSUE
    mm2_per_pixel = (tiled_slide.mpp / MICRONS_PER_MM) ** 2
    row: SlideSummaryRow = {
        "status": status,
        "tiles": scored_count,
        "damaged_tiles": corrupt_count,
        "tissue_mm2": round(scores.tiles.tissue_areas.sum() * mm2_per_pixel, 4),
        "ink_mm2": round(tiled_slide.ink_area_mm2, 4),
        "mpp": tiled_slide.mpp,
        "level": scores.tiles.level,
    }
    if scored_count and scores.ood_mask is not None:
        ood_fraction = float(scores.ood_mask.mean())
        row["unfamiliar_share"] = ood_fraction
        if ood_fraction > OOD_WARNING_FRACTION:
            notes.append(format_ood_note(ood_fraction))
    return {**row, "message": " ".join(notes + tiled_slide.notes)}
