"""Annealed single-row moves among a few candidate centers, and Ward's agglomeration, in float32.

Rows and means are C-order float32 matrices whose width is a multiple of ``WIDTH_MULTIPLE``. Every sum has a fixed
order, so all CPUs give the same bits.
"""

import math

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel
from daskmeans.kernels.costs import gather_four, get_quad
from daskmeans.kernels.random import draw_uniform
from daskmeans.kernels.simd import Pointer, Vector
from daskmeans.kernels.tiles import DenseRows, Quad, choose_tile_rows, get_four_rows, load_tile, round_up

WIDTH_MULTIPLE = 8
CANDIDATE_COUNT = 4  # Scoring four centers shares each load of the row.

# A row whose best alternative costs this fraction more than any temperature allows is not visited again. Its means
# rarely move that far within one call.
_SETTLED_MARGIN = 0.2
_MAX_VALUE = 1e15  # Larger values are clipped, so that no squared distance overflows.


@kernel
def convert_rows(
    rows: DenseRows, metric: int, scale: np.ndarray, origin: np.ndarray, unit: float, output: np.ndarray
) -> None:
    """Write the valid `rows` in the metric's space, less `origin` and times `unit`. `origin` is padded like a tile."""
    width = round_up(rows.feature_count, 4)
    tile_rows = choose_tile_rows(rows.row_count, width, 1)
    buffer = np.empty(tile_rows * width)
    tile, upper, lower = simd.get_pointer(buffer), simd.splat(_MAX_VALUE, 4), simd.splat(-_MAX_VALUE, 4)
    for start in range(0, rows.row_count, tile_rows):
        count = min(tile_rows, rows.row_count - start)
        load_tile(rows, start, count, metric, scale, tile)
        for row in range(count):
            target = simd.advance(simd.get_pointer(output), (start + row) * output.shape[1])
            simd.store(target, output.shape[1] - 4, simd.splat(np.float32(0), 4))
            for feature in range(0, width, 4):
                values = simd.load(tile, row * width + feature, 4) - simd.load(simd.get_pointer(origin), feature, 4)
                values = values * simd.splat(unit, 4)
                values = simd.select_less(values, lower, lower, simd.select_less(values, upper, values, upper))
                simd.store(target, feature, simd.convert(values, np.float32))
    simd.keep_alive(buffer)


@kernel
def update_means(
    rows: np.ndarray, weights: np.ndarray, labels: np.ndarray, means: np.ndarray, cluster_weights: np.ndarray
) -> None:
    """Set `means` and `cluster_weights` from float64 sums. A cluster without rows keeps its mean."""
    sums = np.zeros(means.shape)
    cluster_weights[:] = 0.0
    for row in range(len(rows)):
        values, total, weight = rows[row], sums[labels[row]], weights[row]
        cluster_weights[labels[row]] += weight
        for feature in range(len(values)):
            total[feature] += weight * values[feature]
    for cluster in range(len(means)):
        for feature in range(means.shape[1] if cluster_weights[cluster] > 0 else 0):
            means[cluster, feature] = sums[cluster, feature] / cluster_weights[cluster]


@inline
def _add_square(row: Vector, mean: Pointer, feature: int, total: Vector) -> Vector:
    difference = row - simd.load(mean, feature, 8)
    return simd.fused_multiply_add(difference, difference, total)


