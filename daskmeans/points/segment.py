"""The unit of work of a pass: rows that one kernel call processes."""

import zlib
from typing import NamedTuple

import numpy as np

from daskmeans.io.source import Region, Rows
from daskmeans.kernels.assignment import assign_rows, count_bounds
from daskmeans.kernels.costs import SCALAR_COLUMN_COUNT
from daskmeans.kernels.exhaustive import assign_children, is_exhaustive_faster
from daskmeans.kernels.pairwise import compute_all_costs
from daskmeans.kernels.rows import describe_rows
from daskmeans.kernels.sparse import assign_sparse_rows, compute_all_sparse_costs
from daskmeans.points.centers import NO_MATRIX, NO_VECTOR, Centers
from daskmeans.points.rows import describe_sparse, load_dense, take_rows
from daskmeans.points.statistics import Statistics
from daskmeans.points.validation import check_invalid_rows

_NO_BOUNDS, _NO_ROWS = np.empty(0, np.float32), np.empty(0, np.int64)
_NO_GAPS = np.empty((0, 0), np.float32)
_MIN_GAP_ROWS_PER_CENTER = 16  # With fewer, the k * k distances between centers cost more than they save.
_MIN_SERIES_CENTERS, _MIN_SERIES_ROWS = 28, 65_536  # From these sizes, bounds beat exhaustive costs on narrow rows.
# Below this k * d, scoring every center costs less than keeping bounds.
_MIN_BOUNDED_SIZE = 48


