"""Reads a config once into frozen dataclasses, and serializes them for config.json and model.json.

Each field is named after its key in docs/configs.md.
"""

import dataclasses
from typing import Any, Self

from ml_collections import ConfigDict

from lgffn_jax.artifacts.architecture_inference import VitOverrides
from lgffn_jax.config import CONFIG_KEYS
from lgffn_jax.models.architecture import PROBE_MODEL_NAME, Architecture, Preprocessing, VitConfig
from lgffn_jax.models.registry import validate_architecture
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import flatten_mapping, serialize_dataclass
from lgffn_jax.training.augment import Augmentation
from lgffn_jax.training.train_config import TrainConfig

SLIDE_ONLY_KEY_PREFIXES = ("data.label_column", "data.slides_in", "data.tile_mpp", "data.ink")
PATCH_ONLY_KEY_PREFIXES = (
    "augment.",
    "model.vit_",
    "model.views",
    "model.stain_normalisation",
    "data.least_image_size",
    "data.resize_any",
    "train.vit_",
    "train.layer_decay",
    "train.fusion_",
    "train.frozen_stages",
    "train.least_epochs",
)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The `model` section of a config, and the architecture details that are resolved later."""

    name: str
    widths: tuple[int, ...]
    fusion: str
    overlapping_patches: bool
    vit_depth: float
    vit_side: int | None
    vit_pooling: str | None
    vit_mean: tuple[float, ...] | None
    vit_deviation: tuple[float, ...] | None
    pretrained: str | None
    views: int
    stain_normalisation: str
    vit: VitConfig | None = None
    """The ViT's hyperparameters. Not a config key: `WeightInitializer` resolves it."""
    encoder: Architecture | None = None
    """A linear probe's frozen encoder. Not a config key: `WeightInitializer` resolves it."""
    preprocessing: Preprocessing | None = None
    """A pretrained ResNet50's normalization. Not a config key: `WeightInitializer` resolves it."""

    @property
    def architecture(self) -> Architecture:
        """The network that this section describes."""
        return Architecture(
            name=self.name,
            widths=self.widths,
            fusion=self.fusion,
            overlapping_patches=self.overlapping_patches,
            vit=self.vit,
            encoder=self.encoder,
            preprocessing=self.preprocessing,
        )

    @property
    def vit_overrides(self) -> VitOverrides:
        """The `vit_*` values, which replace those of a pretrained ViT."""
        return VitOverrides(
            depth=self.vit_depth,
            image_size=self.vit_side,
            pooling=self.vit_pooling,
            mean=self.vit_mean,
            std=self.vit_deviation,
        )


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The `data` section of a config."""

    path: str | None
    without_path: str | None
    subset: int
    split_seed: int
    paper_split: bool
    keep_same_ids: bool
    group_pattern: str | None
    folds: int | None
    fold: int
    image_size: int | None
    least_image_size: int | None
    resize_any: bool
    mpp: float | None
    positive_class: str | None
    merge_classes: str | None
    leave_out_classes: str | None
    class_order: str | None
    label_column: str | None
    slides_in: str | None
    tile_mpp: float | None
    ink: str


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The whole config of one training run."""

    seed: int
    model: ModelConfig
    data: DataConfig
    augment: Augmentation
    train: TrainConfig

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        """Builds a `RunConfig` from the result of `load_config` or `apply_overrides`.

        Raises:
            UserError: The architecture is invalid, or a key that it doesn't support is set.
        """
        run_config = cls(
            seed=config.seed,
            model=ModelConfig(**config.model.to_dict()),
            data=DataConfig(**config.data.to_dict()),
            augment=Augmentation(**config.augment.to_dict()),
            train=TrainConfig(**config.train.to_dict()),
        )
        architecture = run_config.model.architecture
        validate_architecture(
            architecture, run_config.data.image_size, run_config.data.least_image_size
        )
        _reject_unsupported_keys(config, architecture)
        return run_config

    def serialize(self) -> dict[str, Any]:
        """Returns the config as config.json and model.json store it.

        Keys are in alphabetical order, except that `model.vit`, `model.encoder` and
        `model.preprocessing` come last in their section, and only if they are set.
        """
        model_section = _serialize_section(self.model)
        for name in ("vit", "encoder", "preprocessing"):
            value = model_section.pop(name)
            if value is not None:
                model_section[name] = value
        return {
            "augment": _serialize_section(self.augment),
            "data": _serialize_section(self.data),
            "model": model_section,
            "seed": self.seed,
            "train": _serialize_section(self.train),
        }


def _serialize_section(section: object) -> dict[str, Any]:
    """Returns the fields of the dataclass `section`, in alphabetical order."""
    return dict(sorted(serialize_dataclass(section).items()))


def _reject_unsupported_keys(config: ConfigDict, architecture: Architecture) -> None:
    """Raises `UserError` if a key that has no effect on `architecture` isn't at its default."""
    if architecture.is_mil:
        model_level = "slide-level"
        unsupported_prefixes: tuple[str, ...] = PATCH_ONLY_KEY_PREFIXES
    else:
        model_level = "patch-level"
        unsupported_prefixes = SLIDE_ONLY_KEY_PREFIXES
    for name, value in flatten_mapping(config.to_dict()):
        if architecture.name == PROBE_MODEL_NAME and name.startswith("augment.") and value:
            raise UserError(
                f"{name}={value} is not supported for a linear probe: features are extracted "
                "once, without augmentation."
            )
        if name.startswith(unsupported_prefixes) and value != CONFIG_KEYS[name].default:
            raise UserError(
                f"{name}={value} is not supported for {architecture.name}, which is a "
                f"{model_level} model. Leave it at its default."
            )
