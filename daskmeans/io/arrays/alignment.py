"""Alignment of per-row values, such as weights and identifiers, with the rows of a source."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.arrays.dask_graph import GraphArray
from daskmeans.io.arrays.stored import Selection, StoredArray, get_fields, get_selection_shape
from daskmeans.io.source import Metadata, Source

if TYPE_CHECKING:
    import dask.array as da


@dataclass(kw_only=True, eq=False, repr=False)
class BroadcastArray(StoredArray):
    """`array` with its axis `i` moved to ``axes[i]``, and repeated along the remaining axes."""

    array: StoredArray
    axes: tuple[int, ...]

    def read(self, selection: Selection) -> np.ndarray:
        values = self.array.read(tuple(selection[axis] for axis in self.axes))
        values, shape = _expand_axes(values, self.axes, len(self.shape)), get_selection_shape(selection)
        if values.shape == shape:
            return values
        data = np.broadcast_to(values, shape)
        return np.ma.MaskedArray(data, np.broadcast_to(values.mask, shape)) if np.ma.is_masked(values) else data


def match_axes(values: StoredArray | GraphArray, source: Source, label: str) -> tuple[int, ...]:
    """Return the axis of ``(*source.row_shape, 1)`` that corresponds to each axis of `values`."""
    shape, row_shape = values.shape, source.row_shape
    if isinstance(values, StoredArray) and values.sparse_bytes is not None:
        raise TypeError(f"{label} must be dense; got a sparse matrix.")
    coordinates, row_coordinates = values.metadata.coordinates, source.coordinates
    if coordinates and row_coordinates and set(coordinates.dimensions) <= set(row_coordinates.dimensions):
        axes = tuple(map(row_coordinates.dimensions.index, coordinates.dimensions))
        if shape != (expected_shape := tuple(row_shape[axis] for axis in axes)):
            raise ValueError(f"{label}.shape == {shape}, expected {expected_shape} for {coordinates.dimensions}!")
        for dimension in coordinates.dimensions:
            own, other = coordinates.variables.get(dimension), row_coordinates.variables.get(dimension)
            if own and other and _is_reordered(own.values, other.values):
                raise ValueError(f"The coordinate {dimension!r} of {label} is not in the order of {source.name}.")
        return axes
    # A table presents a single column as a matrix.
    is_table_column = shape == (*row_shape, 1) and len(values.metadata.feature_names or ()) == 1
    if shape not in (row_shape, ()) and not is_table_column:
        raise ValueError(f"{label}.shape == {shape}, expected {row_shape}!")
    return tuple(range(len(shape)))


def broadcast_stored(array: StoredArray, axes: tuple[int, ...], shape: tuple[int, ...]) -> BroadcastArray:
    fields = get_fields(array, shape=shape, chunks=(1,) * len(shape), metadata=Metadata(notes=array.metadata.notes))
    return BroadcastArray(**fields, array=array, axes=axes)


def broadcast_graph(array: da.Array, axes: tuple[int, ...], chunks: tuple[tuple[int, ...], ...]) -> da.Array:
    import dask.array as da

    array = array.rechunk(tuple(chunks[axis] for axis in axes), method="tasks") if axes else array
    array, shape = _expand_axes(array, axes, len(chunks)), tuple(map(sum, chunks))
    return array if array.shape == shape else da.broadcast_to(array, shape, chunks)


def _expand_axes(values: Any, axes: tuple[int, ...], ndim: int) -> Any:
    if list(axes) != sorted(axes):
        values = values.transpose(np.argsort(axes).tolist())
    return values[tuple(slice(None) if axis in axes else np.newaxis for axis in range(ndim))]


def _is_reordered(first: np.ndarray, second: np.ndarray) -> bool:
    return not np.array_equal(first, second) and np.array_equal(np.sort(first), np.sort(second))
