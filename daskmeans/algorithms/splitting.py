"""Two-way splits and pairwise merges of clusters, with their effect on the inertia."""

from typing import NamedTuple

import numpy as np

from daskmeans.kernels.moves import find_partners
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import Points, Reduction
from daskmeans.points.centers import Centers
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads
from daskmeans.points.segment import Segment
from daskmeans.points.statistics import Statistics

_MAX_MATRIX_BYTES = 4 * 2**20


class Splits(NamedTuple):
    """For each cluster: two children, their weights and costs, and the inertia that the split saves."""

    children: np.ndarray  # (k, 2, d)
    weights: np.ndarray  # (k, 2)
    costs: np.ndarray  # (k, 2)
    gains: np.ndarray


def _sum_children(segment: Segment, argument: tuple[Centers, Centers, int | None]) -> Statistics:
    parents, children, seed = argument
    labels = segment.get_labels(parents)
    if seed is not None:
        labels = 2 * labels + (draw_uniforms(seed, segment.get_indices()) < 0.5)
    return segment.assign_children(labels, children, 2 if seed is None else 1, with_totals=True).statistics


def propose_splits(points: Points, centers: Centers, seed: int, step_count: int = 3) -> Splits:
    """Halve every cluster at random, and run `step_count` steps of 2-means in all of them at once.

    A step costs two distances per row, whatever the number of clusters.
    """
    values = np.repeat(centers.values, 2, axis=0)
    for step in range(step_count + 1):
        children = Centers(values, points.metric)
        argument = centers, children, None if step else seed
        statistics = points.map_reduce(Reduction("split", _sum_children, Statistics.merge, argument))
        values, gains, _ = statistics.compute_update(children)
        if not step:
            parent_costs = _measure_parent_costs(centers, statistics)
    costs = np.maximum(statistics.costs - gains, 0).reshape(-1, 2)
    weights = statistics.weights.reshape(-1, 2)
    gains = np.where(weights.all(axis=1), parent_costs - costs.sum(axis=1), 0.0)
    return Splits(values.reshape(len(centers), 2, -1), weights, costs, gains)


def _measure_parent_costs(centers: Centers, halves: Statistics) -> np.ndarray:
    """Return each cluster's cost about its mean, from the statistics of its halves about its center."""
    statistics = Statistics(halves.totals[::2] + halves.totals[1::2], halves.is_sparse)
    return statistics.costs - statistics.compute_update(centers).gains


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
            part.compute_all_costs(centers, False, costs := np.empty((len(part), count)))
            find_partners(costs, weights, part.positions.start, *merges)

    list(map_threads(find_segment_partners, rows.blocks[0]))
    return merges
