"""Embeds a slide's tissue tiles into an .h5 feature file, once even if several processes ask.

It also caches such files for training and scoring that are given raw slides, and records each
encoder's directory on this machine, since a feature file stores only the encoder's digest.
"""

import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from lgffn_jax.artifacts.metadata import METADATA_FILENAME, ModelMetadata
from lgffn_jax.data.feature_files import (
    DEFAULT_LAYOUT,
    RECORD_ATTRIBUTE,
    FeatureFile,
    FeatureSpec,
    open_feature_file,
    open_feature_writer,
)
from lgffn_jax.imaging.decoding import UnreadableImageError
from lgffn_jax.imaging.mpp import ImageFile, is_plausible_mpp, validate_mpp
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.tile_scores import (
    adapt_stains_to_slide,
    build_tissue_summary_row,
    score_tiles,
)
from lgffn_jax.slides.job_state import (
    DEFAULT_INK_MODE,
    FIRST_TILING_VERSION,
    STATUS_NO_TISSUE,
    TILING_VERSION,
    SlideSummaryRow,
    compute_input_fingerprint,
    is_tiling_outdated,
    validate_same_slide,
)
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, tile_slide, validate_ink_mode
from lgffn_jax.system.atomic_io import remove_stale_temp_files, write_bytes
from lgffn_jax.system.cache import get_cache_directory, get_file_signature
from lgffn_jax.system.console import log_message, show_progress_bar
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.serialization import compute_digest

DEFAULT_TILE_MPP = 0.5
"""The µm per pixel of 20x magnification, at which most pathology encoders were trained."""
STATE_DIRECTORY_NAME = ".lgffn-embed"
"""The directory, next to the feature files, for lock files and for the empty feature files of
slides without tissue. Other tools would fail on an empty feature file."""
MAX_CORRUPT_TILE_FRACTION = 0.05
"""The largest fraction of corrupt tiles with which a slide still gets a slide-level prediction."""
MPP_RELATIVE_TOLERANCE = 0.01

_VERIFIED_SIGNATURES: dict[Path, object] = {}
"""The file signatures of each cached feature file and its slide when they were last verified, so
that cross-validation folds and scoring don't verify them again."""


class SlideLockedError(Exception):
    """The error for a slide that another process is embedding."""


def build_feature_spec(
    encoder: Predictor, encoder_name: str, encoder_id: str, tile_mpp: float | None
) -> FeatureSpec:
    """Builds the `FeatureSpec` for embedding tiles with `encoder`.

    The tile scale is `tile_mpp` if set, else the encoder's training scale, else `DEFAULT_TILE_MPP`.
    """
    validate_mpp("--tile-mpp", tile_mpp)
    tile_pixels = encoder.metadata.patch_size[0]
    if tile_mpp:
        tile_microns = tile_mpp * tile_pixels
    else:
        tile_microns = encoder.metadata.patch_microns or DEFAULT_TILE_MPP * tile_pixels
    return FeatureSpec(
        feature_dim=encoder.embedding_width,
        encoder=encoder_name,
        encoder_id=encoder_id,
        tile_microns=tile_microns,
        tile_pixels=tile_pixels,
    )


def resolve_ink_mode(metadata: ModelMetadata, ink: str | None = None) -> str:
    """Returns `ink` or, if it is None, the `data.ink` of the model with `metadata`."""
    if ink is None:
        ink = metadata.training.get("data", {}).get("ink", DEFAULT_INK_MODE)
    validate_ink_mode(ink)
    return ink


