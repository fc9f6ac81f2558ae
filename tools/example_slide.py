"""Writes the docs' synthetic slide with a lesion: `python -m tools.example_slide FILE`."""

import argparse

import numpy as np
from PIL import Image
from scipy import ndimage

from lgffn_jax.data.sources.synthetic import synthetic_patch

WIDTH, HEIGHT = 2560, 1792
NOISE_CELL_SIZE = 256
BACKGROUND_INTENSITY = 244


def create_blob_mask(rng: np.random.Generator, x: float, y: float, radius: float) -> np.ndarray:
    """Returns an irregular elliptical mask. `x`, `y` and `radius` are fractions of the slide."""
    grid_y, grid_x = np.ogrid[0 : 1 : HEIGHT * 1j, 0 : 1 : WIDTH * 1j]
    coarse_noise = rng.normal(0, 0.09, (HEIGHT // NOISE_CELL_SIZE, WIDTH // NOISE_CELL_SIZE))
    radius_noise = ndimage.zoom(coarse_noise, NOISE_CELL_SIZE)
    return (np.hypot(grid_x - x, grid_y - y) < radius * (1 + radius_noise))[..., None]


def main() -> None:
    """Draws a lesion inside normal tissue on a blank background, and saves the image."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="path of the output image")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    normal = synthetic_patch(rng, WIDTH, abnormal=False)[:HEIGHT]
    lesion = synthetic_patch(rng, WIDTH, abnormal=True)[:HEIGHT]
    lesion_mask = create_blob_mask(rng, x=0.62, y=0.42, radius=0.17)
    tissue_mask = create_blob_mask(rng, x=0.5, y=0.5, radius=0.43)
    tissue = np.where(lesion_mask, lesion, normal)
    slide = np.where(tissue_mask, tissue, np.uint8(BACKGROUND_INTENSITY))
    Image.fromarray(slide).save(args.file)


if __name__ == "__main__":
    main()
