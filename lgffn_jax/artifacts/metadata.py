"""Reads and writes model.json and the other files that accompany the weights in a model directory.

model.json holds everything besides the weights that inference needs. This module doesn't need JAX.
"""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import safetensors.numpy
from jaxtyping import Bool, Float, Int

from lgffn_jax.imaging.decoding import ImageSize
from lgffn_jax.imaging.ood import OodDetector
from lgffn_jax.imaging.rescaling import InputSpec
from lgffn_jax.imaging.stain_normalization import StainFit, parse_stain_fit
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture, Preprocessing
from lgffn_jax.system.atomic_io import write_bytes, write_json
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import deserialize_dataclass, serialize_dataclass

FORMAT_VERSION = 3
METADATA_FILENAME = "model.json"
WEIGHTS_FILENAME = "weights.safetensors"
TRAINING_HASHES_FILENAME = "seen.safetensors"
INT8_MODEL_FILENAME = "int8.onnx"
INT8_METRICS_FILENAME = "int8.json"
OOD_DETECTOR_FILENAME = "familiar.safetensors"
TTA_SAMPLE_FILENAME = "views.safetensors"
DERIVED_FILENAMES = (INT8_MODEL_FILENAME, INT8_METRICS_FILENAME, TTA_SAMPLE_FILENAME)
"""The files that are computed from the weights, and become stale when the weights change."""
MODEL_FILENAMES = (
    METADATA_FILENAME,
    WEIGHTS_FILENAME,
    TRAINING_HASHES_FILENAME,
    OOD_DETECTOR_FILENAME,
    *DERIVED_FILENAMES,
)
ENCODER_DIRECTORY_NAME = "encoder"
"""The subdirectory of a multiple-instance learning (MIL) model that holds its tile encoder."""

