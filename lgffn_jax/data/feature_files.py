"""Reads and writes .h5 files of a slide's tile features. Also reads CLAM, TRIDENT and STAMP's."""

import contextlib
import dataclasses
import functools
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
from jaxtyping import Float, Int

from lgffn_jax.imaging.decoding import UnreadableImageError
from lgffn_jax.system.atomic_io import write_atomically
from lgffn_jax.system.errors import format_truncated_list

FeatureMatrix = Float[np.ndarray, "tiles feature_dim"]
PICKLE_SUFFIXES = {".pt", ".pth", ".pkl"}
FEATURE_SUFFIXES = {".h5", ".hdf5", *PICKLE_SUFFIXES}
"""The suffixes of feature files. Pickles are included so that they are rejected, not skipped."""
MAX_FEATURE_VALUES = 2**30
"""The limit for one slide, whose features are all read into memory: 4 GB in float32."""
MAX_MAGNITUDE = 2**31
"""The exclusive limit for a valid feature value, coordinate or numeric attribute.

A feature's squares can then be summed in float32 without overflow."""
MAX_COMPRESSION_RATIO = 100
"""The limit for the declared size of the features over the size of their file."""
MIN_SIZE_CHECK_BYTES = 2**24
"""The declared size below which `MAX_COMPRESSION_RATIO` doesn't apply, since reading is cheap."""
ROWS_PER_CHUNK = 256
MPP_TIMES_MAGNIFICATION = 10
"""The nominal product of µm per pixel and objective magnification: 0.5 µm per pixel is 20x."""
RECORD_ATTRIBUTE = "lgffn_record"
"""The attribute in which `lgffn embed` records how it produced the file."""
DEFAULT_LAYOUT = "trident"
STAMP_LAYOUT = "stamp"
DATASET_NAME_BY_LAYOUT = {DEFAULT_LAYOUT: "features", STAMP_LAYOUT: "feats"}
"""The layouts that `lgffn embed` writes, each with the name of its dataset of features."""
STAMP_1_EXTRACTOR_PREFIX = "STAMP-extract-"
STAMP_1_TILE_PIXELS = 224
"""The size of a tile in STAMP 1's coords, which are in pixels of a downscaled slide."""
STAMP_1_DEFAULT_TILE_MICRONS = 256


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The encoder and tiling that produced features. Other tools may record only `feature_dim`."""

    feature_dim: int
    encoder: str = ""
    """The encoder's display name."""
    encoder_id: str = ""
    """A digest of the encoder's weights and preprocessing. Only lgffn's files have one."""
    tile_microns: float | None = None
    tile_pixels: int | None = None

    STORED_KEYS: ClassVar = {"feature_dim": "width"}

    def is_compatible_with(self, other: "FeatureSpec") -> bool:
        """Returns whether the dimension, encoder and tile size (within 1% in µm) all match.

        A value that only one spec records is a mismatch, since it can't be verified. The exception
        is a file from STAMP 1 or 2.0, which has an encoder and `tile_microns` but no `tile_pixels`:
        stored models that were trained on such files may lack `tile_microns`.

        Args:
            other: The expected spec, such as a model's.
        """
        is_scale_ignored = bool(self.encoder) and not self.tile_pixels and not other.tile_microns
        return (
            self.feature_dim == other.feature_dim
            and (self.encoder_id or self.encoder) == (other.encoder_id or other.encoder)
            and self.tile_pixels == other.tile_pixels
            and (
                is_scale_ignored
                or math.isclose(self.tile_microns or 0, other.tile_microns or 0, rel_tol=0.01)
            )
        )

    def __str__(self) -> str:
        description = f"{self.feature_dim} values from {self.encoder or 'an unnamed encoder'}"
        if self.encoder_id:
            description += f" ({self.encoder_id[:8]})"
        if self.tile_microns:
            description += f", on tiles of {self.tile_microns:.4g} µm"
            if self.tile_pixels:
                description += f" at {self.tile_pixels} px"
        return description


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    """The metadata of a feature file. Features and coordinates are read on demand."""

    path: Path
    tile_count: int
    feature_spec: FeatureSpec
    dtype: np.dtype
    attributes: dict[str, Any]
    """The merged HDF5 attributes of the file and of its coords and features datasets."""
    microns_per_coord: float | None
    """The length in µm of one unit of the coords, or None if they are in level-0 pixels."""

    def read_features(self) -> FeatureMatrix:
        """Reads all features as float32.

        Raises:
            UnreadableImageError: If the file has no rows, or has invalid values.
        """
        if not self.tile_count:
            raise UnreadableImageError(self.path, "it has no rows, as for a slide without tissue")
        raw_features = np.empty((self.tile_count, self.feature_spec.feature_dim), self.dtype)
        self.read_features_into(raw_features)
        with np.errstate(over="ignore"):
            features = raw_features.astype(np.float32, copy=False)
        if reason := describe_invalid_values(features) or self._describe_zero_rows(features):
            raise UnreadableImageError(self.path, reason)
        return features

    def _describe_zero_rows(self, features: FeatureMatrix) -> str | None:
        """Describes the chunks of `features` that are all zero, or returns None.

        HDF5 reads data that was never written as zeros. A few zero rows may be valid, so a partial
        last chunk counts on its own only in lgffn's files, whose chunk boundaries are known.
        """
        chunks = np.split(features, range(ROWS_PER_CHUNK, len(features), ROWS_PER_CHUNK))
        zero_row_count = sum(len(chunk) for chunk in chunks if not chunk.any())
        if zero_row_count < (1 if RECORD_ATTRIBUTE in self.attributes else ROWS_PER_CHUNK):
            return None
        return (
            f"only zeros in {zero_row_count:,} of its {len(features):,} rows, as after a failed "
            f"write. Delete {self.path} and extract its features again"
        )

    def read_features_into(self, out: FeatureMatrix, start: int = 0) -> int:
        """Reads features from row `start` into `out`, and returns the number of rows read.

        The values are not validated.

        Args:
            out: The destination array. Reading is fastest if it has the file's `dtype`.
            start: The index of the first row to read.
        """
        row_count = min(len(out), self.tile_count - start)
        with _open_hdf5(self.path) as file:
            dataset = _get_features_dataset(file, self.path)
            if dataset.ndim == 1:
                out[:row_count] = dataset[()]
            else:
                selection = np.s_[..., start : start + row_count, :]
                destination = out[None] if dataset.ndim == 3 else out
                dataset.read_direct(destination, selection, np.s_[..., :row_count, :])
        return row_count

    @property
    def has_micron_coords(self) -> bool:
        """Whether the tile boxes are in µm, as STAMP's are, rather than in level-0 pixels."""
        return self.microns_per_coord is not None

    @property
    def mpp(self) -> float | None:
        """The slide's µm per pixel, or None for a file from another tool."""
        if RECORD_ATTRIBUTE not in self.attributes:
            return None
        return _get_positive_number(self.attributes, "mpp")

    @property
    def bounds(self) -> list[int] | None:
        """The slide's bounds, or None for a file from another tool."""
        return self.attributes["bounds"] if RECORD_ATTRIBUTE in self.attributes else None

    def read_tile_boxes(self) -> Float[np.ndarray, "tiles 4"] | None:
        """Reads each tile's x, y, width and height, or returns None if they are unknown."""
        invalid_coords_reason = "its coords dataset lacks a valid x and y for each tile"
        with _open_hdf5(self.path) as file:
            dataset = file.get("coords")
            if dataset is None:
                return None
            shape = getattr(dataset, "shape", None)
            has_row_per_tile = shape in ((self.tile_count, 2), (1, self.tile_count, 2))
            # A slide-level vector may be stored with the coords of all the tiles that it pools.
            if self.tile_count == 1 and not has_row_per_tile:
                return None
            if not has_row_per_tile:
                raise UnreadableImageError(self.path, invalid_coords_reason)
            coords = dataset[()].astype(float).reshape(-1, 2)
            if not (np.abs(coords) < MAX_MAGNITUDE).all():
                raise UnreadableImageError(self.path, invalid_coords_reason)
        if self.microns_per_coord:
            coords *= self.microns_per_coord
            stated_tile_size = self.feature_spec.tile_microns
        else:
            stated_tile_size = _get_positive_number(self.attributes, "patch_size_level0")
        # CLAM's patch_size is in pixels of whichever level was read, so it is the last fallback.
        tile_size = (
            stated_tile_size
            or estimate_grid_stride(coords)
            or _get_positive_number(self.attributes, "patch_size")
        )
        return np.hstack([coords, np.full_like(coords, tile_size)]) if tile_size else None


