"""Measures how many flipped labels `lgffn review` finds after cross-validation on noisy labels.

python -m tools.benchmark.label_noise pcam/train runs/flipped --draws 1,2,3
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import lgffn_jax
from lgffn_jax.data.sources.factory import load_manifest


def flip_labels(labels: pd.Series, fraction: float, seed: int) -> pd.Series:
    """Returns `labels` with a random `fraction` of them each changed to a random other class."""
    rng = np.random.default_rng(seed)
    class_indices, classes = pd.factorize(labels, sort=True)
    flipped_indices = rng.choice(len(labels), round(fraction * len(labels)), replace=False)
    offsets = rng.integers(1, len(classes), len(flipped_indices))
    class_indices[flipped_indices] = (class_indices[flipped_indices] + offsets) % len(classes)
    return pd.Series(classes[class_indices], labels.index)


def main() -> None:
    """Prints the recall of `review`'s ranking, and of a ranking by predicted probability alone."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--config", default="probe")
    parser.add_argument("--draws", default="1,2,3", help="comma-separated seeds of the flips")
    parser.add_argument("--fraction", type=float, default=0.05, help="fraction of labels to flip")
    parser.add_argument("--folds", type=int, default=5)
    args = parser.parse_args()

    rows = load_manifest(args.data).rows[["path", "label", "group"]]
    rows = rows.loc[:, (rows != "").any()]
    recalls = {}
    for seed in map(int, args.draws.split(",")):
        noisy_rows = rows.assign(label=flip_labels(rows["label"], args.fraction, seed))
        study_directory = args.workdir / f"draw{seed}"
        lgffn_jax.study(args.config, noisy_rows, study_directory, {"data.folds": args.folds})
        ranked_rows = lgffn_jax.review(study_directory, points=0).labels
        label_probabilities = [
            row[f"prob_{row['label']}"] for row in ranked_rows.to_dict("records")
        ]
        rankings = {
            "review": ranked_rows["path"],
            "predictions alone": ranked_rows["path"][np.argsort(label_probabilities)],
        }
        flipped_paths = rows["path"][noisy_rows["label"] != rows["label"]]
        recalls[f"draw {seed}"] = {
            name: flipped_paths.isin(paths.head(len(paths) // 10)).mean()
            for name, paths in rankings.items()
        }
    table = pd.DataFrame(recalls)
    print(f"Recall of the {len(flipped_paths)} flipped labels in the top 10% of each ranking:")
    print(table.assign(mean=table.mean(axis=1)).to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
