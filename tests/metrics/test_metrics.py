"""Tests classification metrics and calibration against the paper and scikit-learn."""

import math

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from lgffn_jax.metrics import calibration
from lgffn_jax.metrics.classification import PAPER_METRICS, LabeledPredictions, MetricCalculator
from lgffn_jax.metrics.summary import compute_overall_metrics, summarize_metrics
from lgffn_jax.reports.comparison_report import PUBLISHED_METRICS
from tests.support.predictions import build_outcomes_from_counts


@pytest.mark.parametrize(
    ("model_name", "confusion_counts"),
    [
        ("LGFFN-GHI", (2484, 140, 3960, 72)),
        ("ResNet18", (2454, 170, 3831, 201)),
        ("PVT-Tiny", (2418, 206, 3761, 271)),
    ],
)
def test_metrics_reproduce_published_values(model_name, confusion_counts):
    metrics = compute_overall_metrics(build_outcomes_from_counts(*confusion_counts))
    for name in PAPER_METRICS:  # The paper truncates its percentages to 3 decimals.
        assert math.floor(metrics[name] * 1e5) / 1e3 == PUBLISHED_METRICS[model_name][name]


@given(seed=st.integers(0, 10**6), num_classes=st.integers(2, 5), has_ties=st.booleans())
def test_weighted_metrics_match_scikit_learn(seed, num_classes, has_ties):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(num_classes), rng.integers(num_classes, size=40)])
    logits = rng.normal(size=(len(labels), num_classes)) + np.eye(num_classes)[labels]
    probabilities = special.softmax(logits.round() if has_ties else logits, axis=1)
    predictions = probabilities.argmax(1)
    weights = rng.integers(1, 4, len(labels)).astype(float)
    weights[num_classes::5] = 0
    calculator = MetricCalculator(LabeledPredictions(labels, predictions, probabilities))
    actual, _ = calculator(weights[None])

    if num_classes == 2:
        averaging = {"average": "binary", "zero_division": np.nan}
        scored_classes = [1]
    else:
        averaging = {"average": "macro", "zero_division": 0}
        scored_classes = range(num_classes)

    def score_predictions(metric, **options):
        return metric(labels, predictions, sample_weight=weights, **options)

    def average_one_vs_rest(metric):
        scores = [
            metric(labels == index, probabilities[:, index], sample_weight=weights)
            for index in scored_classes
        ]
        return np.mean(scores)

    specificities = [
        sklearn.metrics.recall_score(labels != index, predictions != index, sample_weight=weights)
        for index in scored_classes
    ]
    expected = {
        "accuracy": score_predictions(sklearn.metrics.accuracy_score),
        "precision": score_predictions(sklearn.metrics.precision_score, **averaging),
        "recall": score_predictions(sklearn.metrics.recall_score, **averaging),
        "f1": score_predictions(sklearn.metrics.f1_score, **averaging),
        "specificity": np.mean(specificities),
        "mcc": score_predictions(sklearn.metrics.matthews_corrcoef),
        "roc_auc": average_one_vs_rest(sklearn.metrics.roc_auc_score),
        "pr_auc": average_one_vs_rest(sklearn.metrics.average_precision_score),
        "brier": sklearn.metrics.brier_score_loss(labels, probabilities, sample_weight=weights),
    }
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected, nan_ok=True)


def test_calibration_error_is_the_weighted_mean_gap_over_bins():
    positive_probabilities = np.array([0.11, 0.19, 0.82, 0.84, 0.86, 1.0])
    probabilities = np.stack([1 - positive_probabilities, positive_probabilities], 1)
    labels = np.array([0, 1, 1, 1, 0, 1])
    metrics = compute_overall_metrics(LabeledPredictions(labels, labels, probabilities))
    expected = (2 * abs(0.15 - 1 / 2) + 3 * abs(0.84 - 2 / 3) + 0) / 6
    assert metrics["calibration_error"] == pytest.approx(expected)


def test_undefined_metrics_are_none_when_a_class_is_missing():
    outcomes = build_outcomes_from_counts(tp=0, fn=0, tn=18, fp=2)
    summary = summarize_metrics(outcomes, ("Normal", "Abnormal"), [""] * 20)
    assert (summary["accuracy"], summary["specificity"]) == (0.9, 0.9)
    for name in ("recall", "mcc", "roc_auc", "pr_auc"):
        assert summary[name] is None
        assert summary["intervals"][name] is None
    assert summary["missing_classes"] == ["Abnormal"]


def test_fit_temperature_recovers_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert calibration.fit_temperature(2.5 * logits, labels) == pytest.approx(2.5, rel=0.03)


@given(percentages=st.lists(st.integers(1, 99), min_size=1, max_size=50), target=st.floats(0.05, 1))
def test_thresholds_meet_target_and_sensitivity_threshold_is_strictest(percentages, target):
    scores = np.array(percentages) / 100
    is_positive = scores >= calibration.find_sensitivity_threshold(scores, target)
    assert is_positive.mean() >= target - 1e-9
    stricter_sensitivity = (scores > scores[is_positive].min()).mean()
    assert stricter_sensitivity < target
    is_negative = scores < calibration.find_specificity_threshold(scores, target)
    assert is_negative.mean() >= target - 1e-9
