"""Computes the paper's metrics (equations 7 to 12), ROC and PR AUC, and calibration metrics.

The functions take a weight for each sample in each resample, so the same code computes a metric
(one row of ones) and its jackknife replicates. An undefined metric is NaN.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

SampleWeights = Float[np.ndarray, "resamples samples"]
ResampleValues = Float[np.ndarray, " resamples"]
ConfusionMatrices = Float[np.ndarray, "resamples classes classes"]
MetricArrays = dict[str, np.ndarray]

PAPER_METRICS = ("accuracy", "precision", "recall", "specificity", "f1", "mcc")
MAIN_METRICS = (*PAPER_METRICS, "roc_auc", "pr_auc")
ALL_METRICS = (*MAIN_METRICS, "brier", "calibration_error", "balanced_accuracy")
"""The metrics of every evaluation. Ordinal classes also have "kappa"."""
METRIC_TITLES = {
    **{name: name.capitalize() for name in PAPER_METRICS},
    "balanced_accuracy": "Balanced accuracy",
    "kappa": "Quadratic kappa",
    "mcc": "MCC",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
}
CALIBRATION_BIN_COUNT = 10


class LabeledPredictions(NamedTuple):
    """True labels with a model's predictions. With two classes, class 1 is the positive one."""

    labels: Int[np.ndarray, " samples"]
    predictions: Int[np.ndarray, " samples"]
    probabilities: Float[np.ndarray, "samples classes"]

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.probabilities.shape[1]

    @property
    def scored_class_indices(self) -> range:
        """The classes that are scored one-vs-rest: all of them, or the positive one of two."""
        return range(1, 2) if self.num_classes == 2 else range(self.num_classes)

    def select_rows(self, rows: np.ndarray) -> "LabeledPredictions":
        """Returns the samples selected by `rows`, an index array or a boolean mask."""
        return LabeledPredictions(*(array[rows] for array in self))


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divides elementwise, with NaN where `denominator` is not positive."""
    quotient = np.full(np.shape(numerator), np.nan)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def _sum_weights_by_bin(
    bin_indices: Int[np.ndarray, " samples"], weights: SampleWeights, bin_count: int
) -> np.ndarray:
    """Returns the total weight in each bin, with shape (resamples, bin_count)."""
    return np.stack([np.bincount(bin_indices, row, bin_count) for row in weights])


def compute_confusion_matrices(
    labeled_predictions: LabeledPredictions, weights: SampleWeights
) -> ConfusionMatrices:
    """Computes each resample's confusion matrix: true classes in rows, predicted in columns."""
    num_classes = labeled_predictions.num_classes
    cell_indices = labeled_predictions.labels * num_classes + labeled_predictions.predictions
    cell_totals = _sum_weights_by_bin(cell_indices, weights, num_classes**2)
    return cell_totals.reshape(-1, num_classes, num_classes)


