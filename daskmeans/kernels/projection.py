"""The two integer forms of rows and centers on which the pruned search computes lower bounds.

A vector's *grid* form is its offset from an origin, scaled and rounded to int16. Its *head* is the grid form's image
under ``x -> (B x, sqrt(|x|^2 - |B x|^2))``, scaled, clipped and rounded to bytes, where the rows of B span leading
principal components. For any B of norm at most 1 that map lengthens no distance, nor does clipping to a ball or a box.
Distances between heads therefore exceed those between grid forms, and these the true ones, by rounding errors alone.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import ExactCenters, compute_four_squared_distances
from daskmeans.kernels.simd import Pointer
from daskmeans.kernels.tiles import get_four_rows, round_up

GRID_LANES = 16  # Grid forms and B are padded to a multiple of this many features and components.
PANEL_SIZE = 32  # centers whose heads one inner loop scores

# The lengths of a row and a center sum to less than 2**15, so their differences fit in int16 and their squared
# distance in int32. Rows may be about twice as far from the origin as the farthest center.
CENTER_LENGTH, MAX_ROW_LENGTH = 11_000.0, 21_000.0
_MIN_SQUARE, _MAX_SQUARE = 1e-200, 1e200  # Within these, no cost that the grid resolves leaves float64's range.
BASIS_LENGTH = 32_000.0  # of a row of B as int16
HEAD_LENGTH = 178.0  # Heads are clipped to this ball, so that half a squared distance rarely exceeds 2**16.
HEAD_LIMIT = 90  # The pair of products (x + 90) * c + (x' + 90) * c' then fits in int16.


class Grid(NamedTuple):
    """The map to the grid, and the centers on it, in slots. Every range of slots is a fair sample of the centers."""

    origin: np.ndarray  # padded like a row of a tile
    unit: float  # grid steps per unit of length; NaN puts every row out of range
    slot_centers: np.ndarray
    values: np.ndarray  # int16, flat over (slot, feature), padded to whole panels


class Projection(NamedTuple):
    """The map from the grid to heads."""

    basis: np.ndarray  # int32, flat over (group of components, pair of features, component): pairs of int16
    basis_unit: float  # the value of one step of `basis`, small enough that the norm of B is at most 1
    grid_width: int
    head_size: int  # even; the last coordinate is the remaining norm
    head_unit: float  # head steps per grid step
    tail_offset: float  # a typical remaining norm in grid steps, which centers that coordinate


class Heads(NamedTuple):
    """The heads of the centers."""

    panels: np.ndarray  # int8, flat over (panel, pair of coordinates, slot, coordinate), and negated
    biases: np.ndarray  # int16 per slot: the part of a key (see ``scanning``) that no row affects
    error: float  # the longest rounding error


@inline
def align_pointer(array: np.ndarray) -> Pointer:
    """Return a pointer to the first cache line that starts in `array`. Aligned vectors do not straddle lines."""
    return simd.advance(simd.get_pointer(array), count_unaligned_items(array))


@inline
def count_unaligned_items(array: np.ndarray) -> int:
    return -int(np.int64(array.ctypes.data)) % 64 // array.itemsize


@subroutine
def quantize_rows(tile: Pointer, count: int, grid_map: Grid, grids: Pointer, is_in_range: Pointer) -> None:
    """Write the grid forms of the tile's rows, up to a multiple of four. A distant or invalid row becomes zeros."""
    width, origin, unit = len(grid_map.origin), simd.get_pointer(grid_map.origin), grid_map.unit
    grid_width, whole = round_up(width, GRID_LANES), width // 16 * 16
    for first in range(0, count, 4):
        quad = get_four_rows(tile, (first, first + 1, first + 2, first + 3), width)
        squares = compute_four_squared_distances(quad, (origin, origin, origin, origin), width)
        for lane in range(4):
            values, grid = simd.advance(tile, (first + lane) * width), simd.advance(grids, (first + lane) * grid_width)
            is_in_range[first + lane] = math.sqrt(simd.get_lane(squares, lane)) * unit < MAX_ROW_LENGTH
            if not is_in_range[first + lane]:
                values = origin
            for feature in range(0, whole, 16):
                offsets = simd.load(values, feature, 16) - simd.load(origin, feature, 16)
                simd.store(grid, feature, simd.round_to_int16(offsets * simd.splat(unit, 16)))
            for feature in range(whole, width, 4):
                simd.prevent_unrolling(feature)
                remainder = simd.load(values, feature, 4) - simd.load(origin, feature, 4)
                simd.store(grid, feature, simd.round_to_int16(remainder * simd.splat(unit, 4)))


@subroutine
def project_rows(grids: Pointer, count: int, projection: Projection, dots: Pointer) -> None:
    """Write the integer products of B with the grid forms, up to a multiple of four rows."""
    step_count = projection.grid_width // 2
    component_count, pairs = round_up(projection.head_size, GRID_LANES), simd.cast_pointer(grids, np.int32)
    for component in range(0, component_count, GRID_LANES):
        panel = simd.advance(simd.get_pointer(projection.basis), component * step_count)
        for row in range(0, count, 4):
            a, b, c, d = get_four_rows(pairs, (row, row + 1, row + 2, row + 3), step_count)
            dot_a = dot_b = dot_c = dot_d = simd.splat(np.int32(0), GRID_LANES)
            for step in range(step_count):
                weights = simd.load(panel, step * GRID_LANES, GRID_LANES)
                dot_a = simd.multiply_add_pairs(simd.splat(a[step], GRID_LANES), weights, dot_a)
                dot_b = simd.multiply_add_pairs(simd.splat(b[step], GRID_LANES), weights, dot_b)
                dot_c = simd.multiply_add_pairs(simd.splat(c[step], GRID_LANES), weights, dot_c)
                dot_d = simd.multiply_add_pairs(simd.splat(d[step], GRID_LANES), weights, dot_d)
            simd.store(dots, row * component_count + component, dot_a)
            simd.store(dots, (row + 1) * component_count + component, dot_b)
            simd.store(dots, (row + 2) * component_count + component, dot_c)
            simd.store(dots, (row + 3) * component_count + component, dot_d)


