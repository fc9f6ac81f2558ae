"""Detects an accelerator, and reports its startup and out-of-memory failures as user errors.

By default JAX only logs a CUDA plugin's failure and falls back to the CPU, where training can take
days.
"""

import contextlib
import functools
import importlib.util
import logging
import logging.handlers
import os
import pkgutil
import re
from collections.abc import Iterator

from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError

NVIDIA_DEVICE_PATHS = ("/dev/nvidiactl", "/dev/nvidia0", "/usr/lib/wsl/lib/libcuda.so.1")
USE_CPU_HINT = "Set JAX_PLATFORMS=cpu to choose the CPU."
OOM_PATTERN = re.compile("RESOURCE_EXHAUSTED|out.of.memory|failed to allocate|bad_alloc", re.I)


@functools.cache
def has_accelerator() -> bool:
    """Returns whether JAX runs on an accelerator, and logs once if using the CPU is unexpected.

    Initializes JAX's backend unless only the CPU can be available. Call it before anything else
    initializes the backend, since JAX reports why a plugin failed only at that time.

    Raises:
        UserError: An accelerator is requested or installed, but fails to initialize.
    """
    requested_platforms = os.environ.get("JAX_PLATFORMS")
    if requested_platforms == "cpu":
        return False
    plugins = _list_installed_plugins()
    has_cuda_plugin = any("cuda" in name for name in plugins)
    if requested_platforms or plugins:
        import jax

        platform, plugin_errors = _initialize_backend()
        if platform != "cpu" or jax.config.values["jax_platforms"]:
            return platform != "cpu"
        if has_cuda_plugin and _has_nvidia_gpu():
            raise _create_startup_error(
                plugin_errors or ["JAX logged the cause during initialization"]
            )
    if has_cuda_plugin:  # Typical of a login node, which shares its environment with the GPU nodes.
        log_message(
            f"CUDA is installed but no NVIDIA GPU is visible, so the CPU is used. {USE_CPU_HINT}"
        )
    elif _has_nvidia_gpu():
        log_message(
            "This machine has an NVIDIA GPU, but the CPU is used: install lgffn-jax with the "
            f"`cuda` extra, or `cuda12` if the driver is older than 580. {USE_CPU_HINT}"
        )
    return False


def _list_installed_plugins() -> list[str]:
    """Returns the names of the installed JAX accelerator plugins, without importing JAX."""
    spec = importlib.util.find_spec("jax_plugins")
    directories = spec.submodule_search_locations if spec else []
    names = [module.name for module in pkgutil.iter_modules(list(directories or []))]
    if importlib.util.find_spec("libtpu"):
        names.append("libtpu")
    return names


def _has_nvidia_gpu() -> bool:
    """Returns whether an NVIDIA GPU is present and not hidden by `CUDA_VISIBLE_DEVICES`."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(os.path.exists, NVIDIA_DEVICE_PATHS))


def _initialize_backend() -> tuple[str, list[str]]:
    """Initializes JAX's backend, and returns its platform and the errors that plugins logged."""
    import jax

    logger = logging.getLogger("jax")
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)

    def get_plugin_errors() -> list[str]:
        plugin_records = (record for record in handler.buffer if "plugin" in record.getMessage())
        return [
            str(record.exc_info[1]) if record.exc_info else record.getMessage()
            for record in plugin_records
        ]

    logger.addHandler(handler)
    try:
        return jax.default_backend(), get_plugin_errors()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if a requested GPU is absent.
        raise _create_startup_error(
            get_plugin_errors() or [str(error) or "no GPU is visible"]
        ) from None
    finally:
        logger.removeHandler(handler)


def _create_startup_error(causes: list[str]) -> UserError:
    """Returns the error for an accelerator that failed to initialize, with `causes` on one line."""
    cause = " ".join("; ".join(causes).split())
    return UserError(
        f"JAX can't start the accelerator: {cause.rstrip('.')}. For an NVIDIA GPU, check "
        "`nvidia-smi`: the `cuda` extra needs driver 580 or newer, and `cuda12` needs 525. "
        + USE_CPU_HINT
    )


class OutOfMemoryError(UserError):
    """An out-of-memory error that names the batch size setting to lower."""

    def __init__(self, setting_name: str, batch_size: int | None) -> None:
        super().__init__(setting_name, batch_size)
        self.setting_name = setting_name
        self.batch_size = batch_size

    def __str__(self) -> str:
        current_value = f", which is now {self.batch_size:,}" if self.batch_size else ""
        return (
            f"The device ran out of memory. Lower {self.setting_name}{current_value}, "
            "or stop other programs that use the device."
        )


@contextlib.contextmanager
def translate_oom_errors(setting_name: str, batch_size: int | None = None) -> Iterator[None]:
    """Converts allocation failures in the block to `OutOfMemoryError`.

    Args:
        setting_name: The flag or config key that sets the batch size. In nested blocks the
            outermost name is reported.
        batch_size: The setting's current value. Defaults to an inner block's.
    """
    try:
        yield
    except OutOfMemoryError as inner_error:
        raise OutOfMemoryError(
            setting_name, batch_size or inner_error.batch_size
        ) from inner_error.__cause__
    except (MemoryError, RuntimeError, ValueError) as error:  # XLA raises either of the last two.
        if isinstance(error, MemoryError) or OOM_PATTERN.search(str(error)):
            raise OutOfMemoryError(setting_name, batch_size) from error
        raise
