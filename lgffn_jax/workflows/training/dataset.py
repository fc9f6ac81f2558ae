"""Loads the dataset that a config's `data` section describes: validated, decoded and split."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd
from jaxtyping import Int

from lgffn_jax.artifacts.metadata import OOD_DETECTOR_FILENAME, save_ood_detector
from lgffn_jax.artifacts.run_directory import SPLIT_FILENAME
from lgffn_jax.data.classes import encode_labels, relabel_manifest, resolve_classes
from lgffn_jax.data.discovery import DataSource
from lgffn_jax.data.duplicates import find_duplicate_groups
from lgffn_jax.data.image_cache import ImageCache
from lgffn_jax.data.manifest import (
    SPLITS,
    TRAIN,
    VAL,
    Manifest,
    add_duplicate_columns,
    compute_data_fingerprint,
)
from lgffn_jax.data.sources.factory import load_manifest
from lgffn_jax.data.sources.gashissdb import read_gashissdb
from lgffn_jax.data.sources.synthetic import load_synthetic_manifest
from lgffn_jax.data.splits import assign_splits, validate_splits
from lgffn_jax.imaging.ood import OodDetector
from lgffn_jax.imaging.rescaling import InputSpec
from lgffn_jax.metrics.clusters import compute_cluster_ids
from lgffn_jax.system.console import log_message, print_table
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.tables import read_csv
from lgffn_jax.workflows.training.resume import read_existing_run_record
from lgffn_jax.workflows.training.run_config import DataConfig

RESTORED_SPLIT_NOTE = (
    "The run keeps its stored split. A new run would keep more patients or duplicates together."
)
SPLIT_RULE_VERSION = 2
"""The version of the split rule. Version 1 ignored near-duplicates and columns like Patient No."""


class InputStore(Protocol):
    """The model inputs of a manifest, indexed by manifest row."""

    hashes: Int[np.ndarray, " images"]

    @property
    def read_batch(self) -> Callable[..., Any]:
        """A function from row indices to the inputs of those rows."""


@dataclasses.dataclass(frozen=True)
class Dataset[Inputs: InputStore]:
    """The base class of a training run's data: a split manifest with its inputs and labels."""

    item_name: ClassVar[str] = "images"
    """The plural noun for the rows, in messages."""
    manifest: Manifest
    inputs: Inputs
    classes: tuple[str, ...]
    labels: Int[np.ndarray, " images"]
    duplicate_groups: Int[np.ndarray, " images"]
    predefined_splits: pd.Series
    """The split that each row has in the source data. Empty if it has none, or with folds."""
    split_rule_version: int = SPLIT_RULE_VERSION

    @classmethod
    def from_manifest(
        cls,
        data_config: DataConfig,
        source_manifest: Manifest,
        classes: tuple[str, ...],
        inputs: Inputs,
        duplicate_groups: Int[np.ndarray, " images"],
    ) -> Self:
        """Builds a dataset by assigning and validating the splits of `source_manifest`."""
        source_rows = source_manifest.rows
        fold = (data_config.fold, data_config.folds) if data_config.folds else None
        is_split_per_image = (
            source_manifest.gashissdb_subset
            and data_config.paper_split
            and not source_manifest.has_groups
        )
        group_ids = None
        if not is_split_per_image:
            group_ids = _compute_split_group_ids(
                source_rows["group"], inputs.hashes, duplicate_groups
            )
        manifest = assign_splits(source_manifest, data_config.split_seed, group_ids, fold)
        validate_splits(manifest, classes, cls.item_name)
        notes = list(source_manifest.notes)
        if source_manifest.has_splits:
            missing_splits = sorted(set(SPLITS) - set(source_rows["split"]))
            if fold:
                notes.append(
                    f"The folds are drawn from all the {cls.item_name}, and the predefined splits "
                    "are ignored."
                )
            elif missing_splits:
                notes.append(
                    f"Splits that the data lacks are drawn from the training {cls.item_name}: "
                    f"{', '.join(missing_splits)}."
                )
        return cls(
            manifest=dataclasses.replace(manifest, notes=tuple(notes)),
            inputs=inputs,
            classes=classes,
            labels=encode_labels(source_rows["label"], classes),
            duplicate_groups=duplicate_groups,
            predefined_splits=pd.Series("", source_rows.index) if fold else source_rows["split"],
        )

    @property
    def input_spec(self) -> InputSpec:
        """The size and scale of the patches or tiles, and the network's input size."""
        raise NotImplementedError

    @property
    def feature_metadata(self) -> dict[str, Any] | None:
        """The description of the tile features for model.json, or None for patches."""
        return None

    def write_model_assets(self, model_directory: Path) -> None:
        """Writes the data-dependent files that a model needs besides its weights, if missing."""
        raise NotImplementedError

    def _format_input_summary(self) -> str:
        """Formats the size and scale of the inputs for `log_summary`."""
        raise NotImplementedError

    @property
    def split_counts(self) -> dict[str, dict[str, int | None]]:
        """The number of images and of groups in each split. The latter is None without groups."""
        groups_by_split = {
            split: self.manifest.rows["group"][self.get_split_indices(split)] for split in SPLITS
        }
        return {
            split: {"images": len(groups), "groups": len(set(groups) - {""}) or None}
            for split, groups in groups_by_split.items()
        }

    def get_split_indices(self, split: str) -> Int[np.ndarray, " rows"]:
        """Returns the indices of the manifest rows in `split`."""
        return np.flatnonzero(self.manifest.rows["split"] == split)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the inputs, labels, groups and splits. It doesn't depend on file paths."""
        rows = self.manifest.rows
        return compute_data_fingerprint(
            self.inputs.hashes, rows["label"], rows["group"], rows["split"]
        )

    @functools.cached_property
    def rows(self) -> pd.DataFrame:
        """The manifest rows, with the class `index`, `pixel_hash` and the duplicate columns."""
        rows = self.manifest.rows.assign(index=self.labels, pixel_hash=self.inputs.hashes)
        return add_duplicate_columns(rows, self.duplicate_groups)

    def restore_split(self, workdir: Path) -> Self:
        """Returns this dataset with the split that the run in `workdir` stored, if there is one.

        A run keeps its split even if this release would find other duplicates or groups. If the
        data doesn't match that split, the dataset is unchanged, and resuming is rejected later.
        """
        stored_record = read_existing_run_record(workdir)
        split_path = workdir / SPLIT_FILENAME
        if stored_record is None or not split_path.exists():
            return self
        stored_rows = read_csv(split_path)
        if len(stored_rows) != len(self.labels):
            return self
        rows = self.manifest.rows
        rule_version = stored_record.get("split_rule", 1)
        predefined = self.predefined_splits
        # The run assigned the rows without a split, and drew missing splits from the training rows.
        was_assigned = (predefined == "") | (
            (predefined == TRAIN) & ~stored_rows["split"].isin(set(predefined))
        )
        groups = stored_rows["group"] if rule_version == 1 else rows["group"]
        manifest = self.manifest.with_rows(
            rows.assign(group=groups, split=stored_rows["split"].where(was_assigned, predefined))
        )
        if not manifest.rows.equals(rows):
            manifest = dataclasses.replace(manifest, notes=(RESTORED_SPLIT_NOTE,))
        restored = dataclasses.replace(self, manifest=manifest, split_rule_version=rule_version)
        return restored if restored.fingerprint == stored_record["data_fingerprint"] else self

    def log_summary(self) -> None:
        """Logs the data source, the class counts of each split, any notes, and the duplicates."""
        summary = (
            f"Data: {self.manifest.source}, {len(self.labels):,} {self.item_name} of "
            f"{self._format_input_summary()}."
        )
        if len(self.classes) == 2:
            summary += f" The positive class is {self.classes[1]}."
        log_message(summary)
        counts_by_split = [
            np.bincount(self.labels[self.get_split_indices(split)], minlength=len(self.classes))
            for split in SPLITS
        ]
        table_rows = [
            [class_name, *(f"{counts[class_index]:,}" for counts in counts_by_split)]
            for class_index, class_name in enumerate(self.classes)
        ]
        if self.manifest.has_groups:
            group_counts = [f"{counts['groups']:,}" for counts in self.split_counts.values()]
            table_rows.append(["(groups)", *group_counts])
        print_table(("Class", *SPLITS), table_rows)
        for note in (
            *validate_splits(self.manifest, self.classes, self.item_name),
            *self.manifest.notes,
        ):
            log_message(note)
        duplicate_count = self.rows.duplicated("copy_set", keep=False).sum()
        if duplicate_count:
            cross_split_count = self.rows["copy_crosses"].sum()
            if cross_split_count:
                location = f"{cross_split_count:,} of them in another split, which is data leakage"
            else:
                location = "always in the same split"
            log_message(
                f"{duplicate_count:,} {self.item_name} have a duplicate or near-duplicate, "
                f"{location}."
            )


