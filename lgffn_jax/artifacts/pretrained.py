"""Reads pretrained weights, identifies a known encoder, and loads the weights into a network."""

import dataclasses
import fnmatch
import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from flax import nnx

from lgffn_jax.artifacts.hub import (
    HUB_CONFIG_FILENAME,
    PREPROCESSOR_CONFIG_FILENAME,
    PRETRAINED_LAYOUTS,
    PYTORCH_FILENAME,
    README_FILENAME,
    get_hub_repo_id,
    get_source_name,
    is_transformers_config,
    list_shard_paths,
    read_optional_json,
)
from lgffn_jax.artifacts.importers.pytorch_keys import convert_pytorch_tensor
from lgffn_jax.artifacts.importers.pytorch_pickle import load_pytorch_state_dict
from lgffn_jax.artifacts.importers.vit import (
    ConvertedTensors,
    PretrainedVitConfig,
    convert_vit_tensors,
    get_timm_data_config,
    infer_vit_config,
    is_vit_state_dict,
)
from lgffn_jax.artifacts.metadata import (
    METADATA_FILENAME,
    WEIGHTS_FILENAME,
    ModelMetadata,
    load_metadata,
)
from lgffn_jax.artifacts.serialization import LazyTensor, open_safetensors
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture
from lgffn_jax.models.base import Classifier, flatten_state, strip_branch_prefix
from lgffn_jax.models.encoders.vit import get_vit_layer_index
from lgffn_jax.system.errors import UserError

LOADED = "loaded"
SKIPPED = "skipped"
MISSING = "missing"
LOAD_STATUSES = (LOADED, SKIPPED, MISSING)
SETTING_NAMES = ("image_size", "mean", "pooling")
REPO_ID_KEY = "hf_hub_id"
"""The key of config.json that names a model's repository, as in timm."""


class KnownEncoder(NamedTuple):
    """A published encoder, or a family of them, whose config files omit or misstate a setting."""

    name: str
    name_pattern: str
    """A lowercase glob pattern for the part of its repo ID after the owner."""
    settings: Mapping[str, Any]
    """The authors' `image_size`, `mean`, `std` and `pooling`."""
    backbones: tuple[str, ...] = ()
    """The backbones to recognize under another name, as ResNet50 or ViT-WIDTH/PATCH+REGISTERS."""
    has_wrong_config_mean: bool = False
    """Whether config.json has timm's default mean for one of `backbones`, and not the authors'."""
    file_digests: tuple[str, ...] = ()
    """The SHA-256 of published weights files."""


def _build_settings(
    mean: tuple[float, ...], std: tuple[float, ...], pooling: str = "class"
) -> dict[str, Any]:
    """Builds the `settings` of a `KnownEncoder`, all of which take images of 224 px."""
    return {"image_size": 224, "mean": mean, "std": std, "pooling": pooling}


