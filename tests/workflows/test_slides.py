"""Tests `lgffn slide` with a patch-level model, on synthetic slides."""

import functools
import json
import re
from urllib.parse import unquote

import h5py
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import lgffn_jax
from lgffn_jax.reports.heatmap import THUMBNAIL_FILENAME
from lgffn_jax.slides.grid import build_tile_grid, read_tiles
from lgffn_jax.slides.reader import BoundingBox
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.thumbnail import Thumbnail
from lgffn_jax.slides.tiling import SlideSettings, tile_slide
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows.output_guard import guard_outputs
from tests.support.annotation_files import make_rectangle, write_qupath_annotations
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows, read_json
from tests.support.images import save_image
from tests.support.slide_outputs import (
    TISSUE_TILE_BOXES,
    copy_model_with_metadata,
    read_geojson_bounds,
    read_slide_summary,
    read_tile_boxes,
)
from tests.support.synthetic_slides import (
    BACKGROUND_COLOR,
    BLANK_SLIDE_IMAGE,
    MARKER_COLOR,
    corrupt_tile,
    make_slide_image,
    write_offset_slide,
    write_pyramidal_tiff,
)

SKIP_MESSAGE = "finished already"


@pytest.fixture(scope="module")
def model_directory(build_once, request):
    """A stored model for 32 px patches at 0.5 µm per pixel. Read-only.

    Unlike `scaled_model`, it has an out-of-distribution (OOD) detector.
    """
    stored_model = request.config.rootpath / "tests/stored/format_3/run/model"
    return build_once(
        "scaled_model_with_ood_detector",
        lambda path: copy_model_with_metadata(stored_model, path, patch_microns=16),
    )


@pytest.fixture
def slide_command(tmp_path, model_directory):
    """A function that runs `lgffn slide`, with `tmp_path / "out"` as the output directory."""

    def run_command(*argv, model=model_directory):
        return run_cli("slide", *argv, "--model", model, "--out", tmp_path / "out")

    return run_command


@pytest.fixture
def inked_slide_path(tmp_path):
    """A slide at 4 µm per pixel, with a green stroke of 320 µm across its 56 tiles of tissue."""
    pixels = make_slide_image()
    pixels[168:248, 20:620] = (30, 130, 80)
    return write_pyramidal_tiff(tmp_path / "in/inked.tif", pixels, 4)


@pytest.fixture(scope="module")
def mil_model_directory(request):
    """A stored MIL model with an encoder, for 32 px tiles at 4 µm per pixel. Read-only."""
    return request.config.rootpath / "tests/stored/format_3/mil_with_encoder"


@pytest.fixture(params=["slide", "tiles", "embed"])
def resumable_command(request, tmp_path, model_directory, monkeypatch):
    """A function that runs a command that skips finished slides, and returns its output.

    Figures are replaced with empty files, since plotting dominates a small slide's time.
    """

    def stub_heatmap(*args):
        for filename in ("heatmap.png", THUMBNAIL_FILENAME):
            (args[-1] / filename).touch()
        return []

    monkeypatch.setattr("lgffn_jax.workflows.score_slides.plot_heatmap", stub_heatmap)
    monkeypatch.setattr(
        "lgffn_jax.workflows.cut_tiles.plot_tile_selection", lambda *args: args[-1].touch()
    )
    flags = {
        "slide": ("--model", model_directory, "--model-mpp=4", "--precision=float32"),
        "tiles": ("--size=32", "--tile-mpp=4"),
        "embed": ("--model", model_directory, "--tile-mpp=4", "--precision=float32"),
    }[request.param]

    def run_command(*argv):
        return run_cli(request.param, *argv, *flags, "--out", tmp_path / "out").assert_success()

    return run_command


def read_abnormal_probabilities(slide_directory):
    rows = read_csv_rows(slide_directory / "tiles.csv")
    return np.array([float(row["prob_Abnormal"]) for row in rows])


