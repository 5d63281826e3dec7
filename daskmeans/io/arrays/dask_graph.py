"""Dask arrays of any chunk layout as sources."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.arrays.array_source import rechunk_source
from daskmeans.io.arrays.axes import get_row_axes, get_source_fields
from daskmeans.io.arrays.chunking import plan_blocks, plan_rechunked_features, split_blocks
from daskmeans.io.arrays.stored import Columns, find_column_indices
from daskmeans.io.source import BLOCK_BYTES, GraphSource, Metadata, Source, check_block_shape
from daskmeans.rows import count_bytes

if TYPE_CHECKING:
    import dask.array as da

# Rechunking copies, so it pays only for blocks that differ from BLOCK_BYTES by more than this factor.
_RECHUNK_FACTOR = 8
_MIN_BLOCK_ROWS = 2048
# With fewer chunks along the features, a temporary store would not save much memory.
_MIN_FEATURE_CHUNKS = 4


@dataclass(eq=False)
class GraphArray:
    """A Dask array with known chunk sizes, and its metadata."""

    name: str
    array: da.Array
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        return self.array.chunks

    def select_columns(self, columns: Columns, exclude: Collection[str], axis: int) -> GraphArray:
        names = self.metadata.get_axis_names(axis, self.array.ndim)
        indices = find_column_indices(self.name, names, self.shape[axis], columns, exclude)
        return self if indices is None else self.take(indices, axis)

    def take(self, indices: np.ndarray, axis: int) -> GraphArray:
        """Return the entries `indices` along `axis`."""
        metadata = self.metadata.select_indices(indices, axis, self.array.ndim)
        return GraphArray(self.name, self.array[(slice(None),) * axis + (indices,)], metadata)


@dataclass(kw_only=True, eq=False, repr=False)
class DaskSource(GraphSource):
    """The rows of a caller's Dask array. `rechunking_input` has its feature axes first, if ``prepare`` rechunks it."""

    rechunking_input: da.Array | None

    @property
    def needs_preparation(self) -> bool:
        return self.rechunking_input is not None

    def prepare(self, memory_limit: float | None = None) -> Source:
        return self if self.rechunking_input is None else rechunk_source(self, self.rechunking_input, memory_limit)


def open_graph_array(array: da.Array, name: str, metadata: Metadata | None = None) -> GraphArray:
    """Wrap `array`. Unknown chunk sizes cost a pass."""
    from daskmeans.execution.environment import check_array_implementation

    check_array_implementation()
    metadata = metadata or Metadata(format="Dask")
    if any(map(math.isnan, array.shape)):
        array = array.copy().compute_chunk_sizes()
        metadata = replace(metadata, opening_passes=1.0)
    return GraphArray(name, array, metadata)


def build_graph_source(graph: GraphArray, feature_axes: tuple[int, ...]) -> GraphSource:
    """Move the features of `graph` to one last axis, and rechunk it into blocks of whole rows."""
    from dask.array.utils import meta_from_array

    fields = get_source_fields(graph.metadata, graph.shape, feature_axes)
    row_axes, feature_count = get_row_axes(len(graph.shape), feature_axes), fields["feature_count"]
    array: Any = graph.array
    if feature_axes != (array.ndim - 1,):
        array = array.transpose(*row_axes, *feature_axes)
    row_bytes, rechunking_input = feature_count * array.dtype.itemsize, None
    if is_sparse := hasattr(meta_from_array(array), "nnz"):
        array = _rechunk_sparse(array)
        row_bytes = _estimate_sparse_row_bytes(array)
        fields["opening_passes"] += array.chunks[0][0] / array.shape[0]
    elif array.size:
        row_chunks = _merge_row_chunks(array.chunks[: len(row_axes)], row_bytes)
        if math.prod(map(max, row_chunks)) * row_bytes > BLOCK_BYTES * _RECHUNK_FACTOR:
            # Dask's tasks would hold all chunks of the same rows at once.
            if math.prod(array.numblocks[len(row_axes) :]) >= _MIN_FEATURE_CHUNKS:
                features_first = graph.array.transpose(*feature_axes, *row_axes)
                shape, chunks = fields["feature_shape"], array.chunks[len(row_axes) :]
                read_features = plan_rechunked_features(shape, chunks, row_chunks, array.dtype.itemsize)
                rechunking_input = _rechunk_dense(features_first, (*read_features, *row_chunks))
                # In one step, the graph that `prepare` replaces would have a task per pair of a chunk and a block.
                array = array.rechunk((*row_chunks, *shape), method="tasks")
            row_chunks = split_blocks(row_chunks, row_bytes)
        array = _rechunk_dense(array, (*row_chunks, *((length,) for length in fields["feature_shape"])))
        array = array.reshape(*array.shape[: len(row_axes)], feature_count)
    return DaskSource(
        name=graph.name,
        row_chunks=array.chunks[:-1],
        dtype=array.dtype,
        is_sparse=is_sparse,
        may_be_masked=np.ma.isMaskedArray(meta_from_array(graph.array)),
        row_bytes=row_bytes,
        array=array,
        rechunking_input=rechunking_input,
        **fields,
    )


def _rechunk_dense(array: da.Array, chunks: tuple[tuple[int, ...], ...]) -> da.Array:
    """Rechunk `array`. Its blocks are checked first, because slicing would hide one that is too long."""
    from daskmeans.execution.dask_internals import map_blocks_with_shapes, rechunk_without_copies

    if chunks == array.chunks:
        return array
    return rechunk_without_copies(map_blocks_with_shapes(check_block_shape, array), chunks)


def _merge_row_chunks(chunks: tuple[tuple[int, ...], ...], row_bytes: int) -> tuple[tuple[int, ...], ...]:
    """Drop empty chunks, and merge tiny ones."""
    chunks = tuple(tuple(filter(None, sizes)) for sizes in chunks)
    shape = tuple(map(sum, chunks))
    mean_rows = math.prod(shape) / math.prod(map(len, chunks))
    # A block's fixed cost is that of a few hundred rows, so chunks of many rows stay unmerged down to a smaller size.
    if mean_rows * row_bytes * _RECHUNK_FACTOR * (4 if mean_rows >= _MIN_BLOCK_ROWS else 1) < BLOCK_BYTES:
        chunks = plan_blocks(shape, chunks, row_bytes)
    return chunks


def _rechunk_sparse(array: da.Array) -> da.Array:
    """Return `array` as one CSR block for each non-empty row chunk."""
    import dask.array as da
    from scipy.sparse import csr_array

    if 0 in array.chunks[0]:
        array = array.blocks[[index for index, size in enumerate(array.chunks[0]) if size]]
    meta = csr_array((0, 0), dtype=array.dtype)
    return da.blockwise(_join_sparse_blocks, "ik", array, "ij", new_axes={"k": array.shape[1]}, meta=meta)


def _estimate_sparse_row_bytes(array: da.Array) -> float:
    """Measure the first block, because metadata do not give the density."""
    from dask import delayed

    return delayed(count_bytes)(array.blocks[0].to_delayed().item()).compute() / array.chunks[0][0]


def _join_sparse_blocks(blocks: list[Any]) -> Any:
    from scipy.sparse import hstack

    from daskmeans.io.arrays.sparse import convert_to_csr

    matrices = [convert_to_csr(block) for block in blocks]
    return matrices[0] if len(matrices) == 1 else hstack(matrices, format="csr")