class PatchDataset(Dataset[ImageCache]):
    """A dataset of decoded patches, for a patch-level model."""

    @property
    def input_spec(self) -> InputSpec:
        return self.inputs.input_spec

    def write_model_assets(self, model_directory: Path) -> None:
        """Fits and saves the out-of-distribution (OOD) detector, unless the model has one."""
        if not (model_directory / OOD_DETECTOR_FILENAME).exists():
            training_features = self.inputs.ood_features[self.get_split_indices(TRAIN)]
            validation_features = self.inputs.ood_features[self.get_split_indices(VAL)]
            detector = OodDetector.fit(training_features, validation_features)
            save_ood_detector(model_directory, detector)

    def _format_input_summary(self) -> str:
        width, height = self.input_spec.patch_size
        summary = f"{width} x {height} px"
        if self.input_spec.patch_microns:
            summary += f" at {self.input_spec.patch_microns / width:.3g} µm per pixel"
        if self.inputs.other_size_count:
            summary += f" ({self.inputs.other_size_count:,} of other sizes)"
        return f"{summary}, input size {self.input_spec.image_size} px"

    def log_summary(self) -> None:
        super().log_summary()
        if self.inputs.other_scale_count:
            log_message(
                f"{self.inputs.other_scale_count:,} images at other scales are rescaled to the "
                "dataset's µm per pixel."
            )


