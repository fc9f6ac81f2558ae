"""Runs trained models: prediction, embedding, explanation and ONNX export."""

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
MAX_ONNX_PARAMETERS = 500_000_000
"""The number of float32 parameters that fit in an ONNX file, which is limited to 2 GB."""
