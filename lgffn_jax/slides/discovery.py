"""Finds the slides that files, directories and tables name, and each one's annotation file.

A slide that consists of several files is represented by its primary file: the one that opens it.
"""

import collections
import configparser
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lgffn_jax.data.discovery import (
    DataSource,
    PathLike,
    build_unique_names,
    ensure_list,
    is_image_file,
    list_visible_entries,
    normalize_name,
    to_absolute_path,
)
from lgffn_jax.data.feature_files import is_feature_file
from lgffn_jax.data.sources.path_resolver import (
    SlidePathResolver,
    exclude_derived_files,
    get_slide_aliases,
    is_dicom_file,
)
from lgffn_jax.imaging.decoding import IMAGE_SUFFIXES
from lgffn_jax.slides.annotation_formats import ANNOTATION_SUFFIXES
from lgffn_jax.slides.factory import UNSUPPORTED_SLIDE_SUFFIXES, describe_slide_directory
from lgffn_jax.slides.job_state import HEATMAP_FILENAME, TILES_CSV_FILENAME, read_job_state
from lgffn_jax.slides.reader import read_dicom_series_uid
from lgffn_jax.slides.slide_table import SlideFile, read_slide_table
from lgffn_jax.slides.tiff import is_tiff_file
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.table_reader import TableSource, resolve_table_source

WRAPPER_SUFFIXES = {".zip", ".gz", ".bz2", ".xz", ".zst", ".tar", ".part", ".crdownload"}
"""The suffixes that follow the name of a slide that is compressed, or partly downloaded."""


@dataclasses.dataclass(frozen=True)
class DiscoveredSlides:
    """The result of `find_slides`."""

    slides: list[SlideFile]
    notes: list[str]
    """Notes that name the table columns that the patient IDs came from."""
    input_paths: list[Path]
    """The paths of the tables, the slides and their annotation files."""


def find_slides(
    sources: DataSource | Iterable[DataSource],
    output_directory: Path | None = None,
    *,
    slides_in: PathLike | None = None,
    region: PathLike | None = None,
    annotations: PathLike | None = None,
    include_feature_files: bool = False,
) -> DiscoveredSlides:
    """Finds the slides in `sources`, removes duplicates, and gives each a unique name.

    Args:
        sources: Slide files, directories of slides, or tables that list slides.
        output_directory: The directory for the results. It must not directly contain a slide,
            since each slide's results are named after its file.
        slides_in: The directory of a table's slides, if it isn't the table's own.
        region: One slide's mask image or annotation file, or a directory with one per slide.
        annotations: One slide's annotation file, or a directory with one per slide.
        include_feature_files: Whether directories and tables may supply a slide as a feature file.

    Raises:
        UserError: If a path doesn't exist, there is no slide, or the inputs are inconsistent.
    """
    slides_directory = to_absolute_path(slides_in) if slides_in else None
    if slides_directory and not slides_directory.is_dir():
        raise UserError(f"--slides-in {slides_directory} is not a directory.")
    slides: list[SlideFile] = []
    table_paths: list[Path] = []
    notes = []
    for source in ensure_list(sources):
        if table_source := resolve_table_source(source):
            path_resolver = create_slide_path_resolver(
                table_source, slides_directory, include_feature_files
            )
            table_slides, group_title = read_slide_table(table_source, path_resolver)
            slides += table_slides
            if isinstance(table_source, Path):
                table_paths.append(table_source)
            if group_title:
                notes.append(f"Groups are taken from the column {group_title}.")
        else:
            path = to_absolute_path(source)
            if not path.exists():
                raise UserError(f"{source} doesn't exist.")
            paths = list_slide_paths(path, include_feature_files) if path.is_dir() else [path]
            if not paths:
                raise UserError(f"{source} has no slides or images.")
            slides += map(SlideFile, paths)
    slides = _deduplicate_slides(slides)
    if not slides:
        raise UserError("No slide was given, apart from images that lgffn itself wrote.")
    parent_directories = {slide.path.parent for slide in slides}
    if output_directory and to_absolute_path(output_directory) in parent_directories:
        raise UserError(
            f"--out {output_directory} contains the slides, whose file names would collide with "
            "those of the results. Choose another --out."
        )
    if region:
        slides = _attach_annotation_paths(
            slides, region, "--region", ANNOTATION_SUFFIXES | IMAGE_SUFFIXES
        )
    elif annotations:
        slides = _attach_annotation_paths(slides, annotations, "--annotations", ANNOTATION_SUFFIXES)
    names = build_unique_names(str(slide.path) for slide in slides)
    slides = [dataclasses.replace(slide, name=names[str(slide.path)]) for slide in slides]
    file_paths = [path for slide in slides for path in (slide.path, slide.annotation_path) if path]
    return DiscoveredSlides(slides, notes, table_paths + file_paths)


