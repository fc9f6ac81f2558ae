"""Defines the Vision Transformer (ViT; Dosovitskiy et al. 2021).

It has the options of DINOv2 and of the models derived from it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from einops.array_api import rearrange
from flax import nnx
from jax import Array, lax
from jaxtyping import Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import FeatureMap, LinearParams, Tokens, promote_to_float32
from lgffn_jax.models.architecture import VitConfig
from lgffn_jax.models.attention import flatten_to_tokens
from lgffn_jax.models.base import (
    Classifier,
    FeatureMaps,
    Images,
    Logits,
    global_average_pool,
    strip_branch_prefix,
)
from lgffn_jax.models.initializers import create_parameter, transformer_normal, zeros
from lgffn_jax.models.layers import Conv, Layer, LayerNorm, Linear

ClassToken = Float[Array, "batch 1 channels"]

# The parameter `a` of PyTorch's cubic kernel, without and with antialiasing.
CUBIC_COEFFICIENT = -0.75
ANTIALIAS_CUBIC_COEFFICIENT = -0.5


def resize_bicubic(
    x: Float[Array, "batch height width channels"], output_size: int, antialias: bool
) -> Float[Array, "batch output_size output_size channels"]:
    """Resizes `x` to a square of `output_size`, matching PyTorch's bicubic interpolation.

    It uses two matmuls, which every inference engine can run.
    """
    if x.shape[1:3] == (output_size, output_size):
        return x
    # XLA would fuse the transposes into the matmuls, and can't compile that for an H100.
    barrier = lax.optimization_barrier
    for _ in range(2):
        lines = x.transpose(0, 2, 3, 1)
        weights = _compute_resize_weights(x.shape[1], output_size, antialias).astype(x.dtype)
        resized = barrier(barrier(lax.collapse(lines, 0, 3)) @ weights)
        x = resized.reshape(*lines.shape[:3], output_size)
    return x.transpose(0, 2, 3, 1)


def _compute_resize_weights(
    input_size: int, output_size: int, antialias: bool
) -> Float[np.ndarray, "input_size output_size"]:
    """Returns the matrix that resizes one axis from `input_size` to `output_size` pixels."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    if antialias:  # As in Pillow, the kernel widens to downscale, and is truncated at the edges.
        offsets = (np.arange(input_size)[:, None] - centers) / max(1, input_size / output_size)
        weights = _evaluate_cubic_kernel(offsets, ANTIALIAS_CUBIC_COEFFICIENT)
        return weights / weights.sum(0)
    taps = np.arange(-2, input_size + 2)  # Taps beyond an edge replicate the edge pixel.
    tap_weights = _evaluate_cubic_kernel(taps[:, None] - centers, CUBIC_COEFFICIENT)
    return np.eye(input_size)[:, taps.clip(0, input_size - 1)] @ tap_weights


def _evaluate_cubic_kernel(offsets: np.ndarray, a: float) -> np.ndarray:
    """Evaluates the cubic convolution kernel of Keys 1981, with parameter `a`, at `offsets`."""
    t = np.abs(offsets)
    near = ((a + 2) * t - (a + 3)) * t**2 + 1
    far = a * (((t - 5) * t + 8) * t - 4)
    return np.select([t < 1, t < 2], [near, far])


def _get_class_token(tokens: Tokens) -> ClassToken:
    # Indexing would be exported to ONNX as a gather.
    return lax.slice_in_dim(tokens, 0, 1, axis=1)


class ScaledLinear(Linear):
    """A linear layer with LayerScale, applied to the weights, which are smaller than the input."""

    def __init__(self, in_features: int, out_features: int, rng: Generator) -> None:
        super().__init__(in_features, out_features, rng)
        self.gain = nnx.Param(np.ones(out_features, np.float32))

    @property
    def weights(self) -> LinearParams:
        """The (kernel, bias), multiplied by the LayerScale gain."""
        return self.kernel[...] * self.gain[...], self.bias[...] * self.gain[...]


