"""Tests `lgffn tiles`, which extracts labeled patches from slides."""

import collections
import os

import numpy as np
import pandas as pd
import pytest

import lgffn_jax
from lgffn_jax.data.sources.table import read_manifest_table
from lgffn_jax.imaging.decoding import decode_image, resize_image
from lgffn_jax.slides.discovery import find_slides
from lgffn_jax.slides.grid import read_tiles
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiling import SlideSettings, tile_slide
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.workflows.cut_tiles import cut_tiles
from lgffn_jax.workflows.output_guard import guard_outputs
from tests.support.annotation_files import (
    ANNOTATION_WRITERS,
    make_rectangle,
    write_annotated_cohort,
    write_qupath_annotations,
)
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics
from tests.support.synthetic_slides import corrupt_tile, make_slide_image, write_pyramidal_tiff

TUMOR_POLYGON = make_rectangle(128, 96, 240, 160)
TUMOR_ANNOTATION = "tumor", TUMOR_POLYGON


@pytest.fixture
def tiles_command(tmp_path):
    """A function that runs `lgffn tiles`, with `tmp_path / "out"` as the output directory."""

    def run_command(*argv):
        return run_cli("tiles", "--size=32", "--tile-mpp=0.5", "--out", tmp_path / "out", *argv)

    return run_command


@pytest.fixture
def stub_figures(monkeypatch):
    """Replaces each tiles.png with an empty file, since plotting dominates a small slide's time."""
    monkeypatch.setattr(
        "lgffn_jax.workflows.cut_tiles.plot_tile_selection", lambda *args: args[-1].touch()
    )


def read_manifest_rows(tmp_path):
    return read_csv_rows(tmp_path / "out/manifest.csv")


def count_labels(tmp_path):
    return dict(collections.Counter(row["label"] for row in read_manifest_rows(tmp_path)))


def test_tiles_writes_relocatable_manifest_and_figure(tmp_path, tiles_command):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image(), None)
    unsafe_label = "=../<b>$"
    annotation_path = write_qupath_annotations(
        slide_path, [TUMOR_ANNOTATION, (unsafe_label, make_rectangle(128, 256, 192, 320))]
    )
    (tmp_path / "t.csv").write_text("slide,Patient No,mpp\na,007,0.5")
    stdout = tiles_command(tmp_path / "t.csv", "--annotations", annotation_path).assert_success()
    assert "2 mixed, 44 unannotated" in stdout
    assert "Patient No" in stdout
    assert read_manifest_rows(tmp_path)[0] == {
        "path": "a.tif/tumor/x128_y96.png",
        "label": "tumor",
        "group": "007",
        "slide": "a.tif",
        "x": "128",
        "y": "96",
        "mpp": "0.5",
    }
    assert count_labels(tmp_path) == {"tumor": 6, f"'{unsafe_label}": 4}
    (tmp_path / "out").rename(tmp_path / "moved")
    manifest = read_manifest_table(tmp_path / "moved/manifest.csv")
    assert set(manifest.rows["label"]) == {"tumor", unsafe_label}
    assert decode_image(tmp_path / "moved/a.tif/tiles.png").shape[1] > 1000
    assert [slide.name for slide in find_slides([tmp_path]).slides] == ["a.tif"]


@pytest.mark.parametrize("mpp", [0.5, 0.41, 0.12])
def test_patch_pixels_match_tiles_that_slide_command_scores(tmp_path, stub_figures, mpp):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image(), mpp)
    manifest = cut_tiles(slide_path, tmp_path / "out", 32, 0.5).manifest
    tiled_slide = tile_slide(SlideFile(slide_path), SlideSettings(16), 32)
    assert len(manifest)
    assert manifest[["x", "y"]].to_numpy().tolist() == tiled_slide.tiles.boxes[:, :2].tolist()
    tiles = read_tiles(tiled_slide.reader, tiled_slide.tiles)
    for patch_path, tile in zip(manifest["path"], tiles, strict=True):
        np.testing.assert_array_equal(decode_image(patch_path), resize_image(tile, 32))
    assert set(manifest["label"]) == {""}


def test_max_tiles_sample_is_seeded_and_stale_patches_are_deleted(
    tmp_path, tiles_command, stub_figures
):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    annotation_path = write_qupath_annotations(slide_path, [TUMOR_ANNOTATION])
    argv = slide_path, "--annotations", annotation_path, "--unannotated=normal"
    tiles_command(*argv).assert_success()
    assert count_labels(tmp_path) == {"tumor": 6, "normal": 48}
    samples = []
    for seed in (0, 1, 0):
        result = tiles_command(*argv, "--max-tiles=8", f"--seed={seed}", "--map=Tumor=cancer")
        result.assert_success()
        samples.append(read_manifest_rows(tmp_path))
    assert samples[0] == samples[2] != samples[1]
    assert count_labels(tmp_path) == {"cancer": 6, "normal": 8}
    assert len(list(tmp_path.glob("out/a.tif/*/*"))) == 14


