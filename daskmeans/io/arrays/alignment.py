"""Alignment of arrays by dimension names and coordinates: the files of a glob, weights, and a model's features."""

from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.arrays.dask_graph import GraphArray
from daskmeans.io.arrays.stored import StoredArray, expand_axes
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.features import format_names

if TYPE_CHECKING:
    import dask.array as da

type Opened = StoredArray | GraphArray

# Floating-point coordinates match within this fraction of their smallest spacing, or within the rounding to float32.
_SPACING_TOLERANCE = 1e-3
_LONGITUDE_NAMES = ("lon", "longitude")


def find_coordinate_indices(coordinates: Coordinates, reference: Coordinates, dimension: str) -> np.ndarray | None:
    """Return the index in `coordinates` of each value of `reference` along `dimension`, or -1 where it is absent.

    The result is None if the values are equal, or if either has none.
    """
    values, expected = coordinates.get_values(dimension), reference.get_values(dimension)
    if values is None or expected is None or are_values_equal(values, expected):
        return None
    import pandas as pd

    is_numeric = {values.dtype.kind, expected.dtype.kind} <= set("iuf")
    if is_numeric and _is_longitude(reference, dimension):
        values, expected = values.astype(np.float64) % 360, expected.astype(np.float64) % 360
    index = pd.Index(values.astype(values.dtype.newbyteorder("=")))
    if not index.is_unique or index.hasnans:
        return np.full(len(expected), -1)
    if not is_numeric or "f" not in (values.dtype.kind, expected.dtype.kind):
        return index.get_indexer(expected.astype(expected.dtype.newbyteorder("=")))
    ordered, order = index.astype(np.float64).sort_values(return_indexer=True)
    positions = ordered.get_indexer(
        expected.astype(np.float64), "nearest", tolerance=_get_tolerance(ordered.to_numpy())
    )
    return np.where(positions < 0, -1, order[positions])


def has_same_values(coordinates: Coordinates, reference: Coordinates, dimension: str) -> bool:
    """Whether both have a coordinate of `dimension`, with the same values in any order."""
    values, expected = coordinates.get_values(dimension), reference.get_values(dimension)
    if values is None or expected is None or len(values) != len(expected):
        return False
    indices = find_coordinate_indices(coordinates, reference, dimension)
    return indices is None or bool((indices >= 0).all())


def are_values_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind and first.dtype.kind in "fMm")


def _get_tolerance(ordered: np.ndarray) -> float:
    # The rounding of a longitude is that of its value before the reduction modulo 360, which is of the same size.
    rounding = float(np.abs(ordered).max() * np.finfo(np.float32).eps)
    spacing = float(np.diff(ordered).min()) if len(ordered) > 1 else rounding * 4
    return min(max(rounding, spacing * _SPACING_TOLERANCE), spacing / 4)


def _is_longitude(coordinates: Coordinates, dimension: str) -> bool:
    units = str(coordinates.dataset.variables[dimension].attrs.get("units")).lower()
    return dimension.lower() in _LONGITUDE_NAMES or units.replace("degrees", "degree") in ("degree_east", "degree_e")


def align_array[Array: Opened](
    array: Array, reference: Coordinates, dimensions: tuple[str, ...], subject: str, reference_name: str
) -> Array:
    """Return the entries of `array` at the coordinates of `reference` along each of `dimensions`.

    `subject` and `reference_name` name the two in the error for a coordinate value that `array` lacks.
    """
    aligned: Any = array
    for dimension in dimensions:
        coordinates = aligned.metadata.coordinates
        if (indices := find_coordinate_indices(coordinates, reference, dimension)) is None:
            continue
        if (indices < 0).any():
            absent = [str(value) for value in np.asarray(reference.get_values(dimension))[indices < 0]]
            raise ValueError(
                f"The coordinate {dimension!r} of {subject} does not match that of {reference_name}: it has no single "
                f"entry for {format_names(absent, 3)}."
            )
        if not np.array_equal(indices, np.arange(aligned.shape[axis := coordinates.dimensions.index(dimension)])):
            aligned = aligned.take(indices, axis)
    _check_auxiliary_coordinates(aligned.metadata.coordinates, reference, dimensions, subject, reference_name)
    return aligned


