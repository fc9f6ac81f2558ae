"""Measures the ROC AUC of multiple-instance learning (MIL) on bags of real pcam patches.

    python -m tools.benchmark.mil_accuracy PCAM DIRECTORY

The bags are simulated. Each has 50 to 200 patches from one of pcam's splits, and 10% of a positive
bag's patches are tumor. Training uses only the bag-level labels.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import lgffn_jax
from lgffn_jax.data.feature_files import open_feature_file
from lgffn_jax.inference.mil_predictor import MilPredictor
from lgffn_jax.system.console import print_table
from lgffn_jax.workflows.encoders import load_encoder

ENCODER_NAME = "facebook/dinov2-small"
IMAGE_SIZE = 112
TILE_COUNT_RANGE = (50, 200)
TUMOR_FRACTION = 0.1
VALIDATION_BAG_COUNT = 40
TEST_BAG_COUNT = 400


def load_patch_features(pcam_directory: Path, cache_path: Path) -> pd.DataFrame:
    """Returns all patches' features, indexed by split and class, and cached in `cache_path`."""
    if not cache_path.exists():
        paths = sorted(map(str, pcam_directory.glob("*/*/*.jpg")))
        features = load_encoder(ENCODER_NAME, IMAGE_SIZE).embed(paths, resize_any=True)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache_path, paths=paths, features=features)
    with np.load(cache_path) as arrays:
        index = pd.MultiIndex.from_tuples([Path(path).parts[-3:-1] for path in arrays["paths"]])
        return pd.DataFrame(arrays["features"], index).sort_index()


def write_bags(
    patch_features: pd.DataFrame, bag_count: int, directory: Path, rng: np.random.Generator
) -> Iterator[tuple[Path, str]]:
    """Writes alternately negative and positive bags, and yields each bag's path and label."""
    normal_features = patch_features.loc["normal"].to_numpy()
    tumor_features = patch_features.loc["tumor"].to_numpy()
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(bag_count):
        tile_count = rng.integers(*TILE_COUNT_RANGE, endpoint=True)
        tumor_count = round(TUMOR_FRACTION * tile_count) if index % 2 else 0
        tumor_tiles = rng.choice(tumor_features, tumor_count, replace=False)
        normal_tiles = rng.choice(normal_features, tile_count - tumor_count, replace=False)
        path = directory / f"{index}.h5"
        with h5py.File(path, "w") as file:
            file["features"] = np.vstack([tumor_tiles, normal_tiles])
            file["is_tumor"] = np.arange(tile_count) < tumor_count
        yield path, "tumor" if tumor_count else "normal"


def compute_tile_aucs(run_directory: Path, bag_paths: pd.Series) -> dict[str, float]:
    """Returns the tile-level ROC AUC of evidence and of attention, pooled over `bag_paths`."""
    predictor = MilPredictor(run_directory)
    tile_labels, evidence, attention = [], [], []
    for path in bag_paths:
        prediction = predictor.weigh(open_feature_file(path).read_features())
        with h5py.File(path) as file:
            tile_labels.append(file["is_tumor"][()])
        evidence.append(prediction.evidence[:, 1])
        attention.append(prediction.attention * len(prediction.attention))
    scores_by_column = {"Tiles by evidence": evidence, "Tiles by attention": attention}
    return {
        column: roc_auc_score(np.concatenate(tile_labels), np.concatenate(scores).round(5))
        for column, scores in scores_by_column.items()
    }


def _format_seed_aucs(aucs: pd.Series) -> str:
    """Formats the mean AUC, followed by each seed's in parentheses."""
    return f"{aucs.mean():.3f} ({', '.join(f'{auc:.3f}' for auc in aucs)})"


def main() -> None:
    """Trains each pooling method with each seed, and prints the bag- and tile-level ROC AUC."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pcam", type=Path)
    parser.add_argument("directory", type=Path, help="directory for the features, bags and runs")
    parser.add_argument("--bags", type=int, default=200, help="number of training bags")
    parser.add_argument("--test-on", choices=("valid", "test"), default="test")
    parser.add_argument("--models", nargs="+", default=["attention", "mean", "max"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    patch_features = load_patch_features(args.pcam, args.directory / "features.npz")
    sources_by_split = {
        "train": ("train", args.bags),
        "val": ("valid", VALIDATION_BAG_COUNT),
        "test": (args.test_on, TEST_BAG_COUNT),
    }
    results = []
    for seed in args.seeds:  # Each seeds both the sampling of the bags and the training.
        directory = args.directory.absolute() / f"{args.bags}-{args.test_on}-seed{seed}"
        rng = np.random.default_rng(seed)
        rows = [
            (path, label, split)
            for split, (pcam_split, bag_count) in sources_by_split.items()
            for path, label in write_bags(
                patch_features.loc[pcam_split], bag_count, directory / split, rng
            )
        ]
        cohort = pd.DataFrame(rows, columns=["path", "label", "split"])
        positive_paths = cohort.query("split == 'test' and label == 'tumor'")["path"]
        for pooling in args.models:
            run = lgffn_jax.train(f"slides:{pooling}", cohort, directory / pooling, {"seed": seed})
            tile_aucs = compute_tile_aucs(directory / pooling, positive_paths)
            results.append({"Pooling": pooling, "Bags": run.metrics["roc_auc"], **tile_aucs})
    table = pd.DataFrame(results).groupby("Pooling", sort=False).agg(_format_seed_aucs)
    print_table(("ROC AUC: mean (seeds)", *table), list(table.itertuples()))


if __name__ == "__main__":
    main()
