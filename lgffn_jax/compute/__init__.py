"""Selects devices and precision, and implements the networks' compute-intensive operations."""
