"""Selection and conversion of dense and sparse rows."""

from typing import NamedTuple

import numpy as np

from daskmeans.io.source import Rows
from daskmeans.kernels.rows import make_loadable
from daskmeans.kernels.sparse import SparseRows


def take_rows(rows: Rows, selection: np.ndarray) -> Rows:
    # ``take`` is several times faster than indexing on narrow rows, but first copies an array that is not contiguous.
    is_contiguous = isinstance(rows, np.ndarray) and rows.flags.c_contiguous
    return rows.take(selection, axis=0) if is_contiguous and selection.dtype != bool else rows[selection]


def load_dense(rows: np.ndarray) -> np.ndarray:
    if type(rows) is not np.ndarray and isinstance(rows, np.ma.MaskedArray):
        if not np.ma.is_masked(rows):
            return make_loadable(rows.data)
        rows = np.where(rows.mask, np.float32(np.nan), rows.data)
    return make_loadable(rows)


def describe_sparse(rows: Rows) -> SparseRows:
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    arrays = (rows.indptr, np.int64), (rows.indices, np.int32), (rows.data, dtype)
    return SparseRows(*(np.require(array, dtype, ["C", "W"]) for array, dtype in arrays))


class RowSet(NamedTuple):
    """Rows with their global indices and weights."""

    indices: np.ndarray
    rows: Rows
    weights: np.ndarray

    def select(self, selection: np.ndarray) -> RowSet:
        return RowSet(self.indices[selection], take_rows(self.rows, selection), self.weights[selection])

    def merge(self, other: RowSet) -> RowSet:
        return concatenate_row_sets([self, other])


def concatenate_row_sets(row_sets: list[RowSet]) -> RowSet:
    """Return the rows of all sets, sorted by index."""
    row_sets = (
        sorted((each for each in row_sets if len(each.indices)), key=lambda each: each.indices[0]) or row_sets[:1]
    )
    if len(row_sets) == 1:
        return row_sets[0]
    indices, rows, weights = zip(*row_sets, strict=True)
    if isinstance(rows[0], np.ndarray):
        all_rows = np.concatenate(rows)
    else:
        from scipy.sparse import vstack

        all_rows = vstack(rows, format="csr")
    result = RowSet(np.concatenate(indices), all_rows, np.concatenate(weights))
    return result if (result.indices[1:] >= result.indices[:-1]).all() else result.select(np.argsort(result.indices))


def pack_row_set(row_set: RowSet) -> dict[str, np.ndarray]:
    """Return plain arrays for a checkpoint."""
    indices, rows, weights = row_set
    if isinstance(rows, np.ndarray):
        return {"indices": indices, "weights": weights, "values": rows}
    parts = {"values": rows.data, "columns": rows.indices, "offsets": rows.indptr, "shape": np.array(rows.shape)}
    return {"indices": indices, "weights": weights, **parts}


def unpack_row_set(arrays: dict[str, np.ndarray]) -> RowSet:
    rows = arrays["values"]
    if "offsets" in arrays:
        from scipy.sparse import csr_array

        rows = csr_array((rows, arrays["columns"], arrays["offsets"]), tuple(arrays["shape"]))
    return RowSet(arrays["indices"], rows, arrays["weights"])


def densify(rows: Rows) -> np.ndarray:
    return np.array(rows if isinstance(rows, np.ndarray) else rows.toarray(), np.float64, order="C")
