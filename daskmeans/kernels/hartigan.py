"""The sequential row transfers of Hartigan's method."""

import math

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel
from daskmeans.kernels.pairwise import PANEL_SIZE, score_rows
from daskmeans.kernels.simd import Pointer
from daskmeans.kernels.tiles import EUCLIDEAN, DenseRows, choose_tile_rows, load_tile

# A move must gain this fraction of the row's cost, so that rounding cannot make rows cycle.
_MIN_RELATIVE_GAIN = 1e-11


@inline
def _add_row(values: Pointer, weight: float, panels: np.ndarray, cluster_weights: np.ndarray, cluster: int) -> None:
    cluster_weights[cluster] += weight
    fraction, panel, lane = weight / cluster_weights[cluster], cluster // PANEL_SIZE, cluster % PANEL_SIZE
    for feature in range(panels.shape[1]):
        panels[panel, feature, lane] += fraction * (values[feature] - panels[panel, feature, lane])


@kernel
def transfer_rows(
    rows: DenseRows,
    weights: np.ndarray,
    scale: np.ndarray,
    labels: np.ndarray,
    panels: np.ndarray,
    cluster_weights: np.ndarray,
    change_steps: np.ndarray,
    first_step: int,
    sweep_steps: int,
) -> int:
    """Move each row in turn to the cluster where it lowers the inertia most, and return the count of moves.

    Updates `labels`, the cluster means in `panels`, the padded `cluster_weights`, and `change_steps`: the step at
    which each panel last changed. Row i is step ``first_step + i``. A panel that has not changed in the last
    `sweep_steps` is skipped for rows whose own has not either (the live set of Hartigan and Wong 1979).
    """
    panel_count, width, _ = panels.shape
    tile_rows = choose_tile_rows(rows.row_count, width, 1)
    tile, distances = np.zeros((tile_rows + 4) * width), np.empty((4, panel_count * PANEL_SIZE))
    move_count, infinity = 0, simd.splat(math.inf, PANEL_SIZE)
    for start in range(0, rows.row_count, tile_rows):
        count, row = min(tile_rows, rows.row_count - start), 0
        load_tile(rows, start, count, EUCLIDEAN, scale, simd.get_pointer(tile))
        while row < count:
            # Four rows are scored together; a move discards the scores of those after it.
            values, quad_size = simd.advance(simd.get_pointer(tile), row * width), min(4, count - row)
            last_visit, is_own_live = first_step + start + row - sweep_steps, False
            for index in range(quad_size):
                is_own_live |= change_steps[max(labels[start + row + index], 0) // PANEL_SIZE] >= last_visit
            for panel in range(panel_count):
                is_scored = is_own_live or change_steps[panel] >= last_visit
                for index in range(quad_size):
                    is_scored |= labels[start + row + index] // PANEL_SIZE == panel
                scores = infinity, infinity, infinity, infinity
                if is_scored:
                    centers = simd.advance(simd.get_pointer(panels), panel * width * PANEL_SIZE)
                    scores = score_rows(values, width, rows.feature_count, centers, False)
                for index in range(4):
                    simd.store(simd.get_pointer(distances), (index * panel_count + panel) * PANEL_SIZE, scores[index])
            for index in range(quad_size):
                label, weight = labels[start + row], weights[start + row] if len(weights) else 1.0
                row += 1
                if label < 0 or not 0 < weight < cluster_weights[label] * (1 - 1e-9):
                    continue
                best = label
                limit = distances[index, label] * cluster_weights[label] / (cluster_weights[label] - weight)
                limit *= 1 - _MIN_RELATIVE_GAIN
                distances[index, label] = math.inf
                for first in range(0, len(cluster_weights), PANEL_SIZE):
                    totals = simd.load(simd.get_pointer(cluster_weights), first, PANEL_SIZE)
                    costs = simd.load(simd.get_pointer(distances), index * len(cluster_weights) + first, PANEL_SIZE)
                    limits = (totals + simd.splat(weight, PANEL_SIZE)) * simd.splat(limit, PANEL_SIZE)
                    if simd.is_any_less(costs * totals, limits):
                        for cluster in range(first, first + PANEL_SIZE):
                            cost = (
                                distances[index, cluster]
                                * cluster_weights[cluster]
                                / (cluster_weights[cluster] + weight)
                            )
                            best, limit = (cluster, cost) if cost < limit else (best, limit)
                if best != label:
                    _add_row(simd.advance(values, index * width), -weight, panels, cluster_weights, label)
                    _add_row(simd.advance(values, index * width), weight, panels, cluster_weights, best)
                    change_steps[label // PANEL_SIZE] = change_steps[best // PANEL_SIZE] = first_step + start + row
                    labels[start + row - 1] = best
                    move_count += 1
                    break
    simd.keep_alive(tile)
    return move_count
