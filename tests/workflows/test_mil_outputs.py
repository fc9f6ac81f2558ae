"""Tests `lgffn slide` with multiple-instance learning (MIL) models that have random weights."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lgffn_jax
from lgffn_jax.data.feature_files import FeatureSpec, open_feature_file
from lgffn_jax.reports.heatmap import select_top_attribution_tiles
from tests.support.cli import run_cli
from tests.support.feature_files import (
    make_grid_coords,
    write_feature_file,
    write_legacy_stamp_features,
    write_stamp_features,
)
from tests.support.files import read_json
from tests.support.images import save_image
from tests.support.mil_models import write_mil_model
from tests.support.slide_outputs import read_geojson_bounds, read_slide_summary, read_tile_boxes
from tests.support.synthetic_slides import (
    BLANK_SLIDE_IMAGE,
    corrupt_tile,
    make_slide_image,
    write_offset_slide,
    write_pyramidal_tiff,
)

FEATURES = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float16)


@pytest.fixture(scope="module")
def model_with_encoder(build_once, scaled_model):
    """A loaded MIL model whose encoder is `scaled_model`."""

    def write_model(directory):
        slide_path = write_pyramidal_tiff(directory / "a.tif", make_slide_image())
        embedded = lgffn_jax.embed(slide_path, directory / "out", model=scaled_model)
        feature_spec = open_feature_file(embedded.slides["features"][0]).feature_spec
        write_mil_model(directory / "pooling", feature_spec, scaled_model)

    return lgffn_jax.load(build_once("mil_outputs_model", write_model) / "pooling")


@pytest.fixture(scope="module")
def model_without_encoder(tmp_path_factory):
    """A loaded three-class MIL model for features of an unnamed encoder, as CLAM writes them."""
    classes = "a", "<script>", "c"
    directory = tmp_path_factory.mktemp("clam")
    return lgffn_jax.load(write_mil_model(directory, FeatureSpec(5), None, classes))


def run_slide_command(slides, model_directory, tmp_path):
    return run_cli("slide", slides, "--model", model_directory, "--out", tmp_path / "out")


def test_slide_log_odds_equal_attention_weighted_tile_evidence(tmp_path, model_with_encoder):
    model = model_with_encoder
    slide_path = write_offset_slide(tmp_path / "a.scn", make_slide_image(), (200, 120), (1000, 800))
    stdout = run_slide_command(slide_path, model.directory, tmp_path).assert_success()
    row = read_slide_summary(tmp_path)["a.scn"]
    slide_directory = tmp_path / "out/a.scn"
    tiles = pd.read_csv(slide_directory / "tiles.csv")
    probability = float(row["prob_tumour"])
    assert (len(tiles), tiles["attention"].sum()) == (56, pytest.approx(1))
    log_odds = np.log(probability / float(row["prob_normal"]))
    assert tiles["attention"] @ tiles["evidence_tumour"] == pytest.approx(log_odds, abs=1e-5)
    assert probability == pytest.approx(model.predict(slide_path)[0, 1], abs=1e-6)
    assert row["prediction"] == model.classes[int(probability > 0.5)]
    assert f"{row['prediction']}, with probability" in stdout
    assert f"<b>{row['prediction']}</b>" in (tmp_path / "out/index.html").read_text()
    first_feature = read_json(slide_directory / "tiles.geojson")["features"][0]
    measurements = first_feature["properties"]["measurements"]
    assert measurements["evidence_tumour"] == pytest.approx(tiles["evidence_tumour"][0])
    contributions = tiles["attention"] * tiles[f"evidence_{row['prediction']}"]
    x, y = tiles.loc[contributions.idxmax(), ["x", "y"]]
    top_tile = read_json(slide_directory / "slide.json")["row"]["shown"][0]
    assert top_tile["caption"].startswith(f"1: x {x}, y {y}")

    # The feature file gives the same results, whether or not the source slide still exists.
    embedded = lgffn_jax.embed(slide_path, tmp_path / "features", model=model)
    (feature_path,) = embedded.slides["features"]
    for has_source_slide in (True, False):
        result = lgffn_jax.score_slide(model, feature_path)
        assert result.slides["prob_tumour"][0] == probability
        np.testing.assert_allclose(result.tiles["evidence_tumour"], tiles["evidence_tumour"])
        np.testing.assert_array_equal(
            read_geojson_bounds(result.directory / "a.scn.h5"), read_geojson_bounds(slide_directory)
        )
        assert (result.directory / "a.scn.h5/tile-1.jpg").exists() == has_source_slide
        slide_path.unlink(missing_ok=True)
    temp_directory = result.directory
    del result
    assert not temp_directory.exists()


def test_predict_reuses_features_written_by_embed(tmp_path, model_with_encoder, capsys):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    lgffn_jax.embed(slide_path, tmp_path / "features", model=model_with_encoder)
    assert "56 tiles in" in capsys.readouterr().out
    assert model_with_encoder.predict(slide_path).shape == (1, 2)
    assert "56 tiles in" not in capsys.readouterr().out


def test_blank_corrupt_or_incompatible_input_gets_no_prediction(tmp_path, model_with_encoder):
    input_directory = tmp_path / "in"
    write_pyramidal_tiff(input_directory / "blank.tif", BLANK_SLIDE_IMAGE)
    (input_directory / "corrupt.svs").write_bytes(b"no slide")
    # Both lose 4 tiles. That exceeds the allowed fraction of 56 tiles, but not of 120.
    for filename, pixels in (
        ("few_tiles.tif", make_slide_image()),
        ("many_tiles.tif", make_slide_image(tissue_box=(0, 0, 384, 320))),
    ):
        corrupt_tile(write_pyramidal_tiff(input_directory / filename, pixels), 200, 200)
    feature_dim = model_with_encoder.feature_spec.feature_dim
    write_feature_file(input_directory / "other_encoder.h5", np.ones((3, feature_dim)))
    result = run_slide_command(input_directory, model_with_encoder.directory, tmp_path)
    result.assert_user_error("few_tiles.tif: 4 of 56", "too many", "unnamed encoder")
    rows = read_slide_summary(tmp_path).values()
    statuses = [row["status"] for row in rows]
    assert statuses == ["no_tissue", "error", "error", "damaged_tiles", "error"]
    for column in ("prediction", "prob_normal"):
        assert [bool(row[column]) for row in rows] == [False, False, False, True, False]


def test_third_party_feature_files_get_prediction_or_error_message(tmp_path, model_without_encoder):
    model = model_without_encoder
    write_feature_file(tmp_path / "in/bare.h5", FEATURES, dataset_name="feats")
    write_feature_file(tmp_path / "in/empty.h5", FEATURES[:0])
    write_feature_file(tmp_path / "in/nan.h5", FEATURES * np.nan)
    write_feature_file(tmp_path / "in/narrow.h5", FEATURES[:, :4])
    (tmp_path / "in/pickle.pt").touch()
    write_pyramidal_tiff(tmp_path / "in/pixels.tif", make_slide_image())
    (tmp_path / "t.csv").write_text("FILENAME\nbare\nempty\nnan\nnarrow\npickle\npixels")
    result = lgffn_jax.score_slide(model, tmp_path / "t.csv", tmp_path / "out")
    expected_phrases = "no heatmap", "no rows", "NaN", "4 values", "a pickle", "no encoder"
    for phrase, message in zip(expected_phrases, result.slides["message"], strict=True):
        assert phrase in message
    assert result.slides["prediction"].notna().tolist() == [True] + [False] * 5
    assert result.slides["prob_c"][0] == pytest.approx(model.predict(FEATURES)[0, 2])
    assert len(result.tiles) == 12
    assert "x" not in result.tiles
    report_html = (tmp_path / "out/index.html").read_text()
    for text in ("<script>", "heatmap.png", "tiles.geojson", "Ink, mm"):
        assert text not in report_html
    stdout = run_slide_command(tmp_path / "in/bare.h5", model.directory, tmp_path).assert_success()
    assert "finished already" in stdout


def test_heatmaps_align_for_20x_40x_and_micron_coords(tmp_path, model_without_encoder):
    coords = make_grid_coords(4, 3, 256) + 256
    pixels = make_slide_image(1536, 1280, (256, 256, 1280, 1024))
    slides_directory = tmp_path / "scans"
    write_pyramidal_tiff(slides_directory / "20x.tif", pixels)
    write_pyramidal_tiff(slides_directory / "40x.tif", pixels.repeat(2, 0).repeat(2, 1), 0.25)
    large_features = 50 * np.tile(FEATURES[:1], (12, 1))  # So that every tile is colored.
    feature_paths = [
        write_feature_file(tmp_path / f"in/{20 * scale}x.h5", large_features, scale * coords)
        for scale in (1, 2)
    ]
    output_directory = tmp_path / "out"
    lgffn_jax.score_slide(
        model_without_encoder, feature_paths, output_directory, slides_in=slides_directory
    )
    boxes_20x = [(x, y, 256, 256) for x, y in coords.tolist()]
    for scale in (1, 2):
        np.testing.assert_array_equal(
            read_tile_boxes(output_directory / f"{20 * scale}x.h5"), np.multiply(scale, boxes_20x)
        )
    thumbnail_20x = np.asarray(Image.open(output_directory / "20x.h5/thumbnail.jpg"), int)
    thumbnail_40x = np.asarray(Image.open(output_directory / "40x.h5/thumbnail.jpg"), int)
    assert np.abs(thumbnail_20x - thumbnail_40x).mean() < 1
    chroma = np.ptp(thumbnail_40x, axis=2)
    rows, columns = np.nonzero(chroma > chroma.max() / 2)
    colored_bounds = rows.min(), columns.min(), rows.max(), columns.max()
    expected_bounds = np.multiply([256, 256, 1024, 1280], 320 / 1536)
    np.testing.assert_allclose(colored_bounds, expected_bounds, atol=2)

    output_directory = tmp_path / "from-microns"
    stamp_path = write_stamp_features(tmp_path / "stamp/40x.h5", FEATURES, coords / 2)
    # STAMP's preview image must not be mistaken for the source slide.
    save_image(tmp_path / "stamp/40x.jpg", make_slide_image()[:64, :64])
    stamp_model = write_mil_model(
        tmp_path / "stamp_model", open_feature_file(stamp_path).feature_spec
    )
    for options, expected_offset_and_size in (
        ({}, 128),
        ({"mpp": 0.25}, 512),
        ({"slides_in": slides_directory}, 512),
    ):
        lgffn_jax.score_slide(stamp_model, stamp_path, output_directory, **options)
        assert read_tile_boxes(output_directory / "40x.h5")[0] == (expected_offset_and_size,) * 4
        assert (output_directory / "40x.h5/tiles.geojson").exists() == bool(options)
        assert (output_directory / "40x.h5/tile-1.jpg").exists() == ("slides_in" in options)


def test_stamp_1_tiles_are_mapped_in_level_0_pixels(tmp_path):
    feature_path = write_legacy_stamp_features(
        tmp_path / "a.h5",
        FEATURES,
        make_grid_coords(4, 3, 224),
        extractor="STAMP-extract-1.1.1_uni",
    )
    model = write_mil_model(tmp_path / "model", open_feature_file(feature_path).feature_spec)
    lgffn_jax.score_slide(model, feature_path, tmp_path / "out", mpp=0.499)
    expected_boxes = [(x, y, 513, 513) for x, y in make_grid_coords(4, 3, 513).tolist()]
    assert read_tile_boxes(tmp_path / "out/a.h5") == expected_boxes


def test_predict_returns_one_row_for_each_table_row_or_file_in_directory(
    tmp_path, model_without_encoder
):
    model = model_without_encoder
    paths = [
        write_feature_file(tmp_path / "a.h5", FEATURES),
        write_feature_file(tmp_path / "b.h5", FEATURES[0]),
    ]
    expected = model.predict(paths)
    np.testing.assert_array_equal(model.predict(tmp_path), expected)
    dataframe = pd.DataFrame({"path": [str(paths[index]) for index in (1, 0, 1)]})
    (tmp_path / "t.csv").write_text("slide_id\nb\na\nb")
    for table in (dataframe, tmp_path / "t.csv"):
        np.testing.assert_array_equal(model.predict(table), expected[[1, 0, 1]])
        np.testing.assert_array_equal(model.embed(table), model.embed(paths)[[1, 0, 1]])


@pytest.mark.parametrize(("value", "phrase"), [(1e30, "over the limit"), (0, "only zeros")])
def test_feature_array_with_invalid_values_is_rejected(model_without_encoder, value, phrase):
    with pytest.raises(lgffn_jax.UserError, match=phrase):
        model_without_encoder.predict(np.full((3, 5), value))


def test_patch_level_model_rejects_feature_file(tmp_path, scaled_model):
    feature_path = write_feature_file(tmp_path / "a.h5", FEATURES)
    run_slide_command(feature_path, scaled_model, tmp_path).assert_user_error("feature file", "MIL")


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=30))
def test_top_tiles_include_largest_positive_and_negative_contributions(contributions):
    indices = select_top_attribution_tiles(np.array(contributions))
    assert len(set(indices)) == len(indices) == min(8, len(contributions))
    if max(contributions) >= 0:
        assert contributions[indices[0]] == max(contributions)
    if min(contributions) < 0:
        assert min(contributions) in [contributions[index] for index in indices]
