"""Implements `lgffn tiles`: extracts labeled PNG patches from slides, with a training manifest.

Each slide gets its patches, a CSV file that lists them, and a figure of their locations.
"""

import collections
import contextlib
import dataclasses
import glob
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
from imagecodecs import PNG, png_encode

from lgffn_jax.data.discovery import DataSource, PathLike, normalize_name, to_absolute_path
from lgffn_jax.imaging.decoding import RgbImage, resize_image
from lgffn_jax.imaging.mpp import validate_mpp
from lgffn_jax.reports.tile_figure import plot_tile_selection
from lgffn_jax.slides.annotations import Annotations, read_annotations, validate_mapped_names
from lgffn_jax.slides.discovery import find_slides
from lgffn_jax.slides.grid import read_tiles
from lgffn_jax.slides.job_state import (
    DEFAULT_INK_MODE,
    JOB_STATE_FILENAME,
    SLIDES_CSV_FILENAME,
    STATUS_DAMAGED_TILES,
    STATUS_ERROR,
    STATUS_NO_TISSUE,
    STATUS_OK,
    JobState,
    SlideSummaryRow,
    compute_input_fingerprint,
    find_completed_row,
    read_job_states,
    read_previous_rows,
)
from lgffn_jax.slides.labeling import (
    DEFAULT_MIN_CLASS_FRACTION,
    REASON_IGNORED,
    REASON_MIXED,
    REASON_UNANNOTATED,
    REASON_UNCLASSIFIED,
    LabeledTiles,
    label_tiles,
)
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, TiledSlide, tile_slide
from lgffn_jax.system.atomic_io import write_atomically
from lgffn_jax.system.console import log_message, show_progress_bar, track_progress
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.prefetch import map_in_threads
from lgffn_jax.system.serialization import compute_digest, serialize_dataclass
from lgffn_jax.system.table_reader import TableReader
from lgffn_jax.system.tables import write_csv
from lgffn_jax.workflows.output_guard import OutputGuard, guard_outputs
from lgffn_jax.workflows.slide_runner import process_slides

MANIFEST_FILENAME = "manifest.csv"
MANIFEST_COLUMNS = "path", "label", "group", "slide", "x", "y", "mpp"
PATCH_LIST_FILENAME = "patches.csv"
PATCH_LIST_COLUMNS = "path", "label", "x", "y"
TILE_FIGURE_FILENAME = "tiles.png"
EXCLUSION_REASONS = (
    REASON_MIXED,
    REASON_UNANNOTATED,
    REASON_IGNORED,
    REASON_UNCLASSIFIED,
    "capped",
    "damaged",
)
"""The columns of slides.csv that count excluded tiles. "capped" tiles exceed `max_tiles`."""
MIN_TILE_SIZE = 16
MAX_TILE_SIZE = 4096
MAX_CLASS_DIRECTORY_NAME_LENGTH = 40
PIXELS_PER_TASK = 1 << 19
"""The approximate number of pixels in a batch of tiles that one thread encodes and writes."""


@dataclasses.dataclass(frozen=True)
class TileExtractionConfig:
    """The settings with which tiles are selected, labeled and resized. See `cut_tiles`."""

    patch_size: int
    tile_mpp: float
    mpp: float | None = None
    overlap: float = 0.0
    min_class_fraction: float = DEFAULT_MIN_CLASS_FRACTION
    unannotated_label: str | None = None
    label_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    max_tiles: int | None = None
    seed: int = 0
    ink: str = DEFAULT_INK_MODE

    STORED_KEYS: ClassVar = {
        "patch_size": "size",
        "min_class_fraction": "least_share",
        "unannotated_label": "unannotated",
        "label_map": "renamed",
    }

    def __post_init__(self) -> None:
        validate_mpp("--tile-mpp", self.tile_mpp)
        _ = self.slide_settings  # Its constructor validates `mpp`, `overlap` and `ink`.
        if not MIN_TILE_SIZE <= self.patch_size <= MAX_TILE_SIZE:
            raise UserError(
                f"--size must be from {MIN_TILE_SIZE} to {MAX_TILE_SIZE}, not {self.patch_size}."
            )
        if not 0 < self.min_class_fraction <= 1:
            raise UserError(
                f"--least-share must be above 0 and at most 1, not {self.min_class_fraction:g}."
            )
        if self.max_tiles is not None and self.max_tiles < 1:
            raise UserError(f"--max-tiles must be at least 1, not {self.max_tiles}.")

    @property
    def slide_settings(self) -> SlideSettings:
        """The settings for tiling a slide."""
        return SlideSettings(self.patch_size * self.tile_mpp, self.mpp, self.overlap, ink=self.ink)


