"""Weighted feature variances."""

from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.sampling import read_pilot_rows
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.dense import load_dense
from daskmeans.kernels.moments import sum_powers
from daskmeans.kernels.tiles import describe_rows
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction
from daskmeans.points.local import MemoryPoints
from daskmeans.points.segment import Segment
from daskmeans.rows import densify


class Moments(NamedTuple):
    weight: float
    means: np.ndarray
    squared_deviations: np.ndarray

    def merge(self, other: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque."""
        if not (self.weight and other.weight):
            return self if self.weight else other
        fraction, differences = other.weight / (self.weight + other.weight), other.means - self.means
        squares = self.squared_deviations + other.squared_deviations + self.weight * fraction * differences**2
        return Moments(self.weight + other.weight, self.means + fraction * differences, squares)


def _compute_moments(segment: Segment, unit_center: Centers) -> Moments:
    is_valid = segment.find_valid_rows(unit_center)
    weights = np.where(is_valid, segment.weights if len(segment.weights) else 1.0, 0.0)
    shift = np.zeros(segment.rows.shape[1])
    if not (weight := float(weights.sum())):
        return Moments(0.0, shift, shift)
    if segment.is_sparse:
        rows = segment.rows[weights > 0].astype(np.float64)
        sums, squares = weights[weights > 0] @ rows, weights[weights > 0] @ rows.power(2)
    else:
        # Sums about one of the rows are exactly 0 for a constant feature, and precise at any offset.
        values = load_dense(segment.rows)
        shift = densify(values[weights.argmax()])
        sums, squares = sum_powers(describe_rows(values), weights, shift)
    deviations = squares - sums**2 / weight
    return Moments(weight, shift + sums / weight, np.where(deviations > 1e-11 * squares, deviations, 0.0))


def compute_variances(points: Points) -> np.ndarray:
    moments = points.map_reduce(Reduction("variance", _compute_moments, Moments.merge, points.build_unit_centers(1)))
    if not moments.weight:
        raise ValueError(NO_ROWS_MESSAGE)
    variances = moments.squared_deviations / moments.weight
    rounding = (1e-11 * moments.means) ** 2 if points.shape.is_sparse else 0.0
    return np.where(variances > rounding, variances, 0.0)


def estimate_variances(points: Points) -> np.ndarray:
    """Return each feature's variance in a few thousand evenly spread rows."""
    return compute_variances(MemoryPoints.from_rows(read_pilot_rows(points, 0).rows, None, points.metric, 1))


def find_dominant_features(points: MemoryPoints, n_clusters: int) -> np.ndarray:
    """Return the features on which a search is much cheaper and nearly as good, or none.

    For dense rows these hold all but 0.1% of the variance, as a few columns of an unscaled table do. For sparse rows
    they are the features of highest variance: the dense centers would otherwise cost more than the rows.
    """
    count, shape = 0, points.shape
    if shape.is_sparse:
        count = max(32 * n_clusters, 2048)
        is_worthwhile = 3 * count <= points.feature_count
    else:
        is_worthwhile = 16 <= points.feature_count <= 256 and points.row_count >= 2048 and points.metric.is_euclidean
    if not is_worthwhile:
        return np.empty(0, np.int64)
    variances = compute_variances(points) * (1 if points.metric.scale is None else points.metric.scale**2)
    order = np.argsort(-variances, kind="stable")
    count = count or -(-int(np.searchsorted(variances[order].cumsum(), 0.999 * variances.sum()) + 1) // 4) * 4
    return np.sort(order[: count if 3 * count <= points.feature_count and variances.any() else 0])
