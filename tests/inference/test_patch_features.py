"""Tests the cache of patch embeddings that a linear probe is trained on."""

import numpy as np
import pytest
import safetensors.numpy

import lgffn_jax
from lgffn_jax.imaging.decoding import compute_pixel_hash
from lgffn_jax.inference.patch_features import PatchFeatureCache
from lgffn_jax.system.atomic_io import write_bytes
from lgffn_jax.system.cache import get_cache_directory
from lgffn_jax.system.serialization import compute_digest
from tests.support.images import make_patch


@pytest.fixture(scope="module")
def encoder(request):
    """A stored model whose embeddings depend on the orientation of a patch."""
    return lgffn_jax.load(request.config.rootpath / "tests/stored/format_3/probe", "float32")


def test_rotated_and_flipped_copies_get_their_own_features(tmp_path, encoder):
    patch = make_patch()
    patches = [patch, np.rot90(patch), patch[:, ::-1], patch]
    expected = encoder.embed(patches)
    assert not np.allclose(expected[0], expected[1], atol=1e-4)
    for _ in range(2):  # The second cache reads the files that the first one wrote.
        cache = PatchFeatureCache(encoder, str(tmp_path), "float32")
        np.testing.assert_allclose(cache.get_or_compute_features(patches), expected, atol=1e-5)


def test_entries_with_orientation_invariant_keys_are_not_reused(tmp_path, encoder):
    patch = make_patch()
    rotations = [np.rot90(patch, quarter_turns) for quarter_turns in range(4)]
    patches = [*rotations, *(rotation[:, ::-1] for rotation in rotations)]
    expected = encoder.embed(patches)
    tensors = {"hashes": np.array([compute_pixel_hash(patch)]), "features": expected[:1] + 1}
    legacy_directory = get_cache_directory("features") / compute_digest([str(tmp_path), "float32"])
    write_bytes(legacy_directory / "0123", safetensors.numpy.save(tensors))
    cache = PatchFeatureCache(encoder, str(tmp_path), "float32")
    np.testing.assert_allclose(cache.get_or_compute_features(patches), expected, atol=1e-5)
