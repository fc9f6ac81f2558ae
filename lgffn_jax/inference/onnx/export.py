"""Exports a model to ONNX, after checking the graph's outputs against those of the JAX network."""

import json
from pathlib import Path

import onnx

from lgffn_jax.artifacts.metadata import ModelMetadata
from lgffn_jax.artifacts.serialization import load_network
from lgffn_jax.inference.engines.jax_engine import compute_reference_logits
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine, compile_onnx
from lgffn_jax.inference.engines.parity import (
    PARITY_TOLERANCES,
    ParityCheck,
    generate_parity_images,
)
from lgffn_jax.inference.onnx.converter import add_probability_output, convert_to_onnx
from lgffn_jax.system.atomic_io import write_bytes
from lgffn_jax.system.errors import UserError


def convert_with_parity_check(
    directory: Path, metadata: ModelMetadata
) -> tuple[onnx.ModelProto, ParityCheck]:
    """Converts the model in `directory` to ONNX, and computes reference logits to check it with."""
    network = load_network(directory, metadata)
    pixels = generate_parity_images(metadata.image_size)
    parity_check = ParityCheck(
        pixels, compute_reference_logits(network, pixels, metadata.tta_view_count)
    )
    return convert_to_onnx(network, metadata.image_size, metadata.tta_view_count), parity_check


def export_onnx(directory: Path, metadata: ModelMetadata, output_path: Path) -> float:
    """Writes the model in `directory` as an ONNX file from pixels to calibrated probabilities.

    Returns:
        The largest difference from the JAX network's probabilities on the test images.

    Raises:
        UserError: If the logits or probabilities differ by more than the float32 tolerance.
    """
    model, parity_check = convert_with_parity_check(directory, metadata)
    calibration = metadata.calibration
    # Check the logits first, because probabilities near 0 or 1 would hide an error.
    logit_error = parity_check.measure_engine_error(
        OpenVinoEngine(model.SerializeToString(), "float32", batch_size=3)
    )
    _validate_parity_error(logit_error)
    add_probability_output(model, calibration.temperature)
    properties = {
        "classes": metadata.classes,
        "threshold": calibration.threshold,
        "threshold_classes": [metadata.classes[index] for index in calibration.positive_indices],
        "patch_size": metadata.patch_size,
        "patch_microns": metadata.patch_microns,
        "views": metadata.tta_view_count,
    }
    onnx.helper.set_model_props(
        model, {name: json.dumps(value) for name, value in properties.items()}
    )
    onnx.checker.check_model(model)
    serialized_model = model.SerializeToString()
    parity_check = parity_check._replace(
        expected=calibration.compute_probabilities(parity_check.expected)
    )
    compiled_model = compile_onnx(serialized_model, batch_size=len(parity_check.pixels))
    probability_error = parity_check.compute_relative_error(compiled_model(parity_check.pixels)[0])
    _validate_parity_error(probability_error)
    write_bytes(output_path, serialized_model)
    return probability_error


def _validate_parity_error(error: float) -> None:
    """Raises `UserError` if `error` is NaN or above the float32 tolerance."""
    tolerance = PARITY_TOLERANCES["float32"]
    if not error <= tolerance:
        raise UserError(
            f"The ONNX graph's outputs differ from the model's by {error:.2g} "
            f"(tolerance {tolerance:g}), so the file isn't written."
        )
