"""Runs a multiple-instance learning (MIL) model: a tile encoder, then pooling over the tiles."""

import functools
import os
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Float

from lgffn_jax.artifacts.metadata import (
    ENCODER_DIRECTORY_NAME,
    METADATA_FILENAME,
    build_corrupt_file_error,
)
from lgffn_jax.data.bags import BUCKET_SIZE_MULTIPLE, BagBatch
from lgffn_jax.data.feature_files import (
    FeatureMatrix,
    FeatureSpec,
    describe_invalid_values,
    is_feature_file,
    open_feature_file,
)
from lgffn_jax.imaging.decoding import UnreadableImageError
from lgffn_jax.imaging.mpp import ImageFile
from lgffn_jax.inference.predictor import Prediction, PredictionOrError, Predictor
from lgffn_jax.inference.slide_features import (
    get_or_compute_slide_features,
    resolve_ink_mode,
    validate_feature_coverage,
)
from lgffn_jax.slides.discovery import create_slide_path_resolver, find_slides
from lgffn_jax.slides.slide_table import read_slide_table
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import deserialize_dataclass
from lgffn_jax.system.table_reader import TableSource


class SlidePrediction(NamedTuple):
    """A slide-level prediction, with each tile's contribution to it."""

    logits: Float[np.ndarray, " classes"]
    probabilities: Float[np.ndarray, " classes"]
    log_odds: Float[np.ndarray, " classes"]
    """Each class's calibrated logit, minus the mean of the other classes' calibrated logits."""
    attention: Float[np.ndarray, " tiles"]
    """Each tile's pooling weight."""
    evidence: Float[np.ndarray, "tiles classes"]
    """Each tile's log-odds. `attention @ evidence` equals the slide's `log_odds`."""
    embedding: Float[np.ndarray, " hidden"]


