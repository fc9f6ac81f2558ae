"""Defines the multiple-instance learning (MIL) models, which map tile features to slide logits.

One hidden layer embeds each tile, the embeddings are pooled with weights that sum to 1, and the
last layer is linear. A slide's logits are therefore exactly a weighted sum of its tiles' logits.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float
from numpy.random import Generator

from lgffn_jax.compute.ops.reference import promote_to_float32
from lgffn_jax.models.architecture import Preprocessing
from lgffn_jax.models.base import Classifier, Embeddings, FeatureMaps, Logits
from lgffn_jax.models.initializers import create_parameter, pytorch_uniform
from lgffn_jax.models.layers import create_pytorch_linear

HIDDEN_WIDTH = 128
GATE_WIDTH = 64
TILE_KEEP_PROBABILITY = 0.75
"""The probability of keeping a tile in a training step. Dropping tiles stops the model from
memorizing a slide by a few atypical ones."""
PACKING_MARGIN_STDS = 6
"""The spare capacity of a packed bag, in standard deviations of the number of retained tiles."""
PACKING_MULTIPLE = 128
"""The multiple that the capacity of a packed bag is rounded up to."""

TileEmbeddings = Float[Array, "batch tiles hidden"]
TileMask = Bool[Array, "batch tiles"]
PoolingWeights = Float[Array, "batch tiles #hidden"]
"""Weights that sum to 1 over the tiles, and are 0 on padding."""


class MilOutputs(NamedTuple):
    """The slide-level outputs of a MIL model, and their attribution to the tiles."""

    logits: Logits
    embeddings: Embeddings
    attention: Float[Array, "batch tiles"]
    tile_logits: Float[Array, "batch tiles classes"]
    """The logits of each tile, whose sum weighted by `attention` is `logits`."""


def _compute_weighted_sum(weights: PoolingWeights, tiles: TileEmbeddings) -> Embeddings:
    """Pools `tiles` by `weights`, as a matmul if possible: on a CPU that is many times faster."""
    if weights.shape[-1] > 1:
        return (weights * tiles).sum(1)
    return jnp.einsum("bt,bth->bh", weights[..., 0], tiles)


def _apply_paired_dropout(
    key: Array, features: Array, mean: Array, scale: Array, kernel: Array
) -> tuple[Array, Array, Array, Array]:
    """Applies dropout that keeps one of each pair of features, which halves the largest matmuls.

    All tiles drop the same features, since pooling would average out independent masks.

    Returns:
        `features`, `mean`, `scale` and `kernel` for the retained features, with `scale` increased
        to preserve the expected value.
    """
    in_features = len(mean)
    pair_count = math.ceil(in_features / 2)
    keep_first = jax.random.bernoulli(jax.random.fold_in(key, 0), shape=(pair_count,))
    # If `in_features` is odd, the middle feature is in two pairs, so it is not scaled by 2.
    scale = scale * np.where(np.arange(in_features) == (in_features - 1) / 2, 1, 2)
    features, mean, scale = (
        jnp.where(keep_first, array[..., :pair_count], array[..., -pair_count:])
        for array in (features, mean, scale)
    )
    return (
        features,
        mean,
        scale,
        jnp.where(keep_first[:, None], kernel[:pair_count], kernel[-pair_count:]),
    )


def _pack_retained_tiles(features: Array, keep_mask: TileMask) -> tuple[Array, TileMask]:
    """Gathers the tiles in `keep_mask` into a shorter bag, and returns its features and mask.

    The bag's capacity is static, so it has a margin above the expected number of retained tiles.
    The inputs are returned unchanged if it would not be shorter.
    """
    tile_count = keep_mask.shape[1]
    expected_count = TILE_KEEP_PROBABILITY * tile_count
    count_std = math.sqrt(TILE_KEEP_PROBABILITY * (1 - TILE_KEEP_PROBABILITY) * tile_count)
    min_capacity = expected_count + PACKING_MARGIN_STDS * count_std
    capacity = math.ceil(min_capacity / PACKING_MULTIPLE) * PACKING_MULTIPLE
    if capacity >= tile_count:
        return features, keep_mask
    tile_indices = jax.vmap(lambda bag_mask: jnp.flatnonzero(bag_mask, size=capacity))(keep_mask)
    gather_tiles = jax.vmap(lambda bag, indices: bag.at[indices].get(mode="promise_in_bounds"))
    packed_features = gather_tiles(features, tile_indices)
    return packed_features, jnp.arange(capacity) < keep_mask.sum(1, keepdims=True)


class IdentityPreprocessing(Preprocessing):
    """The preprocessing of a MIL model: none, since the encoder has processed the pixels."""

    def __call__(self, bags: Any, dtype: Any = None) -> Any:
        return bags


class MilClassifier(Classifier):
    """The base class of the MIL models. Subclasses define `compute_pooling_weights`.

    Its input is a `BagBatch`: features of shape (batch, tiles, in_features), and a mask that is
    false for padding.
    """

    preprocessing = IdentityPreprocessing(mean=(0, 0, 0), std=(1, 1, 1), size_multiple=1)

    def __init__(self, in_features: int, num_classes: int, rng: Generator) -> None:
        self.mean = nnx.BatchStat(np.zeros(in_features, np.float32))
        self.deviation = nnx.BatchStat(np.ones(in_features, np.float32))
        self.embed = create_pytorch_linear(in_features, HIDDEN_WIDTH, rng)
        self.linear = create_pytorch_linear(HIDDEN_WIDTH, num_classes, rng)

    def set_feature_statistics(self, mean: np.ndarray, std: np.ndarray) -> None:
        """Sets the per-feature `mean` and `std` that standardize the input."""
        self.mean.set_value(mean.astype(np.float32))
        self.deviation.set_value(std.astype(np.float32))

    def compute_pooling_weights(self, tiles: TileEmbeddings, mask: TileMask) -> PoolingWeights:
        """Returns the pooling weight of each tile, which is 0 where `mask` is false."""
        raise NotImplementedError

    def embed_tiles(self, features: Array, dropout_key: Array | None = None) -> TileEmbeddings:
        """Standardizes `features` and applies the hidden layer, with dropout if given a key."""
        kernel, bias = self.embed.weights
        mean = self.mean[...]
        scale = 1 / self.deviation[...]
        if dropout_key is not None:
            features, mean, scale, kernel = _apply_paired_dropout(
                dropout_key, features, mean, scale, kernel
            )
        standardized = (promote_to_float32(features) - mean) * scale
        return jax.nn.relu(promote_to_float32(self.embed.ops.affine(standardized, kernel, bias)))

    def forward_features(self, bags: Any) -> FeatureMaps:
        """Returns the fields of `bags`, since the frozen encoder has already computed features."""
        return bags._asdict()

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        """Computes the slide logits. With `dropout_key`, it drops random tiles and features."""
        tile_features = features["features"]
        mask = features["mask"]
        if dropout_key is not None:
            key = jax.random.fold_in(dropout_key, 1)
            keep_mask = mask & jax.random.bernoulli(key, TILE_KEEP_PROBABILITY, mask.shape)
            # A bag that would lose every tile keeps them all.
            keep_mask = jnp.where(keep_mask.any(1, keepdims=True), keep_mask, mask)
            tile_features, mask = _pack_retained_tiles(tile_features, keep_mask)
        tiles = self.embed_tiles(tile_features, dropout_key)
        return self.linear(_compute_weighted_sum(self.compute_pooling_weights(tiles, mask), tiles))

    def forward_with_attribution(self, bags: Any) -> MilOutputs:
        """Returns the slide logits and embeddings, and each tile's attention weight and logits."""
        tiles = self.embed_tiles(bags.features)
        weights = self.compute_pooling_weights(tiles, bags.mask)
        embeddings = _compute_weighted_sum(weights, tiles)
        attention = weights.mean(-1, keepdims=True)
        # With per-unit weights (max pooling), a tile's logits use only the units it contributes to.
        reweighted_tiles = tiles * jnp.where(attention > 0, weights / attention, 1)
        return MilOutputs(
            logits=self.linear(embeddings),
            embeddings=embeddings,
            attention=attention[..., 0],
            tile_logits=self.linear(reweighted_tiles),
        )


