"""Reads many image files on a thread pool, and reports all unreadable files together."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from lgffn_jax.imaging.decoding import (
    ImageSize,
    UnreadableImageError,
    catch_unreadable_images,
    open_image,
    sort_dimensions,
)
from lgffn_jax.imaging.mpp import ImageFile, read_image_mpp
from lgffn_jax.system.console import show_progress_bar, track_progress
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.prefetch import map_in_threads

FILES_PER_TASK = 16
PREFETCH_TASK_COUNT = 16


def read_files_in_parallel[File, Result](
    read_file: Callable[[File], Result], files: Sequence[File], progress_title: str
) -> Iterator[Result | UnreadableImageError]:
    """Runs `read_file` on threads, and yields each file's result or read error, in order."""
    try_read_file = catch_unreadable_images(read_file)
    tasks = itertools.batched(files, FILES_PER_TASK)
    with show_progress_bar(progress_title, len(files)) as progress_bar:
        for results in map_in_threads(
            lambda task: list(map(try_read_file, task)), tasks, prefetch_count=PREFETCH_TASK_COUNT
        ):
            yield from results
            progress_bar.advance(len(results))


def read_files_or_raise[File, Result](
    read_file: Callable[[File], Result], files: Sequence[File], progress_title: str
) -> Iterator[Result]:
    """Yields the results of `read_files_in_parallel` up to the first read error.

    Raises:
        UserError: After all files have been tried, listing every unreadable one.
    """
    errors = []
    for result in read_files_in_parallel(read_file, files, progress_title):
        if isinstance(result, UnreadableImageError):
            errors.append(result)
        elif not errors:
            yield result
    if errors:
        raise build_unreadable_files_error(errors, "Fix or remove {}")


def build_unreadable_files_error(
    errors: Sequence[UnreadableImageError], heading_template: str
) -> UserError:
    """Builds one error that lists `errors`, one per line, under a heading.

    The `{}` in `heading_template` is replaced by "this file" or "these N files".
    """
    subject = "this file" if len(errors) == 1 else f"these {len(errors):,} files"
    lines = [f"{heading_template.format(subject)}:", *(f"  {error}" for error in errors)]
    return UserError("\n".join(lines))


def find_modal_size_and_mpp(files: Sequence[ImageFile]) -> tuple[ImageSize, float | None]:
    """Returns the modal image size and, for that size, the modal µm per pixel (None if unknown).

    Only headers are read. A tie between scales goes to the finer one, whose field of view the
    coarser one covers.
    """
    counts: collections.Counter[tuple[ImageSize, float]] = collections.Counter()
    for file in track_progress(files, "Reading headers", len(files)):
        # An unreadable file is reported later, when it is decoded.
        with contextlib.suppress(UnreadableImageError), open_image(file.path) as image:
            size = sort_dimensions(*image.size)
            mpp = file.mpp or round(read_image_mpp(image) or math.inf, 4)
            counts[size, mpp] += 1
    size_counts = collections.Counter(size for size, _ in counts.elements())
    modal_size = max(sorted(size_counts), key=size_counts.__getitem__, default=(1, 1))
    mpp_counts = {mpp: count for (size, mpp), count in counts.items() if size == modal_size}
    modal_mpp = max(sorted(mpp_counts), key=mpp_counts.__getitem__, default=math.inf)
    return modal_size, modal_mpp if math.isfinite(modal_mpp) else None
