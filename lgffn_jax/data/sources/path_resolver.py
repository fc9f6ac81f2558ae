"""Resolves the slide names in a table, which may omit the directory and the suffix, to files."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lgffn_jax.data.discovery import is_image_file, normalize_name, to_absolute_path
from lgffn_jax.data.feature_files import PICKLE_SUFFIXES, is_feature_file
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.table_reader import MAX_HEADER_SEARCH_ROWS, TableReader, TableSource

SLIDE_NAME_COLUMNS = (
    *("path", "slide_path", "file_path", "filepath", "filename", "file_name", "file"),
    *("slide", "slide_id", "slideid", "slide_name", "wsi", "image", "image_id"),
)
"""The column names that may identify a slide, in order of preference."""
DICOM_SIGNATURE_OFFSET = 128


def open_slide_table(
    table_source: TableSource, required_columns: Sequence[str] = ()
) -> tuple[TableReader, str]:
    """Opens a table of slides, and returns its reader and the column that names the slides.

    Raises:
        UserError: If no header has one of `SLIDE_NAME_COLUMNS` and all `required_columns`.
    """
    for column in SLIDE_NAME_COLUMNS:
        try:
            return TableReader(table_source, [column, *required_columns]), column
        except UserError as error:
            if "has no header" not in str(error):
                raise
    required_clause = ""
    if required_columns:
        required_clause = f", together with {format_truncated_list(required_columns)},"
    raise UserError(
        f"{table_source} has no column that names the slides{required_clause} in its first "
        f"{MAX_HEADER_SEARCH_ROWS} rows. Name it path, slide, slide_id or filename."
    )


def is_dicom_file(path: Path) -> bool:
    """Returns whether `path` has the DICOM signature, and no other image or feature file suffix."""
    has_other_suffix = path.suffix.lower() != ".dcm" and is_image_file(path.name)
    if not has_other_suffix and not is_feature_file(path) and os.path.isfile(path):
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(DICOM_SIGNATURE_OFFSET)
            return file.read(4) == b"DICM"
    return False


def get_slide_aliases(path: Path) -> list[str]:
    """Returns a slide's normalized names, longest first: a.ome.tif.h5, a.ome.tif, a.ome and a.

    A DICOM file also has its directory's name, since the files of a series are usually numbered,
    in a directory that is named after the slide.
    """
    if is_feature_file(path) and is_image_file(path.stem):
        return [normalize_name(path.name), *get_slide_aliases(path.with_suffix(""))]
    stem = normalize_name(path.stem)
    aliases = [normalize_name(path.name), stem, stem.removesuffix(".ome")]
    if path.suffix.lower() == ".dcm" or is_dicom_file(path):
        aliases.append(normalize_name(path.parent.name))
    return list(dict.fromkeys(aliases))


class SlidePathResolver:
    """A resolver of the slide names in one table to file paths."""

    def __init__(
        self,
        table_source: TableSource,
        slides_directory: Path | None,
        search_directory: Callable[[Path], Iterable[Path]],
        allow_feature_files: bool = False,
    ) -> None:
        """Configures the search.

        Args:
            table_source: The table that names the slides.
            slides_directory: The directory to search. None searches the table's directory.
            search_directory: A function that lists the candidate files in a directory.
            allow_feature_files: Whether the exact path of a feature file resolves to that file.
        """
        self._directory = slides_directory or table_source.parent
        self._is_relocated = bool(slides_directory)
        self._search_directory = search_directory
        self._allow_feature_files = allow_feature_files
        self._first_name_by_path: dict[Path, Path] = {}

    def resolve_path(self, name: str) -> Path:
        """Returns the one file that `name` refers to.

        Raises:
            UserError: If there is none or several, or an earlier name in another directory refers
                to the same file. The caller prefixes the row number.
        """
        if not name:
            raise UserError("no slide is named")
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        matches = self._find_matches(path)
        if not matches:
            raise UserError(f"no slide named {name} is in {self._directory}")
        if len(matches) > 1:
            raise UserError(f"{name} could be {format_truncated_list(matches)}")
        if len(path.parts) > 1:
            first_name = self._first_name_by_path.setdefault(matches[0], path)
            directories = (self._directory / known.parent for known in (first_name, path))
            is_same_directory = len(set(map(to_absolute_path, directories))) == 1
            if not (is_same_directory or _has_common_tail(first_name.parent, path.parent)):
                raise UserError(
                    f"{name} and {first_name} are in different directories, but both match only "
                    f"{matches[0]}"
                )
        return matches[0]

    @functools.cached_property
    def _paths_by_alias(self) -> dict[str, list[Path]]:
        """The files in the search directory, indexed by each of their aliases."""
        paths_by_alias = collections.defaultdict(list)
        for path in self._search_directory(self._directory):
            for alias in get_slide_aliases(path):
                paths_by_alias[alias].append(path)
        return paths_by_alias

    def _find_matches(self, path: Path) -> list[Path]:
        """Returns the file at `path` if there is one, or else the files that match by alias."""
        full_path = to_absolute_path(self._directory / path)
        if os.path.isfile(full_path) and (self._allow_feature_files or not is_feature_file(path)):
            return [full_path]
        # Other tools' tables refer to a slide by its feature file, or to a feature file by slide.
        matches = self._paths_by_alias.get(normalize_name(path.name), [])
        if not matches and is_feature_file(path):
            matches = self._paths_by_alias.get(normalize_name(path.stem), [])
        elif not matches and is_image_file(path.name):
            stem_matches = self._paths_by_alias.get(normalize_name(path.stem), [])
            matches = [
                match
                for match in stem_matches
                if is_feature_file(match) and not is_image_file(match.stem)
            ]
        if len(path.parts) > 1:
            exact_matches = [match for match in matches if match.parent == full_path.parent]
            matches = exact_matches or [
                match for match in matches if self._is_in_named_directory(match, path)
            ]
        return exclude_derived_files(matches)

    def _is_in_named_directory(self, match: Path, path: Path) -> bool:
        """Returns whether the directory of `match` agrees with that of a table's `path`.

        With a `slides_directory`, old/siteA/1.tif may be at siteA/1.tif, or at 1.tif if there is no
        siteA, but never at siteB/1.tif.
        """
        named_directory = to_absolute_path(self._directory / path).parent
        directory = match.parent
        if directory != self._directory and normalize_name(directory.name) == normalize_name(
            path.name
        ):
            directory = directory.parent  # A DICOM series is named by its directory.
        if not self._is_relocated:
            return directory == named_directory
        if directory == self._directory:
            return directory == named_directory or not (directory / path.parent.name).is_dir()
        return directory.is_relative_to(named_directory) or _has_common_tail(
            directory.relative_to(self._directory), path.parent
        )


def _has_common_tail(first: Path, second: Path) -> bool:
    """Returns whether one path ends with all the components of the other, ignoring case."""
    pairs = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return all(normalize_name(left) == normalize_name(right) for left, right in pairs)


def exclude_derived_files(paths: list[Path]) -> list[Path]:
    """Excludes a.svs.h5 if its slide a.svs is in `paths`, and CLAM's a.pt if a.h5 is."""
    slide_names = {path.name for path in paths if not is_feature_file(path)}
    readable_stems = {path.stem for path in paths if path.suffix.lower() not in PICKLE_SUFFIXES}
    return [
        path
        for path in paths
        if not (is_feature_file(path) and path.stem in slide_names)
        and not (path.suffix.lower() in PICKLE_SUFFIXES and path.stem in readable_stems)
    ]
