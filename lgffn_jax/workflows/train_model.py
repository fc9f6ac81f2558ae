"""Implements `lgffn --config`: loads a config and its data, then trains and tests a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lgffn_jax.compute.accelerator import has_accelerator
from lgffn_jax.config import get_config_name, load_config
from lgffn_jax.data.discovery import DataSource, PathLike
from lgffn_jax.models.architecture import PROBE_MODEL_NAME
from lgffn_jax.models.registry import get_size_multiple
from lgffn_jax.system.table_reader import resolve_table_source
from lgffn_jax.workflows.evaluation_result import EvaluationResult
from lgffn_jax.workflows.training.dataset import Dataset, load_patch_dataset
from lgffn_jax.workflows.training.initialization import WeightInitializer
from lgffn_jax.workflows.training.mil_trainer import MilTrainer, load_slide_dataset
from lgffn_jax.workflows.training.probe_trainer import ProbeTrainer
from lgffn_jax.workflows.training.resume import read_existing_run_record
from lgffn_jax.workflows.training.run_config import RunConfig
from lgffn_jax.workflows.training.trainer import Trainer


def train(
    config: str,
    data: DataSource | None = None,
    workdir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> EvaluationResult | None:
    """Trains a model, or resumes its training, and evaluates it on the test split.

    A finished run isn't repeated: its stored result is returned.

    Args:
        config: The name of a built-in config or the path of a config file, with an optional
            `:ARGUMENT`, as for `--config`.
        data: The dataset, as a path or as a DataFrame with a manifest's columns. It replaces
            `data.path`.
        workdir: The run directory. The default is `runs/NAME`, where NAME is the config's name.
        overrides: Config values by dotted key, such as `{"train.epochs": 3}`.

    Returns:
        The test result, with `metrics`, `predictions` and `history`. With several hosts, all but
        the first return None.

    Raises:
        UserError: The config, the data or the pretrained weights are invalid, `workdir` is in use
            or contains a different run, or the loss becomes NaN or infinite.
    """
    run_config = RunConfig.from_config(load_config(config, add_data_path_override(data, overrides)))
    run_directory = Path(workdir or f"runs/{get_config_name(config)}").expanduser()
    initializer = WeightInitializer(run_config.model.pretrained)
    run_config = initializer.resolve_config(run_config, run_directory)
    # Reject a directory that isn't a run directory before spending time on embedding slides.
    read_existing_run_record(run_directory)
    has_accelerator()  # It must be called before anything else initializes JAX's backend.
    dataset = load_dataset(run_config, get_size_multiple(run_config.model.architecture), data)
    dataset = dataset.restore_split(run_directory)
    return create_trainer(run_config, run_directory, dataset, initializer).train_and_test()


def add_data_path_override(
    data: DataSource | None, overrides: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns a copy of `overrides` in which `data`, unless it is None, sets `data.path`."""
    all_overrides = dict(overrides or {})
    if data is not None:
        all_overrides["data.path"] = resolve_table_source(data) or data
    return all_overrides


def load_dataset(run_config: RunConfig, size_multiple: int, data: DataSource | None) -> Dataset:
    """Loads slides for a multiple-instance learning (MIL) model, and patches for any other.

    `data` replaces `data.path`. `size_multiple` is the divisor of the network's input size.
    """
    if run_config.model.architecture.is_mil:
        return load_slide_dataset(run_config, data)
    return load_patch_dataset(run_config.data, size_multiple, data)


def create_trainer(
    run_config: RunConfig, workdir: Path, dataset: Dataset, initializer: WeightInitializer
) -> Trainer:
    """Creates the trainer for the type of model that `run_config` names."""
    if run_config.model.architecture.is_mil:
        return MilTrainer(run_config, workdir, dataset, initializer)
    if run_config.model.name == PROBE_MODEL_NAME:
        return ProbeTrainer(run_config, workdir, dataset, initializer)
    return Trainer(run_config, workdir, dataset, initializer)
