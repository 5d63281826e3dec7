"""Weighted greedy k-means++ (Arthur and Vassilvitskii 2007) on rows in memory."""

import math

import numpy as np

from daskmeans.algorithms.seeds import create_generator
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.kernels.greedy import pick_trials
from daskmeans.points.local import MemoryPoints
from daskmeans.points.row_maps import fill_costs
from daskmeans.rows import RowSet

_MAX_TRIAL_BYTES = 32 * 2**20  # of the matrix of costs in one step


def _draw_positions(masses: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw `count` positions in proportion to `masses`, or none if these are all zero."""
    totals = masses.cumsum()
    return totals.searchsorted((1 - generator.random(count if totals[-1] > 0 else 0)) * totals[-1])


def seed_greedily(
    candidates: RowSet,
    metric: Metric,
    n_clusters: int,
    seed: int,
    trial_count: int = 0,
    costs: np.ndarray | None = None,
) -> Centers:
    """Return `n_clusters` candidates, each the best of about `trial_count` drawn in proportion to their cost.

    Once there are many centers, a step draws the trials of several, so that one matrix product scores them all.
    With fewer distinct candidates than `n_clusters`, some centers repeat. `costs` are those to existing centers,
    which the new ones then complement.
    """
    generator, trial_count = create_generator(seed, "greedy"), trial_count or 2 + int(math.log(n_clusters))
    rows, weights = candidates.rows, candidates.weights
    points = MemoryPoints.from_rows(rows, None, metric, 4 * trial_count)
    max_step = max(_MAX_TRIAL_BYTES // (8 * trial_count * max(points.row_count, 2 * points.feature_count)), 1)
    chosen = _draw_positions(weights if costs is None else weights * costs, 1, generator)
    first_costs = points.map_rows(fill_costs, points.build_centers(rows[chosen]), np.float64, 1).reshape(-1)
    costs = first_costs if costs is None else np.minimum(costs, first_costs)
    while len(chosen) < n_clusters:
        # The steps double, and then shrink, so that the last centers are drawn from current costs.
        step = min(max(min(len(chosen), (n_clusters - len(chosen)) * 2 // 3), 1), max_step)
        trials = _draw_positions(weights * costs, step * trial_count, generator)
        if not len(trials):
            break
        trial_costs = points.map_rows(fill_costs, points.build_centers(rows[trials]), np.float64, len(trials))
        picks = np.empty(step, np.int64)
        if not (pick_count := pick_trials(trial_costs, weights, costs, picks)):
            break
        chosen = np.concatenate([chosen, trials[picks[:pick_count]]])
    return points.build_centers(rows[np.resize(chosen, n_clusters)])
