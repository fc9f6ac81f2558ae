"""Streams embeddings to a .npy file, in constant memory."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.system.atomic_io import write_atomically

EMBEDDING_DTYPE = np.dtype("<f4")
EmbeddingCallback = Callable[[Float[np.ndarray, " width"]], object]


@contextlib.contextmanager
def open_embedding_writer(
    path: Path | None, predictor: Predictor
) -> Iterator[EmbeddingCallback | None]:
    """Opens a float32 .npy file at `path`, and yields a function that appends one row to it.

    If `path` is None, it yields None and writes nothing.
    """
    if path is None:
        yield None
        return
    width = predictor.embedding_width
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:

        def write_header(row_count: int) -> None:
            file.seek(0)  # NumPy pads the header, so it can be rewritten with a larger row count.
            shape = (row_count, width)
            header = {"descr": EMBEDDING_DTYPE.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)

        write_header(0)
        data_offset = file.tell()
        yield lambda row: file.write(row.astype(EMBEDDING_DTYPE).tobytes())
        write_header((file.tell() - data_offset) // (EMBEDDING_DTYPE.itemsize * width))
