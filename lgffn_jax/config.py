"""Defines the config keys and their defaults, and loads, overrides and validates configs."""

import json
import math
import re
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict, config_dict

from lgffn_jax.models.architecture import (
    FUSION_MODES,
    MIL_MODEL_NAMES,
    VIT_POOLING_MODES,
    Architecture,
)
from lgffn_jax.system.errors import UserError, format_name_suggestion
from lgffn_jax.system.serialization import flatten_mapping

SECTION_NAMES = ("model", "data", "augment", "train")
MAX_SEED = 2**31 - 1
MAX_IMAGE_SIZE = 1024


class ConfigKey(NamedTuple):
    """The type, default and constraint of one config key."""

    value_type: type
    default: Any
    constraint_description: str = ""
    """The constraint in words, which completes the error message "KEY must be ..."."""
    is_valid: Callable[[Any], bool] = lambda _: True
    item_type: type = int
    """The type of the items, if `value_type` is `tuple`."""


def _define_minimum_key(value_type: type, default: Any, minimum: float) -> ConfigKey:
    """Defines a key whose value is a finite number of at least `minimum`."""
    return ConfigKey(
        value_type, default, f"{minimum} or more", lambda value: minimum <= value < math.inf
    )


def _define_positive_key(default: float | None) -> ConfigKey:
    """Defines a key whose value is a finite number above 0."""
    return ConfigKey(float, default, "a number above 0", lambda value: 0 < value < math.inf)


def _define_seed_key() -> ConfigKey:
    """Defines a key whose value is a random seed."""
    return ConfigKey(int, 0, f"from 0 to {MAX_SEED}", lambda seed: 0 <= seed <= MAX_SEED)


def _define_image_size_key() -> ConfigKey:
    """Defines an optional key whose value is an image size in pixels."""
    return ConfigKey(
        int, None, f"from 1 to {MAX_IMAGE_SIZE}", lambda size: 0 < size <= MAX_IMAGE_SIZE
    )


def _define_strength_key() -> ConfigKey:
    """Defines a key whose value is an augmentation strength in [0, 1)."""
    return ConfigKey(float, 0.0, "at least 0 and less than 1", lambda value: 0 <= value < 1)


def _define_fraction_key(default: float) -> ConfigKey:
    """Defines a key whose value is a fraction in (0, 1]."""
    return ConfigKey(float, default, "above 0 and at most 1", lambda value: 0 < value <= 1)


def _define_rgb_key() -> ConfigKey:
    """Defines an optional key whose value is one number in (0, 1] for each RGB channel."""

    def is_valid(channels: tuple[float, ...]) -> bool:
        return len(channels) == 3 and all(0 < channel <= 1 for channel in channels)

    return ConfigKey(tuple, None, "three numbers above 0 and at most 1", is_valid, float)


def _define_choice_key(value_type: type, default: Any, choices: tuple[Any, ...]) -> ConfigKey:
    """Defines a key whose value is one of `choices`."""
    description = f"one of {', '.join(map(str, choices))}"
    return ConfigKey(value_type, default, description, lambda value: value in choices)


