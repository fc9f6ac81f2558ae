"""Implements `lgffn review`, which ranks likely label errors and plots a t-SNE map."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lgffn_jax.artifacts.run_directory import SPLIT_FILENAME, TEST_DIRECTORY_NAME
from lgffn_jax.data.classes import encode_labels
from lgffn_jax.data.discovery import PathLike
from lgffn_jax.data.manifest import rows_to_image_files
from lgffn_jax.data.parallel_read import read_files_or_raise
from lgffn_jax.imaging.color_histogram import compute_color_histogram
from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.metrics.clusters import compute_cluster_ids, factorize_names
from lgffn_jax.metrics.label_noise import (
    ClassScores,
    compute_label_margins,
    fit_blend_weight,
    predict_leave_group_out,
)
from lgffn_jax.metrics.tsne import compute_neighbor_purity, compute_tsne
from lgffn_jax.reports.columns import get_prediction_columns
from lgffn_jax.reports.evaluation_report import METRICS_FILENAME
from lgffn_jax.reports.formatting import get_item_name
from lgffn_jax.reports.review_report import (
    REVIEW_FILENAMES,
    ReviewReport,
    ReviewResult,
    TsneMap,
    write_review_report,
)
from lgffn_jax.system.console import show_progress_bar, track_progress
from lgffn_jax.system.errors import UserError, format_truncated_list
from lgffn_jax.system.tables import read_csv
from lgffn_jax.workflows.evaluation_result import (
    OPTIONAL_TEXT_COLUMNS,
    EvaluationResult,
    load_evaluation_result,
)
from lgffn_jax.workflows.inputs import open_output_directory
from lgffn_jax.workflows.output_guard import guard_outputs

MIN_MAP_POINTS = 10
MAX_MAP_POINTS = 20_000
MAX_IMAGES_PER_BLOCK = 5000
"""The color model is fitted on random blocks of at most this size, since its cost is cubic."""
MAX_RUN_DEPTH = 3
"""The depth of the deepest run directory in a study: MODEL/seedN/foldK."""


def review(
    study: PathLike,
    out: PathLike | None = None,
    *,
    site_pattern: str | None = None,
    points: int = 2000,
    batch_size: int | None = None,
) -> ReviewResult:
    """Ranks the labels of a cross-validation by how strongly held-out predictions contradict them.

    It also plots a t-SNE map of the images' embeddings, colored by group.

    Args:
        study: The workdir of a cross-validation, or one model's or seed's directory in it.
        out: The output directory. If it is None, no file is kept.
        site_pattern: A regular expression that extracts the site from each group name or path. The
            map is then colored by site.
        points: The number of images to sample for the map, from 10 to 20,000, or 0 for no map.
        batch_size: The number of images per batch on each device.

    Returns:
        A result with the DataFrames `labels` (the most likely error first) and `map` (None if
        there is no map). A notebook displays it as the report.

    Raises:
        UserError: If `study` has no finished run or its runs differ in their data, `points` or
            `site_pattern` is invalid, or `out` can't be written safely.
    """
    if points and not MIN_MAP_POINTS <= points <= MAX_MAP_POINTS:
        raise UserError(
            f"--points must be from {MIN_MAP_POINTS} to {MAX_MAP_POINTS}, or 0 for no map, "
            f"not {points}."
        )
    run_directories = _find_finished_runs(Path(study).expanduser())
    dataset_rows = _load_dataset_rows(run_directories)
    results = [load_evaluation_result(directory) for directory in run_directories]
    classes = results[0].metrics["classes"]
    item_name = get_item_name(results[0].metrics)
    with (
        open_output_directory(out) as output_directory,
        guard_outputs("review", output_directory, REVIEW_FILENAMES) as output_guard,
    ):
        rows = _average_held_out_predictions(results)
        notes = []
        unscored_count = len(dataset_rows) - len(rows)
        if unscored_count:
            notes.append(
                f"{unscored_count:,} of the {len(dataset_rows):,} {item_name}s have no held-out "
                "prediction, and aren't listed. A finished `lgffn study --folds 5` has one for "
                "each."
            )
        has_images = item_name == "image"
        if has_images:
            missing_count = sum(not os.path.exists(path) for path in rows["path"])
            if missing_count:
                has_images = False
                notes.append(
                    f"{missing_count:,} images no longer exist at their recorded paths, so no "
                    "image is shown, and the ranking uses the predictions alone."
                )
        ranked_rows, color_weight = _rank_labels(rows, classes, has_images)
        map_rows = ranked_rows.join(dataset_rows.set_index("path")["mpp"], on="path")
        if site_pattern:
            map_rows = map_rows.assign(group=_extract_sites(map_rows, site_pattern))
        tsne_map = None
        if has_images:
            tsne_map = _compute_tsne_map(run_directories[0], map_rows, points, batch_size)
        ranked_rows = ranked_rows.drop(
            columns=[name for name in OPTIONAL_TEXT_COLUMNS if not any(ranked_rows[name])]
        )
        has_groups = "group" in ranked_rows
        report = ReviewReport(
            labels=ranked_rows,
            disputed_labels=ranked_rows[ranked_rows["doubt"] > 0],
            disputes_by_class=_count_disputes(ranked_rows, "label"),
            disputes_by_group=_count_disputes(ranked_rows, "group") if has_groups else None,
            color_vote_weight=color_weight,
            tsne_map=tsne_map,
            classes=classes,
            item_name=item_name,
            notes=notes,
        )
        for filename in REVIEW_FILENAMES:
            output_guard.remove_output(output_directory / filename)
        return write_review_report(report, output_directory)


def _count_disputes(ranked_rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Counts all and disputed labels by `column`, the highest disputed fraction first."""
    is_disputed = ranked_rows["doubt"] > 0
    counts = is_disputed.groupby(ranked_rows[column]).agg(["size", "sum", "mean"])
    return counts.sort_values(["mean", "size"], ascending=False, kind="stable")


