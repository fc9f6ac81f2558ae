"""Writes TensorBoard event files through CLU."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from einops.array_api import rearrange
from PIL import Image

from lgffn_jax.data import tf_setup  # noqa: F401  It must run before CLU imports TensorFlow.
from lgffn_jax.data.loader import DataLoader
from lgffn_jax.data.tf_loader import TfDataLoader
from lgffn_jax.metrics.classification import ALL_METRICS
from lgffn_jax.system.serialization import flatten_mapping

# isort: split
from clu.metric_writers import AsyncMultiWriter, MetricWriter, SummaryWriter

SAMPLE_GRID_SIZE = 4
MAX_SAMPLE_CLASSES = 16


def create_metric_writer(workdir: Path, *, is_lead_process: bool) -> MetricWriter:
    """Creates an asynchronous writer. Except in the lead process, it discards everything."""
    writers = [SummaryWriter(str(workdir))] if is_lead_process else []
    return AsyncMultiWriter(writers)


def write_hparams_and_samples(
    writer: MetricWriter, config: Mapping[str, Any], data_loader: DataLoader, classes: Sequence[str]
) -> None:
    """Writes the serialized `config` as hyperparameters, and a grid of patches for each class."""
    writer.write_hparams(
        {
            name: value if isinstance(value, int | float | str) else json.dumps(value)
            for name, value in flatten_mapping(config)
        }
    )
    if not isinstance(data_loader, TfDataLoader):  # Bags of features have no images to show.
        return
    rng = np.random.default_rng(0)
    training_indices = data_loader.training_indices
    for class_index, class_name in enumerate(classes[:MAX_SAMPLE_CLASSES]):
        row_indices = training_indices[data_loader.labels[training_indices] == class_index]
        patches = data_loader.read_inputs(rng.permutation(row_indices)[: SAMPLE_GRID_SIZE**2])
        blank_count = SAMPLE_GRID_SIZE**2 - len(patches)
        cells = np.pad(patches, [(0, blank_count), (1, 1), (1, 1), (0, 0)], constant_values=255)
        grid = rearrange(cells, "(r c) h w rgb -> (r h) (c w) rgb", r=SAMPLE_GRID_SIZE)
        writer.write_images(0, {f"samples/{class_name}": grid})


def write_test_results(
    writer: MetricWriter, epoch: int, metrics: Mapping[str, Any], figure_directory: Path
) -> None:
    """Writes the test `metrics` and the PNG files in `figure_directory`, at step `epoch`."""
    scalars = {f"test/{name}": metrics[name] for name in ALL_METRICS if metrics[name] is not None}
    writer.write_scalars(epoch, scalars)
    for path in sorted(figure_directory.glob("*.png")):
        with Image.open(path) as image:
            writer.write_images(epoch, {f"figures/{path.stem}": np.asarray(image.convert("RGB"))})
