"""The interface that every format implements: an N-D array that reads rectangular selections."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskmeans.io.features import format_names
from daskmeans.io.source import Metadata

type Selection = tuple[slice, ...]
"""One slice per axis, each with an explicit start and stop."""

type AxisChunks = int | tuple[int, ...]
"""The units in which an axis is decoded: one regular size, or every size. 1 means that any range is cheap."""

type Columns = Sequence[str | int] | None


@dataclass(kw_only=True, eq=False, repr=False)
class StoredArray(ABC):
    """An array in its stored axis order.

    Attributes
    ----------
    is_masked
        Whether ``read`` can return a masked array.
    sparse_bytes
        The decoded size of a sparse matrix, whose row `chunks` are already blocks; None for dense arrays.
    read_factor
        The number of elements that ``read`` decodes for each one that it returns.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[AxisChunks, ...]
    is_in_memory: bool = False
    is_masked: bool = False
    sparse_bytes: float | None = None
    read_factor: float = 1
    metadata: Metadata = field(default_factory=Metadata)

    @abstractmethod
    def read(self, selection: Selection) -> Any:
        """Return `selection` as an ndarray, a masked array or a CSR array. Thread-safe."""

    @property
    def element_bytes(self) -> float:
        """The bytes that ``read`` decodes for each element that it returns."""
        return self.dtype.itemsize * self.read_factor

    def read_all(self) -> Any:
        return self.read(select_all(self.shape))

    def select_columns(self, columns: Columns, exclude: Collection[str], axis: int) -> StoredArray:
        """Return the array restricted along `axis` to `columns` (default: all), without those in `exclude`."""
        names = self.metadata.get_axis_names(axis, len(self.shape))
        indices = find_column_indices(self.name, names, self.shape[axis], columns, exclude)
        return self if indices is None else self.take(indices, axis)

    def take(self, indices: np.ndarray, axis: int) -> StoredArray:
        """Return the entries `indices` along `axis`."""
        fields = get_fields(
            self,
            shape=replace_item(self.shape, axis, len(indices)),
            chunks=replace_item(self.chunks, axis, _take_chunks(self.chunks[axis], indices)),
            metadata=self.metadata.select_indices(indices, axis, len(self.shape)),
            read_factor=self.read_factor * self.shape[axis] / max(len(indices), 1),
        )
        return IndexedArray(**fields, array=self, axis=axis, indices=indices)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "metadata"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, metadata=Metadata())


@dataclass(kw_only=True, eq=False, repr=False)
class IndexedArray(StoredArray):
    """The entries `indices` of `array` along `axis`."""

    array: StoredArray
    axis: int
    indices: np.ndarray

    def read(self, selection: Selection) -> Any:
        indices = self.indices[selection[self.axis]]
        ordered = np.unique(indices)
        # Skipping part of the last axis would cost a read for each row; along another axis it saves memory.
        max_gap = np.inf if self.axis == len(self.shape) - 1 else np.max(self.array.chunks[self.axis])
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > max_gap) + 1)
        if len(runs) == 1:
            return self._read_run(selection, indices)
        values = concatenate_pieces([self._read_run(selection, run) for run in runs], self.axis)
        return values.take(np.searchsorted(ordered, indices), self.axis)

    def _read_run(self, selection: Selection, indices: np.ndarray) -> Any:
        first = int(indices.min())
        values = self.array.read(replace_item(selection, self.axis, slice(first, int(indices.max()) + 1)))
        return values[(slice(None),) * self.axis + (indices - first,)]


def _take_chunks(chunks: AxisChunks, indices: np.ndarray) -> AxisChunks:
    """Return the lengths of the runs of `indices` that lie in one chunk."""
    if chunks == 1:
        return 1
    owners = indices // chunks if isinstance(chunks, int) else np.searchsorted(np.cumsum(chunks), indices, "right")
    return tuple(np.diff([0, *np.flatnonzero(np.diff(owners)) + 1, len(indices)]).tolist())


@dataclass(kw_only=True, eq=False, repr=False)
class BroadcastArray(StoredArray):
    """`array` with its axis `i` moved to ``axes[i]``, and repeated along the remaining axes."""

    array: StoredArray
    axes: tuple[int, ...]

    def read(self, selection: Selection) -> np.ndarray:
        values = self.array.read(tuple(selection[axis] for axis in self.axes))
        values, shape = expand_axes(values, self.axes, len(self.shape)), get_selection_shape(selection)
        if values.shape == shape:
            return values
        data = np.broadcast_to(values, shape)
        return np.ma.MaskedArray(data, np.broadcast_to(values.mask, shape)) if np.ma.is_masked(values) else data


