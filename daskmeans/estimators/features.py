"""The features of a fit: those that it leaves out, their weights, and their description on the model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from daskmeans.algorithms.missing import find_missing_features, find_missing_values
from daskmeans.assignment.metrics import Euclidean
from daskmeans.io.opening import read_feature_weights
from daskmeans.io.source import ReadableSource, Source, flatten_block
from daskmeans.points.factory import open_points

# Single rows that are read, at most, to show that every feature has a value. The first usually does.
_PROBED_ROW_COUNT = 8
# The fractional parts of its multiples spread evenly, and follow no period of the rows.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def remove_missing_features(source: Source, feature_axis: Any, omits_nan: bool) -> Source:
    """Return `source` without the features that are missing in every row. Finding any costs one pass."""
    has_several_axes = len(source.feature_shape) > 1
    # One row of a Dask graph can cost as much as all of them.
    is_probed = has_several_axes or (isinstance(source, ReadableSource) and (feature_axis is not None or omits_nan))
    if not is_probed or source.is_sparse or not (source.dtype.kind == "f" or source.may_be_masked):
        return source
    candidates = probe_missing_features(source)
    # Rows without any value, such as the margin of a raster, are no evidence of a missing feature.
    if not candidates.any() or (candidates.all() and not has_several_axes):
        return source
    with open_points(source, None, Euclidean(), 1, omits_nan=True, is_reused=False) as points:
        is_missing = find_missing_features(points)
    source = replace(source, opening_passes=source.opening_passes + 1)
    return source.select_features(np.flatnonzero(~is_missing)) if is_missing.any() and not is_missing.all() else source


def probe_missing_features(source: Source) -> np.ndarray:
    """Return whether each feature is missing in all of a few rows."""
    is_missing = np.ones(source.feature_count, bool)
    fractions = (0.5 + _GOLDEN_RATIO * np.arange(_PROBED_ROW_COUNT)) % 1
    # Each row of a graph computes a whole block.
    for index in (fractions * source.row_count).astype(np.int64)[: None if isinstance(source, ReadableSource) else 1]:
        region = tuple(slice(int(start), int(start) + 1) for start in np.unravel_index(index, source.row_shape))
        rows = source.read(region) if isinstance(source, ReadableSource) else source.to_dask()[region].compute()
        is_missing &= find_missing_values(flatten_block(rows))[0]
        if not is_missing.any():
            break
    return is_missing


def resolve_feature_weights(feature_weights: Any, source: Source) -> np.ndarray:
    """Return one checked weight for each feature of `source`."""
    weights = read_feature_weights(feature_weights, source)
    if len(invalid := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))):
        raise ValueError(
            f"feature_weights must be finite and not negative, but is {weights[invalid[0]]} for "
            f"{describe_feature(source, invalid[0])}."
        )
    if not weights.any():
        raise ValueError("feature_weights must have a positive value; all are 0.")
    return weights


def describe_feature(source: Source, index: int) -> str:
    """Return the name of a feature of `source`, or else its position on the feature axes."""
    if source.feature_names is not None:
        return repr(source.feature_names[index])
    flat_index = index if source.feature_indices is None else source.feature_indices[index]
    position = tuple(map(int, np.unravel_index(flat_index, source.feature_shape)))
    return f"feature {position if len(position) > 1 else position[0]}"


def store_features(model: Any, source: Source) -> None:
    """Set the attributes by which later input is matched to the features of `source`."""
    model.n_features_in_, model.feature_shape_ = source.feature_count, source.feature_shape
    model.feature_coordinates_, model.feature_units_ = source.feature_coordinates, source.units
    vars(model).pop("feature_names_in_", None)
    if source.feature_names is not None:
        model.feature_names_in_ = np.array(source.feature_names, object)
