"""Implements `lgffn study`: trains several models, seeds and folds, and compares the results."""

import collections
import dataclasses
import gc
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from lgffn_jax.artifacts.run_directory import TEST_DIRECTORY_NAME
from lgffn_jax.compute.accelerator import has_accelerator
from lgffn_jax.compute.devices import is_lead_process
from lgffn_jax.config import apply_overrides, get_config_name, load_config
from lgffn_jax.data.discovery import DataSource, PathLike
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.models.architecture import FUSION_MODES, MIL_MODEL_NAMES, Architecture
from lgffn_jax.models.registry import MODEL_REGISTRY, get_size_multiple
from lgffn_jax.reports.columns import get_flag_columns
from lgffn_jax.reports.comparison_report import write_comparison_report
from lgffn_jax.reports.evaluation_report import print_evaluation_summary
from lgffn_jax.system.allocator import trim_heap
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError, format_name_suggestion
from lgffn_jax.system.serialization import compute_digest
from lgffn_jax.workflows.compare_runs import (
    COMPARISON_FILENAMES,
    compute_comparison_report,
)
from lgffn_jax.workflows.evaluation import Evaluation
from lgffn_jax.workflows.evaluation_result import (
    EvaluationResult,
    load_evaluation_result,
    save_evaluation,
)
from lgffn_jax.workflows.output_guard import guard_outputs, validate_outputs
from lgffn_jax.workflows.train_model import add_data_path_override, create_trainer, load_dataset
from lgffn_jax.workflows.training.initialization import WeightInitializer
from lgffn_jax.workflows.training.run_config import RunConfig
from lgffn_jax.workflows.training.trainer import Trainer

PAPER_MODELS = ("lgffn", "resnet18", "pvt_tiny", "alexnet", "vgg16", "inception_v3", "resnet50")
ABLATIONS: dict[str, dict[str, Any]] = {
    "no_fusion": {"model.fusion": "none"},
    **{mode: {"model.fusion": mode} for mode in FUSION_MODES if "_to_" in mode},
    "overlapping": {"model.overlapping_patches": True},
}
"""The config overrides of each ablation that `--models` accepts."""
COMPARISON_DIRECTORY_NAME = "comparison"
SHARED_METRIC_KEYS = ("engine", "calibration", "item", "ordered", "mapping", "stain")
"""The entries of metrics.json that a pooled result copies from the first fold."""
SUMMED_METRIC_KEYS = ("left_out", "left_out_by_patient", "copies_of_seen_images", "resized_anyway")
"""The entries of metrics.json that a pooled result sums over the folds."""


