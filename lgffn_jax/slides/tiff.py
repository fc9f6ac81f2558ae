"""Reads the TIFFs that OpenSlide misreads or rejects: OME-TIFF, QPTIFF and large striped files.

The resolution and the channel order come from the TIFF tags and the OME-XML metadata.
It also checks the TIFFs that other readers get, for truncation and for wrong color space tags.
"""

import contextlib
import functools
import itertools
import logging
import math
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import tifffile
from defusedxml import ElementTree
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from lgffn_jax.imaging.decoding import UnreadableImageError
from lgffn_jax.slides.reader import (
    CONVERSION_HINT,
    MAX_IN_MEMORY_PIXELS,
    SAMPLED_SEGMENT_COUNT,
    BoundingBox,
    ColorSpace,
    CorruptRegionError,
    TruncationGuard,
    compute_downsample,
    convert_ycbcr_to_rgb,
    detect_color_space,
    drop_opaque_alpha,
)

TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
UNBOUNDED_FILE_SIZE = 1 << 62
TIFF_ERRORS = ValueError, RuntimeError, IndexError, KeyError, TypeError, struct.error
"""The exceptions that tifffile and its codecs raise on a corrupt file."""
MICRONS_PER_UNIT = {
    "nm": 1e-3,
    "µm": 1,
    "μm": 1,
    "um": 1,
    "micron": 1,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}
"""The length of each unit that OME-XML or ImageJ metadata may name."""
MICRONS_PER_TIFF_UNIT = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}
"""The length of each value of the ResolutionUnit tag: inch, cm, mm and µm."""
FLUOROPHORE_PATTERN = re.compile(
    r"fluor|dapi|hoechst|fitc|tritc|alexa|opal|\bcy\d|gfp", re.IGNORECASE
)
OME_COLOR_NAMES = {0xFF0000: "red", 0x00FF00: "green", 0x0000FF: "blue"}
JPEG_COMPRESSION_CODES = {6, 7, 33007, 34892}
JPEG_2000_COMPRESSION_CODES = {33003, 33004, 33005, 34712}
STRIP_CACHE_ROWS = 3072
"""The number of decoded pixel rows cached for a striped page.

It exceeds the height of a row of adjacent reads, so each strip is decoded only once.
"""
TILE_CACHE_PIXELS = 16 << 20
"""The number of decoded pixels cached for a tiled page."""
MAX_ASSOCIATED_IMAGE_PIXELS = 4096 * 4096
"""The size up to which a file's other images count as labels and previews, rather than scans."""
MAX_14_BIT_VALUE = (1 << 14) - 1
BIT_DEPTH_SAMPLE_SIZE = 512
"""The size, in pixels, of the region that is sampled to detect 12- or 14-bit values."""

# A file's errors are reported as `UnreadableImageError`, so tifffile needn't log them too.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def _find_ome_pixels_element(tiff_file: tifffile.TiffFile, page: Any) -> Element:
    """Returns the first OME-XML `Pixels` element with the size of `page`, or an empty element."""
    try:
        root = ElementTree.fromstring(tiff_file.ome_metadata or "<OME/>")
    except ParseError:
        return Element("none")
    page_size = str(page.imagewidth), str(page.imagelength)
    for element in root.iterfind(".//{*}Pixels"):
        if (element.get("SizeX"), element.get("SizeY")) == page_size:
            return element
    return Element("none")


def read_tiff_mpp(tiff_file: tifffile.TiffFile, page: Any) -> tuple[float, ...]:
    """Reads the µm per pixel of `page` along x and y, or returns () if the file has none.

    The OME-XML takes precedence, since converters leave a print resolution in the TIFF tags.
    """
    pixels_element = _find_ome_pixels_element(tiff_file, page)
    ome_mpp = []
    for attribute in ("PhysicalSizeX", "PhysicalSizeY"):
        unit = pixels_element.get(f"{attribute}Unit", "µm")
        if attribute in pixels_element.attrib and unit in MICRONS_PER_UNIT:
            ome_mpp.append(float(pixels_element.attrib[attribute]) * MICRONS_PER_UNIT[unit])
    if ome_mpp:
        return tuple(ome_mpp)
    imagej_unit = (tiff_file.imagej_metadata or {}).get("unit", "").replace("\\u00B5", "µ")
    microns_per_unit = MICRONS_PER_UNIT.get(imagej_unit) or MICRONS_PER_TIFF_UNIT.get(
        page.resolutionunit
    )
    if not microns_per_unit or "XResolution" not in page.tags:
        return ()
    return tuple(
        microns_per_unit / pixels_per_unit for pixels_per_unit in page.resolution if pixels_per_unit
    )


