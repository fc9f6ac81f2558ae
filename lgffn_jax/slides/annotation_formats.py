"""Parses annotation files: QuPath's GeoJSON, and the XML of ASAP, Aperio ImageScope and HALO."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree
from shapely import affinity
from shapely.geometry.base import BaseGeometry

from lgffn_jax.imaging.decoding import UnreadableImageError

XML_SUFFIXES = {".xml", ".annotations"}
ANNOTATION_SUFFIXES = {".geojson", ".json", *XML_SUFFIXES}
MAX_ANNOTATION_FILE_BYTES = 256 << 20
MAX_COORDINATE_PIXELS = 1e9
"""The bound on a coordinate's magnitude, far above the size of any slide."""
QUPATH_DETECTION_TYPES = {
    "detection",
    "cell",
    "tile",
    "PathDetectionObject",
    "PathCellObject",
    "PathTileObject",
}
# The values of a region's Type attribute: a number in ImageScope, and a name in HALO.
RECTANGLE_REGION_TYPES = {"1", "Rectangle"}
ELLIPSE_REGION_TYPES = {"2", "Ellipse"}
MARKER_REGION_TYPES = {"3", "5", "Pin"}
"""The region types of arrows and points."""
RULER_REGION_TYPES = {"4", "Ruler"}
MAX_JOIN_DISTANCE_PIXELS = 30
"""The maximum distance between two endpoints that are joined. ASAP uses the same value."""
MAX_GAP_TO_LENGTH_RATIO = 0.25
"""The maximum distance between the endpoints of a closed stroke, relative to its length."""
MAX_GAP_TO_EDGE_RATIO = 2
"""The maximum length of a polygon's implicit closing edge, relative to its longest other edge."""
ELLIPSE_VERTEX_COUNT = 256
MALFORMED_FILE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    ParseError,
    shapely.errors.ShapelyError,
)
"""The exceptions that parsing a malformed annotation file can raise."""


class _OpenNegativeRegionError(Exception):
    """The error for a negative region that encloses no area. Its argument is the layer's name."""


class AnnotationShape(NamedTuple):
    """One shape of an annotation file."""

    class_name: str
    """The class name as written in the file, or "" if the shape has no class. A ruler has none."""
    geometry: BaseGeometry
    """Polygons if the shape has an area. Otherwise points, a line or an empty geometry."""
    is_detection: bool = False
    """Whether it is a QuPath detection, such as a cell or a tile, rather than an annotation."""


def read_annotation_shapes(path: Path, scanned_origin: tuple[int, int]) -> list[AnnotationShape]:
    """Reads the shapes of an annotation file, in level-0 pixels from the slide's top-left corner.

    Args:
        path: A GeoJSON or XML file.
        scanned_origin: The (x, y) of the scanned region's top-left corner. All coordinates are
            relative to it except ASAP's, which are relative to the slide's corner.

    Raises:
        UnreadableImageError: If the file is too large, malformed or in an unsupported format.
    """
    if path.suffix.lower() not in ANNOTATION_SUFFIXES:
        raise UnreadableImageError(
            path, "not GeoJSON or XML. In QuPath, use Export objects as GeoJSON"
        )
    if path.stat().st_size > MAX_ANNOTATION_FILE_BYTES:
        raise UnreadableImageError(
            path,
            f"over the limit of {MAX_ANNOTATION_FILE_BYTES >> 20} MB. Export the annotations "
            "without cells",
        )
    is_xml = path.suffix.lower() in XML_SUFFIXES
    try:
        if is_xml:
            root = ElementTree.parse(path).getroot()
            if root.tag == "ASAP_Annotations":
                return list(_parse_asap_xml(root))
            if root.tag != "Annotations":
                raise ValueError(f"the root element is <{root.tag}>")
            shapes = list(_parse_imagescope_xml(root))
        else:
            shapes = _join_strokes(list(_parse_qupath_geojson(json.loads(path.read_bytes()), {})))
    except DefusedXmlException:
        raise UnreadableImageError(path, "XML with entities, which are not supported") from None
    except _OpenNegativeRegionError as error:
        raise UnreadableImageError(
            path, f"a negative region of the layer {error} is an open line. Close it or delete it"
        ) from None
    except MALFORMED_FILE_ERRORS as error:
        expected_format = "the XML of HALO, ASAP or ImageScope" if is_xml else "GeoJSON polygons"
        raise UnreadableImageError(
            path, f"not {expected_format} ({type(error).__name__}: {error})"
        ) from None
    return [
        shape._replace(geometry=affinity.translate(shape.geometry, *scanned_origin))
        for shape in shapes
    ]