def test_slide_writes_consistent_csv_geojson_summary_and_heatmap(tmp_path, slide_command):
    slide_command(write_pyramidal_tiff(tmp_path / "a.tiff", make_slide_image())).assert_success()
    slide_directory = tmp_path / "out/a.tiff"
    assert sorted(read_tile_boxes(slide_directory)) == sorted(TISSUE_TILE_BOXES)
    tile_rows = read_csv_rows(slide_directory / "tiles.csv")
    features = read_json(slide_directory / "tiles.geojson")["features"]
    assert list(tile_rows[0])[4:] == ["prediction", "prob_Normal", "prob_Abnormal", "unfamiliar"]
    for tile_row, feature in zip(tile_rows, features, strict=True):
        properties = feature["properties"]
        assert properties["objectType"] == "detection"
        assert properties["classification"]["name"] == tile_row["prediction"]
        assert len(properties["classification"]["color"]) == 3
        assert properties["measurements"]["prob_Abnormal"] == float(tile_row["prob_Abnormal"])
    summary = read_slide_summary(tmp_path)["a.tiff"]
    assert (summary["status"], summary["tiles"]) == ("ok", "56")
    assert float(summary["tissue_mm2"]) == pytest.approx(256 * 224 * 0.25e-6, abs=1e-4)
    abnormal_fraction = np.mean(read_abnormal_probabilities(slide_directory) > 0.5)
    assert float(summary["share_Abnormal"]) == pytest.approx(abnormal_fraction)
    assert Image.open(slide_directory / "heatmap.png").width > 1000


def test_tiles_cover_same_physical_area_at_any_resolution(tmp_path, slide_command):
    pixels = make_slide_image()
    write_pyramidal_tiff(tmp_path / "in/20x.tif", pixels, 0.5)
    write_pyramidal_tiff(tmp_path / "in/40x.tif", pixels.repeat(2, 0).repeat(2, 1), 0.25, (1, 2, 8))
    slide_command(tmp_path / "in").assert_success()
    output_20x = tmp_path / "out/20x.tif"
    output_40x = tmp_path / "out/40x.tif"
    np.testing.assert_array_equal(
        read_tile_boxes(output_40x), 2 * np.array(read_tile_boxes(output_20x))
    )
    np.testing.assert_array_equal(
        read_abnormal_probabilities(output_40x), read_abnormal_probabilities(output_20x)
    )
    assert [row["level"] for row in read_slide_summary(tmp_path).values()] == ["0", "1"]


@pytest.mark.parametrize(
    ("mpp", "downsamples"), [(0.5, (1, 4)), (0.371, (1, 4)), (0.11, (1, 4)), (0.13, (1, 2.5))]
)
def test_geojson_coordinates_locate_marker_within_one_pixel(
    tmp_path, slide_command, mpp, downsamples
):
    pixels = np.full((1000, 1200, 3), (235, 170, 205), np.uint8)
    pixels[431:612, 707:903] = MARKER_COLOR
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", pixels, mpp, downsamples)
    slide_command(slide_path).assert_success()

    # Reconstruct the slide by pasting each of the model's input tiles at its GeoJSON bounds.
    tiled_slide = tile_slide(SlideFile(slide_path), SlideSettings(16), 32)
    darkness = np.zeros(pixels.shape[:2])
    for (left, top, right, bottom), tile in zip(
        read_geojson_bounds(tmp_path / "out/a.tif"),
        read_tiles(tiled_slide.reader, tiled_slide.tiles),
        strict=True,
    ):
        green = Image.fromarray(tile[..., 1]).resize((right - left, bottom - top), Image.BILINEAR)
        darkness[top:bottom, left:right] = 170 - np.asarray(green, float)
    marker_rows = np.flatnonzero(darkness[:, 800] > 75)
    marker_columns = np.flatnonzero(darkness[520] > 75)
    actual_bounds = marker_rows[0], marker_rows[-1] + 1, marker_columns[0], marker_columns[-1] + 1
    np.testing.assert_allclose(actual_bounds, (431, 612, 707, 903), atol=1, rtol=0)
    assert tiled_slide.tiles.level == (1 if mpp < 0.2 else 0)


