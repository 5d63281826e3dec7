"""Dask arrays over stored arrays."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from daskmeans.execution.environment import check_array_implementation
from daskmeans.execution.retries import call_with_retries
from daskmeans.io.arrays.chunking import plan_blocks
from daskmeans.io.arrays.stored import Selection, StoredArray
from daskmeans.io.labeled import view_dask_array


class OpenedArray(da.Array):
    """A Dask array that remembers the stored array that it reads, so that a fit can bypass its graph."""

    stored: StoredArray
    stored_name: str

    def get_stored(self) -> StoredArray | None:
        """Return the stored array, unless item assignment has replaced the graph."""
        return self.stored if self.name == self.stored_name else None


@dataclass(eq=False)
class _BlockReader:
    """The graph node that all tasks of one array share."""

    read: Callable[[Selection], Any]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _read_block(reader: _BlockReader, selection: Selection) -> Any:
    block = call_with_retries(reader.read, selection)
    return np.ma.getdata(block) if np.ma.isMaskedArray(block) and not np.ma.is_masked(block) else block


def build_lazy_array(
    array: StoredArray, read: Callable[[Selection], Any], chunks: tuple[tuple[int, ...], ...]
) -> da.Array:
    """Return a Dask array whose blocks come from `read` and have the type and dtype of those of `array`."""
    check_array_implementation()
    meta: Any = np.empty((0,) * len(chunks), array.dtype)
    if array.sparse_bytes is not None:
        from scipy.sparse import csr_array

        meta = csr_array((0, 0), dtype=array.dtype)
    elif array.is_masked:
        meta = np.ma.asanyarray(meta)
    reader = _BlockReader(read, tuple(map(sum, chunks)), array.dtype)
    # A new key for each opening prevents a scheduler from serving the blocks of a store that has been rewritten.
    name = f"read-{uuid.uuid4().hex}"
    return da.from_array(reader, chunks, name=name, getitem=_read_block, asarray=False, meta=meta)


def wrap_stored_array(array: StoredArray, chunks: tuple[tuple[int, ...], ...] | None = None) -> OpenedArray:
    """Return `array` as a Dask array, by default in blocks of whole chunks."""
    if chunks is None and array.sparse_bytes is not None:
        chunks = (tuple(np.atleast_1d(array.chunks[0]).tolist()), array.shape[1:])
    lazy = build_lazy_array(array, array.read, chunks or plan_blocks(array.shape, array.chunks, array.element_bytes))
    opened = view_dask_array(lazy, OpenedArray)
    opened.stored, opened.stored_name = array, lazy.name
    return opened
