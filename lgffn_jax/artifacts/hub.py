"""Resolves models and pretrained weights to local paths, using Hugging Face if needed."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lgffn_jax.artifacts.metadata import (
    ENCODER_DIRECTORY_NAME,
    MODEL_FILENAMES,
    WEIGHTS_FILENAME,
    find_model_directory,
)
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError

SAFETENSORS_FILENAME = "model.safetensors"
SHARD_INDEX_FILENAME = "model.safetensors.index.json"
PYTORCH_FILENAME = "pytorch_model.bin"
HUB_CONFIG_FILENAME = "config.json"
PREPROCESSOR_CONFIG_FILENAME = "preprocessor_config.json"
README_FILENAME = "README.md"

HUB_PREFIX = "hf:"
KNOWN_HUB_OWNERS = {
    *("timm", "facebook", "google", "microsoft"),
    *("1aurent", "bioptimus", "histai", "kaiko-ai", "mahmoodlab", "owkin", "paige-ai"),
    *("prov-gigapath", "wangyh"),
}
"""Hugging Face owners whose repositories can be named without `HUB_PREFIX`."""
HUB_NAME_PATTERN = re.compile(r"(\w[\w-]*/\w[\w.-]*)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
"""OWNER/NAME, optionally followed by @ and a branch, tag or commit."""
COMMIT_PATTERN = re.compile(r"[0-9a-f]{40,64}")
METADATA_TIMEOUT_SECONDS = 5

RepositoryLayouts = Mapping[str, Sequence[str]]
"""Weights filenames in order of preference, each with its optional companion files."""
_NATIVE_FILENAMES = [
    *MODEL_FILENAMES,
    README_FILENAME,
    *(f"{ENCODER_DIRECTORY_NAME}/{name}" for name in MODEL_FILENAMES),
]
NATIVE_LAYOUT: RepositoryLayouts = {
    WEIGHTS_FILENAME: sorted(set(_NATIVE_FILENAMES) - {WEIGHTS_FILENAME})
}
"""The layout of an lgffn_jax model directory."""
PRETRAINED_LAYOUTS: RepositoryLayouts = dict.fromkeys(
    (SAFETENSORS_FILENAME, SHARD_INDEX_FILENAME, PYTORCH_FILENAME),
    (HUB_CONFIG_FILENAME, PREPROCESSOR_CONFIG_FILENAME, README_FILENAME),
)
"""The layouts that timm and Transformers publish."""


def parse_pretrained_sources(pretrained: str | None) -> list[str]:
    """Splits `model.pretrained` at commas, unless the entire value is an existing path."""
    if pretrained and os.path.exists(os.path.expanduser(pretrained)):
        return [pretrained]
    return [name.strip() for name in (pretrained or "").split(",") if name.strip()]


def resolve_pretrained_source(name: str) -> Path:
    """Resolves a path or a Hugging Face repo ID to a weights file or a model directory.

    Returns:
        The file or shard index for published weights, and the directory for an lgffn_jax model.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        path = fetch_from_hub(
            name,
            {**PRETRAINED_LAYOUTS, **NATIVE_LAYOUT},
            description="The weights path",
            offline_hint=(
                "download its files on another machine and add "
                "--config.model.pretrained=FILE or DIRECTORY"
            ),
        )
    for filename in PRETRAINED_LAYOUTS:
        if (path / filename).is_file():
            return path / filename
    return find_model_directory(path)


def read_optional_json(directory: Path | None, filename: str) -> dict[str, Any]:
    """Reads a JSON object, or returns {} if `directory` is None or doesn't contain `filename`."""
    if directory is None or not (directory / filename).is_file():
        return {}
    with contextlib.suppress(ValueError):
        if isinstance(content := json.loads((directory / filename).read_bytes()), dict):
            return content
    raise UserError(f"{directory / filename} isn't a valid JSON object. Download it again.")


def is_transformers_config(hub_config: Mapping[str, Any]) -> bool:
    """Returns whether `hub_config`, a config.json, has the format of Transformers and not timm."""
    return "model_type" in hub_config and "architecture" not in hub_config


def list_shard_paths(weights_path: Path) -> list[Path]:
    """Returns the shards that `weights_path` lists, or [] if it isn't a shard index.

    Raises:
        UserError: The index lists no shard, or a file outside its directory or of another format.
    """
    if weights_path.name != SHARD_INDEX_FILENAME:
        return []
    weight_map = read_optional_json(weights_path.parent, weights_path.name).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"{weights_path} has no weight_map. Download it again.")
    filenames = sorted(set(map(str, weight_map.values())))
    for filename in filenames:
        if not re.fullmatch(r"[\w.-]+\.safetensors", filename):
            raise UserError(
                f"The weight_map of {weights_path} lists {filename}, which isn't a .safetensors "
                "file in the same directory. Download the model again."
            )
    return [weights_path.with_name(filename) for filename in filenames]


