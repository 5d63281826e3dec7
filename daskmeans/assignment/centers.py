"""Centers, and the choice of their assigner."""

import os

import numpy as np

from daskmeans.assignment.base import Assigner, Cache
from daskmeans.assignment.dense import DenseAssigner, order_centers
from daskmeans.assignment.metrics import Metric
from daskmeans.assignment.offsets import OffsetAssigner
from daskmeans.assignment.pruned import LINEAGE_BYTES, MIN_PRUNED_CENTERS, PrunedAssigner
from daskmeans.assignment.sparse import SparseAssigner
from daskmeans.rows import Rows, densify

_TOKEN_BYTES = 2 * LINEAGE_BYTES


class Centers:
    """Immutable float64 centers in the data's units. Each process packs them once, for its own CPU.

    `order` lists the centers so that neighbors are adjacent. Passes whose centers share an `order` keep distance
    bounds per row, which changes their time and never their result. `token` identifies the centers in every process.
    Its prefix is the lineage: centers that derive from each other share the plan of their pruned search.
    With `offsets`, a label is the center of lowest cost plus offset; costs never include them.
    """

    def __init__(
        self,
        values: np.ndarray,
        metric: Metric,
        order: np.ndarray | None = None,
        token: bytes = b"",
        offsets: np.ndarray | None = None,
    ) -> None:
        self.values, self.metric, self.order, self.offsets = np.ascontiguousarray(values), metric, order, offsets
        self.token = token + os.urandom(_TOKEN_BYTES - len(token))
        self._assigners = Cache()

    @classmethod
    def from_rows(cls, rows: Rows, metric: Metric) -> Centers:
        """Return the valid centers that are nearest to `rows`."""
        return cls(metric.project(densify(rows)), metric)

    def __reduce__(self) -> tuple:
        return Centers, (self.values, self.metric, self.order, self.token, self.offsets)

    def __sizeof__(self) -> int:
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def move_to(self, values: np.ndarray) -> Centers:
        return Centers(values, self.metric, self.order, self.token[:LINEAGE_BYTES])

    def derive(self, values: np.ndarray) -> Centers:
        """Return any number of other centers for the same rows, without bounds."""
        return Centers(values, self.metric, None, self.token[:LINEAGE_BYTES])

    def apply_offsets(self, offsets: np.ndarray) -> Centers:
        return Centers(self.values, self.metric, None, self.token[:LINEAGE_BYTES], offsets)

    def enable_bounds(self) -> Centers:
        """Return these centers with an `order`, for a series of passes over dense rows."""
        if self.order is not None:
            return self
        order = order_centers(self.values, self.metric)
        return Centers(self.values, self.metric, order, self.token[:LINEAGE_BYTES])

    def get_scaled_values(self) -> np.ndarray:
        return self.values if self.metric.scale is None else self.values * self.metric.scale

    def get_assigner(self, rows: Rows) -> Assigner:
        """Return the assigner for rows of the kind of `rows`."""
        kind: type[Assigner] = SparseAssigner
        if isinstance(rows, np.ndarray):
            kind = PrunedAssigner if len(self) >= MIN_PRUNED_CENTERS and self.metric.is_geometric else DenseAssigner
        return self._assigners.get(kind, lambda: self._build_assigner(kind))

    def _build_assigner(self, kind: type[Assigner]) -> Assigner:
        plain = kind(self.values, self.metric, self.order, self.token)
        if self.offsets is None:
            return plain
        return OffsetAssigner(plain, self.offsets, lambda values, metric: kind(values, metric, None, self.token))