def broadcast_array(array: StoredArray, axes: tuple[int, ...], shape: tuple[int, ...]) -> BroadcastArray:
    """Return `array` in `shape`, with its axis `i` at ``axes[i]``. The metadata are not adapted to the new axes."""
    chunks = tuple(array.chunks[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape)))
    return BroadcastArray(**get_fields(array, shape=shape, chunks=chunks), array=array, axes=axes)


def expand_axes(values: Any, axes: tuple[int, ...], ndim: int) -> Any:
    """Return a NumPy or Dask array with its axis `i` at ``axes[i]``, and length 1 along the others of `ndim` axes."""
    if list(axes) != sorted(axes):
        values = values.transpose(np.argsort(axes).tolist())
    return values[tuple(slice(None) if axis in axes else np.newaxis for axis in range(ndim))]


def concatenate_pieces(pieces: list[Any], axis: int) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    return (np.ma if any(map(np.ma.isMaskedArray, pieces)) else np).concatenate(pieces, axis)


def get_fields(array: StoredArray, **changes: Any) -> dict[str, Any]:
    """Return the base-class fields of `array` with `changes`, to construct an array that wraps it."""
    return {name: getattr(array, name) for name in StoredArray.__dataclass_fields__} | changes


def find_column_indices(
    source_name: str, names: Sequence[str] | None, count: int, columns: Columns, exclude: Collection[str]
) -> np.ndarray | None:
    """Resolve column names and positions. Return None if they select all `count` columns in order."""
    positions = {name: index for index, name in enumerate(names or ())}
    if columns and all(str(column).isdecimal() for column in columns) and not positions.keys() >= set(columns):
        positions = {}  # Where the names are numbers too, one list is not partly names and partly positions.
    indices = []
    for column in range(count) if columns is None else columns:
        if column in positions:
            indices.append(positions[str(column)])
        elif str(column).isdecimal() and int(column) < count:
            indices.append(int(column))
        else:
            available = f"Its columns are {format_names(names)}" if names else f"Its columns are 0 to {count - 1}"
            raise ValueError(f"{source_name} has no column {column!r}. {available}.")
    indices = [index for index in indices if not names or names[index] not in exclude]
    return None if indices == list(range(count)) else np.array(indices, np.intp)


def format_selection(selection: Selection) -> str:
    return "[" + ", ".join(f"{item.start}:{item.stop}" for item in selection) + "]"


def select_all(shape: tuple[int, ...]) -> Selection:
    return tuple(slice(0, length) for length in shape)


def get_selection_shape(selection: Selection) -> tuple[int, ...]:
    return tuple(item.stop - item.start for item in selection)


def get_byte_count(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def replace_item[Item](items: tuple[Item, ...], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])


def remove_item[Item](items: tuple[Item, ...], index: int) -> tuple[Item, ...]:
    return items[:index] + items[index + 1 :]


def mask_values(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Mask `values`, which must be a writable floating-point array, and store NaN under the mask."""
    if not mask.any():
        return values
    np.copyto(values, np.nan, where=mask)
    return np.ma.MaskedArray(values, mask, fill_value=np.nan)


@dataclass(kw_only=True, eq=False, repr=False)
class MemoryArray(StoredArray):
    values: np.ndarray

    def read(self, selection: Selection) -> np.ndarray:
        return self.values[selection or ...]


def open_memory_array(values: Any, name: str, *, is_numeric: bool = True) -> MemoryArray:
    """Wrap an array without copying it, or convert a sequence. `is_numeric` converts Python objects to float64."""
    is_masked = type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray)
    values = values if is_masked else np.asarray(values)
    if is_numeric and values.dtype.kind == "O":
        values = values.astype(np.float64)
    return MemoryArray(
        name=name,
        shape=values.shape,
        dtype=values.dtype,
        # Rows of a matrix are views, so it needs no blocks; flattening more axes can copy.
        chunks=values.shape if values.ndim == 2 and values.size else (1,) * values.ndim,
        is_in_memory=True,
        is_masked=is_masked,
        values=values,
    )
