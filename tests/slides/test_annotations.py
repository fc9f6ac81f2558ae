"""Tests the parsing of annotation files, and how annotations select and label tiles."""

import json
import math

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from lgffn_jax.slides.annotations import (
    compute_intersection_areas,
    create_box_polygons,
    read_annotations,
)
from lgffn_jax.slides.labeling import label_tiles
from lgffn_jax.slides.reader import BoundingBox
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, tile_slide
from lgffn_jax.system.errors import UserError
from tests.support.annotation_files import (
    ANNOTATION_WRITERS,
    format_imagescope_region,
    make_qupath_feature,
    make_rectangle,
    write_asap_annotations,
    write_halo_layers,
    write_imagescope_layers,
    write_qupath_annotations,
    write_qupath_features,
)
from tests.support.synthetic_slides import make_slide_image, write_pyramidal_tiff

SLIDE_BOUNDS = BoundingBox(0, 0, 200_000, 200_000)


def read_class_areas(path, class_mapping=None):
    annotations = read_annotations(path, SLIDE_BOUNDS, class_mapping)
    return {name: geometry.area for name, geometry in annotations.class_geometries.items()}


@pytest.fixture(scope="module")
def slide_file(tmp_path_factory):
    """A slide with tissue from (128, 96) to (384, 320)."""
    path = tmp_path_factory.mktemp("slide") / "a.tif"
    return SlideFile(write_pyramidal_tiff(path, make_slide_image()))


@pytest.fixture(scope="module")
def tiled_slide(slide_file):
    return tile_slide(slide_file, SlideSettings(16), 32)


def compute_tile_origins(slide_file, region_path):
    tiles = tile_slide(slide_file, SlideSettings(16), 32, region_path).tiles
    return sorted(map(tuple, tiles.origins.tolist()))


@pytest.mark.parametrize("format_name", ANNOTATION_WRITERS)
def test_every_format_gives_the_same_class_areas(tmp_path, format_name):
    annotations = [
        ("Tumör", make_rectangle(0, 0, 100, 100)),
        ("tumör", [[200, 0], [300, 100], [300, 0], [200, 100]]),  # Self-intersecting.
        ("Stroma", make_rectangle(10, 10, 30, 30)),
        ("Ignore*", make_rectangle(90, 0, 120, 100)),
        ("Stroma", [[5, 5]]),
        ("Stroma", [[5, 5], [50, 50]]),
    ]
    path = ANNOTATION_WRITERS[format_name](tmp_path / "a", annotations)
    assert read_class_areas(path) == {"Stroma": 400, "Tumör": 10_000 + 5000 - 400 - 1000}
    (note,) = read_annotations(path, SLIDE_BOUNDS).notes
    assert "Points and lines" in note
    assert "skipped: 2" in note
    assert read_class_areas(path, class_mapping={"stroma": "Tumör"}) == {"Tumör": 14_000}


def test_imagescope_ellipses_and_negative_regions_are_parsed(tmp_path):
    regions = [
        format_imagescope_region([[0, 0], [200, 100]], region_type=2),
        format_imagescope_region(make_rectangle(80, 30, 120, 70), is_negative=True),
        format_imagescope_region(make_rectangle(90, 40, 100, 50)),
        format_imagescope_region([[0, 0], [500, 500]], region_type=4),
    ]
    path = write_imagescope_layers(tmp_path / "a", [("", "".join(regions))])
    expected_area = math.pi * 5000 - 1600 + 100
    assert read_class_areas(path) == {"Layer 1": pytest.approx(expected_area, rel=1e-3)}


def test_asap_origin_is_the_slide_and_qupath_origin_is_the_scanned_region(tmp_path):
    bounds = BoundingBox(1000, 500, 100, 100)
    qupath_path = write_qupath_annotations(tmp_path / "a", [("x", make_rectangle(0, 0, 10, 10))])
    asap_path = write_asap_annotations(
        tmp_path / "a", [("x", make_rectangle("1000,0", 500, 1010, 510))]
    )
    for path in (qupath_path, asap_path):
        assert read_annotations(path, bounds).class_geometries["x"].bounds == (1000, 500, 1010, 510)


def test_halo_rectangles_ellipses_and_negative_regions_are_parsed(tmp_path):
    regions = [
        format_imagescope_region([[0, 0], [200, 100]], "Ellipse"),
        format_imagescope_region([[80, 30], [120, 70]], "Rectangle", is_negative=True),
        format_imagescope_region([[0, 0], [500, 500], [0, 500]], "Ruler"),
        format_imagescope_region([[50, 50]], "Pin"),
    ]
    path = write_halo_layers(tmp_path / "a", [("Tumor", "".join(regions))])
    annotations = read_annotations(path, SLIDE_BOUNDS, unannotated_label="normal")
    expected_area = math.pi * 5000 - 1600
    assert annotations.class_geometries["Tumor"].area == pytest.approx(expected_area, rel=1e-3)
    assert annotations.notes == ("Points and lines skipped: 2.",)


