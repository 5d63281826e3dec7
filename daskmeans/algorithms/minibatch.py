"""Mini-batch updates with an annealed moving average (after e-means, arXiv 2611.09501).

The noise of small batches frees rows that hold a center near themselves, which in many dimensions leads to minima
that Lloyd's algorithm does not reach.
"""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.local import MemoryPoints

# The fraction of a center's weight that it keeps at each batch: at first a center follows about two batches, and at
# the end it averages twenty.
_FIRST_MEMORY, _LAST_MEMORY = 0.4, 0.95
_MIN_MEMORY_ROWS = 8  # The center of a rare cluster would otherwise jump to a single row, and lose the others.
# Batches that recur are copied once and keep distance bounds, which saves about a third of the time.
_MIN_HELD_EPOCHS, _MAX_HELD_BYTES = 2, 128 * 2**20


def update_online(centers: Centers, weights: np.ndarray, statistics: Statistics) -> tuple[Centers, np.ndarray]:
    """Return the running means of rows of `weights` at `centers` and of the rows in `statistics` (MacQueen 1967)."""
    # Earlier rows have no residual from their mean, so they add only their weight.
    combined = Statistics(statistics.totals.copy(), is_sparse=False)
    if statistics.is_sparse:
        combined.totals[:, : centers.values.shape[1]] -= statistics.weights[:, None] * centers.get_scaled_values()
    combined.weights[:] += weights
    return centers.move_to(combined.compute_update(centers).values), combined.weights.copy()


def _hold_batches(points: MemoryPoints, stride: int, n_clusters: int) -> MemoryPoints:
    """Return a copy of `points` whose blocks are its batches."""
    batches = [points.select_batch(offset, stride, n_clusters) for offset in range(stride)]
    offsets = tuple(accumulate((batch.row_count for batch in batches), initial=0))
    plan = replace(batches[0].plan, offsets=(offsets,), shape=points.shape)
    parts = [batch.blocks[0].whole for batch in batches]
    blocks = [
        plan.build_block(plan.get_region(index), part.rows, part.weights if len(part.weights) else None)
        for index, part in enumerate(parts)
    ]
    return MemoryPoints(plan, points.metric, blocks)


def anneal_centers(
    points: MemoryPoints, centers: Centers, batch_rows: int, batch_count: int
) -> tuple[Centers, MemoryPoints]:
    """Run `batch_count` updates whose memory of earlier batches grows along a cosine.

    Returns the centers, and `points` or a reordered copy whose distance bounds make another pass cheaper.
    """
    stride, weights = max(points.row_count // batch_rows, 1), np.zeros(len(centers))
    centers = centers.derive(centers.values)
    is_held = batch_count >= _MIN_HELD_EPOCHS * stride and points.row_count * points.shape.row_bytes <= _MAX_HELD_BYTES
    if is_held:
        points, centers = _hold_batches(points, stride, len(centers)), centers.enable_bounds()
    centers.get_assigner(points.blocks[0].whole.rows).expect_rows(batch_rows * batch_count)
    for step in range(batch_count):
        if is_held:
            batch = MemoryPoints(points.plan, points.metric, [points.blocks[step % stride]])
        else:
            batch = points.select_batch(step % stride, stride, len(centers))
        statistics = batch.compute_statistics(centers)
        memory = _LAST_MEMORY + (_FIRST_MEMORY - _LAST_MEMORY) * (1 + math.cos(math.pi * step / batch_count)) / 2
        floors = _MIN_MEMORY_ROWS * statistics.weights / np.maximum(statistics.sizes, 1)
        weights = np.maximum(memory * weights if step else statistics.weights, floors)
        centers, weights = update_online(centers, weights, statistics)
    return centers, points
