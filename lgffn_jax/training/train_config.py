"""Defines the `train` section of a config, and builds the schedule and step functions from it."""

import dataclasses
from collections.abc import Collection

import numpy as np
import optax
from jaxtyping import Float, Int

from lgffn_jax.compute.devices import DeviceMesh, resolve_batch_size
from lgffn_jax.models.base import Classifier
from lgffn_jax.models.encoders.vit import count_vit_blocks
from lgffn_jax.training.augment import Augmentation
from lgffn_jax.training.optimizer import (
    LearningRateMultipliers,
    StepOptions,
    compute_class_weights,
    compute_finetune_epochs,
    create_adamw,
    create_warmup_cosine_schedule,
    select_frozen_parameters,
)
from lgffn_jax.training.steps import StepFunctions


@dataclasses.dataclass(frozen=True)
class TrainingSchedule:
    """The length, batch size and learning rate of training on one training split."""

    num_epochs: int
    steps_per_epoch: int
    batch_size: int
    """`train.batch_size`, reduced if the training split is smaller."""
    learning_rate: float | optax.Schedule

    def compute_learning_rates(
        self, steps: Int[np.ndarray, " steps"]
    ) -> Float[np.ndarray, " steps"]:
        """Returns the learning rate at each of `steps`, which count from 0."""
        if callable(self.learning_rate):
            return np.asarray(self.learning_rate(steps))
        return np.full(len(steps), self.learning_rate)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The `train` section of a config. Each field is named after its key in docs/configs.md."""

    epochs: int | None
    least_epochs: int
    batch_size: int
    test_batch_size: int | None
    learning_rate: float
    vit_learning_rate: float | None
    fusion_learning_rate: float | None
    layer_decay: float
    frozen_stages: int
    schedule: str
    balance_classes: bool
    average_weights: bool
    keep: str
    weight_decay: float
    precision: str
    save_minutes: float

    @property
    def learning_rate_multipliers(self) -> LearningRateMultipliers:
        """The learning rates of the ViT and the fuse blocks, relative to `learning_rate`."""
        return LearningRateMultipliers(
            vit=(self.vit_learning_rate or self.learning_rate) / self.learning_rate,
            layer_decay=self.layer_decay,
            fusion=(self.fusion_learning_rate or self.learning_rate) / self.learning_rate,
        )

    def build_schedule(self, training_sample_count: int) -> TrainingSchedule:
        """Builds the schedule for a training split of `training_sample_count` images or slides.

        If `epochs` is None, the number of epochs depends on the size of the split.
        """
        batch_size = resolve_batch_size(self.batch_size, training_sample_count)
        steps_per_epoch = training_sample_count // batch_size
        num_epochs = self.epochs or compute_finetune_epochs(steps_per_epoch, self.least_epochs)
        learning_rate: float | optax.Schedule = self.learning_rate
        if self.schedule == "cosine":
            learning_rate = create_warmup_cosine_schedule(
                self.learning_rate, num_epochs * steps_per_epoch
            )
        return TrainingSchedule(num_epochs, steps_per_epoch, batch_size, learning_rate)


def build_step_functions(
    model: Classifier,
    devices: DeviceMesh,
    *,
    train_config: TrainConfig,
    schedule: TrainingSchedule,
    augmentation: Augmentation,
    seed: int,
    training_labels: Int[np.ndarray, " training"],
    pretrained_names: Collection[str] = (),
) -> StepFunctions:
    """Builds the optimizer of `model`, and its jitted training and evaluation steps.

    `training_labels` determine the class weights. Early stages are frozen only where their
    parameters are in `pretrained_names`.
    """
    class_weights = compute_class_weights(training_labels) if train_config.balance_classes else None
    options = StepOptions(
        augmentation=augmentation,
        class_weights=class_weights,
        average_weights=train_config.average_weights,
        frozen_names=select_frozen_parameters(model, train_config.frozen_stages, pretrained_names),
    )
    optimizer = train_config.learning_rate_multipliers.wrap_optimizer(
        create_adamw(schedule.learning_rate, train_config.weight_decay), count_vit_blocks(model)
    )
    ops = devices.create_ops(train_config.precision)
    return StepFunctions(model, optimizer, devices, ops, seed, options)
