"""The weighted sample that stands in for the data during a search."""

import math

import numpy as np

from daskmeans.algorithms.greedy import seed_greedily
from daskmeans.algorithms.priority import PrioritySample, Request, draw_priority_sample, draw_rows
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import NO_ROWS_MESSAGE, Points
from daskmeans.points.local import MemoryPoints, assign_rows
from daskmeans.rows import RowSet, RowShape

# The hard limit: typical samples take half as much, because a row usually qualifies through both scores.
_MAX_SAMPLE_BYTES = 768 * 2**20
_SAMPLE_ROW_OVERHEAD = 48  # bytes: index, weights and scores
ROWS_PER_SCORE = 0.75  # of the sample's rows
_LIMIT_MARGIN = 1.2  # The pilot's thresholds usually keep the sample below its limit, which then costs nothing.

_PILOT_RANGE_COUNT, _PILOT_RANGE_ROWS = 8, 512
_MAX_PILOT_CENTERS = 32  # Scoring this many costs about as much as loading a row.


def count_affordable_rows(shape: RowShape, n_clusters: int) -> int:
    row_bytes = (shape.row_bytes + _SAMPLE_ROW_OVERHEAD) * 2 * ROWS_PER_SCORE * _LIMIT_MARGIN
    return max(int(_MAX_SAMPLE_BYTES / row_bytes), 2 * n_clusters)


def take_valid_rows(points: Points, indices: np.ndarray) -> RowSet:
    """Return the rows at `indices` that are not omitted and have a positive weight."""
    rows = points.take(indices)
    return rows if rows.weights.all() else rows.select(rows.weights > 0)


def read_pilot_rows(points: Points, seed: int) -> RowSet:
    """Return rows from a few evenly spaced ranges, so that few blocks are read."""
    starts = (2 * np.arange(_PILOT_RANGE_COUNT) + 1) * (points.row_count // (2 * _PILOT_RANGE_COUNT))
    indices = (starts[:, None] + np.arange(min(_PILOT_RANGE_ROWS, max(points.row_count // 128, 1)))).ravel()
    indices = indices if starts[0] else np.arange(points.row_count)
    pilot = take_valid_rows(points, indices)
    if len(pilot.indices):
        return pilot._replace(weights=pilot.weights * (points.row_count / len(indices)))
    return draw_rows(points, len(indices), seed)


def _estimate_threshold(scores: np.ndarray, fraction: float) -> float:
    """Return the priority threshold that `fraction` of rows with such `scores` exceed."""
    scores = np.sort(scores)[::-1]
    # With the i largest scores certain to be drawn, the others share the remaining draws.
    draws = fraction * len(scores) - np.arange(len(scores))
    return float((scores[::-1].cumsum()[::-1][draws > 0] / draws[draws > 0]).min()) if fraction < 1 else 0.0


def draw_sample(
    points: Points, n_clusters: int, row_count: int, seed: int, centers: Centers | None = None
) -> PrioritySample:
    """Draw about `row_count` rows, favoring those far from `centers` or, by default, from a pilot's centers."""
    pilot = read_pilot_rows(points, derive_seed(seed, "pilot"))
    if centers is None:
        centers = seed_greedily(pilot, points.metric, min(n_clusters, _MAX_PILOT_CENTERS), seed, trial_count=2)
    labels, costs = assign_rows(pilot.rows, centers)
    cluster_weights = np.bincount(labels, pilot.weights, len(centers))
    # Half of the coverage is uniform; the other half is the same for every cluster.
    coverage = 1 + cluster_weights.mean() / np.maximum(cluster_weights, np.median(pilot.weights))
    # The pilot's thresholds let blocks emit only a little more than the sample needs.
    expected_count = ROWS_PER_SCORE * min(row_count, count_affordable_rows(points.shape, n_clusters))
    limit, fraction = math.ceil(_LIMIT_MARGIN * expected_count), expected_count / points.row_count
    scores = pilot.weights * (len(pilot.indices) / points.row_count)
    thresholds = np.array([_estimate_threshold(scores * each, fraction) for each in (costs, coverage[labels])])
    request = Request(derive_seed(seed, "sample"), coverage, thresholds, limit)
    sample = draw_priority_sample(points, centers, request)
    if len(sample) < limit / 8 and thresholds.any():  # The pilot's weights or costs were far above the others.
        sample = draw_priority_sample(points, centers, request._replace(thresholds=np.zeros(2)))
    if not len(sample):
        raise ValueError(NO_ROWS_MESSAGE)
    return sample


def collect_rows(points: Points, n_clusters: int, row_count: int, seed: int) -> RowSet:
    """Return the valid rows if there are at most `row_count`, and otherwise a weighted sample."""
    if points.row_count > min(row_count, count_affordable_rows(points.shape, n_clusters)):
        return draw_sample(points, n_clusters, row_count, seed).get_rows()
    if isinstance(points, MemoryPoints) and len(points.blocks) == 1:  # A view will do if every row is valid.
        whole, statistics = points.blocks[0].whole, points.compute_statistics(points.build_unit_centers(1), "validate")
        if not statistics.omitted_count and whole.weights.all():
            return RowSet(
                np.arange(len(whole)), whole.rows, whole.weights if len(whole.weights) else np.ones(len(whole))
            )
        points.log.rows_read -= points.row_count
    rows = take_valid_rows(points, np.arange(points.row_count))
    if not len(rows.indices):
        raise ValueError(NO_ROWS_MESSAGE)
    return rows
