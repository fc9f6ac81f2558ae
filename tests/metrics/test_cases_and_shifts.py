"""Tests case-level metrics, ordinal classes and threshold shift detection on simulated cohorts."""

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.metrics.classification import ALL_METRICS, MetricCalculator
from lgffn_jax.metrics.clusters import aggregate_by_case, compute_cluster_ids
from lgffn_jax.metrics.summary import summarize_metrics
from lgffn_jax.metrics.threshold_shift import find_shifted_classes
from tests.support.predictions import (
    assert_nominal_error_rate,
    build_argmax_outcomes,
    collect_type_one_errors,
    simulate_binary_outcomes,
    simulate_ordinal_logits,
)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(seed=st.integers(0, 10**6), num_classes=st.integers(2, 6))
def test_kappa_and_balanced_accuracy_match_scikit_learn(seed, num_classes):
    """A grade may have no images, and must still count in the distance between its neighbors."""
    rng = np.random.default_rng(seed)
    labels = np.append([0, num_classes - 1], rng.integers(num_classes, size=8))
    outcomes = build_argmax_outcomes(labels, simulate_ordinal_logits(rng, labels, 1))
    predictions = outcomes.predictions
    weights = rng.integers(1, 4, 10)
    actual, _ = MetricCalculator(outcomes, ordered=True)(weights[None].astype(float))
    expected_kappa = sklearn.metrics.cohen_kappa_score(
        labels, predictions, labels=range(num_classes), weights="quadratic", sample_weight=weights
    )
    expected_balanced_accuracy = sklearn.metrics.balanced_accuracy_score(
        labels, predictions, sample_weight=weights
    )
    assert actual["kappa"][0] == pytest.approx(expected_kappa)
    assert actual["balanced_accuracy"][0] == pytest.approx(expected_balanced_accuracy)


@given(seed=st.integers(0, 10**6), threshold=st.sampled_from([None, 0.2, 0.7]))
def test_case_prediction_applies_model_threshold_to_mean_probability(seed, threshold):
    rng = np.random.default_rng(seed)
    case_ids = rng.integers(9, size=30)
    outcomes = build_argmax_outcomes(case_ids % 2, rng.normal(size=(30, 2)))
    groups = [f"p{case_id}" for case_id in case_ids]
    cases = aggregate_by_case(outcomes, groups, Calibration(threshold=threshold).predict_labels)
    means = pd.Series(outcomes.probabilities[:, 1]).groupby(case_ids, sort=False).mean()
    assert list(case_ids[cases.first_row_indices]) == list(means.index)
    assert list(cases.image_counts) == [(case_ids == case_id).sum() for case_id in means.index]
    assert list(cases.labeled_predictions.labels) == list(means.index % 2)
    assert list(cases.labeled_predictions.predictions) == list(means >= (threshold or 0.5))
    np.testing.assert_allclose(cases.labeled_predictions.probabilities[:, 1], means)


@pytest.mark.parametrize(
    "groups", ["aabbbc", "abcdef", [""] * 6], ids=["mixed_labels", "single_images", "no_groups"]
)
def test_case_aggregation_requires_uniform_labels_and_multiple_images(groups):
    outcomes = build_argmax_outcomes(np.array([0, 0, 0, 1, 1, 1]), np.zeros((6, 2)))
    assert aggregate_by_case(outcomes, list(groups), Calibration().predict_labels) is None


def simulate_case_outcomes(rng, case_count, prevalences, spacing):
    """Returns case-level predictions, from 3 to 20 patches per case.

    Each case has a random offset, which averaging its patches doesn't remove.
    """
    num_classes = len(prevalences)
    case_ids = np.repeat(np.arange(case_count), rng.integers(3, 21, case_count))
    case_labels = rng.choice(num_classes, case_count, p=prevalences)
    case_labels[:num_classes] = range(num_classes)
    labels = case_labels[case_ids]
    offsets = rng.normal(0, 0.7, case_count)[case_ids]
    outcomes = build_argmax_outcomes(labels, simulate_ordinal_logits(rng, labels, spacing, offsets))
    return aggregate_by_case(outcomes, case_ids, Calibration().predict_labels).labeled_predictions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case_count", "prevalences", "spacing"),
    [
        pytest.param(20, [0.5, 0.5], 1.5, id="20_cases"),
        pytest.param(60, [0.75, 0.25], 1.5, id="60_cases"),
        pytest.param(60, [0.5, 0.5], 2.5, id="60_cases_nearly_separable"),
        pytest.param(80, [0.3, 0.3, 0.2, 0.2], 1.5, id="80_cases_4_grades"),
    ],
)
def test_case_level_intervals_have_nominal_coverage(case_count, prevalences, spacing):
    rng = np.random.default_rng(0)
    ordered = len(prevalences) > 2
    population_size = 100_000
    population = simulate_case_outcomes(rng, population_size, prevalences, spacing)
    population_metrics, _ = MetricCalculator(population, ordered)(np.ones((1, population_size)))
    true_metrics = {name: values[0] for name, values in population_metrics.items()}
    trials = (
        (np.arange(case_count), simulate_case_outcomes(rng, case_count, prevalences, spacing))
        for _ in range(600)
    )
    errors = collect_type_one_errors(trials, true_metrics, ordered)
    assert set(errors) == ({*ALL_METRICS, "kappa"} if ordered else set(ALL_METRICS))
    assert_nominal_error_rate(errors)


