"""Reads and validates the resolution of images in µm per pixel (MPP)."""

import re
from typing import NamedTuple

from PIL import Image, TiffImagePlugin

from lgffn_jax.imaging.decoding import RgbImage, convert_to_rgb, open_image
from lgffn_jax.system.errors import UserError

MIN_MPP, MAX_MPP = 0.06, 10.0
"""The plausible range. Other values are off by a factor of 10, or print resolutions like 72 dpi."""
MICRONS_PER_INCH = 25_400
IMAGEJ_MICRON_UNIT_PATTERN = re.compile(r"^unit=(micron|um|µm|\\u00B5m)", re.MULTILINE)
OME_PIXEL_SIZE_PATTERN = re.compile(r'PhysicalSizeX="(\d*\.?\d+)"(?![^>]*SizeXUnit="[nmc]m")')


class ImageFile(NamedTuple):
    """The path of an image, with an optional resolution."""

    path: str
    mpp: float | None = None
    """The user's value, which takes precedence over the file's metadata."""

    def read_image(self) -> tuple[RgbImage, float | None]:
        """Decodes the file, and returns its pixels and its MPP, or None if that is unknown."""
        with open_image(self.path) as image:
            mpp = self.mpp or read_image_mpp(image)
            return convert_to_rgb(image, self.path), mpp


def is_plausible_mpp(mpp: float) -> bool:
    """Returns whether `mpp` is within the range of a microscope."""
    return MIN_MPP <= mpp <= MAX_MPP


def validate_mpp(flag: str, mpp: float | None) -> None:
    """Raises a `UserError` that names `flag` if `mpp` is set and implausible."""
    if mpp is not None and not is_plausible_mpp(mpp):
        raise UserError(
            f"{flag} must be from {MIN_MPP} to {MAX_MPP:g} µm per pixel, not {mpp:g}. "
            "A scan at 20x has about 0.5."
        )


def read_image_mpp(image: Image.Image) -> float | None:
    """Reads the MPP from an image's metadata, or returns None if it is missing or implausible.

    ImageJ and OME-TIFF descriptions, which QuPath's exports use, take precedence over the DPI.
    """
    description = str(getattr(image, "tag_v2", {}).get(TiffImagePlugin.IMAGEDESCRIPTION, ""))
    pixels_per_micron = float(image.info.get("dpi", [0])[0]) / MICRONS_PER_INCH
    if IMAGEJ_MICRON_UNIT_PATTERN.search(description):
        pixels_per_micron = float(image.info.get("resolution", [0])[0])
    elif ome_match := OME_PIXEL_SIZE_PATTERN.search(description):
        pixels_per_micron = 1 / max(float(ome_match[1]), 1e-9)
    if pixels_per_micron > 0 and is_plausible_mpp(1 / pixels_per_micron):
        return 1 / pixels_per_micron
    return None
