"""Costs, assignment and accumulation of CSR rows, in float64 and in time proportional to the stored values."""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import (
    COST_COLUMN,
    COUNT_COLUMN,
    SCALAR_COLUMN_COUNT,
    WEIGHT_COLUMN,
    compute_row_terms,
    finish_cost,
    gather_four,
)
from daskmeans.kernels.simd import Pointer
from daskmeans.kernels.tiles import COSINE, KL, round_up

_PREFETCH_DISTANCE = 8
_CANCELLATION_RATIO = 1e-4  # A difference below this fraction of its operands has lost four digits.
_ESTIMATE_ERROR = 1e-13  # bounds the rounding of a dot product, relative to the squared norms
# Squares within a factor of 2**8 share a magnitude class. The last class takes all below 2**-248 of the squared norm.
_CLASS_BITS, _CLASS_COUNT = 8, 32


class SparseRows(NamedTuple):
    """CSR arrays. `offsets` (int64) index `columns` (int32) and `values` (float32 or float64), from any start."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class SparseCenters(NamedTuple):
    metric: int
    scale: np.ndarray
    table: np.ndarray  # (feature, center): the scaled centers, or their logarithms for KL; padded to 8 centers
    biases: np.ndarray  # each center's squared norm, or its sum for KL


@kernel
def transpose_centers(values: np.ndarray, weights: np.ndarray, metric: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `table`, which holds `weights`, and the `biases` of SparseCenters."""
    n_clusters, feature_count = values.shape
    table, biases = np.empty((feature_count, round_up(n_clusters, 8))), np.zeros(round_up(n_clusters, 8))
    for start in range(0, feature_count, 256):  # This many rows of the table stay in the cache.
        for first in range(0, table.shape[1], 4):
            last = n_clusters - 1
            centers = min(first, last), min(first + 1, last), min(first + 2, last), min(first + 3, last)
            offsets = (
                centers[0] * feature_count,
                centers[1] * feature_count,
                centers[2] * feature_count,
                centers[3] * feature_count,
            )
            sums = simd.load(simd.get_pointer(biases), first, 4)
            for feature in range(start, min(start + 256, feature_count)):
                lanes = gather_four(simd.advance(simd.get_pointer(weights), feature), offsets)
                simd.store(simd.get_pointer(table), feature * table.shape[1] + first, lanes)
                sums += (
                    gather_four(simd.advance(simd.get_pointer(values), feature), offsets)
                    if metric == KL
                    else lanes * lanes
                )
            simd.store(simd.get_pointer(biases), first, sums)
    return table, biases[:n_clusters]


class _Row(NamedTuple):
    columns: Pointer
    values: Pointer
    size: int
    term: float  # the part of the cost that no center affects; not finite for an invalid row


@inline
def _load_row(rows: SparseRows, row: int, centers: SparseCenters, values: Pointer) -> _Row:
    start, size = rows.offsets[row], rows.offsets[row + 1] - rows.offsets[row]
    columns, term = simd.advance(simd.get_pointer(rows.columns), start), 0.0
    for index in range(size):
        values[index] = rows.values[start + index] * (centers.scale[columns[index]] if len(centers.scale) else 1.0)
        term += values[index] * values[index]
    if centers.metric == COSINE:
        factor = 1 / math.sqrt(term)
        for index in range(size):
            values[index] *= factor
        term = 1.0 if 0 < term < math.inf else math.nan
    elif centers.metric == KL:
        simd.store(values, size, simd.splat(0.0, 4))
        compute_row_terms(values, 1, round_up(size, 4), simd.advance(values, size + 4))
        term = values[size + 4]
    return _Row(columns, values, size, term)


