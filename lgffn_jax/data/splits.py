"""Assigns seeded splits that are stratified by class and keep groups and duplicates together."""

import os
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lgffn_jax.data.manifest import SPLITS, TEST, TRAIN, VAL, Manifest, format_label_counts
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import compute_digest

HOLDOUT_DIVISOR = 5
"""The divisor of each class's count that gives the size of a held-out split, for a 6:2:2 ratio."""
LARGE_GROUP_RATIO = 1.5
"""The multiple of the mean group size above which a group is assigned before the others."""
MIN_QUOTA = 0.01
"""The lower limit of a quota when dividing by it, which avoids division by zero."""


def assign_splits(
    manifest: Manifest,
    seed: int,
    group_ids: Sequence[object] | np.ndarray | None = None,
    fold: tuple[int, int] | None = None,
) -> Manifest:
    """Fills the split column, drawing a missing validation or test split from the training split.

    Args:
        manifest: The data. Its existing splits are retained, unless `fold` is set.
        seed: The seed of the assignment.
        group_ids: An ID for each image, used instead of the group column. Images with the same ID
            get the same split.
        fold: (fold index, fold count), for cross-validation. That fold of all the images becomes
            the test split.

    Raises:
        UserError: If there are fewer groups than folds.
    """
    rows = manifest.rows
    group_keys = _get_group_keys(manifest, group_ids)
    labels = rows["label"].to_numpy()
    splits = np.where(rows["split"] == "", TRAIN, rows["split"]).astype(object)
    if fold is not None:
        fold_index, fold_count = fold
        group_count = len(set(group_keys))
        if group_count < fold_count:
            raise UserError(
                f"data.folds is {fold_count}, but there are only {group_count} groups or images."
            )
        fold_quotas = np.outer(np.full(fold_count, 1 / fold_count), _count_classes(labels))
        fold_indices = _partition_groups(group_keys, labels, fold_quotas, seed)
        splits = np.where(fold_indices == fold_index, TEST, TRAIN).astype(object)
    missing_splits = [split for split in (VAL, TEST) if split not in splits]
    is_training = splits == TRAIN
    if missing_splits and is_training.any():
        class_counts = _count_classes(labels[is_training])
        # Rounded down, to match the size of the paper's test set.
        holdout_counts = class_counts // HOLDOUT_DIVISOR
        training_counts = class_counts - len(missing_splits) * holdout_counts
        quotas = np.stack([training_counts, *[holdout_counts] * len(missing_splits)])
        split_indices = _partition_groups(
            group_keys[is_training], labels[is_training], quotas, seed, first_needs_every_class=True
        )
        splits[is_training] = np.array([TRAIN, *missing_splits], object)[split_indices]
    return manifest.with_rows(rows.assign(split=splits))


def validate_splits(
    manifest: Manifest, classes: Sequence[str], item_name: str = "images"
) -> list[str]:
    """Validates the splits for training, and returns a warning for each that lacks a class.

    `item_name` is the plural noun for the rows in messages.

    Raises:
        UserError: If the training split lacks a class, or any split is empty.
    """
    labels = {split: manifest.rows["label"][manifest.rows["split"] == split] for split in SPLITS}
    missing_classes = {split: sorted(set(classes) - set(labels[split])) for split in SPLITS}
    counts = "; ".join(
        f"{split}: {format_label_counts(labels[split], classes)}" for split in SPLITS
    )
    if missing_classes[TRAIN]:
        raise UserError(
            f"Training would have no {item_name} of {', '.join(missing_classes[TRAIN])} ({counts})."
        )
    if any(labels[split].empty for split in SPLITS):
        unit_name = "groups" if manifest.has_groups else f"distinct {item_name}"
        raise UserError(
            f"There are too few {unit_name} for three splits ({counts}). Duplicates, and groups "
            "that share a duplicate, stay in one split: `lgffn inspect` lists them."
        )
    return [
        f"The {split} split has no {item_name} of {', '.join(missing_classes[split])}."
        for split in (VAL, TEST)
        if missing_classes[split]
    ]


def _get_group_keys(
    manifest: Manifest, group_ids: Sequence[object] | np.ndarray | None
) -> np.ndarray:
    """Returns each image's group as a string that doesn't depend on the dataset's location."""
    rows = manifest.rows
    if group_ids is not None:
        return np.array([str(group_id) for group_id in group_ids], object)
    if manifest.has_groups:
        return rows["group"].to_numpy()
    # The paper's protocol: each image is a separate group, even if it has duplicates.
    root_length = len(os.path.commonpath(list(rows["path"])))
    return np.array([path[root_length:].replace(os.sep, "/") for path in rows["path"]], object)


def _count_classes(labels: np.ndarray) -> Int[np.ndarray, " classes"]:
    """Counts the images of each class, in sorted order of the labels."""
    return np.bincount(pd.factorize(labels, sort=True)[0])


def _partition_groups(
    group_keys: np.ndarray,
    labels: np.ndarray,
    quotas: Float[np.ndarray, "partitions classes"] | Int[np.ndarray, "partitions classes"],
    seed: int,
    first_needs_every_class: bool = False,
) -> Int[np.ndarray, " images"]:
    """Greedily assigns each group to the partition where it best fills the class quotas.

    Single-image groups meet integer quotas exactly, unlike with scikit-learn's grouped splitters.

    Args:
        group_keys: Each image's group.
        labels: Each image's label.
        quotas: The target image count of each class in each partition.
        seed: The seed of the order in which groups are assigned.
        first_needs_every_class: Whether partition 0, the training split, must have every class.

    Returns:
        Each image's partition index.
    """
    group_indices, unique_keys = pd.factorize(group_keys)
    group_counts = np.zeros((len(unique_keys), quotas.shape[1]))
    np.add.at(group_counts, (group_indices, pd.factorize(labels, sort=True)[0]), 1)
    group_sizes = group_counts.sum(1)
    # A hash, unlike a random generator's stream, is the same in every release of every library.
    shuffle_keys = np.array([compute_digest([seed, key]) for key in unique_keys])
    # Only large groups go first, largest first, so that the seed still decides most of the split.
    priorities = np.where(group_sizes > LARGE_GROUP_RATIO * group_sizes.mean(), group_sizes, 0)
    order = np.lexsort((shuffle_keys, -priorities))
    partition_by_group = np.zeros(len(unique_keys), int)
    partition_counts = np.zeros(quotas.shape)
    weights = 1 / np.maximum(quotas, MIN_QUOTA)
    for group in order:
        class_counts = group_counts[group]
        stays_in_first = first_needs_every_class and class_counts[partition_counts[0] == 0].any()
        if not stays_in_first:
            # The increase in chi-squared distance from the quotas if each partition took the group.
            costs = ((2 * (partition_counts - quotas) + class_counts) * weights) @ class_counts
            partition_by_group[group] = costs.argmin()
        partition_counts[partition_by_group[group]] += class_counts
    # Each empty partition takes the smallest group that another partition can spare.
    for empty_partition in np.flatnonzero(partition_counts.sum(1) == 0):
        for group in order[np.argsort(group_sizes[order], kind="stable")]:
            source_partition = partition_by_group[group]
            remaining_counts = partition_counts[source_partition] - group_counts[group]
            if first_needs_every_class and source_partition == 0:
                can_move = remaining_counts.all()
            else:
                can_move = remaining_counts.any()
            if can_move:
                partition_counts[source_partition] = remaining_counts
                partition_counts[empty_partition] = group_counts[group]
                partition_by_group[group] = empty_partition
                break
    return partition_by_group[group_indices]
