"""Reads a slide's annotations as one geometry per class, and its region masks from images."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import shapely
from jaxtyping import Float, Int
from PIL import Image
from shapely.geometry.base import BaseGeometry

from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.imaging.decoding import UnreadableImageError, open_image
from lgffn_jax.slides.annotation_formats import AnnotationShape, read_annotation_shapes
from lgffn_jax.slides.reader import MAX_IN_MEMORY_PIXELS, BoundingBox
from lgffn_jax.slides.thumbnail import Mask, Thumbnail
from lgffn_jax.system.errors import UserError, format_name_suggestion, format_truncated_list

IGNORE_CLASS = "Ignore*"
UNCLASSIFIED_CLASS = "Unclassified"
REGION_OF_INTEREST_NAME = "region*"
"""The normalized name of the QuPath class that delimits an analysis, and labels no tissue."""
RESERVED_CLASS_NAMES = {
    **dict.fromkeys(("ignore*", "ignore"), IGNORE_CLASS),
    **dict.fromkeys(("", "unclassified", REGION_OF_INTEREST_NAME), UNCLASSIFIED_CLASS),
}
"""The reserved class that each of these normalized names denotes."""
MIN_NESTED_FRACTION = 0.95
"""The fraction of an annotation's area that must lie in a larger one for it to count as nested."""
EMPTY_POLYGON = shapely.Polygon()
MAX_UNSPLIT_TILE_COUNT = 16
MAX_UNSPLIT_VERTEX_COUNT = 200
"""`compute_intersection_areas` splits a polygon only if it exceeds both of these limits."""
MASK_ASPECT_RATIO_TOLERANCE = 0.01
"""The allowed relative difference between the aspect ratios of a mask image and its slide."""


@dataclasses.dataclass(frozen=True)
class Annotations:
    """The annotations of one slide, in level-0 pixels."""

    class_geometries: dict[str, BaseGeometry] = dataclasses.field(default_factory=dict)
    """Each class's geometry within the scanned region, minus `ignored_geometry`, sorted by name.

    Annotations without a class are under `UNCLASSIFIED_CLASS`.
    """
    ignored_geometry: BaseGeometry = EMPTY_POLYGON
    """The union of the annotations of `IGNORE_CLASS`."""
    notes: tuple[str, ...] = ()