@inline
def _add_square(classes: Pointer, coordinate: float, squared_norm: float, sign: float) -> None:
    """Add `sign` times the square of `coordinate` to the sum of its magnitude class, and `sign` to its count."""
    square = coordinate * coordinate
    exponent_gap = (simd.reinterpret(squared_norm, np.int64) >> 52) - (simd.reinterpret(square, np.int64) >> 52)
    index = 2 * min(max(exponent_gap // _CLASS_BITS, 0), _CLASS_COUNT - 1)
    classes[index] += sign * square
    classes[index + 1] += sign


@subroutine
def _sum_uncovered_squares(row: _Row, centers: SparseCenters, center: int, class_table: np.ndarray) -> float:
    """Return the sum of the center's squares in the columns that `row` does not store, without cancellation.

    The row's columns are subtracted within classes of similar magnitude, and a class that they cover is exactly 0.
    `class_table` caches each center's sums and counts, followed by a flag that they are set. Its last row is scratch.
    """
    classes = simd.advance(simd.get_pointer(class_table), center * class_table.shape[1])
    remainders = simd.advance(simd.get_pointer(class_table), (len(class_table) - 1) * class_table.shape[1])
    squared_norm, total = centers.biases[center], 0.0
    if not classes[2 * _CLASS_COUNT]:
        classes[2 * _CLASS_COUNT] = 1.0
        for feature in range(len(centers.table)):
            _add_square(classes, centers.table[feature, center], squared_norm, 1.0)
    for index in range(2 * _CLASS_COUNT):
        remainders[index] = classes[index]
    for index in range(row.size):
        _add_square(remainders, centers.table[row.columns[index], center], squared_norm, -1.0)
    for index in range(0, 2 * _CLASS_COUNT, 2):
        total += max(remainders[index], 0.0) if remainders[index + 1] else 0.0
    return total


@subroutine
def _compute_cost(row: _Row, centers: SparseCenters, center: int, class_table: np.ndarray) -> float:
    """Return one cost. The squared distance subtracts before squaring wherever the row stores a value."""
    table, stride = simd.advance(simd.get_pointer(centers.table), center), centers.table.shape[1]
    total = covered = 0.0
    for index in range(row.size):
        value, coordinate = row.values[index], table[row.columns[index] * stride]
        total += value * coordinate if centers.metric == KL else (value - coordinate) ** 2
        covered += coordinate * coordinate
    if centers.metric == KL:
        return row.term + (centers.biases[center] - total)
    cost = total + max(centers.biases[center] - covered, 0.0)
    if cost < _CANCELLATION_RATIO * centers.biases[center] < math.inf:
        return total + _sum_uncovered_squares(row, centers, center, class_table)
    return cost


@subroutine
def _estimate_costs(row: _Row, centers: SparseCenters, costs: Pointer) -> None:
    """Write the costs to all centers, from dot products."""
    table, stride = simd.get_pointer(centers.table), centers.table.shape[1]
    for center in range(0, stride, 8):
        simd.store(costs, center, simd.splat(0.0, 8))
    for index in range(row.size):
        coordinates, value = simd.advance(table, row.columns[index] * stride), simd.splat(row.values[index], 8)
        upcoming = row.columns[min(index + _PREFETCH_DISTANCE, row.size - 1)] * stride
        for center in range(0, stride, 8):
            simd.prefetch(np.int64(centers.table.ctypes.data) + 8 * (upcoming + center))
            total = simd.fused_multiply_add(value, simd.load(coordinates, center, 8), simd.load(costs, center, 8))
            simd.store(costs, center, total)
    factor = 1.0 if centers.metric == KL else 2.0
    for center in range(len(centers.biases)):
        costs[center] = row.term + (centers.biases[center] - factor * costs[center])


@inline
def _get_buffer_size(rows: SparseRows) -> int:
    size = 0
    for row in range(len(rows.offsets) - 1):
        size = max(size, rows.offsets[row + 1] - rows.offsets[row])
    return size + 8


@kernel
def assign_sparse_rows(
    rows: SparseRows,
    weights: np.ndarray,
    centers: SparseCenters,
    child_count: int,
    labels: np.ndarray,
    costs: np.ndarray,
    totals: np.ndarray,
) -> int:
    """Do what ``assign_rows`` does or, if `child_count` is positive, what ``assign_children`` does.

    The feature sums are those of the weighted rows: residuals would be dense.
    """
    buffer, estimates = np.empty(_get_buffer_size(rows)), np.empty(centers.table.shape[1])
    class_table = np.zeros((len(centers.biases) + 1, 2 * _CLASS_COUNT + 1))
    invalid_count, width = 0, totals.shape[1] - SCALAR_COLUMN_COUNT
    for index in range(len(labels)):
        row = _load_row(rows, index, centers, simd.get_pointer(buffer))
        first = label = max(labels[index], 0) * child_count
        stop, limit, best_cost = first + child_count, math.inf, math.inf
        if not child_count:
            stop = len(centers.biases)
            _estimate_costs(row, centers, simd.get_pointer(estimates))
            for center in range(stop):
                limit = min(limit, estimates[center] + _ESTIMATE_ERROR * (abs(row.term) + centers.biases[center]))
        for center in range(first, stop):
            if child_count or estimates[center] - _ESTIMATE_ERROR * (abs(row.term) + centers.biases[center]) <= limit:
                cost = _compute_cost(row, centers, center, class_table)
                label, best_cost = (center, cost) if cost < best_cost else (label, best_cost)
        cost = finish_cost(best_cost, centers.metric)
        if not abs(best_cost) + abs(row.term) < math.inf:
            label, cost = -1, math.nan
            invalid_count += 1
        elif len(totals):
            weight = weights[index] if len(weights) else 1.0
            sums = simd.advance(simd.get_pointer(totals), label * totals.shape[1])
            for position in range(row.size):
                sums[row.columns[position]] += weight * row.values[position]
            sums[width + WEIGHT_COLUMN] += weight
            sums[width + COST_COLUMN] += weight * cost
            sums[width + COUNT_COLUMN] += 1
        labels[index] = label
        if len(costs):
            costs[index] = cost
    simd.keep_alive(buffer)
    return invalid_count


@kernel
def compute_all_sparse_costs(rows: SparseRows, centers: SparseCenters, takes_root: bool, output: np.ndarray) -> None:
    """Write the costs, or their square roots, of every row to every center."""
    buffer, estimates = np.empty(_get_buffer_size(rows)), np.empty(centers.table.shape[1])
    class_table = np.zeros((len(centers.biases) + 1, 2 * _CLASS_COUNT + 1))
    for index in range(len(output)):
        row = _load_row(rows, index, centers, simd.get_pointer(buffer))
        _estimate_costs(row, centers, simd.get_pointer(estimates))
        for center in range(len(centers.biases)):
            cost = estimates[center]
            if cost < _CANCELLATION_RATIO * row.term:
                cost = _compute_cost(row, centers, center, class_table)
            cost = finish_cost(cost, centers.metric) if abs(row.term) < math.inf else math.nan
            output[index, center] = math.sqrt(cost) if takes_root else cost
    simd.keep_alive(buffer)
