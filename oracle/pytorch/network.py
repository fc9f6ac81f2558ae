"""Implements LGFFN-GHI in PyTorch from the paper's equations, importing nothing from `lgffn_jax`.

It is idiomatic PyTorch (NCHW feature maps, token sequences, standard layers), so that it is also a
fair baseline in the benchmark. `x` is the ResNet branch's features, and `z` the PVT branch's.
"""

import torch.nn.functional as F
from torch import nn

# The width, patch size, number of heads, MLP ratio and spatial reduction ratio of each stage.
STAGE_CONFIGS = [(64, 4, 1, 8, 8), (128, 2, 2, 8, 4), (256, 2, 4, 4, 2), (512, 2, 8, 4, 1)]


def flatten_feature_map(feature_map):
    """Reshapes (batch, channels, height, width) to (batch, tokens, channels)."""
    return feature_map.flatten(2).transpose(1, 2)


def unflatten_tokens(tokens, grid_shape):
    """Reshapes (batch, tokens, channels) to (batch, channels, *grid_shape)."""
    return tokens.transpose(1, 2).unflatten(2, grid_shape)


class ConvNorm(nn.Module):
    """A strided convolution and layer norm: equation 3, which is also the patch embedding."""

    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.proj = nn.Conv2d(in_channels, out_channels, stride, stride=stride)
        self.ln = nn.LayerNorm(out_channels)

    def forward(self, feature_map):
        return self.ln(flatten_feature_map(self.proj(feature_map)))


class SpatialReductionAttention(nn.Module):
    """Multi-head attention over spatially reduced keys and values: equations 1, 2 and 4."""

    def __init__(self, channels, num_heads, reduction_ratio):
        super().__init__()
        self.num_heads = num_heads
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(channels, channels) for _ in range(4))
        self.sr = ConvNorm(channels, channels, reduction_ratio) if reduction_ratio > 1 else None

    def forward(self, z, grid_shape):
        reduced_tokens = z if self.sr is None else self.sr(unflatten_tokens(z, grid_shape))
        q, k, v = (
            projected.unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for projected in (self.wq(z), self.wk(reduced_tokens), self.wv(reduced_tokens))
        )
        return self.wo(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    """A pre-norm transformer encoder layer of the PVT branch."""

    def __init__(self, channels, num_heads, mlp_ratio, reduction_ratio):
        super().__init__()
        self.ln1 = nn.LayerNorm(channels, eps=1e-6)
        self.ln2 = nn.LayerNorm(channels, eps=1e-6)
        self.sra = SpatialReductionAttention(channels, num_heads, reduction_ratio)
        self.fc1 = nn.Linear(channels, mlp_ratio * channels)
        self.fc2 = nn.Linear(mlp_ratio * channels, channels)

    def forward(self, z, grid_shape):
        z = z + self.sra(self.ln1(z), grid_shape)
        return z + self.fc2(F.gelu(self.fc1(self.ln2(z))))


class BasicBlock(nn.Module):
    """A residual block of the ResNet branch, with two 3x3 convolutions."""

    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (
            nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2)
        )
        self.bn1 = nn.BatchNorm2d(channels)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + x)


class Stem(nn.Module):
    """The ResNet stem, which downsamples by 4 with a 7x7 convolution and max pooling."""

    def __init__(self, in_channels, channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 7, 2, 3, bias=False)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x):
        return F.max_pool2d(F.relu(self.bn(self.conv(x))), 3, 2, 1)


class Transition(nn.Module):
    """The layer between ResNet stages: a 1x1 convolution, then 2x2 average pooling."""

    def __init__(self, in_channels, channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x):
        return F.avg_pool2d(self.bn2(F.relu(self.bn1(self.conv(x)))), 2)


class CrossAttention(nn.Module):
    """Residual attention from one branch's tokens to the other's: equation 5 or 6."""

    def __init__(self, channels, reduction_ratio):
        super().__init__()
        self.wk = nn.Linear(channels, channels, bias=False)
        self.wv = nn.Linear(channels, channels, bias=False)
        self.sr = ConvNorm(channels, channels, reduction_ratio)

    def forward(self, queries, context, grid_shape):
        k, v = (
            self.sr(unflatten_tokens(projection(context), grid_shape))
            for projection in (self.wk, self.wv)
        )
        # With one head the default scale is the paper's 1 / sqrt(C).
        return (
            F.scaled_dot_product_attention(queries[:, None], k[:, None], v[:, None])[:, 0] + queries
        )


class Stage(nn.Module):
    """One stage of both branches: downsampling, fusion, and two blocks in each branch."""

    def __init__(self, in_channels, channels, patch_size, num_heads, mlp_ratio, reduction_ratio):
        super().__init__()
        self.down = (
            Stem(in_channels, channels) if in_channels == 3 else Transition(in_channels, channels)
        )
        self.patches = ConvNorm(in_channels, channels, patch_size)
        self.eq5 = CrossAttention(channels, reduction_ratio)
        self.eq6 = CrossAttention(channels, reduction_ratio)
        self.res = nn.ModuleList(BasicBlock(channels) for _ in range(2))
        self.enc = nn.ModuleList(
            EncoderLayer(channels, num_heads, mlp_ratio, reduction_ratio) for _ in range(2)
        )

    def forward(self, x, z, use_fusion):
        x = self.down(x)
        z = self.patches(z)
        grid_shape = x.shape[2:]
        if use_fusion:
            x = flatten_feature_map(x)
            # Both directions read the features from before the fusion.
            x, z = (
                unflatten_tokens(self.eq5(x, z, grid_shape), grid_shape),
                self.eq6(z, x, grid_shape),
            )
        for block, layer in zip(self.res, self.enc, strict=True):
            x = block(x)
            z = layer(z, grid_shape)
        return x, unflatten_tokens(z, grid_shape)


class LGFFN(nn.Module):
    """The full network, whose logits are the sum of the two branches' logits."""

    def __init__(self, num_classes=2):
        super().__init__()
        input_widths = [3] + [stage[0] for stage in STAGE_CONFIGS[:-1]]
        self.stage = nn.ModuleList(
            Stage(in_channels, *config)
            for in_channels, config in zip(input_widths, STAGE_CONFIGS, strict=True)
        )
        self.fc_x = nn.Linear(512, num_classes)
        self.fc_z = nn.Linear(512, num_classes)
        self.ln_z = nn.LayerNorm(512, eps=1e-6)

    def compute_branch_logits(self, images, use_fusion=True):
        """Returns the logits of the ResNet branch and those of the PVT branch.

        With `use_fusion=False`, these are the logits of a standalone ResNet18 and PVT-Tiny.
        """
        x = z = images
        for stage in self.stage:
            x, z = stage(x, z, use_fusion)
        return self.fc_x(x.mean((2, 3))), self.fc_z(self.ln_z(flatten_feature_map(z)).mean(1))

    def forward(self, images):
        resnet_logits, pvt_logits = self.compute_branch_logits(images)
        return resnet_logits + pvt_logits
