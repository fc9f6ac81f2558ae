"""Plots a slide's heatmap and its top-ranked tiles.

A patch-level model's heatmap shows tile probabilities. That of a multiple-instance learning (MIL)
model is an attribution map, which shows each tile's signed evidence for the slide-level prediction.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib import colors, patheffects
from matplotlib.patches import Rectangle
from PIL import Image

from lgffn_jax.data.classes import is_negative_class
from lgffn_jax.imaging.decoding import composite_on_white
from lgffn_jax.inference.tile_scores import TileAttribution, TileScores
from lgffn_jax.reports.plotting import (
    MAX_CLASS_COLORS,
    escape_plot_text,
    get_class_colors,
    save_image,
)
from lgffn_jax.reports.slide_figure import CORRUPT_TILE_COLOR, SlideFigure, ThumbnailBoxes
from lgffn_jax.slides.feature_coords import MissingSlideReader
from lgffn_jax.slides.job_state import HEATMAP_FILENAME
from lgffn_jax.slides.reader import BoundingBox, CorruptRegionError, SlideReader
from lgffn_jax.slides.tiling import TiledSlide
from lgffn_jax.system.errors import truncate_middle

THUMBNAIL_FILENAME = "thumbnail.jpg"
HEATMAP_THUMBNAIL_SIZE = 320
TOP_TILE_COUNT = 8
TOP_TILE_FILENAMES = [f"tile-{rank}.jpg" for rank in range(1, TOP_TILE_COUNT + 1)]
MIN_NEGATIVE_TILE_COUNT = 2
"""The number of top tiles that is reserved for evidence against a slide-level prediction."""
MAX_CAPTION_LINE_LENGTH = 20
HEATMAP_TILE_ROW_INCHES = 2.1
ATTRIBUTION_TILE_ROW_INCHES = 2.4
CAPTION_ONLY_TILE_ROW_INCHES = 1
EMPTY_BOXES = np.empty((0, 4), int)

OTHER_CLASSES_COLOR = "#BBBBBB"
# Low probabilities are nearly transparent, so that the tissue is visible. High ones are darker.
PROBABILITY_COLORMAP = colors.LinearSegmentedColormap.from_list(
    "probability", [("#56B4E9", 0.22), ("#F0E442", 0.55), ("#C0200B", 0.8)]
)
CONFIDENCE_COLORMAP = colors.LinearSegmentedColormap.from_list(
    "confidence", [("#444444", 0.4), ("#444444", 0.75)]
)
# Transparent at the center, so that the tissue is visible where the evidence is near zero.
ATTRIBUTION_COLORMAP = colors.LinearSegmentedColormap.from_list(
    "evidence", [(0, "#0072B2CC"), (0.5, "#0072B208"), (0.5, "#C0200B08"), (1, "#C0200BCC")]
)
COLOR_LIMIT_PERCENTILE = 99
MIN_COLOR_LIMIT_LOG_ODDS = 2.0
"""The minimum limit of the attribution color scale, so that weak evidence gets faint colors."""


def select_top_tiles(scores: TileScores) -> tuple[str, Int[np.ndarray, " top_tiles"]]:
    """Selects the tiles with the lowest probability of the negative class.

    If no class is negative, selects the most confident tile of each predicted class instead.

    Returns:
        A title that describes the selection, and at most `TOP_TILE_COUNT` tile indices.
    """
    probabilities = scores.probabilities
    if len(scores.classes) == 2:
        negative_indices = [0]
    else:
        negative_indices = [
            index for index, name in enumerate(scores.classes) if is_negative_class(name)
        ]
    if negative_indices:
        order = np.argsort(probabilities[:, negative_indices].sum(1), kind="stable")
        return "The most suspicious tiles", order[:TOP_TILE_COUNT]
    order = np.argsort(-probabilities.max(1), kind="stable")
    _, first_indices = np.unique(scores.predictions[order], return_index=True)
    tile_indices = order[np.sort(first_indices)]
    return "The highest-confidence tile of each class", tile_indices[:TOP_TILE_COUNT]


def plot_heatmap(
    slide_name: str,
    tiled_slide: TiledSlide,
    scores: TileScores,
    notes: Sequence[str],
    output_directory: Path,
) -> list[dict[str, Any]]:
    """Writes a patch-level model's heatmap, its thumbnail and the images of the top tiles.

    Returns:
        The "file" and "caption" of each tile image.
    """
    has_tiles = len(scores.tiles) > 0
    tile_row_inches = HEATMAP_TILE_ROW_INCHES if has_tiles else 0
    figure = SlideFigure(slide_name, tiled_slide, tile_row_inches, notes)
    top_tiles = []
    if has_tiles:
        _plot_tile_scores(figure, scores)
        title, tile_indices = select_top_tiles(scores)
        top_tiles = plot_top_tiles(
            figure,
            tiled_slide.reader,
            title,
            boxes=scores.tiles.boxes[tile_indices],
            captions=[_format_tile_caption(scores, index) for index in tile_indices],
            output_directory=output_directory,
        )
    else:
        figure.overlay_axes.set_xlabel(
            "No tile could be read" if len(scores.corrupt_tiles) else "No tissue was found"
        )
    legend_title = "Fraction of the tissue" if has_tiles else None
    save_heatmap(figure, scores.corrupt_tiles.thumbnail_cells, legend_title, output_directory)
    return top_tiles


def save_heatmap(
    figure: SlideFigure,
    corrupt_boxes: ThumbnailBoxes,
    legend_title: str | None,
    output_directory: Path,
) -> None:
    """Marks the corrupt tiles, and writes the figure and a thumbnail of its overlay panel."""
    figure.add_layer(corrupt_boxes, CORRUPT_TILE_COLOR, "Corrupt tiles")
    overlay_image = figure.save(output_directory / HEATMAP_FILENAME, legend_title)
    overlay_image.thumbnail((HEATMAP_THUMBNAIL_SIZE, HEATMAP_THUMBNAIL_SIZE))
    save_image(overlay_image, output_directory / THUMBNAIL_FILENAME)


def _plot_tile_scores(figure: SlideFigure, scores: TileScores) -> None:
    """Colors the tiles by their scores, and adds the legend and the colorbar.

    With two classes, the color shows the positive class's probability. With more, it shows the
    predicted class, and the opacity shows the highest probability.
    """
    classes = scores.classes
    class_fractions = scores.class_fractions
    probabilities = scores.probabilities
    if len(classes) == 2:
        colormap = PROBABILITY_COLORMAP
        colorbar_title = f"Probability of {escape_plot_text(classes[1])}"
        legend_indices = np.arange(2)
        palette = [colors.to_hex(color) for color in colormap([0.0, 1.0])]
        rgba = colormap(probabilities[:, 1])
    else:
        colormap = CONFIDENCE_COLORMAP
        colorbar_title = "Probability of the class shown"
        legend_indices = np.sort(np.argsort(-class_fractions)[:MAX_CLASS_COLORS])
        palette = get_class_colors(len(classes))
        if len(classes) > MAX_CLASS_COLORS:
            # More colors would be indistinguishable, so only the largest classes get their own.
            color_by_index = dict(zip(legend_indices.tolist(), palette, strict=False))
            palette = [
                color_by_index.get(index, OTHER_CLASSES_COLOR) for index in range(len(classes))
            ]
            figure.add_legend_entry(OTHER_CLASSES_COLOR, "Other classes")
        opacities = colormap(probabilities.max(1))[:, 3]
        rgba = np.column_stack([colors.to_rgba_array(palette)[scores.predictions, :3], opacities])
    draw_order = np.argsort(-probabilities[:, 0])
    figure.fill_tiles(scores.tiles.thumbnail_cells[draw_order], rgba[draw_order])
    for index in legend_indices:
        label = f"{escape_plot_text(classes[index])} {class_fractions[index]:.1%}"
        figure.add_legend_entry(palette[index], label)
    figure.add_colorbar(colormap, colorbar_title)
    _hatch_ood_tiles(figure, scores.tiles.thumbnail_cells, scores.ood_mask)


def _hatch_ood_tiles(
    figure: SlideFigure, boxes: ThumbnailBoxes, ood_mask: Bool[np.ndarray, " tiles"] | None
) -> None:
    """Hatches any out-of-distribution tiles, and states their fraction in the legend."""
    if ood_mask is not None:
        figure.hatch_tiles(boxes[ood_mask], f"Out-of-distribution {ood_mask.mean():.1%}")


def _format_tile_caption(scores: TileScores, tile_index: int) -> list[str]:
    """Returns a tile's caption lines: a class with its probability, then any OOD flag."""
    class_index = 1 if len(scores.classes) == 2 else scores.predictions[tile_index]
    lines = [f"{scores.classes[class_index]} {scores.probabilities[tile_index, class_index]:.3f}"]
    if scores.ood_mask is not None and scores.ood_mask[tile_index]:
        lines.append("out-of-distribution")
    return lines