@pytest.mark.parametrize("mpp", [0.5, 0.41, 0.27])
def test_tile_scores_and_embeddings_match_png_crops(tmp_path, slide_command, model_directory, mpp):
    pixels = make_slide_image()
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", pixels, mpp)
    slide_command(slide_path, "--precision=float32", "--embeddings").assert_success()
    slide_directory = tmp_path / "out/a.tif"
    model = lgffn_jax.load(model_directory, "float32")
    crop_paths = [
        save_image(tmp_path / f"{x}-{y}.png", pixels[y : y + height, x : x + width])
        for x, y, width, height in read_tile_boxes(slide_directory)
    ]
    np.testing.assert_allclose(
        read_abnormal_probabilities(slide_directory),
        model.predict(crop_paths, resize_any=True)[:, 1],
        atol=1e-6,
    )
    np.testing.assert_array_equal(
        np.load(slide_directory / "embeddings.npy"), model.embed(crop_paths, resize_any=True)
    )


@pytest.mark.parametrize("mpp", [None, 25_400 / 72, 0.05], ids=["missing", "72_dpi", "too_small"])
def test_missing_or_implausible_resolution_requires_mpp_flag(tmp_path, slide_command, mpp):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image(), mpp)
    slide_command(slide_path).assert_user_error("a.tif", "--mpp")
    slide_command(slide_path, "--mpp=72").assert_user_error("--mpp")
    slide_command(slide_path, "--mpp=0.5").assert_success()
    assert set(read_tile_boxes(tmp_path / "out/a.tif")) == TISSUE_TILE_BOXES


def test_model_without_resolution_requires_model_mpp_flag(tmp_path, slide_command, model_directory):
    run_directory = tmp_path / "run"
    copy_model_with_metadata(model_directory, run_directory / "model", patch_microns=None)
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    slide_command(slide_path, model=run_directory).assert_user_error("--model-mpp")
    slide_command(slide_path, "--model-mpp=1", model=run_directory).assert_success()
    assert {box[2:] for box in read_tile_boxes(tmp_path / "out/a.tif")} == {(64, 64)}


@pytest.mark.parametrize(
    "background_color", [BACKGROUND_COLOR, (255, 255, 255), (232, 226, 200), (0, 0, 0)]
)
def test_slide_without_tissue_is_not_reported_as_normal(tmp_path, slide_command, background_color):
    noise = np.random.default_rng(0).normal(0, 1.5, (512, 640, 3))
    pixels = (background_color + noise).clip(0, 255).astype(np.uint8)
    slide_command(write_pyramidal_tiff(tmp_path / "a.tif", pixels)).assert_success()
    row = read_slide_summary(tmp_path)["a.tif"]
    assert (row["status"], row["share_Normal"], row["max_prob_Normal"]) == ("no_tissue", "", "")
    assert not read_tile_boxes(tmp_path / "out/a.tif")


@pytest.mark.parametrize("filename", ["a.png", "a.tif"])
def test_transparent_areas_are_not_tissue(tmp_path, slide_command, filename):
    pixels = np.dstack([make_slide_image(), np.full((512, 640), 255, np.uint8)])
    pixels[:, 256:, 3] = 0
    slide_path = tmp_path / filename
    if filename == "a.png":
        save_image(slide_path, pixels)
    else:
        write_pyramidal_tiff(slide_path, pixels, extrasamples=["unassalpha"])
    slide_command(slide_path, "--mpp=0.5").assert_success()
    expected_boxes = {box for box in TISSUE_TILE_BOXES if box[0] < 256}
    assert set(read_tile_boxes(tmp_path / "out" / filename)) == expected_boxes


def test_geojson_origin_is_scanned_region_as_in_qupath(tmp_path, slide_command):
    pixels = make_slide_image()
    reference_path = write_pyramidal_tiff(tmp_path / "a.tif", pixels)
    offset_path = write_offset_slide(tmp_path / "a.scn", pixels, (1003, 517), (3000, 2000))
    slide_command(reference_path, offset_path).assert_success()
    reference_output = tmp_path / "out/a.tif"
    offset_output = tmp_path / "out/a.scn"
    assert set(read_tile_boxes(offset_output)) == {
        (x + 1003, y + 517, *size) for x, y, *size in TISSUE_TILE_BOXES
    }
    assert sorted(read_geojson_bounds(offset_output).tolist()) == sorted(
        read_geojson_bounds(reference_output).tolist()
    )
    assert sorted(read_abnormal_probabilities(offset_output)) == sorted(
        read_abnormal_probabilities(reference_output)
    )


