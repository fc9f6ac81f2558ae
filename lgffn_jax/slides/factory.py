"""Selects the reader for a slide file, or reports the specific reason why none can read it."""

import contextlib
import os
from pathlib import Path

import openslide
import tifffile

from lgffn_jax.data.feature_files import is_feature_file
from lgffn_jax.data.sources.path_resolver import is_dicom_file
from lgffn_jax.imaging.decoding import (
    IMAGE_SUFFIXES,
    MAX_PATCH_PIXELS,
    SLIDE_SUFFIXES,
    UnreadableImageError,
)
from lgffn_jax.slides.reader import (
    CONVERSION_HINT,
    ColorSpace,
    DicomReader,
    ImageReader,
    OpenSlideReader,
    SlideReader,
    TruncationGuard,
)
from lgffn_jax.slides.tiff import (
    TIFF_ERRORS,
    TiffReader,
    find_mistagged_pages,
    is_rgb_page,
    is_tiff_file,
    validate_tiff_size,
)

TIFF_SUFFIXES = {".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".svs"}
OPENSLIDE_SUFFIXES = {".ndpi", ".scn", ".vms", ".vmu", ".bif", ".czi", ".svslide", ".avs", ".dcm"}
UNSUPPORTED_SLIDE_SUFFIXES = {
    *(".dzi", ".ets", ".ims", ".j2k", ".jpx", ".lsm", ".ngr", ".oib", ".oif", ".oir", ".ozx"),
    *(".szi", ".vmic", ".zvi"),
}
"""The slide and microscopy formats without a reader, other than those in `SLIDE_SUFFIXES`."""
ZARR_METADATA_NAMES = ".zgroup", ".zarray", ".zattrs", "zarr.json"


def describe_slide_directory(directory: Path) -> str | None:
    """Returns why no reader opens `directory` if it holds one slide's data, or else None."""
    has_zarr_metadata = any(os.path.isfile(directory / name) for name in ZARR_METADATA_NAMES)
    if has_zarr_metadata or directory.suffix.lower() in (".zarr", ".n5"):
        return f"there is no reader for OME-Zarr or N5 directories. {CONVERSION_HINT}"
    if os.path.isfile(directory / "Slidedat.ini"):
        return f"the data directory of a MIRAX slide, which is opened by {directory.name}.mrxs"
    return None


def open_slide(path: Path) -> SlideReader:
    """Opens a slide or a large image with the reader that suits its format.

    Raises:
        OSError: If the file can't be opened.
        UnreadableImageError: If the file is corrupt, or its format is unsupported.
    """
    if path.is_dir():
        raise UnreadableImageError(path, describe_slide_directory(path) or "a directory")
    # Raise any permission error here: OpenSlide would report it as an unknown format.
    path.open("rb").close()
    # Follow a symlink, since the other files of a multi-file slide are next to its target.
    source_path = path.resolve() if openslide.OpenSlide.detect_format(path.resolve()) else path
    vendor = openslide.OpenSlide.detect_format(source_path)
    suffix = path.suffix.lower()
    is_tiff = is_tiff_file(path)
    if not path.stat().st_size:
        raise UnreadableImageError(path, "an empty file. Download or copy it again")
    # The directories of an NDPI file follow its pixels, so OpenSlide detects only a complete one.
    if is_tiff and vendor not in ("dicom", "hamamatsu"):
        validate_tiff_size(path)
    has_vendor_suffix = suffix in SLIDE_SUFFIXES | UNSUPPORTED_SLIDE_SUFFIXES | OPENSLIDE_SUFFIXES
    is_generic_tiff = suffix in TIFF_SUFFIXES or (is_tiff and not has_vendor_suffix)
    if vendor == "generic-tiff" or (vendor is None and is_generic_tiff):
        return _open_tiff(path, is_tiled=vendor is not None)
    if vendor is not None:
        try:
            if vendor == "dicom":
                return DicomReader(source_path)
            if is_tiff and vendor != "hamamatsu":
                return _open_vendor_tiff(source_path)
            return OpenSlideReader(source_path)
        except openslide.OpenSlideError as error:
            reason = f"OpenSlide can't read this {vendor} file ({error}). {CONVERSION_HINT}"
    elif suffix in IMAGE_SUFFIXES:
        return ImageReader(path)
    elif is_dicom_file(path):
        _validate_dicom_file_meta(path)
        reason = f"a DICOM file, but not a whole-slide microscopy image. {CONVERSION_HINT}"
    elif is_feature_file(path):
        reason = (
            "a feature file, not an image. Only a multiple-instance learning (MIL) model, trained "
            "on slide-level labels, accepts feature files"
        )
    elif suffix == ".mrxs":
        reason = (
            f"a MIRAX slide needs its directory {path.resolve().stem}, with Slidedat.ini, "
            "next to it"
        )
    elif suffix in OPENSLIDE_SUFFIXES:
        reason = f"not a variant of the {suffix} format that OpenSlide reads. {CONVERSION_HINT}"
    else:
        reason = f"there is no reader for {suffix or 'such'} files. {CONVERSION_HINT}"
    raise UnreadableImageError(path, reason)


def _validate_dicom_file_meta(path: Path) -> None:
    """Raises `UnreadableImageError` if a DICOM file ends before its first data element."""
    from pydicom.filereader import read_partial

    with TruncationGuard(path) as file, contextlib.suppress(Exception):
        read_partial(file, lambda *_: True)


def _open_vendor_tiff(path: Path) -> SlideReader:
    """Opens a scanner's TIFF with OpenSlide, and corrects YCbCr levels that are tagged as RGB."""
    color_spaces = {}
    # If tifffile can't parse the file, OpenSlide still may.
    with contextlib.suppress(*TIFF_ERRORS), tifffile.TiffFile(path) as tiff_file:
        color_spaces = find_mistagged_pages(tiff_file)
    ycbcr_sizes = [size for size, space in color_spaces.items() if space != ColorSpace.RGB]
    reader = OpenSlideReader(path, ycbcr_sizes)
    # The levels of some formats are composed from pages of other sizes.
    if sum(reader.is_ycbcr_by_level) < len(color_spaces):
        actual, tagged = ("YCbCr", "RGB") if ycbcr_sizes else ("RGB", "YCbCr")
        raise UnreadableImageError(
            path,
            f"its tiles are in the {actual} color space, but its tags say {tagged}. "
            f"{CONVERSION_HINT}",
        )
    return reader


def _open_tiff(path: Path, is_tiled: bool) -> SlideReader:
    """Opens a TIFF that has no vendor-specific format with OpenSlide, Pillow or tifffile.

    OpenSlide accepts any tiled TIFF, but ignores its SubIFDs, its other pages and its XML metadata,
    so it gets only the files that have none of those, and whose color space tags are correct.
    """
    try:
        with tifffile.TiffFile(path) as tiff_file:
            page = tiff_file.pages.first
            is_simple = (
                not (tiff_file.is_ome or tiff_file.is_qpi or tiff_file.is_imagej or page.subifds)
                and len(tiff_file.series[0]) == 1
                and page.samplesperpixel <= 4
                and not find_mistagged_pages(tiff_file)
            )
            is_interleaved = page.planarconfig == tifffile.PLANARCONFIG.CONTIG
            if is_simple and is_tiled and is_interleaved and page.bitspersample == 8:
                try:
                    return OpenSlideReader(path)
                except openslide.OpenSlideError:
                    pass  # OpenSlide supports fewer compression schemes than tifffile.
            elif is_simple and len(tiff_file.pages) == 1 and path.suffix.lower() in IMAGE_SUFFIXES:
                # Pillow also supports palettes, CMYK and the Orientation tag, but it loads the
                # whole image into memory.
                needs_pillow = not is_rgb_page(page) or page.tags.valueof("Orientation", 1) != 1
                if needs_pillow or page.imagewidth * page.imagelength <= MAX_PATCH_PIXELS:
                    return ImageReader(path)
            return TiffReader(path, tiff_file)
    except TIFF_ERRORS as error:
        if path.suffix.lower() in IMAGE_SUFFIXES and "not a TIFF" in str(error):
            return ImageReader(path)
        raise UnreadableImageError(path, f"a corrupt file, or not a TIFF ({error})") from None
