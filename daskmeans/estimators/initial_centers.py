"""Centers that the user supplies: an array, a frame, a source or a model, matched to the features by name."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmeans.assignment.metrics import METRICS
from daskmeans.estimators.labeled_results import build_center_array
from daskmeans.io.arrays.axes import FeatureAxisError
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.opening import open_source
from daskmeans.io.source import ReadableSource, Source, flatten_block
from daskmeans.rows import densify


def is_model_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.fspath(value).partition("?")[0].lower().endswith(".npz")


def open_centers(
    centers: Any, feature_names: Sequence[str] | None = None, feature_coordinates: Coordinates | None = None
) -> Source:
    """Open `centers`, whose first axis is the clusters, with the given features if it names its own."""
    if is_model_path(centers):
        import daskmeans

        centers = daskmeans.KMeans.load(centers)
    if hasattr(centers, "to_xarray") and hasattr(centers, "fit"):
        centers = build_center_array(centers)
    options: dict[str, Any] = {"feature_names": feature_names, "feature_coordinates": feature_coordinates}
    try:
        return open_source(centers, **options)
    except FeatureAxisError as error:
        return open_source(centers, feature_axis=tuple(range(1, len((error.description or {})["shape"]))), **options)


def read_centers(source: Source) -> np.ndarray:
    """Return the rows of `source` as a new float64 matrix, with NaN where they are missing."""
    if isinstance(source, ReadableSource):
        rows = source.read(tuple(slice(0, length) for length in source.row_shape))
    else:
        rows = flatten_block(source.to_dask().compute())
    return np.array(densify(rows) if source.is_sparse else np.ma.filled(rows.astype(np.float64), np.nan), order="C")


def check_centers(centers: np.ndarray, metric: str, name: str) -> None:
    """Refuse `centers` outside the domain of `metric`. `name` is the parameter that supplied them."""
    if not np.isfinite(centers).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    if not METRICS[metric].accepts_negative_values and (centers < 0).any():
        raise ValueError(f"{name} has negative values, which metric={metric!r} does not allow.")
    if not METRICS[metric].accepts_zero_rows and not centers.any(axis=1).all():
        raise ValueError(f"{name} has a row of zeros, which metric={metric!r} does not allow.")
