"""Runs the training loop. Its data loader and writer are arguments, so it needs no TensorFlow."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np

from lgffn_jax.data.loader import Batch, DataLoader
from lgffn_jax.system.allocator import HeapMonitor, trim_heap
from lgffn_jax.system.console import ProgressBar, log_message, show_progress_bar
from lgffn_jax.system.errors import SignalInterrupt, UserError
from lgffn_jax.system.prefetch import prefetch
from lgffn_jax.training.checkpoints import CheckpointManager
from lgffn_jax.training.history import MetricAccumulator, TrainingHistory
from lgffn_jax.training.signals import SignalHandler
from lgffn_jax.training.steps import BatchMetrics, StepFunctions, TrainState

LOG_INTERVAL_STEPS = 10
LARGE_STATE_BYTES = 100e6
ACCELERATOR_QUEUE_DEPTH = 8
MAX_VALIDATION_QUEUE_DEPTH = 2


class ScalarWriter(Protocol):
    """The part of CLU's `MetricWriter` that the loop uses."""

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...


def _get_batch_shapes(batch: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(leaf.shape for leaf in jax.tree.leaves(batch))


@dataclasses.dataclass
class TrainingLoop:
    """A resumable loop that trains, validates, logs and saves a checkpoint in each epoch."""

    step_functions: StepFunctions
    data_loader: DataLoader
    checkpoint_manager: CheckpointManager
    writer: ScalarWriter
    on_epoch_end: Callable[[TrainingHistory, TrainState | None], None]
    """The callback after each epoch. Its state is None unless `keep_policy` selects that epoch."""
    num_epochs: int
    learning_rate_fn: Callable[[np.ndarray], np.ndarray]
    """A function from steps, which count from 0, to their learning rates. Only for logging."""
    save_interval_seconds: float
    keep_policy: str = "best"
    """The value of `train.keep`."""
    item_name: str = "images"
    """The unit of the logged throughput."""

    def run(self, state: TrainState, history: TrainingHistory) -> TrainState:
        """Trains from the step that `history` has reached, updating `history` in place.

        Returns:
            The state of the epoch that `keep_policy` selects.

        Raises:
            SignalInterrupt: SIGINT or SIGTERM arrived. A checkpoint has been saved.
            UserError: The loss isn't finite, or a checkpoint can't be written.
        """
        self.state = state
        self.training_history = history
        if len(history.epoch_rows) < self.num_epochs:
            self._compile_steps()
        self._signal_handler = SignalHandler(self.save_interval_seconds)
        self._heap_monitor = HeapMonitor()
        total_steps = self.num_epochs * self.data_loader.steps_per_epoch
        with (
            self._signal_handler.catch_signals(),
            show_progress_bar("Training", total_steps, self._step) as progress_bar,
        ):
            while len(history.epoch_rows) < self.num_epochs:
                self._train_epoch(progress_bar)
                self._end_epoch(self._run_validation(progress_bar))
            _, stop_signal = self._signal_handler.poll_requests()
            if stop_signal:
                self._save_checkpoint(stop_signal)
        selected_epoch = history.select_epoch(self.keep_policy)
        selected_checkpoint = selected_epoch * (self.data_loader.steps_per_epoch + 1)
        if selected_checkpoint == self._checkpoint_number:
            return self.state
        selected_state, _ = self.checkpoint_manager.restore(selected_checkpoint, self.state)
        return selected_state

    @property
    def _step(self) -> int:
        """The number of completed training steps."""
        return (
            len(self.training_history.epoch_rows) * self.data_loader.steps_per_epoch
            + self.training_history.current_epoch.step_count
        )

    @property
    def _checkpoint_number(self) -> int:
        """The number of steps plus validations, so that saves before and after one differ."""
        return self._step + len(self.training_history.epoch_rows)

    @property
    def _epoch(self) -> int:
        """The current epoch, counted from 1."""
        return len(self.training_history.epoch_rows) + 1

    @property
    def _queue_depth(self) -> int:
        """The number of further steps that are dispatched before a step's results are read.

        This keeps an accelerator busy. On a CPU a queued step gains nothing, and allocates its
        temporary buffer before the previous step has freed its buffer.
        """
        return 0 if self.step_functions.devices.platform == "cpu" else ACCELERATOR_QUEUE_DEPTH

    def _compile_steps(self) -> None:
        """Compiles both steps for each batch shape in advance, so no epoch's time includes it."""
        devices = self.step_functions.devices
        # The training step takes longer to compile, so it is submitted first.
        jitted_steps = (self.step_functions.train_step, self.step_functions.eval_step)
        # Python can't handle Ctrl-C while its main thread is in the compiler, so use other threads.
        executor = ThreadPoolExecutor()
        with show_progress_bar("Compiling", None):
            futures = {
                (jitted_step, _get_batch_shapes(batch)): executor.submit(
                    jitted_step.lower(self.state, batch).compile
                )
                for batch in map(devices.shard_batch, self.data_loader.iter_example_batches())
                for jitted_step in jitted_steps
            }
            executor.shutdown(wait=False)
            self._compiled_steps = {key: future.result() for key, future in futures.items()}
        self._temp_bytes = max(map(devices.get_host_temp_bytes, self._compiled_steps.values()))
        trim_heap()  # The compiler leaves free blocks that are too small for a step to reuse.

    def _dispatch_step(self, jitted_step: Any, batch: Batch) -> Any:
        """Starts the compiled `jitted_step` on `batch`, and returns its asynchronous results."""
        # With one device, passing NumPy arrays directly is faster.
        if len(self.step_functions.devices) > 1:
            batch = self.step_functions.devices.shard_batch(batch)
        self._heap_monitor.wait_or_trim_heap(self._temp_bytes)
        return self._compiled_steps[jitted_step, _get_batch_shapes(batch)](self.state, batch)

    def _train_epoch(self, progress_bar: ProgressBar) -> None:
        """Runs the remaining training steps of the current epoch, saving checkpoints on request."""
        title = f"Epoch {self._epoch}/{self.num_epochs}"
        progress_bar.advance(0, title)
        epoch_metrics = self.training_history.current_epoch
        steps_per_epoch = self.data_loader.steps_per_epoch
        # A schedule runs on the device, where a later call would wait behind the queued steps.
        first_step = self._step - epoch_metrics.step_count
        learning_rates = self.learning_rate_fn(first_step + np.arange(steps_per_epoch))
        numbered_batches = enumerate(
            self.data_loader.iter_training_batches(self._epoch, epoch_metrics.step_count),
            epoch_metrics.step_count + 1,
        )
        interval_metrics = MetricAccumulator()
        should_save = False
        stop_signal = 0

        def dispatch_steps_until_save() -> Iterator[tuple[BatchMetrics, jax.Array]]:
            """Starts steps until a save is due, yielding their metrics and gradient norms."""
            nonlocal should_save, stop_signal
            for step_in_epoch, batch in numbered_batches:
                self.state, *results = self._dispatch_step(self.step_functions.train_step, batch)
                yield jax.copy_to_host_async(tuple(results))
                should_save, stop_signal = self._signal_handler.poll_requests(step_in_epoch)
                if should_save:
                    return

        while epoch_metrics.step_count < steps_per_epoch:
            previous_time = time.perf_counter()
            for batch_metrics, gradient_norm in map(
                jax.device_get, prefetch(dispatch_steps_until_save(), self._queue_depth)
            ):
                self._check_loss_is_finite(float(batch_metrics.loss_sum + gradient_norm))
                current_time = time.perf_counter()
                for accumulator in (epoch_metrics, interval_metrics):
                    accumulator.update(batch_metrics)
                    accumulator.seconds += current_time - previous_time
                previous_time = current_time
                progress_bar.advance(title=f"{title}  loss {epoch_metrics.loss:.4f}")
                is_last_step = epoch_metrics.step_count == steps_per_epoch
                if self._step % LOG_INTERVAL_STEPS == 0 or is_last_step:
                    learning_rate = float(learning_rates[epoch_metrics.step_count - 1])
                    self._write_step_scalars(interval_metrics, learning_rate, float(gradient_norm))
                    interval_metrics = MetricAccumulator()
            if should_save:
                self._save_checkpoint(stop_signal)

    def _run_validation(self, progress_bar: ProgressBar) -> MetricAccumulator:
        """Evaluates the current state on the validation split, and returns the metrics."""
        progress_bar.advance(0, f"Epoch {self._epoch}/{self.num_epochs}  validating")
        metrics = MetricAccumulator()
        start_time = time.perf_counter()
        pending_metrics = (
            self._dispatch_step(self.step_functions.eval_step, batch)
            for batch in self.data_loader.iter_validation_batches()
        )
        queue_depth = min(self._queue_depth, MAX_VALIDATION_QUEUE_DEPTH)
        for batch_number, batch_metrics in enumerate(prefetch(pending_metrics, queue_depth), 1):
            metrics.update(batch_metrics)
            _, stop_signal = self._signal_handler.poll_requests(batch_number)
            if stop_signal:
                self._save_checkpoint(stop_signal)
        metrics.seconds = time.perf_counter() - start_time
        self._check_loss_is_finite(metrics.loss)
        return metrics

    def _end_epoch(self, validation_metrics: MetricAccumulator) -> None:
        """Records the epoch, calls `on_epoch_end`, saves a checkpoint and logs the metrics."""
        row = self.training_history.end_epoch(validation_metrics)
        is_selected = self.training_history.select_epoch(self.keep_policy) == row["epoch"]
        is_best = is_selected and self.keep_policy == "best"
        with self._limit_memory_while_saving():
            self.on_epoch_end(self.training_history, self.state if is_selected else None)
            self.checkpoint_manager.save(
                self._checkpoint_number, self.state, self.training_history, is_best=is_best
            )
        self._signal_handler.reset_save_timer()
        scalars = {f"epoch/{name}": value for name, value in row.items() if name != "epoch"}
        self.writer.write_scalars(row["epoch"], scalars)
        self.writer.flush()
        suffix = "  best" if is_best else ""
        epoch_width = len(str(self.num_epochs))
        log_message(
            f"Epoch {row['epoch']:>{epoch_width}}/{self.num_epochs}  "
            f"train {row['train_loss']:.4f} {row['train_accuracy']:6.1%}  "
            f"val {row['val_loss']:.4f} {row['val_accuracy']:6.1%}  "
            f"{row['seconds']:.0f} s  {row['images_per_second']:,.1f} {self.item_name}/s{suffix}"
        )

    def _write_step_scalars(
        self, interval_metrics: MetricAccumulator, learning_rate: float, gradient_norm: float
    ) -> None:
        """Writes the `train/` scalars. `interval_metrics` covers the steps since the last call."""
        scalars = {
            "loss": interval_metrics.loss,
            "accuracy": interval_metrics.accuracy,
            "learning_rate": learning_rate,
            "gradient_norm": gradient_norm,
            "images_per_second": interval_metrics.image_count / interval_metrics.seconds,
        }
        self.writer.write_scalars(
            self._step, {f"train/{name}": value for name, value in scalars.items()}
        )

    def _save_checkpoint(self, stop_signal: int) -> None:
        """Saves the current step if necessary. A nonzero `stop_signal` raises `SignalInterrupt`."""
        if self._checkpoint_number != self.checkpoint_manager.latest_step:
            with self._limit_memory_while_saving():
                self.checkpoint_manager.save(
                    self._checkpoint_number, self.state, self.training_history
                )
        self._signal_handler.reset_save_timer()
        if stop_signal:
            self.checkpoint_manager.wait_until_finished()
            message = f"Stopped and saved at step {self._step:,}. The same command resumes the run."
            raise SignalInterrupt(stop_signal, message)

    @contextlib.contextmanager
    def _limit_memory_while_saving(self) -> Iterator[None]:
        """Trims the heap around the save of a large state on a CPU, and waits for that save.

        Saving copies the state, and the copies shouldn't be in memory together with a step's
        temporary buffer.
        """
        state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))
        if self.step_functions.devices.platform != "cpu" or state_bytes < LARGE_STATE_BYTES:
            yield
            return
        trim_heap()
        yield
        self.checkpoint_manager.wait_until_finished()
        trim_heap()

    def _check_loss_is_finite(self, loss: float) -> None:
        """Raises `UserError` if `loss` is NaN or infinite."""
        if math.isfinite(loss):
            return
        model_note = ""
        if self.training_history.epoch_rows:
            selected_epoch = self.training_history.select_epoch(self.keep_policy)
            model_note = f" The {self.keep_policy} model, from epoch {selected_epoch}, is kept."
        raise UserError(
            f"The loss became NaN or infinite in epoch {self._epoch}.{model_note} "
            "Try a lower train.learning_rate in a new --workdir."
        )
