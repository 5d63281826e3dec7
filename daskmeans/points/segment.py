"""The unit of work of a pass: rows that one kernel call processes."""

import math
import zlib
from typing import NamedTuple

import numpy as np

from daskmeans.assignment.base import NO_MATRIX, NO_VECTOR, Memo, Output
from daskmeans.assignment.candidates import BalancedCenters, promote_labels
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.dense import load_dense
from daskmeans.assignment.sparse import describe_sparse
from daskmeans.assignment.statistics import Statistics
from daskmeans.assignment.validation import check_invalid_rows
from daskmeans.io.source import Region
from daskmeans.rows import Rows, RowSet, slice_rows, take_rows

_NO_ROWS = np.empty(0, np.int64)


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

    def get_first_index(self) -> int:
        return int(self.get_indices(np.zeros(1, np.int64))[0])

    def locate(self, positions: range) -> slice | np.ndarray:
        """Return the global indices of a range of the block's rows, as a slice if the block is contiguous."""
        trailing_axes = zip(self.region[1:], self.row_shape[1:], strict=True)
        if any(axis.stop - axis.start < length for axis, length in trailing_axes):
            width = self.region[-1].stop - self.region[-1].start  # Only the first row of each line is unraveled.
            skipped = positions.start % width
            starts = self.get_indices(np.arange(positions.start - skipped, positions.stop, width))
            return np.add.outer(starts, np.arange(width)).ravel()[skipped : skipped + len(positions)]
        start = self.region[0].start * math.prod(self.row_shape[1:])
        return slice(start + positions.start, start + positions.stop)


class Assignment(NamedTuple):
    """Labels are -1 and costs NaN for omitted rows."""

    labels: np.ndarray
    costs: np.ndarray
    statistics: Statistics


