"""Saves and restores Orbax checkpoints: the latest, and the one with the lowest validation loss."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers

from lgffn_jax.models.base import format_key_path
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import deserialize_dataclass, serialize_dataclass
from lgffn_jax.training.history import MetricAccumulator, TrainingHistory
from lgffn_jax.training.steps import TrainState

FORMAT_VERSION = 1
STATE_KEY_PREFIXES = ("parameters", "statistics", "optimiser", "step", "average")
"""The stored key of each field of `TrainState`, in field order."""
DISK_ERROR_MESSAGES = ("No space left on device", "Disk quota exceeded", "File too large")
MAX_ERROR_SUMMARY_LENGTH = 120


def _get_validation_loss(metrics: dict[str, float]) -> float:
    return metrics["val_loss"]


def _is_relevant_log_record(record: logging.LogRecord) -> bool:
    """Returns False for Orbax's warning about a save without metrics.

    That warning is expected, because only the best epochs are saved with metrics.
    """
    return "tracked_metric" not in str(record.msg)


def _flatten_train_state(state: TrainState) -> dict[str, Any]:
    """Returns the arrays of `state` by stored key.

    A flat dict keeps the files independent of Flax's and Optax's container classes.
    """
    return {
        format_key_path((jax.tree_util.GetAttrKey(key_prefix), *path)): leaf
        for key_prefix, subtree in zip(STATE_KEY_PREFIXES, state, strict=True)
        for path, leaf in jax.tree.leaves_with_path(subtree)
    }


class CheckpointManager(contextlib.AbstractContextManager["CheckpointManager"]):
    """A context manager for the checkpoints in `directory`. It retains the latest and the best."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        best_policy = checkpoint_managers.BestN(
            get_metric_fn=_get_validation_loss,
            reverse=True,
            n=1,
            keep_checkpoints_without_metrics=False,
        )
        options = ocp.CheckpointManagerOptions(
            best_fn=_get_validation_loss,  # Without it the metrics aren't reloaded after a restart.
            best_mode="min",
            preservation_policy=checkpoint_managers.AnyPreservationPolicy(
                [checkpoint_managers.LatestN(1), best_policy]
            ),
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(self._directory, options=options)
        logging.getLogger("absl").addFilter(_is_relevant_log_record)

    def __exit__(self, *_: object) -> None:
        logging.getLogger("absl").removeFilter(_is_relevant_log_record)
        with self._translate_save_errors():
            self._manager.close()

    def save(
        self, step: int, state: TrainState, history: TrainingHistory, *, is_best: bool = False
    ) -> None:
        """Starts an asynchronous save of `state` and `history` as checkpoint number `step`.

        If `is_best`, the checkpoint is retained until one has a lower validation loss.
        """
        # A copy: Orbax encodes the JSON on another thread, while the loop may append to `history`.
        stored_history = serialize_dataclass(history)
        save_args = ocp.args.Composite(
            state=ocp.args.StandardSave(_flatten_train_state(state)),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **stored_history}),
        )
        metrics = {"val_loss": history.epoch_rows[-1]["val_loss"]} if is_best else None
        with self._translate_save_errors():
            self._manager.save(step, args=save_args, metrics=metrics, force=True)

    def wait_until_finished(self) -> None:
        """Blocks until any save in progress has been written."""
        with self._translate_save_errors():
            self._manager.wait_until_finished()

    @property
    def latest_step(self) -> int | None:
        """The number of the latest checkpoint, or None if there is no checkpoint."""
        return self._manager.latest_step()

    def restore(self, step: int, template: TrainState) -> tuple[TrainState, TrainingHistory]:
        """Restores checkpoint number `step` onto the devices of `template`.

        The checkpoint may have been saved from other devices.

        Raises:
            UserError: The checkpoint is unreadable, or a newer release wrote it.
        """
        self.wait_until_finished()
        template_arrays = _flatten_train_state(template)
        restore_args = ocp.args.Composite(
            state=ocp.args.StandardRestore(
                jax.tree.map(ocp.utils.to_shape_dtype_struct, template_arrays)
            ),
            progress=ocp.args.JsonRestore(),
        )
        try:
            restored = self._manager.restore(step, args=restore_args)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"The checkpoint {self._directory / str(step)} can't be read "
                f"({_summarize_error(error)}). "
                "Copy it again, or remove it to resume from an earlier one."
            ) from None
        stored_history = restored["progress"]
        if stored_history["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self._directory} is from a newer release of lgffn_jax. Upgrade to resume."
            )
        state = jax.tree.unflatten(
            jax.tree.structure(template), [restored["state"][name] for name in template_arrays]
        )
        return state, TrainingHistory(
            stored_history["history"],
            deserialize_dataclass(MetricAccumulator, stored_history["current"]),
        )

    @contextlib.contextmanager
    def _translate_save_errors(self) -> Iterator[None]:
        """Converts a failure to write a checkpoint into a `UserError`."""
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError.
            raise UserError(
                f"Saving a checkpoint in {self._directory} failed ({_summarize_error(error)}). "
                "The last checkpoint is intact: free some disk space, and repeat the command to "
                "resume from it."
            ) from None


def _summarize_error(error: Exception) -> str:
    """Returns the disk error that `error` mentions, or else the start of its message."""
    message = " ".join(str(error).split())
    for disk_error in DISK_ERROR_MESSAGES:
        if disk_error in message:
            return disk_error
    return message[:MAX_ERROR_SUMMARY_LENGTH]
