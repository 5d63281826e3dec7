"""The reduced-precision filter: a guaranteed lower bound on the cost of each row and center.

For a Bregman divergence D with generator f, and any origin o,

    D(x, c) = D(x, o) + D(o, c) + (x - o) . (grad f(o) - grad f(c)).

The filter evaluates the dot product in float32 or int16. With relative error e, its error is at most
``e / 2 * (a |x - o|^2 + |w|^2 / a)`` for the center's weights w and any a > 0; the two parts of that bound are
subtracted from the first two terms in advance, so the bound costs nothing per pair.

Centers occupy the lanes. A panel is the centers that one inner loop scores; a group is consecutive panels.
A key is the bits of a float32 bound with the center's offset in its group in the lowest bits. Keys are compared as
integers, which orders non-negative bounds correctly and puts negative ones first.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import ExactCenters, compute_cost, compute_squared_distance
from daskmeans.kernels.rows import KL, round_up
from daskmeans.kernels.simd import LANES, MULTIPLIES_INT16_PAIRS, Pointer, Vector

PANEL_SIZE = 2 * LANES
MAX_GROUP_SIZE = 256
OFFSET_MASK = MAX_GROUP_SIZE - 1
NO_KEY = 0x7F800000  # infinity

# Quantized vectors have this length, so by Cauchy-Schwarz no dot product overflows int32.
_QUANTIZED_LENGTH = 32_000.0
_MIN_QUANTIZED_WIDTH = 24  # below it, quantizing the rows costs more than it saves
_MAX_QUANTIZED_WIDTH = 2**16
_PADDING_BIAS = 1e38
_MAX_MAGNITUDE = 1e30
_UNDERFLOW_SLACK = 1e-34


class Filter(NamedTuple):
    """Packed centers. Lengths are multiplied by `length_unit` and costs by `cost_unit` to suit float32."""

    panels: np.ndarray  # int32 (panel, step, lane): float32 bits, or int16 pairs
    biases: np.ndarray  # float32 per slot
    steps: np.ndarray  # float32 per slot: the value of one quantization step
    slot_centers: np.ndarray  # the center in each slot; padding repeats the last one
    center_slots: np.ndarray
    group_size: int
    is_quantized: bool
    length_unit: float
    cost_unit: float
    relative_error: float
    balance: float  # the constant a of the error bound


def choose_group_size(n_clusters: int, feature_count: int) -> int:
    """Return enough centers to amortize the reduction over lanes, and to give at most 64 groups where possible."""
    size = min(max(1024 // feature_count, -(-n_clusters // 64), 1), n_clusters, MAX_GROUP_SIZE)
    return -(-size // PANEL_SIZE) * PANEL_SIZE


@subroutine
def _choose_origin(values: np.ndarray, buffer: np.ndarray) -> None:
    """Write the median of a few centers to the last row of `values`. A mean would follow distant centers."""
    n_clusters = len(values) - 1
    count = min(n_clusters, len(buffer))
    for feature in range(values.shape[1]):
        for index in range(count):
            value, position = values[index * n_clusters // count, feature], index
            while position and buffer[position - 1] > value:
                buffer[position] = buffer[position - 1]
                position -= 1
            buffer[position] = value
        values[n_clusters, feature] = buffer[count // 2]


@subroutine
def _is_quantization_accurate(centers: ExactCenters, slacks: np.ndarray) -> bool:
    """Return whether the int16 error is small beside the cost of the nearest other center, for most of a few."""
    n_clusters, width = len(slacks), centers.values.shape[1]
    count, accurate_count = min(n_clusters, 8), 0
    for index in range(count):
        center = index * n_clusters // count
        values = simd.advance(simd.get_pointer(centers.values), center * width)
        own_cost, gap = compute_cost(values, 0.0, centers, center), math.inf
        for other in range(n_clusters):
            if other != center:
                gap = min(gap, compute_cost(values, 0.0, centers, other) - own_cost)
        accurate_count += gap > 100 * slacks[center]
    return 2 * accurate_count >= count


@kernel
def pack_filter(centers: ExactCenters, feature_count: int, order: np.ndarray, group_size: int) -> tuple:
    """Return the fields of the Filter for `centers` in `order`. Writes the origin to the spare last center."""
    values, n_clusters, width = centers.values, len(order), centers.values.shape[1]
    _choose_origin(values, np.empty(9))
    origin = simd.advance(simd.get_pointer(values), n_clusters * width)
    gradients, factor = (centers.logarithms, 1.0) if centers.metric == KL else (values, 2.0)
    if centers.metric == KL:
        centers.sums[n_clusters] = 0.0
        for feature in range(feature_count):
            gradients[n_clusters, feature] = math.log(origin[feature])
            centers.sums[n_clusters] += origin[feature]
    origin_gradient = simd.advance(simd.get_pointer(gradients), n_clusters * width)
    origin_term = -compute_cost(origin, 0.0, centers, n_clusters)
    origin_costs, weight_squares, slacks = np.empty(n_clusters), np.empty(n_clusters), np.empty(n_clusters)
    max_square = max_weight_square = 0.0
    for center in range(n_clusters):
        origin_costs[center] = compute_cost(origin, origin_term, centers, center)
        gradient = simd.advance(simd.get_pointer(gradients), center * width)
        weight_squares[center] = factor**2 * compute_squared_distance(gradient, origin_gradient, width)
        square = compute_squared_distance(simd.advance(simd.get_pointer(values), center * width), origin, width)
        max_square, max_weight_square = max(max_square, square), max(max_weight_square, weight_squares[center])
    length_unit, balance = 1.0, factor
    if 1e-280 < max_square < 1e280 and max_weight_square > 0:
        length_unit, balance = 1 / math.sqrt(max_square), math.sqrt(max_weight_square) / math.sqrt(max_square)
    cost_unit = length_unit**2 * factor / balance

    # Rounding each of `width` values to an integer moves a vector by at most sqrt(width) / 2.
    quantized_error = 1.01 * math.sqrt(width) / _QUANTIZED_LENGTH + 2.0**-20
    is_quantized = MULTIPLIES_INT16_PAIRS and _MIN_QUANTIZED_WIDTH <= width <= _MAX_QUANTIZED_WIDTH
    if is_quantized:
        for center in range(n_clusters):
            slacks[center] = quantized_error * weight_squares[center] / balance
        is_quantized = _is_quantization_accurate(centers, slacks)
    sum_error = (8 if is_quantized else feature_count + 8) * 2.0**-24
    relative_error = quantized_error if is_quantized else sum_error

    slot_count = round_up(n_clusters, PANEL_SIZE)
    step_count = (feature_count + 1) // 2 if is_quantized else feature_count
    panels = np.zeros((slot_count // PANEL_SIZE, step_count, PANEL_SIZE), np.int32)
    biases, steps = np.empty(slot_count, np.float32), np.empty(slot_count, np.float32)
    slot_centers, center_slots = np.empty(slot_count, np.int32), np.empty(n_clusters, np.int32)
    for slot in range(slot_count):
        center = slot_centers[slot] = order[min(slot, n_clusters - 1)]
        biases[slot], steps[slot] = _PADDING_BIAS, 0.0
        if slot >= n_clusters:
            continue
        center_slots[center] = slot
        slack = relative_error / 2 * weight_squares[center] / balance + sum_error * abs(origin_costs[center])
        biases[slot] = (origin_costs[center] - slack) * cost_unit
        if not (abs(biases[slot]) < _MAX_MAGNITUDE):
            biases[slot] = -_MAX_MAGNITUDE * 1e3
            continue
        lane = simd.advance(simd.get_pointer(panels), slot // PANEL_SIZE * step_count * PANEL_SIZE + slot % PANEL_SIZE)
        gradient = simd.advance(simd.get_pointer(gradients), center * width)
        if not is_quantized:
            floats, multiplier = simd.cast_pointer(lane, np.float32), factor * cost_unit / length_unit
            for feature in range(feature_count):
                floats[feature * PANEL_SIZE] = (origin_gradient[feature] - gradient[feature]) * multiplier
        elif weight_squares[center] > 0:
            step = math.sqrt(weight_squares[center]) / _QUANTIZED_LENGTH
            steps[slot] = step * cost_unit / length_unit
            integers, multiplier = simd.cast_pointer(lane, np.int16), factor / step
            for feature in range(feature_count):
                weight = (origin_gradient[feature] - gradient[feature]) * multiplier
                integers[feature // 2 * 2 * PANEL_SIZE + feature % 2] = np.int16(np.rint(weight))
    units = length_unit, cost_unit, relative_error, balance
    return (panels, biases, steps, slot_centers, center_slots, group_size, is_quantized, *units)


class FilterRows(NamedTuple):
    """Pointers to a tile's rows in the filter's format."""

    values: Pointer  # int32, one row every `width` elements
    biases: Pointer
    steps: Pointer
    width: int


@subroutine
def pack_rows(
    tile: Pointer,
    row_terms: Pointer,
    indices: Pointer,
    count: int,
    centers: ExactCenters,
    packed: Filter,
    output: FilterRows,
) -> None:
    """Convert the tile rows at `indices`. A row beyond float32's range gets negative bounds, which exclude nothing."""
    width, origin_index = centers.values.shape[1], len(centers.values) - 1
    origin = simd.advance(simd.get_pointer(centers.values), origin_index * width)
    sum_error = 2.0**-21 if packed.is_quantized else packed.relative_error
    square_error = packed.relative_error / 2 * packed.balance
    for position in range(count):
        row = indices[position]
        values, target = simd.advance(tile, row * width), simd.advance(output.values, row * output.width)
        origin_cost = square = compute_squared_distance(values, origin, width)
        slack = square_error * square
        if centers.metric == KL:
            origin_cost = compute_cost(values, row_terms[row], centers, origin_index)
            # The float64 rounding of KL costs is relative to their terms, which can be much larger.
            slack += 2.0**-44 * (abs(row_terms[row]) + centers.sums[origin_index])
        bias = (origin_cost - sum_error * abs(origin_cost) - slack) * packed.cost_unit - _UNDERFLOW_SLACK
        is_valid = abs(bias) < _MAX_MAGNITUDE and square * packed.length_unit**2 < _MAX_MAGNITUDE
        output.biases[row] = bias if is_valid else -_MAX_MAGNITUDE * 1e3
        feature = 0
        if not is_valid or square < 1e-300:
            output.steps[row] = 0.0
            for feature in range(output.width):
                target[feature] = 0
        elif packed.is_quantized:
            step = math.sqrt(square) * (1 / _QUANTIZED_LENGTH)
            output.steps[row] = step * packed.length_unit
            integers, factor = simd.cast_pointer(target, np.int16), 1 / step
            while feature + 16 <= width:
                wide = (simd.load(values, feature, 16) - simd.load(origin, feature, 16)) * simd.splat(factor, 16)
                simd.store(integers, feature, simd.convert(wide, np.int16))
                feature += 16
            while feature < width:
                scaled = (simd.load(values, feature, 4) - simd.load(origin, feature, 4)) * simd.splat(factor, 4)
                simd.store(integers, feature, simd.convert(scaled, np.int16))
                feature += 4
        else:
            floats, unit = simd.cast_pointer(target, np.float32), simd.splat(packed.length_unit, 4)
            while feature < width:
                scaled = (simd.load(values, feature, 4) - simd.load(origin, feature, 4)) * unit
                simd.store(floats, feature, simd.convert(scaled, np.float32))
                feature += 4


