"""Reads and validates a manifest from a CSV or xlsx file or a DataFrame.

Also detects the group column, which identifies each row's patient, case or slide.
"""

import collections
import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lgffn_jax.data.discovery import normalize_name, to_absolute_path
from lgffn_jax.data.manifest import NO_GROUP_COLUMN_NOTE, SPLIT_ALIASES, Manifest, build_manifest
from lgffn_jax.imaging.mpp import MAX_MPP, MIN_MPP
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.table_reader import TableReader, TableRecord, TableSource

MAX_LISTED_COLUMNS = 30

_ID_TERMS = "id|no|nr|n|num|number|nummer|numero|name|code"
_ID_PREFIX_PATTERN = (
    f"(?:{_ID_TERMS}|of|de|du|del|anon|anonymi[sz]ed|anonymous|pseudo|pseudonymi[sz]ed|deid|"
    "deidentified|hashed|unique|study|source|parent|original|orig|bcr|tcga){0,3}"
)
_ID_SUFFIX_PATTERN = (
    f"(?:{_ID_TERMS}|ids|uu?id|identifier|barcode|key|ref|reference|index|idx|hash|pseudonym|anon|"
    "anonymi[sz]ed|submitter|study|file|path){1,3}"
)


def _build_column_pattern(nouns: str, ambiguous_nouns: str) -> str:
    """Builds a regex for a noun with only identifier affixes: patient_id, but not patient_age.

    Both arguments are regex alternations. `ambiguous_nouns` match only with an identifier suffix.
    """
    return (
        f"{_ID_PREFIX_PATTERN}"
        f"(({nouns})({_ID_SUFFIX_PATTERN})?|({ambiguous_nouns}){_ID_SUFFIX_PATTERN})"
    )


# Coarsest first: a patient has cases, and a case has slides, so a finer grouping would leak.
# Without an identifier suffix, pT is a tumor stage and "specimen" is a specimen type.
_GROUP_COLUMN_PATTERNS = (
    "group(id)?",
    _build_column_pattern("patiente?|pa[cz]iente|pat|pid|mrn", "pt|patienten|medicalrecord"),
    _build_column_pattern("subject|u?subj|participant|donor", "person|individual|animal|mouse"),
    _build_column_pattern("case|accession", "fall"),
    f"(specimen|biopsy|block){_ID_SUFFIX_PATTERN}",
    _build_column_pattern("slide|wsi", "wholeslide|wholeslideimage"),
    f"(group|sample){_ID_SUFFIX_PATTERN}",
)


def _rank_group_column(name: str) -> int | None:
    """Returns the index of the first of `_GROUP_COLUMN_PATTERNS` that matches `name`, or None."""
    key = re.sub("[^a-z0-9]", "", unicodedata.normalize("NFKD", name).casefold())
    for rank, pattern in enumerate(_GROUP_COLUMN_PATTERNS):
        if re.fullmatch(pattern, key):
            return rank
    return None


