"""The weighted samples that stand in for the data during a search: uniform ones, and priority samples."""

import math
import operator

import numpy as np

from daskmeans.algorithms.greedy import seed_greedily
from daskmeans.algorithms.priority import PrioritySample, Request, draw_priority_sample, draw_rows
from daskmeans.algorithms.seeds import create_generator, derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction
from daskmeans.points.blocks import BlockPlan
from daskmeans.points.local import MemoryPoints, assign_rows, choose_stratified_rows
from daskmeans.points.segment import Segment
from daskmeans.rows import RowSet, RowShape, drain_row_sets

# The hard limit: typical samples take half as much, because a row usually qualifies through both scores.
_MAX_SAMPLE_BYTES = 768 * 2**20
_SAMPLE_ROW_OVERHEAD = 48  # bytes: index, weights and scores
ROWS_PER_SCORE = 0.75  # of the sample's rows
_LIMIT_MARGIN = 1.2  # The pilot's thresholds usually keep the sample below its limit, which then costs nothing.

_MIN_AFFORDABLE_ROWS_PER_CENTER = 2  # Every center needs a row, and a sample may fall short of its expected size.
_MIN_SAMPLE_FRACTION = 1 / 8  # of the limit; a smaller sample shows that the pilot's scores were far above the others

_PILOT_RANGE_COUNT, _PILOT_RANGE_ROWS = 8, 512  # few reads, and enough rows to find thresholds within a few percent
_MAX_PILOT_FRACTION = 1 / 16  # of the rows
_MAX_PILOT_CENTERS = 32  # Scoring this many costs about as much as loading a row.
_PILOT_TRIAL_COUNT = 2  # The pilot's centers only score rows.

# A smaller store has too few blocks to sample, and is read once and kept. Its results do not depend on its chunks.
_MIN_BLOCK_SAMPLING_BYTES = 128 * 2**20
_MAX_READ_FRACTION = 0.1  # of a store's rows, for a uniform sample
_SPREAD_BLOCK_COUNT = 32  # A uniform sample takes this many blocks if it may, so that differences among them show.


def count_affordable_rows(shape: RowShape, n_clusters: int) -> int:
    row_bytes = (shape.row_bytes + _SAMPLE_ROW_OVERHEAD) * 2 * ROWS_PER_SCORE * _LIMIT_MARGIN
    return max(int(_MAX_SAMPLE_BYTES / row_bytes), _MIN_AFFORDABLE_ROWS_PER_CENTER * n_clusters)


def estimate_sample_bytes(shape: RowShape, n_clusters: int, row_count: int) -> float:
    """Return the memory for a sample of `row_count` rows. Its subsets, or its bounds, take as much as its rows."""
    row_count = min(row_count, shape.row_count, count_affordable_rows(shape, n_clusters))
    return 2 * row_count * (shape.row_bytes + _SAMPLE_ROW_OVERHEAD)


def is_sampled_by_blocks(plan: BlockPlan) -> bool:
    """Return whether a uniform sample comes from a few blocks, because one from all rows would cost a read."""
    return not plan.is_in_memory and plan.shape.row_count * plan.shape.row_bytes > _MIN_BLOCK_SAMPLING_BYTES


def count_sampled_blocks(plan: BlockPlan, row_count: int) -> int:
    """Return the number of blocks that a uniform sample of `row_count` rows reads. It is 0 if each is too large."""
    mean_rows = plan.shape.row_count / plan.block_count
    max_count = int(_MAX_READ_FRACTION * plan.shape.row_count / plan.max_block_rows)
    count = min(max(_SPREAD_BLOCK_COUNT, math.ceil(row_count / mean_rows)), max_count)
    stride = max(int(count * mean_rows / row_count), 1)
    return min(count, math.ceil(row_count * stride / mean_rows))