def plot_top_tiles(
    figure: SlideFigure,
    reader: SlideReader,
    title: str,
    boxes: Int[np.ndarray, "top_tiles 4"],
    captions: Sequence[Sequence[str]],
    output_directory: Path,
) -> list[dict[str, Any]]:
    """Numbers the tiles on the overlay, shows them in a row below it, and saves their images.

    Args:
        figure: The figure to draw on.
        reader: The open slide.
        title: The title of the row of tiles.
        boxes: The x, y, width and height of each tile, in level-0 pixels.
        captions: One or two lines for each tile.
        output_directory: The directory of the tile images.

    Returns:
        The "file" and "caption" of each tile that could be read.
    """
    figure.tile_subfigure.suptitle(title, fontsize="medium")
    panels = figure.tile_subfigure.subplots(1, TOP_TILE_COUNT)
    for axes in panels:
        axes.set_axis_off()
    text_effects = [patheffects.withStroke(linewidth=2, foreground="white")]
    top_tiles = []
    for index, (lines, box) in enumerate(zip(captions, boxes.tolist(), strict=True)):
        x, y, width, height = box
        rank = index + 1
        figure.overlay_axes.add_patch(Rectangle((x, y), width, height, fill=False, linewidth=1))
        figure.overlay_axes.text(x + width, y, f"{rank}", fontsize=9, path_effects=text_effects)
        heading = f"{rank}: x {x}, y {y}"
        truncated_lines = [
            escape_plot_text(truncate_middle(line, MAX_CAPTION_LINE_LENGTH)) for line in lines
        ]
        panels[index].set_title("\n".join([heading, *truncated_lines]), fontsize=8)
        try:  # Level 0 may have a higher resolution than the model's input.
            image = Image.fromarray(composite_on_white(reader.read_region(BoundingBox(*box), 0)))
        except CorruptRegionError:
            continue
        panels[index].imshow(image)
        filename = TOP_TILE_FILENAMES[index]
        save_image(image, output_directory / filename)
        top_tiles.append({"file": filename, "caption": f"{heading}. {', '.join(lines)}"})
    return top_tiles


