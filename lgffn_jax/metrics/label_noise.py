"""Scores how strongly held-out predictions contradict each image's label."""

import numpy as np
import pandas as pd
import scipy.linalg
from jaxtyping import Float, Int
from sklearn.metrics import euclidean_distances

from lgffn_jax.metrics.clusters import ClusterIds

ClassScores = Float[np.ndarray, "samples classes"]
RIDGE_ALPHA = 0.03


def predict_leave_group_out(
    features: Float[np.ndarray, "samples features"],
    one_hot_labels: ClassScores,
    cluster_ids: ClusterIds,
) -> ClassScores:
    """Predicts each sample's class scores by kernel ridge regression on all the other clusters.

    The sample's whole cluster is left out, or the images of a patient with a wrong diagnosis would
    confirm each other's labels. One matrix inverse gives every such fit exactly: the residuals of
    a cluster's `rows` are `inv(inverse_kernel[rows, rows]) @ dual_coefficients[rows]`.
    """
    distances = euclidean_distances(features)
    bandwidth = max(np.sqrt(np.mean(distances**2)), 1e-6)
    kernel = np.exp(-distances / bandwidth)
    kernel[np.diag_indices_from(kernel)] += RIDGE_ALPHA
    inverse_kernel = scipy.linalg.inv(kernel, overwrite_a=True, assume_a="pos")
    centered_labels = one_hot_labels - 1 / one_hot_labels.shape[1]
    dual_coefficients = inverse_kernel @ centered_labels.astype(inverse_kernel.dtype)
    scores = one_hot_labels.astype(float)
    for rows in pd.Series(cluster_ids).groupby(cluster_ids).indices.values():
        scores[rows] -= np.linalg.solve(inverse_kernel[np.ix_(rows, rows)], dual_coefficients[rows])
    return scores


def fit_blend_weight(
    first_scores: ClassScores, second_scores: ClassScores, one_hot_labels: ClassScores
) -> float:
    """Fits a weighted mean of two held-out predictions to the labels by least squares.

    Returns:
        The weight of `second_scores`, from 0 to 1.
    """
    difference = second_scores - first_scores
    squared_norm = max(np.vdot(difference, difference), 1e-12)
    return float(np.clip(np.vdot(one_hot_labels - first_scores, difference) / squared_norm, 0, 1))


def compute_label_margins(
    scores: ClassScores, labels: Int[np.ndarray, " samples"]
) -> tuple[Float[np.ndarray, " samples"], Int[np.ndarray, " samples"]]:
    """Returns the best alternative class's score minus the label's, and that class's index.

    Unlike the label's score alone, this margin ranks an image that clearly belongs to another
    class above one that fits no class.
    """
    is_label = np.arange(scores.shape[1]) == labels[:, None]
    alternative_scores = np.where(is_label, -np.inf, scores)
    return alternative_scores.max(1) - scores[is_label], alternative_scores.argmax(1)
