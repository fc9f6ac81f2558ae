"""Defines the data loader interface of the training loop, without importing TensorFlow."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Int

PADDING_LABEL = -1
"""The label of the rows that pad the last evaluation batch."""

BatchedIndices = Int[np.ndarray, "batches batch"]


class Batch(NamedTuple):
    """The inputs and class indices of one step."""

    inputs: Any
    """Pixels, or any other input of the model's `preprocessing`, with the batch axis first."""
    labels: Int[np.ndarray | Array, " batch"]


@dataclasses.dataclass
class DataLoader:
    """The base class that assigns rows to batches. Each process gets its shard of every batch."""

    read_inputs: Callable[..., Any]
    """A function from row indices to the inputs of those rows."""
    labels: Int[np.ndarray, " images"]
    training_indices: Int[np.ndarray, " training"]
    validation_indices: Int[np.ndarray, " validation"]
    batch_size: int
    seed: int
    process_index: int = 0
    process_count: int = 1

    @property
    def steps_per_epoch(self) -> int:
        """The number of full training batches.

        The last partial batch is dropped, since padding it would corrupt BatchNorm's statistics.
        """
        return len(self.training_indices) // self.batch_size

    def iter_training_batches(self, epoch: int, first_step: int) -> Iterator[Batch]:
        """Yields the shuffled training batches of `epoch`, starting at `first_step`.

        The order depends only on `seed` and `epoch`, so a run can resume at any step.
        """
        order = np.random.default_rng([self.seed, epoch]).permutation(self.training_indices)
        indices = order[first_step * self.batch_size : self.steps_per_epoch * self.batch_size]
        indices = indices.reshape(-1, self.batch_size)
        return self._iter_batches(indices, self.labels[indices])

    def iter_validation_batches(self) -> Iterator[Batch]:
        """Yields the validation batches in order, padding the last with `PADDING_LABEL` rows."""
        indices = self.validation_indices
        shape = (-1, self.batch_size)
        pad_width = (0, -len(indices) % self.batch_size)
        labels = np.pad(self.labels[indices], pad_width, constant_values=PADDING_LABEL)
        return self._iter_batches(
            np.pad(indices, pad_width, "edge").reshape(shape), labels.reshape(shape)
        )

    def iter_example_batches(self) -> Iterator[Batch]:
        """Yields one batch of each shape, for compilation."""
        yield next(self.iter_validation_batches())

    def _iter_batches(self, indices: BatchedIndices, labels: BatchedIndices) -> Iterator[Batch]:
        """Yields this process's shard of one batch for each row of `indices` and `labels`."""
        raise NotImplementedError

    def _get_process_shard(self, array: np.ndarray) -> np.ndarray:
        """Returns this process's slice of the last axis of `array`."""
        return np.split(array, self.process_count, axis=-1)[self.process_index]
