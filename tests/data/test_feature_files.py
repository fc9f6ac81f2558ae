"""Tests reading and writing .h5 feature files, including those of CLAM, TRIDENT and STAMP."""

import contextlib
import json
import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lgffn_jax.data.feature_files import (
    RECORD_ATTRIBUTE,
    FeatureSpec,
    estimate_grid_stride,
    open_feature_file,
    open_feature_writer,
)
from lgffn_jax.system.errors import UserError
from tests.support.feature_files import (
    limit_file_size,
    make_grid_coords,
    write_feature_file,
    write_legacy_stamp_features,
    write_stamp_features,
    write_trident_features,
)

FEATURES = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float16)


@pytest.mark.parametrize("tile_count", [1, 256, 257, 600])
def test_feature_file_round_trip(tmp_path, tile_count):
    feature_spec = FeatureSpec(3, "é", "abc", 112.0, 224)
    features = np.random.default_rng(0).random((tile_count, 3))
    with open_feature_writer(tmp_path / "a.h5", feature_spec) as writer:
        for row in features:
            writer.append(row)
        writer.write_coords(make_grid_coords(tile_count, 1, 448), 448)
    file = open_feature_file(tmp_path / "a.h5")
    assert (file.feature_spec, file.tile_count) == (feature_spec, tile_count)
    np.testing.assert_array_equal(file.read_features(), features.astype(np.float32))
    expected_boxes = [[448 * index, 0, 448, 448] for index in range(tile_count)]
    assert file.read_tile_boxes().tolist() == expected_boxes


@pytest.mark.parametrize("dataset_name", ["features", "feats"])
@pytest.mark.parametrize("stride", [None, 256, 512])
def test_reads_feature_files_from_other_tools(tmp_path, dataset_name, stride):
    coords = make_grid_coords(4, 3, stride) if stride else None
    file = open_feature_file(write_feature_file(tmp_path / "a.h5", FEATURES, coords, dataset_name))
    assert file.read_features().dtype == np.float32
    np.testing.assert_array_equal(file.read_features(), FEATURES)
    assert file.feature_spec == FeatureSpec(5)
    if stride:
        expected_boxes = [[x, y, stride, stride] for x, y in coords.tolist()]
        assert file.read_tile_boxes().tolist() == expected_boxes
    else:
        assert file.read_tile_boxes() is None


@given(st.integers(0, 1_200_000), st.integers(0, 4), st.integers(1, 5))
def test_temporary_write_failure_gives_complete_file_or_error_and_no_file(
    tmp_path_factory, size_limit, first_step, step_count
):
    path = tmp_path_factory.mktemp("features") / "a.h5"
    features = np.random.default_rng(0).random((800, 320), np.float32)
    try:
        with (
            contextlib.ExitStack() as limit_stack,
            open_feature_writer(path, FeatureSpec(320)) as writer,
        ):
            # The limit may end after any step, or last until the file has been closed.
            for step, rows in enumerate(np.split(features, 5)):
                if step == first_step:
                    limit_stack.enter_context(limit_file_size(size_limit))
                elif step == first_step + step_count:
                    limit_stack.close()
                for row in rows:
                    writer.append(row)
            writer.write_coords(make_grid_coords(800, 1, 32), 32)
    except OSError as error:
        assert f"{path} was not written" in str(error)
        assert not list(path.parent.iterdir())
    else:
        file = open_feature_file(path)
        np.testing.assert_array_equal(file.read_features(), features)
        np.testing.assert_array_equal(file.read_tile_boxes()[:, :2], make_grid_coords(800, 1, 32))


@pytest.mark.parametrize(("tile_microns", "tile_size"), [(112.0, 448), (112.0, 443), (256.0, 513)])
def test_written_magnifications_give_tile_size_in_trident(tmp_path, tile_microns, tile_size):
    feature_spec = FeatureSpec(5, "a", "abc", tile_microns, 224)
    with open_feature_writer(tmp_path / "a.h5", feature_spec) as writer:
        writer.append(FEATURES[0])
        writer.write_coords(make_grid_coords(1, 1, tile_size), tile_size)
    with h5py.File(tmp_path / "a.h5") as file:
        attributes = dict(file["coords"].attrs)
    downsample = attributes["level0_magnification"] / attributes["target_magnification"]
    assert round(attributes["patch_size"] * downsample) == attributes["patch_size_level0"]
    assert attributes["target_magnification"] == pytest.approx(10 / (tile_microns / 224))