IMAGENET_STATISTICS = (IMAGENET_PREPROCESSING.mean, IMAGENET_PREPROCESSING.std)
INCEPTION_STATISTICS = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
BIOPTIMUS_STATISTICS = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
LUNIT_STATISTICS = ((0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464))
TIMM_DEFAULT_MEANS = (IMAGENET_STATISTICS[0], INCEPTION_STATISTICS[0])
"""The means that a timm config inherits from its architecture unless the publisher sets another."""
KNOWN_ENCODERS = (
    KnownEncoder("Virchow", "virchow", _build_settings(*IMAGENET_STATISTICS, "class_and_mean")),
    KnownEncoder("Virchow2", "virchow2", _build_settings(*IMAGENET_STATISTICS, "class_and_mean")),
    KnownEncoder("H-optimus", "h-optimus-[01]", _build_settings(*BIOPTIMUS_STATISTICS)),
    KnownEncoder(
        "H0-mini", "h0-mini", _build_settings(*BIOPTIMUS_STATISTICS), backbones=("ViT-768/14+4",)
    ),
    KnownEncoder(
        "Midnight",
        "midnight",
        _build_settings(*INCEPTION_STATISTICS, "class_and_mean"),
        backbones=("ViT-1536/14+0",),
        file_digests=("52c14f20386ca17c2af8a7bf32c31c352668a8fbf6aefc88d86be6eaa0c72ca1",),
    ),
    KnownEncoder(
        "kaiko",
        "vit_*.kaiko_ai_towards_large_pathology_fms",
        _build_settings(*INCEPTION_STATISTICS),
        backbones=("ViT-384/8+0", "ViT-1024/14+4"),
        has_wrong_config_mean=True,
        file_digests=("149c8b21c60a7115a17572073b09ef142411c91b5194c84a99ebba8b83f20e69",),
    ),
    KnownEncoder(
        "Lunit",
        "*.lunit_*",
        _build_settings(*LUNIT_STATISTICS),
        backbones=("ViT-384/8+0", "ViT-384/16+0", "ResNet50"),
        has_wrong_config_mean=True,
        file_digests=(
            "0b7e0236ce430064b31485bbb6f85e661dc5eca0cde709e8f04d59f1c2b23e0b",
            "a19eb37d6cf038a7e8a34c7e9ec50698d02759b2f49dd799492f6ce7e4cb5937",
        ),
    ),
    KnownEncoder(
        "mSTAR",
        "mstar",
        _build_settings(*IMAGENET_STATISTICS),
        backbones=("ViT-1024/16+0",),
        has_wrong_config_mean=True,
        file_digests=("13b2df84648420bbc0fd2eca43ddfb5b7c9764920149988b3e015f39ed6f07ee",),
    ),
)
"""After changing this table, increment `IMPORTER_VERSION`, which invalidates cached imports."""


class PretrainedSource(NamedTuple):
    """One source of pretrained weights: its converted tensors and its description."""

    path: Path
    tensors: ConvertedTensors
    metadata: ModelMetadata | None = None
    """The metadata, if the source is an lgffn_jax model directory."""
    vit_config: PretrainedVitConfig | None = None
    """The inferred config, if the source is a published ViT."""
    cnn_settings: Mapping[str, Any] = {}
    """The `mean`, `std` and `image_size` of any other published network, if they are stated."""
    origins: Mapping[str, str] = {}
    """The origin of `image_size`, `mean` and `pooling`, for messages. A default has none."""
    ambiguous_encoders: Sequence[KnownEncoder] = ()
    """The known encoders that this source might be. If there are any, its mean is uncertain."""


class TensorLoadRecord(NamedTuple):
    """The outcome of loading one tensor, which is a row of a run's tensors.csv."""

    status: str
    """One of `LOAD_STATUSES`."""
    source_key: str
    """The tensor's key in the source, or "" if no source provided it."""
    network_key: str
    """The tensor's key in the network, or "" if the network has no such tensor."""
    reason: str = ""


def load_pretrained_source(path: Path) -> PretrainedSource:
    """Reads a model directory or a published weights file, and converts its keys and layouts.

    An unrecognized ResNet or PVT tensor keeps its source key, so that it is reported as skipped.

    Raises:
        UserError: The file is corrupt, isn't a tensor file, or contains an unsupported ViT.
    """
    if path.is_dir():
        native_tensors = sorted(_open_state_dict(path / WEIGHTS_FILENAME).items())
        return PretrainedSource(
            path,
            [(key, key, tensor) for key, tensor in native_tensors],
            load_metadata(path),
            origins=dict.fromkeys(SETTING_NAMES, METADATA_FILENAME),
        )
    state_dict = _open_state_dict(path)
    directory = _get_companion_directory(path)
    hub_config = read_optional_json(directory, HUB_CONFIG_FILENAME)
    if is_vit_state_dict(state_dict):
        preprocessor_config = read_optional_json(directory, PREPROCESSOR_CONFIG_FILENAME)
        try:
            tensors = convert_vit_tensors(state_dict)
            vit_config = infer_vit_config(tensors, hub_config, preprocessor_config)
        except (ValueError, KeyError) as error:
            reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise UserError(f"The ViT in {path} can't be used: {reason}.") from None
        source = PretrainedSource(path, tensors, vit_config=vit_config, origins=vit_config.origins)
        vit = vit_config.model_config
        backbone = f"ViT-{vit.width}/{vit.patch_size}+{vit.num_registers}"
        return _apply_known_settings(source, hub_config, backbone, vit.mean)
    has_bottlenecks = any(key.endswith("layer1.0.conv3.weight") for key in state_dict)
    tensors = []
    for source_key, source_tensor in sorted(state_dict.items()):
        converted = list(convert_pytorch_tensor(source_key, source_tensor, has_bottlenecks))
        if converted:
            tensors += [(source_key, converted_key, tensor) for converted_key, tensor in converted]
        else:
            tensors.append((source_key, source_key, source_tensor))
    source = PretrainedSource(path, tensors)
    data_config = get_timm_data_config(hub_config)
    mean, std = (tuple(data_config.get(name, ())) for name in ("mean", "std"))
    if len(mean) == len(std) == 3:
        source = source._replace(
            cnn_settings={"mean": mean, "std": std}, origins={"mean": HUB_CONFIG_FILENAME}
        )
    backbone = "ResNet50" if has_bottlenecks else "other"
    return _apply_known_settings(source, hub_config, backbone, mean or IMAGENET_PREPROCESSING.mean)


