"""Passes that evaluate several sets of centers at once, so that each row is read once for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.lloyd import Clustering, build_clustering, run_lloyd
from daskmeans.algorithms.priority import PrioritySample, Request, sample_segment
from daskmeans.algorithms.selection import scores as formulas
from daskmeans.algorithms.selection.consensus import Scores, choose_candidate
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.base import Points, Reduction
from daskmeans.points.local import assign_rows
from daskmeans.points.segment import Segment

_SAMPLE_MARGIN = 1.25  # Segments emit this many times the rows that the sample needs.


def _sum_each(segment: Segment, candidates: list[Centers]) -> list[Statistics]:
    return [segment.assign(centers, with_totals=True).statistics for centers in candidates]


def _merge_each(left: list[Statistics], right: list[Statistics]) -> list[Statistics]:
    return list(map(Statistics.merge, left, right, strict=True))


def evaluate_centers(points: Points, candidates: list[Centers]) -> list[Clustering]:
    """Return the clustering of all rows by each of `candidates`, in one pass."""
    statistics = points.map_reduce(Reduction("evaluate", _sum_each, _merge_each, candidates))
    return list(map(build_clustering, candidates, statistics, strict=True))


def converge_clustering(points: Points, clustering: Clustering, max_iter: int, tol: float) -> Clustering:
    """Continue from `clustering`, which is the first iteration on `points`. Returns it unchanged if it meets `tol`."""
    if clustering.gain <= tol * clustering.inertia or clustering.is_fixed_point():
        return clustering
    converged = run_lloyd(points, clustering.get_updated_centers(), max_iter - 1, tol, has_momentum=True)
    return converged._replace(history=clustering.history + converged.history)


def converge_best_candidate(
    points: Points,
    clusterings: list[Clustering],
    scores: Scores,
    score: Callable[[list[Clustering]], Scores],
    criterion: str,
    max_iter: int,
    tol: float,
) -> int | None:
    """Return the index of the best candidate, after it has converged on all rows, or None if no score is defined.

    Updates `clusterings` and `scores`. New scores can favor another candidate, which then converges too.
    """
    counts, visited = np.array([len(each.centers) for each in clusterings]), set()
    while (best := choose_candidate(counts, scores, criterion)) is not None and best not in visited:
        visited.add(best)
        if (converged := converge_clustering(points, clusterings[best], max_iter, tol)) is not clusterings[best]:
            clusterings[best] = converged
            for name, (value,) in score([converged]).items():
                scores[name][best] = value
    return best


class _Spreads(NamedTuple):
    """Weighted sums of the distances to the means, and the sample for the silhouette."""

    distances: np.ndarray  # per cluster of each candidate
    squares: np.ndarray  # per candidate
    sample: PrioritySample

    def merge(self, other: _Spreads) -> _Spreads:
        return _Spreads(self.distances + other.distances, self.squares + other.squares, self.sample.merge(other.sample))


def _sum_spreads(segment: Segment, argument: tuple[list[tuple[Centers, Centers]], Request]) -> _Spreads:
    candidates, request = argument
    distances, squares = [], []
    for centers, means in candidates:
        labels, costs, statistics = segment.accumulate(segment.get_labels(centers), means, with_costs=True)
        valid = labels >= 0 if statistics.omitted_count else slice(None)
        row_squares = centers.metric.convert_to_squares(costs[valid])
        row_distances = np.sqrt(row_squares)
        if len(segment.weights):
            row_squares, row_distances = row_squares * segment.weights[valid], row_distances * segment.weights[valid]
        distances.append(np.bincount(labels[valid], row_distances, len(centers)))
        squares.append(row_squares.sum())
    return _Spreads(np.concatenate(distances), np.array(squares), sample_segment(segment, labels, costs, request))


def _score_sample(sample: PrioritySample, candidates: list[Centers]) -> np.ndarray:
    ((rows, _),) = sample.compact().pieces
    if not len(rows.indices):
        return np.full(len(candidates), np.nan)
    weights, metric = sample.get_rows().weights, candidates[0].metric
    labelings = [assign_rows(rows.rows, centers)[0] for centers in candidates]
    return formulas.compute_silhouettes(rows.rows, weights, weights / np.maximum(rows.weights, 1), labelings, metric)


def score_clusterings(points: Points, clusterings: list[Clustering], sample_size: int, seed: int) -> Scores:
    """Return each score of every clustering, in one pass. The silhouette is that of at most `sample_size` rows."""
    candidates = [(each.centers, Centers(each.update.means, points.metric)) for each in clusterings]
    statistics = clusterings[-1].statistics
    is_sampled = statistics.sizes.sum() > sample_size
    thresholds = np.array([np.inf, is_sampled * statistics.weights.sum() / (_SAMPLE_MARGIN * sample_size)])
    request = Request(seed, np.ones(len(clusterings[-1].centers)), thresholds, sample_size)
    spreads = points.map_reduce(Reduction("score", _sum_spreads, _Spreads.merge, (candidates, request)))
    distances = np.split(spreads.distances, np.cumsum([len(each.centers) for each in clusterings[:-1]], dtype=int))
    return {
        "inertia": np.array([each.inertia for each in clusterings]),
        "bic": np.array(list(map(formulas.compute_bic, clusterings))),
        "calinski_harabasz": np.array(
            list(map(formulas.compute_calinski_harabasz, clusterings, spreads.squares, strict=True))
        ),
        "davies_bouldin": np.array(list(map(formulas.compute_davies_bouldin, clusterings, distances, strict=True))),
        "silhouette": _score_sample(spreads.sample.shrink(sample_size), [each.centers for each in clusterings]),
    }
