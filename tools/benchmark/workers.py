"""Runs each variant in a separate process, so that it has its own peak memory and a cold start."""

import contextlib
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from lgffn_jax.system import allocator, environment
from tools.benchmark import encoder
from tools.benchmark.cases import LGFFN_JAX, BenchmarkInputs, Variant


class Worker:
    """A subprocess that runs `generator_function(*args)`, advancing it on each `request_next`."""

    def __init__(self, generator_function: Callable[..., Iterator[Any]], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._cache_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_requests,
            args=(child_connection, self._cache_directory.name, generator_function, args),
        )
        self._process.start()
        child_connection.close()

    def request_next(self, deadline: float) -> Any:
        """Returns the generator's next value.

        Raises:
            TimeoutError: No value arrived before `deadline`, a `time.monotonic()` value.
            EOFError: The subprocess failed. It has printed its traceback.
        """
        self._connection.send(None)
        if not self._connection.poll(max(deadline - time.monotonic(), 0)):
            raise TimeoutError
        return self._connection.recv()

    def close(self) -> None:
        """Kills the subprocess and removes its cache directory."""
        self._process.kill()
        self._process.join()
        self._cache_directory.cleanup()


def _serve_requests(
    connection: Connection,
    cache_directory: str,
    generator_function: Callable[..., Iterator[Any]],
    args: tuple,
) -> None:
    """Runs in the subprocess, and answers each request with the generator's next value."""
    os.environ.update(
        LGFFN_CACHE=cache_directory,
        TORCHINDUCTOR_CACHE_DIR=cache_directory,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    # PyTorch also gets the allocator settings of the `lgffn` command.
    allocator.disable_heap_trimming()
    allocator.enable_huge_pages()
    environment.silence_library_logs()
    with open(os.devnull, "w") as devnull, contextlib.redirect_stdout(devnull):
        generator = generator_function(*args)
        while True:
            connection.recv()
            connection.send(next(generator))


def _yield_call_result(function_name: str, *args: Any) -> Iterator[Any]:
    """Calls the named function of `jax_runner`, as the generator that a `Worker` needs."""
    from tools.benchmark import jax_runner

    yield getattr(jax_runner, function_name)(*args)


def call_in_subprocess(deadline: float, function_name: str, *args: Any) -> Any:
    """Calls a function of `jax_runner` in a subprocess, so that this process holds no device."""
    with contextlib.closing(Worker(_yield_call_result, function_name, *args)) as worker:
        return worker.request_next(deadline)


def iter_timings(
    variant: Variant, on_gpu: bool, inputs: BenchmarkInputs
) -> Iterator[dict[str, float]]:
    """Yields the duration of the warm-up round, then each round's time, throughput and memory."""
    temp_directory = Path(os.environ["LGFFN_CACHE"])
    if variant.library == LGFFN_JAX:
        from tools.benchmark import jax_runner

        get_gpu_peak_bytes = jax_runner.get_gpu_peak_bytes
        if variant.task == "train":
            workload = jax_runner.build_training_workload(variant, on_gpu, inputs.recipe_directory)
        elif variant.task == "embed":
            workload = encoder.build_jax_workload(variant, temp_directory, inputs.image_directory)
        else:
            workload = jax_runner.build_prediction_workload(variant, on_gpu, temp_directory, inputs)
    else:
        from tools.benchmark import torch_runner

        get_gpu_peak_bytes = torch_runner.get_gpu_peak_bytes
        if inputs.recipe_directory:
            workload = torch_runner.build_recipe_workload(variant, on_gpu, temp_directory, inputs)
        elif variant.task == "embed":
            workload = encoder.build_torch_workload(variant, on_gpu)
        else:
            workload = torch_runner.build_paper_workload(variant, on_gpu)
    start_time = time.perf_counter()
    workload()
    yield {"warmup_seconds": time.perf_counter() - start_time}
    while True:
        start_time = time.perf_counter()
        image_count = workload()
        seconds = time.perf_counter() - start_time
        peak_rss_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        yield {
            "seconds": seconds,
            "images_per_second": image_count / seconds,
            "peak_bytes": get_gpu_peak_bytes() if on_gpu else peak_rss_bytes,
        }