CONFIG_KEYS = {
    "seed": _define_seed_key(),
    "model.name": ConfigKey(str, Architecture.name),
    "model.widths": ConfigKey(
        tuple,
        Architecture.widths,
        "one to four multiples of 8, such as 64,128,256,512",
        lambda widths: (
            1 <= len(widths) <= 4 and all(width > 0 and width % 8 == 0 for width in widths)
        ),
    ),
    "model.fusion": _define_choice_key(str, Architecture.fusion, FUSION_MODES),
    "model.overlapping_patches": ConfigKey(bool, Architecture.overlapping_patches),
    "model.vit_depth": _define_fraction_key(1.0),
    "model.vit_side": _define_image_size_key(),
    "model.vit_pooling": _define_choice_key(str, None, VIT_POOLING_MODES),
    "model.vit_mean": _define_rgb_key(),
    "model.vit_deviation": _define_rgb_key(),
    "model.pretrained": ConfigKey(str, None),
    "model.views": _define_choice_key(int, 1, (1, 2, 4, 8)),
    "model.stain_normalisation": _define_choice_key(str, "none", ("none", "macenko", "reinhard")),
    "data.path": ConfigKey(str, None, "a path", bool),
    "data.without_path": _define_choice_key(str, None, ("gashissdb", "synthetic")),
    "data.subset": _define_choice_key(int, 160, (160, 120, 80)),
    "data.split_seed": _define_seed_key(),
    "data.paper_split": ConfigKey(bool, False),
    "data.keep_same_ids": ConfigKey(bool, False),
    "data.group_pattern": ConfigKey(str, None),
    "data.folds": _define_minimum_key(int, None, 2),
    "data.fold": _define_minimum_key(int, 0, 0),
    "data.image_size": _define_image_size_key(),
    "data.least_image_size": _define_image_size_key(),
    "data.resize_any": ConfigKey(bool, False),
    "data.mpp": _define_positive_key(None),
    "data.positive_class": ConfigKey(str, None),
    "data.merge_classes": ConfigKey(str, None),
    "data.leave_out_classes": ConfigKey(str, None),
    "data.class_order": ConfigKey(str, None),
    "data.label_column": ConfigKey(str, None),
    "data.slides_in": ConfigKey(str, None, "a path", bool),
    "data.tile_mpp": _define_positive_key(None),
    "data.ink": _define_choice_key(str, "remove", ("remove", "keep")),
    "augment.flips": ConfigKey(bool, False),
    "augment.stain": _define_strength_key(),
    "augment.colour": _define_strength_key(),
    "augment.blur": _define_strength_key(),
    "train.epochs": _define_minimum_key(int, 100, 1),
    "train.least_epochs": _define_minimum_key(int, 6, 1),
    "train.batch_size": _define_minimum_key(int, 32, 1),
    "train.test_batch_size": _define_minimum_key(int, None, 1),
    "train.learning_rate": _define_positive_key(1e-5),
    "train.vit_learning_rate": _define_positive_key(None),
    "train.fusion_learning_rate": _define_positive_key(None),
    "train.layer_decay": _define_fraction_key(1.0),
    "train.frozen_stages": _define_choice_key(int, 0, (0, 1, 2, 3)),
    "train.schedule": _define_choice_key(str, "constant", ("constant", "cosine")),
    "train.balance_classes": ConfigKey(bool, False),
    "train.average_weights": ConfigKey(bool, False),
    "train.keep": _define_choice_key(str, "best", ("best", "last")),
    "train.weight_decay": _define_minimum_key(float, 0.01, 0),
    "train.precision": _define_choice_key(str, "auto", ("auto", "float32", "bfloat16")),
    "train.save_minutes": _define_minimum_key(float, 3.0, 0),
}
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    tuple: "comma-separated integers",
}
_BOOLEAN_BY_TEXT = {"true": True, "1": True, "false": False, "0": False}


def default_config() -> ConfigDict:
    """Creates a config in which every key has its default value.

    Returns:
        A config with `seed` and the sections `model`, `data`, `augment` and `train`. It is locked,
        so assigning to a misspelled key raises an error.
    """
    return _build_config_dict({name: key.default for name, key in CONFIG_KEYS.items()})


def _build_config_dict(values: Mapping[str, Any]) -> ConfigDict:
    """Builds a locked, nested and type-checked `ConfigDict` from values by dotted key."""
    config = ConfigDict({section_name: ConfigDict() for section_name in SECTION_NAMES})
    for name, value in values.items():
        section_name, _, field_name = name.rpartition(".")
        section = config[section_name] if section_name else config
        section[field_name] = config_dict.FieldReference(
            value, field_type=CONFIG_KEYS[name].value_type
        )
    return config.lock()


