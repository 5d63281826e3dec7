"""The rules for joining the arrays of several files: on which axis, and what must agree."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from daskmeans.io.arrays.alignment import align_array, find_coordinate_indices, has_same_values
from daskmeans.io.arrays.combined import concatenate_arrays
from daskmeans.io.arrays.stored import StoredArray, broadcast_array, remove_item
from daskmeans.io.coordinates import Coordinates, get_referenced_names
from daskmeans.io.features import format_names
from daskmeans.io.location import split_query

# As `feature_axis`, these names make each file one step of a new axis, if the files have no such dimension.
_FILE_DIMENSIONS = ("file", "time")
_NOTE_LIMIT = 5


def join_files(name: str, parts: Sequence[StoredArray], feature_axis: Any = None) -> StoredArray:
    """Join the arrays of the files of the source `name`. The first file sets the order of axes and coordinates."""
    if dimension := _find_new_dimension(parts, feature_axis):
        parts = [_insert_dimension(part, dimension) for part in parts]
    all_parts = parts
    # A file without rows may not reveal its width.
    parts = [part for part in parts if part.shape[:1] != (0,)] or parts[:1]
    parts = [_transpose_like(part, parts[0]) for part in parts]
    axis = 0 if dimension else _find_join_axis(parts)
    parts = [_align_part(part, parts[0], axis) for part in parts]
    notes = list(dict.fromkeys(note for part in parts for note in part.metadata.notes))
    if len(notes) > _NOTE_LIMIT:
        notes[_NOTE_LIMIT:] = [f"{len(notes) - _NOTE_LIMIT} more such findings concern other files of {name}."]
    array = concatenate_arrays(name, parts, axis)
    array.metadata = replace(
        parts[0].metadata,
        coordinates=_concatenate_coordinates(parts, axis),
        files=tuple((url, part.shape[axis]) for part in all_parts for url, _ in part.metadata.files),
        notes=tuple(notes),
    )
    return array


def _find_new_dimension(parts: Sequence[StoredArray], feature_axis: Any) -> str | None:
    """Return the dimension of which each file is one step, if the files do not have it."""
    first, last = parts[0].metadata.coordinates, parts[-1].metadata.coordinates
    variables = first.dataset.variables if first else {}
    scalars = [str(name) for name, variable in variables.items() if not variable.dims]
    if feature_axis in (*_FILE_DIMENSIONS, *scalars) and feature_axis not in (first.dimensions if first else ()):
        return feature_axis
    if isinstance(feature_axis, tuple | list) and len(feature_axis) == len(parts[0].shape):
        return next(filter(first.is_time, scalars), "file") if first else "file"
    if not (first and last and all(has_same_values(last, first, name) for name in first.dimensions[:1])):
        return None
    varying = [
        name
        for name in scalars
        if name not in get_referenced_names(first.grid_mapping)
        and name in last.dataset.variables
        and not variables[name].equals(last.dataset.variables[name])
    ]
    return next(filter(first.is_time, varying), varying[0]) if varying else None


def _insert_dimension(part: StoredArray, dimension: str) -> StoredArray:
    """Give `part` a leading axis of length 1, or rename its leading axis if that is a single band."""
    coordinates = part.metadata.coordinates
    if coordinates and part.metadata.feature_dimension == coordinates.dimensions[0] and part.shape[0] == 1:
        coordinates = coordinates.select_axes(range(1, len(part.shape)))
        part.metadata = replace(part.metadata, feature_dimension=dimension)
    else:
        part = broadcast_array(part, tuple(range(1, len(part.shape) + 1)), (1, *part.shape))
    if coordinates is None:
        coordinates = Coordinates.from_variables([f"dim_{axis}" for axis in range(len(part.shape) - 1)], {})
    dataset = coordinates.dataset.expand_dims(dimension) if dimension in coordinates.dataset else coordinates.dataset
    coordinates = replace(coordinates, dimensions=(dimension, *coordinates.dimensions), dataset=dataset)
    part.metadata = replace(part.metadata, coordinates=coordinates)
    return part


def _transpose_like(part: StoredArray, first: StoredArray) -> StoredArray:
    coordinates, reference = part.metadata.coordinates, first.metadata.coordinates
    if not (coordinates and reference) or coordinates.dimensions == reference.dimensions:
        return part
    if sorted(coordinates.dimensions) != sorted(reference.dimensions):
        raise ValueError(
            f"{part.name} has the dimensions {coordinates.dimensions}, but {first.name} has {reference.dimensions}."
        )
    axes = tuple(map(reference.dimensions.index, coordinates.dimensions))
    part = broadcast_array(part, axes, tuple(part.shape[axis] for axis in np.argsort(axes)))
    part.metadata = replace(part.metadata, coordinates=replace(coordinates, dimensions=reference.dimensions))
    return part


def _find_join_axis(parts: Sequence[StoredArray]) -> int:
    """Return 0, unless the files share its coordinate and have no value of another coordinate in common."""
    first, last = parts[0].metadata.coordinates, parts[-1].metadata.coordinates
    if first and last and first.dimensions and has_same_values(last, first, first.dimensions[0]):
        for axis, dimension in enumerate(first.dimensions):
            indices = find_coordinate_indices(last, first, dimension)
            if indices is not None and (indices < 0).all():
                return axis
    return 0


def _align_part(part: StoredArray, first: StoredArray, axis: int) -> StoredArray:
    """Check `part` against the first file, and give its entries the same order along every axis but `axis`."""
    if not part.shape or remove_item(part.shape, axis) != remove_item(first.shape, axis):
        raise ValueError(
            f"{part.name} has shape {part.shape}, but {first.name} has shape {first.shape}. "
            f"The files of a source may differ only in the length of axis {axis}."
        )
    if (part.sparse_bytes is None) != (first.sparse_bytes is None):
        raise ValueError(f"One of {part.name} and {first.name} is sparse and the other is dense.")
    coordinates, reference = part.metadata.coordinates, first.metadata.coordinates
    is_feature_axis = bool(reference and reference.dimensions[axis] == first.metadata.feature_dimension)
    if not is_feature_axis:
        _check_equal("units", part, first, part.metadata.units, first.metadata.units)
    if coordinates and reference:
        _check_equal("CRS", part, first, *(each.get_mapping_attribute("crs_wkt") for each in (coordinates, reference)))
        if not all(name in reference.dataset for name in reference.dimensions[-2:]):
            transforms = (each.get_mapping_attribute("GeoTransform") for each in (coordinates, reference))
            _check_equal("transform", part, first, *transforms)
        if (dimension := reference.dimensions[axis]) in coordinates.dataset and dimension in reference.dataset:
            units = (each.dataset.variables[dimension].attrs.get("units") for each in (coordinates, reference))
            _check_equal(f"{dimension} units", part, first, *units)
        part = align_array(part, reference, remove_item(reference.dimensions, axis), part.name, first.name)
    names, expected_names = part.metadata.feature_names or (), first.metadata.feature_names or ()
    if names == expected_names:
        return part
    if different_names := sorted(set(names) ^ set(expected_names)):
        raise ValueError(f"Only one of {part.name} and {first.name} has the columns {format_names(different_names)}.")
    return part.select_columns(expected_names, (), len(part.shape) - 1)


def _check_equal(subject: str, part: StoredArray, first: StoredArray, value: Any, expected: Any) -> None:
    if value is not None and expected is not None and value != expected:
        raise ValueError(f"{part.name} has the {subject} {value!r}, but {first.name} has {expected!r}.")


def _concatenate_coordinates(parts: Sequence[StoredArray], axis: int) -> Coordinates | None:
    """Join the coordinates along `axis`. Those of the other axes, which are aligned, come from the first file."""
    all_coordinates: list[Any] = [part.metadata.coordinates for part in parts]
    if not all(all_coordinates):
        return None
    import xarray as xr

    first = all_coordinates[0]
    dimension, variables = first.dimensions[axis], {}
    for name, variable in first.dataset.variables.items():
        pieces = [each.dataset.variables.get(name) for each in all_coordinates]
        if any(piece is None for piece in pieces):
            continue
        if name in get_referenced_names(first.grid_mapping):
            variables[name] = variable.copy()
            if len({each.get_mapping_attribute("GeoTransform") for each in all_coordinates}) > 1:
                variables[name].attrs.pop("GeoTransform", None)  # It describes the first tile alone.
        elif dimension in variable.dims or not (variable.dims or all(map(variable.equals, pieces))):
            sizes = [dict(variable.sizes) | {dimension: part.shape[axis]} for part in parts]
            expanded = [piece.to_base_variable().set_dims(size) for piece, size in zip(pieces, sizes, strict=True)]
            variables[name] = xr.Variable.concat(expanded, dimension)
            # Under the units and dtype of the first file, the times of the others could be rounded.
            is_uniform = len({str(piece.encoding) for piece in pieces}) == 1
            variables[name].encoding = {
                key: value for key, value in variable.encoding.items() if is_uniform or key == "calendar"
            }
        else:
            variables[name] = variable
    if dimension == parts[0].metadata.feature_dimension and dimension in variables:
        variables[dimension] = _name_bands(parts, variables[dimension].to_numpy())
    return Coordinates.from_variables(first.dimensions, variables, first.grid_mapping)


def _name_bands(parts: Sequence[StoredArray], bands: np.ndarray) -> np.ndarray:
    """Return `bands` if they are distinct, or else name them after the part of their paths that differs."""
    if len(set(bands.tolist())) == len(bands):
        return bands.astype(str) if bands.dtype.kind == "O" else bands
    paths = [str(PurePosixPath(split_query(part.name)[0]).with_suffix("")) for part in parts]
    tokens = [re.split(r"(?<=[/_.])", path) for path in paths]
    start = min(_count_common_tokens(tokens), min(map(len, tokens)) - 1)
    stop = _count_common_tokens([each[:start:-1] for each in tokens])
    names = ["".join(each[start : len(each) - stop]).rstrip("/_.") for each in tokens]
    file_names = np.repeat(names, [part.shape[0] for part in parts])
    return (
        file_names
        if len(parts) == len(bands)
        else np.array([f"{file}:{band}" for file, band in zip(file_names, bands, strict=True)])
    )


def _count_common_tokens(sequences: list[list[str]]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))))