def test_leading_batch_axis_of_features_and_coords_is_ignored(tmp_path):
    coords = make_grid_coords(4, 3, 512)
    file = open_feature_file(write_feature_file(tmp_path / "a.h5", FEATURES[None], coords[None]))
    assert (file.tile_count, file.feature_spec) == (12, FeatureSpec(5))
    np.testing.assert_array_equal(file.read_features(), FEATURES)
    assert file.read_tile_boxes().tolist() == [[x, y, 512, 512] for x, y in coords.tolist()]
    buffer = np.zeros((8, 5), np.float32)
    assert file.read_features_into(buffer, start=7) == 5
    np.testing.assert_array_equal(buffer, np.pad(FEATURES[7:], [(0, 3), (0, 0)]))


@pytest.mark.parametrize("vector", [FEATURES[0], FEATURES[:1], FEATURES[None, :1]])
def test_slide_level_vector_is_one_row_without_tile_boxes(tmp_path, vector):
    path = write_feature_file(tmp_path / "a.h5", vector, make_grid_coords(4, 3, 512))
    file = open_feature_file(path)
    np.testing.assert_array_equal(file.read_features(), FEATURES[:1])
    assert file.read_tile_boxes() is None


@pytest.mark.parametrize("tile_microns", [256, 112])
def test_stamp_1_coords_are_converted_to_microns(tmp_path, tile_microns):
    extractor = "STAMP-extract-1.1.1_uni"
    if tile_microns != 256:
        settings = {"extractor": extractor, "microns": tile_microns}
        (tmp_path / "info.json").write_text(json.dumps(settings))
    coords = make_grid_coords(4, 3, 448)  # Only every other tile has tissue.
    path = write_legacy_stamp_features(tmp_path / "a.h5", FEATURES, coords, extractor=extractor)
    file = open_feature_file(path)
    assert file.has_micron_coords
    expected_origins = make_grid_coords(4, 3, 2 * tile_microns)
    np.testing.assert_allclose(file.read_tile_boxes()[:, :2], expected_origins)
    assert set(file.read_tile_boxes()[:, 2]) == {tile_microns}


def test_coords_with_stride_224_from_another_tool_stay_in_pixels(tmp_path):
    path = write_feature_file(tmp_path / "a.h5", FEATURES, make_grid_coords(4, 3, 224), "feats")
    assert not open_feature_file(path).has_micron_coords


def test_stamp_2_0_tile_size_is_used_for_boxes_and_compatibility(tmp_path):
    path = write_legacy_stamp_features(
        tmp_path / "a.h5",
        FEATURES,
        make_grid_coords(4, 3, 512.0),
        extractor="uni",
        unit="um",
        tile_size=256.0,
    )
    file = open_feature_file(path)
    assert set(file.read_tile_boxes()[:, 2]) == {256}
    assert file.feature_spec == FeatureSpec(5, "uni", "", 256)
    assert not file.feature_spec.is_compatible_with(FeatureSpec(5, "uni", "", 128))
    stored_model_spec = FeatureSpec(5, "uni")
    assert file.feature_spec.is_compatible_with(stored_model_spec)