class VitBlock(Layer):
    """A pre-norm transformer encoder block, optionally with LayerScale and a SwiGLU MLP."""

    def __init__(self, config: VitConfig, rng: Generator) -> None:
        super().__init__()
        width = config.width
        output_layer_class = ScaledLinear if config.layer_scale else Linear
        self.norm1 = LayerNorm(width, config.epsilon)
        self.norm2 = LayerNorm(width, config.epsilon)
        self.query = Linear(width, width, rng)
        self.key = Linear(width, width, rng)
        self.value = Linear(width, width, rng)
        self.out = output_layer_class(width, width, rng)
        self.expand = Linear(width, config.mlp_width, rng)
        self.gate = Linear(width, config.mlp_width, rng) if config.swiglu else None
        self.contract = output_layer_class(config.mlp_width, width, rng)
        self.num_heads = config.num_heads

    def __call__(self, tokens: Tokens) -> Tokens:
        normalized = self.norm1(tokens)
        return self.feed_forward(tokens + self._attend(normalized, normalized))

    def forward_class_token(self, tokens: Tokens) -> ClassToken:
        """Computes only the class token of the block's output, in a sixth of the FLOPs."""
        normalized = self.norm1(tokens)
        return self.feed_forward(
            _get_class_token(tokens) + self._attend(_get_class_token(normalized), normalized)
        )

    def _attend(self, targets: Array, sources: Tokens) -> Array:
        """Computes attention with queries from `targets`, and keys and values from `sources`."""
        keys = self.key(sources)
        values = self.value(sources)
        return self.out(self.ops.attention(self.query(targets), keys, values, self.num_heads))

    def feed_forward(self, tokens: Array) -> Array:
        """Applies the second half of the block: LayerNorm, MLP and the residual connection."""
        normalized = self.norm2(tokens)
        if self.gate is None:
            return tokens + self.ops.feed_forward(
                normalized, self.expand.weights, self.contract.weights
            )
        return tokens + self.contract(jax.nn.silu(self.gate(normalized)) * self.expand(normalized))

    def compute_class_token_contributions(self, tokens: Tokens) -> Tokens:
        """Returns each token's contribution to the class token's attention output.

        Their sum plus the bias of `out` equals the result of `_attend` for the class token.
        """
        normalized = self.norm1(tokens)
        query, keys, values = (
            rearrange(projected, "b n (h d) -> b n h d", h=self.num_heads)
            for projected in (
                self.query(_get_class_token(normalized)),
                self.key(normalized),
                self.value(normalized),
            )
        )
        scores = (query * keys).sum(-1, keepdims=True) / math.sqrt(keys.shape[-1])
        return (jax.nn.softmax(scores, 1) * values).reshape(tokens.shape) @ self.out.weights[0]


