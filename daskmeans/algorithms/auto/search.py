"""The search for good centers on a training set: seeding, swaps, annealing and refinement."""

import numpy as np

from daskmeans.algorithms.auto.budget import (
    REFINEMENT_ROWS_PER_CENTER,
    Budget,
    estimate_pass_seconds,
    plan_narrow_budget,
)
from daskmeans.algorithms.auto.swaps import search_by_breathing, search_by_growth
from daskmeans.algorithms.auto.training import TrainingSet
from daskmeans.algorithms.greedy import seed_greedily
from daskmeans.algorithms.hartigan import run_transfers
from daskmeans.algorithms.lloyd import Clustering, run_lloyd
from daskmeans.algorithms.minibatch import anneal_centers
from daskmeans.algorithms.moments import find_dominant_features
from daskmeans.algorithms.seeding import choose_initial_centers
from daskmeans.assignment.centers import Centers
from daskmeans.points.local import MemoryPoints

_SEEDING_ROWS_PER_CENTER = 16
_SEEDING_TRIAL_COUNT = 3  # The search repairs what more trials would avoid.
_GROWTH_RATIO = 16  # of n_clusters to the seeded centers
_MIN_GROWTH_ROWS_PER_CENTER = 4  # With fewer, too few clusters can be split in a round.
_PROBE_ROWS_PER_CENTER, _ESTIMATE_ROWS_PER_CENTER = 8, 128
_MAX_MINOR_COST = 0.2  # of the inertia; features that add more may change the best partition
_MAX_REFINEMENT_ITERATIONS = 100
_FIXED_POINT_SECONDS, _SLOW_CONVERGENCE_SECONDS = 0.003, 0.3  # nominal


def seed_centers(training: TrainingSet, init: str, n_clusters: int, budget: Budget, seed: int) -> Centers:
    if init.startswith("random"):
        return choose_initial_centers(training.get_points(budget.search_rows), init, n_clusters, seed)
    # The priority sample is the oversampling step of k-means||, so only the reduction by k-means++ remains.
    row_count = budget.search_rows if init == "k-means++" else max(_SEEDING_ROWS_PER_CENTER * n_clusters, 1024)
    return seed_greedily(training.get_rows(row_count), training.points.metric, n_clusters, seed, _SEEDING_TRIAL_COUNT)


def _search_features(
    training: TrainingSet, features: np.ndarray, init: str, n_clusters: int, budget: Budget, seed: int
) -> tuple[Centers, tuple[float, ...]]:
    """Search on a few `features` alone, where passes are cheaper, and return the whole means of the clusters."""
    (_, rows, weights), metric = training.get_rows(budget.search_rows), training.points.metric
    narrow_rows = rows.take(features, axis=1) if isinstance(rows, np.ndarray) else rows[:, features]
    narrow = MemoryPoints.from_rows(narrow_rows, weights, metric.select_features(features), n_clusters)
    budget = plan_narrow_budget(budget, training.points.shape, narrow.shape, n_clusters)
    centers, estimates = _search_all_features(
        TrainingSet(narrow, None, n_clusters, seed), init, n_clusters, budget, seed
    )
    anchors = training.points.build_unit_centers(n_clusters)
    whole = MemoryPoints.from_rows(rows, weights, metric, 1).blocks[0].whole
    statistics = whole.accumulate(narrow.assign(centers)[0], anchors, with_totals=True).statistics
    return anchors.move_to(statistics.compute_update(anchors).values), estimates


