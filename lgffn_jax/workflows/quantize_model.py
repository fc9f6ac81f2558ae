"""Implements `lgffn quantise`, which converts a model to int8 and measures its accuracy."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from lgffn_jax.artifacts.hub import validate_outside_hub_cache
from lgffn_jax.artifacts.metadata import (
    INT8_METRICS_FILENAME,
    INT8_MODEL_FILENAME,
    Calibration,
    format_int8_metrics,
)
from lgffn_jax.data.discovery import DataSource
from lgffn_jax.data.manifest import TRAIN, VAL, rows_to_image_files
from lgffn_jax.inference.engine_selection import InferencePlan
from lgffn_jax.inference.onnx.quantization import build_int8_onnx
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.system.atomic_io import write_bytes, write_json
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows.inputs import ModelLike, load_labeled_manifest, resolve_predictor
from lgffn_jax.workflows.scoring import compute_row_logits, prepare_labeled_rows
from lgffn_jax.workflows.training.model_card import update_model_card

INT8_CALIBRATION_IMAGE_COUNT = 128
"""The maximum number of training images on which the activation ranges are measured."""


def quantise(
    model: ModelLike,
    data: DataSource | None = None,
    *,
    group_pattern: str | None = None,
    subset: int | None = None,
    mpp: float | None = None,
    resize_any: bool = False,
    batch_size: int | None = None,
) -> None:
    """Quantizes a model to int8, and writes int8.onnx and int8.json in its directory.

    Activation ranges are measured on the training split, and accuracy on the validation split.

    Args:
        model: A patch-level model from `load`, or a run or model directory.
        data: Labeled data with train and val splits. The default is the split.csv of the model's
            run.
        group_pattern: A regular expression that extracts the patient ID from each file name.
        subset: The GasHisSDB subset: 160, 120 or 80. The default is the one used in training.
        mpp: The images' µm per pixel. It overrides the files' metadata.
        resize_any: Whether to resize, rather than reject, an image whose size or scale is far from
            that of the training patches.
        batch_size: The number of images per batch on each device.

    Returns:
        None. The accuracies in int8 and in float32 are printed.

    Raises:
        UserError: If `model` or `data` is invalid, the model is in the Hugging Face cache or can't
            be quantized, or `data` lacks a train or a val split.
    """
    predictor = resolve_predictor(model, "float32", batch_size)
    validate_outside_hub_cache(predictor.directory)
    manifest = load_labeled_manifest(
        predictor, data, subset=subset, group_pattern=group_pattern, mpp=mpp
    )
    if not {TRAIN, VAL} <= set(manifest.rows["split"]):
        raise UserError(
            "int8 needs data with train and val splits, such as the run's split.csv, but "
            f"{manifest.source} doesn't have both."
        )
    validation_rows = prepare_labeled_rows(predictor, manifest, VAL, resize_any)
    training_rows = manifest.rows[manifest.rows["split"] == TRAIN]
    sample_rows = training_rows.sample(
        min(len(training_rows), INT8_CALIBRATION_IMAGE_COUNT), random_state=0
    )
    # Discard any stored stain fit, so that the stains are fitted on the validation images.
    predictor = predictor.copy_with_stain_adaptation(None).at_site(
        rows_to_image_files(validation_rows)
    )
    metadata = predictor.metadata
    directory = predictor.directory
    sample_pixels = np.stack(
        [
            predictor.preprocess_image(file, resize_any).pixels
            for file in rows_to_image_files(sample_rows)
        ]
    )

    int8_predictor = Predictor(directory, "int8").copy_with_stain_adaptation(predictor.site)
    onnx_bytes, engine = build_int8_onnx(directory, metadata, sample_pixels, predictor.batch_size)
    int8_predictor.inference_plan = InferencePlan.from_engine(engine, metadata.tta_view_count)
    float32_predictions = _predict_labels(predictor, validation_rows, metadata.calibration)
    int8_predictions = _predict_labels(int8_predictor, validation_rows, metadata.calibration)
    labels = validation_rows["index"].to_numpy()
    int8_metrics = {
        "validation_images": len(labels),
        "float32_accuracy": float(np.mean(float32_predictions == labels)),
        "int8_accuracy": float(np.mean(int8_predictions == labels)),
        "agreement": float(np.mean(float32_predictions == int8_predictions)),
    }
    write_json(directory / INT8_METRICS_FILENAME, int8_metrics)
    write_bytes(directory / INT8_MODEL_FILENAME, onnx_bytes)
    update_model_card(directory, int8_metrics=int8_metrics)
    log_message(format_int8_metrics(int8_metrics))


def _predict_labels(
    predictor: Predictor, rows: pd.DataFrame, calibration: Calibration
) -> Int[np.ndarray, " images"]:
    """Returns the predicted class index of each row's image."""
    logits = compute_row_logits(predictor, rows)
    return calibration.predict_labels(calibration.compute_probabilities(logits))
