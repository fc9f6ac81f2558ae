"""Converts published PyTorch weights to the tensor keys and layouts of lgffn_jax."""
