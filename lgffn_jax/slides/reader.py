"""Defines the slide reader interface, and the readers for OpenSlide formats, DICOM and images.

It also detects the faults that decoders don't report: a wrong color space tag, and truncation.
"""

import collections
import contextlib
import enum
import io
import itertools
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import openslide
from PIL import Image, JpegImagePlugin

from lgffn_jax.data.sources.path_resolver import is_dicom_file
from lgffn_jax.imaging.decoding import UnreadableImageError, convert_to_rgb, open_image
from lgffn_jax.imaging.mpp import MICRONS_PER_INCH

CONVERSION_HINT = "Export it as an RGB OME-TIFF, with QuPath or the scanner's software"
MAX_IN_MEMORY_PIXELS = 12_000 * 12_000
"""The size limit of an image that must be decoded into memory all at once."""
MAX_DOWNSAMPLE_RATIO = 1.05
"""The factor by which a level may be too coarse, so that a scanner's 4.0003 counts as 4."""

SAMPLED_SEGMENT_COUNT = 3
"""The number of a level's largest tiles or strips that are tried to detect its color space."""
MAX_YCBCR_STD_RATIO = 0.5
MIN_RGB_STD_RATIO = 0.9
"""The bounds on the larger standard deviation of channels 1 and 2, relative to that of channel 0.

Stains vary green about as much as red, or more, but vary chroma far less than luma.
"""
MIN_SAMPLE_STD = 2
MAX_CHROMA_OFFSET = 64
"""The maximum distance from 128 of the mean Cb or Cr of a brightfield tile."""
YCBCR_TO_RGB_MATRIX = (
    *(1, 0, 1.402, -128 * 1.402),
    *(1, -0.344136, -0.714136, 128 * (0.344136 + 0.714136)),
    *(1, 1.772, 0, -128 * 1.772),
)
"""JPEG's affine transform. With it Pillow rounds as libjpeg does, unlike from its YCbCr mode."""

DICOM_SERIES_INSTANCE_UID_TAG = 0x0020000E
DICOM_PIXEL_DATA_HEADER_BYTES = 12
DICOM_DELIMITER_LENGTH_BYTES = 4
MAX_PIXEL_SPACING_ERROR = 0.005
"""The relative error of a ratio of `PixelSpacing` values that have three significant digits."""


class BoundingBox(NamedTuple):
    """A rectangle in pixels, with its top-left corner at (x, y)."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select this box from an image array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


class CorruptRegionError(Exception):
    """A failure to decode one region of a slide. Other regions may still be readable."""


class ColorSpace(enum.Enum):
    """The color space of the samples in a JPEG or JPEG 2000 stream."""

    RGB = enum.auto()
    """RGB, including JPEG 2000 with a component transform, which every decoder inverts."""
    YCBCR = enum.auto()
    SYCC = enum.auto()
    """YCbCr that a JPEG 2000 header reveals, so that imagecodecs converts it to RGB."""


class TruncationGuard(io.FileIO):
    """A file that raises `UnreadableImageError` on exit, if a parser needed bytes beyond its end.

    tifffile and pydicom suppress most errors of short reads, so the file itself records them.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(os.fspath(path))
        self._file_size = os.fstat(self.fileno()).st_size
        self._required_size = 0

    def require_size(self, byte_count: int) -> None:
        """Raises `ValueError` if the file has fewer than `byte_count` bytes."""
        self._required_size = max(self._required_size, byte_count)
        if byte_count > self._file_size:
            raise ValueError(f"{self.name} has fewer than {byte_count:,} bytes.")

    def read(self, size: int | None = -1, /) -> bytes:
        self.require_size(self.tell() + (size or 0))
        return super().read(size)

    def readinto(self, buffer: Any, /) -> int:
        self.require_size(self.tell() + memoryview(buffer).nbytes)
        return super().readinto(buffer)

    def __exit__(self, *exception_info: object) -> None:
        self.close()
        if self._required_size > self._file_size:
            raise UnreadableImageError(
                str(self.name),
                f"the file ends early: it has {self._file_size:,} bytes, of at least "
                f"{self._required_size:,}. Download or copy it again",
            ) from None


