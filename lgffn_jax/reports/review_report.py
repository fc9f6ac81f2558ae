"""Writes and prints the results of `lgffn review`: suspected label errors and a t-SNE map."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.metrics.tsne import NEIGHBOR_COUNT, NeighborPurity
from lgffn_jax.reports.evaluation_report import FIGURES_DIRECTORY_NAME
from lgffn_jax.reports.html import (
    encode_data_uri,
    encode_thumbnail_uri,
    wrap_in_iframe,
    write_html_page,
)
from lgffn_jax.reports.plotting import (
    MAX_CLASS_COLORS,
    escape_plot_text,
    get_class_colors,
    list_figure_files,
    save_figures,
)
from lgffn_jax.system.console import log_message, print_table
from lgffn_jax.system.tables import DisplayTable, write_csv

LABELS_FILENAME = "labels.csv"
MAP_FILENAME = "map.csv"
REVIEW_REPORT_FILENAME = "review.html"
REVIEW_FILENAMES = (
    LABELS_FILENAME,
    MAP_FILENAME,
    REVIEW_REPORT_FILENAME,
    *list_figure_files(FIGURES_DIRECTORY_NAME, ("map_by_class", "map_by_group")),
)
MAX_DISPLAYED_ROWS = 48
MAX_CONSOLE_ROWS = 10
MAX_EXAMPLES_PER_CLASS = 13
MAX_DISPLAYED_CLASSES = 20
MAX_COLORBAR_TICKS = 12


class TsneMap(NamedTuple):
    """The t-SNE projection of a sample of the images."""

    points: pd.DataFrame
    """The rows of map.csv."""
    neighbor_purity: NeighborPurity | None


@dataclasses.dataclass(frozen=True)
class ReviewReport:
    """The computed contents of a label review's output files."""

    labels: pd.DataFrame
    """The rows of labels.csv."""
    disputed_labels: pd.DataFrame
    """The rows of `labels` for which another class scores higher than the label."""
    disputes_by_class: pd.DataFrame
    """The label count, disputed count and disputed fraction by class, highest fraction first."""
    disputes_by_group: pd.DataFrame | None
    """The same by group, or None if the data has no groups."""
    color_vote_weight: float | None
    """The weight of the color histogram votes in the scores, or None if there are no images."""
    tsne_map: TsneMap | None
    classes: Sequence[str]
    item_name: str
    notes: Sequence[str]


@dataclasses.dataclass(frozen=True, repr=False)
class ReviewResult:
    """The result of `review`, which a notebook displays as the HTML report."""

    labels: pd.DataFrame
    """The rows of labels.csv, with the most likely label error first."""
    map: pd.DataFrame | None
    """The rows of map.csv, or None if there is no t-SNE map."""
    findings: list[str]
    """The sentences that summarize the review."""
    report_html: str

    def _repr_html_(self) -> str:
        return wrap_in_iframe(self.report_html)


def write_review_report(report: ReviewReport, output_directory: Path) -> ReviewResult:
    """Writes labels.csv, review.html and any t-SNE map, and returns their contents."""
    labels = report.labels
    disputed_labels = report.disputed_labels
    write_csv(output_directory / LABELS_FILENAME, list(labels), labels.itertuples(index=False))
    headline = (
        f"Another class scores higher than the label for {len(disputed_labels):,} of "
        f"{len(labels):,} {report.item_name}s ({len(disputed_labels) / len(labels):.1%})."
    )
    root = os.path.commonpath([os.path.dirname(path) for path in labels["path"]])
    disputed_examples = []
    undisputed_examples = {}
    has_images = report.color_vote_weight is not None
    if has_images:
        disputed_examples = _load_examples(disputed_labels[:MAX_DISPLAYED_ROWS], root)
        undisputed_examples = _sample_undisputed_examples(labels, report.classes, root)
    points = None
    map_uris = {}
    purity_notes = []
    if report.tsne_map is not None:
        points = report.tsne_map.points
        map_uris = _write_tsne_map(points, report.classes, output_directory)
        if report.tsne_map.neighbor_purity is not None:
            purity_notes.append(_describe_neighbor_purity(report.tsne_map.neighbor_purity))
    group_table = None
    if report.disputes_by_group is not None:
        group_table = _build_dispute_table(report.disputes_by_group, "Group")
    report_html = write_html_page(
        output_directory / REVIEW_REPORT_FILENAME,
        "review.html",
        title="Labels to check again",
        headline=headline,
        notes=report.notes,
        color_vote_weight=report.color_vote_weight,
        disputed_examples=disputed_examples,
        disputed_table=_build_label_table(disputed_labels[:MAX_DISPLAYED_ROWS]),
        undisputed_examples=undisputed_examples,
        class_table=_build_dispute_table(report.disputes_by_class, "Class"),
        group_table=group_table,
        map_uris=map_uris,
        point_count=0 if points is None else len(points),
        purity_notes=purity_notes,
    )
    return ReviewResult(labels, points, [headline, *purity_notes, *report.notes], report_html)


