"""Two-way splits and pairwise merges of clusters, with their effect on the inertia."""

from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.kernels.moves import find_partners
from daskmeans.kernels.random import draw_members, draw_uniforms
from daskmeans.points.base import Points, Reduction
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads
from daskmeans.points.segment import Segment

_OUTLIER_COST_RATIO = 20  # to the cluster's mean cost; 4.5 standard deviations in one dimension
_MAX_MATRIX_BYTES = 4 * 2**20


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
    values = halves.compute_update(copies).values
    parents = Statistics(halves.totals[::2] + halves.totals[1::2], halves.is_sparse)
    update = parents.compute_update(centers)
    if len(clusters := np.flatnonzero(members[:, 1] * parents.weights > _OUTLIER_COST_RATIO * parents.costs)):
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
    return Centers(values, centers.metric)


def merge_pair(values: np.ndarray, weights: np.ndarray, cluster: int, partner: int) -> None:
    """Move `partner` to the weighted mean of both centers, and add the weight of `cluster` to it."""
    weights[partner] += weights[cluster]
    values[partner] += weights[cluster] / weights[partner] * (values[cluster] - values[partner])


class Merges(NamedTuple):
    """For each cluster: the cheapest one to merge it with, and Ward's estimate of the inertia that this adds."""

    partners: np.ndarray
    costs: np.ndarray


def propose_merges(centers: Centers, weights: np.ndarray) -> Merges:
    weights, count = np.ascontiguousarray(weights), len(centers)
    merges = Merges(np.empty(count, np.int64), np.empty(count))
    rows = MemoryPoints.from_rows(centers.values, None, centers.metric, 4 * count)
    step = max(_MAX_MATRIX_BYTES // (8 * count), 16)

    def find_segment_partners(segment: Segment) -> None:
        for start in range(0, len(segment), step):
            part = segment.slice_rows(start, start + step)
            part.compute_costs(centers, False, costs := np.empty((len(part), count)))
            find_partners(costs, weights, part.positions.start, *merges)

    list(map_threads(find_segment_partners, rows.blocks[0]))
    return merges
