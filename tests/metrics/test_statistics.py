"""Tests confidence intervals and paired tests on simulated cohorts."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from statsmodels.stats import contingency_tables, multitest, proportion

from lgffn_jax.metrics.classification import (
    ALL_METRICS,
    MAIN_METRICS,
    METRIC_TITLES,
    LabeledPredictions,
)
from lgffn_jax.metrics.clusters import compute_cluster_ids
from lgffn_jax.metrics.intervals import compute_confidence_intervals
from lgffn_jax.metrics.paired_tests import apply_holm_correction, run_delong_test, run_mcnemar_test
from lgffn_jax.metrics.summary import compute_overall_metrics, summarize_metrics
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows, read_json, write_csv_rows
from tests.support.predictions import (
    PAIRED_TESTS,
    assert_nominal_error_rate,
    build_argmax_outcomes,
    build_outcomes_from_counts,
    collect_type_one_errors,
)

ALL_STATISTICS = {*ALL_METRICS, "mcnemar", "delong"}


def build_binary_outcomes(labels, logits):
    positive_probabilities = special.expit(logits)
    probabilities = np.stack([1 - positive_probabilities, positive_probabilities], 1)
    return LabeledPredictions(labels, (logits > 0).astype(int), probabilities)


def simulate_overconfident_model(rng, labels, group_ids):
    """Returns the predictions of a model whose logits have a random offset for each group."""
    offsets = rng.normal(0, 0.5, group_ids.max() + 1)[group_ids]
    logits = 3 * (1.6 * labels - 0.6 + offsets + rng.normal(0, 0.85, len(group_ids)))
    return build_binary_outcomes(labels, logits)


def simulate_mixed_groups(rng, group_count, group_size, model_count=1):
    """Returns the group IDs, then each model's predictions. Tumor prevalence varies by group."""
    group_ids = np.repeat(np.arange(group_count), group_size)
    labels = (rng.random(len(group_ids)) < rng.beta(2, 3, group_count)[group_ids]).astype(int)
    outcomes = [simulate_overconfident_model(rng, labels, group_ids) for _ in range(model_count)]
    return group_ids, *outcomes


def simulate_single_label_groups(rng, tumor_group_count, group_sizes, model_count=1):
    """Returns the group IDs, then each model's predictions.

    The first `tumor_group_count` groups are all tumor and the others all normal, so a class's
    sample size is only the number of its own groups.
    """
    group_ids = np.repeat(np.arange(len(group_sizes)), group_sizes)
    labels = (group_ids < tumor_group_count).astype(int)
    outcomes = [simulate_overconfident_model(rng, labels, group_ids) for _ in range(model_count)]
    return group_ids, *outcomes


def simulate_multiclass_outcomes(rng, num_classes, class_size):
    labels = np.repeat(np.arange(num_classes), class_size)
    logits = rng.normal(size=(len(labels), num_classes)) + 2 * np.eye(num_classes)[labels]
    return build_argmax_outcomes(labels, logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group_count", "group_size"), [(400, 1), (40, 15)], ids=["images", "groups"]
)
def test_intervals_have_nominal_coverage(group_count, group_size):
    rng = np.random.default_rng(0)
    _, population = simulate_mixed_groups(rng, 1_000_000, 1)
    trials = (
        simulate_mixed_groups(rng, group_count, group_size, model_count=2) for _ in range(2000)
    )
    errors = collect_type_one_errors(trials, compute_overall_metrics(population))
    assert_nominal_error_rate(errors)
    trial_counts = {name: len(is_error) for name, is_error in errors.items()}
    assert trial_counts == dict.fromkeys(ALL_STATISTICS, 2000)
    # The intervals aren't too conservative either, except that of the calibration error, which
    # must be able to contain a true value of 0.
    for name in set(ALL_METRICS) - {"calibration_error"}:
        assert np.mean(errors[name]) >= 0.02, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tumor_group_count", "group_sizes", "expected_statistics"),
    [
        pytest.param(1, [20] * 12, {"specificity"}, id="1_of_12"),
        pytest.param(2, [20] * 12, {"specificity"}, id="2_of_12"),
        pytest.param(3, [20] * 12, {"specificity"}, id="3_of_12"),
        pytest.param(5, [20] * 12, ALL_STATISTICS, id="5_of_12"),
        pytest.param(6, [8, 12, 16, 24, 32, 40] * 2, ALL_STATISTICS, id="6_of_12_unequal_sizes"),
        pytest.param(6, [20] * 30, ALL_STATISTICS, id="6_of_30"),
        pytest.param(6, [200] + [10] * 11, {"specificity"}, id="6_of_12_one_dominant"),
        pytest.param(21, [150] + [10] * 40, ALL_STATISTICS, id="21_of_41_one_large"),
    ],
)
def test_reported_statistics_have_nominal_coverage_with_few_tumor_patients(
    tumor_group_count, group_sizes, expected_statistics
):
    rng = np.random.default_rng(1)
    population_size = 300_000
    prevalence = sum(group_sizes[:tumor_group_count]) / sum(group_sizes)
    _, population = simulate_single_label_groups(
        rng, prevalence * population_size, [1] * population_size
    )
    trials = (
        simulate_single_label_groups(rng, tumor_group_count, group_sizes, model_count=2)
        for _ in range(600)
    )
    errors = collect_type_one_errors(trials, compute_overall_metrics(population))
    assert set(errors) == expected_statistics
    assert_nominal_error_rate(errors)


