"""Clusters near-duplicates among n images in O(n log n) time.

Each round sorts all keypoints by a new locality-sensitive hash of their descriptors (Charikar
2002), so that similar ones tend to be adjacent. Each image is then registered to the one other
image that its keypoints vote for. Images in its own cluster are skipped, so that clusters merge
from round to round.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int, UInt64
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from lgffn_jax.imaging.duplicates.keypoints import (
    DESCRIPTOR_NORM,
    DESCRIPTOR_OFFSETS,
    KEYPOINTS_PER_IMAGE,
    GrayThumbnail,
)
from lgffn_jax.imaging.duplicates.registration import is_near_duplicate, iter_candidate_transforms
from lgffn_jax.system.console import track_progress
from lgffn_jax.system.prefetch import map_in_threads

IndexPairs = Int[np.ndarray, "pairs 2"]

HASH_ROUND_COUNT = 16
HASH_BITS = 24
INDEX_BITS = 64 - HASH_BITS
# BLAS runs matrix products this small on the calling thread, so it adds no threads to the pool's.
QUERY_BLOCK_SIZE = 32
SEARCH_WINDOW_SIZE = 160
MIN_VOTE_SIMILARITY = 0.7
IMAGES_PER_TASK = 512
KEYPOINTS_PER_TASK = 256 * QUERY_BLOCK_SIZE
PAIRS_PER_TASK = 128
PREFETCH_TASK_COUNT = 16


def cluster_near_duplicates(
    keypoints: np.ndarray,
    row_indices: Int[np.ndarray, " images"],
    load_thumbnail: Callable[[int], GrayThumbnail],
) -> Int[np.ndarray, " images"]:
    """Returns a cluster label for each image in `row_indices`. Near-duplicates have equal labels.

    Args:
        keypoints: One row of `detect_keypoints` records for each image. It may be memory-mapped.
        row_indices: The rows of `keypoints` to cluster.
        load_thumbnail: Returns the thumbnail of the image at a row index.
    """
    descriptors = keypoints["descriptor"]
    image_count = len(row_indices)
    cluster_labels = np.arange(image_count)
    tested_keys = np.zeros(0, np.int64)

    def verify_pairs(pairs: IndexPairs) -> IndexPairs:
        """Returns the pairs that registration confirms as near-duplicates."""
        source_rows, target_rows = row_indices[pairs.T]
        is_verified = np.zeros(len(pairs), bool)
        transforms = iter_candidate_transforms(keypoints[source_rows], keypoints[target_rows])
        for index, transform in transforms:
            if not is_verified[index]:
                is_verified[index] = is_near_duplicate(
                    load_thumbnail(source_rows[index]),
                    load_thumbnail(target_rows[index]),
                    transform,
                )
        return pairs[is_verified]

    seeds = range(HASH_ROUND_COUNT if image_count > 1 else 0)
    for seed in track_progress(seeds, "Finding near-duplicates", HASH_ROUND_COUNT):
        hash_order = _sort_keypoints_by_hash(descriptors, row_indices, seed)
        neighbors, votes = _find_neighbors(descriptors, row_indices, hash_order, cluster_labels)
        del hash_order
        pairs = _select_candidate_pairs(neighbors, votes, cluster_labels, tested_keys)
        del neighbors, votes  # Otherwise the arrays of two rounds would be in memory at once.
        tested_keys = np.sort(np.concatenate([tested_keys, _encode_pairs(*pairs.T)]))
        batches = (
            pairs[start : start + PAIRS_PER_TASK] for start in range(0, len(pairs), PAIRS_PER_TASK)
        )
        verified_batches = map_in_threads(verify_pairs, batches, PREFETCH_TASK_COUNT)
        edges = cluster_labels[np.concatenate([pairs[:0], *verified_batches])]
        graph = sparse.coo_array((np.ones(len(edges)), edges.T), shape=(image_count, image_count))
        _, merged_labels = sparse.csgraph.connected_components(graph, directed=False)
        cluster_labels = merged_labels[cluster_labels]
    return cluster_labels


def _map_slices[Result](
    function: Callable[[slice], Result], length: int, slice_size: int
) -> Iterator[Result]:
    """Calls `function` in threads on consecutive slices of `range(length)`, yielding in order."""
    slices = (
        slice(start, min(start + slice_size, length)) for start in range(0, length, slice_size)
    )
    return map_in_threads(function, slices, PREFETCH_TASK_COUNT)


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Packs each unordered pair of indices into one int64 key."""
    return np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)


def _sort_keypoints_by_hash(
    descriptors: Int[np.ndarray, "rows keypoints samples"],
    row_indices: Int[np.ndarray, " images"],
    seed: int,
) -> UInt64[np.ndarray, " valid_keypoints"]:
    """Sorts the keypoints that have nonzero descriptors by a random-hyperplane hash.

    Returns flat indices: image index * `KEYPOINTS_PER_IMAGE` + keypoint index.
    """
    hyperplanes = np.linalg.qr(
        np.random.default_rng(seed).normal(size=(len(DESCRIPTOR_OFFSETS), HASH_BITS))
    )[0]
    # Integer values make the sums exact, so the hash is the same on every CPU.
    hyperplanes = np.rint(100 * hyperplanes).astype(np.float32)
    bit_values = (2.0 ** np.arange(HASH_BITS)).astype(np.float32)

    def compute_sort_keys(image_slice: slice) -> np.ndarray:
        """Packs each keypoint's hash into the high bits, and its flat index into the low bits."""
        batch = descriptors[row_indices[image_slice]]
        hash_bits = batch.astype(np.float32) @ hyperplanes > 0
        hashes = (hash_bits @ bit_values).astype(np.uint64).ravel()
        valid_indices = np.flatnonzero(batch.any(2))
        flat_indices = (valid_indices + image_slice.start * KEYPOINTS_PER_IMAGE).astype(np.uint64)
        return hashes[valid_indices] << INDEX_BITS | flat_indices

    keys = np.empty(len(row_indices) * KEYPOINTS_PER_IMAGE, np.uint64)
    key_count = 0
    for batch_keys in _map_slices(compute_sort_keys, len(row_indices), IMAGES_PER_TASK):
        keys[key_count : key_count + len(batch_keys)] = batch_keys
        key_count += len(batch_keys)
    keys = keys[:key_count]
    keys.sort()
    keys &= (1 << INDEX_BITS) - 1
    return keys


