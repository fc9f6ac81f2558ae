"""Writes the output files of `lgffn inspect`, and prints its summary."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import pandas as pd

from lgffn_jax.data.audit import DatasetAudit
from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.reports.html import encode_thumbnail_uri, wrap_in_iframe, write_html_page
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.console import log_message, print_table
from lgffn_jax.system.errors import format_truncated_list
from lgffn_jax.system.tables import DisplayTable, write_csv

INSPECTION_SUMMARY_FILENAME = "inspection.json"
INSPECTION_REPORT_FILENAME = "inspection.html"
EXACT_DUPLICATES_FILENAME = "duplicates.csv"
NEAR_DUPLICATES_FILENAME = "near_copies.csv"
INSPECTION_FILENAMES = (
    INSPECTION_SUMMARY_FILENAME,
    INSPECTION_REPORT_FILENAME,
    EXACT_DUPLICATES_FILENAME,
    NEAR_DUPLICATES_FILENAME,
)
DUPLICATE_COLUMNS = (
    "set",
    "path",
    "label",
    "group",
    "split",
    "crosses_splits",
    "crosses_groups",
    "has_two_labels",
)
NO_FINDINGS_MESSAGE = "No unreadable files, duplicates or data leakage were found."
MAX_EXAMPLES_PER_CLASS = 36
MAX_DISPLAYED_CLASSES = 50
MAX_DISPLAYED_ROWS = 200
MAX_DISPLAYED_DUPLICATE_GROUPS = 12
MAX_IMAGES_PER_DUPLICATE_GROUP = 4
CONSOLE_TABLE_COUNT = 2
MAX_CONSOLE_ROWS = 20


@dataclasses.dataclass(frozen=True)
class DatasetStatistics:
    """The computed counts that the inspection report shows."""

    summary: dict[str, Any]
    """The contents of inspection.json."""
    image_counts_by_class: dict[str, int]
    class_counts_by_split: pd.DataFrame
    """The image count of each class (rows) in each split that the data has (columns)."""
    group_counts_by_class: dict[str, int] | None
    """The number of groups in each class, or None if the data has no groups."""
    class_counts_by_group: pd.DataFrame
    """The image count of each group (rows) in each class (columns)."""
    splits_by_group: dict[str, list[str]]
    size_counts: pd.Series
    """The image count by width, height, format and µm per pixel, the most frequent first."""
    size_outlier_count: int
    """The number of images whose size is too far from the most frequent one for training."""
    conflicting_mpps: list[float]
    """The distinct scales in µm per pixel, if they differ by more than `MAX_MPP_RATIO`."""
    missing_classes: list[tuple[str, str]]
    """The (class, split) pairs without an image."""


@dataclasses.dataclass(frozen=True, repr=False)
class InspectionResult:
    """The result of `inspect`, which a notebook displays as the HTML report."""

    summary: dict[str, Any]
    """The contents of inspection.json."""
    findings: list[str]
    """One sentence for each kind of problem that was found."""
    images: pd.DataFrame
    """The readable images, with their size, format and scale, and whether they are blank."""
    near_copies: pd.DataFrame
    """The rows of near_copies.csv: the images that have a duplicate or near-duplicate."""
    tables: dict[str, DisplayTable]
    """The report's tables, by title."""
    report_html: str

    def _repr_html_(self) -> str:
        return wrap_in_iframe(self.report_html)