@pytest.mark.slow
def test_rare_failure_mode_has_nominal_coverage_with_40_patients_per_class():
    """The model is at chance on 10% of patients, of whom a small test set may contain none.

    The smaller cohorts are only printed: docs/statistics.md quotes them as a limitation.
    """
    rng = np.random.default_rng(4)

    def simulate_trial(patients_per_class, patches_per_patient):
        patient_count = 2 * patients_per_class
        patient_ids = np.repeat(np.arange(patient_count), patches_per_patient)
        labels = patient_ids % 2
        mean_margins = np.where(rng.random(patient_count) > 0.1, 4, 0)
        margins = mean_margins[patient_ids] + rng.normal(0, 1.5, len(patient_ids))
        return patient_ids, build_binary_outcomes(labels, (2 * labels - 1) * margins)

    _, population = simulate_trial(200_000, 1)
    true_metrics = compute_overall_metrics(population)
    errors_by_size = {}
    for patients_per_class in (6, 15, 40):
        trials = (simulate_trial(patients_per_class, 50) for _ in range(300))
        errors_by_size[patients_per_class] = collect_type_one_errors(trials, true_metrics)
    assert_nominal_error_rate(errors_by_size[40])


@pytest.mark.slow
def test_macro_averages_over_many_small_classes_have_nominal_coverage():
    rng = np.random.default_rng(2)
    true_metrics = compute_overall_metrics(simulate_multiclass_outcomes(rng, 12, 20_000))
    trials = ((np.arange(72), simulate_multiclass_outcomes(rng, 12, 6)) for _ in range(400))
    errors = collect_type_one_errors(trials, true_metrics)
    assert set(errors) == set(ALL_METRICS)
    assert_nominal_error_rate(errors)


def test_calibration_error_interval_covers_zero_for_calibrated_model():
    rng = np.random.default_rng(3)
    logits = rng.normal(0, 2, (400, 200))
    labels = (rng.random(logits.shape) < special.expit(logits)).astype(int)
    trials = (
        (np.arange(200), build_binary_outcomes(trial_labels, trial_logits))
        for trial_labels, trial_logits in zip(labels, logits, strict=True)
    )
    assert_nominal_error_rate(collect_type_one_errors(trials, {"calibration_error": 0}))


def assert_intervals_contain_estimates(summary):
    for metrics in (summary, *summary["per_class"].values()):
        for name, interval in metrics["intervals"].items():
            assert interval is None or -1 <= interval[0] <= metrics[name] <= interval[1] <= 2


@given(
    seed=st.integers(0, 10**6),
    num_classes=st.integers(2, 8),
    class_size=st.integers(1, 12),
    group_count=st.integers(0, 30),
)
def test_interval_contains_estimate_or_its_absence_is_explained(
    seed, num_classes, class_size, group_count
):
    rng = np.random.default_rng(seed)
    population = simulate_multiclass_outcomes(rng, num_classes, class_size)
    outcomes = population.select_rows(rng.integers(num_classes * class_size, size=class_size * 9))
    groups = [f"p{rng.integers(group_count)}" if group_count else "" for _ in outcomes.labels]
    # The unmatched brace would raise if a class name were used as a format string.
    class_names = [f"{{{index}" for index in range(num_classes)]
    summary = summarize_metrics(outcomes, class_names, groups)
    assert_intervals_contain_estimates(summary)
    overall_notes, _, _ = " ".join(summary["interval_notes"]).partition("By class")
    for name in ALL_METRICS:
        is_omitted = summary[name] is not None and summary["intervals"][name] is None
        is_explained = METRIC_TITLES[name] in overall_notes or "any overall" in overall_notes
        assert is_omitted == is_explained


def test_intervals_contain_estimates_with_200_classes():
    outcomes = simulate_multiclass_outcomes(np.random.default_rng(0), 200, 6)
    class_names = [str(index) for index in range(200)]
    summary = summarize_metrics(outcomes, class_names, [f"p{row % 12}" for row in range(1200)])
    assert all(summary["intervals"].values())
    assert_intervals_contain_estimates(summary)


