"""Runs one training run on a loaded dataset: trains or resumes, then tests the selected epoch."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lgffn_jax.artifacts.leakage import (
    FITTED_SPLITS,
    NO_TRAINING_PATIENT_IDS_NOTE,
    FilteredRows,
    TrainingDataIndex,
)
from lgffn_jax.artifacts.run_directory import (
    CHECKPOINT_DIRECTORY_NAME,
    CONFIG_FILENAME,
    INITIALIZATION_DIRECTORY_NAME,
    MODEL_DIRECTORY_NAME,
    SPLIT_FILENAME,
    TEST_DIRECTORY_NAME,
)
from lgffn_jax.compute.accelerator import translate_oom_errors
from lgffn_jax.compute.devices import (
    DeviceMesh,
    is_lead_process,
    log_idle_devices,
    select_devices,
    synchronize_processes,
)
from lgffn_jax.data.loader import DataLoader
from lgffn_jax.data.manifest import SPLITS, TEST, TRAIN, VAL
from lgffn_jax.inference.factory import load_predictor
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.models.base import Classifier, count_parameters
from lgffn_jax.models.registry import build_model, validate_architecture
from lgffn_jax.reports.evaluation_report import (
    FIGURES_DIRECTORY_NAME,
    METRICS_FILENAME,
)
from lgffn_jax.system.allocator import trim_heap
from lgffn_jax.system.atomic_io import lock_output, write_json
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError
from lgffn_jax.training.checkpoints import CheckpointManager
from lgffn_jax.training.history import TrainingHistory
from lgffn_jax.training.loop import TrainingLoop
from lgffn_jax.training.train_config import build_step_functions
from lgffn_jax.workflows.evaluation_result import (
    EvaluationResult,
    load_evaluation_result,
    save_evaluation,
)
from lgffn_jax.workflows.scoring import evaluate_rows, write_tta_sample
from lgffn_jax.workflows.training import resume
from lgffn_jax.workflows.training.dataset import Dataset
from lgffn_jax.workflows.training.initialization import (
    WeightInitializer,
    read_pretrained_tensor_names,
)
from lgffn_jax.workflows.training.model_card import update_model_card, update_model_card_in_run
from lgffn_jax.workflows.training.model_writer import ModelWriter
from lgffn_jax.workflows.training.run_config import DataConfig, RunConfig

NO_PRETRAINED_PATIENT_IDS_NOTE = (
    "The pretrained model's training data had no patient IDs, so overlap with these patients "
    "can't be checked."
)


class Trainer:
    """The trainer of a patch-level network, and the base class of the other trainers.

    Attributes:
        run_config: The config, with the values that depend on the data resolved: the number of
            epochs, the image size, the positive class and the GasHisSDB subset.
        run_metadata: The description of the data and the environment, which config.json stores
            after the config.
        precision: `train.precision`, with "auto" resolved for the devices.
    """

    def __init__(
        self, run_config: RunConfig, workdir: Path, dataset: Dataset, initializer: WeightInitializer
    ) -> None:
        self.workdir = workdir
        self.dataset = dataset
        self.initializer = initializer
        data_config = _resolve_data_config(run_config, dataset)
        validate_architecture(run_config.model.architecture, data_config.image_size)
        train_config = dataclasses.replace(
            run_config.train, epochs=run_config.train.epochs or self._compute_default_epochs()
        )
        self.schedule = train_config.build_schedule(len(dataset.get_split_indices(TRAIN)))
        train_config = dataclasses.replace(train_config, epochs=self.schedule.num_epochs)
        self.run_config = dataclasses.replace(run_config, data=data_config, train=train_config)
        self.devices = DeviceMesh(select_devices(self.schedule.batch_size, jax.devices()))
        self.precision = self.devices.resolve_precision(train_config.precision)
        self.run_metadata = {
            "data_source": dataset.manifest.source,
            "data_fingerprint": dataset.fingerprint,
            "split_rule": dataset.split_rule_version,
            "images": len(dataset.labels),
            "split_counts": dataset.split_counts,
            "given_splits": [split for split in SPLITS if split in set(dataset.predefined_splits)],
            "device": str(self.devices),
            "precision_used": self.precision,
            "versions": resume.get_package_versions(),
        }

    def train_and_test(self) -> EvaluationResult | None:
        """Trains or resumes the run and tests it. Only the lead process returns the result."""
        with (
            lock_output(self.workdir, "--workdir")
            if is_lead_process()
            else contextlib.nullcontext()
        ):
            return self._train_and_test_locked()

    def is_finished(self) -> bool:
        """Returns whether `workdir` contains this run, finished.

        Raises:
            UserError: It contains another run, or lacks the checkpoint to train more epochs from.
        """
        stored_record = resume.read_existing_run_record(self.workdir)
        if stored_record is None:
            return False
        resume.validate_resume_config(self.workdir, stored_record, self._build_run_record())
        if not (self.workdir / TEST_DIRECTORY_NAME / METRICS_FILENAME).exists():
            return False
        if stored_record["train"]["epochs"] == self.schedule.num_epochs:
            return True
        if not resume.has_checkpoint(self.workdir):
            raise UserError(
                f"{self.workdir} has no checkpoints from which to continue to "
                f"train.epochs={self.schedule.num_epochs}. Choose another --workdir."
            )
        return False

    def select_test_rows(self) -> FilteredRows:
        """Returns the test rows, excluding those that a pretrained lgffn_jax model was fitted on.

        That model's run may have split the same images or patients differently.
        """
        rows = self.dataset.rows
        test_rows = rows[rows["split"] == TEST].reset_index(drop=True)
        pretraining_index = TrainingDataIndex.from_initialization_directory(
            self.workdir / INITIALIZATION_DIRECTORY_NAME
        )
        pretraining_hashes = pretraining_index.get_hashes(FITTED_SPLITS)
        if not pretraining_hashes.size:
            return FilteredRows(test_rows)
        # Duplicates of this run's training images are scored and counted, as in any other run.
        training_hashes = rows["pixel_hash"][rows["split"] != TEST]
        pretraining_index = dataclasses.replace(
            pretraining_index,
            hashes_by_split={TRAIN: np.setdiff1d(pretraining_hashes, training_hashes)},
        )
        filtered_rows = pretraining_index.exclude_overlap(
            test_rows,
            FITTED_SPLITS,
            keep_same_ids=self.run_config.data.keep_same_ids,
            flag="--config.data.keep_same_ids=true",
        )
        notes = [
            NO_PRETRAINED_PATIENT_IDS_NOTE if note == NO_TRAINING_PATIENT_IDS_NOTE else note
            for note in filtered_rows.notes
        ]
        return filtered_rows._replace(notes=notes)

    def _build_run_record(self) -> dict[str, Any]:
        """Returns the contents of config.json."""
        return self.run_config.serialize() | self.run_metadata

    def _compute_default_epochs(self) -> int | None:
        """Returns the value for an unset `train.epochs`, or None to leave it to the schedule."""
        return None

    def _train_and_test_locked(self) -> EvaluationResult | None:
        """Implements `train_and_test`, while the lead process holds the lock on `workdir`."""
        is_finished = self.is_finished()
        synchronize_processes()  # Every process reads `workdir` before the lead process writes.
        if is_finished:
            log_message(f"{self.workdir} has finished already.")
            if not is_lead_process():
                return None
            self.dataset.write_model_assets(self.workdir / MODEL_DIRECTORY_NAME)
            self._finalize_model()
            update_model_card(self.workdir / MODEL_DIRECTORY_NAME)
            return load_evaluation_result(self.workdir)
        self.dataset.log_summary()
        if is_lead_process():
            (self.workdir / TEST_DIRECTORY_NAME / METRICS_FILENAME).unlink(missing_ok=True)
            write_json(self.workdir / CONFIG_FILENAME, self._build_run_record())
            self.dataset.manifest.save(self.workdir / SPLIT_FILENAME)

        # Imported late, because TensorFlow takes seconds to import.
        from lgffn_jax.training import tensorboard

        writer = tensorboard.create_metric_writer(self.workdir, is_lead_process=is_lead_process())
        with contextlib.closing(writer):
            with translate_oom_errors("train.batch_size", self.schedule.batch_size):
                self._train_model(writer)
            trim_heap()
            with translate_oom_errors("train.test_batch_size"):
                return self._test_model(writer)

    def _prepare_network(self) -> Classifier:
        """Builds the network and, for a new run, loads its pretrained weights.

        A resumed run takes its weights from the checkpoint, so it needs no pretrained source.
        """
        network = self._build_network()
        if not resume.has_checkpoint(self.workdir):
            self._initialize_weights(network)
            synchronize_processes()
            self.select_test_rows()  # If every test row is excluded, fail before training.
        return network

    def _build_network(self) -> Classifier:
        """Builds the network with random weights."""
        return build_model(
            self.run_config.model.architecture, len(self.dataset.classes), self.run_config.seed
        )

    def _initialize_weights(self, network: Classifier) -> None:
        """Loads the pretrained weights into `network`, and records their provenance."""
        report_directory = (
            self.workdir / INITIALIZATION_DIRECTORY_NAME if is_lead_process() else None
        )
        self.initializer.load_weights(
            network, self.run_config.model.architecture, self.dataset.classes, report_directory
        )

    def _get_loader_factory(self) -> Callable[..., DataLoader]:
        """Returns the constructor of the data loader that suits the dataset's inputs."""
        from lgffn_jax.data.tf_loader import TfDataLoader

        return TfDataLoader

    def _train_model(self, writer: Any) -> None:
        """Trains from the latest checkpoint, if any, and writes the model directory."""
        from lgffn_jax.training.tensorboard import write_hparams_and_samples

        run_config = self.run_config
        dataset = self.dataset
        network = self._prepare_network()
        training_indices = dataset.get_split_indices(TRAIN)
        step_functions = build_step_functions(
            network,
            self.devices,
            train_config=run_config.train,
            schedule=self.schedule,
            augmentation=run_config.augment,
            seed=run_config.seed,
            training_labels=dataset.labels[training_indices],
            pretrained_names=read_pretrained_tensor_names(
                self.workdir / INITIALIZATION_DIRECTORY_NAME
            ),
        )
        parameter_count = count_parameters(network)
        frozen_count = step_functions.frozen_parameter_count
        self._log_training_setup(parameter_count, frozen_count)
        create_loader = self._get_loader_factory()
        data_loader = create_loader(
            read_inputs=dataset.inputs.read_batch,
            labels=dataset.labels,
            training_indices=training_indices,
            validation_indices=dataset.get_split_indices(VAL),
            batch_size=self.schedule.batch_size,
            seed=run_config.seed,
            process_index=jax.process_index(),
            process_count=jax.process_count(),
        )
        write_model = ModelWriter(
            workdir=self.workdir,
            dataset=dataset,
            run_config=run_config,
            run_metadata=self.run_metadata | {"frozen_parameters": frozen_count},
            parameter_count=parameter_count,
            preprocessing=network.preprocessing,
        )
        state = step_functions.create_initial_state()
        history = TrainingHistory()
        with CheckpointManager(self.workdir / CHECKPOINT_DIRECTORY_NAME) as checkpoint_manager:
            if checkpoint_manager.latest_step is None:
                write_hparams_and_samples(
                    writer, run_config.serialize(), data_loader, dataset.classes
                )
            else:
                state, history = checkpoint_manager.restore(checkpoint_manager.latest_step, state)
                log_message(f"Resuming at step {int(state.step):,}.")
            loop = TrainingLoop(
                step_functions=step_functions,
                data_loader=data_loader,
                checkpoint_manager=checkpoint_manager,
                writer=writer,
                on_epoch_end=write_model,
                num_epochs=self.schedule.num_epochs,
                learning_rate_fn=self.schedule.compute_learning_rates,
                save_interval_seconds=60 * run_config.train.save_minutes,
                keep_policy=run_config.train.keep,
                item_name=dataset.item_name,
            )
            selected_state = loop.run(state, history)
            # Rewrite the model from the checkpoint: a killed process may have left the model of an
            # epoch that the checkpoint's history lacks.
            write_model(history, selected_state)
        synchronize_processes()  # The other processes load the model only after it is written.

    def _log_training_setup(self, parameter_count: int, frozen_count: int) -> None:
        """Logs the model, precision, devices and batch size, and the TensorBoard command."""
        frozen_note = f" ({frozen_count:,} frozen)" if frozen_count else ""
        log_message(
            f"Model: {self.run_config.model.name}, {parameter_count:,} parameters{frozen_note}, "
            f"in {self.precision} on {self.devices}, batch {self.schedule.batch_size}."
        )
        log_idle_devices(self.devices, self.schedule.batch_size)
        log_message(f"To monitor training: tensorboard --logdir {self.workdir}")

    def _finalize_model(self) -> Predictor:
        """Loads the saved model in float32, and writes the sample that adaptive TTA needs."""
        predictor = load_predictor(self.workdir, "float32", self.run_config.train.test_batch_size)
        if is_lead_process():
            write_tta_sample(predictor, self.dataset.rows.iloc[self.dataset.get_split_indices(VAL)])
        return predictor

    def _prepare_test_predictor(self, predictor: Predictor) -> Predictor:
        """Returns the predictor for the test split. A subclass may replace its engine."""
        return predictor

    def _test_model(self, writer: Any) -> EvaluationResult | None:
        """Evaluates the saved model on the test split. The lead process saves the result."""
        from lgffn_jax.training.tensorboard import write_test_results

        predictor = self._prepare_test_predictor(self._finalize_model())
        epoch = predictor.metadata.training["epoch"]
        if self.run_config.train.keep == "best":
            log_message(f"Testing epoch {epoch}, which has the lowest validation loss.")
        else:
            log_message(f"Testing epoch {epoch}, the last.")
        manifest = self.dataset.manifest
        evaluation = evaluate_rows(
            predictor, manifest, self.select_test_rows(), self.run_config.data.resize_any
        )
        if not is_lead_process():
            return None
        test_directory = self.workdir / TEST_DIRECTORY_NAME
        result = save_evaluation(evaluation, test_directory)
        update_model_card_in_run(self.workdir, predictor.metadata, manifest.rows, result.metrics)
        write_test_results(writer, epoch, result.metrics, test_directory / FIGURES_DIRECTORY_NAME)
        return dataclasses.replace(result, input_directory=self.workdir)


def _resolve_data_config(run_config: RunConfig, dataset: Dataset) -> DataConfig:
    """Returns the `data` section of `run_config`, with the values that `dataset` determines."""
    data_config = run_config.data
    is_mil = run_config.model.architecture.is_mil
    return dataclasses.replace(
        data_config,
        without_path=None if data_config.path else data_config.without_path,
        image_size=data_config.image_size if is_mil else dataset.input_spec.image_size,
        positive_class=dataset.classes[1] if len(dataset.classes) == 2 else None,
        subset=dataset.manifest.gashissdb_subset or data_config.subset,
    )
