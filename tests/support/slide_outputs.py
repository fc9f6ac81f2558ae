"""Prepares models for slide commands, and reads the commands' outputs."""

import json
import shutil

import numpy as np

from lgffn_jax.slides.reader import BoundingBox
from tests.support.files import read_csv_rows, read_json

TISSUE_TILE_BOXES = {(x, y, 32, 32) for x in range(128, 384, 32) for y in range(96, 320, 32)}
"""The (x, y, width, height) of the 56 tiles that cover `make_slide_image`'s default tissue."""


def copy_model_with_metadata(model_directory, destination, **overrides):
    """Copies a model to `destination`, replacing the model.json keys in `overrides`."""
    shutil.copytree(model_directory, destination)
    metadata_path = destination / "model.json"
    metadata_path.write_text(json.dumps(read_json(metadata_path) | overrides))
    return destination


def read_tile_boxes(slide_directory):
    """Reads each tile's (x, y, width, height) from tiles.csv."""
    return [
        tuple(int(row[column]) for column in BoundingBox._fields)
        for row in read_csv_rows(slide_directory / "tiles.csv")
    ]


def read_geojson_bounds(slide_directory):
    """Reads each tile's (left, top, right, bottom) from tiles.geojson, as the rows of an array."""
    features = read_json(slide_directory / "tiles.geojson")["features"]
    rings = [feature["geometry"]["coordinates"][0] for feature in features]
    return np.hstack([np.min(rings, 1), np.max(rings, 1)])


def read_slide_summary(tmp_path):
    """Reads the rows of out/slides.csv under `tmp_path`, keyed by slide name."""
    return {row["slide"]: row for row in read_csv_rows(tmp_path / "out/slides.csv")}