def test_classified_detections_are_used_except_under_classified_contours(tmp_path):
    cells = [
        make_qupath_feature(class_name, make_rectangle(x, 0, x + 10, 10), object_type="cell")
        for class_name, x in (("Tumor", 0), ("Tumor", 20), ("Tumor", 40), ("", 60))
    ]

    def read_areas_with(feature):
        return read_class_areas(write_qupath_features(tmp_path / "a", [*cells, feature]))

    point = make_qupath_feature("", [5, 5], "Point")
    assert read_areas_with(point) == {"Tumor": 300, "Unclassified": 100}
    contour = make_qupath_feature("Stroma", make_rectangle(0, 0, 25, 20))
    assert read_areas_with(contour) == {"Stroma": 500, "Tumor": 150}
    parent_region = make_qupath_feature("", make_rectangle(0, 0, 100, 20))
    assert read_areas_with(parent_region)["Tumor"] == 300


@pytest.mark.parametrize(
    "classification", ["Tumor", '{"name": "Tumor", "color": [200, 0, 0]}', '{"names": ["Tumor"]}']
)
def test_classification_text_gives_class_name(tmp_path, classification):
    feature = make_qupath_feature("", make_rectangle(0, 0, 10, 10))
    feature["properties"]["classification"] = classification
    assert read_class_areas(write_qupath_features(tmp_path / "a", [feature])) == {"Tumor": 100}


@pytest.mark.parametrize(
    ("format_name", "inner_class", "expected_area"),
    [("asap", "None", 9600), ("qupath", "", 9600), ("qupath", "Region*", 10_000)],
)
def test_nested_unclassified_contour_is_subtracted_unless_it_is_region_of_interest(
    tmp_path, format_name, inner_class, expected_area
):
    path = ANNOTATION_WRITERS[format_name](
        tmp_path / "a",
        [("Tumor", make_rectangle(0, 0, 100, 100)), (inner_class, make_rectangle(10, 10, 30, 30))],
    )
    assert read_class_areas(path) == {"Tumor": expected_area, "Unclassified": 400}


def make_circle(radius):
    """Returns 120 vertices of a circle around (5000, 5000), without repeating the first."""
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    return 5000 + radius * np.c_[np.cos(angles), np.sin(angles)]


@given(seed=st.integers(0, 999), stroke_count=st.integers(1, 8))
def test_strokes_in_any_order_and_direction_give_one_filled_region(
    tmp_path_factory, seed, stroke_count
):
    rng = np.random.default_rng(seed)

    def split_into_strokes(vertices):
        split_indices = np.sort(rng.choice(np.arange(5, 120, 5), stroke_count - 1, replace=False))
        strokes = np.split(vertices, split_indices)
        return [
            strokes[index][:: rng.choice([-1, 1])].tolist()
            for index in rng.permutation(stroke_count)
        ]

    exterior, hole = make_circle(500), make_circle(300)  # Their vertices are 26 and 16 px apart.
    regions = [
        *map(format_imagescope_region, split_into_strokes(exterior)),
        *(
            format_imagescope_region(stroke, is_negative=True)
            for stroke in split_into_strokes(hole)
        ),
    ]
    path_stem = tmp_path_factory.mktemp("strokes") / "a"
    path = write_imagescope_layers(path_stem, [("Tumor", "".join(regions))])
    assert read_class_areas(path) == {
        "Tumor": pytest.approx(shapely.Polygon(exterior, [hole]).area)
    }
    polylines = [
        make_qupath_feature("Tumor", stroke, "LineString")
        for stroke in split_into_strokes(exterior)
    ]
    path = write_qupath_features(path_stem, polylines)
    assert read_class_areas(path) == {"Tumor": pytest.approx(shapely.Polygon(exterior).area)}


def test_strokes_of_different_classes_are_not_joined(tmp_path):
    halves = np.split(make_circle(500), 2)
    polylines = [
        make_qupath_feature(class_name, half.tolist(), "LineString")
        for class_name, half in zip("ab", halves, strict=True)
    ]
    assert not read_class_areas(write_qupath_features(tmp_path / "a", polylines))


