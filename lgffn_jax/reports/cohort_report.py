"""Writes a cohort's slides.csv, and the index.html that displays it."""

import secrets
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from lgffn_jax.reports.columns import get_prediction_columns
from lgffn_jax.reports.heatmap import THUMBNAIL_FILENAME
from lgffn_jax.reports.html import write_html_page
from lgffn_jax.slides.job_state import (
    HEATMAP_FILENAME,
    SLIDES_CSV_FILENAME,
    TILES_CSV_FILENAME,
    TILES_GEOJSON_FILENAME,
    SlideSummaryRow,
)
from lgffn_jax.system.tables import write_csv

COHORT_REPORT_FILENAME = "index.html"
MAX_CLASS_COLUMNS = 10


def write_cohort_report(
    rows: Mapping[str, SlideSummaryRow],
    classes: Sequence[str],
    model_description: str,
    output_directory: Path,
    is_slide_level: bool = False,
) -> pd.DataFrame:
    """Writes slides.csv and index.html, and returns the table in slides.csv.

    Args:
        rows: The summary row of each slide, by slide name.
        classes: The model's class names.
        model_description: The text that identifies the model in index.html.
        output_directory: The directory of both files.
        is_slide_level: Whether the model predicts one class per slide. If so, the report has the
            slide-level probabilities instead of each class's fraction of the tissue.
    """
    columns = _list_csv_columns(classes, is_slide_level)
    csv_rows = [[name, *map(row.get, columns)] for name, row in rows.items()]
    write_csv(output_directory / SLIDES_CSV_FILENAME, ("slide", *columns), csv_rows)
    write_html_page(
        output_directory / COHORT_REPORT_FILENAME,
        "cohort.html",
        title="1 slide" if len(rows) == 1 else f"{len(rows):,} slides",
        model_description=model_description,
        is_slide_level=is_slide_level,
        numeric_columns=_select_numeric_columns(rows, classes, is_slide_level),
        slides=[
            {"name": name, "url": urllib.parse.quote(name, errors="surrogateescape"), "row": row}
            for name, row in rows.items()
        ],
        filenames={
            "thumbnail": THUMBNAIL_FILENAME,
            "heatmap": HEATMAP_FILENAME,
            "csv": TILES_CSV_FILENAME,
            "geojson": TILES_GEOJSON_FILENAME,
        },
        nonce=secrets.token_hex(16),
    )
    return pd.DataFrame(csv_rows, columns=["slide", *columns])


def _list_csv_columns(classes: Sequence[str], is_slide_level: bool) -> list[str]:
    """Returns the columns of slides.csv that follow "slide"."""
    columns = ["status"]
    if is_slide_level:
        columns += get_prediction_columns(classes)
    columns += ["tiles", "damaged_tiles", "tissue_mm2"]
    if not is_slide_level:
        columns += [f"{prefix}_{name}" for prefix in ("share", "max_prob") for name in classes]
    columns += ["mpp", "level", "seconds", "path", "message", "ink_mm2", "unfamiliar_share"]
    return columns


def _select_numeric_columns(
    rows: Mapping[str, SlideSummaryRow], classes: Sequence[str], is_slide_level: bool
) -> dict[str, tuple[str, str]]:
    """Returns the row key and format string of each numeric column of index.html, by heading.

    Only the `MAX_CLASS_COLUMNS` classes with the largest totals are included, and only columns for
    which some slide has a value.
    """
    prefix, class_format = ("prob", "{:.3f}") if is_slide_level else ("share", "{:.1%}")
    top_classes = sorted(
        classes, key=lambda name: -sum(row.get(f"{prefix}_{name}", 0) for row in rows.values())
    )[:MAX_CLASS_COLUMNS]
    columns = {
        "Tiles": ("tiles", "{:,}"),
        "Tissue, mm²": ("tissue_mm2", "{:.2f}"),
        **{name: (f"{prefix}_{name}", class_format) for name in classes if name in top_classes},
        "Ink, mm²": ("ink_mm2", "{:.2f}"),
        "Out-of-distribution": ("unfamiliar_share", "{:.1%}"),
    }
    return {
        heading: (key, format_string)
        for heading, (key, format_string) in columns.items()
        if any(key in row for row in rows.values())
    }
