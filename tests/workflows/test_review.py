"""Tests `lgffn review`: the ranking of suspected label errors, and the t-SNE map."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.spatial
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge

import lgffn_jax
from lgffn_jax.metrics.label_noise import (
    RIDGE_ALPHA,
    compute_label_margins,
    fit_blend_weight,
    predict_leave_group_out,
)
from lgffn_jax.metrics.tsne import compute_neighbor_purity, compute_tsne
from lgffn_jax.system.tables import write_csv
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows
from tests.support.images import make_patch, save_image
from tools.benchmark.label_noise import flip_labels

STORED_MODEL = Path(__file__).parents[1] / "stored/format_2/run/model"
CLASSES = "<script>", "=1+1"  # These need escaping in HTML and in CSV, respectively.
IMAGE_COUNT = 24


def write_fake_run(
    workdir, paths, labels, test_indices, positive_probabilities, group_count=2, **metric_overrides
):
    """Writes the files of a run that `review` reads.

    `positive_probabilities` holds the probability of `CLASSES[1]` for each of `paths`. Only those
    at `test_indices` are written as predictions.
    """
    groups = [f"$site{index % group_count}$" for index in range(len(paths))]
    split_rows = list(zip(map(str, paths), labels, groups, strict=True))
    write_csv(workdir / "split.csv", ("path", "label", "group"), split_rows)
    prediction_rows = []
    for index in test_indices:
        probability = float(positive_probabilities[index])
        prediction = CLASSES[1] if probability > 0.5 else CLASSES[0]
        prediction_rows.append((*split_rows[index], prediction, 1 - probability, probability))
    columns = "path", "label", "group", "prediction", *(f"prob_{name}" for name in CLASSES)
    write_csv(workdir / "test/predictions.csv", columns, prediction_rows)
    metrics = {
        "model": {},
        "units": 2,
        "cases": None,
        "classes": CLASSES,
        "count": len(test_indices),
    }
    (workdir / "test/metrics.json").write_text(json.dumps(metrics | metric_overrides))


@pytest.fixture
def study_directory(tmp_path):
    """A study of two seeds with two folds each.

    Both seeds misclassify image 3, only seed 0 misclassifies image 5, and both misclassify image 20
    by a small margin.
    """
    # Each image permutes the rows of the same patch, so that color doesn't predict the label.
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"data/lab{index % 3}_{index:02}.png" for index in range(IMAGE_COUNT)]
    for path in paths:
        save_image(path, rng.permutation(make_patch()))
    class_indices = np.arange(IMAGE_COUNT) // 12
    labels = [CLASSES[class_index] for class_index in class_indices]
    for seed in range(2):
        positive_probabilities = 0.1 + 0.8 * class_indices
        positive_probabilities[[3, 5, 20]] = 0.95, (0.99, 0.21)[seed], 0.45
        for fold in range(2):
            workdir = tmp_path / f"study/net/seed{seed}/fold{fold}"
            test_indices = np.arange(fold, IMAGE_COUNT, 2)
            write_fake_run(workdir, paths, labels, test_indices, positive_probabilities)
    (tmp_path / "study/net/seed0/fold0/model").symlink_to(STORED_MODEL)
    return tmp_path / "study"


def test_review_averages_seeds_and_maps_the_embeddings_of_one_model(study_directory, tmp_path):
    output_directory = tmp_path / "out"
    argv = "review", study_directory, "--out", output_directory
    assert "3 of 24 images" in run_cli(*argv).assert_success()
    ranked_rows = read_csv_rows(output_directory / "labels.csv")
    assert [row["path"][-6:] for row in ranked_rows[:3]] == ["03.png", "05.png", "20.png"]
    assert [float(row["doubt"]) for row in ranked_rows[:4]] == pytest.approx([0.9, 0.2, 0.1, -0.8])
    assert (ranked_rows[0]["label"], ranked_rows[0]["alternative"]) == ("<script>", "'=1+1")
    assert len(ranked_rows) == len(read_csv_rows(output_directory / "map.csv")) == IMAGE_COUNT
    html = (output_directory / "review.html").read_text()
    assert "<script>" not in html
    assert html.count("? Doubt") == 3
    assert html.index("lab0_03.png") < html.index("lab2_05.png") < html.index("lab2_20.png")
    assert (output_directory / "figures/map_by_group.png").exists()

    review = lgffn_jax.review(
        study_directory / "net/seed0", site_pattern=r"data/(lab\d)", points=12
    )
    assert len(review.map) == 12
    assert set(review.map["group"]) == {"lab0", "lab1", "lab2"}
    assert review.labels["path"][0].endswith("05.png")

    run_cli(*argv, "--points=0").assert_success()
    assert not (output_directory / "map.csv").exists()
    (output_directory / "labels.csv").write_text("A pathologist's notes")
    run_cli(*argv).assert_user_error("labels.csv", "changed since")


def test_review_counts_missing_predictions_and_images(study_directory, tmp_path):
    (study_directory / "net/seed0/fold1/test/metrics.json").unlink()
    shutil.rmtree(tmp_path / "data")
    review = lgffn_jax.review(study_directory / "net/seed0")
    assert len(review.labels) == 12
    assert review.map is None
    assert "12 of the 24 images have no held-out" in review.report_html
    assert "12 images no longer exist" in review.report_html


def test_review_lists_slides_without_thumbnails(tmp_path):
    slide_paths = [tmp_path / f"case{index}.svs" for index in range(2)]
    for path in slide_paths:
        path.touch()
    write_fake_run(
        tmp_path / "run",
        slide_paths,
        labels=CLASSES,
        test_indices=np.arange(2),
        positive_probabilities=np.full(2, 0.8),
        model={"features": {"width": 8}},
    )
    html = lgffn_jax.review(tmp_path / "run").report_html
    assert "1 of 2 slides" in html
    assert "case0.svs" in html
    assert "<img" not in html


def test_review_rejects_invalid_flags_and_directories_that_are_not_one_study(
    study_directory, tmp_path
):
    def run_review(directory, *flags):
        return run_cli("review", directory, *flags, "--out", tmp_path / "out")

    run_review(tmp_path / "data").assert_user_error("no finished run", "--folds 5")
    run_review(study_directory, "--points=3").assert_user_error("--points", "not 3")
    result = run_review(study_directory, "--site-pattern=site0")
    result.assert_user_error("--site-pattern site0", "no site")
    unrelated_run = study_directory / "unrelated"
    write_fake_run(unrelated_run, ["a.png", "b.png"], CLASSES, np.arange(2), np.zeros(2))
    run_review(study_directory).assert_user_error(unrelated_run, "files or labels")


@given(st.integers(2, 6), st.integers(0, 1000))
def test_label_margin_is_positive_exactly_when_another_class_is_predicted(class_count, seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(class_count), 20)
    labels = rng.integers(0, class_count, 20)
    predictions = probabilities.argmax(1)
    margins, alternative_labels = compute_label_margins(probabilities, labels)
    assert ((margins > 0) == (predictions != labels)).all()
    assert (alternative_labels != labels).all()
    assert (alternative_labels == predictions)[margins > 0].all()


def test_neighbor_purity_detects_a_site_effect_and_ignores_class_structure():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    class_embeddings = rng.normal(size=(200, 16)) + 6 * np.eye(16)[labels]
    patients = 10 * labels + rng.integers(0, 4, 200)  # Each patient has only one class.
    patient_purity = compute_neighbor_purity(class_embeddings, labels, patients)
    assert patient_purity == pytest.approx((0.25, 0.25), abs=0.05)

    sites = np.arange(200) // 100
    site_embeddings = class_embeddings + 6 * np.eye(16)[2 + sites]
    site_purity = compute_neighbor_purity(site_embeddings, labels, sites)
    assert site_purity == pytest.approx((1, 0.5), abs=0.02)
    tsne_points = compute_tsne(site_embeddings)
    assert compute_neighbor_purity(tsne_points, labels, sites).observed > 0.95


def test_flip_labels_flips_the_exact_fraction_and_depends_on_the_seed():
    labels = pd.Series(list("abc") * 100)
    assert (flip_labels(labels, 0.05, 1) != labels).sum() == 15
    assert not flip_labels(labels, 0.05, 1).equals(flip_labels(labels, 0.05, 2))


@given(st.integers(0, 1000), st.integers(1, 12))
def test_leave_group_out_prediction_matches_sklearn_kernel_ridge(seed, max_group_count):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(12, 3))
    groups = rng.integers(0, max_group_count, 12)
    one_hot_labels = np.eye(3)[rng.integers(0, 3, 12)]
    distances = scipy.spatial.distance.cdist(features, features)
    kernel = np.exp(-distances / np.sqrt(np.mean(distances**2)))
    expected = np.full((12, 3), 1 / 3)
    for group in set(groups):
        is_held_out = groups == group
        is_train = ~is_held_out
        if is_train.any():
            regression = KernelRidge(RIDGE_ALPHA, kernel="precomputed")
            regression.fit(kernel[is_train][:, is_train], one_hot_labels[is_train] - 1 / 3)
            expected[is_held_out] += regression.predict(kernel[is_held_out][:, is_train])
    actual = predict_leave_group_out(features, one_hot_labels, groups)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_color_features_find_a_mislabeled_patient_when_the_model_is_uninformative(tmp_path):
    colors = [(200, 90, 160), (90, 60, 200)] * 20
    paths = [
        save_image(tmp_path / f"{index}.png", np.full((8, 8, 3), color, np.uint8))
        for index, color in enumerate(colors)
    ]
    labels = list(CLASSES) * 20
    labels[7] = labels[27] = CLASSES[0]  # Mislabels both images of group 7.
    workdir = tmp_path / "run"
    write_fake_run(workdir, paths, labels, np.arange(40), np.full(40, 0.5), group_count=20)
    ranked_rows = lgffn_jax.review(workdir, points=0).labels
    assert list(ranked_rows["group"][ranked_rows["doubt"] > 0]) == ["$site7$"] * 2

    paths[3].write_bytes(b"corrupt")
    run_cli("review", workdir, "--out", tmp_path / "out").assert_user_error("3.png")


def test_blend_weight_of_random_predictions_is_near_zero():
    rng = np.random.default_rng(0)
    true_probabilities = rng.dirichlet([1, 1], 4000)
    one_hot_labels = np.eye(2)[(rng.random(4000) < true_probabilities[:, 1]).astype(int)]
    random_probabilities = rng.dirichlet([1, 1], 4000)
    assert fit_blend_weight(true_probabilities, random_probabilities, one_hot_labels) < 0.05
    assert fit_blend_weight(random_probabilities, true_probabilities, one_hot_labels) > 0.95
