"""Processes slides one by one, recording each failure without stopping the other slides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from lgffn_jax.artifacts.run_directory import MODEL_DIRECTORY_NAME
from lgffn_jax.slides.job_state import STATUS_DAMAGED_TILES, STATUS_ERROR, SlideSummaryRow
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError


def process_slides(
    slides: Sequence[SlideFile],
    process_slide: Callable[[SlideFile, str], SlideSummaryRow],
    failures: dict[Path, str],
) -> Iterator[tuple[SlideFile, SlideSummaryRow]]:
    """Yields each slide with its summary row. A slide that fails gets a row with `STATUS_ERROR`.

    Args:
        slides: The slides, in processing order.
        process_slide: Takes a slide and the prefix of its log messages, and returns its row.
        failures: Updated in place with the message of each slide that fails or has corrupt tiles.
    """
    for slide_number, slide in enumerate(slides, 1):
        title = f"{slide_number}/{len(slides)} {slide.name}"
        try:
            row = process_slide(slide, title)
        except (UserError, FileNotFoundError, PermissionError) as error:
            row = {"status": STATUS_ERROR, "message": str(error).removeprefix(f"{slide.path}: ")}
            log_message(f"{title}: failed.")
        if row["status"] in (STATUS_ERROR, STATUS_DAMAGED_TILES):
            failures[slide.path] = row["message"]
        yield slide, {**row, "path": str(slide.path)}


def raise_on_failed_slides(failures: Mapping[Path, str] | Mapping[str, str]) -> None:
    """Raises a `UserError` that lists each slide's path and message, unless `failures` is empty."""
    if failures:
        heading = f"Slides that failed, completely or partially: {len(failures):,}."
        lines = [f"  {path}: {message}" for path, message in failures.items()]
        raise UserError("\n".join([heading, *lines]))


def get_model_name(model_directory: Path) -> str:
    """Returns the name of `model_directory` or, for a run's `model` directory, that of the run."""
    if model_directory.name == MODEL_DIRECTORY_NAME:
        return model_directory.parent.name
    return model_directory.name
