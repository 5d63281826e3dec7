"""Assignment of dense rows: distance bounds, the reduced-precision filter and exact costs."""

import numpy as np

from daskmeans.assignment.base import NO_BOUNDS, NO_MATRIX, NO_VECTOR, Assigner, Memo, Output
from daskmeans.assignment.metrics import Metric
from daskmeans.kernels.costs import ExactCenters, take_logarithms
from daskmeans.kernels.exhaustive import assign_children, is_exhaustive_faster
from daskmeans.kernels.filtering import Filter, choose_group_size
from daskmeans.kernels.nearest import assign_rows, count_bounds
from daskmeans.kernels.packing import measure_drifts, measure_gaps, pack_filter
from daskmeans.kernels.pairwise import compute_all_costs, pack_panels
from daskmeans.kernels.tiles import KL, describe_rows, make_loadable

_NO_GAPS = np.empty((0, 0), np.float32)
_MIN_GAP_ROWS_PER_CENTER = 16  # With fewer, the k * k distances between centers cost more than they save.
_MIN_SERIES_CENTERS, _MIN_SERIES_ROWS = 28, 65_536  # From these sizes, bounds beat exhaustive costs on narrow rows.
_MIN_BOUNDED_SIZE = 48  # Below this k * d, scoring every center costs less than keeping bounds.


def load_dense(rows: np.ndarray) -> np.ndarray:
    """Return `rows` in a dtype that the kernels read, with NaN for masked values."""
    if type(rows) is not np.ndarray and isinstance(rows, np.ma.MaskedArray):
        if not np.ma.is_masked(rows):
            return make_loadable(rows.data)
        rows = np.where(rows.mask, np.float32(np.nan), rows.data)
    return make_loadable(rows)


class DenseAssigner(Assigner):
    def get_exact(self) -> ExactCenters:
        return self._cache.get("exact", self._pack_exact)

    def get_filter(self) -> Filter:
        return self._cache.get("filter", self._pack_filter)

    def assign(
        self, rows: np.ndarray, weights: np.ndarray, output: Output, memo: Memo | None, memo_bytes: float
    ) -> tuple[int, np.ndarray]:
        previous = memo.assigner if memo is not None and self._has_same_order(memo.assigner) else None
        # Bounds repay their first pass only in a series, which shows at its second pass.
        is_long_series = previous is not None and len(self) >= _MIN_SERIES_CENTERS and len(rows) > _MIN_SERIES_ROWS
        if not is_long_series and is_exhaustive_faster(len(self), rows.shape[1], self.metric.code):
            output.labels[:] = 0
            return self.assign_children(rows, weights, output, len(self)), NO_BOUNDS
        packed, bounds, drifts, gaps, unit_ratio = self.get_filter(), NO_BOUNDS, NO_BOUNDS, _NO_GAPS, 1.0
        if memo is not None and len(memo.bounds) and isinstance(previous, DenseAssigner):
            bounds, drifts = memo.bounds, self._cache.get(previous.token, lambda: self._measure_drifts(previous))
            unit_ratio = packed.length_unit / previous.get_filter().length_unit
            if len(rows) >= _MIN_GAP_ROWS_PER_CENTER * len(self):
                gaps = self._cache.get("gaps", self._measure_gaps)
        elif self._can_keep_bounds(memo_bytes):
            bounds = np.zeros(count_bounds(len(rows), self._count_groups()), np.float32)
        values, exact = load_dense(rows), self.get_exact()
        count = assign_rows(describe_rows(values), weights, exact, packed, *output, bounds, drifts, gaps, unit_ratio)
        return count, bounds

    def assign_children(self, rows: np.ndarray, weights: np.ndarray, output: Output, child_count: int) -> int:
        values = load_dense(rows)
        return assign_children(describe_rows(values), weights, self.get_exact(), child_count, *output)

    def compute_costs(self, rows: np.ndarray, takes_root: bool, output: np.ndarray) -> None:
        values, exact = load_dense(rows), self.get_exact()
        panels = self._cache.get("panels", lambda: pack_panels(exact))
        compute_all_costs(describe_rows(values), exact, panels, takes_root, output.ctypes.data, output.itemsize)

    def _has_same_order(self, other: Assigner) -> bool:
        if self.order is None or other.order is None:
            return False
        return self.order is other.order or np.array_equal(self.order, other.order)

    def _can_keep_bounds(self, memo_bytes: float) -> bool:
        is_bounded = self.order is not None and self.metric.is_geometric and self.values.size >= _MIN_BOUNDED_SIZE
        return is_bounded and NO_BOUNDS.itemsize * self._count_groups() <= memo_bytes

    def _count_groups(self) -> int:
        return -(-len(self) // self.get_filter().group_size)

    def _measure_drifts(self, previous: DenseAssigner) -> np.ndarray:
        """Return how far each group has moved since `previous`, which has the same order."""
        drifts = np.zeros(self._count_groups(), np.float32)
        measure_drifts(previous.get_exact(), self.get_exact(), self.get_filter(), drifts)
        return drifts

    def _measure_gaps(self) -> np.ndarray:
        """Return each group's distance to each center. It takes k * k distances."""
        gaps = np.empty((self._count_groups(), len(self)), np.float32)
        measure_gaps(self.get_exact(), self.get_filter(), gaps)
        return gaps

    def _pack_exact(self) -> ExactCenters:
        n_clusters, feature_count = self.values.shape
        values = np.zeros((n_clusters + 1, -(-feature_count // 4) * 4))  # the filter's origin takes the last row
        values[:-1, :feature_count] = self.get_scaled_values()
        scale, logarithms, sums = NO_VECTOR, NO_MATRIX, NO_VECTOR
        if self.metric.scale is not None:
            scale = np.zeros(values.shape[1])
            scale[:feature_count] = self.metric.scale
        if self.metric.code == KL:
            logarithms, sums = take_logarithms(values), values.sum(axis=1)
        return ExactCenters(self.metric.code, scale, values, logarithms, sums)

    def _pack_filter(self) -> Filter:
        order = np.arange(len(self), dtype=np.int32) if self.order is None else np.require(self.order, None, "W")
        group_size = choose_group_size(*self.values.shape)
        return Filter(*pack_filter(self.get_exact(), self.values.shape[1], order, group_size))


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
