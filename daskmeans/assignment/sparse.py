"""Assignment of CSR rows, in time proportional to their stored values."""

import numpy as np

from daskmeans.assignment.base import NO_BOUNDS, NO_VECTOR, Assigner, Memo, Output
from daskmeans.kernels.costs import take_logarithms
from daskmeans.kernels.sparse import (
    SparseCenters,
    SparseRows,
    assign_sparse_rows,
    compute_all_sparse_costs,
    transpose_centers,
)
from daskmeans.kernels.tiles import KL
from daskmeans.rows import Rows

_ALL_CENTERS = 0  # the kernel's child_count for an ordinary assignment


def describe_sparse(rows: Rows) -> SparseRows:
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    arrays = (rows.indptr, np.int64), (rows.indices, np.int32), (rows.data, dtype)
    return SparseRows(*(np.require(array, dtype, ["C", "W"]) for array, dtype in arrays))


class SparseAssigner(Assigner):
    def assign(
        self, rows: Rows, weights: np.ndarray, output: Output, memo: Memo | None, memo_bytes: float
    ) -> tuple[int, np.ndarray]:
        return self.assign_children(rows, weights, output, _ALL_CENTERS), NO_BOUNDS

    def assign_children(self, rows: Rows, weights: np.ndarray, output: Output, child_count: int) -> int:
        packed = self._cache.get("table", self._pack)
        return assign_sparse_rows(describe_sparse(rows), weights, packed, child_count, *output)

    def compute_costs(self, rows: Rows, takes_root: bool, output: np.ndarray) -> None:
        compute_all_sparse_costs(describe_sparse(rows), self._cache.get("table", self._pack), takes_root, output)

    def _pack(self) -> SparseCenters:
        code, values = self.metric.code, np.require(self.get_scaled_values(), None, ["C", "W"])
        scale = NO_VECTOR if self.metric.scale is None else self.metric.scale.copy()
        weights = take_logarithms(values) if code == KL else values
        return SparseCenters(code, scale, *transpose_centers(values, weights, code))
