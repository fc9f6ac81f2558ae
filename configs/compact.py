"""Shrinks `finetune` for whole slides and small machines.

It has three stages, smaller inputs and fewer test-time augmentation (TTA) views.
"""

from ml_collections import ConfigDict

from lgffn_jax.config import load_config


def get_config(model: str = "lgffn_slim") -> ConfigDict:
    """Returns the config, with `model` as `model.name`."""
    config = load_config(f"finetune:{model}")
    config.model.widths = (64, 128, 256)
    config.model.views = 4
    config.data.least_image_size = 128
    config.train.frozen_stages = 0  # With only three stages, all of them must be trained.
    return config
