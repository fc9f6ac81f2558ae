"""Times `tiles`, and `slide` and `embed` relative to `predict`, on synthetic pyramidal slides.

    python -m tools.benchmark.slide [MODEL]

The slides are at 0.5 µm per pixel. MODEL must record its scale in microns. Without MODEL, only
`tiles` is timed.
"""

import argparse
import io
import itertools
import json
import math
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image

from lgffn_jax.artifacts.metadata import find_model_directory, load_metadata
from lgffn_jax.data.feature_files import open_feature_file
from lgffn_jax.data.sources.synthetic import synthetic_patch
from lgffn_jax.imaging.decoding import resize_image
from lgffn_jax.inference.slide_features import read_summary_row
from tools.benchmark.profiling import CommandProfile, profile_cli

MPP = 0.5
TIFF_TILE_SIZE = 256
DOWNSAMPLES = (1, 4, 16)
BLOCK_SIZE = TIFF_TILE_SIZE * DOWNSAMPLES[-1]
BACKGROUND_INTENSITY = 243
PATCH_COUNT = 3000
COMMANDS = ("tiles", "slide", "embed")
TISSUE_STRIDE_BY_SLIDE_SIZE = {100_000: 4, 20_000: 2}
"""The stride of the tissue blocks, in blocks, for each slide size in pixels."""
THROUGHPUT_PATTERN = re.compile(r"at ([\d,.]+) per second")
"""The throughput in `predict`'s last log line."""


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def write_slide(path: Path, slide_size: int, tissue_stride: int, texture: np.ndarray) -> None:
    """Writes a square pyramidal TIFF. Tissue fills whole blocks, so a level has 2 unique tiles."""
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in DOWNSAMPLES:
            level_size = slide_size // downsample
            level_texture = resize_image(texture, TIFF_TILE_SIZE // downsample)
            tissue_tile = _encode_jpeg(np.tile(level_texture, (downsample, downsample, 1)))
            background_tile = _encode_jpeg(
                np.full((TIFF_TILE_SIZE, TIFF_TILE_SIZE, 3), BACKGROUND_INTENSITY, np.uint8)
            )
            block_indices = [
                tile_index * TIFF_TILE_SIZE * downsample // BLOCK_SIZE
                for tile_index in range(math.ceil(level_size / TIFF_TILE_SIZE))
            ]
            is_tissue = [index % tissue_stride == tissue_stride // 2 for index in block_indices]
            writer.write(
                (
                    tissue_tile if is_tissue_row and is_tissue_column else background_tile
                    for is_tissue_row, is_tissue_column in itertools.product(is_tissue, is_tissue)
                ),
                shape=(level_size, level_size, 3),
                dtype=np.uint8,
                tile=(TIFF_TILE_SIZE, TIFF_TILE_SIZE),
                compression="jpeg",
                photometric="ycbcr",
                subfiletype=int(downsample > 1),
                resolution=(1e4 / MPP / downsample,) * 2,
                resolutionunit="CENTIMETER",
            )


def _read_throughput(
    output_directory: Path, slide_path: Path, profile: CommandProfile
) -> tuple[float, str]:
    """Returns the tiles per second that a command recorded, and a description of its cost."""
    feature_path = output_directory / f"{slide_path.name}.h5"
    if feature_path.exists():
        row = read_summary_row(open_feature_file(feature_path)) or {}
    else:
        row = json.loads((output_directory / slide_path.name / "slide.json").read_bytes())["row"]
    throughput = row["tiles"] / row["seconds"]
    description = (
        f"{row['tiles']:,} tiles, {throughput:.0f} tiles/s from opening the slide to the last "
        f"file; {profile.wall_seconds:.0f} s and {profile.peak_memory_gigabytes:.2f} GB in total"
    )
    return throughput, description


def benchmark_tiles(slide_path: Path, slide_size: int) -> None:
    """Times `tiles`, with a circular annotation over most of the slide and the rest labeled too."""
    annotation_path = slide_path.with_suffix(".geojson")
    output_directory = slide_path.with_name("tiles")
    circle = shapely.Point(slide_size / 2, slide_size / 2).buffer(slide_size / 2.2, quad_segs=2500)
    feature = {
        "type": "Feature",
        "geometry": circle.__geo_interface__,
        "properties": {"classification": {"name": "tumor"}},
    }
    annotation_path.write_text(json.dumps(feature))
    tile_flags = "--size=160", f"--tile-mpp={MPP}"
    label_flags = "--annotations", annotation_path, "--unannotated=normal"
    profile = profile_cli("tiles", slide_path, "--out", output_directory, *tile_flags, *label_flags)
    _, description = _read_throughput(output_directory, slide_path, profile)
    print(f"tiles, {slide_size:,} px: {description}", flush=True)
    shutil.rmtree(output_directory)


def benchmark_against_predict(
    commands: list[str],
    slide_paths: dict[int, Path],
    model_directory: Path,
    texture: np.ndarray,
    temp_directory: Path,
) -> None:
    """Times each command on each slide, between runs of `predict` on patches of the same tissue."""
    metadata = load_metadata(model_directory)
    rng = np.random.default_rng(0)
    crop_size = round((metadata.patch_microns or 0) / MPP)
    repeat_count = 2 + crop_size // TIFF_TILE_SIZE
    tissue = np.tile(texture, (repeat_count, repeat_count, 1))
    patch_directory = temp_directory / "patches"
    patch_directory.mkdir()
    for index, (x, y) in enumerate(rng.integers(0, TIFF_TILE_SIZE, (PATCH_COUNT, 2))):
        patch = resize_image(tissue[y : y + crop_size, x : x + crop_size], metadata.patch_size[0])
        (patch_directory / f"{index}.jpg").write_bytes(_encode_jpeg(patch))

    def measure_predict_throughput() -> float:
        """Returns the images per second that `predict` logs, which excludes its startup."""
        argv = patch_directory, "--model", model_directory, "--out", temp_directory / "p.csv"
        (throughput,) = THROUGHPUT_PATTERN.findall(profile_cli("predict", *argv).output)
        return float(throughput.replace(",", ""))

    predict_throughputs = [measure_predict_throughput()]
    for command, (slide_size, path) in itertools.product(commands, slide_paths.items()):
        output_directory = temp_directory / command
        profile = profile_cli(command, path, "--model", model_directory, "--out", output_directory)
        predict_throughputs.append(measure_predict_throughput())
        throughput, description = _read_throughput(output_directory, path, profile)
        baseline = np.mean(predict_throughputs[-2:])
        print(
            f"{command}, {slide_size:,} px: {description}; {throughput / baseline:.0%} of "
            f"predict's {baseline:.0f} images/s",
            flush=True,
        )


def main() -> None:
    """Writes a slide of each size, and times the selected commands on it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=find_model_directory)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    sizes = list(TISSUE_STRIDE_BY_SLIDE_SIZE)
    parser.add_argument(
        "--sizes", nargs="+", type=int, choices=sizes, default=sizes, help="slide sizes in pixels"
    )
    args = parser.parse_args()
    texture = synthetic_patch(np.random.default_rng(0), TIFF_TILE_SIZE, abnormal=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        slide_paths = {size: Path(temp_directory, f"{size}.tif") for size in args.sizes}
        for size, path in slide_paths.items():
            write_slide(path, size, TISSUE_STRIDE_BY_SLIDE_SIZE[size], texture)
            if "tiles" in args.only:
                benchmark_tiles(path, size)
        model_commands = [command for command in args.only if command != "tiles"]
        if args.model and model_commands:
            benchmark_against_predict(
                model_commands, slide_paths, args.model, texture, Path(temp_directory)
            )


if __name__ == "__main__":
    main()
