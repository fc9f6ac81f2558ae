"""Normalizes stains by mapping one site's colors to another's (Macenko or Reinhard).

A fit pools the tissue pixels of many patches. A separate fit for each patch would remove the
difference between pale and dark patches, and would be undefined for a blank one.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float, Int, UInt8

from lgffn_jax.imaging.blank_detection import is_blank
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.system.serialization import deserialize_dataclass

RgbPixels = UInt8[np.ndarray, "pixels 3"]
Vector3 = tuple[float, float, float]

# The optical density of each stain in red, green and blue (Ruifrok and Johnston 2001).
HEMATOXYLIN_VECTOR = np.array([0.65, 0.70, 0.29])
EOSIN_VECTOR = np.array([0.07, 0.99, 0.11])
DAB_VECTOR = np.array([0.27, 0.57, 0.78])

OPTICAL_DENSITY_TABLE = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
"""The optical density of each 8-bit level."""

MAX_FIT_PATCHES = 256
SAMPLED_PIXELS_PER_AXIS = 32
MIN_BACKGROUND_INTENSITY = 230
"""The value of the darkest channel above which a pixel is background."""
MAX_TISSUE_INTENSITY = 200
"""The value of the darkest channel up to which a pixel is tissue."""
MACENKO_BETA = 0.15
"""The minimum optical density, in every channel, of the pixels that define the stain vectors."""
MACENKO_ALPHA_PERCENT = 1
"""The percentile that serves as a robust minimum, and from the top as a robust maximum."""

# Below any of these, the pixels don't show two stains.
MIN_FIT_PIXELS = 1000
MIN_STAIN_ANGLE_RADIANS = np.radians(5)
MIN_LAB_STD = 0.5

# sRGB to CIELAB under D65. The rows are X, Y and Z, each relative to the white point.
_RGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
_RGB_TO_XYZ = (_RGB_TO_XYZ / _RGB_TO_XYZ.sum(1, keepdims=True)).astype(np.float32)
_XYZ_TO_RGB = np.linalg.inv(_RGB_TO_XYZ)
_ROOTS_TO_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]], np.float32)
_LAB_TO_ROOTS = np.linalg.inv(_ROOTS_TO_LAB)
_LAB_OFFSET = np.array([16, 0, 0], np.float32)
_LAB_DELTA = 6 / 29
_SRGB_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_LINEAR_RGB_TABLE = np.where(
    _SRGB_LEVELS > 0.04045, ((_SRGB_LEVELS + 0.055) / 1.055) ** 2.4, _SRGB_LEVELS / 12.92
)


@dataclasses.dataclass(frozen=True)
class Macenko:
    """Two stain vectors in optical density, and their concentrations (Macenko et al. 2009)."""

    hematoxylin: Vector3
    eosin: Vector3
    max_concentrations: tuple[float, float]
    """The 99th percentile of each stain's concentration."""
    method: str = "macenko"

    STORED_KEYS: ClassVar = {"hematoxylin": "haematoxylin", "max_concentrations": "amounts"}

    @classmethod
    def fit(cls, tissue_pixels: RgbPixels) -> Self | None:
        """Estimates the stain vectors, or returns None if the pixels don't show two stains."""
        density = OPTICAL_DENSITY_TABLE[tissue_pixels].astype(float)
        stained_density = density[density.min(1) >= MACENKO_BETA]
        if len(stained_density) < MIN_FIT_PIXELS:
            return None
        principal_axes = np.linalg.eigh(np.cov(stained_density.T)).eigenvectors[:, :0:-1]
        # Keeps the angles away from the discontinuity at ±180°.
        principal_axes *= np.sign(stained_density.mean(0) @ principal_axes[:, 0])
        x, y = (stained_density @ principal_axes).T
        extreme_angles = np.percentile(
            np.arctan2(y, x), [MACENKO_ALPHA_PERCENT, 100 - MACENKO_ALPHA_PERCENT]
        )
        if np.ptp(extreme_angles) < MIN_STAIN_ANGLE_RADIANS:
            return None
        stain_vectors = (principal_axes @ [np.cos(extreme_angles), np.sin(extreme_angles)]).T
        # Hematoxylin has the higher ratio of red to green. By red alone, a warm lamp can swap them.
        order = np.argsort(np.arctan2(stain_vectors[:, 1], stain_vectors[:, 0]))
        stain_vectors = stain_vectors[order]
        max_concentrations = np.percentile(
            density @ np.linalg.pinv(stain_vectors), 100 - MACENKO_ALPHA_PERCENT, axis=0
        )
        if max_concentrations.min() > 0:
            return cls(*_convert_to_tuples([*stain_vectors, max_concentrations]))
        return None

    def normalize_pixels(self, reference: Self, pixels: RgbPixels) -> Float[np.ndarray, "pixels 3"]:
        """Maps `pixels` from this fit's stains to those of `reference`, without clipping."""
        transform = np.linalg.solve(self._build_basis(), reference._build_basis())
        return 256 * np.exp(-OPTICAL_DENSITY_TABLE.take(pixels) @ transform.astype(np.float32)) - 1

    def _build_basis(self) -> Float[np.ndarray, "3 3"]:
        """Stacks the two scaled stain vectors and a unit vector that is orthogonal to both.

        The third preserves what neither stain explains, such as ink, as the training patches do.
        """
        stain_vectors = np.array([self.hematoxylin, self.eosin])
        scaled_vectors = stain_vectors * np.array(self.max_concentrations)[:, None]
        residual_vector = np.cross(*stain_vectors)
        return np.vstack([scaled_vectors, residual_vector / np.linalg.norm(residual_vector)])


