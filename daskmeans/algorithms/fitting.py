"""One fit: standardization, restarts and the choice of the algorithm."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.driver import run_auto
from daskmeans.algorithms.balancing.driver import BoundedRun
from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.hartigan import run_hartigan
from daskmeans.algorithms.lloyd import Clustering, Observer, run_lloyd
from daskmeans.algorithms.moments import compute_scale
from daskmeans.algorithms.seeding import choose_initial_centers
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.candidates import BalancedCenters
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import Points


class Settings(NamedTuple):
    """Validated parameters, with the same meaning as the estimator's."""

    n_clusters: int
    init: str | np.ndarray
    algorithm: str
    n_init: int
    max_iter: int
    tol: float
    size_bounds: SizeBounds | None = None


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
        return run_hartigan(points, centers, max_iter, observe)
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
        # The margin keeps the rounding of sums, which depends on the chunking, from choosing among equal runs.
        if best is None or clustering.inertia < best.inertia * (1 - 1e-11):
            best, best_labels = clustering, points.latest_labels
        if run + 1 < settings.n_init:
            rules = best.centers.pack() if isinstance(best.centers, BalancedCenters) else {}
            checkpoint.save(run_count=run + 1, **best.pack(), **rules)
    assert best is not None
    points.latest_labels = best_labels
    return best
