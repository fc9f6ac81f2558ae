"""Reads the slides that a CSV or xlsx table lists, with their patient IDs and resolutions."""

import dataclasses
import unicodedata
from pathlib import Path

from lgffn_jax.data.sources.path_resolver import SlidePathResolver, open_slide_table
from lgffn_jax.data.sources.table import find_group_columns, select_group_column
from lgffn_jax.imaging.mpp import is_plausible_mpp
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.table_reader import TableSource

MAX_REPORTED_ROWS = 20
"""The maximum number of invalid rows that an error lists."""


@dataclasses.dataclass(frozen=True)
class SlideFile:
    """A slide's path, and what the user's inputs say about it."""

    path: Path
    name: str = ""
    """The file name, with as many parent directories as make it unique among the slides."""
    annotation_path: Path | None = None
    """The path of its region mask or annotation file, which may not exist."""
    patient: str = ""
    mpp: float | None = None
    """The µm per pixel that overrides the file's metadata."""


def read_slide_table(
    table_source: TableSource, path_resolver: SlidePathResolver
) -> tuple[list[SlideFile], str | None]:
    """Reads a table of slides.

    Returns:
        The slides, and the title of the column of patient IDs, or None if there is none.

    Raises:
        UserError: If the table is empty, or any row has an invalid slide, patient or mpp.
    """
    table, slide_column = open_slide_table(table_source)
    group_candidates = [
        column for column in find_group_columns(table.column_titles) if column != slide_column
    ]
    records = list(table.iter_records([slide_column, "mpp", *group_candidates]))
    if not records:
        raise UserError(f"{table_source} has a header but lists no slides.")
    group_column = select_group_column(group_candidates, records)
    group_title = table.column_titles[group_column] if group_column else None
    slides = []
    row_errors = []
    for row_number, cells in records:
        patient = cells[group_column] if group_column else ""
        mpp = _parse_number(cells.get("mpp", ""))
        try:
            path = path_resolver.resolve_path(cells[slide_column])
            if group_column and not patient:
                raise UserError(f"no {group_title}, though other rows have one")
            if mpp is not None and not is_plausible_mpp(mpp):
                raise UserError(
                    f"the mpp {cells['mpp']} is not a plausible µm per pixel for a microscope"
                )
            slides.append(SlideFile(path, patient=unicodedata.normalize("NFC", patient), mpp=mpp))
        except UserError as error:
            row_errors.append(f"  row {row_number}: {error}")
    if row_errors:
        summary = (
            f"{table_source} has {len(row_errors):,} of {len(records):,} rows that can't be used. "
            "Correct them, or set the slide directory with --slides-in:"
        )
        raise UserError("\n".join([summary, *row_errors[:MAX_REPORTED_ROWS]]))
    return slides, group_title


def _parse_number(text: str) -> float | None:
    """Parses a number with a decimal point or comma. Returns None if empty, and NaN if invalid."""
    try:
        return float(text.replace(",", ".")) if text else None
    except ValueError:
        return float("nan")
