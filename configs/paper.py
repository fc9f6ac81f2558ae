"""Follows the protocol of Li and Liu (2022), section 4.2: no pretraining and no augmentation."""

from ml_collections import ConfigDict

from lgffn_jax.config import default_config


def get_config(model: str = "lgffn") -> ConfigDict:
    """Returns the config, with `model` as `model.name`."""
    config = default_config()
    config.model.name = model
    config.data.without_path = "gashissdb"
    config.data.paper_split = True
    config.train.epochs = 100
    config.train.batch_size = 32
    config.train.learning_rate = 1e-5
    config.train.weight_decay = 0.01
    config.train.precision = "float32"
    return config
