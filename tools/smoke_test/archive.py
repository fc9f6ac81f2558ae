"""Writes a RAR archive with GasHisSDB's layout, counts and size. Its patches are synthetic."""

import io
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from lgffn_jax.data.sources.synthetic import synthetic_patch
from lgffn_jax.system.atomic_io import write_atomically
from lgffn_jax.system.console import track_progress

ImageCounts = Mapping[int, Mapping[str, int]]
"""The number of images by subset (the patch size in pixels) and class."""
ArchiveMember = tuple[str, bytes]
"""A path in the archive, and its content."""

PAPER_SUBSET = 160
NEAR_BLANK_FRACTION_BY_CLASS = {"Abnormal": 0.1, "Normal": 0.3}
NEAR_BLANK_CELL_COUNT = 2
BACKGROUND_INTENSITY = 244
CELL_SIZE = 40
TEXTURE_SIZE = 512
TEXTURES_PER_CLASS = 8
REPEATED_IMAGE_COUNT = 200
"""The number of distinct images per class in the subsets that the paper doesn't use."""
APPLE_DOUBLE_CONTENT = b"\0\5\26\7\0\2\0\0Mac OS X".ljust(176, b"\0")

RAR_SIGNATURE = b"Rar!\x1a\x07\x00"
RAR_ARCHIVE_BLOCK, RAR_FILE_BLOCK, RAR_END_BLOCK = 0x73, 0x74, 0x7B
RAR_BASE_HEADER_BYTES = 7
RAR_HOST_WINDOWS = 2
RAR_EXTRACT_VERSION = 20
RAR_METHOD_STORE = 0x30


def iter_rar_blocks(
    members: Iterable[ArchiveMember], claimed_size: int | None = None
) -> Iterator[bytes]:
    """Yields the blocks of an uncompressed RAR 4 archive, as written on Windows.

    Args:
        members: The archive's contents. A path that ends in "/" is a directory.
        claimed_size: A false extracted size, in bytes, to declare for every member.
    """

    def pack_header(block_type: int, flags: int, body: bytes) -> bytes:
        """Packs a RAR block header, prefixed with the low 16 bits of its CRC-32."""
        header = struct.pack("<BHH", block_type, flags, RAR_BASE_HEADER_BYTES + len(body)) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    yield RAR_SIGNATURE + pack_header(RAR_ARCHIVE_BLOCK, flags=0, body=bytes(6))
    for name, content in members:
        is_directory = name.endswith("/")
        flags, attributes = (0x80E0, 0x10) if is_directory else (0x8000, 0x20)
        encoded_name = name.rstrip("/").replace("/", "\\").encode()
        fields = struct.pack(
            "<IIBIIBBHI",
            len(content),
            claimed_size or len(content),
            RAR_HOST_WINDOWS,
            zlib.crc32(content),
            0,  # The modification time.
            RAR_EXTRACT_VERSION,
            RAR_METHOD_STORE,
            len(encoded_name),
            attributes,
        )
        yield pack_header(RAR_FILE_BLOCK, flags, fields + encoded_name) + content
    yield pack_header(RAR_END_BLOCK, flags=0x4000, body=b"")


def write_synthetic_archive(path: Path, image_counts: ImageCounts) -> None:
    """Writes a synthetic GasHisSDB archive with `image_counts` images to `path`."""
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        file.writelines(iter_rar_blocks(_iter_members(image_counts)))


def _iter_members(image_counts: ImageCounts) -> Iterator[ArchiveMember]:
    """Yields the archive's images and directories, and macOS metadata files."""
    rng = np.random.default_rng(0)
    textures = {
        label: np.stack(
            [
                synthetic_patch(rng, TEXTURE_SIZE, abnormal=label == "Abnormal")
                for _ in range(TEXTURES_PER_CLASS)
            ]
        )
        for label in NEAR_BLANK_FRACTION_BY_CLASS
    }
    yield "GasHisSDB/README.md", b"Synthetic patches in the layout of GasHisSDB.\n"
    yield "GasHisSDB/.DS_Store", bytes(6148)
    for subset in sorted(image_counts, key=str):
        for label, count in image_counts[subset].items():
            directory = f"GasHisSDB/{subset}/{label}/"
            pngs = _iter_pngs(rng, textures[label], subset, NEAR_BLANK_FRACTION_BY_CLASS[label])
            if subset != PAPER_SUBSET:
                pngs = itertools.cycle(itertools.islice(pngs, REPEATED_IMAGE_COUNT))
            for number in track_progress(range(1, count + 1), f"Building {directory}", count):
                filename = f"{label}-{number:05}.png"
                yield directory + filename, next(pngs)
                if number % 100 == 1:
                    yield f"{directory}._{filename}", APPLE_DOUBLE_CONTENT
                    yield f"__MACOSX/{directory}._{filename}", APPLE_DOUBLE_CONTENT
            yield directory, b""


def _iter_pngs(
    rng: np.random.Generator,
    textures: UInt8[np.ndarray, "textures size size 3"],
    image_size: int,
    near_blank_fraction: float,
) -> Iterator[bytes]:
    """Yields PNG mosaics of random crops of `textures`, which are distinct and cheap to draw."""
    # With seven bits per channel, the archive's size is close to the real one's.
    textures = textures & 0xFE
    cells = np.array(list(itertools.product(range(0, image_size, CELL_SIZE), repeat=2)))
    crop_bounds = [len(textures), TEXTURE_SIZE - CELL_SIZE, TEXTURE_SIZE - CELL_SIZE]
    while True:
        patch = np.full((image_size, image_size, 3), BACKGROUND_INTENSITY, np.uint8)
        tissue_cells = rng.permutation(cells)
        if rng.random() < near_blank_fraction:
            tissue_cells = tissue_cells[:NEAR_BLANK_CELL_COUNT]
        crops = rng.integers(crop_bounds, size=(len(tissue_cells), 3))
        for (top, left), (index, y, x) in zip(tissue_cells.tolist(), crops.tolist(), strict=True):
            crop = textures[index, y : y + CELL_SIZE, x : x + CELL_SIZE]
            patch[top : top + CELL_SIZE, left : left + CELL_SIZE] = crop
        buffer = io.BytesIO()
        Image.fromarray(patch).save(buffer, "PNG", compress_type=zlib.Z_HUFFMAN_ONLY)
        yield buffer.getvalue()
