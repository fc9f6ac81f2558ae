"""Runs inference passes on each patch until its logit margin reaches `min_margin`."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.inference.engines.protocol import Engine, EngineOutputs
from lgffn_jax.models.dihedral import apply_dihedral_transform

MAX_PENDING_ROUNDS = 4
"""The backlog above which partial batches are submitted. A round is `max_pending_batches` full
batches of the first pass's engine."""


class InferencePass(NamedTuple):
    """One run of an engine on some test-time augmentation (TTA) views of a patch."""

    get_engine: Callable[[], Engine]
    """A function that returns the engine, so that it is only loaded on first use."""
    view_indices: range = range(1)
    """The views to run. Their outputs extend those of the previous passes, or replace them if the
    range starts at 0."""
    min_margin: float = 0.0
    """The margin, in logits, at or above which a patch skips the remaining passes."""
    engine_view_count: int = 1
    """The number of views that the engine itself generates and averages for each input image."""


class ViewOutputs(NamedTuple):
    """The engine outputs for the TTA views of one patch."""

    outputs: list[EngineOutputs]
    """One entry for each view, or a single entry if the engine averages the views itself."""
    tta_view_count: int

    @property
    def logits(self) -> Float[np.ndarray, " classes"]:
        """The logits, averaged over the views."""
        return np.mean([output.logits for output in self.outputs], 0)

    @property
    def embeddings(self) -> Float[np.ndarray, " width"]:
        """The embedding, averaged over the views."""
        return np.mean([output.embeddings for output in self.outputs], 0)


InferenceRequest = tuple[RgbImage | None, Sequence[InferencePass]]
"""A patch's pixels and the passes that it may need. The pixels are None for an unreadable patch."""


@dataclasses.dataclass
class _RequestState:
    """The progress of one `InferenceRequest` through its passes."""

    pixels: RgbImage | None
    passes: collections.deque[InferencePass]
    """The current pass and those that may follow. It is empty once the request is finished."""
    outputs: list[EngineOutputs] = dataclasses.field(default_factory=list)
    result: ViewOutputs | None = None


class _BatchScheduler:
    """Queues of views, one for each engine, and the batches that are running.

    A patch's later views are batched with the first views of other patches, so batches stay full.
    """

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self.queues = collections.defaultdict[Engine, list[tuple[_RequestState, int]]](list)
        self.pending_batches = collections.deque[
            tuple[list[_RequestState], Callable[[], EngineOutputs]]
        ]()

    def enqueue_request(self, request: _RequestState) -> None:
        """Adds the views of the request's current pass to the queue of that pass's engine."""
        current_pass = request.passes[0]
        del request.outputs[current_pass.view_indices.start :]
        self.queues[current_pass.get_engine()] += [
            (request, view_index) for view_index in current_pass.view_indices
        ]

    def submit_batch(self, engine: Engine) -> None:
        """Submits the oldest views queued for `engine`, padded to its batch size."""
        queue = self.queues[engine]
        batch = queue[: engine.batch_size]
        del queue[: engine.batch_size]
        pixels = [
            apply_dihedral_transform(request.pixels, view_index) for request, view_index in batch
        ]
        pixels += pixels[-1:] * (engine.batch_size - len(pixels))
        requests = [request for request, _ in batch]
        self.pending_batches.append((requests, engine.submit_batch(np.array(pixels))))

    def submit_ready_batches(self, first_engine: Engine, flush_other_engines: bool) -> None:
        """Submits batches until no queue holds a full one, collecting results to bound the backlog.

        With `flush_other_engines`, every engine but `first_engine` gets partial batches too.
        """
        while engine := self._find_ready_engine(first_engine, flush_other_engines):
            self.submit_batch(engine)
            if len(self.pending_batches) >= first_engine.max_pending_batches:
                self.collect_oldest_batch()

    def _find_ready_engine(self, first_engine: Engine, flush_other_engines: bool) -> Engine | None:
        """Returns the first engine that has enough queued views for a batch, if there is one."""
        for engine, queue in self.queues.items():
            should_flush = flush_other_engines and engine is not first_engine
            if len(queue) >= (1 if should_flush else engine.batch_size):
                return engine
        return None

    def collect_oldest_batch(self) -> None:
        """Waits for the oldest pending batch, and gives each output to its request."""
        requests, wait_for_outputs = self.pending_batches.popleft()
        # Not strict, because the outputs include the padding rows.
        for request, *outputs in zip(requests, *wait_for_outputs(), strict=False):
            request.outputs.append(EngineOutputs(*outputs))
            if len(request.outputs) == request.passes[0].view_indices.stop:
                self._finish_pass(request, request.passes.popleft())

    def _finish_pass(self, request: _RequestState, finished_pass: InferencePass) -> None:
        """Enqueues the next pass if the margin is too small, or else sets the request's result."""
        result = ViewOutputs(
            request.outputs, len(request.outputs) * finished_pass.engine_view_count
        )
        if (
            request.passes
            and self._calibration.compute_margins(result.logits[None])[0] < finished_pass.min_margin
        ):
            self.enqueue_request(request)
        else:
            request.passes.clear()
            request.result = result


def run_passes(
    requests: Iterable[InferenceRequest], calibration: Calibration
) -> Iterator[ViewOutputs | None]:
    """Yields each request's outputs, in input order and in constant memory.

    A request without pixels yields None. A result doesn't depend on the other requests, because
    all batches of an engine have the same shape, and only a patch's logits select its passes.
    """
    scheduler = _BatchScheduler(calibration)
    backlog = collections.deque[_RequestState]()

    def pop_finished_results() -> Iterator[ViewOutputs | None]:
        """Pops and yields the results in `backlog`, up to the first unfinished request."""
        while backlog and not backlog[0].passes:
            yield backlog.popleft().result

    for pixels, passes in requests:
        request = _RequestState(pixels, collections.deque(() if pixels is None else passes))
        backlog.append(request)
        if request.passes:
            scheduler.enqueue_request(request)
            first_engine = passes[0].get_engine()
            # A rarely used engine must not block all later results until its batch is full.
            max_backlog = (
                MAX_PENDING_ROUNDS * first_engine.max_pending_batches * first_engine.batch_size
            )
            scheduler.submit_ready_batches(
                first_engine, flush_other_engines=len(backlog) > max_backlog
            )
        yield from pop_finished_results()
    while backlog:
        for engine, queue in scheduler.queues.items():
            while queue and len(scheduler.pending_batches) < engine.max_pending_batches:
                scheduler.submit_batch(engine)
        scheduler.collect_oldest_batch()
        yield from pop_finished_results()
