"""Defines LGFFN-GHI: a local and a global branch in parallel, fused at each stage (section 3.3).

The local branch is a ResNet18. The global branch is a PVT or a ViT.
"""

import math

import numpy as np
from flax import nnx
from jax import Array
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import Tokens
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture, VitConfig
from lgffn_jax.models.base import Classifier, FeatureMaps, Images, Logits
from lgffn_jax.models.encoders.vit import Vit
from lgffn_jax.models.fusion import FeatureFuseBlock, stack_attention_maps
from lgffn_jax.models.pvt import PVT_V2_B1_CONFIG, REDUCTION_RATIOS, Pvt, PvtConfig, build_pvt_tiny
from lgffn_jax.models.resnet import ResNet18


class Lgffn(Classifier):
    """A ResNet18 and a PVT with a Feature Fuse Block per stage. The branches' logits are summed."""

    def __init__(
        self, resnet: ResNet18, pvt: Pvt, fusion: str, rng: Generator, gated: bool = False
    ) -> None:
        self.resnet = resnet
        self.pvt = pvt
        self.fuse_blocks = nnx.List(
            FeatureFuseBlock((local_dim, global_dim), (ratio, ratio), fusion, gated, rng)
            for local_dim, global_dim, ratio in zip(
                resnet.widths, pvt.widths, REDUCTION_RATIOS, strict=False
            )
        )

    def forward_features(self, images: Images) -> FeatureMaps:
        return self._forward_stages(images)[0]

    def forward_features_with_attention(self, images: Images) -> tuple[FeatureMaps, FeatureMaps]:
        features, fusion_inputs = self._forward_stages(images)
        return features, stack_attention_maps(self.fuse_blocks, fusion_inputs)

    def _forward_stages(self, images: Images) -> tuple[FeatureMaps, list[tuple[Array, Array]]]:
        """Returns the final feature maps, and the (local, global) inputs of each fuse block."""
        local_map = global_map = images
        fusion_inputs = []
        for resnet_stage, pvt_stage, fuse_block in zip(
            self.resnet.stages, self.pvt.stages, self.fuse_blocks, strict=True
        ):
            fusion_inputs.append((resnet_stage.downsample(local_map), pvt_stage.embed(global_map)))
            local_map, global_map = fuse_block(*fusion_inputs[-1])
            local_map = resnet_stage.blocks(local_map)
            global_map = pvt_stage.encoders(global_map)
        return {"local": local_map, "global": self.pvt.apply_final_norm(global_map)}, fusion_inputs

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.resnet.forward_head(features) + self.pvt.forward_head(features)


def build_lgffn(architecture: Architecture, num_classes: int, rng: Generator) -> Lgffn:
    """Builds the paper's network."""
    resnet = ResNet18(architecture, num_classes, rng)
    return Lgffn(resnet, build_pvt_tiny(architecture, num_classes, rng), architecture.fusion, rng)


def build_lgffn_stock(architecture: Architecture, num_classes: int, rng: Generator) -> Lgffn:
    """Builds an LGFFN from the standard ResNet18 and PVTv2-B1, so both load pretrained weights."""
    resnet = ResNet18(architecture, num_classes, rng, stock=True)
    return Lgffn(
        resnet, Pvt(PVT_V2_B1_CONFIG, num_classes, rng), architecture.fusion, rng, gated=True
    )


def build_lgffn_slim(architecture: Architecture, num_classes: int, rng: Generator) -> Lgffn:
    """Builds an LGFFN from the standard ResNet18 and a PVT small enough to train on few patches."""
    resnet = ResNet18(architecture, num_classes, rng, stock=True)
    # Half of each width, rounded up to a multiple of 8 since a stage has up to 8 heads.
    pvt_widths = tuple(8 * math.ceil(width / 16) for width in architecture.widths)
    pvt = Pvt(PvtConfig(pvt_widths, blocks_per_stage=1), num_classes, rng)
    return Lgffn(resnet, pvt, architecture.fusion, rng, gated=True)


class LgffnVit(Classifier):
    """The paper's bidirectional fusion, between a pretrained ResNet18 and a pretrained ViT.

    The ViT's blocks are divided into as many stages as the ResNet has.
    """

    def __init__(self, architecture: Architecture, num_classes: int, rng: Generator) -> None:
        vit_config = architecture.vit or VitConfig()
        self.resnet = ResNet18(architecture, num_classes, rng, stock=True)
        self.vit = Vit(vit_config, num_classes, rng)
        # A ViT's feature map is small at every stage, so its keys need no spatial reduction.
        self.fuse_blocks = nnx.List(
            FeatureFuseBlock(
                (width, vit_config.width), (ratio, 1), architecture.fusion, gated=True, rng=rng
            )
            for width, ratio in zip(architecture.widths, REDUCTION_RATIOS, strict=False)
        )

    def forward_features(self, images: Images) -> FeatureMaps:
        local_map, tokens, _ = self._forward_stages(images)
        return {"local": local_map, "global": self.vit.compute_pooled_features(tokens)}

    def forward_features_with_attention(self, images: Images) -> tuple[FeatureMaps, FeatureMaps]:
        local_map, tokens, fusion_inputs = self._forward_stages(images)
        features = {"local": local_map, "global": self.vit.compute_spatial_features(tokens)}
        return features, stack_attention_maps(self.fuse_blocks, fusion_inputs)

    def _forward_stages(self, images: Images) -> tuple[Array, Tokens, list[tuple[Array, Array]]]:
        """Runs both branches, except for the ViT's last block.

        Returns:
            The ResNet's final feature map, the input tokens of the ViT's last block, and the
            (local, global) inputs of each fuse block.
        """
        vit = self.vit
        stage_count = len(self.fuse_blocks)
        depth = len(vit.blocks)
        fusion_inputs = []
        local_map = images
        tokens = vit.embed_images(self._renormalize_for_vit(images))
        for stage_index, (resnet_stage, fuse_block) in enumerate(
            zip(self.resnet.stages, self.fuse_blocks, strict=True)
        ):
            fusion_inputs.append((resnet_stage.downsample(local_map), vit.get_patch_map(tokens)))
            local_map, patch_map = fuse_block(*fusion_inputs[-1])
            local_map = resnet_stage.blocks(local_map)
            tokens = vit.replace_patch_tokens(tokens, patch_map)
            start = stage_index * depth // stage_count
            stop = (stage_index + 1) * depth // stage_count
            for block in vit.blocks[:-1][start:stop]:
                tokens = block(tokens)
        return local_map, tokens, fusion_inputs

    def _renormalize_for_vit(self, images: Images) -> Images:
        """Converts `images` from the ResNet's ImageNet normalization to the ViT's."""
        mean, std = np.array([self.vit.config.mean, self.vit.config.std])
        scale = IMAGENET_PREPROCESSING.std / std
        shift = (IMAGENET_PREPROCESSING.mean - mean) / std
        return images * scale.astype(images.dtype) + shift.astype(images.dtype)

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        """Averages the logits of the two branches."""
        local_logits, global_logits = self.forward_training_heads(features)
        return (local_logits + global_logits) / 2

    def forward_training_heads(
        self, features: FeatureMaps, dropout_key: Array | None = None
    ) -> tuple[Logits, ...]:
        """Returns the logits of each branch.

        Each has a separate loss, so that neither branch relies on the one that converges first.
        """
        return self.resnet.forward_head(features), self.vit.forward_head(features)
