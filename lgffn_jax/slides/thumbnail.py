"""Reads a thumbnail of a slide's scanned region, in chunks so that memory use is bounded."""

import dataclasses
import itertools
import math

import numpy as np
from PIL import Image

from lgffn_jax.imaging.blank_detection import Mask
from lgffn_jax.imaging.decoding import RgbImage, composite_on_white
from lgffn_jax.slides.reader import (
    BoundingBox,
    CorruptRegionError,
    SlideReader,
    find_level_for_downsample,
)
from lgffn_jax.system.prefetch import map_in_threads

THUMBNAIL_PIXELS_PER_TILE = 8
"""The target width of a tile on the thumbnail."""
MIN_THUMBNAIL_SIZE = 1024
MAX_THUMBNAIL_SIZE = 4096
"""The limits on the thumbnail's longer side, in pixels."""
MAX_CHUNK_SIZE = 1024
"""The size of one read, in pixels of the level that is read."""
MIN_CHUNK_SIZE = 128
"""The size at which a corrupt chunk is no longer subdivided, in the same pixels."""


@dataclasses.dataclass
class Thumbnail:
    """A low-resolution image of a slide's scanned region."""

    bounds: BoundingBox
    """The region that the thumbnail covers, in level-0 pixels."""
    pixels: RgbImage
    scanned_mask: Mask
    """The pixels for which image data was read."""
    corrupt_mask: Mask
    """The pixels that were unreadable at the thumbnail's level and at every finer one."""

    @property
    def size(self) -> tuple[int, int]:
        """The thumbnail's (width, height)."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def pixel_area(self) -> float:
        """The area of one thumbnail pixel, in level-0 pixels."""
        return float(np.prod(np.divide(self.bounds[2:], self.size)))

    def to_thumbnail_coordinates(self, level_0_coordinates: np.ndarray, axis: int) -> np.ndarray:
        """Converts level-0 coordinates along `axis` (0 for x, 1 for y) to thumbnail pixels."""
        return (level_0_coordinates - self.bounds[axis]) * self.size[axis] / self.bounds[2 + axis]

    def paste_region(self, image: Image.Image, box: BoundingBox) -> None:
        """Resizes an RGB or RGBA `image` into `box`, in thumbnail pixels, and updates the masks."""
        resized = image.resize((box.width, box.height), Image.Resampling.BOX)
        if resized.mode == "RGB":
            self.scanned_mask[box.slices] = True
        else:
            self.scanned_mask[box.slices] = np.asarray(resized.getchannel("A")) > 127
        self.pixels[box.slices] = composite_on_white(resized)
        self.corrupt_mask[box.slices] = False


def create_blank_thumbnail(bounds: BoundingBox, level_0_tile_size: float) -> Thumbnail:
    """Creates a white, unscanned thumbnail of `bounds`, sized for tiles of `level_0_tile_size`."""
    level_0_size = max(bounds.width, bounds.height)
    thumbnail_size = _compute_thumbnail_size(level_0_size, level_0_tile_size)
    width = max(1, round(bounds.width * thumbnail_size / level_0_size))
    height = max(1, round(bounds.height * thumbnail_size / level_0_size))
    return Thumbnail(
        bounds=bounds,
        pixels=np.full((height, width, 3), 255, np.uint8),
        scanned_mask=np.zeros((height, width), bool),
        corrupt_mask=np.zeros((height, width), bool),
    )


def _compute_thumbnail_size(level_0_size: int, level_0_tile_size: float) -> float:
    """Returns the thumbnail's longer side, for a region whose longer side is `level_0_size`."""
    target_size = level_0_size * THUMBNAIL_PIXELS_PER_TILE / level_0_tile_size
    return min(max(target_size, MIN_THUMBNAIL_SIZE), MAX_THUMBNAIL_SIZE, level_0_size)


def read_thumbnail(reader: SlideReader, level_0_tile_size: float) -> Thumbnail:
    """Reads a slide's thumbnail, sized for tiles of `level_0_tile_size` level-0 pixels."""
    thumbnail = create_blank_thumbnail(reader.bounds, level_0_tile_size)
    level_0_size = max(reader.bounds.width, reader.bounds.height)
    thumbnail_size = _compute_thumbnail_size(level_0_size, level_0_tile_size)
    level = find_level_for_downsample(reader, level_0_size / thumbnail_size)
    chunk_size = max(
        1, int(MAX_CHUNK_SIZE * reader.level_downsamples[level] * thumbnail_size / level_0_size)
    )
    chunks = _split_box(BoundingBox(0, 0, *thumbnail.size), chunk_size)
    for _ in map_in_threads(
        lambda chunk: _read_chunk_into(thumbnail, reader, chunk, level), chunks, prefetch_count=4
    ):
        pass
    return thumbnail


def _split_box(box: BoundingBox, chunk_size: int) -> list[BoundingBox]:
    """Splits `box` into chunks of at most `chunk_size` by `chunk_size`, in row-major order."""
    right, bottom = box.x + box.width, box.y + box.height
    origins = itertools.product(range(box.y, bottom, chunk_size), range(box.x, right, chunk_size))
    return [
        BoundingBox(x, y, min(chunk_size, right - x), min(chunk_size, bottom - y))
        for y, x in origins
    ]


def _read_chunk_into(
    thumbnail: Thumbnail, reader: SlideReader, chunk: BoundingBox, level: int
) -> None:
    """Fills `chunk`, in thumbnail pixels, from the slide's `level`.

    A corrupt chunk is subdivided down to `MIN_CHUNK_SIZE`, and then retried at each finer level.
    What remains unreadable is marked in `corrupt_mask`.
    """
    scale = np.divide(thumbnail.bounds[2:], thumbnail.size)
    downsample = reader.level_downsamples[level]

    def to_level_coordinates(point: tuple[int, int]) -> np.ndarray:
        """Converts an (x, y) in thumbnail pixels to whole pixels of `level`."""
        level_0_point = np.array(point) * scale + thumbnail.bounds[:2]
        return np.rint(level_0_point / downsample).astype(int)

    top_left = to_level_coordinates((chunk.x, chunk.y))
    bottom_right = to_level_coordinates((chunk.x + chunk.width, chunk.y + chunk.height))
    source_box = BoundingBox(*top_left.tolist(), *np.maximum(bottom_right - top_left, 1).tolist())
    try:
        thumbnail.paste_region(reader.read_region(source_box, level), chunk)
    except CorruptRegionError:
        chunk_size = max(chunk.width, chunk.height)
        if max(source_box.width, source_box.height) > MIN_CHUNK_SIZE and chunk_size > 1:
            for subchunk in _split_box(chunk, math.ceil(chunk_size / 2)):
                _read_chunk_into(thumbnail, reader, subchunk, level)
        elif level > 0:
            _read_chunk_into(thumbnail, reader, chunk, level - 1)
        else:
            thumbnail.corrupt_mask[chunk.slices] = True