def create_slide_path_resolver(
    table_source: TableSource, slides_in: Path | None, include_feature_files: bool = False
) -> SlidePathResolver:
    """Creates a resolver of a table's slide names, in `slides_in` or the table's directory."""
    return SlidePathResolver(
        table_source,
        slides_in,
        lambda directory: _list_primary_files(directory, include_feature_files),
        include_feature_files,
    )


def list_slide_paths(directory: Path, include_feature_files: bool = False) -> list[Path]:
    """Lists one file per slide under `directory`, preferring a slide to its own feature file."""
    return exclude_derived_files(_list_primary_files(directory, include_feature_files))


def resolve_primary_files(paths: Iterable[Path]) -> dict[Path, Path]:
    """Maps each path to its slide's primary file. Companion files of other paths are omitted."""
    paths = list(paths)
    companion_paths = {companion for path in paths for companion in _list_companion_paths(path)}
    paths = [path for path in paths if companion_paths.isdisjoint((path, *path.parents))]
    slide_ids = {path: _get_slide_id(path) for path in paths}
    primary_by_id: dict[object, Path] = {}
    # Any file of a DICOM series opens all of it. Choosing the largest makes the result independent
    # of the order of `paths`.
    for path in sorted(paths, key=_get_file_size, reverse=True):
        primary_by_id.setdefault(slide_ids[path], path)
    return {path: primary_by_id[slide_ids[path]] for path in paths}


def _get_file_size(path: Path) -> int:
    """Returns the size of a file in bytes, or 0 if it doesn't exist."""
    return path.stat().st_size if path.exists() else 0


def _list_companion_paths(path: Path) -> list[Path]:
    """Lists the other files and directories that hold a slide's pixels, label and preview."""
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        return [path.with_name(path.stem)]
    if suffix == ".vsi":
        return [path.with_name(f"_{path.stem}_")]
    if suffix not in (".vms", ".vmu"):
        return []
    index_file = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error):  # Opening the slide reports the error.
        index_file.read(path, encoding="latin-1")
    values = (value for section in index_file.values() for value in section.values())
    candidates = {
        directory / value for value in values for directory in (path.parent, path.resolve().parent)
    }
    return [
        candidate for candidate in candidates if candidate != path and os.path.isfile(candidate)
    ]


def _get_slide_id(path: Path) -> object:
    """Returns a key that a file shares with its symlinks, and with the rest of its DICOM series."""
    real_path = Path(os.path.realpath(path))
    series_uid = read_dicom_series_uid(path)
    return (real_path.parent, series_uid) if series_uid else real_path


def _is_slide_file(path: Path, include_feature_files: bool) -> bool:
    """Returns whether a file's name or content is that of a slide, whether readable or not."""
    if is_feature_file(path):
        return include_feature_files
    if is_image_file(path.name) or path.suffix.lower() in UNSUPPORTED_SLIDE_SUFFIXES:
        return True
    unwrapped_path = path.with_suffix("")
    while unwrapped_path.suffix.lower() in WRAPPER_SUFFIXES:
        unwrapped_path = unwrapped_path.with_suffix("")
    if is_image_file(unwrapped_path.name) or unwrapped_path.suffix.lower() == ".zarr":
        if unwrapped_path.exists():  # An archive, a backup or an annotation file of that slide.
            return False
        if path.suffix.lower() in WRAPPER_SUFFIXES:
            return True
    # A DICOMDIR is an index of other files.
    return is_tiff_file(path) or (is_dicom_file(path) and path.stem.upper() != "DICOMDIR")


