"""Trains a multiple-instance learning (MIL) model on slide-level labels.

It also loads the cohort: slides are embedded unless they have .h5 files, then validated and split.
"""

import contextlib
import dataclasses
import functools
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lgffn_jax.artifacts.leakage import save_pretraining_index
from lgffn_jax.artifacts.metadata import (
    ENCODER_DIRECTORY_NAME,
    METADATA_FILENAME,
    OOD_DETECTOR_FILENAME,
    TRAINING_HASHES_FILENAME,
    WEIGHTS_FILENAME,
    load_metadata,
)
from lgffn_jax.artifacts.run_directory import INITIALIZATION_DIRECTORY_NAME
from lgffn_jax.compute.devices import is_lead_process
from lgffn_jax.data.bags import BagDataLoader, BagStore
from lgffn_jax.data.classes import relabel_manifest, resolve_classes
from lgffn_jax.data.discovery import DataSource
from lgffn_jax.data.feature_files import FeatureSpec
from lgffn_jax.data.loader import DataLoader
from lgffn_jax.data.manifest import TRAIN
from lgffn_jax.imaging.rescaling import InputSpec
from lgffn_jax.inference.mil_predictor import MilPredictor
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.slide_features import build_feature_spec, find_encoder_directory
from lgffn_jax.models.base import Classifier
from lgffn_jax.models.registry import build_mil_model
from lgffn_jax.slides.cohort import load_cohort_manifest
from lgffn_jax.system.atomic_io import write_atomically, write_json
from lgffn_jax.system.cache import get_cache_root
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import serialize_dataclass
from lgffn_jax.workflows.encoders import compute_encoder_id, load_encoder
from lgffn_jax.workflows.load_bags import (
    MIXED_FEATURES_MESSAGE,
    load_or_embed_bags,
    load_precomputed_bags,
)
from lgffn_jax.workflows.training.dataset import Dataset
from lgffn_jax.workflows.training.initialization import SOURCES_FILENAME, iter_source_provenance
from lgffn_jax.workflows.training.run_config import RunConfig
from lgffn_jax.workflows.training.trainer import Trainer

DEFAULT_ENCODER = "facebook/dinov2-small"
LOCAL_ENCODER_NAME = "a local model"
"""The stored name of an encoder that isn't from the Hugging Face Hub."""
NO_ENCODER_NOTE = "The model will have no encoder, and will accept only .h5 files like these."
TARGET_TRAINING_SAMPLE_COUNT = 4000
"""The number of slides to train on, summed over the epochs, if `train.epochs` is None."""
DEFAULT_EPOCH_RANGE = (10, 40)


@dataclasses.dataclass(frozen=True)
class SlideDataset(Dataset[BagStore]):
    """A dataset of slides, each represented by a bag of tile features."""

    item_name = "slides"
    encoder_directory: Path | None = None
    """The model directory of the encoder that computes these features, if it is known."""

    @property
    def input_spec(self) -> InputSpec:
        tile_size = self.inputs.feature_spec.tile_pixels or 0
        return InputSpec((tile_size, tile_size), self.inputs.feature_spec.tile_microns, tile_size)

    @property
    def feature_metadata(self) -> dict[str, Any]:
        feature_spec = self.inputs.feature_spec
        metadata = serialize_dataclass(feature_spec)
        if feature_spec.encoder_id and "/" not in feature_spec.encoder:
            metadata["encoder"] = LOCAL_ENCODER_NAME  # A local name may identify a person.
        return metadata

    def write_model_assets(self, model_directory: Path) -> None:
        """Copies the encoder into `model_directory`, if it is known and not there yet."""
        target_directory = model_directory / ENCODER_DIRECTORY_NAME
        if self.encoder_directory is None or (target_directory / METADATA_FILENAME).exists():
            return
        # The metadata file comes last, because it marks the copy as complete.
        for filename in (
            WEIGHTS_FILENAME,
            TRAINING_HASHES_FILENAME,
            OOD_DETECTOR_FILENAME,
            METADATA_FILENAME,
        ):
            source_path = self.encoder_directory / filename
            if source_path.exists():
                with write_atomically(target_directory / filename) as temp_path:
                    _link_or_copy_file(source_path, temp_path)
                    # Files in the cache have private permissions, which a model shouldn't inherit.
                    if source_path.is_relative_to(get_cache_root()):
                        shutil.copymode(model_directory / WEIGHTS_FILENAME, temp_path)

    def _format_input_summary(self) -> str:
        counts = self.inputs.tile_counts
        return f"{counts.min():,} to {counts.max():,} tiles, each {self.inputs.feature_spec}"


