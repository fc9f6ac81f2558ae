"""Decodes each image once, and caches its pixels in one file at no more than the input size."""

import json
import math
import os
import weakref
from pathlib import Path

import numpy as np
import PIL
from jaxtyping import Int, UInt8

from lgffn_jax.data.manifest import Manifest
from lgffn_jax.data.parallel_read import find_modal_size_and_mpp, read_files_or_raise
from lgffn_jax.imaging.decoding import RgbImage, compute_pixel_hash, resize_image, sort_dimensions
from lgffn_jax.imaging.mpp import ImageFile
from lgffn_jax.imaging.ood import OodFeatures
from lgffn_jax.imaging.rescaling import InputSpec
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.cache import evict_cache_entries, get_cache_entry, get_file_signature
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import compute_digest, serialize_dataclass

CACHE_VERSION = 3
"""The version of the decoder, the resize rule and the layout of a cache entry."""
MAX_IMAGE_SIZE = 1024


class ImageCache:
    """The decoded images of a manifest, indexed by manifest row."""

    def __init__(
        self,
        manifest: Manifest,
        image_size: int | None,
        resize_any: bool,
        size_multiple: int,
        min_image_size: int | None = None,
    ) -> None:
        """Opens the cache entry for `manifest`, and first decodes the images if there is none.

        Args:
            manifest: The images.
            image_size: The network's input size in pixels. None derives it from the modal size.
            resize_any: Whether to resize, rather than reject, images whose size or scale is far
                from the modal one.
            size_multiple: The multiple to which a derived input size is rounded up.
            min_image_size: The lower limit of a derived input size.

        Raises:
            UserError: If an image is unreadable or rejected, or the input size exceeds
                `MAX_IMAGE_SIZE`.
        """
        files = manifest.get_image_files()
        signatures = (
            get_file_signature(file.path) if os.path.exists(file.path) else None for file in files
        )
        dataset_digest = compute_digest(
            [
                manifest.source,
                os.path.commonpath([file.path for file in files]),
                image_size,
                resize_any,
                size_multiple,
                min_image_size,
            ]
        )

        def populate_entry(output_directory: Path) -> None:
            # Other entries with this prefix hold stale versions of the same files.
            evict_cache_entries("decoded", 0, key_prefix=dataset_digest)
            input_spec = _infer_input_spec(files, image_size, size_multiple, min_image_size or 0)
            _write_decoded_images(manifest.source, files, input_spec, resize_any, output_directory)

        files_digest = compute_digest([CACHE_VERSION, PIL.__version__, *files, *signatures])
        directory = get_cache_entry("decoded", f"{dataset_digest}-{files_digest}", populate_entry)
        summary = json.loads((directory / "summary.json").read_bytes())
        self.input_spec = InputSpec(tuple(summary["size"]), summary["microns"], summary["side"])
        self.other_size_count: int = summary["other_sizes"]
        self.other_scale_count: int = summary["other_scales"]
        with np.load(directory / "rows.npz") as arrays:
            self.hashes: Int[np.ndarray, " images"] = arrays["hashes"]
            self.ood_features: OodFeatures = arrays["looks"]
            self._shapes: Int[np.ndarray, "images 3"] = arrays["shapes"]
        self._end_offsets = self._shapes.prod(1).cumsum()
        self._file_descriptor = os.open(directory / "pixels", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file_descriptor)

    def read_batch(
        self, indices: Int[np.ndarray, " batch"]
    ) -> UInt8[np.ndarray, "batch size size 3"]:
        """Reads the images at `indices`, resized to the network's input size.

        The file is not memory-mapped, so that resident memory doesn't grow with the dataset.
        """
        image_size = self.input_spec.image_size
        batch = np.empty((len(indices), image_size, image_size, 3), np.uint8)
        for batch_index, row in enumerate(indices.tolist()):
            patch = np.empty(self._shapes[row], np.uint8)
            offset = self._end_offsets[row] - patch.nbytes
            byte_count = os.preadv(self._file_descriptor, [patch.data], offset)
            if byte_count != patch.nbytes:
                raise UserError("The decoded image cache is corrupt. Run `lgffn cache --clear`.")
            batch[batch_index] = resize_image(patch, image_size)
        return batch


def _infer_input_spec(
    files: list[ImageFile], image_size: int | None, size_multiple: int, min_image_size: int
) -> InputSpec:
    """Builds the input spec from the modal size and scale of `files`."""
    patch_size, mpp = find_modal_size_and_mpp(files)
    if not image_size:
        image_size = max(min_image_size, math.ceil(patch_size[0] / size_multiple) * size_multiple)
    if image_size > MAX_IMAGE_SIZE:
        raise UserError(
            f"The images are {patch_size[0]} x {patch_size[1]} px, but the network's input size "
            f"is at most {MAX_IMAGE_SIZE} px. Cut them into patches, or set data.image_size to "
            "downscale them."
        )
    patch_microns = None if mpp is None else mpp * patch_size[0]
    return InputSpec(patch_size, patch_microns, image_size)


def _write_decoded_images(
    source: str,
    files: list[ImageFile],
    input_spec: InputSpec,
    resize_any: bool,
    output_directory: Path,
) -> None:
    """Decodes `files` into a cache entry: the files pixels, rows.npz and summary.json."""
    override_flag = None if resize_any else "--config.data.resize_any=true"

    def preprocess_file(file: ImageFile) -> tuple[RgbImage, int, OodFeatures, bool, bool]:
        """Returns the pixels to cache, the hash, OOD features, and size and scale mismatches."""
        image, mpp = file.read_image()
        patch = input_spec.crop_to_scale(file.path, image, mpp, override_flag).patch
        cached_patch = input_spec.limit_resolution(patch)
        if max(cached_patch.shape[:2]) >= input_spec.image_size:
            cached_patch = resize_image(cached_patch, input_spec.image_size)
        has_other_size = sort_dimensions(*image.shape[:2]) != input_spec.patch_size
        has_other_scale = patch is not image
        return (
            cached_patch,
            compute_pixel_hash(image),
            input_spec.extract_ood_features(patch),
            has_other_size,
            has_other_scale,
        )

    records = []
    with (output_directory / "pixels").open("wb") as pixel_file:
        for patch, *metadata in read_files_or_raise(preprocess_file, files, "Decoding"):
            pixel_file.write(patch.tobytes())
            records.append((patch.shape, *metadata))
    shapes, hashes, ood_features, other_size_flags, other_scale_flags = map(
        np.array, zip(*records, strict=True)
    )
    np.savez(output_directory / "rows.npz", shapes=shapes, hashes=hashes, looks=ood_features)
    summary = {
        "source": source,
        "images": len(files),
        **serialize_dataclass(input_spec),
        "other_sizes": int(other_size_flags.sum()),
        "other_scales": int(other_scale_flags.sum()),
    }
    write_json(output_directory / "summary.json", summary)
