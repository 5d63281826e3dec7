"""The search for good centers on a training set: seeding, swaps, annealing, outliers and refinement."""

import numpy as np

from daskmeans.algorithms.auto.breathing import search_by_breathing
from daskmeans.algorithms.auto.budget import (
    REFINEMENT_ROWS_PER_CENTER,
    Budget,
    estimate_pass_seconds,
    plan_narrow_budget,
)
from daskmeans.algorithms.auto.growth import search_by_growth
from daskmeans.algorithms.auto.outliers import move_centers_to_outliers
from daskmeans.algorithms.auto.packed import is_packing_worthwhile, search_packed_rows
from daskmeans.algorithms.auto.projection import choose_projections, may_project
from daskmeans.algorithms.auto.training import TrainingSet
from daskmeans.algorithms.greedy import seed_greedily
from daskmeans.algorithms.hartigan import run_transfers
from daskmeans.algorithms.lloyd import Clustering, enable_bounds, run_lloyd
from daskmeans.algorithms.minibatch import anneal_centers
from daskmeans.algorithms.seeding import choose_initial_centers
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import Rows

# The search repairs what more rows and more trials in the seeding would avoid.
_SEEDING_ROWS_PER_CENTER, _MIN_SEEDING_ROWS, _SEEDING_TRIAL_COUNT = 16, 1024, 3
# Growth starts from this fraction of the centers, or from a count that costs no more than loading a row.
_GROWTH_START_FRACTION, _MIN_GROWTH_START_COUNT = 1 / 16, 32
_MIN_GROWTH_ROWS_PER_CENTER = 4  # With fewer, too few clusters can be split in a round.
# On a sample, breathing does as well as the packed search with more features than this, or with fewer centers.
_MAX_PACKED_SAMPLE_FEATURES, _MIN_PACKED_SAMPLE_CENTERS = 8, 8
# Annealing can do harm where a few heavy rows dominate. A small probe checks it, with a margin for its own bias.
_PROBE_ROWS_PER_CENTER, _MAX_PROBE_RATIO = 8, 1.05
_ESTIMATE_ROWS_PER_CENTER = 128  # for an estimate of the inertia within about 1%
_CHECK_SHARE = 0.15  # of the time, for a second projection; large and certain gains extend it
_MAX_MINOR_COST = 0.2  # of the inertia; omitted features that add more may change the best partition
_MAX_REFINEMENT_ITERATIONS = 100
# A small input goes on towards a fixed point for this nominal time, and for at least this many iterations.
_FIXED_POINT_SECONDS, _MIN_FIXED_POINT_ITERATIONS = 0.003, 4
# Convergence is slow if it takes more iterations than this with more center values than this. The remaining gains
# are then many times the next one, so `tol` is lowered by the factor for the nominal time.
_SLOW_ITERATIONS, _SLOW_CENTER_VALUES, _SLOW_TOLERANCE_FACTOR, _SLOW_CONVERGENCE_SECONDS = 8, 64, 0.1, 0.3
# Converging on a sample beyond these fractions of `tol` and of its sampling error, k / rows, gains nothing.
_TOLERANCE_FRACTION, _SAMPLING_ERROR_FRACTION, _MIN_SAMPLE_TOLERANCE = 0.2, 0.05, 1e-5

type _Result = tuple[Centers, tuple[float, ...]]
"""Centers, and the estimated inertias on the way to them."""


def seed_centers(training: TrainingSet, init: str, n_clusters: int, budget: Budget, seed: int) -> Centers:
    if init.startswith("random"):
        return choose_initial_centers(training.get_points(budget.search_rows), init, n_clusters, seed)
    # The priority sample is the oversampling step of k-means||, so only the reduction by k-means++ remains.
    row_count = (
        budget.search_rows if init == "k-means++" else max(_SEEDING_ROWS_PER_CENTER * n_clusters, _MIN_SEEDING_ROWS)
    )
    return seed_greedily(training.get_rows(row_count), training.points.metric, n_clusters, seed, _SEEDING_TRIAL_COUNT)


