"""Assignment to the center of lowest cost plus offset."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from daskmeans.assignment.base import NO_BOUNDS, NO_VECTOR, Assigner, Memo, Output
from daskmeans.assignment.dense import load_dense
from daskmeans.assignment.metrics import Metric
from daskmeans.rows import Rows


def _append_zero_feature(rows: Rows) -> Rows:
    row_count, feature_count = rows.shape
    if not isinstance(rows, np.ndarray):
        return type(rows)((rows.data, rows.indices, rows.indptr), (row_count, feature_count + 1))
    rows = load_dense(rows)
    extended = np.empty((row_count, feature_count + 1), rows.dtype)
    extended[:, :-1], extended[:, -1] = rows, 0
    return extended


def _convert_to_coordinates(offsets: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the coordinates whose costs to a zero are `offsets` plus a constant."""
    offsets = offsets - offsets.min()
    if metric.is_geometric:
        return np.sqrt(metric.convert_to_squares(offsets))
    return offsets + (
        offsets.mean() or 1.0
    )  # The divergence of 0 from a coordinate, which must be positive, is itself.


class OffsetAssigner(Assigner):
    """Each offset is an extra coordinate of its center, against a zero in every row, so the kernels need no change.

    `plain` assigns without offsets, and supplies all costs and totals. `build` creates an assigner of its kind.
    """

    def __init__(self, plain: Assigner, offsets: np.ndarray, build: Callable[[np.ndarray, Metric], Assigner]) -> None:
        super().__init__(plain.values, plain.metric, None, plain.token)
        self._plain, self._offsets, self._build = plain, offsets, build

    def assign(
        self, rows: Rows, weights: np.ndarray, output: Output, memo: Memo | None, memo_bytes: float
    ) -> tuple[int, np.ndarray]:
        extended = self._get_extended()
        labels_only = extended.allocate_output(output.labels, False, False)
        invalid_count, _ = extended.assign(_append_zero_feature(rows), NO_VECTOR, labels_only, None, 0)
        if len(output.costs) or len(output.totals):
            invalid_count = self._plain.accumulate(rows, weights, output)
        return invalid_count, NO_BOUNDS

    def find_nearest(self, rows: Rows, labels: np.ndarray, costs: np.ndarray) -> int:
        """Rank the centers by cost plus offset, so that the first is the label."""
        invalid_count = self._get_extended().find_nearest(_append_zero_feature(rows), labels, costs)
        for rank in range(labels.shape[1]):
            output = self.allocate_output(labels[:, rank].copy(), with_costs=True, with_totals=False)
            self._plain.accumulate(rows, NO_VECTOR, output)
            costs[:, rank] = output.costs
        return invalid_count

    def expect_rows(self, row_count: int) -> None:
        self._get_extended().expect_rows(row_count)

    def assign_children(self, rows: Rows, weights: np.ndarray, output: Output, child_count: int) -> int:
        return self._plain.assign_children(rows, weights, output, child_count)

    def compute_costs(self, rows: Rows, takes_root: bool, output: np.ndarray) -> None:
        self._plain.compute_costs(rows, takes_root, output)

    def _get_extended(self) -> Assigner:
        return self._cache.get("extended", self._extend)

    def _extend(self) -> Assigner:
        metric = self.metric
        if metric.deviations is not None:
            metric = replace(metric, deviations=np.append(metric.deviations, 1.0))
        return self._build(np.column_stack([self.values, _convert_to_coordinates(self._offsets, metric)]), metric)
