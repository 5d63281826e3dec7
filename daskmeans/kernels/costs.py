"""Exact float64 costs of rows in a tile, and their accumulation per cluster.

These functions define the results. Their order of operations is fixed, so every CPU gives the same bits.
A cost is the squared Euclidean distance (between unit vectors for the cosine metric, where it is twice
``1 - cos``) or the generalized Kullback-Leibler divergence.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.simd import Pointer, Vector
from daskmeans.kernels.tiles import (
    COSINE,
    KL,
    DenseRows,
    Quad,
    compute_four_dots,
    get_four_rows,
    prefetch_row,
    round_up,
)

# Each row of a totals table holds these columns after the padded feature sums.
WEIGHT_COLUMN, COST_COLUMN, COUNT_COLUMN, SCALAR_COLUMN_COUNT = 0, 1, 2, 4

_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ONE_BITS = int(np.float64(1).view(np.int64))
_INTEGER_BITS = int(np.float64(2**52).view(np.int64))


class ExactCenters(NamedTuple):
    """Centers in the space of the tiles: scaled, and padded to the same width."""

    metric: int
    scale: np.ndarray
    values: np.ndarray
    logarithms: np.ndarray  # KL only: log(values), and 0 in the padding
    sums: np.ndarray  # KL only: the sum of each center


@inline
def compute_logarithm(values: Vector) -> Vector:
    """Return the natural logarithm of four positive numbers to about 1 ulp. Zero gives a finite result.

    ``math.log`` is scalar, and its last bit depends on the C library.
    """
    shifted = simd.reinterpret(values, np.int64) + simd.splat(_ONE_BITS - _SQRT_HALF_BITS, 4)
    exponent_bits = shifted >> simd.splat(52, 4) | simd.splat(_INTEGER_BITS, 4)
    exponent = simd.reinterpret(exponent_bits, np.float64) - simd.splat(2.0**52 + 1023, 4)
    mantissa_bits = (shifted & simd.splat(2**52 - 1, 4)) + simd.splat(_SQRT_HALF_BITS, 4)
    mantissa = simd.reinterpret(mantissa_bits, np.float64)
    # log(m) = 2 atanh(r), with |r| < 0.172 because m lies between sqrt(1/2) and sqrt(2).
    ratio = (mantissa - simd.splat(1.0, 4)) / (mantissa + simd.splat(1.0, 4))
    square = ratio * ratio
    fourth_power = square * square
    even, odd = simd.splat(2 / 17, 4), simd.splat(2 / 19, 4)
    for denominator in (13, 9, 5, 1):
        even = simd.fused_multiply_add(even, fourth_power, simd.splat(2 / denominator, 4))
        odd = simd.fused_multiply_add(odd, fourth_power, simd.splat(2 / (denominator + 2), 4))
    series = simd.fused_multiply_add(odd, square, even)
    return simd.fused_multiply_add(series, ratio, exponent * simd.splat(0.6931471805599453, 4))


@kernel
def take_logarithms(values: np.ndarray) -> np.ndarray:
    """Return the logarithms of a C-order matrix, and 0 for its zeros."""
    buffer, zeros = np.empty(values.size + 4), simd.splat(0.0, 4)
    for index in range(0, values.size, 4):
        lanes = simd.load_partial(simd.get_pointer(values), index, 4, min(values.size - index, 4))
        simd.store(simd.get_pointer(buffer), index, simd.select_less(zeros, lanes, compute_logarithm(lanes), zeros))
    return buffer[: values.size].reshape(values.shape)


@subroutine
def compute_row_terms(tile: Pointer, count: int, width: int, row_terms: Pointer) -> None:
    """Write the part of the KL divergence that no center affects: sum(x log x - x), or NaN if an x is negative."""
    zero = simd.splat(0.0, 4)
    for row in range(count):
        total = zero
        for feature in range(row * width, (row + 1) * width, 4):
            values = simd.load(tile, feature, 4)
            terms = simd.fused_multiply_add(values, compute_logarithm(values), zero - values)
            total += simd.select_less(values, zero, simd.splat(math.nan, 4), terms)
        row_terms[row] = simd.sum_lanes(total)


@inline
def _square_difference(first: Pointer, second: Pointer, feature: int) -> Vector:
    difference = simd.load(first, feature, 4) - simd.load(second, feature, 4)
    return difference * difference


@inline
def compute_four_squared_distances(first: Quad, second: Quad, width: int) -> Vector:
    a = b = c = d = simd.splat(0.0, 4)
    for feature in range(0, width, 4):
        simd.prevent_unrolling(feature)
        a += _square_difference(first[0], second[0], feature)
        b += _square_difference(first[1], second[1], feature)
        c += _square_difference(first[2], second[2], feature)
        d += _square_difference(first[3], second[3], feature)
    return simd.sum_four(a, b, c, d)


@inline
def gather_four(values: Pointer, indices: Quad) -> Vector:
    return simd.build_vector(values[indices[0]], values[indices[1]], values[indices[2]], values[indices[3]])


@inline
def scatter_four(values: Pointer, indices: Quad, vector: Vector) -> None:
    for lane in range(4):
        values[indices[lane]] = simd.get_lane(vector, lane)


@inline
def get_quad(indices: Pointer, position: int) -> Quad:
    """Return four indices from `position`. A list of rows must be padded by ``pad_list``."""
    indices = simd.advance(indices, position)
    return np.int64(indices[0]), np.int64(indices[1]), np.int64(indices[2]), np.int64(indices[3])


@inline
def pad_list(indices: Pointer, count: int) -> None:
    """Repeat the last of `count` indices up to a multiple of four."""
    for position in range(count, round_up(count, 4)):
        simd.prevent_unrolling(position)
        indices[position] = indices[count - 1]


@inline
def compute_four_costs(tile: Pointer, row_terms: Pointer, rows: Quad, centers: ExactCenters, labels: Quad) -> Vector:
    """Return the costs of four pairs. A cost is NaN or infinite for an invalid row, and may round below 0 for KL."""
    width = centers.values.shape[1]
    values = get_four_rows(tile, rows, width)
    if centers.metric == KL:
        dots = compute_four_dots(values, get_four_rows(simd.get_pointer(centers.logarithms), labels, width), width)
        return gather_four(row_terms, rows) + (gather_four(simd.get_pointer(centers.sums), labels) - dots)
    return compute_four_squared_distances(values, get_four_rows(simd.get_pointer(centers.values), labels, width), width)


@subroutine
def measure_rows(
    tile: Pointer, row_terms: Pointer, rows: Pointer, count: int, centers: ExactCenters, labels: Pointer, costs: Pointer
) -> None:
    """Write ``costs[row]`` to the center ``labels[row]``, for the `count` listed `rows`."""
    for position in range(0, count, 4):
        a, b, c, d = quad = get_quad(rows, position)
        label_quad = np.int64(labels[a]), np.int64(labels[b]), np.int64(labels[c]), np.int64(labels[d])
        scatter_four(costs, quad, compute_four_costs(tile, row_terms, quad, centers, label_quad))


@inline
def finish_cost(cost: float, metric: int) -> float:
    """Return a cost in the metric's own unit."""
    return (0.0 if cost < 0 else cost) * (0.5 if metric == COSINE else 1.0)