@dataclasses.dataclass(frozen=True)
class ExtractedTiles:
    """The result of `cut_tiles`."""

    manifest_path: Path
    """The path of manifest.csv."""
    manifest: pd.DataFrame
    """The rows of manifest.csv, with absolute paths."""
    slides: pd.DataFrame
    """The rows of slides.csv."""
    notes: list[str]
    """Notes and warnings about the manifest's slides, groups and labels."""
    failed: dict[Path, str]
    """The error message of each slide that failed, completely or partially."""


def cut_tiles(
    slides: DataSource | Iterable[DataSource],
    out: PathLike,
    size: int,
    tile_mpp: float,
    *,
    annotations: PathLike | None = None,
    mpp: float | None = None,
    slides_in: PathLike | None = None,
    unannotated: str | None = None,
    rename: Mapping[str, str] | None = None,
    least_share: float = DEFAULT_MIN_CLASS_FRACTION,
    overlap: float = 0.0,
    max_tiles: int | None = None,
    seed: int = 0,
    ink: str = DEFAULT_INK_MODE,
) -> ExtractedTiles:
    """Extracts labeled patches from slides and writes a training manifest, as `lgffn tiles` does.

    Slides that are already finished in `out`, with the same input files and settings, are skipped.
    With neither `annotations` nor `unannotated`, all tissue is extracted, with empty labels.

    Args:
        slides: Slide files, directories of slides, or tables that list slides.
        out: The output directory.
        size: The width and height of the patches in pixels, from 16 to 4096.
        tile_mpp: The resolution of the patches in µm per pixel.
        annotations: One slide's annotation file, or a directory with one file per slide.
        mpp: The resolution of the slides in µm per pixel. It overrides their metadata.
        slides_in: The directory of a table's slides, if it isn't the table's own.
        unannotated: The label of the tissue outside every annotation. None excludes that tissue.
        rename: A mapping from class names in the annotations to labels.
        least_share: The fraction of a tile that a class must cover to become its label.
        overlap: The overlap of adjacent tiles as a fraction of the tile size, from 0 to 0.9.
        max_tiles: The maximum number of tiles per slide and class, sampled at random.
        seed: The random seed for `max_tiles`.
        ink: "remove" to exclude the tiles under pen ink, or "keep".

    Returns:
        The manifest and the table of slides. Check `failed`, since a failed slide raises no error.

    Raises:
        UserError: If an argument is invalid, `out` has patches of another size or resolution, or
            `out` would overwrite a file that this command didn't write.
    """
    label_map = dict(rename or {})
    output_directory = to_absolute_path(Path(out))
    config = TileExtractionConfig(
        patch_size=size,
        tile_mpp=tile_mpp,
        mpp=mpp,
        overlap=overlap,
        min_class_fraction=least_share,
        unannotated_label=unannotated,
        label_map=label_map,
        max_tiles=max_tiles,
        seed=seed,
        ink=ink,
    )
    discovered = find_slides(slides, output_directory, slides_in=slides_in, annotations=annotations)
    if label_map and not annotations:
        raise UserError(
            f"--map names the class {next(iter(label_map))}, but there are no annotation files. "
            "Add --annotations, or remove --map."
        )
    validate_mapped_names(label_map, (slide.annotation_path for slide in discovered.slides))
    # Patches with the same fingerprint share a manifest, whichever command extracted them.
    has_labels = bool(annotations or unannotated)
    dataset_fingerprint = compute_digest(["tiles", size, float(tile_mpp), has_labels])
    slide_output_patterns = [
        f"{glob.escape(slide.name)}/{filename}"
        for slide in discovered.slides
        for filename in (JOB_STATE_FILENAME, PATCH_LIST_FILENAME, TILE_FIGURE_FILENAME)
    ]
    with guard_outputs(
        "tiles",
        output_directory,
        [MANIFEST_FILENAME, SLIDES_CSV_FILENAME, *slide_output_patterns],
        input_paths=discovered.input_paths,
    ) as guard:
        _validate_existing_patches(output_directory, config, dataset_fingerprint, discovered.slides)
        previous_rows = read_previous_rows(output_directory, dataset_fingerprint)
        failures: dict[Path, str] = {}
        cohort_classes = sorted(
            {label for row in previous_rows.values() for label in row["labels"]}
        )

        def process_slide(slide: SlideFile, title: str) -> SlideSummaryRow:
            """Extracts the tiles of `slide` unless it is finished, and returns its summary row."""
            return _extract_tiles_unless_finished(
                slide, config, dataset_fingerprint, output_directory, title, cohort_classes, guard
            )

        rows = {
            slide.name: {"labels": {}, **row}
            for slide, row in process_slides(discovered.slides, process_slide, failures)
        }
        requested_paths = {os.path.realpath(slide.path) for slide in discovered.slides}
        retained_rows = {
            slide_name: row
            for slide_name, row in previous_rows.items()
            if slide_name not in rows and os.path.realpath(row["path"]) not in requested_paths
        }
        rows = dict(sorted((retained_rows | rows).items()))
        manifest = _build_manifest(rows, output_directory, tile_mpp)
        slide_table = _build_slide_table(rows)
        for filename, table in ((MANIFEST_FILENAME, manifest), (SLIDES_CSV_FILENAME, slide_table)):
            write_csv(output_directory / filename, list(table), table.itertuples(index=False))
    manifest["path"] = [str(output_directory / path) for path in manifest["path"]]
    return ExtractedTiles(
        manifest_path=output_directory / MANIFEST_FILENAME,
        manifest=manifest,
        slides=slide_table,
        notes=discovered.notes + _build_manifest_notes(rows, len(retained_rows)),
        failed=failures,
    )


