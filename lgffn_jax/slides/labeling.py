"""Labels each tile of a slide from the exact areas that its annotations cover."""

import dataclasses

import numpy as np
import shapely
from jaxtyping import Bool, Float

from lgffn_jax.slides.annotations import (
    UNCLASSIFIED_CLASS,
    Annotations,
    compute_intersection_areas,
    create_box_polygons,
    get_polygons,
)
from lgffn_jax.slides.grid import TileSet, build_centered_tiles, compute_mask_coverage
from lgffn_jax.slides.tiling import TiledSlide

DEFAULT_MIN_CLASS_FRACTION = 0.75
MIN_ANNOTATION_SQUARE_MICRONS = 10
"""The minimum area for a centered tile. A polygon smaller than a nucleus is a brush artifact."""
FRACTION_TOLERANCE = 1e-6

# The reasons for which a tile has no label.
REASON_MIXED = "mixed"
REASON_UNANNOTATED = "unannotated"
REASON_IGNORED = "ignored"
REASON_UNCLASSIFIED = "unclassified"


@dataclasses.dataclass(frozen=True)
class LabeledTiles:
    """The tiles of a slide, each with a label or a reason for its exclusion."""

    tiles: TileSet
    """The grid's tiles and those centered on small annotations, in read order."""
    classes: tuple[str, ...]
    class_areas: Float[np.ndarray, "tiles classes"]
    """The area of each tile that each class's annotations cover, in level-0 pixels."""
    labels: np.ndarray
    """Each tile's class name, or "" if it is excluded."""
    exclusion_reasons: np.ndarray
    """A `REASON_*` value for each excluded tile, and "" for each labeled one."""
    is_centered: Bool[np.ndarray, " tiles"]
    """Whether each tile is an extra one, centered on an annotation.

    These overlap the grid, so their `tiles.tissue_areas` is 0. Exclude them from sums of areas.
    """
    notes: list[str]


def label_tiles(
    tiled_slide: TiledSlide,
    annotations: Annotations,
    min_class_fraction: float = DEFAULT_MIN_CLASS_FRACTION,
    unannotated_label: str | None = None,
) -> LabeledTiles:
    """Labels a slide's tiles, and adds a centered tile for each annotation that the grid misses.

    Args:
        tiled_slide: The slide and its grid.
        annotations: The slide's annotations.
        min_class_fraction: The fraction of a tile that a class must cover to become its label. The
            other classes together must cover less than that class does, and at most
            `1 - min_class_fraction`.
        unannotated_label: The label of the tiles that no annotation overlaps. None excludes them.
    """
    classes = tuple(name for name in annotations.class_geometries if name != UNCLASSIFIED_CLASS)
    grid = tiled_slide.tiles
    tile_areas = grid.boxes[:, 2:].prod(1)
    class_areas, ignored_areas, unclassified_areas = _compute_annotated_areas(
        annotations, classes, grid
    )
    class_fractions = class_areas / tile_areas[:, None]
    top_fractions = class_fractions.max(1, initial=0)
    other_class_fractions = class_fractions.sum(1) - top_fractions
    is_pure = (
        (top_fractions >= min_class_fraction - FRACTION_TOLERANCE)
        & (other_class_fractions <= 1 - min_class_fraction + FRACTION_TOLERANCE)
        & (top_fractions > other_class_fractions)
    )
    labels = np.full(len(grid), "", object)
    for class_index, class_name in enumerate(classes):
        labels[is_pure & (class_fractions[:, class_index] == top_fractions)] = class_name
    exclusion_reasons = np.select(
        [
            is_pure,
            top_fractions > FRACTION_TOLERANCE,
            ignored_areas > FRACTION_TOLERANCE * tile_areas,
            unclassified_areas > FRACTION_TOLERANCE * tile_areas,
        ],
        ["", REASON_MIXED, REASON_IGNORED, REASON_UNCLASSIFIED],
        REASON_UNANNOTATED,
    ).astype(object)

    centered_tiles, centered_labels, rejected_count = _build_tiles_for_missed_annotations(
        tiled_slide, annotations, classes, labels
    )
    if unannotated_label is not None:
        is_unannotated = exclusion_reasons == REASON_UNANNOTATED
        labels[is_unannotated] = unannotated_label
        exclusion_reasons[is_unannotated] = ""

    # A centered tile that coincides with a grid tile replaces it, and inherits its tissue area.
    tiles = centered_tiles.concatenate(grid)
    _, first_indices, origin_ids = np.unique(
        tiles.origins, axis=0, return_index=True, return_inverse=True
    )
    tissue_areas = np.bincount(origin_ids, tiles.tissue_areas)[origin_ids]
    tiles = dataclasses.replace(tiles, tissue_areas=tissue_areas)
    has_unique_origin = np.bincount(origin_ids)[origin_ids] == 1
    is_centered = (np.arange(len(tiles)) < len(centered_tiles)) & has_unique_origin
    first_indices = np.sort(first_indices)
    rows = first_indices[tiles.select_rows(first_indices).read_order]

    centered_class_areas, _, _ = _compute_annotated_areas(annotations, classes, centered_tiles)
    centered_reasons = [""] * len(centered_tiles)
    notes = list(annotations.notes)
    if rejected_count:
        notes.append(
            "Annotations without a tile because of background, ink or another class: "
            f"{rejected_count:,}."
        )
    return LabeledTiles(
        tiles=tiles.select_rows(rows),
        classes=classes,
        class_areas=np.vstack([centered_class_areas, class_areas])[rows],
        labels=np.array([*centered_labels, *labels], object)[rows],
        exclusion_reasons=np.array([*centered_reasons, *exclusion_reasons], object)[rows],
        is_centered=is_centered[rows],
        notes=notes,
    )