def _find_finished_runs(study_directory: Path) -> list[Path]:
    """Returns the sorted run directories with test results, down to `MAX_RUN_DEPTH` levels."""
    split_paths = (
        path
        for depth in range(MAX_RUN_DEPTH + 1)
        for path in study_directory.glob("*/" * depth + SPLIT_FILENAME)
    )
    run_directories = sorted(
        path.parent
        for path in split_paths
        if (path.parent / TEST_DIRECTORY_NAME / METRICS_FILENAME).is_file()
    )
    if not run_directories:
        raise UserError(
            f"{study_directory} has no finished run. Pass the --workdir of a cross-validation, "
            "such as "
            "`lgffn study --config probe --config.data.path=DATA --folds 5 --workdir runs/folds`."
        )
    return run_directories


def _load_dataset_rows(run_directories: Sequence[Path]) -> pd.DataFrame:
    """Reads the first run's split.csv, and checks that every run has the same paths and labels."""
    rows = read_csv(run_directories[0] / SPLIT_FILENAME)
    compared_columns = ["path", "label"]
    for directory in run_directories[1:]:
        run_rows = read_csv(directory / SPLIT_FILENAME)
        if not run_rows[compared_columns].equals(rows[compared_columns]):
            raise UserError(
                f"{run_directories[0]} and {directory} differ in their files or labels. Pass the "
                "directory of one study, or of one model or seed in it."
            )
    return rows.assign(mpp=pd.to_numeric(rows.get("mpp", np.nan)))


def _average_held_out_predictions(results: Sequence[EvaluationResult]) -> pd.DataFrame:
    """Returns one row per image, with its probabilities averaged over the models and seeds."""
    # Each result numbers its own duplicate groups, so prefix them with the result's index.
    all_rows = pd.concat(
        result.prediction_rows.assign(
            copy_set=[
                f"{index}/{name}" if name else "" for name in result.prediction_rows["copy_set"]
            ]
        )
        for index, result in enumerate(results)
    )
    _, *probability_columns = get_prediction_columns(results[0].metrics["classes"])
    image_ids, _ = pd.factorize(all_rows["path"])
    mean_probabilities = all_rows[probability_columns].groupby(image_ids).mean()
    rows = all_rows.drop_duplicates("path", ignore_index=True)
    return rows[["path", "label"]].join(mean_probabilities).join(rows[["group", "copy_set"]])