class GatedAttentionMil(MilClassifier):
    """Gated attention pooling: equation 9 of Ilse, Tomczak and Welling 2018, arXiv:1802.04712."""

    def __init__(self, in_features: int, num_classes: int, rng: Generator) -> None:
        super().__init__(in_features, num_classes, rng)
        # The matrices V and U, concatenated.
        self.gates = create_pytorch_linear(HIDDEN_WIDTH, 2 * GATE_WIDTH, rng)
        # The vector w, at half of PyTorch's default scale: starting near mean pooling suits small
        # cohorts.
        self.score = create_parameter(pytorch_uniform(4 * GATE_WIDTH), rng, GATE_WIDTH)

    def compute_pooling_weights(self, tiles: TileEmbeddings, mask: TileMask) -> PoolingWeights:
        content, gate = jnp.split(promote_to_float32(self.gates(tiles)), 2, -1)
        scores = (jnp.tanh(content) * jax.nn.sigmoid(gate)) @ self.score[...]
        return jax.nn.softmax(scores, where=mask)[..., None]


class MeanPoolingMil(MilClassifier):
    """Mean pooling: all tiles have equal weight."""

    def compute_pooling_weights(self, tiles: TileEmbeddings, mask: TileMask) -> PoolingWeights:
        return (mask / mask.sum(1, keepdims=True))[..., None]


class MaxPoolingMil(MilClassifier):
    """Max pooling of each hidden unit. Tiles that tie split that unit's weight equally."""

    def compute_pooling_weights(self, tiles: TileEmbeddings, mask: TileMask) -> PoolingWeights:
        candidates = jnp.where(mask[..., None], tiles, -jnp.inf)
        is_max = candidates == candidates.max(1, keepdims=True)
        return is_max / is_max.sum(1, keepdims=True)


MIL_MODELS = {"attention": GatedAttentionMil, "mean": MeanPoolingMil, "max": MaxPoolingMil}