# Lower bounds that keep the log-odds finite when the decision threshold is 1 or 0.
_MIN_ODDS_DENOMINATOR = 1e-16
_MIN_ODDS = 1e-300


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The softmax temperature and decision threshold that turn logits into predictions."""

    temperature: float = 1.0
    threshold: float | None = None
    """The threshold on the positive classes' summed probability, or None to predict the argmax."""
    fitted_on: str | None = None
    # The fields above identify a calibration. Slide records store a digest of the repr, so the
    # fields below must stay out of it.
    positive_indices: tuple[int, ...] = dataclasses.field(default=(1,), repr=False)
    binary_class_names: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    """The negative and positive outcomes' names, if the threshold divides three or more classes."""
    label_map: dict[str, str] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    """The `--map` flags that were in effect when the calibration was fitted."""
    stain_fit: StainFit | None = dataclasses.field(default=None, repr=False)
    """The stain fit of the calibration images, if they were stain-normalized."""

    STORED_KEYS: ClassVar = {
        "positive_indices": "positive",
        "binary_class_names": "answers",
        "stain_fit": "site",
    }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Builds a calibration from the `calibration` object of model.json."""
        tuple_values: dict[str, Any] = {
            key: tuple(stored[key]) for key in ("positive", "answers") if key in stored
        }
        return deserialize_dataclass(
            cls, {**stored, **tuple_values, "site": parse_stain_fit(stored.get("site"))}
        )

    def compute_probabilities(
        self, logits: Float[np.ndarray, "images classes"]
    ) -> Float[np.ndarray, "images classes"]:
        """Computes the temperature-scaled softmax of `logits`.

        It uses float64, since float32 rounds confident probabilities to 1 and loses their ranking.
        """
        scaled_logits = logits.astype(np.float64) / self.temperature
        exponentials = np.exp(scaled_logits - scaled_logits.max(1, keepdims=True))
        return exponentials / exponentials.sum(1, keepdims=True)

    def compute_margins(
        self, logits: Float[np.ndarray, "images classes"]
    ) -> Float[np.ndarray, " images"]:
        """Computes each image's distance from a different prediction, in unscaled logits.

        Without a threshold, this is the gap between the two largest logits. With one, it is the
        smaller of the distance to the threshold and that gap among the classes of the predicted
        outcome, positive or negative.
        """
        if self.threshold is None:
            return np.ptp(np.sort(logits)[:, -2:], axis=1)
        is_positive = self._get_positive_mask(logits)
        scaled_logits = logits / np.float64(self.temperature)
        positive_logit = np.logaddexp.reduce(scaled_logits[:, is_positive], 1)
        negative_logit = np.logaddexp.reduce(scaled_logits[:, ~is_positive], 1)
        threshold_odds = self.threshold / max(1 - self.threshold, _MIN_ODDS_DENOMINATOR)
        threshold_logit = np.log(max(threshold_odds, _MIN_ODDS))
        threshold_margins = self.temperature * (positive_logit - negative_logit - threshold_logit)
        is_candidate = is_positive == (threshold_margins >= 0)[:, None]
        candidate_logits = np.sort(np.where(is_candidate, logits, -np.inf))
        class_margins = candidate_logits[:, -1] - candidate_logits[:, -2]
        return np.minimum(np.abs(threshold_margins), class_margins)

    def predict_labels(
        self, probabilities: Float[np.ndarray, "images classes"]
    ) -> Int[np.ndarray, " images"]:
        """Returns the index of each image's most probable class.

        A threshold first restricts the candidates to the positive or to the negative classes.
        """
        if self.threshold is None:
            return probabilities.argmax(1)
        is_predicted_positive = self.sum_positive_probabilities(probabilities) >= self.threshold
        is_candidate = self._get_positive_mask(probabilities) == is_predicted_positive[:, None]
        return np.where(is_candidate, probabilities, -1).argmax(1)

    def sum_positive_probabilities(
        self, probabilities: Float[np.ndarray, "images classes"]
    ) -> Float[np.ndarray, " images"]:
        """Sums each image's probabilities over the classes in `positive_indices`."""
        return probabilities[:, list(self.positive_indices)].sum(1)

    def _get_positive_mask(
        self, scores: Float[np.ndarray, "images classes"]
    ) -> Bool[np.ndarray, " classes"]:
        """Returns whether each column of `scores` belongs to a positive class."""
        return np.isin(np.arange(scores.shape[1]), self.positive_indices)


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """The contents of model.json: a model's architecture, inputs, classes and provenance."""

    architecture: Architecture
    classes: tuple[str, ...]
    image_size: int
    """The height and width of the network's input, in pixels."""
    patch_size: ImageSize
    """The most common size of the training images, in pixels, as (longer edge, shorter edge)."""
    patch_microns: float | None
    parameter_count: int
    training: dict[str, Any]
    """The provenance of the weights, for reports: the config, the data and the epoch."""
    calibration: Calibration = Calibration()
    tta_view_count: int = 1
    """The number of flipped and rotated views whose logits test-time augmentation averages."""
    preprocessing: Preprocessing = IMAGENET_PREPROCESSING
    feature_spec: dict[str, Any] | None = None
    """The encoder and width of a MIL model's tile features. None for a patch-level model."""
    reference_stain_fit: StainFit | None = None
    """The stain fit of the training patches, if other sites' images are normalized to it."""

    STORED_KEYS: ClassVar = {
        "parameter_count": "parameters",
        "tta_view_count": "views",
        "feature_spec": "features",
        "reference_stain_fit": "stains",
    }

    @property
    def item_name(self) -> str:
        """The plural noun for what the model classifies, for messages."""
        return "slides" if self.feature_spec else "images"

    @property
    def is_ordered(self) -> bool:
        """Whether the classes are ordinal grades, listed from lowest to highest."""
        return len(self.classes) > 2 and bool(self.training["data"].get("class_order"))

    @property
    def input_spec(self) -> InputSpec:
        """The patch size, physical scale and input size that images are rescaled to."""
        return InputSpec(self.patch_size, self.patch_microns, self.image_size)

    def save(self, directory: Path) -> None:
        """Writes model.json in `directory`."""
        stored = serialize_dataclass(self)
        sizes = {key: stored.pop(key) for key in ("image_size", "patch_size")}
        preprocessing = {**sizes, "resize": "bicubic", **stored.pop("preprocessing")}
        write_json(
            directory / METADATA_FILENAME,
            {
                "format_version": FORMAT_VERSION,
                "positive_class": self.classes[1] if len(self.classes) == 2 else None,
                "preprocessing": preprocessing,
                **stored,
            },
        )


def find_model_directory(model: str | os.PathLike[str]) -> Path:
    """Returns the absolute model directory for `model`, a local model or run directory.

    Raises:
        UserError: Neither `model` nor its `model` subdirectory has metadata and weights.
    """
    path = Path(model).expanduser().absolute()
    for directory in (path, path / "model"):
        if (directory / METADATA_FILENAME).is_file() and (directory / WEIGHTS_FILENAME).is_file():
            return directory
    if not path.exists():
        raise UserError(f"The model {model} doesn't exist.")
    raise UserError(
        f"{model} has no {METADATA_FILENAME} and {WEIGHTS_FILENAME}. "
        "Pass a run directory that has finished an epoch, or the model directory inside one."
    )


