"""Benchmarks lgffn_jax: against optimized PyTorch in `__main__`, and one component per script."""
