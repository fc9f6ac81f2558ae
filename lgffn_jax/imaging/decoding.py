"""Decodes and resizes images, identically for training, evaluation and prediction."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin

from lgffn_jax.system.errors import UserError

RgbImage = UInt8[np.ndarray, "height width 3"]
ImageSize = tuple[int, int]

IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
SLIDE_SUFFIXES = {
    *(".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".czi", ".svslide", ".avs"),
    *(".qptiff", ".btf", ".tf2", ".tf8", ".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc"),
    *(".tmap", ".mds", ".mdsx", ".nd2", ".lif"),
}
MAX_PATCH_PIXELS = 4096 * 4096
MIN_16_BIT_PEAK_INTENSITY = 64
"""The minimum of a 16-bit image's brightest value, in 8-bit levels. 14-bit values reach 63."""
TIFF_SEPARATE_PLANES = 2
"""The value of the PlanarConfiguration tag for channels that are stored one after another."""
SLIDE_COMMAND_HINT = "Use `lgffn slide` for slides and fields"


class UnreadableImageError(UserError):
    """An image file that can't be used, with its `path` and the `reason`."""

    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path = str(path)
        self.reason = reason


@contextlib.contextmanager
def open_image(
    path: str | Path, max_pixels: int = MAX_PATCH_PIXELS, size_hint: str = SLIDE_COMMAND_HINT
) -> Iterator[Image.Image]:
    """Opens an image file, reading only its header.

    Args:
        path: The image file.
        max_pixels: The maximum of width x height.
        size_hint: The advice that ends the error message for a larger image.

    Raises:
        UnreadableImageError: If opening fails, or decoding within the `with` block does.
    """
    if Path(path).suffix.lower() in SLIDE_SUFFIXES:
        raise UnreadableImageError(path, f"a whole slide, not a patch. {SLIDE_COMMAND_HINT}")
    too_large_reason = f"over the limit of {max_pixels:,} pixels. {size_hint}"
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise UnreadableImageError(path, too_large_reason)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, too_large_reason) from None
    except Image.UnidentifiedImageError:
        if not os.path.getsize(path):
            raise UnreadableImageError(path, "an empty file") from None
        reason = "not an RGB or grayscale image in a supported format"
        raise UnreadableImageError(path, reason) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        # Pillow's plugins raise all of these on corrupt files.
        reason = getattr(error, "strerror", None) or f"a corrupt file ({error})"
        raise UnreadableImageError(path, reason) from None


def decode_image(path: str | Path) -> RgbImage:
    """Decodes an image file to 8-bit RGB, or raises `UnreadableImageError`."""
    with open_image(path) as image:
        return convert_to_rgb(image, path)


def convert_to_rgb(image: Image.Image, path: str | Path) -> RgbImage:
    """Converts `image` to 8-bit RGB, applying its EXIF orientation and compositing it on white.

    Raises:
        UnreadableImageError: Naming `path`, if the pixel format or TIFF layout is unsupported.
    """
    _validate_tiff_layout(image, path)
    is_16_bit = _is_16_bit(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise UnreadableImageError(
            path, "signed or 32-bit values of unknown range; save it as 8-bit RGB"
        )
    # A brightfield image is never this dark, so the values can't be using all 16 bits.
    if is_16_bit and np.asarray(image.convert("RGB")).max() < MIN_16_BIT_PEAK_INTENSITY:
        raise UnreadableImageError(
            path, "12- or 14-bit values in a 16-bit file; save it as 8-bit RGB"
        )
    return composite_on_white(image)


def composite_on_white(image: Image.Image) -> RgbImage:
    """Converts `image` to an RGB array in which transparent pixels are white, like background."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _is_16_bit(image: Image.Image) -> bool:
    """Returns whether the file has 16 bits per channel.

    Call it before decoding, which keeps only the top 8 bits of a color channel.
    """
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return isinstance(image, PngImagePlugin.PngImageFile) and ";16" in str(image.tile)


def _validate_tiff_layout(image: Image.Image, path: str | Path) -> None:
    """Rejects a TIFF that Pillow would silently read as its first page, 3 channels or noise."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return
    channel_count = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if channel_count > len(set(image.getbands()) - {"X"}):
        raise UnreadableImageError(
            path, f"{channel_count} channels, but a brightfield image has three"
        )
    if image.n_frames > 1:
        reason = f"a stack or pyramid of {image.n_frames} pages, not a single image"
        raise UnreadableImageError(path, f"{reason}. `lgffn slide` reads a pyramid if it is tiled")
    planar_configuration = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION)
    is_planar = planar_configuration == TIFF_SEPARATE_PLANES and channel_count > 1
    if is_planar and _is_16_bit(image) and image.info["compression"] == "raw":
        raise UnreadableImageError(path, "16-bit channels in separate planes; save it as 8-bit RGB")


def resize_image(patch: RgbImage, size: int) -> UInt8[np.ndarray, "size size 3"]:
    """Resizes `patch` to a square by antialiased bicubic interpolation, without cropping."""
    if patch.shape[:2] == (size, size):
        return patch
    return np.asarray(Image.fromarray(patch).resize((size, size), Image.Resampling.BICUBIC))


def sort_dimensions(width: int, height: int) -> ImageSize:
    """Returns the dimensions with the longer first, since tissue has no canonical orientation."""
    return max(width, height), min(width, height)


def compute_pixel_hash(patch: RgbImage) -> int:
    """Computes a 64-bit hash of the pixels that is invariant to flips and 90° rotations.

    It is therefore also the same in every lossless file format.
    """
    rotations = [np.rot90(patch, quarter_turns) for quarter_turns in range(4)]
    views = [*rotations, *(rotation[:, ::-1] for rotation in rotations)]
    # The first row nearly always selects one canonical view of the eight, which saves seven hashes.
    keys = [(view.shape, view[0].tobytes()) for view in views]
    min_key = min(keys)
    digests = (
        hashlib.sha256(repr(view.shape).encode() + Image.fromarray(view).tobytes()).digest()
        for view, key in zip(views, keys, strict=True)
        if key == min_key
    )
    return int.from_bytes(min(digests)[:8], signed=True)


def catch_unreadable_images[Item, Result](
    read_item: Callable[[Item], Result],
) -> Callable[[Item], Result | UnreadableImageError]:
    """Wraps `read_item` so that it returns an `UnreadableImageError` instead of raising it.

    One unreadable file is then reported among the results, and doesn't abort the job.
    """

    def read_or_return_error(item: Item) -> Result | UnreadableImageError:
        try:
            return read_item(item)
        except UnreadableImageError as error:
            return error.with_traceback(None)

    return read_or_return_error
