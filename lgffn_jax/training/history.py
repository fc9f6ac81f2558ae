"""Accumulates the metrics of each epoch. Checkpoints store them, so a resumed run keeps them."""

import dataclasses
from typing import Any, ClassVar

from lgffn_jax.training.steps import BatchMetrics

HISTORY_COLUMNS = (
    "epoch",
    "train_loss",
    "train_accuracy",
    "val_loss",
    "val_accuracy",
    "seconds",
    "images_per_second",
)


@dataclasses.dataclass
class MetricAccumulator:
    """Running totals of the metrics and the elapsed time over several steps."""

    step_count: int = 0
    image_count: int = 0
    correct_count: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0

    STORED_KEYS: ClassVar = {
        "step_count": "steps",
        "image_count": "images",
        "correct_count": "correct",
    }

    def update(self, batch_metrics: BatchMetrics) -> None:
        """Adds the metrics of one step."""
        self.step_count += 1
        self.image_count += int(batch_metrics.image_count)
        self.correct_count += int(batch_metrics.correct_count)
        self.loss_sum += float(batch_metrics.loss_sum)

    @property
    def loss(self) -> float:
        """The mean loss per image."""
        return self.loss_sum / self.image_count

    @property
    def accuracy(self) -> float:
        """The fraction of images that were classified correctly."""
        return self.correct_count / self.image_count


@dataclasses.dataclass
class TrainingHistory:
    """The metrics of the finished epochs, and the progress of the current one."""

    epoch_rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """One row of `HISTORY_COLUMNS` for each finished epoch."""
    current_epoch: MetricAccumulator = dataclasses.field(default_factory=MetricAccumulator)
    """The totals of the training steps of the unfinished epoch."""

    STORED_KEYS: ClassVar = {"epoch_rows": "history", "current_epoch": "current"}

    def end_epoch(self, validation_metrics: MetricAccumulator) -> dict[str, Any]:
        """Appends and returns the row of the current epoch, and starts the next epoch."""
        training_metrics = self.current_epoch
        self.current_epoch = MetricAccumulator()
        values = (
            len(self.epoch_rows) + 1,
            training_metrics.loss,
            training_metrics.accuracy,
            validation_metrics.loss,
            validation_metrics.accuracy,
            round(training_metrics.seconds + validation_metrics.seconds, 3),
            round(training_metrics.image_count / training_metrics.seconds, 2),
        )
        self.epoch_rows.append(dict(zip(HISTORY_COLUMNS, values, strict=True)))
        return self.epoch_rows[-1]

    def select_epoch(self, keep_policy: str) -> int:
        """Returns the epoch, counted from 1, whose weights become the model.

        `keep_policy` is "last", or "best" for the first epoch with the lowest validation loss.
        """
        if keep_policy == "last":
            return len(self.epoch_rows)
        return min(self.epoch_rows, key=lambda row: row["val_loss"])["epoch"]
