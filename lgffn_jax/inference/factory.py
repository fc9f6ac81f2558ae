"""Loads a model directory as a patch-level or a slide-level predictor."""

import os

from lgffn_jax.inference.predictor import Predictor


def load_predictor(
    model: str | os.PathLike[str], precision: str = "auto", batch_size: int | None = None
) -> Predictor:
    """Loads `model` as a `MilPredictor` if it takes tile features, or else as a `Predictor`."""
    predictor = Predictor(model, precision, batch_size)
    if not predictor.metadata.feature_spec:
        return predictor
    # Imported lazily, because a patch-level model doesn't need a slide reader.
    from lgffn_jax.inference.mil_predictor import MilPredictor

    return MilPredictor(predictor.directory, precision, batch_size)
