"""Measures the recall, precision, CPU time and peak memory of the near-duplicate search.

    python -m tools.benchmark.duplicates DATA --images 2000

DATA contains `pcam`, `kather` and `slides`. The images are two near-duplicates of each of up to
1,000 real tiles, and beyond that of synthetic mosaics of real tissue.
"""

import argparse
import io
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from lgffn_jax.data.discovery import iter_image_paths
from lgffn_jax.imaging.blank_detection import is_blank
from lgffn_jax.imaging.decoding import RgbImage, decode_image
from lgffn_jax.system.cache import CACHE_ENV_VAR
from tools.benchmark.profiling import profile_command

BORDER_MODES = ("cropped", "black", "white", "reflected")
MAX_REAL_TILES = 1000
DUPLICATES_PER_TILE = 2
CORNER_BLOCK_SIZE = 32
MIN_OVERLAP_CORRELATION = 0.9
SEARCH_SCRIPT = """
import json, sys, time
from lgffn_jax.data.duplicates import find_duplicate_groups
paths = json.load(open(sys.argv[1]))
start_time = time.process_time()
group_ids = find_duplicate_groups(paths).tolist()
# VmHWM is this process's peak. The one that `profile_command` reports is at least the parent's.
peak_kilobytes = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(json.dumps([group_ids, time.process_time() - start_time, peak_kilobytes * 1024 / 1e9]))
"""


def create_near_duplicate(tile: RgbImage, rng: np.random.Generator, border_mode: str) -> bytes:
    """Returns a JPEG of `tile` after a random rotation, mirroring, shift, zoom and resize.

    The shift is up to 10% per axis, the zoom 0.9 to 1.15, and the resize 0.75 to 1.25. The
    `border_mode` "cropped" instead zooms in until no corner is empty.
    """
    size = len(tile)
    angle = rng.uniform(0, 360)
    zoom = rng.uniform(0.9, 1.15)
    shift = rng.uniform(-0.1, 0.1, 2)
    if border_mode == "cropped":
        rotated_extent = abs(np.cos(np.radians(angle))) + abs(np.sin(np.radians(angle)))
        zoom = rotated_extent * (1 + 2 * abs(shift).max())
    matrix = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, angle, zoom)
    matrix[:, 2] += shift * size
    has_constant_border = border_mode in ("black", "white")
    warped = cv2.warpAffine(
        tile,
        matrix,
        (size, size),
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_CONSTANT if has_constant_border else cv2.BORDER_REFLECT,
        borderValue=(255, 255, 255) if border_mode == "white" else (0, 0, 0),
    )
    image = Image.fromarray(warped[:, :: rng.choice([1, -1])])
    new_size = round(size * rng.uniform(0.75, 1.25))
    buffer = io.BytesIO()
    image.resize((new_size, new_size)).save(buffer, "JPEG", quality=int(rng.integers(50, 96)))
    return buffer.getvalue()


def write_near_duplicates(
    directory: Path,
    tiles: Iterable[RgbImage],
    duplicates_per_tile: int,
    seed: int,
    border_modes: Sequence[str] = BORDER_MODES,
) -> tuple[list[str], np.ndarray]:
    """Writes near-duplicates of each tile, and returns their paths and source tile indices."""
    rng = np.random.default_rng(seed)
    paths = []
    directory.mkdir(parents=True, exist_ok=True)
    for tile_index, tile in enumerate(tiles):
        border_mode = border_modes[tile_index % len(border_modes)]
        for duplicate_index in range(duplicates_per_tile):
            path = directory / f"{tile_index}-{duplicate_index}.jpg"
            path.write_bytes(create_near_duplicate(tile, rng, border_mode))
            paths.append(str(path))
    return paths, np.arange(len(paths)) // duplicates_per_tile


