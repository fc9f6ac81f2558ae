"""Trains and tests the full network in minutes, on synthetic H&E-like patches."""

from ml_collections import ConfigDict

from lgffn_jax.config import default_config


def get_config(model: str = "lgffn") -> ConfigDict:
    """Returns the config, with `model` as `model.name`."""
    config = default_config()
    config.model.name = model
    config.data.without_path = "synthetic"
    config.train.epochs = 5
    config.train.learning_rate = 5e-5
    return config