def test_strokes_too_far_apart_to_join_are_not_filled_separately(tmp_path):
    arcs = np.split(make_circle(2000), 3)  # Their endpoints are 105 px apart.
    path = write_imagescope_layers(
        tmp_path / "a", [("Tumor", "".join(map(format_imagescope_region, arcs)))]
    )
    with pytest.raises(UserError, match=r"class Tumor .* open lines: 3"):
        read_annotations(path, SLIDE_BOUNDS, unannotated_label="normal")
    negative_arc = format_imagescope_region(arcs[0], is_negative=True)
    path = write_imagescope_layers(tmp_path / "a", [("Tumor", negative_arc)])
    with pytest.raises(UserError, match="negative region of the layer Tumor"):
        read_annotations(path, SLIDE_BOUNDS)


@pytest.mark.parametrize(
    ("geometry_type", "vertices"),
    [
        ("Point", [500, 500]),
        ("MultiPoint", [[50, 50], [500, 500]]),
        ("LineString", [[50, 50], [500, 50], [500, 500]]),
        ("Polygon", [[500, 500], [600, 600]]),
        ("Polygon", []),
        ("Polygon", make_rectangle(-90, -90, -10, -10)),
    ],
    ids=["point", "points", "open_line", "collapsed", "empty", "outside_slide"],
)
def test_skipped_shape_is_error_only_if_unannotated_label_would_replace_its_class(
    tmp_path, geometry_type, vertices
):
    def read_with_class(class_name, **options):
        features = [
            make_qupath_feature("Tumor", make_rectangle(0, 0, 100, 100)),
            make_qupath_feature("Mitosis", [50, 50], "Point"),  # Inside the contour.
            make_qupath_feature(class_name, vertices, geometry_type),
        ]
        path = write_qupath_features(tmp_path / "a", features)
        return read_annotations(path, SLIDE_BOUNDS, **options)

    with pytest.raises(UserError, match=r"class Tumor .*: 1\. .*--unannotated normal"):
        read_with_class("Tumor", unannotated_label="normal")
    expected = read_with_class("Tumor")
    assert "skipped" in expected.notes[0]
    for class_name in ("", "Normal", "Note"):
        actual = read_with_class(
            class_name, class_mapping={"Note": "Ignore"}, unannotated_label="normal"
        )
        assert actual == expected


def test_real_exports_give_expected_classes_and_areas(real_data):
    directory = real_data / "annotations"
    imagescope_path = directory / "aperio.xml"
    # ImageScope stores each region's area in the file. The two regions of CaP are disjoint.
    stored_areas = {"CaP": 29046449.6 + 641099844.1, "Layer 3": 3853031.2, "Layer 4": 8308723.7}
    assert set(read_class_areas(imagescope_path)) == set(stored_areas)
    for class_name, expected_area in stored_areas.items():
        # Map the class to Ignore*, from which nested annotations aren't subtracted.
        annotations = read_annotations(imagescope_path, SLIDE_BOUNDS, {class_name: "Ignore*"})
        assert annotations.ignored_geometry.area == pytest.approx(expected_area, rel=0.01)
    assert set(read_class_areas(directory / "qupath-classified.json")) == {"Invborder", "Tumor"}
    assert set(read_class_areas(directory / "asap-polygon.xml")) == {"Unclassified"}
    assert not read_class_areas(directory / "qupath-point.json")
    for file_name in ("qupath-brush.json", "qupath-ellipse.json", "qupath-holed.geojson"):
        path = directory / file_name
        geometry = shapely.geometry.shape(json.loads(path.read_bytes())["geometry"])
        assert read_class_areas(path) == {"Unclassified": pytest.approx(geometry.area)}


@pytest.mark.parametrize(
    ("file_name", "content", "error_pattern"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><Annotations>&e;</Annotations>', "entities"),
        ("a.xml", "<svg/>", "ASAP or ImageScope"),
        ("a.xml", "<Annotations>", "ASAP or ImageScope"),
        ("a.xml", '<Annotations><Contour><P X="1" Y="1"/></Contour></Annotations>', "no <Region>"),
        ("a.json", '{"positive": []}', "not GeoJSON"),
        ("a.qpdata", "", "Export objects as GeoJSON"),
    ],
    ids=["xml_entities", "svg", "truncated_xml", "other_xml", "other_json", "qpdata"],
)
def test_unsupported_annotation_file_raises_user_error(tmp_path, file_name, content, error_pattern):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(UserError, match=error_pattern):
        read_annotations(tmp_path / file_name, SLIDE_BOUNDS)


