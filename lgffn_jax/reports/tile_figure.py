"""Plots the tiles that `lgffn tiles` extracted, and a model's errors against annotations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from jaxtyping import Bool, Int
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch

from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.inference.tile_scores import TileScores
from lgffn_jax.reports.plotting import escape_plot_text, get_class_colors
from lgffn_jax.reports.slide_figure import CORRUPT_TILE_COLOR, OVERLAY_OPACITY, SlideFigure
from lgffn_jax.slides.annotations import Annotations, get_polygons
from lgffn_jax.slides.labeling import REASON_MIXED, LabeledTiles
from lgffn_jax.slides.tiling import TiledSlide
from lgffn_jax.system.errors import truncate_middle

MAX_EXAMPLES_PER_CLASS = 10
MAX_DISPLAYED_CLASSES = 8
MAX_EXAMPLE_LABEL_LENGTH = 14
EXAMPLE_ROW_INCHES = 1.1
EXAMPLE_CELL_FRACTION = 0.96
"""The fraction of its grid cell's width that an example image fills."""

MIXED_TILE_COLOR = "#777777"
MIXED_TILE_OPACITY = 0.5
UNSELECTED_TILE_OPACITY = 0.2
CORRECT_COLOR = "#56B4E9"
CORRECT_OPACITY = 0.3
FALSE_NEGATIVE_COLOR = "#C0200B"
FALSE_POSITIVE_COLOR = "#E69F00"
ERROR_OPACITY = 0.8


class _TileLayer(NamedTuple):
    """A set of tiles that share one color and one legend entry."""

    label: str
    mask: Bool[np.ndarray, " tiles"]
    color: str
    opacity: float


def plot_tile_selection(
    slide_name: str,
    tiled_slide: TiledSlide,
    annotations: Annotations,
    labeled_tiles: LabeledTiles,
    patch_paths: Mapping[int, Path],
    classes: Sequence[str],
    path: Path,
) -> None:
    """Writes a figure of the tiles that were extracted from a slide, with examples of each class.

    Args:
        slide_name: The figure's title.
        tiled_slide: The slide.
        annotations: The annotations, whose boundaries are drawn on both panels.
        labeled_tiles: All candidate tiles, extracted or not.
        patch_paths: The image file of each extracted tile, by its index in `labeled_tiles`.
        classes: The class names, whose order determines their colors.
        path: The output file.
    """
    class_colors = dict(zip(classes, get_class_colors(len(classes)), strict=True))
    is_extracted = np.isin(np.arange(len(labeled_tiles.tiles)), list(patch_paths))
    is_mixed = labeled_tiles.exclusion_reasons == REASON_MIXED
    layers = [_TileLayer("Mixed, excluded", is_mixed, MIXED_TILE_COLOR, MIXED_TILE_OPACITY)]
    example_paths: dict[str, list[Path]] = {}
    for name, color in class_colors.items():
        label = name or "No label"
        class_mask = (labeled_tiles.labels == name) & (labeled_tiles.exclusion_reasons == "")
        extracted_mask = class_mask & is_extracted
        skipped_mask = class_mask & ~is_extracted
        layers += [
            _TileLayer(f"{label}, not extracted", skipped_mask, color, UNSELECTED_TILE_OPACITY),
            _TileLayer(label, extracted_mask, color, OVERLAY_OPACITY),
        ]
        if extracted_mask.any() and len(example_paths) < MAX_DISPLAYED_CLASSES:
            tile_indices = np.flatnonzero(extracted_mask).tolist()
            example_paths[label] = [patch_paths[index] for index in tile_indices]

    examples_height = EXAMPLE_ROW_INCHES * len(example_paths)
    figure = SlideFigure(slide_name, tiled_slide, examples_height, tiled_slide.notes)
    boxes = labeled_tiles.tiles.compute_thumbnail_extents(tiled_slide.thumbnail)
    # Small layers are drawn last, so that they stay visible where a tile is smaller than a pixel.
    for layer in sorted(layers, key=lambda layer: (layer.opacity, -layer.mask.sum())):
        figure.add_layer(
            boxes[layer.mask], layer.color, escape_plot_text(layer.label), layer.opacity
        )
    plot_annotations(figure, annotations, classes, [figure.thumbnail_axes, figure.overlay_axes])
    if example_paths:
        _plot_examples(figure.tile_subfigure, example_paths)
    figure.save(path)


