"""The rows of a stored array."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.arrays.axes import check_dtype, check_not_empty, get_source_fields
from daskmeans.io.arrays.chunking import check_decoded_size, get_largest_chunk, plan_blocks
from daskmeans.io.arrays.stored import StoredArray, remove_item
from daskmeans.io.source import Metadata, ReadableSource, Region, Rows, flatten_block

if TYPE_CHECKING:
    import dask.array as da


@dataclass(kw_only=True, eq=False, repr=False)
class ArraySource(ReadableSource):
    """The rows of `array`, whose features lie along `feature_axis`."""

    array: StoredArray
    feature_axis: int

    @property
    def is_in_memory(self) -> bool:
        return self.array.is_in_memory

    def read(self, region: Region) -> Rows:
        return flatten_block(self._read_block((*region, slice(0, self.feature_count))))

    def to_dask(self) -> da.Array:
        from daskmeans.io.arrays.lazy import build_lazy_array

        return build_lazy_array(self.array, self._read_block, (*self.row_chunks, (self.feature_count,)))

    def _read_block(self, selection: Region) -> Any:
        """Read `selection`, whose last slice selects features, with the feature axis last."""
        axis = self.feature_axis
        if axis == len(selection) - 1:
            return self.array.read(selection)
        return np.moveaxis(self.array.read((*selection[:axis], selection[-1], *selection[axis:-1])), axis, -1)

    def __getstate__(self) -> dict[str, Any]:
        # Tasks need no names or coordinates, which can be as large as a block.
        return vars(self) | vars(Metadata())


def build_array_source(array: StoredArray, feature_axis: int) -> ArraySource:
    """Validate `array` and plan its blocks."""
    check_dtype(array.name, array.dtype)
    check_not_empty(array.name, array.shape, feature_axis)
    feature_count, row_shape = array.shape[feature_axis], remove_item(array.shape, feature_axis)
    row_chunks: Any = remove_item(array.chunks, feature_axis)
    row_bytes: float = feature_count * array.dtype.itemsize
    if array.sparse_bytes is not None:
        if feature_axis != 1:
            raise ValueError(f"{array.name} is sparse, so feature_axis must be 1; got {feature_axis}.")
        row_bytes = array.sparse_bytes / math.prod(row_shape)
    elif array.is_in_memory and row_chunks == row_shape:
        row_chunks = tuple((length,) for length in row_shape)
    else:
        extents = [get_largest_chunk(*axis) for axis in zip(row_shape, row_chunks, strict=True)]
        check_decoded_size(array.name, (*extents, feature_count), array.element_bytes)
        row_chunks = plan_blocks(row_shape, row_chunks, feature_count * array.element_bytes)
    return ArraySource(
        name=array.name,
        row_chunks=row_chunks,
        feature_count=feature_count,
        dtype=array.dtype,
        is_sparse=array.sparse_bytes is not None,
        row_bytes=row_bytes,
        array=array,
        feature_axis=feature_axis,
        **get_source_fields(array.metadata, feature_axis, len(array.shape)),
    )
