"""Converts a published ViT from the timm or Hugging Face format, and infers its config.

Layer sizes come from the tensor shapes, and the other settings from the accompanying config files.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lgffn_jax.artifacts.hub import (
    HUB_CONFIG_FILENAME,
    PREPROCESSOR_CONFIG_FILENAME,
    is_transformers_config,
)
from lgffn_jax.artifacts.importers.pytorch_keys import transpose_to_flax_layout
from lgffn_jax.artifacts.serialization import LazyTensor
from lgffn_jax.models.architecture import VitConfig

ConvertedTensors = list[tuple[str, str, LazyTensor]]
"""(source key, lgffn_jax key, tensor) triples."""

WRAPPER_PREFIX_PATTERN = re.compile(r"^(module|vit|dinov2|dinov2_with_registers)\.")
BLOCK_KEY_PATTERN = re.compile(
    r"(?:blocks|encoder\.layer)\.(\d+)\.(.+)\.(weight|bias|gamma|lambda1)"
)
UNUSED_KEY_PATTERN = re.compile(
    r"(embeddings\.)?mask_token|(pooler\.dense|classifier|head)\.(weight|bias)"
)
"""The keys of tensors that only pretraining or the publisher's classification head used."""
TOKEN_KEY_ALIASES = {
    "class": ("cls_token", "embeddings.cls_token"),
    "registers": ("reg_token", "register_tokens", "embeddings.register_tokens"),
    "positions": ("pos_embed", "embeddings.position_embeddings"),
}
LAYER_KEY_ALIASES = {
    "embed": ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
    "last_norm": ("norm", "layernorm"),
}
BLOCK_LAYER_KEY_ALIASES = {
    "norm1": ("norm1", "layernorm_before"),
    "query+key+value": ("attn.qkv",),
    "query": ("attention.attention.query",),
    "key": ("attention.attention.key",),
    "value": ("attention.attention.value",),
    "out": ("attn.proj", "attention.output.dense", "ls1", "layer_scale1"),
    "norm2": ("norm2", "layernorm_after"),
    "expand": ("mlp.fc1", "mlp.weights_in", "intermediate.dense"),
    "contract": ("mlp.fc2", "mlp.weights_out", "output.dense", "ls2", "layer_scale2"),
}
"""Source names of a block's layers. A `+` joins the layers that one fused tensor holds."""

