"""Writes a slide's tile scores as CSV, and as GeoJSON in QuPath's detection format."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib import colors

from lgffn_jax.inference.tile_scores import TileAttribution, TileScores
from lgffn_jax.reports.columns import get_prediction_columns
from lgffn_jax.reports.plotting import get_class_colors
from lgffn_jax.slides.reader import BoundingBox
from lgffn_jax.system.atomic_io import write_atomically
from lgffn_jax.system.tables import write_csv


class TileTable(NamedTuple):
    """The per-tile results of one slide, as both export formats need them."""

    classes: Sequence[str]
    columns: Sequence[str]
    """The column name for `class_indices`, then one for each column of `values`."""
    boxes: Int[np.ndarray, "tiles 4"] | None
    """The x, y, width and height of each tile in level-0 pixels, or None if they are unknown."""
    class_indices: Int[np.ndarray, " tiles"]
    values: Float[np.ndarray, "tiles values"]
    is_ood: Bool[np.ndarray, " tiles"] | None

    def iter_rows(self) -> Iterator[tuple[list[int], int, list[float], bool | None]]:
        """Yields each tile's box (empty if unknown), class index, values and OOD flag."""
        rows = zip(self.class_indices, self.values, strict=True)
        for tile_index, (class_index, values) in enumerate(rows):
            box = [] if self.boxes is None else self.boxes[tile_index].tolist()
            is_ood = None if self.is_ood is None else bool(self.is_ood[tile_index])
            yield box, int(class_index), values.tolist(), is_ood


def build_tile_score_table(scores: TileScores) -> TileTable:
    """Tabulates each tile's predicted class and probabilities from a patch-level model."""
    return TileTable(
        classes=scores.classes,
        columns=get_prediction_columns(scores.classes),
        boxes=scores.tiles.boxes,
        class_indices=scores.predictions,
        values=scores.probabilities,
        is_ood=scores.ood_mask,
    )


def build_attribution_table(
    attribution: TileAttribution, boxes: Int[np.ndarray, "tiles 4"] | None
) -> TileTable:
    """Tabulates each tile's class with the most evidence, its evidence and its attention weight."""
    return TileTable(
        classes=attribution.classes,
        columns=["favours", *(f"evidence_{name}" for name in attribution.classes), "attention"],
        boxes=boxes,
        class_indices=attribution.evidence.argmax(1),
        values=np.column_stack([attribution.evidence, attribution.attention]),
        is_ood=attribution.ood_mask,
    )


def write_tile_csv(table: TileTable, path: Path) -> None:
    """Writes one CSV row for each tile, with box columns only if `table` has boxes."""
    rows = (
        [*box, table.classes[class_index], *values, is_ood]
        for box, class_index, values, is_ood in table.iter_rows()
    )
    box_columns = () if table.boxes is None else BoundingBox._fields
    write_csv(path, [*box_columns, *table.columns, "unfamiliar"], rows)


def write_tile_geojson(table: TileTable, bounds: BoundingBox, path: Path) -> None:
    """Writes each tile as a QuPath detection, in coordinates relative to the slide's `bounds`."""
    classifications = [
        {"name": name, "color": [round(255 * channel) for channel in colors.to_rgb(color)]}
        for name, color in zip(table.classes, get_class_colors(len(table.classes)), strict=True)
    ]
    with write_atomically(path) as temp_path, temp_path.open("w", encoding="ascii") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for tile_index, (box, class_index, values, is_ood) in enumerate(table.iter_rows()):
            x, y, width, height = box
            left, top = x - bounds.x, y - bounds.y
            right, bottom = left + width, top + height
            ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
            measurements = dict(zip(table.columns[1:], values, strict=True))
            if is_ood is not None:
                measurements["unfamiliar"] = int(is_ood)
            feature = {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {
                    "objectType": "detection",
                    "classification": classifications[class_index],
                    "measurements": measurements,
                },
            }
            separator = "," if tile_index else ""
            file.write(f"{separator}\n{json.dumps(feature)}")
        file.write("\n]}\n")
