"""Tests the tiling of a real slide with a tinted background, a faded stain, fat or ink."""

import numpy as np
import openslide
import pytest
from PIL import Image, ImageDraw

from lgffn_jax.slides.annotations import read_annotations
from lgffn_jax.slides.labeling import label_tiles
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, tile_slide
from tests.support.annotation_files import make_rectangle, write_qupath_annotations
from tests.support.images import save_image

MPP = 2.0
TILE_SIZE = 40
INK_COLORS = {
    "green": (30, 140, 80),
    "blue": (30, 70, 190),
    "red": (220, 35, 35),
    "black": (25, 25, 28),
}


@pytest.fixture(scope="module")
def clean_image(real_data):
    """The real slide downsampled by 4, with 320 px of background appended on the right."""
    slide = openslide.OpenSlide(real_data / "slides/CMU-1-Small-Region.svs")
    pixels = np.asarray(slide.read_region((0, 0), 0, (2080, 2880)).convert("RGB").reduce(4))
    return np.hstack([pixels, np.tile(pixels[400:440, :40], (18, 8, 1))])


@pytest.fixture
def tile_image(tmp_path):
    """A function that saves an image as a slide, and returns its `TiledSlide`."""

    def save_and_tile(pixels, region_path=None):
        path = save_image(tmp_path / "a.bmp", np.asarray(pixels).round().astype(np.uint8))
        settings = SlideSettings(MPP * TILE_SIZE)
        return tile_slide(SlideFile(path, mpp=MPP), settings, TILE_SIZE, region_path)

    return save_and_tile


def get_origins(tiled_slide):
    return set(map(tuple, tiled_slide.tiles.origins.tolist()))


def estimate_background_color(clean_image):
    return np.median(clean_image[:, -40:], (0, 1))


def draw_stroke(pixels, color, *vertices):
    image = Image.fromarray(pixels)
    ImageDraw.Draw(image).line(vertices, color, width=60)
    return np.asarray(image)


@pytest.mark.parametrize(
    ("tint", "border_width"),
    [((236, 224, 238), 0), ((165, 155, 140), 0), ((200, 200, 200), 0), ((240, 232, 205), 80)],
    ids=["pinkish", "warm", "gray", "cream_with_white_border"],
)
def test_tinted_background_preserves_tissue_area(tile_image, clean_image, tint, border_width):
    tinted_image = (clean_image / estimate_background_color(clean_image) * tint).clip(0, 255)
    padding = (border_width, border_width)
    tinted_image = np.pad(tinted_image, (padding, padding, (0, 0)), constant_values=255)
    actual_area = tile_image(tinted_image).tiles.tissue_areas.sum()
    expected_area = tile_image(clean_image).tiles.tissue_areas.sum()
    assert actual_area == pytest.approx(expected_area, rel=0.1)


def test_faded_stain_retains_90_percent_of_tiles(tile_image, clean_image):
    background_color = estimate_background_color(clean_image)
    faded_image = background_color * (clean_image / background_color) ** 0.1
    clean_origins = get_origins(tile_image(clean_image))
    assert len(get_origins(tile_image(faded_image)) & clean_origins) >= 0.9 * len(clean_origins)


def test_adipose_tissue_is_tiled(tile_image, clean_image):
    image = Image.fromarray(clean_image)
    for row, y in enumerate(range(160, 520, 34)):
        for x in range(560 + row % 2 * 20, 780, 40):
            ImageDraw.Draw(image).regular_polygon((x, y, 23), 6, 30, outline=(215, 150, 190))
    adipose_origins = {(x, y) for x in range(600, 760, 40) for y in range(200, 480, 40)}
    assert adipose_origins <= get_origins(tile_image(image))


@pytest.mark.parametrize("color", INK_COLORS.values(), ids=INK_COLORS)
def test_tiles_with_ink_are_excluded(tmp_path, tile_image, clean_image, color):
    inked_image = draw_stroke(clean_image, color, (0, 500), (840, 500))
    inked_origins = {(x, y) for x in range(0, 840, 40) for y in (440, 480, 520)}
    tiled_slide = tile_image(inked_image)
    assert not get_origins(tiled_slide) & inked_origins
    assert get_origins(tiled_slide) <= get_origins(tile_image(clean_image))
    assert tiled_slide.ink_mask[500, 100]
    assert not tiled_slide.ink_mask[250, 290]
    assert tiled_slide.ink_area_mm2 == pytest.approx(840 * 60 * (MPP / 1000) ** 2, rel=0.3)

    annotation_path = write_qupath_annotations(
        tmp_path / "a",
        [("a", make_rectangle(200, 200, 400, 680)), ("b", make_rectangle(440, 495, 450, 505))],
    )
    assert not any(430 < y < 530 for _, y in get_origins(tile_image(inked_image, annotation_path)))
    annotations = read_annotations(annotation_path, tiled_slide.reader.bounds)
    assert set(label_tiles(tiled_slide, annotations).labels) == {"a", ""}

    blank_image = np.tile(clean_image[:, -320:], (1, 2, 1))
    ink_only_image = draw_stroke(blank_image, color, (100, 100), (500, 600))
    assert len(tile_image(ink_only_image).tiles) == 0


def test_handwritten_case_number_adds_no_tiles(tile_image, clean_image):
    image = Image.fromarray(clean_image)
    ImageDraw.Draw(image).text((570, 250), "27", INK_COLORS["blue"], font_size=220, stroke_width=5)
    assert get_origins(tile_image(image)) == get_origins(tile_image(clean_image))