DEFAULT_NUM_HEADS_BY_WIDTH = {
    192: 3,
    384: 6,
    768: 12,
    1024: 16,
    1280: 16,
    1408: 16,
    1536: 24,
    1664: 16,
}
"""Fallback head counts: timm's configs seldom specify one, and no tensor shape reveals it."""
SUPPORTED_TIMM_ARGUMENTS = {
    *("img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "in_chans"),
    *("init_values", "reg_tokens", "no_embed_class", "num_classes", "global_pool", "qkv_bias"),
    *("dynamic_img_size", "drop_path_rate", "drop_rate"),
}
"""The `model_args` that the tensors or this module cover. Others might silently change outputs."""


class PretrainedVitConfig(NamedTuple):
    """The architecture and input size of a published ViT."""

    model_config: VitConfig
    """The architecture. Its `mean` and `std` are empty if no config file specifies them."""
    image_size: int
    """The input size of the published preprocessing, in pixels."""
    has_fixed_image_size: bool
    """Whether the ViT expects `image_size`, the size that it was trained at.

    False for DINOv2, whose position embeddings are resampled at any size, so it accepts others.
    """
    origins: Mapping[str, str]
    """The origin of `image_size`, `mean` and `pooling`, for messages. A default has none."""


def is_vit_state_dict(state_dict: Mapping[str, LazyTensor]) -> bool:
    """Returns whether `state_dict` has a class token, which identifies a ViT."""
    return any(
        _resolve_alias(TOKEN_KEY_ALIASES, WRAPPER_PREFIX_PATTERN.sub("", key)) == "class"
        for key in state_dict
    )


def convert_vit_tensors(state_dict: Mapping[str, LazyTensor]) -> ConvertedTensors:
    """Converts a timm or Hugging Face ViT's tensors to the keys and layouts of lgffn_jax.

    A tensor that matches `UNUSED_KEY_PATTERN` keeps its source key.

    Raises:
        ValueError: A tensor is unrecognized, or the position embeddings are missing or malformed.
    """
    tensors: ConvertedTensors = []
    tokens: dict[str, tuple[str, np.ndarray]] = {}
    for source_key, tensor in sorted(state_dict.items()):
        unwrapped_key = WRAPPER_PREFIX_PATTERN.sub("", source_key)
        if token_type := _resolve_alias(TOKEN_KEY_ALIASES, unwrapped_key):
            tokens[token_type] = source_key, tensor.read()[0].astype(np.float32)
        elif UNUSED_KEY_PATTERN.fullmatch(unwrapped_key):
            tensors.append((source_key, source_key, tensor))
        else:
            tensors += [
                (source_key, f"vit.{converted_key}", converted_tensor)
                for converted_key, converted_tensor in _convert_layer_tensor(unwrapped_key, tensor)
            ]
    if "positions" not in tokens:
        raise ValueError("it has no position embeddings")
    return [*_split_swiglu_gates(tensors), *_convert_learned_tokens(tokens)]


def _resolve_alias(aliases_by_name: Mapping[str, tuple[str, ...]], alias: str) -> str | None:
    """Returns the lgffn_jax name that has `alias` among its source names, or None."""
    return next((name for name, aliases in aliases_by_name.items() if alias in aliases), None)


def _convert_layer_tensor(source_key: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the converted (key, tensor) pair of a layer's tensor, or three pairs for fused QKV."""
    if match := BLOCK_KEY_PATTERN.fullmatch(source_key):
        block_index, source_layer, source_variable = match.groups()
        key_prefix = f"blocks.{block_index}."
        layer_names = _resolve_alias(BLOCK_LAYER_KEY_ALIASES, source_layer)
    else:
        source_layer, _, source_variable = source_key.rpartition(".")
        key_prefix = ""
        layer_names = _resolve_alias(LAYER_KEY_ALIASES, source_layer)
    weight_name = "scale" if len(tensor.shape) == 1 else "kernel"
    variable_key_map = {"weight": weight_name, "bias": "bias", "gamma": "gain", "lambda1": "gain"}
    variable = variable_key_map.get(source_variable)
    if layer_names is None or variable is None:
        raise ValueError(f"its tensor {source_key} is unsupported")
    layers = layer_names.split("+")
    layer_tensors = tensor.apply_view(transpose_to_flax_layout).split_last_axis(len(layers))
    for layer, layer_tensor in zip(layers, layer_tensors, strict=True):
        yield f"{key_prefix}{layer}.{variable}", layer_tensor


def _split_swiglu_gates(tensors: ConvertedTensors) -> Iterator[tuple[str, str, LazyTensor]]:
    """Yields `tensors`, with each packed SwiGLU input layer split into `gate` and `expand`.

    A packed layer has twice as many outputs as `contract` has inputs, and the gate's come first.
    """
    mlp_widths = {tensor.shape[0] for _, key, tensor in tensors if key.endswith(".contract.kernel")}
    for source_key, converted_key, tensor in tensors:
        if ".expand." in converted_key and {tensor.shape[-1] / 2} == mlp_widths:
            gate, tensor = tensor.split_last_axis(2)
            yield source_key, converted_key.replace(".expand.", ".gate."), gate
        yield source_key, converted_key, tensor


def _convert_learned_tokens(tokens: Mapping[str, tuple[str, np.ndarray]]) -> ConvertedTensors:
    """Converts the class token, registers and position embeddings to `prefix` and `positions`.

    Publishers give position embeddings to none, one or all of the prefix tokens, which precede the
    patches. Those are added to the tokens, so `positions` covers only the square grid of patches.

    Args:
        tokens: (source key, array) pairs, under the keys of `TOKEN_KEY_ALIASES`.
    """
    positions_key, positions = tokens["positions"]
    grid_size = math.isqrt(len(positions))
    prefix_positions, patch_positions = np.split(positions, [len(positions) - grid_size**2])
    prefix_tokens = [tokens[name] for name in ("class", "registers") if name in tokens]
    prefix = np.concatenate([array for _, array in prefix_tokens])
    if len(prefix_positions) not in (0, 1, len(prefix)):
        raise ValueError(f"its {len(positions)} position embeddings don't form a square grid")
    prefix[: len(prefix_positions)] += prefix_positions
    position_grid = patch_positions.reshape(grid_size, grid_size, -1)
    return [
        (positions_key, "vit.positions", LazyTensor.from_array(position_grid)),
        *(
            (source_key, "vit.prefix", LazyTensor.from_array(prefix))
            for source_key, _ in prefix_tokens
        ),
    ]


def infer_vit_config(
    tensors: ConvertedTensors, hub_config: Mapping[str, Any], preprocessor_config: Mapping[str, Any]
) -> PretrainedVitConfig:
    """Infers a published ViT's config from its tensor shapes and its config files.

    Args:
        tensors: The converted tensors.
        hub_config: The contents of config.json, or {} if there is none.
        preprocessor_config: The contents of preprocessor_config.json, or {} if there is none.

    Raises:
        ValueError: The config is unsupported, or doesn't determine the number of heads.
        KeyError: A required tensor or config key is missing.
    """
    shapes = {converted_key: tensor.shape for _, converted_key, tensor in tensors}
    patch_size, _, _, width = shapes["vit.embed.kernel"]
    grid_size = shapes["vit.positions"][0]
    if is_transformers_config(hub_config):
        config_values = _parse_hugging_face_config(hub_config, preprocessor_config)
        origins = dict.fromkeys(("image_size", "mean"), PREPROCESSOR_CONFIG_FILENAME)
    else:
        config_values = _parse_timm_config(hub_config, width)
        origins = dict.fromkeys(("image_size", "mean"), HUB_CONFIG_FILENAME)
        if config_values["pooling"] != VitConfig.pooling:
            origins["pooling"] = f"global_pool in {HUB_CONFIG_FILENAME}"
    image_size = config_values.pop("image_size")
    if not image_size:
        image_size = grid_size * patch_size
        origins["image_size"] = "the position embeddings"
    if not config_values["num_heads"] or width % config_values["num_heads"]:
        raise ValueError(
            f"no {HUB_CONFIG_FILENAME} beside it specifies a number of heads for width {width}"
        )
    model_config = VitConfig(
        width=width,
        depth=sum(key.endswith(".norm1.scale") for key in shapes),
        mlp_width=shapes["vit.blocks.0.contract.kernel"][0],
        patch_size=patch_size,
        grid_size=grid_size,
        num_registers=shapes["vit.prefix"][0] - 1,
        layer_scale="vit.blocks.0.out.gain" in shapes,
        swiglu="vit.blocks.0.gate.kernel" in shapes,
    )
    return PretrainedVitConfig(
        dataclasses.replace(model_config, **config_values),
        image_size,
        has_fixed_image_size=image_size == grid_size * patch_size,
        origins=origins,
    )


def _parse_hugging_face_config(
    config: Mapping[str, Any], preprocessor_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the `VitConfig` fields that a Transformers model's config files specify."""
    model_type = config["model_type"]
    activation = config.get("hidden_act", "gelu")
    if model_type not in ("vit", "dinov2", "dinov2_with_registers") or activation != "gelu":
        raise ValueError(
            f"it has model_type={model_type} and hidden_act={activation}, "
            "but only ViT and DINOv2 with gelu are supported"
        )
    size_key = "crop_size" if preprocessor_config.get("do_center_crop") else "size"
    image_size = preprocessor_config.get(size_key)
    if isinstance(image_size, dict):
        image_size = image_size.get("height", image_size.get("shortest_edge"))
    is_normalized = preprocessor_config.get("do_normalize", True)
    return {
        "num_heads": config["num_attention_heads"],
        "epsilon": config.get("layer_norm_eps", 1e-12 if model_type == "vit" else 1e-6),
        "antialias": model_type == "dinov2_with_registers",
        "image_size": image_size,
        "mean": tuple(preprocessor_config.get("image_mean", ())) if is_normalized else (0.0,) * 3,
        "std": tuple(preprocessor_config.get("image_std", ())) if is_normalized else (1.0,) * 3,
    }


def get_timm_data_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the section of timm's `config` with the input size, mean and std."""
    return config.get("pretrained_cfg", config)


def _parse_timm_config(config: Mapping[str, Any], width: int) -> dict[str, Any]:
    """Returns the `VitConfig` fields that a timm model's config.json specifies or implies."""
    model_args = config.get("model_args", {})
    data_config = get_timm_data_config(config)
    architecture = config.get("architecture", "vit_")
    if not architecture.startswith(("vit_", "deit_", "deit3_")):
        raise ValueError(
            f"it has architecture={architecture}, but only timm's plain ViTs are supported"
        )
    if unsupported_args := sorted(set(model_args) - SUPPORTED_TIMM_ARGUMENTS):
        raise ValueError(
            f"its {HUB_CONFIG_FILENAME} sets {unsupported_args[0]}, which is unsupported"
        )
    global_pool = model_args.get("global_pool", config.get("global_pool"))
    return {
        "num_heads": model_args.get("num_heads", DEFAULT_NUM_HEADS_BY_WIDTH.get(width)),
        "antialias": True,
        # A model with pooling disabled outputs every token, so keep both summaries of them.
        "pooling": "class" if global_pool in (None, "token") else "class_and_mean",
        # A derived model may keep its base model's `input_size`, and set its own in `img_size`.
        "image_size": model_args.get("img_size") or data_config.get("input_size", [None])[-1],
        "mean": tuple(data_config.get("mean", ())),
        "std": tuple(data_config.get("std", ())),
    }