def _swap_centers(training: TrainingSet, start: str | Centers, n_clusters: int, budget: Budget, seed: int) -> _Result:
    """Seed if `start` names a method, and run the swap search that suits the `budget`."""
    points = training.get_points(budget.search_rows)
    if isinstance(start, str):
        is_seeded_whole = budget.trial_passes or points.row_count < _MIN_GROWTH_ROWS_PER_CENTER * n_clusters
        start_count = max(int(_GROWTH_START_FRACTION * n_clusters), min(n_clusters, _MIN_GROWTH_START_COUNT))
        start = seed_centers(training, start, n_clusters if is_seeded_whole else start_count, budget, seed)
    if not budget.trial_passes:
        return search_by_growth(points, start, n_clusters, seed)
    seconds = budget.trial_passes * estimate_pass_seconds(points.shape, points.row_count, n_clusters)
    suits_sample = points.feature_count <= _MAX_PACKED_SAMPLE_FEATURES and n_clusters >= _MIN_PACKED_SAMPLE_CENTERS
    has_all_rows = training.is_complete and points is training.points
    if (
        n_clusters > 1
        and points.metric.is_euclidean
        and not points.shape.is_sparse
        and (has_all_rows or suits_sample)
        and is_packing_worthwhile(points.shape, n_clusters, seconds)
        and (result := search_packed_rows(training.get_rows(budget.search_rows), start, seconds, seed))
    ):
        return result
    return search_by_breathing(points, start, budget.trial_passes, seed)


def _compute_means(rows: Rows, weights: np.ndarray, labels: np.ndarray, metric: Metric, n_clusters: int) -> Centers:
    points = MemoryPoints.from_rows(rows, weights if len(weights) else None, metric, 1)
    anchors = points.build_unit_centers(n_clusters)
    statistics = points.blocks[0].whole.accumulate(labels, anchors, with_totals=True).statistics
    return anchors.move_to(statistics.compute_update(anchors).values)


def _search_projections(training: TrainingSet, init: str, n_clusters: int, budget: Budget, seed: int) -> _Result | None:
    """Search on projections of the rows, if there are any, and return the means of the clusters in all features."""
    (_, rows, weights), metric, labels = training.get_rows(budget.search_rows), training.points.metric, None
    for projection in choose_projections(rows, weights, metric, n_clusters, seed):
        narrow = projection.apply(rows, weights, n_clusters)
        start: str | Centers = init
        if labels is not None:
            start = _compute_means(narrow.blocks[0].whole.rows, weights, labels, narrow.metric, n_clusters)
            budget = budget._replace(seconds=_CHECK_SHARE * budget.seconds)
        narrow_budget = plan_narrow_budget(budget, narrow.shape, n_clusters)
        centers, estimates = _swap_centers(
            TrainingSet(narrow, None, n_clusters, seed), start, n_clusters, narrow_budget, seed
        )
        labels = narrow.assign(centers)[0]
    if labels is None:
        return None
    if not (training.is_complete or narrow.shape.is_sparse):  # Most of the refinement is cheaper here too.
        rows, weights = training.points.blocks[0].whole.rows, training.points.blocks[0].whole.weights
        narrow = projection.apply(rows, weights, n_clusters)
        tolerance = _SAMPLING_ERROR_FRACTION * n_clusters / narrow.row_count
        clustering = run_lloyd(narrow, centers, _MAX_REFINEMENT_ITERATIONS, tolerance, has_momentum=True)
        labels = narrow.assign(clustering.centers)[0]
    return _compute_means(rows, weights, labels, metric, n_clusters), estimates