def read_annotations(
    path: Path,
    bounds: BoundingBox,
    class_mapping: Mapping[str, str] | None = None,
    unannotated_label: str | None = None,
) -> Annotations:
    """Reads an annotation file, and merges its polygons by class.

    A classified contour takes precedence over the detections that overlap it. Detections without a
    class are used only if the file has no contour.

    Args:
        path: A GeoJSON or XML file.
        bounds: The slide's scanned region, to which the class geometries are clipped.
        class_mapping: New names of classes, by their names in the file. Classes that get the same
            name are merged.
        unannotated_label: The label that the caller gives the tissue outside every annotation.

    Raises:
        UnreadableImageError: If the file is unreadable, all its polygons lie outside `bounds`, or
            skipping a shape of another class would give its tissue `unannotated_label`.
    """
    shapes = read_annotation_shapes(path, (bounds.x, bounds.y))
    class_names = _resolve_class_names(shapes, class_mapping or {})
    geometries = np.array([shape.geometry for shape in shapes], object)
    scanned_box = shapely.box(bounds.x, bounds.y, bounds.x + bounds.width, bounds.y + bounds.height)
    has_area = shapely.area(geometries) > 0
    is_usable = has_area & shapely.intersects(geometries, scanned_box)
    if has_area.any() and not is_usable.any():
        raise UnreadableImageError(
            path, "its annotations have no area inside the slide. Does it belong to another slide?"
        )
    is_classified = class_names != UNCLASSIFIED_CLASS
    is_detection = np.array([shape.is_detection for shape in shapes], bool)
    is_region_of_interest = ~is_classified & np.array(
        [normalize_name(shape.class_name) == REGION_OF_INTEREST_NAME for shape in shapes], bool
    )
    is_contour = is_usable & ~is_detection
    is_skipped_detection = is_usable & is_detection & ~is_classified & is_contour.any()
    is_used_detection = is_usable & is_detection & ~is_skipped_detection

    merged_geometries = _merge_by_class(
        geometries[is_contour], class_names[is_contour], ~is_region_of_interest[is_contour]
    )
    if is_used_detection.any():
        contour_union = shapely.union_all([EMPTY_POLYGON, *geometries[is_contour & is_classified]])
        for class_name, geometry in _merge_by_class(
            geometries[is_used_detection],
            class_names[is_used_detection],
            is_classified[is_used_detection],
        ).items():
            contours = merged_geometries.get(class_name, EMPTY_POLYGON)
            merged_geometries[class_name] = contours | (geometry - contour_union)
    if unannotated_label:
        has_other_label = is_classified & np.array(
            [normalize_name(name) != normalize_name(unannotated_label) for name in class_names],
            bool,
        )
        is_skipped = has_other_label & ~is_usable & (class_names != IGNORE_CLASS)
        _validate_skipped_shapes(
            path,
            [shapes[index] for index in np.flatnonzero(is_skipped)],
            merged_geometries,
            unannotated_label,
        )
    ignored_geometry = merged_geometries.pop(IGNORE_CLASS, EMPTY_POLYGON)
    class_geometries: dict[str, BaseGeometry] = {}
    for class_name in sorted(merged_geometries):
        geometry = merged_geometries[class_name].difference(ignored_geometry) & scanned_box
        if polygons := get_polygons(geometry):
            class_geometries[class_name] = shapely.MultiPolygon(polygons)
    skipped_counts = {
        "Points and lines": (~has_area).sum(),
        "Detections without a class": is_skipped_detection.sum(),
        "Annotations outside the slide": (has_area & ~is_usable).sum(),
    }
    notes = tuple(
        f"{category} skipped: {count:,}." for category, count in skipped_counts.items() if count
    )
    return Annotations(class_geometries, ignored_geometry, notes)


def read_class_names(path: Path) -> set[str]:
    """Reads the names by which `--map` refers to the classes of the annotation file at `path`."""
    return set(_resolve_class_names(read_annotation_shapes(path, (0, 0)), {}))


def validate_mapped_names(mapped_names: Iterable[str], paths: Iterable[Path | None]) -> None:
    """Checks that each class that `--map` renames occurs in at least one annotation file.

    Args:
        mapped_names: The left-hand sides of `--map`.
        paths: Each slide's annotation file. An unreadable one is skipped, since its slide fails.

    Raises:
        UserError: If none of the readable files has one of `mapped_names`.
    """
    unknown_names = list(mapped_names)
    names_by_file = []
    for path in filter(None, paths):
        if not unknown_names:
            return
        with contextlib.suppress(UserError, OSError):
            names_by_file.append(read_class_names(path))
            file_keys = set(map(normalize_name, names_by_file[-1]))
            unknown_names = [
                name for name in unknown_names if normalize_name(name) not in file_keys
            ]
    if unknown_names and names_by_file:
        known_names = set().union(*names_by_file)
        hint = "The files have no annotations, so remove --map."
        if known_names:
            hint = format_name_suggestion(unknown_names[0], known_names)
        raise UserError(
            f"--map names the class {unknown_names[0]}, which no readable annotation file has. "
            f"{hint}"
        )


def _resolve_class_names(
    shapes: Iterable[AnnotationShape], class_mapping: Mapping[str, str]
) -> np.ndarray:
    """Returns each shape's class after `class_mapping`, in the first spelling that occurs."""
    new_names = {normalize_name(old_name): new_name for old_name, new_name in class_mapping.items()}
    canonical_names = dict(RESERVED_CLASS_NAMES)
    class_names = []
    for shape in shapes:
        name = " ".join(shape.class_name.split())
        name = RESERVED_CLASS_NAMES.get(normalize_name(name), name)
        name = new_names.get(normalize_name(name), name)
        class_names.append(canonical_names.setdefault(normalize_name(name), name))
    return np.array(class_names, object)