def _link_or_copy_file(source_path: Path, target_path: Path) -> None:
    """Creates a hard link, or a copy if that fails.

    With links, a study's runs store their encoder only once. That is safe because model files are
    always replaced, never modified in place.
    """
    try:
        os.link(source_path.resolve(), target_path)
    except OSError:
        shutil.copyfile(source_path, target_path)


def load_slide_dataset(run_config: RunConfig, source: DataSource | None) -> SlideDataset:
    """Lists, embeds and splits the slides of `source`, which defaults to `data.path`."""
    data_config = run_config.data
    if source is None:
        source = data_config.path
    if source is None:
        raise UserError("data.path is not set. Add --config.data.path=cohort.csv, or a directory.")
    cohort = load_cohort_manifest(
        source,
        label_columns=[data_config.label_column or "label"],
        slides_in=data_config.slides_in,
        group_pattern=data_config.group_pattern,
        mpp=data_config.mpp,
    )
    cohort = relabel_manifest(cohort, data_config.merge_classes, data_config.leave_out_classes)
    classes = resolve_classes(cohort, data_config.positive_class, data_config.class_order)
    precomputed_bags = load_precomputed_bags(cohort)
    stored_spec = next((bag.feature_file.feature_spec for bag in precomputed_bags.values()), None)
    if stored_spec and len(precomputed_bags) == len(cohort.rows):
        encoder = _load_encoder_if_available(run_config, stored_spec)
        feature_spec = stored_spec
    else:
        encoder, feature_spec = _load_matching_encoder(run_config, stored_spec)
    manifest, bags = load_or_embed_bags(
        cohort, precomputed_bags, encoder, feature_spec, data_config.ink
    )
    dataset = SlideDataset.from_manifest(
        data_config, manifest, classes, bags, bags.duplicate_groups
    )
    return dataclasses.replace(dataset, encoder_directory=encoder.directory if encoder else None)


def _load_encoder_if_available(run_config: RunConfig, stored_spec: FeatureSpec) -> Predictor | None:
    """Loads the encoder of a cohort that has only .h5 files, or logs why it can't and returns None.

    Training on these files needs no encoder, but predicting on new slides does. Failing to load it
    is an error only if the config specifies the encoder, its scale or its image size.
    """
    if not stored_spec.encoder_id:
        log_message(
            "Another tool computed these features, and lgffn_jax can't reproduce them. "
            f"{NO_ENCODER_NOTE}"
        )
        return None
    if run_config.model.pretrained or run_config.data.tile_mpp or run_config.data.image_size:
        return _load_matching_encoder(run_config, stored_spec)[0]
    with contextlib.suppress(UserError):
        return _load_matching_encoder(run_config, stored_spec)[0]
    log_message(
        f"model.pretrained doesn't specify the location of the encoder {stored_spec.encoder}. "
        f"{NO_ENCODER_NOTE}"
    )
    return None