def _compute_annotated_areas(
    annotations: Annotations, classes: tuple[str, ...], tiles: TileSet
) -> tuple[Float[np.ndarray, "tiles classes"], np.ndarray, np.ndarray]:
    """Returns each tile's area per class, ignored area and unclassified area, in level-0 pixels."""
    geometries = (
        *(annotations.class_geometries[name] for name in classes),
        annotations.ignored_geometry,
        annotations.class_geometries.get(UNCLASSIFIED_CLASS, shapely.Polygon()),
    )
    areas = np.stack(
        [compute_intersection_areas(geometry, tiles.boxes) for geometry in geometries], 1
    )
    return areas[:, :-2], areas[:, -2], areas[:, -1]


def _build_tiles_for_missed_annotations(
    tiled_slide: TiledSlide,
    annotations: Annotations,
    classes: tuple[str, ...],
    grid_labels: np.ndarray,
) -> tuple[TileSet, list[str], int]:
    """Centers a tile on each annotation that no grid tile with its label overlaps.

    A tile is rejected if it has ink or no tissue, or if its class has no more than half of its
    annotated area, counting what is ignored but not what is unclassified.

    Returns:
        The accepted tiles, their labels, and the number of rejected tiles.
    """
    grid = tiled_slide.tiles
    thumbnail = tiled_slide.thumbnail
    accepted_tiles = grid.select_rows(np.arange(0))
    accepted_labels = []
    rejected_count = 0
    for class_index, class_name in enumerate(classes):
        tile_tree = shapely.STRtree(create_box_polygons(grid.boxes[grid_labels == class_name]))
        missed_polygons = [
            polygon
            for polygon in get_polygons(annotations.class_geometries[class_name])
            if polygon.area * tiled_slide.mpp**2 >= MIN_ANNOTATION_SQUARE_MICRONS
            and not _has_overlap(tile_tree, polygon)
        ]
        centers = np.array([_find_interior_center(polygon) for polygon in missed_polygons], object)
        tiles = build_centered_tiles(shapely.get_coordinates(centers), grid, thumbnail)
        class_areas, ignored_areas, _ = _compute_annotated_areas(annotations, classes, tiles)
        is_majority = 2 * class_areas[:, class_index] > class_areas.sum(1) + ignored_areas
        has_tissue = compute_mask_coverage(tiles, tiled_slide.tissue_mask, thumbnail) > 0
        is_accepted = is_majority & has_tissue & ~tiled_slide.has_ink(tiles)
        accepted_tiles = accepted_tiles.concatenate(tiles.select_rows(is_accepted))
        accepted_labels += [class_name] * is_accepted.sum()
        rejected_count += int((~is_accepted).sum())
    return accepted_tiles, accepted_labels, rejected_count


def _has_overlap(tile_tree: shapely.STRtree, polygon: shapely.Polygon) -> bool:
    """Returns whether any tile in `tile_tree` shares area with `polygon`, and not just an edge."""
    return len(tile_tree.query(polygon, "intersects")) != len(tile_tree.query(polygon, "touches"))


def _find_interior_center(polygon: shapely.Polygon) -> shapely.Point:
    """Returns the centroid of `polygon` if it lies inside, or else another interior point."""
    return polygon.centroid if polygon.contains(polygon.centroid) else polygon.point_on_surface()
