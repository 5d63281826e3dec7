"""Lloyd's algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT, Checkpoint
from daskmeans.algorithms.relocation import relocate_empty_clusters
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics, Update
from daskmeans.kernels.moves import extrapolate_centers
from daskmeans.points.base import NO_ROWS_MESSAGE, Points

# A gain below this fraction of a cluster's cost is the rounding of its sums. One changed label gains more in any
# cluster of under 10**11 rows.
_ROUNDING_GAIN = 1e-24
_ROUNDING_SHIFT = 2**-49  # of a coordinate: 16 units in its last place
_MAX_BOUNDED_CENTERS = 2047  # Ordering more takes k * k steps, and their pruned search keeps no bounds.


class Clustering(NamedTuple):
    """Centers, their statistics and their next update.

    `history` has the inertia and the next update's gain of every iteration, and `estimates` the inertia after each
    improvement that a preceding search found. `round_passes` counts the passes of its mini-batch rounds.
    """

    centers: Centers
    statistics: Statistics
    update: Update
    history: tuple[tuple[float, float], ...]
    estimates: tuple[float, ...] = ()
    round_passes: int = 0

    @property
    def iteration_count(self) -> int:
        return self.round_passes + len(self.history)

    @property
    def inertia(self) -> float:
        return self.history[-1][0]

    @property
    def gain(self) -> float:
        return self.history[-1][1]

    @property
    def updated_inertia(self) -> float:
        """An upper bound on the inertia of the updated centers."""
        return self.inertia - self.gain

    def get_updated_centers(self) -> Centers:
        return self.centers.move_to(self.update.values)

    def is_fixed_point(self) -> bool:
        """Return whether the update only reflects rounding, which is the case once the labels are stable."""
        is_exact = self.centers.metric.is_euclidean and self.centers.metric.scale is None
        if is_exact and self.gain > _ROUNDING_GAIN * self.inertia:
            return False
        is_moved = self.update.gains > _ROUNDING_GAIN * self.statistics.costs
        if not is_moved.any() or is_exact:
            return not is_moved.any()
        # Scaling and projection round each coordinate again, so the last bits can cycle.
        return np.allclose(self.update.values[is_moved], self.centers.values[is_moved], rtol=_ROUNDING_SHIFT, atol=0)

    def pack(self) -> dict[str, Any]:
        """Return plain arrays for a checkpoint."""
        counts = self.statistics.omitted_count, self.statistics.partly_missing_count
        arrays = {"centers": self.centers.values, "totals": self.statistics.totals, "counts": counts}
        arrays |= {"history": self.history, "estimates": self.estimates, "round_passes": self.round_passes}
        missing_counts = self.statistics.missing_counts
        return arrays if missing_counts is None else arrays | {"missing_counts": missing_counts}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], points: Points) -> Clustering:
        centers = Centers(arrays["centers"], points.metric)
        counts: Any = *arrays["counts"].tolist(), arrays.get("missing_counts")
        statistics = Statistics(arrays["totals"], points.shape.is_sparse, *counts)
        history, estimates = tuple(map(tuple, arrays["history"].tolist())), tuple(arrays["estimates"].tolist())
        round_passes = int(arrays.get("round_passes", 0))  # Format version 1 has none.
        return cls(centers, statistics, statistics.compute_update(centers), history, estimates, round_passes)


type Observer = Callable[[Clustering], bool]
"""Called after each iteration; true stops them."""


def build_clustering(
    centers: Centers, statistics: Statistics, history: tuple[tuple[float, float], ...] = ()
) -> Clustering:
    update, inertia = statistics.compute_update(centers), statistics.inertia
    if not inertia and not statistics.weights.any():
        raise ValueError(NO_ROWS_MESSAGE)
    if not inertia < np.inf:
        raise ValueError("The inertia overflows float64. Scale down the values of X or sample_weight.")
    return Clustering(centers, statistics, update, (*history, (inertia, float(update.gains.sum()))))


def enable_bounds(points: Points, centers: Centers) -> Centers:
    """Return centers whose passes keep distance bounds, where `points` have room for them."""
    has_room = points.is_cached and not points.shape.is_sparse and len(centers) <= _MAX_BOUNDED_CENTERS
    return centers.enable_bounds() if has_room else centers


def run_lloyd(
    points: Points,
    centers: Centers,
    max_iter: int,
    tol: float,
    checkpoint: Checkpoint = NO_CHECKPOINT,
    observe: Observer | None = None,
    *,
    has_momentum: bool = False,
    statistics: Statistics | None = None,
) -> Clustering:
    """Update the centers at most `max_iter` times, until an update would gain at most `tol` times the inertia.

    The last pass evaluates the returned centers. With `has_momentum`, centers that keep their direction move beyond
    their means; a pass in which that raised the inertia is repeated without it. `statistics` are those of
    `centers`, if the caller has made the first pass.
    """
    history: tuple[tuple[float, float], ...] = ()
    relocation_inertia, plain_values = np.inf, centers.values[:0]
    steps = np.zeros_like(centers.values if has_momentum and points.metric.is_geometric else plain_values)
    if state := checkpoint.restore():
        centers, history = centers.derive(state["centers"]), tuple(map(tuple, state["history"].tolist()))
        relocation_inertia = float(state["relocation_inertia"])
        plain_values = state["plain_values"]
        steps = state["steps"].copy()
    while True:
        if statistics is None:
            centers = enable_bounds(points, centers)
            statistics = points.compute_statistics(centers)
        clustering = build_clustering(centers, statistics, history)
        inertia, values, statistics = clustering.inertia, None, None
        if len(plain_values) and inertia > history[-1][0]:
            values = plain_values
        else:
            history = clustering.history
            if (observe is not None and observe(clustering)) or len(history) > max_iter:
                return clustering
            # Relocation lowers the inertia unless the costs are rounding errors, with which it would cycle.
            if 0 < inertia < relocation_inertia and not clustering.statistics.weights.all():
                values, relocation_inertia = relocate_empty_clusters(points, centers, clustering.statistics), inertia
            if values is None and (clustering.gain <= tol * inertia or clustering.is_fixed_point()):
                return clustering
        if values is None and len(steps):
            plain_values = clustering.update.values
            values = points.metric.project(extrapolate_centers(centers.values, plain_values, steps))
        else:
            values, plain_values = clustering.update.values if values is None else values, plain_values[:0]
            steps[:] = 0
        centers = centers.move_to(values)
        checkpoint.save(
            centers=values,
            history=history,
            relocation_inertia=relocation_inertia,
            plain_values=plain_values,
            steps=steps,
        )
