"""Tests the multiple-instance learning (MIL) models against NumPy, and their invariances."""

import functools
import math

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

from lgffn_jax.data.bags import MAX_BUCKET_COUNT, BagBatch, select_bucket_sizes
from lgffn_jax.models import mil
from lgffn_jax.models.base import flatten_state
from lgffn_jax.models.mil import HIDDEN_WIDTH, MIL_MODELS
from tests.support.mil_models import build_random_mil_network

FEATURE_DIM = 11
NUM_CLASSES = 3
parametrize_mil_models = pytest.mark.parametrize("model_name", MIL_MODELS)


def make_padded_bag(tiles, bag_size, seed=0):
    """Returns a batch of one bag, with `tiles` at random indices among high-variance padding."""
    rng = np.random.default_rng(seed)
    features = rng.normal(0, 50, (bag_size, FEATURE_DIM))
    tile_indices = rng.permutation(bag_size)[: len(tiles)]
    features[tile_indices] = tiles
    mask = np.isin(np.arange(bag_size), tile_indices)
    return BagBatch(features[None].astype(np.float32), mask[None])


def compute_numpy_logits(model_name, weights, tiles):
    def apply_linear(x, layer_name):
        return x @ weights[f"{layer_name}.kernel"] + weights[f"{layer_name}.bias"]

    hidden = apply_linear((tiles - weights["mean"]) / weights["deviation"], "embed").clip(0)
    if model_name != "attention":
        return apply_linear(getattr(np, model_name)(hidden, axis=0), "linear")
    content, gate = np.split(apply_linear(hidden, "gates"), 2, 1)
    attention = softmax(np.tanh(content) * expit(gate) @ weights["score"])
    return apply_linear(attention @ hidden, "linear")


@functools.cache
def compile_network(model_name):
    """Returns a function from bags to the logits, the first logit's gradients and `MilOutputs`."""
    graph, parameters, batch_stats = nnx.split(
        build_random_mil_network(model_name, FEATURE_DIM, NUM_CLASSES), nnx.Param, ...
    )

    def run_network(bags):
        def compute_first_logit(parameters):
            return nnx.merge(graph, parameters, batch_stats)(bags)[0, 0]

        network = nnx.merge(graph, parameters, batch_stats)
        gradients = flatten_state(jax.grad(compute_first_logit)(parameters))
        return network(bags), gradients, network.forward_with_attribution(bags)

    return jax.jit(run_network)


@parametrize_mil_models
def test_logits_match_numpy_and_gradients_match_finite_differences(model_name):
    rng = np.random.default_rng(1)
    tiles = rng.normal(size=(17, FEATURE_DIM))
    network = build_random_mil_network(model_name, FEATURE_DIM, NUM_CLASSES)
    weights = {key: array.astype(float) for key, array in flatten_state(nnx.state(network)).items()}
    logits, gradients, _ = compile_network(model_name)(make_padded_bag(tiles, 24))
    assert logits[0] == pytest.approx(compute_numpy_logits(model_name, weights, tiles), abs=1e-5)
    for key, gradient in gradients.items():
        direction = rng.normal(size=gradient.shape)
        direction /= np.linalg.norm(direction)
        forward_logits, backward_logits = (
            compute_numpy_logits(
                model_name, weights | {key: weights[key] + step * direction}, tiles
            )
            for step in (1e-6, -1e-6)
        )
        central_difference = (forward_logits[0] - backward_logits[0]) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(central_difference, abs=1e-5), key


@parametrize_mil_models
@settings(max_examples=15)
@given(tile_count=st.integers(1, 24), seed=st.integers(0, 999))
def test_outputs_ignore_tile_order_and_padding_and_attribution_sums_to_logits(
    model_name, tile_count, seed
):
    rng = np.random.default_rng(seed)
    # Sampling with replacement duplicates tiles, which then tie in max pooling.
    tiles = rng.normal(size=(tile_count, FEATURE_DIM))[rng.integers(0, tile_count, tile_count)]
    small_bag = make_padded_bag(tiles, 24, seed)
    large_bag = make_padded_bag(tiles, 40, seed + 1)
    expected_logits, expected_gradients, _ = compile_network(model_name)(small_bag)
    logits, gradients, outputs = compile_network(model_name)(large_bag)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-5)
    for key in expected_gradients:
        np.testing.assert_allclose(gradients[key], expected_gradients[key], atol=1e-5)
    attention = np.asarray(outputs.attention[0])
    assert not attention[~large_bag.mask[0]].any()
    assert attention.sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(attention @ outputs.tile_logits[0], expected_logits[0], atol=1e-5)


@pytest.mark.parametrize("feature_dim", [4, 5])
def test_paired_dropout_drops_half_of_features_and_preserves_expected_value(feature_dim):
    network = build_random_mil_network("mean", feature_dim)
    tile = np.ones((1, 1, feature_dim), np.float32)
    # A large bias keeps the activations positive, so that ReLU is the identity.
    network.embed.bias.set_value(np.full(HIDDEN_WIDTH, 20, np.float32))
    keys = jax.random.split(jax.random.key(0), 200)
    embeddings = jax.jit(jax.vmap(lambda key: network.embed_tiles(tile, key)))(keys)
    unique_embeddings = np.unique(embeddings, axis=0)
    assert len(unique_embeddings) == 2 ** math.ceil(feature_dim / 2)
    np.testing.assert_allclose(unique_embeddings.mean(0), network.embed_tiles(tile), atol=1e-4)


def test_packing_retained_tiles_does_not_change_logits(monkeypatch):
    network = build_random_mil_network("attention", FEATURE_DIM)
    bag = make_padded_bag(np.random.default_rng(0).normal(size=(1024, FEATURE_DIM)), 1024)
    packed_features, _ = mil._pack_retained_tiles(bag.features, bag.mask)
    assert packed_features.shape[1] < 1024
    packed_logits = jax.jit(lambda key: network(bag, key))(jax.random.key(0))
    monkeypatch.setattr(mil, "_pack_retained_tiles", lambda features, mask: (features, mask))
    unpacked_logits = jax.jit(lambda key: network(bag, key))(jax.random.key(0))
    np.testing.assert_allclose(packed_logits, unpacked_logits, atol=1e-5)


def test_tile_dropout_never_empties_single_tile_bag():
    network = build_random_mil_network("mean", FEATURE_DIM)
    bag = make_padded_bag(np.ones((1, FEATURE_DIM)), 8)
    keys = jax.random.split(jax.random.key(0), 40)
    assert np.isfinite(jax.jit(jax.vmap(lambda key: network(bag, key)))(keys)).all()


@given(st.lists(st.integers(1, 300_000), min_size=1, max_size=60))
def test_bucket_count_is_bounded_and_every_bag_fits_a_bucket(tile_counts):
    bucket_sizes = select_bucket_sizes(np.array(tile_counts))
    assert len(bucket_sizes) <= MAX_BUCKET_COUNT
    assert (bucket_sizes[np.searchsorted(bucket_sizes, tile_counts)] >= tile_counts).all()


def test_outlier_bag_does_not_inflate_padding_of_other_bags():
    tile_counts = np.r_[np.random.default_rng(0).integers(2_000, 20_000, 200), 200_000]
    bucket_sizes = select_bucket_sizes(tile_counts)
    padded_counts = bucket_sizes[np.searchsorted(bucket_sizes, tile_counts)]
    assert padded_counts.sum() < 1.25 * tile_counts.sum()
