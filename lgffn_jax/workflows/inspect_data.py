"""Implements `lgffn inspect`, which audits a dataset before training."""

from typing import Any

import pandas as pd

from lgffn_jax.data.audit import DatasetAudit, audit_dataset
from lgffn_jax.data.discovery import DataSource, PathLike
from lgffn_jax.data.manifest import SPLITS, find_cross_split_groups
from lgffn_jax.data.sources.factory import load_manifest
from lgffn_jax.imaging.rescaling import MAX_MPP_RATIO, is_similar_size
from lgffn_jax.reports.inspection_report import (
    INSPECTION_FILENAMES,
    DatasetStatistics,
    InspectionResult,
    write_inspection_report,
)
from lgffn_jax.workflows.inputs import open_output_directory, select_input_paths
from lgffn_jax.workflows.output_guard import guard_outputs

DEFAULT_GASHISSDB_SUBSET = 160


def inspect(
    data: DataSource,
    out: PathLike | None = None,
    *,
    group_pattern: str | None = None,
    subset: int | None = None,
    mpp: float | None = None,
) -> InspectionResult:
    """Audits a dataset for class balance, image sizes, unreadable files, duplicates and leakage.

    Args:
        data: A directory of class directories, a manifest, a DataFrame, GasHisSDB, or "tfds:NAME".
        out: The output directory. If it is None, no file is kept.
        group_pattern: A regular expression that extracts the patient ID from each file name.
        subset: The GasHisSDB subset: 160 (the default), 120 or 80.
        mpp: The images' µm per pixel. It overrides the files' metadata.

    Returns:
        A result with `summary` (a dict, as in inspection.json), `findings` (a list of sentences),
        and the DataFrames `images` and `near_copies`. A notebook displays it as the report.

    Raises:
        UserError: If `data` is missing or invalid, or `out` can't be written safely.
    """
    manifest = load_manifest(
        data, subset or DEFAULT_GASHISSDB_SUBSET, group_pattern, mpp, allow_leakage=True
    )
    with (
        open_output_directory(out) as output_directory,
        guard_outputs(
            "inspect",
            output_directory,
            INSPECTION_FILENAMES,
            input_paths=select_input_paths([data]),
        ),
    ):
        audit = audit_dataset(manifest)
        return write_inspection_report(audit, _compute_statistics(audit), output_directory)


def _compute_statistics(audit: DatasetAudit) -> DatasetStatistics:
    """Counts the images by class, split, group and size, and finds inconsistencies among them."""
    rows = audit.manifest.rows
    summary = _compute_summary(audit)
    rows_by_class = rows.groupby("label")
    splits = [split for split in SPLITS if split in summary["splits"]]
    group_counts = rows_by_class["group"].nunique().to_dict()
    group_split_pairs = rows.drop_duplicates(["group", "split"])
    return DatasetStatistics(
        summary=summary,
        image_counts_by_class=rows_by_class.size().to_dict(),
        class_counts_by_split=pd.crosstab(rows["label"], rows["split"])[splits],
        group_counts_by_class=group_counts if audit.manifest.has_groups else None,
        class_counts_by_group=pd.crosstab(rows["group"], rows["label"]),
        splits_by_group=group_split_pairs.groupby("group")["split"].agg(list).to_dict(),
        size_counts=audit.images.value_counts(["width", "height", "format", "mpp"]),
        size_outlier_count=_count_size_outliers(audit.images),
        conflicting_mpps=_find_conflicting_mpps(audit.images),
        missing_classes=[
            (label, split)
            for split in summary["splits"]
            for label in sorted(
                set(summary["classes"]) - set(rows["label"][rows["split"] == split])
            )
        ],
    )


def _count_size_outliers(images: pd.DataFrame) -> int:
    """Counts the images whose size is not similar to the most frequent size."""
    size_counts = images.value_counts(["width", "height"])
    return sum(
        count
        for size, count in size_counts.items()
        if not is_similar_size(size, size_counts.index[0])
    )


def _find_conflicting_mpps(images: pd.DataFrame) -> list[float]:
    """Returns the distinct known scales if they differ by more than `MAX_MPP_RATIO`, else none."""
    mpps = sorted(set(images["mpp"]) - {0})
    if mpps and mpps[-1] > MAX_MPP_RATIO * mpps[0]:
        return mpps
    return []


def _compute_summary(audit: DatasetAudit) -> dict[str, Any]:
    """Computes the contents of inspection.json."""
    rows = audit.manifest.rows
    near_duplicate_groups = audit.near_duplicates.drop_duplicates("set")
    return {
        "source": audit.manifest.source,
        "notes": list(audit.manifest.notes),
        "images": len(rows),
        **{
            name: rows[column][rows[column] != ""].value_counts().sort_index().to_dict()
            for name, column in (("classes", "label"), ("splits", "split"), ("groups", "group"))
        },
        "blank_share": audit.images.groupby("label")["blank"].mean().to_dict(),
        "unreadable": {error.path: error.reason for error in audit.read_errors},
        "duplicate_sets": audit.exact_duplicates["set"].nunique(),
        "surplus_copies": int(audit.exact_duplicates.duplicated("set").sum()),
        "near_copy_sets": len(near_duplicate_groups),
        "images_with_a_copy": len(audit.near_duplicates),
        "sets_crossing_splits": int(near_duplicate_groups["crosses_splits"].sum()),
        "sets_crossing_groups": int(near_duplicate_groups["crosses_groups"].sum()),
        "sets_with_two_labels": int(near_duplicate_groups["has_two_labels"].sum()),
        "groups_crossing_splits": find_cross_split_groups(audit.manifest),
    }
