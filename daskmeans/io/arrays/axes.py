"""Checks of shape, dtype and feature axis. The messages contain the phrases that scikit-learn's checks require."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from daskmeans.io.arrays.stored import format_names, get_axis_names, remove_item
from daskmeans.io.labeled import Coordinates
from daskmeans.io.source import Metadata


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {dtype}; expected a boolean, integer or floating-point dtype.")


def check_not_empty(name: str, shape: tuple[int, ...], feature_axis: int) -> None:
    if 0 in shape:
        unit = "sample" if 0 in remove_item(shape, feature_axis) else "feature"
        raise ValueError(f"{name} has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")


def find_feature_axis(name: str, shape: tuple[int, ...], metadata: Metadata, feature_axis: int | str | None) -> int:
    """Return `feature_axis` as a non-negative axis index."""
    ndim = len(shape)
    if ndim < 2:
        raise ValueError(
            f"Expected a 2D array, but {name} is {ndim}D with shape {shape}. Reshape your data to (rows, features): "
            "reshape(-1, 1) for a single feature, or reshape(1, -1) for a single row."
        )
    if feature_axis is None and (ndim == 2 or metadata.feature_names is not None):
        return ndim - 1
    dimensions = metadata.coordinates.dimensions if metadata.coordinates else ()
    if isinstance(feature_axis, str):
        if feature_axis in dimensions:
            return dimensions.index(feature_axis)
    elif feature_axis is not None and -ndim <= operator.index(feature_axis) < ndim:
        return operator.index(feature_axis) % ndim
    accepted = f"an integer from {-ndim} to {ndim - 1}" + (f" or one of {format_names(dimensions)}" * bool(dimensions))
    raise ValueError(
        f"{name} has shape {shape}, so feature_axis (--feature-axis) must select the axis that holds the features: "
        f"{accepted}; got {feature_axis!r}."
    )


def get_source_fields(metadata: Metadata, feature_axis: int, ndim: int) -> dict[str, Any]:
    """Return the fields of ``Source`` that follow from `metadata`."""
    return vars(metadata) | {
        "feature_names": get_axis_names(metadata, feature_axis, ndim),
        "coordinates": metadata.coordinates and _remove_dimension(metadata.coordinates, feature_axis),
    }


def _remove_dimension(coordinates: Coordinates, axis: int) -> Coordinates:
    dimension = coordinates.dimensions[axis]
    variables = {name: item for name, item in coordinates.variables.items() if dimension not in item.dimensions}
    return replace(coordinates, dimensions=remove_item(coordinates.dimensions, axis), variables=variables)
