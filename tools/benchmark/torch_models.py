"""Implements the fine-tuning recipes' networks in standard PyTorch ops, on lgffn_jax weight keys.

Both libraries can therefore start a benchmark from the same weights, and a test can compare their
logits. `x` is an NCHW feature map, and `z` is the transformer branch's map or tokens.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lgffn_jax.models.architecture import Architecture, VitConfig

PVT_HEADS_BY_STAGE = (1, 2, 4, 8)
BATCH_NORM_EPSILON = 1e-5
PATCH_NORM_EPSILON = 1e-5
PVT_NORM_EPSILON = 1e-6


def _to_torch_layout(name: str, array: np.ndarray, device: str) -> Tensor:
    """Converts a weight: HWIO kernels to channels-last OIHW, and dense kernels to (out, in)."""
    tensor = torch.tensor(array, device=device)
    if tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    is_dense = name.endswith(("kernel", ".key", ".value"))
    return tensor.T.contiguous() if is_dense else tensor


def fold_batch_norms(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns inference weights, with each BatchNorm folded into the preceding convolution."""
    folded = dict(weights)
    for norm in (name.removesuffix(".mean") for name in weights if name.endswith(".mean")):
        conv = norm.removesuffix("_norm").replace("norm", "conv")
        inverse_std = (weights[f"{norm}.variance"] + BATCH_NORM_EPSILON).rsqrt()
        gain = weights[f"{norm}.scale"] * inverse_std
        folded[f"{conv}.kernel"] = weights[f"{conv}.kernel"] * gain[:, None, None, None]
        folded[f"{conv}.bias"] = weights[f"{norm}.bias"] - weights[f"{norm}.mean"] * gain
    return folded


def _flatten_to_tokens(x: Tensor) -> Tensor:
    return x.flatten(2).mT


def _unflatten_to_map(tokens: Tensor) -> Tensor:
    """Reshapes (batch, tokens, channels) to a square NCHW feature map."""
    return tokens.mT.unflatten(2, (math.isqrt(tokens.shape[1]), -1))


class TorchNetwork:
    """The PyTorch equivalent of an lgffn_jax network, as a function of a dictionary of weights."""

    def __init__(self, architecture: Architecture, arrays: Mapping[str, Any], device: str) -> None:
        self._forward_method_name = f"forward_{architecture.name}"
        self._stage_count = len(architecture.widths)
        self._vit_config = architecture.vit or VitConfig()
        self.weights = {
            name: _to_torch_layout(name, array, device) for name, array in arrays.items()
        }

    def compute_head_logits(
        self, weights: Mapping[str, Tensor], images: Tensor, training: bool
    ) -> list[Tensor]:
        """Returns each head's logits. Each head has its own loss, and the model uses their mean."""
        forward_pass = _ForwardPass(weights, training, self._vit_config, self._stage_count)
        return getattr(forward_pass, self._forward_method_name)(images)