class Vit(Classifier):
    """A ViT classifier, whose feature map is named `global`."""

    def __init__(self, config: VitConfig, num_classes: int, rng: Generator) -> None:
        self.config = config
        width = config.width
        self.embed = Conv(
            3,
            width,
            kernel_size=config.patch_size,
            stride=config.patch_size,
            padding=0,
            kernel_init=transformer_normal,
            bias_init=zeros,
            rng=rng,
        )
        self.positions = create_parameter(
            transformer_normal, rng, config.grid_size, config.grid_size, width
        )
        # The class token and then the registers, with their position embeddings already added.
        self.prefix = create_parameter(transformer_normal, rng, 1 + config.num_registers, width)
        self.blocks = nnx.List(VitBlock(config, rng) for _ in range(config.depth))
        self.last_norm = LayerNorm(width, config.epsilon)
        pooled_width = width if config.pooling == "class" else 2 * width
        self.linear = Linear(pooled_width, num_classes, rng)

    def embed_images(self, images: Images) -> Tokens:
        """Returns the input tokens: the class token, the registers, and then the patches.

        An image size that is not a multiple of the patch size is upscaled to the next multiple.
        """
        config = self.config
        grid_size = math.ceil((config.image_size or images.shape[1]) / config.patch_size)
        patches = self.embed(resize_bicubic(images, grid_size * config.patch_size, antialias=True))
        positions = resize_bicubic(
            jnp.asarray(self.positions[...])[None], grid_size, config.antialias
        )
        learned_tokens = jnp.concatenate([self.prefix[...][None], flatten_to_tokens(positions)], 1)
        prefix_padding = [(0, 0), (1 + config.num_registers, 0), (0, 0)]
        # The residual stream stays float32, since a few of its channels reach the hundreds.
        return jnp.pad(flatten_to_tokens(patches), prefix_padding) + learned_tokens

    def get_patch_map(self, tokens: Tokens) -> Float[Array, "batch rows columns channels"]:
        """Returns the patch tokens as a square feature map."""
        patches = lax.slice_in_dim(tokens, 1 + self.config.num_registers, None, axis=1)
        return rearrange(patches, "b (h w) c -> b h w c", h=math.isqrt(patches.shape[1]))

    def replace_patch_tokens(self, tokens: Tokens, patch_map: FeatureMap) -> Tokens:
        """Returns `tokens` with the patch tokens replaced by `patch_map`."""
        prefix = lax.slice_in_dim(tokens, 0, 1 + self.config.num_registers, axis=1)
        return jnp.concatenate([prefix, flatten_to_tokens(patch_map)], 1)

    def forward_features(self, images: Images) -> FeatureMaps:
        return {"global": self.compute_pooled_features(self._forward_to_last_block(images))}

    def forward_features_with_attention(self, images: Images) -> tuple[FeatureMaps, FeatureMaps]:
        return {"global": self.compute_spatial_features(self._forward_to_last_block(images))}, {}

    def _forward_to_last_block(self, images: Images) -> Tokens:
        """Returns the input tokens of the last block."""
        tokens = self.embed_images(images)
        for block in self.blocks[:-1]:
            tokens = block(tokens)
        return tokens

    def compute_pooled_features(self, tokens: Tokens) -> Float[Array, "batch 1 1 width"]:
        """Applies the last block and the final LayerNorm to `tokens`, and pools them to a 1x1 map.

        The result is the class token, concatenated for `class_and_mean` pooling with the mean of
        the patch tokens.
        """
        if self.config.pooling == "class":
            class_token = self.blocks[-1].forward_class_token(tokens)
            return self.last_norm(promote_to_float32(class_token))[:, None]
        tokens = self.last_norm(promote_to_float32(self.blocks[-1](tokens)))
        class_token = _get_class_token(tokens)
        patch_mean = global_average_pool(self.get_patch_map(tokens))[:, None]
        return jnp.concatenate([class_token, patch_mean], -1)[:, None]

    def compute_spatial_features(self, tokens: Tokens) -> Float[Array, "batch rows columns width"]:
        """Returns a feature map for Grad-CAM, whose spatial mean is `compute_pooled_features`.

        The class token has no spatial position, so it is attributed to the patches, to first order,
        by their contributions to it in the last block's attention.
        """
        block = self.blocks[-1]
        contributions = block.compute_class_token_contributions(tokens)
        attended = (
            _get_class_token(tokens) + contributions.sum(1, keepdims=True) + block.out.weights[1]
        )
        patch_contributions: FeatureMap = self.get_patch_map(contributions)
        centered_contributions = (
            patch_contributions - patch_contributions.mean((1, 2), keepdims=True)
        ) * math.prod(patch_contributions.shape[1:3])
        class_token, attribution = jax.jvp(
            lambda token: self.last_norm(block.feed_forward(token)),
            (jnp.broadcast_to(attended[:, None], centered_contributions.shape),),
            (centered_contributions,),
        )
        if self.config.pooling == "class":
            return class_token + attribution
        return jnp.concatenate(
            [class_token + attribution, self.get_patch_map(self.last_norm(block(tokens)))], -1
        )

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.linear(global_average_pool(features["global"]))


def count_vit_blocks(model: nnx.Module) -> int:
    """Returns the number of ViT blocks in `model`, which is 0 if it has no ViT."""
    return sum(isinstance(module, VitBlock) for _, module in nnx.iter_modules(model))


def get_vit_layer_index(name: str) -> float | None:
    """Returns the ViT layer of the weight `name`: 0 for the embedding, 1 for the first block, etc.

    The final LayerNorm is at infinity. The result is None for the head, and for a weight that is
    not in a ViT.
    """
    match strip_branch_prefix(name).split("."):
        case ["embed" | "positions" | "prefix", *_]:
            return 0
        case ["blocks", block, *_] if block.isdecimal():  # ResNet50 has blocks too.
            return int(block) + 1
        case ["last_norm", *_]:
            return math.inf
    return None
