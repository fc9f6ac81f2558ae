"""Tests `lgffn embed` on synthetic slides."""

import os
import subprocess
import threading
from typing import NamedTuple

import filelock
import h5py
import numpy as np
import pytest
import safetensors.numpy

import lgffn_jax
from lgffn_jax.data.feature_files import ROWS_PER_CHUNK, FeatureWriter, open_feature_file
from lgffn_jax.inference import slide_features
from oracle import tiny_vits
from tests.support.cli import CLI_COMMAND, run_cli
from tests.support.feature_files import limit_file_size, write_feature_file
from tests.support.images import save_image
from tests.support.slide_outputs import (
    TISSUE_TILE_BOXES,
    copy_model_with_metadata,
    read_slide_summary,
)
from tests.support.synthetic_slides import (
    BLANK_SLIDE_IMAGE,
    corrupt_tile,
    make_slide_image,
    write_pyramidal_tiff,
)


class FeatureFileContents(NamedTuple):
    """The two datasets of an .h5 feature file, and the attributes of both."""

    features: np.ndarray
    coords: np.ndarray
    attributes: dict


@pytest.fixture
def embed_command(tmp_path, scaled_model):
    """A function that runs `lgffn embed`, with `tmp_path / "out"` as the output directory."""

    def run_command(*argv, model_argv=("--model", scaled_model)):
        return run_cli("embed", *argv, *model_argv, "--out", tmp_path / "out")

    return run_command


def read_feature_file(path):
    with h5py.File(path) as file:
        attributes = {**file["features"].attrs, **file["coords"].attrs}
        return FeatureFileContents(file["features"][:], file["coords"][:], attributes)


def read_slide_statuses(tmp_path):
    return {name: row["status"] for name, row in read_slide_summary(tmp_path).items()}


def test_each_feature_row_is_embedding_of_tile_at_its_coords(tmp_path, embed_command, scaled_model):
    pixels = make_slide_image()
    write_pyramidal_tiff(tmp_path / "in/20x.tif", pixels)
    write_pyramidal_tiff(tmp_path / "in/40x.tif", pixels.repeat(2, 0).repeat(2, 1), 0.25, (1, 2, 8))
    save_image(tmp_path / "in/field.png", pixels)
    (tmp_path / "t.csv").write_text("slide_id,case_id,mpp\n20x,007,\n40x,007,\nfield,8,0.5")
    embed_command(tmp_path / "t.csv", "--precision=float32").assert_success()
    features, coords, attributes = read_feature_file(tmp_path / "out/20x.tif.h5")
    assert {(x, y, 32, 32) for x, y in coords.tolist()} == TISSUE_TILE_BOXES
    tiles = [pixels[y : y + 32, x : x + 32] for x, y in coords]
    np.testing.assert_array_equal(features, lgffn_jax.load(scaled_model, "float32").embed(tiles))
    assert attributes["encoder"] == scaled_model.name
    assert (attributes["patch_size"], attributes["tile_mpp"]) == (32, 0.5)
    for slide_name, scale in (("40x.tif", 2), ("field.png", 1)):
        actual = read_feature_file(tmp_path / f"out/{slide_name}.h5")
        np.testing.assert_array_equal(actual.features, features)
        np.testing.assert_array_equal(actual.coords, scale * coords)
        assert actual.attributes["patch_size_level0"] == 32 * scale
        assert actual.attributes["mpp"] == 0.5 / scale
    assert [row["patient"] for row in read_slide_summary(tmp_path).values()] == ["007", "007", "8"]


def test_failed_slides_are_listed_and_only_changed_slides_are_embedded_again(
    tmp_path, embed_command
):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.svs").write_bytes(b"no slide")
    write_pyramidal_tiff(tmp_path / "in/b.tif", BLANK_SLIDE_IMAGE)
    corrupt_tile(write_pyramidal_tiff(tmp_path / "in/c.tif", make_slide_image()), 200, 200)
    valid_path = write_pyramidal_tiff(tmp_path / "in/d.tif", make_slide_image())
    for expected_skip_count in (0, 3):
        result = embed_command(tmp_path / "in")
        result.assert_user_error("a.svs", "c.tif: 4 of 56", "corrupt")
        assert result.stdout.count("finished already") == expected_skip_count
        statuses = list(read_slide_statuses(tmp_path).values())
        assert statuses == ["error", "no_tissue", "damaged_tiles", "ok"]
    feature_filenames = sorted(path.name for path in (tmp_path / "out").rglob("*.h5"))
    assert feature_filenames == ["c.tif.h5", "d.tif.h5"]
    features, coords, _ = read_feature_file(tmp_path / "out/c.tif.h5")
    assert len(features) == len(coords) == 52

    write_pyramidal_tiff(valid_path, make_slide_image(tissue_box=(128, 96, 256, 320)))
    assert "has changed" in embed_command(valid_path).assert_success()
    assert len(read_feature_file(tmp_path / "out/d.tif.h5").features) == 28
    assert len(read_slide_statuses(tmp_path)) == 4
    embed_command(write_pyramidal_tiff(valid_path, BLANK_SLIDE_IMAGE)).assert_success()
    assert not (tmp_path / "out/d.tif.h5").exists()