def find_shifted_class_indices(outcomes, groups=None):
    groups = groups or [""] * len(outcomes.labels)
    summary = summarize_metrics(outcomes, range(outcomes.num_classes), groups)
    shifts = find_shifted_classes(outcomes, compute_cluster_ids(groups), summary)
    return [shift["class"] for shift in shifts]


def simulate_nominal_logits(rng, labels, distance):
    """Returns the logits of a calibrated model of 8 equidistant classes."""
    return distance * (rng.normal(size=(len(labels), 8)) + distance * np.eye(8)[labels])


def simulate_multiclass_outcomes(rng, simulate_logits, num_classes, class_size, distance, bias=0.0):
    """Returns predictions for balanced classes, with `bias` added to the logit of class 2."""
    labels = np.repeat(np.arange(num_classes), class_size)
    logits = simulate_logits(rng, labels, distance) + bias * np.eye(num_classes)[2]
    return build_argmax_outcomes(labels, logits)


UNSHIFTED_SIMULATIONS = {
    "5_per_class": lambda rng: simulate_binary_outcomes(rng, [5, 5]),
    "10_per_class": lambda rng: simulate_binary_outcomes(rng, [10, 10]),
    "30_per_class": lambda rng: simulate_binary_outcomes(rng, [30, 30]),
    "weak_model": lambda rng: simulate_binary_outcomes(rng, [30, 30], distance=1.2),
    "rare_class": lambda rng: simulate_binary_outcomes(rng, [150, 8]),
    "threshold_for_99_percent_recall": lambda rng: simulate_binary_outcomes(
        rng, [60, 60], threshold=0.06
    ),
    "recalibrated_threshold": lambda rng: simulate_binary_outcomes(
        rng, [60, 60], bias=-5, threshold=0.007
    ),
    "low_roc_auc": lambda rng: simulate_binary_outcomes(rng, [60, 60], distance=0.3, bias=-5),
    "8_classes": lambda rng: simulate_multiclass_outcomes(
        rng, simulate_nominal_logits, num_classes=8, class_size=12, distance=2
    ),
    "6_grades": lambda rng: simulate_multiclass_outcomes(
        rng, simulate_ordinal_logits, num_classes=6, class_size=15, distance=1.2
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("scenario", UNSHIFTED_SIMULATIONS)
def test_shift_detection_has_low_false_positive_rate(scenario):
    rng = np.random.default_rng(1)
    trials = (UNSHIFTED_SIMULATIONS[scenario](rng) for _ in range(200))
    false_positive_rate = np.mean([bool(find_shifted_class_indices(trial)) for trial in trials])
    print(f"{scenario}: {false_positive_rate:.1%}")
    assert false_positive_rate <= 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate_outcomes", "expected_class"),
    [
        (lambda rng: simulate_binary_outcomes(rng, [30, 30], bias=-5), 1),
        (lambda rng: simulate_binary_outcomes(rng, [100, 100], bias=-2.5), 1),
        (lambda rng: simulate_binary_outcomes(rng, [200, 20], bias=-5), 1),
        (lambda rng: simulate_binary_outcomes(rng, [30, 30], bias=5), 0),
        (lambda rng: simulate_binary_outcomes(rng, [30, 30], bias=-6, threshold=0.2), 1),
        (
            lambda rng: simulate_multiclass_outcomes(
                rng, simulate_nominal_logits, num_classes=8, class_size=20, distance=2.5, bias=-6
            ),
            2,
        ),
    ],
    ids=[
        "low_recall",
        "half_recall",
        "rare_class",
        "low_specificity",
        "stale_threshold",
        "8_classes",
    ],
)
def test_shift_detection_reports_the_shifted_class_first(simulate_outcomes, expected_class):
    rng = np.random.default_rng(0)
    detections = [find_shifted_class_indices(simulate_outcomes(rng)) for _ in range(100)]
    detection_rate = np.mean([indices[:1] == [expected_class] for indices in detections])
    print(f"{detection_rate:.0%}")
    assert detection_rate >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("num_classes", "patients_per_class"), [(2, 6), (2, 15), (4, 6)])
def test_between_patient_variance_is_rarely_detected_as_shift(num_classes, patients_per_class):
    rng = np.random.default_rng(1)
    patient_count = num_classes * patients_per_class
    patient_ids = np.repeat(range(patient_count), 20)
    labels = patient_ids % num_classes
    groups = [f"p{patient_id}" for patient_id in patient_ids]
    detections = []
    for _ in range(200):
        offsets = rng.normal(0, 0.7, patient_count)[patient_ids]
        outcomes = build_argmax_outcomes(labels, simulate_ordinal_logits(rng, labels, 2.2, offsets))
        detections.append(bool(find_shifted_class_indices(outcomes, groups)))
    false_positive_rate = np.mean(detections)
    print(f"{num_classes} classes of {patients_per_class} patients: {false_positive_rate:.1%}")
    assert false_positive_rate <= 0.02


def test_shift_is_not_reported_with_too_few_patients():
    outcomes = simulate_binary_outcomes(np.random.default_rng(0), [200, 200], bias=-5)
    assert find_shifted_class_indices(outcomes, [f"p{row // 20}" for row in range(400)]) == [1]
    assert find_shifted_class_indices(outcomes, [f"p{row // 50}" for row in range(400)]) == []