def load_metadata(directory: Path) -> ModelMetadata:
    """Reads model.json from `directory`, in any format version up to `FORMAT_VERSION`.

    Raises:
        UserError: The file is corrupt or comes from a newer release.
    """
    try:
        stored = json.loads((directory / METADATA_FILENAME).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{directory} is from a newer release of lgffn_jax. Upgrade to open it."
            )
        architecture = stored["architecture"]
        preprocessing = stored["preprocessing"]
        if preprocessing["resize"] != "bicubic":
            raise ValueError(f"preprocessing.resize is {preprocessing['resize']!r}, not 'bicubic'")
        mean = np.reshape(preprocessing["mean"], 3).astype(float)
        std = np.reshape(preprocessing["deviation"], 3).astype(float)
        size_multiple = preprocessing.get("side_multiple", IMAGENET_PREPROCESSING.size_multiple)
        longer_edge, shorter_edge = preprocessing["patch_size"]
        return ModelMetadata(
            architecture=Architecture.from_json(architecture),
            classes=tuple(stored["classes"]),
            image_size=int(preprocessing["image_size"]),
            patch_size=(longer_edge, shorter_edge),
            patch_microns=stored["patch_microns"],
            parameter_count=stored["parameters"],
            training=stored["training"],
            calibration=Calibration.from_json(stored["calibration"]),
            tta_view_count=stored["views"] if stored["format_version"] > 1 else 1,
            preprocessing=Preprocessing(tuple(mean.tolist()), tuple(std.tolist()), size_multiple),
            feature_spec=stored.get("features"),
            reference_stain_fit=parse_stain_fit(stored.get("stains")),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise build_corrupt_file_error(directory / METADATA_FILENAME, error) from None


def build_corrupt_file_error(path: Path, error: Exception) -> UserError:
    """Builds the `UserError` for a model file at `path` that failed to load with `error`."""
    return UserError(f"{path} is corrupt ({type(error).__name__}: {error}). Copy the model again.")


def save_training_hashes(
    directory: Path, hashes_by_split: dict[str, Int[np.ndarray, " _"]]
) -> None:
    """Saves the unique pixel hashes of the images that a model was fitted on, by split."""
    write_bytes(
        directory / TRAINING_HASHES_FILENAME,
        safetensors.numpy.save(
            {split: np.unique(hashes) for split, hashes in hashes_by_split.items()}
        ),
    )


def load_training_hashes(directory: Path) -> dict[str, Int[np.ndarray, " _"]]:
    """Loads the pixel hashes of the images that a model was fitted on, by split."""
    try:
        return safetensors.numpy.load_file(directory / TRAINING_HASHES_FILENAME)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise build_corrupt_file_error(directory / TRAINING_HASHES_FILENAME, error) from None


def save_ood_detector(directory: Path, detector: OodDetector) -> None:
    """Saves a model's out-of-distribution (OOD) detector in `directory`."""
    write_bytes(
        directory / OOD_DETECTOR_FILENAME, safetensors.numpy.save(serialize_dataclass(detector))
    )


def load_ood_detector(directory: Path) -> OodDetector | None:
    """Loads a model's out-of-distribution (OOD) detector, or returns None if it has none."""
    if not (directory / OOD_DETECTOR_FILENAME).exists():
        return None
    try:
        return deserialize_dataclass(
            OodDetector, safetensors.numpy.load_file(directory / OOD_DETECTOR_FILENAME)
        )
    except (safetensors.SafetensorError, TypeError) as error:
        raise build_corrupt_file_error(directory / OOD_DETECTOR_FILENAME, error) from None


class TtaSample(NamedTuple):
    """Per-view logits of validation patches, for adaptive test-time augmentation (TTA).

    They show when a single view is enough to decide a patch.
    """

    logits: Float[np.ndarray, "images views classes"]
    labels: Int[np.ndarray, " images"]

    def save(self, directory: Path) -> None:
        """Writes the sample in `directory`, with the field names as safetensors keys."""
        write_bytes(directory / TTA_SAMPLE_FILENAME, safetensors.numpy.save(self._asdict()))


def load_tta_sample(directory: Path, metadata: ModelMetadata) -> TtaSample | None:
    """Loads a model's TTA sample, truncated to the first `metadata.tta_view_count` views.

    Returns:
        The sample, or None if the model uses a single view or has no sample.

    Raises:
        UserError: The file is corrupt, or has too few views or non-finite logits.
    """
    if metadata.tta_view_count == 1 or not (directory / TTA_SAMPLE_FILENAME).exists():
        return None
    try:
        sample = TtaSample(**safetensors.numpy.load_file(directory / TTA_SAMPLE_FILENAME))
        logits = sample.logits.reshape(len(sample.labels), -1, len(metadata.classes))
        if logits.shape[1] < metadata.tta_view_count or not np.isfinite(logits).all():
            raise ValueError(f"expected finite logits for {metadata.tta_view_count} TTA views")
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise build_corrupt_file_error(directory / TTA_SAMPLE_FILENAME, error) from None
    return sample._replace(logits=logits[:, : metadata.tta_view_count])


def load_int8_metrics(directory: Path) -> dict[str, Any] | None:
    """Returns the metrics that `quantise` stored in a model directory, or None if it has none."""
    path = directory / INT8_METRICS_FILENAME
    return json.loads(path.read_bytes()) if path.exists() else None


def format_int8_metrics(metrics: dict[str, Any]) -> str:
    """Returns a sentence that compares a model's accuracy in int8 and in float32."""
    return (
        f"int8 on {metrics['validation_images']:,} validation images: accuracy "
        f"{metrics['int8_accuracy']:.2%} against {metrics['float32_accuracy']:.2%} in float32, "
        f"with {metrics['agreement']:.2%} of predictions the same."
    )
