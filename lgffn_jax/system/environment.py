"""Configures process-wide state (logging, the compilation cache, OpenCV), and reads CPU features.

Only the command line changes such state permanently. Importing the library never does.
"""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from lgffn_jax.system.cache import get_cache_directory
from lgffn_jax.system.serialization import compute_digest

LIBRARY_PATH_VARIABLE = "LD_LIBRARY_PATH"


def silence_library_logs() -> None:
    """Suppresses third-party libraries' logs and warnings. Call it before importing them."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its only effect here is a banner.
    for library in (
        "absl",
        "asyncio",
        "concurrent.futures",
        "huggingface_hub",
        "jax",
        "tensorflow",
        "matplotlib",
        "PIL",
    ):
        logging.getLogger(library).addHandler(logging.NullHandler())
        logging.getLogger(library).propagate = False
    warnings.filterwarnings("ignore", module=r"(PIL|openpyxl|orbax|clu|tensorflow\w*)\b")
    warnings.filterwarnings("ignore", "Error .* persistent compilation cache")  # JAX recompiles.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # After a failed save.

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # After a failed save, each of TensorStore's unfinished writes would print this.
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = handle_unraisable


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache. It must run before JAX is imported.

    It doesn't import JAX itself, so it doesn't slow a command that never does.
    """
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    with contextlib.suppress(OSError):  # A command that requires the cache reports the error.
        # Different machines may share a home directory, and compiled code is specific to a CPU.
        directory = get_cache_directory("compiled") / compute_digest(get_cpu_features())
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))


@functools.cache
def get_cpu_features() -> tuple[str, ...]:
    """Returns the CPU's feature flags from /proc/cpuinfo, or an empty tuple without that file."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    flag_lists = (
        line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))
    )
    return tuple(next(flag_lists, "").split())


def has_cpu_bfloat16_support() -> bool:
    """Returns whether the CPU has the AVX-512 bfloat16 instructions."""
    return "avx512_bf16" in get_cpu_features()


@contextlib.contextmanager
def limit_opencv_threads() -> Iterator[None]:
    """Imports OpenCV and limits it to one thread, since the callers already use one per core.

    The previous thread count is restored on exit. Importing OpenCV also extends LD_LIBRARY_PATH,
    which every subprocess would inherit. This undoes that change, so it must be the first to
    import OpenCV: no module of the package may import it at the top level.
    """
    library_path = os.environ.get(LIBRARY_PATH_VARIABLE)
    import cv2

    os.environ.pop(LIBRARY_PATH_VARIABLE, None)
    if library_path is not None:
        os.environ[LIBRARY_PATH_VARIABLE] = library_path
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
