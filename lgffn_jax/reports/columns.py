"""Defines the column names that all prediction tables share."""

from collections.abc import Sequence


def get_prediction_columns(classes: Sequence[str]) -> list[str]:
    """Returns the column of the predicted class, then one probability column for each class."""
    return ["prediction", *(f"prob_{name}" for name in classes)]


def get_flag_columns(resize_any: bool) -> list[str]:
    """Returns the boolean columns, which follow the prediction columns.

    "unfamiliar" marks an out-of-distribution image. "resized_anyway" marks one of the wrong size or
    scale, and exists only with `resize_any`.
    """
    if resize_any:
        return ["unfamiliar", "resized_anyway"]
    return ["unfamiliar"]