class _ForwardPass:
    """The layers bound to one set of weights, with a `forward_NAME` method per architecture.

    A layer's `name` or `prefix` is the start of its weights' keys.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], training: bool, vit_config: VitConfig, stage_count: int
    ) -> None:
        self.weights = weights
        self.training = training
        self.vit_config = vit_config
        self.stage_count = stage_count

    def forward_resnet18_stock(self, x: Tensor) -> list[Tensor]:
        """Runs the standard ResNet-18."""
        for stage in range(self.stage_count):
            x = self._downsample_map(f"stages.{stage}", x)
            x = self._apply_residual_blocks(f"stages.{stage}", x)
        return [self._apply_linear("linear", x.mean((2, 3)))]

    def forward_lgffn_slim(self, images: Tensor) -> list[Tensor]:
        """Runs fused ResNet and PVT branches, and sums their logits into one head."""
        x = z = images
        for stage in range(self.stage_count):
            resnet_stage = f"resnet.stages.{stage}"
            pvt_stage = f"pvt.stages.{stage}"
            x = self._downsample_map(resnet_stage, x)
            tokens = self._project_patches(f"{pvt_stage}.embed", z)
            x, tokens = self._fuse_branches(stage, x, tokens)
            x = self._apply_residual_blocks(resnet_stage, x)
            tokens = self._apply_pvt_block(
                f"{pvt_stage}.encoders.layers.0", tokens, PVT_HEADS_BY_STAGE[stage]
            )
            z = _unflatten_to_map(tokens)
        pooled = self._apply_layer_norm("pvt.norm", _flatten_to_tokens(z), PVT_NORM_EPSILON).mean(1)
        resnet_logits = self._apply_linear("resnet.linear", x.mean((2, 3)))
        return [resnet_logits + self._apply_linear("pvt.linear", pooled)]

    def forward_vit(self, images: Tensor) -> list[Tensor]:
        """Runs a ViT."""
        z = self._embed_vit_patches("", images)
        for block in range(self.vit_config.depth):
            z = self._apply_vit_block(f"blocks.{block}", z)
        return [self._apply_vit_head("", z)]

    def forward_lgffn_vit(self, images: Tensor) -> list[Tensor]:
        """Runs fused ResNet and ViT branches, with one head each."""
        x = images
        z = self._embed_vit_patches("vit.", images)
        for stage in range(self.stage_count):
            resnet_stage = f"resnet.stages.{stage}"
            x = self._downsample_map(resnet_stage, x)
            x, patch_tokens = self._fuse_branches(stage, x, z[:, 1:])
            x = self._apply_residual_blocks(resnet_stage, x)
            z = torch.cat([z[:, :1], patch_tokens], 1)
            start_block = stage * self.vit_config.depth // self.stage_count
            end_block = (stage + 1) * self.vit_config.depth // self.stage_count
            for block in range(start_block, end_block):
                z = self._apply_vit_block(f"vit.blocks.{block}", z)
        resnet_logits = self._apply_linear("resnet.linear", x.mean((2, 3)))
        return [resnet_logits, self._apply_vit_head("vit.", z)]

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        """Applies a dense layer, and its LayerScale gain if it has one."""
        y = F.linear(x, self.weights[f"{name}.kernel"], self.weights[f"{name}.bias"])
        return y * self.weights[f"{name}.gain"] if f"{name}.gain" in self.weights else y

    def _apply_layer_norm(self, name: str, z: Tensor, epsilon: float) -> Tensor:
        scale = self.weights[f"{name}.scale"]
        bias = self.weights[f"{name}.bias"]
        return F.layer_norm(z, z.shape[-1:], scale, bias, epsilon)

    def _apply_conv_norm(
        self, name: str, conv_name: str, norm_name: str, x: Tensor, stride: int = 1
    ) -> Tensor:
        """Applies a convolution, then BatchNorm unless `fold_batch_norms` has added a bias."""
        kernel = self.weights[f"{name}.{conv_name}.kernel"]
        bias = self.weights.get(f"{name}.{conv_name}.bias")
        norm_arrays = [
            self.weights[f"{name}.{norm_name}.{key}"]
            for key in ("mean", "variance", "scale", "bias")
        ]
        y = F.conv2d(x, kernel, bias, stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(y, *norm_arrays, training=self.training) if bias is None else y

    def _downsample_map(self, stage_name: str, x: Tensor) -> Tensor:
        """Applies the ResNet stem in stage 0, and a strided residual block in later stages."""
        name = f"{stage_name}.downsample"
        if stage_name.endswith(".0"):
            x = self._apply_conv_norm(name, "conv", "norm", x, stride=2).relu_()
            return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
        hidden = self._apply_conv_norm(name, "conv1", "conv1_norm", x, stride=2).relu_()
        shortcut = self._apply_conv_norm(name, "shortcut", "shortcut_norm", x, stride=2)
        return self._apply_conv_norm(name, "conv2", "conv2_norm", hidden).add_(shortcut).relu_()

    def _apply_residual_blocks(self, stage_name: str, x: Tensor) -> Tensor:
        block_count = 2 if stage_name.endswith(".0") else 1
        for block in range(block_count):
            name = f"{stage_name}.blocks.layers.{block}"
            hidden = self._apply_conv_norm(name, "conv1", "norm1", x).relu_()
            x = self._apply_conv_norm(name, "conv2", "norm2", hidden).add_(x).relu_()
        return x

    def _project_patches(self, name: str, x: Tensor) -> Tensor:
        """Returns a normalized token per patch: PVT's patch embedding and spatial reduction."""
        kernel = self.weights[f"{name}.kernel"]
        patches = F.conv2d(x, kernel, self.weights[f"{name}.bias"], stride=kernel.shape[-1])
        tokens = _flatten_to_tokens(patches)
        return self._apply_layer_norm(f"{name}.norm", tokens, PATCH_NORM_EPSILON)

    def _apply_attention(self, name: str, z: Tensor, num_heads: int) -> Tensor:
        """Applies self-attention, with spatially reduced keys and values if the layer has those."""
        context = z
        if f"{name}.reduce.bias" in self.weights:
            context = self._project_patches(f"{name}.reduce", _unflatten_to_map(z))
        q, k, v = (
            self._apply_linear(f"{name}.{projection}", source)
            .unflatten(2, (num_heads, -1))
            .transpose(1, 2)
            for projection, source in (("query", z), ("key", context), ("value", context))
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self._apply_linear(f"{name}.out", attended)

    def _apply_mlp(self, name: str, z: Tensor) -> Tensor:
        hidden = F.gelu(self._apply_linear(f"{name}.expand", z))
        return self._apply_linear(f"{name}.contract", hidden)

    def _apply_pvt_block(self, name: str, z: Tensor, num_heads: int) -> Tensor:
        normalized = self._apply_layer_norm(f"{name}.norm1", z, PVT_NORM_EPSILON)
        z = z + self._apply_attention(f"{name}.attention", normalized, num_heads)
        normalized = self._apply_layer_norm(f"{name}.norm2", z, PVT_NORM_EPSILON)
        return z + self._apply_mlp(f"{name}.feed_forward", normalized)

    def _fuse_branches(self, stage: int, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Applies a stage's Feature Fuse Block: gated cross-attention in both directions."""

        def apply_cross_attention(direction: str, target: Tensor, source: Tensor) -> Tensor:
            name = f"fuse_blocks.{stage}.{direction}"
            k, v = (
                self._project_patches(
                    f"{name}.reduce",
                    _unflatten_to_map(F.linear(source, self.weights[f"{name}.{projection}"])),
                )
                for projection in ("key", "value")
            )
            gated_v = v * self.weights[f"{name}.gate"]
            single_head_qkv = (tensor[:, None] for tensor in (target, k, gated_v))
            return target + F.scaled_dot_product_attention(*single_head_qkv)[:, 0]

        local_tokens = _flatten_to_tokens(x)
        fused_x = _unflatten_to_map(apply_cross_attention("global_to_local", local_tokens, z))
        return fused_x, apply_cross_attention("local_to_global", z, local_tokens)

    def _embed_vit_patches(self, prefix: str, images: Tensor) -> Tensor:
        """Returns the prefix and patch tokens, upsampling `images` to a whole number of patches."""
        patch_size = self.vit_config.patch_size
        grid_size = math.ceil(images.shape[-1] / patch_size)
        input_size = grid_size * patch_size
        if input_size != images.shape[-1]:
            upsampled = F.interpolate(images.float(), input_size, mode="bicubic", antialias=True)
            images = upsampled.to(images.dtype)
        kernel = self.weights[f"{prefix}embed.kernel"]
        patches = F.conv2d(images, kernel, self.weights[f"{prefix}embed.bias"], stride=patch_size)
        positions = self.weights[f"{prefix}positions"].permute(2, 0, 1)[None]
        positions = F.interpolate(positions, grid_size, mode="bicubic")
        prefix_tokens = self.weights[f"{prefix}prefix"].expand(len(images), -1, -1)
        return torch.cat([prefix_tokens, _flatten_to_tokens(patches + positions)], 1)

    def _apply_vit_block(self, name: str, z: Tensor) -> Tensor:
        normalized = self._apply_layer_norm(f"{name}.norm1", z, self.vit_config.epsilon)
        z = z + self._apply_attention(name, normalized, self.vit_config.num_heads)
        normalized = self._apply_layer_norm(f"{name}.norm2", z, self.vit_config.epsilon)
        return z + self._apply_mlp(name, normalized)

    def _apply_vit_head(self, prefix: str, z: Tensor) -> Tensor:
        """Returns logits from the class token concatenated with the mean patch token."""
        z = self._apply_layer_norm(f"{prefix}last_norm", z, self.vit_config.epsilon)
        return self._apply_linear(f"{prefix}linear", torch.cat([z[:, 0], z[:, 1:].mean(1)], 1))
