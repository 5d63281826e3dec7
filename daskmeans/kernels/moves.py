"""Arithmetic on centers between passes. Small inputs need thousands of updates, so each is one call."""

import math

import numpy as np

from daskmeans.kernels.compilation import kernel
from daskmeans.kernels.costs import SCALAR_COLUMN_COUNT, WEIGHT_COLUMN

_MOMENTUM = 0.7
_MAX_MOMENTUM_RATIO = 3.0  # of the momentum's length to the update's, so that a settled center stops at once


@kernel
def compute_means(
    totals: np.ndarray, centers: np.ndarray, scale: np.ndarray, is_sparse: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's mean, or its center if it has no weight, and its scaled squared shift times the weight."""
    means, gains = np.empty(centers.shape), np.empty(len(centers))
    for cluster in range(len(centers)):
        weight, square = totals[cluster, WEIGHT_COLUMN - SCALAR_COLUMN_COUNT], 0.0
        for feature in range(centers.shape[1]):
            center, factor = centers[cluster, feature], scale[feature] if len(scale) else 1.0
            mean = (
                totals[cluster, feature] / (weight * factor) + (0.0 if is_sparse else center) if weight > 0 else center
            )
            means[cluster, feature] = mean
            square += ((mean - center) * factor) ** 2
        gains[cluster] = weight * square
    return means, gains


@kernel
def extrapolate_centers(centers: np.ndarray, updates: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return `updates`, plus momentum for each center that keeps the direction of its row in `steps`.

    Replaces `steps` by the new ones.
    """
    result = np.empty(centers.shape)
    for cluster in range(len(centers)):
        dot = square = previous_square = 0.0
        for feature in range(centers.shape[1]):
            shift, previous = updates[cluster, feature] - centers[cluster, feature], steps[cluster, feature]
            dot, square, previous_square = dot + shift * previous, square + shift**2, previous_square + previous**2
        momentum = min(_MOMENTUM, _MAX_MOMENTUM_RATIO * math.sqrt(square / previous_square)) if dot > 0 else 0.0
        for feature in range(centers.shape[1]):
            result[cluster, feature] = updates[cluster, feature] + momentum * steps[cluster, feature]
            steps[cluster, feature] = result[cluster, feature] - centers[cluster, feature]
    return result


@kernel
def find_partners(
    costs: np.ndarray, weights: np.ndarray, start: int, partners: np.ndarray, merge_costs: np.ndarray
) -> None:
    """Write the cheapest merge of the clusters from `start`, given their `costs` to all centers."""
    for row in range(len(costs)):
        cluster, partner, best = start + row, start + row, math.inf
        for other in range(len(weights)):
            cost = costs[row, other] * weights[other]
            if cost < best * (weights[cluster] + weights[other]) and other != cluster and weights[other] > 0:
                partner, best = other, cost / (weights[cluster] + weights[other])
        partners[cluster], merge_costs[cluster] = partner, best * weights[cluster] if partner != cluster else math.inf
