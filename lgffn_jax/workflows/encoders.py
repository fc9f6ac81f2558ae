"""Loads any source of pretrained weights as a `Predictor` that computes embeddings."""

import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors

from lgffn_jax.artifacts.hub import (
    HUB_CONFIG_FILENAME,
    PREPROCESSOR_CONFIG_FILENAME,
    README_FILENAME,
    get_hub_commit,
    get_hub_repo_id,
    get_source_name,
    list_shard_paths,
    resolve_pretrained_source,
)
from lgffn_jax.artifacts.metadata import (
    ENCODER_DIRECTORY_NAME,
    METADATA_FILENAME,
    WEIGHTS_FILENAME,
    ModelMetadata,
    load_metadata,
)
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.models.architecture import PROBE_MODEL_NAME, Architecture, Preprocessing
from lgffn_jax.system.cache import evict_cache_entries, get_cache_entry, get_file_signature
from lgffn_jax.system.console import log_message
from lgffn_jax.system.serialization import compute_digest, serialize_dataclass

ENCODER_CACHE_NAME = "encoders"
MAX_CACHED_ENCODERS = 4
DEFAULT_IMAGE_SIZE = 224
IMPORTER_VERSION = 2
"""The importers' version. It is in the cache key, since they determine weights and settings."""


def load_encoder(
    source: str | os.PathLike[str],
    image_size: int | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
) -> Predictor:
    """Loads a model directory, a weights file or a Hugging Face Hub model as an encoder.

    If `image_size` is None, an lgffn model is used unchanged, and other weights at their published
    input size. It logs the encoder's settings and their origins.
    """
    source_path = resolve_pretrained_source(os.fspath(source))
    if source_path.is_dir() and image_size is None:
        model_directory = source_path
    else:
        model_directory = get_encoder_directory(source_path, image_size=image_size)
    predictor = Predictor(model_directory, precision, batch_size)
    metadata = predictor.metadata
    if metadata.feature_spec:
        if not (model_directory / ENCODER_DIRECTORY_NAME / METADATA_FILENAME).is_file():
            return predictor
        metadata = load_metadata(model_directory / ENCODER_DIRECTORY_NAME)
    log_message(
        format_encoder_settings(
            format_source_name(source_path),
            metadata.architecture,
            metadata.preprocessing,
            metadata.image_size,
            metadata.training.get("origins", {}),
            default_origin="default" if "origins" in metadata.training else METADATA_FILENAME,
        )
    )
    return predictor


def format_source_name(source: Path) -> str:
    """Returns OWNER/NAME@COMMIT for a `source` from the hub, and otherwise its base name."""
    return "@".join(filter(None, (get_source_name(source), get_hub_commit(source))))


def format_encoder_settings(
    name: str,
    architecture: Architecture,
    preprocessing: Preprocessing,
    image_size: int | None,
    origins: Mapping[str, str],
    default_origin: str = "default",
) -> str:
    """Formats an encoder's input size, normalization and pooling, grouped by their origin.

    Args:
        name: The name of the encoder's source.
        architecture: The encoder, or a network that contains it.
        preprocessing: The normalization, unless `architecture` has a ViT, which has its own.
        image_size: The input size in pixels, or None if the data determines it.
        origins: The origin of `image_size`, `mean` and `pooling`.
        default_origin: The origin of a setting that isn't in `origins`.
    """
    vit = (architecture.encoder or architecture).vit
    normalization = vit or preprocessing
    mean, std = (
        ", ".join(f"{value:.4g}" for value in values)
        for values in (normalization.mean, normalization.std)
    )
    descriptions = {
        "image_size": f"{image_size} px" if image_size else "input size of the data",
        "mean": f"mean ({mean}), deviation ({std})",
        "pooling": f"{vit.pooling if vit else 'average'} pooling",
    }
    descriptions_by_origin: dict[str, list[str]] = {}
    for setting, description in descriptions.items():
        origin = origins.get(setting, default_origin)
        descriptions_by_origin.setdefault(origin, []).append(description)
    groups = (f"{', '.join(group)} [{origin}]" for origin, group in descriptions_by_origin.items())
    return f"Encoder {name}: {'; '.join(groups)}."


