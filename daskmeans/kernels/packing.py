"""Packing of centers for the filter. See ``filtering`` for the error bound."""

import math

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import kernel, subroutine
from daskmeans.kernels.costs import ExactCenters, compute_four_costs, compute_four_squared_distances
from daskmeans.kernels.filtering import INVALID_BIAS, MAX_MAGNITUDE, PANEL_SIZE, QUANTIZED_LENGTH, Filter
from daskmeans.kernels.simd import MULTIPLIES_INT16_PAIRS, Pointer
from daskmeans.kernels.tiles import KL, get_four_rows, round_up

_MIN_QUANTIZED_WIDTH = 24  # Below these sizes, quantizing the rows costs more than it saves.
_MIN_QUANTIZED_CENTERS = 48
_MAX_QUANTIZED_WIDTH = 2**16
_PADDING_BIAS = 1e38
_ORIGIN_CENTER_COUNT = 9


@subroutine
def _choose_origin(values: np.ndarray, buffer: Pointer) -> None:
    """Write the median of a few centers to the last row of `values`. A mean would follow distant centers."""
    (row_count, width), matrix = values.shape, simd.get_pointer(values)
    count = min(row_count - 1, _ORIGIN_CENTER_COUNT)
    for feature in range(0, width, 4):
        for index in range(count):
            lanes = simd.load(matrix, index * (row_count - 1) // count * width + feature, 4)
            for position in range(index):
                simd.prevent_unrolling(position)
                other = simd.load(buffer, 4 * position, 4)
                simd.store(buffer, 4 * position, simd.minimum(lanes, other))
                lanes = simd.maximum(lanes, other)
            simd.store(buffer, 4 * index, lanes)
        simd.store(matrix, (row_count - 1) * width + feature, simd.load(buffer, count // 2 * 4, 4))


@subroutine
def _measure_costs_from(centers: ExactCenters, source: int, costs: Pointer) -> None:
    """Write the cost of center `source`, taken as a row, to each center. `costs` needs eight spare elements."""
    last, width = len(centers.values) - 1, centers.values.shape[1]
    row, row_term = simd.advance(simd.get_pointer(centers.values), source * width), simd.advance(costs, last + 4)
    row_term[0], own = 0.0, (source, source, source, source)
    for first in range(-4, last, 4):
        quad = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        lanes = compute_four_costs(row, row_term, (0, 0, 0, 0), centers, quad if first >= 0 else own)
        if first < 0:
            row_term[0] = -simd.get_lane(lanes, 0)  # A center's cost to itself is 0.
        else:
            simd.store(costs, first, lanes)


@subroutine
def _measure_squared_distances(first: np.ndarray, second: np.ndarray, stride: int, squares: Pointer) -> None:
    """Write the squared distance of each center in `first` to its row in `second`, or to the last if `stride` is 0."""
    last, width = len(first) - 1, first.shape[1]
    others = simd.advance(simd.get_pointer(second), 0 if stride else last * width)
    for index in range(0, last, 4):
        quad = index, min(index + 1, last), min(index + 2, last), min(index + 3, last)
        rows = get_four_rows(simd.get_pointer(first), quad, width)
        simd.store(squares, index, compute_four_squared_distances(rows, get_four_rows(others, quad, stride), width))


@subroutine
def _is_quantization_accurate(centers: ExactCenters, weight_squares: Pointer, error: float, buffer: Pointer) -> bool:
    """Return whether the int16 error is small beside the cost to the nearest other center, for most of a few."""
    n_clusters, accurate_count = len(centers.values) - 1, 0
    for index in range(5):
        center, gap = (2 * index + 1) * n_clusters // 10, math.inf
        _measure_costs_from(centers, center, buffer)
        for other in range(n_clusters):
            simd.prevent_unrolling(other)
            gap = gap if other == center else min(gap, buffer[other])
        accurate_count += gap > 100 * error * weight_squares[center]
    return accurate_count >= 3


@kernel
def pack_filter(centers: ExactCenters, feature_count: int, order: np.ndarray, group_size: int) -> tuple:
    """Return the fields of the Filter for `centers` in `order`. Writes the origin to the spare last center."""
    values, n_clusters, width = centers.values, len(order), centers.values.shape[1]
    size = max(n_clusters + 8, 4 * _ORIGIN_CENTER_COUNT)
    storage = np.empty(3 * size)
    buffer = simd.get_pointer(storage)
    origin_costs, weight_squares = simd.advance(buffer, size), simd.advance(buffer, 2 * size)
    _choose_origin(values, buffer)
    gradients, factor = (centers.logarithms, 1.0) if centers.metric == KL else (values, 2.0)
    if centers.metric == KL:
        centers.sums[n_clusters] = 0.0
        for feature in range(feature_count):
            gradients[n_clusters, feature] = math.log(values[n_clusters, feature])
            centers.sums[n_clusters] += values[n_clusters, feature]
    _measure_costs_from(centers, n_clusters, origin_costs)
    _measure_squared_distances(values, values, 0, buffer)
    _measure_squared_distances(gradients, gradients, 0, weight_squares)
    max_square = max_weight_square = 0.0
    for center in range(n_clusters):
        simd.prevent_unrolling(center)
        weight_squares[center] *= factor**2
        max_square, max_weight_square = max(max_square, buffer[center]), max(max_weight_square, weight_squares[center])
    length_unit, balance = 1.0, factor
    if 1e-280 < max_square < 1e280 and max_weight_square > 0:
        length_unit, balance = 1 / math.sqrt(max_square), math.sqrt(max_weight_square) / math.sqrt(max_square)
    cost_unit = length_unit**2 * factor / balance

    # Rounding each of `width` values to an integer moves a vector by at most sqrt(width) / 2.
    quantized_error = 1.01 * math.sqrt(width) / QUANTIZED_LENGTH + 2.0**-20
    is_quantized = (
        MULTIPLIES_INT16_PAIRS
        and _MIN_QUANTIZED_WIDTH <= width <= _MAX_QUANTIZED_WIDTH
        and n_clusters >= _MIN_QUANTIZED_CENTERS
        and _is_quantization_accurate(centers, weight_squares, quantized_error / balance, buffer)
    )
    sum_error = (8 if is_quantized else feature_count + 8) * 2.0**-24
    relative_error = quantized_error if is_quantized else sum_error

    slot_count = round_up(n_clusters, PANEL_SIZE)
    step_count = (feature_count + 1) // 2 if is_quantized else feature_count
    # Aligned vectors do not straddle cache lines.
    words = np.empty(slot_count * step_count + 16, np.int32)
    panels = words[-(np.int64(words.ctypes.data) // 4) % 16 :]
    biases, quanta = np.empty(slot_count, np.float32), np.empty(slot_count, np.float32)
    slot_centers, center_slots = np.empty(slot_count, np.int32), np.empty(n_clusters, np.int32)
    center_groups = np.empty(n_clusters, np.int32)
    origin_gradient = simd.advance(simd.get_pointer(gradients), n_clusters * width)
    for slot in range(slot_count):
        center = slot_centers[slot] = order[min(slot, n_clusters - 1)]
        center_slots[center] = min(slot, n_clusters - 1)
        center_groups[center] = center_slots[center] // group_size
        slack = relative_error / 2 * weight_squares[center] / balance + sum_error * abs(origin_costs[center])
        bias, quantum = (origin_costs[center] - slack) * cost_unit, math.sqrt(weight_squares[center]) / QUANTIZED_LENGTH
        is_used = slot < n_clusters and abs(bias) < MAX_MAGNITUDE
        biases[slot] = bias if is_used else INVALID_BIAS if slot < n_clusters else _PADDING_BIAS
        quanta[slot] = quantum * cost_unit / length_unit if is_used else 0.0
        multiplier = factor / max(quantum, 1e-300) if is_quantized else factor * cost_unit / length_unit
        lane = simd.advance(simd.get_pointer(panels), slot // PANEL_SIZE * step_count * PANEL_SIZE + slot % PANEL_SIZE)
        gradient = simd.advance(simd.get_pointer(gradients), center * width)
        for feature in range(0, width, 4):
            weights = (simd.load(origin_gradient, feature, 4) - simd.load(gradient, feature, 4)) * simd.splat(
                multiplier, 4
            )
            weights = weights if is_used else simd.splat(0.0, 4)
            if is_quantized:
                simd.store(simd.cast_pointer(buffer, np.int16), 0, simd.round_to_int16(weights))
            else:
                simd.store(simd.cast_pointer(buffer, np.float32), 0, simd.convert(weights, np.float32))
            first_step = feature // 2 if is_quantized else feature
            for index in range(min(2 if is_quantized else 4, step_count - first_step)):
                simd.prevent_unrolling(index)
                lane[(first_step + index) * PANEL_SIZE] = simd.cast_pointer(buffer, np.int32)[index]
    simd.keep_alive(storage)
    units = length_unit, cost_unit, relative_error, balance
    return (
        panels,
        step_count,
        biases,
        quanta,
        slot_centers,
        center_slots,
        center_groups,
        group_size,
        is_quantized,
        *units,
    )


@kernel
def measure_drifts(previous: ExactCenters, centers: ExactCenters, packed: Filter, drifts: np.ndarray) -> None:
    """Raise `drifts` to the largest distance that a center of each group has moved, in the filter's unit."""
    squares = np.empty(len(centers.values) + 4)
    _measure_squared_distances(previous.values, centers.values, centers.values.shape[1], simd.get_pointer(squares))
    for center, group in enumerate(packed.center_groups):
        drift = math.sqrt(squares[center]) * packed.length_unit * (1 + 2.0**-20)
        drifts[group] = max(drifts[group], drift)


@kernel
def measure_gaps(centers: ExactCenters, packed: Filter, gaps: np.ndarray) -> None:
    """Set ``gaps[group, center]`` to the distance to the group's nearest other center, in the filter's unit."""
    squares = np.empty(len(centers.values) + 8)
    for center in range(len(packed.center_slots)):
        _measure_costs_from(centers, center, simd.get_pointer(squares))
        squares[center] = math.inf
        for group in range(len(gaps)):
            square = math.inf
            for slot in range(
                group * packed.group_size, min((group + 1) * packed.group_size, len(packed.center_slots))
            ):
                simd.prevent_unrolling(slot)
                square = min(square, squares[packed.slot_centers[slot]])
            gaps[group, center] = min(math.sqrt(square) * packed.length_unit * (1 - 2.0**-20), MAX_MAGNITUDE)