@subroutine
def finish_tile(
    rows: DenseRows,
    tile: Pointer,
    start: int,
    count: int,
    tile_costs: Pointer,
    centers: ExactCenters,
    weights: np.ndarray,
    labels: Pointer,
    costs: np.ndarray,
    totals: np.ndarray,
) -> int:
    """Label the tile's invalid rows -1 and return their count; write `costs` and add to `totals` unless empty.

    The feature sums are those of ``weight * (row - center)``. Residuals keep their precision at any offset.
    """
    width = centers.values.shape[1]
    row_weights, invalid_count, whole = simd.get_pointer(weights), 0, width // 16 * 16
    for row in range(count):
        is_valid = abs(tile_costs[row]) < math.inf
        tile_costs[row] = finish_cost(tile_costs[row], centers.metric) if is_valid else math.nan
        invalid_count += not is_valid
    for row in range(count if invalid_count else 0):  # Conditional vector stores are slow on AMD, so they are rare.
        labels[row] = -1 if math.isnan(tile_costs[row]) else labels[row]
    for row in range(count if len(costs) else 0):
        simd.get_pointer(costs)[start + row] = tile_costs[row]
    for row in range(count if len(totals) else 0):
        prefetch_row(rows, start + count + row)  # The next tile arrives while this one is summed.
        if labels[row] < 0:
            continue
        weight = row_weights[start + row] if len(weights) else 1.0
        values = simd.advance(tile, row * width)
        center = simd.advance(simd.get_pointer(centers.values), labels[row] * width)
        sums = simd.advance(simd.get_pointer(totals), labels[row] * (width + SCALAR_COLUMN_COUNT))
        for feature in range(0, whole, 16):
            simd.prevent_unrolling(feature)
            residuals = simd.load(values, feature, 16) - simd.load(center, feature, 16)
            simd.store(
                sums, feature, simd.fused_multiply_add(residuals, simd.splat(weight, 16), simd.load(sums, feature, 16))
            )
        for feature in range(whole, width, 4):
            simd.prevent_unrolling(feature)
            residual = simd.load(values, feature, 4) - simd.load(center, feature, 4)
            simd.store(
                sums, feature, simd.fused_multiply_add(residual, simd.splat(weight, 4), simd.load(sums, feature, 4))
            )
        scalars = simd.build_vector(weight, weight * tile_costs[row], 1.0, 0.0)
        simd.store(sums, width, simd.load(sums, width, 4) + scalars)
    return invalid_count
