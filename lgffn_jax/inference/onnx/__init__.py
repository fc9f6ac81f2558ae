"""Converts a network to an ONNX graph, and quantizes, caches and exports that graph."""