def _get_source_root(source: Path) -> Path:
    """Returns `source`, or its parent if its name is generic, such as `model.safetensors`."""
    has_generic_name = source.name in (*PRETRAINED_LAYOUTS, "model")
    return source.absolute().parent if has_generic_name else source


def get_source_name(source: Path) -> str:
    """Returns OWNER/NAME for a source in the Hugging Face cache, and otherwise its base name."""
    return get_hub_repo_id(source) or _get_source_root(source).name


def get_hub_repo_id(source: Path) -> str | None:
    """Returns the Hugging Face repo ID of `source`, or None for a local source.

    Use this in files that get shared, since a local name may identify a patient.
    """
    # The cache stores a repository's files in models--OWNER--NAME/snapshots/COMMIT.
    snapshot = _get_source_root(source).resolve()
    repo_type, *name_parts = snapshot.parent.parent.name.split("--")
    is_cached = snapshot.parent.name == "snapshots" and repo_type == "models"
    return "/".join(name_parts) if is_cached and len(name_parts) > 1 else None


def get_hub_commit(source: Path) -> str | None:
    """Returns the Hugging Face commit hash of `source`, or None for a local source."""
    commit = _get_source_root(source).resolve().name
    return commit if get_hub_repo_id(source) and COMMIT_PATTERN.fullmatch(commit) else None


def _is_unambiguous_repo_id(name: str) -> bool:
    """Returns whether `name` has `HUB_PREFIX` or a known owner, and so is safe to send to the hub.

    A mistyped local path can also look like OWNER/NAME, and may identify a patient.
    """
    owner = name.partition("/")[0]
    has_known_owner = owner.casefold() in KNOWN_HUB_OWNERS and not os.path.exists(owner)
    return name.startswith(HUB_PREFIX) or (has_known_owner and not name.endswith(".safetensors"))


def fetch_from_hub(
    name: str, layouts: RepositoryLayouts, description: str, offline_hint: str
) -> Path:
    """Returns a repository's directory in the Hugging Face cache, downloading it on first use.

    A cached repository needs no network access, unless the cache lacks a config file or a shard.

    Args:
        name: The user's argument, which isn't an existing path: [hf:]OWNER/NAME[@REVISION].
        layouts: The files to look for.
        description: What error messages call `name`, such as "The model".
        offline_hint: The alternative that error messages suggest when the download fails.

    Raises:
        UserError: `name` may be a mistyped path, the repository is gated or has no weights file in
            `layouts`, or the download failed.
    """
    hub_name = name.removeprefix(HUB_PREFIX)
    not_found_message = f"{description} {name} doesn't exist."
    if not (match := HUB_NAME_PATTERN.fullmatch(hub_name)):
        raise UserError(
            f"{not_found_message} Write a Hugging Face repository as {HUB_PREFIX}OWNER/NAME or "
            f"{HUB_PREFIX}OWNER/NAME@REVISION."
        )
    repo_id, revision = match.groups()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    with contextlib.suppress(HFValidationError):
        for weights_filename in layouts:
            cached_path = huggingface_hub.try_to_load_from_cache(
                repo_id, weights_filename, revision=revision
            )
            if isinstance(cached_path, str):
                _complete_snapshot(repo_id, Path(cached_path), offline_hint)
                return Path(cached_path).parent
    if not _is_unambiguous_repo_id(name):
        raise UserError(
            f"{not_found_message} If it is on Hugging Face, write {HUB_PREFIX}{hub_name}."
        )
    log_message(f"Downloading {hub_name} from Hugging Face.")
    with _translate_download_errors(hub_name, offline_hint):
        for weights_filename, companion_filenames in layouts.items():
            if _has_remote_file(repo_id, revision, weights_filename):
                _download_optional_files(repo_id, revision, companion_filenames)
                # The weights come last, so their presence in the cache marks the rest as complete.
                weights_path = Path(
                    huggingface_hub.hf_hub_download(repo_id, weights_filename, revision=revision)
                )
                break
        else:
            raise UserError(f"{hub_name} on Hugging Face has no {' or '.join(layouts)}.")
        _mark_absent_companions(weights_path)
        _download_missing_shards(repo_id, weights_path)
    return weights_path.parent


