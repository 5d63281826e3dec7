"""Centers, and the choice of their assigner."""

import os

import numpy as np

from daskmeans.assignment.base import Assigner, Cache
from daskmeans.assignment.dense import DenseAssigner, order_centers
from daskmeans.assignment.metrics import Metric
from daskmeans.assignment.sparse import SparseAssigner
from daskmeans.rows import Rows, densify


class Centers:
    """Immutable float64 centers in the data's units. Each process packs them once, for its own CPU.

    `order` lists the centers so that neighbors are adjacent. Passes whose centers share an `order` keep distance
    bounds per row, which changes their time and never their result. `token` identifies the centers in every process.
    """

    def __init__(self, values: np.ndarray, metric: Metric, order: np.ndarray | None = None, token: bytes = b"") -> None:
        self.values, self.metric, self.order = np.ascontiguousarray(values), metric, order
        self.token = token or os.urandom(16)
        self._assigners = Cache()

    @classmethod
    def from_rows(cls, rows: Rows, metric: Metric) -> Centers:
        """Return the valid centers that are nearest to `rows`."""
        return cls(metric.project(densify(rows)), metric)

    def __reduce__(self) -> tuple:
        return Centers, (self.values, self.metric, self.order, self.token)

    def __sizeof__(self) -> int:
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def move_to(self, values: np.ndarray) -> Centers:
        return Centers(values, self.metric, self.order)

    def enable_bounds(self) -> Centers:
        """Return these centers with an `order`, for a series of passes over dense rows."""
        if self.order is not None:
            return self
        return Centers(self.values, self.metric, order_centers(self.values, self.metric))

    def get_scaled_values(self) -> np.ndarray:
        return self.values if self.metric.scale is None else self.values * self.metric.scale

    def get_assigner(self, rows: Rows) -> Assigner:
        """Return the assigner for rows of the kind of `rows`."""
        kind = DenseAssigner if isinstance(rows, np.ndarray) else SparseAssigner
        return self._assigners.get(kind, lambda: kind(self.values, self.metric, self.order, self.token))