def test_incompatible_features_are_neither_reused_nor_overwritten(
    tmp_path, embed_command, scaled_model
):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    feature_path = tmp_path / "out/a.tif.h5"
    embed_command(slide_path).assert_success()
    original_bytes = feature_path.read_bytes()

    # The same name, with different weights.
    modified_model = copy_model_with_metadata(scaled_model, tmp_path / scaled_model.name)
    weights_path = modified_model / "weights.safetensors"
    weights = safetensors.numpy.load_file(weights_path)
    safetensors.numpy.save_file({key: value * 2 for key, value in weights.items()}, weights_path)
    result = embed_command(slide_path, model_argv=("--model", modified_model))
    result.assert_user_error("a.tif.h5 contains", "--out")
    embed_command(slide_path, "--tile-mpp=1").assert_user_error("16 µm", "32 µm")
    embed_command(slide_path, "--mpp=0.25").assert_user_error("0.5 µm per pixel", "not 0.25")
    second_slide_path = write_pyramidal_tiff(tmp_path / "b.tif", make_slide_image())
    embed_command(second_slide_path, "--tile-mpp=1").assert_user_error("never mixed")
    colliding_path = write_pyramidal_tiff(tmp_path / "other/a.tif", make_slide_image())
    embed_command(colliding_path).assert_user_error(f"results of {slide_path}")
    assert feature_path.read_bytes() == original_bytes
    result = embed_command(slide_path, model_argv=("--encoder", scaled_model))
    assert "finished already" in result.assert_success()

    write_feature_file(feature_path, read_feature_file(feature_path).features)
    third_party_bytes = feature_path.read_bytes()
    embed_command(slide_path).assert_user_error("unnamed encoder")
    assert feature_path.read_bytes() == third_party_bytes
    feature_path.write_text("user data")
    embed_command(slide_path).assert_user_error("a.tif.h5", "Delete")
    (tmp_path / "out/slides.csv").write_text("user data")
    embed_command(slide_path).assert_user_error("slides.csv", "overwrite")
    assert feature_path.read_text() == (tmp_path / "out/slides.csv").read_text() == "user data"


def test_stamp_layout_has_same_features_with_coords_in_microns(
    tmp_path, embed_command, scaled_model
):
    slide_path = write_pyramidal_tiff(tmp_path / "a.1.tif", make_slide_image())
    embed_command(slide_path, "--layout=stamp").assert_success()
    assert read_slide_summary(tmp_path)["a.1.tif"]["features"] == "a.1.h5"
    lgffn_jax.embed(slide_path, tmp_path / "default", model=scaled_model)
    default_path = tmp_path / "default/a.1.tif.h5"
    stamp_path = tmp_path / "out/a.1.h5"
    expected = read_feature_file(default_path)
    with h5py.File(stamp_path) as file:
        np.testing.assert_array_equal(file["feats"], expected.features)
        np.testing.assert_array_equal(file["coords"], 0.5 * expected.coords)
        assert dict(file.attrs) == {
            "unit": "um",
            "tile_size_um": 16,
            "tile_size_px": 32,
            "extractor": scaled_model.name,
            "feat_type": "tile",
        }
    stamp_file = open_feature_file(stamp_path)
    assert stamp_file.feature_spec == open_feature_file(default_path).feature_spec
    np.testing.assert_array_equal(
        stamp_file.read_tile_boxes()[:, :2] / stamp_file.mpp, expected.coords
    )
    assert "finished already" in embed_command(slide_path, "--layout=stamp").assert_success()

    embed_command(slide_path).assert_user_error("a.1.h5", "--layout trident")
    same_stem_path = write_pyramidal_tiff(tmp_path / "a.1.tiff", make_slide_image())
    embed_command(slide_path, same_stem_path, "--layout=stamp").assert_user_error(
        "a.1.h5", "Rename"
    )
    embed_command(same_stem_path, "--layout=stamp").assert_user_error(f"results of {slide_path}")


def test_tile_mpp_has_default_for_encoder_but_not_for_model(tmp_path, embed_command, scaled_model):
    slide_path = save_image(tmp_path / "a.png", make_slide_image())
    unscaled_model = copy_model_with_metadata(
        scaled_model, tmp_path / "unscaled", patch_microns=None
    )
    result = embed_command(slide_path, "--mpp=0.5", model_argv=("--model", unscaled_model))
    result.assert_user_error("--tile-mpp")
    embed_command(slide_path).assert_user_error("--mpp")
    embedded = lgffn_jax.embed(slide_path, tmp_path / "out", encoder=unscaled_model, mpp=0.5)
    assert read_feature_file(embedded.slides["features"][0]).attributes["tile_mpp"] == 0.5