def _validate_skipped_shapes(
    path: Path,
    skipped_shapes: Iterable[AnnotationShape],
    class_geometries: Mapping[str, BaseGeometry],
    unannotated_label: str,
) -> None:
    """Raises `UnreadableImageError` unless each shape lies in a class other than the default.

    The tissue at any other of `skipped_shapes` would be mislabeled as `unannotated_label`.
    """
    covering_geometries = [
        geometry
        for class_name, geometry in class_geometries.items()
        if normalize_name(class_name) != normalize_name(unannotated_label)
    ]
    shapely.prepare(covering_geometries)
    uncovered_shapes = [
        shape
        for shape in skipped_shapes
        if not any(geometry.covers(shape.geometry) for geometry in covering_geometries)
    ]
    if not uncovered_shapes:
        return
    class_names = sorted({shape.class_name or UNCLASSIFIED_CLASS for shape in uncovered_shapes})
    first_points = shapely.get_coordinates(uncovered_shapes[0].geometry)
    location = "has no coordinates"
    if len(first_points):
        location = f"is at x {first_points[0, 0]:.0f}, y {first_points[0, 1]:.0f}"
    raise UnreadableImageError(
        path,
        f"shapes of the class {format_truncated_list(class_names)} that enclose no area of the "
        f"slide, such as points and open lines: {len(uncovered_shapes):,}. The first {location}. "
        f"--unannotated {unannotated_label} would mislabel the tissue that they mark. Replace them "
        "with closed contours, delete them, or remove --unannotated. If a class marks no lesion, "
        "add --map CLASS=Ignore",
    )


def _merge_by_class(
    geometries: np.ndarray, class_names: np.ndarray, is_subtractable: np.ndarray
) -> dict[str, BaseGeometry]:
    """Returns the union of each class's `geometries`, minus those of other classes nested in them.

    A nested annotation marks an exception to the one around it, if `is_subtractable` is true for
    it. Nothing is subtracted from `IGNORE_CLASS`.
    """
    outer_indices, inner_indices = shapely.STRtree(geometries).query(geometries, "intersects")
    areas = shapely.area(geometries)
    is_candidate = (
        (class_names[outer_indices] != class_names[inner_indices])
        & (class_names[outer_indices] != IGNORE_CLASS)
        & (areas[inner_indices] < MIN_NESTED_FRACTION * areas[outer_indices])
        & is_subtractable[inner_indices]
    )
    outer_indices, inner_indices = outer_indices[is_candidate], inner_indices[is_candidate]
    overlap_areas = shapely.area(
        shapely.intersection(geometries[outer_indices], geometries[inner_indices])
    )
    is_nested = overlap_areas >= MIN_NESTED_FRACTION * areas[inner_indices]
    result = geometries.copy()
    for outer_index in np.unique(outer_indices[is_nested]):
        nested_indices = inner_indices[is_nested & (outer_indices == outer_index)]
        result[outer_index] -= shapely.union_all(geometries[nested_indices])
    return {name: shapely.union_all(result[class_names == name]) for name in set(class_names)}


def get_polygons(geometry: BaseGeometry) -> list[shapely.Polygon]:
    """Returns the polygons of `geometry`, without the lines and points that clipping can leave."""
    return [polygon for polygon in shapely.get_parts(shapely.get_parts(geometry)) if polygon.area]


def create_box_polygons(boxes: Int[np.ndarray, "tiles 4"]) -> np.ndarray:
    """Converts rows of (x, y, width, height) to an array of shapely rectangles."""
    return shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T)