def _search_all_features(
    training: TrainingSet, start: str | Centers, n_clusters: int, budget: Budget, seed: int
) -> tuple[Centers, tuple[float, ...]]:
    points = training.get_points(budget.search_rows)
    if isinstance(start, str):
        is_seeded_whole = budget.breathing_passes or points.row_count < _MIN_GROWTH_ROWS_PER_CENTER * n_clusters
        count = n_clusters if is_seeded_whole else max(n_clusters // _GROWTH_RATIO, min(n_clusters, 32))
        start = seed_centers(training, start, count, budget, seed)
    if budget.breathing_passes:
        best = search_by_breathing(points, start, budget.breathing_passes, seed)
        centers, estimates = best.get_updated_centers(), best.estimates
    else:
        centers, estimates = search_by_growth(points, start, n_clusters, seed)
    if budget.batch_count:
        centers = Centers(centers.values, centers.metric)  # Bounds do not pay on batches.
        part = training.get_points(REFINEMENT_ROWS_PER_CENTER * n_clusters)
        annealed = anneal_centers(part, centers, budget.batch_rows, budget.batch_count)
        probe = training.get_points(_PROBE_ROWS_PER_CENTER * n_clusters)
        # Batches can do harm where a few heavy rows dominate. The margin allows for the probe's bias.
        if probe.compute_statistics(annealed).inertia < 1.05 * probe.compute_statistics(centers).inertia:
            centers = annealed
    return centers, estimates


def search_centers(
    training: TrainingSet, start: str | Centers, n_clusters: int, budget: Budget, seed: int
) -> tuple[Centers, tuple[float, ...]]:
    """Return centers near a good minimum, from a seeding method or earlier centers, and the estimated inertias."""
    points, is_sparse = training.get_points(budget.search_rows), training.points.shape.is_sparse
    if (
        isinstance(start, str)
        and (is_sparse or budget.breathing_passes)
        and len(features := find_dominant_features(points, n_clusters))
    ):
        start, estimates = _search_features(training, features, start, n_clusters, budget, seed)
        if is_sparse:  # The estimates leave out the cost of the rare features.
            return start, ()
        if points.compute_statistics(start).inertia <= (1 + _MAX_MINOR_COST) * estimates[-1]:
            return start, estimates
    return _search_all_features(training, start, n_clusters, budget, seed)


def refine_centers(
    training: TrainingSet, centers: Centers, budget: Budget, tol: float
) -> tuple[Centers, tuple[float, ...]]:
    """Converge on the training set, and return the centers for the first pass over all rows, and the inertias."""
    points = training.points
    estimates: tuple[float, ...] = ()
    if training.is_complete:
        if budget.hartigan_sweeps and points.metric.is_euclidean:
            centers = run_transfers(points, centers, points.compute_statistics(centers), budget.hartigan_sweeps)

        def has_converged(clustering: Clustering) -> bool:
            """Exceed `tol` while passes are cheap: slow convergence hides gains of many times the next one."""
            seconds = len(clustering.history) * estimate_pass_seconds(points.shape, points.row_count, len(centers))
            if budget.is_small and (seconds < _FIXED_POINT_SECONDS or len(clustering.history) < 4):
                return False
            is_slow = len(clustering.history) > 8 and centers.values.size > 64 and seconds < _SLOW_CONVERGENCE_SECONDS
            return clustering.gain <= (tol / 10 if is_slow else tol) * clustering.inertia

        clustering = run_lloyd(points, centers, _MAX_REFINEMENT_ITERATIONS, 0, observe=has_converged, has_momentum=True)
        return clustering.centers, tuple(inertia for inertia, _ in clustering.history[:-1])
    if budget.batch_count and points.row_count < REFINEMENT_ROWS_PER_CENTER * len(centers):
        # Converging on so small a sample would only fit its noise.
        part = training.get_points(_ESTIMATE_ROWS_PER_CENTER * len(centers))
        return centers, (part.compute_statistics(centers).inertia,)
    for part in dict.fromkeys([training.get_points(REFINEMENT_ROWS_PER_CENTER * len(centers)), points]):
        # Converging beyond a fraction of the sampling error gains nothing.
        tolerance = max(0.2 * tol, 0.05 * len(centers) / part.row_count, 1e-5)
        clustering = run_lloyd(part, centers, _MAX_REFINEMENT_ITERATIONS, tolerance, has_momentum=True)
        centers, estimates = clustering.get_updated_centers(), (*estimates, clustering.updated_inertia)
    return centers, estimates
