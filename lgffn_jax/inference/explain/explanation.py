"""Defines `Explanation`, and renders it as a figure of heatmaps overlaid on the patch."""

import functools
import io
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.colors import Colormap
from PIL import Image, ImageDraw, ImageFont, ImageOps

from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.system.errors import truncate_middle

PANEL_SIZE_PIXELS = 192
PANEL_GAP_PIXELS = 8
LINE_HEIGHT_PIXELS = 18
COLORBAR_HEIGHT_PIXELS = 10
CAPTION_HEIGHT_PIXELS = 2 * LINE_HEIGHT_PIXELS
FOOTER_HEIGHT_PIXELS = 2 * LINE_HEIGHT_PIXELS
FOOTER_TOP_PIXELS = PANEL_SIZE_PIXELS + 3
FONT_SIZE_PIXELS = 13
MAX_CLASS_NAME_LENGTH = 24
ATTENTION_PANELS_BY_BRANCH = {
    "local": ("global_to_local", "Local attends to global"),
    "global": ("local_to_global", "Global attends to local"),
}
"""The key in `Explanation.attention` and the panel title for each branch."""
GRAD_CAM_COLORMAP = matplotlib.colormaps["inferno"]
ATTENTION_COLORMAP = matplotlib.colormaps["RdBu_r"]
HEATMAP_OPACITY = 0.6
MIN_GRAD_CAM_RANGE_LOGITS = 1.0
"""The lower bound on the maximum of the Grad-CAM color scale."""
MAX_ATTENTION_RATIO = 4
"""The maximum of the attention color scale, as a multiple of uniform attention."""

Panel = tuple[str, Image.Image]
"""A caption and its image."""
SaliencyMap = Float[np.ndarray, "rows columns"]
"""A map that covers the whole patch. Its resolution depends on the branch."""


class Explanation(NamedTuple):
    """The prediction for one patch, with its Grad-CAM and attention maps."""

    patch: RgbImage
    probabilities: Float[np.ndarray, " classes"]
    prediction: str
    target: str
    """The class that `grad_cam` shows evidence for."""
    grad_cam: dict[str, SaliencyMap]
    """The Grad-CAM map, in logits, for each branch: "local" or "global"."""
    attention: dict[str, Float[np.ndarray, "stages rows columns"]]
    """The fraction of attention that each position receives, for each direction of fusion:
    "global_to_local" or "local_to_global"."""
    is_ood: bool | None
    """Whether the patch is out-of-distribution, or None if the model has no OOD detector."""
    classes: tuple[str, ...]

    def _repr_png_(self) -> bytes:
        """Returns the figure as PNG bytes, for display in a notebook."""
        buffer = io.BytesIO()
        render_explanation(self).save(buffer, "PNG")
        return buffer.getvalue()


class _ColorScale(NamedTuple):
    """A colormap and the labels of its colorbar."""

    colormap: Colormap
    tick_labels: tuple[str, ...]
    """The labels at the low end, the middle and the high end."""


@functools.cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Loads the DejaVu Sans font that ships with Matplotlib."""
    path = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(path, FONT_SIZE_PIXELS)


def _overlay_heatmap(
    background: Image.Image, normalized_map: SaliencyMap, scale: _ColorScale
) -> Image.Image:
    """Upsamples and colors `normalized_map` (from 0 to 1), and blends it over `background`."""
    upsampled = Image.fromarray(normalized_map.astype(np.float32)).resize(
        background.size, Image.Resampling.BILINEAR
    )
    heatmap = Image.fromarray(scale.colormap(np.asarray(upsampled).clip(0, 1), bytes=True)[..., :3])
    return Image.blend(background, heatmap, HEATMAP_OPACITY)


def _render_heatmap_with_colorbar(
    gray_patch: Image.Image, normalized_map: SaliencyMap, scale: _ColorScale
) -> Image.Image:
    """Renders `normalized_map` over `gray_patch`, with a labeled colorbar below it."""
    image = Image.new("RGB", (PANEL_SIZE_PIXELS, PANEL_SIZE_PIXELS + FOOTER_HEIGHT_PIXELS), "white")
    image.paste(_overlay_heatmap(gray_patch, normalized_map, scale))
    # Blend the colorbar over the patch's mean gray, so that its colors match the heatmap's.
    mean_gray = gray_patch.resize((1, 1), Image.Resampling.BOX).resize(
        (PANEL_SIZE_PIXELS, COLORBAR_HEIGHT_PIXELS)
    )
    colorbar = _overlay_heatmap(mean_gray, np.linspace(0, 1, PANEL_SIZE_PIXELS)[None], scale)
    image.paste(colorbar, (0, FOOTER_TOP_PIXELS))
    label_xs = (0, PANEL_SIZE_PIXELS // 2, PANEL_SIZE_PIXELS)
    label_y = FOOTER_TOP_PIXELS + COLORBAR_HEIGHT_PIXELS + 1
    anchors = ("la", "ma", "ra")  # Pillow's codes for left, middle and right, at the ascender.
    for x, anchor, label in zip(label_xs, anchors, scale.tick_labels, strict=True):
        ImageDraw.Draw(image).text((x, label_y), label, "black", _load_font(), anchor)
    return image


def _render_grad_cam_panels(
    gray_patch: Image.Image, maps: dict[str, SaliencyMap]
) -> dict[str, Panel]:
    """Renders each branch's Grad-CAM map on a common scale, so that weak evidence looks faint."""
    scale_max = max(MIN_GRAD_CAM_RANGE_LOGITS, *(float(cam.max()) for cam in maps.values()))
    scale = _ColorScale(GRAD_CAM_COLORMAP, ("0", "logits", f"{scale_max:.1f}"))
    return {
        branch: (
            f"Grad-CAM, {branch} branch\npeak {cam.max():.2f} logits",
            _render_heatmap_with_colorbar(gray_patch, cam / scale_max, scale),
        )
        for branch, cam in maps.items()
    }