def study(
    config: str,
    data: DataSource | None = None,
    workdir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    models: Sequence[str] = (),
    seeds: Sequence[int | str] = (),
) -> None:
    """Trains and tests every combination of model, seed and fold, and writes their comparison.

    All models and seeds use the same splits. Finished runs are skipped, and others are resumed.

    Args:
        config: The name of a built-in config or the path of a config file, with an optional
            `:ARGUMENT`, as for `--config`.
        data: The dataset, as a path or as a DataFrame with a manifest's columns. It replaces
            `data.path`.
        workdir: The study directory, which gets `MODEL/seedN` for each model and seed, and
            `comparison`. The default is `runs/NAME-study`, where NAME is the config's name.
        overrides: Config values by dotted key. For example, `{"data.folds": 5}` runs 5-fold
            cross-validation.
        models: Names of models or ablations. The default is the config's model if the config or
            `overrides` selects one, and otherwise the seven models of the paper.
        seeds: The random seeds. The default is the config's `seed`.

    Returns:
        None. The comparison's main tables are printed.

    Raises:
        UserError: A model name is unknown, or any of the runs fails as described for `train`.
    """
    base_config = load_config(config, add_data_path_override(data, overrides))
    study_directory = Path(workdir or f"runs/{get_config_name(config)}-study").expanduser()
    base_run_config = RunConfig.from_config(base_config)
    base_model = base_run_config.model
    fold_count = base_run_config.data.folds
    initializer = WeightInitializer(base_model.pretrained, shared=True)
    if not models:
        selects_model = (
            "model.name" in (overrides or {}) or base_model.architecture != Architecture()
        )
        models = [base_model.name] if selects_model else PAPER_MODELS
    overrides_by_variant = build_variant_overrides(base_model.name, models)
    configs_by_seed_directory: dict[Path, dict[Path, RunConfig]] = collections.defaultdict(dict)
    for variant, seed, fold in itertools.product(
        overrides_by_variant, seeds or [base_run_config.seed], range(fold_count or 1)
    ):
        run_overrides = {**overrides_by_variant[variant], "seed": seed, "data.fold": fold}
        run_config = RunConfig.from_config(apply_overrides(base_config, run_overrides))
        seed_directory = study_directory / variant / f"seed{run_config.seed}"
        run_directory = seed_directory / f"fold{fold}" if fold_count else seed_directory
        run_config = initializer.resolve_config(run_config, run_directory)
        configs_by_seed_directory[seed_directory][run_directory] = run_config

    # Set up and validate every run before any starts, so that no error appears hours later.
    has_accelerator()
    trainers_by_seed_directory = _create_trainers(configs_by_seed_directory, data, initializer)
    trainers = list(itertools.chain.from_iterable(trainers_by_seed_directory.values()))
    finished_flags = [trainer.is_finished() for trainer in trainers]
    comparison_directory = study_directory / COMPARISON_DIRECTORY_NAME
    if is_lead_process():
        validate_outputs("compare", comparison_directory, COMPARISON_FILENAMES, flag="--workdir")

    new_results = _train_unfinished_runs(trainers, finished_flags)
    if not is_lead_process():
        return
    results = [
        _combine_results(seed_directory, fold_trainers, new_results)
        for seed_directory, fold_trainers in trainers_by_seed_directory.items()
    ]
    if fold_count:
        log_message(f"\nOut-of-fold results, pooled over {fold_count} folds:")
    with guard_outputs("compare", comparison_directory, COMPARISON_FILENAMES):
        write_comparison_report(compute_comparison_report(results), comparison_directory)
    if fold_count:
        log_message(f"To list suspected label errors: lgffn review {study_directory} --out review")


