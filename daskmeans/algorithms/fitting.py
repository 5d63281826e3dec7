"""One fit: standardization, restarts and the choice of the algorithm."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.driver import run_auto
from daskmeans.algorithms.auto.regions.rounds import MAX_REGION_BYTES
from daskmeans.algorithms.auto.schedule import plan_schedule
from daskmeans.algorithms.balancing.driver import BoundedRun, estimate_bounded_bytes
from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.hartigan import run_hartigan
from daskmeans.algorithms.lloyd import Clustering, Observer, run_lloyd
from daskmeans.algorithms.moments import compute_scale
from daskmeans.algorithms.sampling import estimate_sample_bytes
from daskmeans.algorithms.seeding import choose_initial_centers
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.candidates import BalancedCenters
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Euclidean, Metric
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockPlan

# Copies of the centers in the client. Lloyd holds the centers, the totals, the means and their predecessors. The search
# adds those of its best clustering, of a trial, and of the halves of each cluster.
_LLOYD_CENTER_COPIES, _SEARCH_CENTER_COPIES = 6, 18
_SEEDING_ROWS_PER_CENTER = {"k-means||": 11, "k-means++": 256}  # the candidates that they gather
_SEARCH_COSTS_PER_CENTER = 3  # Greedy seeding holds each row's cost to this many trials per center,
_MAX_SEARCH_BYTES = 64 * 2**20  # up to a bound, which includes the search's other buffers.
_REGION_CENTER_COPIES = 8  # 2.5 k seeded clusters, as the regions return them and while they are merged
_REGION_ROW_BYTES = 36  # a kept row's index and tag: as returned, joined, and sorted
_MAX_REGION_ROWS = 2**23  # that the search keeps
_REGION_TASK_COPIES = 2  # a region's rows, and their float32 copy
_ROUNDING_MARGIN = 1e-11  # keeps the rounding of sums, which depends on the chunking, from choosing among equal runs


class Settings(NamedTuple):
    """Validated parameters, with the same meaning as the estimator's."""

    n_clusters: int
    init: str | np.ndarray
    algorithm: str
    n_init: int
    max_iter: int
    tol: float
    size_bounds: SizeBounds | None = None


class FitPlan(NamedTuple):
    """What a fit will need, from metadata alone.

    Attributes
    ----------
    pass_count, max_pass_count
        The passes if each run's first check accepts its centers: for blocks that are alike, and for sorted or grouped
        rows. They are None where the number depends on the convergence.
    client_bytes
        The memory for the sample, the search and the centers in the calling process.
    """

    pass_count: float | None
    max_pass_count: float | None
    client_bytes: float


def _estimate_region_bytes(plan: BlockPlan, n_clusters: int) -> float:
    """Return the client's memory for the search by regions: centers, each row's region and tag, and one task."""
    row_count, feature_count = plan.shape.row_count, plan.shape.feature_count
    task_bytes = _REGION_TASK_COPIES * min(MAX_REGION_BYTES, 8 * feature_count * row_count) + _MAX_SEARCH_BYTES
    center_bytes = _REGION_CENTER_COPIES * 8 * n_clusters * feature_count
    return task_bytes + center_bytes + _REGION_ROW_BYTES * min(row_count, _MAX_REGION_ROWS)