def _check_auxiliary_coordinates(
    coordinates: Coordinates, reference: Coordinates, dimensions: tuple[str, ...], subject: str, reference_name: str
) -> None:
    """Compare the coordinates, such as 2-D latitudes, that alone locate the entries of dimensions without an index."""
    unindexed = {name for name in dimensions if coordinates.get_values(name) is None}
    for name, expected in reference.dataset.variables.items():
        variable = coordinates.dataset.variables.get(name)
        if variable is None or not expected.dims or not set(variable.dims) == set(expected.dims) <= unindexed:
            continue
        first, second = variable.transpose(*expected.dims).to_numpy(), expected.to_numpy()
        if first.dtype.kind == second.dtype.kind == "f":
            first, second = first.astype(np.float32), second.astype(np.float32)
        if not are_values_equal(first, second):
            raise ValueError(f"The coordinate {name!r} of {subject} does not match that of {reference_name}.")


def align_features(array: Opened, axes: tuple[int, ...], reference: Coordinates) -> tuple[Opened, tuple[int, ...]]:
    """Return `array` and its feature axes `axes`, both in the order of a model's feature coordinates `reference`."""
    if (coordinates := array.metadata.coordinates) is None:
        return array, axes
    dimensions = tuple(coordinates.dimensions[axis] for axis in axes)
    if set(dimensions) != set(reference.dimensions):
        if set(reference.dimensions) <= set(coordinates.dimensions):
            raise ValueError(f"The features of {array.name} are {dimensions}; the model's are {reference.dimensions}.")
        return array, axes
    # A model of time series also applies to another period, step by step.
    aligned = tuple(
        name for name in dimensions if not reference.is_time(name) or has_same_values(coordinates, reference, name)
    )
    axes = tuple(map(coordinates.dimensions.index, reference.dimensions))
    return align_array(array, reference, aligned, array.name, "the model"), axes


def match_axes(
    values: Opened, label: str, shape: tuple[int, ...], reference: Coordinates | None, reference_name: str
) -> tuple[Opened, tuple[int, ...]]:
    """Align `values` with axes of `shape` and `reference`. Return it and, for each of its axes, the axis of `shape`.

    A column of a table has one more axis, which corresponds to ``len(shape)``.
    """
    if isinstance(values, StoredArray) and values.sparse_bytes is not None:
        raise TypeError(f"{label} must be dense; got a sparse matrix.")
    coordinates = values.metadata.coordinates
    if coordinates and reference and (shared := set(coordinates.dimensions) & set(reference.dimensions)):
        if len(shared) < len(coordinates.dimensions):
            raise ValueError(f"{label} has the dimensions {coordinates.dimensions}; expected {reference.dimensions}.")
        values = align_array(values, reference, coordinates.dimensions, label, reference_name)
        axes = tuple(map(reference.dimensions.index, coordinates.dimensions))
        if values.shape != (expected_shape := tuple(shape[axis] for axis in axes)):
            raise ValueError(
                f"{label}.shape == {values.shape}, expected {expected_shape} for {coordinates.dimensions}!"
            )
        return values, axes
    is_table_column = values.shape == (*shape, 1) and len(values.metadata.feature_names or ()) == 1
    if values.shape not in (shape, ()) and not is_table_column:
        raise ValueError(f"{label}.shape == {values.shape}, expected {shape}!")
    return values, tuple(range(len(values.shape)))


def broadcast_graph(array: da.Array, axes: tuple[int, ...], chunks: tuple[tuple[int, ...], ...]) -> da.Array:
    """Return `array` with its axis `i` moved to ``axes[i]``, repeated along the remaining axes, in `chunks`."""
    import dask.array as da

    array = array.rechunk(tuple(chunks[axis] for axis in axes), method="tasks") if axes else array
    array, shape = expand_axes(array, axes, len(chunks)), tuple(map(sum, chunks))
    return array if array.shape == shape else da.broadcast_to(array, shape, chunks)
