"""Defines `Predictor`, which `lgffn_jax.load` returns and every scoring command uses."""

import copy
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from lgffn_jax.artifacts.hub import resolve_model_directory
from lgffn_jax.artifacts.metadata import load_metadata, load_ood_detector
from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.data.parallel_read import FILES_PER_TASK
from lgffn_jax.data.sources.unlabeled import collect_input_images, read_table_images
from lgffn_jax.imaging.decoding import (
    RgbImage,
    UnreadableImageError,
    catch_unreadable_images,
    convert_to_rgb,
)
from lgffn_jax.imaging.mpp import ImageFile, read_image_mpp, validate_mpp
from lgffn_jax.imaging.rescaling import CropResult
from lgffn_jax.imaging.stain_normalization import normalize_stains, sample_fit_indices
from lgffn_jax.inference import PRECISIONS
from lgffn_jax.inference.engine_selection import InferencePlan, build_inference_plan
from lgffn_jax.inference.stain_adaptation import (
    SINGLE_CLASS_NOTE,
    StainAdaptation,
    fit_stain_adaptation,
    get_stored_stain_adaptation,
)
from lgffn_jax.inference.tta_scheduler import InferenceRequest, run_passes
from lgffn_jax.system.errors import UserError, format_name_suggestion
from lgffn_jax.system.prefetch import map_in_threads
from lgffn_jax.system.table_reader import DataFrameSource, TableSource, resolve_table_source

if TYPE_CHECKING:
    from lgffn_jax.inference.explain.explanation import Explanation
    from lgffn_jax.inference.explain.grad_cam import Explainer

NO_OOD_DETECTOR_NOTE = (
    "The model has no out-of-distribution (OOD) detector, so images can't be flagged as "
    "`unfamiliar`. Run its training command again to add one."
)
NO_TRAINING_MPP_NOTE = (
    "The model was trained without data.mpp, so the images' scale can't be checked."
)

ImageInput = str | os.PathLike[str] | ImageFile | np.ndarray | Image.Image
ImageInputs = Iterable[ImageInput] | str | os.PathLike[str]


class Prediction(NamedTuple):
    """The outputs and quality flags for one image."""

    logits: Float[np.ndarray, " classes"]
    embeddings: Float[np.ndarray, " width"]
    is_ood: bool | None
    """Whether the image is out-of-distribution, or None if the model has no OOD detector."""
    is_force_resized: bool
    """Whether the image was accepted only because of `resize_any`."""
    tta_view_count: int = 1
    """The number of test-time augmentation (TTA) views that were averaged."""


class PreprocessedImage(NamedTuple):
    """An image that is ready for the network, with the quality flags of `Prediction`."""

    pixels: RgbImage
    """The cropped, stain-normalized and resized pixels."""
    is_ood: bool | None
    is_force_resized: bool


PredictionOrError = Prediction | UnreadableImageError