def build_variant_overrides(
    base_model_name: str, variants: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Returns the config overrides of each of `variants`, which name models or ablations.

    An ablation modifies the network that it is compared with: the first LGFFN in `variants`, or
    else the config's `base_model_name` if that is an LGFFN, or else the default model.

    Raises:
        UserError: A name is unknown, or doesn't suit the config's level, patch or slide.
    """
    is_mil = base_model_name in MIL_MODEL_NAMES
    valid_names = MIL_MODEL_NAMES if is_mil else (*MODEL_REGISTRY, *ABLATIONS)
    for name in variants:
        if name in valid_names:
            continue
        if name in MIL_MODEL_NAMES:
            raise UserError(f"--models: {name} is a slide-level model. Use --config slides.")
        model_type = "slide-level model" if is_mil else "model"
        suggestion = format_name_suggestion(name, valid_names)
        raise UserError(f"--models: there is no {model_type} named {name}. {suggestion}")
    fusion_model_names = (
        name
        for name in (*variants, base_model_name)
        if name in MODEL_REGISTRY and "fusion" in MODEL_REGISTRY[name].supported_options
    )
    ablated_model_name = next(fusion_model_names, Architecture.name)
    return {
        name: {"model.name": ablated_model_name, **ABLATIONS[name]}
        if name in ABLATIONS
        else {"model.name": name}
        for name in variants
    }


def _create_trainers(
    configs_by_seed_directory: Mapping[Path, Mapping[Path, RunConfig]],
    data: DataSource | None,
    initializer: WeightInitializer,
) -> dict[Path, list[Trainer]]:
    """Creates the trainers of each seed directory, from its configs by run directory.

    Runs with equal `data` sections share one dataset, at an image size that suits every model.
    """
    config_by_run_directory = {
        run_directory: run_config
        for fold_configs in configs_by_seed_directory.values()
        for run_directory, run_config in fold_configs.items()
    }
    run_configs = config_by_run_directory.values()
    size_multiple = math.lcm(
        *(get_size_multiple(run_config.model.architecture) for run_config in run_configs)
    )
    run_config_by_data = {run_config.data: run_config for run_config in run_configs}
    datasets = {
        data_config: load_dataset(run_config, size_multiple, data)
        for data_config, run_config in run_config_by_data.items()
    }
    # Runs that are added to a study later use the split of its existing runs.
    for run_directory, run_config in config_by_run_directory.items():
        datasets[run_config.data] = datasets[run_config.data].restore_split(run_directory)
    return {
        seed_directory: [
            create_trainer(run_config, run_directory, datasets[run_config.data], initializer)
            for run_directory, run_config in fold_configs.items()
        ]
        for seed_directory, fold_configs in configs_by_seed_directory.items()
    }


def _train_unfinished_runs(
    trainers: Sequence[Trainer], finished_flags: Sequence[bool]
) -> dict[Path, EvaluationResult]:
    """Trains and tests the unfinished runs. The lead process gets their results by workdir."""
    results = {}
    for number, (trainer, is_finished) in enumerate(zip(trainers, finished_flags, strict=True), 1):
        heading = f"\nRun {number} of {len(trainers)}: {trainer.workdir}"
        if is_finished:
            log_message(f"{heading} has finished already.")
            continue
        log_message(heading)
        result = trainer.train_and_test()
        if result is not None:
            results[trainer.workdir] = result
            print_evaluation_summary(result.metrics, trainer.workdir / TEST_DIRECTORY_NAME)
        jax.clear_caches()  # Otherwise each run's compiled programs and weights stay in memory.
        gc.collect()
        trim_heap()
    return results


def _combine_results(
    seed_directory: Path, trainers: Sequence[Trainer], new_results: Mapping[Path, EvaluationResult]
) -> EvaluationResult:
    """Returns the result of one model and seed. With folds, it pools them and saves that result.

    `new_results` has the runs of this process by workdir; the others are loaded from their files.
    """
    results = [
        new_results.get(trainer.workdir) or load_evaluation_result(trainer.workdir)
        for trainer in trainers
    ]
    if not trainers[0].run_config.data.folds:
        return results[0]
    evaluation = _pool_fold_results(trainers, results)
    pooled_result = save_evaluation(evaluation, seed_directory / TEST_DIRECTORY_NAME)
    return dataclasses.replace(pooled_result, input_directory=seed_directory)


def _pool_fold_results(
    trainers: Sequence[Trainer], results: Sequence[EvaluationResult]
) -> Evaluation:
    """Pools the out-of-fold predictions into one evaluation, in which each image occurs once."""
    rows = pd.concat([trainer.select_test_rows().rows for trainer in trainers], ignore_index=True)
    prediction_rows = pd.concat([result.prediction_rows for result in results], ignore_index=True)
    for column in get_flag_columns(resize_any=True):
        if column in prediction_rows:
            rows[column] = prediction_rows[column].fillna(False).astype(bool)
        else:
            rows[column] = False
    fold_metrics = [result.metrics for result in results]
    first_metrics = fold_metrics[0]
    has_ood_flags = all(metrics.get("unfamiliar_share") is not None for metrics in fold_metrics)
    if not has_ood_flags:
        rows["unfamiliar"] = None
    training_record = {
        key: value
        for key, value in first_metrics["model"]["training"].items()
        if key not in ("history", "epoch")
    }
    throughputs = [metrics["images_per_second"] for metrics in fold_metrics]
    fingerprint = compute_digest(metrics["data"]["fingerprint"] for metrics in fold_metrics)
    metadata = {
        **{key: first_metrics[key] for key in SHARED_METRIC_KEYS if key in first_metrics},
        **{key: sum(metrics.get(key, 0) for metrics in fold_metrics) for key in SUMMED_METRIC_KEYS},
        "unfamiliar_share": float(rows["unfamiliar"].mean()) if has_ood_flags else None,
        "resize_any": trainers[0].run_config.data.resize_any,
        "notes": first_metrics.get("notes", []),
        "images_per_second": float(np.mean(throughputs)),
        "data": {**first_metrics["data"], "fingerprint": fingerprint},
        "model": {**first_metrics["model"], "training": training_record},
        "pooled_folds": len(trainers),
    }
    arrays_by_field = zip(*(result.labeled_predictions for result in results), strict=True)
    predictions = LabeledPredictions(*map(np.concatenate, arrays_by_field))
    path_order = np.argsort(rows["path"].to_numpy())
    return Evaluation(
        rows.iloc[path_order].reset_index(drop=True),
        trainers[0].dataset.classes,
        predictions.select_rows(path_order),
        metadata,
    )