@pytest.mark.parametrize("chunks", [None, (1024, 16)])
def test_small_file_that_declares_many_rows_is_rejected_without_allocation(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", (2**26, 16), "f4", chunks=chunks)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"a\.h5: .*\(67108864, 16\) in only"):
            open_feature_file(tmp_path / "a.h5")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10**7


def test_zero_last_chunk_is_rejected_only_in_files_from_embed(tmp_path):
    features = np.r_[np.ones((256, 2)), np.zeros((3, 2))]
    path = write_feature_file(tmp_path / "a.h5", features)
    np.testing.assert_array_equal(open_feature_file(path).read_features(), features)
    with h5py.File(path, "r+") as file:
        file.attrs[RECORD_ATTRIBUTE] = "{}"
    with pytest.raises(UserError, match=r"only zeros in 3 of its 259 rows.*Delete"):
        open_feature_file(path).read_features()


def test_tile_size_attribute_overrides_grid_stride(tmp_path):
    # At 40x, the tiles are 512 px, so they overlap.
    path = write_trident_features(tmp_path / "a.h5", FEATURES, make_grid_coords(4, 3, 256), 40)
    assert set(open_feature_file(path).read_tile_boxes()[:, 2]) == {512}


def test_feature_specs_are_compatible_across_scanners_but_not_encoders_or_scales(tmp_path):
    def build_trident_spec(scan_magnification, **options):
        coords = make_grid_coords(4, 3, 256)
        path = write_trident_features(
            tmp_path / "a.h5", FEATURES, coords, scan_magnification, **options
        )
        return open_feature_file(path).feature_spec

    stamp_path = write_stamp_features(tmp_path / "b.h5", FEATURES, make_grid_coords(4, 3, 128.0))
    stamp_spec = open_feature_file(stamp_path).feature_spec
    trident_spec = build_trident_spec(20)
    assert stamp_spec == FeatureSpec(5, "ctranspath", "", 128, 224)
    assert trident_spec == FeatureSpec(5, "uni", "", 128, 256)
    assert trident_spec.is_compatible_with(build_trident_spec(40))
    for incompatible_spec in (
        build_trident_spec(20, encoder="conch"),
        build_trident_spec(20, target=10),
        stamp_spec,
        FeatureSpec(5),
    ):
        assert not trident_spec.is_compatible_with(incompatible_spec)
        assert not incompatible_spec.is_compatible_with(trident_spec)


@given(st.integers(16, 2048), st.integers(0, 2**32 - 1))
def test_estimate_grid_stride_handles_offset_grids_with_missing_tiles(stride, seed):
    rng = np.random.default_rng(seed)
    grids = [
        make_grid_coords(8, 8, stride) + rng.integers(0, stride, 2) + (9 * stride * index, 0)
        for index in range(3)
    ]
    assert estimate_grid_stride(rng.permutation(np.vstack(grids))[:160]) == stride


@pytest.mark.parametrize(
    ("features", "dataset_name", "error_pattern"),
    [
        (FEATURES[:0], "features", "no rows"),
        (np.array([[1, np.nan], [0, 0]]), "feats", "NaN or infinity in 1 "),
        (np.array([[1e300]]), "feats", "NaN or infinity"),
        (np.array([[1, -1e30], [1, 2]]), "feats", r"up to 1e\+30 in 1 "),
        (np.zeros((3, 5)), "feats", "only zeros in all"),
        (np.r_[np.ones((256, 2)), np.zeros((300, 2))], "feats", "only zeros in 300 of its 556"),
        (FEATURES.reshape(2, 6, 5), "features", r"shape \(2, 6, 5\)"),
        (FEATURES[0, 0], "features", r"shape \(\)"),
        (np.array([[b"x"]]), "features", "S1 .*not .*numeric"),
        (FEATURES, "coords", "features or feats.*coords"),
    ],
)
def test_invalid_features_raise_error_with_filename(
    tmp_path, features, dataset_name, error_pattern
):
    path = write_feature_file(tmp_path / "a.h5", features, dataset_name=dataset_name)
    with pytest.raises(UserError, match=f"a.h5: .*{error_pattern}"):
        open_feature_file(path).read_features()


def test_mismatched_coords_truncated_file_and_oversized_dataset_are_rejected(tmp_path):
    path = write_feature_file(tmp_path / "a.h5", FEATURES, make_grid_coords(2, 2, 256))
    with pytest.raises(UserError, match=r"coords .*x and y"):
        open_feature_file(path).read_tile_boxes()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"a\.h5: a corrupt file"):
        open_feature_file(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", (10**8, 384), "f4", chunks=True)
    with pytest.raises(UserError, match="over the limit"):
        open_feature_file(path)


@pytest.mark.parametrize("filename", ["a.pt", "a.PT", "renamed.h5"])
def test_pickle_is_rejected_without_unpickling(tmp_path, filename):
    class CreatesFileOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "marker").touch, ()

    (tmp_path / filename).write_bytes(pickle.dumps(CreatesFileOnUnpickle()))
    with pytest.raises(UserError, match=f"{filename}: a (pickle|corrupt file)"):
        open_feature_file(tmp_path / filename)
    assert not (tmp_path / "marker").exists()
