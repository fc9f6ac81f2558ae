"""Downloads and reads GasHisSDB (Hu et al. 2022, doi:10.6084/m9.figshare.15066147, CC BY 4.0)."""

import collections
import dataclasses
import os
import re
import shutil
from pathlib import Path, PurePosixPath

import filelock

from lgffn_jax.data.discovery import is_image_file, list_subdirectories
from lgffn_jax.data.manifest import Manifest, format_label_counts
from lgffn_jax.data.sources.image_folder import read_class_directories
from lgffn_jax.system import rar
from lgffn_jax.system.cache import (
    CACHE_ENV_VAR,
    get_cache_directory,
    get_cache_entry,
    get_file_signature,
)
from lgffn_jax.system.console import log_message, show_progress_bar
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.serialization import compute_digest

# figshare's public API. The website's download link returns an empty HTTP 202 to scripts.
DOWNLOAD_URL = "https://api.figshare.com/v2/file/download/28969725"
MIRROR_ENV_VAR = "LGFFN_GASHISSDB_URL"
ARCHIVE_BYTES = 4_400_000_000  # The published size is 4.08 GB, which may mean GiB.
# The archive has about 1.5 bytes per pixel. The margin allows for compression and disk blocks.
EXTRACTED_BYTES_PER_PIXEL = 2
DECODED_BYTES_PER_PIXEL = 3
CLASSES = ("Normal", "Abnormal")
CLASS_COUNTS_BY_SUBSET = {
    160: {"Abnormal": 13_124, "Normal": 20_160},
    120: {"Abnormal": 24_801, "Normal": 40_460},
    80: {"Abnormal": 59_151, "Normal": 87_500},
}
"""The published image counts. A subset is identified by its patch size in pixels."""


def _parse_subset_name(name: str) -> int | None:
    """Returns the subset of a directory name such as 160 or 160x160, or None."""
    match = re.fullmatch(r"(160|120|80)(x\1)?", name.lower())
    return int(match[1]) if match else None


def find_subset_directories(directory: Path) -> dict[int, Path]:
    """Returns the directory of each GasHisSDB subset that is in `directory`.

    `directory` may be one subset, the extracted dataset, or the extracted dataset's parent.
    """
    children = list_subdirectories(directory)
    grandchildren = [
        grandchild
        for child in children
        if "gashis" in child.name.lower()
        for grandchild in list_subdirectories(child)
    ]
    directory_by_subset = {}
    for candidate in (*grandchildren, *children, directory):
        subset = _parse_subset_name(candidate.name)
        if subset and {path.name for path in list_subdirectories(candidate)} == set(CLASSES):
            directory_by_subset[subset] = candidate
    return directory_by_subset


def read_gashissdb(source: Path | None, subset: int) -> Manifest:
    """Reads a subset of GasHisSDB, and warns if its class counts differ from the published ones.

    Args:
        source: The extracted directory or the RAR archive. None downloads the archive.
        subset: The patch size in pixels. It is ignored if `source` is one subset's directory.
    """
    with show_progress_bar("Preparing GasHisSDB", None):
        directory, subset = _prepare_subset(source, subset)
        manifest = read_class_directories(directory)
    if mismatch := _describe_count_mismatch(manifest, subset):
        log_message(f"This copy {mismatch}, so its metrics aren't comparable with the paper's.")
    return dataclasses.replace(manifest, source=f"GasHisSDB {subset} px", gashissdb_subset=subset)


def _prepare_subset(source: Path | None, subset: int) -> tuple[Path, int]:
    """Downloads, extracts or locates a subset, and returns its directory and patch size."""
    if source is None:
        directory = get_cache_entry(
            "downloads",
            f"gashissdb-{subset}",
            lambda output_directory: _download_subset(subset, output_directory),
        )
    elif source.is_file():
        directory = get_cache_entry(
            "unpacked",
            compute_digest([get_file_signature(source), subset]),
            lambda output_directory: _extract_subset(source, subset, output_directory),
        )
    else:
        directory_by_subset = find_subset_directories(source)
        if source in directory_by_subset.values():
            subset = _parse_subset_name(source.name) or subset
        if subset not in directory_by_subset:
            raise UserError(
                f"{source} has no {subset} px subset of GasHisSDB, only: "
                f"{format_truncated_list(sorted(directory_by_subset)) or 'none'}. Set data.subset."
            )
        directory = directory_by_subset[subset]
    return directory, subset