def test_pretrained_encoder_uses_its_input_size_at_20x(tmp_path, embed_command):
    encoder_directory = tmp_path / "tiny"
    tiny_vits.write_tiny_vit(encoder_directory)
    pixels = make_slide_image(tissue_box=(0, 0, 448, 224))
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", pixels)
    embed_command(slide_path, model_argv=("--encoder", encoder_directory)).assert_success()
    features, coords, attributes = read_feature_file(tmp_path / "out/a.tif.h5")
    assert (features.shape, coords.tolist()) == ((2, 16), [[0, 0], [224, 0]])
    assert (attributes["tile_size_um"], attributes["patch_size"]) == (112, 224)
    assert str(tmp_path) not in attributes["encoder"]


def test_interrupted_embedding_leaves_no_partial_file(tmp_path, embed_command, monkeypatch):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    with monkeypatch.context() as patcher, pytest.raises(ZeroDivisionError):
        patcher.setattr(slide_features, "build_tissue_summary_row", lambda *_: 1 / 0)
        embed_command(slide_path)
    assert not list((tmp_path / "out").glob("*.h5"))

    # A killed process leaves its temporary file. Only this slide's may be deleted.
    stale_temp_path = tmp_path / "out/.partial-0123abcd-a.tif.h5"
    unrelated_temp_path = tmp_path / "out/.partial-0123abcd-other-a.tif.h5"
    for temp_path in (stale_temp_path, unrelated_temp_path):
        temp_path.write_bytes(b"half")
    embed_command(slide_path).assert_success()
    assert not stale_temp_path.exists()
    assert unrelated_temp_path.exists()


def test_temporarily_full_disk_gives_error_and_no_feature_file(
    tmp_path, embed_command, monkeypatch
):
    pixels = make_slide_image(640, 640, (32, 32, 608, 608))
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", pixels)
    original_flush = FeatureWriter.flush

    def flush_once_with_full_disk(writer):
        monkeypatch.setattr(FeatureWriter, "flush", original_flush)
        with limit_file_size(0):
            original_flush(writer)

    monkeypatch.setattr(FeatureWriter, "flush", flush_once_with_full_disk)
    embed_command(slide_path).assert_user_error("a.tif.h5 was not written", "free space")
    assert not list((tmp_path / "out").glob("*.h5"))
    embed_command(slide_path).assert_success()
    features = read_feature_file(tmp_path / "out/a.tif.h5").features
    assert len(features) > ROWS_PER_CHUNK
    assert features.any(1).all()


def test_locked_slide_is_embedded_last_after_lock_is_released(tmp_path, embed_command):
    slide_paths = [
        write_pyramidal_tiff(tmp_path / f"{name}.tif", make_slide_image()) for name in "ab"
    ]
    lock_acquired = threading.Event()
    command_finished = threading.Event()

    def hold_lock_until_second_slide_is_embedded():
        with filelock.FileLock(tmp_path / "out/.lgffn-embed/a.tif.h5.lock"):
            lock_acquired.set()
            while not (tmp_path / "out/b.tif.h5").exists() and not command_finished.wait(0.02):
                pass

    threading.Thread(target=hold_lock_until_second_slide_is_embedded).start()
    assert lock_acquired.wait(30)
    try:
        stdout = embed_command(*slide_paths).assert_success()
    finally:
        command_finished.set()
    assert stdout.index("b.tif: 56 tiles") < stdout.index("a.tif: 56 tiles")


def test_concurrent_processes_embed_each_slide_once(tmp_path, scaled_model):
    slide_names = [f"{index}.tif" for index in range(8)]
    for name in slide_names:
        write_pyramidal_tiff(tmp_path / "in" / name, make_slide_image())
    write_pyramidal_tiff(tmp_path / "in/blank.tif", BLANK_SLIDE_IMAGE)
    argv = "embed", tmp_path / "in", "--model", scaled_model, "--out", tmp_path / "out"
    processes = [
        subprocess.Popen([*CLI_COMMAND, *argv], stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    stdout = "".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert [stdout.count(f" {name}: 56 tiles in") for name in slide_names] == [1] * 8
    assert stdout.count("no tissue") == 1
    expected_statuses = dict.fromkeys(slide_names, "ok") | {"blank.tif": "no_tissue"}
    assert read_slide_statuses(tmp_path) == expected_statuses
    visible_names = [name for name in os.listdir(tmp_path / "out") if not name.startswith(".")]
    assert sorted(visible_names) == [*(f"{name}.h5" for name in slide_names), "slides.csv"]
