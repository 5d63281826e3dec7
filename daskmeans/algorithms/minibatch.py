"""Mini-batch updates with an annealed moving average (after e-means, arXiv 2611.09501)."""

import math

import numpy as np

from daskmeans.points.centers import Centers
from daskmeans.points.local import MemoryPoints


def run_minibatches(
    batches: list[MemoryPoints], centers: Centers, step_count: int, first_rate: float, last_rate: float
) -> Centers:
    """Cycle through `batches`, moving each center to a moving average of its rows whose rate decays as a cosine."""
    weights = np.zeros(len(centers))
    for step in range(step_count):
        rate = last_rate + (first_rate - last_rate) * (1 + math.cos(math.pi * step / step_count)) / 2
        statistics = batches[step % len(batches)].compute_statistics(centers)
        weights = (1 - rate) * weights + rate * statistics.weights
        shifts = statistics.compute_update(centers).means - centers.values
        shifts *= (rate * statistics.weights / np.maximum(weights, 1e-300))[:, None]
        centers = centers.move_to(centers.metric.project(centers.values + shifts))
    return centers
