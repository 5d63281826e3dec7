"""Clusterings for several numbers of clusters, from one sample and shared passes."""

from collections.abc import Iterator

from daskmeans.algorithms.auto.budget import plan_budget
from daskmeans.algorithms.auto.search import refine_centers, search_centers, seed_centers
from daskmeans.algorithms.auto.training import TrainingSet, open_training_set
from daskmeans.algorithms.checkpoint import NO_CHECKPOINT
from daskmeans.algorithms.lloyd import Clustering, run_lloyd
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.algorithms.selection.evaluation import evaluate_centers
from daskmeans.algorithms.selection.steps import add_clusters, fit_single_cluster, remove_clusters, run_short_lloyd
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import Points
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import RowShape

# Each candidate inherits the search of the next larger one, so on large data they share this many fits' trials.
_SHARED_FIT_COUNT = 12


def _grow_candidates(points: MemoryPoints, counts: list[int], seed: int) -> dict[int, Clustering]:
    """Return a clustering for each of `counts` that recursive splits reach."""
    clustering, grown = fit_single_cluster(points), dict[int, Clustering]()
    for count in counts:
        while missing_count := count - len(clustering.centers):
            if (larger := add_clusters(points, clustering, missing_count, seed)) is None:
                return grown
            clustering = larger
        grown[count] = clustering
    return grown


def _search_candidates(
    training: TrainingSet, shape: RowShape, counts: list[int], tol: float, seed: int
) -> Iterator[Centers]:
    """Yield centers for `counts` from the largest down, each searched from the best of merges, splits and k-means++."""
    budget = plan_budget(shape, counts[-1], tol)
    points = training.get_points(budget.search_rows)
    centers, _ = search_centers(training, "k-means||", counts[-1], budget, seed)
    previous = run_lloyd(points, centers, 0, tol)
    grown = _grow_candidates(points, counts[:-1], seed)
    yield refine_centers(training, centers, budget, tol)[0]
    for count in reversed(counts[:-1]):
        merged, count_seed = remove_clusters(points, previous, count), derive_seed(seed, count)
        seeded = run_short_lloyd(points, seed_centers(training, "k-means||", count, budget, count_seed))
        start = min(merged, grown.pop(count, merged), seeded, key=lambda each: each.updated_inertia)
        budget = plan_budget(shape, count, tol)
        if budget.trial_passes and not budget.is_small:
            pass_count = max(budget.trial_passes * _SHARED_FIT_COUNT // len(counts), 1)
            budget = budget._replace(trial_passes=min(pass_count, budget.trial_passes))
        centers, _ = search_centers(training, start.get_updated_centers(), count, budget, count_seed)
        previous = run_lloyd(points, centers, 0, tol)
        yield refine_centers(training, centers, budget, tol)[0]


def run_sweep(points: Points, counts: list[int], tol: float, seed: int) -> list[Clustering]:
    """Return a clustering of all rows for each of the increasing `counts`, in two passes."""
    sample_rows = plan_budget(points.shape, counts[-1], tol).sample_rows
    training = open_training_set(points, counts[-1], sample_rows, seed, None, NO_CHECKPOINT)
    candidates = [
        Centers(each.values, each.metric) for each in _search_candidates(training, points.shape, counts, tol, seed)
    ]
    return evaluate_centers(points, candidates[::-1])
