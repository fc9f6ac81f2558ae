"""Reads class directories, laid out as ROOT/CLASS/* or ROOT/SPLIT/CLASS/*, into a manifest."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from lgffn_jax.data.discovery import (
    is_image_file,
    iter_image_paths,
    list_subdirectories,
    list_visible_entries,
    normalize_name,
)
from lgffn_jax.data.manifest import SPLIT_ALIASES, Manifest, build_manifest
from lgffn_jax.system.errors import UserError, format_truncated_list


def read_class_directories(
    root: Path, name_filter: Callable[[str], bool] = is_image_file
) -> Manifest:
    """Lists the files under `root` that pass `name_filter`, labeled by their class directory.

    Files directly in `root`, beside class directories that have images, are excluded with a note.

    Raises:
        UserError: If there are no images, or `root` has neither of the two layouts.
    """
    rows = []
    empty_directory_names = set()
    notes = []
    for split_directory, split in _find_split_directories(root, name_filter):
        for class_directory in list_subdirectories(split_directory):
            paths = iter_image_paths(class_directory, name_filter)
            rows += [(path, class_directory.name, "", split) for path in paths]
            if not list_visible_entries(class_directory):
                empty_directory_names.add(class_directory.name)
        unlabeled_names = [
            entry.name for entry in list_visible_entries(split_directory) if name_filter(entry.name)
        ]
        if unlabeled_names:
            if split or not rows:
                raise UserError(
                    f"{split_directory} has images that are in no class directory "
                    f"({format_truncated_list(unlabeled_names, 3)}). "
                    "Put each in a directory named after its class, or list them in a CSV."
                )
            notes.append(
                "Excluded, since they are in no class directory: "
                f"{format_truncated_list(unlabeled_names)}."
            )
    manifest = build_manifest(rows, root)
    label_keys = set(map(normalize_name, set(manifest.rows["label"])))
    empty_classes = tuple(
        sorted(name for name in empty_directory_names if normalize_name(name) not in label_keys)
    )
    return dataclasses.replace(manifest, empty_classes=empty_classes, notes=tuple(notes))


def _find_split_directories(
    root: Path, name_filter: Callable[[str], bool]
) -> list[tuple[Path, str]]:
    """Returns (directory, split) for each split directory, or only (root, "") if there are none."""
    nonempty_directories = [
        directory
        for directory in list_subdirectories(root)
        if any(iter_image_paths(directory, name_filter))
    ]
    non_split_names = [
        directory.name
        for directory in nonempty_directories
        if normalize_name(directory.name) not in SPLIT_ALIASES
    ]
    if len(non_split_names) == len(nonempty_directories):
        return [(root, "")]
    if non_split_names:
        raise UserError(
            f"{root} has split directories and also images in "
            f"{format_truncated_list(non_split_names)}. "
            "Move those into train, val or test, or out of the directory."
        )
    return [
        (directory, SPLIT_ALIASES[normalize_name(directory.name)])
        for directory in nonempty_directories
    ]