def _iter_slide_entries(
    directory: Path, include_feature_files: bool, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Recursively yields the files of slides, and the directories that are one slide's data.

    Symlinks are followed, except those that would form a cycle.
    """
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        return
    if describe_slide_directory(directory):
        yield directory
        return
    for entry in list_visible_entries(directory):
        path = Path(entry.path)
        if entry.is_dir():
            yield from _iter_slide_entries(path, include_feature_files, ancestors | {real_path})
        elif _is_slide_file(path, include_feature_files):
            yield path


def _list_primary_files(directory: Path, include_feature_files: bool) -> list[Path]:
    """Lists the primary files under `directory` at any depth, without lgffn's output images."""
    paths = _exclude_output_images(list(_iter_slide_entries(directory, include_feature_files)))
    return list(dict.fromkeys(resolve_primary_files(paths).values()))


def _exclude_output_images(paths: list[Path]) -> list[Path]:
    """Excludes the .png and .jpg files in a slide's output directory, or one level below it."""

    @functools.cache
    def is_output_directory(directory: Path) -> bool:
        if (directory / HEATMAP_FILENAME).exists() and (directory / TILES_CSV_FILENAME).exists():
            return True
        return read_job_state(directory) is not None

    def is_output_image(path: Path) -> bool:
        return path.suffix in (".png", ".jpg") and any(map(is_output_directory, path.parents[:2]))

    return [path for path in paths if not is_output_image(path)]


def _deduplicate_slides(slides: list[SlideFile]) -> list[SlideFile]:
    """Merges the entries that refer to the same slide, and excludes lgffn's output images.

    Raises:
        UserError: If two entries of a slide have different patients or mpp values.
    """
    primary_paths = resolve_primary_files(_exclude_output_images([slide.path for slide in slides]))
    slides_by_path: dict[Path, SlideFile] = {}
    for slide in slides:
        if slide.path not in primary_paths:
            continue
        path = primary_paths[slide.path]
        previous = slides_by_path.get(path, slide)
        for description, previous_value, value in (
            ("patients", previous.patient, slide.patient),
            ("values of mpp", previous.mpp, slide.mpp),
        ):
            if previous_value and value and previous_value != value:
                raise UserError(
                    f"{path} is listed with two {description}, {previous_value} and {value}."
                )
        slides_by_path[path] = SlideFile(
            path, patient=previous.patient or slide.patient, mpp=previous.mpp or slide.mpp
        )
    return list(slides_by_path.values())


def _attach_annotation_paths(
    slides: list[SlideFile], source: PathLike, flag: str, suffixes: set[str]
) -> list[SlideFile]:
    """Sets each slide's `annotation_path`, and drops the "slides" that are masks of other slides.

    Args:
        slides: The slides, without duplicates.
        source: One slide's file, or a directory of files that are named after the slides.
        flag: The flag that supplied `source`, for error messages.
        suffixes: The accepted suffixes of the files in a directory.
    """
    source_path = to_absolute_path(source)
    if not source_path.exists():
        raise UserError(f"{flag} {source_path} doesn't exist.")
    paths_by_stem = collections.defaultdict(list)
    if source_path.is_dir():
        for entry in list_visible_entries(source_path):
            path = Path(entry.path)
            if path.suffix.lower() in suffixes:
                paths_by_stem[normalize_name(path.stem)].append(path)

    def find_annotation_path(slide_path: Path) -> Path:
        """Returns the slide's file in the directory or, if there is none, the path to suggest."""
        for stem in get_slide_aliases(slide_path):
            matches = [path for path in paths_by_stem[stem] if path != slide_path]
            if len(matches) > 1:
                raise UserError(
                    f"{matches[0]} and {matches[1].name} both belong to {slide_path.name}. "
                    "Keep one."
                )
            if matches:
                return matches[0]
        return source_path / f"{slide_path.name}.geojson"

    annotation_paths = {
        slide.path: find_annotation_path(slide.path) if source_path.is_dir() else source_path
        for slide in slides
    }
    mask_paths = set(annotation_paths.values())
    slides = [
        dataclasses.replace(slide, annotation_path=annotation_paths[slide.path])
        for slide in slides
        if slide.path not in mask_paths
    ]
    if len({slide.annotation_path for slide in slides}) < len(slides) or not slides:
        raise UserError(
            f"Each slide needs a file of its own, but {flag} is {source_path}. Give {flag} a "
            "separate directory of files named after the slides, such as a.svs.geojson."
        )
    return slides
