"""Weighted means and standard deviations of the features."""

import math
from functools import partial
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
from daskmeans.rows import Rows, densify

_MIN_SQUARED_VALUE = 1e-100  # Smaller differences are scaled up before they are squared, or they could underflow.
# A deviation below this fraction of the mean is the rounding of sparse sums, which are not taken about a row.
SPARSE_ROUNDING_RATIO = 1e-13
# The rounding of sums depends on the chunking, and would send the search to another minimum through the scale.
# The scale therefore keeps this many bits, which is 11 digits.
_SCALE_BITS = 36


class Moments(NamedTuple):
    weight: float
    means: np.ndarray
    deviations: np.ndarray  # not variances, which underflow below a deviation of 1e-154

    def merge(self, other: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque."""
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight, differences = self.weight + other.weight, other.means - self.means
        left, right = math.sqrt(self.weight / weight), math.sqrt(other.weight / weight)
        deviations = np.hypot(np.hypot(left * self.deviations, right * other.deviations), left * right * differences)
        return Moments(weight, self.means + other.weight / weight * differences, deviations)

    def compute_scale(self, is_sparse: bool) -> np.ndarray:
        """Return the divisors of `standardize`: the deviations, and 1 for a constant feature."""
        is_constant = self.deviations <= is_sparse * SPARSE_ROUNDING_RATIO * np.abs(self.means)
        mantissas, exponents = np.frexp(np.where(is_constant, 1.0, self.deviations))
        scale = np.ldexp(np.rint(np.ldexp(mantissas, _SCALE_BITS)), exponents - _SCALE_BITS)
        if scale.min() < np.finfo(float).tiny:
            raise ValueError(
                f"standardize=True cannot divide feature {scale.argmin()} by its standard deviation of "
                f"{scale.min():.3g} in float64. Scale up its values."
            )
        return scale


def _compute_sparse_moments(rows: Rows, weights: np.ndarray, weight: float) -> Moments:
    """Take two passes over the stored values, so that a large mean does not cancel. All `weights` are positive."""
    values, fractions = rows.data.astype(np.float64), np.repeat(weights / weight, np.diff(rows.indptr))
    sum_columns = partial(np.bincount, rows.indices, minlength=rows.shape[1])
    units = sum_columns(np.abs(values))
    units = np.where(units > 0, units, 1.0)
    zero_fractions = np.where(sum_columns() < len(weights), np.maximum(1 - sum_columns(fractions), 0), 0)
    means = sum_columns(fractions * values)
    offsets = values - means[rows.indices]
    corrections = sum_columns(fractions * offsets) - zero_fractions * means
    squares = sum_columns(fractions * (offsets / units[rows.indices]) ** 2) + zero_fractions * (means / units) ** 2
    return Moments(weight, means + corrections, units * np.sqrt(np.maximum(squares - (corrections / units) ** 2, 0)))


def _compute_dense_moments(rows: np.ndarray, weights: np.ndarray, weight: float) -> Moments:
    """Sum about one of the rows, which gives exactly 0 for a constant feature and is precise at any offset."""
    shift, scale = densify(rows[weights.argmax()]), np.ones(rows.shape[1])
    sums, squares, magnitudes = sum_powers(describe_rows(rows), weights, shift, scale)
    if (is_tiny := (magnitudes > 0) & (magnitudes < _MIN_SQUARED_VALUE)).any():
        scale[is_tiny] = 1 / np.maximum(magnitudes[is_tiny], np.finfo(float).tiny)
        sums, squares, _ = sum_powers(describe_rows(rows), weights, shift, scale)
    deviations = np.sqrt(np.maximum(squares / weight - (sums / weight) ** 2, 0))
    return Moments(weight, shift + sums / weight / scale, deviations / scale)


def _compute_segment_moments(segment: Segment, unit_center: Centers) -> Moments:
    weights = np.where(segment.find_valid_rows(unit_center), segment.weights if len(segment.weights) else 1.0, 0.0)
    if not (weight := float(weights.sum())):
        return Moments(0.0, *np.zeros((2, segment.rows.shape[1])))
    if segment.is_sparse:
        rows = segment.rows if weights.all() else segment.rows[weights > 0]
        return _compute_sparse_moments(rows, weights[weights > 0], weight)
    return _compute_dense_moments(load_dense(segment.rows), weights, weight)


def compute_moments(points: Points) -> Moments:
    """Return the moments of the valid rows, in one pass. Their weight is 0 if there are none."""
    return points.map_reduce(
        Reduction("variance", _compute_segment_moments, Moments.merge, points.build_unit_centers(1))
    )


def compute_scale(points: Points) -> np.ndarray:
    """Return the divisors that give each feature unit variance, and 1 for a constant feature."""
    if not (moments := compute_moments(points)).weight:
        raise ValueError(NO_ROWS_MESSAGE)
    return moments.compute_scale(points.shape.is_sparse)


def estimate_variances(points: Points) -> np.ndarray:
    """Return each feature's variance in a few thousand evenly spread rows."""
    pilot = MemoryPoints.from_rows(read_pilot_rows(points, 0).rows, None, points.metric, 1)
    return compute_moments(pilot).deviations ** 2
