"""Names a slide's output files, and records in slide.json what was finished and from what."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from lgffn_jax.slides.annotation_formats import ANNOTATION_SUFFIXES, XML_SUFFIXES
from lgffn_jax.slides.annotations import UNCLASSIFIED_CLASS, read_class_names
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import (
    compute_digest,
    deserialize_dataclass,
    serialize_dataclass,
)

TILES_CSV_FILENAME = "tiles.csv"
TILES_GEOJSON_FILENAME = "tiles.geojson"
HEATMAP_FILENAME = "heatmap.png"
EMBEDDINGS_FILENAME = "embeddings.npy"
JOB_STATE_FILENAME = "slide.json"
SLIDES_CSV_FILENAME = "slides.csv"

# The values of the `status` column of slides.csv.
STATUS_OK = "ok"
STATUS_NO_TISSUE = "no_tissue"
STATUS_DAMAGED_TILES = "damaged_tiles"
STATUS_ERROR = "error"

DEFAULT_INK_MODE = "remove"
"""The default of `--ink`, and its value in a stored result that doesn't record it."""

TILING_VERSION = 2
"""The version of ink detection and annotation parsing, which each result records."""
FIRST_TILING_VERSION = 1
"""The version of a stored result that doesn't record one."""

SlideSummaryRow = dict[str, Any]
"""A row of slides.csv."""


@dataclasses.dataclass(frozen=True)
class JobState:
    """The record of a processed slide. Equal states have the same model, settings and inputs."""

    model_fingerprint: str
    settings: dict[str, Any]
    input_fingerprint: str
    summary_row: SlideSummaryRow = dataclasses.field(default_factory=dict, compare=False)
    tiling_version: int = dataclasses.field(default=TILING_VERSION, compare=False)

    STORED_KEYS: ClassVar = {
        "model_fingerprint": "model",
        "input_fingerprint": "inputs",
        "summary_row": "row",
    }

    def save(self, directory: Path) -> None:
        """Writes this state to slide.json in the slide's output `directory`."""
        write_json(directory / JOB_STATE_FILENAME, serialize_dataclass(self))


def read_job_state(directory: Path) -> JobState | None:
    """Reads slide.json in `directory`, or returns None if it is missing or malformed."""
    try:
        stored = json.loads((directory / JOB_STATE_FILENAME).read_bytes())
        state = deserialize_dataclass(JobState, {"tiling_version": FIRST_TILING_VERSION, **stored})
        return dataclasses.replace(state, settings={"ink": DEFAULT_INK_MODE, **state.settings})
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def compute_input_fingerprint(slide: SlideFile) -> str:
    """Hashes a slide's `mpp`, and the size and modification time of it and its annotation file.

    Paths are not hashed, so moving the files doesn't change the fingerprint.

    Raises:
        UserError: If the slide's annotation file doesn't exist.
    """
    if slide.annotation_path and not slide.annotation_path.exists():
        raise UserError(f"it has no annotation file, such as {slide.annotation_path}")
    file_stats = (path.stat() for path in (slide.path, slide.annotation_path) if path)
    return compute_digest([slide.mpp, *((stat.st_size, stat.st_mtime_ns) for stat in file_stats)])


def validate_same_slide(output_path: Path, recorded_path: Path, slide_path: Path) -> None:
    """Raises `UserError` if the results at `output_path` belong to another slide that still exists.

    `recorded_path` is the slide that those results record, and `slide_path` the current slide.
    """
    if recorded_path.exists() and not recorded_path.samefile(slide_path):
        raise UserError(f"{output_path} holds the results of {recorded_path}. Choose another --out")


def is_tiling_outdated(
    tiling_version: int, row: SlideSummaryRow, annotation_path: Path | None = None
) -> bool:
    """Returns whether the current tiling may give another result than a stored one.

    Version 1 detected nuclei as ink, so its results with ink or without tissue are outdated. It
    also skipped detections and closed lines, filled each XML stroke separately, took JSON text for
    a class name, and didn't subtract nested unclassified contours. It misread some DICOM
    slides: those with padded levels or with the wrong color space in their tags.

    Args:
        tiling_version: The version that produced the result.
        row: The result's summary row.
        annotation_path: The annotation file or region mask that the result was produced with.
    """
    if tiling_version != FIRST_TILING_VERSION:
        return tiling_version != TILING_VERSION
    if row.get("ink_mm2", 0) > 0 or row["status"] == STATUS_NO_TISSUE:
        return True
    if Path(row["path"]).suffix.lower() == ".dcm":
        return True
    if annotation_path is None or annotation_path.suffix.lower() not in ANNOTATION_SUFFIXES:
        return False
    return (
        annotation_path.suffix.lower() in XML_SUFFIXES
        or " skipped: " in row["message"]
        or any(label.startswith("{") for label in row.get("labels", ()))
        or UNCLASSIFIED_CLASS in read_class_names(annotation_path)
    )


def find_completed_row(
    directory: Path, slide: SlideFile, expected_state: JobState, filenames: Iterable[str]
) -> SlideSummaryRow | None:
    """Returns the stored row of a slide if its results are complete and up to date, or else None.

    Args:
        directory: The slide's output directory.
        slide: The slide.
        expected_state: The model, settings and inputs that the stored state must have.
        filenames: The files that must exist, unless the stored row lists them as "absent".

    Raises:
        UserError: If `directory` holds another slide's results, which are never overwritten.
    """
    state = read_job_state(directory)
    if state is None:
        return None
    row = state.summary_row
    validate_same_slide(directory, Path(row["path"]), slide.path)
    has_all_files = all(
        (directory / filename).exists()
        for filename in filenames
        if filename not in row.get("absent", ())
    )
    is_complete = has_all_files and row["status"] != STATUS_DAMAGED_TILES
    if state != expected_state or not is_complete:
        return None
    return None if is_tiling_outdated(state.tiling_version, row, slide.annotation_path) else row


def read_job_states(output_directory: Path) -> dict[str, JobState]:
    """Reads every valid slide.json under `output_directory`, by slide name."""
    directories = sorted(path.parent for path in output_directory.rglob(JOB_STATE_FILENAME))
    return {
        str(directory.relative_to(output_directory)): state
        for directory in directories
        if (state := read_job_state(directory))
    }


def read_previous_rows(
    output_directory: Path, model_fingerprint: str
) -> dict[str, SlideSummaryRow]:
    """Reads the rows that this model has already stored in `output_directory`, by slide name."""
    return {
        slide_name: state.summary_row
        for slide_name, state in read_job_states(output_directory).items()
        if state.model_fingerprint == model_fingerprint
    }
