"""The rows of a stored array."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from daskmeans.io.arrays.axes import get_row_axes, get_source_fields
from daskmeans.io.arrays.chunking import check_decoded_size, get_largest_chunk, plan_blocks
from daskmeans.io.arrays.stored import StoredArray
from daskmeans.io.source import Metadata, ReadableSource, Region, flatten_block, take_features
from daskmeans.rows import Rows

if TYPE_CHECKING:
    import dask.array as da


@dataclass(kw_only=True, eq=False, repr=False)
class ArraySource(ReadableSource):
    """The rows of `array`, whose features lie along `feature_axes`."""

    array: StoredArray
    feature_axes: tuple[int, ...]

    @property
    def is_in_memory(self) -> bool:
        return self.array.is_in_memory

    def read(self, region: Region) -> Rows:
        return flatten_block(self._read_block(region))

    def to_dask(self) -> da.Array:
        from daskmeans.io.arrays.lazy import build_lazy_array

        return build_lazy_array(self.array, self._read_block, (*self.row_chunks, (self.feature_count,)))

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
    if array.sparse_bytes is not None:
        if feature_axes != (1,):
            raise ValueError(f"{array.name} is sparse, so feature_axis must be 1; got {feature_axes[0]}.")
        row_bytes = array.sparse_bytes / max(math.prod(row_shape), 1)
    elif array.is_in_memory and row_chunks == row_shape:
        row_chunks = tuple((length,) for length in row_shape)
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
        **fields,
    )
