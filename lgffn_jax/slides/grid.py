"""Builds the grid of tiles over a slide's tissue, and reads the tiles' pixels."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from lgffn_jax.imaging.decoding import RgbImage, composite_on_white
from lgffn_jax.slides.reader import (
    BoundingBox,
    CorruptRegionError,
    SlideReader,
    find_level_for_downsample,
)
from lgffn_jax.slides.thumbnail import Mask, Thumbnail
from lgffn_jax.system.prefetch import map_in_threads

MIN_TISSUE_FRACTION = 0.25
"""The fraction of a tile that must be tissue."""
READ_BLOCK_SIZE = 1024
"""The approximate size, in pixels, of the square blocks in which adjacent tiles are read."""

Intervals = tuple[np.ndarray, np.ndarray]
"""The starts and the exclusive ends of intervals along one axis, in thumbnail pixels."""


@dataclasses.dataclass(frozen=True)
class TileSet:
    """Square tiles of one size, on one pyramid level of a slide.

    `tile_size` and `origins` are whole pixels of that level, so reading needs no interpolation.
    """

    level: int
    downsample: float
    """The number of level-0 pixels per pixel of `level`."""
    tile_size: int
    origins: Int[np.ndarray, "tiles 2"]
    """The (x, y) of each tile's top-left corner."""
    thumbnail_cells: Int[np.ndarray, "tiles 4"]
    """The (left, top, right, bottom) of each tile's cell: the thumbnail pixels nearest to it."""
    tissue_areas: Float[np.ndarray, " tiles"]
    """The tissue area in each cell, in level-0 pixels. Cells are disjoint, so none counts twice."""

    def __len__(self) -> int:
        return len(self.origins)

    def select_rows(self, rows: np.ndarray) -> "TileSet":
        """Returns the tiles that `rows`, an array of indices or a boolean mask, selects."""
        return dataclasses.replace(
            self,
            origins=self.origins[rows],
            thumbnail_cells=self.thumbnail_cells[rows],
            tissue_areas=self.tissue_areas[rows],
        )

    def concatenate(self, other: "TileSet") -> "TileSet":
        """Returns these tiles followed by `other`, which must have the same level and tile size."""
        return dataclasses.replace(
            self,
            origins=np.vstack([self.origins, other.origins]),
            thumbnail_cells=np.vstack([self.thumbnail_cells, other.thumbnail_cells]),
            tissue_areas=np.append(self.tissue_areas, other.tissue_areas),
        )

    @property
    def read_order(self) -> Int[np.ndarray, " tiles"]:
        """The indices that sort the tiles by block of `READ_BLOCK_SIZE`, in row-major order."""
        return np.lexsort((self.origins // READ_BLOCK_SIZE).T)

    def compute_thumbnail_extents(self, thumbnail: Thumbnail) -> Int[np.ndarray, "tiles 4"]:
        """Returns each tile's full (left, top, right, bottom) on `thumbnail`. These may overlap."""
        left, right = _compute_tile_intervals(
            thumbnail, self.origins[:, 0], self.tile_size, self.downsample, axis=0
        )
        top, bottom = _compute_tile_intervals(
            thumbnail, self.origins[:, 1], self.tile_size, self.downsample, axis=1
        )
        return np.stack([left, top, right, bottom], 1)

    @property
    def boxes(self) -> Int[np.ndarray, "tiles 4"]:
        """The (x, y, width, height) of each tile, in level-0 pixels."""
        top_left = np.rint(self.origins * self.downsample)
        bottom_right = np.rint((self.origins + self.tile_size) * self.downsample)
        return np.hstack([top_left, bottom_right - top_left]).astype(int)


def build_tile_grid(
    reader: SlideReader,
    thumbnail: Thumbnail,
    mask: Mask,
    level_0_tile_size: float,
    patch_size: int,
    overlap: float,
) -> TileSet:
    """Builds a regular grid, and returns its tiles with `MIN_TISSUE_FRACTION` or more in `mask`.

    The tiles are in read order, on the coarsest level that has the training patches' resolution.

    Args:
        reader: The slide.
        thumbnail: The slide's thumbnail.
        mask: The region to tile, at the thumbnail's size.
        level_0_tile_size: The size of a tile in level-0 pixels.
        patch_size: The size of a training patch in pixels.
        overlap: The overlap of adjacent tiles, as a fraction of the tile size.
    """
    level = find_level_for_downsample(reader, level_0_tile_size / patch_size)
    downsample = reader.level_downsamples[level]
    tile_size = round(level_0_tile_size / downsample)
    stride = max(1, round(tile_size * (1 - overlap)))
    starts_by_axis, tile_intervals, cell_intervals = [], [], []
    for axis in (0, 1):
        scanned_start = int(np.ceil(reader.bounds[axis] / downsample))
        scanned_end = int((reader.bounds[axis] + reader.bounds[2 + axis]) / downsample)
        starts = _compute_tile_starts(scanned_start, scanned_end - tile_size, stride)
        # Adjacent cells meet halfway between the centers of their tiles.
        cell_edges = np.concatenate(
            [starts[:1], (starts[:-1] + starts[1:] + tile_size) / 2, starts[-1:] + tile_size]
        )
        level_0_edges = np.rint(cell_edges * downsample)  # Rounded as `TileSet.boxes` is.
        thumbnail_edges = _round_to_thumbnail_pixels(thumbnail, level_0_edges, axis)
        starts_by_axis.append(starts)
        tile_intervals.append(
            _compute_tile_intervals(thumbnail, starts, tile_size, downsample, axis)
        )
        cell_intervals.append((thumbnail_edges[:-1], thumbnail_edges[1:]))

    widths, heights = (end - start for start, end in tile_intervals)
    rows, columns = np.nonzero(
        _count_mask_pixels(mask, *tile_intervals) >= MIN_TISSUE_FRACTION * np.outer(heights, widths)
    )
    x_starts, y_starts = starts_by_axis
    (left, right), (top, bottom) = cell_intervals
    cell_pixel_counts = _count_mask_pixels(mask, *cell_intervals)
    tiles = TileSet(
        level=level,
        downsample=downsample,
        tile_size=tile_size,
        origins=np.stack([x_starts[columns], y_starts[rows]], 1),
        thumbnail_cells=np.stack([left[columns], top[rows], right[columns], bottom[rows]], 1),
        tissue_areas=cell_pixel_counts[rows, columns] * thumbnail.pixel_area,
    )
    return tiles.select_rows(tiles.read_order)


def build_centered_tiles(
    centers: Float[np.ndarray, "tiles 2"], grid: TileSet, thumbnail: Thumbnail
) -> TileSet:
    """Builds tiles of `grid`'s level and size around the level-0 points `centers`.

    Tiles are shifted to stay within the scanned region, and identical ones are merged. Their
    `tissue_areas` are 0.
    """
    scanned_origin = np.array(thumbnail.bounds[:2])
    scanned_size = np.array(thumbnail.bounds[2:])
    min_origin = np.ceil(scanned_origin / grid.downsample)
    max_origin = np.floor((scanned_origin + scanned_size) / grid.downsample) - grid.tile_size
    origins = np.rint(centers.reshape(-1, 2) / grid.downsample - grid.tile_size / 2)
    origins = np.unique(origins.clip(min_origin, max_origin).astype(int), axis=0)
    tiles = dataclasses.replace(grid, origins=origins, tissue_areas=np.zeros(len(origins)))
    return dataclasses.replace(tiles, thumbnail_cells=tiles.compute_thumbnail_extents(thumbnail))


def compute_mask_coverage(
    tiles: TileSet, mask: Mask, thumbnail: Thumbnail
) -> Float[np.ndarray, " tiles"]:
    """Returns the fraction of each tile that `mask`, at the thumbnail's size, covers."""
    if not mask.any():
        return np.zeros(len(tiles))
    extents = tiles.compute_thumbnail_extents(thumbnail).tolist()
    return np.array([mask[top:bottom, left:right].mean() for left, top, right, bottom in extents])


def _round_to_thumbnail_pixels(
    thumbnail: Thumbnail, level_0_coordinates: np.ndarray, axis: int
) -> np.ndarray:
    """Converts level-0 coordinates along `axis` to whole thumbnail pixels, clipped to its size."""
    coordinates = thumbnail.to_thumbnail_coordinates(level_0_coordinates, axis)
    return np.rint(coordinates).astype(int).clip(0, thumbnail.size[axis])


def _compute_tile_intervals(
    thumbnail: Thumbnail, starts: np.ndarray, tile_size: int, downsample: float, axis: int
) -> Intervals:
    """Returns the tiles' intervals along `axis` of the thumbnail, each at least one pixel long."""
    thumbnail_starts = _round_to_thumbnail_pixels(thumbnail, starts * downsample, axis)
    thumbnail_ends = _round_to_thumbnail_pixels(thumbnail, (starts + tile_size) * downsample, axis)
    thumbnail_starts = np.minimum(thumbnail_starts, thumbnail.size[axis] - 1)
    return thumbnail_starts, np.maximum(thumbnail_ends, thumbnail_starts + 1)


def _compute_tile_starts(min_start: int, max_start: int, stride: int) -> Int[np.ndarray, " tiles"]:
    """Returns the start coordinates of the tiles along one axis, `stride` apart.

    A remaining margin wider than `stride / 4` gets an extra tile at `max_start`, on the edge.
    """
    starts = np.arange(min_start, max_start + 1, stride)
    if len(starts) and max_start - starts[-1] > stride / 4:
        return np.append(starts, max_start)
    return starts


def _count_mask_pixels(
    mask: Mask, x_intervals: Intervals, y_intervals: Intervals
) -> Int[np.ndarray, "rows columns"]:
    """Counts the True pixels of `mask` in each rectangle of a grid."""
    left, right = x_intervals
    counts = np.zeros((len(y_intervals[0]), len(left)), int)
    for row, (top, bottom) in enumerate(zip(*y_intervals, strict=True)):
        cumulative_counts = np.append(0, mask[top:bottom].sum(0).cumsum())
        counts[row] = cumulative_counts[right] - cumulative_counts[left]
    return counts


def read_tiles(reader: SlideReader, tiles: TileSet) -> Iterator[RgbImage | None]:
    """Yields each tile's pixels in order, or None if it is corrupt. Threads prefetch the tiles."""
    tile_size = tiles.tile_size

    def read_block(origins: Int[np.ndarray, "tiles 2"]) -> list[RgbImage | None]:
        """Reads adjacent tiles as one region or, if that region is corrupt, one at a time."""
        top_left = origins.min(0)
        bottom_right = origins.max(0) + tile_size
        box = BoundingBox(*top_left.tolist(), *(bottom_right - top_left).tolist())
        try:
            pixels = composite_on_white(reader.read_region(box, tiles.level))
        except CorruptRegionError:
            if len(origins) == 1:
                return [None]
            return [read_block(origin[None])[0] for origin in origins]
        offsets = (origins - top_left).tolist()
        return [pixels[y : y + tile_size, x : x + tile_size] for x, y in offsets]

    block_starts = np.flatnonzero(np.diff(tiles.origins // READ_BLOCK_SIZE, axis=0).any(1)) + 1
    origins_by_block = np.split(tiles.origins, block_starts) if len(tiles) else []
    for block_images in map_in_threads(read_block, origins_by_block, prefetch_count=2):
        yield from block_images