@inline
def _compute_four_squares(row: Pointer, means: Quad, width: int) -> Vector:
    """Return four squared distances. Two sums each hide the latency of the additions."""
    a = b = c = d = e = f = g = h = simd.splat(np.float32(0), 8)
    for feature in range(0, width - 8, 16):
        first, second = simd.load(row, feature, 8), simd.load(row, feature + 8, 8)
        a, e = _add_square(first, means[0], feature, a), _add_square(second, means[0], feature + 8, e)
        b, f = _add_square(first, means[1], feature, b), _add_square(second, means[1], feature + 8, f)
        c, g = _add_square(first, means[2], feature, c), _add_square(second, means[2], feature + 8, g)
        d, h = _add_square(first, means[3], feature, d), _add_square(second, means[3], feature + 8, h)
    if width % 16:
        last = simd.load(row, width - 8, 8)
        a, b = _add_square(last, means[0], width - 8, a), _add_square(last, means[1], width - 8, b)
        c, d = _add_square(last, means[2], width - 8, c), _add_square(last, means[3], width - 8, d)
    return simd.sum_four(simd.add_halves(a + e), simd.add_halves(b + f), simd.add_halves(c + g), simd.add_halves(d + h))


@inline
def _add_row(row: Pointer, weight: float, means: np.ndarray, cluster_weights: np.ndarray, cluster: int) -> None:
    cluster_weights[cluster] += weight
    mean = simd.advance(simd.get_pointer(means), cluster * means.shape[1])
    fraction = simd.splat(np.float32(weight / cluster_weights[cluster]), 8)
    for feature in range(0, means.shape[1], 8):
        values = simd.load(mean, feature, 8)
        simd.store(mean, feature, simd.fused_multiply_add(simd.load(row, feature, 8) - values, fraction, values))


@kernel
def anneal_rows(
    rows: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    candidates: np.ndarray,
    labels: np.ndarray,
    means: np.ndarray,
    cluster_weights: np.ndarray,
    temperatures: np.ndarray,
    seed: int,
) -> None:
    """Sweep over the rows in `order` once per temperature, which must not rise, and move each by Hartigan's rule.

    A row may move to its best other candidate even if that costs more, by a random fraction of up to the temperature.
    Each row of `candidates` includes the row's label. Updates `labels`, `means` and `cluster_weights`, and overwrites
    `order`.
    """
    width, active_count = rows.shape[1], len(order)
    for sweep, temperature in enumerate(temperatures):
        count, active_count = active_count, 0
        for position in range(count):
            row, upcoming = order[position], order[min(position + 2, count - 1)]
            simd.prefetch(np.int64(candidates.ctypes.data) + 4 * CANDIDATE_COUNT * upcoming)
            for offset in range(0, 4 * width, 64):
                simd.prevent_unrolling(offset)
                simd.prefetch(np.int64(rows.ctypes.data) + 4 * width * upcoming + offset)
            values, label, weight = simd.advance(simd.get_pointer(rows), row * width), labels[row], weights[row]
            quad = get_quad(simd.get_pointer(candidates), row * CANDIDATE_COUNT)
            squares = _compute_four_squares(values, get_four_rows(simd.get_pointer(means), quad, width), width)
            totals = gather_four(simd.get_pointer(cluster_weights), quad)
            costs = simd.convert(squares, np.float64) * totals / (totals + simd.splat(weight, 4))
            best, best_cost, own_square = label, math.inf, 0.0
            for lane in range(CANDIDATE_COUNT):
                cluster, cost = candidates[row, lane], simd.get_lane(costs, lane)
                own_square = simd.get_lane(squares, lane) if cluster == label else own_square
                is_better = (cluster != label) & (cost < best_cost)
                best, best_cost = cluster if is_better else best, cost if is_better else best_cost
            # Without a row that holds nearly all of its cluster's weight, the mean would be a rounding error.
            remainder = cluster_weights[label] - weight
            own_cost = own_square * cluster_weights[label] / remainder if remainder > 1e-3 * weight else 0.0
            if best_cost < own_cost * (1 + temperature * draw_uniform(seed, sweep * len(rows) + row)):
                _add_row(values, -weight, means, cluster_weights, label)
                _add_row(values, weight, means, cluster_weights, best)
                labels[row] = best
            order[active_count] = row
            active_count += sweep == 0 or best_cost < own_cost * (1 + temperature + _SETTLED_MARGIN)


