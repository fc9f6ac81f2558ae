"""Implements test-time augmentation (TTA): averages outputs over flipped and rotated views."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jaxtyping import UInt8

from lgffn_jax.models.base import Classifier, Embeddings, Logits, compute_embeddings
from lgffn_jax.models.dihedral import DIHEDRAL_GENERATORS


def _get_view_generators(view_count: int) -> Sequence[Callable[[Array], Array]]:
    """Returns the log2(`view_count`) transforms that generate the views. Each doubles them."""
    return DIHEDRAL_GENERATORS[: view_count.bit_length() - 1]


def expand_tta_views(images: Array, view_count: int) -> Array:
    """Replaces each image in the batch with its `view_count` TTA views.

    An image's views are contiguous, so that they stay on the device that holds the image.
    """
    if view_count == 1:
        return images
    grouped = jnp.expand_dims(images, 1)
    for transform in _get_view_generators(view_count):
        grouped = jnp.concatenate([grouped, transform(grouped)], 1)
    return grouped.reshape(-1, *images.shape[1:])


def _group_views_by_image(x: Array, view_count: int) -> Array:
    """Reshapes (images * views, ...) to (images, views, ...)."""
    return x.reshape(-1, view_count, *x.shape[1:])


def average_tta_views(x: Array, view_count: int) -> Array:
    """Averages `x` over each image's views.

    With all 8 views, the result is invariant to flips and 90° rotations of the image.
    """
    return x if view_count == 1 else _group_views_by_image(x, view_count).mean(1)


def average_aligned_maps(maps: Array, view_count: int) -> Array:
    """Averages the views' spatial maps, after restoring each to the image's orientation."""
    grouped = _group_views_by_image(maps, view_count)
    for transform in reversed(_get_view_generators(view_count)):
        untransformed, transformed = jnp.split(grouped, 2, 1)
        grouped = (untransformed + transform(transformed)) / 2  # Each transform is its own inverse.
    return grouped[:, 0]


def compute_tta_outputs(
    network: Classifier, pixels: UInt8[Array, "batch image_size image_size 3"], view_count: int
) -> tuple[Logits, Embeddings]:
    """Computes logits and embeddings, averaged over the views. Every engine runs this function."""
    features = network.forward_features(network.preprocessing(expand_tta_views(pixels, view_count)))
    logits = network.forward_head(features)
    return (
        average_tta_views(logits, view_count),
        average_tta_views(compute_embeddings(features), view_count),
    )
