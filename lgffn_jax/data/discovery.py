"""Finds the image files in a directory, and the segmentation masks among them.

Hidden files and files that operating systems or editors create are skipped. Public datasets often
store masks beside their images, and these must not be used as patches.
"""

import collections
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from lgffn_jax.data.parallel_read import read_files_in_parallel
from lgffn_jax.imaging.decoding import IMAGE_SUFFIXES, SLIDE_SUFFIXES, decode_image

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
type DataSource = PathLike | pd.DataFrame
"""The path of a file or directory, or a DataFrame that lists files."""

IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}
UNSUPPORTED_IMAGE_SUFFIXES = {
    ".jp2",
    ".heic",
    ".avif",
    ".jxl",
    ".dcm",
    ".ppm",
    ".pgm",
    *SLIDE_SUFFIXES,
}
"""Formats that can't be decoded as patches, listed so that they are rejected, not skipped."""

MASK_NAME_PATTERN = re.compile(
    r"(mask|label|lbl|annot|segm|ground.?truth)|(?<![a-z])(gt|seg|anno?|roi)s?(?![a-z])"
)
MAX_PARENT_DEPTH = 3
"""The number of a file's parent directories whose names are searched for `MASK_NAME_PATTERN`."""
MIN_SAMPLED_ROW_COUNT = 64
MAX_MASK_COLOR_COUNT = 16
MIN_EXTREME_PIXEL_FRACTION = 0.8
EXTREME_VALUE_TOLERANCE = 24
"""The distance from 0 or 255 below which a channel value counts as extreme."""


def ensure_list(sources: Any) -> list[Any]:
    """Wraps a single path or DataFrame in a list, and converts any other iterable to a list."""
    is_single_source = isinstance(sources, str | os.PathLike) or hasattr(sources, "itertuples")
    return [sources] if is_single_source else list(sources)


def to_absolute_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` and makes `path` absolute.

    Symlinks are not resolved, since a link's name may encode the class or the group.
    """
    return Path(os.path.abspath(os.path.expanduser(path)))


def normalize_name(name: str) -> str:
    """Returns a comparison key that ignores case, outer whitespace and Unicode composition."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def build_unique_names(paths: Iterable[str]) -> dict[str, str]:
    """Maps each path to a unique name: its base name, if no other path has the same one.

    Paths with the same base name are instead given relative to their common directory.
    """
    paths_by_basename = collections.defaultdict(list)
    for path in paths:
        paths_by_basename[os.path.basename(path).casefold()].append(path)
    name_by_path: dict[str, str] = {}
    for same_name_paths in paths_by_basename.values():
        common_directory = os.path.commonpath([os.path.dirname(path) for path in same_name_paths])
        name_by_path |= {path: os.path.relpath(path, common_directory) for path in same_name_paths}
    return name_by_path


def get_tfds_directory() -> Path:
    """Returns the data directory of TensorFlow Datasets (TFDS), without importing TFDS."""
    return to_absolute_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Lists a directory's entries sorted by name, except hidden ones and `IGNORED_NAMES`."""
    with os.scandir(directory) as entries:
        visible_entries = (
            entry
            for entry in entries
            if not entry.name.startswith(".") and entry.name.lower() not in IGNORED_NAMES
        )
        return sorted(visible_entries, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    """Lists the visible subdirectories of `directory`, sorted by name."""
    return [Path(entry.path) for entry in list_visible_entries(directory) if entry.is_dir()]


def is_image_file(name: str) -> bool:
    """Returns whether `name` has the suffix of an image or slide format, supported or not."""
    suffix = os.path.splitext(name)[1].lower()
    return suffix in IMAGE_SUFFIXES or suffix in UNSUPPORTED_IMAGE_SUFFIXES


def iter_image_paths(
    directory: str | Path,
    name_filter: Callable[[str], bool] = is_image_file,
    _ancestors: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """Recursively yields the paths of the files whose name passes `name_filter`.

    Symlinks are followed, except those that would form a cycle.
    """
    real_path = os.path.realpath(directory)
    if any(Path(ancestor).is_relative_to(real_path) for ancestor in _ancestors):
        return
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            yield from iter_image_paths(entry.path, name_filter, _ancestors | {real_path})
        elif name_filter(entry.name):
            yield entry.path


def find_segmentation_masks(paths: Sequence[str]) -> set[str]:
    """Returns the paths that have both a mask keyword in their name and the colors of a mask.

    The keyword may also be in the name of a parent directory.
    """
    keyword_sets = [frozenset(_find_mask_keywords(path)) for path in paths]
    # A keyword in every path, as in a dataset named labelled_patches, is uninformative, except for
    # "mask" in the name of the file or of its directory.
    ignored_keywords = frozenset.intersection(*keyword_sets) if keyword_sets else frozenset()
    ignored_keywords -= {(0, "mask"), (1, "mask")}
    candidate_paths = [
        path
        for path, keywords in zip(paths, keyword_sets, strict=True)
        if keywords - ignored_keywords
    ]
    if not candidate_paths:
        return set()
    results = read_files_in_parallel(_has_mask_colors, candidate_paths, "Finding masks")
    return {path for path, result in zip(candidate_paths, results, strict=True) if result is True}


def format_excluded_masks_note(mask_paths: set[str]) -> str:
    """Formats the note that counts the excluded segmentation masks and names one."""
    example_name = PurePath(min(mask_paths)).name
    return f"Excluded: {len(mask_paths):,} segmentation masks, such as {example_name}."


def _find_mask_keywords(path: str) -> list[tuple[int, str]]:
    """Returns (depth, keyword) for each mask keyword in `path`. Depth 0 is the file's name."""
    names = path.lower().split("/")[::-1][: MAX_PARENT_DEPTH + 1]
    return [
        (depth, match[0])
        for depth, name in enumerate(names)
        for match in MASK_NAME_PATTERN.finditer(name)
    ]


def _has_mask_colors(path: str) -> bool:
    """Returns whether an image consists of a few flat colors, as stained tissue never does."""
    patch = decode_image(path)
    pixels = patch[:: max(1, len(patch) // MIN_SAMPLED_ROW_COUNT)].astype(np.int16)
    packed_colors = pixels @ [1 << 16, 1 << 8, 1]
    if len(np.unique(packed_colors)) <= MAX_MASK_COLOR_COUNT:
        return True
    # JPEG blurs a mask's edges into many colors, so also accept mostly extreme values with black.
    is_extreme = (np.minimum(pixels, 255 - pixels) < EXTREME_VALUE_TOLERANCE).all(-1)
    has_black = (pixels.max(-1) < EXTREME_VALUE_TOLERANCE).any()
    return bool(is_extreme.mean() >= MIN_EXTREME_PIXEL_FRACTION and has_black)
