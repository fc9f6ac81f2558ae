"""Lays out a slide figure: thumbnail, tile overlay, scale bar, ink mask, legend and footer."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colors
from matplotlib.artist import Artist
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL import Image

from lgffn_jax.reports.plotting import escape_plot_text, save_figure
from lgffn_jax.slides.tiling import TiledSlide

ThumbnailBoxes = Int[np.ndarray, "tiles 4"]
"""The left, top, right and bottom of each tile, in pixels of the slide's thumbnail."""

MAX_PANEL_IMAGE_SIZE = 1000
OVERLAY_OPACITY = 0.65
INK_COLOR = "#000000"
CORRUPT_TILE_COLOR = "#FF00FF"
HATCH_COLOR = "#333333"
HATCH_PERIOD_PIXELS = 9
HATCH_WIDTH_PIXELS = 2
MIN_BACKGROUND_GRAY = 80
"""The gray level of black under the overlay, so that dense tissue doesn't darken its colors."""

FIGURE_WIDTH_INCHES = 11
STACKED_PANEL_WIDTH_INCHES = 9
ADJACENT_PANEL_WIDTH_INCHES = 4.8
MIN_PANELS_HEIGHT_INCHES = 2
MAX_PANELS_HEIGHT_INCHES = 9
TITLE_AND_LEGEND_HEIGHT_INCHES = 1.1
FOOTER_LINE_HEIGHT_INCHES = 0.17
FOOTER_LINE_LENGTH = 165
MAX_LEGEND_ENTRIES = 24
RESEARCH_DISCLAIMER = "Research software, not a medical device."