def _render_attention_panels(
    gray_patch: Image.Image, title: str, stage_maps: Iterable[SaliencyMap]
) -> list[Panel]:
    """Renders each stage's attention as a log ratio to uniform attention.

    Uniform attention is then the neutral midpoint of the scale, at any map resolution.
    """
    scale = _ColorScale(
        ATTENTION_COLORMAP, (f"1/{MAX_ATTENTION_RATIO}", "uniform", f"{MAX_ATTENTION_RATIO} x")
    )
    panels = []
    for stage, attention in enumerate(stage_maps, 1):
        ratios = attention * attention.size
        clipped_ratios = ratios.clip(1 / MAX_ATTENTION_RATIO, MAX_ATTENTION_RATIO)
        normalized_map = 0.5 + np.log(clipped_ratios) / np.log(MAX_ATTENTION_RATIO**2)
        caption = f"{title}\nstage {stage}, peak {ratios.max():.2f}x uniform"
        panels.append((caption, _render_heatmap_with_colorbar(gray_patch, normalized_map, scale)))
    return panels


def _render_patch_panel(patch: Image.Image, explanation: Explanation) -> Panel:
    """Renders `patch` with the prediction as its caption, and the Grad-CAM target below it."""
    probability = explanation.probabilities[explanation.classes.index(explanation.prediction)]
    status = "Out-of-distribution" if explanation.is_ood else "Predicted"
    predicted_class = truncate_middle(explanation.prediction, MAX_CLASS_NAME_LENGTH)
    target_class = truncate_middle(explanation.target, MAX_CLASS_NAME_LENGTH)
    image = ImageOps.expand(patch, (0, 0, 0, FOOTER_HEIGHT_PIXELS), "white")
    footer = f"Grad-CAM is evidence for\n{target_class}"
    ImageDraw.Draw(image).text((0, FOOTER_TOP_PIXELS), footer, "black", _load_font())
    return f"{status} ({probability:.3f})\n{predicted_class}", image


def render_explanation(explanation: Explanation) -> Image.Image:
    """Renders the patch, then a row for each branch: its Grad-CAM, and its attention by stage."""
    patch = Image.fromarray(explanation.patch).resize(
        (PANEL_SIZE_PIXELS, PANEL_SIZE_PIXELS), Image.Resampling.BICUBIC
    )
    gray_patch = patch.convert("L").convert("RGB")
    grad_cam_panels = _render_grad_cam_panels(gray_patch, explanation.grad_cam)
    rows = [
        [
            grad_cam_panels[branch],
            *_render_attention_panels(gray_patch, title, explanation.attention.get(direction, ())),
        ]
        for branch, (direction, title) in ATTENTION_PANELS_BY_BRANCH.items()
        if branch in grad_cam_panels
    ]
    if not explanation.attention:
        rows = [list(grad_cam_panels.values())]

    cell_width = PANEL_SIZE_PIXELS + PANEL_GAP_PIXELS
    cell_height = (
        CAPTION_HEIGHT_PIXELS + PANEL_SIZE_PIXELS + FOOTER_HEIGHT_PIXELS + PANEL_GAP_PIXELS
    )
    column_count = 1 + max(map(len, rows))
    figure_size = (
        PANEL_GAP_PIXELS + cell_width * column_count,
        PANEL_GAP_PIXELS + cell_height * len(rows),
    )
    figure = Image.new("RGB", figure_size, "white")

    def draw_panel(panel: Panel, row_index: int, column_index: int) -> None:
        caption, image = panel
        left = PANEL_GAP_PIXELS + column_index * cell_width
        top = PANEL_GAP_PIXELS + row_index * cell_height
        ImageDraw.Draw(figure).text((left, top), caption, "black", _load_font())
        figure.paste(image, (left, top + CAPTION_HEIGHT_PIXELS))

    draw_panel(_render_patch_panel(patch, explanation), row_index=0, column_index=0)
    for row_index, row in enumerate(rows):
        for column_index, panel in enumerate(row, 1):
            draw_panel(panel, row_index, column_index)
    return figure