def _parse_points(coordinates: Any) -> np.ndarray:
    """Converts a list of coordinates to an (N, 2) array of x and y, and validates their range."""
    points = np.asarray(coordinates, float)[:, :2] if len(coordinates) else np.empty((0, 2))
    if not (abs(points) < MAX_COORDINATE_PIXELS).all():
        raise ValueError("a coordinate is missing or out of range")
    return points


def _create_valid_polygon(exterior: np.ndarray, *holes: np.ndarray) -> BaseGeometry:
    """Creates a polygon and repairs it, since a hand-drawn contour often intersects itself.

    If the polygon has no area, the result is the points of `exterior`.
    """
    if len(exterior) >= 3:
        polygon = shapely.Polygon(exterior, [hole for hole in holes if len(hole) >= 3])
        polygon = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
        if polygon.area:
            return polygon
    return shapely.MultiPoint(exterior)


def _create_stroke(points: np.ndarray) -> BaseGeometry:
    """Creates a line through `points`, or just the points if there are fewer than two."""
    return shapely.LineString(points) if len(points) >= 2 else shapely.MultiPoint(points)


def _is_closed(points: np.ndarray) -> bool:
    """Returns whether the stroke through `points` ends where it starts, within the tolerances."""
    gap = math.dist(points[0], points[-1])
    length = np.hypot(*np.diff(points, axis=0).T).sum()
    return bool(gap <= min(MAX_JOIN_DISTANCE_PIXELS, MAX_GAP_TO_LENGTH_RATIO * length))