def describe_invalid_values(features: FeatureMatrix) -> str | None:
    """Describes why no encoder could have produced `features`, or returns None if one could.

    Args:
        features: A float32 array with at least one value.
    """
    row_magnitudes = np.maximum(features.max(1), -features.min(1))
    if invalid_row_count := np.count_nonzero(~np.isfinite(row_magnitudes)):
        return f"NaN or infinity in {invalid_row_count:,} of its rows"
    if invalid_row_count := np.count_nonzero(row_magnitudes >= MAX_MAGNITUDE):
        return (
            f"values of magnitude up to {row_magnitudes.max():.2g} in {invalid_row_count:,} of its "
            f"rows, over the limit of {MAX_MAGNITUDE:.2g}"
        )
    return None if row_magnitudes.any() else "only zeros in all of its rows"


def estimate_grid_stride(coords: Float[np.ndarray, "tiles 2"]) -> float | None:
    """Returns the modal distance between consecutive tiles of a row or column, or None.

    The mode is used because CLAM starts a new grid on each tissue region.
    """
    distances = []
    for points in (coords, coords[:, ::-1]):
        offsets = np.diff(np.unique(points, axis=0), axis=0)
        distances.append(offsets[offsets[:, 0] == 0, 1])
    strides, counts = np.unique(np.concatenate(distances).round(1), return_counts=True)
    return float(strides[counts.argmax()]) if len(strides) else None


