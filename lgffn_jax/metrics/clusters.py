"""Partitions a test set into independent clusters, and aggregates predictions by case.

A cluster is the smallest set of samples that is independent of the others, such as one patient's.
The user docs and metrics.json call it a unit.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse

from lgffn_jax.metrics.classification import LabeledPredictions

ClusterIds = Int[np.ndarray, " samples"]
"""The cluster of each sample, numbered from 0 in order of first occurrence."""
DecisionFunction = Callable[[Float[np.ndarray, "samples classes"]], Int[np.ndarray, " samples"]]
"""A function from class probabilities to predicted class indices."""


class CasePredictions(NamedTuple):
    """One prediction for each case: a group, such as a patient, whose samples share one label."""

    first_row_indices: Int[np.ndarray, " cases"]
    """The row index of each case's first sample."""
    image_counts: Int[np.ndarray, " cases"]
    labeled_predictions: LabeledPredictions


def factorize_names(names: Sequence[str]) -> Int[np.ndarray, " samples"]:
    """Encodes equal names as equal integers, and each empty name as a unique integer."""
    name_array = np.asarray(names, object)
    return pd.factorize(np.where(name_array == "", np.arange(len(name_array)), name_array))[0]


def compute_cluster_ids(
    groups: Sequence[str], duplicate_groups: Int[np.ndarray, " samples"] | None = None
) -> ClusterIds:
    """Returns the connected components of samples that share a group or a duplicate group."""
    group_nodes = factorize_names(groups)
    if duplicate_groups is None:
        return group_nodes
    sample_count = len(group_nodes)
    duplicate_nodes = sample_count + pd.factorize(np.asarray(duplicate_groups))[0]
    adjacency = sparse.coo_array(
        (np.ones(sample_count), (group_nodes, duplicate_nodes)),
        shape=(2 * sample_count, 2 * sample_count),
    )
    _, components = sparse.csgraph.connected_components(adjacency, directed=False)
    return pd.factorize(components[group_nodes])[0]


def aggregate_by_case(
    labeled_predictions: LabeledPredictions, groups: Sequence[str], predict_labels: DecisionFunction
) -> CasePredictions | None:
    """Averages the probabilities in each group, and applies `predict_labels` to the means.

    Returns None if every group has one sample, or if any group has more than one label: scoring
    only the other groups would exclude the hardest cases.
    """
    case_ids = factorize_names(groups)
    _, first_row_indices, image_counts = np.unique(case_ids, return_index=True, return_counts=True)
    case_labels = labeled_predictions.labels[first_row_indices]
    if image_counts.max() == 1 or (case_labels[case_ids] != labeled_predictions.labels).any():
        return None
    means = pd.DataFrame(labeled_predictions.probabilities).groupby(case_ids).mean().to_numpy()
    return CasePredictions(
        first_row_indices,
        image_counts,
        LabeledPredictions(case_labels, predict_labels(means), means),
    )
