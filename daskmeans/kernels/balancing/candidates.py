"""Selection of each row's candidate centers under per-center offsets.

A score is the cost plus the center's offset plus a perturbation: a tiny amount that is a hash of the row index and the
center. Duplicate rows therefore have distinct scores, and offsets alone can divide them among centers in any ratio.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import gather_four
from daskmeans.kernels.simd import Pointer, Vector

CANDIDATE_COUNT = 4

# Relative to |cost + offset|, so that tied centers share its range. It is far too small to show in the inertia.
_PERTURBATION = 2.0**-30
_MIN_RELATIVE_MAGNITUDE = 2.0**-10  # of the largest offset, of which float64 then resolves 4,096 steps in the range
_MIN_PERTURBATION = 1e-200  # for costs and offsets of zero
_BINADE_SHIFT = 1.37  # keeps round numbers, which integer data give, away from powers of two
_RANKING_ERROR = 2.0**-40  # bounds the relative rounding error of a cost that includes its offset as a coordinate


@inline
def _hash_pair(index: int, center: int) -> float:
    """Return a number in [0, 1) that is uniform and independent for all pairs."""
    bits = np.uint64(index) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(center + 1) * np.uint64(0xD1B54A32D192ED03)
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


class _Scorer(NamedTuple):
    offsets: Pointer
    n_clusters: int
    min_magnitude: float


@inline
def _build_scorer(offsets: np.ndarray) -> _Scorer:
    magnitude = 0.0
    for center in range(len(offsets)):
        magnitude = max(magnitude, abs(offsets[center]))
    min_magnitude = _MIN_RELATIVE_MAGNITUDE * magnitude + _MIN_PERTURBATION / _PERTURBATION
    return _Scorer(simd.get_pointer(offsets), len(offsets), min_magnitude)


@inline
def _compute_perturbation(scorer: _Scorer, cost: float, index: int, center: int) -> float:
    # Its range is a power of two, so that small changes of the offsets leave it unchanged.
    magnitude = (abs(cost + scorer.offsets[center]) + scorer.min_magnitude) * _BINADE_SHIFT
    power = simd.reinterpret(simd.reinterpret(magnitude, np.int64) >> 52 << 52, np.float64)
    return _hash_pair(index, center) * _PERTURBATION * power


@inline
def _compute_score(scorer: _Scorer, cost: float, index: int, center: int) -> float:
    return cost + scorer.offsets[center] + _compute_perturbation(scorer, cost, index, center)


@kernel
def recover_costs(scores: np.ndarray, offsets: np.ndarray, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the costs from which the `scores` of the rows at `indices` to the centers `labels` were computed."""
    costs, scorer = np.empty(len(scores)), _build_scorer(offsets)
    for row in range(len(scores)):
        cost = scores[row] - offsets[labels[row]]
        cost -= _compute_perturbation(scorer, cost, indices[row], labels[row])
        costs[row] = cost if cost > 2.0**-50 * (abs(scores[row]) + abs(offsets[labels[row]])) else 0.0
    return costs


@inline
def _insert_candidate(labels: Pointer, scores: Pointer, slot: int, center: int, score: float) -> None:
    """Overwrite `slot`, and restore the order of the scores up to it."""
    while slot > 0 and score < scores[slot - 1]:
        labels[slot], scores[slot] = labels[slot - 1], scores[slot - 1]
        slot -= 1
    labels[slot], scores[slot] = center, score


@inline
def _include_center(
    labels: Pointer, scores: Pointer, count: int, center: int, cost: float, scorer: _Scorer, index: int
) -> None:
    """Replace the last of `count` candidates by `center`, unless that is one of them."""
    is_listed = False
    for slot in range(count):
        is_listed |= labels[slot] == center
    if not is_listed:
        labels[count - 1], scores[count - 1] = center, _compute_score(scorer, cost, index, center)


@subroutine
def _scan_centers(costs: Pointer, scorer: _Scorer, index: int, labels: Pointer, scores: Pointer, count: int) -> None:
    """Write the `count` centers of lowest score. It is the slow path, for rows with ties."""
    offsets = scorer.offsets
    for center in range(scorer.n_clusters):
        if center < count or costs[center] + offsets[center] < scores[count - 1]:
            score = _compute_score(scorer, costs[center], index, center)
            if center < count or score < scores[count - 1]:
                _insert_candidate(labels, scores, min(center, count - 1), center, score)


@inline
def _order_pair(first: Vector, second: Vector) -> tuple[Vector, Vector]:
    return simd.select_less(first, second, first, second), simd.select_less(first, second, second, first)