def write_inspection_report(
    audit: DatasetAudit, statistics: DatasetStatistics, output_directory: Path
) -> InspectionResult:
    """Writes the files in `INSPECTION_FILENAMES`, and returns their contents."""
    summary = statistics.summary
    findings = _list_findings(audit, statistics)
    tables = {
        "Classes": _build_class_table(statistics),
        "Sizes and formats": _build_size_table(statistics.size_counts),
    }
    if summary["groups"]:
        tables["Groups"] = _build_group_table(statistics)
    if audit.read_errors:
        error_rows = [(error.path, error.reason) for error in audit.read_errors]
        tables["Unreadable files"] = DisplayTable(("File", "Cause"), error_rows)
    write_json(output_directory / INSPECTION_SUMMARY_FILENAME, summary)
    for filename, duplicates in (
        (EXACT_DUPLICATES_FILENAME, audit.exact_duplicates),
        (NEAR_DUPLICATES_FILENAME, audit.near_duplicates),
    ):
        rows = duplicates[list(DUPLICATE_COLUMNS)].itertuples(index=False)
        write_csv(output_directory / filename, DUPLICATE_COLUMNS, rows)
    report_html = write_html_page(
        output_directory / INSPECTION_REPORT_FILENAME,
        "inspection.html",
        title=f"Inspection of {Path(audit.manifest.source).name}",
        subtitle=_describe_counts(summary),
        findings=findings,
        no_findings_message=NO_FINDINGS_MESSAGE,
        notes=audit.manifest.notes,
        tables={
            title: DisplayTable(table.header, table.rows[:MAX_DISPLAYED_ROWS])
            for title, table in tables.items()
        },
        is_truncated=any(len(table.rows) > MAX_DISPLAYED_ROWS for table in tables.values()),
        duplicate_groups=_build_duplicate_previews(audit),
        examples_by_class=_sample_class_examples(audit.images),
    )
    return InspectionResult(
        summary=summary,
        findings=findings,
        images=audit.images,
        near_copies=audit.near_duplicates[list(DUPLICATE_COLUMNS)],
        tables=tables,
        report_html=report_html,
    )


def print_inspection_summary(result: InspectionResult, output_directory: Path) -> None:
    """Prints the counts, the class and size tables, the findings and the report's path."""
    log_message(f"{result.summary['source']}: {_describe_counts(result.summary)}.")
    for table in list(result.tables.values())[:CONSOLE_TABLE_COUNT]:
        print_table(table.header, table.rows[:MAX_CONSOLE_ROWS])
    for line in (*result.summary["notes"], *(result.findings or [NO_FINDINGS_MESSAGE])):
        log_message(line)
    for path, reason in result.summary["unreadable"].items():
        log_message(f"  {path}: {reason}")
    log_message(f"Report: {output_directory / INSPECTION_REPORT_FILENAME}")


def _describe_counts(summary: dict[str, Any]) -> str:
    """Returns a phrase with the numbers of images, classes and groups."""
    description = f"{summary['images']:,} images in {len(summary['classes'])} classes"
    if summary["groups"]:
        return f"{description} and {len(summary['groups']):,} groups"
    return f"{description}, with no groups"


def _list_findings(audit: DatasetAudit, statistics: DatasetStatistics) -> list[str]:
    """Returns one sentence for each kind of problem that the dataset has."""
    summary = statistics.summary
    exact_duplicate_detail = ""
    if summary["duplicate_sets"]:
        exact_duplicate_detail = (
            f"{summary['duplicate_sets']:,}, with {summary['surplus_copies']:,} redundant images"
        )
    near_duplicate_detail = ""
    if summary["near_copy_sets"]:
        near_duplicate_detail = (
            f"{summary['near_copy_sets']:,}, of {summary['images_with_a_copy']:,} images"
        )
    missing_classes = [f"{label} from {split}" for label, split in statistics.missing_classes]
    details_by_problem = {
        "Groups in more than one split (data leakage)": format_truncated_list(
            summary["groups_crossing_splits"]
        ),
        "Sets of duplicates that cross splits (data leakage)": summary["sets_crossing_splits"],
        "Sets of duplicates with conflicting labels": summary["sets_with_two_labels"],
        "Sets of duplicates that cross groups": summary["sets_crossing_groups"],
        "Sets of exact duplicates, including rotated and flipped ones": exact_duplicate_detail,
        "Sets of duplicates, near-duplicates and overlapping tiles": near_duplicate_detail,
        "Scales that differ, in µm per pixel": format_truncated_list(statistics.conflicting_mpps),
        "Empty class directories": format_truncated_list(audit.manifest.empty_classes),
        "Classes missing from a split": format_truncated_list(missing_classes),
        "Images too far from the most common size for training": statistics.size_outlier_count,
        "Unreadable files": len(audit.read_errors),
    }
    return [f"{problem}: {detail}." for problem, detail in details_by_problem.items() if detail]