class Segment:
    """Rows of one block, with their float64 weights (empty for unit weights).

    `positions` locates the rows in the block. A segment that stays in memory keeps its latest labels, and distance
    bounds of at most `memo_bytes` per row; 0 keeps nothing.
    """

    __slots__ = (
        "_checksum",
        "_memos",
        "memo_bytes",
        "missing_weight_positions",
        "omits_nan",
        "origin",
        "positions",
        "rows",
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
        self.missing_weight_positions = np.flatnonzero(np.isnan(weights)) if len(weights) else _NO_ROWS
        self._checksum: int | None = None
        self._memos: list[Memo] = []  # Popping is atomic, so a retried task cannot share a memo that is in use.

    def __reduce__(self) -> tuple:
        return Segment, (self.rows, self.weights, self.origin, self.positions, self.omits_nan, self.memo_bytes)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.rows, np.ndarray)

    def get_indices(self, selection: np.ndarray | None = None) -> np.ndarray:
        """Return the global indices of all rows, or of those at `selection`."""
        if selection is not None:
            return self.origin.get_indices(self.positions.start + selection)
        indices = self.origin.locate(self.positions)
        return np.arange(indices.start, indices.stop) if isinstance(indices, slice) else indices

    def get_checksum(self) -> int:
        """Return a checksum of the rows, the weights and their position."""
        if self._checksum is None:
            rows = describe_sparse(self.rows) if self.is_sparse else [load_dense(self.rows)]
            checksum = 0
            for array in (self.get_indices(np.zeros(1, np.int64)), *rows, self.weights):
                checksum = zlib.crc32(np.ascontiguousarray(array), checksum)
            self._checksum = checksum
        return self._checksum

    def find_valid_rows(self, center: Centers) -> np.ndarray:
        """Return whether each row is valid under `center`'s metric rather than omitted."""
        return self.accumulate(np.zeros(len(self), np.int32), center).labels >= 0

    def take(self, selection: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return a copy of the rows at `selection`, in a dtype that the kernels read, and their weights."""
        rows = take_rows(self.rows, selection)
        rows = rows if self.is_sparse else load_dense(rows)
        return rows, self.weights[selection] if len(self.weights) else np.ones(len(selection))

    def take_validated(self, selection: np.ndarray, center: Centers) -> RowSet:
        """Return the rows at `selection`, with weight 0 for those that are omitted under `center`'s metric."""
        rows = take_rows(self.rows, selection)
        weights = self.weights[selection] if len(self.weights) else np.ones(len(selection))
        if len(selection):
            try:
                part = Segment(rows, weights, self.origin, range(len(selection)), self.omits_nan)
                weights[~part.find_valid_rows(center)] = 0
            except ValueError:
                self.find_valid_rows(center)  # names the row by its true index
                raise
        return RowSet(self.get_indices(selection), rows if self.is_sparse else load_dense(rows), weights)

    def slice_rows(self, start: int, stop: int) -> Segment:
        """Return a view of a range of rows."""
        rows, positions = slice_rows(self.rows, start, stop), self.positions[start:stop]
        return Segment(rows, self.weights[start:stop], self.origin, positions, self.omits_nan, self.memo_bytes)

    def get_labels(self, centers: Centers) -> np.ndarray:
        """Return the labels, from the memo if it has them. The caller does not modify them."""
        for memo in self._memos:
            if memo.assigner.token == centers.token:
                return memo.labels
        return self.assign(centers).labels

    def assign(self, centers: Centers, *, with_costs: bool = False, with_totals: bool = False) -> Assignment:
        """Assign each row to its nearest center or, under size bounds, to the one that `centers` prescribe."""
        if isinstance(centers, BalancedCenters):
            labels = centers.compute_labels(self.rows, self.get_indices())
            return self.accumulate(labels, centers, with_costs=with_costs, with_totals=with_totals)
        try:
            memo = self._memos.pop()
        except IndexError:
            memo = None
        assigner = centers.get_assigner(self.rows)
        assigner.expect_rows(math.prod(self.origin.row_shape))
        labels = np.zeros(len(self), np.int32) if memo is None else memo.labels.copy()
        output = assigner.allocate_output(labels, with_costs, with_totals)
        if memo is not None and memo.assigner.token == centers.token:
            invalid_count, bounds = assigner.accumulate(self.rows, self.weights, output), memo.bounds
        else:
            invalid_count, bounds = assigner.assign(self.rows, self.weights, output, memo, self.memo_bytes)
        assignment = self._check_output(centers, output, invalid_count)
        if self.memo_bytes:
            self._memos = [Memo(assigner, labels, bounds)]
        return assignment

    def accumulate(
        self, labels: np.ndarray, centers: Centers, *, with_costs: bool = False, with_totals: bool = False
    ) -> Assignment:
        """Compute the costs and the totals for given `labels`."""
        return self.assign_children(labels, centers, 1, with_costs=with_costs, with_totals=with_totals)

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
        assigner = centers.get_assigner(self.rows)
        output = assigner.allocate_output(labels.copy(), with_costs, with_totals)
        invalid_count = assigner.assign_children(self.rows, self.weights, output, child_count)
        return self._check_output(centers, output, invalid_count)

    def compute_costs(self, centers: Centers, takes_root: bool, output: np.ndarray) -> None:
        """Write every row's cost to every center into the C-order `output`; omitted rows get NaN."""
        centers.get_assigner(self.rows).compute_costs(self.rows, takes_root, output)
        if not np.isfinite(output[:, 0]).all():
            self.find_valid_rows(centers)  # raises unless the rows may be omitted

    def find_nearest(self, centers: Centers, count: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the labels and the costs of each row's `count` nearest centers, and the count of partly missing rows.

        The arrays have the shape (rows, `count`), with the nearest center first.
        """
        labels, costs = np.zeros((len(self), count), np.int32), np.empty((len(self), count))
        assigner = centers.get_assigner(self.rows)
        assigner.expect_rows(math.prod(self.origin.row_shape))
        invalid_count = assigner.find_nearest(self.rows, labels, costs)
        statistics = self._check_output(centers, Output(labels[:, 0], NO_VECTOR, NO_MATRIX), invalid_count).statistics
        if isinstance(centers, BalancedCenters):
            promote_labels(labels, costs, *self.assign(centers, with_costs=True)[:2])
        return labels, costs, statistics.partly_missing_count

    def _check_output(self, centers: Centers, output: Output, invalid_count: int) -> Assignment:
        (labels, costs, totals), partly_missing_count, missing_counts = output, 0, None
        if invalid_count:
            selection = np.flatnonzero(labels < 0)
            rows, indices = self.rows[selection], self.get_indices(selection)
            partly_missing_count = check_invalid_rows(
                rows, indices, self.origin.row_shape, centers.metric, self.omits_nan
            )
            if partly_missing_count and not self.is_sparse:
                is_missing = np.ma.getmaskarray(rows) | np.isnan(np.ma.getdata(rows))
                missing_counts = is_missing[~is_missing.all(axis=1)].sum(axis=0)
        positions = self.missing_weight_positions
        if len(positions) and len(used := positions[labels[positions] >= 0]):
            raise ValueError(f"sample_weight contains NaN or a missing value at row {self.get_indices(used)[0]}.")
        statistics = Statistics(totals, self.is_sparse, invalid_count, partly_missing_count, missing_counts)
        return Assignment(labels, costs, statistics)
