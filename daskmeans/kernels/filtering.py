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

from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, subroutine
from daskmeans.kernels.costs import (
    ExactCenters,
    compute_four_costs,
    compute_four_squared_distances,
    gather_four,
    get_quad,
    scatter_four,
)
from daskmeans.kernels.simd import LANES, Pointer, Vector
from daskmeans.kernels.tiles import KL, Quad, get_four_rows

PANEL_SIZE = 2 * LANES
MAX_GROUP_SIZE = 256
OFFSET_MASK = MAX_GROUP_SIZE - 1
NO_KEY = 0x7F800000  # infinity

# Quantized vectors have this length, so by Cauchy-Schwarz no dot product overflows int32.
QUANTIZED_LENGTH = 32_000.0
MAX_MAGNITUDE = 1e30
INVALID_BIAS = -1e33  # makes every bound of a row or center beyond MAX_MAGNITUDE negative
_UNDERFLOW_SLACK = 1e-34


class Filter(NamedTuple):
    """Packed centers. Lengths are multiplied by `length_unit` and costs by `cost_unit` to suit float32."""

    panels: np.ndarray  # int32, flat over (panel, step, lane): float32 bits, or int16 pairs
    step_count: int
    biases: np.ndarray  # float32 per slot
    quanta: np.ndarray  # float32 per slot: the value of one int16 unit
    slot_centers: np.ndarray  # the center in each slot; padding repeats the last one
    center_slots: np.ndarray
    center_groups: np.ndarray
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


class FilterRows(NamedTuple):
    """Pointers to a tile's rows in the filter's format."""

    values: Pointer  # int32, one row every `width` elements
    biases: Pointer
    quanta: Pointer
    width: int


@inline
def _quantize_rows(values: Quad, origin: Pointer, factors: Vector, width: int, targets: Quad) -> None:
    whole = width // 16 * 16
    for feature in range(0, whole, 16):
        simd.prevent_unrolling(feature)
        for lane in range(4):
            wide = simd.load(values[lane], feature, 16) - simd.load(origin, feature, 16)
            wide_integers = simd.round_to_int16(wide * simd.splat(simd.get_lane(factors, lane), 16))
            simd.store(simd.cast_pointer(targets[lane], np.int16), feature, wide_integers)
    for feature in range(whole, width, 4):
        simd.prevent_unrolling(feature)
        for lane in range(4):
            narrow = simd.load(values[lane], feature, 4) - simd.load(origin, feature, 4)
            integers = simd.round_to_int16(narrow * simd.splat(simd.get_lane(factors, lane), 4))
            simd.store(simd.cast_pointer(targets[lane], np.int16), feature, integers)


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
    width, last = centers.values.shape[1], len(centers.values) - 1
    origin = simd.advance(simd.get_pointer(centers.values), last * width)
    sum_error = 2.0**-21 if packed.is_quantized else packed.relative_error
    cost_factor = simd.splat((1 - sum_error) * packed.cost_unit, 4)
    square_factor = simd.splat(packed.relative_error / 2 * packed.balance * packed.cost_unit, 4)
    limit, zeros, unit = simd.splat(MAX_MAGNITUDE, 4), simd.splat(0.0, 4), simd.splat(packed.length_unit, 4)
    for position in range(0, count, 4):
        quad = get_quad(indices, position)
        values = get_four_rows(tile, quad, width)
        origin_costs = squares = compute_four_squared_distances(values, (origin, origin, origin, origin), width)
        if centers.metric == KL:
            # The float64 rounding of KL costs is relative to their terms, which can be much larger.
            terms = gather_four(row_terms, quad)
            magnitudes = simd.maximum(terms, zeros - terms) + simd.splat(centers.sums[last], 4)
            origin_costs = compute_four_costs(tile, row_terms, quad, centers, (last, last, last, last))
            origin_costs = origin_costs - magnitudes * simd.splat(2.0**-42, 4)
        biases = origin_costs * cost_factor - (squares * square_factor + simd.splat(_UNDERFLOW_SLACK, 4))
        magnitudes = biases + squares * (unit * unit)
        biases = simd.select_less(magnitudes, limit, biases, simd.splat(INVALID_BIAS, 4))
        scatter_four(output.biases, quad, simd.convert(biases, np.float32))
        targets = get_four_rows(output.values, quad, output.width)
        if packed.is_quantized:
            scaled_squares = simd.select_less(magnitudes, limit, squares * (unit * unit), zeros)
            lengths = simd.sqrt(simd.convert(scaled_squares, np.float32) + simd.splat(np.float32(1e-36), 4))
            quanta = lengths * simd.splat(np.float32(1 / QUANTIZED_LENGTH), 4)
            scatter_four(output.quanta, quad, quanta)
            _quantize_rows(values, origin, unit / simd.convert(quanta, np.float64), width, targets)
        else:
            for feature in range(0, width, 4):
                simd.prevent_unrolling(feature)
                for lane in range(4):
                    scaled = (simd.load(values[lane], feature, 4) - simd.load(origin, feature, 4)) * unit
                    simd.store(simd.cast_pointer(targets[lane], np.float32), feature, simd.convert(scaled, np.float32))
        if simd.is_any_less(biases, simd.splat(INVALID_BIAS / 2, 4)):
            for position_in_quad in range(4):
                row = indices[position + position_in_quad]
                for feature in range(output.width if output.biases[row] < INVALID_BIAS / 2 else 0):
                    simd.prevent_unrolling(feature)
                    output.values[row * output.width + feature] = 0


