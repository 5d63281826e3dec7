"""Labels of a few rows in memory, as a service requests them. Opening and planning would cost more than the search."""

from typing import Any

import numpy as np

from daskmeans.assignment.base import NO_VECTOR
from daskmeans.estimators.center_cache import get_packed_centers
from daskmeans.estimators.parameters import check_query_parameters
from daskmeans.points.segment import Origin, Segment

_MAX_ROW_COUNT = 4  # The kernels score four rows at once, so more threads could not help.
# This many products of features take about 0.1 ms, less than a job and its thread pool add. A row costs some more.
_MAX_PRODUCT_COUNT, _ROW_PRODUCT_COUNT = 2_000_000, 500


def label_few_rows(model: Any, X: Any) -> np.ndarray | None:
    """Return the result of ``predict``, or None unless `X` is a plain matrix of a few rows and the model's features."""
    is_plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "iuf" and len(X) > 0
    if not is_plain or model.feature_axis is not None or model.columns is not None or len(model.exclude):
        return None
    check_query_parameters(model)
    centers, features = get_packed_centers(model)
    if features is not None or X.shape[1] != centers.values.shape[1]:
        return None
    # The labels of a memory map, which is the base of its views, need the provenance that a job adds.
    product_count = len(X) * (centers.values.size + _ROW_PRODUCT_COUNT)
    is_small = product_count <= _MAX_PRODUCT_COUNT and getattr(X.base, "base", None) is None
    if len(X) > _MAX_ROW_COUNT and not is_small:
        return None
    origin = Origin((slice(0, len(X)),), (len(X),))
    return Segment(X, NO_VECTOR, origin, range(len(X)), model.nan_policy == "omit").get_labels(centers)
