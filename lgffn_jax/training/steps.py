"""Defines the training state, and the jitted training and evaluation steps."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.data.loader import PADDING_LABEL, Batch
from lgffn_jax.models.base import (
    Classifier,
    Logits,
    clone_with_ops,
    flatten_state,
    format_key_path,
)
from lgffn_jax.training.optimizer import StepOptions

EMA_AGE_FRACTION = 1 / 8
"""The approximate mean age of the weights in the moving average, as a fraction of the steps."""


class TrainState(NamedTuple):
    """The arrays that a training step updates, and that a checkpoint stores."""

    parameters: nnx.State
    batch_stats: nnx.State
    optimizer_state: optax.OptState
    step: Array
    ema_weights: tuple[nnx.State, nnx.State] | None = None
    """The moving average of `parameters` and `batch_stats`, if `train.average_weights` is set."""

    @property
    def eval_weights(self) -> tuple[nnx.State, nnx.State]:
        """The parameters and batch statistics that are validated and saved as the model."""
        return self.ema_weights or (self.parameters, self.batch_stats)


class BatchMetrics(NamedTuple):
    """Sums over the images of a batch, excluding padding."""

    loss_sum: Array
    correct_count: Array
    image_count: Array


class StepFunctions:
    """The jitted `train_step` and `eval_step` of a model.

    They are written for the global batch: XLA shards it across devices and sums the gradients.
    """

    def __init__(
        self,
        model: Classifier,
        optimizer: optax.GradientTransformation,
        devices: DeviceMesh,
        ops: ReferenceOps,
        seed: int = 0,
        options: StepOptions | None = None,
    ) -> None:
        self.devices = devices
        self._model = model
        self._optimizer = optimizer
        self._ops = ops
        self._seed = seed
        self._options = options or StepOptions()
        self._train_graph = self._build_graph(training=True)
        self._eval_graph = self._build_graph(training=False)
        jit = functools.partial(
            jax.jit,
            out_shardings=devices.replicated_sharding,
            compiler_options=devices.compiler_options,
        )
        self.train_step = jit(self._train_step, donate_argnums=0)
        self.eval_step = jit(self._eval_step)

    @property
    def frozen_parameter_count(self) -> int:
        """The number of scalar parameters that training doesn't update."""
        parameters = flatten_state(self._initial_weights[0])
        return sum(parameters[name].size for name in self._options.frozen_names)

    def create_initial_state(self) -> TrainState:
        """Creates the state at step 0 from the model's weights, replicated on every device."""
        weights = self.devices.replicate(self._initial_weights)
        return jax.jit(self._build_state, out_shardings=self.devices.replicated_sharding)(*weights)

    def compute_state_shapes(self) -> TrainState:
        """Returns the shapes and dtypes of the state, to compile a step without using a device."""
        return jax.eval_shape(self._build_state, *self._initial_weights)

    @property
    def _initial_weights(self) -> tuple[nnx.State, ...]:
        """The model's parameters and batch statistics."""
        return nnx.state(self._model, nnx.Param, nnx.BatchStat)

    def _build_graph(self, *, training: bool) -> nnx.GraphDef[Classifier]:
        """Returns the model's graph definition in training or evaluation mode."""
        model = clone_with_ops(self._model, self._ops, training=training)
        return nnx.split(model, nnx.Param, nnx.BatchStat)[0]

    def _build_state(self, parameters: nnx.State, batch_stats: nnx.State) -> TrainState:
        """Builds the state at step 0."""
        optimizer_state = self._optimizer.init(parameters)
        ema_weights = (parameters, batch_stats) if self._options.average_weights else None
        return TrainState(parameters, batch_stats, optimizer_state, jnp.int32(0), ema_weights)

    def compute_gradients(
        self, state: TrainState, batch: Batch
    ) -> tuple[nnx.State, nnx.State, BatchMetrics]:
        """Returns the gradients of the mean cross-entropy, new batch statistics and the metrics."""
        # The key depends only on the seed and the step, so a resumed run draws the same numbers.
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        inputs, labels = jax.tree.map(jnp.asarray, batch)
        inputs = self._options.augmentation(jax.random.split(key)[1], inputs)
        inputs = self._preprocess_inputs(state, inputs)

        def compute_loss(parameters: nnx.State) -> tuple[Array, tuple[nnx.State, BatchMetrics]]:
            """Returns the mean loss, with the new batch statistics and the metrics."""
            parameters = self._merge_frozen(parameters, jax.lax.stop_gradient(parameters))
            model = nnx.merge(self._train_graph, parameters, state.batch_stats, copy=True)
            head_logits = model.forward_training_heads(model.forward_features(inputs), key)
            metrics = self._compute_metrics(head_logits, labels)
            return metrics.loss_sum / len(labels), (nnx.state(model, nnx.BatchStat), metrics)

        gradients, (batch_stats, metrics) = jax.grad(compute_loss, has_aux=True)(state.parameters)
        return gradients, batch_stats, metrics

    def _train_step(
        self, state: TrainState, batch: Batch
    ) -> tuple[TrainState, BatchMetrics, Array]:
        """Applies one optimizer update. Returns the new state, metrics and gradient norm."""
        gradients, batch_stats, metrics = self.compute_gradients(state, batch)
        gradients, gradient_norm = self._ops.compute_gradient_norm(gradients)
        updates, optimizer_state = self._optimizer.update(
            gradients, state.optimizer_state, state.parameters
        )
        parameters = optax.apply_updates(state.parameters, updates)
        # Weight decay must not change the frozen parameters either.
        parameters = self._merge_frozen(parameters, state.parameters)
        ema_weights = None
        if state.ema_weights is not None:
            # A step size that falls from 1 as training proceeds suits a run of any length.
            ema_step_size = 1 / (1 + EMA_AGE_FRACTION * state.step)
            ema_parameters, ema_batch_stats = optax.incremental_update(
                (parameters, batch_stats), state.ema_weights, ema_step_size
            )
            ema_weights = (self._merge_frozen(ema_parameters, parameters), ema_batch_stats)
        new_state = TrainState(
            parameters, batch_stats, optimizer_state, state.step + 1, ema_weights
        )
        return new_state, metrics, gradient_norm

    def _merge_frozen(self, trainable_source: nnx.State, frozen_source: nnx.State) -> nnx.State:
        """Takes frozen parameters from `frozen_source`, and the others from `trainable_source`."""

        def select_leaf(path: jax.tree_util.KeyPath, trainable: Array, frozen: Array) -> Array:
            """Returns `frozen` if the parameter at `path` is frozen, or else `trainable`."""
            return frozen if format_key_path(path) in self._options.frozen_names else trainable

        return jax.tree.map_with_path(select_leaf, trainable_source, frozen_source)

    def _eval_step(self, state: TrainState, batch: Batch) -> BatchMetrics:
        """Returns the metrics of `state.eval_weights` on `batch`, without augmentation."""
        model = nnx.merge(self._eval_graph, *state.eval_weights)
        inputs, labels = jax.tree.map(jnp.asarray, batch)
        return self._compute_metrics([model(self._preprocess_inputs(state, inputs))], labels)

    def _compute_metrics(self, head_logits: Sequence[Logits], labels: Array) -> BatchMetrics:
        """Computes a batch's metrics from the mean loss and the mean logits of the heads."""
        is_unpadded = labels != PADDING_LABEL
        clipped_labels = jnp.maximum(labels, 0)
        head_losses = [
            optax.softmax_cross_entropy_with_integer_labels(logits, clipped_labels)
            for logits in head_logits
        ]
        mean_logits = functools.reduce(jnp.add, head_logits) / len(head_logits)
        losses = functools.reduce(jnp.add, head_losses) / len(head_logits)
        if self._options.class_weights:
            losses *= jnp.asarray(self._options.class_weights)[clipped_labels]
        return BatchMetrics(
            loss_sum=losses.sum(where=is_unpadded),
            correct_count=(mean_logits.argmax(-1) == labels).sum(),
            image_count=is_unpadded.sum(),
        )

    def _preprocess_inputs(self, state: TrainState, inputs: Array) -> Array:
        """Normalizes `inputs` for the model, in the dtype of its parameters."""
        return self._model.preprocessing(inputs, jax.tree.leaves(state.parameters)[0].dtype)
