"""Detects the kind of a DATA argument, and reads it into a manifest."""

import dataclasses
import os

from lgffn_jax.data.discovery import (
    DataSource,
    find_segmentation_masks,
    format_excluded_masks_note,
    get_tfds_directory,
    to_absolute_path,
)
from lgffn_jax.data.manifest import Manifest, assign_groups_by_pattern, find_cross_split_groups
from lgffn_jax.data.sources.gashissdb import find_subset_directories, read_gashissdb
from lgffn_jax.data.sources.image_folder import read_class_directories
from lgffn_jax.data.sources.table import read_manifest_table
from lgffn_jax.imaging.mpp import validate_mpp
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.table_reader import resolve_table_source

TFDS_PREFIX = "tfds:"


def load_manifest(
    data: DataSource,
    subset: int = 160,
    group_pattern: str | None = None,
    mpp: float | None = None,
    *,
    allow_leakage: bool = False,
) -> Manifest:
    """Reads any supported data source into a manifest, without its segmentation masks.

    Args:
        data: A directory of class directories, a CSV or xlsx manifest, a DataFrame, GasHisSDB's
            directory or RAR archive, or the name of a prepared TFDS dataset.
        subset: The patch size in pixels that selects a subset of GasHisSDB.
        group_pattern: A regular expression that extracts the group from each file name.
        mpp: The µm per pixel of every image, which overrides the manifest's.
        allow_leakage: Whether a group may span splits. An audit reports such groups itself.

    Raises:
        UserError: If `data` is missing, unsupported or invalid.
    """
    manifest = _read_source(data, subset, allow_leakage)
    return finalize_manifest(manifest, group_pattern, mpp, allow_leakage)


def finalize_manifest(
    manifest: Manifest, group_pattern: str | None, mpp: float | None, allow_leakage: bool = False
) -> Manifest:
    """Excludes segmentation masks, and applies `group_pattern` and `mpp` (see `load_manifest`)."""
    validate_mpp("--mpp or data.mpp", mpp)
    if mask_paths := find_segmentation_masks(list(manifest.rows["path"])):
        manifest = manifest.with_rows(manifest.rows[~manifest.rows["path"].isin(mask_paths)])
        manifest = dataclasses.replace(
            manifest, notes=(*manifest.notes, format_excluded_masks_note(mask_paths))
        )
    if mpp:
        manifest = manifest.with_rows(manifest.rows.assign(mpp=mpp))
    if group_pattern:
        manifest = assign_groups_by_pattern(manifest, group_pattern)
        if not allow_leakage and (cross_split_groups := find_cross_split_groups(manifest)):
            raise UserError(
                f"In {manifest.source} these groups are in more than one split: "
                f"{format_truncated_list(cross_split_groups)}. Move each into one split."
            )
    return manifest


def _read_tfds(name: str) -> Manifest:
    """Reads the prepared TFDS dataset `name`, which may start with `TFDS_PREFIX`."""
    # Imported lazily, since it imports TensorFlow.
    from lgffn_jax.data.sources.tfds import read_tfds

    return read_tfds(name.removeprefix(TFDS_PREFIX))


def _read_source(data: DataSource, subset: int, allow_leakage: bool) -> Manifest:
    """Reads `data` with the first reader that recognizes it."""
    if table_source := resolve_table_source(data):
        return read_manifest_table(table_source, allow_leakage=allow_leakage)
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"DATA must be a directory, a manifest or a DataFrame, not {type(data).__name__}."
        )
    name = os.fspath(data)
    path = to_absolute_path(data)
    is_rar = path.suffix.lower() == ".rar" and path.is_file()
    if name.startswith(TFDS_PREFIX):
        return _read_tfds(name)
    if is_rar or (path.is_dir() and find_subset_directories(path)):
        return read_gashissdb(path, subset)
    if path.is_dir():
        return read_class_directories(path)
    if not path.exists():
        if _is_prepared_tfds(name):
            return _read_tfds(name)
        raise UserError(f"The data path {data} doesn't exist.")
    raise UserError(
        f"{data} is not a directory, a CSV or xlsx manifest, or GasHisSDB's RAR. "
        "Extract an archive, or save a spreadsheet as xlsx."
    )


def _is_prepared_tfds(name: str) -> bool:
    """Returns whether `name`, without its version, is a directory in the TFDS data directory."""
    return not os.path.isabs(name) and (get_tfds_directory() / name.partition(":")[0]).is_dir()