def embed_slide(
    encoder: Predictor,
    feature_spec: FeatureSpec,
    slide: SlideFile,
    path: Path,
    title: str,
    mpp: float | None = None,
    wait: bool = True,
    ink: str = DEFAULT_INK_MODE,
    layout: str = DEFAULT_LAYOUT,
) -> SlideSummaryRow:
    """Writes the tile features of `slide` to `path`, unless that file is up to date.

    Args:
        encoder: The model that embeds the tiles.
        feature_spec: The encoder ID and tile scale of the features.
        slide: The slide to embed.
        path: The .h5 file to write. A slide without tissue leaves no file there.
        title: The prefix of log messages and progress bars.
        mpp: The slide's µm per pixel. It overrides `slide.mpp` and the file's metadata.
        wait: Whether to block while another process is embedding the slide.
        ink: The ink mode, "remove" or "keep".
        layout: The layout of a new file, "trident" or "stamp".

    Returns:
        The slide's row of slides.csv.

    Raises:
        SlideLockedError: If another process holds the lock and `wait` is false.
    """
    state_directory = path.parent / STATE_DIRECTORY_NAME
    empty_path = state_directory / f"{path.name}.empty"
    slide = dataclasses.replace(slide, mpp=mpp or slide.mpp)
    # The operating system releases the lock if its process dies, so it is never stale.
    lock = filelock.FileLock(state_directory / f"{path.name}.lock")
    try:
        with show_progress_bar(f"{title}: waiting for another process", None):
            lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise SlideLockedError from None
    try:
        for previous_path in (path, empty_path):
            # This process holds the lock, so no other is writing a temporary file.
            remove_stale_temp_files(previous_path, min_age_seconds=0)
            if not previous_path.exists() or not previous_path.stat().st_size:
                continue
            if row := _read_finished_row(previous_path, feature_spec, slide, ink):
                log_message(f"{title}: finished already.")
                return row
            if previous_path == path:
                log_message(f"{title}: the slide or its tiling has changed since it was embedded.")
        return _write_slide_features(
            encoder,
            feature_spec,
            slide,
            path=path,
            empty_path=empty_path,
            title=title,
            mpp=mpp,
            ink=ink,
            layout=layout,
        )
    finally:
        lock.release()


def read_summary_row(file: FeatureFile) -> SlideSummaryRow | None:
    """Returns the slides.csv row stored in `file`, or None if another tool wrote the file."""
    return (
        json.loads(file.attributes[RECORD_ATTRIBUTE])["row"]
        if RECORD_ATTRIBUTE in file.attributes
        else None
    )


def validate_corrupt_tile_fraction(row: SlideSummaryRow) -> None:
    """Raises `UserError` if too many tiles are corrupt, since they might contain the tumor."""
    corrupt_count = row.get("damaged_tiles", 0)
    total_count = corrupt_count + row["tiles"]
    if corrupt_count > MAX_CORRUPT_TILE_FRACTION * total_count:
        raise UserError(
            f"{corrupt_count:,} of {total_count:,} tiles are corrupt, too many for a slide-level "
            f"prediction (the limit is {MAX_CORRUPT_TILE_FRACTION:.0%})"
        )


def describe_feature_mismatch(
    file: FeatureFile, feature_spec: FeatureSpec, mpp: float | None = None
) -> str | None:
    """Describes how `file` differs from `feature_spec` or the slide's `mpp`, or returns None."""
    if (
        not file.feature_spec.is_compatible_with(feature_spec)
        or RECORD_ATTRIBUTE not in file.attributes
    ):
        return f"{file.path} contains {file.feature_spec}, not {feature_spec}"
    actual_mpp = file.attributes["mpp"]
    expected_mpp = mpp or json.loads(file.attributes[RECORD_ATTRIBUTE])["stated_mpp"] or actual_mpp
    if not math.isclose(actual_mpp, expected_mpp, rel_tol=MPP_RELATIVE_TOLERANCE):
        return (
            f"{file.path} was computed for a slide of {actual_mpp:.3g} µm per pixel, "
            f"not {expected_mpp:.3g}"
        )
    return None


def _read_finished_row(
    path: Path, feature_spec: FeatureSpec, slide: SlideFile, ink: str
) -> SlideSummaryRow | None:
    """Returns the summary row in the feature file at `path`, or None if it must be recomputed.

    Raises:
        UserError: If the file is unreadable, or has features of another spec, scale or slide.
    """
    try:
        file = open_feature_file(path)
    except UnreadableImageError as error:
        raise UserError(f"{error}. Delete that file to recompute it") from None
    if mismatch := describe_feature_mismatch(file, feature_spec, slide.mpp):
        if not file.tile_count:
            return None  # Overwriting an empty file loses nothing.
        raise UserError(f"{mismatch}. Choose another --out, or delete that file")
    record = json.loads(file.attributes[RECORD_ATTRIBUTE])
    if file.tile_count:
        validate_same_slide(file.path, Path(record["row"]["path"]), slide.path)
    is_slide_unchanged = record["slide"] == _compute_slide_fingerprint(slide)
    return record["row"] if is_slide_unchanged and _has_same_tiling(file, ink) else None


