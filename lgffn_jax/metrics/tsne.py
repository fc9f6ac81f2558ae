"""Projects embeddings to 2D with t-SNE, and measures how strongly they cluster by group."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

Embeddings = Float[np.ndarray, "samples features"]
NameArray = Shaped[np.ndarray, " samples"]

PCA_COMPONENT_COUNT = 50
TSNE_PERPLEXITY = 30
NEIGHBOR_COUNT = 5


class NeighborPurity(NamedTuple):
    """The mean fraction of an image's nearest same-class neighbors that are in its group."""

    observed: float
    chance_level: float


def _center_and_normalize(embeddings: Embeddings) -> Embeddings:
    """Subtracts the mean embedding, and scales each row to unit L2 norm."""
    return normalize(embeddings - embeddings.mean(0))


def compute_tsne(embeddings: Embeddings) -> Float[np.ndarray, "samples 2"]:
    """Returns t-SNE coordinates, which preserve neighbors but not distances or cluster sizes."""
    points = _center_and_normalize(embeddings)
    points = PCA(min(PCA_COMPONENT_COUNT, *points.shape), random_state=0).fit_transform(points)
    perplexity = min(TSNE_PERPLEXITY, (len(points) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(points)


def compute_neighbor_purity(
    embeddings: Embeddings, labels: NameArray, groups: NameArray
) -> NeighborPurity | None:
    """Computes the neighbor purity of `groups`, or returns None if no class has two images.

    Neighbors are searched within each class, because a group that is mostly of one class would
    otherwise cluster for that reason alone.
    """
    points = _center_and_normalize(embeddings)
    observed_fractions = []
    chance_fractions = []
    for label in dict.fromkeys(labels):
        class_groups = groups[labels == label]
        if len(class_groups) > 1:
            candidate_count = len(class_groups) - 1
            search = NearestNeighbors(n_neighbors=min(NEIGHBOR_COUNT, candidate_count))
            neighbor_indices = search.fit(points[labels == label]).kneighbors(return_distance=False)
            _, group_indices, group_sizes = np.unique(
                class_groups, return_inverse=True, return_counts=True
            )
            is_same_group = class_groups[neighbor_indices] == class_groups[:, None]
            observed_fractions += is_same_group.mean(1).tolist()
            chance_fractions += ((group_sizes[group_indices] - 1) / candidate_count).tolist()
    if not observed_fractions:
        return None
    return NeighborPurity(float(np.mean(observed_fractions)), float(np.mean(chance_fractions)))
