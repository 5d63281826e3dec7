"""Exact float64 costs of every dense row to every center."""

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel
from daskmeans.kernels.costs import ExactCenters, compute_row_terms
from daskmeans.kernels.simd import Pointer, Vector
from daskmeans.kernels.tiles import COSINE, KL, DenseRows, choose_tile_rows, load_tile

PANEL_SIZE = 8


def pack_panels(centers: ExactCenters) -> np.ndarray:
    """Return the centers, or their logarithms for KL, with the axes (panel, feature, center)."""
    values = (centers.logarithms if centers.metric == KL else centers.values)[:-1]
    padded = np.zeros((-(-len(values) // PANEL_SIZE) * PANEL_SIZE, values.shape[1]))
    padded[: len(values)] = values
    return np.ascontiguousarray(padded.reshape(-1, PANEL_SIZE, values.shape[1]).transpose(0, 2, 1))


@inline
def _add_term(value: float, centers: Vector, total: Vector, is_dot: bool) -> Vector:
    values = simd.splat(value, PANEL_SIZE)
    if is_dot:
        return simd.fused_multiply_add(values, centers, total)
    return simd.fused_multiply_add(values - centers, values - centers, total)


@inline
def score_rows(values: Pointer, width: int, feature_count: int, panel: Pointer, is_dot: bool) -> tuple:
    a = b = c = d = simd.splat(0.0, PANEL_SIZE)
    for feature in range(feature_count):
        centers = simd.load(panel, feature * PANEL_SIZE, PANEL_SIZE)
        a = _add_term(values[feature], centers, a, is_dot)
        b = _add_term(values[width + feature], centers, b, is_dot)
        c = _add_term(values[2 * width + feature], centers, c, is_dot)
        d = _add_term(values[3 * width + feature], centers, d, is_dot)
    return a, b, c, d


@kernel
def compute_all_costs(
    rows: DenseRows, centers: ExactCenters, panels: np.ndarray, takes_root: bool, address: int, item_size: int
) -> None:
    """Write the costs, or their square roots, to the C-order float32 or float64 matrix at `address`.

    The differences are formed before they are squared, so no result suffers from cancellation.
    """
    n_clusters, width = len(centers.values) - 1, centers.values.shape[1]
    tile_rows = choose_tile_rows(rows.row_count, width, min(n_clusters, 64))
    buffer = np.zeros(tile_rows * (width + 1))
    values = simd.get_pointer(buffer)
    row_terms, zeros = simd.advance(values, tile_rows * width), simd.splat(0.0, PANEL_SIZE)
    factor = simd.splat(0.5 if centers.metric == COSINE else 1.0, PANEL_SIZE)
    singles, doubles = simd.cast_pointer(address, np.float32), simd.cast_pointer(address, np.float64)
    for start in range(0, rows.row_count, tile_rows):
        count = min(tile_rows, rows.row_count - start)
        load_tile(rows, start, count, centers.metric, centers.scale, values)
        if centers.metric == KL:
            compute_row_terms(values, count, width, row_terms)
        for first in range(0, n_clusters, PANEL_SIZE):
            panel, lane_count = simd.advance(simd.get_pointer(panels), first * width), n_clusters - first
            for row in range(0, count, 4):
                if centers.metric == KL:
                    scores = score_rows(simd.advance(values, row * width), width, rows.feature_count, panel, True)
                else:
                    scores = score_rows(simd.advance(values, row * width), width, rows.feature_count, panel, False)
                for index in range(min(4, count - row)):
                    costs = scores[index] * factor
                    if centers.metric == KL:
                        sums = simd.load_partial(simd.get_pointer(centers.sums), first, PANEL_SIZE, lane_count)
                        costs = simd.splat(row_terms[row + index], PANEL_SIZE) + (sums - costs)
                        costs = simd.select_less(costs, zeros, zeros, costs)
                    if takes_root:
                        costs = simd.sqrt(costs)
                    position = (start + row + index) * n_clusters + first
                    if lane_count < PANEL_SIZE:
                        for lane in range(lane_count):
                            if item_size == 4:
                                singles[position + lane] = simd.get_lane(costs, lane)
                            else:
                                doubles[position + lane] = simd.get_lane(costs, lane)
                    elif item_size == 4:
                        simd.store(singles, position, simd.convert(costs, np.float32))
                    else:
                        simd.store(doubles, position, costs)
    simd.keep_alive(buffer)


@kernel
def select_lowest(costs: np.ndarray, indices: np.ndarray) -> None:
    """Fill each row of `indices` with the columns of the lowest `costs`, in increasing order and with ties by index."""
    for row in range(len(costs)):
        values, selected, size = costs[row], indices[row], indices.shape[1]
        for column in range(len(values)):
            rank = min(column, size)
            while rank and values[column] < values[selected[rank - 1]]:
                rank -= 1
                if rank + 1 < size:
                    selected[rank + 1] = selected[rank]
            if rank < size:
                selected[rank] = column
