"""Lloyd's algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from daskmeans.io.checkpoint import NO_CHECKPOINT, Checkpoint
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction, RowSet, concatenate_row_sets, densify
from daskmeans.points.centers import Centers, order_centers
from daskmeans.points.segment import Segment
from daskmeans.points.statistics import Statistics, Update

# A gain below this fraction of a cluster's cost is the rounding of its sums. One changed label gains more in any
# cluster of under 10**11 rows.
_ROUNDING_GAIN = 1e-24


class Clustering(NamedTuple):
    """Centers and their statistics.

    `history` has the inertia and the next update's gain of every pass, and `estimates` the inertia after each
    improvement that a preceding search found.
    """

    centers: Centers
    statistics: Statistics
    history: list[tuple[float, float]]
    estimates: tuple[float, ...] = ()

    @property
    def inertia(self) -> float:
        return self.statistics.inertia

    def pack(self) -> dict[str, Any]:
        """Return plain arrays for a checkpoint."""
        counts = self.statistics.omitted_count, self.statistics.partly_missing_count
        arrays = {"centers": self.centers.values, "totals": self.statistics.totals, "counts": counts}
        return arrays | {"history": self.history, "estimates": self.estimates}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], points: Points) -> Clustering:
        statistics = Statistics(arrays["totals"], points.source.is_sparse, *arrays["counts"].tolist())
        history = list(map(tuple, arrays["history"].tolist()))
        return cls(Centers(arrays["centers"], points.metric), statistics, history, tuple(arrays["estimates"].tolist()))


type Observer = Callable[[Clustering], bool]
"""Called after each pass; true stops the iteration."""


def is_fixed_point(centers: Centers, statistics: Statistics, update: Update) -> bool:
    """Return whether the update only reflects rounding, which is the case once the labels are stable."""
    is_settled = update.gains <= _ROUNDING_GAIN * statistics.costs
    if is_settled.all() or (centers.metric.name == "euclidean" and centers.metric.scale is None):
        return bool(is_settled.all())
    # Scaling and projection round each coordinate again, so the last bits can cycle.
    return np.allclose(update.values[~is_settled], centers.values[~is_settled], rtol=2**-49, atol=0)


class _CostliestRows(NamedTuple):
    """At most `limit` rows in index order, with their labels and costs."""

    rows: RowSet
    labels: np.ndarray
    costs: np.ndarray
    limit: int

    def merge(self, other: _CostliestRows) -> _CostliestRows:
        rows = concatenate_row_sets([self.rows, other.rows])
        order = np.argsort(np.concatenate([self.rows.indices, other.rows.indices]))
        labels, costs = (
            np.concatenate([self.labels, other.labels])[order],
            np.concatenate([self.costs, other.costs])[order],
        )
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
        if weights[label] > 1e-9 * weight:
            means[label] += (means[label] - rows[index]) * (weight / weights[label])
        means[target] = rows[index]
    return points.metric.project(means)


def enable_bounds(centers: Centers) -> Centers:
    if centers.order is not None:
        return centers
    return Centers(centers.values, centers.metric, order_centers(centers.values, centers.metric))


def run_lloyd(
    points: Points,
    centers: Centers,
    max_iter: int,
    tol: float,
    checkpoint: Checkpoint = NO_CHECKPOINT,
    observe: Observer | None = None,
) -> Clustering:
    """Update the centers at most `max_iter` times, until an update would gain at most `tol` times the inertia.

    The last pass evaluates the returned centers.
    """
    history: list[tuple[float, float]] = []
    relocation_inertia = np.inf
    if state := checkpoint.restore():
        centers, history = Centers(state["centers"], points.metric), list(map(tuple, state["history"].tolist()))
        relocation_inertia = float(state["relocation_inertia"])
    if not points.source.is_sparse:
        centers = enable_bounds(centers)
    while True:
        statistics = points.compute_statistics(centers)
        if not statistics.weights.any():
            raise ValueError(NO_ROWS_MESSAGE)
        update, inertia = statistics.compute_update(centers), statistics.inertia
        gain = float(update.gains.sum())
        history.append((inertia, gain))
        clustering = Clustering(centers, statistics, history)
        if (observe is not None and observe(clustering)) or len(history) > max_iter:
            return clustering
        values = None
        # Relocation lowers the inertia unless the costs are rounding errors, with which it would cycle.
        if 0 < inertia < relocation_inertia and not statistics.weights.all():
            values, relocation_inertia = relocate_empty_clusters(points, centers, statistics), inertia
        if values is None and (gain <= tol * inertia or is_fixed_point(centers, statistics, update)):
            return clustering
        centers = centers.move_to(update.values if values is None else values)
        checkpoint.save(centers=centers.values, history=history, relocation_inertia=relocation_inertia)