@inline
def score_panel(rows: FilterRows, indices: Quad, packed: Filter, slot: int) -> tuple:
    """Return the bounds of four rows to the panel that starts at `slot`."""
    step_count = packed.step_count
    panel = simd.advance(simd.get_pointer(packed.panels), slot * step_count)
    biases = simd.load(simd.get_pointer(packed.biases), slot, PANEL_SIZE)
    a, b, c, d = indices
    bound_a, bound_b = biases + simd.splat(rows.biases[a], PANEL_SIZE), biases + simd.splat(rows.biases[b], PANEL_SIZE)
    bound_c, bound_d = biases + simd.splat(rows.biases[c], PANEL_SIZE), biases + simd.splat(rows.biases[d], PANEL_SIZE)
    row_a, row_b, row_c, row_d = get_four_rows(rows.values, indices, rows.width)
    if not packed.is_quantized:
        for step in range(step_count):
            simd.prevent_unrolling(step)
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
    quanta = simd.load(simd.get_pointer(packed.quanta), slot, PANEL_SIZE)
    return (
        _dequantize(dot_a, quanta, rows.quanta[a], bound_a),
        _dequantize(dot_b, quanta, rows.quanta[b], bound_b),
        _dequantize(dot_c, quanta, rows.quanta[c], bound_c),
        _dequantize(dot_d, quanta, rows.quanta[d], bound_d),
    )


@inline
def _splat_float(row: Pointer, step: int) -> Vector:
    return simd.splat(simd.cast_pointer(row, np.float32)[step], PANEL_SIZE)


@inline
def _dequantize(dots: Vector, center_quanta: Vector, row_quantum: np.float32, biases: Vector) -> Vector:
    return simd.multiply_add(
        simd.convert(dots, np.float32) * center_quanta, simd.splat(row_quantum, PANEL_SIZE), biases
    )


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
    """Write the two lowest keys in `group` for the rows at `indices`."""
    first_slot = group * packed.group_size
    slot_count = min(packed.group_size, len(packed.biases) - first_slot)
    for position in range(0, count, 4):
        quad = get_quad(indices, position)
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
        if _IS_WIDE:  # noqa: SIM108 (Numba prunes a constant branch only in a statement)
            keys = _merge_halves(merged)
        else:
            keys = merged
        scatter_four(lowest, quad, keys[0])
        scatter_four(runner_up, quad, keys[1])


@inline
def get_bound(key: int) -> float:
    return simd.reinterpret(np.int32(key & ~OFFSET_MASK), np.float32)