def test_corrupt_tiles_are_counted_and_other_slides_finish(tmp_path, slide_command):
    for filename in ("a.tif", "c.tif", "d.tif"):
        write_pyramidal_tiff(tmp_path / "in" / filename, make_slide_image())
    corrupt_tile(tmp_path / "in/a.tif", 192, 128)
    (tmp_path / "in/b.svs").write_bytes((tmp_path / "in/c.tif").read_bytes()[:100])
    slide_command(tmp_path / "in").assert_user_error("a.tif: 4 of", "b.svs")
    summary = read_slide_summary(tmp_path)
    assert [row["status"] for row in summary.values()] == ["damaged_tiles", "error", "ok", "ok"]
    assert summary["a.tif"]["damaged_tiles"] == "4"
    corrupt_boxes = {(x, y, 32, 32) for x in (192, 224) for y in (128, 160)}
    assert set(read_tile_boxes(tmp_path / "out/a.tif")) == TISSUE_TILE_BOXES - corrupt_boxes
    # A corrupt slide never counts as finished, so a rerun fails too.
    assert slide_command(tmp_path / "in").exit_code == 2


def test_corrupt_downsampled_level_does_not_hide_tissue(tmp_path, slide_command):
    pixels = make_slide_image(2048, 2048)
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", pixels, 0.125, (1, 2, 8))
    slide_command(slide_path, "--overlap=0.5").assert_success()
    expected_tile_count = len(read_tile_boxes(tmp_path / "out/a.tif"))
    corrupt_tile(slide_path, 100, 100, level=1)
    assert slide_command(slide_path, "--overlap=0.5").exit_code == 2
    row = read_slide_summary(tmp_path)["a.tif"]
    assert int(row["tiles"]) + int(row["damaged_tiles"]) == expected_tile_count


def test_slide_table_supplies_slides_and_their_mpp(tmp_path, slide_command):
    write_pyramidal_tiff(tmp_path / "scans/a.tif", make_slide_image(), None)
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/t.csv").write_text("slide_id,mpp\na,0.5")
    slide_command(tmp_path / "tables/t.csv", "--slides-in", tmp_path / "scans").assert_success()
    assert set(read_tile_boxes(tmp_path / "out/a.tif")) == TISSUE_TILE_BOXES
    assert float(read_slide_summary(tmp_path)["a.tif"]["ink_mm2"]) == 0


def test_slides_with_similar_names_get_separate_outputs(tmp_path, slide_command):
    names = "a.svs", "a.tiff", "case.1.tif", "case.2.tif", "x/b.tif", "y/b.tif"
    for tile_count, name in enumerate(names, 1):
        pixels = make_slide_image(tissue_box=(0, 0, 32 * tile_count, 32))
        write_pyramidal_tiff(tmp_path / "in" / name, pixels)
    slide_command(tmp_path / "in").assert_success()
    assert [len(read_tile_boxes(tmp_path / "out" / name)) for name in names] == [1, 2, 3, 4, 5, 6]
    slide_command(tmp_path / "in/a.svs").assert_success()
    assert sorted(read_slide_summary(tmp_path)) == sorted(names)
    colliding_path = write_pyramidal_tiff(tmp_path / "other/a.svs", make_slide_image())
    slide_command(colliding_path).assert_user_error("results of", tmp_path / "in/a.svs", "--out")
    assert len(read_tile_boxes(tmp_path / "out/a.svs")) == 1


@pytest.mark.parametrize("filename", ["field.png", "field.JPG"])
def test_tiles_cover_non_pyramidal_image_to_its_edges(tmp_path, slide_command, filename):
    pixels = make_slide_image(2048, 2048, (0, 0, 2048, 2048))
    image_path = save_image(tmp_path / filename, pixels, dpi=(72, 72))
    slide_command(image_path).assert_user_error("--mpp")
    slide_command(image_path, "--mpp=0.1").assert_success()
    bounds = read_geojson_bounds(tmp_path / "out" / filename)
    assert (len(bounds), bounds.min(), bounds.max()) == (13 * 13, 0, 2048)


