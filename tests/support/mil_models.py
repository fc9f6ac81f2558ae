"""Builds multiple-instance learning (MIL) models with random weights, so tests needn't train."""

import shutil

import numpy as np
from flax import nnx

from lgffn_jax.artifacts.metadata import ENCODER_DIRECTORY_NAME, ModelMetadata, save_training_hashes
from lgffn_jax.artifacts.serialization import save_weights
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.mil import GATE_WIDTH, MIL_MODELS
from lgffn_jax.system.serialization import serialize_dataclass


def build_random_mil_network(name, feature_dim, num_classes=2, seed=0):
    """Builds the network `MIL_MODELS[name]` with random weights and feature statistics."""
    rng = np.random.default_rng(seed)
    network = MIL_MODELS[name](feature_dim, num_classes, rng)
    network.set_feature_statistics(
        mean=rng.normal(0, 0.3, feature_dim), std=rng.uniform(0.5, 2, feature_dim)
    )
    if name == "attention":
        network.score.set_value(rng.normal(0, 1, GATE_WIDTH).astype(np.float32))
    return network


def write_mil_model(
    directory, feature_spec, encoder=None, classes=("normal", "tumour"), name="attention"
):
    """Writes a random MIL model for features that match `feature_spec`, and returns `directory`.

    `encoder` is the directory of the model that extracts those features, and is copied in.
    """
    network = build_random_mil_network(name, feature_spec.feature_dim, len(classes))
    tile_pixels = feature_spec.tile_pixels or 0
    save_weights(directory, nnx.state(network))
    save_training_hashes(directory, {})
    ModelMetadata(
        architecture=Architecture(name),
        classes=classes,
        image_size=tile_pixels,
        patch_size=(tile_pixels, tile_pixels),
        patch_microns=feature_spec.tile_microns,
        parameter_count=0,
        training={"data": {}},
        feature_spec=serialize_dataclass(feature_spec),
    ).save(directory)
    if encoder:
        shutil.copytree(encoder, directory / ENCODER_DIRECTORY_NAME)
    return directory
