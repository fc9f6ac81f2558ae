"""Reads pytorch_model.bin, UNI's only format, without PyTorch and without running code from it.

The file is a ZIP archive of raw buffers, with a pickle that describes each tensor as a view of one.
A pickle can call only what the unpickler lets it import. Here that is `OrderedDict`, dtype names
in place of the storage classes, and `_RestrictedUnpickler._rebuild_tensor`.
"""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from lgffn_jax.artifacts.serialization import LazyTensor
from lgffn_jax.system.errors import UserError

DTYPE_BY_STORAGE_TYPE = {
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
}
ARCHIVE_ERRORS = (zipfile.BadZipFile, EOFError, LookupError, TypeError)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler for a PyTorch archive that imports only what a state dict needs."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path = path
        self._archive = archive
        self._root_directory = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self._root_directory}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        """Resolves an allowlisted global, and raises `ValueError` for any other."""
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            # Return a new function object, since a pickle can modify the object that it imports.
            return lambda *arguments: self._rebuild_tensor(*arguments)
        if module == "torch" and name in DTYPE_BY_STORAGE_TYPE:
            return DTYPE_BY_STORAGE_TYPE[name]
        raise ValueError(f"its pickle imports {module}.{name}, which isn't allowed")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        """Returns the archive member and the dtype name of the storage with persistent ID `pid`."""
        _, dtype_name, storage_key, *_ = pid
        return f"{self._root_directory}/data/{storage_key}", dtype_name

    def _rebuild_tensor(
        self,
        storage: tuple[str, str],
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        *_: Any,
    ) -> LazyTensor:
        """Returns a lazy view of `storage`, where `offset` and `strides` count elements."""
        path = self._path
        member_name, dtype_name = storage
        if dtype_name not in DTYPE_BY_STORAGE_TYPE.values():
            raise ValueError(f"its storage {member_name} has the unsupported dtype {dtype_name}")
        dtype = jnp.dtype(dtype_name)
        start_byte = offset * dtype.itemsize
        last_index = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        byte_count = (last_index + 1) * dtype.itemsize if all(shape) else 0
        member_bytes = self._archive.getinfo(member_name).file_size
        if min((offset, *shape, *strides)) < 0 or start_byte + byte_count > member_bytes:
            raise ValueError(f"a tensor extends beyond its storage {member_name}")
        byte_strides = [stride * dtype.itemsize for stride in strides]

        def read_tensor() -> np.ndarray:
            try:
                with zipfile.ZipFile(path) as archive, archive.open(member_name) as member:
                    member.seek(start_byte)
                    return np.ndarray(shape, dtype, member.read(byte_count), 0, byte_strides)
            except ARCHIVE_ERRORS as error:
                raise UserError(f"{path} is corrupt: {error}. Download it again.") from None

        return LazyTensor(tuple(shape), read_tensor)


def load_pytorch_state_dict(path: Path) -> dict[str, LazyTensor]:
    """Loads the state dict that `torch.save` wrote to `path`, without reading the tensors' values.

    Raises:
        ValueError: The file is corrupt, or contains anything other than a dictionary of tensors.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            state_dict = dict(_RestrictedUnpickler(path, archive).load())
    except (pickle.UnpicklingError, *ARCHIVE_ERRORS) as error:
        raise ValueError(error) from None
    if not all(isinstance(tensor, LazyTensor) for tensor in state_dict.values()):
        raise ValueError("its state dict has a value that isn't a tensor")
    return state_dict
