"""Times the computation and writing of an evaluation report on synthetic predictions."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.data.discovery import iter_image_paths
from lgffn_jax.data.sources.synthetic import write_synthetic
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.system.serialization import serialize_dataclass
from lgffn_jax.workflows.evaluation import Evaluation
from lgffn_jax.workflows.evaluation_result import save_evaluation

PREDICTION_COUNT = 30_000
CLASS_COUNTS = (2, 8)
GROUP_COUNTS = (0, 1000)
TRUE_CLASS_LOGIT_OFFSET = 2
IMAGES_PER_CLASS = 16
IMAGE_SIZE = 160


def build_synthetic_evaluation(
    image_paths: list[str], class_count: int, group_count: int
) -> Evaluation:
    """Builds an evaluation of `PREDICTION_COUNT` random predictions that cycle over `image_paths`.

    With `group_count=0`, the rows have no groups.
    """
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=PREDICTION_COUNT)
    noise = rng.normal(size=(PREDICTION_COUNT, class_count))
    logits = noise + TRUE_CLASS_LOGIT_OFFSET * np.eye(class_count)[labels]
    probabilities = Calibration().compute_probabilities(logits)
    row_indices = range(PREDICTION_COUNT)
    rows = pd.DataFrame(
        {
            "path": np.resize(image_paths, PREDICTION_COUNT),
            "group": [str(index % group_count) if group_count else "" for index in row_indices],
            "copy_set": row_indices,
            "unfamiliar": False,
        }
    )
    metadata = {
        **dict.fromkeys(("left_out", "copies_of_seen_images", "resize_any"), 0),
        "engine": {"name": "none", "precision": "float64"},
        "calibration": serialize_dataclass(Calibration()),
        "data": {"source": "synthetic predictions", "synthetic": True},
        "model": {
            "architecture": serialize_dataclass(Architecture()),
            "parameters": 0,
            "training": {},
        },
    }
    classes = tuple(map(str, range(class_count)))
    labeled_predictions = LabeledPredictions(labels, probabilities.argmax(1), probabilities)
    return Evaluation(rows, classes, labeled_predictions, metadata)


def main() -> None:
    """Prints the time of `save_evaluation` for each number of classes and of groups."""
    with tempfile.TemporaryDirectory() as temp_directory:
        image_directory = Path(temp_directory, "images")
        write_synthetic(image_directory, IMAGES_PER_CLASS, IMAGE_SIZE)
        image_paths = list(iter_image_paths(image_directory))
        for class_count, group_count in itertools.product(CLASS_COUNTS, GROUP_COUNTS):
            evaluation = build_synthetic_evaluation(image_paths, class_count, group_count)
            start_time = time.perf_counter()
            save_evaluation(evaluation, Path(temp_directory, "out"))
            seconds = time.perf_counter() - start_time
            print(
                f"{PREDICTION_COUNT:,} predictions, {class_count} classes, {group_count} groups: "
                f"{seconds:.1f} s"
            )


if __name__ == "__main__":
    main()
