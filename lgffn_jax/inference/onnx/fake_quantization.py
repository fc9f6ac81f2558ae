"""Simulates an int8 graph in float32, to get reference logits that use no int8 kernel."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from lgffn_jax.artifacts.metadata import build_corrupt_file_error
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine
from lgffn_jax.inference.engines.parity import ParityCheck, generate_parity_images
from lgffn_jax.inference.engines.protocol import EngineOutputs
from lgffn_jax.system.errors import UserError


def build_parity_check_from_file(path: Path, image_size: int) -> ParityCheck:
    """Builds the `ParityCheck` for the int8 ONNX file at `path`.

    Raises:
        UserError: If the file is corrupt, or lacks an output.
    """
    try:
        model = onnx.load_from_string(path.read_bytes())
        if len(model.graph.output) < len(EngineOutputs._fields):
            raise UserError(
                f"{path} is incomplete, or from an early release. "
                f"Run `lgffn quantise DATA --model {path.parent}` again."
            )
        return build_parity_check_from_graph(model, image_size)
    except (DecodeError, LookupError, ValueError, RuntimeError) as error:
        raise build_corrupt_file_error(path, error) from None


def build_parity_check_from_graph(model: onnx.ModelProto, image_size: int) -> ParityCheck:
    """Builds a `ParityCheck` for the int8 `model` from the logits of its fake-quantized graph."""
    pixels = generate_parity_images(image_size)
    engine = OpenVinoEngine(
        build_fake_quantized_model(model).SerializeToString(), "float32", len(pixels)
    )
    wait_for_outputs = engine.submit_batch(pixels)
    return ParityCheck(pixels, wait_for_outputs().logits)


def build_fake_quantized_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Builds a graph that rounds and clips as the int8 `model` does, but multiplies in float32."""
    constants = {constant.name: constant for constant in model.graph.initializer}
    nodes = []

    def add_constant(name: str, value: np.ndarray | int) -> str:
        """Stores `value` as the float32 initializer `name`, and returns `name`."""
        constants[name] = numpy_helper.from_array(np.asarray(value, np.float32), name)
        return name

    for node in model.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            nodes.append(node)
            continue
        input_name, scale_name, *zero_point_names = node.input
        (output_name,) = node.output
        if node.op_type == "QuantizeLinear":
            zero_point = numpy_helper.to_array(constants[zero_point_names[0]])
            dtype_range = np.iinfo(zero_point.dtype)
            bound_names = [
                add_constant(f"{output_name}_{bound}", bound - int(zero_point))
                for bound in (dtype_range.min, dtype_range.max)
            ]
            scaled_name = f"{output_name}_scaled"
            rounded_name = f"{output_name}_whole"
            nodes += [
                helper.make_node("Div", [input_name, scale_name], [scaled_name]),
                helper.make_node("Round", [scaled_name], [rounded_name]),
                helper.make_node("Clip", [rounded_name, *bound_names], [output_name]),
            ]
        elif input_name in constants:
            kernel = numpy_helper.to_array(constants[input_name])
            scales = numpy_helper.to_array(constants[scale_name])
            axis = node.attribute[0].i
            add_constant(output_name, (kernel.swapaxes(axis, -1) * scales).swapaxes(axis, -1))
        else:
            nodes.append(helper.make_node("Mul", [input_name, scale_name], [output_name]))
    return rebuild_onnx_model(model, nodes, constants)


def rebuild_onnx_model(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], constants: dict[str, onnx.TensorProto]
) -> onnx.ModelProto:
    """Builds a model from `nodes` and `constants`, with the inputs and outputs of `model`."""
    graph = helper.make_graph(
        nodes, model.graph.name, model.graph.input, model.graph.output, list(constants.values())
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