def _apply_known_settings(
    source: PretrainedSource,
    hub_config: Mapping[str, Any],
    backbone: str,
    config_mean: tuple[float, ...],
) -> PretrainedSource:
    """Returns `source` with its authors' settings if it is known, or else its ambiguity.

    Args:
        source: Published weights, with the settings of their config files.
        hub_config: The contents of config.json, or {} if there is none.
        backbone: The network, in the notation of `KnownEncoder.backbones`.
        config_mean: The mean that `source` gets if it isn't a known encoder.
    """
    candidates = [encoder for encoder in KNOWN_ENCODERS if backbone in encoder.backbones]
    match = next(_iter_encoder_matches(source.path, hub_config, candidates, config_mean), None)
    if match is None:
        if config_mean not in TIMM_DEFAULT_MEANS or _is_config_trusted(source, hub_config):
            return source
        return source._replace(
            ambiguous_encoders=[
                encoder
                for encoder in candidates
                if encoder.has_wrong_config_mean and encoder.settings["mean"] != config_mean
            ]
        )
    encoder, evidence = match
    origin = f"{encoder.name}'s authors, identified by {evidence}"
    source = source._replace(origins=dict.fromkeys(SETTING_NAMES, origin))
    if source.vit_config is None:
        return source._replace(cnn_settings=encoder.settings)
    settings = dict(encoder.settings)
    vit_config = source.vit_config._replace(
        image_size=settings.pop("image_size"), has_fixed_image_size=True
    )
    model_config = dataclasses.replace(vit_config.model_config, **settings)
    return source._replace(vit_config=vit_config._replace(model_config=model_config))


def _iter_encoder_matches(
    path: Path,
    hub_config: Mapping[str, Any],
    candidates: Sequence[KnownEncoder],
    config_mean: tuple[float, ...],
) -> Iterator[tuple[KnownEncoder, str]]:
    """Yields each known encoder that matches `path` with the evidence, the most reliable first.

    `candidates` are the known encoders with the same backbone as `path`.
    """

    def match_name(name: object, evidence: str) -> Iterator[tuple[KnownEncoder, str]]:
        base_name = str(name).rpartition("/")[2].removesuffix(".safetensors").casefold()
        for encoder in KNOWN_ENCODERS:
            if fnmatch.fnmatchcase(base_name, encoder.name_pattern):
                yield encoder, evidence

    yield from match_name(get_hub_repo_id(path), "its repo ID")
    if any(encoder.file_digests for encoder in candidates):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        for encoder in candidates:
            if digest in encoder.file_digests:
                yield encoder, "its SHA-256"
    if declared_repo_id := _get_declared_repo_id(hub_config):
        yield from match_name(declared_repo_id, f"{REPO_ID_KEY} in {HUB_CONFIG_FILENAME}")
        return
    yield from match_name(_get_timm_model_name(hub_config), HUB_CONFIG_FILENAME)
    if not config_mean:  # A fine-tuned model names its base model here, and may have another mean.
        yield from match_name(hub_config.get("_name_or_path"), HUB_CONFIG_FILENAME)
    yield from match_name(_read_model_card_name(path), README_FILENAME)
    yield from match_name(get_source_name(path), "its name")
    for encoder in candidates:
        if encoder.settings["mean"] == config_mean and config_mean not in TIMM_DEFAULT_MEANS:
            yield encoder, "its architecture and mean"


