"""Tests `--map`, and the merging, exclusion and ordering of classes for training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.data.class_map import IGNORE_INDEX, build_class_map, normalize_label_mapping
from lgffn_jax.data.classes import parse_label_mapping, relabel_manifest, resolve_classes
from lgffn_jax.data.manifest import build_manifest
from lgffn_jax.system.errors import UserError

COLON_CLASSES = ("Normal", "Polyp", "Low-grade", "High-grade", "Adenocarcinoma")
CANCER_CLASSES = ["High-grade", "Adenocarcinoma"]
CANCER_MAPPING = {"cancer": "adenocarcinoma + High-grade"}


@pytest.mark.parametrize(
    ("labels", "label_mapping", "expected_members"),
    [
        (
            ["cancer", "normal"],
            CANCER_MAPPING,
            {"normal": list(COLON_CLASSES[:3]), "cancer": CANCER_CLASSES},
        ),
        (
            ["cancer"],
            CANCER_MAPPING,
            {"not cancer": list(COLON_CLASSES[:3]), "cancer": CANCER_CLASSES},
        ),
        (
            COLON_CLASSES,
            {"fine": "rest", **CANCER_MAPPING},
            {"fine": list(COLON_CLASSES[:3]), "cancer": CANCER_CLASSES},
        ),
        (
            ["a", "b", "c"],
            {"a": "Normal+Polyp", "b": "Polyp+Normal", "c": "rest"},
            {"a+b": list(COLON_CLASSES[:2]), "c": list(COLON_CLASSES[2:])},
        ),
        (
            ["cancer", "fine"],
            {"fine": "Normal", **CANCER_MAPPING},
            {"fine": list(COLON_CLASSES[:3]), "cancer": CANCER_CLASSES},
        ),
        (
            ["cancer", "fine", "polyp"],
            {**CANCER_MAPPING, "fine": "Normal"},
            {
                "Low-grade": ["Low-grade"],
                "cancer": CANCER_CLASSES,
                "fine": ["Normal"],
                "polyp": ["Polyp"],
            },
        ),
    ],
)
def test_class_map_merges_model_classes_into_dataset_labels(
    labels, label_mapping, expected_members
):
    class_map = build_class_map(COLON_CLASSES, labels, label_mapping)
    assert list(class_map.member_names.items()) == list(expected_members.items())
    expects_unmapped_note = len(labels) > 1 and "rest" not in label_mapping.values()
    assert any("Low-grade" in note for note in class_map.notes) == expects_unmapped_note


def test_class_map_handles_plus_in_names_ignored_labels_and_positive_indices():
    classes = "ER+", "ER+HER2+", "HER2+", "rest"
    class_map = build_class_map(
        classes, ["y", "n", "x"], {"y": "HER2++ER+HER2+", "n": "ER++rest", "x": "Ignore"}
    )
    assert class_map.member_names == {"n": ["ER+", "rest"], "y": ["ER+HER2+", "HER2+"]}
    assert list(class_map.encode_labels(["Y", "n", "x"])) == [1, 0, IGNORE_INDEX]
    [note] = class_map.notes
    assert "Excluded" in note and "x 1" in note
    binary_map = build_class_map("ab", "pq", {"p": "a", "q": "b"}, positive_indices=[1])
    assert binary_map.classes == ("p", "q")


def test_class_map_preserves_order_only_when_merging_adjacent_grades():
    def merge_grades(grades):
        return build_class_map(COLON_CLASSES, COLON_CLASSES, {"both": grades}, ordered=True)

    assert merge_grades("Polyp+Low-grade").classes == ("Normal", "both", *CANCER_CLASSES)
    assert merge_grades("Polyp+Low-grade").is_order_preserving
    assert not merge_grades("Polyp+High-grade").is_order_preserving


def test_to_binary_selects_first_non_negative_mapped_label():
    binary_map = build_class_map(
        COLON_CLASSES, COLON_CLASSES, {"fine": "Normal", **CANCER_MAPPING}
    ).to_binary()
    assert binary_map.member_names == {
        "not cancer": list(COLON_CLASSES[:3]),
        "cancer": CANCER_CLASSES,
    }
    assert binary_map.find_exact_cover([3, 4]) == (1,)
    assert binary_map.find_exact_cover([4]) is None
    with pytest.raises(UserError, match="--map"):
        build_class_map(COLON_CLASSES, COLON_CLASSES, {}).to_binary()


@pytest.mark.parametrize(
    ("label_mapping", "error_pattern"),
    [
        ([], r"no class cancer.*--map cancer=CLASS\+CLASS"),
        ([("cancer", "Adenocarcinom")], "Did you mean Adenocarcinoma"),
        ([("cancer", "Polyp+")], "--map .*empty name"),
        ([("cancer", "Polyp"), ("Cancer", "Normal")], "twice"),
        ([("cancer", "Polyp+High-grade"), ("x", "Polyp")], "--map .*Polyp .*two .*sums"),
        ([("cancer", "rest")], "--map merges all"),
        ([("cancer", "High-grade"), ("Polyp", "Low-grade")], "Polyp .*two classes"),
    ],
)
def test_invalid_label_mapping_is_rejected(label_mapping, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        build_class_map(COLON_CLASSES, ["cancer", "Normal"], normalize_label_mapping(label_mapping))


@given(
    st.integers(0, 999), st.sets(st.integers(0, 4), min_size=1, max_size=4), st.floats(0.01, 0.99)
)
def test_threshold_applies_to_summed_probability_and_margin_bounds_perturbation(
    seed, positive_indices, threshold
):
    rng = np.random.default_rng(seed)
    calibration = Calibration(1.7, threshold, None, tuple(positive_indices))
    logits = rng.normal(0, 3, (50, 5))
    probabilities = calibration.compute_probabilities(logits)
    predictions = calibration.predict_labels(probabilities)
    expected_positive = probabilities[:, calibration.positive_indices].sum(1) >= threshold
    assert list(np.isin(predictions, calibration.positive_indices)) == list(expected_positive)
    # Two logits that each move by under half the margin can't change the prediction.
    margins = calibration.compute_margins(logits)
    perturbed_logits = logits + rng.choice([-0.499, 0.499], logits.shape) * margins[:, None]
    perturbed_probabilities = calibration.compute_probabilities(perturbed_logits)
    assert list(calibration.predict_labels(perturbed_probabilities)) == list(predictions)


def test_training_classes_are_merged_excluded_and_ordered():
    rows = [(f"/{index}.png", name, "", "") for index, name in enumerate(COLON_CLASSES)]
    manifest = build_manifest(rows, "colon")
    merge_rule = "cancer=High-grade+adenocarcinoma"
    relabeled = relabel_manifest(manifest, merge_rule, "Polyp")
    assert list(relabeled.rows["label"]) == ["Normal", "Low-grade", "cancer", "cancer"]
    assert any("Excluded" in note and "Polyp 1" in note for note in relabeled.notes)
    classes = resolve_classes(relabeled, None, "normal, low-grade, cancer")
    assert classes == ("Normal", "Low-grade", "cancer")
    # Data other than the training data may have only some of the labels.
    label_mapping = parse_label_mapping(merge_rule, "Polyp", ["High-grade", "x"], strict=False)
    assert label_mapping == {"High-grade": "cancer"}
    for merge_classes, leave_out_classes, error_pattern in [
        ("cancer", None, r"data\.merge_classes .*form"),
        (merge_rule, "Polip", "Did you mean Polyp"),
        (merge_rule, "High-grade", "High-grade .*twice"),
        ("Polyp=Low-grade,x=Polyp", None, "Polyp.*merged into another"),
    ]:
        with pytest.raises(UserError, match=error_pattern):
            relabel_manifest(manifest, merge_classes, leave_out_classes)
    with pytest.raises(UserError, match=r"data\.class_order .*each class once"):
        resolve_classes(relabeled, None, "Normal,cancer")
