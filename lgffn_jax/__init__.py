"""Provides LGFFN-GHI in JAX: `load` loads a trained model, and each command has a function."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from lgffn_jax.system.errors import UserError, translate_os_errors

if TYPE_CHECKING:
    from lgffn_jax.inference.predictor import Predictor

# The module in `workflows/` that defines each public function. It is imported on first access, so
# that importing this package is fast.
_WORKFLOW_MODULES = {
    "train": "train_model",
    "inspect": "inspect_data",
    "evaluate": "evaluate_model",
    "calibrate": "calibrate_model",
    "predict": "predict_files",
    "explain": "explain_files",
    "score_slide": "score_slides",
    "cut_tiles": "cut_tiles",
    "embed": "embed_slides",
    "quantise": "quantize_model",
    "export": "export_model",
    "study": "run_study",
    "compare": "compare_runs",
    "review": "review_labels",
    "cache": "manage_cache",
}
__all__ = ["UserError", "load"]
__all__ += _WORKFLOW_MODULES


def load(
    model: str | os.PathLike[str], precision: str = "auto", batch_size: int | None = None
) -> "Predictor":
    """Loads a trained model for inference.

    Args:
        model: A run directory, the `model/` directory inside it, or "hf:OWNER/NAME" for a model on
            the Hugging Face Hub.
        precision: "auto" (the fastest safe precision on this hardware), "float32", "bfloat16" or
            "int8".
        batch_size: The number of images per batch on each device. The default depends on the
            hardware and on the model's number of test-time augmentation (TTA) views.

    Returns:
        A `Predictor`, or a `MilPredictor` if the model was trained on slide-level labels.

    Raises:
        UserError: If `model` can't be found or read, or `precision` or `batch_size` is invalid.
    """
    from lgffn_jax.inference.factory import load_predictor

    with translate_os_errors():
        return load_predictor(model, precision, batch_size)


def __getattr__(name: str) -> Any:
    """Imports the workflow function `name`, and wraps it to raise `UserError` for `OSError`."""
    if name not in _WORKFLOW_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"lgffn_jax.workflows.{_WORKFLOW_MODULES[name]}")
    return translate_os_errors()(getattr(module, name))


def __dir__() -> list[str]:
    """Lists the public names, including the functions that aren't imported yet."""
    return __all__