@contextlib.contextmanager
def _translate_download_errors(hub_name: str, offline_hint: str) -> Iterator[None]:
    """Turns any failure to download from `hub_name` into a `UserError` with `offline_hint`."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except UserError:
        raise
    except GatedRepoError:
        raise UserError(
            f"{hub_name} is gated. Accept its licence on its Hugging Face page, "
            f"then run `hf auth login`. Or {offline_hint}."
        ) from None
    except Exception as error:  # The exception types of the hub's HTTP library vary by release.
        raise UserError(
            f"{hub_name} couldn't be downloaded from Hugging Face ({type(error).__name__}). "
            f"Check the name, or {offline_hint}."
        ) from None


def _has_remote_file(repo_id: str, revision: str | None, filename: str) -> bool:
    """Checks for a file with one metadata request; a download would retry for a long time."""
    import huggingface_hub
    from huggingface_hub.errors import (
        HfHubHTTPError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    try:
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(repo_id, filename, revision=revision),
            timeout=METADATA_TIMEOUT_SECONDS,
        )
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except HfHubHTTPError as error:
        # Test the status code, since a mirror gives no other sign of a missing file.
        if error.response.status_code != 404:
            raise
        return False
    return True


def _download_optional_files(repo_id: str, revision: str | None, filenames: Iterable[str]) -> None:
    """Downloads those of `filenames` that the repository has. No other file is, so no code is."""
    import huggingface_hub

    for filename in filenames:
        if _has_remote_file(repo_id, revision, filename):
            huggingface_hub.hf_hub_download(repo_id, filename, revision=revision)


def _download_missing_shards(repo_id: str, weights_path: Path) -> None:
    """Downloads the uncached shards that `weights_path` lists, from the same commit."""
    filenames = [path.name for path in list_shard_paths(weights_path) if not path.is_file()]
    _download_optional_files(repo_id, get_hub_commit(weights_path), filenames)


def _complete_snapshot(repo_id: str, weights_path: Path, offline_hint: str) -> None:
    """Downloads the shards and config files that the cache lacks for published weights.

    Other programs cache only the files that they read. The rest come from the same commit, since a
    later config might not match the cached weights.
    """
    commit = get_hub_commit(weights_path)
    if commit is None or weights_path.name not in PRETRAINED_LAYOUTS:
        return
    with _translate_download_errors(repo_id, offline_hint):
        _download_missing_shards(repo_id, weights_path)
    snapshot = weights_path.parent
    missing_filenames = _list_missing_companions(weights_path)
    is_transformers_model = is_transformers_config(
        read_optional_json(snapshot, HUB_CONFIG_FILENAME)
    )
    required_filename = (
        PREPROCESSOR_CONFIG_FILENAME if is_transformers_model else HUB_CONFIG_FILENAME
    )
    if required_filename not in missing_filenames:
        return
    log_message(f"Downloading {required_filename} of {repo_id} from Hugging Face.")
    try:
        with _translate_download_errors(f"{required_filename} of {repo_id}", offline_hint):
            _download_optional_files(repo_id, commit, missing_filenames)
    except UserError as error:
        # The importer refuses the weights if it needs the file, and many models don't.
        log_message(str(error))
    else:
        _mark_absent_companions(weights_path)


def _get_absence_marker_directory(weights_path: Path) -> Path:
    """Returns where huggingface_hub marks the files that the commit of `weights_path` lacks."""
    snapshot = weights_path.parent
    return snapshot.parents[1] / ".no_exist" / snapshot.name


def _list_missing_companions(weights_path: Path) -> list[str]:
    """Returns the companion filenames of `weights_path` that aren't cached or marked as absent."""
    directories = (weights_path.parent, _get_absence_marker_directory(weights_path))
    return [
        filename
        for filename in PRETRAINED_LAYOUTS.get(weights_path.name, ())
        if not any((directory / filename).is_file() for directory in directories)
    ]


def _mark_absent_companions(weights_path: Path) -> None:
    """Marks the companion files that a download didn't find, so they aren't requested again."""
    marker_directory = _get_absence_marker_directory(weights_path)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        for filename in _list_missing_companions(weights_path):
            marker_directory.mkdir(parents=True, exist_ok=True)
            (marker_directory / filename).touch()


def resolve_model_directory(model: str | os.PathLike[str]) -> Path:
    """Resolves a run directory, model directory or Hugging Face repo ID to a model directory."""
    if not Path(model).expanduser().exists():
        model = fetch_from_hub(
            os.fspath(model),
            NATIVE_LAYOUT,
            description="The model",
            offline_hint="download its files on another machine and pass their directory",
        )
    return find_model_directory(model)


def validate_outside_hub_cache(directory: Path) -> None:
    """Raises `UserError` if `directory`, about to be modified, is in the Hugging Face cache.

    Other programs expect that cache to match the hub, and an update would discard the changes.
    """
    for ancestor in directory.resolve().parents:
        repo_type, _, repo_name = ancestor.parent.name.partition("--")
        if (repo_type, ancestor.name) == ("models", "snapshots"):
            raise UserError(
                "This command modifies the model, which is in the Hugging Face cache. Copy it "
                f"with `hf download {repo_name.replace('--', '/')} --local-dir my_model`, and "
                "pass --model my_model."
            )
