"""The interface between the algorithms and the kernels."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from daskmeans.assignment.metrics import Metric
from daskmeans.kernels.costs import SCALAR_COLUMN_COUNT
from daskmeans.kernels.pairwise import select_lowest
from daskmeans.rows import Rows, slice_rows

NO_VECTOR, NO_MATRIX = np.empty(0), np.empty((0, 0))
NO_BOUNDS = np.empty(0, np.float32)
_MAX_COST_VALUES = 2**17  # 1 MiB, which stays in the cache until the lowest are selected


class Cache:
    """Values that are computed once, by the first thread that needs them."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def get[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            with self._lock:
                if key not in self._values:
                    self._values[key] = compute()
        return self._values[key]


class Output(NamedTuple):
    """The arrays that an assigner fills for some rows. An empty array is not computed.

    An invalid row gets the label -1 and the cost NaN. `totals` has the layout that ``Statistics`` reads.
    """

    labels: np.ndarray
    costs: np.ndarray
    totals: np.ndarray


class Memo(NamedTuple):
    """What rows in memory keep from their last assignment. It changes the time of the next one, never its result."""

    assigner: Assigner
    labels: np.ndarray
    bounds: np.ndarray


class Assigner(ABC):
    """Centers, packed for this process's CPU and one kind of rows, and the kernels that score rows against them.

    `weights` are float64, or empty for unit weights. Methods that fill an ``Output`` return the count of invalid rows.
    See ``Centers`` for the parameters.
    """

    def __init__(self, values: np.ndarray, metric: Metric, order: np.ndarray | None, token: bytes) -> None:
        self.values, self.metric, self.order, self.token = values, metric, order, token
        self._cache = Cache()

    def __len__(self) -> int:
        return len(self.values)

    def get_scaled_values(self) -> np.ndarray:
        return self.values if self.metric.scale is None else self.values * self.metric.scale

    def allocate_output(self, labels: np.ndarray, with_costs: bool, with_totals: bool) -> Output:
        width = -(-self.values.shape[1] // 4) * 4 + SCALAR_COLUMN_COUNT
        totals = np.zeros((len(self), width)) if with_totals else NO_MATRIX
        return Output(labels, np.empty(len(labels)) if with_costs else NO_VECTOR, totals)

    @abstractmethod
    def assign(
        self, rows: Rows, weights: np.ndarray, output: Output, memo: Memo | None, memo_bytes: float
    ) -> tuple[int, np.ndarray]:
        """Find each row's nearest center. Also returns the bounds for the next memo, of at most `memo_bytes` a row.

        With a `memo`, whose bounds this call may overwrite, ``output.labels`` must hold its labels.
        """

    @abstractmethod
    def assign_children(self, rows: Rows, weights: np.ndarray, output: Output, child_count: int) -> int:
        """Replace each label p of `output` by the nearest of the `child_count` centers from ``p * child_count``."""

    def accumulate(self, rows: Rows, weights: np.ndarray, output: Output) -> int:
        """Compute the costs and the totals for the labels that `output` holds."""
        return self.assign_children(rows, weights, output, 1)

    def find_nearest(self, rows: Rows, labels: np.ndarray, costs: np.ndarray) -> int:
        """Write each row's nearest centers and their costs to the C-order (row, rank) arrays, with ties by index."""
        step, nearest_count = max(_MAX_COST_VALUES // len(self), 1), labels.shape[1]
        for start in range(0, len(labels), step):
            part = slice_rows(rows, start, start + step)
            self.compute_costs(part, False, estimates := np.empty((part.shape[0], len(self))))
            select_lowest(estimates, labels[start : start + step])
        # Only ``accumulate`` rounds like ``assign``, so its costs decide the order.
        for rank in range(nearest_count):
            output = self.allocate_output(labels[:, rank].copy(), with_costs=True, with_totals=False)
            self.accumulate(rows, NO_VECTOR, output)
            costs[:, rank] = output.costs
        order, is_invalid = np.lexsort((labels, costs)), np.isnan(costs).any(axis=1)
        labels[:], costs[:] = np.take_along_axis(labels, order, 1), np.take_along_axis(costs, order, 1)
        labels[is_invalid], costs[is_invalid] = -1, np.nan
        return int(is_invalid.sum())

    def expect_rows(self, row_count: int) -> None:  # noqa: B027
        """Announce that this call is one of several on `row_count` rows in all, which can justify a longer set-up."""

    @abstractmethod
    def compute_costs(self, rows: Rows, takes_root: bool, output: np.ndarray) -> None:
        """Write every row's cost to every center into the C-order `output`; invalid rows get NaN or infinity."""