def is_feature_file(path: str | Path) -> bool:
    """Returns whether `path` has one of `FEATURE_SUFFIXES`."""
    return Path(path).suffix.lower() in FEATURE_SUFFIXES


def open_feature_file(path: str | Path) -> FeatureFile:
    """Reads a feature file's shape and attributes, without reading the features."""
    path = Path(path)
    with _open_hdf5(path) as file:
        dataset = _get_features_dataset(file, path)
        tile_count, feature_dim = (1, *dataset.shape)[-2:]
        dtype = dataset.dtype
        attributes = {
            name: _to_python_value(value)
            for node in (file, file.get("coords", file), dataset)
            for name, value in node.attrs.items()
        }
    tile_pixels = _get_positive_number(attributes, "tile_size_px")
    if tile_pixels is None:
        tile_pixels = _get_positive_number(attributes, "patch_size")
    tile_microns = _get_positive_number(attributes, "tile_size_um")
    microns_per_coord = None
    if attributes.get("unit") == "um":
        microns_per_coord = 1.0
        tile_microns = tile_microns or _get_positive_number(attributes, "tile_size")  # STAMP 2.0.
    elif str(attributes.get("extractor")).startswith(STAMP_1_EXTRACTOR_PREFIX):
        tile_microns = _read_stamp_1_tile_microns(path.parent, attributes["extractor"])
        microns_per_coord = tile_microns / STAMP_1_TILE_PIXELS
    magnification = _get_positive_number(attributes, "target_magnification")
    if tile_pixels and magnification and not tile_microns:
        tile_microns = tile_pixels * MPP_TIMES_MAGNIFICATION / magnification
    feature_spec = FeatureSpec(
        feature_dim=feature_dim,
        encoder=str(attributes.get("encoder") or attributes.get("extractor") or ""),
        encoder_id=str(attributes.get("encoder_id", "")),
        tile_microns=tile_microns,
        # A size in pixels without a size in µm differs between 20x and 40x scans, so it is dropped.
        tile_pixels=round(tile_pixels) if tile_pixels and tile_microns else None,
    )
    return FeatureFile(path, tile_count, feature_spec, dtype, attributes, microns_per_coord)


