"""Converts a network to ONNX by tracing it with JAX and translating each primitive to ONNX nodes.

Operations that depend only on the weights are constant-folded during the conversion.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax import Array
from jax.extend import core
from onnx import helper, numpy_helper

from lgffn_jax.compute.ops.fused_projections import FusedProjectionOps
from lgffn_jax.compute.ops.reference import FeatureMap, KeyTokens, Tokens
from lgffn_jax.inference import MAX_ONNX_PARAMETERS
from lgffn_jax.inference.tta import compute_tta_outputs
from lgffn_jax.models.base import Classifier, clone_with_ops, count_parameters
from lgffn_jax.system.errors import UserError

OPSET_VERSION = 20
IR_VERSION = 9
INPUT_NAME = "images"
LOGITS_OUTPUT_NAME = "logits"
EMBEDDINGS_OUTPUT_NAME = "embeddings"
PROBABILITIES_OUTPUT_NAME = "probabilities"
TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)
HWIO_TO_OIHW = (3, 2, 0, 1)
"""The permutation from JAX's convolution kernel layout to ONNX's."""
NHWC_CHANNEL_AXIS = 3
SLICE_END_BEFORE_FIRST = -(2**31)
"""The `ends` value with which a backward ONNX Slice includes the first element."""
ELEMENTWISE_OP_TYPES = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}


def _trace_as_fused_op(
    op_type: str, function: Callable[..., Array], *inputs: Array, epsilon: float = 0
) -> Array:
    """Traces `function` under a name that makes the converter emit one `op_type` node for it."""

    def call_function(*inputs: Array) -> Array:
        """Wraps `function` in a callable whose `__name__` can be set."""
        return function(*inputs)

    call_function.__name__ = f"onnx:{op_type}:{epsilon}"
    return jax.jit(call_function)(*inputs)


@dataclasses.dataclass(frozen=True)
class OnnxExportOps(FusedProjectionOps):
    """Ops that tag the operations with fused ONNX kernels, which tracing would decompose."""

    def gelu(self, x: Array) -> Array:
        return _trace_as_fused_op("Gelu", super().gelu, x)

    def softmax(self, scores: Array) -> Array:
        return _trace_as_fused_op("Softmax", super().softmax, scores)

    def attention(
        self, queries: Tokens, keys: KeyTokens, values: KeyTokens, num_heads: int = 1
    ) -> Tokens:
        """Computes attention. With one head, it scales the queries instead of the scores.

        OpenVINO can't compile bfloat16 if a convolution's output is used directly as the queries.
        """
        if num_heads > 1:
            return super().attention(queries, keys, values, num_heads)
        return self.softmax((queries / math.sqrt(keys.shape[-1])) @ keys.mT) @ values

    def average_pool(self, x: FeatureMap) -> Array:
        return _trace_as_fused_op("AveragePool", super().average_pool, x)

    def layer_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
        layer_norm = functools.partial(super().layer_norm, epsilon=epsilon)
        return _trace_as_fused_op("LayerNormalization", layer_norm, x, scale, bias, epsilon=epsilon)


@dataclasses.dataclass(frozen=True)
class OnnxTensor:
    """A tensor in the ONNX graph that depends on the input images."""

    name: str
    channels_first: bool = False
    """Whether the layout is NCHW, which ONNX convolutions use. A feature map keeps that layout
    until an operation needs JAX's NHWC."""


OnnxValue = OnnxTensor | np.ndarray
"""A graph tensor, or a constant that is known at conversion time."""