def plan_fit(plan: BlockPlan, settings: Settings, metric: Metric | None = None) -> FitPlan:
    if settings.size_bounds is not None:
        client_bytes = plan_fit(plan, settings._replace(size_bounds=None), metric).client_bytes
        return FitPlan(None, None, max(client_bytes, estimate_bounded_bytes(plan.shape, settings.n_clusters)))
    shape, n_clusters, is_seeded = plan.shape, settings.n_clusters, isinstance(settings.init, str)
    center_bytes = 8 * n_clusters * shape.feature_count
    gathered_bytes = 0 if plan.is_in_memory else shape.row_count * shape.row_bytes
    if settings.algorithm != "auto":
        row_count = _SEEDING_ROWS_PER_CENTER.get(str(settings.init), 1) * n_clusters if is_seeded else 0
        client_bytes = _LLOYD_CENTER_COPIES * center_bytes + estimate_sample_bytes(shape, n_clusters, row_count)
        return FitPlan(None, None, client_bytes + gathered_bytes * (settings.algorithm == "hartigan"))
    schedule = plan_schedule(plan, metric or Euclidean(), settings.init, n_clusters, settings.tol)
    pass_count, max_pass_count = (settings.n_init * count for count in schedule.predict_passes(plan))
    row_count = schedule.budget.sample_rows
    if schedule.region_passes:
        return FitPlan(pass_count, max_pass_count, _estimate_region_bytes(plan, n_clusters))
    if n_clusters == 1 or not (is_seeded or row_count < shape.row_count):
        known_count = 2 if n_clusters == 1 else None
        return FitPlan(known_count, known_count, _LLOYD_CENTER_COPIES * center_bytes)
    if row_count < shape.row_count:
        row_bytes = estimate_sample_bytes(shape, n_clusters, row_count)
    else:
        row_bytes = gathered_bytes + estimate_sample_bytes(shape, n_clusters, row_count) / 2
    search_bytes = min(_MAX_SEARCH_BYTES, 8 * _SEARCH_COSTS_PER_CENTER * n_clusters * row_count)
    return FitPlan(pass_count, max_pass_count, row_bytes + search_bytes + _SEARCH_CENTER_COPIES * center_bytes)


def standardize_points(points: Points, checkpoint: Checkpoint) -> None:
    """Give `points` the metric in which each feature that is not constant has unit variance."""
    if not (state := checkpoint.restore()):
        checkpoint.save(**(state := {"scale": compute_scale(points)}))
    variances = state.get("variances")  # in checkpoints of format version 1
    scale = state["scale"] if variances is None else np.sqrt(np.where(variances > 0, variances, 1.0))
    points.metric = type(points.metric)(scale)


def _run_once(
    points: Points, settings: Settings, seed: int, checkpoint: Checkpoint, observe: Observer | None
) -> Clustering:
    n_clusters, init, algorithm, _, max_iter, tol, size_bounds = settings
    if size_bounds is not None:
        unbounded, is_automatic = settings._replace(size_bounds=None), algorithm == "auto"
        may_swap = is_automatic and isinstance(init, str)
        run = BoundedRun(points, size_bounds, is_automatic, may_swap, max_iter, tol, seed, observe)
        return run.run(partial(_run_once, points, unbounded, seed), checkpoint)
    if algorithm == "auto":
        return run_auto(points, init, n_clusters, max_iter, tol, seed, checkpoint, observe)
    if state := checkpoint.restore():
        centers = Centers(state["centers"], points.metric)
    else:
        centers = choose_initial_centers(points, init, n_clusters, seed, checkpoint.enter("seeding"))
        checkpoint.save(centers=centers.values)
    if algorithm == "hartigan":
        return run_hartigan(points, centers, max_iter, observe, checkpoint.enter("hartigan"))
    return run_lloyd(points, centers, max_iter, tol, checkpoint.enter("lloyd"), observe)


def run_restarts(
    points: Points, settings: Settings, seed: int, checkpoint: Checkpoint, observe: Observer | None
) -> Clustering:
    """Return the clustering of lowest inertia. The first run does not depend on `settings.n_init`."""
    best, best_labels, first_run = None, None, 0
    if state := checkpoint.restore():
        best, first_run = Clustering.unpack(state, points), int(state["run_count"])
        best = best._replace(centers=BalancedCenters.unpack(state, best.centers))
    for run in range(first_run, settings.n_init):
        clustering = _run_once(points, settings, derive_seed(seed, "run", run), checkpoint.enter("run"), observe)
        if best is None or clustering.inertia < best.inertia * (1 - _ROUNDING_MARGIN):
            best, best_labels = clustering, points.latest_labels
        if run + 1 < settings.n_init:
            rules = best.centers.pack() if isinstance(best.centers, BalancedCenters) else {}
            checkpoint.save(run_count=run + 1, **best.pack(), **rules)
    assert best is not None
    points.latest_labels = best_labels
    return best
