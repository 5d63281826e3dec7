"""Two-way splits and pairwise merges of clusters, with their effect on the inertia."""

from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.lloyd import compute_update
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.kernels.moves import choose_members, find_partners
from daskmeans.points.base import Points, Reduction, densify
from daskmeans.points.centers import Centers
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads
from daskmeans.points.segment import Segment
from daskmeans.points.statistics import Statistics

# The second child starts this fraction of the way to a member, so the first split passes through the center.
_CHILD_OFFSET = 0.01
_MAX_MATRIX_BYTES = 4 * 2**20


class Splits(NamedTuple):
    """For each cluster: two children, their weights and costs, and the inertia that the split saves."""

    children: np.ndarray  # (k, 2, d)
    weights: np.ndarray  # (k, 2)
    costs: np.ndarray  # (k, 2)
    gains: np.ndarray


class _Members(NamedTuple):
    """One row of each cluster, drawn in proportion to its cost."""

    priorities: np.ndarray
    indices: np.ndarray

    def merge(self, other: _Members) -> _Members:
        is_other = other.priorities > self.priorities
        return _Members(np.maximum(self.priorities, other.priorities), np.where(is_other, other.indices, self.indices))


def _draw_members(segment: Segment, argument: tuple[Centers, int]) -> _Members:
    centers, seed = argument
    labels, costs, _ = segment.assign(centers, with_costs=True)
    return _Members(*choose_members(seed, segment.get_indices(), labels, costs, segment.weights, len(centers)))


def _sum_children(segment: Segment, argument: tuple[Centers, Centers]) -> Statistics:
    parents, children = argument
    return segment.assign_children(segment.get_labels(parents), children, 2, with_totals=True).statistics


def propose_splits(points: Points, centers: Centers, statistics: Statistics, seed: int, step_count: int = 3) -> Splits:
    """Run `step_count` steps of 2-means inside every cluster at once. A step costs two distances per row."""
    members = points.map_reduce(
        Reduction("split", _draw_members, _Members.merge, (centers, derive_seed(seed, "split")))
    )
    values = np.repeat(centers.values, 2, axis=0)
    if len(clusters := np.flatnonzero(members.priorities > 0)):
        clusters = clusters[np.argsort(members.indices[clusters])]
        rows = points.metric.project(densify(points.take(members.indices[clusters]).rows))
        values[2 * clusters + 1] += _CHILD_OFFSET * (rows - centers.values[clusters])
    values = points.metric.project(values)
    for _ in range(step_count):
        children = Centers(values, points.metric)
        child_statistics = points.map_reduce(Reduction("split", _sum_children, Statistics.merge, (centers, children)))
        values, child_gains = compute_update(children, child_statistics)
    costs = np.maximum(child_statistics.costs - child_gains, 0).reshape(-1, 2)
    gains = statistics.costs - compute_update(centers, statistics).gains - costs.sum(axis=1)
    return Splits(values.reshape(len(centers), 2, -1), child_statistics.weights.reshape(-1, 2), costs, gains)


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
            part = segment.select(slice(start, start + step))
            part.compute_all_costs(centers, False, costs := np.empty((len(part), count)))
            find_partners(costs, weights, part.positions.start, *merges)

    list(map_threads(find_segment_partners, rows.blocks[0]))
    return merges
