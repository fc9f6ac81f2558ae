"""Evaluates the mean of separately trained runs' test logits, the baseline for feature fusion.

python -m tools.ensemble_runs RUN RUN [--against FUSED_RUN]
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import softmax

from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.intervals import compute_confidence_intervals
from lgffn_jax.metrics.paired_tests import run_delong_test, run_mcnemar_test
from lgffn_jax.metrics.summary import compute_overall_metrics
from lgffn_jax.workflows.evaluation_result import load_evaluation_result

MIN_PROBABILITY = 1e-300
"""The lower clip that keeps log-probabilities finite."""


def main() -> None:
    """Prints the ensemble's accuracy and ROC AUC, and paired tests with the `--against` run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="runs to ensemble")
    parser.add_argument("--against", type=Path, help="run to compare with the ensemble")
    args = parser.parse_args()
    results = [load_evaluation_result(run) for run in args.runs]
    fused_result = load_evaluation_result(args.against) if args.against else None
    first_result = results[0]
    image_paths = first_result.prediction_rows["path"]
    for run, result in zip([*args.runs, args.against], [*results, fused_result], strict=True):
        if result and not result.prediction_rows["path"].equals(image_paths):
            parser.error(f"{run} and {args.runs[0]} weren't tested on the same images.")
    log_probabilities = [
        np.log(result.labeled_predictions.probabilities.clip(MIN_PROBABILITY)) for result in results
    ]
    logits = np.mean(log_probabilities, axis=0)
    ensemble = LabeledPredictions(
        first_result.labeled_predictions.labels, logits.argmax(1), softmax(logits, axis=1)
    )
    cluster_ids = first_result.cluster_ids
    metrics = compute_overall_metrics(ensemble)
    intervals, _ = compute_confidence_intervals(ensemble, cluster_ids)
    for name, run_paired_test in (("accuracy", run_mcnemar_test), ("roc_auc", run_delong_test)):
        interval = np.round(intervals[name] or [], 4)
        print(f"{name}: {metrics[name]:.4f}, 95% confidence interval {interval}")
        if fused_result:
            difference, p_value = run_paired_test(
                fused_result.labeled_predictions, ensemble, cluster_ids
            )
            print(f"  {args.against} minus the ensemble: {difference:.4f}, p = {p_value:.2g}")


if __name__ == "__main__":
    main()