@dataclasses.dataclass(frozen=True)
class Reinhard:
    """Each channel's mean and std (Reinhard et al. 2001), in CIELAB as is usual for tissue."""

    mean: Vector3
    std: Vector3
    method: str = "reinhard"

    STORED_KEYS: ClassVar = {"std": "deviation"}

    @classmethod
    def fit(cls, tissue_pixels: RgbPixels) -> Self | None:
        """Computes the statistics, or returns None if the pixels are too few or too uniform."""
        if len(tissue_pixels) < MIN_FIT_PIXELS:
            return None
        lab = _convert_rgb_to_lab(tissue_pixels).astype(float)
        std = lab.std(0)
        return cls(*_convert_to_tuples([lab.mean(0), std])) if std.min() >= MIN_LAB_STD else None

    def normalize_pixels(self, reference: Self, pixels: RgbPixels) -> Float[np.ndarray, "pixels 3"]:
        """Maps tissue pixels from this fit's statistics to those of `reference`."""
        gain = np.divide(reference.std, self.std)
        offset = reference.mean - gain * self.mean
        lab = _convert_rgb_to_lab(pixels) * gain.astype(np.float32) + offset.astype(np.float32)
        normalized = _convert_lab_to_rgb(lab)
        # The shift that suits the tissue would tint the background, so fade it out there.
        tissue_weight = np.interp(
            _compute_min_channel(pixels), (MAX_TISSUE_INTENSITY, MIN_BACKGROUND_INTENSITY), (1, 0)
        ).astype(np.float32)
        return pixels + tissue_weight[:, None] * (normalized - pixels)


StainFit = Macenko | Reinhard
STAIN_METHODS: dict[str, type[Macenko] | type[Reinhard]] = {
    "macenko": Macenko,
    "reinhard": Reinhard,
}


def sample_fit_indices(patch_count: int) -> Int[np.ndarray, " samples"]:
    """Samples the indices of up to `MAX_FIT_PATCHES` patches, sorted, with a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(patch_count)[:MAX_FIT_PATCHES])


def sample_tissue_pixels(patches: Iterable[RgbImage]) -> RgbPixels:
    """Samples tissue pixels on a regular grid in each patch that isn't blank.

    Background is excluded, since its fraction differs between sites for reasons other than stain.
    """
    samples = [np.empty((0, 3), np.uint8)]
    for patch in patches:
        if not is_blank(patch):
            stride = max(len(patch) // SAMPLED_PIXELS_PER_AXIS, 1)
            samples.append(patch[::stride, ::stride].reshape(-1, 3))
    pixels = np.concatenate(samples)
    return pixels[_compute_min_channel(pixels) <= MAX_TISSUE_INTENSITY]


def fit_stains(method: str, patches: Iterable[RgbImage]) -> StainFit | None:
    """Fits `method` to `patches`, or returns None if they have too little tissue or color."""
    return STAIN_METHODS[method].fit(sample_tissue_pixels(patches))


def parse_stain_fit(stored: Mapping[str, Any] | None) -> StainFit | None:
    """Builds a stain fit from its serialized form, if there is one."""
    if stored is None:
        return None
    values = {
        key: tuple(np.array(stored[key], float).tolist()) for key in stored if key != "method"
    }
    return deserialize_dataclass(STAIN_METHODS[stored["method"]], values)


def normalize_stains(patch: RgbImage, source_fit: StainFit, reference_fit: StainFit) -> RgbImage:
    """Maps the colors of `patch` from `source_fit` to `reference_fit`, unless it is blank."""
    if is_blank(patch):
        return patch
    pixels = source_fit.normalize_pixels(reference_fit, patch.reshape(-1, 3))  # type: ignore[arg-type]
    return np.rint(pixels).clip(0, 255).astype(np.uint8).reshape(patch.shape)


def _convert_to_tuples(arrays: Iterable[np.ndarray]) -> list[Any]:
    return [tuple(array.tolist()) for array in arrays]


def _compute_min_channel(pixels: RgbPixels) -> UInt8[np.ndarray, " pixels"]:
    return np.minimum(np.minimum(pixels[:, 0], pixels[:, 1]), pixels[:, 2])


def _convert_rgb_to_lab(pixels: RgbPixels) -> Float[np.ndarray, "pixels 3"]:
    """Converts 8-bit sRGB to CIELAB."""
    xyz = _LINEAR_RGB_TABLE.take(pixels) @ _RGB_TO_XYZ.T
    roots = np.where(xyz > _LAB_DELTA**3, np.cbrt(xyz), xyz / (3 * _LAB_DELTA**2) + 4 / 29)
    return roots @ _ROOTS_TO_LAB.T - _LAB_OFFSET


def _convert_lab_to_rgb(lab: Float[np.ndarray, "pixels 3"]) -> Float[np.ndarray, "pixels 3"]:
    """Converts CIELAB to sRGB values from 0 to 255."""
    roots = (lab + _LAB_OFFSET) @ _LAB_TO_ROOTS.T
    xyz = np.where(roots > _LAB_DELTA, roots * roots * roots, 3 * _LAB_DELTA**2 * (roots - 4 / 29))
    linear = (xyz @ _XYZ_TO_RGB.T).clip(0, 1)
    return 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
