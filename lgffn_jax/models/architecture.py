"""Describes a network and its input preprocessing as plain data.

Configs set these values, and a model directory stores them with the weights.
"""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from lgffn_jax.system.serialization import deserialize_dataclass


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The input that a network requires: RGB `mean` and `std` in [0, 1], and a size divisor."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size_multiple: int

    STORED_KEYS: ClassVar = {"std": "deviation", "size_multiple": "side_multiple"}

    def __call__(self, pixels: Any, dtype: Any = np.float32) -> Any:
        """Normalizes (batch, height, width, 3) `pixels` in [0, 255] for the first layer."""
        mean, std = (255 * np.array(statistic, dtype) for statistic in (self.mean, self.std))
        return (pixels.astype(dtype) - mean) / std


# ImageNet networks halve the image size five times, and any remainder would be cropped.
IMAGENET_PREPROCESSING = Preprocessing(
    (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), size_multiple=32
)


FUSION_MODES = ("both", "global_to_local", "local_to_global", "none")
VIT_POOLING_MODES = ("class", "class_and_mean")
MIL_MODEL_NAMES = ("attention", "mean", "max")
"""The multiple-instance learning (MIL) models, which pool the features of a slide's tiles."""
PROBE_MODEL_NAME = "probe"
ARCHITECTURE_OPTIONS = ("widths", "fusion", "overlapping_patches")


@dataclasses.dataclass(frozen=True)
class VitConfig:
    """A ViT's hyperparameters, read from its pretrained source. The defaults are DINOv2-S's."""

    width: int = 384
    depth: int = 12
    num_heads: int = 6
    mlp_width: int = 1536
    patch_size: int = 14
    grid_size: int = 37
    """The height and width, in patches, of the learned position embeddings."""
    num_registers: int = 0
    layer_scale: bool = True
    swiglu: bool = False
    epsilon: float = 1e-6
    antialias: bool = False
    """Whether position embeddings are resized with PyTorch's antialiased bicubic interpolation."""
    pooling: str = "class"
    image_size: int | None = None
    """The size in pixels that images are resized to, or None to keep their size."""
    mean: tuple[float, ...] = IMAGENET_PREPROCESSING.mean
    std: tuple[float, ...] = IMAGENET_PREPROCESSING.std

    STORED_KEYS: ClassVar = {
        "num_heads": "heads",
        "mlp_width": "hidden",
        "patch_size": "patch",
        "grid_size": "grid",
        "num_registers": "registers",
        "image_size": "side",
        "std": "deviation",
    }


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The name and options of a network."""

    name: str = "lgffn"
    widths: tuple[int, ...] = (64, 128, 256, 512)
    """The channels per stage of both branches. The paper narrows PVT's third stage from 320
    channels to match ResNet's."""
    fusion: str = "both"
    overlapping_patches: bool = False
    vit: VitConfig | None = None
    encoder: "Architecture | None" = None
    """The frozen encoder of a linear probe."""
    preprocessing: Preprocessing | None = None
    """A pretrained CNN's normalization, if it isn't ImageNet's. A ViT's is in `vit`."""

    @property
    def is_mil(self) -> bool:
        """Whether this is a multiple-instance learning (MIL) model."""
        return self.name in MIL_MODEL_NAMES

    @property
    def non_default_options(self) -> dict[str, object]:
        """The options whose values differ from the paper's."""
        values = {name: getattr(self, name) for name in ARCHITECTURE_OPTIONS}
        return {
            name: value for name, value in values.items() if value != getattr(Architecture, name)
        }

    @property
    def display_name(self) -> str:
        """The name, followed in parentheses by a probe's encoder or the non-default options."""
        options = ", ".join(f"{name}={value}" for name, value in self.non_default_options.items())
        details = self.encoder.display_name if self.encoder else options
        return f"{self.name} ({details})" if details else self.name

    @classmethod
    def from_json(cls, stored: Any) -> "Architecture":
        """Builds an `Architecture` from a model directory's JSON or a config's `model` section."""
        vit = stored.get("vit")
        encoder = stored.get("encoder")
        preprocessing = stored.get("preprocessing")
        if preprocessing:
            preprocessing = deserialize_dataclass(
                Preprocessing, _convert_lists_to_tuples(preprocessing)
            )
        return cls(
            **_convert_lists_to_tuples(
                {name: stored[name] for name in ("name", *ARCHITECTURE_OPTIONS)}
            ),
            vit=deserialize_dataclass(VitConfig, _convert_lists_to_tuples(vit)) if vit else None,
            encoder=cls.from_json(encoder) if encoder else None,
            preprocessing=preprocessing,
        )


def _convert_lists_to_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
