"""Reads a prepared TFDS image classification dataset into a manifest, without any download."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from lgffn_jax.data import tf_setup  # noqa: F401  Must run before TFDS imports TensorFlow.
from lgffn_jax.data.discovery import get_tfds_directory
from lgffn_jax.data.manifest import MANIFEST_COLUMNS, SPLIT_ALIASES, Manifest
from lgffn_jax.data.sources.table import read_manifest_table
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.cache import get_cache_entry, get_file_signature
from lgffn_jax.system.console import track_progress
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.serialization import compute_digest
from lgffn_jax.system.tables import write_csv

# isort: split
import tensorflow_datasets as tfds

NOTES_FILENAME = "notes.json"
PNG_SIGNATURE = b"\x89PNG"


def read_tfds(name: str) -> Manifest:
    """Reads the prepared dataset `name`, given as NAME[/CONFIG][:VERSION], into a manifest.

    The images are exported to the cache as encoded files, so that they pass through the same
    decoder as any other image, and outputs can refer to them by path.
    """
    dataset_directory = _find_dataset_directory(name)
    signatures = map(get_file_signature, sorted(dataset_directory.iterdir()))
    export_directory = get_cache_entry(
        "unpacked",
        compute_digest([NOTES_FILENAME, *signatures]),
        lambda output_directory: _export_images(name, dataset_directory, output_directory),
    )
    manifest = read_manifest_table(export_directory / "manifest.csv")
    notes = json.loads((export_directory / NOTES_FILENAME).read_bytes())
    return dataclasses.replace(manifest, source=f"tfds:{name}", notes=tuple(notes))


def _find_dataset_directory(name: str) -> Path:
    """Returns the directory of the latest prepared version that matches `name`."""
    tfds_directory = get_tfds_directory()
    version_directories = [
        info_path.parent
        for info_path in (tfds_directory / name.replace(":", "/")).glob("**/dataset_info.json")
        if re.fullmatch(r"\d+\.\d+\.\d+", info_path.parent.name)
    ]
    if not version_directories:
        raise UserError(
            f"No prepared TFDS dataset {name} is in {tfds_directory}. "
            "Prepare it with `tfds build`, or set TFDS_DATA_DIR."
        )
    configs = sorted(
        {str(directory.parent.relative_to(tfds_directory)) for directory in version_directories}
    )
    if len(configs) > 1:
        raise UserError(
            f"The TFDS dataset {name} has several configs. "
            f"Name one: {format_truncated_list(configs)}."
        )
    return max(
        version_directories,
        key=lambda directory: [int(number) for number in directory.name.split(".")],
    )


def _find_feature_key(
    builder: Any, feature_type: type, supervised_index: int, dataset_name: str
) -> str:
    """Returns the key of the supervised feature of `feature_type`, or else of the only one.

    `supervised_index` is the feature's position in `supervised_keys`.
    """
    features = builder.info.features
    candidate_keys = [
        key
        for key in features.keys()  # noqa: SIM118
        if isinstance(features[key], feature_type)
    ]
    supervised_key = (builder.info.supervised_keys or (None, None))[supervised_index]
    if supervised_key in candidate_keys:
        return str(supervised_key)
    if len(candidate_keys) != 1:
        raise UserError(
            f"The TFDS dataset {dataset_name} doesn't have one image and one class label."
        )
    return candidate_keys[0]


def _export_images(name: str, dataset_directory: Path, output_directory: Path) -> None:
    """Writes the labeled images as files, with manifest.csv and notes on what was excluded."""
    builder = tfds.builder_from_directory(dataset_directory)
    image_key = _find_feature_key(
        builder, tfds.features.Image, supervised_index=0, dataset_name=name
    )
    label_key = _find_feature_key(
        builder, tfds.features.ClassLabel, supervised_index=1, dataset_name=name
    )
    splits = builder.info.splits
    notes = []
    if unknown_splits := [split for split in splits if split not in SPLIT_ALIASES]:
        notes.append(
            "Excluded, since they are not train, validation or test: "
            f"{format_truncated_list(unknown_splits)}."
        )
    rows = []
    unlabeled_count = 0
    for split in splits:
        if split not in SPLIT_ALIASES:
            continue
        (output_directory / split).mkdir()
        dataset = builder.as_dataset(split, decoders={image_key: tfds.decode.SkipDecoding()})
        examples = track_progress(
            tfds.as_numpy(dataset), f"Copying {split}", splits[split].num_examples
        )
        for index, example in enumerate(examples):
            if example[label_key] < 0:
                unlabeled_count += 1
                continue
            suffix = "png" if example[image_key].startswith(PNG_SIGNATURE) else "jpg"
            path = f"{split}/{index:07}.{suffix}"
            (output_directory / path).write_bytes(example[image_key])
            label = builder.info.features[label_key].int2str(example[label_key])
            rows.append((path, label, "", split))
    if unlabeled_count:
        notes.append(f"Excluded, since they have no label: {unlabeled_count:,} images.")
    write_json(output_directory / NOTES_FILENAME, notes)
    write_csv(output_directory / "manifest.csv", MANIFEST_COLUMNS, rows)
