"""Tests the conversion of dataclasses to stored dictionaries."""

import dataclasses
from typing import ClassVar

from lgffn_jax.system.serialization import serialize_dataclass


@dataclasses.dataclass
class History:
    epoch_rows: list

    STORED_KEYS: ClassVar = {"epoch_rows": "history"}


def test_serialized_fields_do_not_change_with_the_instance():
    history = History([{"epoch": 1}])
    stored = serialize_dataclass(history)
    history.epoch_rows[0]["epoch"] = 2
    history.epoch_rows.append({"epoch": 3})
    assert stored == {"history": [{"epoch": 1}]}