def count_uniform_rows(plan: BlockPlan, row_count: int) -> int:
    """Return how many of `row_count` rows a uniform sample can have."""
    if not is_sampled_by_blocks(plan):
        return row_count
    return min(row_count, count_sampled_blocks(plan, row_count) * plan.shape.row_count // plan.block_count)


def _take_stratified_rows(segment: Segment, argument: tuple[int, int, Centers]) -> list[RowSet]:
    stride, seed, unit_center = argument
    selection = choose_stratified_rows(segment.origin.locate(segment.positions), stride, seed)
    rows = segment.take_validated(selection, unit_center)
    return [rows if rows.weights.all() else rows.select(rows.weights > 0)]


def draw_uniform_sample(points: Points, row_count: int, seed: int) -> RowSet:
    """Draw about ``count_uniform_rows`` rows, and return the valid ones with weights that stand for all rows.

    Of a large store it reads at most a tenth, from evenly spread blocks, but one block at least.
    """
    plan, block_indices, covered_rows = points.plan, None, points.row_count
    if is_sampled_by_blocks(plan):
        count = max(count_sampled_blocks(plan, row_count), 1)
        edges = np.arange(count + 1) * plan.block_count // count
        block_indices = create_generator(seed, "blocks").integers(edges[:-1], edges[1:]).tolist()
        covered_rows = sum(map(plan.count_rows, block_indices))
    stride = max(covered_rows // row_count, 1)
    argument = stride, derive_seed(seed, "rows"), points.build_unit_centers(1)
    reduction = Reduction("sample", _take_stratified_rows, operator.add, argument, is_gathered=True)
    rows = drain_row_sets(points.map_reduce(reduction, block_indices))
    if block_indices is None:  # Only the drawn rows were visited.
        points.log.rows_read -= covered_rows - covered_rows // stride
    return rows._replace(weights=rows.weights * (stride * points.row_count / covered_rows))


def select_pilot_rows(rows: RowSet, seed: int) -> RowSet:
    """Return a pilot from a uniform sample."""
    stride = max(len(rows.indices) // (_PILOT_RANGE_COUNT * _PILOT_RANGE_ROWS), 1)
    pilot = rows.select(choose_stratified_rows(slice(0, len(rows.indices)), stride, derive_seed(seed, "pilot")))
    return pilot._replace(weights=pilot.weights * stride)


def take_valid_rows(points: Points, indices: np.ndarray) -> RowSet:
    """Return the rows at `indices` that are not omitted and have a positive weight."""
    rows = points.take(indices)
    return rows if rows.weights.all() else rows.select(rows.weights > 0)


def read_pilot_rows(points: Points, seed: int) -> RowSet:
    """Return rows from a few evenly spaced ranges, so that few blocks are read."""
    starts = (2 * np.arange(_PILOT_RANGE_COUNT) + 1) * (points.row_count // (2 * _PILOT_RANGE_COUNT))
    length = min(_PILOT_RANGE_ROWS, max(int(_MAX_PILOT_FRACTION * points.row_count / _PILOT_RANGE_COUNT), 1))
    indices = (starts[:, None] + np.arange(length)).ravel()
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


def choose_pilot_centers(pilot: RowSet, metric: Metric, seed: int, max_count: int = _MAX_PILOT_CENTERS) -> Centers:
    return seed_greedily(pilot, metric, min(max_count, _MAX_PILOT_CENTERS), seed, trial_count=_PILOT_TRIAL_COUNT)


def compute_coverage(labels: np.ndarray, weights: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return each cluster's score per unit weight. Half of the total is uniform, and half is equal per cluster."""
    cluster_weights = np.bincount(labels, weights, n_clusters)
    return 1 + cluster_weights.mean() / np.maximum(cluster_weights, np.median(weights))


def plan_request(points: Points, pilot: RowSet, centers: Centers, row_count: int, seed: int) -> Request:
    """Return the request for about `row_count` rows, whose thresholds let blocks emit only a little more than that."""
    labels, costs = assign_rows(pilot.rows, centers)
    coverage, expected_count = compute_coverage(labels, pilot.weights, len(centers)), ROWS_PER_SCORE * row_count
    limit, fraction = math.ceil(_LIMIT_MARGIN * expected_count), expected_count / points.row_count
    scores = pilot.weights * (len(pilot.indices) / points.row_count)
    thresholds = np.array([_estimate_threshold(scores * each, fraction) for each in (costs, coverage[labels])])
    return Request(derive_seed(seed, "sample"), coverage, thresholds, limit)


def complete_sample(points: Points, centers: Centers, request: Request, sample: PrioritySample) -> PrioritySample:
    """Return the `sample` that a pass drew for `request`, or draw another if the thresholds were far too high."""
    if len(sample) < _MIN_SAMPLE_FRACTION * request.limit and request.thresholds.any():
        sample = draw_priority_sample(points, centers, request._replace(thresholds=np.zeros(2)))
    if not len(sample):
        raise ValueError(NO_ROWS_MESSAGE)
    return sample


def draw_sample(
    points: Points,
    n_clusters: int,
    row_count: int,
    seed: int,
    centers: Centers | None = None,
    pilot: RowSet | None = None,
) -> PrioritySample:
    """Draw about `row_count` rows, favoring those far from `centers` or, by default, from a pilot's centers."""
    if pilot is None:
        pilot = read_pilot_rows(points, derive_seed(seed, "pilot"))
    if centers is None:
        centers = choose_pilot_centers(pilot, points.metric, seed, n_clusters)
    request = plan_request(
        points, pilot, centers, min(row_count, count_affordable_rows(points.shape, n_clusters)), seed
    )
    return complete_sample(points, centers, request, draw_priority_sample(points, centers, request))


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
