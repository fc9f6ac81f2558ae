"""Writes .h5 feature files in the formats of CLAM, TRIDENT and STAMP."""

import contextlib
import resource

import h5py
import numpy as np


def make_grid_coords(column_count, row_count, step):
    """Returns the (x, y) coordinates of a grid of tiles `step` apart, in row-major order."""
    return np.array([(x * step, y * step) for y in range(row_count) for x in range(column_count)])


def write_feature_file(path, features, coords=None, dataset_name="features"):
    """Writes a feature file with no attributes, as CLAM does, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file[dataset_name] = features
        if coords is not None:
            file["coords"] = coords
    return path


def write_trident_features(path, features, coords, level0_magnification, target=20, encoder="uni"):
    """Writes a TRIDENT file of 256 px tiles at the magnification `target`, and returns `path`."""
    with h5py.File(write_feature_file(path, features, coords), "r+") as file:
        file["features"].attrs["encoder"] = encoder
        file["coords"].attrs.update(
            patch_size=256,
            patch_size_level0=256 * level0_magnification // target,
            level0_magnification=level0_magnification,
            target_magnification=target,
        )
    return path


def write_legacy_stamp_features(path, features, coords, **attributes):
    """Writes a file of STAMP 1 or 2.0, which differ in their `attributes`, and returns `path`."""
    with h5py.File(write_feature_file(path, features, coords, dataset_name="feats"), "r+") as file:
        file.attrs.update(attributes)
    return path


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Makes this process's writes beyond `byte_count` bytes of a file fail, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def write_stamp_features(path, features, coords_microns, tile_microns=128.0):
    """Writes a STAMP file, whose coordinates are in microns, and returns `path`."""
    write_feature_file(path, features, np.float32(coords_microns), dataset_name="feats")
    with h5py.File(path, "r+") as file:
        file.attrs.update(
            extractor="ctranspath", unit="um", tile_size_um=tile_microns, tile_size_px=224
        )
    return path
