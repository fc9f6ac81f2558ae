"""Finds duplicate and near-duplicate image files: rotated, shifted, rescaled or recompressed."""

import contextlib
import tempfile
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from lgffn_jax.data.parallel_read import read_files_in_parallel
from lgffn_jax.imaging.blank_detection import is_blank
from lgffn_jax.imaging.decoding import (
    RgbImage,
    UnreadableImageError,
    compute_pixel_hash,
    decode_image,
)
from lgffn_jax.imaging.duplicates.keypoints import (
    GRAY_THUMBNAIL_SIZE,
    KEYPOINT_DTYPE,
    KEYPOINTS_PER_IMAGE,
    GrayThumbnail,
    create_gray_thumbnail,
    detect_keypoints,
)
from lgffn_jax.imaging.duplicates.matching import cluster_near_duplicates
from lgffn_jax.system.cache import evict_cache_entries, get_cache_entry, get_file_signature
from lgffn_jax.system.environment import limit_opencv_threads
from lgffn_jax.system.serialization import compute_digest

CACHE_KIND = "copies"
CACHE_VERSION = 3
"""The version of the detection method. Increment it with any change that may alter the groups."""
CLUSTER_IDS_FILENAME = "sets.npy"
NO_CLUSTER = -1
"""The cluster ID of a blank or unreadable image."""
THUMBNAIL_BYTES = GRAY_THUMBNAIL_SIZE**2
MIN_SIZE_TO_SUBSAMPLE = 4 * GRAY_THUMBNAIL_SIZE


def find_duplicate_groups(paths: Sequence[str]) -> Int[np.ndarray, " images"]:
    """Returns, for each path, the index of the first path in its group of near-duplicates.

    A blank or unreadable image forms a group by itself. The result is cached on disk.
    """
    unique_paths = sorted(set(paths))
    if not unique_paths:
        return np.zeros(0, np.int64)
    paths_digest = compute_digest(unique_paths)
    signatures_digest = compute_digest(
        [CACHE_VERSION, *map(_compute_signature_digest, unique_paths)]
    )

    def write_cluster_ids(directory: Path) -> None:
        np.save(directory / CLUSTER_IDS_FILENAME, _compute_cluster_ids(unique_paths, directory))

    entry = get_cache_entry(CACHE_KIND, f"{paths_digest}-{signatures_digest}", write_cluster_ids)
    cluster_ids = np.load(entry / CLUSTER_IDS_FILENAME).tolist()
    cluster_by_path = dict(zip(unique_paths, cluster_ids, strict=True))
    evict_cache_entries(CACHE_KIND, 1, key_prefix=paths_digest)
    first_index_by_cluster: dict[int, int] = {}
    group_ids = []
    for index, path in enumerate(paths):
        cluster_id = cluster_by_path[path]
        if cluster_id == NO_CLUSTER:
            group_ids.append(index)
        else:
            group_ids.append(first_index_by_cluster.setdefault(cluster_id, index))
    return np.array(group_ids)


def _compute_signature_digest(path: str) -> str | None:
    """Returns the digest of the file's signature, or None if the file is inaccessible."""
    with contextlib.suppress(OSError):
        return compute_digest(get_file_signature(path))
    return None


def _extract_descriptors(path: str) -> tuple[int, GrayThumbnail, np.ndarray] | None:
    """Returns an image's pixel hash, thumbnail and keypoints, or None if it is blank."""
    patch = decode_image(path)
    if is_blank(patch):
        return None
    thumbnail = create_gray_thumbnail(patch)
    return compute_pixel_hash(_subsample_image(patch)), thumbnail, detect_keypoints(thumbnail)


def _subsample_image(patch: RgbImage) -> RgbImage:
    """Subsamples a large image at rows and columns that are symmetric under flips.

    Hashing all of a large tile would cost as much as decoding it, and tiles that are equal at so
    many pixels are duplicates anyway.
    """
    for axis, length in enumerate(patch.shape[:2]):
        if length >= MIN_SIZE_TO_SUBSAMPLE:
            indices = np.arange(0, length, length // GRAY_THUMBNAIL_SIZE)
            patch = patch.take(np.union1d(indices, length - 1 - indices), axis)
    return patch


def _compute_cluster_ids(paths: Sequence[str], temp_directory: Path) -> Int[np.ndarray, " files"]:
    """Returns each file's near-duplicate cluster ID, or `NO_CLUSTER`.

    Thumbnails and keypoints are held in files in `temp_directory` rather than in memory.
    """
    cluster_ids = np.full(len(paths), NO_CLUSTER)
    valid_indices = []
    pixel_hashes = []
    checksums = []
    with (
        limit_opencv_threads(),
        tempfile.TemporaryFile(dir=temp_directory) as thumbnail_file,
        tempfile.TemporaryFile(dir=temp_directory) as keypoint_file,
    ):
        results = read_files_in_parallel(_extract_descriptors, paths, "Reading for duplicates")
        for index, result in enumerate(results):
            if result is None or isinstance(result, UnreadableImageError):
                continue
            pixel_hash, thumbnail, keypoints = result
            valid_indices.append(index)
            pixel_hashes.append(pixel_hash)
            checksums.append(zlib.crc32(thumbnail.data))
            thumbnail_file.write(thumbnail.data)
            keypoint_file.write(keypoints.tobytes())
        if not valid_indices:
            return cluster_ids
        keypoint_file.flush()
        read_lock = threading.Lock()

        def read_thumbnail(row: int) -> GrayThumbnail:
            with read_lock:  # Memory-mapping the thumbnails would fill resident memory.
                thumbnail_file.seek(row * THUMBNAIL_BYTES)
                buffer = thumbnail_file.read(THUMBNAIL_BYTES)
            return np.frombuffer(buffer, np.uint8).reshape(GRAY_THUMBNAIL_SIZE, GRAY_THUMBNAIL_SIZE)

        # One image represents all those with its pixel hash. The choice and the order of the
        # representatives depend only on content, not on paths.
        checksum_order = np.argsort(checksums)
        _, first_indices = np.unique(np.array(pixel_hashes)[checksum_order], return_index=True)
        representative_rows = checksum_order[first_indices]
        table_shape = len(valid_indices), KEYPOINTS_PER_IMAGE
        keypoint_table = np.asarray(
            np.memmap(keypoint_file, KEYPOINT_DTYPE, "r", shape=table_shape)
        )
        representative_cluster_ids = cluster_near_duplicates(
            keypoint_table, representative_rows, read_thumbnail
        )
    _, representative_indices = np.unique(pixel_hashes, return_inverse=True)
    cluster_ids[valid_indices] = representative_cluster_ids[representative_indices]
    return cluster_ids
