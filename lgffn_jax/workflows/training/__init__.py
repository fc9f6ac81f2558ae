"""Implements the parts of a training run that depend on its config and its run directory."""
