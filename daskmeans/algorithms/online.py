"""Clustering of rows that arrive in batches, each of which is seen once."""

import numpy as np

from daskmeans.algorithms.auto.budget import plan_budget
from daskmeans.algorithms.auto.search import search_centers
from daskmeans.algorithms.auto.training import open_training_set
from daskmeans.algorithms.checkpoint import NO_CHECKPOINT
from daskmeans.algorithms.fitting import Settings, run_restarts
from daskmeans.algorithms.lloyd import Clustering, build_clustering, enable_bounds
from daskmeans.algorithms.minibatch import update_online
from daskmeans.algorithms.moments import SPARSE_ROUNDING_RATIO, Moments, compute_moments
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.base import Points
from daskmeans.points.local import MemoryPoints

# Later batches move the first centers anyway, so these get a fraction of a fit's search.
_START_ROWS_PER_CENTER, _MIN_START_ROWS = 64, 2048
_START_PASSES = 12
_MIN_BOUNDED_ROWS = 16384  # With fewer, ordering the centers costs more than bounds save


def choose_stream_centers(points: Points, settings: Settings, seed: int) -> Centers:
    """Return the centers to which the first batch is assigned."""
    if isinstance(settings.init, np.ndarray):
        return points.build_centers(settings.init)
    if settings.algorithm != "auto" or settings.n_init > 1:
        return run_restarts(points, settings, seed, NO_CHECKPOINT, None).centers
    row_count = max(_START_ROWS_PER_CENTER * settings.n_clusters, _MIN_START_ROWS)
    budget = plan_budget(points.shape, settings.n_clusters, settings.tol)
    pass_count = min(budget.trial_passes, _START_PASSES)
    budget = budget._replace(search_rows=row_count, trial_passes=pass_count, batch_count=0)
    training = open_training_set(points, settings.n_clusters, row_count, seed, None, NO_CHECKPOINT)
    return search_centers(training, settings.init, settings.n_clusters, budget, seed)[0]


def update_scale(points: Points, centers: Centers, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the divisors of `standardize` for `points` together with the earlier rows, whose divisors are `scale`.

    `centers` are the means of the earlier rows, and `weights` their weights, so no other state is needed.
    """
    means = centers.values[weights > 0]
    if not len(means):
        return scale
    is_constant = (scale == 1) & (np.ptp(means, axis=0) <= SPARSE_ROUNDING_RATIO * np.abs(means[0]))
    mean = np.where(is_constant, means[0], np.average(means, axis=0, weights=weights[weights > 0]))
    earlier = Moments(float(weights.sum()), mean, np.where(is_constant, 0.0, scale))
    return earlier.merge(compute_moments(points)).compute_scale(points.shape.is_sparse)


def update_with_batch(
    points: Points, centers: Centers, weights: np.ndarray
) -> tuple[Statistics, np.ndarray, Clustering]:
    """Update `centers`, which have attracted `weights` so far, with `points`.

    Returns the statistics of the batch under `centers`, the new weights, and its clustering by the new centers.
    """
    if isinstance(points, MemoryPoints) and points.row_count >= _MIN_BOUNDED_ROWS:
        centers = enable_bounds(points, centers)
    statistics = points.compute_statistics(centers, "update")
    if not statistics.weights.any() and weights.any():  # Within a stream, a batch may have only omitted rows.
        return statistics, weights, Clustering(centers, statistics, statistics.compute_update(centers), ((0.0, 0.0),))
    centers, weights = update_online(centers, weights, statistics)
    return statistics, weights, build_clustering(centers, points.compute_statistics(centers, "score"))
