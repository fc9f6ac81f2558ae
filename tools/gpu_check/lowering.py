"""Lists the steps to check, and lowers each with the same code that a run uses."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from lgffn_jax.artifacts.architecture_inference import resolve_vit_config
from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.config import load_config
from lgffn_jax.data.loader import Batch
from lgffn_jax.inference.engines.jax_engine import (
    IMAGES_PER_ACCELERATOR,
    predict_step,
    split_for_inference,
)
from lgffn_jax.models.base import Classifier, flatten_state
from lgffn_jax.models.encoders.vit import Vit
from lgffn_jax.models.fusion import CrossAttention
from lgffn_jax.models.registry import build_model
from lgffn_jax.training.train_config import build_step_functions
from lgffn_jax.workflows.training.run_config import RunConfig
from tools.benchmark.cases import select_pretrained_names
from tools.gpu_check.nvidia import H100, T4, GpuSpec

DEFAULT_IMAGE_SIZE = 160
NUM_CLASSES = 2
TRAINING_LABELS = np.repeat([0, 1], [8_064, 5_250])
"""Approximately GasHisSDB's training split at 160 px. It affects only constants in the step."""


class CheckCase(NamedTuple):
    """One step of one config, for a number of GPUs of one model."""

    config_name: str
    step_name: str
    """One of "training", "evaluation" and "prediction"."""
    gpu: GpuSpec
    device_count: int
    precision: str | None = None
    """An override of the config's `train.precision`."""

    def __str__(self) -> str:
        config = f"{self.config_name} in {self.precision}" if self.precision else self.config_name
        return f"{config}, {self.step_name}, {self.device_count} x {self.gpu.name}"


CHECK_CASES = [
    CheckCase("paper", "training", H100, device_count=1, precision="bfloat16"),
    *(
        CheckCase(config_name, step_name, gpu, device_count)
        for gpu, device_count, config_name, step_name in itertools.product(
            (H100, T4), (8, 1), ("finetune", "paper"), ("training", "evaluation", "prediction")
        )
    ),
    *(
        CheckCase(config_name, step_name, gpu, device_count)
        for gpu, device_count in ((H100, 8), (T4, 1))
        for config_name, step_name in (
            ("finetune:lgffn_vit", "training"),
            ("finetune:lgffn_vit", "prediction"),
            ("finetune:vit", "training"),
            ("probe", "prediction"),
        )
    ),
]


class LoweredStep(NamedTuple):
    """A step that is ready to compile, with the sizes by which its gradients are recognized."""

    step: jax.stages.Lowered
    gradient_sizes: list[int]
    """The element count of each parameter array, in a training step."""
    derived_sizes: Sequence[int] = ()
    """The element count of each array that is computed from parameters alone. XLA all-reduces its
    gradient instead of those parameters'."""


def _iter_derived_sizes(model: Classifier, image_size: int) -> Iterator[int]:
    """Yields the element counts of the arrays that `model` computes from parameters alone."""
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Vit):  # The resized position embeddings.
            grid_size = math.ceil(image_size / module.config.patch_size)
            yield (1 + module.config.num_registers + grid_size**2) * module.config.width
        elif isinstance(module, CrossAttention):  # The reduction kernel with W^K and W^V folded in.
            yield 2 * module.key.size * math.prod(module.reduce.kernel.shape[:2])


def _to_sharded_shapes(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Replaces each array in `tree` with its shape and dtype under `sharding`."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
    )


def _create_abstract_batch(batch_size: int, image_size: int, devices: DeviceMesh) -> Batch:
    """Returns the shapes of a batch that is sharded across `devices`."""
    pixels = np.empty((batch_size, image_size, image_size, 3), np.uint8)
    return _to_sharded_shapes(Batch(pixels, np.empty(batch_size, np.int32)), devices.batch_sharding)


def lower_step(case: CheckCase, devices: DeviceMesh) -> LoweredStep:
    """Builds the case's model and step, and lowers the step for `devices` without running it."""
    overrides = {"train.precision": case.precision} if case.precision else {}
    config = RunConfig.from_config(load_config(case.config_name, overrides))
    # Without sources, this gives DINOv2-S's sizes and downloads nothing.
    vit_config = resolve_vit_config([], config.model.vit_overrides)
    architecture = dataclasses.replace(config.model.architecture, vit=vit_config)
    model = build_model(architecture, NUM_CLASSES)
    schedule = config.train.build_schedule(len(TRAINING_LABELS))
    image_size = config.data.image_size or DEFAULT_IMAGE_SIZE

    if case.step_name == "prediction":
        graph, state = split_for_inference(model, devices.create_ops(config.train.precision))
        view_count = config.model.views
        batch_size = len(devices) * (IMAGES_PER_ACCELERATOR // view_count)
        pixels = _create_abstract_batch(batch_size, image_size, devices).inputs
        state_shapes = _to_sharded_shapes(state, devices.replicated_sharding)
        lowered = predict_step.lower(graph, state_shapes, pixels, view_count)
        return LoweredStep(lowered, gradient_sizes=[])

    pretrained_names = select_pretrained_names(flatten_state(nnx.state(model, nnx.Param)))
    steps = build_step_functions(
        model,
        devices,
        train_config=config.train,
        schedule=schedule,
        augmentation=config.augment,
        seed=config.seed,
        training_labels=TRAINING_LABELS,
        pretrained_names=pretrained_names,
    )
    state_shapes = _to_sharded_shapes(steps.compute_state_shapes(), devices.replicated_sharding)
    batch = _create_abstract_batch(schedule.batch_size, image_size, devices)
    if case.step_name == "evaluation":
        return LoweredStep(steps.eval_step.lower(state_shapes, batch), gradient_sizes=[])
    gradient_sizes = [parameter.size for parameter in jax.tree.leaves(nnx.state(model, nnx.Param))]
    return LoweredStep(
        steps.train_step.lower(state_shapes, batch),
        gradient_sizes,
        derived_sizes=list(_iter_derived_sizes(model, image_size)),
    )
