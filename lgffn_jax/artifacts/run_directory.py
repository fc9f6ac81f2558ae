"""Defines the layout of a run directory, and finds the run that produced a model."""

import contextlib
import json
from pathlib import Path

CONFIG_FILENAME = "config.json"
SPLIT_FILENAME = "split.csv"
HISTORY_FILENAME = "history.csv"
CHECKPOINT_DIRECTORY_NAME = "checkpoints"
MODEL_DIRECTORY_NAME = "model"
INITIALIZATION_DIRECTORY_NAME = "start"
TEST_DIRECTORY_NAME = "test"
RUN_ENTRY_NAMES = (
    CONFIG_FILENAME,
    SPLIT_FILENAME,
    HISTORY_FILENAME,
    CHECKPOINT_DIRECTORY_NAME,
    MODEL_DIRECTORY_NAME,
    INITIALIZATION_DIRECTORY_NAME,
    TEST_DIRECTORY_NAME,
)


def is_run_directory(directory: Path) -> bool:
    """Returns whether `directory` has a config file, and also a split file or a model."""
    return (directory / CONFIG_FILENAME).is_file() and any(
        (directory / name).exists() for name in (SPLIT_FILENAME, MODEL_DIRECTORY_NAME)
    )


def find_run_directory(model_directory: Path, data_fingerprint: str | None) -> Path | None:
    """Returns the run directory that produced a model, or None if the model was moved out of it.

    The parent of `model_directory` qualifies if it has a split file and its config records the
    model's `data_fingerprint`.
    """
    run_directory = model_directory.resolve().parent
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        run_config = json.loads((run_directory / CONFIG_FILENAME).read_bytes())
        if run_config["data_fingerprint"] == data_fingerprint:
            return run_directory if (run_directory / SPLIT_FILENAME).is_file() else None
    return None
