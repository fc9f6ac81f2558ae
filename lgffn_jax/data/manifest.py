"""Defines the manifest: the table of labeled images that every data source produces."""

import collections
import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int

from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.imaging.mpp import ImageFile
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.serialization import compute_digest
from lgffn_jax.system.tables import write_csv

MANIFEST_COLUMNS = ("path", "label", "group", "split")
TRAIN = "train"
VAL = "val"
TEST = "test"
SPLITS = (TRAIN, VAL, TEST)
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
NO_GROUP_COLUMN_NOTE = (
    "No column is used as the group. If rows share a patient, name that column group."
)
GROUPS_FROM_NAMES_NOTE = "Groups are taken from the file names."
MAX_LISTED_CLASSES = 12
"""The number of classes that a message lists before it truncates."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A dataset's files, with their labels, groups and splits."""

    rows: pd.DataFrame
    """The string columns `MANIFEST_COLUMNS`, sorted by absolute path. An unknown group or split is
    an empty string. The column `mpp` is µm per pixel, or NaN if unknown."""
    source: str
    """The dataset's name in messages and reports."""
    empty_classes: tuple[str, ...] = ()
    """The classes that have a directory but no images."""
    gashissdb_subset: int | None = None
    is_synthetic: bool = False
    notes: tuple[str, ...] = ()
    """Sentences on what the reader selected or excluded, shown in every summary and report."""

    @property
    def has_groups(self) -> bool:
        """Whether any row has a group."""
        return bool((self.rows["group"] != "").any())

    @property
    def has_splits(self) -> bool:
        """Whether any row has a split."""
        return bool((self.rows["split"] != "").any())

    def with_rows(self, rows: pd.DataFrame) -> "Manifest":
        """Returns a copy of the manifest with `rows`, reindexed from 0."""
        return dataclasses.replace(self, rows=rows.reset_index(drop=True))

    def get_image_files(self) -> list[ImageFile]:
        """Returns the path and µm per pixel of each row."""
        return rows_to_image_files(self.rows)

    def save(self, path: Path) -> None:
        """Writes the manifest as CSV, with an `mpp` column only if some row has a value."""
        table = self.rows[list(MANIFEST_COLUMNS)]
        has_mpp = self.rows["mpp"].notna()
        if has_mpp.any():
            table = table.assign(mpp=self.rows["mpp"].astype(object).where(has_mpp, ""))
        write_csv(path, list(table), table.itertuples(index=False))


def rows_to_image_files(rows: pd.DataFrame) -> list[ImageFile]:
    """Converts manifest rows to `ImageFile`s, with None for an unknown `mpp`."""
    pairs = zip(rows["path"], rows["mpp"].fillna(0).tolist(), strict=True)
    return [ImageFile(path, mpp or None) for path, mpp in pairs]


def build_manifest(rows: Iterable[tuple[str, str, str, str]], source: str | Path) -> Manifest:
    """Builds a manifest from (path, label, group, split) rows.

    Labels that are equal under `normalize_name` all get their most frequent spelling.

    Raises:
        UserError: If there are no rows.
    """
    sorted_rows = sorted(rows)
    if not sorted_rows:
        raise UserError(
            f"{source} has no images. Expected ROOT/CLASS/*.png, or a CSV that lists them."
        )
    # The dtype is object, since a file name need not be valid Unicode.
    table = pd.DataFrame(sorted_rows, columns=list(MANIFEST_COLUMNS), dtype=object)
    label_by_key: dict[str, str] = {}
    for label, _ in collections.Counter(table["label"]).most_common():
        label_by_key.setdefault(normalize_name(label), unicodedata.normalize("NFC", label).strip())
    table["label"] = [label_by_key[normalize_name(label)] for label in table["label"]]
    return Manifest(table.assign(mpp=math.nan), str(source))


def extract_groups_from_names(paths: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    """Returns the first capture group of `pattern` in each file name, or "" without a match.

    If `pattern` has no capture group, the whole match is used.
    """
    capture_index = 1 if pattern.groups else 0
    groups = []
    for path in paths:
        match = pattern.search(Path(path).name)
        group = match[capture_index] if match else None
        groups.append(group or "")
    return groups


def assign_groups_by_pattern(manifest: Manifest, pattern: str) -> Manifest:
    """Fills the group column by matching the regular expression `pattern` in each file name.

    Raises:
        UserError: If `pattern` is invalid or fails on a name, or the manifest already has groups.
    """
    option = f"The group pattern {pattern} (--group-pattern or data.group_pattern)"
    try:
        compiled_pattern = re.compile(pattern)
    except re.error as error:
        raise UserError(f"{option} is not a valid regular expression: {error}.") from None
    if manifest.has_groups:
        raise UserError(f"{option} conflicts with the groups of {manifest.source}. Remove it.")
    names = [Path(path).name for path in manifest.rows["path"]]
    groups = extract_groups_from_names(names, compiled_pattern)
    if unmatched_names := [name for name, group in zip(names, groups, strict=True) if not group]:
        raise UserError(f"{option} finds no group in {format_truncated_list(unmatched_names)}.")
    notes = (
        *(note for note in manifest.notes if note != NO_GROUP_COLUMN_NOTE),
        GROUPS_FROM_NAMES_NOTE,
    )
    return dataclasses.replace(manifest, rows=manifest.rows.assign(group=groups), notes=notes)


def find_cross_split_groups(manifest: Manifest) -> list[str]:
    """Returns the groups that occur in more than one split."""
    rows = manifest.rows[manifest.rows["group"] != ""]
    split_counts = rows.groupby("group")["split"].nunique()
    return list(split_counts.index[split_counts > 1])


def format_label_counts(labels: Iterable[str], classes: Iterable[str] = ()) -> str:
    """Formats label counts, as in "Abnormal 12, Normal 15". `classes` are listed even at 0."""
    counts = {**dict.fromkeys(classes, 0), **collections.Counter(labels)}
    return format_truncated_list(
        [f"{label} {count:,}" for label, count in sorted(counts.items())], MAX_LISTED_CLASSES
    )


def add_duplicate_columns(
    rows: pd.DataFrame, duplicate_groups: Int[np.ndarray, " images"]
) -> pd.DataFrame:
    """Adds `copy_set`, the duplicate group, and `copy_crosses`: whether that group spans splits."""
    crosses_splits = rows["split"].groupby(duplicate_groups).transform("nunique") > 1
    return rows.assign(copy_set=duplicate_groups, copy_crosses=crosses_splits)


def compute_data_fingerprint(*columns: Sequence[object] | pd.Series | np.ndarray) -> str:
    """Computes a digest of the rows of `columns`.

    Callers pass pixel hashes and labels, not paths, so that moving the files doesn't change it.
    """
    return compute_digest(zip(*(map(str, column) for column in columns), strict=True))
