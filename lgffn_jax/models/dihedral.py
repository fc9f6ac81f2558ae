"""Implements the eight flips and rotations of a square patch (the dihedral group).

Tissue has no canonical orientation, so all eight views have the same class.
"""

from typing import Any

SquareImages = Any
"""A NumPy or JAX array of shape (*batch, size, size, channels)."""


def rotate_180(x: SquareImages) -> SquareImages:
    """Rotates the images by 180 degrees."""
    return x.__array_namespace__().flip(x, axis=(-3, -2))


def transpose_image(x: SquareImages) -> SquareImages:
    """Swaps the height and width axes."""
    return x.swapaxes(-3, -2)


def flip_vertically(x: SquareImages) -> SquareImages:
    """Reverses the height axis."""
    return x.__array_namespace__().flip(x, axis=-3)


DIHEDRAL_GENERATORS = (rotate_180, transpose_image, flip_vertically)
"""Self-inverse transforms. The first n generate a subgroup of 2**n views."""


def apply_dihedral_transform(x: SquareImages, view_index: int) -> SquareImages:
    """Returns view 0 to 7 of `x`. Bit i of `view_index` selects `DIHEDRAL_GENERATORS[i]`."""
    for bit, transform in enumerate(DIHEDRAL_GENERATORS):
        if (view_index >> bit) & 1:
            x = transform(x)
    return x
