"""Sparse matrices in memory, and in CSR or CSC form on storage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from daskmeans.io.arrays.chunking import split_length
from daskmeans.io.arrays.stored import Selection, StoredArray, format_selection
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.source import BLOCK_BYTES, Metadata
from daskmeans.rows import count_bytes, slice_rows

# Every row block of a CSC matrix scans all of it, so those blocks are as large as a small worker allows.
_CSC_BLOCK_BYTES = 4 * BLOCK_BYTES
_OFFSET_BYTES = 8


def convert_to_csr(matrix: Any) -> sparse.csr_array:
    """Return `matrix` as a CSR array without duplicate entries, sharing its buffers if it already is one."""
    return _sum_duplicates(_wrap_checked(matrix, "A sparse block"))


def _sum_duplicates(matrix: sparse.csr_array) -> sparse.csr_array:
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _wrap_checked(matrix: Any, name: str) -> sparse.csr_array:
    """Return `matrix` as a CSR array. Neither SciPy's conversions nor the kernels check the bounds of indices."""
    if sparse.issparse(matrix) and matrix.format in ("csr", "csc") and matrix.ndim == 2:
        offsets, length = matrix.indptr, matrix.shape[matrix.format == "csr"]
        is_valid = len(offsets) == matrix.shape[matrix.format == "csc"] + 1 and offsets[0] == 0
        if (
            not is_valid
            or offsets[-1] > min(len(matrix.indices), len(matrix.data))
            or (offsets[1:] < offsets[:-1]).any()
        ):
            raise ValueError(f"{name} is corrupt: indptr is not an increasing sequence of offsets into indices.")
        indices = matrix.indices[: offsets[-1]]
        # As unsigned integers, negative indices are large.
        if len(indices) and indices.view(f"u{indices.itemsize}").max() >= length:
            raise ValueError(
                f"{name} has indices from {indices.min()} to {indices.max()}; its shape {matrix.shape} allows 0 to "
                f"{length - 1}."
            )
    return sparse.csr_array(matrix.tocsr() if hasattr(matrix, "tocsr") else matrix)


def _select_columns(rows: sparse.csr_array, columns: slice) -> sparse.csr_array:
    return rows if columns.stop - columns.start == rows.shape[1] else rows[:, columns]


@dataclass(kw_only=True, eq=False, repr=False)
class MemorySparseArray(StoredArray):
    matrix: sparse.csr_array
    is_canonical: bool

    def read(self, selection: Selection) -> sparse.csr_array:
        rows = slice_rows(self.matrix, selection[0].start, selection[0].stop)
        return _select_columns(rows if self.is_canonical else _sum_duplicates(rows), selection[1])


def open_memory_sparse(matrix: Any, name: str) -> MemorySparseArray:
    """Wrap a CSR matrix without copying it. Other formats cannot be read by row, so they are converted."""
    matrix = _wrap_checked(matrix, name)
    return MemorySparseArray(
        name=name,
        shape=matrix.shape,
        dtype=matrix.dtype,
        chunks=tuple((length,) for length in matrix.shape),
        is_in_memory=True,
        sparse_bytes=count_bytes(matrix),
        matrix=matrix,
        is_canonical=matrix.has_canonical_format,
    )


