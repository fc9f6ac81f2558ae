"""OpenVINO engines must not break Python's signal handling."""

import subprocess
import sys

DELETE_ENGINES_AND_INTERRUPT_SCRIPT = """
import gc, signal
from lgffn_jax.inference.engines.openvino_engine import compile_onnx
from onnx import parser

graph = '<ir_version: 8, opset_import: ["": 17]> g (float[n, 2] x) => (float[n, 2] y) {y = Relu(x)}'
first, second = (compile_onnx(parser.parse_model(graph).SerializeToString(), 1) for _ in range(2))
del first
del second
gc.collect()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_sigint_raises_keyboard_interrupt_after_two_engines_are_deleted():
    command = [sys.executable, "-c", DELETE_ENGINES_AND_INTERRUPT_SCRIPT]
    assert subprocess.check_output(command, text=True) == "interrupted\n"