def _is_config_trusted(source: PretrainedSource, hub_config: Mapping[str, Any]) -> bool:
    """Returns whether anything shows that an unidentified `source` is not a renamed known encoder.

    Those that misstate their mean are all in timm's format, and have no classification head. timm's
    `tag` alone shows nothing, since a config inherits it along with the default mean.
    """
    names = (get_source_name(source.path), _read_model_card_name(source.path))
    return bool(
        get_hub_repo_id(source.path)
        or _get_declared_repo_id(hub_config)
        or is_transformers_config(hub_config)
        or _get_timm_model_name(hub_config) in names
        or any(key.endswith(("fc.weight", "head.weight")) for key, _, _ in source.tensors)
    )


def _get_declared_repo_id(hub_config: Mapping[str, Any]) -> str | None:
    """Returns the repo ID that `hub_config` states, at its top level or in timm's section."""
    return hub_config.get(REPO_ID_KEY) or get_timm_data_config(hub_config).get(REPO_ID_KEY)


def _get_timm_model_name(hub_config: Mapping[str, Any]) -> str:
    """Returns timm's ARCHITECTURE.TAG name for the model that `hub_config` describes."""
    return f"{hub_config.get('architecture')}.{get_timm_data_config(hub_config).get('tag')}"


def _read_model_card(path: Path) -> str:
    """Returns the text of the source's README.md, or "" if it has none."""
    directory = path if path.is_dir() else _get_companion_directory(path)
    if directory is None or not (directory / README_FILENAME).is_file():
        return ""
    return (directory / README_FILENAME).read_text("utf-8", "replace")


def _read_model_card_name(path: Path) -> str | None:
    """Returns NAME if the model card has timm's title, "Model card for NAME", and else None."""
    title = re.search(r"(?im)^# +Model card for +(\S+) *$", _read_model_card(path))
    return title[1] if title else None


def read_license(path: Path) -> str | None:
    """Returns the license in the front matter of the source's model card, or None if unstated."""
    front_matter = _read_model_card(path).partition("\n---")[0]
    licenses = re.findall(r"^license(?:_name)?:[\s-]*['\"]?([\w.+-]+)", front_matter, re.MULTILINE)
    return next((name for name in licenses if name not in ("other", "unknown")), None)


def _get_companion_directory(weights_path: Path) -> Path | None:
    """Returns the directory with the config and model card of a weights file that has a hub name.

    Returns None for any other filename, since a config beside it may belong to another model.
    """
    return weights_path.parent if weights_path.name in PRETRAINED_LAYOUTS else None


def _open_state_dict(path: Path) -> dict[str, LazyTensor]:
    """Opens the tensors of a pytorch_model.bin, a safetensors file or a shard index, by key."""
    if shard_paths := list_shard_paths(path):
        state_dict = {}
        for shard_path in shard_paths:
            if not shard_path.is_file():
                raise UserError(f"The shard {shard_path} is missing. Download it again.")
            state_dict.update(_open_state_dict(shard_path))
        return state_dict
    try:
        if path.name == PYTORCH_FILENAME:
            return load_pytorch_state_dict(path)
        return open_safetensors(path)
    except ValueError as error:
        raise UserError(f"{path} is corrupt or contains more than tensors: {error}.") from None
    except safetensors.SafetensorError:
        raise UserError(
            f"{path} is truncated or isn't a safetensors file. "
            "Other formats can run code, and aren't read."
        ) from None


