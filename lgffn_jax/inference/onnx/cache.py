"""Caches a model's ONNX graph, and loads it in the fastest precision that passes a parity check."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lgffn_jax.artifacts.metadata import INT8_MODEL_FILENAME, WEIGHTS_FILENAME, ModelMetadata
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine
from lgffn_jax.inference.engines.parity import ParityCheck
from lgffn_jax.inference.engines.protocol import Engine
from lgffn_jax.system.cache import evict_cache_entries, get_cache_entry, get_file_signature
from lgffn_jax.system.environment import has_cpu_bfloat16_support
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import compute_digest

MAX_CACHED_MODELS = 6
ONNX_FILENAME = "logits.onnx"
PARITY_CHECK_FILENAME = "probe.npz"


def load_onnx_engine(
    directory: Path, metadata: ModelMetadata, precision: str, batch_size: int
) -> Engine:
    """Loads an OpenVINO engine for the model in `directory`, from its int8 or float ONNX graph.

    Raises:
        UserError: If the engine fails its parity check on this CPU, or the int8 graph is missing.
    """
    if precision == "int8":
        onnx_path = directory / INT8_MODEL_FILENAME
        parity_check = _get_or_build_int8_parity_check(directory, metadata)
        error_message = (
            f"The int8 model in {directory} gives incorrect logits on this CPU, which can happen "
            f"without VNNI. Run `lgffn quantise DATA --model {directory}` on this machine, or "
            "choose another --precision."
        )
    else:
        onnx_path = get_or_convert_onnx(directory, metadata)
        parity_check = _load_parity_check(onnx_path.parent)
        error_message = (
            "The ONNX graph's logits differ from the model's on the parity-check images, "
            "so the graph isn't used."
        )
    if engine := select_fastest_valid_engine(onnx_path, parity_check, precision, batch_size):
        return engine
    raise UserError(error_message)


def select_fastest_valid_engine(
    onnx_model: Path | bytes, parity_check: ParityCheck, precision: str, batch_size: int
) -> Engine | None:
    """Returns the first engine that passes `parity_check`, bfloat16 before float32, or None."""
    is_int8 = precision == "int8"
    # Without native instructions, bfloat16 is emulated, and slower than float32.
    if precision != "float32" and has_cpu_bfloat16_support():
        # OpenVINO selects kernels by shape and CPU. Some bfloat16 kernels are wrong or missing.
        with contextlib.suppress(RuntimeError):
            engine = OpenVinoEngine(onnx_model, "bfloat16", batch_size, int8=is_int8)
            if parity_check.is_within_tolerance(engine):
                return engine
    engine = OpenVinoEngine(onnx_model, "float32", batch_size, int8=is_int8)
    return engine if parity_check.is_within_tolerance(engine) else None


def get_or_convert_onnx(directory: Path, metadata: ModelMetadata) -> Path:
    """Returns the path of the model's cached ONNX graph, converting each set of weights once."""

    def populate_entry(entry_directory: Path) -> ParityCheck:
        """Writes the ONNX graph into `entry_directory`, and returns its parity check."""
        from lgffn_jax.inference.onnx.export import convert_with_parity_check

        model, parity_check = convert_with_parity_check(directory, metadata)
        (entry_directory / ONNX_FILENAME).write_bytes(model.SerializeToString())
        return parity_check

    weights_path = directory / WEIGHTS_FILENAME
    return _get_or_create_entry(weights_path, metadata, populate_entry) / ONNX_FILENAME


def _get_or_build_int8_parity_check(directory: Path, metadata: ModelMetadata) -> ParityCheck:
    """Returns the cached `ParityCheck` for the int8 graph in `directory`, building it if needed."""
    int8_path = directory / INT8_MODEL_FILENAME

    def populate_entry(_: Path) -> ParityCheck:
        """Builds the int8 graph's parity check, which is all that its cache entry stores."""
        from lgffn_jax.inference.onnx.fake_quantization import build_parity_check_from_file

        return build_parity_check_from_file(int8_path, metadata.image_size)

    if not int8_path.exists():
        raise UserError(
            f"{directory} has no int8 model yet. Run `lgffn quantise DATA --model {directory}`."
        )
    return _load_parity_check(_get_or_create_entry(int8_path, metadata, populate_entry))


def _get_or_create_entry(
    model_file: Path, metadata: ModelMetadata, populate_entry: Callable[[Path], ParityCheck]
) -> Path:
    """Returns the cache directory for `model_file` and the current source code.

    On a cache miss, it calls `populate_entry` on the new directory, saves the returned
    `ParityCheck` there, and evicts old entries.
    """

    def populate_and_evict_entries(entry_directory: Path) -> None:
        parity_check = populate_entry(entry_directory)
        np.savez(entry_directory / PARITY_CHECK_FILENAME, **parity_check._asdict())
        evict_cache_entries("engines", MAX_CACHED_MODELS - 1)

    package_directory = Path(__file__).parents[2]
    source_paths = (
        path
        for subpackage in ("models", "compute", "inference")
        for path in (package_directory / subpackage).rglob("*.py")
    )
    signatures = map(get_file_signature, [model_file, *sorted(source_paths)])
    key = compute_digest(
        [
            metadata.architecture,
            metadata.image_size,
            metadata.tta_view_count,
            metadata.preprocessing,
            *signatures,
        ]
    )
    return get_cache_entry("engines", key, populate_and_evict_entries)


def _load_parity_check(entry_directory: Path) -> ParityCheck:
    """Loads the `ParityCheck` that is stored in a cache entry."""
    with np.load(entry_directory / PARITY_CHECK_FILENAME) as arrays:
        return ParityCheck(**arrays)