def _validate_existing_patches(
    output_directory: Path,
    config: TileExtractionConfig,
    dataset_fingerprint: str,
    slides: Iterable[SlideFile],
) -> None:
    """Raises `UserError` if `output_directory` has patches that can't share the new manifest.

    Those are patches of another size or resolution. If only the presence of labels differs, the
    patches of `slides` are replaced, so only those of other slides are an error.
    """
    requested_names = {slide.name for slide in slides}
    conflicts = collections.defaultdict(list)
    for slide_name, state in read_job_states(output_directory).items():
        # A subdirectory with its own manifest is the output of another command.
        is_nested_output = any(
            (output_directory / parent / MANIFEST_FILENAME).exists()
            for parent in Path(slide_name).parents[:-1]
        )
        if (
            state.model_fingerprint == dataset_fingerprint
            or "size" not in state.settings
            or not state.summary_row["tiles"]
            or is_nested_output
        ):
            continue
        size, tile_mpp = state.settings["size"], state.settings["tile_mpp"]
        if (size, tile_mpp) != (config.patch_size, config.tile_mpp):
            conflicts[
                f"patches of --size {size} --tile-mpp {tile_mpp:g}, "
                f"not --size {config.patch_size} --tile-mpp {config.tile_mpp:g}"
            ].append(slide_name)
        elif slide_name not in requested_names:
            if "" in state.summary_row["labels"]:
                difference = "unlabeled patches, but --annotations or --unannotated is set"
            else:
                difference = "labeled patches, but neither --annotations nor --unannotated is set"
            conflicts[difference].append(slide_name)
    if conflicts:
        difference, slide_names = next(iter(conflicts.items()))
        raise UserError(
            f"--out {output_directory} has {difference}. One manifest can't list both. Choose "
            f"another --out, or delete these subdirectories: {format_truncated_list(slide_names)}."
        )