def print_review_summary(result: ReviewResult, output_directory: Path) -> None:
    """Prints the most likely label errors, the findings and the paths of the output files."""
    print_table(*_build_label_table(result.labels[:MAX_CONSOLE_ROWS]))
    for finding in result.findings:
        log_message(finding)
    log_message(
        f"Full ranking: {output_directory / LABELS_FILENAME}\n"
        f"Report: {output_directory / REVIEW_REPORT_FILENAME}"
    )


def _load_examples(labels: pd.DataFrame, root: str) -> list[dict[str, Any]]:
    """Returns each row of `labels` with its image's thumbnail and its path relative to `root`."""
    return [
        {
            **row,
            "thumbnail_uri": encode_thumbnail_uri(decode_image(row["path"])),
            "name": os.path.relpath(row["path"], root),
        }
        for row in labels.to_dict("records")
    ]


def _sample_undisputed_examples(
    labels: pd.DataFrame, classes: Sequence[str], root: str
) -> dict[str, list[dict[str, Any]]]:
    """Loads a seeded random sample of undisputed images for each class that has any."""
    undisputed_labels = labels[labels["doubt"] < 0].sample(frac=1, random_state=0)
    examples_by_class = {}
    for name in classes[:MAX_DISPLAYED_CLASSES]:
        class_rows = undisputed_labels[undisputed_labels["label"] == name]
        if len(class_rows):
            examples_by_class[name] = _load_examples(class_rows[:MAX_EXAMPLES_PER_CLASS], root)
    return examples_by_class


def _build_label_table(labels: pd.DataFrame) -> DisplayTable:
    """Tabulates each row's filename, label, best alternative class and margin ("doubt")."""
    rows = [
        (Path(row["path"]).name, row["label"], row["alternative"], f"{row['doubt']:.3f}")
        for row in labels.to_dict("records")
    ]
    return DisplayTable(("File", "Label", "Alternative", "Doubt"), rows)


def _build_dispute_table(disputes: pd.DataFrame, heading: str) -> DisplayTable:
    """Tabulates the disputed labels of each class or group.

    A group whose labels are all disputed suggests an error in the table of diagnoses.
    """
    top_disputes = disputes[:MAX_DISPLAYED_ROWS]
    rows = [
        (name, f"{label_count:,}", f"{disputed_count:,}", f"{disputed_fraction:.1%}")
        for name, label_count, disputed_count, disputed_fraction in top_disputes.itertuples()
    ]
    return DisplayTable((heading, "Labels", "Disputed", "Fraction"), rows)


def _describe_neighbor_purity(purity: NeighborPurity) -> str:
    """Describes how often an image's nearest neighbors share its group, compared with chance."""
    return (
        f"Of an image's {NEIGHBOR_COUNT} nearest neighbors in its class, {purity.observed:.0%} are "
        f"from its own group. The chance level is {purity.chance_level:.0%}."
    )


def _write_tsne_map(
    points: pd.DataFrame, classes: Sequence[str], output_directory: Path
) -> dict[str, str]:
    """Writes map.csv and its scatter plots, and returns each plot's data URI by name."""
    write_csv(output_directory / MAP_FILENAME, list(points), points.itertuples(index=False))
    figures = {"map_by_class": _plot_tsne(points, "label", classes, "By class")}
    if any(points["group"]):
        groups = sorted(set(points["group"]))
        figures["map_by_group"] = _plot_tsne(points, "group", groups, "By group")
    pngs = save_figures(figures, output_directory / FIGURES_DIRECTORY_NAME)
    return {name: encode_data_uri(png) for name, png in pngs.items()}


def _plot_tsne(points: pd.DataFrame, column: str, categories: Sequence[str], title: str) -> Figure:
    """Plots `points` as a scatter plot, colored by the category in `column`.

    More than `MAX_CLASS_COLORS` categories get a continuous colormap in their order, so that IDs
    with the same site prefix get similar colors.
    """
    figure = Figure(figsize=(6.4, 4.8))
    axes = figure.add_axes((0.01, 0.01, 0.69, 0.92))  # Fixed, so that the two plots are aligned.
    axes.set(title=title, xticks=[], yticks=[])
    axes.spines[:].set_color("0.85")
    category_count = len(categories)
    colormap: matplotlib.colors.Colormap
    if category_count <= MAX_CLASS_COLORS:
        colormap = matplotlib.colors.ListedColormap(get_class_colors(category_count))
    else:
        colormap = matplotlib.colormaps["turbo"].resampled(category_count)
    marker_area = np.clip(16000 / len(points), 8, 40)
    scatter = axes.scatter(
        points["x"],
        points["y"],
        s=marker_area,
        c=pd.Index(categories, dtype=object).get_indexer(points[column]),
        cmap=colormap,
        vmin=-0.5,
        vmax=category_count - 0.5,
        linewidths=0,
        alpha=0.85,
    )
    colorbar_height = min(0.92, 0.06 * category_count)
    colorbar_axes = figure.add_axes((0.715, 0.93 - colorbar_height, 0.025, colorbar_height))
    colorbar = figure.colorbar(scatter, cax=colorbar_axes)
    tick_indices = list(range(0, category_count, math.ceil(category_count / MAX_COLORBAR_TICKS)))
    tick_labels = [escape_plot_text(categories[index]) for index in tick_indices]
    colorbar.set_ticks(tick_indices, labels=tick_labels, fontsize="small")
    colorbar.ax.invert_yaxis()
    return figure
