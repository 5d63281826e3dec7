"""X-means (Pelleg and Moore 2000): recursive two-way splits, judged by the BIC of the whole clustering.

The paper accepts each split by the BIC of its parent alone. That stops at a parent of many clusters, which no
single split improves, and continues in clusters that are not Gaussian. Here splits go on to the upper limit.
"""

import math

import numpy as np

from daskmeans.algorithms.auto.budget import Budget, plan_budget
from daskmeans.algorithms.auto.search import refine_centers, search_centers
from daskmeans.algorithms.auto.training import TrainingSet, open_training_set
from daskmeans.algorithms.checkpoint import NO_CHECKPOINT
from daskmeans.algorithms.lloyd import Clustering
from daskmeans.algorithms.selection.evaluation import converge_clustering, evaluate_centers
from daskmeans.algorithms.selection.scores import compute_bic, count_cluster_parameters
from daskmeans.algorithms.selection.steps import add_clusters, fit_single_cluster, remove_clusters, run_short_lloyd
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import Points
from daskmeans.points.local import MemoryPoints

_STEP_DIVISOR = 8  # A round splits at most this fraction of the clusters; single steps then locate the optimum.
_FINALIST_COUNT = 3
_FINALIST_MARGIN = 4  # times the sampling error of the BIC, which is about 1 / sqrt(sample rows) per row
# Fitting a parameter lowers a sample's deviance by about 2 against all rows (Akaike), and choosing the splits by more.
_TRAINING_BIAS = 3


class _Ranking:
    """The few clusterings of `points` with the lowest BIC, of distinct sizes. `points` stand for `row_count` rows."""

    def __init__(self, points: MemoryPoints, row_count: int) -> None:
        self.points, self.row_count = points, row_count
        self.entries: list[tuple[float, Clustering]] = []

    @property
    def best(self) -> Clustering:
        return self.entries[0][1]

    def add(self, clustering: Clustering) -> bool:
        """Return whether `clustering` is the new best."""
        count, entry = len(clustering.centers), (self._estimate_bic(clustering), clustering)
        entries = sorted([*self.entries, entry], key=lambda each: each[0])
        first = next(each for each in entries if len(each[1].centers) == count)
        self.entries = [each for each in entries if each is first or len(each[1].centers) != count][:_FINALIST_COUNT]
        return self.best is clustering

    def list_finalists(self) -> list[Clustering]:
        """Return the clusterings that the sampling error does not separate from the best."""
        error = self.best.statistics.weights.sum() * math.sqrt(1 / self.points.row_count - 1 / self.row_count)
        return [each for bic, each in self.entries if bic <= self.entries[0][0] + _FINALIST_MARGIN * error]

    def _estimate_bic(self, clustering: Clustering) -> float:
        """Return the BIC of all rows, which the weights stand for, without the fit to the sample's noise."""
        bic, statistics = compute_bic(clustering), clustering.statistics
        if self.points.row_count < self.row_count:
            # The noise of a center grows with the number of rows that each of its sampled rows stands for.
            ratios = statistics.weights / np.maximum(statistics.sizes, 1) * (self.row_count / statistics.weights.sum())
            bic += _TRAINING_BIAS * count_cluster_parameters(clustering) * np.maximum(ratios - 1, 0).sum()
        return math.inf if math.isnan(bic) else bic


def _search_cluster_count(
    training: TrainingSet, row_count: int, min_clusters: int, max_clusters: int, budget: Budget, seed: int
) -> list[Centers]:
    """Return the centers of the finalists. The search starts from one cluster, whatever `min_clusters`."""
    points = training.get_points(budget.search_rows)
    ranking, smallest = _Ranking(points, row_count), fit_single_cluster(points)
    ranking.add(clustering := smallest)
    # With under two rows per cluster the variance has too few degrees of freedom, and the closest pair decides it.
    max_clusters = max(min(max_clusters, int(smallest.statistics.weights.sum() / 2)), min_clusters)
    while (count := len(clustering.centers)) < max_clusters:
        step = min_clusters - count if count < min_clusters else min(count // _STEP_DIVISOR + 1, max_clusters - count)
        if (larger := add_clusters(points, clustering, step, seed)) is None:
            break
        ranking.add(clustering := larger)
        smallest = clustering if count < min_clusters else smallest

    searched_counts = set()
    while (count := len(ranking.best.centers)) >= min_clusters:
        best = ranking.best
        if count > 1 and ranking.add(remove_clusters(points, best, count - 1)):
            continue
        larger = add_clusters(points, best, 1, seed) if count < max_clusters else None
        if larger is not None and ranking.add(larger):
            continue
        if count in searched_counts:
            finalists = ranking.list_finalists()
            return [each.get_updated_centers() for each in finalists if len(each.centers) >= min_clusters]
        searched_counts.add(count)
        ranking.add(run_short_lloyd(points, search_centers(training, best.centers, count, budget, seed)[0]))
    # Too few distinct rows leave fewer centers than the minimum.
    centers = Centers(np.resize(smallest.update.values, (min_clusters, points.feature_count)), points.metric)
    return [search_centers(training, centers, min_clusters, budget, seed)[0]]


def run_xmeans(
    points: Points, min_clusters: int, max_clusters: int, max_iter: int, tol: float, seed: int
) -> Clustering:
    """Search on a sample, choose among the finalists in one pass over all rows, and converge."""
    budget = plan_budget(points.shape, max_clusters, tol)
    training = open_training_set(points, max_clusters, budget.sample_rows, seed, None, NO_CHECKPOINT)
    finalists = _search_cluster_count(training, points.row_count, min_clusters, max_clusters, budget, seed)
    clusterings = evaluate_centers(points, [refine_centers(training, each, budget, tol)[0] for each in finalists])
    return converge_clustering(points, min(clusterings, key=compute_bic), max_iter, 0 if budget.is_small else tol)