def count_pairs(*labelings: np.ndarray) -> int:
    """Counts the pairs of images that have the same label in every one of `labelings`."""
    group_sizes = np.unique(np.stack(labelings), axis=1, return_counts=True)[1]
    return int((group_sizes * (group_sizes - 1) // 2).sum())


def iter_slide_tiles(
    data_directory: Path, tile_sizes: Sequence[int] = (768, 384, 192, 96, 96)
) -> Iterator[RgbImage]:
    """Yields non-overlapping tiles of the sample slide, cycling through `tile_sizes` by row."""
    with openslide.OpenSlide(data_directory / "slides" / "CMU-1-Small-Region.svs") as slide:
        pixels = np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
    for size in itertools.cycle(tile_sizes):
        if size > len(pixels):
            return
        for left in range(0, pixels.shape[1] - size + 1, size):
            yield pixels[:size, left : left + size]
        pixels = pixels[size:]


def load_real_tiles(data_directory: Path, tile_count: int) -> dict[str, list[RgbImage]]:
    """Returns non-blank tiles by source, with as many from `pcam/test` as complete `tile_count`."""
    kather_paths = sorted(iter_image_paths(data_directory / "kather"))
    pcam_paths = sorted(iter_image_paths(data_directory / "pcam/test"))
    sources = {
        "kather": map(decode_image, kather_paths),
        "slide": iter_slide_tiles(data_directory),
        "pcam": map(decode_image, np.random.default_rng(0).permutation(pcam_paths)),
    }
    tiles_by_source = {}
    remaining_count = tile_count
    for name, source in sources.items():
        tiles = list(itertools.islice(itertools.filterfalse(is_blank, source), remaining_count))
        tiles_by_source[name] = tiles
        remaining_count -= len(tiles)
    return tiles_by_source


def iter_mosaics(data_directory: Path, mosaic_count: int, seed: int) -> Iterator[RgbImage]:
    """Yields 96 px tiles whose quadrants are rotated and stretched crops of four pcam patches.

    The mosaics reuse tissue, so they resemble each other more than real tiles do.
    """
    if not mosaic_count:
        return
    rng = np.random.default_rng(seed)
    paths = sorted(iter_image_paths(data_directory / "pcam/train"))
    patches = [decode_image(path) for path in paths]

    def sample_quadrant() -> np.ndarray:
        """Returns a 48 px crop of a random patch, randomly rotated and stretched."""
        u, v = (np.linalg.qr(rng.normal(size=(2, 2)))[0] for _ in range(2))
        linear_map = u * rng.uniform(0.7, 1.3, 2) @ v
        matrix = np.c_[linear_map, rng.uniform(32, 64, 2) - linear_map @ (24, 24)]
        patch = patches[rng.integers(len(patches))]
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(patch, matrix, (48, 48), flags=flags, borderMode=cv2.BORDER_REFLECT)

    for _ in range(mosaic_count):
        yield np.vstack([np.hstack([sample_quadrant(), sample_quadrant()]) for _ in range(2)])


def has_overlap(first_tile: RgbImage, second_tile: RgbImage) -> bool:
    """Returns whether a corner block of one unaltered tile occurs in the other.

    It uses template matching, which is independent of the search that is being measured.
    """
    if first_tile.shape != second_tile.shape:
        return False
    edges = slice(CORNER_BLOCK_SIZE), slice(-CORNER_BLOCK_SIZE, None)
    return any(
        cv2.matchTemplate(second_tile[..., 1], first_tile[y, x, 1], cv2.TM_CCOEFF_NORMED).max()
        > MIN_OVERLAP_CORRELATION
        for y, x in itertools.product(edges, edges)
    )


def merge_overlapping_tile_labels(
    group_ids: np.ndarray, tile_indices: np.ndarray, tiles: Sequence[RgbImage]
) -> np.ndarray:
    """Returns ground-truth labels: `tile_indices`, merged for grouped tiles that really overlap.

    Some of PatchCamelyon's tiles show the same tissue, so grouping them is not an error.
    """
    true_labels = tile_indices.copy()
    for group_id in np.unique(group_ids[tile_indices < len(tiles)]):
        members = [
            index for index in np.unique(tile_indices[group_ids == group_id]) if index < len(tiles)
        ]
        for first_index, second_index in itertools.combinations(members, 2):
            if has_overlap(tiles[first_index], tiles[second_index]):
                first_label = true_labels[tile_indices == first_index][0]
                second_label = true_labels[tile_indices == second_index][0]
                true_labels[true_labels == second_label] = first_label
    return true_labels


def main() -> None:
    """Runs the search in a subprocess, and prints its cost, its recall by source and precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    tile_count = args.images // DUPLICATES_PER_TILE
    tiles_by_source = load_real_tiles(args.data, min(MAX_REAL_TILES, tile_count))
    real_tiles = list(itertools.chain.from_iterable(tiles_by_source.values()))
    mosaic_count = tile_count - len(real_tiles)
    tile_counts = np.array([*map(len, tiles_by_source.values()), mosaic_count])
    image_sources = np.repeat([*tiles_by_source, "mosaics"], DUPLICATES_PER_TILE * tile_counts)
    with tempfile.TemporaryDirectory() as temp_directory:
        all_tiles = itertools.chain(real_tiles, iter_mosaics(args.data, mosaic_count, args.seed))
        paths, tile_indices = write_near_duplicates(
            Path(temp_directory, "images"), all_tiles, DUPLICATES_PER_TILE, args.seed
        )
        Path(temp_directory, "paths.json").write_text(json.dumps(paths))
        os.environ[CACHE_ENV_VAR] = temp_directory
        profile = profile_command("-c", SEARCH_SCRIPT, Path(temp_directory, "paths.json"))
    group_ids, cpu_seconds, peak_gigabytes = json.loads(profile.output.splitlines()[-1])
    group_ids = np.array(group_ids)
    true_labels = merge_overlapping_tile_labels(group_ids, tile_indices, real_tiles)
    print(
        f"{len(paths):,} images: {cpu_seconds:.1f} s of CPU, "
        f"{1000 * cpu_seconds / len(paths):.2f} ms per image, peak memory {peak_gigabytes:.2f} GB"
    )
    masks = {name: image_sources == name for name in dict.fromkeys(image_sources)}
    masks["real"] = image_sources != "mosaics"
    for name, mask in masks.items():
        detected_count = count_pairs(group_ids[mask], tile_indices[mask])
        expected_count = count_pairs(tile_indices[mask])
        print(
            f"{name}: {detected_count:,} of {expected_count:,} pairs detected, "
            f"recall {detected_count / expected_count:.1%}"
        )
    predicted_count = count_pairs(group_ids)
    correct_count = count_pairs(group_ids, true_labels)
    overlap_count = correct_count - count_pairs(group_ids, tile_indices)
    print(
        f"{predicted_count - correct_count:,} of the {predicted_count:,} grouped pairs are false "
        f"positives: precision {correct_count / predicted_count:.2%}. {overlap_count:,} of the "
        "true positives are tiles that overlap on their slide. The largest group has "
        f"{np.bincount(group_ids).max()} images."
    )


if __name__ == "__main__":
    main()
