"""Prevents data leakage by excluding a model's training images and patients from its evaluation.

A model directory gets shared, so it stores only the images' pixel hashes. Patient IDs, the `group`
column of a manifest, stay in the run directory.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from lgffn_jax.artifacts.metadata import load_metadata, load_training_hashes, save_training_hashes
from lgffn_jax.artifacts.run_directory import (
    CONFIG_FILENAME,
    INITIALIZATION_DIRECTORY_NAME,
    SPLIT_FILENAME,
    find_run_directory,
)
from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.data.manifest import TRAIN, VAL, extract_groups_from_names
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.tables import read_csv, write_csv

CALIBRATION_SPLIT = "calibration"
FITTED_SPLITS = (TRAIN, VAL, CALIBRATION_SPLIT)
"""The splits that a model was trained, selected or calibrated on."""
GROUPS_FILENAME = "groups.csv"
"""The pretrained models' patient IDs, in a run's initialization directory."""
GROUP_TABLE_COLUMNS = ("group", "split")

NO_RUN_DIRECTORY_NOTE = (
    "The model is outside its run directory, which holds the only record of the training patient "
    "IDs. Patient overlap can't be checked, and any overlap inflates the metrics."
)
NO_INPUT_PATIENT_IDS_NOTE = (
    "The data has no patient IDs, so overlap with the training patients can't be checked."
)
NO_TRAINING_PATIENT_IDS_NOTE = (
    "The training data had no patient IDs, so overlap with these patients can't be checked."
)


class FilteredRows(NamedTuple):
    """The manifest rows that remain after excluding overlap with a model's training data."""

    rows: pd.DataFrame
    excluded_by_hash_count: int = 0
    excluded_by_patient_count: int = 0
    notes: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class TrainingDataIndex:
    """The pixel hashes and patient IDs of the data that a model was fitted on, by split."""

    hashes_by_split: Mapping[str, Int[np.ndarray, " _"]] = dataclasses.field(default_factory=dict)
    groups_by_split: Mapping[str, set[str]] | None = None
    """The patient IDs, or None if the model is outside its run directory."""
    group_pattern: str | None = None
    """The run's `data.group_pattern`, which also finds patient IDs in the names of new files."""
    item_name: str = "images"
    """What a row is called in messages: "images" or "slides"."""

    @classmethod
    def from_model_directory(cls, model_directory: Path) -> "TrainingDataIndex":
        """Loads a model's index, including patient IDs if the model is in its run directory."""
        metadata = load_metadata(model_directory)
        run_directory = find_run_directory(
            model_directory, metadata.training.get("data_fingerprint")
        )
        if run_directory is None:
            return cls(load_training_hashes(model_directory), item_name=metadata.item_name)
        table_paths = (
            run_directory / SPLIT_FILENAME,
            run_directory / INITIALIZATION_DIRECTORY_NAME / GROUPS_FILENAME,
            _get_calibration_groups_path(model_directory),
        )
        run_config = json.loads((run_directory / CONFIG_FILENAME).read_bytes())
        group_pattern = run_config["data"]["group_pattern"]
        return cls(
            hashes_by_split=load_training_hashes(model_directory),
            groups_by_split=_read_groups_by_split(table_paths),
            group_pattern=group_pattern,
            item_name=metadata.item_name,
        )

    @classmethod
    def from_initialization_directory(cls, directory: Path) -> "TrainingDataIndex":
        """Loads the index that `save_pretraining_index` wrote, or an empty one if there is none."""
        if not directory.exists():
            return cls()
        return cls(
            load_training_hashes(directory), _read_groups_by_split([directory / GROUPS_FILENAME])
        )

    def exclude_overlap(
        self, rows: pd.DataFrame, splits: Sequence[str], keep_same_ids: bool, flag: str
    ) -> FilteredRows:
        """Removes the rows whose pixel hash or patient ID occurs in `splits` of this index.

        Args:
            rows: A manifest, with `pixel_hash`, `group` and `path` columns.
            splits: The splits to compare against, among `FITTED_SPLITS`.
            keep_same_ids: Whether to keep the rows that match only by patient ID.
            flag: The command-line flag that sets `keep_same_ids`, for messages.

        Raises:
            UserError: No row remains.
        """
        matches_hash = np.isin(rows["pixel_hash"], self.get_hashes(splits))
        matches_id = ~matches_hash & self.get_known_group_mask(self._get_row_groups(rows), splits)
        notes = self.get_leakage_warnings(rows)
        is_excluded_by_id = np.zeros_like(matches_id) if keep_same_ids else matches_id
        flag_hint = f"If the IDs match only by coincidence, add {flag}."
        if matches_id.any():
            overlap = (
                f"{matches_id.sum():,} {self.item_name} of patients that the model was trained or "
                "selected on"
            )
            if keep_same_ids:
                notes.append(
                    f"Kept, since the IDs are declared to match by coincidence: {overlap}."
                )
            else:
                notes.append(f"Excluded: {overlap}. {flag_hint}")
        is_excluded = matches_hash | is_excluded_by_id
        if is_excluded.all():
            message = (
                f"The model was trained or selected on all {len(rows):,} of these {self.item_name}"
            )
            if is_excluded_by_id.any():
                message += f", or on their patients. {flag_hint}"
            else:
                message += "."
            command = "predict" if self.item_name == "images" else "slide"
            raise UserError(
                f"{message} Their metrics would be biased: pass other {self.item_name}, or use "
                f"`lgffn {command}`."
            )
        return FilteredRows(
            rows=rows[~is_excluded].reset_index(drop=True),
            excluded_by_hash_count=int(matches_hash.sum()),
            excluded_by_patient_count=int(is_excluded_by_id.sum()),
            notes=notes,
        )

    def get_known_group_mask(
        self, groups: Iterable[str], splits: Iterable[str]
    ) -> Bool[np.ndarray, " groups"]:
        """Returns whether each patient ID in `groups` occurs in `splits`, after normalizing IDs."""
        indexed_groups = {
            normalize_name(group)
            for split in splits
            for group in (self.groups_by_split or {}).get(split, ())
        }
        return np.array([normalize_name(group) in indexed_groups for group in groups], bool)

    def get_hashes(self, splits: Iterable[str]) -> Int[np.ndarray, " _"]:
        """Returns the concatenated pixel hashes of `splits`."""
        return np.concatenate(
            [self.hashes_by_split.get(split, np.empty(0, np.int64)) for split in splits]
        )

    def get_leakage_warnings(self, rows: pd.DataFrame) -> list[str]:
        """Returns the reasons, if any, why patient overlap with `rows` could go undetected."""
        if self.groups_by_split is None:
            return [NO_RUN_DIRECTORY_NOTE]
        has_training_ids = any(self.groups_by_split.values())
        has_input_ids = all(self._get_row_groups(rows))
        if has_training_ids and not has_input_ids:
            return [NO_INPUT_PATIENT_IDS_NOTE]
        if has_input_ids and not has_training_ids:
            return [NO_TRAINING_PATIENT_IDS_NOTE]
        return []

    def _get_row_groups(self, rows: pd.DataFrame) -> list[str]:
        """Returns each row's patient ID, using `group_pattern` if the `group` column is empty."""
        if any(rows["group"]) or not self.group_pattern:
            return list(rows["group"])
        return extract_groups_from_names(rows["path"], re.compile(self.group_pattern))


