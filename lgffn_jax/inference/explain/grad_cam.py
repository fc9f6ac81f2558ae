"""Computes each branch's Grad-CAM map and the fuse blocks' attention maps."""

import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from lgffn_jax.artifacts.metadata import ModelMetadata
from lgffn_jax.compute.ops.fused_projections import FusedProjectionOps
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.imaging.ood import OodDetector
from lgffn_jax.inference.engines.jax_engine import split_for_inference
from lgffn_jax.inference.explain.explanation import Explanation
from lgffn_jax.inference.tta import average_aligned_maps, average_tta_views, expand_tta_views
from lgffn_jax.models.base import Classifier, FeatureMaps
from lgffn_jax.system.prefetch import prefetch


def compute_grad_cam(
    network: Classifier, features: FeatureMaps
) -> dict[str, Float[Array, "batch rows columns classes"]]:
    """Computes Grad-CAM (Selvaraju et al. 2017) for every branch and class, before its ReLU."""

    def sum_centered_logits(features: FeatureMaps) -> Float[Array, " classes"]:
        """Sums each class's logit over the batch, after subtracting the mean over classes."""
        logits = network.forward_head(features)
        # An offset common to all logits doesn't affect the prediction, so it isn't evidence.
        return (logits - logits.mean(1, keepdims=True)).sum(0)

    gradients = jax.jacrev(sum_centered_logits)(features)
    return {
        branch: jnp.einsum("bhwc,kbc->bhwk", maps, gradients[branch].sum((2, 3)))
        for branch, maps in features.items()
    }


@functools.partial(jax.jit, static_argnums=(0, 3))
def _compute_logits_and_maps(
    graph: nnx.GraphDef, state: nnx.State, pixels: Array, view_count: int
) -> tuple[Array, dict[str, Array], dict[str, Array]]:
    """Computes logits, Grad-CAM maps and attention maps, averaged over `view_count` TTA views."""
    network = nnx.merge(graph, state)
    with jax.default_matmul_precision("highest"):
        features, attention = network.forward_features_with_attention(
            network.preprocessing(expand_tta_views(pixels, view_count))
        )
        logits = network.forward_head(features)
        grad_cam = compute_grad_cam(network, features)
    grad_cam, attention = jax.tree.map(
        lambda maps: average_aligned_maps(maps, view_count), (grad_cam, attention)
    )
    return average_tta_views(logits, view_count), grad_cam, attention


class Explainer:
    """A network on a JAX device, set up to compute an `Explanation` for one patch at a time."""

    def __init__(
        self, network: Classifier, metadata: ModelMetadata, ood_detector: OodDetector | None = None
    ) -> None:
        self._ood_detector = ood_detector
        self._graph, state = split_for_inference(network, FusedProjectionOps())
        self._state = jax.device_put(state)
        self._metadata = metadata

    def explain(
        self, patches: Iterable[RgbImage], target_index: int | None
    ) -> Iterator[Explanation]:
        """Explains each patch for class `target_index`, or for its predicted class if None."""
        input_spec = self._metadata.input_spec
        view_count = self._metadata.tta_view_count

        def dispatch_patch(patch: RgbImage) -> tuple:
            """Starts computing the logits and maps of `patch` on the device, without blocking."""
            pixels = input_spec.resize_for_network(patch)[None]
            return _compute_logits_and_maps(self._graph, self._state, pixels, view_count)

        dispatched = ((patch, dispatch_patch(patch)) for patch in patches)
        # The device computes the next patch while the caller renders the current one.
        return (
            self._build_explanation(patch, outputs, target_index)
            for patch, outputs in prefetch(dispatched, 1)
        )

    def _build_explanation(
        self, patch: RgbImage, outputs: tuple, target_index: int | None
    ) -> Explanation:
        """Copies `outputs` to the host, and applies ReLU to the target class's Grad-CAM maps."""
        logits, grad_cam, attention = jax.device_get(outputs)
        classes = self._metadata.classes
        calibration = self._metadata.calibration
        probabilities = calibration.compute_probabilities(logits)
        (predicted_index,) = calibration.predict_labels(probabilities)
        class_index = predicted_index if target_index is None else target_index
        return Explanation(
            patch=patch,
            probabilities=probabilities[0],
            prediction=classes[predicted_index],
            target=classes[class_index],
            grad_cam={
                branch: maps[0, ..., class_index].clip(0) for branch, maps in grad_cam.items()
            },
            attention={
                direction: np.moveaxis(maps[0], -1, 0) for direction, maps in attention.items()
            },
            is_ood=self._metadata.input_spec.is_ood(patch, self._ood_detector),
            classes=classes,
        )
