"""Implements `lgffn cache`, which lists and clears the on-disk cache."""

import json
import shutil

from lgffn_jax.system.cache import get_cache_root
from lgffn_jax.system.console import log_message, print_table

CACHE_DESCRIPTIONS = {
    "decoded": "decoded images",
    "copies": "groups of near-duplicate images",
    "unpacked": "images extracted from archives and TFDS",
    "synthetic": "the demo's synthetic patches",
    "compiled": "compiled programs",
    "engines": "models converted for inference",
    "encoders": "pretrained encoders, as model directories",
    "features": "patch features from frozen encoders",
    "slides": "slides' tile features, for --config slides",
    "downloads": "GasHisSDB, as downloaded",
}
"""The contents of each cache directory, by its name."""


def cache(*, clear: bool = False, downloads: bool = False) -> None:
    """Prints the location, contents and size of the cache, after clearing it if `clear` is true.

    Args:
        clear: Whether to delete everything in the cache except the downloads.
        downloads: With `clear`, whether to delete the downloads too.

    Returns:
        None.

    Raises:
        UserError: If a file in the cache can't be read or deleted.
    """
    cache_root = get_cache_root()
    for name in CACHE_DESCRIPTIONS:
        should_delete = clear and (name != "downloads" or downloads)
        if should_delete and (cache_root / name).exists():
            shutil.rmtree(cache_root / name)
    log_message(f"The cache is in {cache_root}")
    rows = []
    for name, description in CACHE_DESCRIPTIONS.items():
        byte_count = sum(
            path.stat().st_size for path in (cache_root / name).rglob("*") if path.is_file()
        )
        rows.append((name, description, f"{byte_count / 1e6:,.0f} MB"))
    print_table(("Directory", "Contents", "Size"), rows)
    for path in sorted(cache_root.glob("decoded/*/summary.json")):
        summary = json.loads(path.read_bytes())
        log_message(
            f"{summary['images']:,} images at {summary['side']} px from {summary['source']}"
        )
