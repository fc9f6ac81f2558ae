"""Extracts selected members of a RAR archive, a format that TFDS can't read."""

import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from types import ModuleType

from lgffn_jax.system.console import show_progress_bar
from lgffn_jax.system.errors import UserError

MAX_EXTRACTED_BYTES = 32 << 30
MAX_MEMBER_BYTES = 64 << 20

MemberPathResolver = Callable[[PurePosixPath], Path | None]
"""A function from a member's name to its relative output path, or to None to skip it."""


class CorruptArchiveError(UserError):
    """An archive that is corrupt, encrypted or not in RAR format."""


def import_unrar() -> ModuleType:
    """Imports the UnRAR bindings, or raises a `UserError` that says how to install them."""
    try:
        from unrar.cffi import unrarlib
    except ImportError:
        raise UserError(
            'Reading a RAR archive needs the rar extra: pip install ".[rar]" in the checkout. '
            "Or extract it yourself and pass the directory as data.path."
        ) from None
    return unrarlib


def extract_archive(
    archive: Path, output_directory: Path, resolve_path: MemberPathResolver
) -> None:
    """Extracts the members that `resolve_path` selects into `output_directory`, as regular files.

    Raises:
        CorruptArchiveError: If UnRAR can't read the archive.
        UserError: If it exceeds a size limit, or a member's path points outside it.
    """
    unrarlib = import_unrar()
    stop_event = threading.Event()
    # On the main thread, a signal would raise inside UnRAR's callback, which discards the exception
    # and the bytes. Ctrl-C would then be ignored, and leave an empty file.
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(
                _write_members, unrarlib, archive, output_directory, resolve_path, stop_event
            ).result()
        except unrarlib.BadRarFile as error:
            raise CorruptArchiveError(
                f"{archive} is corrupt, encrypted or not a RAR archive (UnRAR code {error.code})."
            ) from None
        finally:
            stop_event.set()


def _write_members(
    unrarlib: ModuleType,
    archive: Path,
    output_directory: Path,
    resolve_path: MemberPathResolver,
    stop_event: threading.Event,
) -> None:
    """Validates all headers, and then writes the selected members until `stop_event` is set."""
    with show_progress_bar("Listing the archive", None):
        relative_paths = [
            resolve_path(name) for name in _iter_member_names(unrarlib, archive, stop_event)
        ]
    for directory in {relative_path.parent for relative_path in relative_paths if relative_path}:
        (output_directory / directory).mkdir(parents=True, exist_ok=True)
    # Read sequentially: random access would decompress a solid archive from the start each time.
    with (
        unrarlib.RarArchive.open_for_processing(archive) as stream,
        show_progress_bar("Extracting", len(relative_paths) - relative_paths.count(None)) as bar,
    ):
        members = zip(stream.iterate_headers(), relative_paths, strict=False)
        for member_number, (member, relative_path) in enumerate(members, 1):
            if stop_event.is_set():
                return
            if relative_path:
                content = io.BytesIO()
                member.test(content.write)  # Also verifies the member's checksum.
                (output_directory / relative_path).write_bytes(content.getvalue())
                bar.advance()
            elif member_number == len(relative_paths):
                member.test()  # The last member of a truncated archive is corrupt.
            else:
                member.skip()


def _parse_member_name(stored_name: str) -> PurePosixPath:
    """Parses a member's name, which may have Windows path separators."""
    return PurePosixPath(stored_name.replace("\\", "/"))


def _iter_member_names(
    unrarlib: ModuleType, archive: Path, stop_event: threading.Event
) -> Iterator[PurePosixPath]:
    """Yields each member's name, after validating its path and size from the header alone."""
    total_bytes = 0
    with unrarlib.RarArchive.open_for_metadata(archive) as stream:
        for member in stream.iterate_headers():
            if stop_event.is_set():
                return
            name = _parse_member_name(member.FileNameW)
            size = member.UnpSizeHigh << 32 | member.UnpSize
            total_bytes += size
            if name.is_absolute() or ".." in name.parts:
                raise UserError(f"{archive} is unsafe: its member {name} points outside it.")
            if total_bytes > MAX_EXTRACTED_BYTES or size > MAX_MEMBER_BYTES:
                raise UserError(
                    f"{archive} is over the limit of {MAX_EXTRACTED_BYTES >> 30} GB unpacked, "
                    f"or {MAX_MEMBER_BYTES >> 20} MB for one file."
                )
            member.skip()
            yield name