class Predictor:
    """A trained patch-level model, loaded for inference.

    `precision` and `batch_size` are as in `lgffn_jax.load`.

    Attributes:
        classes: The class names, in the order of the probability columns.
        site: The stain normalization that is applied to input images. While it is None, a model
            that normalizes stains fits them anew on the images of each call.
    """

    site: StainAdaptation | None = None
    _parent: "Predictor | None" = None
    """The predictor that this one was copied from, whose engines and explainer it reuses."""

    def __init__(
        self, model: str | os.PathLike[str], precision: str = "auto", batch_size: int | None = None
    ) -> None:
        if precision not in PRECISIONS:
            suggestion = format_name_suggestion(precision, PRECISIONS)
            raise UserError(f"Unknown precision {precision}. {suggestion}")
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise UserError(
                f"batch_size (--batch-size) must be a positive integer, not {batch_size!r}."
            )
        self.directory = resolve_model_directory(model)
        self.precision = precision
        self.batch_size = batch_size
        self.reload_metadata()

    def reload_metadata(self) -> None:
        """Rereads the model directory, and discards the cached engines and explainer."""
        self.metadata = load_metadata(self.directory)
        self.ood_detector = load_ood_detector(self.directory)
        self.classes = self.metadata.classes
        self.site = get_stored_stain_adaptation(self.metadata)
        self._parent = None
        for property_name in ("inference_plan", "explainer"):
            vars(self).pop(property_name, None)

    @functools.cached_property
    def inference_plan(self) -> InferencePlan:
        """The engines and inference passes for this model, built on first use."""
        if self._parent:
            return self._parent.inference_plan
        return build_inference_plan(self.directory, self.metadata, self.precision, self.batch_size)

    def _expand_inputs(self, images: Any) -> Iterable[ImageInput]:
        """Expands one path, directory or table into its inputs. A table gives one for each row."""
        if table_source := resolve_table_source(images):
            files = self._read_table_inputs(table_source)
            # The table reader skips empty rows, which would misalign the results with a DataFrame.
            if isinstance(table_source, DataFrameSource) and len(files) != len(images):
                raise UserError(
                    f"The DataFrame has no path in {len(images) - len(files):,} of its "
                    f"{len(images):,} rows. Remove those rows."
                )
            return files
        if isinstance(images, str | os.PathLike):
            return self._list_directory_inputs(Path(images)) if os.path.isdir(images) else [images]
        return images

    def _read_table_inputs(self, table_source: TableSource) -> list[ImageFile]:
        """Reads the image of each row of a manifest."""
        return read_table_images(table_source)

    def _list_directory_inputs(self, directory: Path) -> list[ImageFile]:
        """Lists the images under `directory`, without segmentation masks."""
        return list(collect_input_images(directory, ()))

    def at_site(self, images: ImageInputs, *, mpp: float | None = None) -> Self:
        """Fits stain normalization once on one site's images, for reuse in later calls.

        Args:
            images: A sample of the site's images, in any form that `predict` takes. Files that
                can't be read are skipped.
            mpp: The images' µm per pixel. It overrides the files' metadata.

        Returns:
            A copy of this model that uses the fit for everything that it scores. Its `site.note`
            says whether stains are normalized. If this model doesn't normalize stains, or its
            `site` is already set, the model itself is returned.

        Raises:
            UserError: If a directory has no images, a manifest is invalid, an array isn't uint8
                RGB, or `mpp` is out of range.
        """
        if self.site or not self.metadata.reference_stain_fit:
            return self
        inputs = list(self._expand_inputs(images))
        if all(isinstance(image, str | os.PathLike | ImageFile) for image in inputs):
            inputs.sort(key=lambda file: file.path if isinstance(file, ImageFile) else str(file))
        load_crop_or_error = catch_unreadable_images(
            functools.partial(self.load_and_crop_image, resize_any=True, mpp=mpp)
        )
        crops = (load_crop_or_error(inputs[index]) for index in sample_fit_indices(len(inputs)))
        patches = [crop.patch for crop in crops if isinstance(crop, CropResult)]
        return self.copy_with_stain_adaptation(
            fit_stain_adaptation(patches, self.metadata, self.ood_detector)
        )

    def copy_with_stain_adaptation(self, adaptation: StainAdaptation | None) -> Self:
        """Returns a copy whose `site` is `adaptation`, and which reuses this model's engines."""
        predictor = copy.copy(self)
        predictor.site = adaptation
        predictor._parent = self
        return predictor

    def normalize_stains(self, patch: RgbImage) -> RgbImage:
        """Maps `patch` from the stains of `site` to the training stains, if both were fitted."""
        reference_fit = self.metadata.reference_stain_fit
        if self.site and self.site.stain_fit and reference_fit:
            return normalize_stains(patch, self.site.stain_fit, reference_fit)
        return patch

    def _adapt_to_images(
        self, images: ImageInputs, mpp: float | None
    ) -> tuple[Self, Iterable[ImageInput]]:
        """Returns the predictor adapted to the stains of `images`, and the expanded images."""
        inputs = self._expand_inputs(images)
        if self.metadata.reference_stain_fit and not self.site:
            # Hold the images in memory only if they are iterated twice: to fit, then to score.
            inputs = list(inputs)
        return self.at_site(inputs, mpp=mpp), inputs

    def predict(
        self, images: ImageInputs, *, resize_any: bool = False, mpp: float | None = None
    ) -> Float[np.ndarray, "images classes"]:
        """Predicts the calibrated class probabilities of each image.

        Args:
            images: Paths, PIL images or a uint8 (N, H, W, 3) array; or one directory, manifest or
                DataFrame. A table gives one result for each row, even if a path is repeated. A
                multiple-instance learning (MIL) model takes slides, .h5 feature files or
                (tiles, width) feature arrays instead.
            resize_any: Whether to resize, rather than reject, an image whose size or scale is far
                from that of the training patches.
            mpp: The images' µm per pixel. It overrides the files' metadata.

        Returns:
            A float32 (N, classes) array, with columns in the order of `classes`.

        Raises:
            UserError: If an image can't be read, if its size or scale doesn't suit the model and
                `resize_any` is false, or if `mpp` is out of range.
        """
        logits = self.predict_logits(images, resize_any=resize_any, mpp=mpp)
        return self.metadata.calibration.compute_probabilities(logits).astype(np.float32)

    def decide(self, probabilities: Float[np.ndarray, "images classes"]) -> list[str]:
        """Converts probabilities to class names, at the model's decision threshold if it has one.

        Args:
            probabilities: An (N, classes) array, as `predict` returns.

        Returns:
            The predicted class name of each row.

        Raises:
            IndexError: If `probabilities` is a single one-dimensional row.
        """
        return [
            self.classes[index] for index in self.metadata.calibration.predict_labels(probabilities)
        ]

    def predict_logits(
        self, images: ImageInputs, *, resize_any: bool = False, mpp: float | None = None
    ) -> Float[np.ndarray, "images classes"]:
        """Predicts float32 logits, before temperature scaling. Arguments are as in `predict`."""
        predictor, images = self._adapt_to_images(images, mpp)
        predictions = predictor.iter_predictions(images, resize_any, mpp, adaptive=True)
        rows = [prediction.logits for prediction in predictions]
        return np.array(rows, np.float32).reshape(-1, len(self.classes))

    def embed(
        self, images: ImageInputs, *, resize_any: bool = False, mpp: float | None = None
    ) -> Float[np.ndarray, "images width"]:
        """Computes the embedding of each image.

        An embedding concatenates each branch's last feature map, averaged over positions and over
        test-time augmentation (TTA) views. A MIL model returns each slide's pooled embedding.

        Args:
            images: The images, in any form that `predict` takes.
            resize_any: Whether to resize, rather than reject, an image whose size or scale is far
                from that of the training patches.
            mpp: The images' µm per pixel. It overrides the files' metadata.

        Returns:
            A float32 (N, width) array.

        Raises:
            UserError: If an image or `mpp` is rejected, as in `predict`.
        """
        width = self.embedding_width
        predictor, images = self._adapt_to_images(images, mpp)
        predictions = predictor.iter_predictions(images, resize_any, mpp)
        rows = [prediction.embeddings for prediction in predictions]
        return np.array(rows, np.float32).reshape(-1, width)

    @functools.cached_property
    def embedding_width(self) -> int:
        """The length of an embedding, measured by running the model on a black image."""
        black_image = np.zeros((self.metadata.image_size, self.metadata.image_size, 3), np.uint8)
        return len(next(self.iter_predictions([black_image], resize_any=True)).embeddings)

    def unfamiliar(
        self, images: ImageInputs, *, resize_any: bool = False, mpp: float | None = None
    ) -> Bool[np.ndarray, " images"]:
        """Flags out-of-distribution (OOD) images, whose predictions are unreliable.

        Args:
            images: The images, in any form that `predict` takes.
            resize_any: Whether to resize, rather than reject, an image whose size or scale is far
                from that of the training patches.
            mpp: The images' µm per pixel. It overrides the files' metadata.

        Returns:
            A bool (N,) array that is true where an image is unlike the training patches.

        Raises:
            UserError: If the model has no OOD detector or is a MIL model, or if an image or `mpp`
                is rejected, as in `predict`.
        """
        if self.ood_detector is None:
            raise UserError(NO_OOD_DETECTOR_NOTE)
        predictor, images = self._adapt_to_images(images, mpp)
        preprocessed = (predictor.preprocess_image(image, resize_any, mpp) for image in images)
        return np.array([image.is_ood for image in preprocessed], bool)

    def explain(
        self,
        images: ImageInputs,
        *,
        target: str | None = None,
        resize_any: bool = False,
        mpp: float | None = None,
    ) -> list["Explanation"]:
        """Computes each image's Grad-CAM maps and the fuse blocks' attention maps.

        Args:
            images: The images, in any form that `predict` takes.
            target: The name of the class that Grad-CAM explains. The default is each image's
                predicted class.
            resize_any: Whether to resize, rather than reject, an image whose size or scale is far
                from that of the training patches.
            mpp: The images' µm per pixel. It overrides the files' metadata.

        Returns:
            One `Explanation` for each image. A notebook displays it as a figure.

        Raises:
            UserError: If `target` isn't one of `classes`, if this is a MIL model, or if an image
                or `mpp` is rejected, as in `predict`.
        """
        target_index = None if target is None else self.get_class_index(target)
        predictor, images = self._adapt_to_images(images, mpp)
        patches = (
            predictor.normalize_stains(self.load_and_crop_image(image, resize_any, mpp).patch)
            for image in images
        )
        return list(self.explainer.explain(patches, target_index))

    @functools.cached_property
    def explainer(self) -> "Explainer":
        """The Grad-CAM explainer for this model, built on first use."""
        if self._parent:
            return self._parent.explainer
        # Imported lazily, because prediction doesn't need JAX.
        from lgffn_jax.artifacts.serialization import load_network
        from lgffn_jax.inference.explain.grad_cam import Explainer

        return Explainer(
            load_network(self.directory, self.metadata), self.metadata, self.ood_detector
        )

    def get_class_index(self, name: str) -> int:
        """Returns the index of the class `name`, comparing names after `normalize_name`."""
        normalized_names = list(map(normalize_name, self.classes))
        if normalize_name(name) not in normalized_names:
            raise UserError(
                f"The model has no class {name}. {format_name_suggestion(name, self.classes)}"
            )
        return normalized_names.index(normalize_name(name))

    def iter_predictions(
        self,
        images: ImageInputs,
        resize_any: bool = False,
        mpp: float | None = None,
        adaptive: bool = False,
    ) -> Iterator[Prediction]:
        """Yields each image's prediction, and raises `UnreadableImageError` at an unusable image.

        It runs in constant memory, so it doesn't fit stains: call `at_site` first for that.
        """
        inputs = self._expand_inputs(images)
        for result in self.iter_predictions_or_errors(inputs, resize_any, mpp, adaptive):
            if isinstance(result, UnreadableImageError):
                raise result
            yield result

    def iter_predictions_or_errors(
        self,
        images: Iterable[ImageInput],
        resize_any: bool = False,
        mpp: float | None = None,
        adaptive: bool = False,
    ) -> Iterator[PredictionOrError]:
        """Yields each image's prediction or read error, in input order and in constant memory.

        `adaptive` enables adaptive TTA, which may stop before the last view. It is suitable for
        predicting labels, but not for computing embeddings.
        """
        plan = self.inference_plan
        engine = plan.engine
        preprocess_or_error = catch_unreadable_images(
            functools.partial(self.preprocess_image, resize_any=resize_any, mpp=mpp)
        )
        # Decoding is slower than GPU inference, so split each batch into tasks of at most
        # `FILES_PER_TASK` files, for many threads.
        tasks = itertools.batched(images, min(engine.batch_size, FILES_PER_TASK))
        tasks_per_batch = math.ceil(engine.batch_size / FILES_PER_TASK)
        prefetch_count = 2 * engine.max_pending_batches * tasks_per_batch
        task_results = map_in_threads(
            lambda task: list(map(preprocess_or_error, task)), tasks, prefetch_count
        )
        images_for_requests, images_for_results = itertools.tee(
            itertools.chain.from_iterable(task_results)
        )

        def build_request(image: PreprocessedImage | UnreadableImageError) -> InferenceRequest:
            """Pairs the pixels of `image` with its passes. An unreadable image gets none."""
            if isinstance(image, UnreadableImageError):
                return None, ()
            # The adaptive TTA margins were validated on in-distribution patches only.
            if adaptive and not image.is_ood:
                return image.pixels, plan.adaptive_passes
            return image.pixels, plan.full_passes

        results = run_passes(map(build_request, images_for_requests), self.metadata.calibration)
        for outputs, image in zip(results, images_for_results, strict=True):
            if isinstance(image, UnreadableImageError):
                yield image
            elif outputs:
                yield Prediction(
                    logits=outputs.logits,
                    embeddings=outputs.embeddings,
                    is_ood=image.is_ood,
                    is_force_resized=image.is_force_resized,
                    tta_view_count=outputs.tta_view_count,
                )

    def preprocess_image(
        self, image: ImageInput, resize_any: bool, mpp: float | None = None
    ) -> PreprocessedImage:
        """Loads, crops, stain-normalizes and resizes `image`, and runs the OOD detector on it."""
        input_spec = self.metadata.input_spec
        patch, is_force_resized = self.load_and_crop_image(image, resize_any, mpp)
        patch = self.normalize_stains(patch)
        is_ood = input_spec.is_ood(patch, self.ood_detector)
        return PreprocessedImage(input_spec.resize_for_network(patch), is_ood, is_force_resized)

    def load_and_crop_image(
        self, image: Any, resize_any: bool, mpp: float | None = None
    ) -> CropResult:
        """Loads `image` as RGB, and crops it to the field of view of the training patches.

        Raises:
            UnreadableImageError: If the image can't be decoded, or if its size or scale makes
                predictions unreliable and `resize_any` is false.
            UserError: If `mpp` is out of range, or an array isn't uint8 (H, W, 3).
        """
        validate_mpp("mpp", mpp)
        if isinstance(image, str | os.PathLike):
            image = ImageFile(os.fspath(image))
        name = "An image"
        resize_option = "resize_any=True"
        if isinstance(image, ImageFile):
            name = image.path
            resize_option = "--resize-any"
            patch, mpp = ImageFile(name, mpp or image.mpp).read_image()
        elif isinstance(image, Image.Image):
            mpp = mpp or read_image_mpp(image)
            patch = convert_to_rgb(image.copy(), name)
        else:
            patch = np.asarray(image)
            if patch.dtype != np.uint8 or patch.ndim != 3 or patch.shape[2] != 3 or not patch.size:
                raise UserError(
                    "`images` must be paths or a uint8 (N, H, W, 3) array, "
                    f"but one of the N images is {patch.dtype} {patch.shape}."
                )
        return self.metadata.input_spec.crop_to_scale(
            name, patch, mpp, None if resize_any else resize_option
        )

    def get_input_notes(self, files: Iterable[ImageFile]) -> list[str]:
        """Returns notes on the checks that can't run on `files`, and on stain normalization."""
        notes = []
        if self.ood_detector is None:
            notes.append(NO_OOD_DETECTOR_NOTE)
        if self.metadata.patch_microns is None and any(file.mpp for file in files):
            notes.append(NO_TRAINING_MPP_NOTE)
        if self.site:
            notes.append(self.site.note)
        return notes

    def get_label_notes(self, labels: Iterable[object]) -> list[str]:
        """Returns a warning if stains were fitted on the inputs and `labels` has only one class."""
        has_stain_fit = self.site and self.site.stain_fit
        if not has_stain_fit or self.metadata.calibration.stain_fit:
            return []
        unique_labels = set(labels)
        if len(unique_labels) == 1 and "" not in unique_labels:
            return [SINGLE_CLASS_NOTE]
        return []
