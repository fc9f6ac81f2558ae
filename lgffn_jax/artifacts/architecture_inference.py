"""Infers the architecture and the input size that a source of pretrained weights was built for."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from lgffn_jax.artifacts.hub import (
    HUB_CONFIG_FILENAME,
    PREPROCESSOR_CONFIG_FILENAME,
    SAFETENSORS_FILENAME,
)
from lgffn_jax.artifacts.pretrained import REPO_ID_KEY, PretrainedSource
from lgffn_jax.models.architecture import (
    IMAGENET_PREPROCESSING,
    Architecture,
    Preprocessing,
    VitConfig,
)
from lgffn_jax.system.errors import UserError

ARCHITECTURE_BY_TENSOR_KEY = {
    "stages.3.downsample.shortcut.kernel": "resnet18_stock",
    "blocks.layers.15.widen.layers.0.kernel": "resnet50",
    "stages.3.encoders.layers.1.feed_forward.kernel": "pvt_v2_b1",
}
"""Model names, each under a converted tensor key that identifies that architecture."""


class VitOverrides(NamedTuple):
    """The `model.vit_*` config values. A field that is None keeps the source's value."""

    depth: float = 1.0
    """The fraction of a published ViT's blocks to keep, counted from the first."""
    image_size: int | None = None
    pooling: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def resolve_vit_config(sources: Sequence[PretrainedSource], overrides: VitOverrides) -> VitConfig:
    """Returns the config of the last source that contains a ViT, with `overrides` applied.

    If `sources` is empty, the overrides apply to the default config, for training from scratch.

    Raises:
        UserError: No source contains a ViT, or its normalization mean and std are unknown or
            ambiguous.
    """
    config = VitConfig()
    depth_fraction = overrides.depth
    if sources:
        source = select_vit_source(sources)
        source_config = _get_vit_config(source)
        if source_config is None:
            raise UserError(
                f"{source.path} contains no ViT. Set model.pretrained to one, such as "
                "facebook/dinov2-small, or train from scratch with --config.model.pretrained=None."
            )
        if not (overrides.mean and overrides.std):
            _validate_unambiguous_normalization(source)
        config = source_config
        if source.metadata:
            depth_fraction = 1  # The ViT of an lgffn_jax model is already truncated.
    changes = {name: value for name, value in overrides._asdict().items() if value}
    changes["depth"] = max(1, round(depth_fraction * config.depth))
    config = dataclasses.replace(config, **changes)
    if not (len(config.mean) == len(config.std) == 3):
        raise UserError(
            f"The pixel normalization for {source.path} is unknown. Pass a directory that also has "
            f"the publisher's {HUB_CONFIG_FILENAME} and any {PREPROCESSOR_CONFIG_FILENAME}, or "
            "train with --config.model.vit_mean=R,G,B and --config.model.vit_deviation=R,G,B."
        )
    return config


def select_vit_source(sources: Sequence[PretrainedSource]) -> PretrainedSource:
    """Returns the last of `sources` that contains a ViT, or the last source if none does."""
    return next(filter(_get_vit_config, reversed(sources)), sources[-1])


def _validate_unambiguous_normalization(source: PretrainedSource) -> None:
    """Raises `UserError` if `source` might be a known encoder whose config has the wrong mean."""
    if not source.ambiguous_encoders:
        return
    alternatives = " or ".join(
        f"{encoder.name}'s encoder (mean {encoder.settings['mean']})"
        for encoder in source.ambiguous_encoders
    )
    raise UserError(
        f"The pixel normalization for {source.path} is ambiguous. It has the architecture of "
        f"{alternatives}, whose {HUB_CONFIG_FILENAME} has timm's default mean instead, and nothing "
        "identifies which model it is. Pass its Hugging Face name, or add "
        f'"{REPO_ID_KEY}": "OWNER/NAME" to a {HUB_CONFIG_FILENAME} beside its '
        f"{SAFETENSORS_FILENAME}. With the name of any other model, that file's mean and std apply."
    )


def _get_vit_config(source: PretrainedSource) -> VitConfig | None:
    """Returns the config of the ViT in `source`, or None if it has no ViT."""
    if source.metadata:
        return (source.metadata.architecture.encoder or source.metadata.architecture).vit
    return source.vit_config.model_config if source.vit_config else None


def infer_encoder_architecture(
    sources: Sequence[PretrainedSource], overrides: VitOverrides
) -> Architecture:
    """Returns the architecture of a frozen encoder that takes all its weights from one source.

    Raises:
        UserError: There isn't exactly one source, or it is a MIL model, or its architecture is
            unsupported, or its normalization is unknown or ambiguous.
    """
    if len(sources) != 1:
        raise UserError(f"A frozen encoder takes one source of weights, not {len(sources)}.")
    (source,) = sources
    if source.metadata and source.metadata.architecture.is_mil:
        raise UserError(
            f"{source.path} is a multiple-instance learning (MIL) model, not a patch encoder. "
            "Pass the encoder directory inside it."
        )
    if source.metadata:
        return source.metadata.architecture.encoder or source.metadata.architecture
    if source.vit_config:
        return Architecture("vit", vit=resolve_vit_config(sources, overrides))
    for _, converted_key, _ in source.tensors:
        if converted_key in ARCHITECTURE_BY_TENSOR_KEY:
            _validate_unambiguous_normalization(source)
            return Architecture(
                ARCHITECTURE_BY_TENSOR_KEY[converted_key],
                preprocessing=_get_cnn_preprocessing(source),
            )
    raise UserError(f"{source.path} contains no ViT, ResNet18, ResNet50 or PVTv2-B1.")


def infer_resnet50_preprocessing(sources: Sequence[PretrainedSource]) -> Preprocessing | None:
    """Returns the normalization of the last ResNet50 in `sources`, or None for ImageNet's."""
    for source in reversed(sources):
        keys = (key.removeprefix("encoder.") for _, key, _ in source.tensors)
        if "resnet50" in map(ARCHITECTURE_BY_TENSOR_KEY.get, keys):
            return infer_encoder_architecture([source], VitOverrides()).preprocessing
    return None


def _get_cnn_preprocessing(source: PretrainedSource) -> Preprocessing | None:
    """Returns the normalization of a published CNN, or None if it is ImageNet's or unstated."""
    if not source.cnn_settings:
        return None
    preprocessing = dataclasses.replace(
        IMAGENET_PREPROCESSING, mean=source.cnn_settings["mean"], std=source.cnn_settings["std"]
    )
    return None if preprocessing == IMAGENET_PREPROCESSING else preprocessing


def get_native_image_size(source: PretrainedSource) -> int | None:
    """Returns the input size in pixels that `source` was trained at, or None if any size suits."""
    if source.metadata:
        return source.metadata.image_size
    if source.vit_config and source.vit_config.has_fixed_image_size:
        return source.vit_config.image_size
    return source.cnn_settings.get("image_size")
