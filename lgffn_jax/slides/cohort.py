"""Loads a manifest of slides with slide-level labels, from a table or class directories."""

import dataclasses
import os
from collections.abc import Sequence

from lgffn_jax.data.discovery import (
    DataSource,
    PathLike,
    normalize_name,
    to_absolute_path,
)
from lgffn_jax.data.manifest import Manifest
from lgffn_jax.data.sources.factory import finalize_manifest
from lgffn_jax.data.sources.image_folder import read_class_directories
from lgffn_jax.data.sources.path_resolver import SlidePathResolver, open_slide_table
from lgffn_jax.data.sources.table import (
    build_validated_manifest,
    find_group_columns,
    format_column_notes,
    parse_manifest_rows,
    select_group_column,
)
from lgffn_jax.slides.discovery import create_slide_path_resolver, list_slide_paths
from lgffn_jax.slides.factory import describe_slide_directory
from lgffn_jax.slides.slide_table import MAX_REPORTED_ROWS
from lgffn_jax.system.errors import UserError, format_name_suggestion
from lgffn_jax.system.table_reader import TableRecord, TableSource, resolve_table_source


def load_cohort_manifest(
    data: DataSource,
    label_columns: Sequence[str] = ("label",),
    slides_in: PathLike | None = None,
    group_pattern: str | None = None,
    mpp: float | None = None,
) -> Manifest:
    """Loads a manifest in which each row is a slide, a large image or an .h5 feature file.

    Args:
        data: A table of slides, or a directory with one subdirectory per class.
        label_columns: Candidate names of the table's label column. The first that exists is used.
        slides_in: The directory of the table's slides, if it isn't the table's own.
        group_pattern: A regular expression that extracts the group from each file name.
        mpp: The resolution of the slides, in µm per pixel.
    """
    slides_directory = to_absolute_path(slides_in) if slides_in else None
    if slides_directory and not slides_directory.is_dir():
        raise UserError(
            f"--slides-in or data.slides_in is {slides_directory}, which is not a directory."
        )
    if table_source := resolve_table_source(data):
        path_resolver = create_slide_path_resolver(
            table_source, slides_directory, include_feature_files=True
        )
        manifest = _read_cohort_table(table_source, label_columns, path_resolver)
    else:
        manifest = _read_cohort_directory(data)
    return finalize_manifest(manifest, group_pattern, mpp)


def _read_cohort_directory(data: DataSource) -> Manifest:
    """Reads class directories of slides into a manifest with one row per slide, not per file."""
    root = to_absolute_path(str(data))
    if not os.path.isdir(root):
        if root.exists():
            raise UserError(
                f"{data} is neither a CSV or xlsx table of slides nor a directory of classes."
            )
        raise UserError(f"The data path {data} doesn't exist.")
    slide_paths = list_slide_paths(root, include_feature_files=True)
    notes = [
        f"Excluded: {path.relative_to(root)}: {describe_slide_directory(path)}."
        for path in slide_paths
        if path.is_dir()
    ]
    file_names = {path.name for path in slide_paths if not path.is_dir()}
    if notes and not file_names:
        raise UserError(
            "\n  ".join([f"No slide of {root} can be used.", *notes[:MAX_REPORTED_ROWS]])
        )
    manifest = read_class_directories(root, lambda name: name in file_names)
    manifest = manifest.with_rows(
        manifest.rows[manifest.rows["path"].isin(set(map(str, slide_paths)))]
    )
    return dataclasses.replace(manifest, notes=(*manifest.notes, *notes))


def _read_cohort_table(
    table_source: TableSource, label_columns: Sequence[str], path_resolver: SlidePathResolver
) -> Manifest:
    """Reads a table of slides into a manifest, and excludes the rows that have no label."""
    table, slide_column = open_slide_table(table_source)
    columns_by_alias = {
        normalize_name(alias): column
        for column, title in table.column_titles.items()
        for alias in (column, title)
    }
    matching_columns = (columns_by_alias.get(normalize_name(name)) for name in label_columns)
    label_column = next(filter(None, matching_columns), None)
    if label_column is None:
        hint = format_name_suggestion(label_columns[0], table.column_titles.values())
        raise UserError(
            f"{table_source} has no column {label_columns[0]}. Set the label column with "
            f"data.label_column, or with --label-column in a command without a config. {hint}"
        )
    label_title = table.column_titles[label_column]
    used_columns = slide_column, label_column, "split", "mpp"
    group_candidates = [
        column for column in find_group_columns(table.column_titles) if column not in used_columns
    ]
    all_records = list(table.iter_records([*used_columns, *group_candidates]))
    records = [(row_number, cells) for row_number, cells in all_records if cells[label_column]]
    if not records:
        raise UserError(f"{table_source} has no row with a value in the column {label_title}.")
    group_column = select_group_column(group_candidates, records)
    notes = format_column_notes(table.column_titles, group_column, used_columns)
    if unlabeled_count := len(all_records) - len(records):
        notes.append(
            f"Excluded: {unlabeled_count:,} of {len(all_records):,} rows with no {label_title}."
        )
    paths = _resolve_slide_paths(table_source, records, slide_column, path_resolver)
    rows = parse_manifest_rows(table_source, records, paths, label_column, group_column)
    return build_validated_manifest(table_source, rows, notes)


def _resolve_slide_paths(
    table_source: TableSource,
    records: list[TableRecord],
    slide_column: str,
    path_resolver: SlidePathResolver,
) -> list[str]:
    """Returns each record's slide path, or raises one `UserError` for all the unresolved rows."""
    paths = []
    row_errors = []
    for row_number, cells in records:
        try:
            paths.append(str(path_resolver.resolve_path(cells[slide_column])))
        except UserError as error:
            row_errors.append(f"row {row_number}: {error}")
    if row_errors:
        summary = (
            f"{table_source} has {len(row_errors):,} of {len(records):,} rows that don't match "
            "exactly one file. Correct them, or set the slide directory with data.slides_in or "
            "--slides-in:"
        )
        raise UserError("\n  ".join([summary, *row_errors[:MAX_REPORTED_ROWS]]))
    return paths
