"""Runs an ONNX graph in OpenVINO, which on a CPU is about twice as fast as XLA."""

import queue
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lgffn_jax.inference.engines.protocol import EngineOutputs, PixelBatch

# Importing OpenVINO sends telemetry, unless its telemetry package can't be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

# One `Core` per process. Each `Core` installs an alternate signal stack for its thread. Destroying
# several out of order leaves a freed stack installed, and the next Ctrl-C then crashes.
_CORE = openvino.Core()


def compile_onnx(onnx_model: Path | bytes, batch_size: int, *, bfloat16: bool = False) -> Any:
    """Compiles an ONNX file or serialized model for the CPU, with a fixed `batch_size`."""
    model = _CORE.read_model(onnx_model)
    model.reshape([batch_size, *list(model.input().partial_shape)[1:]])
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "PERFORMANCE_HINT": "THROUGHPUT",
        "ENABLE_CPU_PINNING": False,  # The cores are shared with image decoding and other jobs.
    }
    return _CORE.compile_model(model, "CPU", settings)


class OpenVinoEngine:
    """An `Engine` that runs an ONNX graph on the CPU, with a pool of asynchronous requests.

    Args:
        onnx_model: An ONNX file or serialized model.
        float_precision: "float32" or "bfloat16", for every operation that isn't quantized.
        batch_size: The fixed number of images in a batch.
        int8: Whether the graph is quantized. It only sets the reported `precision`.
    """

    name = "openvino"

    def __init__(
        self, onnx_model: Path | bytes, float_precision: str, batch_size: int, *, int8: bool = False
    ) -> None:
        self.precision = "int8" if int8 else float_precision
        self.batch_size = batch_size
        self._compiled_model = compile_onnx(
            onnx_model, batch_size, bfloat16=float_precision == "bfloat16"
        )
        self.max_pending_batches = 2 * self._compiled_model.get_property(
            "OPTIMAL_NUMBER_OF_INFER_REQUESTS"
        )
        self._idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit_batch(self, pixels: PixelBatch) -> Callable[[], EngineOutputs]:
        """Starts inference on `pixels`, and returns a function that waits for the outputs."""
        try:
            request = self._idle_requests.get_nowait()
        except queue.Empty:
            request = self._compiled_model.create_infer_request()
        request.start_async(pixels)

        def wait_for_outputs() -> EngineOutputs:
            request.wait()
            outputs = EngineOutputs(*(np.array(tensor.data) for tensor in request.output_tensors))
            self._idle_requests.put(request)
            return outputs

        return wait_for_outputs