def compute_intersection_areas(
    geometry: BaseGeometry, boxes: Int[np.ndarray, "tiles 4"]
) -> Float[np.ndarray, " tiles"]:
    """Computes the exact area of `geometry` in each box (x, y, width, height).

    For speed, only the boxes on a polygon's boundary are intersected with it, and a complex polygon
    is first split recursively into pieces with few vertices.
    """
    areas = np.zeros(len(boxes))
    box_polygons = create_box_polygons(boxes)
    box_tree = shapely.STRtree(box_polygons)

    def add_boundary_areas(polygon: BaseGeometry, indices: np.ndarray) -> None:
        """Adds to `areas` the area of `polygon` in each of the boxes at `indices`."""
        if (
            len(indices) > MAX_UNSPLIT_TILE_COUNT
            and shapely.get_num_coordinates(polygon) > MAX_UNSPLIT_VERTEX_COUNT
        ):
            longest_axis = np.ptp(boxes[indices, :2], axis=0).argmax()
            order = np.argsort(boxes[indices, longest_axis])
            for half_indices in np.array_split(indices[order], 2):
                half_bounds = shapely.box(*shapely.total_bounds(box_polygons[half_indices]))
                add_boundary_areas(polygon & half_bounds, half_indices)
        else:
            areas[indices] += shapely.area(shapely.intersection(box_polygons[indices], polygon))

    for polygon in get_polygons(geometry):
        interior_indices = box_tree.query(polygon, "contains")
        areas[interior_indices] += shapely.area(box_polygons[interior_indices])
        boundary_indices = np.setdiff1d(box_tree.query(polygon, "intersects"), interior_indices)
        add_boundary_areas(polygon, boundary_indices)
    return areas


def rasterize_polygons(polygons: Iterable[shapely.Polygon], thumbnail: Thumbnail) -> Mask:
    """Returns a mask of the thumbnail pixels whose centers lie in any of the level-0 `polygons`."""
    mask = np.zeros_like(thumbnail.scanned_mask)
    bounds = thumbnail.bounds
    width, height = thumbnail.size
    x_centers = bounds.x + (np.arange(width) + 0.5) * bounds.width / width
    y_centers = bounds.y + (np.arange(height) + 0.5) * bounds.height / height
    for polygon in polygons:
        min_x, min_y, max_x, max_y = polygon.bounds
        columns = slice(*np.searchsorted(x_centers, (min_x, max_x)))
        rows = slice(*np.searchsorted(y_centers, (min_y, max_y)))
        shapely.prepare(polygon)
        mask[rows, columns] |= shapely.intersects_xy(
            polygon, x_centers[columns], y_centers[rows, None]
        )
    return mask


def read_region_mask(path: Path, thumbnail: Thumbnail, slide_size: tuple[int, int]) -> Mask:
    """Reads a mask image at the thumbnail's size. Pixels that are black or transparent are False.

    The image may cover the scanned region or the whole slide, whose level-0 (width, height) is
    `slide_size`. Its aspect ratio determines which.

    Raises:
        UnreadableImageError: If the image is unreadable, or its aspect ratio matches neither.
    """
    with open_image(path, MAX_IN_MEMORY_PIXELS, "Save the mask at a lower resolution") as image:
        if image.has_transparency_data:
            black = Image.new("RGBA", image.size, "black")
            pixels = np.asarray(Image.alpha_composite(black, image.convert("RGBA")).convert("RGB"))
        else:
            pixels = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
        # JPEG compression adds noise to black pixels.
        threshold = pixels.max() / 2 if image.format == "JPEG" else 0
    mask = Image.fromarray((np.atleast_3d(pixels) > threshold).any(2))
    x, y, width, height = thumbnail.bounds
    # For each possible extent of the mask: its level-0 size, and the scanned region's offset in it.
    candidate_extents = ((width, height), (0, 0)), (slide_size, (x, y))
    for extent_size, (left, top) in candidate_extents:
        x_scale, y_scale = np.divide(mask.size, extent_size)
        if abs(x_scale / y_scale - 1) <= MASK_ASPECT_RATIO_TOLERANCE + 1 / min(mask.size):
            box = left * x_scale, top * y_scale, (left + width) * x_scale, (top + height) * y_scale
            clipped_box = tuple(np.minimum(box, (*mask.size, *mask.size)).tolist())
            resized = mask.convert("L").resize(thumbnail.size, Image.Resampling.BOX, clipped_box)
            return np.asarray(resized) > 127
    raise UnreadableImageError(
        path,
        f"the mask's aspect ratio, {mask.width} x {mask.height}, doesn't match the slide's, "
        f"{width} x {height}",
    )
