"""Evaluates a model on real patches shifted to other sites' colors, by stain normalization method.

The sites' colors are real, and the shift is simulated. Each method would best invert a shift made
by that same method, so there is a third shift that neither can express: a tone curve per channel.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from lgffn_jax.data.classes import encode_labels
from lgffn_jax.imaging.decoding import RgbImage, composite_on_white, decode_image
from lgffn_jax.imaging.stain_normalization import (
    STAIN_METHODS,
    fit_stains,
    normalize_stains,
    sample_fit_indices,
    sample_tissue_pixels,
)
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.slides.factory import open_slide
from lgffn_jax.slides.reader import BoundingBox

TILE_SIZE = 192
TONE_CURVES = "tone curves"


def load_external_sites(data_directory: Path) -> dict[str, list[RgbImage]]:
    """Returns, by name, images from two sites other than pcam's."""
    slide = open_slide(data_directory / "slides/CMU-1-Small-Region.svs")
    pixels = composite_on_white(slide.read_region(BoundingBox(*slide.bounds), 0))
    tops, lefts = (range(0, length - TILE_SIZE, TILE_SIZE) for length in pixels.shape[:2])
    return {
        "kather": [decode_image(path) for path in sorted(data_directory.glob("kather/*/*.tif"))],
        "CMU-1": [pixels[y : y + TILE_SIZE, x : x + TILE_SIZE] for y in tops for x in lefts],
    }


def iter_color_shifts(
    source_images: list[RgbImage], target_images: list[RgbImage]
) -> Iterator[tuple[str, Callable]]:
    """Yields the name and function of each shift from the source's colors to the target's."""
    probabilities = np.linspace(0.005, 0.995, 100)
    source_quantiles, target_quantiles = (
        np.quantile(sample_tissue_pixels(images), probabilities, axis=0).T
        for images in (source_images, target_images)
    )
    curves = np.array(
        [
            np.interp(range(256), [0, *source, 255], [0, *target, 255])
            for source, target in zip(source_quantiles, target_quantiles, strict=True)
        ]
    )
    yield TONE_CURVES, lambda patch: np.rint(curves[range(3), patch]).astype(np.uint8)
    for method in STAIN_METHODS:
        source_fit = fit_stains(method, source_images)
        target_fit = fit_stains(method, target_images)
        assert source_fit and target_fit
        shift = functools.partial(normalize_stains, source_fit=source_fit, reference_fit=target_fit)
        yield method, shift


def build_predictors(model: str, training_images: list[RgbImage]) -> dict[str, Predictor]:
    """Returns a predictor per normalization method, and one without under "none".

    The method doesn't affect training, so they all use the same weights.
    """
    baseline = Predictor(model)
    baseline.metadata = dataclasses.replace(baseline.metadata, reference_stain_fit=None)
    predictors = {"none": baseline}
    for method in STAIN_METHODS:
        resized_images = map(baseline.metadata.input_spec.resize_for_network, training_images)
        stain_fit = fit_stains(method, resized_images)
        predictor = baseline.copy_with_stain_adaptation(None)
        predictor.metadata = dataclasses.replace(baseline.metadata, reference_stain_fit=stain_fit)
        predictors[method] = predictor
    return predictors


def format_metrics(
    predictor: Predictor, images: np.ndarray, labels: np.ndarray, site_ids: np.ndarray
) -> str:
    """Formats the accuracy and ROC AUC, with the stains fitted separately for each site ID."""
    probabilities = np.zeros(len(images))
    for site_id in np.unique(site_ids):
        probabilities[site_ids == site_id] = predictor.predict(images[site_ids == site_id])[:, 1]
    accuracy = np.mean((probabilities > 0.5) == labels)
    return f"{accuracy:.1%}, {roc_auc_score(labels, probabilities):.3f}"


def main() -> None:
    """Prints a Markdown table with a row per color shift and a column per normalization method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model trained on pcam")
    parser.add_argument("data", type=Path, help="directory that contains pcam, kather and slides")
    parser.add_argument("--split", default="valid", choices=("valid", "test"))
    parser.add_argument("--count", type=int, default=1000, help="number of random patches")
    args = parser.parse_args()

    training_paths = sorted(args.data.glob("pcam/train/*/*"))
    training_images = [
        decode_image(training_paths[index]) for index in sample_fit_indices(len(training_paths))
    ]
    predictors = build_predictors(args.model, training_images)
    baseline = predictors["none"]

    split_paths = sorted(args.data.glob(f"pcam/{args.split}/*/*"))
    sample_indices = np.random.default_rng(0).permutation(len(split_paths))[: args.count]
    paths = [split_paths[index] for index in sample_indices]
    patches = np.stack([decode_image(path) for path in paths])
    labels = encode_labels((path.parent.name for path in paths), baseline.classes)

    def print_row(title: str, images: np.ndarray, fit_per_class: bool = False) -> None:
        """Prints the OOD fraction of `images` and each predictor's metrics as a table row."""
        site_ids = labels if fit_per_class else np.zeros_like(labels)
        ood_fraction = baseline.unfamiliar(images).mean()
        cells = (
            format_metrics(predictor, images, labels, site_ids) for predictor in predictors.values()
        )
        print(f"| {title} | {ood_fraction:.0%} | {' | '.join(cells)} |", flush=True)

    print(f"Accuracy and AUC on {len(paths):,} patches of pcam/{args.split}\n")
    print(f"| Colors | OOD | {' | '.join(predictors)} |")
    print(f"|---|{'---:|' * (len(predictors) + 1)}")
    print_row("Original", patches)
    for site_name, site_images in load_external_sites(args.data).items():
        for shift_name, shift_colors in iter_color_shifts(training_images, site_images):
            shifted_patches = np.stack([shift_colors(patch) for patch in patches])
            title = f"{site_name}, by {shift_name}"
            print_row(title, shifted_patches)
            if shift_name == TONE_CURVES:
                print_row(f"{title}, fitted per class", shifted_patches, fit_per_class=True)


if __name__ == "__main__":
    main()