@given(seed=st.integers(0, 999), vertex_count=st.integers(3, 600))
def test_intersection_areas_match_shapely(seed, vertex_count):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    radii = rng.uniform(40, 99, (vertex_count, 1))
    polygon = shapely.Polygon(100 + radii * np.c_[np.cos(angles), np.sin(angles)])
    polygon -= shapely.box(90, 90, 110, 110)
    boxes = np.c_[rng.integers(0, 180, (40, 2)), np.full((40, 2), 20)]
    expected = shapely.area(shapely.intersection(create_box_polygons(boxes), polygon))
    np.testing.assert_allclose(compute_intersection_areas(polygon, boxes), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("vertices", "expected_origin"),
    [
        (make_rectangle(200, 200, 204, 204), [186, 186]),
        (make_rectangle(180, 180, 204, 204), [176, 176]),
        (make_rectangle(0, 0, 6, 6), [0, 0]),
    ],
    ids=["within_one_tile", "spanning_four_tiles", "at_slide_edge"],
)
def test_small_region_gets_one_centered_tile(tmp_path, slide_file, vertices, expected_origin):
    region_path = write_qupath_annotations(tmp_path / "a", [("", vertices)])
    tiles = tile_slide(slide_file, SlideSettings(16), 32, region_path).tiles
    assert tiles.origins.tolist() == [expected_origin]
    assert tiles.tissue_areas.sum() == shapely.Polygon(vertices).area


def test_thin_region_is_tiled_along_its_length(tmp_path, slide_file):
    region_path = write_asap_annotations(tmp_path / "a", [("", make_rectangle(130, 200, 220, 202))])
    assert compute_tile_origins(slide_file, region_path) == [(127, 185), (159, 185), (191, 185)]


def test_ignored_annotation_is_subtracted_from_region_or_tissue(tmp_path, slide_file):
    ignored_annotation = "Ignore*", make_rectangle(150, 0, 640, 512)
    region_path = write_qupath_annotations(
        tmp_path / "a", [("Tumor", make_rectangle(96, 96, 224, 128)), ignored_annotation]
    )
    assert compute_tile_origins(slide_file, region_path) == [(96, 96), (128, 96)]
    ignore_only_path = write_qupath_annotations(tmp_path / "b", [ignored_annotation])
    expected_origins = [(128, y) for y in range(96, 320, 32)]
    assert compute_tile_origins(slide_file, ignore_only_path) == expected_origins


def test_tile_label_requires_minimum_class_fraction(tmp_path, tiled_slide):
    annotation_path = write_qupath_annotations(
        tmp_path / "a",
        [
            ("a", make_rectangle(0, 96, 184, 128)),  # 100% of one tile, and 75% of the next.
            ("b", make_rectangle(192, 96, 247, 128)),  # 100% of one tile, and 72% of the next.
            ("a", make_rectangle(256, 96, 288, 128)),
            ("b", make_rectangle(256, 96, 288, 128)),
            ("Ignore*", make_rectangle(288, 96, 300, 128)),
            ("", make_rectangle(320, 96, 352, 128)),
            ("b", make_rectangle(188, 188, 196, 196)),  # Spans four tiles.
            ("b", make_rectangle(300, 300, 302, 302)),  # Below the minimum area.
            ("b", make_rectangle(500, 400, 520, 420)),  # On the background.
        ],
    )
    annotations = read_annotations(annotation_path, tiled_slide.reader.bounds)
    labeled_tiles = label_tiles(tiled_slide, annotations)
    labels = labeled_tiles.labels
    reasons = labeled_tiles.exclusion_reasons
    origins = labeled_tiles.tiles.origins.tolist()
    index_by_origin = {tuple(origin): index for index, origin in enumerate(origins)}

    top_row = [index_by_origin[x, 96] for x in range(128, 384, 32)]
    expected_reasons = ["mixed", "mixed", "ignored", "unclassified", "unannotated"]
    assert labels[top_row].tolist() == ["a", "a", "b", "", "", "", "", ""]
    assert reasons[top_row].tolist() == ["", "", "", *expected_reasons]
    expected_areas = [[1024, 0], [768, 0], [0, 1024], [0, 736], [1024, 1024]]
    assert labeled_tiles.class_areas[top_row[:5]].tolist() == expected_areas

    assert np.flatnonzero(labeled_tiles.is_centered).tolist() == [index_by_origin[176, 176]]
    assert labels[index_by_origin[176, 176]] == "b"
    assert reasons[index_by_origin[160, 160]] == "mixed"
    expected_tissue_area = tiled_slide.tiles.tissue_areas.sum()
    assert labeled_tiles.tiles.tissue_areas.sum() == pytest.approx(expected_tissue_area)
    assert "without a tile" in labeled_tiles.notes[-1]

    with_default_label = label_tiles(tiled_slide, annotations, unannotated_label="rest")
    np.testing.assert_array_equal(with_default_label.labels == "rest", reasons == "unannotated")
