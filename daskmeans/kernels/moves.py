"""Candidates for splitting and merging clusters."""

import math

import numpy as np

from daskmeans.kernels.compilation import kernel
from daskmeans.kernels.random import draw_uniform


@kernel
def choose_members(
    seed: int, indices: np.ndarray, labels: np.ndarray, costs: np.ndarray, weights: np.ndarray, n_clusters: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's highest ``weight * cost / uniform``, and the global index of that row."""
    priorities, members = np.zeros(n_clusters), np.zeros(n_clusters, np.int64)
    for row, label in enumerate(labels):
        priority = costs[row] * (weights[row] if len(weights) else 1.0) / draw_uniform(seed, indices[row])
        if label >= 0 and priority > priorities[label]:
            priorities[label], members[label] = priority, indices[row]
    return priorities, members


@kernel
def find_partners(
    costs: np.ndarray, weights: np.ndarray, start: int, partners: np.ndarray, merge_costs: np.ndarray
) -> None:
    """Write the cheapest merge of the clusters from `start`, given their `costs` to all centers."""
    for row in range(len(costs)):
        cluster = start + row
        partners[cluster], merge_costs[cluster] = cluster, math.inf
        for other in range(len(weights)):
            cost = (
                costs[row, other] * weights[cluster] * (weights[other] / (weights[cluster] + weights[other] + 1e-300))
            )
            if cost < merge_costs[cluster] and other != cluster and weights[other] > 0:
                partners[cluster], merge_costs[cluster] = other, cost
