"""Caches a frozen encoder's patch embeddings on disk, so that each is computed only once."""

import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterable

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.inference.engines.protocol import EngineOutputs, PixelBatch
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.tta_scheduler import run_passes
from lgffn_jax.system.atomic_io import write_bytes
from lgffn_jax.system.cache import get_cache_directory
from lgffn_jax.system.serialization import compute_digest

IMAGES_PER_CACHE_FILE = 4096
CACHE_VERSION = 2
"""Part of the directory's name. Version 1 gave rotated and flipped copies the same key."""
Embeddings = Float[np.ndarray, "images width"]


def _compute_cache_key(patch: RgbImage) -> int:
    """Computes a 64-bit hash of the exact pixels, since an embedding depends on orientation."""
    digest = hashlib.sha256(repr(patch.shape).encode() + patch.tobytes()).digest()
    return int.from_bytes(digest[:8], signed=True)


class PatchFeatureCache:
    """An on-disk cache of the embeddings from one encoder at one precision.

    The key is a hash of the network's input pixels, so files may move and splits may change.
    """

    def __init__(self, encoder: Predictor, encoder_id: str, precision: str) -> None:
        self._encoder = encoder
        self.precision = precision
        directory_name = compute_digest([encoder_id, precision, CACHE_VERSION])
        self._directory = get_cache_directory("features") / directory_name
        self._features_by_hash: dict[int, np.ndarray] = {}
        for path in sorted(self._directory.glob("[!.]*")):
            tensors = safetensors.numpy.load_file(path)
            self._features_by_hash.update(
                zip(tensors["hashes"].tolist(), tensors["features"], strict=True)
            )

    def get_or_compute_features(self, patches: Iterable[RgbImage]) -> Embeddings:
        """Returns the embedding of each patch, computing and caching those that are missing.

        A file is written every `IMAGES_PER_CACHE_FILE` images, so an interruption loses little.
        """
        pixel_hashes: list[int] = []
        submitted_hashes: set[int] = set()

        def iter_uncached_patches() -> Iterable[tuple[int, RgbImage]]:
            """Yields each uncached (hash, patch) once, and appends all hashes to `pixel_hashes`."""
            for patch in patches:
                pixel_hash = _compute_cache_key(patch)
                pixel_hashes.append(pixel_hash)
                if pixel_hash not in self._features_by_hash and pixel_hash not in submitted_hashes:
                    submitted_hashes.add(pixel_hash)
                    yield pixel_hash, patch

        new_entries = self._compute_features(iter_uncached_patches())
        for chunk in itertools.batched(new_entries, IMAGES_PER_CACHE_FILE):
            self._features_by_hash.update(chunk)
            hashes, features = map(np.array, zip(*chunk, strict=True))
            content = safetensors.numpy.save({"hashes": hashes, "features": features})
            write_bytes(self._directory / secrets.token_hex(8), content)
        return np.stack([self._features_by_hash[pixel_hash] for pixel_hash in pixel_hashes])

    def _compute_features(
        self, hashed_patches: Iterable[tuple[int, RgbImage]]
    ) -> Iterable[tuple[int, np.ndarray]]:
        """Yields each patch's hash and embedding. The engine is only loaded if there is a patch."""
        patches_for_requests, patches_for_results = itertools.tee(hashed_patches)
        requests = (
            (patch, self._encoder.inference_plan.full_passes) for _, patch in patches_for_requests
        )
        results = run_passes(requests, Calibration())
        for outputs, (pixel_hash, _) in zip(results, patches_for_results, strict=True):
            assert outputs
            yield pixel_hash, outputs.embeddings


class CachedFeatureEngine:
    """An `Engine` that applies a linear probe's head to embeddings from a `PatchFeatureCache`."""

    name = "a linear head on stored features"
    batch_size = 32
    max_pending_batches = 1

    def __init__(
        self, feature_cache: PatchFeatureCache, kernel: np.ndarray, bias: np.ndarray
    ) -> None:
        self._feature_cache = feature_cache
        self._kernel = kernel
        self._bias = bias
        self.precision = feature_cache.precision

    def submit_batch(self, pixels: PixelBatch) -> Callable[[], EngineOutputs]:
        """Gets the embeddings of `pixels`, and returns a function that applies the linear head."""
        features = self._feature_cache.get_or_compute_features(pixels)
        return lambda: EngineOutputs(features @ self._kernel + self._bias, features)
