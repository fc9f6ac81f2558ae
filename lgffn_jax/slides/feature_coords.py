"""Reconstructs tiles from a feature file's coords, on the source slide if it is available."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import numpy as np
from jaxtyping import Int
from PIL import Image

from lgffn_jax.data.feature_files import FeatureFile
from lgffn_jax.data.sources.path_resolver import SlidePathResolver
from lgffn_jax.imaging.mpp import is_plausible_mpp
from lgffn_jax.slides.discovery import list_slide_paths
from lgffn_jax.slides.factory import open_slide
from lgffn_jax.slides.grid import TileSet
from lgffn_jax.slides.reader import BoundingBox, CorruptRegionError, SlideReader
from lgffn_jax.slides.thumbnail import create_blank_thumbnail, read_thumbnail
from lgffn_jax.slides.tiling import TiledSlide
from lgffn_jax.system.errors import UserError

PLACEHOLDER_TILE_INTENSITY = 190
"""The gray level of a tile on the thumbnail when the source slide is unavailable."""


@dataclasses.dataclass(frozen=True)
class FeatureTiledSlide(TiledSlide):
    """A `TiledSlide` built from a feature file. An `mpp` of 0 means an unknown resolution."""

    has_micron_coords: bool
    """Whether the tile coordinates are in µm, because no pixel size is known to convert them."""


@dataclasses.dataclass
class MissingSlideReader:
    """A `SlideReader` without pixels, for a feature file whose source slide is unavailable."""

    size: tuple[int, int]
    bounds: BoundingBox
    """The scanned region. Only its top-left corner, the origin of GeoJSON coordinates, is known."""
    level_downsamples: tuple[float, ...] = (1.0,)
    metadata_mpp: tuple[float, ...] = ()
    notes: tuple[str, ...] = ()

    def read_region(self, box: BoundingBox, level: int) -> Image.Image:
        """Raises `CorruptRegionError` for every region."""
        raise CorruptRegionError("the source slide is unavailable")


class SourceSlideFinder:
    """A search for a feature file's source slide by name, in `slides_in` or next to the file."""

    def __init__(self, slides_in: Path | None) -> None:
        self.slides_directory = slides_in
        self._list_slide_paths = functools.cache(list_slide_paths)

    def open_source_slide(
        self, feature_file: FeatureFile, recorded_path: Path | None
    ) -> tuple[SlideReader, Path] | None:
        """Opens the slide at `recorded_path` if that exists, or else the one found by name.

        Returns:
            The reader and the path, or None if the slide is missing, unreadable, or differs in size
            from what `feature_file` records.
        """
        path_resolver = SlidePathResolver(
            feature_file.path, self.slides_directory, self._list_slide_paths
        )
        # A failure is not an error, since the slide-level prediction doesn't need the pixels.
        with contextlib.suppress(UserError, OSError):
            if recorded_path and recorded_path.exists():
                path = recorded_path
            else:
                path = path_resolver.resolve_path(feature_file.path.name)
            reader = open_slide(path)
            attributes = feature_file.attributes
            recorded_size = attributes.get("level0_width"), attributes.get("level0_height")
            return (reader, path) if recorded_size in ((None, None), reader.size) else None
        return None


def build_tiles_from_coords(
    feature_file: FeatureFile,
    slide_finder: SourceSlideFinder,
    mpp: float | None,
    recorded_path: Path | None = None,
) -> FeatureTiledSlide | None:
    """Builds the tiles and the thumbnail of a feature file, or returns None if it has no coords.

    Args:
        feature_file: The features of one slide.
        slide_finder: The search for the source slide, which supplies the thumbnail.
        mpp: The user's value of the slide's µm per pixel, which overrides all metadata.
        recorded_path: The path that the slide had when its features were extracted.
    """
    boxes = feature_file.read_tile_boxes()
    if boxes is None:
        return None
    reader, slide_path = slide_finder.open_source_slide(feature_file, recorded_path) or (None, None)
    metadata_mpps = filter(is_plausible_mpp, reader.metadata_mpp if reader else ())
    mpp = mpp or feature_file.mpp or next(metadata_mpps, None)
    has_micron_coords = feature_file.has_micron_coords and not mpp
    units_per_pixel = mpp if mpp and feature_file.has_micron_coords else 1
    boxes = np.rint(boxes / units_per_pixel).astype(np.int64)
    tile_size = max(1, int(boxes[0, 2]))
    boxes[:, 2:] = tile_size
    notes = []
    # A preview image may have the slide's name, so check that the tiles fit. Only their origins
    # are checked, since the last tiles may extend past the edge of the true slide.
    if reader and slide_path and not has_micron_coords and (boxes[:, :2] < reader.size).all():
        thumbnail = read_thumbnail(reader, tile_size)
        notes.append(f"Drawn over {slide_path.name}.")
    else:
        padded_bounds = _compute_padded_bounds(boxes)
        if feature_file.bounds:
            bounds = BoundingBox(*feature_file.bounds)
        else:
            bounds = BoundingBox(0, 0, padded_bounds.width, padded_bounds.height)
        reader = MissingSlideReader((bounds.width, bounds.height), bounds)
        thumbnail = create_blank_thumbnail(padded_bounds, tile_size)
    tiles = TileSet(
        level=0,
        downsample=1.0,
        tile_size=tile_size,
        origins=boxes[:, :2],
        thumbnail_cells=boxes,  # Replaced on the next line.
        tissue_areas=np.full(len(boxes), float(tile_size) ** 2),
    )
    tiles = dataclasses.replace(tiles, thumbnail_cells=tiles.compute_thumbnail_extents(thumbnail))
    if isinstance(reader, MissingSlideReader):
        for left, top, right, bottom in tiles.thumbnail_cells.tolist():
            thumbnail.pixels[top:bottom, left:right] = PLACEHOLDER_TILE_INTENSITY
    if has_micron_coords:
        notes.append("Its coords are in µm. For pixels, and for GeoJSON, give the slide's --mpp.")
        mpp = 1
    elif not mpp:
        mpp = (feature_file.feature_spec.tile_microns or 0) / tile_size
    empty_mask = np.zeros_like(thumbnail.scanned_mask)
    return FeatureTiledSlide(
        reader=reader,
        mpp=mpp,
        thumbnail=thumbnail,
        tissue_mask=empty_mask,
        ink_mask=empty_mask,
        tiles=tiles,
        notes=notes,
        has_micron_coords=has_micron_coords,
    )


def _compute_padded_bounds(boxes: Int[np.ndarray, "tiles 4"]) -> BoundingBox:
    """Returns the bounding box of all the tiles, with a margin of one tile on each side."""
    origins = boxes[:, :2]
    tile_size = boxes[0, 2]
    return BoundingBox(
        *(origins.min(0) - tile_size).tolist(), *(np.ptp(origins, axis=0) + 3 * tile_size).tolist()
    )