def _read_stamp_1_tile_microns(directory: Path, extractor: str) -> float:
    """Reads the tile size in µm from STAMP 1's info.json in `directory`, or returns its default."""
    with contextlib.suppress(OSError, ValueError):
        settings = json.loads((directory / "info.json").read_bytes())
        if isinstance(settings, dict) and settings.get("extractor") == extractor:
            return _get_positive_number(settings, "microns") or STAMP_1_DEFAULT_TILE_MICRONS
    return STAMP_1_DEFAULT_TILE_MICRONS


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Opens an HDF5 file for reading, and translates read errors to `UnreadableImageError`."""
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise UnreadableImageError(
            path, "a pickle, which can run code and is never opened. Pass the slide's .h5 file"
        )
    try:
        with h5py.File(path) as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise UnreadableImageError(path, f"a corrupt file, or not HDF5 ({error})") from None


def _get_features_dataset(file: h5py.File, path: Path) -> h5py.Dataset:
    """Returns the `features` or `feats` dataset, after validating its shape, dtype and size.

    Its shape is (tiles, width), (1, tiles, width), or (width,) for one vector per slide.
    """
    dataset = file.get("features", file.get("feats"))
    if not isinstance(dataset, h5py.Dataset):
        contents = format_truncated_list(list(file)) or "nothing"
        reason = f"no dataset named features or feats (it contains {contents})"
    elif (
        dataset.dtype.kind not in "fiu"
        or not dataset.ndim
        or not dataset.shape[-1]
        or dataset.shape[:-2] not in ((), (1,))
    ):
        reason = f"{dataset.dtype} features of shape {dataset.shape}, not one numeric row per tile"
    elif dataset.size > MAX_FEATURE_VALUES:
        reason = f"{dataset.size:,} values, over the limit of {MAX_FEATURE_VALUES:,}"
    elif not dataset.is_virtual and dataset.nbytes > max(
        MIN_SIZE_CHECK_BYTES, MAX_COMPRESSION_RATIO * dataset.file.id.get_filesize()
    ):
        reason = (
            f"features of shape {dataset.shape} in only {dataset.file.id.get_filesize():,} bytes, "
            "so most rows are constant or were never written"
        )
    else:
        return dataset
    raise UnreadableImageError(path, f"it has {reason}")


def _to_python_value(value: Any) -> Any:
    """Converts an HDF5 attribute from NumPy types to Python types, and from bytes to `str`."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _get_positive_number(attributes: Mapping[str, Any], name: str) -> float | None:
    """Returns the attribute `name` if it is a positive number below `MAX_MAGNITUDE`, else None."""
    value = attributes.get(name)
    return value if isinstance(value, int | float) and 0 < value < MAX_MAGNITUDE else None


class _DeferredErrorFile(io.FileIO):
    """An unbuffered file that stores a write error until `raise_write_error` is called.

    HDF5 writes some data when h5py garbage-collects an object, where an exception would be lost and
    the data would later be read as zeros.
    """

    _write_error: OSError | None = None

    def write(self, data: Any) -> int:
        """Writes all of `data` or stores the error, and returns its length in either case."""
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        with self._store_write_error():
            while remaining:
                remaining = remaining[super().write(remaining) :]
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        """Resizes the file to `size` bytes, or stores the error."""
        with self._store_write_error():
            return super().truncate(size)
        return 0

    @contextlib.contextmanager
    def _store_write_error(self) -> Iterator[None]:
        """Suppresses an `OSError`, and stores it if it is the first."""
        try:
            yield
        except OSError as error:
            self._write_error = self._write_error or OSError(error.errno, error.strerror)

    def raise_write_error(self, path: Path) -> None:
        """Raises `OSError` if any write has failed.

        Args:
            path: The file's final path, for the error message.
        """
        if error := self._write_error:
            raise OSError(
                error.errno,
                f"{path} was not written: {error.strerror}. Check the disk's free space and your "
                "quota, and run the command again.",
            )


