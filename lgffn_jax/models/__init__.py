"""Defines the Flax models: LGFFN and its components, baselines, encoders and MIL models."""
