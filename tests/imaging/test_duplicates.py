"""Tests that near-duplicate detection groups transformed copies, and no unrelated images."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from lgffn_jax.data.discovery import iter_image_paths
from lgffn_jax.data.duplicates import find_duplicate_groups
from lgffn_jax.data.sources.synthetic import synthetic_patch
from lgffn_jax.imaging.duplicates import matching
from lgffn_jax.system.cache import get_cache_directory
from tools.benchmark.duplicates import (
    BORDER_MODES,
    count_pairs,
    load_real_tiles,
    merge_overlapping_tile_labels,
    write_near_duplicates,
)


def make_tiles(count, image_size=128, seed=0):
    rng = np.random.default_rng(seed)
    return [synthetic_patch(rng, image_size, abnormal=index % 2) for index in range(count)]


def save_images(directory, images, suffix="png"):
    paths = [str(directory / f"{index}.{suffix}") for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(np.asarray(image)).save(path)
    return paths


def assert_no_duplicates(paths):
    assert find_duplicate_groups(paths).tolist() == list(range(len(paths)))


@pytest.mark.parametrize("border_mode", BORDER_MODES)
def test_near_duplicates_get_the_index_of_their_first_image(tmp_path, border_mode):
    paths, tile_indices = write_near_duplicates(
        tmp_path, make_tiles(6), duplicates_per_tile=4, seed=0, border_modes=[border_mode]
    )
    assert find_duplicate_groups(paths).tolist() == (4 * tile_indices).tolist()


@pytest.mark.parametrize("image_size", [32, 64, 160])
def test_distinct_synthetic_patches_are_not_duplicates(tmp_path, image_size):
    assert_no_duplicates(save_images(tmp_path, make_tiles(150, image_size)))


def draw_watermark(image):
    ImageDraw.Draw(image).text((8, 70), "A Lab\n10 um", "black", ImageFont.load_default(22))
    return image


def draw_border(image):
    ImageDraw.Draw(image).rectangle((0, 0, 127, 127), outline=(220, 220, 220), width=12)
    return image


@pytest.mark.parametrize(
    "add_artifact",
    [
        draw_watermark,
        draw_border,
        lambda image: image.rotate(30, fillcolor="black"),
        lambda image: image.rotate(30, fillcolor="white"),
    ],
    ids=["watermark", "border", "black_corners", "white_corners"],
)
def test_common_artifact_does_not_make_images_duplicates(tmp_path, add_artifact):
    # The tissue has low contrast, so that the artifact has by far the strongest features.
    faint_tiles = [(0.25 * tile + (160, 110, 150)).astype(np.uint8) for tile in make_tiles(30)]
    images = [add_artifact(Image.fromarray(tile)) for tile in faint_tiles]
    assert_no_duplicates(save_images(tmp_path, images, "jpg"))


@pytest.mark.parametrize(("stride", "expected"), [(24, [0, 0, 0, 0]), (48, [0, 1, 2, 3])])
def test_tiles_are_grouped_transitively_only_above_half_overlap(tmp_path, stride, expected):
    (image,) = make_tiles(1, image_size=256)
    crops = [image[:96, step * stride :][:, :96] for step in range(4)]
    assert find_duplicate_groups(save_images(tmp_path, crops)).tolist() == expected


def test_resized_copy_of_non_square_image_is_detected(tmp_path):
    original, unrelated = (tile[:200] for tile in make_tiles(2, image_size=300))
    resized = Image.fromarray(np.rot90(original)).resize((100, 150))
    paths = save_images(tmp_path, [original, unrelated, resized], "jpg")
    assert find_duplicate_groups(paths).tolist() == [0, 1, 0]


@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (3, 900), (500, 401)])
def test_exact_duplicates_are_detected_at_any_image_size(tmp_path, shape):
    original, unrelated = np.random.default_rng(0).integers(90, 93, (2, *shape, 3), np.uint8)
    images = [original, unrelated + 9, np.rot90(original), original[::-1]]
    assert find_duplicate_groups(save_images(tmp_path, images)).tolist() == [0, 1, 0, 0]


def test_blank_and_unreadable_images_are_not_duplicates(tmp_path):
    blank = np.full((96, 96, 3), 240, np.uint8)
    (tile,) = make_tiles(1)
    paths = save_images(tmp_path, [blank, blank, tile, tile])
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_text("not an image")
    unreadable_paths = [str(tmp_path / name) for name in ("a.png", "b.png", "missing.png")]
    assert find_duplicate_groups([*unreadable_paths, *paths]).tolist() == [0, 1, 2, 3, 4, 5, 5]
    assert_no_duplicates(unreadable_paths)
    assert_no_duplicates(paths[2:3])
    assert_no_duplicates([])


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10**6), tile_count=st.integers(1, 8), duplicates_per_tile=st.integers(1, 3)
)
def test_groups_are_independent_of_file_names_and_order(
    tmp_path_factory, seed, tile_count, duplicates_per_tile
):
    original_directory = tmp_path_factory.mktemp("original")
    shuffled_directory = tmp_path_factory.mktemp("shuffled")
    # At 56 px some duplicates are missed, so the search order could affect the result.
    tiles = make_tiles(tile_count, 56, seed)
    paths, tile_indices = write_near_duplicates(
        original_directory, tiles, duplicates_per_tile, seed
    )
    permutation = np.random.default_rng(seed).permutation(len(paths))
    shuffled_paths = [
        str(shutil.copy(paths[old_index], shuffled_directory / f"{new_index}.jpg"))
        for new_index, old_index in enumerate(permutation)
    ]
    groups = find_duplicate_groups(paths)
    shuffled_groups = find_duplicate_groups(shuffled_paths)
    pair_count = count_pairs(groups)
    assert count_pairs(shuffled_groups) == pair_count
    assert count_pairs(groups[permutation], shuffled_groups) == pair_count
    assert count_pairs(groups, tile_indices) == pair_count
    assert (groups <= np.arange(len(groups))).all()
    assert (groups[groups] == groups).all()


def test_verified_pair_count_is_linear_in_image_count(tmp_path, monkeypatch):
    pair_counts = []
    iter_candidate_transforms = matching.iter_candidate_transforms

    def record_pair_count(source_keypoints, target_keypoints):
        pair_counts.append(len(source_keypoints))
        return iter_candidate_transforms(source_keypoints, target_keypoints)

    monkeypatch.setattr(matching, "iter_candidate_transforms", record_pair_count)
    paths, _ = write_near_duplicates(tmp_path, make_tiles(1), duplicates_per_tile=200, seed=0)
    assert not find_duplicate_groups(paths).any()
    assert 199 <= sum(pair_counts) <= matching.HASH_ROUND_COUNT * 200


def test_groups_are_cached_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("LGFFN_CACHE", str(tmp_path))
    first_tile, second_tile = make_tiles(2)
    paths = save_images(tmp_path, [first_tile, second_tile, first_tile])
    assert find_duplicate_groups(paths).tolist() == [0, 1, 0]
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.delattr("lgffn_jax.data.duplicates.decode_image")
        assert find_duplicate_groups(paths[1:] + paths[:1]).tolist() == [0, 1, 1]
    save_images(tmp_path, [second_tile, second_tile, first_tile])
    assert find_duplicate_groups(paths).tolist() == [0, 0, 2]
    assert [path.name for path in get_cache_directory("copies").glob("*/*")] == ["sets.npy"]


# Each script defines `call_opencv(paths)`, which is the first in its process to import OpenCV.
OPENCV_CALLER_SCRIPTS = {
    "duplicate_detection": """