def _extract_tiles_unless_finished(
    slide: SlideFile,
    config: TileExtractionConfig,
    dataset_fingerprint: str,
    output_directory: Path,
    title: str,
    cohort_classes: list[str],
    guard: OutputGuard,
) -> SlideSummaryRow:
    """Extracts a slide's tiles unless its outputs are up to date, and saves and returns its row."""
    slide_directory = output_directory / slide.name
    start_time = time.perf_counter()
    expected_state = JobState(
        dataset_fingerprint, serialize_dataclass(config), compute_input_fingerprint(slide)
    )
    row = find_completed_row(
        slide_directory, slide, expected_state, [PATCH_LIST_FILENAME, TILE_FIGURE_FILENAME]
    )
    if row and all(
        (slide_directory / patch["path"]).exists() for patch in _read_patch_list(slide_directory)
    ):
        log_message(f"{title}: finished already.")
    else:
        # Mark the directory as an unfinished output first, in case extraction is interrupted.
        unfinished_row = {"status": STATUS_ERROR, "path": str(slide.path)}
        JobState("", {}, "", unfinished_row).save(slide_directory)
        row = extract_slide_tiles(
            slide, config, slide_directory, title, cohort_classes, guard.remove_output
        )
        row["seconds"] = round(time.perf_counter() - start_time, 2)
        log_message(f"{title}: {_format_slide_summary(row)}")
    row = {**row, "path": str(slide.path), "patient": slide.patient or row.get("patient", "")}
    dataclasses.replace(expected_state, summary_row=row).save(slide_directory)
    return row


def extract_slide_tiles(
    slide: SlideFile,
    config: TileExtractionConfig,
    slide_directory: Path,
    title: str,
    cohort_classes: list[str],
    remove_output: Callable[[Path], None],
) -> SlideSummaryRow:
    """Writes one slide's patches, patches.csv and tiles.png, and returns its summary row.

    Args:
        slide: The slide, with the path of its annotation file if it has one.
        config: The extraction settings.
        slide_directory: The slide's output directory.
        title: The prefix of the progress bars.
        cohort_classes: The classes of the slides so far. New ones are appended in place, so that
            a class has the same color in every slide's figure.
        remove_output: Deletes a patch of an earlier extraction that this one doesn't write.
    """
    with show_progress_bar(f"{title}: detecting tissue", None):
        tiled_slide = tile_slide(slide, config.slide_settings, config.patch_size)
        annotations = Annotations()
        if slide.annotation_path:
            annotations = read_annotations(
                slide.annotation_path,
                tiled_slide.reader.bounds,
                config.label_map,
                config.unannotated_label,
            )
        class_spellings = {normalize_name(name): name for name in annotations.class_geometries}
        unannotated_label = config.unannotated_label
        if unannotated_label or not slide.annotation_path:
            # With neither a label nor annotations, "" keeps all the tissue, as unlabeled tiles.
            unannotated_label = unannotated_label or ""
            unannotated_label = class_spellings.get(
                normalize_name(unannotated_label), unannotated_label
            )
        labeled_tiles = label_tiles(
            tiled_slide, annotations, config.min_class_fraction, unannotated_label
        )
    labels = labeled_tiles.labels
    boxes = labeled_tiles.tiles.boxes
    selected_paths = {
        index: slide_directory / _build_patch_path(labels[index], *boxes[index, :2])
        for index in _sample_tile_indices(labeled_tiles, config, slide.path.name)
    }
    written_paths = _write_patches(
        tiled_slide, labeled_tiles, selected_paths, config.patch_size, title
    )
    for stale_path in set(slide_directory.glob("*/x*_y*.png")) - set(written_paths.values()):
        remove_output(stale_path)
        with contextlib.suppress(OSError):  # The class's directory may not be empty.
            stale_path.parent.rmdir()
    patch_rows = (
        [path.relative_to(slide_directory).as_posix(), labels[index], *boxes[index, :2].tolist()]
        for index, path in written_paths.items()
    )
    write_csv(slide_directory / PATCH_LIST_FILENAME, PATCH_LIST_COLUMNS, patch_rows)
    label_counts = collections.Counter(labels[list(written_paths)])
    cohort_classes += sorted({*labeled_tiles.classes, *label_counts} - set(cohort_classes))
    plot_tile_selection(
        slide.name,
        tiled_slide,
        annotations,
        labeled_tiles,
        written_paths,
        cohort_classes,
        slide_directory / TILE_FIGURE_FILENAME,
    )

    exclusion_counts = collections.Counter(labeled_tiles.exclusion_reasons)
    eligible_count = exclusion_counts[""]
    corrupt_count = len(selected_paths) - len(written_paths)
    exclusion_counts.update(capped=eligible_count - len(selected_paths), damaged=corrupt_count)
    notes = []
    if corrupt_count:
        status = STATUS_DAMAGED_TILES
        notes.append(f"{corrupt_count:,} of {len(selected_paths):,} tiles are corrupt.")
    elif len(labeled_tiles.tiles):
        status = STATUS_OK
    else:
        status = STATUS_NO_TISSUE
    return {
        "status": status,
        "tiles": len(written_paths),
        "labels": dict(sorted(label_counts.items())),
        **{reason: exclusion_counts[reason] for reason in EXCLUSION_REASONS},
        "ink_mm2": round(tiled_slide.ink_area_mm2, 4),
        "mpp": tiled_slide.mpp,
        "message": " ".join(notes + tiled_slide.notes + labeled_tiles.notes),
    }


