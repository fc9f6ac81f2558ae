"""Fits the logit margins of adaptive test-time augmentation (TTA) on validation data.

A patch whose margin is large enough after 1, 2 or 4 views skips its remaining views.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lgffn_jax.artifacts.metadata import Calibration, TtaSample
from lgffn_jax.metrics.classification import ThresholdCurve

MIN_SAMPLE_IMAGE_COUNT = 50
"""The smallest validation sample that gives reliable margins. Below it, all views always run."""
MAX_SAMPLE_IMAGE_COUNT = 256
"""The largest number of validation images in the sample."""
OUTLIER_FRACTION = 0.01
"""The fraction of patches whose remaining views may shift their logits by more than the margin."""
MAX_AUC_LOSS = 0.0005
"""The limit on the sample's expected loss of ROC AUC. The loss that is measured on real labels is
up to 5 times this."""
MARGIN_GROWTH_FACTOR = 1.2
MIN_MISMATCH_MARGIN = 1e-3
"""The mismatch margin, in logits, that is assumed if the sample has no larger one. A mismatch is a
patch whose label changes with its remaining views."""
CANDIDATE_TEMPERATURES = np.geomspace(0.25, 8, 16)

Logits = Float[np.ndarray, "images classes"]
Probabilities = Float[np.ndarray, "images classes"]


class AdaptiveTtaPolicy(NamedTuple):
    """A set of margins, with its accuracy and cost on the validation sample."""

    margins: dict[int, float]
    """The margin, in logits, at which a patch stops after each number of views."""
    auc: float
    """The expected ROC AUC."""
    view_counts: Int[np.ndarray, "images 1"]
    """The number of views that each patch needs."""

    def compute_auc_gain_per_view(self, candidate: "AdaptiveTtaPolicy") -> float:
        """Computes the AUC that `candidate`, which has larger margins, gains per extra view."""
        extra_view_count = int((candidate.view_counts - self.view_counts).sum())
        return (candidate.auc - self.auc) / max(1, extra_view_count)


def _fit_soft_labels(logits: Logits, labels: Int[np.ndarray, " images"]) -> Probabilities:
    """Returns the probabilities at the temperature that maximizes the likelihood of `labels`."""

    def compute_log_likelihood(probabilities: Probabilities) -> float:
        return np.log(probabilities[np.arange(len(probabilities)), labels] + 1e-12).sum()

    candidates = (
        Calibration(temperature).compute_probabilities(logits)
        for temperature in CANDIDATE_TEMPERATURES
    )
    return max(candidates, key=compute_log_likelihood)


def _compute_expected_auc(scores: Probabilities, soft_labels: Probabilities) -> float:
    """Computes the macro-averaged ROC AUC of `scores` against `soft_labels`.

    For each class, a patch counts as a positive with weight p and as a negative with weight 1 - p.
    With hard labels, a small loss of AUC would be hidden by the noise of a few errors.
    """
    is_positive = np.repeat([True, False], len(scores))
    class_aucs = []
    for class_scores, positive_weights in zip(scores.T, soft_labels.T, strict=True):
        curve = ThresholdCurve(is_positive, np.tile(class_scores, 2))
        weights = np.hstack([positive_weights, 1 - positive_weights])
        roc_auc, _ = curve.compute_roc_and_pr_auc(weights[None])
        class_aucs.append(roc_auc)
    return float(np.mean(class_aucs))


def fit_tta_margins(sample: TtaSample, calibration: Calibration) -> dict[int, float]:
    """Fits the logit margins at which a patch may skip its remaining TTA views.

    With these margins, no patch in `sample` changes its label, whichever of its views runs first,
    and the expected ROC AUC falls by at most `MAX_AUC_LOSS`.

    Returns:
        The margin for each view count (1, 2, 4) that is below the model's number of views.
    """
    _, view_count, class_count = sample.logits.shape
    # A patch can have any orientation, so each view is tried as the first, followed by the views
    # that pair with it.
    view_orders = np.arange(view_count)[:, None] ^ np.arange(view_count)
    view_logits = sample.logits[:, view_orders].reshape(-1, view_count, class_count)
    full_logits = view_logits.mean(1)
    partial_counts = [2**exponent for exponent in range(view_count.bit_length() - 1)]
    partial_logits = {count: view_logits[:, :count].mean(1) for count in partial_counts}
    patch_margins = {
        count: calibration.compute_margins(logits) for count, logits in partial_logits.items()
    }
    soft_labels = _fit_soft_labels(sample.logits.mean(1), sample.labels).repeat(view_count, 0)

    def predict_labels(logits: Logits) -> np.ndarray:
        return calibration.predict_labels(calibration.compute_probabilities(logits))

    def compute_auc(logits: Logits) -> float:
        """Computes the expected ROC AUC of `logits` against `soft_labels`."""
        return _compute_expected_auc(calibration.compute_probabilities(logits), soft_labels)

    def evaluate_margins(margins: dict[int, float]) -> AdaptiveTtaPolicy:
        """Simulates adaptive TTA with `margins` on the sample, giving its AUC and view counts."""
        has_stopped = [patch_margins[count][:, None] >= margins[count] for count in margins]
        final_logits = np.select(has_stopped, list(partial_logits.values()), full_logits)
        view_counts = np.select(has_stopped, list(margins), view_count)
        return AdaptiveTtaPolicy(margins, compute_auc(final_logits), view_counts)

    initial_margins = {}
    for count, logits in partial_logits.items():
        # An easy sample has no borderline patches, but still shows how much the views differ.
        logit_shift = np.quantile(np.ptp(logits - full_logits, axis=1), 1 - OUTLIER_FRACTION)
        is_mismatch = predict_labels(logits) != predict_labels(full_logits)
        max_mismatch_margin = patch_margins[count][is_mismatch].max(initial=MIN_MISMATCH_MARGIN)
        initial_margins[count] = float(max(logit_shift, MARGIN_GROWTH_FACTOR * max_mismatch_margin))
    policy = evaluate_margins(initial_margins)
    min_auc = compute_auc(full_logits) - MAX_AUC_LOSS
    while policy.auc < min_auc:
        candidates = [
            evaluate_margins(policy.margins | {count: MARGIN_GROWTH_FACTOR * margin})
            for count, margin in policy.margins.items()
            if count in policy.view_counts
        ]
        policy = max(candidates, key=policy.compute_auc_gain_per_view)
    return policy.margins