class SlideReader(Protocol):
    """The interface to the pixels and the resolution of a slide."""

    size: tuple[int, int]
    """The (width, height) of level 0."""
    bounds: BoundingBox
    """The scanned region at level 0. QuPath shows only this, and uses its corner as the origin."""
    level_downsamples: tuple[float, ...]
    """The downsample factor of each pyramid level, relative to level 0."""
    metadata_mpp: tuple[float, ...]
    """The µm per pixel along x and y from the file's metadata, or () if it has none."""
    notes: tuple[str, ...]

    def read_region(self, box: BoundingBox, level: int) -> Image.Image:
        """Reads `box`, in pixels of `level`, as RGBA if any of it is unscanned, or else as RGB.

        Raises:
            CorruptRegionError: If the region can't be decoded.
        """
        ...


class OpenSlideReader:
    """A thread-safe `SlideReader` for the formats that OpenSlide supports."""

    notes: tuple[str, ...] = ()

    def __init__(self, path: Path, ycbcr_sizes: Collection[tuple[int, int]] = ()) -> None:
        """Opens a slide.

        Args:
            path: The slide's primary file.
            ycbcr_sizes: The (width, height) of each image in the file that stores YCbCr, but that
                OpenSlide takes for RGB. Those that are levels are converted after decoding.
        """
        self._path = path
        self._thread_local = threading.local()
        handle = self._thread_local.handle = openslide.OpenSlide(path)
        properties = handle.properties
        self.size = handle.dimensions
        self.level_downsamples = handle.level_downsamples
        self.is_ycbcr_by_level = [size in ycbcr_sizes for size in handle.level_dimensions]
        self.bounds = BoundingBox._make(
            int(properties.get(f"openslide.bounds-{field}", default))
            for field, default in zip(BoundingBox._fields, (0, 0, *self.size), strict=True)
        )
        if properties["openslide.vendor"] == "generic-tiff":  # QuPath shows all of a sparse TIFF.
            self.bounds = BoundingBox(0, 0, *self.size)
        mpp_keys = "openslide.mpp-x", "openslide.mpp-y"
        self.metadata_mpp = tuple(float(properties[key]) for key in mpp_keys if key in properties)

    def read_region(self, box: BoundingBox, level: int) -> Image.Image:
        downsample = self.level_downsamples[level]
        level_0_origin = round(box.x * downsample), round(box.y * downsample)
        try:
            # One error makes a handle unusable for good, so each thread has its own to reopen.
            if getattr(self._thread_local, "handle", None) is None:
                self._thread_local.handle = openslide.OpenSlide(self._path)
            region = self._thread_local.handle.read_region(
                level_0_origin, level, (box.width, box.height)
            )
        except openslide.OpenSlideError as error:
            self._thread_local.handle = None
            raise CorruptRegionError(str(error)) from None
        region = drop_opaque_alpha(region)
        return convert_ycbcr_to_rgb(region) if self.is_ycbcr_by_level[level] else region


class DicomLevel(NamedTuple):
    """The geometry of one pyramid level of a DICOM series. The sizes are (width, height)."""

    size: tuple[int, int]
    frame_size: tuple[int, int]
    pixel_spacing: float
    """The mm per pixel, or 0 if the header has none."""


