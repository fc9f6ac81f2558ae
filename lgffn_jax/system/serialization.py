"""Converts dataclasses to and from the dictionaries that are stored in files.

A dataclass whose stored keys differ from its field names lists them in a class variable,
`STORED_KEYS`, which maps field name to key. Released keys never change, so a field can be renamed
without invalidating users' files or the digests in them.
"""

import copy
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def _get_stored_key(dataclass: Any, field_name: str) -> str:
    """Returns the key for `field_name` in `STORED_KEYS`, or else `field_name` itself."""
    return getattr(dataclass, "STORED_KEYS", {}).get(field_name, field_name)


def serialize_dataclass(instance: Any) -> dict[str, Any]:
    """Returns deep copies of the fields by stored key, with nested dataclasses serialized too."""
    stored = {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        key = _get_stored_key(instance, field.name)
        if dataclasses.is_dataclass(value):
            stored[key] = serialize_dataclass(value)
        else:
            stored[key] = copy.deepcopy(value)
    return stored


def deserialize_dataclass[T](dataclass: type[T], stored: Mapping[str, Any]) -> T:
    """Builds a `dataclass` from values by stored key. An unknown key raises `TypeError`."""
    field_names = {key: name for name, key in getattr(dataclass, "STORED_KEYS", {}).items()}
    return dataclass(**{field_names.get(key, key): value for key, value in stored.items()})


def _format_digest_part(part: Any) -> str:
    """Returns `ascii(part)`, with a dataclass's stored keys in place of its field names."""
    if not dataclasses.is_dataclass(part):
        return ascii(part)
    arguments = (
        f"{_get_stored_key(part, field.name)}={_format_digest_part(getattr(part, field.name))}"
        for field in dataclasses.fields(part)
        if field.repr
    )
    return f"{type(part).__qualname__}({', '.join(arguments)})"


def compute_digest(parts: Iterable[object]) -> str:
    """Returns 32 hexadecimal digits of the SHA-256 of `parts`. Users' files store such digests."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(_format_digest_part(part).encode() + b"\0")
    return hasher.hexdigest()[:32]


def flatten_mapping(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested mappings as (dotted key, value) pairs."""
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