def is_fluorescence(tiff_file: tifffile.TiffFile, page: Any) -> bool:
    """Returns whether an image whose channels are grayscale pages is a fluorescence scan.

    Any such QPTIFF is, since that format stores a brightfield scan in one RGB page.
    """
    return tiff_file.is_qpi or any(
        "Fluor" in channel.attrib or any(map(FLUOROPHORE_PATTERN.search, channel.attrib.values()))
        for channel in _find_ome_pixels_element(tiff_file, page).iterfind("{*}Channel")
    )


def find_rgb_page_order(tiff_file: tifffile.TiffFile, page: Any) -> list[int]:
    """Returns the indices of the red, green and blue pages, from OME channel names or colors."""
    channels = _find_ome_pixels_element(tiff_file, page).findall("{*}Channel")
    rgb_names = list(OME_COLOR_NAMES.values())
    channel_names = [channel.get("Name", "").casefold() for channel in channels]
    # An OME color is a signed 32-bit RGBA value.
    rgb_values = [int(channel.get("Color", 0)) >> 8 & 0xFFFFFF for channel in channels]
    color_names = [OME_COLOR_NAMES.get(rgb_value, "") for rgb_value in rgb_values]
    for names in (channel_names, color_names):
        if sorted(names) == sorted(rgb_names):
            return [names.index(name) for name in rgb_names]
    return [0, 1, 2]


def is_rgb_page(page: Any) -> bool:
    """Returns whether a TIFF page stores color, as RGB or YCbCr."""
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)


def is_tiff_file(path: Path) -> bool:
    """Returns whether `path` is a readable file that starts with a TIFF signature."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(4) in TIFF_SIGNATURES
    return False


def _iter_pages(pages: Any) -> Iterator[Any]:
    """Yields each of `pages`, followed by its SubIFDs."""
    for page in pages:
        yield page
        if page.subifds:
            yield from page.pages


def validate_tiff_size(path: Path) -> None:
    """Raises `UnreadableImageError` if the TIFF at `path` refers to bytes beyond its end."""
    # Given the true size, tifffile would skip whatever lies beyond it. Readers report other errors.
    with (
        TruncationGuard(path) as file,
        contextlib.suppress(OSError, *TIFF_ERRORS),
        tifffile.TiffFile(
            file, size=UNBOUNDED_FILE_SIZE, is_lsm=False, is_scanimage=False
        ) as tiff_file,
    ):
        for page in _iter_pages(tiff_file.pages):
            ends = (
                offset + byte_count
                for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=False)
                if byte_count
            )
            # tifffile extends a strip that has no byte count to the end of the file.
            file.require_size(max((end for end in ends if end != UNBOUNDED_FILE_SIZE), default=0))


def _detect_page_color_space(page: Any) -> ColorSpace | None:
    """Returns the color space of a color page's JPEG or JPEG 2000 streams, or else None."""
    is_interleaved_color = is_rgb_page(page) and page.shaped[-1] == 3
    if not is_interleaved_color or page.compression not in (
        JPEG_COMPRESSION_CODES | JPEG_2000_COMPRESSION_CODES
    ):
        return None

    def read_segment(index: int) -> bytes:
        """Reads one tile or strip, preceded by the JPEG tables that the page's segments share."""
        page.parent.filehandle.seek(page.dataoffsets[index])
        return (page.jpegtables or b"") + page.parent.filehandle.read(page.databytecounts[index])

    # The largest segments have the most tissue.
    indices = np.argsort(page.databytecounts[: len(page.dataoffsets)])[::-1][:SAMPLED_SEGMENT_COUNT]
    is_tagged_ycbcr = (
        page.photometric == PHOTOMETRIC.YCBCR or page.compression == COMPRESSION.APERIO_JP2000_YCBC
    )
    return detect_color_space(map(read_segment, indices), is_tagged_ycbcr)


def find_mistagged_pages(tiff_file: tifffile.TiffFile) -> dict[tuple[int, int], ColorSpace]:
    """Finds the pages that OpenSlide and libtiff, which trust the tags, decode to wrong colors.

    Args:
        tiff_file: An open file. Its striped pages after the first are previews, and are ignored.

    Returns:
        The true color space of each such page, by its (width, height).
    """
    color_spaces = {}
    for index, page in enumerate(tiff_file.pages):
        keyframe: Any = page.keyframe
        if index and not keyframe.is_tiled:
            continue
        color_space = _detect_page_color_space(keyframe)
        if keyframe.compression in JPEG_COMPRESSION_CODES:
            is_converted = keyframe.photometric == PHOTOMETRIC.YCBCR
        else:
            is_converted = keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC
        if color_space and is_converted == (color_space == ColorSpace.RGB):
            color_spaces[keyframe.imagewidth, keyframe.imagelength] = color_space
    return color_spaces


