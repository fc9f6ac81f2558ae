"""Plots the evaluation figures, and provides the colors, text escaping and saving of all figures.

The evaluation figures are the paper's figures 3 to 6, the PR curve and the reliability diagram.
"""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from lgffn_jax.metrics.curves import CurvePoints, ReliabilityBins
from lgffn_jax.system.atomic_io import write_atomically, write_bytes
from lgffn_jax.system.errors import truncate_middle

EpochRecords = Sequence[Mapping[str, float]]
CurvesByName = Mapping[str, CurvePoints]

# Okabe and Ito's palette, which color-blind readers can distinguish.
OKABE_ITO_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#999999",
)
# Okabe and Ito's palette without black, which marks ink on a slide figure.
SMALL_CLASS_PALETTE = (*OKABE_ITO_COLORS[:6], "#F0E442")
# Paul Tol's palette, for more classes.
LARGE_CLASS_PALETTE = (
    "#332288",
    "#CC6677",
    "#117733",
    "#DDCC77",
    "#88CCEE",
    "#882255",
    "#44AA99",
    "#999933",
    "#AA4499",
)
MAX_CLASS_COLORS = len(LARGE_CLASS_PALETTE)

EVALUATION_FIGURE_NAMES = (
    "roc",
    "pr",
    "confusion",
    "case_confusion",
    "reliability",
    "accuracy",
    "loss",
)
LINE_STYLES = ("-", "--", ":", "-.")
MAX_LABEL_COUNT = 16
"""A figure with more classes or curves has no labels for them."""
MAX_LEGEND_COLUMN_CHARACTERS = 26
LEGEND_ROW_HEIGHT_INCHES = 0.18
RESERVED_LEGEND_ROWS = 4
"""The number of legend rows that fit without making the figure taller."""
MAX_EPOCHS_WITH_MARKERS = 30
MAX_CLASSES_WITH_LARGE_LABELS = 3
WHITE_TEXT_THRESHOLD = 0.55
"""A confusion matrix cell with a larger fraction of its row is too dark for black text."""


def get_class_colors(num_classes: int) -> list[str]:
    """Returns a hex color for each class. The colors repeat after `MAX_CLASS_COLORS`."""
    is_small = num_classes <= len(SMALL_CLASS_PALETTE)
    palette = SMALL_CLASS_PALETTE if is_small else LARGE_CLASS_PALETTE
    return [palette[index % len(palette)] for index in range(num_classes)]


def save_image(image: Image.Image, path: Path) -> None:
    """Writes `image` atomically. A JPEG gets quality 95 and no chroma subsampling."""
    with write_atomically(path, skip_fsync=True) as temp_path:
        image.save(temp_path, quality=95, subsampling=0)


def escape_plot_text(text: str) -> str:
    """Truncates user-supplied text, and escapes it so that Matplotlib displays it literally.

    Matplotlib would parse $...$ as mathtext, and omit a legend label that starts with _.
    """
    escaped = truncate_middle(text).encode(errors="replace").decode().replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def save_figure(figure: Figure, path: Path, dpi: int = 200) -> bytes:
    """Writes `figure` in the format of `path`'s suffix, and returns the file's bytes."""
    buffer = io.BytesIO()
    # Journals require embedded TrueType fonts, and reject Matplotlib's default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=path.suffix[1:], dpi=dpi)
    write_bytes(path, buffer.getvalue())
    return buffer.getvalue()


