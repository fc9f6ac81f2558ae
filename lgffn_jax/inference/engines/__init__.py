"""Provides the inference engines: JAX on an accelerator, and OpenVINO on a CPU."""