def plot_annotations(
    figure: SlideFigure, annotations: Annotations, classes: Sequence[str], panels: Sequence[Axes]
) -> None:
    """Draws the annotation boundaries on `panels`, in class colors or dashed black if ignored."""
    class_colors = dict(zip(classes, get_class_colors(len(classes)), strict=True))
    for name, geometry in [
        *annotations.class_geometries.items(),
        ("Ignored", annotations.ignored_geometry),
    ]:
        rings = shapely.get_rings(np.array(get_polygons(geometry), object))
        lines = [shapely.get_coordinates(ring) for ring in rings]
        color = class_colors.get(name, "black")
        line_style: Any = "-" if name in class_colors else "--"
        for axes in panels:
            axes.add_collection(LineCollection(lines, colors="white", linewidths=2.6))
            axes.add_collection(
                LineCollection(lines, colors=color, linestyles=line_style, linewidths=1.5)
            )
        if lines:
            label = f"Annotation: {escape_plot_text(name)}"
            figure.legend_handles.append(
                Patch(fill=False, color=color, linestyle=line_style, label=label)
            )


def _plot_examples(subfigure: SubFigure, paths_by_class: Mapping[str, list[Path]]) -> None:
    """Shows a row of images for each class, sampled at even intervals from its paths."""
    panels = subfigure.subplots(len(paths_by_class), 1, squeeze=False)[:, 0]
    for axes, (name, paths) in zip(panels, paths_by_class.items(), strict=True):
        path_indices = np.unique(
            np.linspace(0, len(paths) - 1, MAX_EXAMPLES_PER_CLASS).round().astype(int)
        )
        for column, path_index in enumerate(path_indices):
            extent = (column, column + EXAMPLE_CELL_FRACTION, EXAMPLE_CELL_FRACTION, 0)
            axes.imshow(decode_image(paths[path_index]), extent=extent)
        axes.set(xlim=(0, MAX_EXAMPLES_PER_CLASS), xticks=[], yticks=[], frame_on=False)
        label = escape_plot_text(truncate_middle(name, MAX_EXAMPLE_LABEL_LENGTH))
        axes.set_ylabel(label, fontsize="small")


def plot_error_map(
    slide_name: str,
    tiled_slide: TiledSlide,
    annotations: Annotations,
    scores: TileScores,
    labels: Int[np.ndarray, " tiles"],
    notes: Sequence[str],
    path: Path,
) -> None:
    """Writes a figure that colors each tile by whether its prediction matches its label.

    `labels` has the true class index of each tile in `scores`, or -1 for a tile without a class.
    """
    figure = SlideFigure(slide_name, tiled_slide, tile_row_inches=0, notes=notes)
    boxes = scores.tiles.compute_thumbnail_extents(tiled_slide.thumbnail)
    is_error = (labels >= 0) & (labels != scores.predictions)
    figure.add_layer(boxes[labels == scores.predictions], CORRECT_COLOR, "Correct", CORRECT_OPACITY)
    if len(scores.classes) == 2:
        positive_name = escape_plot_text(scores.classes[1])
        for true_label, color, error_name in (
            (0, FALSE_POSITIVE_COLOR, "False positive"),
            (1, FALSE_NEGATIVE_COLOR, "False negative"),
        ):
            error_boxes = boxes[is_error & (labels == true_label)]
            figure.add_layer(error_boxes, color, f"{error_name} {positive_name}", ERROR_OPACITY)
    else:
        figure.add_layer(boxes[is_error], FALSE_NEGATIVE_COLOR, "Misclassified", ERROR_OPACITY)
    figure.add_layer(scores.corrupt_tiles.thumbnail_cells, CORRUPT_TILE_COLOR, "Corrupt tiles")
    if scores.ood_mask is not None:
        ood_boxes = boxes[scores.ood_mask]
        figure.hatch_tiles(ood_boxes, f"Out-of-distribution: {len(ood_boxes):,}")
    classes = sorted({*scores.classes, *annotations.class_geometries})
    plot_annotations(figure, annotations, classes, [figure.thumbnail_axes])
    figure.save(path)
