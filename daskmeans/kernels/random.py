"""Counter-based random draws: a function of the seed and the global row index, so chunking does not affect them."""

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel


@inline
def _mix_bits(bits: np.uint64) -> np.uint64:
    """The SplitMix64 finalizer (Steele, Lea and Flood 2014)."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@inline
def draw_uniform(seed: int, index: int) -> float:
    bits = _mix_bits(np.uint64(seed) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15))
    # An odd multiple of 2**-52, built from the bits of a number in [1, 2) so that the loops vectorize.
    return simd.reinterpret(bits >> np.uint64(12) | np.uint64(0x3FF0000000000001), np.float64) - 1.0


@kernel
def draw_uniforms(seed: int, indices: np.ndarray) -> np.ndarray:
    """Return one number in (0, 1) for each row index."""
    uniforms = np.empty(len(indices))
    for position in range(len(indices)):
        uniforms[position] = draw_uniform(seed, indices[position])
    return uniforms


@kernel
def select_rows(
    uniforms: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    weights: np.ndarray,
    coverage: np.ndarray,
    thresholds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the rows with a priority above its threshold, and their (priority, priority, uniform).

    The priorities are ``weight * cost / uniform`` and ``weight * coverage[label] / uniform``. `weights` may be empty.
    """
    positions, count = np.empty(len(labels), np.int64), 0
    cost_threshold, coverage_threshold = thresholds[0], thresholds[1]
    for position in range(len(labels)):
        label, factor = labels[position], (weights[position] if len(weights) else 1.0) / uniforms[position]
        is_selected = (factor * costs[position] > cost_threshold) | (
            factor * coverage[max(label, 0)] > coverage_threshold
        )
        positions[count] = position
        count += is_selected & (label >= 0)
    table = np.empty((3, count))
    for row in range(count):
        position = positions[row]
        factor = (weights[position] if len(weights) else 1.0) / uniforms[position]
        table[0, row], table[1, row] = factor * costs[position], factor * coverage[labels[position]]
        table[2, row] = uniforms[position]
    return positions[:count], table


@kernel
def draw_members(
    uniforms: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    n_clusters: int,
) -> np.ndarray:
    """Return the (priority, cost, index) of each cluster's row with the highest ``weight * cost / uniform``."""
    members = np.zeros((n_clusters, 3))
    for row in range(len(labels)):
        label, priority = labels[row], costs[row] * (weights[row] if len(weights) else 1.0) / uniforms[row]
        if label >= 0 and priority > members[label, 0]:
            members[label, 0], members[label, 1], members[label, 2] = priority, costs[row], indices[row]
    return members
