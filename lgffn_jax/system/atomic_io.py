"""Writes files atomically, so that a killed process leaves none partial, and locks outputs."""

import contextlib
import glob
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from lgffn_jax.system.errors import UserError

STALE_TEMP_FILE_SECONDS = 24 * 3600
PRE_REPLACE_HOOKS: list[Callable[[Path, Path], None]] = []
"""Callbacks that get a path and its finished temporary file, and may raise to block the write."""


@contextlib.contextmanager
def write_atomically(path: Path, *, skip_fsync: bool = False) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the `with` block exits without an exception.

    `skip_fsync` is for writing thousands of small files. It skips both waiting for the disk and
    removing stale temporary files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        yield temp_path
        if not skip_fsync:
            flush_to_disk(temp_path)
            remove_stale_temp_files(path)
        for hook in tuple(PRE_REPLACE_HOOKS):
            hook(path, temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def remove_stale_temp_files(path: Path, min_age_seconds: float = STALE_TEMP_FILE_SECONDS) -> None:
    """Removes the temporary files for `path` that killed processes left behind.

    Files newer than `min_age_seconds` are kept, since another process may still be writing them.
    """
    for temp_path in path.parent.glob(f".partial-{'?' * 8}-{glob.escape(path.name)}"):
        with contextlib.suppress(FileNotFoundError):
            if not min_age_seconds or time.time() - temp_path.stat().st_mtime > min_age_seconds:
                temp_path.unlink()


def flush_to_disk(path: Path) -> None:
    """Calls `fsync` on the file at `path`."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    """Writes `content` to `path` atomically."""
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Writes `content` to `path` atomically as indented JSON. NaN and infinity are errors."""
    write_bytes(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


@contextlib.contextmanager
def lock_output(
    target: Path, flag: str, *, is_file: bool = False, timeout_seconds: float = 0
) -> Iterator[None]:
    """Holds an exclusive lock on an output path.

    The operating system releases the lock if the process dies, so it is never stale.

    Args:
        target: The output file or directory.
        flag: The option that set `target`, for error messages.
        is_file: Whether `target` is expected to be a file rather than a directory.
        timeout_seconds: How long to wait for another process to release the lock.

    Raises:
        UserError: If `target` exists with the wrong type, or the timeout expires.
    """
    if target.exists() and target.is_dir() == is_file:
        actual, expected = ("directory", "file") if is_file else ("file", "directory")
        raise UserError(f"{flag} {target} is a {actual}. Choose a {expected}.")
    lock = filelock.FileLock(
        get_hidden_path(target, "lock", is_file=is_file), timeout=timeout_seconds
    )
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is using {target}. Wait, or choose another {flag}.") from None
    try:
        yield
    finally:
        lock.release()


def get_hidden_path(target: Path, suffix: str, *, is_file: bool) -> Path:
    """Returns the path of a dotfile for `target`: next to a file, or inside a directory."""
    return target.with_name(f".{target.name}.{suffix}") if is_file else target / f".{suffix}"
