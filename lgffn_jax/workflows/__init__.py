"""Implements the public functions of `lgffn_jax`. Each command calls one of them."""
