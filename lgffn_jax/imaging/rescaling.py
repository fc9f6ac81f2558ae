"""Crops and resizes images to a model's scale and input size, in both training and inference."""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import UInt8

from lgffn_jax.imaging.decoding import (
    SLIDE_COMMAND_HINT,
    ImageSize,
    RgbImage,
    UnreadableImageError,
    resize_image,
    sort_dimensions,
)
from lgffn_jax.imaging.ood import OodDetector, OodFeatures, extract_ood_features

MAX_SIZE_RATIO = 1.5
MAX_MPP_RATIO = 1.15
"""The ratio within which two resolutions count as equal. Scanners at 20x differ by about this."""
MAX_UPSCALE_FACTOR = 4.2
MIN_OOD_IMAGE_SIZE = 32


class CropResult(NamedTuple):
    """The result of `InputSpec.crop_to_scale`."""

    patch: RgbImage
    is_force_resized: bool = False
    """Whether the patch would have been rejected without `resize_any`."""


def is_similar_size(size: tuple[float, float], reference_size: ImageSize) -> bool:
    """Returns whether both dimensions agree within `MAX_SIZE_RATIO`, ignoring orientation."""
    pairs = zip(sorted(size), sorted(reference_size), strict=True)
    return all(max(pair) <= MAX_SIZE_RATIO * min(pair) for pair in pairs)


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The size and physical scale of the patches that a model expects."""

    patch_size: ImageSize
    """The most frequent size of the training patches in pixels, the longer dimension first."""
    patch_microns: float | None
    """The longer dimension of the training patches in µm, if known."""
    image_size: int
    """The height and width of the network's input, in pixels."""

    STORED_KEYS: ClassVar = {"patch_size": "size", "patch_microns": "microns", "image_size": "side"}

    def crop_to_scale(
        self, name: str, patch: RgbImage, mpp: float | None, override_flag: str | None
    ) -> CropResult:
        """Checks a patch's size, and center-crops it to the training field of view if MPPs differ.

        Args:
            name: The patch's path or name, for error messages.
            patch: The decoded image.
            mpp: Its resolution in µm per pixel, if known.
            override_flag: The option that the error suggests for resizing a mismatched patch
                anyway, or None if the user has set that option.

        Raises:
            UnreadableImageError: If the size or scale is mismatched, unless `override_flag` is
                None.
        """
        size = sort_dimensions(*patch.shape[:2])
        train_mpp = self.patch_microns / self.patch_size[0] if self.patch_microns else None
        mpp_ratio = mpp / train_mpp if mpp and train_mpp else 1
        if 1 / MAX_MPP_RATIO <= mpp_ratio <= MAX_MPP_RATIO:
            mpp_ratio = 1
        rescaled_size = size[0] * mpp_ratio, size[1] * mpp_ratio  # In pixels of `train_mpp`.
        if not (
            is_similar_size(size, self.patch_size)
            or is_similar_size(rescaled_size, self.patch_size)
        ):
            reason = (
                f"{patch.shape[1]} x {patch.shape[0]} px, too far from the training patches' "
                f"{self.patch_size[0]} x {self.patch_size[1]}. {SLIDE_COMMAND_HINT}"
            )
        elif mpp_ratio == 1:
            return CropResult(patch)
        elif (
            mpp_ratio <= MAX_UPSCALE_FACTOR
            and min(np.divide(rescaled_size, self.patch_size)) >= 1 / MAX_MPP_RATIO
        ):
            return CropResult(_crop_center(patch, np.divide(self.patch_size, mpp_ratio)))
        else:
            reason = (
                f"{size[0]} px at {mpp:.3g} µm per pixel, which can't be rescaled to the training "
                f"patches' {self.patch_size[0]} px at {train_mpp:.3g}. "
                "Check its scale, extract it again"
            )
        if override_flag:
            raise UnreadableImageError(
                name, f"{reason}, or add {override_flag} to resize it anyway"
            )
        return CropResult(patch, is_force_resized=True)

    def limit_resolution(self, patch: RgbImage) -> RgbImage:
        """Downsamples a much larger patch to `patch_size`, if the training patches were upsampled.

        The network then never gets finer detail than it was trained on.
        """
        if (
            self.patch_size[0] < self.image_size
            and max(patch.shape[:2]) > MAX_SIZE_RATIO * self.patch_size[0]
        ):
            return resize_image(patch, self.patch_size[0])
        return patch

    def resize_for_network(self, patch: RgbImage) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes `patch` to `image_size`, after `limit_resolution`."""
        return resize_image(self.limit_resolution(patch), self.image_size)

    def extract_ood_features(self, patch: RgbImage) -> OodFeatures:
        """Extracts OOD features at the network's effective resolution, which ignores upsampling."""
        size = max(min(self.patch_size[0], self.image_size), MIN_OOD_IMAGE_SIZE)
        return extract_ood_features(resize_image(patch, size))

    def is_ood(self, patch: RgbImage, detector: OodDetector | None) -> bool | None:
        """Returns whether `patch` is out-of-distribution, or None without a `detector`."""
        return detector.is_ood(self.extract_ood_features(patch)) if detector else None


def _crop_center(patch: RgbImage, size: np.ndarray) -> RgbImage:
    """Crops the center of `patch` to at most `size`, which lists the longer dimension first."""
    shape = np.array(patch.shape[:2])
    oriented_size = size if shape[0] >= shape[1] else size[::-1]
    crop_shape = np.minimum(np.rint(oriented_size), shape).astype(int)
    top, left = (shape - crop_shape) // 2
    return patch[top : top + crop_shape[0], left : left + crop_shape[1]]
