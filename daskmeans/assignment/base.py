"""The interface between the algorithms and the kernels."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from daskmeans.assignment.metrics import Metric
from daskmeans.kernels.costs import SCALAR_COLUMN_COUNT
from daskmeans.rows import Rows

NO_VECTOR, NO_MATRIX = np.empty(0), np.empty((0, 0))
NO_BOUNDS = np.empty(0, np.float32)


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

    @abstractmethod
    def compute_costs(self, rows: Rows, takes_root: bool, output: np.ndarray) -> None:
        """Write every row's cost to every center into the C-order `output`; invalid rows get NaN or infinity."""