@inline
def _measure_merges(means: np.ndarray, weights: np.ndarray, costs: np.ndarray) -> None:
    """Fill `costs` with the inertia that merging each pair adds."""
    count, width, matrix = len(means), means.shape[1], simd.get_pointer(means)
    for start in range(0, count, 32):  # This many means stay in the cache, and so do the columns that they fill.
        for first in range(0, min(start + 32, count), 4):
            quad = first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
            for row in range(max(start, first), min(start + 32, count)):
                squares = _compute_four_squares(
                    simd.advance(matrix, row * width), get_four_rows(matrix, quad, width), width
                )
                for lane in range(min(4, row + 1 - first)):
                    other = first + lane
                    factor = weights[row] * weights[other] / (weights[row] + weights[other])
                    costs[row, other] = costs[other, row] = factor * simd.get_lane(squares, lane)
    for row in range(count):
        costs[row, row] = math.inf


@inline
def _find_lowest(values: Pointer, blocked: Pointer, size: int) -> int:
    """Return the first index of the lowest sum of `values`, which are not negative, and `blocked`."""
    lowest, indices = simd.splat(np.float32(math.inf), 8), simd.splat(np.int32(0), 8)
    for first in range(0, size, 8):
        sums = simd.load(values, first, 8) + simd.load(blocked, first, 8)
        indices = simd.select_less(sums, lowest, simd.splat(np.int32(first), 8), indices)
        lowest = simd.select_less(sums, lowest, sums, lowest)
    best = 0
    for lane in range(1, 8):
        best = lane if simd.get_lane(lowest, lane) < simd.get_lane(lowest, best) else best
    return simd.get_lane(indices, best) + best


@kernel
def agglomerate_clusters(means: np.ndarray, cluster_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Ward's merges of clusters of positive weight: the pairs (removed, kept), and the inertia that each adds.

    A merge costs at least as much as those that formed its clusters, which precede it. This is the nearest-neighbor
    chain, with the update of Lance and Williams; its time and memory are quadratic in the number of clusters.
    """
    count, size = len(means), round_up(len(means), 8)
    weights, costs = np.ones(size), np.zeros((count, size), np.float32)
    weights[:count] = cluster_weights
    _measure_merges(means, weights, costs)
    blocked, heights = np.zeros(size, np.float32), np.zeros(count)
    blocked[count:] = math.inf
    pairs, merge_costs = np.empty((count - 1, 2), np.int64), np.empty(count - 1)
    chain, length = np.zeros(count + 1, np.int64), 1  # Cluster 0 is never removed, so it starts every chain.
    for merge in range(count - 1):
        while True:
            top = chain[length - 1]
            nearest = _find_lowest(simd.advance(simd.get_pointer(costs), top * size), simd.get_pointer(blocked), size)
            if length > 1 and costs[top, chain[length - 2]] <= costs[top, nearest]:
                break
            chain[length], length = nearest, length + 1
        removed, kept = max(top, chain[length - 2]), min(top, chain[length - 2])
        cost, length = np.float64(costs[removed, kept]), max(length - 2, 1)
        heights[kept] = merge_costs[merge] = max(cost, heights[kept], heights[removed])
        pairs[merge, 0], pairs[merge, 1], blocked[removed] = removed, kept, math.inf
        kept_costs, removed_costs, kept_weight, removed_weight = (
            costs[kept],
            costs[removed],
            weights[kept],
            weights[removed],
        )
        for other in range(count):
            total = (kept_weight + weights[other]) * kept_costs[other] - weights[other] * cost
            total += (removed_weight + weights[other]) * removed_costs[other]
            # Rounding must not bring the union nearer than both parts, or a chain could cycle.
            floor = min(kept_costs[other], removed_costs[other])
            kept_costs[other] = max(total / (kept_weight + removed_weight + weights[other]), floor)
        weights[kept] += removed_weight
        for other in range(count):
            if not blocked[other]:
                costs[other, kept] = kept_costs[other]
    return pairs, merge_costs
