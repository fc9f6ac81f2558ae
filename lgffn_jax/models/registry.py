"""Registers, validates and builds the networks by name. It reads no files or configs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lgffn_jax.models.architecture import (
    IMAGENET_PREPROCESSING,
    PROBE_MODEL_NAME,
    Architecture,
    Preprocessing,
    VitConfig,
)
from lgffn_jax.models.base import Classifier
from lgffn_jax.models.baselines.alexnet_vgg import AlexNet, Vgg16
from lgffn_jax.models.baselines.inception import InceptionV3
from lgffn_jax.models.encoders.linear_probe import LinearProbe
from lgffn_jax.models.encoders.vit import Vit
from lgffn_jax.models.lgffn import LgffnVit, build_lgffn, build_lgffn_slim, build_lgffn_stock
from lgffn_jax.models.mil import MIL_MODELS, MilClassifier
from lgffn_jax.models.pvt import build_pvt_tiny, build_pvt_v2_b1
from lgffn_jax.models.resnet import ResNet18, ResNet50
from lgffn_jax.system.errors import UserError, format_name_suggestion


class ModelSpec(NamedTuple):
    """A registry entry: the function that builds a patch-level model, and its constraints."""

    build_fn: Callable[[Architecture, int, np.random.Generator], Classifier]
    supported_options: tuple[str, ...] = ()
    """The `ARCHITECTURE_OPTIONS` that `build_fn` reads."""
    min_image_size: int = IMAGENET_PREPROCESSING.size_multiple
    has_vit: bool = False


def _build_vit(architecture: Architecture, num_classes: int, rng: np.random.Generator) -> Vit:
    return Vit(architecture.vit or VitConfig(), num_classes, rng)


def _build_linear_probe(
    architecture: Architecture, num_classes: int, rng: np.random.Generator
) -> LinearProbe:
    return LinearProbe(
        build_model(_get_encoder_architecture(architecture), num_classes), num_classes, rng
    )


def _get_encoder_architecture(architecture: Architecture) -> Architecture:
    """Returns a linear probe's encoder (a ViT by default), or else `architecture` itself."""
    if architecture.name == PROBE_MODEL_NAME:
        return architecture.encoder or Architecture("vit")
    return architecture


MODEL_REGISTRY = {
    "lgffn": ModelSpec(build_lgffn, ("widths", "fusion", "overlapping_patches")),
    "lgffn_stock": ModelSpec(build_lgffn_stock, ("fusion",)),
    "lgffn_slim": ModelSpec(build_lgffn_slim, ("widths", "fusion")),
    "lgffn_vit": ModelSpec(LgffnVit, ("widths", "fusion"), has_vit=True),
    "resnet18": ModelSpec(ResNet18, ("widths",)),
    "resnet18_stock": ModelSpec(functools.partial(ResNet18, stock=True), ("widths",)),
    "pvt_tiny": ModelSpec(build_pvt_tiny, ("widths", "overlapping_patches")),
    "pvt_v2_b1": ModelSpec(build_pvt_v2_b1),
    "vit": ModelSpec(_build_vit, has_vit=True),
    PROBE_MODEL_NAME: ModelSpec(_build_linear_probe),
    "resnet50": ModelSpec(ResNet50),
    "alexnet": ModelSpec(AlexNet, min_image_size=64),
    "vgg16": ModelSpec(Vgg16),
    "inception_v3": ModelSpec(InceptionV3, min_image_size=96),
}


def validate_architecture(
    architecture: Architecture, image_size: int | None = None, least_image_size: int | None = None
) -> None:
    """Checks the name and options of `architecture`, and the image sizes if they are given.

    Args:
        architecture: The network to check.
        image_size: The value of `data.image_size`, in pixels.
        least_image_size: The value of `data.least_image_size`, in pixels.

    Raises:
        UserError: The name is unknown, an option is unsupported, or an image size is invalid.
    """
    name = architecture.name
    all_models = MODEL_REGISTRY | MIL_MODELS
    if name not in all_models:
        raise UserError(f"Unknown model.name={name}. {format_name_suggestion(name, all_models)}")
    supported_options = () if architecture.is_mil else MODEL_REGISTRY[name].supported_options
    unsupported_options = sorted(set(architecture.non_default_options) - set(supported_options))
    if unsupported_options:
        option = unsupported_options[0]
        raise UserError(
            f"model.{option}={getattr(architecture, option)} is not supported for {name}. "
            "Leave it at its default."
        )
    if architecture.is_mil:  # Its encoder determines the image size.
        return
    size_multiple = get_size_multiple(architecture)
    for key, value in (("image_size", image_size), ("least_image_size", least_image_size)):
        if value and value % size_multiple:
            raise UserError(
                f"For {name}, data.{key} must be a multiple of {size_multiple}, not {value}."
            )
    if image_size is None:
        return
    min_size = MODEL_REGISTRY[_get_encoder_architecture(architecture).name].min_image_size
    if image_size < min_size:
        raise UserError(
            f"{name} needs images of {min_size} px or more, not {image_size} px. "
            f"Add --config.data.image_size={min_size}."
        )


def get_preprocessing(architecture: Architecture) -> Preprocessing:
    """Returns the input preprocessing of a standalone ViT or a CNN, by default ImageNet's."""
    encoder = _get_encoder_architecture(architecture)
    if encoder.name != "vit":
        return encoder.preprocessing or IMAGENET_PREPROCESSING
    vit_config = encoder.vit or VitConfig()
    return Preprocessing(vit_config.mean, vit_config.std, size_multiple=1)


def get_size_multiple(architecture: Architecture) -> int:
    """Returns the number that the image size must be a multiple of."""
    return get_preprocessing(architecture).size_multiple


def build_model(architecture: Architecture, num_classes: int, seed: int = 0) -> Classifier:
    """Builds a patch-level model, with initial weights sampled from `seed`."""
    validate_architecture(architecture)
    network = MODEL_REGISTRY[architecture.name].build_fn(
        architecture, num_classes, np.random.default_rng(seed)
    )
    network.preprocessing = get_preprocessing(architecture)
    return network


def build_mil_model(
    architecture: Architecture, in_features: int, num_classes: int, seed: int = 0
) -> MilClassifier:
    """Builds a MIL model for `in_features` per tile, with initial weights sampled from `seed`."""
    return MIL_MODELS[architecture.name](in_features, num_classes, np.random.default_rng(seed))
