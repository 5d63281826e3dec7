"""Arithmetic on centers between passes. Small inputs need thousands of updates, so each is one call."""

import math

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import kernel
from daskmeans.kernels.costs import COST_COLUMN, SCALAR_COLUMN_COUNT, WEIGHT_COLUMN

_MOMENTUM = 0.7  # A steady drift is followed 1 / (1 - 0.7) times as fast; more overshoots.
_MAX_MOMENTUM_RATIO = 3.0  # of the momentum's length to the update's, so that a settled center stops at once


@kernel
def compute_means(
    totals: np.ndarray, centers: np.ndarray, scale: np.ndarray, is_sparse: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's mean, or its center if it has no weight, and its scaled squared shift times the weight.

    The matrices are in C order.
    """
    means, gains = np.empty(centers.shape), np.empty(len(centers))
    feature_count, ones = centers.shape[1], simd.splat(1.0, 8)
    for cluster in range(len(centers)):
        weight, squares = totals[cluster, WEIGHT_COLUMN - SCALAR_COLUMN_COUNT], simd.splat(0.0, 8)
        # Rounding would move a center off its identical rows, which a repeated center would then take, and so on.
        is_exact = is_sparse and totals[cluster, COST_COLUMN - SCALAR_COLUMN_COUNT] == 0
        for feature in range(0, feature_count, 8):
            index, count = cluster * feature_count + feature, min(feature_count - feature, 8)
            mean = center = simd.load_partial(simd.get_pointer(centers), index, 8, count)
            if weight > 0 and not is_exact:
                factors = simd.load_partial(simd.get_pointer(scale), feature, 8, count) if len(scale) else ones
                sums = simd.load_partial(simd.get_pointer(totals), cluster * totals.shape[1] + feature, 8, count)
                mean = sums / (simd.splat(weight, 8) * simd.select_less(simd.splat(0.0, 8), factors, factors, ones))
                mean = mean if is_sparse else mean + center
                squares += ((mean - center) * factors) * ((mean - center) * factors)
            if count == 8:
                simd.store(simd.get_pointer(means), index, mean)
            for lane in range(count % 8):
                means[cluster, feature + lane] = simd.get_lane(mean, lane)
        gains[cluster] = weight * simd.sum_lanes(squares)
    return means, gains


@kernel
def extrapolate_centers(centers: np.ndarray, updates: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return `updates`, plus momentum for each center that keeps the direction of its row in `steps`.

    Replaces `steps` by the new ones.
    """
    result = np.empty(centers.shape)
    for cluster in range(len(centers)):
        dot = square = previous_square = 0.0
        for feature in range(centers.shape[1]):
            shift, previous = updates[cluster, feature] - centers[cluster, feature], steps[cluster, feature]
            dot, square, previous_square = dot + shift * previous, square + shift**2, previous_square + previous**2
        momentum = min(_MOMENTUM, _MAX_MOMENTUM_RATIO * math.sqrt(square / previous_square)) if dot > 0 else 0.0
        for feature in range(centers.shape[1]):
            result[cluster, feature] = updates[cluster, feature] + momentum * steps[cluster, feature]
            steps[cluster, feature] = result[cluster, feature] - centers[cluster, feature]
    return result
