"""Applies random, label-preserving augmentation on the device, inside the training step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from lgffn_jax.imaging.stain_normalization import DAB_VECTOR, EOSIN_VECTOR, HEMATOXYLIN_VECTOR
from lgffn_jax.models.dihedral import flip_vertically, rotate_180, transpose_image

RgbImages = Float[Array, "batch size size 3"]
"""Square RGB images with values from 0 to 255."""

STAIN_MATRIX = np.array([HEMATOXYLIN_VECTOR, EOSIN_VECTOR, DAB_VECTOR], np.float32)
STAIN_SHIFT_RATIO = 0.2
"""The largest shift of a stain's concentration, as a fraction of `augment.stain`."""
BLUR_KERNEL_SIZE = 5


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment` section of a config. Calling it augments a batch of images."""

    flips: bool = False
    stain: float = 0.0
    colour: float = 0.0
    blur: float = 0.0

    def __call__(self, key: Array, pixels: UInt8[Array, "batch size size 3"]) -> Array:
        """Returns the augmented images in float32, or `pixels` itself if augmentation is off."""
        if self == Augmentation():
            return pixels
        dihedral_key, *jitter_keys = jax.random.split(key, 4)
        if self.flips:
            pixels = apply_random_dihedral(dihedral_key, pixels)
        images = pixels.astype(jnp.float32)
        jitters = (
            (jitter_stains, self.stain),
            (jitter_color, self.colour),
            (jitter_sharpness, self.blur),
        )
        for jitter_key, (apply_jitter, strength) in zip(jitter_keys, jitters, strict=True):
            if strength:
                images = apply_jitter(jitter_key, images, strength).clip(0, 255)
        return images


def _sample_symmetric_uniform(key: Array, bound: float, shape: tuple[int, ...]) -> Array:
    """Samples uniformly from [-bound, bound)."""
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def apply_random_dihedral(key: Array, images: Array) -> Array:
    """Flips and rotates each image at random.

    Three Bernoulli draws make each of the eight symmetries of a square equally likely.
    """
    vertical, horizontal, diagonal = jax.random.bernoulli(key, shape=(3, len(images), 1, 1, 1))
    # A horizontal flip equals a vertical flip followed by a rotation by 180 degrees.
    for transform, is_applied in (
        (flip_vertically, vertical ^ horizontal),
        (rotate_180, horizontal),
        (transpose_image, diagonal),
    ):
        images = jnp.where(is_applied, transform(images), images)
    return images


def jitter_stains(key: Array, images: RgbImages, strength: float) -> RgbImages:
    """Scales and shifts the concentration of each stain at random (Tellez et al. 2018).

    This simulates the variation between laboratories.
    """
    scales, shifts = _sample_symmetric_uniform(key, strength, (2, len(images), 3))
    mixing_matrices = np.linalg.inv(STAIN_MATRIX) @ ((1 + scales)[..., None] * STAIN_MATRIX)
    offsets = STAIN_SHIFT_RATIO * shifts @ STAIN_MATRIX
    optical_density = -jnp.log((images + 1) / 256)
    scaled_density = sum(
        optical_density[..., channel, None] * mixing_matrices[:, None, None, channel]
        for channel in range(3)
    )
    return 256 * jnp.exp(-scaled_density - offsets[:, None, None]) - 1


def jitter_color(key: Array, images: RgbImages, strength: float) -> RgbImages:
    """Changes contrast and brightness by up to `strength`, and saturation by up to twice that.

    This simulates the variation between scanners.
    """
    saturation, contrast, brightness = _sample_symmetric_uniform(
        key, strength, (3, len(images), 1, 1, 1)
    )
    gray = (images[..., :1] + images[..., 1:2] + images[..., 2:]) / 3
    images = images + 2 * saturation * (images - gray)
    return (images + contrast * (images - gray.mean((1, 2), keepdims=True))) * (1 + brightness)


def jitter_sharpness(key: Array, images: RgbImages, strength: float) -> RgbImages:
    """Blurs or sharpens each image, by moving it toward or away from its 5 x 5 box blur."""
    image_size = images.shape[1]
    radius = BLUR_KERNEL_SIZE // 2
    offsets = range(BLUR_KERNEL_SIZE)
    padded = jnp.pad(images, [(0, 0), (radius, radius), (radius, radius), (0, 0)], "edge")
    vertical_sums = jax.lax.optimization_barrier(
        sum(padded[:, offset : offset + image_size] for offset in offsets)
    )
    window_sums = sum(
        jnp.asarray(vertical_sums)[:, :, offset : offset + image_size] for offset in offsets
    )
    blurred = window_sums / BLUR_KERNEL_SIZE**2
    blur_weights = _sample_symmetric_uniform(key, strength, (len(images), 1, 1, 1))
    return images + blur_weights * (blurred - images)