@subroutine
def round_head(grid: Pointer, dots: Pointer, projection: Projection, buffer: Pointer, head: Pointer) -> tuple:
    """Write one row's head as int16. Returns half its squared length, rounded up, and its rounding error.

    The float64 `buffer` and `head` have the padded length of `dots`.
    """
    squares, pairs = simd.splat(np.int32(0), 8), simd.cast_pointer(grid, np.int32)
    for step in range(0, projection.grid_width // 2, 8):
        squares = simd.multiply_add_pairs(simd.load(pairs, step, 8), simd.load(pairs, step, 8), squares)
    component_count, covered = round_up(projection.head_size, GRID_LANES), simd.splat(0.0, 8)
    for component in range(0, component_count, 8):
        values = simd.convert(simd.load(dots, component, 8), np.float64) * simd.splat(projection.basis_unit, 8)
        simd.store(buffer, component, values)
        covered += values * values
    remainder = simd.sum_lanes(simd.convert(squares, np.float64)) - simd.sum_lanes(covered)
    tail = buffer[projection.head_size - 1] = math.sqrt(max(remainder, 0.0)) - projection.tail_offset
    unit = min(projection.head_unit, HEAD_LENGTH / math.sqrt(simd.sum_lanes(covered) + tail * tail))
    lengths = errors = simd.splat(0.0, 8)
    upper, lower = simd.splat(float(HEAD_LIMIT), 8), simd.splat(-float(HEAD_LIMIT), 8)
    for component in range(0, component_count, 8):
        values = simd.load(buffer, component, 8) * simd.splat(unit, 8)
        values = simd.select_less(values, lower, lower, simd.select_less(values, upper, values, upper))
        integers = simd.round_to_int16(values)
        simd.store(head, component, integers)
        rounded = simd.convert(integers, np.float64)
        lengths, errors = lengths + rounded * rounded, errors + (rounded - values) * (rounded - values)
    return (np.int64(simd.sum_lanes(lengths)) + 1) // 2, math.sqrt(simd.sum_lanes(errors))


@kernel
def quantize_centers(centers: ExactCenters, origin: np.ndarray, slot_centers: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the `unit` and the `values` of the Grid."""
    n_clusters, width, matrix = len(slot_centers), len(origin), simd.get_pointer(centers.values)
    start, max_square = simd.get_pointer(origin), 0.0
    for first in range(0, n_clusters, 4):
        last = n_clusters - 1
        quad = get_four_rows(matrix, (first, min(first + 1, last), min(first + 2, last), min(first + 3, last)), width)
        squares = compute_four_squared_distances(quad, (start, start, start, start), width)
        for lane in range(4):
            max_square = max(max_square, simd.get_lane(squares, lane))
    unit = CENTER_LENGTH / math.sqrt(max_square) if _MIN_SQUARE < max_square < _MAX_SQUARE else math.nan
    grid_width, slot_count = round_up(width, GRID_LANES), round_up(n_clusters, PANEL_SIZE)
    buffer, tile, flags = np.zeros(slot_count * grid_width + 32, np.int16), np.empty(4 * width), np.empty(4, np.int32)
    grid = Grid(origin, unit, slot_centers, buffer[count_unaligned_items(buffer) :])
    for first in range(0, slot_count, 4):
        for lane in range(4):
            values = simd.advance(matrix, slot_centers[(first + lane) % n_clusters] * width)
            for feature in range(0, width, 4):
                simd.store(simd.get_pointer(tile), lane * width + feature, simd.load(values, feature, 4))
        output = simd.advance(simd.get_pointer(grid.values), first * grid_width)
        quantize_rows(simd.get_pointer(tile), 4, grid, output, simd.get_pointer(flags))
    simd.keep_alive(tile, flags)
    return unit, grid.values


@kernel
def project_centers(grid: Grid, projection: Projection) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the fields of Heads."""
    head_size, slot_count = projection.head_size, round_up(len(grid.slot_centers), PANEL_SIZE)
    component_count, storage = round_up(head_size, GRID_LANES), np.empty(slot_count * head_size + 64, np.int8)
    panels, biases, max_error = storage[count_unaligned_items(storage) :], np.empty(slot_count, np.int16), 0.0
    words, buffer = np.empty(PANEL_SIZE * component_count, np.int32), np.empty(component_count)
    head = np.empty(component_count, np.int16)
    for first in range(0, slot_count, PANEL_SIZE):
        grids = simd.advance(simd.get_pointer(grid.values), first * projection.grid_width)
        project_rows(grids, PANEL_SIZE, projection, simd.get_pointer(words))
        for lane in range(PANEL_SIZE):
            values = simd.advance(grids, lane * projection.grid_width)
            dots = simd.advance(simd.get_pointer(words), lane * component_count)
            bias, error = round_head(values, dots, projection, simd.get_pointer(buffer), simd.get_pointer(head))
            for index in range(head_size):
                panels[first * head_size + (index // 2 * PANEL_SIZE + lane) * 2 + index % 2] = -head[index]
                bias += HEAD_LIMIT * head[index]
            biases[first + lane], max_error = bias - 2**15, max(max_error, error)
    simd.keep_alive(buffer, words, head)
    return panels, biases, max_error