class Origin(NamedTuple):
    """Where a block's rows lie in the source."""

    region: Region
    row_shape: tuple[int, ...]

    def get_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the global indices of the rows at `positions` in the block."""
        if len(self.region) == 1:
            return positions + self.region[0].start
        offsets = np.unravel_index(positions, [axis.stop - axis.start for axis in self.region])
        coordinates = [offset + axis.start for offset, axis in zip(offsets, self.region, strict=True)]
        return np.ravel_multi_index(coordinates, self.row_shape)


class Assignment(NamedTuple):
    """Labels are -1 and costs NaN for omitted rows. The next pass may overwrite `labels`."""

    labels: np.ndarray
    costs: np.ndarray
    statistics: Statistics


class _Memo(NamedTuple):
    centers: Centers
    labels: np.ndarray
    bounds: np.ndarray


class Segment:
    """Rows of one block, with their float64 weights (empty for unit weights).

    `positions` locates the rows in the block. A segment that stays in memory keeps its latest labels, and distance
    bounds of at most `memo_bytes` per row; 0 keeps nothing.
    """

    __slots__ = (
        "_checksum",
        "_memos",
        "memo_bytes",
        "omits_nan",
        "origin",
        "positions",
        "rows",
        "weightless_rows",
        "weights",
    )

    def __init__(
        self,
        rows: Rows,
        weights: np.ndarray,
        origin: Origin,
        positions: range,
        omits_nan: bool,
        memo_bytes: float = 0,
    ) -> None:
        self.rows, self.origin, self.positions = rows, origin, positions
        self.weights = weights if weights.flags.writeable else weights.copy()  # Read-only arrays compile again.
        self.omits_nan, self.memo_bytes = omits_nan, memo_bytes
        self.weightless_rows = np.flatnonzero(np.isnan(weights)) if len(weights) else _NO_ROWS
        self._checksum: int | None = None
        self._memos: list[_Memo] = []  # Popping is atomic, so a retried task cannot share a memo that is in use.

    def __reduce__(self) -> tuple:
        return Segment, (self.rows, self.weights, self.origin, self.positions, self.omits_nan, self.memo_bytes)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.rows, np.ndarray)

    def get_indices(self, selection: np.ndarray | None = None) -> np.ndarray:
        """Return the global indices of all rows, or of those at `selection`."""
        start, stop = self.positions.start, self.positions.stop
        if selection is None and len(self.origin.region) == 1:
            return np.arange(start + self.origin.region[0].start, stop + self.origin.region[0].start)
        return self.origin.get_indices(np.arange(start, stop) if selection is None else start + selection)

    def get_checksum(self) -> int:
        """Return a checksum of the rows, the weights and their position."""
        if self._checksum is None:
            rows = describe_sparse(self.rows) if self.is_sparse else [load_dense(self.rows)]
            checksum = 0
            for array in (self.get_indices(np.zeros(1, np.int64)), *rows, self.weights):
                checksum = zlib.crc32(np.ascontiguousarray(array), checksum)
            self._checksum = checksum
        return self._checksum

    def find_omitted_rows(self, selection: np.ndarray, center: Centers) -> np.ndarray:
        """Validate the rows at `selection` alone, and return whether each is omitted."""
        weights = self.weights[selection] if len(self.weights) else self.weights
        part = Segment(take_rows(self.rows, selection), weights, self.origin, range(len(selection)), self.omits_nan)
        try:
            return part.assign_children(np.zeros(len(part), np.int32), center, 1).labels < 0
        except ValueError:
            self.assign_children(np.zeros(len(self), np.int32), center, 1)  # names the row by its true index
            raise

    def take(self, selection: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return a copy of the rows at `selection`, in a dtype that the kernels read, and their weights."""
        rows = take_rows(self.rows, selection)
        rows = rows if self.is_sparse else load_dense(rows)
        return rows, self.weights[selection] if len(self.weights) else np.ones(len(selection))

    def slice_rows(self, start: int, stop: int) -> Segment:
        """Return a view of a range of rows."""
        positions = self.positions[start:stop]
        if self.is_sparse:  # SciPy's slicing and its constructor both copy the stored values.
            offsets = self.rows.indptr[start : start + len(positions) + 1]
            rows = type(self.rows)((len(positions), self.rows.shape[1]), dtype=self.rows.dtype)
            rows.indptr, stored = offsets - offsets[0], slice(offsets[0], offsets[-1])
            rows.indices, rows.data = self.rows.indices[stored], self.rows.data[stored]
        else:
            rows = self.rows[start:stop]
        return Segment(rows, self.weights[start:stop], self.origin, positions, self.omits_nan, self.memo_bytes)

    def get_labels(self, centers: Centers) -> np.ndarray:
        """Return the labels, which the next pass may overwrite."""
        for memo in self._memos:
            if memo.centers.token == centers.token:
                return memo.labels
        return self.assign(centers).labels

    def assign(self, centers: Centers, *, with_costs: bool = False, with_totals: bool = False) -> Assignment:
        """Assign each row to its nearest center."""
        try:
            memo = self._memos.pop()
        except IndexError:
            memo = None
        if memo is not None and memo.centers.token == centers.token:
            assignment = self.assign_children(memo.labels, centers, 1, with_costs=with_costs, with_totals=with_totals)
            bounds = memo.bounds
        elif self.is_sparse or self._is_exhaustive_faster(centers, memo):
            labels, bounds = np.zeros(len(self), np.int32), _NO_BOUNDS
            assignment = self.assign_children(
                labels, centers, 0 if self.is_sparse else len(centers), with_costs=with_costs, with_totals=with_totals
            )
        else:
            assignment, bounds = self._assign_dense(centers, memo, *self._allocate(centers, with_costs, with_totals))
        if self.memo_bytes:
            self._memos = [_Memo(centers, assignment.labels, bounds)]
        return assignment

    def assign_children(
        self,
        labels: np.ndarray,
        centers: Centers,
        child_count: int,
        *,
        with_costs: bool = False,
        with_totals: bool = False,
    ) -> Assignment:
        """Assign each row with label p to the nearest of the `child_count` centers from ``p * child_count``."""
        labels, (costs, totals) = labels.copy(), self._allocate(centers, with_costs, with_totals)
        if self.is_sparse:
            rows, packed = describe_sparse(self.rows), centers.get_sparse()
            invalid_count = assign_sparse_rows(rows, self.weights, packed, child_count, labels, costs, totals)
        else:
            values, exact = load_dense(self.rows), centers.get_exact()
            invalid_count = assign_children(
                describe_rows(values), self.weights, exact, child_count, labels, costs, totals
            )
        return self._finish(centers, labels, costs, totals, invalid_count)

    def compute_all_costs(self, centers: Centers, takes_root: bool, output: np.ndarray) -> None:
        """Write every row's cost to every center into the C-order `output`; omitted rows get NaN."""
        if self.is_sparse:
            compute_all_sparse_costs(describe_sparse(self.rows), centers.get_sparse(), takes_root, output)
        else:
            values, exact, panels = load_dense(self.rows), centers.get_exact(), centers.get_panels()
            compute_all_costs(describe_rows(values), exact, panels, takes_root, output.ctypes.data, output.itemsize)
        if not np.isfinite(output[:, 0]).all():
            self.assign_children(np.zeros(len(self), np.int32), centers, 1)  # raises unless the rows may be omitted

    def _is_exhaustive_faster(self, centers: Centers, memo: _Memo | None) -> bool:
        # Bounds repay their first pass only in a series, which shows at its second pass.
        is_series = memo is not None and centers.order is not None and _is_same_order(memo.centers.order, centers.order)
        if is_series and len(centers) >= _MIN_SERIES_CENTERS and len(self) > _MIN_SERIES_ROWS:
            return False
        return is_exhaustive_faster(len(centers), self.rows.shape[1], centers.get_exact().metric)

    def _allocate(self, centers: Centers, with_costs: bool, with_totals: bool) -> tuple[np.ndarray, np.ndarray]:
        width = -(-self.rows.shape[1] // 4) * 4 + SCALAR_COLUMN_COUNT
        totals = np.zeros((len(centers), width)) if with_totals else NO_MATRIX
        return np.empty(len(self)) if with_costs else NO_VECTOR, totals

    def _assign_dense(
        self, centers: Centers, memo: _Memo | None, costs: np.ndarray, totals: np.ndarray
    ) -> tuple[Assignment, np.ndarray]:
        packed, order = centers.get_filter(), centers.order
        bounds = drifts = _NO_BOUNDS
        gaps, unit_ratio = _NO_GAPS, 1.0
        if memo is not None and len(memo.bounds) and _is_same_order(memo.centers.order, order):
            labels, bounds, drifts = memo.labels, memo.bounds, centers.get_drifts(memo.centers)
            unit_ratio = packed.length_unit / memo.centers.get_filter().length_unit
            if len(self) >= _MIN_GAP_ROWS_PER_CENTER * len(centers):
                gaps = centers.get_gaps()
        else:
            labels, group_count = np.empty(len(self), np.int32), -(-len(centers) // packed.group_size)
            is_bounded = order is not None and centers.metric.name != "kl" and centers.values.size >= _MIN_BOUNDED_SIZE
            if is_bounded and 4 * group_count <= self.memo_bytes:
                bounds = np.zeros(count_bounds(len(self), group_count), np.float32)
        values, exact = load_dense(self.rows), centers.get_exact()
        invalid_count = assign_rows(
            describe_rows(values), self.weights, exact, packed, labels, costs, totals, bounds, drifts, gaps, unit_ratio
        )
        return self._finish(centers, labels, costs, totals, invalid_count), bounds

    def _finish(
        self, centers: Centers, labels: np.ndarray, costs: np.ndarray, totals: np.ndarray, invalid_count: int
    ) -> Assignment:
        partly_missing_count = 0
        if invalid_count:
            selection = np.flatnonzero(labels < 0)
            rows, indices = self.rows[selection], self.get_indices(selection)
            partly_missing_count = check_invalid_rows(
                rows, indices, self.origin.row_shape, centers.metric, self.omits_nan
            )
        if len(self.weightless_rows) and len(used := self.weightless_rows[labels[self.weightless_rows] >= 0]):
            raise ValueError(f"sample_weight contains NaN or a missing value at row {self.get_indices(used)[0]}.")
        return Assignment(labels, costs, Statistics(totals, self.is_sparse, invalid_count, partly_missing_count))


def _is_same_order(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    return first is second or (first is not None and second is not None and np.array_equal(first, second))