def select_top_attribution_tiles(
    contributions: Float[np.ndarray, " tiles"],
) -> Int[np.ndarray, " top_tiles"]:
    """Returns the indices of the most positive contributions, then of the most negative ones."""
    order = np.argsort(-contributions, kind="stable")
    positive_indices = order[contributions[order] >= 0]
    negative_indices = order[contributions[order] < 0][::-1]
    max_negative_count = max(MIN_NEGATIVE_TILE_COUNT, TOP_TILE_COUNT - len(positive_indices))
    negative_indices = negative_indices[:max_negative_count]
    return np.append(positive_indices[: TOP_TILE_COUNT - len(negative_indices)], negative_indices)


def plot_attribution_map(
    slide_name: str,
    tiled_slide: TiledSlide,
    attribution: TileAttribution,
    notes: Sequence[str],
    output_directory: Path,
    corrupt_boxes: ThumbnailBoxes = EMPTY_BOXES,
) -> list[dict[str, Any]]:
    """Writes a MIL model's attribution map, its thumbnail and the images of the top tiles.

    Returns:
        The "file" and "caption" of each tile image.
    """
    classes = attribution.classes
    tiles = tiled_slide.tiles
    predicted_label = escape_plot_text(classes[attribution.prediction])
    has_slide_file = not isinstance(tiled_slide.reader, MissingSlideReader)
    tile_row_inches = (
        ATTRIBUTION_TILE_ROW_INCHES if has_slide_file else CAPTION_ONLY_TILE_ROW_INCHES
    )
    prediction_text = f"{predicted_label}, with probability {attribution.probability:.3f}"
    figure = SlideFigure(slide_name, tiled_slide, tile_row_inches, notes, prediction_text)

    # With two classes, red always means the positive one, so that slides can be compared.
    class_index = 1 if len(classes) == 2 else attribution.prediction
    evidence = attribution.evidence[:, class_index]
    color_limit = max(
        float(np.percentile(np.abs(evidence), COLOR_LIMIT_PERCENTILE)), MIN_COLOR_LIMIT_LOG_ODDS
    )
    draw_order = np.argsort(evidence)
    normalized_evidence = evidence[draw_order] / color_limit / 2 + 0.5
    figure.fill_tiles(tiles.thumbnail_cells[draw_order], ATTRIBUTION_COLORMAP(normalized_evidence))
    colorbar_title = f"Evidence for {escape_plot_text(classes[class_index])}, in log-odds"
    figure.add_colorbar(ATTRIBUTION_COLORMAP, colorbar_title, -color_limit, color_limit)
    _hatch_ood_tiles(figure, tiles.thumbnail_cells, attribution.ood_mask)
    if not has_slide_file:
        figure.thumbnail_axes.set_xlabel("Tile positions only: the slide file wasn't found")

    contributions = attribution.attention * attribution.evidence[:, attribution.prediction]
    tile_indices = select_top_attribution_tiles(contributions)
    captions = [
        (f"evidence {evidence[index]:+.2f}", f"attention {100 * attribution.attention[index]:.3g}%")
        for index in tile_indices
    ]
    top_tiles = plot_top_tiles(
        figure,
        tiled_slide.reader,
        title=_format_attribution_title(contributions[tile_indices], predicted_label),
        boxes=tiles.boxes[tile_indices],
        captions=captions,
        output_directory=output_directory,
    )
    save_heatmap(figure, corrupt_boxes, legend_title=None, output_directory=output_directory)
    return top_tiles


def _format_attribution_title(
    contributions: Float[np.ndarray, " top_tiles"], predicted_label: str
) -> str:
    """Returns a title that counts the top tiles for and against the predicted class."""
    positive_count = int((contributions >= 0).sum())
    negative_count = len(contributions) - positive_count
    phrases = []
    if positive_count:
        phrases.append(f"{positive_count} for {predicted_label}")
    if negative_count:
        phrases.append(f"{negative_count} against it")
    return f"The tiles with the largest contributions: {', then '.join(phrases)}"
