"""Computes metrics, confidence intervals and statistical tests from arrays."""
