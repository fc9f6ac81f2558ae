"""Generates synthetic H&E-like patches for the demo and the tests. They are not real tissue."""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from lgffn_jax.data.manifest import Manifest
from lgffn_jax.data.sources.image_folder import read_class_directories
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.stain_normalization import EOSIN_VECTOR, HEMATOXYLIN_VECTOR
from lgffn_jax.system.cache import get_cache_entry

DEMO_IMAGES_PER_CLASS = 800
DEMO_IMAGE_SIZE = 64


def synthetic_patch(rng: np.random.Generator, side: int, abnormal: bool) -> RgbImage:
    """Generates a square patch of pink stroma with nuclei.

    Args:
        rng: The random number generator.
        side: The patch's width and height in pixels.
        abnormal: Whether to add some large, dark nuclei.

    Returns:
        A uint8 RGB array of shape (side, side, 3).
    """
    nuclei = Image.new("L", (side, side))
    draw = ImageDraw.Draw(nuclei)
    relative_area = (side / DEMO_IMAGE_SIZE) ** 2
    enlarged_count = max(1, round(rng.integers(1, 7) * relative_area)) if abnormal else 0
    normal_count = round(rng.integers(10, 34) * relative_area)
    for index in range(normal_count + enlarged_count):
        is_enlarged = index < enlarged_count
        radii = rng.uniform(3.5, 6.5, 2) if is_enlarged else rng.uniform(1.2, 2.8, 2)
        center = rng.uniform(2, side - 2, 2)
        intensity = rng.integers(190, 255) if is_enlarged else rng.integers(120, 220)
        draw.ellipse([*(center - radii), *(center + radii)], fill=int(intensity))
    hematoxylin = np.asarray(nuclei.filter(ImageFilter.GaussianBlur(0.7))) / 255
    fibers = Image.fromarray(rng.random((side // 8, side // 4), np.float32))
    eosin = np.asarray(fibers.resize((side, side), Image.Resampling.BICUBIC))
    optical_density = (
        (0.15 + 1.7 * hematoxylin[..., None]) * rng.uniform(0.8, 1.2) * HEMATOXYLIN_VECTOR
        + (0.1 + 0.45 * eosin[..., None]) * rng.uniform(0.7, 1.3) * EOSIN_VECTOR
        + rng.normal(0, 0.03, (side, side, 1))
    )
    return (255 * np.exp(-optical_density)).clip(0, 255).astype(np.uint8)


def write_synthetic(folder: Path, per_class: int, side: int, seed: int = 0) -> None:
    """Writes a synthetic dataset of PNG files in the class directories Normal and Abnormal.

    Args:
        folder: The output directory, which is created if necessary.
        per_class: The number of patches in each class.
        side: The patches' width and height in pixels.
        seed: The random seed.

    Returns:
        None. The files are `folder/CLASS/synthetic-NNNNN.png`.

    Raises:
        FileExistsError: If a class directory already exists.
    """
    rng = np.random.default_rng(seed)
    for label in ("Normal", "Abnormal"):
        (folder / label).mkdir(parents=True)
        for index in range(per_class):
            patch = synthetic_patch(rng, side, abnormal=label == "Abnormal")
            Image.fromarray(patch).save(folder / label / f"synthetic-{index:05}.png")


def load_synthetic_manifest() -> Manifest:
    """Returns the demo dataset's manifest, and generates its images in the cache on first use."""
    directory = get_cache_entry(
        "synthetic",
        f"{DEMO_IMAGES_PER_CLASS}x{DEMO_IMAGE_SIZE}",
        lambda output_directory: write_synthetic(
            output_directory, DEMO_IMAGES_PER_CLASS, DEMO_IMAGE_SIZE
        ),
    )
    return dataclasses.replace(
        read_class_directories(directory), source="synthetic patches", is_synthetic=True
    )
