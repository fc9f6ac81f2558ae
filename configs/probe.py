"""Fits a linear probe on a frozen encoder: the fastest baseline, and a way to compare encoders."""

from ml_collections import ConfigDict

from lgffn_jax.config import default_config


def get_config() -> ConfigDict:
    """Returns the config."""
    config = default_config()
    config.model.name = "probe"
    config.model.pretrained = "facebook/dinov2-small"
    config.data.least_image_size = 112  # For an encoder without a fixed input size.
    config.train.epochs = 1
    config.train.balance_classes = True
    config.train.keep = "last"
    return config