def save_pretraining_index(directory: Path, model_directories: Iterable[Path]) -> None:
    """Saves the merged index of the lgffn_jax models that initialize a run into `directory`.

    Their training data influences the new model too, so its evaluation must exclude that data.
    Their calibration data counts as validation data.
    """
    data_indexes = [TrainingDataIndex.from_model_directory(path) for path in model_directories]
    source_splits_by_split = {TRAIN: [TRAIN], VAL: [VAL, CALIBRATION_SPLIT]}
    # The empty index gives `np.concatenate` an array even when there is no model.
    hashes_by_split = {
        split: np.concatenate(
            [index.get_hashes(source_splits) for index in (TrainingDataIndex(), *data_indexes)]
        )
        for split, source_splits in source_splits_by_split.items()
    }
    save_training_hashes(directory, hashes_by_split)
    group_rows = {
        (group, TRAIN if split == TRAIN else VAL)
        for index in data_indexes
        for split, groups in (index.groups_by_split or {}).items()
        for group in groups
    }
    if group_rows:
        write_csv(directory / GROUPS_FILENAME, GROUP_TABLE_COLUMNS, sorted(group_rows))


def save_calibration_index(model_directory: Path, rows: pd.DataFrame | None) -> None:
    """Replaces the calibration split of a model's index with `rows`. None clears that split."""
    data_index = TrainingDataIndex.from_model_directory(model_directory)
    hashes = np.empty(0, np.int64) if rows is None else rows["pixel_hash"].to_numpy()
    save_training_hashes(model_directory, {**data_index.hashes_by_split, CALIBRATION_SPLIT: hashes})
    if data_index.groups_by_split is None:
        return
    groups_path = _get_calibration_groups_path(model_directory)
    groups_path.unlink(missing_ok=True)
    if rows is None:
        return
    groups = sorted(set(data_index._get_row_groups(rows)) - {""})
    if groups:
        write_csv(
            groups_path, GROUP_TABLE_COLUMNS, ((group, CALIBRATION_SPLIT) for group in groups)
        )


def _get_calibration_groups_path(model_directory: Path) -> Path:
    """Returns the path of the calibration patient IDs, a hidden file beside `model_directory`.

    Its name includes the directory's, since a run may hold a copy of the model for each site.
    """
    resolved_directory = model_directory.resolve()
    return resolved_directory.with_name(f".{resolved_directory.name}-calibration-groups.csv")


def _read_groups_by_split(table_paths: Iterable[Path]) -> dict[str, set[str]]:
    """Reads the patient IDs of each fitted split from those of the CSV files that exist."""
    tables = [read_csv(path) for path in table_paths if path.exists()]
    rows = pd.concat([pd.DataFrame(columns=list(GROUP_TABLE_COLUMNS)), *tables])
    return {split: set(rows["group"][rows["split"] == split]) - {""} for split in FITTED_SPLITS}