def test_slide_is_skipped_only_if_outputs_input_settings_and_model_are_unchanged(
    tmp_path, slide_command, model_directory
):
    slide_path = write_pyramidal_tiff(tmp_path / "in/a.tif", make_slide_image())
    assert SKIP_MESSAGE not in slide_command(slide_path).assert_success()
    original_summary = read_slide_summary(tmp_path)
    assert SKIP_MESSAGE in slide_command(slide_path).assert_success()
    assert read_slide_summary(tmp_path) == original_summary
    (tmp_path / "out/a.tif/tiles.geojson").unlink()
    assert SKIP_MESSAGE not in slide_command(slide_path).assert_success()
    write_pyramidal_tiff(slide_path, make_slide_image(tissue_box=(0, 0, 64, 64)))
    assert SKIP_MESSAGE not in slide_command(slide_path).assert_success()
    assert SKIP_MESSAGE not in slide_command(slide_path, "--overlap=0.5").assert_success()
    calibrated_model = copy_model_with_metadata(
        model_directory, tmp_path / "calibrated", calibration={"temperature": 2}
    )
    result = slide_command(slide_path, "--overlap=0.5", model=calibrated_model)
    assert SKIP_MESSAGE not in result.assert_success()


def test_ink_keep_retains_inked_tiles_and_invalidates_stored_result(
    tmp_path, resumable_command, inked_slide_path
):
    resumable_command(inked_slide_path)
    row = read_slide_summary(tmp_path)["inked.tif"]
    assert int(row["tiles"]) < 56 and float(row["ink_mm2"]) > 0
    assert SKIP_MESSAGE in resumable_command(inked_slide_path, "--ink=remove")
    assert SKIP_MESSAGE not in resumable_command(inked_slide_path, "--ink=keep")
    row = read_slide_summary(tmp_path)["inked.tif"]
    assert int(row["tiles"]) >= 56 and float(row["ink_mm2"]) == 0
    assert SKIP_MESSAGE in resumable_command(inked_slide_path, "--ink=keep")


def delete_tiling_versions(directory):
    """Rewrites the records under `directory` as a release without these keys wrote them."""
    for path in directory.rglob("slide.json"):
        state = read_json(path)
        del state["tiling_version"], state["settings"]["ink"]
        with guard_outputs("tiles" if "size" in state["settings"] else "slide", directory, ()):
            write_json(path, state)
    for path in [*directory.rglob("*.h5"), *directory.rglob("*.h5.empty")]:
        with h5py.File(path, "r+") as file:
            record = json.loads(file["coords"].attrs["lgffn_record"])
            del record["tiling_version"], record["ink"]
            file["coords"].attrs["lgffn_record"] = json.dumps(record)


def test_unversioned_result_is_recomputed_if_it_has_ink_or_no_tissue(
    tmp_path, resumable_command, inked_slide_path
):
    write_pyramidal_tiff(tmp_path / "in/blank.tif", BLANK_SLIDE_IMAGE, 4)
    write_pyramidal_tiff(tmp_path / "in/clean.tif", make_slide_image(), 4)
    resumable_command(tmp_path / "in")
    delete_tiling_versions(tmp_path / "out")
    stdout = resumable_command(tmp_path / "in")
    assert re.findall(rf"(\S+): {SKIP_MESSAGE}", stdout) == ["clean.tif"]
    assert resumable_command(tmp_path / "in").count(SKIP_MESSAGE) == 3


def test_unversioned_cached_features_with_ink_are_recomputed(
    tmp_path, monkeypatch, mil_model_directory, inked_slide_path
):
    monkeypatch.setenv("LGFFN_CACHE", str(tmp_path / "cache"))
    model = lgffn_jax.load(mil_model_directory)
    model.predict([inked_slide_path])
    delete_tiling_versions(tmp_path / "cache")
    model.predict([inked_slide_path])
    (cached_path,) = (tmp_path / "cache").rglob("*.h5")
    with h5py.File(cached_path) as file:
        assert "tiling_version" in json.loads(file["coords"].attrs["lgffn_record"])


