"""Runs a network in JAX, on all of this host's devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.inference.engines.protocol import (
    IMAGES_PER_ACCELERATOR,
    EngineOutputs,
    Logits,
    PixelBatch,
)
from lgffn_jax.inference.tta import compute_tta_outputs
from lgffn_jax.models.base import Classifier, clone_with_ops


def split_for_inference(network: Classifier, ops: ReferenceOps) -> tuple[nnx.GraphDef, nnx.State]:
    """Splits an inference-mode clone of `network` that uses `ops` into its graph and state."""
    return nnx.split(clone_with_ops(network, ops, training=False))


@functools.partial(jax.jit, static_argnums=(0, 3))
def predict_step(
    graph: nnx.GraphDef, state: nnx.State, pixels: jax.Array, view_count: int
) -> tuple[jax.Array, jax.Array]:
    """Computes the logits and embeddings of one batch, averaged over `view_count` TTA views."""
    with jax.default_matmul_precision("highest"):  # On a GPU, use float32 rather than TF32.
        return compute_tta_outputs(nnx.merge(graph, state), pixels, view_count)


def compute_reference_logits(
    network: Classifier, pixels: PixelBatch, view_count: int = 1
) -> Logits:
    """Computes float32 logits with `ReferenceOps`, to check faster implementations against."""
    graph, state = split_for_inference(network, ReferenceOps())
    lowered = predict_step.lower(graph, state, pixels, view_count)
    # The program runs only once, so optimizing it for a CPU isn't worth the compilation time.
    options: Any = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return np.asarray(lowered.compile(options)(state, pixels)[0])


class JaxEngine:
    """An `Engine` that replicates the weights and shards each batch across the local devices."""

    name = "jax"
    max_pending_batches = 2

    def __init__(
        self,
        network: Classifier,
        precision: str,
        images_per_device: int = IMAGES_PER_ACCELERATOR,
        view_count: int = 1,
    ) -> None:
        self._mesh = DeviceMesh(jax.local_devices())
        self.precision = self._mesh.resolve_precision(precision)
        self._tta_view_count = view_count
        self.batch_size = len(self._mesh) * images_per_device
        self._graph, state = split_for_inference(network, self._mesh.create_ops(self.precision))
        self._state = jax.device_put(state, self._mesh.replicated_sharding)

    def submit_batch(self, pixels: PixelBatch) -> Callable[[], EngineOutputs]:
        """Dispatches `pixels` to the devices, and returns a function that waits for the outputs."""
        sharded_pixels = jax.device_put(pixels, self._mesh.batch_sharding)
        result = predict_step(self._graph, self._state, sharded_pixels, self._tta_view_count)
        return lambda: EngineOutputs(*map(np.asarray, result))