class JaxprConverter:
    """A builder of ONNX nodes and initializers from the equations of a jaxpr."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._transpose_cache: dict[OnnxTensor, OnnxTensor] = {}

    def add_node(
        self, op_type: str, *inputs: OnnxValue, channels_first: bool = False, **attributes: Any
    ) -> OnnxTensor:
        """Appends an `op_type` node, and returns its output. `channels_first` is its layout."""
        input_names = [
            value.name if isinstance(value, OnnxTensor) else self._add_constant(value)
            for value in inputs
        ]
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [name], name, **attributes))
        return OnnxTensor(name, channels_first)

    def _add_constant(self, array: np.ndarray) -> str:
        """Appends `array` as an initializer, and returns its name."""
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def convert_layout(self, value: OnnxValue, channels_first: bool) -> OnnxValue:
        """Returns `value` as NCHW if `channels_first`, or else as NHWC, transposing if needed."""
        permutation = TO_CHANNELS_FIRST if channels_first else TO_CHANNELS_LAST
        if not isinstance(value, OnnxTensor):
            return value.transpose(permutation) if channels_first and value.ndim else value
        if value.channels_first == channels_first:
            return value
        if value not in self._transpose_cache:
            self._transpose_cache[value] = self.add_node(
                "Transpose", value, perm=permutation, channels_first=channels_first
            )
        return self._transpose_cache[value]

    def convert_jaxpr(
        self, jaxpr: core.ClosedJaxpr, inputs: Sequence[OnnxValue]
    ) -> list[OnnxValue]:
        """Converts every equation of `jaxpr`, applied to `inputs`, and returns its outputs."""
        values: dict[Any, OnnxValue] = dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))
        values.update(zip(jaxpr.jaxpr.constvars, map(np.asarray, jaxpr.consts), strict=True))

        def get_value(atom: Any) -> OnnxValue:
            """Returns a jaxpr literal as a constant, or the converted value of a variable."""
            return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.jaxpr.eqns:
            outputs = self._convert_equation(equation, list(map(get_value, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get_value, jaxpr.jaxpr.outvars))

    def _convert_equation(self, equation: Any, inputs: list[OnnxValue]) -> list[OnnxValue]:
        """Converts one equation to nodes, or evaluates it if all of its inputs are constants."""
        primitive_name = equation.primitive.name
        parameters = equation.params
        if parameters.get("name", "").startswith("onnx:"):
            _, op_type, epsilon = parameters["name"].split(":")
            return [self._convert_fused_op(op_type, float(epsilon), *inputs)]
        if inner_jaxpr := parameters.get("jaxpr") or parameters.get("call_jaxpr"):
            return self.convert_jaxpr(inner_jaxpr, inputs)
        if primitive_name == "optimization_barrier":
            return inputs
        if not any(isinstance(value, OnnxTensor) for value in inputs):
            # A constant gets a batch dimension of 1, which ONNX then broadcasts.
            if "shape" in parameters:
                shape = _replace_symbolic_dims(parameters["shape"], replacement=1)
                parameters = {**parameters, "shape": tuple(shape)}
            return [np.asarray(equation.primitive.bind(*inputs, **parameters))]
        if primitive_name in ELEMENTWISE_OP_TYPES or primitive_name == "max":
            return [self._convert_elementwise_op(primitive_name, inputs)]
        if primitive_name in ("conv_general_dilated", "reduce_window_max", "reduce_window_sum"):
            return [self._convert_window_op(primitive_name, inputs, **parameters)]
        if primitive_name == "concatenate" and parameters["dimension"] == NHWC_CHANNEL_AXIS:
            nchw_inputs = [self.convert_layout(value, channels_first=True) for value in inputs]
            return [self.add_node("Concat", *nchw_inputs, axis=1, channels_first=True)]
        nhwc_inputs = [self.convert_layout(value, channels_first=False) for value in inputs]
        return [self._convert_channels_last_op(equation, nhwc_inputs)]

    def _convert_fused_op(
        self, op_type: str, epsilon: float, x: OnnxValue, *weights: OnnxValue
    ) -> OnnxTensor:
        """Adds the single node for an operation that `_trace_as_fused_op` tagged."""
        if op_type == "AveragePool":
            x = self.convert_layout(x, channels_first=True)
            return self.add_node(
                op_type, x, kernel_shape=(2, 2), strides=(2, 2), channels_first=True
            )
        x = self.convert_layout(x, channels_first=False)
        if op_type == "LayerNormalization":
            return self.add_node(op_type, x, *weights, epsilon=epsilon)
        return self.add_node(op_type, x)

    def _convert_elementwise_op(self, primitive_name: str, inputs: list[OnnxValue]) -> OnnxTensor:
        """Converts a binary arithmetic operation, or `max(x, 0)` as ReLU."""
        channels_first = all(
            value.channels_first for value in inputs if isinstance(value, OnnxTensor)
        )
        channels_first |= isinstance(inputs[1], OnnxTensor) and inputs[1].channels_first
        left, right = (self.convert_layout(value, channels_first) for value in inputs)
        if primitive_name != "max":
            op_type = ELEMENTWISE_OP_TYPES[primitive_name]
            return self.add_node(op_type, left, right, channels_first=channels_first)
        if isinstance(right, OnnxTensor) or right.any():
            raise NotImplementedError("The ONNX converter supports `max` only as ReLU: max(x, 0).")
        return self.add_node("Relu", left, channels_first=channels_first)

    def _convert_window_op(
        self,
        primitive_name: str,
        inputs: list[OnnxValue],
        *,
        window_strides: Any,
        padding: Any,
        **parameters: Any,
    ) -> OnnxTensor:
        """Converts a convolution, max pooling or sum pooling, in NCHW layout."""
        x = self.convert_layout(inputs[0], channels_first=True)
        if primitive_name == "conv_general_dilated":
            kernel = np.asarray(inputs[1]).transpose(HWIO_TO_OIHW)
            attributes = {
                "strides": window_strides,
                "pads": np.transpose(padding).ravel().tolist(),
                "group": parameters["feature_group_count"],
            }
            return self.add_node("Conv", x, kernel, channels_first=True, **attributes)
        window_shape = parameters["window_dimensions"][1:3]
        attributes = {
            "kernel_shape": window_shape,
            "strides": window_strides[1:3],
            "pads": np.transpose(padding[1:3]).ravel().tolist(),
        }
        if primitive_name == "reduce_window_max":
            return self.add_node("MaxPool", x, channels_first=True, **attributes)
        mean = self.add_node(
            "AveragePool", x, count_include_pad=1, channels_first=True, **attributes
        )
        window_area = np.array(np.prod(window_shape), np.float32)
        return self.add_node("Mul", mean, window_area, channels_first=True)

    def _convert_channels_last_op(self, equation: Any, inputs: list[OnnxValue]) -> OnnxValue:
        """Converts any other supported primitive, whose `inputs` are in JAX's layout."""
        parameters = equation.params
        x = inputs[0]
        output = equation.outvars[0].aval
        match equation.primitive.name:
            case "convert_element_type":
                return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(output.dtype))
            case "reshape" | "squeeze" | "broadcast_in_dim" if (
                output.size == equation.invars[0].aval.size
            ):
                return self._add_reshape(x, output.shape)
            case "transpose":
                return self._add_transpose(x, parameters["permutation"])
            case "concatenate":
                return self.add_node("Concat", *inputs, axis=parameters["dimension"])
            case "rev":
                axes = np.array(parameters["dimensions"], np.int64)
                starts = steps = np.full_like(axes, -1)
                ends = np.full_like(axes, SLICE_END_BEFORE_FIRST)
                return self.add_node("Slice", x, starts, ends, axes, steps)
            case "slice" if set(parameters["strides"] or [1]) == {1}:
                static_axes = [
                    axis for axis, size in enumerate(output.shape) if isinstance(size, int)
                ]
                starts = np.array(np.take(parameters["start_indices"], static_axes), np.int64)
                ends = np.array(np.take(parameters["limit_indices"], static_axes), np.int64)
                return self.add_node("Slice", x, starts, ends, np.array(static_axes, np.int64))
            case "pad" if not any(interior for *_, interior in parameters["padding_config"]):
                pads = np.array(parameters["padding_config"], np.int64).T[:2].ravel()
                return self.add_node("Pad", x, pads, inputs[1])
            case "logistic":
                return self.add_node("Sigmoid", x)
            case "reduce_sum":
                return self.add_node(
                    "ReduceSum", x, np.array(parameters["axes"], np.int64), keepdims=0
                )
            case "dot_general":
                return self._convert_dot_general(equation, *inputs)
        raise NotImplementedError(
            f"The ONNX converter doesn't support the JAX primitive {equation.primitive.name}."
        )

    def _add_reshape(self, x: OnnxValue, shape: Sequence[Any]) -> OnnxValue:
        """Reshapes `x`, inferring the dimension of `shape` that is symbolic or None."""
        sizes = np.array(_replace_symbolic_dims(shape, replacement=-1), np.int64)
        return self.add_node("Reshape", x, sizes) if isinstance(x, OnnxTensor) else x.reshape(sizes)

    def _add_transpose(self, x: OnnxValue, permutation: Sequence[int]) -> OnnxValue:
        """Transposes `x`, adding no node for a constant or for the identity permutation."""
        if list(permutation) == sorted(permutation):
            return x
        return (
            self.add_node("Transpose", x, perm=permutation)
            if isinstance(x, OnnxTensor)
            else x.transpose(permutation)
        )

    def _convert_dot_general(self, equation: Any, left: OnnxValue, right: OnnxValue) -> OnnxValue:
        """Converts `dot_general` to a MatMul of (*batch, rows, inner) and (*batch, inner, columns).

        The result then has the axis order that JAX gives it.
        """
        contracting_axes, (left_batch_axes, right_batch_axes) = equation.params["dimension_numbers"]
        (left_inner_axis,), (right_inner_axis,) = contracting_axes
        left_shape, right_shape = (operand.aval.shape for operand in equation.invars)
        row_axes = [
            axis
            for axis in range(len(left_shape))
            if axis not in (*left_batch_axes, left_inner_axis)
        ]
        (column_axis,) = set(range(len(right_shape))) - {*right_batch_axes, right_inner_axis}
        left = self._add_transpose(left, [*left_batch_axes, *row_axes, left_inner_axis])
        right = self._add_transpose(right, [*right_batch_axes, right_inner_axis, column_axis])
        if not left_batch_axes or len(row_axes) == 1:
            return self.add_node("MatMul", left, right)
        batch_shape = [left_shape[axis] for axis in left_batch_axes]
        flat_left = self._add_reshape(left, [*batch_shape, None, left_shape[left_inner_axis]])
        flat_product = self.add_node("MatMul", flat_left, right)
        return self._add_reshape(flat_product, equation.outvars[0].aval.shape)