def test_evaluate_accepts_ink_mode_only_with_annotations(
    monkeypatch, model_directory, inked_slide_path
):
    def raise_with_ink_area(tiled_slide, *_args, **_kwargs):
        raise UserError(f"ink area {tiled_slide.ink_area_mm2:g}.")

    # Stop after tiling, since inference and the report are slow.
    monkeypatch.setattr("lgffn_jax.workflows.evaluate_annotations.label_tiles", raise_with_ink_area)
    annotation_path = write_qupath_annotations(
        inked_slide_path, [("Abnormal", make_rectangle(128, 96, 384, 320))]
    )
    evaluate = functools.partial(lgffn_jax.evaluate, model_directory, inked_slide_path)
    for ink, area_pattern in ((None, r"0\.\d"), ("keep", r"0\.$")):
        with pytest.raises(UserError, match=f"ink area {area_pattern}"):
            evaluate(annotations=annotation_path, model_mpp=4, ink=ink)
    with pytest.raises(UserError, match="--ink must be remove or keep, not 'drop'"):
        evaluate(annotations=annotation_path, model_mpp=4, ink="drop")
    with pytest.raises(UserError, match="--ink keep needs --annotations"):
        evaluate(ink="keep")


def test_mil_model_uses_its_ink_mode_despite_cached_features(
    tmp_path, mil_model_directory, inked_slide_path
):
    training = read_json(mil_model_directory / "model.json")["training"]
    training["data"]["ink"] = "keep"
    keep_model = lgffn_jax.load(
        copy_model_with_metadata(mil_model_directory, tmp_path / "keep", training=training)
    )
    remove_model = lgffn_jax.load(mil_model_directory)
    lgffn_jax.embed(inked_slide_path, tmp_path / "out", model=remove_model)
    remove_logits = remove_model.predict_logits([inked_slide_path])
    keep_logits = keep_model.predict_logits([inked_slide_path])
    assert not np.allclose(keep_logits, remove_logits)

    # This replaces the file to which the cache entry of `remove_model` links.
    embedded = lgffn_jax.embed(inked_slide_path, tmp_path / "out", model=keep_model)
    assert embedded.slides["tiles"][0] >= 56
    np.testing.assert_allclose(
        keep_model.predict_logits(embedded.slides["features"][0]), keep_logits
    )
    np.testing.assert_allclose(remove_model.predict_logits([inked_slide_path]), remove_logits)


def test_previous_outputs_stay_in_summary_and_are_not_discovered_as_slides(tmp_path, slide_command):
    slide_command(write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())).assert_success()
    slide_command(write_pyramidal_tiff(tmp_path / "b.tif", make_slide_image())).assert_success()
    assert list(read_slide_summary(tmp_path)) == ["a.tif", "b.tif"]
    assert slide_command(tmp_path).assert_success().count(SKIP_MESSAGE) == 2


@pytest.mark.parametrize(
    "region_format", ["geojson", "binary_mask", "downsampled_mask", "directory"]
)
def test_region_flag_replaces_tissue_detection(tmp_path, slide_command, region_format):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    mask = np.zeros((512, 640), np.uint8)
    mask[64:160, 96:192] = 1
    mask[96:128, 128:160] = 0
    rings = [make_rectangle(96, 64, 192, 160), make_rectangle(128, 96, 160, 128)]
    geometries = [
        {"type": "Polygon", "coordinates": rings},
        {"type": "Point", "coordinates": [1, 1]},
    ]
    features = [{"type": "Feature", "geometry": geometry} for geometry in geometries]
    geojson_path = tmp_path / "regions/a.geojson"
    geojson_path.parent.mkdir()
    geojson_path.write_text(json.dumps(features), "utf-8-sig")
    region_paths = {
        "geojson": geojson_path,
        "directory": geojson_path.parent,
        "binary_mask": save_image(tmp_path / "mask.png", mask),
        "downsampled_mask": save_image(tmp_path / "small.jpg", 255 * mask[::8, ::8]),
    }
    slide_command(slide_path, "--region", region_paths[region_format]).assert_success()
    square_boxes = {(x, y, 32, 32) for x in (96, 128, 160) for y in (64, 96, 128)}
    assert set(read_tile_boxes(tmp_path / "out/a.tif")) == square_boxes - {(128, 96, 32, 32)}