def _has_same_tiling(file: FeatureFile, ink: str) -> bool:
    """Returns whether tiling the slide again with the mode `ink` gives the tiles in `file`."""
    record = json.loads(file.attributes[RECORD_ATTRIBUTE])
    is_outdated = is_tiling_outdated(
        record.get("tiling_version", FIRST_TILING_VERSION), record["row"]
    )
    return record.get("ink", DEFAULT_INK_MODE) == ink and not is_outdated


def _compute_slide_fingerprint(slide: SlideFile) -> str:
    """Computes the fingerprint of the slide's file alone, ignoring the other fields of `slide`."""
    return compute_input_fingerprint(SlideFile(slide.path))


def _write_slide_features(
    encoder: Predictor,
    feature_spec: FeatureSpec,
    slide: SlideFile,
    path: Path,
    empty_path: Path,
    title: str,
    mpp: float | None,
    ink: str,
    layout: str,
) -> SlideSummaryRow:
    """Tiles and embeds `slide` into `path`, or `empty_path` if it has no tissue.

    It deletes the other of the two files, and returns the slide's row of slides.csv.
    """
    assert feature_spec.tile_microns and feature_spec.tile_pixels
    start_time = time.perf_counter()
    fingerprint = _compute_slide_fingerprint(slide)
    with show_progress_bar(f"{title}: detecting tissue", None):
        tiled_slide = tile_slide(
            slide, SlideSettings(feature_spec.tile_microns, mpp, ink=ink), feature_spec.tile_pixels
        )
    encoder, tiled_slide = adapt_stains_to_slide(encoder, tiled_slide)
    output_path, stale_path = (path, empty_path) if len(tiled_slide.tiles) else (empty_path, path)
    with open_feature_writer(output_path, feature_spec, layout) as writer:
        scores = score_tiles(
            encoder, tiled_slide.reader, tiled_slide.tiles, title, on_embedding=writer.append
        )
        if len(scores.corrupt_tiles) and not len(scores.tiles):
            raise UnreadableImageError(slide.path, "none of its tiles could be read")
        seconds = round(time.perf_counter() - start_time, 2)
        tiles = scores.tiles
        row = {
            **build_tissue_summary_row(tiled_slide, scores),
            "seconds": seconds,
            "path": str(slide.path),
        }
        metadata_mpp = next(filter(is_plausible_mpp, tiled_slide.reader.metadata_mpp), None)
        record = {
            "slide": fingerprint,
            "stated_mpp": metadata_mpp,
            "ink": ink,
            "tiling_version": TILING_VERSION,
            "row": row,
        }
        writer.write_coords(
            tiles.boxes[:, :2],
            round(tiles.tile_size * tiles.downsample),
            mpp=tiled_slide.mpp,
            level0_width=tiled_slide.reader.size[0],
            level0_height=tiled_slide.reader.size[1],
            bounds=list(tiled_slide.reader.bounds),
            precision=encoder.inference_plan.engine.precision,
            **{RECORD_ATTRIBUTE: json.dumps(record)},
        )
        stale_path.unlink(missing_ok=True)
    summary = f"{len(tiles):,} tiles in {seconds:.1f} s." if len(tiles) else "no tissue was found."
    log_message(f"{title}: {summary} {row['message']}".strip())
    return row


def _get_feature_cache_path(feature_spec: FeatureSpec, slide: ImageFile, ink: str) -> Path:
    """Returns the cache path of the .h5 file for this encoder, tile scale, slide and ink mode."""
    key = (
        feature_spec.encoder_id,
        f"{feature_spec.tile_microns:.6g}",
        feature_spec.tile_pixels,
        slide,
        # The default is omitted, so that the keys of existing caches stay valid.
        *([] if ink == DEFAULT_INK_MODE else [ink]),
    )
    return get_cache_directory("slides") / f"{compute_digest(key)}.h5"


