"""The division of an array's axes into rows and features, and checks of its shape and dtype.

The messages contain the phrases that scikit-learn's checks require.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmeans.io.features import format_names
from daskmeans.io.redaction import redact_urls
from daskmeans.io.source import Metadata

type FeatureAxis = int | str | Sequence[int | str] | None


class FeatureAxisError(ValueError):
    """An array with more than two axes was opened without `feature_axis`.

    `description` holds its layout as JSON-compatible values.
    """

    def __init__(self, message: str, description: dict[str, Any] | None = None) -> None:
        super().__init__(redact_urls(message))
        self.description = description


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {dtype}; expected a boolean, integer or floating-point dtype.")


def check_not_empty(name: str, shape: tuple[int, ...], feature_axes: tuple[int, ...], allow_empty: bool) -> None:
    has_rows = all(shape[axis] for axis in get_row_axes(len(shape), feature_axes))
    if (0 in shape and has_rows) or not (has_rows or allow_empty):
        unit = "feature" if has_rows else "sample"
        raise ValueError(f"{name} has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")


def get_row_axes(ndim: int, feature_axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(ndim) if axis not in feature_axes)


def find_feature_axes(array: Any, feature_axis: FeatureAxis) -> tuple[int, ...]:
    """Return `feature_axis` as non-negative indices of axes of the stored or graph array `array`."""
    name, shape, metadata, ndim = array.name, array.shape, array.metadata, len(array.shape)
    if ndim < 2:
        raise ValueError(
            f"Expected a 2D array, but {name} is {ndim}D with shape {shape}. Reshape your data to (rows, features): "
            "reshape(-1, 1) for a single feature, or reshape(1, -1) for a single row."
        )
    if feature_axis is None and (axis := metadata.get_default_feature_axis(ndim)) is not None:
        return (axis,)
    dimensions = metadata.coordinates.dimensions if metadata.coordinates else ()
    items: Any = feature_axis if isinstance(feature_axis, tuple | list) else [feature_axis]
    axes: list[Any] = [_find_axis(item, dimensions, ndim) for item in items]
    if None not in axes and 0 < len(set(axes)) == len(axes) < ndim:
        return tuple(axes)
    accepted = f"an integer from {-ndim} to {ndim - 1}" + (f" or one of {format_names(dimensions)}" * bool(dimensions))
    message = (
        f"{name} has shape {shape}, so feature_axis (--feature-axis) must select the axis that holds the features, "
        f"or several distinct axes that leave one for the rows: {accepted}; got {feature_axis!r}."
    )
    raise FeatureAxisError(message, _describe_array(array)) if feature_axis is None else ValueError(message)


def _find_axis(item: Any, dimensions: tuple[str, ...], ndim: int) -> int | None:
    if item is None or isinstance(item, str):
        return dimensions.index(item) if item in dimensions else None
    return operator.index(item) % ndim if -ndim <= operator.index(item) < ndim else None


def _describe_array(array: Any) -> dict[str, Any]:
    metadata = array.metadata
    coordinates, ranges = metadata.coordinates, {}
    for dimension in coordinates.dimensions if coordinates else ():
        if (values := coordinates.get_values(dimension)) is not None and len(values):
            ends = values[[0, -1]]
            ranges[dimension] = (
                np.datetime_as_string(ends, "auto") if ends.dtype.kind == "M" else ends.astype(str)
            ).tolist()
    chunks = [min(np.max(sizes).item(), length) for sizes, length in zip(array.chunks, array.shape, strict=True)]
    return {
        "source": redact_urls(array.name),
        "format": metadata.format,
        "shape": list(array.shape),
        "dimensions": coordinates and list(coordinates.dimensions),
        "coordinate_ranges": ranges,
        "dtype": array.dtype.name,
        "units": metadata.units,
        "decoded_bytes": math.prod(array.shape) * array.dtype.itemsize,
        "chunks": None if set(getattr(array, "parts", [array])[0].chunks) == {1} else chunks,
        "files": [{"path": redact_urls(url), "length": length} for url, length in metadata.files],
        "notes": list(map(redact_urls, metadata.notes)),
    }


def get_source_fields(metadata: Metadata, shape: tuple[int, ...], feature_axes: tuple[int, ...]) -> dict[str, Any]:
    """Return the fields of ``Source`` that follow from the `metadata` and `shape` of an array."""
    coordinates, feature_shape = metadata.coordinates, tuple(shape[axis] for axis in feature_axes)
    return vars(metadata) | {
        "feature_count": math.prod(feature_shape),
        "feature_shape": feature_shape,
        "feature_names": metadata.get_axis_names(feature_axes[0], len(shape)) if len(feature_axes) == 1 else None,
        "coordinates": coordinates and coordinates.select_axes(get_row_axes(len(shape), feature_axes)),
        "feature_coordinates": coordinates and coordinates.select_axes(feature_axes),
    }