def _rank_labels(
    rows: pd.DataFrame, classes: Sequence[str], has_images: bool
) -> tuple[pd.DataFrame, float | None]:
    """Sorts `rows` by `doubt`, the margin of the best-scoring other class over the label.

    If `has_images`, the scores blend the held-out probabilities with those of a color model.

    Returns:
        The rows of labels.csv, and the color model's weight in the blend (None without images).
    """
    labels = encode_labels(rows["label"], classes)
    _, *probability_columns = get_prediction_columns(classes)
    scores = rows[probability_columns].to_numpy()
    color_weight = None
    if has_images:
        one_hot_labels = np.eye(len(classes))[labels]
        color_scores = _predict_from_color(rows, one_hot_labels)
        color_weight = fit_blend_weight(scores, color_scores, one_hot_labels)
        scores = scores + color_weight * (color_scores - scores)
    margins, alternative_indices = compute_label_margins(scores, labels)
    table = rows.assign(alternative=np.array(classes, object)[alternative_indices], doubt=margins)
    table = table.sort_values("doubt", ascending=False, kind="stable", ignore_index=True)
    # Renumber the duplicate groups in rank order. An image without a duplicate gets the ID -1.
    duplicate_ids, _ = pd.factorize(table["copy_set"].where(table["copy_set"] != ""))
    table = table.assign(
        rank=table.index + 1, copy_set=np.where(duplicate_ids < 0, "", duplicate_ids + 1)
    )
    columns = ["rank", "path", "label", "alternative", "doubt"]
    columns += [*probability_columns, "group", "copy_set"]
    return table[columns], color_weight


def _predict_from_color(rows: pd.DataFrame, one_hot_labels: ClassScores) -> ClassScores:
    """Predicts each image's class scores from its color histogram, leaving out its cluster.

    The networks learn to ignore color, so this model makes different errors from theirs.
    """
    cluster_ids = compute_cluster_ids(list(rows["group"]), factorize_names(list(rows["copy_set"])))
    scores = one_hot_labels.copy()
    shuffled_indices = np.random.default_rng(0).permutation(len(rows))
    paths = rows["path"].to_numpy()[shuffled_indices].tolist()
    histograms = read_files_or_raise(
        lambda path: compute_color_histogram(decode_image(path)), paths, "Comparing colors"
    )
    block_count = math.ceil(len(rows) / MAX_IMAGES_PER_BLOCK)
    for block_indices in np.array_split(shuffled_indices, block_count):
        features = np.array(list(itertools.islice(histograms, len(block_indices))))
        is_nonempty_bin = features.any(0)
        scores[block_indices] = predict_leave_group_out(
            features[:, is_nonempty_bin], one_hot_labels[block_indices], cluster_ids[block_indices]
        )
    next(histograms, None)  # Exhaust the generator, which closes its progress bar.
    return scores


def _extract_sites(rows: pd.DataFrame, site_pattern: str) -> list[str]:
    """Returns each row's site: the match of `site_pattern` in its group, or else in its path.

    If the pattern has capture groups, the site is the first one.
    """
    try:
        regex = re.compile(site_pattern)
    except re.error as error:
        raise UserError(
            f"--site-pattern {site_pattern} is not a valid regular expression: {error}."
        ) from None
    capture_index = 1 if regex.groups else 0
    sites = []
    unmatched_paths = []
    for group, path in zip(rows["group"], rows["path"], strict=True):
        match = regex.search(group) or regex.search(path)
        if match and match[capture_index]:
            sites.append(match[capture_index])
        else:
            unmatched_paths.append(path)
    if unmatched_paths:
        raise UserError(
            f"--site-pattern {site_pattern} finds no site for "
            f"{format_truncated_list(unmatched_paths, 3)}."
        )
    return sites


def _compute_tsne_map(
    run_directory: Path, rows: pd.DataFrame, max_points: int, batch_size: int | None
) -> TsneMap | None:
    """Computes the t-SNE map of a random sample of at most `max_points` of `rows`.

    The model in `run_directory` embeds every image, since each fold has its own embedding space.

    Returns:
        The map, or None if the sample is smaller than `MIN_MAP_POINTS` or its embeddings are equal.
    """
    rows = rows.assign(copy_set=factorize_names(list(rows["copy_set"]))).sort_values("path")
    # Duplicates would be each other's nearest neighbors, which would look like a group effect.
    rows = rows.sample(frac=1, random_state=0).drop_duplicates("copy_set")[:max_points]
    if len(rows) < MIN_MAP_POINTS:
        return None
    predictions = Predictor(run_directory, "auto", batch_size).iter_predictions(
        rows_to_image_files(rows), resize_any=True
    )
    embeddings = np.array(
        [
            prediction.embeddings
            for prediction in track_progress(predictions, "Embedding", len(rows))
        ]
    )
    if not np.ptp(embeddings, axis=0).any():
        return None
    with show_progress_bar("Computing t-SNE", None):
        x, y = compute_tsne(embeddings).T
    labels = rows["label"].to_numpy()
    groups = rows["group"].to_numpy()
    points = rows[["path", "label", "group", "rank"]].assign(x=x, y=y).reset_index(drop=True)
    return TsneMap(
        points,
        compute_neighbor_purity(embeddings, labels, groups) if len(set(groups)) > 1 else None,
    )
