"""Manages the per-user cache directory and its entries."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from lgffn_jax.system.atomic_io import flush_to_disk

CACHE_ENV_VAR = "LGFFN_CACHE"


def get_cache_root() -> Path:
    """Returns the cache's root: always a dedicated directory, so clearing it affects no other."""
    if parent := os.environ.get(CACHE_ENV_VAR):
        return Path(parent).expanduser().absolute() / "lgffn_jax"
    import platformdirs  # Late, since a bare GPU host may lack it.

    return platformdirs.user_cache_path("lgffn_jax")


def get_cache_directory(kind: str) -> Path:
    """Creates and returns the cache subdirectory `kind`.

    Only the owner has access, since it may hold patients' images.
    """
    get_cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = get_cache_root() / kind
    get_cache_root().chmod(0o700)
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def get_cache_entry(kind: str, key: str, write_entry: Callable[[Path], object]) -> Path:
    """Returns the directory of the cache entry `key`, creating it if it is missing.

    `write_entry` populates a temporary directory, which is then renamed. A file lock ensures that
    it runs only once, however many processes request the entry.
    """
    entry = get_cache_directory(kind) / key
    with filelock.FileLock(f"{entry}.lock", mode=0o600):
        if not entry.exists():
            temp_directory = entry.with_name(f"{key}.partial")
            shutil.rmtree(temp_directory, ignore_errors=True)
            temp_directory.mkdir(mode=0o700)
            try:
                write_entry(temp_directory)
                for file in filter(Path.is_file, temp_directory.iterdir()):
                    file.chmod(0o600)
                    flush_to_disk(file)
                temp_directory.rename(entry)
            finally:
                shutil.rmtree(temp_directory, ignore_errors=True)
    return entry


def evict_cache_entries(kind: str, keep_count: int, key_prefix: str = "") -> None:
    """Deletes all but the newest `keep_count` entries whose keys start with `key_prefix`."""
    entries = [path for path in get_cache_directory(kind).glob(f"{key_prefix}*") if not path.suffix]
    for entry in sorted(entries, key=os.path.getmtime, reverse=True)[keep_count:]:
        shutil.rmtree(entry, ignore_errors=True)


def get_file_signature(path: str | Path) -> tuple[object, ...]:
    """Returns the path, size, mtime and ctime of a file, which together change whenever it does.

    Unlike mtime, ctime can't be preserved by a copy or set by `touch`.
    """
    file_stat = os.stat(path)
    return str(path), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