@inline
def score_panel(rows: FilterRows, indices: tuple[int, int, int, int], packed: Filter, slot: int) -> tuple:
    """Return the bounds of four rows to the panel that starts at `slot`."""
    step_count = packed.panels.shape[1]
    panel = simd.advance(simd.get_pointer(packed.panels), slot * step_count)
    biases = simd.load(simd.get_pointer(packed.biases), slot, PANEL_SIZE)
    a, b, c, d = indices
    bound_a, bound_b = biases + simd.splat(rows.biases[a], PANEL_SIZE), biases + simd.splat(rows.biases[b], PANEL_SIZE)
    bound_c, bound_d = biases + simd.splat(rows.biases[c], PANEL_SIZE), biases + simd.splat(rows.biases[d], PANEL_SIZE)
    row_a, row_b = simd.advance(rows.values, a * rows.width), simd.advance(rows.values, b * rows.width)
    row_c, row_d = simd.advance(rows.values, c * rows.width), simd.advance(rows.values, d * rows.width)
    if not packed.is_quantized:
        for step in range(step_count):
            weights = simd.reinterpret(simd.load(panel, step * PANEL_SIZE, PANEL_SIZE), np.float32)
            bound_a = simd.multiply_add(_splat_float(row_a, step), weights, bound_a)
            bound_b = simd.multiply_add(_splat_float(row_b, step), weights, bound_b)
            bound_c = simd.multiply_add(_splat_float(row_c, step), weights, bound_c)
            bound_d = simd.multiply_add(_splat_float(row_d, step), weights, bound_d)
        return bound_a, bound_b, bound_c, bound_d
    dot_a = dot_b = dot_c = dot_d = simd.splat(np.int32(0), PANEL_SIZE)
    for step in range(step_count):
        pairs = simd.load(panel, step * PANEL_SIZE, PANEL_SIZE)
        dot_a = simd.multiply_add_pairs(simd.splat(row_a[step], PANEL_SIZE), pairs, dot_a)
        dot_b = simd.multiply_add_pairs(simd.splat(row_b[step], PANEL_SIZE), pairs, dot_b)
        dot_c = simd.multiply_add_pairs(simd.splat(row_c[step], PANEL_SIZE), pairs, dot_c)
        dot_d = simd.multiply_add_pairs(simd.splat(row_d[step], PANEL_SIZE), pairs, dot_d)
    steps = simd.load(simd.get_pointer(packed.steps), slot, PANEL_SIZE)
    return (
        _dequantize(dot_a, steps, rows.steps[a], bound_a),
        _dequantize(dot_b, steps, rows.steps[b], bound_b),
        _dequantize(dot_c, steps, rows.steps[c], bound_c),
        _dequantize(dot_d, steps, rows.steps[d], bound_d),
    )


