"""Converts SIGINT, SIGTERM and the save timer into requests that the loop polls between steps."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np

from lgffn_jax.compute.devices import gather_from_processes

HOST_SYNC_INTERVAL_STEPS = 10


class SignalHandler:
    """The source of requests to save a checkpoint or to stop, on which all hosts agree."""

    def __init__(self, save_interval_seconds: float) -> None:
        self.signal_number = 0
        self._save_interval_seconds = save_interval_seconds
        self.reset_save_timer()

    def reset_save_timer(self) -> None:
        """Schedules the next periodic save for `save_interval_seconds` from now."""
        self._next_save_time = time.monotonic() + self._save_interval_seconds

    def poll_requests(self, step: int | None = None) -> tuple[bool, int]:
        """Returns whether to save, and the number of the signal to stop for, or 0.

        The result is the same on every host. Synchronizing blocks the hosts, so if `step` is set,
        they do so only every `HOST_SYNC_INTERVAL_STEPS` steps.
        """
        # `step` counts from 1 in each epoch. Step 1 synchronizes, so even the shortest epoch does.
        if step is not None and jax.process_count() > 1 and (step - 1) % HOST_SYNC_INTERVAL_STEPS:
            return False, 0
        local_requests = np.array(
            [time.monotonic() >= self._next_save_time, self.signal_number], np.int32
        )
        is_save_due, stop_signal = gather_from_processes(local_requests).max(0).tolist()
        return bool(is_save_due or stop_signal), stop_signal

    @contextlib.contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Records SIGINT and SIGTERM instead of exiting. It has no effect off the main thread."""

        def record_signal(signal_number: int, _: object) -> None:
            """Stores `signal_number` as a request to stop."""
            self.signal_number = signal_number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C exits immediately.

        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {
            number: signal.signal(number, record_signal) for number in signal_numbers
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