@inline
def _find_lowest_keys(costs: Pointer, rows: tuple, offsets: np.ndarray, mask: int, keys: Pointer) -> None:
    """Write the four lowest keys of four rows. A key is cost + offset, with the center in the bits of `mask`."""
    a = b = c = d = simd.splat(math.inf, 4)
    for center in range(len(offsets)):
        sums = gather_four(simd.advance(costs, center), rows) + simd.splat(offsets[center] + _MIN_PERTURBATION, 4)
        bits = simd.reinterpret(sums, np.int64) & simd.splat(~mask, 4) | simd.splat(np.int64(center), 4)
        a, rest = _order_pair(simd.reinterpret(bits, np.float64), a)
        b, rest = _order_pair(rest, b)
        c, rest = _order_pair(rest, c)
        d, rest = _order_pair(rest, d)
    simd.store(keys, 0, a)
    simd.store(keys, 4, b)
    simd.store(keys, 8, c)
    simd.store(keys, 12, d)


@kernel
def select_candidates(
    costs: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
    required_labels: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write each row's centers of lowest score, in ascending order, to `labels` and `scores`.

    The matrices are in C order, and the outputs have ``min(CANDIDATE_COUNT, k)`` columns. A row's entry of
    `required_labels` replaces its last candidate unless it is listed already. An invalid row gets the labels -1.
    """
    (row_count, n_clusters), count, mask = costs.shape, labels.shape[1], 1
    while mask < n_clusters:
        mask = 2 * mask + 1
    buffer, matrix, last = np.empty(16), simd.get_pointer(costs), (row_count - 1) * n_clusters
    keys, key_error, scorer = simd.get_pointer(buffer), (mask + 1) * 2.0**-51, _build_scorer(offsets)
    for row in range(row_count):
        start, lane, index = row * n_clusters, row % 4, indices[row]
        if lane == 0:
            b, c, d = start + n_clusters, start + 2 * n_clusters, start + 3 * n_clusters
            _find_lowest_keys(matrix, (start, min(b, last), min(c, last), min(d, last)), offsets, mask, keys)
        row_costs = simd.advance(matrix, start)
        row_labels = simd.advance(simd.get_pointer(labels), row * count)
        row_scores = simd.advance(simd.get_pointer(scores), row * count)
        if not row_costs[0] < math.inf:
            for slot in range(count):
                row_labels[slot], row_scores[slot] = -1, math.nan
            continue
        last_key = keys[12 + lane]
        is_decided = last_key < math.inf
        if is_decided:
            for slot in range(CANDIDATE_COUNT):
                center = simd.reinterpret(keys[4 * slot + lane], np.int64) & mask
                score = _compute_score(scorer, row_costs[center], index, center)
                _insert_candidate(row_labels, row_scores, slot, center, score)
            is_decided = row_scores[count - 2] < last_key - key_error * abs(last_key) - 2 * _MIN_PERTURBATION
        if not is_decided:
            _scan_centers(row_costs, scorer, index, row_labels, row_scores, count)
        center = required_labels[row]
        _include_center(row_labels, row_scores, count, center, row_costs[center], scorer, index)
    simd.keep_alive(buffer)


@kernel
def score_candidates(
    offsets: np.ndarray,
    indices: np.ndarray,
    required_labels: np.ndarray,
    required_costs: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
) -> np.ndarray:
    """Do what ``select_candidates`` does, given the centers of lowest cost plus offset, and in `scores` their costs.

    Returns whether each row is undecided: a center that is not listed may be tied with its candidates.
    """
    count, lowest_offset, is_undecided = labels.shape[1], offsets.min(), np.zeros(len(labels), np.bool_)
    scorer = _build_scorer(offsets)
    for row in range(len(labels)):
        if labels[row, 0] < 0:
            continue
        row_labels = simd.advance(simd.get_pointer(labels), row * count)
        row_scores = simd.advance(simd.get_pointer(scores), row * count)
        last_sum, index = row_scores[count - 1] + offsets[row_labels[count - 1]], indices[row]
        for slot in range(count):
            center: Any = np.int64(row_labels[slot])
            score = _compute_score(scorer, row_scores[slot], index, center)
            _insert_candidate(row_labels, row_scores, slot, center, score)
        is_undecided[row] = row_scores[count - 2] >= last_sum - _RANKING_ERROR * (abs(last_sum) + abs(lowest_offset))
        _include_center(row_labels, row_scores, count, required_labels[row], required_costs[row], scorer, index)
    return is_undecided


@kernel
def rank_margins(labels: np.ndarray, scores: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return a power of two above the fraction of each row's cluster that has a lower margin; infinity if invalid.

    A margin is the second score minus the first. ``quantiles[j, i]`` is cluster j's at the fraction ``2**-(i + 1)``.
    """
    ranks = np.empty(len(labels))
    for row in range(len(labels)):
        label, margin, rank = labels[row, 0], scores[row, 1] - scores[row, 0], 1.0
        for level in range(quantiles.shape[1] if label >= 0 else 0):
            if margin > quantiles[label, level]:
                break
            rank /= 2
        ranks[row] = rank if label >= 0 else math.inf
    return ranks
