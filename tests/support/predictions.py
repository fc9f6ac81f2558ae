"""Simulates predictions, and checks the error rates of confidence intervals and paired tests."""

import collections
import itertools

import numpy as np
from scipy import special, stats

from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.intervals import compute_confidence_intervals
from lgffn_jax.metrics.paired_tests import run_delong_test, run_mcnemar_test

PAIRED_TESTS = {"mcnemar": run_mcnemar_test, "delong": run_delong_test}
SIGNIFICANCE_LEVEL = 0.05


def build_outcomes_from_counts(tp, fn, tn, fp):
    """Returns binary predictions with this confusion matrix, and probabilities of 0 or 1."""
    labels, predictions = np.repeat([[1, 1, 0, 0], [1, 0, 0, 1]], [tp, fn, tn, fp], axis=1)
    return LabeledPredictions(labels, predictions, np.eye(2)[predictions])


def build_argmax_outcomes(labels, logits):
    return LabeledPredictions(labels, logits.argmax(1), special.softmax(logits, axis=1))


def simulate_ordinal_logits(rng, labels, spacing, offsets=0.0):
    """Returns the logits of a model that measures `spacing * label` with unit Gaussian noise.

    The model is calibrated if `offsets`, which are added to the measurements, are 0.
    """
    measurements = spacing * labels + offsets + rng.normal(size=len(labels))
    return -np.square(measurements[:, None] - spacing * np.arange(labels.max() + 1)) / 2


def simulate_binary_outcomes(rng, counts, distance=2.2, bias=0.0, threshold=None):
    """Returns predictions for `counts` images per class, with `bias` added to the positive logit.

    The default `distance` between the classes gives a ROC AUC of 0.94.
    """
    labels = np.repeat([0, 1], counts)
    logits = simulate_ordinal_logits(rng, labels, distance) + np.array([0, bias])
    probabilities = special.softmax(logits, axis=1)
    predictions = Calibration(threshold=threshold).predict_labels(probabilities)
    return LabeledPredictions(labels, predictions, probabilities)


def collect_type_one_errors(trials, true_metrics, ordered=False):
    """Records whether each interval missed its true value, and each paired test was significant.

    Args:
        trials: Tuples of cluster IDs, a model's predictions, and optionally the predictions of
            equally accurate models to compare it with.
        true_metrics: The population value of each metric to check.
        ordered: Whether the classes are ordinal.

    Returns:
        For each metric and paired test, one boolean per trial in which it was reported.
    """
    errors = collections.defaultdict(list)
    for cluster_ids, outcomes, *equivalent_outcomes in trials:
        intervals, _ = compute_confidence_intervals(outcomes, cluster_ids, ordered)
        for name, interval in intervals.items():
            if interval and name in true_metrics:
                errors[name].append(not interval[0] <= true_metrics[name] <= interval[1])
        for second_outcomes, name in itertools.product(equivalent_outcomes, PAIRED_TESTS):
            p_value = PAIRED_TESTS[name](outcomes, second_outcomes, cluster_ids).p_value
            if not np.isnan(p_value):
                errors[name].append(p_value < SIGNIFICANCE_LEVEL)
    print({name: f"{1 - np.mean(flags):.1%} of {len(flags)}" for name, flags in errors.items()})
    return errors


def assert_nominal_error_rate(errors):
    """Asserts that no statistic's error rate is significantly above 5%.

    With the Bonferroni correction, statistics whose true rate is 5% all pass with probability 0.99.
    For 13 statistics in 2,000 trials, each needs a coverage of 93.4%.
    """
    for name, flags in errors.items():
        max_error_count = stats.binom.isf(0.01 / len(errors), len(flags), SIGNIFICANCE_LEVEL)
        assert sum(flags) <= max_error_count, name
