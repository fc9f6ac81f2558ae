"""Opens a slide, segments its tissue and divides it into tiles, independently of any model."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely
from jaxtyping import Bool
from PIL import Image

from lgffn_jax.imaging.decoding import IMAGE_SUFFIXES, UnreadableImageError
from lgffn_jax.imaging.mpp import is_plausible_mpp, validate_mpp
from lgffn_jax.imaging.rescaling import MAX_SIZE_RATIO, MAX_UPSCALE_FACTOR
from lgffn_jax.imaging.segmentation import segment_tissue_and_ink
from lgffn_jax.slides.annotations import (
    Annotations,
    compute_intersection_areas,
    create_box_polygons,
    get_polygons,
    rasterize_polygons,
    read_annotations,
    read_region_mask,
)
from lgffn_jax.slides.factory import open_slide
from lgffn_jax.slides.grid import (
    TileSet,
    build_centered_tiles,
    build_tile_grid,
    compute_mask_coverage,
    read_tiles,
)
from lgffn_jax.slides.job_state import DEFAULT_INK_MODE
from lgffn_jax.slides.reader import BoundingBox, SlideReader
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.thumbnail import Mask, Thumbnail, read_thumbnail
from lgffn_jax.system.errors import UserError

INK_MODES = "remove", "keep"
MAX_OVERLAP_FRACTION = 0.9
MAX_MPP_MISMATCH_RATIO = 1.05
"""The largest ratio at which two values of µm per pixel count as equal."""
MAX_INK_FRACTION = 0.01
"""The fraction of a tile that may be ink. At the usual size, one thumbnail pixel exceeds it."""
MAX_IGNORED_FRACTION = 0.5
"""The fraction of a grid tile in ignored annotations at which the tile is excluded."""
EMPTY_REGION_MESSAGE = "the region has no area inside the slide"

# The fluorescence check, with intensities from 0 to 255.
FLUORESCENCE_SAMPLE_STRIDE = 4
MAX_BLACK_INTENSITY = 50
"""The intensity that one channel of a pixel must exceed for the pixel to count as foreground."""
FLUORESCENCE_FOREGROUND_RANGE = 0.002, 0.5
"""The exclusive bounds on the fraction of foreground pixels in a fluorescence scan."""
PALE_INTENSITY_THRESHOLD = 60
"""The intensity that all channels of a pixel must exceed for the pixel to count as pale."""
MIN_BRIGHTFIELD_PALE_FRACTION = 0.2
"""The minimum fraction of a brightfield scan's foreground that is pale."""


def validate_ink_mode(ink: str) -> None:
    """Raises `UserError` unless `ink` is one of `INK_MODES`."""
    if ink not in INK_MODES:
        raise UserError(f"--ink must be {' or '.join(INK_MODES)}, not {ink!r}.")


@dataclasses.dataclass(frozen=True)
class SlideSettings:
    """The settings, other than the model, with which slides are tiled and scored."""

    tile_microns: float
    """The width of a tile in µm."""
    mpp: float | None = None
    """The µm per pixel that overrides both the slides' metadata and a table's mpp column."""
    overlap: float = 0.0
    """The overlap of adjacent tiles, as a fraction of the tile size."""
    embeddings: bool = False
    """Whether to write the embedding of each tile."""
    precision: str = "auto"
    ink: str = DEFAULT_INK_MODE
    """Either "remove", which detects pen ink and excludes its tiles, or "keep"."""

    def __post_init__(self) -> None:
        validate_mpp("--mpp", self.mpp)
        validate_ink_mode(self.ink)
        if not 0 <= self.overlap <= MAX_OVERLAP_FRACTION:
            raise UserError(
                f"--overlap must be a fraction of the tile size, from 0 to {MAX_OVERLAP_FRACTION}, "
                f"not {self.overlap:g}."
            )


