"""Defines the linear probe: a new linear head on any network's embeddings."""

import jax
import numpy as np
from flax import nnx
from jax import Array
from numpy.random import Generator

from lgffn_jax.models.base import Classifier, FeatureMaps, Images, Logits, compute_embeddings
from lgffn_jax.models.layers import Linear

DUMMY_IMAGE_SIZE = 96
"""An image size that every network accepts. The embedding dimension is independent of it."""


class LinearProbe(Classifier):
    """A linear classifier on the embeddings of `encoder`, whose heads it deletes in place."""

    def __init__(self, encoder: Classifier, num_classes: int, rng: Generator) -> None:
        for _, module in list(nnx.iter_modules(encoder)):
            if hasattr(module, "linear"):
                del module.linear
        images = jax.ShapeDtypeStruct((1, DUMMY_IMAGE_SIZE, DUMMY_IMAGE_SIZE, 3), np.float32)
        embeddings = jax.eval_shape(
            lambda x: compute_embeddings(encoder.forward_features(x)), images
        )
        self.encoder = encoder
        self.linear = Linear(embeddings.shape[1], num_classes, rng)

    def forward_features(self, images: Images) -> FeatureMaps:
        return self.encoder.forward_features(images)

    def forward_features_with_attention(self, images: Images) -> tuple[FeatureMaps, FeatureMaps]:
        return self.encoder.forward_features_with_attention(images)

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        return self.linear(compute_embeddings(features))