class DicomReader:
    """A `SlideReader` for a DICOM series, which opens each level as a separate OpenSlide slide.

    OpenSlide derives a level's downsample from its size, which is wrong if it is padded to whole
    frames, and then interpolates every read. It opens all the files of a series in a directory, so
    each level gets a temporary directory of symlinks.
    """

    notes: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        paths_by_level = collections.defaultdict(list)
        ycbcr_levels = set()
        for file_path in _list_dicom_series(path):
            try:
                level, is_ycbcr = _inspect_dicom_file(file_path)
            except UnreadableImageError as error:
                if file_path == path:
                    raise
                raise UnreadableImageError(path, f"{file_path.name}: {error.reason}") from None
            if level:
                paths_by_level[level].append(file_path)
                if is_ycbcr:
                    ycbcr_levels.add(level)
        if not paths_by_level:
            raise UnreadableImageError(
                path,
                "its DICOM series has no file with the ImageType VOLUME. Put all the files of the "
                "series in one directory",
            )
        link_directory = tempfile.mkdtemp(prefix="lgffn-dicom-")
        weakref.finalize(self, shutil.rmtree, link_directory, ignore_errors=True)
        levels = sorted(paths_by_level, key=lambda level: (-level.size[0], level.pixel_spacing))
        self._level_readers: list[OpenSlideReader] = []
        self.level_downsamples: tuple[float, ...] = ()
        for level in levels:
            level_directory = Path(tempfile.mkdtemp(dir=link_directory))
            for index, file_path in enumerate(paths_by_level[level]):
                (level_directory / f"{index}.dcm").symlink_to(file_path.resolve())
            ycbcr_sizes = [level.size] if level in ycbcr_levels else []
            try:
                self._level_readers.append(OpenSlideReader(level_directory / "0.dcm", ycbcr_sizes))
            except openslide.OpenSlideError as error:
                if level != levels[0]:
                    continue  # A finer level has the same content.
                message = str(error).replace(f"{level_directory}{os.sep}", "")
                raise openslide.OpenSlideError(message.removeprefix("Reading 0.dcm: ")) from None
            self.level_downsamples += (_compute_dicom_downsample(levels[0], level),)
        self.size = self._level_readers[0].size
        self.bounds = self._level_readers[0].bounds
        self.metadata_mpp = self._level_readers[0].metadata_mpp

    def read_region(self, box: BoundingBox, level: int) -> Image.Image:
        return self._level_readers[level].read_region(box, 0)


class ImageReader:
    """A `SlideReader` with one level, for an image that Pillow decodes into memory all at once."""

    level_downsamples: tuple[float, ...] = (1.0,)
    notes: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        size_hint = "Save it as a tiled, pyramidal TIFF"
        try:
            with open_image(path, MAX_IN_MEMORY_PIXELS, size_hint) as image:
                dpi_values = image.info.get("dpi", ())
                self._pixels = convert_to_rgb(image, path)
        except UnreadableImageError as error:
            if "truncated" not in error.reason.lower():  # Pillow has no exception type for it.
                raise
            reason = "the file ends early. Download or copy it again"
            raise UnreadableImageError(path, reason) from None
        self.metadata_mpp = tuple(MICRONS_PER_INCH / float(dpi) for dpi in dpi_values if dpi > 1)
        self.size = self._pixels.shape[1], self._pixels.shape[0]
        self.bounds = BoundingBox(0, 0, *self.size)

    def read_region(self, box: BoundingBox, level: int) -> Image.Image:
        return Image.fromarray(self._pixels[box.slices])


def drop_opaque_alpha(region: Image.Image) -> Image.Image:
    """Converts an RGBA image to RGB if it is fully opaque, or else returns it unchanged."""
    return region.convert("RGB") if np.asarray(region.getchannel("A")).min() == 255 else region


def convert_ycbcr_to_rgb(region: Image.Image) -> Image.Image:
    """Converts an RGB or RGBA `region` whose first three channels really hold Y, Cb and Cr."""
    converted = region.convert("RGB").convert("RGB", YCBCR_TO_RGB_MATRIX)
    if region.mode == "RGBA":
        converted.putalpha(region.getchannel("A"))
    return converted


def detect_color_space(segments: Iterable[bytes], is_tagged_ycbcr: bool) -> ColorSpace:
    """Detects a level's color space from its stream headers, or else its samples, or else its tag.

    Args:
        segments: The level's JPEG or JPEG 2000 tiles. The first conclusive one is used.
        is_tagged_ycbcr: Whether the container's metadata says YCbCr.
    """
    for segment in segments:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RuntimeError):
            is_jpeg = segment.startswith(b"\xff\xd8")
            detect = _detect_jpeg_color_space if is_jpeg else _detect_jpeg_2000_color_space
            if color_space := detect(segment, is_tagged_ycbcr):
                return color_space
    return ColorSpace.YCBCR if is_tagged_ycbcr else ColorSpace.RGB