from lgffn_jax.data.duplicates import find_duplicate_groups as call_opencv
""",
    "tissue_segmentation": """
from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.imaging.segmentation import segment_tissue_and_ink

def call_opencv(paths):
    segment_tissue_and_ink(decode_image(paths[-1]), 10)
""",
}
CHECK_PROCESS_STATE_SCRIPT = """
import os, sys
assert "cv2" not in sys.modules
initial_environment = dict(os.environ)
call_opencv(sys.argv[1:2])
assert "cv2" in sys.modules
assert dict(os.environ) == initial_environment
import cv2
cv2.setNumThreads(3)
call_opencv(sys.argv[1:])
assert cv2.getNumThreads() == 3
"""


@pytest.mark.parametrize("caller", OPENCV_CALLER_SCRIPTS)
def test_opencv_callers_preserve_environment_and_thread_count(tmp_path, caller):
    script = OPENCV_CALLER_SCRIPTS[caller] + CHECK_PROCESS_STATE_SCRIPT
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    command = [sys.executable, "-c", script, *save_images(tmp_path, make_tiles(2))]
    subprocess.run(command, check=True, env=environment)


def test_real_tiles_reach_90_percent_recall_at_99_percent_precision(tmp_path, real_data):
    tiles = [tile for source in load_real_tiles(real_data, 400).values() for tile in source]
    paths, tile_indices = write_near_duplicates(tmp_path, tiles, duplicates_per_tile=2, seed=2)
    groups = find_duplicate_groups(paths)
    assert count_pairs(groups, tile_indices) >= 0.9 * count_pairs(tile_indices)
    true_groups = merge_overlapping_tile_labels(groups, tile_indices, tiles)
    assert count_pairs(groups, true_groups) >= 0.99 * count_pairs(groups)


def test_no_group_spans_two_real_slides(real_data):
    """PatchCamelyon's splits come from different slides, and patches overlap within a split."""
    validation_paths = sorted(iter_image_paths(real_data / "pcam/valid"))[::2]
    test_paths = sorted(iter_image_paths(real_data / "pcam/test"))[::2]
    groups = find_duplicate_groups([*validation_paths, *test_paths])
    assert count_pairs(groups) > 0
    assert groups[len(validation_paths) :].min() == len(validation_paths)
