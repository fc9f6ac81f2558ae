"""Quantizes the convolutions and dense layers of an ONNX graph to int8, after training."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lgffn_jax.artifacts.metadata import ModelMetadata
from lgffn_jax.inference.engines.openvino_engine import compile_onnx
from lgffn_jax.inference.engines.parity import PARITY_TOLERANCES
from lgffn_jax.inference.engines.protocol import IMAGES_PER_CPU, Engine, PixelBatch
from lgffn_jax.inference.onnx.cache import get_or_convert_onnx, select_fastest_valid_engine
from lgffn_jax.inference.onnx.fake_quantization import (
    build_parity_check_from_graph,
    rebuild_onnx_model,
)
from lgffn_jax.system.errors import UserError

ActivationRanges = dict[str, tuple[float, float]]
"""The minimum and maximum of each activation, by tensor name."""
MIN_QUANTIZED_KERNEL_ELEMENTS = 1 << 12
CLIPPED_IMAGE_FRACTION = 0.1
"""The fraction of calibration images in which an activation may exceed each end of its range."""
KERNEL_QUANTIZATION_LEVELS = 127, 63
"""The largest magnitudes of a quantized weight, in order of preference: 8 bits, then 7. A CPU
without VNNI sums two products in 16 bits, which only 7-bit kernels never overflow."""
INT8_MAX = 127
UINT8_MAX = 255
MIN_SYMMETRIC_RANGE_RATIO = 0.25
"""The ratio of -minimum to maximum above which an activation is quantized symmetrically."""


def build_int8_onnx(
    directory: Path,
    metadata: ModelMetadata,
    calibration_images: PixelBatch,
    batch_size: int | None = None,
) -> tuple[bytes, Engine]:
    """Quantizes the model in `directory`, with the most weight levels that are correct on this CPU.

    Returns:
        The serialized int8 ONNX model, and an engine that runs it.

    Raises:
        UserError: If the parity check fails with each of `KERNEL_QUANTIZATION_LEVELS`.
    """
    float_model_bytes = get_or_convert_onnx(directory, metadata).read_bytes()
    ranges = _measure_activation_ranges(
        onnx.load_from_string(float_model_bytes), calibration_images
    )
    batch_size = batch_size or max(1, IMAGES_PER_CPU // metadata.tta_view_count)
    for max_level in KERNEL_QUANTIZATION_LEVELS:
        model = _quantize_graph(onnx.load_from_string(float_model_bytes), ranges, max_level)
        model_bytes = model.SerializeToString()
        parity_check = build_parity_check_from_graph(model, metadata.image_size)
        if engine := select_fastest_valid_engine(model_bytes, parity_check, "int8", batch_size):
            return model_bytes, engine
    raise UserError(
        "int8 logits differ from the reference by more than the tolerance of "
        f"{PARITY_TOLERANCES['int8']} on this CPU. Run the model with another --precision."
    )


def _find_quantizable_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Finds the Conv and MatMul nodes whose kernel is a large enough 2-D or 4-D constant.

    Products with a stack of per-head kernels are excluded: OpenVINO miscomputes them in int8.
    """
    shapes = {constant.name: constant.dims for constant in model.graph.initializer}
    products = (node for node in model.graph.node if node.op_type in ("Conv", "MatMul"))
    kernel_shapes = ((node, shapes.get(node.input[1], ())) for node in products)
    return [
        node
        for node, shape in kernel_shapes
        if len(shape) in (2, 4) and np.prod(shape) >= MIN_QUANTIZED_KERNEL_ELEMENTS
    ]


def _measure_activation_ranges(model: onnx.ModelProto, pixels: PixelBatch) -> ActivationRanges:
    """Measures the range of each quantizable node's input on the calibration images `pixels`.

    Each end is a quantile of the per-image extremes, so that most images aren't clipped at all.
    """
    names = list(dict.fromkeys(node.input[0] for node in _find_quantizable_nodes(model)))
    instrumented_model = onnx.ModelProto()
    instrumented_model.CopyFrom(model)
    instrumented_model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    compiled_model = compile_onnx(instrumented_model.SerializeToString(), batch_size=1)
    extremes = np.array(
        [
            [(-x.min(), x.max()) for x in compiled_model(image[None]).to_tuple()[-len(names) :]]
            for image in pixels
        ]
    )
    bounds = np.quantile(extremes, 1 - CLIPPED_IMAGE_FRACTION, axis=0).clip(0)
    return {
        name: (-negated_low, high)
        for name, (negated_low, high) in zip(names, bounds.tolist(), strict=True)
    }


def _compute_scale_and_zero_point(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Computes the quantization scale and zero point for activations from `low` to `high`.

    Symmetric int8 is faster than asymmetric uint8, so it is used where it wastes little range.
    """
    if -low > MIN_SYMMETRIC_RANGE_RATIO * high:
        return np.array(max(-low, high) / INT8_MAX, np.float32), np.array(0, np.int8)
    scale = max(high - low, 1e-8) / UINT8_MAX
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def _quantize_graph(
    model: onnx.ModelProto, ranges: ActivationRanges, max_level: int
) -> onnx.ModelProto:
    """Quantizes activations per tensor, and kernels per output channel to ±`max_level`.

    It modifies the nodes of `model`, which must not be used afterward.
    """
    constants = {constant.name: constant for constant in model.graph.initializer}
    quantizable_names = {node.name for node in _find_quantizable_nodes(model)}
    nodes = []

    def add_constant(name: str, array: np.ndarray) -> str:
        """Stores `array` as the initializer `name`, and returns `name`."""
        constants[name] = numpy_helper.from_array(array, name)
        return name

    def add_node(op_type: str, input_names: list[str], output_name: str, axis: int = 1) -> str:
        """Appends an `op_type` node to `nodes`, and returns `output_name`."""
        nodes.append(helper.make_node(op_type, input_names, [output_name], axis=axis))
        return output_name

    for node in model.graph.node:
        if node.name in quantizable_names:
            input_name, kernel_name = node.input
            scale, zero_point = _compute_scale_and_zero_point(*ranges[input_name])
            input_parameters = [
                add_constant(f"{node.name}_step", scale),
                add_constant(f"{node.name}_zero", zero_point),
            ]
            quantized_input = add_node(
                "QuantizeLinear", [input_name, *input_parameters], f"{node.name}_rounded"
            )
            kernel = numpy_helper.to_array(constants[kernel_name])
            output_axis = 0 if node.op_type == "Conv" else kernel.ndim - 1
            reduced_axes = tuple(axis for axis in range(kernel.ndim) if axis != output_axis)
            max_magnitudes = np.abs(kernel).max(reduced_axes, keepdims=True)
            kernel_scales = np.maximum(max_magnitudes, 1e-12) / max_level
            kernel_and_scales = [
                add_constant(kernel_name, np.round(kernel / kernel_scales).astype(np.int8)),
                add_constant(f"{node.name}_steps", kernel_scales.ravel()),
            ]
            node.input[:] = [
                add_node(
                    "DequantizeLinear", [quantized_input, *input_parameters], f"{node.name}_input"
                ),
                add_node("DequantizeLinear", kernel_and_scales, f"{node.name}_kernel", output_axis),
            ]
        nodes.append(node)
    return rebuild_onnx_model(model, nodes, constants)
