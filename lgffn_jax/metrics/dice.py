"""Computes the area-based Dice score between annotations and tile predictions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lgffn_jax.metrics.classification import divide_or_nan
from lgffn_jax.metrics.summary import convert_nan_to_none

OverlapAreas = Float[np.ndarray, "3 classes"]
"""Each class's annotated, predicted and intersection areas, which can be summed over slides."""


class DiceSummary(NamedTuple):
    """The Dice score of each class, by slide and pooled. An undefined score is None."""

    areas_by_slide: Mapping[str, OverlapAreas]
    scores_by_slide: dict[str, list[float | None]]
    pooled_scores: list[float | None]
    ranked_slides: list[str]
    """The slide names by increasing fraction of annotated area that is predicted correctly."""


def compute_overlap_areas(
    annotated_areas: Float[np.ndarray, "tiles classes"], predictions: Int[np.ndarray, " tiles"]
) -> OverlapAreas:
    """Sums each class's annotated, predicted and intersection areas over the tiles.

    A tile's prediction counts only over its annotated area, where the ground truth is known.
    """
    one_hot_predictions = np.eye(annotated_areas.shape[1])[predictions]
    predicted_areas = annotated_areas.sum(1) @ one_hot_predictions
    intersection_areas = (annotated_areas * one_hot_predictions).sum(0)
    return np.stack([annotated_areas.sum(0), predicted_areas, intersection_areas])


def compute_dice_scores(areas: OverlapAreas) -> Float[np.ndarray, " classes"]:
    """Computes each class's Dice score, which is NaN if it is neither annotated nor predicted."""
    annotated_areas, predicted_areas, intersection_areas = areas
    return divide_or_nan(2 * intersection_areas, annotated_areas + predicted_areas)


def summarize_dice(areas_by_slide: Mapping[str, OverlapAreas]) -> DiceSummary:
    """Computes the Dice scores of each slide and of the summed areas, and ranks the slides."""

    def list_scores(areas: OverlapAreas) -> list[float | None]:
        """Returns each class's Dice score, or None where it is undefined."""
        return [convert_nan_to_none(score) for score in compute_dice_scores(areas)]

    def compute_correct_fraction(slide_name: str) -> float:
        """Computes the fraction of the slide's annotated area that is predicted correctly."""
        annotated_areas, _, intersection_areas = areas_by_slide[slide_name]
        return intersection_areas.sum() / max(annotated_areas.sum(), 1e-12)

    return DiceSummary(
        areas_by_slide=areas_by_slide,
        scores_by_slide={name: list_scores(areas) for name, areas in areas_by_slide.items()},
        pooled_scores=list_scores(np.sum(list(areas_by_slide.values()), 0)),
        ranked_slides=sorted(areas_by_slide, key=compute_correct_fraction),
    )