def _describe_count_mismatch(manifest: Manifest, subset: int) -> str | None:
    """Returns a clause on how the class counts differ from the published ones, or None."""
    labels = manifest.rows["label"]
    if collections.Counter(labels) == CLASS_COUNTS_BY_SUBSET[subset]:
        return None
    expected = format_label_counts(collections.Counter(CLASS_COUNTS_BY_SUBSET[subset]).elements())
    return f"has {format_label_counts(labels)}, whereas GasHisSDB at {subset} px has {expected}"


def _download_subset(subset: int, output_directory: Path) -> None:
    """Downloads the archive unless it is cached, extracts `subset` and verifies its counts."""
    from lgffn_jax.system.download import download_file, get_partial_path

    rar.import_unrar()  # If UnRAR is missing, fail before downloading 4 GB.
    archive = get_cache_directory("downloads") / "GasHisSDB.rar"
    # Concurrent runs on other subsets use the same archive.
    with filelock.FileLock(f"{archive}.lock", mode=0o600):
        partial_path = get_partial_path(archive)
        downloaded_bytes = partial_path.stat().st_size if partial_path.exists() else 0
        remaining_bytes = 0 if archive.exists() else max(0, ARCHIVE_BYTES - downloaded_bytes)
        _check_disk_space(archive.parent, remaining_bytes, subset)
        if not archive.exists():
            url = os.environ.get(MIRROR_ENV_VAR) or DOWNLOAD_URL
            log_message(
                f"No data.path is set, so GasHisSDB (4 GB, CC BY 4.0) is downloaded from {url}"
            )
            log_message(f"to {archive}. Ctrl-C stops it, and the same command resumes it.")
            download_file(url, archive)
    try:
        _extract_subset(archive, subset, output_directory)
    except rar.CorruptArchiveError as error:
        archive.unlink()
        raise UserError(
            f"{error} It has been deleted, and the same command downloads it again."
        ) from None
    if mismatch := _describe_count_mismatch(read_class_directories(output_directory), subset):
        raise UserError(
            f"The download {mismatch}. Delete {archive} to download it again, "
            "or pass it as data.path to use it as it is."
        )


def _check_disk_space(directory: Path, download_bytes: int, subset: int) -> None:
    """Raises `UserError` unless there is space to download, extract and decode `subset`."""
    pixel_count = sum(CLASS_COUNTS_BY_SUBSET[subset].values()) * subset**2
    bytes_by_purpose = {
        "to download": download_bytes,
        "extracted": pixel_count * EXTRACTED_BYTES_PER_PIXEL,
        "decoded": pixel_count * DECODED_BYTES_PER_PIXEL,
    }
    required_bytes = sum(bytes_by_purpose.values())
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        breakdown = ", ".join(
            f"{byte_count / 1e9:.1f} {purpose}" for purpose, byte_count in bytes_by_purpose.items()
        )
        raise UserError(
            f"GasHisSDB needs {required_bytes / 1e9:.1f} GB ({breakdown}), but {directory} has "
            f"{free_bytes / 1e9:.1f} GB free. Free some disk space, or set {CACHE_ENV_VAR} to a "
            "directory on a larger disk."
        )


def _extract_subset(archive: Path, subset: int, output_directory: Path) -> None:
    """Extracts the images of `subset` into class directories in `output_directory`."""

    def resolve_member_path(member: PurePosixPath) -> Path | None:
        """Returns the output path CLASS/NAME of an image of `subset`, or None to skip `member`."""
        # The empty strings pad a path that has fewer than three components.
        *_, subset_name, label, name = ("", "", "", *member.parts)
        is_in_subset = _parse_subset_name(subset_name) == subset and label in CLASSES
        if is_in_subset and is_image_file(name) and not name.startswith("."):
            return Path(label, name)
        return None

    rar.extract_archive(archive, output_directory, resolve_member_path)
    if not list_subdirectories(output_directory):
        raise UserError(
            f"{archive} has no GasHisSDB/{subset}/Normal and Abnormal. Set data.subset; "
            "or, if it isn't GasHisSDB, extract it and pass the directory."
        )