class MilPredictor(Predictor):
    """A trained slide-level MIL model, loaded for inference.

    `predict`, `predict_logits` and `embed` return one row for each slide, .h5 feature file or
    (tiles, width) feature array.
    """

    inference_plan: Any = types.SimpleNamespace(
        engine=types.SimpleNamespace(name="jax"), precision="float32"
    )
    """A stub with the fields of `InferencePlan` that reports read."""

    @property
    def feature_spec(self) -> FeatureSpec:
        """The encoder, feature dimension and tile scale that the model was trained on."""
        try:
            return deserialize_dataclass(FeatureSpec, self.metadata.feature_spec or {})
        except TypeError as error:
            raise build_corrupt_file_error(self.directory / METADATA_FILENAME, error) from None

    @functools.cached_property
    def encoder(self) -> Predictor:
        """The tile encoder in the model directory, loaded on first use."""
        if not (self.directory / ENCODER_DIRECTORY_NAME).is_dir():
            raise UserError(
                f"{self.directory} has no encoder, so it can't read slides. It was trained on "
                f"feature files ({self.feature_spec}): pass .h5 files extracted in the same way."
            )
        # Use "auto", as in training, regardless of `self.precision`: the features must match.
        return Predictor(self.directory / ENCODER_DIRECTORY_NAME, "auto", self.batch_size)

    def validate_feature_file(self, path: str | Path) -> None:
        """Raises `UnreadableImageError` unless the .h5 file at `path` matches `feature_spec`."""
        file_spec = open_feature_file(path).feature_spec
        if not file_spec.is_compatible_with(self.feature_spec):
            raise UnreadableImageError(
                path, f"{file_spec}, but the model expects {self.feature_spec}"
            )

    def weigh(self, features: FeatureMatrix) -> SlidePrediction:
        """Classifies one slide from its tile features, and attributes the result to the tiles.

        Args:
            features: A (tiles, width) array from the encoder that the model was trained with.

        Returns:
            The slide's `probabilities` and `log_odds`, and each tile's `attention` and `evidence`.
            `attention @ evidence` equals `log_odds`.

        Raises:
            UserError: If `features` has the wrong shape or no rows, is all zeros, or has a value
                that is NaN, infinite or at least 2**31 in magnitude.
        """
        features = np.asarray(features, np.float32)
        width = self.feature_spec.feature_dim
        if features.shape[1:] != (width,) or not len(features):
            raise UserError(
                f"A slide's `features` must have shape (tiles, {width}), with at least one tile. "
                f"These have shape {features.shape}."
            )
        if reason := describe_invalid_values(features):
            raise UserError(f"The `features` array has {reason}. Extract the features again.")
        tile_count = len(features)
        # Pad to a power of two, so that few shapes need compiling.
        padded_count = max(BUCKET_SIZE_MULTIPLE, 1 << (tile_count - 1).bit_length())
        bag = BagBatch(
            np.pad(features, [(0, padded_count - tile_count), (0, 0)]),
            np.arange(padded_count) < tile_count,
        )
        logits, embedding, attention, tile_logits = self._compiled_forward(bag)
        calibration = self.metadata.calibration

        def compute_log_odds(logits: np.ndarray) -> np.ndarray:
            """Returns each logit minus the mean of the other classes', over the temperature."""
            other_classes_mean = (logits.sum(-1, keepdims=True) - logits) / (len(self.classes) - 1)
            return (logits - other_classes_mean) / calibration.temperature

        return SlidePrediction(
            logits=logits,
            probabilities=calibration.compute_probabilities(logits[None])[0],
            log_odds=compute_log_odds(logits),
            attention=attention[:tile_count],
            evidence=compute_log_odds(tile_logits[:tile_count]),
            embedding=embedding,
        )

    @functools.cached_property
    def _compiled_forward(self) -> Callable[[BagBatch], Iterable[np.ndarray]]:
        """A compiled function from one bag to its logits, embedding, attention and tile logits."""
        import jax  # Imported lazily, because loading a model doesn't need JAX.

        from lgffn_jax.artifacts.serialization import load_network

        network: Any = load_network(self.directory, self.metadata)

        @jax.jit
        def forward_single_bag(network: Any, bag: Any) -> Any:
            """Adds a batch axis to `bag`, and returns the network's `MilOutputs`."""
            return network.forward_with_attribution(BagBatch(*(array[None] for array in bag)))

        def run_forward(bag: BagBatch) -> Iterable[np.ndarray]:
            """Returns the outputs for `bag` as NumPy arrays, without the batch axis."""
            with jax.default_matmul_precision("float32"):  # A GPU would otherwise round to TF32.
                return (output[0] for output in jax.device_get(forward_single_bag(network, bag)))

        return run_forward

    def reload_metadata(self) -> None:
        """Rereads the model directory, and discards the compiled forward pass."""
        super().reload_metadata()
        vars(self).pop("_compiled_forward", None)

    @functools.cached_property
    def embedding_width(self) -> int:
        """The length of a slide's embedding, measured by running the model on one tile."""
        return len(self.weigh(np.ones((1, self.feature_spec.feature_dim))).embedding)

    def _expand_inputs(self, images: Any) -> Iterable[Any]:
        """Expands `images` as `Predictor` does, except that a 2D array is one slide's features."""
        if isinstance(images, np.ndarray) and images.ndim == 2:
            return [images]
        return super()._expand_inputs(images)

    def _read_table_inputs(self, table_source: TableSource) -> list[ImageFile]:
        """Reads the slide or feature file of each row of a table of slides."""
        path_resolver = create_slide_path_resolver(table_source, None, include_feature_files=True)
        slides, _ = read_slide_table(table_source, path_resolver)
        return [ImageFile(str(slide.path), slide.mpp) for slide in slides]

    def _list_directory_inputs(self, directory: Path) -> list[ImageFile]:
        """Lists the slides and feature files under `directory`."""
        slides = find_slides(directory, include_feature_files=True).slides
        return [ImageFile(str(slide.path)) for slide in slides]

    def iter_predictions_or_errors(
        self,
        images: Iterable[Any],
        resize_any: bool = False,
        mpp: float | None = None,
        adaptive: bool = False,
    ) -> Iterator[PredictionOrError]:
        """Yields each slide's prediction or read error, in input order.

        `resize_any` and `adaptive` apply only to patch-level models, and are ignored.
        """
        for slide in images:
            try:
                prediction = self.weigh(self._load_features(slide, mpp))
                yield Prediction(
                    prediction.logits, prediction.embedding, is_ood=None, is_force_resized=False
                )
            except UnreadableImageError as error:
                yield error

    def _load_features(self, slide: Any, mpp: float | None) -> FeatureMatrix:
        """Returns the tile features of an array, an .h5 file or a slide, embedding it if needed."""
        if isinstance(slide, str | os.PathLike):
            slide = ImageFile(os.path.abspath(os.path.expanduser(slide)))
        if not isinstance(slide, ImageFile):
            return slide
        path = Path(slide.path)
        if is_feature_file(path):
            self.validate_feature_file(path)
        else:
            slide_with_mpp = ImageFile(slide.path, mpp or slide.mpp)
            path = get_or_compute_slide_features(
                self.encoder,
                self.feature_spec,
                slide_with_mpp,
                title=path.name,
                ink=resolve_ink_mode(self.metadata),
            )
        feature_file = open_feature_file(path)
        validate_feature_coverage(slide.path, feature_file)
        return feature_file.read_features()

    def get_input_notes(self, files: Iterable[ImageFile]) -> list[str]:
        """Returns no notes, because those of `Predictor` concern patch-level input."""
        return []

    def _reject_patch_method(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        """Raises `UserError` in place of each method that needs a patch-level model."""
        raise UserError(
            f"{self.directory} is a slide-level multiple-instance learning (MIL) model, but this "
            "operation needs a patch-level model. Use `score_slide` to map each tile's evidence, "
            "or `weigh` to get it as an array."
        )

    explain = unfamiliar = preprocess_image = load_and_crop_image = _reject_patch_method