def test_invalid_region_is_rejected(tmp_path, slide_command):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    region_path = tmp_path / "r.geojson"
    invalid_polygon = {"type": "Polygon", "coordinates": [make_rectangle(0, 0, 90, None)]}
    for text in ("{", json.dumps(invalid_polygon)):
        region_path.write_text(text)
        result = slide_command(slide_path, "--region", region_path)
        result.assert_user_error("r.geojson", "not GeoJSON")

    outside_polygon = {"type": "Polygon", "coordinates": [make_rectangle(900, 900, 990, 990)]}
    region_path.write_text(json.dumps(outside_polygon))
    slide_command(slide_path, "--region", region_path).assert_user_error("no area inside")

    mask_path = save_image(tmp_path / "m.png", np.ones((9, 99), np.uint8))
    slide_command(slide_path, "--region", mask_path).assert_user_error("aspect ratio", "99 x 9")

    second_slide_path = write_pyramidal_tiff(tmp_path / "b.tif", make_slide_image())
    result = slide_command(slide_path, second_slide_path, "--region", region_path)
    result.assert_user_error("--region", region_path, "Each slide")


def test_evaluate_computes_dice_by_area_and_lists_failed_slides(tmp_path, model_directory):
    always_abnormal_model = copy_model_with_metadata(
        model_directory, tmp_path / "always_abnormal", calibration={"threshold": 0}
    )
    for name in "ab":
        write_pyramidal_tiff(tmp_path / f"in/{name}.tif", make_slide_image())
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [make_rectangle(128, 96, 208, 320)]},
        "properties": {"classification": {"name": "T"}},
    }
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/a.geojson").write_text(json.dumps(feature))
    argv = "evaluate", tmp_path / "in", "--model", always_abnormal_model, "--out", tmp_path / "out"
    argv += "--annotations", tmp_path / "annotations"
    run_cli(*argv).assert_user_error("no class T", "--map")
    run_cli(*argv, "--map=Tu=Abnormal").assert_user_error("class Tu", "Did you mean T?")
    result = run_cli(*argv, "--map=T=Abnormal", "--unannotated=Normal")
    result.assert_user_error("b.tif", "no annotation file")
    metrics = read_json(tmp_path / "out/metrics.json")
    # All 256 pixel columns of tissue are predicted Abnormal, and 80 (2.5 tiles) are annotated.
    assert metrics["dice"] == {
        "Normal": 0,
        "Abnormal": pytest.approx(2 * 80 / (80 + 256), abs=0.01),
    }
    assert (metrics["confusion"], metrics["groups"]) == ([[0, 5 * 7], [0, 2 * 7]], 1)
    assert [row["slide"] for row in read_csv_rows(tmp_path / "out/dice.csv")] == ["a.tif"] * 2
    report_html = (tmp_path / "out/report.html").read_text()
    assert re.search(r'alt="[^"]*error[^"]* a\.tif"', report_html, re.IGNORECASE)
    stdout = run_cli(*argv, "--map=T=Abnormal").stdout
    assert "not evaluated" in stdout and "--unannotated" in stdout
    point = {**feature, "geometry": {"type": "Point", "coordinates": [300, 300]}}
    (tmp_path / "annotations/a.geojson").write_text(json.dumps([feature, point]))
    result = run_cli(*argv, "--map=T=Abnormal", "--unannotated=Normal")
    result.assert_user_error("a.tif", "--unannotated Normal would mislabel")


