"""A partition of rows that single-row moves improve, with its means and costs always up to date.

Rows move by Hartigan's rule in float64; scores in float32 only nominate the moves. Each batch of rows keeps, per
center, a lower bound on how much farther that center is than the rows' own (after Elkan 2003), so a sweep scores
little more than the centers that moved. Work is counted in nominal CPU cycles, so that no clock affects a result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.simd import Pointer, Vector

# Numba compiles a subroutine again for each integer type and literal, so labels and counters are widened first.
to_int64: Any = np.int64

BATCH_ROWS = 16
ROUNDING_MARGIN = 1e-9  # A relative gain, or a remaining weight, below this may be a rounding error.
_MAX_SWEEPS = 50
# The remaining sweeps gain a few times as much as the last. They are not worth their time if the inertia is above
# its reference by more than this many last gains, or if the last gain is this fraction of the lead over it.
_MAX_DEFICIT_GAINS, _MIN_LEAD_FRACTION = 5, 0.15


class PackedRows(NamedTuple):
    """Rows in which neighbors are adjacent, padded to whole batches with rows of weight 0, and to 4 features."""

    values: np.ndarray
    weights: np.ndarray
    batches: np.ndarray  # float32, with the axes (batch, feature, row)


class Partition(NamedTuple):
    labels: np.ndarray  # int32
    gaps: np.ndarray  # float32 (batch, center), padded to 8 centers; a negative bound means that it must be scored
    means: np.ndarray
    weights: np.ndarray
    costs: np.ndarray
    sizes: np.ndarray  # of rows with a positive weight


class Workspace(NamedTuple):
    centers: np.ndarray  # the means as float32
    bound_means: np.ndarray  # the means to which the gaps refer
    drifts: np.ndarray  # float32, padded like the gaps
    lanes: np.ndarray  # float32, per row of a batch
    batches: np.ndarray  # int64: the batches to sweep, at its start
    work: np.ndarray  # one element: the cycles so far


@inline
def get_row(matrix: np.ndarray, row: int) -> Pointer:
    return simd.advance(simd.get_pointer(matrix), row * matrix.shape[1])


@inline
def measure_square(first: Pointer, second: Pointer, width: int) -> float:
    total = simd.splat(0.0, 4)
    for feature in range(0, width, 4):
        simd.prevent_unrolling(feature)
        difference = simd.load(first, feature, 4) - simd.load(second, feature, 4)
        total += difference * difference
    return simd.sum_lanes(total)


@subroutine
def copy_values(source: Pointer, target: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@inline
def _score_batch(batch: Pointer, center: Pointer, feature_count: int) -> Vector:
    even = odd = simd.splat(np.float32(0), BATCH_ROWS)
    for feature in range(0, feature_count, 2):
        simd.prevent_unrolling(feature)
        first = simd.load(batch, feature * BATCH_ROWS, BATCH_ROWS) - simd.splat(center[feature], BATCH_ROWS)
        second = simd.load(batch, (feature + 1) * BATCH_ROWS, BATCH_ROWS) - simd.splat(center[feature + 1], BATCH_ROWS)
        even, odd = even + first * first, odd + second * second
    return even + odd


@inline
def select_label(labels: Vector, label: int, if_equal: Vector, otherwise: Vector) -> Vector:
    expected = simd.splat(np.int32(label), BATCH_ROWS)
    return simd.select_less(labels, expected, otherwise, simd.select_less(expected, labels, otherwise, if_equal))


@inline
def _find_minimum(values: Vector) -> float:
    low, high = simd.split_halves(values)
    low4, high4 = simd.split_halves(simd.select_less(low, high, low, high))
    low2, high2 = simd.split_halves(simd.select_less(low4, high4, low4, high4))
    pair = simd.select_less(low2, high2, low2, high2)
    return min(simd.get_lane(pair, 0), simd.get_lane(pair, 1))


@inline
def add_row(values: Pointer, weight: float, square: float, state: Partition, space: Workspace, cluster: int) -> None:
    """Add a row at the squared distance `square` to `cluster` or, with a negative `weight`, remove it."""
    state.sizes[cluster] += 1 if weight > 0 else -1
    total = state.weights[cluster] + weight
    if not (state.sizes[cluster] and total > 0):
        state.weights[cluster] = state.costs[cluster] = 0.0
        return
    fraction, mean = weight / total, get_row(state.means, cluster)
    state.costs[cluster] += fraction * state.weights[cluster] * square
    state.weights[cluster] = total
    for feature in range(0, state.means.shape[1], 4):
        simd.prevent_unrolling(feature)
        previous = simd.load(mean, feature, 4)
        updated = previous + simd.splat(fraction, 4) * (simd.load(values, feature, 4) - previous)
        simd.store(mean, feature, updated)
        simd.store(get_row(space.centers, cluster), feature, simd.convert(updated, np.float32))


@inline
def move_row(rows: PackedRows, state: Partition, space: Workspace, row: int, target: int, is_forced: bool) -> None:
    """Move `row` to the cluster `target` if that lowers the inertia, or if `is_forced`."""
    source, weight = to_int64(state.labels[row]), rows.weights[row]
    values, width = get_row(rows.values, row), rows.values.shape[1]
    source_square = measure_square(values, get_row(state.means, source), width)
    target_square = measure_square(values, get_row(state.means, target), width)
    remainder = state.weights[source] - weight
    saving = source_square * state.weights[source] * (state.weights[target] + weight)
    space.work[0] += 40 + 3 * width
    if is_forced or (
        remainder > ROUNDING_MARGIN * weight
        and target_square * state.weights[target] * remainder < saving * (1 - ROUNDING_MARGIN)
    ):
        state.labels[row], state.gaps[row // BATCH_ROWS, source] = target, 0
        if weight > 0:
            add_row(values, -weight, source_square, state, space, source)
            add_row(values, weight, target_square, state, space, target)


@inline
def _lower_gaps(state: Partition, space: Workspace, batch: int) -> bool:
    """Subtract the drifts from the gaps of `batch`, and return whether any is negative."""
    own_drift, gaps = np.float32(0), get_row(state.gaps, batch)
    for row in range(batch * BATCH_ROWS, (batch + 1) * BATCH_ROWS):
        own_drift = max(own_drift, simd.get_pointer(space.drifts)[simd.get_pointer(state.labels)[row]])
    lowest = zeros = simd.splat(np.float32(0), 8)
    for first in range(0, state.gaps.shape[1], 8):
        simd.prevent_unrolling(first)
        lowered = simd.load(gaps, first, 8) - simd.load(simd.get_pointer(space.drifts), first, 8)
        lowered = lowered - simd.splat(own_drift, 8)
        simd.store(gaps, first, lowered)
        lowest = simd.select_less(lowered, lowest, lowered, lowest)
    return simd.is_any_less(lowest, zeros)


@inline
def _improve_batch(rows: PackedRows, state: Partition, space: Workspace, batch: int) -> None:
    """Score the centers whose gap is negative, and try the best move of each row."""
    start, feature_count, gaps = batch * BATCH_ROWS, rows.batches.shape[1], get_row(state.gaps, batch)
    values = simd.advance(simd.get_pointer(rows.batches), batch * feature_count * BATCH_ROWS)
    labels, lanes = simd.load(simd.get_pointer(state.labels), start, BATCH_ROWS), simd.get_pointer(space.lanes)
    weights = simd.convert(simd.load(simd.get_pointer(rows.weights), start, BATCH_ROWS), np.float32)
    zeros, score_count, previous = simd.splat(np.float32(0), BATCH_ROWS), 0, -1
    savings = simd.splat(np.float32(-1), BATCH_ROWS)
    simd.store(lanes, 0, savings)
    for lane in range(BATCH_ROWS):
        label = to_int64(state.labels[start + lane])
        if label != previous and lanes[lane] < 0:
            total = simd.splat(np.float32(state.weights[label]), BATCH_ROWS)
            scores = _score_batch(values, get_row(space.centers, label), feature_count) * total / (total - weights)
            savings = select_label(labels, label, simd.select_less(weights, total, scores, zeros), savings)
            simd.store(lanes, 0, savings)
            score_count += 1
        previous = label
    own_distances = best_distances = simd.sqrt(savings)
    targets, mean_weight = labels, simd.sum_lanes(weights) / np.float32(BATCH_ROWS)
    for first in range(0, state.gaps.shape[1], 8):
        if not simd.is_any_less(simd.load(gaps, first, 8), simd.splat(np.float32(0), 8)):
            continue
        for center in range(first, first + 8):
            if gaps[center] < 0:
                weight = np.float32(state.weights[center])
                scores = _score_batch(values, get_row(space.centers, center), feature_count)
                distances = simd.sqrt(scores * simd.splat(weight / (weight + mean_weight), BATCH_ROWS))
                distances = select_label(labels, center, simd.splat(np.float32(math.inf), BATCH_ROWS), distances)
                gaps[center] = max(_find_minimum(distances - own_distances), np.float32(0))
                targets = simd.select_less(distances, best_distances, simd.splat(np.int32(center), BATCH_ROWS), targets)
                best_distances = simd.select_less(distances, best_distances, distances, best_distances)
                score_count += 1
    space.work[0] += 100 + score_count * (50 + 3 * feature_count)
    if simd.is_any_less(best_distances, own_distances):
        nominated = simd.cast_pointer(lanes, np.int32)
        simd.store(nominated, 0, targets)
        for lane in range(BATCH_ROWS):
            if nominated[lane] != state.labels[start + lane]:
                move_row(rows, state, space, start + lane, to_int64(nominated[lane]), False)


@inline
def sum_values(values: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@subroutine
def converge(
    rows: PackedRows, state: Partition, space: Workspace, batch_count: int, min_gain: float, reference: float
) -> float:
    """Sweep over the first `batch_count` of ``space.batches``, and return the inertia.

    Stops when a sweep gains at most `min_gain`, or when it is clear on which side of `reference` the inertia ends.
    """
    inertia, width = sum_values(state.costs), state.means.shape[1]
    for _sweep in range(_MAX_SWEEPS):
        for cluster in range(len(state.means)):
            mean, previous = get_row(state.means, cluster), get_row(space.bound_means, cluster)
            space.drifts[cluster] = math.sqrt(measure_square(mean, previous, width))
            for feature in range(0, width, 4):
                simd.prevent_unrolling(feature)
                lanes = simd.load(mean, feature, 4)
                simd.store(previous, feature, lanes)
                simd.store(get_row(space.centers, cluster), feature, simd.convert(lanes, np.float32))
        for index in range(batch_count):
            if _lower_gaps(state, space, space.batches[index]):
                _improve_batch(rows, state, space, space.batches[index])
        space.work[0] += batch_count * (30 + len(state.means) // 2) + len(state.means) * (20 + width)
        gain = inertia - sum_values(state.costs)
        inertia -= gain
        if (
            gain <= min_gain
            or inertia - reference > _MAX_DEFICIT_GAINS * gain
            or gain < _MIN_LEAD_FRACTION * (reference - inertia)
        ):
            break
    return inertia


@subroutine
def copy_partition(source: Partition, target: Partition, space: Workspace, batch_count: int) -> None:
    """Copy the clusters, and the first `batch_count` of ``space.batches``."""
    width = source.gaps.shape[1]
    for index in range(batch_count):
        batch = space.batches[index]
        labels = simd.load(simd.get_pointer(source.labels), batch * BATCH_ROWS, BATCH_ROWS)
        simd.store(simd.get_pointer(target.labels), batch * BATCH_ROWS, labels)
        for first in range(batch * width, (batch + 1) * width, 8):
            simd.prevent_unrolling(first)
            simd.store(simd.get_pointer(target.gaps), first, simd.load(simd.get_pointer(source.gaps), first, 8))
    copy_values(simd.get_pointer(source.means), simd.get_pointer(target.means), source.means.size)
    for cluster in range(len(source.means)):
        target.weights[cluster], target.costs[cluster] = source.weights[cluster], source.costs[cluster]
        target.sizes[cluster] = source.sizes[cluster]
    space.work[0] += batch_count * (10 + width // 2) + source.means.size


@kernel
def compute_sort_keys(batches: np.ndarray, centers: np.ndarray, keys: np.ndarray) -> None:
    """Write each row's ``nearest * k + second_nearest``, plus a fraction that grows towards their boundary."""
    feature_count = batches.shape[1]
    for batch in range(len(batches)):
        values = simd.advance(simd.get_pointer(batches), batch * feature_count * BATCH_ROWS)
        lowest = second = simd.splat(np.float32(math.inf), BATCH_ROWS)
        labels = rivals = simd.splat(np.int32(0), BATCH_ROWS)
        for center in range(len(centers)):
            scores = _score_batch(values, get_row(centers, center), feature_count)
            label = simd.splat(np.int32(center), BATCH_ROWS)
            rivals = simd.select_less(scores, lowest, labels, simd.select_less(scores, second, label, rivals))
            second = simd.select_less(scores, lowest, lowest, simd.select_less(scores, second, scores, second))
            labels = simd.select_less(scores, lowest, label, labels)
            lowest = simd.select_less(scores, lowest, scores, lowest)
        ratios = lowest / (lowest + second + simd.splat(np.float32(1e-30), BATCH_ROWS))
        pairs = simd.convert(labels * simd.splat(np.int32(len(centers)), BATCH_ROWS) + rivals, np.float64)
        simd.store(simd.get_pointer(keys), batch * BATCH_ROWS, pairs + simd.convert(ratios, np.float64))
