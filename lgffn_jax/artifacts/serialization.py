"""Saves and loads network weights as safetensors, a format that can't run code when loaded.

Both directions stream one tensor at a time, so that memory holds a single copy of the weights.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from flax import nnx

from lgffn_jax.artifacts.metadata import (
    DERIVED_FILENAMES,
    WEIGHTS_FILENAME,
    ModelMetadata,
    build_corrupt_file_error,
)
from lgffn_jax.models.base import Classifier, flatten_state, validate_array_shapes
from lgffn_jax.models.registry import build_mil_model, build_model
from lgffn_jax.system.atomic_io import write_atomically

SAFETENSORS_DTYPES = {"float64": "F64", "float32": "F32"}
SAFETENSORS_HEADER_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor whose shape is known, and whose values each call of `read` loads from its file."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def from_array(cls, array: np.ndarray) -> "LazyTensor":
        """Wraps an `array` that is already in memory."""
        return cls(array.shape, lambda: array)

    def apply_view(self, get_view: Callable[[np.ndarray], np.ndarray]) -> "LazyTensor":
        """Returns the lazy result of `get_view`, a function that transposes or slices an array."""
        shape = get_view(np.broadcast_to(np.float32(0), self.shape)).shape
        return LazyTensor(shape, lambda: get_view(self.read()))

    def split_last_axis(self, part_count: int) -> list["LazyTensor"]:
        """Splits the tensor along its last axis into `part_count` lazy tensors."""

        def get_part(index: int, array: np.ndarray) -> np.ndarray:
            return np.array_split(array, part_count, -1)[index]

        return [self.apply_view(functools.partial(get_part, index)) for index in range(part_count)]


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors of the file at `path` by key. It stays open while any is referenced."""
    # With the default backend, every page that was read would stay in the process's resident set.
    file = safetensors.safe_open(path, "numpy", backend="pread")
    return {
        key: LazyTensor(
            tuple(file.get_slice(key).get_shape()), functools.partial(file.get_tensor, key)
        )
        for key in file.keys()  # noqa: SIM118
    }


def _iter_safetensors_chunks(arrays: Mapping[str, Any]) -> Iterator[bytes]:
    """Yields the bytes of `safetensors.numpy.save(arrays)`: the header, and then each tensor.

    That function holds two more copies of all tensors. `save_file` holds none, but it uses its own
    temporary file, which a killed process leaves behind, and raises no `OSError` on a full disk.
    """
    header = {}
    offset = 0
    for key, array in sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])):
        header[key] = {
            "dtype": SAFETENSORS_DTYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": (offset, offset + array.nbytes),
        }
        offset += array.nbytes
    header_json = json.dumps(header, separators=(",", ":")).encode()
    header_json += b" " * (-len(header_json) % SAFETENSORS_HEADER_ALIGNMENT)
    yield len(header_json).to_bytes(8, "little") + header_json
    for key in header:
        yield np.asarray(arrays[key]).tobytes()


def save_weights(directory: Path, state: nnx.State) -> bool:
    """Writes `state` to the weights file in `directory`, and returns whether that file changed.

    If it changes, the files derived from the previous weights (`DERIVED_FILENAMES`) are deleted.
    """
    arrays = flatten_state(state)
    weights_path = directory / WEIGHTS_FILENAME
    if weights_path.exists():
        with weights_path.open("rb") as file:
            chunks = _iter_safetensors_chunks(arrays)
            if all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1):
                return False
    for filename in DERIVED_FILENAMES:
        (directory / filename).unlink(missing_ok=True)
    with write_atomically(weights_path) as temp_path, temp_path.open("wb") as output_file:
        output_file.writelines(_iter_safetensors_chunks(arrays))
    return True


def load_network(directory: Path, metadata: ModelMetadata) -> Classifier:
    """Builds the network that `metadata` describes, and loads its weights from `directory`.

    Raises:
        UserError: The weights file is corrupt or doesn't match the network.
    """
    network: Classifier
    if metadata.feature_spec:
        network = build_mil_model(
            metadata.architecture, metadata.feature_spec["width"], len(metadata.classes)
        )
    else:
        network = build_model(metadata.architecture, len(metadata.classes))
        network.preprocessing = metadata.preprocessing
    arrays = flatten_state(nnx.state(network))
    try:
        tensors = open_safetensors(directory / WEIGHTS_FILENAME)
        validate_array_shapes(arrays, tensors)
        for key, tensor in tensors.items():
            arrays[key][...] = tensor.read()
    except (safetensors.SafetensorError, ValueError) as error:
        raise build_corrupt_file_error(directory / WEIGHTS_FILENAME, error) from None
    return network
