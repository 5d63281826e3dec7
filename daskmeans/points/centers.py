"""Centers, and their packed forms for the kernels."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from daskmeans.kernels.costs import ExactCenters, take_logarithms
from daskmeans.kernels.filtering import Filter, choose_group_size
from daskmeans.kernels.packing import measure_drifts, measure_gaps, pack_filter
from daskmeans.kernels.pairwise import pack_panels
from daskmeans.kernels.rows import KL
from daskmeans.kernels.sparse import SparseCenters, transpose_centers
from daskmeans.points.metric import METRIC_CODES, Metric

NO_VECTOR, NO_MATRIX = np.empty(0), np.empty((0, 0))


class Centers:
    """Immutable float64 centers in the data's units. Each process packs them once, for its own CPU.

    `order` lists the centers so that neighbors are adjacent. Passes whose centers share an `order` keep distance
    bounds per row, which changes their time and never their result.
    """

    def __init__(self, values: np.ndarray, metric: Metric, order: np.ndarray | None = None, token: bytes = b"") -> None:
        self.values, self.metric, self.order = np.ascontiguousarray(values), metric, order
        self.token = token or os.urandom(16)  # identifies these centers in every process
        self._packed: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return Centers, (self.values, self.metric, self.order, self.token)

    def __sizeof__(self) -> int:
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def move_to(self, values: np.ndarray) -> Centers:
        return Centers(values, self.metric, self.order)

    def _memoize[Packed](self, key: Any, pack: Callable[[], Packed]) -> Packed:
        if key not in self._packed:
            with self._lock:
                if key not in self._packed:
                    self._packed[key] = pack()
        return self._packed[key]

    def get_exact(self) -> ExactCenters:
        return self._memoize("exact", self._pack_exact)

    def get_filter(self) -> Filter:
        return self._memoize("filter", self._pack_filter)

    def get_panels(self) -> np.ndarray:
        return self._memoize("panels", lambda: pack_panels(self.get_exact()))

    def get_sparse(self) -> SparseCenters:
        return self._memoize("sparse", self._pack_sparse)

    def get_drifts(self, previous: Centers) -> np.ndarray:
        """Return how far each group has moved since `previous`, which has the same order."""

        def measure() -> np.ndarray:
            packed = self.get_filter()
            drifts = np.zeros(-(-len(self) // packed.group_size), np.float32)
            measure_drifts(previous.get_exact(), self.get_exact(), packed, drifts)
            return drifts

        return self._memoize(previous.token, measure)

    def get_gaps(self) -> np.ndarray:
        """Return each group's distance to each center. It takes k * k distances."""

        def measure() -> np.ndarray:
            packed = self.get_filter()
            gaps = np.empty((-(-len(self) // packed.group_size), len(self)), np.float32)
            measure_gaps(self.get_exact(), packed, gaps)
            return gaps

        return self._memoize("gaps", measure)

    def get_scaled_values(self) -> np.ndarray:
        return self.values if self.metric.scale is None else self.values * self.metric.scale

    def _pack_exact(self) -> ExactCenters:
        n_clusters, feature_count = self.values.shape
        values = np.zeros((n_clusters + 1, -(-feature_count // 4) * 4))  # the filter's origin takes the last row
        values[:-1, :feature_count] = self.get_scaled_values()
        code, scale, logarithms, sums = METRIC_CODES[self.metric.name], NO_VECTOR, NO_MATRIX, NO_VECTOR
        if self.metric.scale is not None:
            scale = np.zeros(values.shape[1])
            scale[:feature_count] = self.metric.scale
        if code == KL:
            logarithms, sums = take_logarithms(values), values.sum(axis=1)
        return ExactCenters(code, scale, values, logarithms, sums)

    def _pack_filter(self) -> Filter:
        order = np.arange(len(self), dtype=np.int32) if self.order is None else np.require(self.order, None, "W")
        group_size = choose_group_size(*self.values.shape)
        return Filter(*pack_filter(self.get_exact(), self.values.shape[1], order, group_size))

    def _pack_sparse(self) -> SparseCenters:
        code, values = METRIC_CODES[self.metric.name], np.require(self.get_scaled_values(), None, ["C", "W"])
        scale = NO_VECTOR if self.metric.scale is None else self.metric.scale.copy()
        return SparseCenters(
            code, scale, *transpose_centers(values, take_logarithms(values) if code == KL else values, code)
        )


def order_centers(values: np.ndarray, metric: Metric) -> np.ndarray:
    """Return an order in which each of the filter's groups holds nearby centers, so that bounds exclude more."""
    group_size = choose_group_size(*values.shape)
    order = np.arange(len(values), dtype=np.int32)
    if len(values) <= group_size:
        return order
    with np.errstate(all="ignore"):
        offsets = (values - values.mean(axis=0)) * (1.0 if metric.scale is None else metric.scale)
        squares = np.einsum("ij,ij->i", offsets, offsets)
        # Taking the outermost center's neighbors first leaves no distant stragglers for the last group.
        for start in range(0, len(values) - group_size, group_size):
            remaining = order[start:]
            distances = squares - 2 * np.einsum("ij,j->i", offsets, offsets[remaining[squares[remaining].argmax()]])
            order[start:] = remaining[distances[remaining].argpartition(group_size)]
    return order