def load_patch_dataset(
    data_config: DataConfig, size_multiple: int, source: DataSource | None = None
) -> PatchDataset:
    """Lists, decodes and splits the patches of `source`, which defaults to `data.path`.

    `size_multiple` is the divisor of the network's input size.
    """
    manifest = _load_source_manifest(data_config, data_config.path if source is None else source)
    manifest = relabel_manifest(manifest, data_config.merge_classes, data_config.leave_out_classes)
    classes = resolve_classes(manifest, data_config.positive_class, data_config.class_order)
    images = ImageCache(
        manifest,
        image_size=data_config.image_size,
        resize_any=data_config.resize_any,
        size_multiple=size_multiple,
        min_image_size=data_config.least_image_size,
    )
    duplicate_groups = find_duplicate_groups(list(manifest.rows["path"]))
    return PatchDataset.from_manifest(data_config, manifest, classes, images, duplicate_groups)


def _compute_split_group_ids(
    groups: pd.Series, hashes: np.ndarray, duplicate_groups: np.ndarray
) -> np.ndarray:
    """Returns an ID per image that is equal for images linked by their groups or duplicates.

    The ID is the smallest group name among the linked images or, without groups, the smallest
    pixel hash, so it doesn't depend on file paths.
    """
    if any(groups):
        names = groups
    else:
        # Identical blank patches aren't a duplicate group, so number the repeats of a hash.
        hash_strings = pd.Series(hashes).astype(str)
        repeat_indices = hash_strings.groupby(hashes).cumcount()
        names = hash_strings + repeat_indices.map(lambda index: f"+{index}" if index else "")
    ranks, sorted_names = pd.factorize(names, sort=True)
    cluster_ids = compute_cluster_ids(list(groups), duplicate_groups)
    return np.asarray(sorted_names)[pd.Series(ranks).groupby(cluster_ids).transform("min")]


def _load_source_manifest(data_config: DataConfig, source: DataSource | None) -> Manifest:
    """Loads the manifest of `source` or, if that is None, of the dataset in `data.without_path`."""
    if source is not None:
        return load_manifest(source, data_config.subset, data_config.group_pattern, data_config.mpp)
    if data_config.without_path is None or data_config.group_pattern:
        raise UserError("data.path is not set. Add --config.data.path=DIRECTORY or a CSV file.")
    if data_config.without_path == "synthetic":
        manifest = load_synthetic_manifest()
    else:
        manifest = read_gashissdb(None, data_config.subset)
    return manifest.with_rows(manifest.rows.assign(mpp=data_config.mpp or np.nan))