def _anneal_centers(training: TrainingSet, centers: Centers, budget: Budget) -> tuple[Centers, MemoryPoints]:
    """Return the annealed centers, unless they are clearly worse, and the training set in its cheapest form."""
    subset = training.get_points(REFINEMENT_ROWS_PER_CENTER * len(centers))
    annealed, points = anneal_centers(subset, centers, budget.batch_rows, budget.batch_count)
    probe = training.get_points(_PROBE_ROWS_PER_CENTER * len(centers))
    before, after = (probe.compute_statistics(each.derive(each.values)).inertia for each in (centers, annealed))
    return (
        annealed if after < _MAX_PROBE_RATIO * before else centers,
        points if subset is training.points else training.points,
    )


def search_centers(training: TrainingSet, start: str | Centers, n_clusters: int, budget: Budget, seed: int) -> _Result:
    """Return centers near a good minimum, from a seeding method or earlier centers, and the estimated inertias."""
    points, result = training.get_points(budget.search_rows), None
    is_sparse = points.shape.is_sparse
    if (
        isinstance(start, str)
        and (is_sparse or budget.trial_passes)
        and may_project(points.shape, points.metric, n_clusters)
    ):
        result = _search_projections(training, start, n_clusters, budget, seed)
    if (
        result
        and not is_sparse
        and points.compute_statistics(result[0]).inertia > (1 + _MAX_MINOR_COST) * result[1][-1]
    ):
        start, result = result[0], None
    centers, estimates = result or _swap_centers(training, start, n_clusters, budget, seed)
    if budget.is_small and points is training.points and budget.trial_passes > 1:  # Many trials saw every row.
        return centers, estimates
    points = training.points
    if budget.batch_count and not result:
        centers, points = _anneal_centers(training, centers, budget)
    return move_centers_to_outliers(points, enable_bounds(points, centers), seed), estimates


def refine_centers(training: TrainingSet, centers: Centers, budget: Budget, tol: float) -> _Result:
    """Converge on the training set, and return the centers for the first pass over all rows, and the inertias."""
    points = training.points
    estimates: tuple[float, ...] = ()
    if training.is_complete:
        if budget.hartigan_sweeps and points.metric.is_euclidean:
            centers = run_transfers(points, centers, points.compute_statistics(centers), budget.hartigan_sweeps)

        def has_converged(clustering: Clustering) -> bool:
            """Exceed `tol` while passes are cheap: slow convergence hides gains of many times the next one."""
            seconds = len(clustering.history) * estimate_pass_seconds(points.shape, points.row_count, len(centers))
            if budget.is_small and (
                seconds < _FIXED_POINT_SECONDS or len(clustering.history) < _MIN_FIXED_POINT_ITERATIONS
            ):
                return False
            is_slow = (
                len(clustering.history) > _SLOW_ITERATIONS
                and centers.values.size > _SLOW_CENTER_VALUES
                and seconds < _SLOW_CONVERGENCE_SECONDS
            )
            return clustering.gain <= (_SLOW_TOLERANCE_FACTOR * tol if is_slow else tol) * clustering.inertia

        clustering = run_lloyd(points, centers, _MAX_REFINEMENT_ITERATIONS, 0, observe=has_converged, has_momentum=True)
        return clustering.centers, tuple(inertia for inertia, _ in clustering.history[:-1])
    if budget.batch_count and points.row_count < REFINEMENT_ROWS_PER_CENTER * len(centers):
        # Converging on so small a sample would only fit its noise.
        part = training.get_points(_ESTIMATE_ROWS_PER_CENTER * len(centers))
        return centers, (part.compute_statistics(centers).inertia,)
    for part in dict.fromkeys([training.get_points(REFINEMENT_ROWS_PER_CENTER * len(centers)), points]):
        tolerance = max(
            _TOLERANCE_FRACTION * tol, _SAMPLING_ERROR_FRACTION * len(centers) / part.row_count, _MIN_SAMPLE_TOLERANCE
        )
        clustering = run_lloyd(part, centers, _MAX_REFINEMENT_ITERATIONS, tolerance, has_momentum=True)
        centers, estimates = clustering.get_updated_centers(), (*estimates, clustering.updated_inertia)
    return centers, estimates