def get_encoder_directory(
    source: Path,
    encoder_architecture: Architecture | None = None,
    image_size: int | None = None,
    tta_view_count: int = 1,
) -> Path:
    """Returns a cached model directory with the weights of `source`, creating it on first use.

    The model's single logit is a random linear combination of the embedding, so that an engine's
    parity check on the logits also covers the embedding.

    Args:
        source: A model directory or a weights file.
        encoder_architecture: The encoder's architecture. If None, it is inferred from `source`.
        image_size: The input size in pixels. If None, the published size, or else
            `DEFAULT_IMAGE_SIZE`.
        tta_view_count: The number of test-time augmentation (TTA) views per image.
    """

    def write_encoder(directory: Path) -> None:
        """Imports the weights of `source`, and saves them as a model in `directory`."""
        # Imported lazily, since a cache hit doesn't need JAX.
        from flax import nnx

        from lgffn_jax.artifacts.architecture_inference import (
            VitOverrides,
            infer_encoder_architecture,
        )
        from lgffn_jax.artifacts.pretrained import (
            load_pretrained_source,
            load_pretrained_weights,
            read_license,
        )
        from lgffn_jax.artifacts.serialization import save_weights
        from lgffn_jax.models.base import count_parameters
        from lgffn_jax.models.registry import build_model, validate_architecture

        pretrained = load_pretrained_source(source)
        architecture = Architecture(
            PROBE_MODEL_NAME,
            encoder=encoder_architecture
            or infer_encoder_architecture([pretrained], VitOverrides()),
        )
        origins = dict(pretrained.origins)
        if image_size:
            input_size = image_size
            origins["image_size"] = "data.image_size"
        elif pretrained.vit_config:
            input_size = pretrained.vit_config.image_size
        else:
            input_size = pretrained.cnn_settings.get("image_size", DEFAULT_IMAGE_SIZE)
        validate_architecture(architecture, input_size)
        network = build_model(architecture, 1)
        load_pretrained_weights(network, architecture, (), [pretrained])
        save_weights(directory, nnx.state(network))
        ModelMetadata(
            architecture,
            classes=("features",),
            image_size=input_size,
            patch_size=(input_size, input_size),
            patch_microns=None,
            parameter_count=count_parameters(network),
            training={
                "encoder": get_hub_repo_id(source) or "local",
                "commit": get_hub_commit(source),
                "licence": read_license(source),
                "origins": origins,
            },
            tta_view_count=tta_view_count,
            preprocessing=network.preprocessing,
        ).save(directory)
        evict_cache_entries(ENCODER_CACHE_NAME, MAX_CACHED_ENCODERS - 1)

    weights_path = source / WEIGHTS_FILENAME if source.is_dir() else source
    companion_filenames = (HUB_CONFIG_FILENAME, PREPROCESSOR_CONFIG_FILENAME, README_FILENAME)
    companion_paths = [*map(source.with_name, companion_filenames), *list_shard_paths(source)]
    source_paths = [weights_path, *filter(Path.is_file, companion_paths)]
    file_signatures = (get_file_signature(path.absolute()) for path in source_paths)
    cache_key = compute_digest(
        [IMPORTER_VERSION, encoder_architecture, image_size, tta_view_count, *file_signatures]
    )
    return get_cache_entry(ENCODER_CACHE_NAME, cache_key, write_encoder)


def compute_encoder_id(predictor: Predictor) -> str:
    """Hashes what determines a model's embeddings. The ID ignores the head and the machine."""
    metadata = predictor.metadata
    weights_path = predictor.directory / WEIGHTS_FILENAME
    encoder = metadata.architecture.encoder or metadata.architecture
    vit_fields = sorted(serialize_dataclass(encoder.vit).items()) if encoder.vit else None
    input_settings = (
        metadata.preprocessing.mean,
        metadata.preprocessing.std,
        metadata.image_size,
        metadata.tta_view_count,
    )
    stain_fits = filter(None, [metadata.reference_stain_fit, metadata.calibration.stain_fit])
    weights_digest = _hash_encoder_weights(weights_path, get_file_signature(weights_path))
    return compute_digest([weights_digest, encoder.name, vit_fields, *input_settings, *stain_fits])


@functools.cache
def _hash_encoder_weights(weights_path: Path, _file_signature: object) -> str:
    """Returns the SHA-256 of all tensors except those of the head's final `linear` layer.

    `_file_signature` is only part of the cache key, so that a modified file is hashed again.
    """
    hasher = hashlib.sha256()
    with safetensors.safe_open(weights_path, "numpy", backend="pread") as weights:
        for key in sorted(weights.keys()):
            if "linear" not in key.split("."):
                hasher.update(weights.get_tensor(key))
    return hasher.hexdigest()
