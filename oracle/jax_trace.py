"""Traces lgffn_jax on the shared inputs, with the same classes and training step as a real run."""

import functools

import jax
import numpy as np
import optax
from flax import nnx

from lgffn_jax.artifacts.metadata import ModelMetadata
from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.data.loader import Batch
from lgffn_jax.inference.explain.grad_cam import Explainer
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture
from lgffn_jax.models.base import assign_arrays, clone_with_ops, flatten_state
from lgffn_jax.models.registry import build_model
from lgffn_jax.training.optimizer import create_adamw
from lgffn_jax.training.steps import StepFunctions
from oracle import cases


@functools.cache
def _get_seeded_weights():
    """Returns the seeded weights of the default LGFFN, by key."""
    initial_weights = flatten_state(nnx.state(build_model(Architecture(), 2)))
    return {key: cases.make_weight(key, array.shape) for key, array in initial_weights.items()}


def build_seeded_network(dtype, model_name="lgffn"):
    """Builds a two-class network with seeded weights in `dtype`.

    A standalone "resnet18" or "pvt_tiny" gets the weights of that branch of the LGFFN.
    """
    prefix = {"lgffn": "", "resnet18": "resnet.", "pvt_tiny": "pvt."}[model_name]
    model = build_model(Architecture(model_name), 2)
    weights = {
        key.removeprefix(prefix): array
        for key, array in _get_seeded_weights().items()
        if key.startswith(prefix)
    }
    assign_arrays(model, {key: array.astype(dtype) for key, array in weights.items()})
    return model


def apply_module(module, ops, *inputs, training):
    """Calls a copy of `module` that uses `ops`, under `jax.jit` at the highest matmul precision.

    JAX retraces it on every call, so that a test's patch to a class takes effect.
    """
    graph, state = nnx.split(clone_with_ops(module, ops, training=training))
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda state, *x: nnx.merge(graph, state, copy=True)(*x))(state, *inputs)


def trace_logits(image_size, ops, model_names=("lgffn", "resnet18", "pvt_tiny")):
    """Traces the logits of each model, in evaluation mode and float32."""
    images = IMAGENET_PREPROCESSING(jax.numpy.asarray(cases.make_batch(image_size, 0)[0]))
    return {
        f"logits/{name}": np.ravel(
            apply_module(build_seeded_network(np.float32, name), ops, images, training=False)
        )
        for name in model_names
    }


def trace_blocks(image_size, ops, stage_indices=range(4)):
    """Traces the output of each block in isolation, in training mode and float64."""
    trace = {}
    model = build_seeded_network(np.float64)
    with jax.enable_x64():
        for stage in stage_indices:
            stage_input, x, z = cases.make_block_inputs(image_size, stage)
            resnet = model.resnet.stages[stage]
            pvt = model.pvt.stages[stage]
            blocks_with_inputs = {
                "downsample": (resnet.downsample, stage_input),
                "embed": (pvt.embed, stage_input),
                "fuse": (model.fuse_blocks[stage], x, z),
            }
            for index, block in enumerate(resnet.blocks.layers):
                blocks_with_inputs[f"residual{index}"] = (block, x)
            for index, block in enumerate(pvt.encoders.layers):
                blocks_with_inputs[f"encoder{index}"] = (block, z)
            for name, (block, *inputs) in blocks_with_inputs.items():
                output = apply_module(block, ops, *inputs, training=True)
                trace[f"block/{stage}.{name}"] = np.array(output)
    return trace


def trace_grad_cam(image_size):
    """Traces Grad-CAM for each branch and class in float32, through the user-facing `Explainer`."""
    metadata = ModelMetadata(
        architecture=Architecture(),
        classes=("a", "b"),
        image_size=image_size,
        patch_size=(image_size, image_size),
        patch_microns=None,
        parameter_count=0,
        training={},
    )
    explainer = Explainer(build_seeded_network(np.float32), metadata)
    trace = {}
    for target_class in range(2):
        explanations = list(explainer.explain(cases.make_batch(image_size, 0)[0], target_class))
        for branch in ("local", "global"):
            trace[f"grad_cam/{branch}.{target_class}"] = np.stack(
                [explanation.grad_cam[branch] for explanation in explanations]
            )
    return trace


def trace_training(image_size, ops):
    """Traces `STEP_COUNT` AdamW steps in float64.

    The trace has the first step's gradients, the losses, the final batch norm statistics and the
    total weight updates.
    """

    def build_trace_entries(category, state):
        return {f"{category}/{key}": np.array(array) for key, array in flatten_state(state).items()}

    with jax.enable_x64():
        optimizer = create_adamw(cases.LEARNING_RATE, cases.WEIGHT_DECAY)
        step_functions = StepFunctions(
            build_seeded_network(np.float64), optimizer, DeviceMesh(jax.devices()[:1]), ops
        )
        state = step_functions.create_initial_state()
        trace = {}
        losses = []
        for step in range(cases.STEP_COUNT):
            state, batch_metrics, gradient_norm = step_functions.train_step(
                state, Batch(*cases.make_batch(image_size, step))
            )
            losses.append(batch_metrics.loss_sum / batch_metrics.image_count)
            if step == 0:  # After one step, Adam's first moment is a tenth of the gradient.
                first_moment = optax.tree.get(state.optimizer_state, "mu")
                for key, array in build_trace_entries("gradient", first_moment).items():
                    trace[key] = 10 * array
                trace["loss/gradient_norm"] = np.array([gradient_norm])
        trace["loss/steps"] = np.array(losses)
        trace |= build_trace_entries("statistics", state.batch_stats)
        for key, final_weight in build_trace_entries("update", state.parameters).items():
            initial_weight = _get_seeded_weights()[key.removeprefix("update/")]
            trace[key] = cases.compute_weight_update(key, initial_weight, final_weight)
    return trace
