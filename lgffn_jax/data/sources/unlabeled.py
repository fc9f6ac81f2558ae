"""Collects the images for inference from files, directories and manifests. Labels are optional."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from lgffn_jax.data.discovery import (
    DataSource,
    ensure_list,
    find_segmentation_masks,
    format_excluded_masks_note,
    iter_image_paths,
    normalize_name,
    to_absolute_path,
)
from lgffn_jax.imaging.decoding import SLIDE_SUFFIXES, decode_image
from lgffn_jax.imaging.mpp import ImageFile, validate_mpp
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.table_reader import TableSource, resolve_table_source


def read_table_images(table_source: TableSource) -> list[ImageFile]:
    """Reads one image for each row of a manifest, in order and including repeated paths.

    Args:
        table_source: A manifest file or DataFrame.

    Raises:
        UserError: If a row is invalid or names a segmentation mask. Skipping it would misalign the
            results with the rows.
    """
    # Imported lazily, since it imports pandas.
    from lgffn_jax.data.sources.table import read_manifest_rows

    rows = read_manifest_rows(table_source)
    mask_paths = find_segmentation_masks(list(dict.fromkeys(row.path for row in rows)))
    if mask_row_numbers := [row.row_number for row in rows if row.path in mask_paths]:
        raise UserError(
            f"{table_source} lists segmentation masks, such as {min(mask_paths)}, which can't be "
            f"scored. Remove these rows: {format_truncated_list(mask_row_numbers)}."
        )
    return [ImageFile(row.path, None if math.isnan(row.mpp) else row.mpp) for row in rows]


def collect_input_images(
    sources: DataSource | Iterable[DataSource], classes: Sequence[str], mpp: float | None = None
) -> dict[ImageFile, str]:
    """Maps each distinct image in `sources` to its label or "", without segmentation masks.

    Args:
        sources: Image files, directories, manifests or DataFrames.
        classes: The model's classes. A directory that is named after one labels its images.
        mpp: The µm per pixel of every image, which overrides a manifest's.

    Raises:
        UserError: If a source is missing, empty or a whole slide, or all images are masks.
    """
    validate_mpp("--mpp", mpp)
    label_by_path: dict[str, str] = {}
    mpp_by_path: dict[str, float] = {}
    class_by_key = {normalize_name(name): name for name in classes}
    for source in ensure_list(sources):
        if table_source := resolve_table_source(source):
            # Imported lazily, since it imports pandas.
            from lgffn_jax.data.sources.table import read_manifest_rows

            for row in read_manifest_rows(table_source):
                label_by_path[row.path] = class_by_key.get(normalize_name(row.label), row.label)
                if not math.isnan(row.mpp):
                    mpp_by_path[row.path] = row.mpp
            continue
        source_path = to_absolute_path(source)
        if not source_path.exists():
            raise UserError(f"{source} doesn't exist.")
        if source_path.suffix.lower() in SLIDE_SUFFIXES:
            decode_image(source_path)  # Raises the error for a whole slide before any model loads.
        paths = list(iter_image_paths(source_path)) if source_path.is_dir() else [str(source_path)]
        if not paths:
            raise UserError(f"{source} has no images.")
        for path in paths:
            directory_names = Path(path).relative_to(source_path.parent).parts[:-1]
            directory_classes = (
                class_by_key[key]
                for key in map(normalize_name, directory_names)
                if key in class_by_key
            )
            label_by_path[path] = label_by_path.get(path) or next(directory_classes, "")
    mask_paths = find_segmentation_masks(list(label_by_path))
    if mask_paths:
        if len(mask_paths) == len(label_by_path):
            raise UserError(f"The inputs are all segmentation masks, such as {min(mask_paths)}.")
        log_message(format_excluded_masks_note(mask_paths))
    return {
        ImageFile(path, mpp or mpp_by_path.get(path)): label
        for path, label in label_by_path.items()
        if path not in mask_paths
    }
