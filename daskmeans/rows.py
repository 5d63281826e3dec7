"""Dense and sparse rows, which every layer handles: their shape, selection and conversion."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

type Rows = Any
"""A 2-D ``numpy.ndarray`` of any real dtype and memory order, a ``numpy.ma.MaskedArray`` whose mask marks the
values that the source declares missing, or a ``scipy.sparse.csr_array`` without duplicate entries."""


class RowShape(NamedTuple):
    """The metadata from which work and memory are planned. `row_bytes` is the mean decoded size of a row."""

    row_count: int
    feature_count: int
    row_bytes: float
    is_sparse: bool

    @classmethod
    def from_rows(cls, rows: Rows) -> RowShape:
        if isinstance(rows, np.ndarray):
            return cls(len(rows), rows.shape[1], rows.shape[1] * rows.itemsize, False)
        return cls(rows.shape[0], rows.shape[1], count_bytes(rows) / rows.shape[0], True)


def count_bytes(rows: Rows) -> int:
    return rows.nbytes if isinstance(rows, np.ndarray) else rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    """Return a view of a range of rows. SciPy's slicing and its constructor would both copy the stored values."""
    if isinstance(rows, np.ndarray):
        return rows[start:stop]
    offsets = rows.indptr[start : stop + 1]
    view, stored = type(rows)((len(offsets) - 1, rows.shape[1]), dtype=rows.dtype), slice(offsets[0], offsets[-1])
    view.indptr, view.indices, view.data = offsets - offsets[0], rows.indices[stored], rows.data[stored]
    return view


def take_rows(rows: Rows, selection: np.ndarray) -> Rows:
    # ``take`` is several times faster than indexing on narrow rows, but first copies an array that is not contiguous.
    is_contiguous = isinstance(rows, np.ndarray) and rows.flags.c_contiguous
    return rows.take(selection, axis=0) if is_contiguous and selection.dtype != bool else rows[selection]


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    from scipy.sparse import vstack

    return vstack(parts, format="csr")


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
    return drain_row_sets(list(row_sets))


def drain_row_sets(row_sets: list[RowSet]) -> RowSet:
    """Return ``concatenate_row_sets(row_sets)``, and empty the list meanwhile, so that no dense row is held twice."""
    row_sets[:] = (
        sorted((each for each in row_sets if len(each.indices)), key=lambda each: each.indices[0]) or row_sets[:1]
    )
    if len(row_sets) == 1:
        return row_sets.pop()
    indices = np.concatenate([each.indices for each in row_sets])
    weights, parts = np.concatenate([each.weights for each in row_sets]), [each.rows for each in row_sets]
    row_sets.clear()
    if isinstance(parts[0], np.ndarray):
        rows, stop = np.empty((len(indices), parts[0].shape[1]), np.result_type(*{each.dtype for each in parts})), 0
        parts.reverse()
        while parts:
            start, stop = stop, stop + len(parts[-1])
            rows[start:stop] = parts.pop()
    else:
        rows = concatenate_rows(parts)
    result = RowSet(indices, rows, weights)
    return result if (indices[1:] >= indices[:-1]).all() else result.select(np.argsort(indices))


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
