"""Loads the bag of tile features of each slide in a manifest, embedding slides that have none."""

import collections
import dataclasses
from collections.abc import Mapping

from lgffn_jax.data.bags import BagStore, BagSummary, load_bag_summary
from lgffn_jax.data.discovery import DataSource, PathLike, build_unique_names
from lgffn_jax.data.feature_files import FeatureSpec, is_feature_file
from lgffn_jax.data.manifest import Manifest, add_duplicate_columns
from lgffn_jax.data.parallel_read import build_unreadable_files_error
from lgffn_jax.imaging.decoding import UnreadableImageError, catch_unreadable_images
from lgffn_jax.inference.mil_predictor import MilPredictor
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.inference.slide_features import (
    get_or_compute_slide_features,
    resolve_ink_mode,
    validate_feature_coverage,
)
from lgffn_jax.slides.cohort import load_cohort_manifest
from lgffn_jax.system.console import log_message, track_progress
from lgffn_jax.system.errors import UserError
from lgffn_jax.system.prefetch import map_in_threads

PREFETCH_FILE_COUNT = 3
"""The number of files to read ahead. It ignores the core count, as each is loaded into memory."""
MAX_LISTED_SLIDES = 20
MIXED_FEATURES_MESSAGE = "Features of different encoders or resolutions are never mixed."


def load_precomputed_bags(
    manifest: Manifest, feature_spec: FeatureSpec | None = None
) -> dict[str, BagSummary]:
    """Loads and validates the manifest's feature files, and returns their summaries by path.

    Args:
        manifest: The slides. Rows that are not feature files are skipped.
        feature_spec: The spec that every file must match. If None, the files' most common one.

    Raises:
        UserError: If any file is unreadable or has an incompatible spec.
    """
    paths = list(filter(is_feature_file, manifest.rows["path"]))
    results = []
    if paths:
        pending_results = map_in_threads(
            catch_unreadable_images(load_bag_summary), paths, PREFETCH_FILE_COUNT
        )
        results = list(track_progress(pending_results, "Checking the features", len(paths)))
    errors = [result for result in results if isinstance(result, UnreadableImageError)]
    bags = {
        path: result
        for path, result in zip(paths, results, strict=True)
        if isinstance(result, BagSummary)
    }
    if feature_spec:
        expectation = "the model expects"
    else:
        expectation = "most files have"
        spec_counts = collections.Counter(bag.feature_file.feature_spec for bag in bags.values())
        feature_spec = max(spec_counts, key=spec_counts.__getitem__, default=None)
    if feature_spec:
        for path, bag in bags.items():
            actual_spec = bag.feature_file.feature_spec
            if not actual_spec.is_compatible_with(feature_spec):
                reason = f"{actual_spec}, but {expectation} {feature_spec}."
                errors.append(UnreadableImageError(path, f"{reason} {MIXED_FEATURES_MESSAGE}"))
    if errors:
        raise build_unreadable_files_error(errors, "Regenerate or exclude {}")
    return bags


def load_or_embed_bags(
    manifest: Manifest,
    precomputed_bags: Mapping[str, BagSummary],
    encoder: Predictor | None,
    feature_spec: FeatureSpec,
    ink: str,
) -> tuple[Manifest, BagStore]:
    """Gets a bag for each slide: from `precomputed_bags`, from the cache, or by embedding it.

    `encoder` may be None only if `precomputed_bags` has every slide. `ink` is the ink mode of the
    slides that are embedded.

    Returns:
        The manifest and its bags, in the same order. A slide that is unreadable or has no tissue
        is excluded from the manifest, and named in its notes.

    Raises:
        UserError: If every slide is excluded.
    """
    bags = {}
    exclusion_reasons = {}
    slide_names = build_unique_names(manifest.rows["path"])
    for slide_number, slide in enumerate(manifest.get_image_files(), 1):
        title = f"{slide_number}/{len(manifest.rows)} {slide_names[slide.path]}"
        try:
            bag = precomputed_bags.get(slide.path)
            if bag is None:
                assert encoder
                bag = load_bag_summary(
                    get_or_compute_slide_features(encoder, feature_spec, slide, title, ink)
                )
            validate_feature_coverage(slide.path, bag.feature_file)
            bags[slide.path] = bag
        except UnreadableImageError as error:
            exclusion_reasons[slide_names[slide.path]] = error.reason.rstrip(".")
            log_message(f"{title}: excluded: {error.reason}")
    if not bags:
        heading = (
            f"No slide of {manifest.source} can be used. In training, --mpp is --config.data.mpp, "
            "and a lower data.tile_mpp or data.image_size gives smaller tiles."
        )
        lines = [f"{name}: {reason}" for name, reason in exclusion_reasons.items()]
        raise UserError("\n  ".join([heading, *lines[:MAX_LISTED_SLIDES]]))
    names_by_reason = collections.defaultdict(list)
    for name, reason in exclusion_reasons.items():
        names_by_reason[reason].append(name)
    notes = (
        f"Excluded, with no slide-level prediction: {', '.join(names)}: {reason}."
        for reason, names in names_by_reason.items()
    )
    manifest = manifest.with_rows(manifest.rows[manifest.rows["path"].isin(list(bags))])
    manifest = dataclasses.replace(manifest, notes=(*manifest.notes, *notes))
    return manifest, BagStore([bags[path] for path in manifest.rows["path"]])


def load_slide_manifest(
    model: Predictor,
    data: DataSource,
    split: str,
    label_column: str | None,
    slides_in: PathLike | None,
    group_pattern: str | None,
    mpp: float | None,
) -> Manifest:
    """Loads labeled slides for a multiple-instance learning (MIL) model, embedding them if needed.

    Returns:
        The slides of `split`, or all of them if `data` has no splits, with the columns `pixel_hash`
        and `copy_set` (the duplicate group).
    """
    assert isinstance(model, MilPredictor)
    training_label_column = model.metadata.training["data"].get("label_column") or "label"
    label_columns = [label_column] if label_column else [training_label_column, "label"]
    manifest = load_cohort_manifest(data, label_columns, slides_in, group_pattern, mpp)
    if manifest.has_splits:
        is_in_split = manifest.rows["split"] == split
        if not is_in_split.any():
            return manifest  # The caller rejects it, like any other data without that split.
        manifest = manifest.with_rows(manifest.rows[is_in_split])
    precomputed_bags = load_precomputed_bags(manifest, model.feature_spec)
    encoder = model.encoder if len(precomputed_bags) < len(manifest.rows) else None
    manifest, bags = load_or_embed_bags(
        manifest, precomputed_bags, encoder, model.feature_spec, resolve_ink_mode(model.metadata)
    )
    rows = manifest.rows.assign(pixel_hash=bags.hashes)
    return manifest.with_rows(add_duplicate_columns(rows, bags.duplicate_groups))