def _detect_jpeg_color_space(segment: bytes, is_tagged_ycbcr: bool) -> ColorSpace | None:
    """Returns the color space of a JPEG stream, or None if it is unclear."""
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(segment))
    component_ids = bytes(component[0] for component in image.layer)
    if component_ids == b"RGB" or image.info.get("adobe_transform") == 0:
        return ColorSpace.RGB
    is_subsampled = len({component[1:3] for component in image.layer}) > 1
    if is_tagged_ycbcr or is_subsampled or {"jfif", "adobe_transform"} & image.info.keys():
        return ColorSpace.YCBCR
    image.draft("YCbCr", None)  # Decode the samples without converting them.
    return classify_color_samples(np.asarray(image))


def _detect_jpeg_2000_color_space(segment: bytes, is_tagged_ycbcr: bool) -> ColorSpace | None:
    """Returns the color space of a JPEG 2000 stream, or None if it is unclear."""
    import imagecodecs

    header = imagecodecs.jpeg2k_info(segment)
    if header["subsampling"] or header["colorspace"] == imagecodecs.JPEG2K.CLRSPC.SYCC:
        return ColorSpace.SYCC
    # A YCbCr tag may only describe the component transform, which the decoder inverts.
    default = ColorSpace.RGB if is_tagged_ycbcr and header["mct"] else None
    return classify_color_samples(imagecodecs.jpeg2k_decode(segment)) or default


def classify_color_samples(samples: np.ndarray) -> ColorSpace | None:
    """Returns whether a brightfield tile's `samples` are RGB or YCbCr, or None if it is unclear."""
    channels = samples[..., :3].reshape(-1, 3).T * (255 / np.iinfo(samples.dtype).max)
    if np.abs(channels[1:].mean(1) - 128).max() > MAX_CHROMA_OFFSET:
        return ColorSpace.RGB
    stds = channels.std(1)
    if stds[0] < MIN_SAMPLE_STD:
        return None
    std_ratio = stds[1:].max() / stds[0]
    if std_ratio < MAX_YCBCR_STD_RATIO:
        return ColorSpace.YCBCR
    return ColorSpace.RGB if std_ratio > MIN_RGB_STD_RATIO else None


def read_dicom_series_uid(path: Path) -> str | None:
    """Reads the `SeriesInstanceUID` of `path`, or returns None if it isn't DICOM or has none."""
    if not is_dicom_file(path):
        return None
    from pydicom.filereader import read_partial

    # pydicom raises many types of error on a corrupt file, which opening the slide reports.
    with contextlib.suppress(Exception), path.open("rb") as file:
        header = read_partial(file, lambda tag, *_: tag > DICOM_SERIES_INSTANCE_UID_TAG)
        return header.SeriesInstanceUID
    return None


def _list_dicom_series(path: Path) -> list[Path]:
    """Lists `path`, and then the other files of its DICOM series in its directory."""
    series_uid = read_dicom_series_uid(path)
    siblings = sorted(set(path.parent.iterdir()) - {path}) if series_uid else []
    return [path, *(other for other in siblings if read_dicom_series_uid(other) == series_uid)]


def _inspect_dicom_file(path: Path) -> tuple[DicomLevel | None, bool]:
    """Returns a file's level, if it is one, and whether OpenSlide takes its YCbCr frames for RGB.

    Raises:
        UnreadableImageError: If the file is truncated or corrupt, or OpenSlide would convert its
            RGB frames as if they were YCbCr.
    """
    import pydicom

    if not openslide.OpenSlide.detect_format(path):  # A series may include annotations or reports.
        return None, False
    with TruncationGuard(path) as file:
        try:
            header = pydicom.dcmread(file, stop_before_pixels=True)
            if "VOLUME" not in header.ImageType:
                return None, False
            level = DicomLevel(
                size=(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows),
                frame_size=(header.Columns, header.Rows),
                pixel_spacing=_get_pixel_spacing(header),
            )
            file.seek(DICOM_PIXEL_DATA_HEADER_BYTES, os.SEEK_CUR)
            if not header.file_meta.TransferSyntaxUID.is_encapsulated:
                file.require_size(file.tell() + pydicom.pixels.utils.get_expected_length(header))
                return level, False
            photometric = header.PhotometricInterpretation
            frames = _read_largest_frames(file, header)
            color_space = detect_color_space(frames, photometric.startswith("YBR"))
        except Exception as error:  # pydicom raises many types of error on a corrupt file.
            raise UnreadableImageError(path, f"a corrupt DICOM file ({error})") from None
    # OpenSlide leaves YBR_ICT and YBR_RCT to the codec, even if the stream has no such transform.
    is_converted = photometric.startswith("YBR_FULL")
    if is_converted and color_space == ColorSpace.RGB:
        raise UnreadableImageError(
            path,
            f"its frames are in the RGB color space, but its PhotometricInterpretation is "
            f"{photometric}. {CONVERSION_HINT}",
        )
    return level, color_space != ColorSpace.RGB and not is_converted