@contextlib.contextmanager
def open_feature_writer(
    path: Path, feature_spec: FeatureSpec, layout: str = DEFAULT_LAYOUT
) -> Iterator["FeatureWriter"]:
    """Yields a writer whose file is created atomically if the block doesn't raise.

    Args:
        path: The .h5 file to create or replace.
        feature_spec: The encoder and tiling of the features.
        layout: A key of `DATASET_NAME_BY_LAYOUT`.

    Raises:
        OSError: If any write fails, such as on a full disk. `path` is then unchanged.
    """
    with write_atomically(path) as temp_path, _DeferredErrorFile(temp_path, "w+") as raw_file:
        raise_write_error = functools.partial(raw_file.raise_write_error, path)
        # Without a chunk cache, each chunk is written at once, so a full disk is detected early.
        with h5py.File(raw_file, "w", rdcc_nbytes=0) as file:
            writer = FeatureWriter(file, feature_spec, layout, raise_write_error)
            yield writer
            writer.flush()
        raise_write_error()


class FeatureWriter:
    """A streaming writer of feature rows, whose memory use doesn't grow with the slide."""

    def __init__(
        self,
        file: h5py.File,
        feature_spec: FeatureSpec,
        layout: str,
        raise_write_error: Callable[[], None],
    ) -> None:
        self._file = file
        self._feature_spec = feature_spec
        self._layout = layout
        self._raise_write_error = raise_write_error
        self._pending_rows: list[np.ndarray] = []

    def append(self, row: Float[np.ndarray, " feature_dim"]) -> None:
        """Buffers one tile's features, and flushes every `ROWS_PER_CHUNK` rows."""
        self._pending_rows.append(row)
        if len(self._pending_rows) == ROWS_PER_CHUNK:
            self.flush()

    def flush(self) -> None:
        """Writes the buffered rows to the dataset of features, creating it on the first call."""
        feature_spec = self._feature_spec
        row_count = len(self._pending_rows)
        dataset_name = DATASET_NAME_BY_LAYOUT[self._layout]
        dataset = self._file.get(dataset_name)
        if dataset is None:
            dataset = self._file.create_dataset(
                dataset_name,
                shape=(0, feature_spec.feature_dim),
                dtype="f4",
                maxshape=(None, feature_spec.feature_dim),
                chunks=(row_count or 1, feature_spec.feature_dim),
            )
            dataset.attrs.update(encoder=feature_spec.encoder, encoder_id=feature_spec.encoder_id)
        if row_count:
            dataset.resize(len(dataset) + row_count, axis=0)
            dataset[-row_count:] = self._pending_rows
            self._pending_rows = []
        self._raise_write_error()

    def write_coords(
        self, coords: Int[np.ndarray, "tiles 2"], tile_size: int, **attributes: Any
    ) -> None:
        """Writes the `coords` dataset, with the attributes that TRIDENT or STAMP reads.

        Args:
            coords: The x and y of each tile's top-left corner, in level-0 pixels.
            tile_size: The tiles' size, in level-0 pixels.
            **attributes: Additional attributes of the dataset. STAMP's layout requires the slide's
                `mpp`, to convert `coords` to µm.
        """
        feature_spec = self._feature_spec
        if self._layout == STAMP_LAYOUT:
            dataset = self._file.create_dataset("coords", data=coords * float(attributes["mpp"]))
            dataset.attrs.update(attributes)
            self._file.attrs.update(
                unit="um",
                tile_size_um=feature_spec.tile_microns,
                tile_size_px=feature_spec.tile_pixels,
                extractor=feature_spec.encoder,
                feat_type="tile",
            )
            return
        dataset = self._file.create_dataset("coords", data=coords, dtype=np.int64)
        dataset.attrs.update(patch_size_level0=tile_size, **attributes)
        if feature_spec.tile_microns and feature_spec.tile_pixels:
            tile_mpp = feature_spec.tile_microns / feature_spec.tile_pixels
            target_magnification = MPP_TIMES_MAGNIFICATION / tile_mpp
            dataset.attrs.update(
                patch_size=feature_spec.tile_pixels,
                tile_size_um=feature_spec.tile_microns,
                tile_mpp=tile_mpp,
                target_magnification=target_magnification,
                # TRIDENT derives `tile_size` from the ratio of the magnifications, so this is not
                # rounded to the objective's nominal value.
                level0_magnification=target_magnification * tile_size / feature_spec.tile_pixels,
            )
