"""Reads an existing run directory, and checks that the current config and data can resume it."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lgffn_jax.artifacts.run_directory import (
    CHECKPOINT_DIRECTORY_NAME,
    CONFIG_FILENAME,
    MODEL_DIRECTORY_NAME,
    RUN_ENTRY_NAMES,
)
from lgffn_jax.config import CONFIG_KEYS, normalize_stored_config
from lgffn_jax.system.errors import UserError

RECORDED_PACKAGES = (
    "lgffn-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "pillow",
)
# The data fingerprint identifies the data, so its location may change.
KEYS_CHANGEABLE_ON_RESUME = (
    "data.path",
    "data.without_path",
    "data.slides_in",
    "data.paper_split",
    "train.epochs",
    "train.least_epochs",
    "train.save_minutes",
    "train.test_batch_size",
)


def get_package_versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed `RECORDED_PACKAGES`."""
    versions = {"python": platform.python_version()}
    for name in RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def has_checkpoint(workdir: Path) -> bool:
    """Returns whether `workdir` contains a complete checkpoint."""
    return any(path.name.isdigit() for path in (workdir / CHECKPOINT_DIRECTORY_NAME).glob("*"))


def read_existing_run_record(workdir: Path) -> dict[str, Any] | None:
    """Returns the config.json in `workdir`, or None if there is no checkpoint or model yet.

    Raises:
        UserError: `workdir` isn't a run directory, but has files that a run would overwrite.
    """
    existing_names = [name for name in RUN_ENTRY_NAMES if (workdir / name).exists()]
    if not existing_names:
        return None
    try:
        record = json.loads((workdir / CONFIG_FILENAME).read_bytes())
        record["data_fingerprint"]  # Raises for a config.json that another program wrote.
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{workdir} isn't a run directory, and a run would overwrite its {existing_names[0]}. "
            "Choose another --workdir."
        ) from None
    return record if has_checkpoint(workdir) or MODEL_DIRECTORY_NAME in existing_names else None


def validate_resume_config(
    workdir: Path, stored_record: Mapping[str, Any], current_record: Mapping[str, Any]
) -> None:
    """Checks that the config.json `current_record` can resume the run with `stored_record`.

    Raises:
        UserError: The data differs, or a key that isn't in `KEYS_CHANGEABLE_ON_RESUME`; or
            `train.epochs` is lower, or is higher while the learning rate isn't constant.
    """
    stored_config = normalize_stored_config(stored_record)
    current_config = normalize_stored_config(current_record)
    differences = [
        f"{name} was {stored_config[name]}, now {current_config[name]}"
        for name in CONFIG_KEYS
        if name not in KEYS_CHANGEABLE_ON_RESUME and stored_config[name] != current_config[name]
    ]
    stored_epochs = stored_config["train.epochs"]
    current_epochs = current_config["train.epochs"]
    if current_epochs < stored_epochs:
        differences.append(f"train.epochs was {stored_epochs}, now {current_epochs}")
    elif current_epochs > stored_epochs and current_config["train.schedule"] != "constant":
        differences.append(
            f"train.epochs was {stored_epochs}, now {current_epochs}, and only a run with a "
            "constant learning rate can be extended"
        )
    if not differences and stored_record["data_fingerprint"] != current_record["data_fingerprint"]:
        differences.append(
            f"the images, labels or split differ (was {stored_record['data_source']} with "
            f"{stored_record['images']:,} images, now {current_record['data_source']} with "
            f"{current_record['images']:,})"
        )
    if differences:
        raise UserError(
            f"{workdir} contains another run: {'; '.join(differences)}. "
            "Choose another --workdir, or repeat that run's settings."
        )
