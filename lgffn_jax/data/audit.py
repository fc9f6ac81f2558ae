"""Audits a dataset before training: image metadata, unreadable files and duplicates."""

import dataclasses
from typing import NamedTuple

import pandas as pd

from lgffn_jax.data.duplicates import find_duplicate_groups
from lgffn_jax.data.manifest import Manifest
from lgffn_jax.data.parallel_read import read_files_in_parallel
from lgffn_jax.imaging.blank_detection import is_blank
from lgffn_jax.imaging.decoding import (
    UnreadableImageError,
    compute_pixel_hash,
    convert_to_rgb,
    open_image,
)
from lgffn_jax.imaging.mpp import ImageFile, read_image_mpp


class ImageMetadata(NamedTuple):
    """The properties of one image. The field names are columns of `DatasetAudit.images`."""

    width: int
    height: int
    format: str
    mpp: float
    """µm per pixel, or 0 if unknown."""
    blank: bool
    pixel_hash: int


@dataclasses.dataclass(frozen=True)
class DatasetAudit:
    """The result of `audit_dataset`."""

    manifest: Manifest
    images: pd.DataFrame
    """The readable images, with the manifest's columns, `copy_set` and `ImageMetadata`'s fields."""
    read_errors: list[UnreadableImageError]
    exact_duplicates: pd.DataFrame
    """The images that share a pixel hash, with the same columns as `near_duplicates`."""
    near_duplicates: pd.DataFrame
    """The images that have a duplicate or near-duplicate. `set` numbers the duplicate groups, and
    `crosses_splits`, `crosses_groups` and `has_two_labels` describe the image's group."""


def _read_image_metadata(file: ImageFile) -> ImageMetadata:
    """Decodes an image and returns its metadata."""
    with open_image(file.path) as image:
        image_format = f"{image.format} {image.mode}"
        mpp = file.mpp or read_image_mpp(image)
        patch = convert_to_rgb(image, file.path)
    return ImageMetadata(
        width=patch.shape[1],
        height=patch.shape[0],
        format=image_format,
        mpp=round(mpp or 0, 3),
        blank=is_blank(patch),
        pixel_hash=compute_pixel_hash(patch),
    )


def audit_dataset(manifest: Manifest) -> DatasetAudit:
    """Reads every image of `manifest`, and collects metadata, read errors and duplicates."""
    results = list(
        read_files_in_parallel(_read_image_metadata, manifest.get_image_files(), "Reading")
    )
    is_readable = [isinstance(result, ImageMetadata) for result in results]
    metadata = pd.DataFrame(
        [result for result in results if isinstance(result, ImageMetadata)],
        columns=ImageMetadata._fields,
    )
    rows = manifest.rows.assign(copy_set=find_duplicate_groups(list(manifest.rows["path"])))
    images = rows[is_readable].reset_index(drop=True).drop(columns="mpp").join(metadata)
    return DatasetAudit(
        manifest=manifest,
        images=images,
        read_errors=[result for result in results if isinstance(result, UnreadableImageError)],
        exact_duplicates=_build_duplicate_table(images, "pixel_hash"),
        near_duplicates=_build_duplicate_table(images, "copy_set"),
    )


def _build_duplicate_table(images: pd.DataFrame, key_column: str) -> pd.DataFrame:
    """Returns the images that share a value of `key_column`, with `set` and the conflict flags."""
    duplicates = images[images.duplicated(key_column, keep=False)]
    duplicates = duplicates.assign(set=pd.factorize(duplicates[key_column])[0] + 1)
    column_by_flag = {
        "crosses_splits": "split",
        "crosses_groups": "group",
        "has_two_labels": "label",
    }
    flags = {
        flag: duplicates.groupby("set")[column].transform("nunique") > 1
        for flag, column in column_by_flag.items()
    }
    return duplicates.assign(**flags).sort_values("set", kind="stable")