def _is_decoded_as_ycbcr(page: Any) -> bool:
    """Returns whether tifffile decodes `page` to YCbCr, rather than to RGB."""
    is_tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    if page.compression in JPEG_COMPRESSION_CODES and (is_tagged_ycbcr or page.is_jfif):
        return False
    color_space = _detect_page_color_space(page)
    return color_space == ColorSpace.YCBCR if color_space else is_tagged_ycbcr


class TiffPageReader:
    """A reader of one TIFF page that decodes only the segments (tiles or strips) that it needs."""

    def __init__(self, page: Any) -> None:
        self._keyframe = keyframe = page.keyframe
        self._path = path = page.parent.filehandle.path
        self._data_offset = page.dataoffsets[0]
        self._file_dtype = np.dtype(keyframe.dtype).newbyteorder(page.parent.byteorder)
        self._is_raw = keyframe.is_final
        segment_width = keyframe.tilewidth or keyframe.imagewidth
        segment_height = keyframe.tilelength or keyframe.rowsperstrip
        self._segment_shape = segment_height, segment_width
        self.segment_pixel_count = 0 if self._is_raw else segment_width * segment_height
        # Adjacent reads share their strips, so a second thread would only decode them again.
        self._decode_lock = contextlib.nullcontext() if keyframe.is_tiled else threading.Lock()
        cache_pixels = TILE_CACHE_PIXELS if keyframe.is_tiled else STRIP_CACHE_ROWS * segment_width
        plane_count = keyframe.shaped[0]
        cache_size = plane_count * max(2, cache_pixels // (segment_width * segment_height))
        decode = keyframe.decode
        offsets = page.dataoffsets
        byte_counts = page.databytecounts
        jpeg_options = {"jpegtables": page.jpegtables, "jpegheader": keyframe.jpegheader}

        @functools.lru_cache(cache_size)
        def read_segment(index: int) -> np.ndarray | None:
            """Reads and decodes one segment, or returns None if the file doesn't store it."""
            if not byte_counts[index]:
                return None
            encoded = np.fromfile(path, np.uint8, byte_counts[index], offset=offsets[index])
            return decode(encoded.tobytes(), index, **jpeg_options)[0][0]

        self._read_segment = read_segment

    def read_samples(self, box: BoundingBox) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (height, width, samples) array of `box`, and a mask of the stored pixels."""
        page_shape = self._keyframe.shaped
        plane_count, _, height, width, sample_count = page_shape
        samples = np.zeros((box.height, box.width, plane_count, sample_count), self._keyframe.dtype)
        stored_mask = np.zeros(samples.shape[:2], bool)

        def paste_segment(segment: np.ndarray, plane: int, x: int, y: int) -> None:
            """Copies into `samples` what `box` covers of a segment whose origin is (x, y)."""
            left, top = max(x, box.x), max(y, box.y)
            right = min(x + segment.shape[1], box.x + box.width, width)
            bottom = min(y + segment.shape[0], box.y + box.height, height)
            target = np.s_[top - box.y : bottom - box.y, left - box.x : right - box.x]
            samples[(*target, plane)] = segment[top - y : bottom - y, left - x : right - x]
            stored_mask[target] = True

        if self._is_raw:
            # An uncompressed page is often one strip, so it is memory-mapped instead. Each read
            # creates a new mapping, so that its memory is released afterward.
            planes = np.memmap(self._path, self._file_dtype, "r", self._data_offset, page_shape)
            for plane, plane_samples in enumerate(planes):
                paste_segment(plane_samples[0], plane, 0, 0)
        else:
            segment_height, segment_width = self._segment_shape
            row_count = math.ceil(height / segment_height)
            column_count = math.ceil(width / segment_width)
            end_row = min(row_count, math.ceil((box.y + box.height) / segment_height))
            end_column = min(column_count, math.ceil((box.x + box.width) / segment_width))
            with self._decode_lock:
                for plane, row, column in itertools.product(
                    range(plane_count),
                    range(box.y // segment_height, end_row),
                    range(box.x // segment_width, end_column),
                ):
                    segment = self._read_segment((plane * row_count + row) * column_count + column)
                    if segment is not None:
                        paste_segment(segment, plane, column * segment_width, row * segment_height)
        return samples.reshape(box.height, box.width, -1), stored_mask


class TiffReader:
    """A `SlideReader` for the largest image series of a TIFF file, based on tifffile."""

    def __init__(self, path: Path, tiff_file: tifffile.TiffFile) -> None:
        series, *smaller_series = sorted(tiff_file.series, key=_count_pixels, reverse=True)
        keyframe = series.keyframe
        if reason := _find_unsupported_reason(tiff_file, series):
            raise UnreadableImageError(path, reason)
        self.size = keyframe.imagewidth, keyframe.imagelength
        self.bounds = BoundingBox(0, 0, *self.size)
        self.metadata_mpp = read_tiff_mpp(tiff_file, keyframe)
        self.level_downsamples = tuple(
            compute_downsample(self.size, level.keyframe.imagewidth, level.keyframe.imagelength)
            for level in series.levels
        )
        unused_scan_count = sum(
            _count_pixels(candidate) > MAX_ASSOCIATED_IMAGE_PIXELS or candidate.is_pyramidal
            for candidate in smaller_series
        )
        self.notes: tuple[str, ...] = ()
        if unused_scan_count:
            self.notes = (
                f"Only the largest of the file's {unused_scan_count + 1} images was used.",
            )
        page_order = find_rgb_page_order(tiff_file, keyframe) if len(series) == 3 else [0]
        self._pages_by_level = [
            [TiffPageReader(level[page_index]) for page_index in page_order]
            for level in series.levels
        ]
        if self._pages_by_level[0][0].segment_pixel_count > MAX_IN_MEMORY_PIXELS:
            raise UnreadableImageError(
                path,
                f"compressed in strips of over {MAX_IN_MEMORY_PIXELS:,} pixels. Save it as a "
                "tiled TIFF",
            )
        self._is_ycbcr_by_level = [_is_decoded_as_ycbcr(level.keyframe) for level in series.levels]
        if keyframe.dtype == np.uint16:
            max_value = self._sample_max_value(series.levels[-1].keyframe)
            if 0 < max_value <= MAX_14_BIT_VALUE:
                raise UnreadableImageError(
                    path, f"12- or 14-bit values in a 16-bit file. {CONVERSION_HINT}"
                )

    def _sample_max_value(self, coarsest_page: Any) -> int:
        """Returns the maximum value in a region that starts at the center of the coarsest level.

        A brightfield scan is never dark throughout such a region, so this reveals the bit depth.
        """
        box = BoundingBox(
            x=coarsest_page.imagewidth // 2,
            y=coarsest_page.imagelength // 2,
            width=BIT_DEPTH_SAMPLE_SIZE,
            height=BIT_DEPTH_SAMPLE_SIZE,
        )
        return max(page.read_samples(box)[0].max() for page in self._pages_by_level[-1])

    def read_region(self, box: BoundingBox, level: int) -> Image.Image:
        try:
            page_samples, stored_masks = zip(
                *(page.read_samples(box) for page in self._pages_by_level[level]), strict=True
            )
        except TIFF_ERRORS as error:
            raise CorruptRegionError(str(error)) from None
        pixels = page_samples[0] if len(page_samples) == 1 else np.dstack(page_samples)
        if pixels.dtype == np.uint16:
            pixels = (pixels >> 8).astype(np.uint8)
        if pixels.shape[2] == 1:
            region = Image.fromarray(pixels[..., 0]).convert("RGB")
        else:
            region = Image.fromarray(pixels)
        if self._is_ycbcr_by_level[level]:
            region = convert_ycbcr_to_rgb(region)
        if not stored_masks[0].all():
            region = region.convert("RGBA")
            region.paste(0, mask=Image.fromarray(~stored_masks[0]))
        return drop_opaque_alpha(region) if region.mode == "RGBA" else region


def _count_pixels(series: Any) -> int:
    """Returns the width times the height of a TIFF series at level 0."""
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _find_unsupported_reason(tiff_file: tifffile.TiffFile, series: Any) -> str | None:
    """Returns why `series` is not a decodable brightfield image, or None if it is one."""
    keyframe = series.keyframe
    axis_sizes = series.sizes
    channel_count = len(series) * keyframe.samplesperpixel
    if any(page is None for page in series):
        return "some of its planes are missing, or in other files that aren't in its directory"
    if (
        axis_sizes.get("depth", 1) > 1
        or axis_sizes.get("time", 1) > 1
        or (len(series) > 1 and is_rgb_page(keyframe))
    ):
        return f"a stack of {len(series)} planes. Export the one that is in focus"
    is_color = is_rgb_page(keyframe) and channel_count in (3, 4)
    is_gray = keyframe.photometric == PHOTOMETRIC.MINISBLACK and channel_count in (1, 3)
    if not is_color and (channel_count not in (1, 3) or is_fluorescence(tiff_file, keyframe)):
        return (
            f"a fluorescence scan, with {channel_count} channels. Only brightfield slides can be "
            "used"
        )
    if (
        not (is_color or is_gray)
        or keyframe.bitspersample not in (8, 16)
        or keyframe.dtype.kind != "u"
    ):
        return f"its values aren't 8- or 16-bit RGB. {CONVERSION_HINT}"
    if keyframe.compression not in tifffile.TIFF.DECOMPRESSORS:
        compression_name = getattr(keyframe.compression, "name", keyframe.compression)
        return f"there is no decoder for its compression, {compression_name}. {CONVERSION_HINT}"
    return None