def test_tiles_resumes_and_continues_after_failed_slides(
    tmp_path, tiles_command, stub_figures, monkeypatch
):
    for name in "abcd":
        write_pyramidal_tiff(tmp_path / f"in/{name}.tif", make_slide_image())
    for name in "abc":
        write_qupath_annotations(tmp_path / "in" / name, [TUMOR_ANNOTATION])
    corrupt_tile(tmp_path / "in/b.tif", 192, 128)
    (tmp_path / "in/c.tif").write_bytes(b"II*\0")
    argv = tmp_path / "in", "--annotations", tmp_path / "in", "--unannotated=normal"
    with monkeypatch.context() as patcher, pytest.raises(ZeroDivisionError):
        patcher.setattr("lgffn_jax.workflows.cut_tiles.write_csv", lambda *_: 1 / 0)
        tiles_command(*argv)
    assert len(find_slides([tmp_path]).slides) == 4
    tiles_command(*argv).assert_user_error(
        "b.tif: ", "tiles are corrupt", "c.tif: ", "d.tif: it has no annotation file"
    )
    original_rows = read_manifest_rows(tmp_path)
    assert {row["group"] for row in original_rows} == {"a.tif", "b.tif"}
    assert tiles_command(*argv).stdout.count("finished already") == 1
    (tmp_path / "out" / original_rows[0]["path"]).unlink()
    assert "finished already" not in tiles_command(*argv).stdout
    assert read_manifest_rows(tmp_path) == original_rows
    tiles_command(tmp_path / "in/d.tif", "--unannotated=normal").assert_success()
    assert len(read_manifest_rows(tmp_path)) == len(original_rows) + 56


def test_invalid_flags_unclassified_annotations_and_overwrites_are_rejected(
    tmp_path, tiles_command, stub_figures
):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    for flag in ("--size=2", "--tile-mpp=20", "--least-share=75", "--max-tiles=0", "--map=x"):
        tiles_command(slide_path, flag).assert_user_error(flag.partition("=")[0])
    annotation_path = write_qupath_annotations(slide_path, [("", TUMOR_POLYGON)])
    result = tiles_command(slide_path, "--annotations", annotation_path)
    result.assert_user_error("No tile")
    assert "--map Unclassified=CLASS" in result.stdout
    (tmp_path / "out/manifest.csv").write_text("user data")
    tiles_command(slide_path).assert_user_error("manifest.csv")
    assert (tmp_path / "out/manifest.csv").read_text() == "user data"


def test_unusable_classified_shape_fails_only_its_slide(tmp_path, tiles_command, stub_figures):
    for name, annotations in (("a", []), ("b", [("tumor", [[300, 300]])])):
        slide_path = write_pyramidal_tiff(tmp_path / f"in/{name}.tif", make_slide_image())
        write_qupath_annotations(slide_path, [TUMOR_ANNOTATION, *annotations])
    argv = tmp_path / "in", "--annotations", tmp_path / "in"
    assert "Points and lines skipped: 1" in tiles_command(*argv).assert_success()
    result = tiles_command(*argv, "--unannotated=normal")
    result.assert_user_error("b.tif", "x 300, y 300", "--unannotated normal")
    assert {row["slide"] for row in read_manifest_rows(tmp_path)} == {"a.tif"}


def test_map_of_class_that_no_file_has_is_rejected(tmp_path, tiles_command, stub_figures):
    for name, class_name in (("a", "stroma"), ("b", "tumor")):
        slide_path = write_pyramidal_tiff(tmp_path / f"in/{name}.tif", make_slide_image())
        write_qupath_annotations(slide_path, [(class_name, TUMOR_POLYGON)])
    argv = tmp_path / "in", "--annotations", tmp_path / "in"
    tiles_command(*argv, "--map=tumour=cancer").assert_user_error("tumour", "Did you mean tumor?")
    tiles_command(tmp_path / "in", "--map=tumor=cancer").assert_user_error("--annotations")
    assert not (tmp_path / "out").exists()
    tiles_command(*argv, "--map=Tumor=cancer").assert_success()
    assert set(count_labels(tmp_path)) == {"stroma", "cancer"}


