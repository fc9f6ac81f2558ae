"""Implements the reference models in PyTorch, and traces their outputs on the shared inputs."""
