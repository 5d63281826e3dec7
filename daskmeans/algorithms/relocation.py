"""Relocation of empty clusters to the costliest rows, as in scikit-learn."""

from typing import NamedTuple

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.base import Points, Reduction
from daskmeans.points.segment import Segment
from daskmeans.rows import RowSet, concatenate_row_sets, densify

_MIN_REMAINING_WEIGHT = 1e-9  # of the row that leaves a cluster; less is the rounding of a cluster that it empties


class _CostliestRows(NamedTuple):
    """At most `limit` rows in index order, with their labels and costs."""

    rows: RowSet
    labels: np.ndarray
    costs: np.ndarray
    limit: int

    def merge(self, other: _CostliestRows) -> _CostliestRows:
        rows = concatenate_row_sets([self.rows, other.rows])
        order = np.argsort(np.concatenate([self.rows.indices, other.rows.indices]))
        labels = np.concatenate([self.labels, other.labels])[order]
        costs = np.concatenate([self.costs, other.costs])[order]
        kept = np.sort(np.argsort(-costs, kind="stable")[: self.limit])
        return _CostliestRows(rows.select(kept), labels[kept], costs[kept], self.limit)


def _find_costliest_rows(segment: Segment, argument: tuple[Centers, int]) -> _CostliestRows:
    centers, limit = argument
    labels, costs, _ = segment.assign(centers, with_costs=True)
    costs = np.where((labels >= 0) & (segment.weights > 0 if len(segment.weights) else True), costs, 0)
    rank = max(len(costs) - limit, 0)
    candidates = np.flatnonzero((costs >= np.partition(costs, rank)[rank]) & (costs > 0))
    kept = np.sort(candidates[np.argsort(-costs[candidates], kind="stable")[:limit]])
    return _CostliestRows(RowSet(segment.get_indices(kept), *segment.take(kept)), labels[kept], costs[kept], limit)


def relocate_empty_clusters(points: Points, centers: Centers, statistics: Statistics) -> np.ndarray | None:
    """Return updated centers in which the costliest rows have left their clusters for the empty ones, if any can."""
    empty = np.flatnonzero(statistics.weights == 0)
    found = points.map_reduce(Reduction("relocate", _find_costliest_rows, _CostliestRows.merge, (centers, len(empty))))
    if not len(found.costs):
        return None
    means, weights = statistics.compute_update(centers).means, statistics.weights.copy()
    rows = points.metric.project(densify(found.rows.rows))
    for target, index in zip(empty, np.argsort(-found.costs, kind="stable"), strict=False):
        label, weight = found.labels[index], found.rows.weights[index]
        weights[label] -= weight
        if weights[label] > _MIN_REMAINING_WEIGHT * weight:
            means[label] += (means[label] - rows[index]) * (weight / weights[label])
        means[target] = rows[index]
    return points.metric.project(means)
