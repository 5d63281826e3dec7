"""Counter-based random draws: a function of the seed and the global row index, so chunking does not affect them."""

import numpy as np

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
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def draw_uniforms(seed: int, indices: np.ndarray) -> np.ndarray:
    """Return one number in (0, 1) for each row index."""
    uniforms = np.empty(len(indices))
    for position, index in enumerate(indices):
        uniforms[position] = draw_uniform(seed, index)
    return uniforms


@kernel
def select_rows(
    seed: int,
    indices: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    weights: np.ndarray,
    coverage: np.ndarray,
    thresholds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the rows with a priority above its threshold, and a table of (score, score, uniform).

    The two scores are ``weight * cost`` and ``weight * coverage[label]``; a priority is a score divided by the
    row's uniform draw. The test errs towards selecting a row. `weights` may be empty.
    """
    positions, count = np.empty(len(labels), np.int64), 0
    cost_threshold, coverage_threshold = thresholds[0] * (1 - 1e-12), thresholds[1] * (1 - 1e-12)
    for position in range(len(labels)):
        uniform, weight = draw_uniform(seed, indices[position]), weights[position] if len(weights) else 1.0
        is_selected = (weight * costs[position] > cost_threshold * uniform) | (
            weight * coverage[max(labels[position], 0)] > coverage_threshold * uniform
        )
        positions[count] = position
        count += is_selected & (labels[position] >= 0)
    table = np.empty((count, 3))
    for row in range(count):
        position = positions[row]
        weight = weights[position] if len(weights) else 1.0
        table[row, 0], table[row, 1] = weight * costs[position], weight * coverage[labels[position]]
        table[row, 2] = draw_uniform(seed, indices[position])
    return positions[:count], table