def test_patches_that_cannot_share_manifest_are_rejected_before_any_work(
    tmp_path, tiles_command, stub_figures
):
    first_path, second_path = (
        write_pyramidal_tiff(tmp_path / f"{name}.tif", make_slide_image()) for name in "ab"
    )
    cut_tiles(first_path, tmp_path / "out/nested", 64, 0.5)  # A separate output is no conflict.
    tiles_command(first_path).assert_success()
    expected_rows = read_manifest_rows(tmp_path)
    for slide_path in (first_path, second_path):
        tiles_command(slide_path, "--size=64").assert_user_error("--size 32", "--size 64", "a.tif")
    tiles_command(second_path, "--tile-mpp=1").assert_user_error("--tile-mpp 0.5", "--tile-mpp 1")
    tiles_command(second_path, "--unannotated=normal").assert_user_error("unlabeled", "a.tif")
    assert read_manifest_rows(tmp_path) == expected_rows
    assert not (tmp_path / "out/b.tif").exists()
    tiles_command(first_path, second_path, "--unannotated=normal").assert_success()
    assert count_labels(tmp_path) == {"normal": 2 * 56}


@pytest.mark.parametrize(
    ("format_name", "class_name", "row_overrides", "is_recomputed"),
    [
        ("qupath", "tumor", {}, False),
        ("qupath", "", {}, True),
        ("qupath", "tumor", {"message": "Detections skipped: 81."}, True),
        ("qupath", "tumor", {"labels": {'{"name": "tumor"}': 6}}, True),
        ("imagescope", "tumor", {}, True),
    ],
)
def test_unversioned_result_is_recomputed_if_annotations_may_be_parsed_differently(
    tmp_path, tiles_command, stub_figures, format_name, class_name, row_overrides, is_recomputed
):
    slide_path = write_pyramidal_tiff(tmp_path / "a.tif", make_slide_image())
    annotation_path = ANNOTATION_WRITERS[format_name](slide_path, [(class_name, TUMOR_POLYGON)])
    argv = slide_path, "--annotations", annotation_path, "--unannotated=normal"
    tiles_command(*argv).assert_success()
    state = read_json(tmp_path / "out/a.tif/slide.json")
    del state["tiling_version"]
    state["row"] |= row_overrides
    with guard_outputs("tiles", tmp_path / "out", ()):
        write_json(tmp_path / "out/a.tif/slide.json", state)
    assert ("finished already" not in tiles_command(*argv).assert_success()) == is_recomputed
    assert "finished already" in tiles_command(*argv).assert_success()


@pytest.mark.slow
def test_annotation_formats_give_same_manifest_and_patch_and_slide_evaluations_agree(
    tmp_path, real_data, stub_figures
):
    source_patches = write_annotated_cohort(
        tmp_path, sorted((real_data / "pcam/train").iterdir()), 0.97, slide_count=10
    )
    cohort_path = tmp_path / "cohort.csv"
    extractions = [
        cut_tiles(
            cohort_path, tmp_path / f"from-{program}", 96, 0.97, annotations=tmp_path / program
        )
        for program in ANNOTATION_WRITERS
    ]
    assert len({extraction.manifest_path.read_bytes() for extraction in extractions}) == 1
    manifest = extractions[0].manifest
    assert len(manifest) >= 0.85 * len(source_patches)  # Some patches are mostly background.
    for row in manifest.itertuples():
        label, source_path = source_patches[row.slide, row.x, row.y]
        assert (row.label, row.group) == (label, f"p{int(row.slide[1]) // 2}")
        np.testing.assert_array_equal(decode_image(row.path), decode_image(source_path))

    run_directory = tmp_path / "run"
    run_training(
        extractions[0].manifest_path, run_directory, "--config.data.image_size=32"
    ).assert_success()
    split_table = pd.DataFrame(read_csv_rows(run_directory / "split.csv"))
    patches = manifest.merge(split_table[["path", "split"]])
    assert (patches.groupby("slide")["split"].nunique() == 1).all()
    test_patches = patches[patches["split"] == "test"].merge(
        pd.read_csv(run_directory / "test/predictions.csv")
    )

    output_directory = tmp_path / "evaluation"
    argv = "--model", run_directory, "--out", output_directory, "--annotations", tmp_path / "asap"
    # Training slides are recognized by pixel hash in a directory, and by patient ID in a table.
    for slides in (tmp_path / "slides", cohort_path):
        run_cli("evaluate", slides, *argv).assert_success()
        metrics = read_json(output_directory / "metrics.json")
        assert set(metrics["left_out_slides"]) == set(patches["slide"]) - set(test_patches["slide"])
    evaluated_tiles = pd.read_csv(output_directory / "predictions.csv")
    evaluated_tiles["slide"] = evaluated_tiles["path"].map(os.path.basename)
    scored_tiles = lgffn_jax.score_slide(run_directory, cohort_path, precision="float32").tiles
    for tiles in (evaluated_tiles, scored_tiles):
        merged = test_patches.merge(tiles, on=["slide", "x", "y"])
        assert len(merged) == len(test_patches) == len(evaluated_tiles)
        np.testing.assert_allclose(merged["prob_tumor_x"], merged["prob_tumor_y"], atol=1e-6)
    assert metrics["confusion"] == read_test_metrics(run_directory)["confusion"]
