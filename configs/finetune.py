"""Fine-tunes on your own data: an LGFFN whose local branch starts from ImageNet weights."""

from ml_collections import ConfigDict

from lgffn_jax.config import default_config


def get_config(model: str = "lgffn_slim") -> ConfigDict:
    """Returns the config, with `model` as `model.name`."""
    config = default_config()
    config.model.name = model
    config.model.pretrained = "timm/resnet18.tv_in1k"
    config.model.views = 8
    config.data.least_image_size = 160
    config.augment.flips = True
    config.augment.stain = 0.25
    config.augment.colour = 0.1
    config.augment.blur = 0.5
    config.train.epochs = None  # `train.least_epochs`, or more for a small dataset.
    config.train.learning_rate = 3e-4
    config.train.schedule = "cosine"
    config.train.weight_decay = 0.05
    config.train.balance_classes = True
    config.train.average_weights = True
    # Overconfidence raises the validation loss while the accuracy is still improving.
    config.train.keep = "last"
    if model in ("resnet18_stock", "vit"):  # Freezing didn't lower their validation scores.
        config.train.frozen_stages = 1
    if model in ("vit", "lgffn_vit"):
        _configure_vit(config, is_vit_only=model == "vit")
    return config


def _configure_vit(config: ConfigDict, is_vit_only: bool) -> None:
    """Sets the keys for a pretrained ViT: the whole model if `is_vit_only`, or else one branch."""
    vit_source = "facebook/dinov2-small"
    if is_vit_only:
        config.model.pretrained = vit_source
        config.data.least_image_size = 112
        config.train.least_epochs = 4
    else:
        config.model.pretrained = f"{config.model.pretrained},{vit_source}"
    config.model.vit_depth = 0.67
    config.model.vit_pooling = "class_and_mean"
    config.train.vit_learning_rate = 1e-4
    config.train.layer_decay = 0.85
    # At the full learning rate the branches' errors become correlated, so averaging can't fix them.
    config.train.fusion_learning_rate = 3e-5
