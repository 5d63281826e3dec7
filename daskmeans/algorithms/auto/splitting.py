"""Two-way splits and pairwise merges of clusters, with their effect on the inertia."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.kernels.partition import ROUNDING_MARGIN
from daskmeans.kernels.random import draw_members, draw_uniforms
from daskmeans.kernels.swaps import OUTLIER_COST_RATIO
from daskmeans.points.base import Points, Reduction
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads
from daskmeans.points.row_maps import fill_costs
from daskmeans.points.segment import Segment

_MAX_ALL_PAIRS_CENTERS = 512  # Beyond this, the k * k costs between centers rival a pass over the search rows.
_MERGE_NEIGHBOR_COUNT = 8  # Ward's cost grows with the distance, so a cheap merge is with one of the nearest centers.


class Splits(NamedTuple):
    """For each cluster: two children, their weights and costs, and the inertia that the split saves."""

    children: np.ndarray  # (k, 2, d)
    weights: np.ndarray  # (k, 2)
    costs: np.ndarray  # (k, 2)
    gains: np.ndarray


class _Halves(NamedTuple):
    statistics: Statistics
    members: np.ndarray  # per cluster: the priority, cost and index of a row drawn in proportion to its cost

    def merge(self, other: _Halves) -> _Halves:
        members = np.where(other.members[:, :1] > self.members[:, :1], other.members, self.members)
        return _Halves(self.statistics.merge(other.statistics), members)


def _sum_halves(segment: Segment, argument: tuple[Centers, Centers, int]) -> _Halves:
    parents, copies, seed = argument
    labels, indices = segment.get_labels(parents), segment.get_indices()
    halves = 2 * labels + (draw_uniforms(seed, indices) < 0.5)
    _, costs, statistics = segment.accumulate(halves, copies, with_costs=True, with_totals=True)
    uniforms = draw_uniforms(derive_seed(seed, "member"), indices)
    return _Halves(statistics, draw_members(uniforms, labels, costs, segment.weights, indices, len(parents)))


def _sum_children(segment: Segment, argument: tuple[Centers, Centers]) -> Statistics:
    parents, children = argument
    return segment.assign_children(segment.get_labels(parents), children, 2, with_totals=True).statistics


def propose_splits(points: Points, centers: Centers, seed: int, step_count: int = 3) -> Splits:
    """Run `step_count` steps of 2-means in every cluster at once, at two distances per row and step.

    The children start at the means of random halves, which leads to a split across the widest direction. That split
    would overlook a few distant rows, so a child starts at a row drawn in proportion to its cost if that is one.
    """
    copies = Centers(np.repeat(centers.values, 2, axis=0), points.metric)
    halves, members = points.map_reduce(Reduction("split", _sum_halves, _Halves.merge, (centers, copies, seed)))
    values, half_gains, _ = halves.compute_update(copies)
    parents = Statistics(halves.totals[::2] + halves.totals[1::2], halves.is_sparse)
    update = parents.compute_update(centers)
    has_outlier = members[:, 1] * parents.weights > OUTLIER_COST_RATIO * parents.costs
    # The halves of a few distinct rows can have the same mean, from which 2-means would not move.
    has_equal_halves = half_gains[::2] + half_gains[1::2] - update.gains < ROUNDING_MARGIN * parents.costs
    if len(clusters := np.flatnonzero(has_outlier | (has_equal_halves & (members[:, 0] > 0)))):
        clusters = clusters[np.argsort(members[clusters, 2])]
        outliers = points.take(members[clusters, 2].astype(np.int64)).rows
        values[2 * clusters], values[2 * clusters + 1] = update.values[clusters], points.build_centers(outliers).values
    for _step in range(step_count):
        children = Centers(values, points.metric)
        statistics = points.map_reduce(Reduction("split", _sum_children, Statistics.merge, (centers, children)))
        values, gains, _ = statistics.compute_update(children)
    costs, weights = np.maximum(statistics.costs - gains, 0).reshape(-1, 2), statistics.weights.reshape(-1, 2)
    gains = np.where(weights.all(axis=1), parents.costs - update.gains - costs.sum(axis=1), 0.0)
    return Splits(values.reshape(len(centers), 2, -1), weights, costs, gains)


def split_centers(centers: Centers, splits: Splits, clusters: np.ndarray) -> Centers:
    """Replace each of `clusters` by its first child, and append the second children."""
    values = np.concatenate([centers.values, splits.children[clusters, 1]])
    values[clusters] = splits.children[clusters, 0]
    return centers.derive(values)


def merge_pair(values: np.ndarray, weights: np.ndarray, cluster: int, partner: int) -> None:
    """Move `partner` to the weighted mean of both centers, and add the weight of `cluster` to it."""
    weights[partner] += weights[cluster]
    values[partner] += weights[cluster] / weights[partner] * (values[cluster] - values[partner])


class Merges(NamedTuple):
    """For each cluster: the cheapest one to merge it with, and Ward's estimate of the inertia that this adds."""

    partners: np.ndarray
    costs: np.ndarray