def normalize_stored_config(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value of every config key in `record`, by dotted key and as JSON types.

    A key that is missing gets its default, which is how the release that lacked it behaved.
    """
    stored_values = dict(flatten_mapping(record))
    values = {name: stored_values.get(name, key.default) for name, key in CONFIG_KEYS.items()}
    return json.loads(json.dumps(values))


def get_config_name(spec: str) -> str:
    """Returns the stem of the file that `spec` refers to, such as "paper" for "paper:resnet18"."""
    path, _ = _parse_config_spec(spec)
    return path.stem


def load_config(spec: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """Loads a built-in config or a config file, applies `overrides`, and validates the result.

    Args:
        spec: The NAME of a built-in config or the path FILE.py, as for `--config`. An optional
            `:ARGUMENT` suffix is passed to the file's `get_config`.
        overrides: Values by dotted key, such as `{"train.epochs": "3"}`. Strings are parsed as on
            the command line.

    Returns:
        A locked config with every key. Keys that the file doesn't set have their defaults.

    Raises:
        UserError: The config doesn't exist, its `get_config` fails, a key is unknown, or a value
            is invalid.
    """
    path, arguments = _parse_config_spec(spec)
    try:
        file_values = runpy.run_path(str(path))["get_config"](*arguments).to_dict()
    except Exception as error:  # The file is user code, so it can raise any exception.
        cause = " ".join(str(error).split())
        raise UserError(
            f"{path} must define get_config(), returning a config. {type(error).__name__}: {cause}"
        ) from None
    return apply_overrides(
        default_config(), {**dict(flatten_mapping(file_values)), **(overrides or {})}
    )


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a validated copy of `config` with `overrides`, which may be command-line strings.

    Raises:
        UserError: A key is unknown, or a value is invalid.
    """
    values = {**dict(flatten_mapping(config.to_dict())), **overrides}
    result = _build_config_dict(
        {name: _parse_and_validate_value(name, value) for name, value in values.items()}
    )
    if result.data.fold >= (result.data.folds or 1):
        raise UserError(
            f"data.fold={result.data.fold} must be less than data.folds={result.data.folds}. "
            "Folds are numbered from 0."
        )
    if result.train.batch_size == 1 and result.model.name not in MIL_MODEL_NAMES:
        raise UserError("train.batch_size must be 2 or more for a patch-level model, not 1.")
    return result


def _parse_config_spec(spec: str) -> tuple[Path, list[str]]:
    """Returns the config file that `spec` refers to, and zero or one argument for `get_config`."""
    # A path may contain colons, so only a colon directly after ".py" ends it.
    separator_pattern = r"(?<=\.py):" if ".py" in spec else ":"
    name, *arguments = re.split(separator_pattern, spec, maxsplit=1)
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise UserError(f"The config file {name} doesn't exist.")
        return Path(name), arguments
    # configs/ is inside the package in a wheel, and beside it in a source checkout.
    package_directory = Path(__file__).parent
    candidates = (package_directory / "configs", package_directory.parent / "configs")
    config_directory = next(filter(Path.is_dir, candidates))
    builtin_configs = {path.stem: path for path in config_directory.glob("*.py")}
    if name not in builtin_configs:
        raise UserError(
            f"There is no config named {name}. {format_name_suggestion(name, builtin_configs)}"
        )
    return builtin_configs[name], arguments


def _parse_and_validate_value(name: str, value: Any) -> Any:
    """Converts `value` to the type of the config key `name`, and checks the key's constraint."""
    if name not in CONFIG_KEYS:
        raise UserError(
            f"There is no config key {name}. {format_name_suggestion(name, CONFIG_KEYS)}"
        )
    key = CONFIG_KEYS[name]
    # In these keys "None" is an ordinary string, because a class may be named None.
    is_literal_text = key.value_type is str and name != "model.pretrained"
    is_optional = key.default is None or name == "train.epochs"
    if is_optional and (value is None or (value == "None" and not is_literal_text)):
        return None
    try:
        parsed_value = _parse_text(key, str(value).strip())
    except (ValueError, KeyError):
        if key.item_type is int:
            expected = _TYPE_DESCRIPTIONS[key.value_type]
        else:
            expected = key.constraint_description
        raise UserError(f"{name} must be {expected}, not {value!r}.") from None
    if not key.is_valid(parsed_value):
        raise UserError(f"{name} must be {key.constraint_description}, not {value!r}.")
    return parsed_value


def _parse_text(key: ConfigKey, text: str) -> Any:
    """Converts `text` to the type of `key`. Invalid text raises `ValueError` or `KeyError`."""
    if key.value_type is bool:
        return _BOOLEAN_BY_TEXT[text.lower()]
    if key.value_type is tuple:
        return tuple(map(key.item_type, text.strip("()[],").split(",")))
    return key.value_type(text)