@dataclasses.dataclass(frozen=True)
class TiledSlide:
    """An open slide with its thumbnail, its masks at the thumbnail's size, and its tiles."""

    reader: SlideReader
    mpp: float
    """The µm per level-0 pixel."""
    thumbnail: Thumbnail
    tissue_mask: Mask
    ink_mask: Mask
    tiles: TileSet
    """The tiles to process. Those with ink are already excluded."""
    notes: list[str]

    @property
    def ink_area_mm2(self) -> float:
        """The area of `ink_mask` in mm²."""
        return float(self.ink_mask.sum()) * self.thumbnail.pixel_area * (self.mpp / 1000) ** 2

    def has_ink(self, tiles: TileSet) -> Bool[np.ndarray, " tiles"]:
        """Returns whether ink covers more than `MAX_INK_FRACTION` of each of `tiles`."""
        return compute_mask_coverage(tiles, self.ink_mask, self.thumbnail) > MAX_INK_FRACTION


def tile_slide(
    slide_file: SlideFile, settings: SlideSettings, patch_size: int, region_path: Path | None = None
) -> TiledSlide:
    """Opens a slide, and divides its tissue into tiles, excluding those with ink.

    Args:
        slide_file: The slide.
        settings: The tile width, the overlap, the ink mode and any override of the resolution.
        patch_size: The size of a training patch in pixels, which determines the pyramid level.
        region_path: A mask image or an annotation file, to tile instead of the detected tissue.

    Raises:
        UnreadableImageError: If the slide or the region is unreadable, the region is empty, or the
            slide is fluorescent, too coarse, too small or of unknown resolution.
    """
    reader = open_slide(slide_file.path)
    mpp, notes = _resolve_mpp(slide_file, reader, settings, patch_size)
    level_0_tile_size = settings.tile_microns / mpp
    # Read the annotations before the thumbnail, which is slow, so that an invalid file fails fast.
    annotations = None
    if region_path is not None and region_path.suffix.lower() not in IMAGE_SUFFIXES:
        annotations = read_annotations(region_path, reader.bounds)
    thumbnail = read_thumbnail(reader, level_0_tile_size)
    _recover_readable_tiles(thumbnail, reader, level_0_tile_size, patch_size)
    _reject_fluorescence(slide_file.path, thumbnail)
    thumbnail_mpp = mpp * thumbnail.pixel_area**0.5
    segmentation = segment_tissue_and_ink(
        thumbnail.pixels, thumbnail_mpp, thumbnail.scanned_mask, detect_ink=settings.ink == "remove"
    )
    build_grid = functools.partial(
        build_tile_grid,
        reader,
        thumbnail,
        level_0_tile_size=level_0_tile_size,
        patch_size=patch_size,
        overlap=settings.overlap,
    )
    # A corrupt region may be tissue, so it is tiled too: its tiles are then reported as corrupt.
    tissue_mask = segmentation.tissue_mask | thumbnail.corrupt_mask
    scanned_mask = thumbnail.scanned_mask | thumbnail.corrupt_mask
    if region_path is None:
        tiles = build_grid(tissue_mask)
    elif annotations is None:
        region_mask = read_region_mask(region_path, thumbnail, reader.size)
        if not region_mask.any():
            raise UnreadableImageError(region_path, EMPTY_REGION_MESSAGE)
        tiles = build_grid(region_mask & scanned_mask)
    else:
        if not (annotations.class_geometries or annotations.ignored_geometry.area):
            raise UnreadableImageError(region_path, EMPTY_REGION_MESSAGE)
        tiles = _tile_annotations(
            annotations, build_grid, thumbnail, tissue_mask, level_0_tile_size
        )
        tiles = tiles.select_rows(compute_mask_coverage(tiles, scanned_mask, thumbnail) > 0)
        notes += annotations.notes
    notes += [*reader.notes, *segmentation.notes]
    tiled_slide = TiledSlide(
        reader=reader,
        mpp=mpp,
        thumbnail=thumbnail,
        tissue_mask=segmentation.tissue_mask,
        ink_mask=segmentation.ink_mask,
        tiles=tiles,
        notes=notes,
    )
    has_ink = tiled_slide.has_ink(tiles)
    if has_ink.any():
        tiled_slide.notes.append(f"Tiles excluded for ink: {has_ink.sum():,}.")
    return dataclasses.replace(tiled_slide, tiles=tiles.select_rows(~has_ink))