def _load_matching_encoder(
    run_config: RunConfig, stored_spec: FeatureSpec | None
) -> tuple[Predictor, FeatureSpec]:
    """Loads the encoder, and returns it with the specification of its features.

    `stored_spec` describes the cohort's .h5 files, if it has any. It provides the defaults of
    `model.pretrained` and `data.tile_mpp`.

    Raises:
        UserError: The encoder of the .h5 files is unknown, or differs from the config's.
    """
    source: str | Path | None = run_config.model.pretrained
    tile_mpp = run_config.data.tile_mpp
    advice = (
        f"{MIXED_FEATURES_MESSAGE} Pass only slides or only .h5 files, or set model.pretrained and "
        "data.tile_mpp to match these files."
    )
    if stored_spec:
        source = source or find_encoder_directory(stored_spec.encoder_id)
        # An encoder name in an input file must not trigger the download of an arbitrary model.
        is_default_encoder = stored_spec.encoder_id and stored_spec.encoder == DEFAULT_ENCODER
        if not (source or is_default_encoder):
            raise UserError(
                f"The .h5 files contain {stored_spec}, and model.pretrained doesn't name that "
                f"encoder. {advice}"
            )
        if stored_spec.tile_microns and stored_spec.tile_pixels:
            tile_mpp = tile_mpp or stored_spec.tile_microns / stored_spec.tile_pixels
    encoder = load_encoder(source or DEFAULT_ENCODER, run_config.data.image_size)
    if encoder.metadata.feature_spec:  # The source is a MIL model, so use the encoder inside it.
        encoder = MilPredictor(encoder.directory).encoder
    encoder_name = encoder.metadata.training.get("encoder") or LOCAL_ENCODER_NAME
    config_spec = build_feature_spec(encoder, encoder_name, compute_encoder_id(encoder), tile_mpp)
    if stored_spec and not config_spec.is_compatible_with(stored_spec):
        raise UserError(
            f"The .h5 files contain {stored_spec}, but the config gives {config_spec}. {advice}"
        )
    return encoder, stored_spec or config_spec


class MilTrainer(Trainer):
    """The trainer of a MIL model, which pools the precomputed features of a slide's tiles."""

    dataset: SlideDataset

    def _compute_default_epochs(self) -> int:
        """Returns the epochs for `TARGET_TRAINING_SAMPLE_COUNT`, within `DEFAULT_EPOCH_RANGE`."""
        training_slide_count = len(self.dataset.get_split_indices(TRAIN))
        epochs = math.ceil(TARGET_TRAINING_SAMPLE_COUNT / training_slide_count)
        return int(np.clip(epochs, *DEFAULT_EPOCH_RANGE))

    def _build_network(self) -> Classifier:
        """Builds the MIL model, with the feature mean and std of the training split."""
        bags = self.dataset.inputs
        network = build_mil_model(
            self.run_config.model.architecture,
            bags.feature_spec.feature_dim,
            len(self.dataset.classes),
            self.run_config.seed,
        )
        network.set_feature_statistics(
            *bags.compute_mean_and_std(self.dataset.get_split_indices(TRAIN))
        )
        return network

    def _initialize_weights(self, network: Classifier) -> None:
        """Records the encoder's provenance and training data. `network` keeps its random weights.

        An encoder from an lgffn_jax run may have been trained on this cohort's patients, who must
        then be excluded from the test split.
        """
        if not is_lead_process():
            return
        report_directory = self.workdir / INITIALIZATION_DIRECTORY_NAME
        # An earlier attempt that ended before its first checkpoint may have left this directory.
        shutil.rmtree(report_directory, ignore_errors=True)
        encoder_directory = self.dataset.encoder_directory
        if encoder_directory is None:
            return
        training_record = load_metadata(encoder_directory).training
        encoder_name = training_record.get("encoder")
        if encoder_name:
            hub_name = encoder_name if "/" in encoder_name else None
            sources = [{"name": hub_name, "licence": training_record["licence"]}]
            if commit := training_record.get("commit"):
                sources[0]["commit"] = commit
        else:
            sources = list(iter_source_provenance([encoder_directory]))
        write_json(report_directory / SOURCES_FILENAME, sources)
        save_pretraining_index(report_directory, [] if encoder_name else [encoder_directory])

    def _get_loader_factory(self) -> Callable[..., DataLoader]:
        return functools.partial(BagDataLoader, tile_counts=self.dataset.inputs.tile_counts)