def find_group_columns(names: Iterable[str]) -> list[str]:
    """Returns the column names that identify a patient, a case or a slide, coarsest first."""
    ranks = {name: rank for name in names if (rank := _rank_group_column(name)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def select_group_column(candidates: Sequence[str], records: Sequence[TableRecord]) -> str | None:
    """Returns the first column in `candidates` that has a nonempty cell, or None."""
    return next((name for name in candidates if any(cells[name] for _, cells in records)), None)


def format_column_notes(
    column_titles: Mapping[str, str], group_column: str | None, used_columns: Iterable[str]
) -> list[str]:
    """Formats the notes that name the group column and the unused columns.

    A patient column that was silently unused would spread patients across splits.
    """
    titles = {name: title.rstrip(".") for name, title in column_titles.items()}
    if group_column:
        notes = [f"Groups are taken from the column {titles[group_column]}."]
    else:
        notes = [NO_GROUP_COLUMN_NOTE]
    used_names = {group_column, *used_columns}
    if unused_titles := [title for name, title in titles.items() if name not in used_names]:
        title_list = format_truncated_list(unused_titles, MAX_LISTED_COLUMNS)
        notes.append(f"Columns that are not used: {title_list}.")
    return notes


class ManifestRow(NamedTuple):
    """One parsed row of a manifest table."""

    row_number: int
    """The row's number in error messages, as a spreadsheet shows it."""
    path: str
    label: str
    group: str
    split: str
    mpp: float
    """µm per pixel, or NaN."""


def read_manifest_rows(source: TableSource) -> list[ManifestRow]:
    """Reads a table's rows with absolute paths. Labels are optional, and conflicts are allowed."""
    rows, _ = _read_rows_and_notes(source, ("path",))
    return rows


def _read_rows_and_notes(
    source: TableSource, required_columns: tuple[str, ...]
) -> tuple[list[ManifestRow], list[str]]:
    """Reads a table's rows and its column notes. Every row must fill `required_columns`."""
    reader = TableReader(source, required_columns)
    used_columns = ("path", "label", "split", "mpp")
    group_candidates = find_group_columns(reader.column_titles)
    records = list(reader.iter_records([*used_columns, *group_candidates]))
    if not records:
        raise UserError(f"{source} has a header but lists no images.")
    for column in required_columns:
        incomplete_row_numbers = (row_number for row_number, cells in records if not cells[column])
        _reject_rows(source, f"no {column}", incomplete_row_numbers)
    group_column = select_group_column(group_candidates, records)
    paths = [_resolve_image_path(source.parent, cells["path"]) for _, cells in records]
    rows = parse_manifest_rows(source, records, paths, "label", group_column)
    return rows, format_column_notes(reader.column_titles, group_column, used_columns)


def parse_manifest_rows(
    source: TableSource,
    records: list[TableRecord],
    paths: list[str],
    label_column: str,
    group_column: str | None,
) -> list[ManifestRow]:
    """Converts table records to manifest rows, given the resolved path of each in `paths`."""
    mpp_values = _parse_mpp_column(source, records)
    return [
        ManifestRow(
            row_number=row_number,
            path=path,
            label=cells.get(label_column, ""),
            group=cells[group_column] if group_column else "",
            split=cells.get("split", ""),
            mpp=mpp,
        )
        for (row_number, cells), path, mpp in zip(records, paths, mpp_values, strict=True)
    ]


def _parse_mpp_column(source: TableSource, records: list[TableRecord]) -> list[float]:
    """Returns each record's µm per pixel, or NaN for an empty cell. Accepts a decimal comma."""
    texts = pd.Series([cells.get("mpp", "") for _, cells in records], dtype=object)
    values = pd.to_numeric(texts.str.replace(",", "."), errors="coerce").astype(float)
    if invalid_indices := list(texts.index[(texts != "") & ~values.between(MIN_MPP, MAX_MPP)]):
        reason = (
            f"the mpp {texts[invalid_indices[0]]} is invalid. Give µm per pixel as a number from "
            f"{MIN_MPP} to {MAX_MPP:g}, or leave the cell empty"
        )
        _reject_rows(source, reason, (records[index][0] for index in invalid_indices))
    return values.tolist()


def read_manifest_table(source: TableSource, *, allow_leakage: bool = False) -> Manifest:
    """Reads a table with path and label columns into a validated manifest."""
    rows, notes = _read_rows_and_notes(source, ("path", "label"))
    return build_validated_manifest(source, rows, notes, allow_leakage=allow_leakage)


def build_validated_manifest(
    source: TableSource, rows: list[ManifestRow], notes: list[str], *, allow_leakage: bool = False
) -> Manifest:
    """Validates `rows`, and builds a manifest with one row for each path.

    Args:
        source: The table, which errors name.
        rows: The table's rows.
        notes: The manifest's notes. A note on repeated rows is appended in place.
        allow_leakage: Whether a group may span splits.

    Raises:
        UserError: If a group or split is missing from only some rows, a split is unknown, rows
            conflict, or a file doesn't exist.
    """
    for column in ("group", "split"):
        if any(getattr(row, column) for row in rows):
            incomplete_row_numbers = (row.row_number for row in rows if not getattr(row, column))
            _reject_rows(source, f"no {column}, though other rows have one", incomplete_row_numbers)
    unknown_split_rows = [
        row for row in rows if row.split and normalize_name(row.split) not in SPLIT_ALIASES
    ]
    if unknown_split_rows:
        reason = f"the split {unknown_split_rows[0].split} is not train, val or test"
        _reject_rows(source, reason, (row.row_number for row in unknown_split_rows))
    rows = [
        row._replace(
            split=SPLIT_ALIASES.get(normalize_name(row.split), ""),
            group=unicodedata.normalize("NFC", row.group),
        )
        for row in rows
    ]
    _reject_ambiguous_names(source, rows)
    for column in ("label", "group", "split", "mpp"):
        _reject_conflicts(source, rows, key_column="path", value_column=column)
    if not allow_leakage:
        _reject_conflicts(source, rows, key_column="group", value_column="split")
    if missing_file_rows := [row for row in rows if not os.path.isfile(row.path)]:
        reason = (
            f"no such file as {missing_file_rows[0].path}. "
            "Paths are relative to the manifest's directory"
        )
        _reject_rows(source, reason, (row.row_number for row in missing_file_rows))
    row_by_path = {row.path: row for row in rows}
    if repeated_count := len(rows) - len(row_by_path):
        notes.append(f"{repeated_count:,} rows repeat an earlier one and count once.")
    manifest = build_manifest(
        ((row.path, row.label, row.group, row.split) for row in row_by_path.values()), str(source)
    )
    table = manifest.rows.assign(mpp=[row_by_path[path].mpp for path in manifest.rows["path"]])
    return dataclasses.replace(manifest, rows=table, notes=tuple(notes))


def _resolve_image_path(directory: Path, path: str) -> str:
    """Resolves a path cell against `directory`, accepting backslashes and either Unicode form.

    macOS and Windows store an accented character differently, as NFD and NFC.
    """
    path = os.path.expanduser(path.replace("\\", "/"))
    if not path.isascii():
        variants = path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
        path = next((variant for variant in variants if os.path.exists(directory / variant)), path)
    return str(to_absolute_path(directory / path))


def _reject_rows(source: TableSource, reason: str, row_numbers: Iterable[int]) -> None:
    """Raises a `UserError` that lists `row_numbers` and gives `reason`, unless there are none."""
    row_numbers = list(row_numbers)
    if row_numbers:
        noun = "rows" if len(row_numbers) > 1 else "row"
        raise UserError(f"{source}, {noun} {format_truncated_list(row_numbers)}: {reason}.")


def _index_first_rows(entries: Iterable[tuple[str, str, int]]) -> dict[str, dict[str, int]]:
    """Converts (key, value, row number) entries to {key: {value: first row number}}."""
    first_rows: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for key, value, row_number in entries:
        first_rows[key].setdefault(value, row_number)
    return first_rows


def _reject_conflicts(
    source: TableSource, rows: list[ManifestRow], key_column: str, value_column: str
) -> None:
    """Raises `UserError` if rows with the same nonempty `key_column` differ in `value_column`."""
    entries = (
        (getattr(row, key_column), normalize_name(str(getattr(row, value_column))), row.row_number)
        for row in rows
    )
    for key, row_number_by_value in _index_first_rows(entries).items():
        if key and len(row_number_by_value) > 1:
            values = ", ".join(row_number_by_value)
            reason = f"the {key_column} {key} has more than one {value_column} ({values})"
            _reject_rows(source, reason, row_number_by_value.values())


def _reject_ambiguous_names(source: TableSource, rows: list[ManifestRow]) -> None:
    """Raises `UserError` if names differ only in a trailing period or, for groups, in case.

    P01 and p01 may be one patient or two, and a wrong guess would leak between splits.
    """
    groups = ((row.group, row.row_number) for row in rows)
    labels = ((normalize_name(row.label), row.row_number) for row in rows)
    for noun, numbered_names in (("groups", groups), ("labels", labels)):
        entries = (
            (normalize_name(name).rstrip("."), name, row_number)
            for name, row_number in numbered_names
        )
        for row_number_by_name in _index_first_rows(entries).values():
            if len(row_number_by_name) > 1:
                reason = (
                    f"the {noun} {' and '.join(row_number_by_name)} differ only in letter case "
                    "or a trailing period. Use one name"
                )
                _reject_rows(source, reason, row_number_by_name.values())
