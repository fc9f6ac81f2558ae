"""Implements 3x3 convolution by Winograd's minimal filtering.

The algorithm is from Lavin and Gray 2016, arXiv:1509.09308.

An m x m tile of outputs is A^T [(G w G^T) * (B^T x B)] A, which takes (m + 2)^2 multiplications per
pair of channels instead of 9 m^2. A feature map is transformed one spatial axis at a time, each in
one fused pass.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops.array_api import rearrange
from jax import Array, lax
from jaxtyping import Float

from lgffn_jax.compute.ops.cpu_matmul import force_row_major
from lgffn_jax.compute.ops.cpu_reductions import shift_along_axis
from lgffn_jax.compute.ops.reference import FeatureMap

# Small numbers and their reciprocals keep the rounding error low. Infinity is the last point.
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5, 0.5)
TILE_SIZES = (3, 4, 5)


class WinogradTransforms(NamedTuple):
    """The matrices that transform the input (B^T), the kernel (G) and the output (A^T)."""

    image: Float[np.ndarray, "points points"]
    kernel: Float[np.ndarray, "points*points 9"]
    """The Kronecker product of G with itself, which transforms both spatial axes at once."""
    output: Float[np.ndarray, "tile points"]


TransformedTiles = Float[Array, "points*points tiles channels"]


@functools.cache
def compute_transforms(tile_size: int, dtype: np.dtype) -> WinogradTransforms:
    """Derives B^T, G and A^T from Toom-Cook polynomial evaluation and interpolation."""

    def build_evaluation_matrix(coefficient_count: int) -> np.ndarray:
        """Builds the Vandermonde matrix of the interpolation points, with infinity last."""
        finite_rows = np.vander(
            INTERPOLATION_POINTS[: tile_size + 1], coefficient_count, increasing=True
        )
        return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])

    image = np.linalg.inv(build_evaluation_matrix(tile_size + 2)).T
    kernel = build_evaluation_matrix(3)
    output = build_evaluation_matrix(tile_size).T
    return WinogradTransforms(
        *(matrix.astype(dtype) for matrix in (image, np.kron(kernel, kernel), output))
    )


def select_tile_size(height: int, width: int) -> int:
    """Returns the tile size that needs the fewest multiplications, including those of padding."""
    return min(
        TILE_SIZES,
        key=lambda size: math.ceil(height / size) * math.ceil(width / size) * (size + 2) ** 2,
    )


@jax.custom_vjp
def convolve(
    x: FeatureMap, kernel: Float[Array, "3 3 channels out_channels"]
) -> Float[Array, "batch height width out_channels"]:
    """Applies a 3x3 convolution with stride 1 and zero padding 1."""
    return _convolve_forward(x, kernel)[0]


def _convolve_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    """Returns the output of `convolve`, and the residuals for its backward pass."""
    tile_size = select_tile_size(*x.shape[1:3])
    transforms = compute_transforms(tile_size, x.dtype)
    transformed_tiles = _transform_tiles(transforms.image, x, tile_size)
    transformed_kernel = _multiply_first_axis(
        transforms.kernel, rearrange(kernel, "i j c o -> (i j) c o")
    )
    products = transformed_tiles @ transformed_kernel
    y = _assemble_feature_map(transforms.output, products, x.shape, tile_size)
    return y, (transformed_tiles, transformed_kernel)


def _convolve_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Returns the gradients of `convolve` with respect to `x` and `kernel`."""
    transformed_tiles, transformed_kernel = residuals
    tile_size = select_tile_size(*gradient.shape[1:3])
    transforms = compute_transforms(tile_size, gradient.dtype)
    d_products = _transform_tiles(transforms.output.T, gradient, tile_size)
    d_kernel = _multiply_first_axis(
        transforms.kernel.T, force_row_major(transformed_tiles.mT) @ d_products
    )
    d_x = _assemble_feature_map(
        transforms.image.T, d_products @ transformed_kernel.mT, gradient.shape, tile_size
    )
    return d_x, rearrange(d_kernel, "(i j) c o -> i j c o", i=3)