def _replace_symbolic_dims(shape: Sequence[Any], replacement: int) -> list[int]:
    """Replaces each non-integer dimension, such as the symbolic batch size, with `replacement`."""
    return [size if isinstance(size, int) else replacement for size in shape]


def convert_to_onnx(network: Classifier, image_size: int, view_count: int = 1) -> onnx.ModelProto:
    """Converts `network` to an ONNX model that outputs logits and embeddings.

    The input is uint8 (N, image_size, image_size, 3), and the outputs are averaged over
    `view_count` test-time augmentation (TTA) views.
    """
    parameter_count = count_parameters(network)
    if parameter_count > MAX_ONNX_PARAMETERS:
        raise UserError(
            f"An ONNX file is limited to 2 GB, or {MAX_ONNX_PARAMETERS:,} parameters, "
            f"but this model has {parameter_count:,}."
        )
    export_network = clone_with_ops(network, OnnxExportOps(), training=False)
    shape = jax.export.symbolic_shape(f"batch, {image_size}, {image_size}, 3")
    jaxpr = jax.make_jaxpr(lambda pixels: compute_tta_outputs(export_network, pixels, view_count))(
        jax.ShapeDtypeStruct(shape, np.uint8)
    )
    converter = JaxprConverter()
    output_values = converter.convert_jaxpr(jaxpr, [OnnxTensor(INPUT_NAME)])
    output_infos = []
    for name, value, abstract_value in zip(
        (LOGITS_OUTPUT_NAME, EMBEDDINGS_OUTPUT_NAME), output_values, jaxpr.out_avals, strict=True
    ):
        converter.add_node("Identity", value)
        converter.nodes[-1].output[0] = name
        output_shape = ("N", abstract_value.shape[1])
        output_infos.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, output_shape)
        )
    input_info = helper.make_tensor_value_info(
        INPUT_NAME, onnx.TensorProto.UINT8, ["N", image_size, image_size, 3]
    )
    graph = helper.make_graph(
        nodes=converter.nodes,
        name="lgffn_jax",
        inputs=[input_info],
        outputs=output_infos,
        initializer=converter.constants,
    )
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="lgffn_jax"
    )


def add_probability_output(model: onnx.ModelProto, temperature: float) -> None:
    """Replaces the outputs of `model`, in place, with softmax(logits / `temperature`)."""
    graph = model.graph
    graph.initializer.append(
        numpy_helper.from_array(np.array(temperature, np.float32), "temperature")
    )
    graph.node.append(helper.make_node("Div", [LOGITS_OUTPUT_NAME, "temperature"], ["scaled"]))
    graph.node.append(helper.make_node("Softmax", ["scaled"], [PROBABILITIES_OUTPUT_NAME]))
    graph.output[0].name = PROBABILITIES_OUTPUT_NAME
    del graph.output[1:]
