"""Converts ResNet and PVTv2 tensors from the keys and layouts of timm and torchvision."""

import re
from collections.abc import Iterator

import numpy as np

from lgffn_jax.artifacts.serialization import LazyTensor

STRIDED_BLOCK_KEY_MAP = {
    "bn1": "conv1_norm",
    "bn2": "conv2_norm",
    "downsample.0": "shortcut",
    "downsample.1": "shortcut_norm",
}
RESNET50_BLOCK_OFFSETS = {"1": 0, "2": 3, "3": 7, "4": 13}
"""The number of ResNet50 blocks before each stage, since lgffn_jax keeps them in one list."""
BOTTLENECK_KEY_MAP = {"1": "narrow", "2": "spatial", "3": "widen"}
PVT_BLOCK_KEY_MAP = {
    "norm1": "norm1",
    "norm2": "norm2",
    "attn.q": "attention.query",
    "attn.kv": "attention.key+value",
    "attn.proj": "attention.out",
    "attn.sr": "attention.reduce",
    "attn.norm": "attention.reduce.norm",
    "mlp.fc1": "feed_forward.expand",
    "mlp.dwconv": "feed_forward",
    "mlp.fc2": "feed_forward.contract",
}
VARIABLE_KEY_MAP = {"bias": "bias", "running_mean": "mean", "running_var": "variance"}


def convert_pytorch_tensor(
    source_key: str, tensor: LazyTensor, has_bottlenecks: bool
) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the lgffn_jax (key, tensor) pairs for one PyTorch tensor.

    An unrecognized layer or variable yields nothing, and a fused key-value projection two pairs.

    Args:
        source_key: The tensor's key in the PyTorch state dict.
        tensor: The tensor, in PyTorch's layout.
        has_bottlenecks: Whether ResNet keys are those of ResNet50 rather than ResNet18.
    """
    source_layer, _, source_variable = source_key.removeprefix("module.").rpartition(".")
    convert_resnet_layer = _convert_resnet50_layer if has_bottlenecks else _convert_resnet18_layer
    layer = convert_resnet_layer(source_layer) or _convert_pvt_layer(source_layer)
    weight_name = "scale" if len(tensor.shape) == 1 else "kernel"
    variable = {**VARIABLE_KEY_MAP, "weight": weight_name}.get(source_variable)
    if layer is None or variable is None:
        return
    tensor = tensor.apply_view(transpose_to_flax_layout)
    if layer.endswith("key+value"):
        for projection, half in zip(("key", "value"), tensor.split_last_axis(2), strict=True):
            yield f"{layer.removesuffix('key+value')}{projection}.{variable}", half
    else:
        yield f"{layer}.{variable}", tensor


def transpose_to_flax_layout(array: np.ndarray) -> np.ndarray:
    """Transposes a convolution kernel from OIHW to HWIO, or a dense one to (inputs, outputs)."""
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def _convert_resnet18_layer(source_layer: str) -> str | None:
    """Returns the lgffn_jax path of a PyTorch ResNet18 layer, or None if it is unrecognized."""
    if match := re.fullmatch(r"layer(\d)\.(\d)\.(.+)", source_layer):
        stage = int(match[1]) - 1
        block = int(match[2])
        sublayer = match[3]
        if stage > 0:
            # lgffn_jax stores a stage's first, strided block as `downsample`, outside `blocks`.
            if block == 0:
                return f"stages.{stage}.downsample.{STRIDED_BLOCK_KEY_MAP.get(sublayer, sublayer)}"
            block -= 1
        return f"stages.{stage}.blocks.layers.{block}.{sublayer.replace('bn', 'norm')}"
    stem = "stages.0.downsample"
    return {"conv1": f"{stem}.conv", "bn1": f"{stem}.norm", "fc": "linear"}.get(source_layer)


def _convert_resnet50_layer(source_layer: str) -> str | None:
    """Returns the lgffn_jax path of a PyTorch ResNet50 layer, or None if it is unrecognized."""
    if match := re.fullmatch(r"layer([1-4])\.(\d+)\.(conv|bn|downsample\.)([0-3])", source_layer):
        stage, block, layer_type, layer_number = match.groups()
        if layer_type == "downsample.":
            sublayer = f"shortcut.layers.{layer_number}"
        else:
            layer_index = 1 if layer_type == "bn" else 0
            sublayer = f"{BOTTLENECK_KEY_MAP.get(layer_number)}.layers.{layer_index}"
        return f"blocks.layers.{RESNET50_BLOCK_OFFSETS[stage] + int(block)}.{sublayer}"
    return {"conv1": "stem.conv", "bn1": "stem.norm", "fc": "linear"}.get(source_layer)


def _convert_pvt_layer(source_layer: str) -> str | None:
    """Returns the lgffn_jax path of a timm PVTv2 layer, or None if it is unrecognized."""
    source_layer = source_layer.replace("patch_embed.", "stages.0.downsample.")
    if match := re.fullmatch(r"stages\.(\d)\.downsample\.(proj|norm)", source_layer):
        sublayer = "embed.norm" if match[2] == "norm" else "embed"
        return f"stages.{match[1]}.{sublayer}"
    if match := re.fullmatch(r"stages\.(\d)\.blocks\.([01])\.(.+)", source_layer):
        return f"stages.{match[1]}.encoders.layers.{match[2]}.{PVT_BLOCK_KEY_MAP.get(match[3])}"
    if match := re.fullmatch(r"stages\.([0-2])\.norm", source_layer):
        return f"stages.{match[1]}.encoders.layers.2"
    return {"stages.3.norm": "norm", "head": "linear"}.get(source_layer)