def _resolve_mpp(
    slide_file: SlideFile, reader: SlideReader, settings: SlideSettings, patch_size: int
) -> tuple[float, list[str]]:
    """Returns the µm per pixel from `--mpp`, the table or the metadata, and warnings about it.

    Raises:
        UnreadableImageError: If the resolution is unknown or too coarse for the model, or the slide
            is smaller than one tile.
    """
    path = slide_file.path
    notes = []
    mpp = settings.mpp or slide_file.mpp or _get_metadata_mpp(path, reader)
    if reader.metadata_mpp and is_plausible_mpp(reader.metadata_mpp[0]):
        metadata_mpp = reader.metadata_mpp[0]
        if max(metadata_mpp, mpp) > MAX_MPP_MISMATCH_RATIO * min(metadata_mpp, mpp):
            source = "--mpp" if settings.mpp else "The table's mpp"
            notes.append(
                f"{source} {mpp:g} was used, though the file's metadata says {metadata_mpp:.3g}."
            )
    level_0_tile_size = settings.tile_microns / mpp
    upscale_factor = patch_size / level_0_tile_size
    if upscale_factor > MAX_SIZE_RATIO:
        problem = (
            f"{mpp:.3g} µm per pixel is {upscale_factor:.1f} times that of the training patches"
        )
        if upscale_factor > MAX_UPSCALE_FACTOR:
            raise UnreadableImageError(
                path, f"{problem}. Check --mpp, or use a higher-resolution scan"
            )
        notes.append(f"Less reliable, since {problem}.")
    if round(level_0_tile_size) > min(reader.bounds.width, reader.bounds.height):
        raise UnreadableImageError(
            path,
            f"smaller than one tile of {level_0_tile_size:.0f} px. Check --mpp, or use "
            "`lgffn predict`",
        )
    return mpp, notes


def _get_metadata_mpp(path: Path, reader: SlideReader) -> float:
    """Returns the mean of the x and y µm per pixel in the slide's metadata.

    Raises:
        UnreadableImageError: If the values are missing, implausible or unequal.
    """
    mpp_values = reader.metadata_mpp
    if not mpp_values:
        reason = "its metadata has no µm per pixel"
    elif not all(map(is_plausible_mpp, mpp_values)):
        reason = (
            f"its metadata says {mpp_values[0]:.4g} µm per pixel, which is implausible for a "
            "microscope"
        )
    elif max(mpp_values) > MAX_MPP_MISMATCH_RATIO * min(mpp_values):
        reason = (
            f"its metadata says the pixels aren't square, {mpp_values[0]:.3g} by "
            f"{mpp_values[1]:.3g} µm"
        )
    else:
        return float(np.mean(mpp_values))
    raise UnreadableImageError(path, f"{reason}. Set the resolution with --mpp")


