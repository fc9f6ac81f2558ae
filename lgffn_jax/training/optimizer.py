"""Builds the optimizer, its schedule and the class weights, and selects the frozen parameters."""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import Int

from lgffn_jax.models.base import Classifier, flatten_state, format_key_path, strip_branch_prefix
from lgffn_jax.models.encoders.vit import count_vit_blocks, get_vit_layer_index
from lgffn_jax.training.augment import Augmentation

WARMUP_FRACTION = 0.1
"""The fraction of the steps that a cosine schedule spends on its linear warm-up."""
MIN_FINETUNE_STEPS = 300
MAX_FINETUNE_EPOCHS = 20
VIT_STAGE_COUNT = 4
"""The number of groups that stand in for stages in a ViT, which has none. A ResNet has as many."""


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The optional features of the training step. All are off by default, as in the paper."""

    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    class_weights: tuple[float, ...] | None = None
    average_weights: bool = False
    """Whether to maintain an exponential moving average (EMA) of the weights."""
    frozen_names: frozenset[str] = frozenset()
    """The names of the parameters that aren't updated, and so need no gradients."""


class LearningRateMultipliers(NamedTuple):
    """The learning rates of parts of a network, as multiples of `train.learning_rate`."""

    vit: float = 1.0
    layer_decay: float = 1.0
    """The factor from each ViT block to the previous one, whose features are more general."""
    fusion: float = 1.0

    def wrap_optimizer(
        self, optimizer: optax.GradientTransformation, vit_depth: int
    ) -> optax.GradientTransformation:
        """Returns `optimizer` with each parameter's update scaled by its multiplier."""
        if self == LearningRateMultipliers():
            return optimizer

        def scale_update(path: jax.tree_util.KeyPath, update: Array) -> Array:
            return update * self.get_multiplier(format_key_path(path), vit_depth)

        scaling = optax.stateless(lambda updates, _: jax.tree.map_with_path(scale_update, updates))
        return optax.chain(optimizer, scaling)

    def get_multiplier(self, name: str, vit_depth: int) -> float:
        """Returns the multiplier of the parameter `name`. `vit_depth` is 0 if there is no ViT."""
        if name.startswith("fuse_blocks."):
            return self.fusion
        layer_index = get_vit_layer_index(name) if vit_depth else None
        if layer_index is None:
            return 1.0
        return self.vit * self.layer_decay ** max(vit_depth + 1 - layer_index, 0)


def compute_class_weights(labels: Int[np.ndarray, " images"]) -> tuple[float, ...]:
    """Returns loss weights that make all classes count equally, with a mean of 1 per image."""
    counts = np.bincount(labels)
    return tuple((counts.mean() / counts).tolist())


def compute_finetune_epochs(steps_per_epoch: int, min_epochs: int) -> int:
    """Returns `min_epochs`, or up to `MAX_FINETUNE_EPOCHS` to reach `MIN_FINETUNE_STEPS` steps.

    A large dataset overfits within a few epochs, while a small one needs more for enough steps.
    """
    epochs_for_min_steps = math.ceil(MIN_FINETUNE_STEPS / steps_per_epoch)
    return max(min_epochs, min(epochs_for_min_steps, MAX_FINETUNE_EPOCHS))


def create_warmup_cosine_schedule(peak_learning_rate: float, total_steps: int) -> optax.Schedule:
    """Creates a schedule with a linear warm-up from above 0, followed by a cosine decay to 0."""
    warmup_steps = int(WARMUP_FRACTION * total_steps)
    return optax.warmup_cosine_decay_schedule(
        init_value=peak_learning_rate / (warmup_steps + 1),
        peak_value=peak_learning_rate,
        warmup_steps=warmup_steps,
        decay_steps=total_steps,
    )


def create_adamw(
    learning_rate: float | optax.Schedule, weight_decay: float
) -> optax.GradientTransformation:
    """Creates AdamW as in PyTorch, which also decays biases and normalization parameters."""
    return optax.adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=weight_decay)


def _get_stage_index(name: str) -> int | None:
    """Returns the index of the stage that contains the parameter `name`, or None if none does."""
    attribute, _, subpath = strip_branch_prefix(name).partition(".")
    return int(subpath.partition(".")[0]) if attribute == "stages" else None


def select_frozen_parameters(
    model: Classifier, frozen_stage_count: int, pretrained_names: Collection[str]
) -> frozenset[str]:
    """Returns the names of the pretrained parameters in the first `frozen_stage_count` stages.

    The last stage is never frozen, nor is a stage's randomly initialized parameter. If the frozen
    stages are entirely pretrained, their fuse blocks are frozen too.
    """
    names = list(flatten_state(nnx.state(model, nnx.Param)))
    stage_indices = [index for index in map(_get_stage_index, names) if index is not None]
    last_stage_index = max(stage_indices, default=VIT_STAGE_COUNT - 1)
    frozen_stage_count = min(frozen_stage_count, last_stage_index)
    frozen_block_count = count_vit_blocks(model) * frozen_stage_count // VIT_STAGE_COUNT

    def is_in_frozen_stage(name: str) -> bool:
        """Returns whether the parameter `name` is in a stage or ViT layer to freeze."""
        stage_index = _get_stage_index(name)
        if stage_index is not None:
            return stage_index < frozen_stage_count
        layer_index = get_vit_layer_index(name)
        return (
            frozen_stage_count > 0 and layer_index is not None and layer_index <= frozen_block_count
        )

    candidate_names = {name for name in names if is_in_frozen_stage(name)}
    if not candidate_names <= set(pretrained_names):
        return frozenset(candidate_names & set(pretrained_names))
    # Training a fuse block would need backpropagation through both frozen stages that follow it.
    fuse_block_prefixes = tuple(f"fuse_blocks.{index}." for index in range(frozen_stage_count))
    return frozenset(
        candidate_names | {name for name in names if name.startswith(fuse_block_prefixes)}
    )
