"""Collects what a model card states about a model and its run, and updates the model card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from lgffn_jax.artifacts.metadata import (
    ModelMetadata,
    load_int8_metrics,
    load_metadata,
)
from lgffn_jax.artifacts.run_directory import (
    INITIALIZATION_DIRECTORY_NAME,
    MODEL_DIRECTORY_NAME,
    SPLIT_FILENAME,
    TEST_DIRECTORY_NAME,
    find_run_directory,
)
from lgffn_jax.data.manifest import SPLITS
from lgffn_jax.reports.evaluation_report import METRICS_FILENAME
from lgffn_jax.reports.model_card import RunSummary, SplitCounts, write_model_card
from lgffn_jax.system.tables import read_csv
from lgffn_jax.workflows.evaluation_result import load_evaluation_result
from lgffn_jax.workflows.training.initialization import SOURCES_FILENAME


def update_model_card(
    model_directory: Path,
    metadata: ModelMetadata | None = None,
    int8_metrics: dict[str, Any] | None = None,
) -> None:
    """Updates the model card after any change to a model that an earlier process trained.

    `metadata` and `int8_metrics` default to the stored values.
    """
    if metadata is None:
        metadata = load_metadata(model_directory)
    if int8_metrics is None:
        int8_metrics = load_int8_metrics(model_directory)
    run_summary = _load_run_summary(model_directory, metadata)
    write_model_card(model_directory, metadata, run_summary, int8_metrics)


def update_model_card_in_run(
    workdir: Path,
    metadata: ModelMetadata,
    split_rows: pd.DataFrame,
    test_metrics: Mapping[str, Any] | None = None,
    *,
    quiet: bool = False,
) -> None:
    """Updates the model card of the model that this process is training or has just tested."""
    model_directory = workdir / MODEL_DIRECTORY_NAME
    run_summary = _summarize_run(workdir, split_rows, test_metrics)
    write_model_card(
        model_directory, metadata, run_summary, load_int8_metrics(model_directory), quiet=quiet
    )


def _load_run_summary(model_directory: Path, metadata: ModelMetadata) -> RunSummary | None:
    """Summarizes the model's run from its files, or returns None if the model is outside it."""
    workdir = find_run_directory(model_directory, metadata.training.get("data_fingerprint"))
    if workdir is None:
        return None
    test_metrics = None
    if (workdir / TEST_DIRECTORY_NAME / METRICS_FILENAME).exists():
        metrics = load_evaluation_result(workdir).metrics
        if metrics["model"]["training"].get("epoch") == metadata.training.get("epoch"):
            test_metrics = metrics
    return _summarize_run(workdir, read_csv(workdir / SPLIT_FILENAME), test_metrics)


def _summarize_run(
    workdir: Path, split_rows: pd.DataFrame, test_metrics: Mapping[str, Any] | None
) -> RunSummary:
    """Counts the rows of each split, and adds the pretrained sources and `test_metrics`."""
    split_counts = []
    for split in SPLITS:
        rows = split_rows[split_rows["split"] == split]
        class_counts = rows["label"].value_counts().to_dict()
        split_counts.append(SplitCounts(class_counts, len(rows), rows["group"].nunique()))
    # A resumed run does not open its pretrained sources, so only this file records them.
    sources_path = workdir / INITIALIZATION_DIRECTORY_NAME / SOURCES_FILENAME
    return RunSummary(
        split_counts=split_counts,
        has_groups=any(split_rows["group"]),
        pretrained_sources=json.loads(sources_path.read_bytes()) if sources_path.exists() else [],
        test_metrics=test_metrics,
    )