def _find_neighbors(
    descriptors: Int[np.ndarray, "rows keypoints samples"],
    row_indices: Int[np.ndarray, " images"],
    hash_order: UInt64[np.ndarray, " valid_keypoints"],
    cluster_labels: Int[np.ndarray, " images"],
) -> tuple[Int[np.ndarray, "images keypoints"], Float[np.ndarray, "images keypoints"]]:
    """Finds each keypoint's most similar one from another cluster, in a window of `hash_order`.

    Returns:
        For each keypoint, the index of its neighbor's image, and the weight of its vote for it.
    """
    neighbors = np.zeros((len(row_indices), KEYPOINTS_PER_IMAGE), np.int32)
    votes = np.zeros(neighbors.shape, np.float16)
    margin = (SEARCH_WINDOW_SIZE - QUERY_BLOCK_SIZE) // 2

    def search_slice(query_slice: slice) -> None:
        """Fills `neighbors` and `votes` for one slice of `hash_order`."""
        query_count = query_slice.stop - query_slice.start
        padding = -query_count % QUERY_BLOCK_SIZE
        ranks = np.arange(query_slice.start - margin, query_slice.stop + padding + margin)
        image_indices, keypoint_indices = np.divmod(
            hash_order[ranks % len(hash_order)].astype(np.int64), KEYPOINTS_PER_IMAGE
        )
        batch = descriptors[row_indices[image_indices], keypoint_indices].astype(np.float32)
        query_blocks = batch[margin:-margin].reshape(-1, QUERY_BLOCK_SIZE, len(DESCRIPTOR_OFFSETS))
        windows = sliding_window_view(batch, SEARCH_WINDOW_SIZE, axis=0)[::QUERY_BLOCK_SIZE]
        products = query_blocks @ windows

        labels = cluster_labels[image_indices]
        query_labels = labels[margin:-margin].reshape(-1, QUERY_BLOCK_SIZE, 1)
        window_labels = sliding_window_view(labels, SEARCH_WINDOW_SIZE)[::QUERY_BLOCK_SIZE, None]
        products[query_labels == window_labels] = 0

        products = products.reshape(-1, SEARCH_WINDOW_SIZE)
        query_indices = np.arange(query_count)
        window_starts = query_indices - query_indices % QUERY_BLOCK_SIZE
        best_offsets = products.argmax(1)[:query_count]
        similarities = products[query_indices, best_offsets] / DESCRIPTOR_NORM**2
        queries = image_indices[margin + query_indices], keypoint_indices[margin + query_indices]
        neighbors[queries] = image_indices[window_starts + best_offsets]
        votes[queries] = np.maximum(similarities - MIN_VOTE_SIMILARITY, 0) ** 2

    list(_map_slices(search_slice, len(hash_order), KEYPOINTS_PER_TASK))
    return neighbors, votes


def _select_candidate_pairs(
    neighbors: Int[np.ndarray, "images keypoints"],
    votes: Float[np.ndarray, "images keypoints"],
    cluster_labels: Int[np.ndarray, " images"],
    tested_keys: Int[np.ndarray, " tested_pairs"],
) -> IndexPairs:
    """Pairs each image with the untested image of another cluster that has most of its votes.

    At most one pair is returned for any two clusters. `tested_keys` must be sorted.
    """

    def select_best_pairs(image_slice: slice) -> np.ndarray:
        """Pairs each image in `image_slice` with the eligible image that it votes for most."""
        sources, keypoint_indices = np.nonzero(votes[image_slice])
        sources += image_slice.start
        targets = neighbors[sources, keypoint_indices]
        weights = votes[sources, keypoint_indices]
        directed_keys, pair_indices = np.unique(sources << 32 | targets, return_inverse=True)
        vote_totals = np.bincount(pair_indices, weights)
        sources = directed_keys >> 32
        targets = directed_keys & 0xFFFFFFFF
        keys = _encode_pairs(sources, targets)
        is_untested = np.searchsorted(tested_keys, keys) == np.searchsorted(
            tested_keys, keys, "right"
        )
        is_eligible = is_untested & (cluster_labels[sources] != cluster_labels[targets])
        ranking = np.argsort(-vote_totals, kind="stable")
        ranking = ranking[is_eligible[ranking]]
        _, first_per_source = np.unique(sources[ranking], return_index=True)
        return np.stack([sources, targets], 1)[ranking[first_per_source]]

    pairs = np.concatenate(list(_map_slices(select_best_pairs, len(neighbors), IMAGES_PER_TASK)))
    _, unique_indices = np.unique(_encode_pairs(*cluster_labels[pairs.T]), return_index=True)
    return pairs[unique_indices]