@dataclass(kw_only=True, eq=False, repr=False)
class CompressedMatrix(StoredArray):
    """A matrix stored as the three arrays of the CSR or CSC format."""

    data: StoredArray
    indices: StoredArray
    indptr: StoredArray
    is_row_major: bool

    def read(self, selection: Selection) -> sparse.csr_array:
        rows, columns = selection
        if self.is_row_major:
            return _select_columns(_sum_duplicates(self._read_major_range(rows)), columns)
        offsets = self.indptr.read((slice(columns.start, columns.stop + 1),))
        edges = columns.start + np.array([0, *_find_block_edges(offsets, 0, self.entry_bytes), len(offsets) - 1])
        slabs = [self._read_major_range(slice(*pair))[:, rows] for pair in _pair_edges(edges)]
        return convert_to_csr(sparse.vstack(slabs, format="csr").T)

    @property
    def entry_bytes(self) -> int:
        return self.data.dtype.itemsize + self.indices.dtype.itemsize

    def _read_major_range(self, major: slice) -> sparse.csr_array:
        """Return a range of rows of a CSR matrix, or of rows of the transpose of a CSC matrix."""
        offsets = self.indptr.read((slice(major.start, major.stop + 1),)).astype(np.int64)
        subject = f"{'rows' if self.is_row_major else 'columns'} {format_selection((major,))} of {self.name}"
        if offsets[0] < 0 or offsets[-1] > self.data.shape[0] or (np.diff(offsets) < 0).any():
            raise ValueError(f"Cannot read {subject}: indptr is not an increasing sequence of offsets into data.")
        entries = (slice(int(offsets[0]), int(offsets[-1])),)
        data, indices = self.data.read(entries).astype(self.dtype, copy=False), self.indices.read(entries)
        index_dtype = np.int32 if max(len(data), *self.shape) < 2**31 and indices.itemsize <= 4 else np.int64
        indices, offsets = indices.astype(index_dtype, copy=False), (offsets - offsets[0]).astype(index_dtype)
        with translate_errors(subject):
            matrix = sparse.csr_array((data, indices, offsets), (len(offsets) - 1, self.shape[self.is_row_major]))
            # The kernels index the centers without bounds checks.
            matrix.check_format(full_check=True)
        return matrix


def open_compressed_matrix(
    name: str, shape: tuple[int, ...], data: StoredArray, indices: StoredArray, indptr: StoredArray, is_row_major: bool
) -> CompressedMatrix:
    """Plan row blocks with about equal numbers of stored values."""
    if indptr.shape != (shape[not is_row_major] + 1,) or data.shape != indices.shape:
        raise ValueError(
            f"{name} is corrupt: data {data.shape}, indices {indices.shape} and indptr {indptr.shape} do not form a "
            f"sparse matrix of shape {shape}."
        )
    entry_bytes = data.dtype.itemsize + indices.dtype.itemsize
    byte_count = data.shape[0] * entry_bytes + shape[0] * _OFFSET_BYTES
    notes = data.metadata.notes
    if is_row_major:
        edges, step = [0, shape[0]], BLOCK_BYTES // _OFFSET_BYTES
        for start in range(0, shape[0], step):
            offsets = indptr.read((slice(start, min(start + step, shape[0]) + 1),))
            edges.extend(start + _find_block_edges(offsets, start, entry_bytes))
        row_chunks = tuple(stop - start for start, stop in _pair_edges(np.array(edges)))
    else:
        block_count = max(math.ceil(byte_count / _CSC_BLOCK_BYTES), 1)
        row_chunks = split_length(shape[0], max(math.ceil(shape[0] / block_count), 1))
        if len(row_chunks) > 1:
            notes += (f"{name} is stored as CSC, so each pass reads it {len(row_chunks)} times. CSR is read once.",)
    return CompressedMatrix(
        name=name,
        shape=shape,
        dtype=np.dtype(np.float32) if data.dtype == np.float16 else data.dtype.newbyteorder("="),
        chunks=(row_chunks or (0,), shape[1:]),
        sparse_bytes=byte_count,
        metadata=Metadata(format=f"{data.metadata.format}, {'CSR' if is_row_major else 'CSC'}", notes=notes),
        data=data,
        indices=indices,
        indptr=indptr,
        is_row_major=is_row_major,
    )


def _find_block_edges(offsets: np.ndarray, first_row: int, entry_bytes: int) -> np.ndarray:
    """Return the positions in `offsets` at which the decoded size passes a multiple of `BLOCK_BYTES`."""
    sizes = offsets.astype(np.int64) * entry_bytes + np.arange(first_row, first_row + len(offsets)) * _OFFSET_BYTES
    return np.flatnonzero(np.diff(sizes // BLOCK_BYTES)) + 1


def _pair_edges(edges: np.ndarray) -> Iterator[tuple[int, int]]:
    return pairwise(np.unique(edges).tolist())