def compute_proportion_terms(
    confusion: ConfusionMatrices,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the (numerator, denominator) of equations 8 to 11 for each class, one-vs-rest."""
    tp = np.einsum("rcc->rc", confusion)
    fp = confusion.sum(1) - tp
    fn = confusion.sum(2) - tp
    tn = confusion.sum((1, 2))[:, None] - tp - fp - fn
    return {
        "precision": (tp, tp + fp),
        "recall": (tp, tp + fn),
        "specificity": (tn, tn + fp),
        "f1": (2 * tp, 2 * tp + fp + fn),
    }


def compute_mcc(confusion: ConfusionMatrices) -> ResampleValues:
    """Computes the Matthews correlation coefficient in Gorodkin's multiclass form.

    For two classes it equals equation 12.
    """
    total = confusion.sum((1, 2))
    correct_count = np.einsum("rcc->r", confusion)
    true_counts = confusion.sum(2)
    predicted_counts = confusion.sum(1)
    covariance = correct_count * total - (true_counts * predicted_counts).sum(1)
    true_variance = total**2 - (true_counts**2).sum(1)
    predicted_variance = total**2 - (predicted_counts**2).sum(1)
    return divide_or_nan(covariance, np.sqrt(true_variance * predicted_variance))


def compute_quadratic_kappa(confusion: ConfusionMatrices) -> ResampleValues:
    """Computes Cohen's kappa, weighting each error by the squared difference of class indices."""
    class_indices = np.arange(confusion.shape[1])
    costs = np.square(class_indices[:, None] - class_indices)
    expected_cost = ((confusion.sum(2) @ costs) * confusion.sum(1)).sum(1)
    observed_cost = (confusion * costs).sum((1, 2)) * confusion.sum((1, 2))
    return 1 - divide_or_nan(observed_cost, expected_cost)


class ThresholdCurve:
    """Samples sorted by one class's decreasing score, for computing ROC and PR curves."""

    def __init__(
        self, is_positive: Bool[np.ndarray, " samples"], scores: Float[np.ndarray, " samples"]
    ) -> None:
        self._sort_indices = np.argsort(-scores, kind="stable")
        self._is_positive = is_positive[self._sort_indices]
        sorted_scores = scores[self._sort_indices]
        tie_end_indices = np.flatnonzero(np.append(sorted_scores[1:] != sorted_scores[:-1], True))
        # Along a run of negatives both curves are straight, so only the run's end is needed.
        has_positives = np.diff(np.cumsum(self._is_positive)[tie_end_indices], prepend=0) > 0
        precedes_positives = np.append(has_positives[1:], True)
        self._threshold_indices = tie_end_indices[has_positives | precedes_positives]

    def count_true_and_false_positives(
        self, weights: SampleWeights
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the true and false positive counts by decreasing threshold, starting at 0."""
        sorted_weights = weights.take(self._sort_indices, 1)
        predicted_positives = sorted_weights.cumsum(1).take(self._threshold_indices, 1)
        positive_counts = np.cumsum(self._is_positive)[self._threshold_indices]
        cumulative_weights = _prepend_zero_column(sorted_weights[:, self._is_positive].cumsum(1))
        true_positives = cumulative_weights.take(positive_counts, 1)
        false_positives = predicted_positives - true_positives
        return _prepend_zero_column(true_positives), _prepend_zero_column(false_positives)

    def compute_roc_and_pr_auc(
        self, weights: SampleWeights
    ) -> tuple[ResampleValues, ResampleValues]:
        """Computes ROC AUC by the trapezoidal rule, and PR AUC as average precision.

        Average precision doesn't interpolate. Both are NaN without positives or without negatives.
        """
        true_positives, false_positives = self.count_true_and_false_positives(weights)
        positive_count = true_positives[:, -1]
        negative_count = false_positives[:, -1]
        roc_auc = divide_or_nan(
            np.trapezoid(true_positives, false_positives), positive_count * negative_count
        )
        predicted_positives = np.maximum(true_positives + false_positives, 1e-12)
        precision = true_positives[:, 1:] / predicted_positives[:, 1:]
        pr_auc = divide_or_nan(
            (np.diff(true_positives) * precision).sum(1),
            np.where(negative_count > 0, positive_count, 0),
        )
        return roc_auc, pr_auc


def _prepend_zero_column(counts: np.ndarray) -> np.ndarray:
    return np.pad(counts, [(0, 0), (1, 0)])


def compute_calibration_inputs(
    labeled_predictions: LabeledPredictions,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Selects the probability of each sample on which calibration is measured.

    It is that of the positive class if there are two classes, and otherwise the highest.

    Returns:
        The probabilities, whether each selected class is the true one, and the bin indices.
    """
    rows = np.arange(len(labeled_predictions.labels))
    if labeled_predictions.num_classes == 2:
        class_indices = np.ones_like(rows)
    else:
        class_indices = labeled_predictions.probabilities.argmax(1)
    probabilities = labeled_predictions.probabilities[rows, class_indices]
    bin_indices = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1)
    return probabilities, class_indices == labeled_predictions.labels, bin_indices.astype(int)


class MetricCalculator:
    """A calculator that sorts the samples once, and then computes metrics for any weights.

    If the classes are `ordered`, it also computes quadratic kappa.
    """

    def __init__(self, labeled_predictions: LabeledPredictions, ordered: bool = False) -> None:
        self._labeled_predictions = labeled_predictions
        self._is_ordered = ordered
        labels, _, probabilities = labeled_predictions
        class_indices = labeled_predictions.scored_class_indices
        self.threshold_curves = {
            index: ThresholdCurve(labels == index, probabilities[:, index])
            for index in class_indices
        }
        errors = probabilities - np.eye(labeled_predictions.num_classes)[labels]
        self._squared_errors = np.square(errors[:, class_indices]).sum(1)
        self._calibration_inputs = compute_calibration_inputs(labeled_predictions)

    def __call__(self, weights: SampleWeights) -> tuple[MetricArrays, MetricArrays]:
        """Returns the overall metrics (resamples,) and the per-class ones (resamples, classes)."""
        confusion = compute_confusion_matrices(self._labeled_predictions, weights)
        total_weight = weights.sum(1)
        class_metrics = {
            name: divide_or_nan(numerator, denominator)
            for name, (numerator, denominator) in compute_proportion_terms(confusion).items()
        }
        aucs = np.full((2, len(weights), self._labeled_predictions.num_classes), np.nan)
        for index, curve in self.threshold_curves.items():
            aucs[:, :, index] = curve.compute_roc_and_pr_auc(weights)
        class_metrics["roc_auc"], class_metrics["pr_auc"] = aucs
        probabilities, is_observed, bin_indices = self._calibration_inputs
        bin_errors = _sum_weights_by_bin(
            bin_indices, weights * (probabilities - is_observed), CALIBRATION_BIN_COUNT
        )
        values_by_metric = {
            "accuracy": np.einsum("rcc->r", confusion) / total_weight,
            **{name: _reduce_classes(values, confusion) for name, values in class_metrics.items()},
            "mcc": compute_mcc(confusion),
            "brier": weights @ self._squared_errors / total_weight,
            "calibration_error": np.abs(bin_errors).sum(1) / total_weight,
            "balanced_accuracy": _compute_macro_average(class_metrics["recall"], confusion),
        }
        overall_metrics = {name: values_by_metric[name] for name in ALL_METRICS}
        if self._is_ordered:
            overall_metrics["kappa"] = compute_quadratic_kappa(confusion)
        return overall_metrics, class_metrics


def _reduce_classes(class_values: np.ndarray, confusion: ConfusionMatrices) -> ResampleValues:
    """Returns the positive class's value if there are two classes, or else the macro average."""
    if class_values.shape[1] == 2:
        return class_values[:, 1]
    return _compute_macro_average(class_values, confusion)


def _compute_macro_average(
    class_values: np.ndarray, confusion: ConfusionMatrices
) -> ResampleValues:
    """Averages `class_values` over the classes that have samples.

    A class that is never predicted counts as precision 0, since omitting it would reward the model
    for never predicting it. The average is NaN if all of these classes have undefined values.
    """
    is_present = confusion.sum(2) > 0
    is_defined = (is_present & ~np.isnan(class_values)).any(1)
    total = (np.nan_to_num(class_values) * is_present).sum(1)
    return divide_or_nan(total, np.where(is_defined, is_present.sum(1), 0))