class SlideFigure:
    """A figure with a slide's thumbnail, a copy with a tile overlay, and a row for tile images.

    Attributes:
        thumbnail_axes: The panel with the plain thumbnail, in level-0 pixel coordinates.
        overlay_axes: The panel with the overlay, in the same coordinates.
        map_subfigure: The subfigure with both panels, the title and the legend.
        tile_subfigure: An empty subfigure for tile images, `tile_row_inches` high.
        legend_handles: The legend's entries so far.
    """

    def __init__(
        self,
        title: str,
        tiled_slide: TiledSlide,
        tile_row_inches: float,
        notes: Sequence[str],
        prediction_text: str = "",
    ) -> None:
        self._tiled_slide = tiled_slide
        _, _, width, height = tiled_slide.thumbnail.bounds
        is_stacked = width > 2 * height
        if is_stacked:
            panels_height = 2 * STACKED_PANEL_WIDTH_INCHES * height / width
        else:
            panels_height = min(
                ADJACENT_PANEL_WIDTH_INCHES * height / width, MAX_PANELS_HEIGHT_INCHES
            )
        footer_lines = textwrap.wrap(" ".join([*notes, RESEARCH_DISCLAIMER]), FOOTER_LINE_LENGTH)
        row_heights = (
            max(panels_height, MIN_PANELS_HEIGHT_INCHES) + TITLE_AND_LEGEND_HEIGHT_INCHES,
            tile_row_inches + 0.01,
            FOOTER_LINE_HEIGHT_INCHES * len(footer_lines) + 0.1,
        )
        self._figure = Figure(figsize=(FIGURE_WIDTH_INCHES, sum(row_heights)), layout="constrained")
        grid = self._figure.add_gridspec(3, 1, height_ratios=row_heights)
        self.map_subfigure = self._figure.add_subfigure(grid[0])
        self.tile_subfigure = self._figure.add_subfigure(grid[1])
        footer_subfigure = self._figure.add_subfigure(grid[2])
        footer_subfigure.text(
            0.5, 0.5, "\n".join(footer_lines), ha="center", va="center", size=8, parse_math=False
        )
        heading = escape_plot_text(title)
        if prediction_text:
            heading += f": {prediction_text}"
        self.map_subfigure.suptitle(heading)
        self.thumbnail_axes, self.overlay_axes = (
            self.map_subfigure.subplots(2, 1) if is_stacked else self.map_subfigure.subplots(1, 2)
        )
        self.thumbnail = Image.fromarray(tiled_slide.thumbnail.pixels)
        self.thumbnail.thumbnail((MAX_PANEL_IMAGE_SIZE, MAX_PANEL_IMAGE_SIZE))
        self._overlay_rgba = np.zeros((self.thumbnail.height, self.thumbnail.width, 4), np.uint8)
        self.legend_handles: list[Artist] = []

    def fill_tiles(
        self, boxes: ThumbnailBoxes, rgba: Float[np.ndarray, "*tiles 4"] | Sequence[float]
    ) -> None:
        """Fills `boxes` on the overlay with one RGBA color (0 to 1) each, or one for all.

        A tile may be smaller than a pixel here, so pass last the tiles that must stay visible.
        """
        tile_colors = np.broadcast_to(np.multiply(rgba, 255), (len(boxes), 4))
        for region, color in zip(self._compute_overlay_slices(boxes), tile_colors, strict=True):
            self._overlay_rgba[region] = color

    def add_layer(
        self, boxes: ThumbnailBoxes, color: str, label: str, opacity: float = OVERLAY_OPACITY
    ) -> None:
        """Fills `boxes` with `color` and adds their count to the legend, if there are any."""
        if len(boxes):
            self.fill_tiles(boxes, colors.to_rgba(color, opacity))
            self.add_legend_entry(color, f"{label}: {len(boxes):,}", opacity)

    def add_legend_entry(self, color: str, label: str, opacity: float = OVERLAY_OPACITY) -> None:
        """Adds a filled color swatch to the legend."""
        self.legend_handles.append(Patch(color=color, alpha=opacity, label=label))

    def add_colorbar(
        self, colormap: colors.Colormap, title: str, min_value: float = 0, max_value: float = 1
    ) -> None:
        """Adds a colorbar beside the panels, for values from `min_value` to `max_value`."""
        # The colorbar is opaque, so the translucent colors are composited on a white background.
        rgba = colormap(np.linspace(0, 1, 256))
        opaque_colormap = colors.ListedColormap(1 - rgba[:, 3:] * (1 - rgba[:, :3]))
        mappable = ScalarMappable(colors.Normalize(min_value, max_value), opaque_colormap)
        self.map_subfigure.colorbar(
            mappable, ax=[self.thumbnail_axes, self.overlay_axes], shrink=0.6, label=title
        )

    def hatch_tiles(self, boxes: ThumbnailBoxes, label: str) -> None:
        """Draws diagonal hatching over `boxes` and adds `label` to the legend, if there are any."""
        hatch_mask = np.zeros(self._overlay_rgba.shape[:2], bool)
        for region in self._compute_overlay_slices(boxes):
            hatch_mask[region] = True
        hatch_mask &= np.indices(hatch_mask.shape).sum(0) % HATCH_PERIOD_PIXELS < HATCH_WIDTH_PIXELS
        self._overlay_rgba[hatch_mask] = np.multiply(colors.to_rgba(HATCH_COLOR), 255)
        if len(boxes):
            self.legend_handles.append(
                Patch(fill=False, hatch="////", color=HATCH_COLOR, label=label)
            )

    def save(self, path: Path, legend_title: str | None = None) -> Image.Image:
        """Draws the panels, the ink mask, the scale bar and the legend, and writes the figure.

        Returns:
            The image in the overlay panel.
        """
        tiled_slide = self._tiled_slide
        x, y, width, height = tiled_slide.thumbnail.bounds
        if tiled_slide.ink_mask.any():
            ink_mask = np.asarray(Image.fromarray(tiled_slide.ink_mask).resize(self.thumbnail.size))
            self._overlay_rgba[ink_mask] = np.multiply(colors.to_rgba(INK_COLOR), 255)
            ink_label = f"Ink, {tiled_slide.ink_area_mm2:.2g} mm², excluded"
            self.add_legend_entry(INK_COLOR, ink_label, opacity=1)
        background = self.thumbnail.convert("L").point(
            lambda gray: MIN_BACKGROUND_GRAY + gray * (255 - MIN_BACKGROUND_GRAY) // 255
        )
        overlay_image = Image.alpha_composite(
            background.convert("RGBA"), Image.fromarray(self._overlay_rgba)
        ).convert("RGB")
        for axes, image in (
            (self.thumbnail_axes, self.thumbnail),
            (self.overlay_axes, overlay_image),
        ):
            axes.imshow(image, extent=(x, x + width, y + height, y), interpolation="antialiased")
            axes.set(xticks=[], yticks=[], xlim=(x, x + width), ylim=(y + height, y))
        if tiled_slide.mpp:
            self.thumbnail_axes.add_artist(self._create_scale_bar(width))
        if self.legend_handles:
            legend_location: Any = "outside lower center"
            self.map_subfigure.legend(
                handles=self.legend_handles[:MAX_LEGEND_ENTRIES],
                title=legend_title,
                loc=legend_location,
                ncols=4,
                frameon=False,
            )
        save_figure(self._figure, path, dpi=130)
        return overlay_image

    def _compute_overlay_slices(self, boxes: ThumbnailBoxes) -> list[tuple[slice, slice]]:
        """Returns the row and column slices of each box in the overlay, at least 1 pixel each."""
        scaled_boxes = boxes * self.thumbnail.width // self._tiled_slide.thumbnail.size[0]
        return [
            (slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1)))
            for left, top, right, bottom in scaled_boxes.tolist()
        ]

    def _create_scale_bar(self, slide_width: int) -> AnchoredSizeBar:
        """Creates a scale bar of a round length, at most a quarter of `slide_width` pixels."""
        max_microns = slide_width * self._tiled_slide.mpp / 4
        power_of_ten = 10 ** math.floor(math.log10(max_microns))
        microns = max(
            digit * power_of_ten for digit in (1, 2, 5) if digit * power_of_ten <= max_microns
        )
        label = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
        length_pixels = microns / self._tiled_slide.mpp
        return AnchoredSizeBar(
            self.thumbnail_axes.transData,
            length_pixels,
            label,
            "lower left",
            pad=0.4,
            size_vertical=slide_width / 150,
        )