def load_pretrained_weights(
    network: Classifier,
    architecture: Architecture,
    classes: Sequence[str],
    sources: Sequence[PretrainedSource],
) -> list[TensorLoadRecord]:
    """Copies the tensors of `sources` into `network`, in place. Later sources take precedence.

    Each tensor is read in turn into the NumPy array that `network` was built with. A classification
    head is loaded only from an lgffn_jax model with the same `architecture` and `classes`.

    Returns:
        A record for each source tensor, then one for each network tensor that none initialized.

    Raises:
        UserError: A tensor has the wrong shape, a source matches no tensor of the network, or a
            source covers only part of a ViT or of a frozen encoder.
    """
    arrays = flatten_state(nnx.state(network))
    records: list[TensorLoadRecord] = []
    find_network_key = _build_key_lookup(arrays)
    for source in sources:
        has_matching_head = (
            source.metadata is not None
            and source.metadata.architecture == architecture
            and source.metadata.classes == tuple(classes)
        )
        source_records = []
        for source_key, converted_key, tensor in source.tensors:
            network_key = find_network_key(converted_key)
            if network_key is None:
                record = TensorLoadRecord(SKIPPED, source_key, "", "the network has no such tensor")
            elif _is_head_key(network_key) and not has_matching_head:
                record = TensorLoadRecord(
                    SKIPPED, source_key, network_key, "a head for other classes"
                )
            elif tensor.shape != arrays[network_key].shape:
                raise _build_mismatch_error(
                    source.path,
                    architecture,
                    f"{source_key} has shape {tensor.shape}, expected {arrays[network_key].shape}",
                )
            else:
                arrays[network_key][...] = tensor.read()
                record = TensorLoadRecord(LOADED, source_key, network_key)
            source_records.append(record)
        if not any(record.status == LOADED for record in source_records):
            raise _build_mismatch_error(
                source.path, architecture, "no tensor key matches the network"
            )
        # A partly loaded ViT or frozen encoder would silently compute wrong features.
        if architecture.encoder:
            required_keys = {key for key in arrays if not _is_head_key(key)}
        elif source.vit_config:
            required_keys = {key for key in arrays if get_vit_layer_index(key) is not None}
        else:
            required_keys = set()
        missing_keys = required_keys - {record.network_key for record in source_records}
        if missing_keys:
            raise _build_mismatch_error(
                source.path, architecture, f"the tensor {min(missing_keys)} is missing"
            )
        records += source_records
    loaded_keys = {record.network_key for record in records if record.status == LOADED}
    return records + [
        TensorLoadRecord(MISSING, "", key, "starts at its initial value")
        for key in arrays
        if key not in loaded_keys
    ]


def has_backbone_weights(source: PretrainedSource, network: Classifier) -> bool:
    """Returns whether `source` has a tensor for any layer of `network` other than the head."""
    find_network_key = _build_key_lookup(flatten_state(nnx.state(network)))
    network_keys = (find_network_key(converted_key) for _, converted_key, _ in source.tensors)
    return any(key and not _is_head_key(key) for key in network_keys)


def _is_head_key(key: str) -> bool:
    """Returns whether the tensor `key` belongs to a classification head."""
    return "linear" in key.split(".")


def _build_key_lookup(network_keys: Collection[str]) -> Callable[[str], str | None]:
    """Builds a function that maps a converted source key to one of `network_keys`, or to None.

    The `encoder.` prefix of a linear probe is ignored. If no key then matches exactly, the branch
    prefix is ignored too, so that a standalone branch and an LGFFN can initialize each other.
    """
    keys_by_alias = {strip_branch_prefix(key): key for key in network_keys}
    keys_by_alias |= {key.removeprefix("encoder."): key for key in network_keys}

    def find_network_key(converted_key: str) -> str | None:
        exact_match = keys_by_alias.get(converted_key.removeprefix("encoder."))
        return exact_match or keys_by_alias.get(strip_branch_prefix(converted_key))

    return find_network_key


def _build_mismatch_error(source_path: Path, architecture: Architecture, reason: str) -> UserError:
    """Builds the `UserError` for weights that can't be loaded into `architecture`."""
    return UserError(
        f"The weights in {source_path} don't fit {architecture.display_name}: {reason}. Choose "
        "another model.name, or train from scratch with --config.model.pretrained=None."
    )