def _sample_tile_indices(
    labeled_tiles: LabeledTiles, config: TileExtractionConfig, slide_name: str
) -> list[int]:
    """Samples at most `config.max_tiles` tiles of each class, and returns their sorted indices.

    Each slide and class has its own seed, so that the sample doesn't depend on the other slides.
    """
    selected_indices = []
    is_eligible = labeled_tiles.exclusion_reasons == ""
    for label in set(labeled_tiles.labels[is_eligible]):
        rng = np.random.default_rng(int(compute_digest([config.seed, slide_name, label]), 16))
        class_indices = np.flatnonzero(is_eligible & (labeled_tiles.labels == label))
        selected_indices += rng.permutation(class_indices)[: config.max_tiles].tolist()
    return sorted(selected_indices)


def _build_patch_path(label: str, x: int, y: int) -> str:
    """Builds a patch's path, relative to its slide's output directory.

    `label` is user input, so it is sanitized to keep the path inside that directory.
    """
    directory_name = re.sub(r"\W+", "_", label)[:MAX_CLASS_DIRECTORY_NAME_LENGTH].strip("_")
    return f"{directory_name or 'tissue'}/x{x}_y{y}.png"


def _write_patches(
    tiled_slide: TiledSlide,
    labeled_tiles: LabeledTiles,
    paths_by_index: Mapping[int, Path],
    patch_size: int,
    title: str,
) -> dict[int, Path]:
    """Writes the tiles in `paths_by_index` as PNG files, and returns the readable ones' entries."""

    def write_batch(batch: Iterable[tuple[int, RgbImage | None]]) -> list[int]:
        """Resizes and writes the readable patches of `batch`, and returns their indices."""
        readable_patches = [(index, patch) for index, patch in batch if patch is not None]
        for index, patch in readable_patches:
            pixels = np.ascontiguousarray(resize_image(patch, patch_size))
            # These settings give files 10% larger than Pillow's, in 30% of the time.
            png_bytes = png_encode(
                pixels, level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.SUB
            )
            with write_atomically(paths_by_index[index], skip_fsync=True) as temp_path:
                temp_path.write_bytes(png_bytes)
        return [index for index, _ in readable_patches]

    tiles = labeled_tiles.tiles.select_rows(np.array(list(paths_by_index), int))
    patches = track_progress(read_tiles(tiled_slide.reader, tiles), title, len(tiles))
    indexed_patches = zip(paths_by_index, patches, strict=True)
    tiles_per_task = 1 + PIXELS_PER_TASK // tiles.tile_size**2
    batches = itertools.batched(indexed_patches, tiles_per_task)
    return {
        index: paths_by_index[index]
        for written_indices in map_in_threads(write_batch, batches, prefetch_count=4)
        for index in written_indices
    }