def _join_strokes(shapes: Sequence[AnnotationShape]) -> list[AnnotationShape]:
    """Joins the lines among `shapes` end to end, and converts the closed ones to polygons.

    Lines of two different classes are never joined. A line without a class takes that of the line
    to which it is joined.
    """
    result = []
    strokes = []
    for shape in shapes:
        if not isinstance(shape.geometry, shapely.LineString):
            result.append(shape)
        elif _is_closed(points := shapely.get_coordinates(shape.geometry)):
            result.append(shape._replace(geometry=_create_valid_polygon(points)))
        else:
            strokes.append(shape)
    stroke_points = [shapely.get_coordinates(stroke.geometry) for stroke in strokes]
    # Stroke i starts at endpoint 2 * i, and ends at endpoint 2 * i + 1.
    endpoints = np.reshape([points[[0, -1]] for points in stroke_points], (-1, 2))
    endpoint_tree = shapely.STRtree(shapely.points(endpoints))
    is_used = np.zeros(len(strokes), bool)

    def extend_stroke(class_name: str, points: np.ndarray) -> tuple[str, np.ndarray]:
        """Appends the nearest unused stroke to `points`, until they close or none is in range."""
        while not _is_closed(points):
            nearby_indices = endpoint_tree.query(
                shapely.Point(points[-1]), "dwithin", MAX_JOIN_DISTANCE_PIXELS
            )
            candidates = [
                (math.dist(points[-1], endpoints[index]), index)
                for index in nearby_indices.tolist()
                if not is_used[index // 2]
                and (not class_name or strokes[index // 2].class_name in ("", class_name))
            ]
            if not candidates:
                break
            stroke_index, is_reversed = divmod(min(candidates)[1], 2)
            is_used[stroke_index] = True
            class_name = class_name or strokes[stroke_index].class_name
            points = np.vstack([points, stroke_points[stroke_index][:: -1 if is_reversed else 1]])
        return class_name, points

    for index, stroke in enumerate(strokes):
        if is_used[index]:
            continue
        is_used[index] = True
        class_name, points = extend_stroke(stroke.class_name, stroke_points[index])
        class_name, points = extend_stroke(class_name, points[::-1])
        geometry = _create_valid_polygon(points) if _is_closed(points) else _create_stroke(points)
        result.append(stroke._replace(class_name=class_name, geometry=geometry))
    return result


def _parse_qupath_geojson(node: Any, properties: dict[str, Any]) -> Iterator[AnnotationShape]:
    """Yields the shapes under a GeoJSON `node`. `properties` are the enclosing feature's."""
    if isinstance(node, list):
        for child in node:
            yield from _parse_qupath_geojson(child, properties)
    elif node["type"] == "FeatureCollection":
        yield from _parse_qupath_geojson(node["features"], properties)
    elif node["type"] == "GeometryCollection":
        yield from _parse_qupath_geojson(node["geometries"], properties)
    elif node["type"] == "Feature":
        feature_properties = {"id": node.get("id"), **(node.get("properties") or {})}
        geometry_node = node["geometry"] or {"type": "MultiPoint", "coordinates": []}
        yield from _parse_qupath_geojson(geometry_node, feature_properties)
    elif "coordinates" not in node:
        raise ValueError(f"an object of type {node['type']} has no coordinates")
    else:
        class_name = _parse_classification(properties.get("classification"))
        object_types = {str(properties.get(key)) for key in ("objectType", "object_type", "id")}
        is_detection = bool(object_types & QUPATH_DETECTION_TYPES)
        for geometry in _parse_geojson_geometry(node["type"], node["coordinates"]):
            yield AnnotationShape(class_name, geometry, is_detection)


def _parse_classification(classification: Any) -> str:
    """Returns the class name in a `classification` property, or "" if it is null.

    The property is a name, an object, or the JSON text to which GIS libraries convert an object.
    """
    if isinstance(classification, str) and classification.lstrip().startswith("{"):
        classification = json.loads(classification)
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    return "" if classification is None else str(classification)


def _parse_geojson_geometry(geometry_type: str, coordinates: Any) -> list[BaseGeometry]:
    """Returns the polygons or lines of a GeoJSON geometry, or its points as one geometry."""
    parts = coordinates if geometry_type.startswith("Multi") else [coordinates]
    match geometry_type.removeprefix("Multi"):
        case "Point":
            return [shapely.MultiPoint(_parse_points(parts))]
        case "LineString":
            return [_create_stroke(_parse_points(part)) for part in parts]
        case "Polygon":
            polygons = [_create_valid_polygon(*map(_parse_points, rings)) for rings in parts]
            # A collapsed part beside parts with an area is a brush artifact, not a shape.
            return [polygon for polygon in polygons if polygon.area] or polygons
    raise ValueError(f"unknown geometry type {geometry_type!r}")


def _parse_xml_vertices(vertices: Iterable[Element]) -> np.ndarray:
    """Reads the X and Y attributes of `vertices` into an (N, 2) array.

    ASAP and ImageScope both write a decimal comma in locales that use one.
    """
    return _parse_points(
        [[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices]
    )


def _parse_asap_xml(root: Element) -> Iterator[AnnotationShape]:
    """Yields the shapes of an ASAP file, with each annotation's group as its class."""
    for annotation in root.iter("Annotation"):
        group = annotation.get("PartOfGroup", "None")
        annotation_type = annotation.get("Type", "").casefold()
        points = _parse_xml_vertices(
            sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        )
        if annotation_type in ("dot", "pointset", "measurement"):
            geometry = shapely.MultiPoint(points)
        else:
            geometry = _create_valid_polygon(points)
        has_class = group != "None" and annotation_type != "measurement"
        yield AnnotationShape(group if has_class else "", geometry)


def _parse_imagescope_xml(root: Element) -> Iterator[AnnotationShape]:
    """Yields the regions of an ImageScope or HALO file, minus their layer's negative regions."""
    if root.find(".//Annotation//Region") is None and root.find(".//*[@X]") is not None:
        raise ValueError("it has coordinates, but no <Region> in an <Annotation>")
    for layer_number, layer in enumerate(root.iter("Annotation"), 1):
        layer_name = layer.get("Name", "")
        default_name = _get_user_attribute(layer) or f"Layer {layer.get('Id', layer_number)}"
        positive_shapes, negative_shapes = [], []
        for region in layer.iter("Region"):
            geometry = _parse_imagescope_region(region)
            if region.get("Type") in RULER_REGION_TYPES:
                yield AnnotationShape("", geometry)
            elif region.get("NegativeROA") == "1":
                negative_shapes.append(AnnotationShape("", geometry))
            else:
                class_name = layer_name or region.get("Text") or _get_user_attribute(region)
                positive_shapes.append(AnnotationShape(class_name, geometry))
        holes = [_close_freehand_stroke(shape.geometry) for shape in _join_strokes(negative_shapes)]
        if any(isinstance(hole, shapely.LineString) for hole in holes):
            raise _OpenNegativeRegionError(layer_name or default_name)
        for shape in _join_strokes(positive_shapes):
            geometry = _close_freehand_stroke(shape.geometry)
            if geometry.area:
                # A region entirely inside a negative region is an island, and is retained.
                geometry -= shapely.union_all(
                    [hole for hole in holes if hole.area and not hole.covers(geometry)]
                )
            yield AnnotationShape(shape.class_name or default_name, geometry)


def _close_freehand_stroke(geometry: BaseGeometry) -> BaseGeometry:
    """Converts a line that is nearly closed to a polygon, and returns other geometries unchanged.

    The endpoints of an ImageScope contour may be hundreds of pixels apart, and a polygon may omit
    its closing edge. A line with a larger gap is not filled, since its interior is undefined.
    """
    if not isinstance(geometry, shapely.LineString):
        return geometry
    points = shapely.get_coordinates(geometry)
    edge_lengths = np.hypot(*np.diff(points, axis=0).T)
    max_gap = max(
        MAX_JOIN_DISTANCE_PIXELS,
        MAX_GAP_TO_LENGTH_RATIO * edge_lengths.sum(),
        MAX_GAP_TO_EDGE_RATIO * edge_lengths.max(),
    )
    if math.dist(points[0], points[-1]) > max_gap:
        return geometry
    return _create_valid_polygon(points)


def _get_user_attribute(element: Element) -> str:
    """Returns the first user-entered attribute of an ImageScope layer or region, or "".

    It skips the empty attribute named Description, which ImageScope adds by itself.
    """
    for attribute in element.iterfind("Attributes/Attribute"):
        text = attribute.get("Value") or attribute.get("Name")
        if text and text != "Description":
            return text
    return ""


def _parse_imagescope_region(region: Element) -> BaseGeometry:
    """Returns the polygon of a rectangle or ellipse, a marker's points, or a freehand line."""
    region_type = region.get("Type")
    points = _parse_xml_vertices([*region.iter("Vertex"), *region.iter("V")])
    if region_type in MARKER_REGION_TYPES | RULER_REGION_TYPES or len(points) < 2:
        return shapely.MultiPoint(points)
    top_left, bottom_right = points.min(0), points.max(0)
    if region_type in ELLIPSE_REGION_TYPES and len(points) <= 4:
        # The points are the corners of the ellipse's bounding box.
        angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
        unit_circle = np.stack([np.cos(angles), np.sin(angles)], 1)
        points = (top_left + bottom_right + unit_circle * (bottom_right - top_left)) / 2
    elif region_type in RECTANGLE_REGION_TYPES and len(points) == 2:
        points = shapely.get_coordinates(shapely.box(*top_left, *bottom_right))
    elif region_type not in ELLIPSE_REGION_TYPES | RECTANGLE_REGION_TYPES:
        return _create_stroke(points)
    return _create_valid_polygon(points)
