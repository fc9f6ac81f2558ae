"""Trains a multiple-instance learning (MIL) model on slide-level labels.

By default, gated attention pools the tile features from a frozen encoder.
"""

from ml_collections import ConfigDict

from lgffn_jax.config import default_config


def get_config(pooling: str = "attention") -> ConfigDict:
    """Returns the config, with `pooling` (attention, mean or max) as `model.name`."""
    config = default_config()
    config.model.name = pooling
    config.model.pretrained = None  # The .h5 files' encoder, or else facebook/dinov2-small.
    config.train.epochs = None  # 40 for a small cohort, down to 10 for a large one.
    config.train.batch_size = 1
    config.train.learning_rate = 5e-4
    config.train.schedule = "cosine"
    config.train.weight_decay = 0.05
    config.train.balance_classes = True
    config.train.average_weights = True
    # A small cohort has too few validation slides to select the best epoch.
    config.train.keep = "last"
    return config
