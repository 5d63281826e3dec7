"""The rows of a stored array."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.arrays.axes import get_row_axes, get_source_fields
from daskmeans.io.arrays.chunking import (
    Chunks,
    check_decoded_size,
    get_largest_chunk,
    needs_rechunking,
    plan_blocks,
    plan_rechunked_features,
    plan_rechunked_rows,
    split_blocks,
)
from daskmeans.io.arrays.stored import StoredArray, broadcast_array
from daskmeans.io.redaction import redact_errors
from daskmeans.io.source import (
    GraphSource,
    Metadata,
    ReadableSource,
    Region,
    Source,
    flatten_block,
    take_features,
    take_graph_features,
)
from daskmeans.io.versions import list_versions
from daskmeans.rows import Rows

if TYPE_CHECKING:
    import dask.array as da


@dataclass(kw_only=True, eq=False, repr=False)
class ArraySource(ReadableSource):
    """The rows of `array`, whose features lie along `feature_axes`.

    `rechunking_plan` holds the chunks in which ``prepare`` reads the array, feature axes first, if it must rechunk it.
    """

    array: StoredArray
    feature_axes: tuple[int, ...]
    rechunking_plan: Chunks | None = None

    @property
    def is_in_memory(self) -> bool:
        return self.array.is_in_memory

    def read(self, region: Region) -> Rows:
        return flatten_block(self._read_block(region))

    def to_dask(self) -> da.Array:
        from daskmeans.io.arrays.lazy import build_lazy_array

        return build_lazy_array(self.array, self._read_block, (*self.row_chunks, (self.feature_count,)))

    @property
    def needs_preparation(self) -> bool:
        return self.rechunking_plan is not None

    def prepare(self, memory_limit: float | None = None) -> Source:
        if self.rechunking_plan is None:
            return self
        from daskmeans.io.arrays.lazy import build_lazy_array

        order = (*self.feature_axes, *get_row_axes(len(self.array.shape), self.feature_axes))
        array = broadcast_array(self.array, tuple(np.argsort(order).tolist()), tuple(map(sum, self.rechunking_plan)))
        return rechunk_source(self, build_lazy_array(array, array.read, self.rechunking_plan), memory_limit)

    def _read_block(self, region: Region) -> Any:
        """Read the rows that the leading slices of `region` select, with the features on one last axis."""
        shape, axes = self.array.shape, self.feature_axes
        slices = iter(region)
        values = self.array.read(
            tuple(slice(0, length) if axis in axes else next(slices) for axis, length in enumerate(shape))
        )
        if axes != (len(shape) - 1,):
            values = values.transpose(*get_row_axes(len(shape), axes), *axes)
            values = values.reshape(*values.shape[: -len(axes)], math.prod(self.feature_shape))
        return values if self.feature_indices is None else take_features(values, self.feature_indices)

    def __getstate__(self) -> dict[str, Any]:
        # Tasks need no names or coordinates, which can be as large as a block.
        return vars(self) | vars(Metadata()) | {"feature_coordinates": None}


def build_array_source(array: StoredArray, feature_axes: tuple[int, ...]) -> ArraySource:
    """Plan the blocks of `array`."""
    fields = get_source_fields(array.metadata, array.shape, feature_axes)
    row_axes, feature_count = get_row_axes(len(array.shape), feature_axes), fields["feature_count"]
    row_shape = tuple(array.shape[axis] for axis in row_axes)
    row_chunks: Any = tuple(array.chunks[axis] for axis in row_axes)
    row_bytes: float = feature_count * array.dtype.itemsize
    plan = None
    if array.sparse_bytes is not None:
        if feature_axes != (1,):
            raise ValueError(f"{array.name} is sparse, so feature_axis must be 1; got {feature_axes[0]}.")
        row_bytes = array.sparse_bytes / max(math.prod(row_shape), 1)
    elif array.is_in_memory and row_chunks == row_shape:
        row_chunks = tuple((length,) for length in row_shape)
    elif not array.is_in_memory and needs_rechunking(array, feature_axes):
        read_rows = plan_rechunked_rows(row_shape, row_chunks, array.element_bytes)
        feature_chunks = [array.chunks[axis] for axis in feature_axes]
        read_features = plan_rechunked_features(fields["feature_shape"], feature_chunks, read_rows, array.element_bytes)
        plan, row_chunks = (*read_features, *read_rows), split_blocks(read_rows, row_bytes)
    else:
        extents = [get_largest_chunk(*axis) for axis in zip(row_shape, row_chunks, strict=True)]
        check_decoded_size(array.name, (*extents, feature_count), array.element_bytes)
        row_chunks = plan_blocks(row_shape, row_chunks, feature_count * array.element_bytes)
    return ArraySource(
        name=array.name,
        row_chunks=row_chunks,
        dtype=array.dtype,
        is_sparse=array.sparse_bytes is not None,
        may_be_masked=array.is_masked,
        row_bytes=row_bytes,
        array=array,
        feature_axes=feature_axes,
        rechunking_plan=plan,
        **fields,
    )


def rechunk_source(source: Source, array: da.Array, memory_limit: float | None) -> Source:
    """Return `source` with the values of `array`, whose feature axes come first, rechunked into its blocks."""
    from daskmeans.io.arrays.rechunking import rechunk_rows

    with redact_errors():
        rechunked = rechunk_rows(array, source.name, source.row_chunks, memory_limit)
    fields = {name: getattr(source, name) for name in Source.__dataclass_fields__}
    fields |= {"opening_passes": source.opening_passes + 1, "dtype": rechunked.dtype}
    feature_axes = tuple(range(len(source.feature_shape)))
    if isinstance(rechunked, StoredArray):
        return ArraySource(
            **fields, array=replace(rechunked, versions=list_versions(source)), feature_axes=feature_axes
        )
    rows = rechunked.transpose(*get_row_axes(rechunked.ndim, feature_axes), *feature_axes)
    rows = rows.reshape(*source.row_shape, math.prod(source.feature_shape))
    if source.feature_indices is not None:
        rows = take_graph_features(rows, source.feature_indices)
    return GraphSource(**fields, array=rows)