def _tile_annotations(
    annotations: Annotations,
    build_grid: Callable[[Mask], TileSet],
    thumbnail: Thumbnail,
    tissue_mask: Mask,
    level_0_tile_size: float,
) -> TileSet:
    """Tiles the annotated region or, if all annotations are ignored ones, the tissue outside them.

    Small or thin annotations, which the grid would miss, get extra tiles centered on them.
    """
    polygons = get_polygons(shapely.union_all(list(annotations.class_geometries.values())))

    def is_large(polygon: shapely.Polygon) -> bool:
        """Returns whether `polygon` is wider or taller than one tile."""
        return bool(_get_bounding_size(polygon).max() > level_0_tile_size)

    ignored_mask = rasterize_polygons(get_polygons(annotations.ignored_geometry), thumbnail)
    if polygons:
        grid = build_grid(rasterize_polygons(filter(is_large, polygons), thumbnail))
    else:
        grid = build_grid(tissue_mask & ~ignored_mask)
    ignored_fractions = compute_mask_coverage(grid, ignored_mask, thumbnail)
    grid = grid.select_rows(ignored_fractions < MAX_IGNORED_FRACTION)

    grid_tree = shapely.STRtree(create_box_polygons(grid.boxes))
    missed_polygons = [
        polygon
        for polygon in polygons
        if not is_large(polygon) or not grid_tree.query(polygon, "intersects").size
    ]
    centers = [np.empty((0, 2))]
    for polygon in missed_polygons:
        # Cover the polygon's bounding box with a small grid that is centered on it.
        tile_counts = np.ceil(_get_bounding_size(polygon) / level_0_tile_size)
        steps = (np.arange(count) - (count - 1) / 2 for count in tile_counts)
        offsets = level_0_tile_size * np.stack(np.meshgrid(*steps), -1).reshape(-1, 2)
        centers.append(np.add(polygon.bounds[:2], polygon.bounds[2:]) / 2 + offsets)
    extra_tiles = build_centered_tiles(np.vstack(centers), grid, thumbnail)
    areas = compute_intersection_areas(shapely.MultiPolygon(missed_polygons), extra_tiles.boxes)
    if areas.any():
        # The tiles of nearby annotations may overlap, so rescale to count no tissue twice.
        areas *= min(1, sum(polygon.area for polygon in missed_polygons) / areas.sum())
    extra_tiles = dataclasses.replace(extra_tiles, tissue_areas=areas).select_rows(areas > 0)
    tiles = grid.concatenate(extra_tiles)
    return tiles.select_rows(tiles.read_order)


def _get_bounding_size(polygon: shapely.Polygon) -> np.ndarray:
    """Returns the (width, height) of the bounding box of `polygon`."""
    return np.subtract(polygon.bounds[2:], polygon.bounds[:2])


def _reject_fluorescence(path: Path, thumbnail: Thumbnail) -> None:
    """Raises `UnreadableImageError` if the thumbnail is mostly black, with few pale pixels.

    Black alone is not enough: a brightfield scan may have a wide black border, but the rest of it
    contains background or eosin, which are pale.
    """
    subsample = np.s_[::FLUORESCENCE_SAMPLE_STRIDE, ::FLUORESCENCE_SAMPLE_STRIDE]
    pixels = thumbnail.pixels[subsample][thumbnail.scanned_mask[subsample]]
    foreground = pixels[pixels.max(1) > MAX_BLACK_INTENSITY]
    min_fraction, max_fraction = FLUORESCENCE_FOREGROUND_RANGE
    if not min_fraction * len(pixels) < len(foreground) < max_fraction * len(pixels):
        return
    pale_fraction = (foreground.min(1) > PALE_INTENSITY_THRESHOLD).mean()
    if pale_fraction < MIN_BRIGHTFIELD_PALE_FRACTION:
        raise UnreadableImageError(
            path,
            "bright on a black background, like a fluorescence scan. Only brightfield slides can "
            "be used",
        )


def _recover_readable_tiles(
    thumbnail: Thumbnail, reader: SlideReader, level_0_tile_size: float, patch_size: int
) -> None:
    """Pastes into `thumbnail` the tiles of its corrupt regions that can be read individually.

    The thumbnail marks whole chunks as corrupt. This lets segmentation classify the readable tiles
    in those chunks by their pixels.
    """
    tiles = build_tile_grid(
        reader, thumbnail, thumbnail.corrupt_mask, level_0_tile_size, patch_size, overlap=0
    )
    for (left, top, right, bottom), pixels in zip(
        tiles.thumbnail_cells.tolist(), read_tiles(reader, tiles), strict=True
    ):
        if pixels is not None and left < right and top < bottom:
            thumbnail.paste_region(
                Image.fromarray(pixels), BoundingBox(left, top, right - left, bottom - top)
            )
