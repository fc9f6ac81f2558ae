"""Trains a linear probe: logistic regression on the cached features of a frozen encoder."""

import itertools
import time
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from lgffn_jax.compute.devices import synchronize_processes
from lgffn_jax.data.manifest import TRAIN, VAL
from lgffn_jax.inference.engine_selection import InferencePlan
from lgffn_jax.inference.patch_features import CachedFeatureEngine, PatchFeatureCache
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.models.base import assign_arrays, count_parameters, flatten_state
from lgffn_jax.system.console import log_message, track_progress
from lgffn_jax.system.prefetch import map_in_threads
from lgffn_jax.training.history import TrainingHistory
from lgffn_jax.training.logistic_regression import LabeledFeatures, fit_linear_head
from lgffn_jax.training.optimizer import compute_class_weights
from lgffn_jax.training.steps import TrainState
from lgffn_jax.workflows.encoders import compute_encoder_id, get_encoder_directory
from lgffn_jax.workflows.training.model_writer import ModelWriter
from lgffn_jax.workflows.training.trainer import Trainer

ROWS_PER_READ = 32
PREFETCHED_READ_COUNT = 4


class ProbeTrainer(Trainer):
    """The trainer of a linear probe."""

    def _train_model(self, writer: Any) -> None:
        """Extracts the features, fits the head, and writes the model with a one-epoch history."""
        dataset = self.dataset
        network = self._prepare_network()
        start_time = time.perf_counter()
        parameter_count = count_parameters(network)
        model_name = self.run_config.model.architecture.display_name
        log_message(f"Model: {model_name}, {parameter_count:,} parameters, frozen.")
        features = self._extract_features()
        training_indices = dataset.get_split_indices(TRAIN)
        validation_indices = dataset.get_split_indices(VAL)
        training = LabeledFeatures(features[training_indices], dataset.labels[training_indices])
        validation = LabeledFeatures(
            features[validation_indices], dataset.labels[validation_indices]
        )
        if self.run_config.train.balance_classes:
            class_weights = np.array(compute_class_weights(training.labels))
        else:
            class_weights = np.ones(len(dataset.classes))
        head = fit_linear_head(training, validation, class_weights)
        self._head = head

        history = TrainingHistory(current_epoch=head.compute_metrics(training, class_weights))
        history.current_epoch.seconds = time.perf_counter() - start_time
        row = history.end_epoch(head.compute_metrics(validation, class_weights))
        log_message(
            f"Logistic regression with C = {head.inverse_regularization:.2g}, "
            "selected by validation loss: "
            f"train {row['train_loss']:.4f} {row['train_accuracy']:.1%}  "
            f"val {row['val_loss']:.4f} {row['val_accuracy']:.1%}"
        )
        writer.write_scalars(
            1, {f"epoch/{name}": value for name, value in row.items() if name != "epoch"}
        )

        head_arrays = {"linear.kernel": head.kernel, "linear.bias": head.bias}
        assign_arrays(network, flatten_state(nnx.state(network)) | head_arrays)
        parameters, batch_stats = nnx.state(network, nnx.Param, nnx.BatchStat)
        write_model = ModelWriter(
            workdir=self.workdir,
            dataset=dataset,
            run_config=self.run_config,
            run_metadata=self.run_metadata | {"probe_c": head.inverse_regularization},
            parameter_count=parameter_count,
            preprocessing=network.preprocessing,
        )
        state = TrainState(parameters, batch_stats, optimizer_state=(), step=jnp.int32(1))
        write_model(history, state)
        synchronize_processes()

    def _extract_features(self) -> np.ndarray:
        """Returns the encoder's features of every patch, computing those that aren't cached."""
        images = self.dataset.inputs
        encoder_directory = get_encoder_directory(
            self.initializer.sources[0].path,
            self.run_config.model.encoder,
            images.input_spec.image_size,
            self.run_config.model.views,
        )
        encoder = Predictor(
            encoder_directory, self.precision, self.run_config.train.test_batch_size
        )
        self._feature_cache = PatchFeatureCache(
            encoder, compute_encoder_id(encoder), self.precision
        )
        image_count = len(self.dataset.labels)
        index_batches = map(np.array, itertools.batched(range(image_count), ROWS_PER_READ))
        patches = itertools.chain.from_iterable(
            map_in_threads(images.read_batch, index_batches, PREFETCHED_READ_COUNT)
        )
        return self._feature_cache.get_or_compute_features(
            track_progress(patches, "Encoding", image_count)
        )

    def _prepare_test_predictor(self, predictor: Predictor) -> Predictor:
        """Makes `predictor` use the cached features, so that test patches aren't encoded again."""
        engine = CachedFeatureEngine(self._feature_cache, self._head.kernel, self._head.bias)
        predictor.inference_plan = InferencePlan.from_engine(
            engine, predictor.metadata.tta_view_count
        )
        return predictor
