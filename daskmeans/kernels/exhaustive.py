"""Assignment by exact costs alone, for rows that have few candidate centers."""

import math

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import ExactCenters, compute_four_costs, compute_row_terms, finish_tile, gather_four
from daskmeans.kernels.simd import Pointer, Vector
from daskmeans.kernels.tiles import KL, DenseRows, choose_tile_rows, load_tile


def is_exhaustive_faster(n_clusters: int, feature_count: int, metric: int) -> bool:
    """Return whether exact costs to every center take less time than the filter."""
    return n_clusters <= (96 // max(feature_count, 2) if feature_count <= 4 and metric != KL else 4)


@inline
def _load_column(tile: Pointer, row: int, feature: int) -> Vector:
    first = simd.advance(tile, 4 * row + feature)
    return simd.join_halves(gather_four(first, (0, 4, 8, 12)), gather_four(first, (16, 20, 24, 28)))


@inline
def _square_difference(column: Vector, coordinate: float) -> Vector:
    difference = column - simd.splat(coordinate, 8)
    return difference * difference


@subroutine
def _assign_narrow_rows(
    tile: Pointer, count: int, feature_count: int, centers: ExactCenters, labels: Pointer, costs: Pointer
) -> None:
    """Assign rows of at most four features, one row per lane. The sums have the order of ``compute_four_costs``."""
    for row in range(0, count, 8):
        a, b, c, d = (
            _load_column(tile, row, 0),
            _load_column(tile, row, 1),
            _load_column(tile, row, 2),
            _load_column(tile, row, 3),
        )
        best_costs, best_labels = simd.splat(math.inf, 8), simd.splat(0, 8)
        for label in range(len(centers.values) - 1):
            center = simd.advance(simd.get_pointer(centers.values), 4 * label)
            squares = _square_difference(a, center[0]) + _square_difference(b, center[1])
            if feature_count == 3:
                squares += _square_difference(c, center[2])
            elif feature_count == 4:
                squares += _square_difference(c, center[2]) + _square_difference(d, center[3])
            best_labels = simd.select_less(squares, best_costs, simd.splat(label, 8), best_labels)
            best_costs = simd.select_less(squares, best_costs, squares, best_costs)
        simd.store(costs, row, best_costs)
        simd.store(labels, row, simd.convert(best_labels, np.int32))


@subroutine
def _assign_wide_rows(
    tile: Pointer,
    row_terms: Pointer,
    count: int,
    centers: ExactCenters,
    child_count: int,
    labels: Pointer,
    costs: Pointer,
) -> None:
    for row in range(0, count, 4):
        a, b, c, d = (
            labels[row] * child_count,
            labels[row + 1] * child_count,
            labels[row + 2] * child_count,
            labels[row + 3] * child_count,
        )
        best_labels = first_labels = simd.build_vector(a, b, c, d)
        best_costs, quad = simd.splat(math.inf, 4), (row, row + 1, row + 2, row + 3)
        for child in range(child_count):
            child_costs = compute_four_costs(
                tile, row_terms, quad, centers, (a + child, b + child, c + child, d + child)
            )
            best_labels = simd.select_less(child_costs, best_costs, first_labels + simd.splat(child, 4), best_labels)
            best_costs = simd.select_less(child_costs, best_costs, child_costs, best_costs)
        simd.store(costs, row, best_costs)
        simd.store(labels, row, simd.convert(best_labels, np.int32))


@kernel
def assign_children(
    rows: DenseRows,
    weights: np.ndarray,
    centers: ExactCenters,
    child_count: int,
    labels: np.ndarray,
    costs: np.ndarray,
    totals: np.ndarray,
) -> int:
    """Replace each label p by the nearest of the centers ``p * child_count`` to ``(p + 1) * child_count - 1``."""
    width = centers.values.shape[1]
    tile_rows = choose_tile_rows(rows.row_count, width, 1)
    buffer, label_buffer = np.zeros(tile_rows * (width + 2)), np.zeros(tile_rows, np.int32)
    values, tile_labels, invalid_count = simd.get_pointer(buffer), simd.get_pointer(label_buffer), 0
    row_terms, tile_costs = simd.advance(values, tile_rows * width), simd.advance(values, tile_rows * (width + 1))
    is_narrow = width == 4 and centers.metric != KL and child_count == len(centers.values) - 1
    for start in range(0, rows.row_count, tile_rows):
        count, row_labels = min(tile_rows, rows.row_count - start), simd.advance(simd.get_pointer(labels), start)
        load_tile(rows, start, count, centers.metric, centers.scale, values)
        if centers.metric == KL:
            compute_row_terms(values, count, width, row_terms)
        if is_narrow:
            _assign_narrow_rows(values, count, rows.feature_count, centers, tile_labels, tile_costs)
        else:
            for row in range(tile_rows):
                tile_labels[row] = max(row_labels[row], 0) if row < count else 0
            _assign_wide_rows(values, row_terms, count, centers, child_count, tile_labels, tile_costs)
        invalid_count += finish_tile(
            rows, values, start, count, tile_costs, centers, weights, tile_labels, costs, totals
        )
        for row in range(count):
            row_labels[row] = tile_labels[row]
    simd.keep_alive(buffer, label_buffer)
    return invalid_count