def test_cohort_report_links_to_existing_files_and_ood_tiles_are_flagged(tmp_path, slide_command):
    pixels = make_slide_image()
    pixels[96:192, 128:384] = (200, 120, 170)  # Pink like tissue, but without any texture.
    slide_name = "<b> #1 50%.tif"
    write_pyramidal_tiff(tmp_path / "in" / slide_name, pixels)
    (tmp_path / "in/bad.svs").write_bytes(b"no")
    slide_command(tmp_path / "in").assert_user_error("bad.svs")
    report_html = (tmp_path / "out/index.html").read_text()
    links = [unquote(link) for link in re.findall(r'(?:src|href)="([^#][^"]*)"', report_html)]
    assert len(links) == 13
    assert all((tmp_path / "out" / link).is_file() for link in links)
    assert "<b>" not in report_html
    assert "bad.svs" in report_html
    tiles_csv_path = tmp_path / "out" / slide_name / "tiles.csv"
    tile_rows = read_csv_rows(tiles_csv_path)
    assert {row["unfamiliar"] for row in tile_rows if int(row["y"]) < 192} == {"true"}
    assert float(read_slide_summary(tmp_path)[slide_name]["unfamiliar_share"]) >= 3 / 7
    tiles_csv_path.write_text("user data")
    slide_command(tmp_path / "in").assert_user_error("tiles.csv", "overwrite")


def test_special_characters_in_slide_and_class_names_are_not_interpreted(
    tmp_path, slide_command, model_directory
):
    classes = ["<script>$^$", "=1+1"]
    renamed_model = copy_model_with_metadata(model_directory, tmp_path / "renamed", classes=classes)
    slide_path = write_pyramidal_tiff(tmp_path / "=2+2 $_$ 胃.tif", make_slide_image())
    slide_command(slide_path, model=renamed_model).assert_success()
    assert list(read_slide_summary(tmp_path)) == ["'=2+2 $_$ 胃.tif"]
    features = read_json(tmp_path / "out/=2+2 $_$ 胃.tif/tiles.geojson")["features"]
    assert {feature["properties"]["classification"]["name"] for feature in features} <= set(classes)
    assert list(features[0]["properties"]["measurements"]) == [
        *(f"prob_{name}" for name in classes),
        "unfamiliar",
    ]


@given(
    slide_size=st.tuples(st.integers(100, 900), st.integers(100, 900)),
    tile_size=st.floats(20, 100),
    overlap=st.floats(0, 0.8),
    downsample=st.floats(1, 3),
)
@example(slide_size=(100, 100), tile_size=23, overlap=0, downsample=1.5)  # Edges on half pixels.
def test_tile_grid_stays_in_bounds_and_counts_tissue_once(
    slide_size, tile_size, overlap, downsample
):
    class StubReader:
        bounds = BoundingBox(7, 11, *slide_size)
        level_downsamples = (1, downsample)

    mask = np.ones(slide_size[::-1], bool)
    thumbnail = Thumbnail(StubReader.bounds, np.zeros((*mask.shape, 3), np.uint8), mask, ~mask)
    tiles = build_tile_grid(StubReader, thumbnail, mask, tile_size, 16, overlap)
    is_covered = np.zeros_like(mask)
    for x, y, width, height in tiles.boxes - (7, 11, 0, 0):
        assert 0 <= x <= slide_size[0] - width
        assert 0 <= y <= slide_size[1] - height
        assert abs(width - tile_size) <= downsample / 2 + 1
        is_covered[y : y + height, x : x + width] = True
    assert tiles.tissue_areas.sum() == pytest.approx(is_covered.sum(), rel=0.02)
    assert len(tiles) or tile_size > min(slide_size) - 3 * downsample


def test_tiles_cover_tissue_but_not_background_of_real_slide(tmp_path, slide_command, real_data):
    import openslide

    slide_path = real_data / "slides/CMU-1-Small-Region.svs"
    slide_command(slide_path, "--model-mpp=1.5").assert_success()
    grayscale = openslide.OpenSlide(slide_path).get_thumbnail((9999, 9999)).convert("L")
    is_tissue = np.asarray(grayscale) < 200
    is_covered = np.zeros_like(is_tissue)
    for x, y, width, height in read_tile_boxes(tmp_path / "out" / slide_path.name):
        is_covered[y : y + height, x : x + width] = True
        assert is_tissue[y : y + height, x : x + width].mean() > 0.02
    assert is_covered[is_tissue].mean() > 0.95
    assert is_covered.mean() < 0.5