def _find_neighbors(rows: MemoryPoints, centers: Centers) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `rows`, the indices of all `centers` or of the nearest few, and its costs to them."""
    if len(centers) <= _MAX_ALL_PAIRS_CENTERS:
        costs = rows.map_rows(fill_costs, centers, np.float64, len(centers))
        return np.broadcast_to(np.arange(len(centers)), costs.shape), costs
    labels = np.empty((rows.row_count, _MERGE_NEIGHBOR_COUNT + 1), np.int32)  # A center is its own nearest.
    costs = np.empty(labels.shape)

    def fill_segment(segment: Segment) -> None:
        part = slice(segment.positions.start, segment.positions.stop)
        centers.get_assigner(segment.rows).find_nearest(segment.rows, labels[part], costs[part])

    list(map_threads(fill_segment, rows.list_segments()))
    return labels, costs


def propose_merges(centers: Centers, weights: np.ndarray) -> Merges:
    """A cluster without weight is nobody's partner. One without a partner has an infinite cost."""
    clusters, targets = np.arange(len(centers)), np.flatnonzero(weights > 0)
    if not len(targets):
        return Merges(clusters, np.full(len(centers), np.inf))
    rows = MemoryPoints.from_rows(centers.values, None, centers.metric, len(centers))
    labels, costs = _find_neighbors(rows, centers.derive(centers.values[targets]))
    partners = targets[labels]
    costs *= weights[partners] / (weights[partners] + weights[:, None]) * weights[:, None]
    costs[partners == clusters[:, None]] = np.inf
    best = clusters, costs.argmin(axis=1)
    return Merges(partners[best], costs[best])


def list_disjoint_merges(merges: Merges, is_used: np.ndarray) -> Iterator[int]:
    """Yield clusters from the cheapest merge upwards, skipping used ones and marking each pair in `is_used`."""
    for cluster in np.argsort(merges.costs, kind="stable").tolist():
        if merges.costs[cluster] < np.inf and not (is_used[cluster] or is_used[merges.partners[cluster]]):
            is_used[cluster] = is_used[merges.partners[cluster]] = True
            yield cluster


def merge_cheapest(centers: Centers, weights: np.ndarray, n_clusters: int, factors: Any = 1.0) -> Centers:
    """Merge pairs of clusters until `n_clusters` remain. `factors` scale each cluster's cost in the first round."""
    while len(centers) > n_clusters:
        merges, values, weights = propose_merges(centers, weights), centers.values.copy(), weights.copy()
        merges, factors = merges._replace(costs=merges.costs * factors), 1.0
        removed = list(islice(list_disjoint_merges(merges, np.zeros(len(values), bool)), len(values) - n_clusters))
        for cluster in removed:
            merge_pair(values, weights, cluster, merges.partners[cluster])
        centers = centers.derive(centers.metric.project(np.delete(values, removed, 0)))
        weights = np.delete(weights, removed)
    return centers
