"""Loads each slide as a bag of tile features, for multiple-instance learning (MIL).

Bags stay on disk, and only a few batches are prefetched.
"""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lgffn_jax.data.feature_files import FeatureFile, open_feature_file
from lgffn_jax.data.loader import Batch, BatchedIndices, DataLoader
from lgffn_jax.system.cache import get_file_signature
from lgffn_jax.system.prefetch import map_in_threads

MAX_BUCKET_COUNT = 6
BUCKET_SIZE_MULTIPLE = 128
MIN_BUCKET_SAVING_FRACTION = 0.03
"""The fraction of an epoch's compute that another bucket must save, since each is compiled."""
PREFETCH_BATCH_COUNT = 2
ALIGNMENT_BYTES = 64
"""The alignment at which XLA uses a host array without copying it."""
RELATIVE_VARIANCE_EPSILON = 0.01
"""The fraction of the mean variance that is added to each feature's variance."""

FeatureVector = Float[np.ndarray, " feature_dim"]


class BagBatch(NamedTuple):
    """A batch of bags, zero-padded to the same number of tiles."""

    features: Float[np.ndarray, "batch tiles feature_dim"]
    mask: Bool[np.ndarray, "batch tiles"]
    """False for padding rows."""


class BagSummary(NamedTuple):
    """A validated feature file, with its content hash and per-feature statistics."""

    feature_file: FeatureFile
    content_hash: int
    mean: FeatureVector
    variance: FeatureVector


def load_bag_summary(path: str | os.PathLike[str]) -> BagSummary:
    """Validates and summarizes a feature file. The result is cached, so all folds share a read."""
    return _compute_bag_summary(os.fspath(path), get_file_signature(os.fspath(path)))


@functools.cache
def _compute_bag_summary(path: str, _file_signature: object) -> BagSummary:
    """Reads and summarizes a feature file. `_file_signature` is only part of the cache key."""
    feature_file = open_feature_file(path)
    features = feature_file.read_features()
    content_hash = int.from_bytes(hashlib.sha256(features.data).digest()[:8], signed=True)
    mean = features.mean(0)
    features -= mean
    variance = np.einsum("tw,tw->w", features, features) / len(features)
    return BagSummary(feature_file, content_hash, mean, variance)


class BagStore:
    """The bags of a manifest's slides, indexed by manifest row."""

    def __init__(self, bags: Sequence[BagSummary]) -> None:
        self._bags = bags
        self.feature_spec = bags[0].feature_file.feature_spec
        self.hashes = np.array([bag.content_hash for bag in bags], np.int64)
        self.duplicate_groups = np.unique(self.hashes, return_inverse=True)[1]
        self.tile_counts = np.array([bag.feature_file.tile_count for bag in bags])
        is_float16 = all(bag.feature_file.dtype == np.float16 for bag in bags)
        self._dtype = np.dtype(np.float16 if is_float16 else np.float32)

    def read_batch(self, indices: Int[np.ndarray, " batch"], bucket_size: int) -> BagBatch:
        """Reads the bags at `indices` into an aligned array, padded to `bucket_size` tiles."""
        shape = len(indices), bucket_size, self.feature_spec.feature_dim
        byte_count = math.prod(shape) * self._dtype.itemsize
        buffer = np.empty(byte_count + ALIGNMENT_BYTES, np.uint8)
        offset = -buffer.ctypes.data % ALIGNMENT_BYTES
        features = buffer[offset : offset + byte_count].view(self._dtype).reshape(shape)
        for index, bag_features in zip(indices, features, strict=True):
            tile_count = self._bags[index].feature_file.read_features_into(bag_features)
            bag_features[tile_count:] = 0
        return BagBatch(features, np.arange(bucket_size) < self.tile_counts[indices, None])

    def compute_mean_and_std(
        self, indices: Int[np.ndarray, " bags"]
    ) -> tuple[FeatureVector, FeatureVector]:
        """Computes each feature's mean and std over tiles, weighting each slide equally."""
        means = np.array([self._bags[index].mean for index in indices])
        variance = means.var(0) + np.mean([self._bags[index].variance for index in indices], 0)
        # Without an epsilon, a feature that is nearly constant in these slides would dominate the
        # standardized features of any slide in which it varies.
        epsilon = RELATIVE_VARIANCE_EPSILON * float(variance.mean())
        if epsilon == 0:
            epsilon = 1
        return means.mean(0), np.sqrt(variance + epsilon)


def select_bucket_sizes(tile_counts: Int[np.ndarray, " bags"]) -> Int[np.ndarray, " buckets"]:
    """Greedily selects up to `MAX_BUCKET_COUNT` ascending bucket sizes that minimize padding.

    Each bag is padded to the smallest bucket that holds it.
    """
    rounded_counts = tile_counts + -tile_counts % BUCKET_SIZE_MULTIPLE

    def count_padded_tiles(sizes: np.ndarray) -> int:
        """Returns the total tile count when each bag is padded to a bucket in `sizes`."""
        return sizes[np.searchsorted(sizes, rounded_counts)].sum()

    bucket_sizes = rounded_counts.max(keepdims=True)
    while len(bucket_sizes) < MAX_BUCKET_COUNT:
        candidates = (np.union1d(bucket_sizes, size) for size in np.unique(rounded_counts))
        best_candidate = min(candidates, key=count_padded_tiles)
        max_tile_count = (1 - MIN_BUCKET_SAVING_FRACTION) * count_padded_tiles(bucket_sizes)
        if count_padded_tiles(best_candidate) > max_tile_count:
            break
        bucket_sizes = best_candidate
    return bucket_sizes


@dataclasses.dataclass
class BagDataLoader(DataLoader):
    """A data loader that pads each batch to the smallest bucket that holds its longest bag.

    `read_inputs` takes the row indices and the bucket size.
    """

    tile_counts: Int[np.ndarray, " bags"] = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        self.bucket_sizes = select_bucket_sizes(
            self.tile_counts[np.r_[self.training_indices, self.validation_indices]]
        )

    def iter_example_batches(self) -> Iterator[Batch]:
        """Yields one batch of each bucket size, for compilation."""
        indices = self._get_process_shard(self.training_indices[: self.batch_size])
        return (
            Batch(self.read_inputs(indices, bucket_size), self.labels[indices])
            for bucket_size in self.bucket_sizes
        )

    def _iter_batches(self, indices: BatchedIndices, labels: BatchedIndices) -> Iterator[Batch]:
        max_tile_counts = self.tile_counts[indices].max(1)
        padded_sizes = self.bucket_sizes[np.searchsorted(self.bucket_sizes, max_tile_counts)]

        def load_batch(step: int) -> Batch:
            return Batch(
                self.read_inputs(self._get_process_shard(indices[step]), padded_sizes[step]),
                self._get_process_shard(labels[step]),
            )

        return map_in_threads(load_batch, range(len(indices)), PREFETCH_BATCH_COUNT)
