"""``algorithm="auto"``: search on a weighted sample, then verify and finish on all rows."""

import numpy as np

from daskmeans.algorithms.auto.budget import Budget, plan_budget
from daskmeans.algorithms.auto.search import refine_centers, search_centers
from daskmeans.algorithms.auto.training import open_training_set
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.lloyd import Clustering, Observer, run_lloyd
from daskmeans.algorithms.sampling import count_affordable_rows
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import Points

# A full inertia this far above the sample's estimate means that the sample missed costly rows.
_MAX_ESTIMATE_ERROR = 0.03
_MAX_SAMPLE_COUNT = 3


def _train_centers(
    points: Points,
    init: str | Centers,
    previous: Centers | None,
    n_clusters: int,
    budget: Budget,
    tol: float,
    seed: int,
    checkpoint: Checkpoint,
) -> tuple[Centers, tuple[float, ...]]:
    training = open_training_set(points, n_clusters, budget.sample_rows, seed, previous, checkpoint)
    if isinstance(init, Centers):  # Moving given centers between clusters would lose their order.
        return refine_centers(training, previous or init, budget, tol)
    centers, estimates = search_centers(training, previous or init, n_clusters, budget, seed)
    centers, refined_estimates = refine_centers(training, centers, budget, tol)
    return centers, (*estimates, *refined_estimates)


def run_auto(
    points: Points,
    init: str | np.ndarray,
    n_clusters: int,
    max_iter: int,
    tol: float,
    seed: int,
    checkpoint: Checkpoint,
    observe: Observer | None,
) -> Clustering:
    if n_clusters == 1:  # The mean is exact after one pass.
        first = points.build_centers(np.ones((1, points.feature_count)))
        return run_lloyd(points, first, max_iter, 1e-15, checkpoint, observe)
    budget = plan_budget(points.shape, n_clusters, tol)
    start = init if isinstance(init, str) else points.build_centers(init)
    is_sampled = budget.sample_rows < points.row_count
    attempt, centers, is_trained = 0, None, False
    estimates: tuple[float, ...] = ()
    if state := checkpoint.restore():
        attempt, centers = int(state["attempt"]), Centers(state["centers"], points.metric)
        estimates, is_trained = tuple(state["estimates"].tolist()), bool(state["is_trained"])

    def is_underestimated(clustering: Clustering) -> bool:
        """Return whether the first pass shows that the sample missed costly rows, beyond its own bias."""
        training_bias = 4 * n_clusters / min(budget.sample_rows, count_affordable_rows(points.shape, n_clusters))
        can_retry = is_sampled and attempt + 1 < _MAX_SAMPLE_COUNT and len(clustering.history) == 1
        return can_retry and clustering.inertia > (1 + _MAX_ESTIMATE_ERROR + training_bias) * estimates[-1]

    def observe_pass(clustering: Clustering) -> bool:
        return is_underestimated(clustering) or (observe is not None and observe(clustering))

    while True:
        if centers is None or not is_trained:
            sample_seed, stage = derive_seed(seed, attempt), checkpoint.enter("sample")
            centers, estimates = _train_centers(points, start, centers, n_clusters, budget, tol, sample_seed, stage)
            checkpoint.save(attempt=attempt, centers=centers.values, estimates=estimates, is_trained=True)
        clustering = run_lloyd(
            points, centers, max_iter, tol, checkpoint.enter("lloyd"), observe_pass, has_momentum=True
        )
        if not is_underestimated(clustering):
            return clustering._replace(estimates=estimates)
        attempt, centers, is_trained = attempt + 1, clustering.centers, False
        checkpoint.save(attempt=attempt, centers=centers.values, estimates=estimates, is_trained=False)
