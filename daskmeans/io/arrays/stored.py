"""The interface that every format implements: an N-D array that reads rectangular selections."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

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
        names = get_axis_names(self.metadata, axis, len(self.shape))
        indices = find_column_indices(self.name, names, self.shape[axis], columns, exclude)
        if indices is None:
            return self
        fields = get_fields(self)
        fields["shape"] = replace_item(self.shape, axis, len(indices))
        fields["chunks"] = replace_item(self.chunks, axis, len(indices))
        fields["metadata"] = select_metadata(self.metadata, indices, axis, len(self.shape))
        fields["read_factor"] = self.read_factor * self.shape[axis] / max(len(indices), 1)
        return ColumnSubset(**fields, array=self, axis=axis, indices=indices)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "metadata"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, metadata=Metadata())


@dataclass(kw_only=True, eq=False, repr=False)
class ColumnSubset(StoredArray):
    """The entries `indices` of `array` along `axis`."""

    array: StoredArray
    axis: int
    indices: np.ndarray

    def read(self, selection: Selection) -> Any:
        indices = self.indices[selection[self.axis]]
        first = int(indices.min())
        values = self.array.read(replace_item(selection, self.axis, slice(first, int(indices.max()) + 1)))
        return values[(slice(None),) * self.axis + (indices - first,)]


def get_fields(array: StoredArray, **changes: Any) -> dict[str, Any]:
    """Return the base-class fields of `array` with `changes`, to construct an array that wraps it."""
    return {name: getattr(array, name) for name in StoredArray.__dataclass_fields__} | changes


def get_axis_names(metadata: Metadata, axis: int, ndim: int) -> tuple[str, ...] | None:
    """Return the column names or string coordinate of `axis`, if it has any."""
    if axis == ndim - 1 and metadata.feature_names is not None:
        return metadata.feature_names
    if (coordinates := metadata.coordinates) and (variable := coordinates.variables.get(coordinates.dimensions[axis])):
        names = tuple(variable.values.tolist())
        return names if all(isinstance(name, str) for name in names) else None
    return None


def find_column_indices(
    source_name: str, names: Sequence[str] | None, count: int, columns: Columns, exclude: Collection[str]
) -> np.ndarray | None:
    """Resolve column names and positions. Return None if they select all `count` columns in order."""
    positions = {name: index for index, name in enumerate(names or ())}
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


def select_metadata(metadata: Metadata, indices: np.ndarray, axis: int, ndim: int) -> Metadata:
    """Return `metadata` for the entries `indices` along `axis`."""
    if axis == ndim - 1 and metadata.feature_names is not None:
        metadata = replace(metadata, feature_names=tuple(metadata.feature_names[index] for index in indices))
    if coordinates := metadata.coordinates:
        dimension, variables = coordinates.dimensions[axis], dict(coordinates.variables)
        for name, variable in variables.items():
            if dimension in variable.dimensions:
                values = variable.values.take(indices, variable.dimensions.index(dimension))
                variables[name] = variable._replace(values=values)
        metadata = replace(metadata, coordinates=replace(coordinates, variables=variables))
    return metadata


def format_names(names: Sequence[str], limit: int = 20) -> str:
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + remainder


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
