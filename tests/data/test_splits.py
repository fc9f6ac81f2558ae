"""Tests the assignment of train, validation and test splits."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lgffn_jax.data.manifest import build_manifest
from lgffn_jax.data.splits import assign_splits
from lgffn_jax.imaging.decoding import compute_pixel_hash, decode_image
from tests.support.cli import run_training
from tests.support.files import read_csv_rows
from tests.support.images import save_image, write_patch_dataset

COHORT_STRATEGY = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 15)), min_size=1, max_size=120
)
SEED_STRATEGY = st.integers(0, 2**31 - 1)


def build_cohort_manifest(cohort, grouped, root="/data"):
    """Builds a manifest from (label, group) pairs, in an order that `root` seeds."""
    rows = [
        (f"{root}/{label}/{index}.png", label, f"p{group}" if grouped else "", "")
        for index, (label, group) in enumerate(cohort)
    ]
    random.Random(root).shuffle(rows)
    return build_manifest(rows, root)


def count_by_split_and_label(manifest):
    return collections.Counter(zip(manifest.rows["split"], manifest.rows["label"], strict=True))


def test_split_counts_match_paper():
    manifest = build_cohort_manifest(
        [("Abnormal", 0)] * 13_124 + [("Normal", 0)] * 20_160, grouped=False
    )
    assert count_by_split_and_label(assign_splits(manifest, 0)) == {
        ("test", "Abnormal"): 2_624,
        ("test", "Normal"): 4_032,
        ("val", "Abnormal"): 2_624,
        ("val", "Normal"): 4_032,
        ("train", "Abnormal"): 7_876,
        ("train", "Normal"): 12_096,
    }


@given(COHORT_STRATEGY, st.booleans(), SEED_STRATEGY)
def test_splits_are_complete_disjoint_deterministic_and_order_independent(cohort, grouped, seed):
    manifest = build_cohort_manifest(cohort, grouped)
    rows = assign_splits(manifest, seed).rows
    assert list(rows["path"]) == list(manifest.rows["path"])
    assert rows["path"].is_unique
    assert set(rows["split"]) <= {"train", "val", "test"}
    assert set(rows["label"][rows["split"] == "train"]) == set(rows["label"])
    relocated_manifest = build_cohort_manifest(cohort, grouped, "/some/other place")
    assert list(assign_splits(relocated_manifest, seed).rows["split"]) == list(rows["split"])


@given(COHORT_STRATEGY, SEED_STRATEGY)
def test_groups_and_duplicates_stay_in_one_split(cohort, seed):
    grouped_rows = assign_splits(build_cohort_manifest(cohort, grouped=True), seed).rows
    assert (grouped_rows.groupby("group")["split"].nunique() == 1).all()
    hashes = [int(group[1:]) for group in grouped_rows["group"]]
    duplicate_rows = assign_splits(build_cohort_manifest(cohort, grouped=False), seed, hashes).rows
    assert (duplicate_rows.groupby(np.array(hashes))["split"].nunique() == 1).all()


@given(st.lists(st.integers(5, 60), min_size=2, max_size=4), SEED_STRATEGY)
def test_each_class_is_split_6_2_2_rounding_down(class_sizes, seed):
    cohort = [
        (str(label), 0) for label, class_size in enumerate(class_sizes) for _ in range(class_size)
    ]
    actual_counts = count_by_split_and_label(
        assign_splits(build_cohort_manifest(cohort, grouped=False), seed)
    )
    for label, class_size in enumerate(class_sizes):
        assert (
            actual_counts["test", str(label)] == actual_counts["val", str(label)] == class_size // 5
        )


@given(
    COHORT_STRATEGY.filter(lambda cohort: len({group for _, group in cohort}) >= 5),
    st.integers(2, 5),
    SEED_STRATEGY,
)
def test_folds_test_each_image_once_and_keep_groups_intact(cohort, fold_count, seed):
    manifest = build_cohort_manifest(cohort, grouped=True)
    rows_by_fold = [
        assign_splits(manifest, seed, fold=(fold, fold_count)).rows for fold in range(fold_count)
    ]
    assert (sum(rows["split"] == "test" for rows in rows_by_fold) == 1).all()
    for rows in rows_by_fold:
        assert (rows["split"] == "test").any()
        assert (rows.groupby("group")["split"].nunique() == 1).all()


def test_grouped_split_is_stratified_and_depends_on_seed():
    rng = np.random.default_rng(0)
    cohort = [
        ("b" if group % 4 == 0 else "a", group)
        for group in range(80)
        for _ in range(rng.integers(5, 40))
    ]
    manifests = [
        assign_splits(build_cohort_manifest(cohort, grouped=True), seed) for seed in (0, 1)
    ]
    for label in "ab":
        class_size = sum(name == label for name, _ in cohort)
        assert count_by_split_and_label(manifests[0])["test", label] / class_size == pytest.approx(
            0.2, abs=0.04
        )
    assert (manifests[0].rows["split"] != manifests[1].rows["split"]).mean() > 0.3


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 3), st.booleans(), st.booleans())
def test_pixel_hash_is_invariant_to_rotation_and_flip_but_not_pixel_change(
    height, width, rotation_count, flip, has_border
):
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    if has_border:  # All orientations then have the same first row, so it can't distinguish them.
        image = np.pad(image, [(1, 1), (1, 1), (0, 0)], constant_values=255)
    transformed = np.rot90(image[::-1] if flip else image, rotation_count).copy()
    assert compute_pixel_hash(transformed) == compute_pixel_hash(image)
    transformed[len(transformed) // 2, transformed.shape[1] // 2, 0] ^= 1
    assert compute_pixel_hash(transformed) != compute_pixel_hash(image)


@pytest.mark.slow
def test_training_split_keeps_rotated_duplicates_together_and_ignores_training_seed(tmp_path):
    data = write_patch_dataset(tmp_path / "data", 12)
    for path in list(data.rglob("*.png")):
        save_image(path.with_suffix(".bmp"), np.rot90(decode_image(path))[::-1].copy())
    for seed in (0, 1):
        run_training(data, tmp_path / f"{seed}", f"--config.seed={seed}").assert_success()
    split_rows = read_csv_rows(tmp_path / "0/split.csv")
    assert split_rows == read_csv_rows(tmp_path / "1/split.csv")
    assert len({(Path(row["path"]).with_suffix(""), row["split"]) for row in split_rows}) == 24