def _get_pixel_spacing(header: Any) -> float:
    """Returns the mean `PixelSpacing` in a DICOM header, or 0 if it has none."""
    try:
        pixel_measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        return sum(map(float, pixel_measures.PixelSpacing)) / 2
    except (AttributeError, IndexError, TypeError, ValueError):
        return 0


def _read_largest_frames(file: TruncationGuard, header: Any) -> list[bytes]:
    """Reads the largest compressed frames, from a `file` that is at the value of `PixelData`."""
    from pydicom import encaps

    relative_offsets = encaps.parse_basic_offsets(file)
    if header.get("ExtendedOffsetTable"):
        relative_offsets = np.frombuffer(header.ExtendedOffsetTable, "<u8").tolist()
    start = file.tell()
    offsets = [start + offset for offset in relative_offsets] or encaps.parse_fragments(file)[1]
    file.seek(offsets[-1])
    last_frame = b"".join(encaps.generate_fragments(file))
    file.require_size(file.tell() + DICOM_DELIMITER_LENGTH_BYTES)
    frames = [last_frame]
    spans = sorted(itertools.pairwise(offsets), key=lambda span: span[0] - span[1])
    for frame_start, frame_end in spans[:SAMPLED_SEGMENT_COUNT]:
        file.seek(frame_start)
        with contextlib.suppress(ValueError):  # Reading a corrupt frame's region reports it.
            frames.append(b"".join(encaps.generate_fragments(file.read(frame_end - frame_start))))
    return sorted(frames, key=len, reverse=True)


def _compute_dicom_downsample(level_0: DicomLevel, level: DicomLevel) -> float:
    """Returns the ratio of the levels' pixel spacings or, if it contradicts their sizes, of those.

    Some converters omit `PixelSpacing`, or copy it from level 0 to every level.
    """
    if level_0.pixel_spacing > 0 and level.pixel_spacing > level_0.pixel_spacing:
        ratio = level.pixel_spacing / level_0.pixel_spacing
        if math.isclose(ratio, round(ratio), rel_tol=MAX_PIXEL_SPACING_ERROR):
            ratio = round(ratio)
        padding = np.subtract(level.size, np.divide(level_0.size, ratio))
        if (np.abs(padding) <= level.frame_size).all():
            return float(ratio)
    return compute_downsample(level_0.size, *level.size)


def compute_downsample(level_0_size: tuple[int, int], width: int, height: int) -> float:
    """Returns the downsample factor of a level of `width` by `height`, as an integer if one fits.

    Halving 1,001 pixels gives 500 or 501, but the factor is still exactly 2.
    """
    level_0_width, level_0_height = level_0_size
    ratio = (level_0_width / width + level_0_height / height) / 2
    factor = round(ratio)
    if abs(level_0_width / factor - width) < 1 and abs(level_0_height / factor - height) < 1:
        return float(factor)
    return ratio


def find_level_for_downsample(reader: SlideReader, max_downsample: float) -> int:
    """Returns the coarsest level up to `max_downsample` times `MAX_DOWNSAMPLE_RATIO`, or else 0."""
    limit = MAX_DOWNSAMPLE_RATIO * max_downsample
    eligible_count = sum(downsample <= limit for downsample in reader.level_downsamples)
    return max(0, eligible_count - 1)