def link_features_into_cache(
    feature_spec: FeatureSpec, slide: ImageFile, path: Path, ink: str
) -> None:
    """Symlinks the file that `embed` wrote at `path` into the cache, to avoid recomputing it."""
    # Another process may create the link first, or the file system may not support symlinks.
    with contextlib.suppress(OSError):
        link_path = _get_feature_cache_path(feature_spec, slide, ink)
        if not link_path.exists():
            link_path.unlink(missing_ok=True)
            link_path.symlink_to(path)


def get_or_compute_slide_features(
    encoder: Predictor,
    feature_spec: FeatureSpec,
    slide: ImageFile,
    title: str,
    ink: str,
) -> Path:
    """Returns the path of the slide's cached .h5 file, embedding the slide first if necessary.

    Args:
        encoder: The model that embeds the tiles.
        feature_spec: The encoder ID and tile scale of the features.
        slide: The slide to embed.
        title: The prefix of log messages and progress bars.
        ink: The ink mode, "remove" or "keep".

    Raises:
        UnreadableImageError: If the slide has no tissue or can't be read.
    """
    path = _get_feature_cache_path(feature_spec, slide, ink)
    if path.exists() and _VERIFIED_SIGNATURES.get(path) == (
        get_file_signature(path),
        get_file_signature(slide.path),
    ):
        return path
    if path.is_symlink() and not _is_feature_link_valid(path, feature_spec, slide, ink):
        path.unlink(missing_ok=True)
    slide_file = SlideFile(Path(slide.path), Path(slide.path).name, mpp=slide.mpp)
    _ = encoder.inference_plan  # Load the engine now, so its errors aren't attributed to the slide.
    with _translate_slide_errors(slide.path):
        row = embed_slide(
            encoder, feature_spec, slide_file, path, title=title, mpp=slide.mpp, ink=ink
        )
        if row["status"] == STATUS_NO_TISSUE:
            raise UserError("no tissue was found")
    _VERIFIED_SIGNATURES[path] = get_file_signature(path), get_file_signature(slide.path)
    return path


def validate_feature_coverage(slide_path: str, file: FeatureFile) -> None:
    """Raises `UnreadableImageError` if `file` lacks too many tiles for a slide-level prediction."""
    if row := read_summary_row(file):
        with _translate_slide_errors(slide_path):
            validate_corrupt_tile_fraction(row)


def _is_feature_link_valid(
    link_path: Path, feature_spec: FeatureSpec, slide: ImageFile, ink: str
) -> bool:
    """Returns whether a symlink in the cache still points to these features of `slide`.

    The user may have deleted or replaced its target since it was linked.
    """
    try:
        file = open_feature_file(link_path)
        row = read_summary_row(file)
    except UnreadableImageError:
        return False
    if not row or row["path"] != slide.path or not _has_same_tiling(file, ink):
        return False
    return not describe_feature_mismatch(file, feature_spec, slide.mpp)


@contextlib.contextmanager
def _translate_slide_errors(slide_path: str) -> Iterator[None]:
    """Re-raises user errors and file access errors as `UnreadableImageError` for `slide_path`."""
    try:
        yield
    except (UserError, FileNotFoundError, PermissionError) as error:
        raise UnreadableImageError(slide_path, str(error).removeprefix(f"{slide_path}: ")) from None


def register_encoder_directory(encoder_id: str, directory: Path) -> None:
    """Records in the cache that the encoder with `encoder_id` is in `directory`."""
    write_bytes(_get_encoder_pointer_path(encoder_id), os.fsencode(directory))


def find_encoder_directory(encoder_id: str) -> Path | None:
    """Returns the model directory that was registered for `encoder_id`, if it still exists.

    The model there may have been retrained since, so the caller must still check its ID.
    """
    pointer_path = _get_encoder_pointer_path(encoder_id)
    if not pointer_path.exists():
        return None
    directory = Path(os.fsdecode(pointer_path.read_bytes()))
    return directory if (directory / METADATA_FILENAME).is_file() else None


def _get_encoder_pointer_path(encoder_id: str) -> Path:
    """Returns the path of the cache file that stores the directory of `encoder_id`."""
    return get_cache_directory("slides") / f"{compute_digest([encoder_id])}.encoder"