def test_interval_notes_name_the_class_and_its_group_count():
    def compute_notes(tumor_group_count, group_sizes):
        rng = np.random.default_rng(0)
        group_ids, outcomes = simulate_single_label_groups(rng, tumor_group_count, group_sizes)
        groups = [f"p{group_id}" for group_id in group_ids]
        return " ".join(summarize_metrics(outcomes, ("Normal", "Tumour"), groups)["interval_notes"])

    assert re.search(r"Tumour has 2\b[^.]* 5 groups", compute_notes(2, [20] * 12))
    assert re.search(r"Tumour has 6 groups[^.]*dominate", compute_notes(6, [90] + [10] * 30))
    assert compute_notes(6, [20] * 12) == ""


@given(rows=st.lists(st.tuples(st.sampled_from(["", "", *"abcd"]), st.integers(0, 9)), min_size=1))
def test_clusters_are_connected_components_of_groups_and_duplicates(rows):
    groups, duplicate_ids = map(np.array, zip(*rows, strict=True))
    is_same_group = (groups[:, None] == groups) & (groups != "")
    is_duplicate = duplicate_ids[:, None] == duplicate_ids
    is_connected = np.linalg.matrix_power(is_same_group | is_duplicate, len(rows))
    cluster_ids = compute_cluster_ids(list(groups), duplicate_ids)
    np.testing.assert_array_equal(cluster_ids[:, None] == cluster_ids, is_connected)
    assert set(cluster_ids) == set(range(cluster_ids.max() + 1))


def test_duplicates_do_not_narrow_intervals():
    _, outcomes = simulate_mixed_groups(np.random.default_rng(0), 60, 1)
    duplicate_ids = np.repeat(np.arange(60), 4)
    expected = summarize_metrics(outcomes, "ab", [""] * 60)
    actual = summarize_metrics(outcomes.select_rows(duplicate_ids), "ab", [""] * 240, duplicate_ids)
    assert actual["units"] == 60
    for name in ("roc_auc", "mcc", "brier"):
        assert actual["intervals"][name] == pytest.approx(expected["intervals"][name])


def test_block_jackknife_matches_leave_one_out_jackknife(monkeypatch):
    cluster_ids, outcomes = simulate_mixed_groups(np.random.default_rng(0), 2000, 1)
    actual, _ = compute_confidence_intervals(outcomes, cluster_ids)
    monkeypatch.setattr("lgffn_jax.metrics.intervals.MAX_RESAMPLES", 2000)
    expected, _ = compute_confidence_intervals(outcomes, cluster_ids)
    for name in MAIN_METRICS:  # A standard error from 1,000 blocks has a relative error of 2.2%.
        assert np.ptp(actual[name]) == pytest.approx(np.ptp(expected[name]), rel=3 * 0.022)


def test_perfect_predictions_get_wilson_interval_and_no_roc_auc_interval():
    outcomes = build_outcomes_from_counts(tp=20, fn=0, tn=20, fp=0)
    intervals, _ = compute_confidence_intervals(outcomes, np.arange(40))
    expected = proportion.proportion_confint(40, 40, method="wilson")
    assert intervals["accuracy"] == pytest.approx(expected)
    assert intervals["roc_auc"] is None


def test_four_clusters_give_no_intervals():
    outcomes = build_outcomes_from_counts(tp=15, fn=5, tn=15, fp=5)
    intervals, _ = compute_confidence_intervals(outcomes, np.arange(40) % 4)
    assert set(intervals.values()) == {None}


def is_correct(outcomes):
    return outcomes.predictions == outcomes.labels


@pytest.mark.parametrize("seed", range(4))
def test_clustered_mcnemar_matches_scipy_permutation_test(seed):
    rng = np.random.default_rng(seed)
    group_ids, first, second = simulate_mixed_groups(rng, 10, 30, model_count=2)
    first_correct_counts = np.bincount(group_ids, is_correct(first))
    second_correct_counts = np.bincount(group_ids, is_correct(second))
    expected = stats.permutation_test(
        [first_correct_counts - second_correct_counts], np.sum, permutation_type="samples"
    )
    assert run_mcnemar_test(first, second, group_ids).p_value == pytest.approx(expected.pvalue)