def _create_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Creates a single-panel figure whose curves cycle through colors, then line styles."""
    figure = Figure(figsize=(4.8, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_prop_cycle(
        color=OKABE_ITO_COLORS * len(LINE_STYLES),
        linestyle=[line_style for line_style in LINE_STYLES for _ in OKABE_ITO_COLORS],
    )
    return figure, axes


def _format_unit_axes(axes: Axes, show_diagonal: bool) -> None:
    """Sets both axes to the range 0 to 1, and adds a grid and optionally the line y = x."""
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid(alpha=0.25)
    if show_diagonal:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":", zorder=0)


def _add_legend_below(figure: Figure, axes: Axes) -> None:
    """Adds the legend below the axes, because inside them it could cover a curve."""
    _, labels = axes.get_legend_handles_labels()
    column_count = 2 if max(map(len, labels)) <= MAX_LEGEND_COLUMN_CHARACTERS else 1
    extra_row_count = max(math.ceil(len(labels) / column_count) - RESERVED_LEGEND_ROWS, 0)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT_INCHES * extra_row_count)
    figure.legend(loc="outside lower center", ncols=column_count, fontsize="small", frameon=False)


def plot_learning_curves(history: EpochRecords, tested_epoch: int, metric_name: str) -> Figure:
    """Plots the training and validation `metric_name` by epoch, and marks `tested_epoch`."""
    metric_title = metric_name.capitalize()
    figure, axes = _create_figure(f"{metric_title} by epoch", "Epoch", metric_title)
    epochs = [row["epoch"] for row in history]
    marker = "o" if len(epochs) <= MAX_EPOCHS_WITH_MARKERS else ""
    for split, label in (("train", "Training"), ("val", "Validation")):
        values = [row[f"{split}_{metric_name}"] for row in history]
        axes.plot(epochs, values, marker=marker, markersize=4, label=label)
    axes.axvline(tested_epoch, color="0.5", linestyle=":", label="Tested epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small")
    return figure


def plot_confusion_matrix(confusion: np.ndarray, classes: Sequence[str], item_name: str) -> Figure:
    """Plots the counts in `confusion`, shading each cell by its fraction of the true class."""
    figure, axes = _create_figure(f"Confusion matrix, in {item_name}s", "Predicted", "True")
    row_fractions = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    axes.spines[:].set_visible(False)
    if len(classes) <= MAX_LABEL_COUNT:
        labels = list(map(escape_plot_text, classes))
        font_size = "medium"
        rotation_options: dict[str, Any] = {}
        if len(classes) > MAX_CLASSES_WITH_LARGE_LABELS:
            font_size = "x-small"
            rotation_options = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(labels)), labels, fontsize=font_size, **rotation_options)
        axes.set_yticks(range(len(labels)), labels, fontsize=font_size)
        for (row, column), count in np.ndenumerate(confusion):
            color = "white" if row_fractions[row, column] > WHITE_TEXT_THRESHOLD else "black"
            axes.text(
                column, row, f"{count:,}", ha="center", va="center", color=color, size=font_size
            )
    return figure


def plot_roc_and_pr_curves(curves: CurvesByName) -> dict[str, Figure]:
    """Plots the ROC curves and the precision-recall curves, as the figures "roc" and "pr"."""
    roc_figure, roc_axes = _create_figure("ROC curve", "False positive rate", "True positive rate")
    pr_figure, pr_axes = _create_figure("Precision-recall curve", "Recall", "Precision")
    for name, curve in curves.items():
        roc_label = f"{escape_plot_text(name)} (AUC {curve.roc_auc:.3f})"
        roc_axes.plot(curve.false_positive_rate, curve.recall, label=roc_label)
        pr_label = f"{escape_plot_text(name)} (AUC {curve.pr_auc:.3f})"
        pr_axes.step(curve.recall, curve.precision, where="pre", label=pr_label)
    for figure, axes in ((roc_figure, roc_axes), (pr_figure, pr_axes)):
        if not axes.lines:
            axes.text(0.5, 0.6, "Undefined with one class", ha="center")
        elif len(axes.lines) <= MAX_LABEL_COUNT:
            _add_legend_below(figure, axes)
        _format_unit_axes(axes, show_diagonal=axes is roc_axes)
    return {"roc": roc_figure, "pr": pr_figure}


def plot_reliability_diagram(bins: ReliabilityBins, classes: Sequence[str]) -> Figure:
    """Plots each bin's observed frequency against its mean probability, with its sample count."""
    if len(classes) == 2:
        x_label = f"Predicted probability of {escape_plot_text(classes[1])}"
        y_label = "Observed frequency"
    else:
        x_label = "Confidence"
        y_label = "Accuracy"
    figure, axes = _create_figure("Reliability, with each bin's count", x_label, y_label)
    axes.plot(bins.mean_probabilities, bins.observed_frequencies, marker="o")
    for x, y, count in zip(
        bins.mean_probabilities, bins.observed_frequencies, bins.sample_counts, strict=True
    ):
        offset = (0, 7) if y < 0.9 else (0, -13)  # Near the top, the count goes below its point.
        axes.annotate(f"{count:,}", (x, y), offset, textcoords="offset points", ha="center", size=7)
    _format_unit_axes(axes, show_diagonal=True)
    return figure


def list_figure_files(directory: str, names: Sequence[str] = EVALUATION_FIGURE_NAMES) -> list[str]:
    """Returns the paths that `save_figures` writes in `directory` for the figures in `names`."""
    return [f"{directory}/{name}.{suffix}" for name in names for suffix in ("png", "pdf")]


def save_figures(figures: Mapping[str, Figure], directory: Path) -> dict[str, bytes]:
    """Writes each figure as NAME.png and NAME.pdf, and returns the PNG bytes by name."""
    for name, figure in figures.items():
        save_figure(figure, directory / f"{name}.pdf")
    return {
        name: save_figure(figure, directory / f"{name}.png") for name, figure in figures.items()
    }
