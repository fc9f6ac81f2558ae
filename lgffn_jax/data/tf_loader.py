"""Loads batches of arrays and labels through tf.data."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np

from lgffn_jax.data.loader import Batch, BatchedIndices, DataLoader
from lgffn_jax.data.tf_setup import tf

PREFETCH_BATCH_COUNT = 4
READER_COUNT_RANGE = 2, 16
"""The limits on reader threads, of which there is one per CPU core. A GPU host has many cores, and
a network file system needs many concurrent reads."""


@dataclasses.dataclass
class TfDataLoader(DataLoader):
    """A data loader that calls `read_inputs` in parallel from a tf.data pipeline."""

    dtype: type = np.uint8
    """The dtype of the arrays that `read_inputs` returns."""

    def _iter_batches(self, indices: BatchedIndices, labels: BatchedIndices) -> Iterator[Batch]:
        def load_batch(
            batch_indices: tf.Tensor, batch_labels: tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            inputs = tf.numpy_function(
                self.read_inputs, [batch_indices], self.dtype, stateful=False
            )
            return inputs, batch_labels

        reader_count = int(np.clip(os.cpu_count() or 1, *READER_COUNT_RANGE))
        dataset = (
            tf.data.Dataset.from_tensor_slices(
                (self._get_process_shard(indices), self._get_process_shard(labels))
            )
            .map(
                tf.autograph.experimental.do_not_convert(load_batch),
                num_parallel_calls=reader_count,
            )
            .prefetch(PREFETCH_BATCH_COUNT)
        )
        # Nothing needs autotuning, and the end of an epoch can block for up to a minute on the
        # autotuner's sleeping thread.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.threading.private_threadpool_size = reader_count
        return map(Batch._make, dataset.with_options(options).as_numpy_iterator())