@pytest.mark.parametrize("seed", range(4))
def test_mcnemar_and_holm_match_statsmodels(seed):
    rng = np.random.default_rng(seed)
    _, first, second = simulate_mixed_groups(rng, 80, 1, model_count=2)
    contingency_table = stats.contingency.crosstab(is_correct(first), is_correct(second)).count
    expected_p_value = contingency_tables.mcnemar(contingency_table).pvalue
    assert run_mcnemar_test(first, second, np.arange(80)).p_value == pytest.approx(expected_p_value)
    p_values = rng.random(6) ** 3
    expected_corrected = multitest.multipletests(p_values, method="holm")[1]
    actual_corrected = apply_holm_correction([*p_values, np.nan])
    assert actual_corrected == pytest.approx([*expected_corrected, np.nan], nan_ok=True)


@pytest.mark.parametrize("seed", range(4))
def test_delong_matches_jackknife_of_scipy_mann_whitney(seed):
    """DeLong's variance equals the two-sample jackknife's, which is computed independently."""
    rng = np.random.default_rng(seed)
    labels = np.arange(60) % 3 // 2
    first = build_binary_outcomes(labels, (labels + rng.normal(size=60)).round(1))
    second = build_binary_outcomes(labels, (labels + rng.normal(size=60)).round(1))

    def compute_auc(outcomes, row_mask):
        positive_scores = outcomes.probabilities[row_mask & (labels == 1), 1]
        negative_scores = outcomes.probabilities[row_mask & (labels == 0), 1]
        u_statistic = stats.mannwhitneyu(positive_scores, negative_scores).statistic
        return u_statistic / len(positive_scores) / len(negative_scores)

    def compute_auc_difference(row_mask):
        return compute_auc(first, row_mask) - compute_auc(second, row_mask)

    replicates = np.array([compute_auc_difference(np.arange(60) != row) for row in range(60)])
    variance = sum(
        ((labels == label).sum() - 1) * replicates[labels == label].var() for label in (0, 1)
    )
    expected_difference = compute_auc_difference(np.ones(60, bool))
    expected_p_value = 2 * stats.t.sf(abs(expected_difference) / variance**0.5, labels.sum() - 1)
    actual = run_delong_test(first, second, np.arange(60))
    assert actual == pytest.approx((expected_difference, expected_p_value))


@pytest.mark.parametrize("run_test", PAIRED_TESTS.values(), ids=PAIRED_TESTS)
def test_paired_test_has_nominal_type_one_error_rate_only_with_group_ids(run_test):
    rng = np.random.default_rng(0)
    trials = [simulate_mixed_groups(rng, 30, 60, model_count=2) for _ in range(500)]
    clustered_p_values = np.array(
        [run_test(first, second, group_ids).p_value for group_ids, first, second in trials]
    )
    unclustered_p_values = np.array(
        [run_test(first, second, np.arange(1800)).p_value for _, first, second in trials]
    )
    assert 0.02 <= np.mean(clustered_p_values < 0.05) <= 0.08
    assert np.mean(unclustered_p_values < 0.05) > 0.1


def test_identical_models_give_zero_difference_and_p_value_of_one():
    cluster_ids, outcomes = simulate_mixed_groups(np.random.default_rng(0), 50, 1)
    for run_test in PAIRED_TESTS.values():
        assert run_test(outcomes, outcomes, cluster_ids) == pytest.approx((0, 1))


@pytest.mark.parametrize("column", ["group", "copy_set"])
def test_compare_omits_statistics_with_only_two_tumor_clusters(tmp_path, trained_run, column):
    directories = [shutil.copytree(trained_run / "test", tmp_path / name) for name in "ab"]
    prediction_rows = [
        row | {column: index % 2 if row["label"] == "Abnormal" else 2 + index}
        for index, row in enumerate(read_csv_rows(trained_run / "test/predictions.csv"))
    ]
    for directory in directories:
        write_csv_rows(directory / "predictions.csv", prediction_rows)
        if column == "group":  # Version 0.2.0 stored intervals, but not these two keys.
            metrics = read_json(directory / "metrics.json")
            del metrics["units"], metrics["interval_notes"]
            (directory / "metrics.json").write_text(json.dumps(metrics))
    output_directory = tmp_path / "out"
    stdout = run_cli("compare", *directories, "--out", output_directory).assert_success()
    unwrapped_stdout = " ".join(stdout.split())
    (test_row,) = read_csv_rows(output_directory / "tests.csv")
    assert test_row["mcnemar_p"] == test_row["delong_p"] == ""
    markdown = (output_directory / "comparison.md").read_text()
    html = (output_directory / "comparison.html").read_text()
    for text in (unwrapped_stdout, markdown, html):
        assert "No p-value for ROC AUC" in text
        assert re.search(r"Abnormal has 2\b[^.]* 5 ", text)
    if column == "group":
        assert "interval for Accuracy" in unwrapped_stdout
        comparison_rows = read_csv_rows(output_directory / "comparison.csv")
        assert {row["accuracy_low"] for row in comparison_rows} == {""}
