"""Compiles the real steps for NVIDIA GPUs without a GPU, and inspects the compiled programs."""