def _read_patch_list(slide_directory: Path) -> list[dict[str, str]]:
    """Reads the rows of a slide's patches.csv."""
    reader = TableReader(slide_directory / PATCH_LIST_FILENAME, PATCH_LIST_COLUMNS)
    return [record for _, record in reader.iter_records(PATCH_LIST_COLUMNS)]


def _build_manifest(
    rows: Mapping[str, SlideSummaryRow], output_directory: Path, tile_mpp: float
) -> pd.DataFrame:
    """Builds manifest.csv from the patch lists of the slides whose status isn't `STATUS_ERROR`."""
    manifest_rows = [
        (
            f"{slide_name}/{patch['path']}",
            patch["label"],
            row["patient"] or slide_name,
            slide_name,
            int(patch["x"]),
            int(patch["y"]),
        )
        for slide_name, row in rows.items()
        if row["status"] != STATUS_ERROR
        for patch in _read_patch_list(output_directory / slide_name)
    ]
    return pd.DataFrame(manifest_rows, columns=MANIFEST_COLUMNS[:-1]).assign(mpp=tile_mpp)


def _build_slide_table(rows: Mapping[str, SlideSummaryRow]) -> pd.DataFrame:
    """Builds slides.csv, with each slide's tile counts by label and by exclusion reason."""
    labels = sorted({label for row in rows.values() for label in row["labels"]} - {""})
    leading_columns = "patient", "status", "tiles"
    trailing_columns = *EXCLUSION_REASONS, "ink_mm2", "mpp", "seconds", "path", "message"
    table_rows = [
        [
            slide_name,
            *map(row.get, leading_columns),
            *(row["labels"].get(label, 0) for label in labels),
            *map(row.get, trailing_columns),
        ]
        for slide_name, row in rows.items()
    ]
    header = ["slide", *leading_columns, *(f"tiles_{label}" for label in labels), *trailing_columns]
    return pd.DataFrame(table_rows, columns=header, dtype=object)


def _format_slide_summary(row: SlideSummaryRow) -> str:
    """Formats a slide's log line, with its tile counts by label and by exclusion reason."""
    clauses = [f"{row['tiles']:,} tiles in {row['seconds']:.1f} s"]
    label_counts = [f"{label} {count:,}" for label, count in row["labels"].items() if label]
    if label_counts:
        clauses.append(", ".join(label_counts))
    exclusion_counts = [f"{row[reason]:,} {reason}" for reason in EXCLUSION_REASONS if row[reason]]
    if exclusion_counts:
        clauses.append(f"excluded {', '.join(exclusion_counts)}")
    return f"{'; '.join(clauses)}. {row['message']}".strip()


def _build_manifest_notes(
    rows: Mapping[str, SlideSummaryRow], retained_slide_count: int
) -> list[str]:
    """Builds the notes on slides from earlier commands, and on missing patients and labels."""
    rows_with_tiles = [row for row in rows.values() if row.get("tiles")]
    labels = {label for row in rows_with_tiles for label in row["labels"]}
    missing_patient_count = sum(not row["patient"] for row in rows_with_tiles)
    notes = []
    if retained_slide_count:
        notes.append(
            f"Slides kept in the manifest from earlier commands: {retained_slide_count:,}."
        )
    if missing_patient_count:
        notes.append(
            f"Slides without a patient ID, each in its own group: {missing_patient_count:,}. "
            "If a patient has several slides, pass a table with the columns slide and patient."
        )
    if any(row.get(REASON_UNCLASSIFIED) for row in rows.values()):
        notes.append(
            "Annotations without a class were excluded. Assign one with --map Unclassified=CLASS."
        )
    if labels == {""}:
        notes.append(
            "The tiles have no labels, since neither --annotations nor --unannotated was given."
        )
    elif len(labels) == 1:
        notes.append(
            "Training needs a second class. --unannotated CLASS labels the tissue outside the "
            "annotations."
        )
    return notes
