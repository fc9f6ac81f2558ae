"""Writes annotation files as QuPath, ASAP, ImageScope and HALO do, and labeled slides.

An annotation is a pair of a class name and a list of (x, y) vertices. Each writer of a file appends
its format's suffix to `path_stem`, and returns that path.
"""

import json
from xml.sax.saxutils import quoteattr

import numpy as np

from lgffn_jax.imaging.decoding import decode_image
from tests.support.synthetic_slides import BACKGROUND_COLOR, write_pyramidal_tiff


def make_rectangle(left, top, right, bottom):
    """Returns the vertices of a rectangle, as a closed ring."""
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def _write_text_file(path_stem, suffix, text):
    path = path_stem.with_name(path_stem.name + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def make_qupath_feature(class_name, vertices, geometry_type="Polygon", object_type="annotation"):
    coordinates = [vertices] if geometry_type == "Polygon" else vertices
    return {
        "type": "Feature",
        "geometry": {"type": geometry_type, "coordinates": coordinates},
        "properties": {
            "objectType": object_type,
            "classification": {"name": class_name} if class_name else class_name,
        },
    }


def write_qupath_features(path_stem, features):
    collection = {"type": "FeatureCollection", "features": features}
    return _write_text_file(path_stem, ".geojson", json.dumps(collection))


def write_qupath_annotations(path_stem, annotations):
    features = [make_qupath_feature(*annotation) for annotation in annotations]
    return write_qupath_features(path_stem, features)


def _format_asap_annotation(class_name, vertices):
    coordinates_xml = "".join(
        f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(vertices)
    )
    return (
        f'<Annotation Name="A" Type="Polygon" PartOfGroup={quoteattr(class_name or "None")}>'
        f"<Coordinates>{coordinates_xml}</Coordinates></Annotation>"
    )


def write_asap_annotations(path_stem, annotations):
    annotations_xml = "".join(_format_asap_annotation(*annotation) for annotation in annotations)
    xml = f"<ASAP_Annotations><Annotations>{annotations_xml}</Annotations></ASAP_Annotations>"
    return _write_text_file(path_stem, ".xml", xml)


def format_imagescope_region(vertices, region_type=0, is_negative=False):
    vertices_xml = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in vertices)
    return (
        f'<Region Type="{region_type}" NegativeROA="{is_negative:d}">'
        f"<Vertices>{vertices_xml}</Vertices></Region>"
    )


def write_imagescope_layers(path_stem, layers):
    """Writes an ImageScope file from `layers`: pairs of a name and the XML of its regions."""
    layers_xml = "".join(
        f"<Annotation Name={quoteattr(name)}><Regions>{regions_xml}</Regions></Annotation>"
        for name, regions_xml in layers
    )
    return _write_text_file(path_stem, ".xml", f"<Annotations>{layers_xml}</Annotations>")


def write_imagescope_annotations(path_stem, annotations):
    layers = [(name, format_imagescope_region(vertices)) for name, vertices in annotations]
    return write_imagescope_layers(path_stem, layers)


def write_halo_layers(path_stem, layers):
    """Writes a HALO file, which differs from ImageScope's in its suffix and its vertex tag."""
    imagescope_path = write_imagescope_layers(path_stem, layers)
    xml = imagescope_path.read_text("utf-8").replace("<Vertex ", "<V ")
    imagescope_path.unlink()
    return _write_text_file(path_stem, ".annotations", xml)


def write_halo_annotations(path_stem, annotations):
    layers = [
        (name, format_imagescope_region(vertices, "Polygon")) for name, vertices in annotations
    ]
    return write_halo_layers(path_stem, layers)


ANNOTATION_WRITERS = {
    "qupath": write_qupath_annotations,
    "asap": write_asap_annotations,
    "imagescope": write_imagescope_annotations,
    "halo": write_halo_annotations,
}


def write_mosaic_slide(path, paths_by_class, mpp, column_count=4):
    """Writes a slide that has, for each class, a block of its patches `column_count` wide.

    Returns:
        The blocks' annotations, and each patch's (class name, path) keyed by its (x, y).
    """
    first_patch_path = next(iter(paths_by_class.values()))[0]
    patch_size = len(decode_image(first_patch_path))
    row_count = max(map(len, paths_by_class.values())) // column_count
    # One patch of background surrounds each block.
    height = (row_count + 2) * patch_size
    width = (len(paths_by_class) * (column_count + 1) + 1) * patch_size
    pixels = np.full((height, width, 3), BACKGROUND_COLOR, np.uint8)
    annotations = []
    patches_by_origin = {}
    for block_index, (class_name, patch_paths) in enumerate(paths_by_class.items()):
        left = (1 + block_index * (column_count + 1)) * patch_size
        top = patch_size
        right = left + column_count * patch_size
        bottom = top + len(patch_paths) // column_count * patch_size
        annotations.append((class_name, make_rectangle(left, top, right, bottom)))
        for patch_index, patch_path in enumerate(patch_paths):
            row, column = divmod(patch_index, column_count)
            x = left + column * patch_size
            y = top + row * patch_size
            pixels[y : y + patch_size, x : x + patch_size] = decode_image(patch_path)
            patches_by_origin[x, y] = class_name, patch_path
    write_pyramidal_tiff(path, pixels, mpp)
    return annotations, patches_by_origin


def write_annotated_cohort(directory, class_directories, mpp, slide_count=6, per_class=8):
    """Writes mosaic slides of `per_class` patches per class, their annotations and a slide table.

    `directory` gets `slides/`, a subdirectory for each key of `ANNOTATION_WRITERS`, and
    `cohort.csv`, in which each patient has two slides.

    Returns:
        Each patch's (class name, path), keyed by (slide file name, x, y).
    """
    paths_by_class = {path.name: sorted(path.iterdir()) for path in class_directories}
    patches_by_location = {}
    table_lines = ["slide_id,case_id\n"]
    for slide_index in range(slide_count):
        slide_id = f"s{slide_index}"
        slide_path = directory / "slides" / f"{slide_id}.tif"
        patch_slice = slice(slide_index * per_class, (slide_index + 1) * per_class)
        slide_patch_paths = {name: paths[patch_slice] for name, paths in paths_by_class.items()}
        annotations, patches_by_origin = write_mosaic_slide(slide_path, slide_patch_paths, mpp)
        for (x, y), patch in patches_by_origin.items():
            patches_by_location[slide_path.name, x, y] = patch
        for format_name, write_annotations in ANNOTATION_WRITERS.items():
            write_annotations(directory / format_name / slide_id, annotations)
        table_lines.append(f"{slide_id},p{slide_index // 2}\n")
    _write_text_file(directory / "cohort", ".csv", "".join(table_lines))
    return patches_by_location