@inline
def _splat_float(row: Pointer, step: int) -> Vector:
    return simd.splat(simd.cast_pointer(row, np.float32)[step], PANEL_SIZE)


@inline
def _dequantize(dots: Vector, center_steps: Vector, row_step: np.float32, biases: Vector) -> Vector:
    return simd.multiply_add(simd.convert(dots, np.float32) * center_steps, simd.splat(row_step, PANEL_SIZE), biases)


@inline
def _merge_lowest(first: tuple[Vector, Vector], second: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    """Return the two lowest keys per lane, from two such pairs."""
    runner_up = simd.minimum(simd.maximum(first[0], second[0]), simd.minimum(first[1], second[1]))
    return simd.minimum(first[0], second[0]), runner_up


@inline
def _rank_panel(bounds: Vector, offsets: Vector) -> tuple[Vector, Vector]:
    keys = simd.reinterpret(bounds, np.int32) & simd.splat(np.int32(~OFFSET_MASK), PANEL_SIZE) | offsets
    low, high = simd.split_halves(keys)
    return simd.minimum(low, high), simd.maximum(low, high)


@inline
def _merge_neighbors(first: tuple[Vector, Vector], second: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    even_lowest, odd_lowest = simd.deinterleave(first[0], second[0])
    even_runner_up, odd_runner_up = simd.deinterleave(first[1], second[1])
    return _merge_lowest((even_lowest, even_runner_up), (odd_lowest, odd_runner_up))


@inline
def _merge_halves(keys: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    lowest, runner_up = simd.split_halves(keys[0]), simd.split_halves(keys[1])
    return _merge_lowest((lowest[0], runner_up[0]), (lowest[1], runner_up[1]))


_IS_WIDE = LANES == 16


@subroutine
def score_group(
    rows: FilterRows, indices: Pointer, count: int, packed: Filter, group: int, lowest: Pointer, runner_up: Pointer
) -> None:
    """Write the two lowest keys in `group` for the rows at `indices`, which must have three spare elements."""
    for position in range(count, round_up(count, 4)):
        indices[position] = indices[count - 1]
    first_slot = group * packed.group_size
    slot_count = min(packed.group_size, len(packed.biases) - first_slot)
    for position in range(0, count, 4):
        quad = indices[position], indices[position + 1], indices[position + 2], indices[position + 3]
        empty = simd.splat(np.int32(NO_KEY), LANES)
        keys_a = keys_b = keys_c = keys_d = (empty, empty)
        offset = 0
        while offset < slot_count:
            bounds = score_panel(rows, quad, packed, first_slot + offset)
            offsets = simd.get_lane_indices(PANEL_SIZE) + simd.splat(np.int32(offset), PANEL_SIZE)
            keys_a = _merge_lowest(keys_a, _rank_panel(bounds[0], offsets))
            keys_b = _merge_lowest(keys_b, _rank_panel(bounds[1], offsets))
            keys_c = _merge_lowest(keys_c, _rank_panel(bounds[2], offsets))
            keys_d = _merge_lowest(keys_d, _rank_panel(bounds[3], offsets))
            offset += PANEL_SIZE
        # Transpose while merging, until lane i holds the keys of row i.
        merged = _merge_halves(_merge_neighbors(_merge_neighbors(keys_a, keys_b), _merge_neighbors(keys_c, keys_d)))
        if _IS_WIDE:
            keys = _merge_halves(merged)
        else:
            keys = merged
        for lane in range(4):
            row = indices[position + lane]
            lowest[row], runner_up[row] = simd.get_lane(keys[0], lane), simd.get_lane(keys[1], lane)


@inline
def get_bound(key: int) -> float:
    return simd.reinterpret(np.int32(key & ~OFFSET_MASK), np.float32)
