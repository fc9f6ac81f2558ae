"""Writes a run's history.csv and model directory after each epoch."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from lgffn_jax.artifacts.leakage import TrainingDataIndex
from lgffn_jax.artifacts.metadata import (
    METADATA_FILENAME,
    Calibration,
    ModelMetadata,
    load_metadata,
    save_training_hashes,
)
from lgffn_jax.artifacts.run_directory import (
    HISTORY_FILENAME,
    INITIALIZATION_DIRECTORY_NAME,
    MODEL_DIRECTORY_NAME,
)
from lgffn_jax.artifacts.serialization import save_weights
from lgffn_jax.compute.devices import is_lead_process
from lgffn_jax.data.manifest import TRAIN, VAL
from lgffn_jax.inference.stain_adaptation import fit_reference_stains
from lgffn_jax.models.architecture import Preprocessing
from lgffn_jax.system.console import log_message
from lgffn_jax.system.serialization import compute_digest
from lgffn_jax.system.tables import write_csv
from lgffn_jax.training.history import HISTORY_COLUMNS, TrainingHistory
from lgffn_jax.training.steps import TrainState
from lgffn_jax.workflows.training.dataset import Dataset
from lgffn_jax.workflows.training.initialization import SOURCES_FILENAME
from lgffn_jax.workflows.training.model_card import update_model_card_in_run
from lgffn_jax.workflows.training.run_config import RunConfig

PRIVATE_DATA_KEYS = ("path", "slides_in", "group_pattern")
"""The `data` keys that model.json omits."""


@dataclasses.dataclass
class ModelWriter:
    """The end-of-epoch callback that writes history.csv and the model directory."""

    workdir: Path
    dataset: Dataset
    run_config: RunConfig
    run_metadata: dict[str, Any]
    """The description of the data and the environment, which model.json stores with the config."""
    parameter_count: int
    preprocessing: Preprocessing

    def __post_init__(self) -> None:
        """Fits the reference stains before training, since separating the stains may fail."""
        self._reference_stains = fit_reference_stains(
            self.run_config.model.stain_normalisation,
            self.dataset.inputs.read_batch,
            self.dataset.get_split_indices(TRAIN),
        )

    def __call__(self, history: TrainingHistory, selected_state: TrainState | None) -> None:
        """Writes history.csv and, unless `selected_state` is None, the model directory.

        `selected_state` is the state of the epoch that `train.keep` selects. Only the lead process
        writes.
        """
        if not is_lead_process():
            return
        rows = ([row[name] for name in HISTORY_COLUMNS] for row in history.epoch_rows)
        write_csv(self.workdir / HISTORY_FILENAME, HISTORY_COLUMNS, rows)
        if selected_state is None:
            return
        model_directory = self.workdir / MODEL_DIRECTORY_NAME
        calibration = Calibration()
        if (model_directory / METADATA_FILENAME).exists():
            calibration = load_metadata(model_directory).calibration
        weights_changed = save_weights(
            model_directory, nnx.merge_state(*selected_state.eval_weights)
        )
        if weights_changed and calibration != Calibration():
            log_message(
                "The model has new weights, so its calibration is removed. "
                "Run `lgffn calibrate` again."
            )
            calibration = Calibration()
        if calibration == Calibration():
            save_training_hashes(model_directory, self._collect_training_hashes())
        self.dataset.write_model_assets(model_directory)
        metadata = self._build_metadata(history, calibration)
        metadata.save(model_directory)
        update_model_card_in_run(self.workdir, metadata, self.dataset.manifest.rows, quiet=True)

    def _collect_training_hashes(self) -> dict[str, np.ndarray]:
        """Returns the training and validation hashes of this run and of its pretrained sources."""
        pretraining_index = TrainingDataIndex.from_initialization_directory(
            self.workdir / INITIALIZATION_DIRECTORY_NAME
        )
        return {
            split: np.append(
                self.dataset.inputs.hashes[self.dataset.get_split_indices(split)],
                pretraining_index.get_hashes([split]),
            )
            for split in (TRAIN, VAL)
        }

    def _build_metadata(self, history: TrainingHistory, calibration: Calibration) -> ModelMetadata:
        """Builds the contents of model.json."""
        input_spec = self.dataset.input_spec
        throughputs = [row["images_per_second"] for row in history.epoch_rows]
        training_record = {
            **self._build_anonymized_record(),
            "epoch": history.select_epoch(self.run_config.train.keep),
            "images_per_second": statistics.median(throughputs),
            "history": history.epoch_rows,
        }
        return ModelMetadata(
            architecture=self.run_config.model.architecture,
            classes=self.dataset.classes,
            image_size=input_spec.image_size,
            patch_size=input_spec.patch_size,
            patch_microns=input_spec.patch_microns,
            parameter_count=self.parameter_count,
            training=training_record,
            calibration=calibration,
            tta_view_count=self.run_config.model.views,
            preprocessing=self.preprocessing,
            feature_spec=self.dataset.feature_metadata,
            reference_stain_fit=self._reference_stains,
        )

    def _build_anonymized_record(self) -> dict[str, Any]:
        """Returns the serialized config and `run_metadata`, without local paths.

        A model directory gets shared, and a path may name a person or a patient.
        """
        source_names = self._anonymize_source_names()
        model_config = dataclasses.replace(self.run_config.model, pretrained=source_names)
        stored_config = dataclasses.replace(self.run_config, model=model_config).serialize()
        for key in PRIVATE_DATA_KEYS:
            del stored_config["data"][key]
        # Without this, `compare` would treat runs from different local sources as repeated seeds.
        source_fingerprint = None
        if self.run_config.model.pretrained and "local" in (source_names or ""):
            source_fingerprint = compute_digest([self.run_config.model.pretrained])
        return {
            **stored_config,
            **self.run_metadata,
            "start_fingerprint": source_fingerprint,
            "start_commits": {
                source["name"]: source["commit"]
                for source in self._read_source_provenance()
                if source.get("commit")
            },
            "data_source": self._anonymize_data_source(),
        }

    def _read_source_provenance(self) -> list[dict[str, Any]]:
        """Returns the recorded hub name, license and commit of each pretrained source."""
        sources_path = self.workdir / INITIALIZATION_DIRECTORY_NAME / SOURCES_FILENAME
        return json.loads(sources_path.read_bytes()) if sources_path.exists() else []

    def _anonymize_source_names(self) -> str | None:
        """Returns the hub names of the pretrained sources, with "local" for each other source."""
        if sources := self._read_source_provenance():
            return ",".join(source["name"] or "local" for source in sources)
        if self.run_config.model.pretrained and not self.dataset.feature_metadata:
            return "local"
        return None

    def _anonymize_data_source(self) -> str:
        """Returns the name of a built-in dataset, or else a name made from the data fingerprint."""
        if self.dataset.manifest.gashissdb_subset:
            return "GasHisSDB"
        if self.dataset.manifest.is_synthetic:
            return "synthetic data"
        return f"set {self.dataset.fingerprint[:8]}"