convolve.defvjp(_convolve_forward, _convolve_backward)


def _multiply_first_axis(
    matrix: np.ndarray, x: Float[Array, "points rows columns"]
) -> Float[Array, "new_points rows columns"]:
    """Multiplies `matrix` by `x` along the first axis of `x`."""
    return (matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def _combine_linearly(matrix: np.ndarray, arrays: Sequence[Array], axis: int) -> Array:
    """Multiplies `matrix` by the stack of `arrays` in one pass. Its rows become a new `axis`."""
    column_shape = [-1, *[1] * (arrays[0].ndim - axis)]
    terms = (
        column.reshape(column_shape) * jnp.expand_dims(array, axis)
        for column, array in zip(matrix.T, arrays, strict=True)
    )
    return lax.optimization_barrier(force_row_major(functools.reduce(jnp.add, terms)))


def _transform_tiles(matrix: np.ndarray, x: FeatureMap, tile_size: int) -> TransformedTiles:
    """Splits `x` into tiles, and transforms both spatial axes of each tile by `matrix`.

    Each tile includes a border of one pixel if `matrix` has `tile_size + 2` columns.
    """
    point_count, window_size = matrix.shape
    border = (window_size - tile_size) // 2
    pad_widths = [(border, border + -length % tile_size) for length in x.shape[1:3]]
    x = lax.optimization_barrier(jnp.pad(x, [(0, 0), *pad_widths, (0, 0)]))

    def slice_taps(x: Array, axis: int) -> list[Array]:
        """Returns one slice per window offset on `axis`, with that pixel of every tile."""
        last_start = x.shape[axis] - window_size
        return [
            lax.slice_in_dim(x, start, start + last_start + 1, tile_size, axis)
            for start in range(window_size)
        ]

    rows = _combine_linearly(matrix, slice_taps(x, axis=1), axis=2)
    columns = [rearrange(tap, "b p i q c -> i b p q c") for tap in slice_taps(rows, axis=3)]
    return _combine_linearly(matrix, columns, axis=1).reshape(point_count**2, -1, x.shape[-1])


def _assemble_feature_map(
    matrix: np.ndarray, x: TransformedTiles, output_shape: tuple[int, ...], tile_size: int
) -> FeatureMap:
    """Transforms the tiles by `matrix`, and assembles them into a feature map of `output_shape`.

    This is the adjoint of `_transform_tiles`: a tile's border is added to the neighboring tile that
    it overlaps.
    """
    batch_size, height, width, _ = output_shape
    window_size, point_count = matrix.shape

    def merge_tiles(x: Array, point_axis: int, tile_axis: int) -> Array:
        """Transforms `point_axis` to pixels, and merges it with `tile_axis`."""
        point_slices = list(jnp.unstack(x, axis=point_axis))
        coefficients = matrix
        if window_size > tile_size:
            # Only point 0 contributes to the leading border, and only infinity to the trailing one.
            point_slices += [
                shift_along_axis(point_slices[0], tile_axis, offset=-1, fill_value=0),
                shift_along_axis(point_slices[-1], tile_axis, offset=1, fill_value=0),
            ]
            borders = np.zeros((tile_size, 2), matrix.dtype)
            borders[-1, 0] = matrix[0, 0]
            borders[0, 1] = matrix[-1, -1]
            coefficients = np.hstack([matrix[1:-1], borders])
        return lax.collapse(
            _combine_linearly(coefficients, point_slices, tile_axis + 1), tile_axis, tile_axis + 2
        )

    tiles = x.reshape(
        point_count, point_count, batch_size, math.ceil(height / tile_size), -1, x.shape[-1]
    )
    tile_rows = merge_tiles(tiles, point_axis=1, tile_axis=3)
    return merge_tiles(tile_rows, point_axis=0, tile_axis=1)[:, :height, :width]
