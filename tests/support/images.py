"""Generates synthetic patches, and writes image files."""

import struct
import zlib

import numpy as np
from PIL import Image

from lgffn_jax.data.sources.synthetic import synthetic_patch, write_synthetic
from lgffn_jax.imaging.stain_normalization import EOSIN_VECTOR, HEMATOXYLIN_VECTOR

IMAGE_SIZE = 32
REFERENCE_STAIN_MATRIX = np.array([HEMATOXYLIN_VECTOR, EOSIN_VECTOR + 0.12])
SOURCE_STAIN_MATRIX = np.array([[0.55, 0.75, 0.37], [0.25, 0.85, 0.46]]) * [[0.7], [1.2]]


def write_patch_dataset(directory, per_class, seed=0, image_size=IMAGE_SIZE):
    """Writes two class directories of `per_class` synthetic patches, and returns `directory`."""
    write_synthetic(directory, per_class, image_size, seed)
    return directory


def make_patch(seed=1000, image_size=IMAGE_SIZE):
    """Returns a synthetic patch, which is abnormal if `seed` is odd."""
    return synthetic_patch(np.random.default_rng(seed), image_size, abnormal=seed % 2 == 1)


def save_image(path, image, **options):
    """Saves an array or a Pillow image, creating its parent directories, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(path, **options)
    return path


def make_stained_patches(stain_matrix, count=24, seed=0):
    """Returns 32 px patches that mix two stains. As in tissue, one dominates in most pixels."""
    rng = np.random.default_rng(seed)
    hematoxylin_fraction = rng.beta(0.3, 0.3, (count, 32, 32))
    total_concentration = rng.uniform(0.8, 1.8, (count, 32, 32, 1))
    stain_fractions = np.stack([hematoxylin_fraction, 1 - hematoxylin_fraction], -1)
    concentrations = stain_fractions * total_concentration
    return np.rint(256 * np.exp(-concentrations @ stain_matrix) - 1).astype(np.uint8)


def _encode_png_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def write_16_bit_png(path, pixels, header_image_size=None):
    """Writes a square RGB PNG with 16 bits per channel, which Pillow can't write.

    `header_image_size` overrides the width and height that the header declares.
    """
    image_size = header_image_size or len(pixels)
    header = struct.pack(">IIBBBBB", image_size, image_size, 16, 2, 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + _encode_png_chunk(b"IHDR", header)
        + _encode_png_chunk(b"IDAT", zlib.compress(scanlines))
        + _encode_png_chunk(b"IEND", b"")
    )