def _build_class_table(statistics: DatasetStatistics) -> DisplayTable:
    """Tabulates each class's image count by split, its group count and its blank fraction."""
    split_counts = statistics.class_counts_by_split
    group_counts = statistics.group_counts_by_class
    blank_fractions = statistics.summary["blank_share"]
    header = ["Class", "Images", *split_counts.columns]
    if group_counts is not None:
        header.append("Groups")
    rows = []
    for label, image_count in statistics.image_counts_by_class.items():
        counts = [image_count, *split_counts.loc[label]]
        if group_counts is not None:
            counts.append(group_counts[label])
        blank_text = f"{blank_fractions[label]:.1%}" if label in blank_fractions else "n/a"
        rows.append([label, *(f"{count:,}" for count in counts), blank_text])
    return DisplayTable((*header, "Blank"), rows)


def _build_size_table(size_counts: pd.Series) -> DisplayTable:
    """Tabulates the image count of each combination of size, format and scale."""
    rows = [
        (f"{width} x {height}", image_format, mpp or "unknown", f"{count:,}")
        for (width, height, image_format, mpp), count in size_counts.items()
    ]
    return DisplayTable(("Size", "Format", "µm per pixel", "Images"), rows)


def _build_group_table(statistics: DatasetStatistics) -> DisplayTable:
    """Tabulates each group's image count by class, and its splits if the data has any."""
    counts = statistics.class_counts_by_group
    splits = {group: ", ".join(names) for group, names in statistics.splits_by_group.items()}
    if not any(splits.values()):
        return DisplayTable(("Group", *counts.columns), [list(row) for row in counts.itertuples()])
    rows = [[group, splits[group], *class_counts] for group, *class_counts in counts.itertuples()]
    return DisplayTable(("Group", "Split", *counts.columns), rows)


def _build_duplicate_previews(audit: DatasetAudit) -> list[dict[str, Any]]:
    """Returns the thumbnails and filenames of the duplicate groups to display.

    Those that cross splits come first, then those with conflicting labels.
    """
    duplicates = audit.near_duplicates
    sorted_duplicates = duplicates.sort_values(
        ["crosses_splits", "has_two_labels"], ascending=False, kind="stable"
    )
    root = os.path.commonpath(list(audit.manifest.rows["path"]))
    previews = []
    for group_id in sorted_duplicates["set"].unique()[:MAX_DISPLAYED_DUPLICATE_GROUPS]:
        paths = list(duplicates["path"][duplicates["set"] == group_id])
        relative_paths = [os.path.relpath(path, root) for path in paths]
        previews.append(
            {
                "thumbnail_uris": [
                    encode_thumbnail_uri(decode_image(path))
                    for path in paths[:MAX_IMAGES_PER_DUPLICATE_GROUP]
                ],
                "caption": format_truncated_list(relative_paths, MAX_IMAGES_PER_DUPLICATE_GROUP),
            }
        )
    return previews


def _sample_class_examples(images: pd.DataFrame) -> dict[str, list[dict[str, str]]]:
    """Returns the thumbnails and filenames of a seeded random sample of each class."""
    examples_by_class = {}
    for label, rows in list(images.groupby("label"))[:MAX_DISPLAYED_CLASSES]:
        paths = rows["path"].sample(min(len(rows), MAX_EXAMPLES_PER_CLASS), random_state=0)
        examples_by_class[label] = [
            {"thumbnail_uri": encode_thumbnail_uri(decode_image(path)), "name": Path(path).name}
            for path in paths
        ]
    return examples_by_class
