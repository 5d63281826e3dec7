"""Initial centers: k-means||, k-means++, Forgy and random partition."""

from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT, Checkpoint
from daskmeans.algorithms.greedy import seed_greedily
from daskmeans.algorithms.priority import PrioritySample, Request, draw_rows, sample_segment
from daskmeans.algorithms.sampling import collect_rows
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction
from daskmeans.points.segment import Segment
from daskmeans.rows import pack_row_set, unpack_row_set

ROUND_COUNT = 5  # Bahmani et al. find no gain beyond five rounds.
_MAX_CANDIDATE_BYTES = 128 * 2**20  # as float64, which every worker holds


class _Round(NamedTuple):
    """The weight that each candidate attracts, and the next candidates."""

    weights: np.ndarray
    sample: PrioritySample

    def merge(self, other: _Round) -> _Round:
        return _Round(self.weights + other.weights, self.sample.merge(other.sample))


def _run_round(segment: Segment, argument: tuple[Centers, Request]) -> _Round:
    candidates, request = argument
    labels, costs, _ = segment.assign(candidates, with_costs=True)
    weights = np.bincount(labels + 1, segment.weights if len(segment.weights) else None, len(candidates) + 1)[1:]
    return _Round(weights.astype(np.float64), sample_segment(segment, labels, costs, request))


def seed_scalably(
    points: Points, n_clusters: int, seed: int, checkpoint: Checkpoint = NO_CHECKPOINT, oversampling: float = 2
) -> Centers:
    """k-means|| (Bahmani et al. 2012): draw candidates in rounds, weight them, and reduce them by k-means++.

    Each round draws ``oversampling * n_clusters`` rows in proportion to their cost, fewer where the candidates
    would be too large. Rounds continue until `n_clusters` candidates are distinct, or until a round adds none.
    """
    affordable = _MAX_CANDIDATE_BYTES / (8 * points.feature_count * ROUND_COUNT)
    round_size = int(max(min(oversampling * n_clusters, affordable), min(oversampling, 0.3) * n_clusters, 2))
    if state := checkpoint.restore():
        candidates, round_index = unpack_row_set(state), int(state["round_index"])
    else:
        candidates, round_index = draw_rows(points, 1, derive_seed(seed, "first")), 0
    distinct_count = int(state.get("distinct_count", 0)) if state else 0
    while True:
        checkpoint.save(round_index=round_index, distinct_count=distinct_count, **pack_row_set(candidates))
        thresholds = np.array([0.0, np.inf])
        request = Request(derive_seed(seed, round_index), np.zeros(len(candidates.indices)), thresholds, round_size)
        argument = points.build_centers(candidates.rows), request
        weights, sample = points.map_reduce(Reduction("seeding", _run_round, _Round.merge, argument))
        candidates = candidates._replace(weights=weights).select(weights > 0)
        # Under the cosine and KL metrics, a copy of a candidate can have a positive cost, and is then drawn again.
        has_stalled, distinct_count = len(candidates.indices) <= distinct_count, len(candidates.indices)
        if not len(sample) or (round_index >= ROUND_COUNT and (distinct_count >= n_clusters or has_stalled)):
            return seed_greedily(candidates, points.metric, n_clusters, seed)
        candidates, round_index = candidates.merge(sample.shrink(round_size).get_rows()), round_index + 1


def _sum_partition(segment: Segment, argument: tuple[Centers, int]) -> Statistics:
    anchors, seed = argument
    labels = (draw_uniforms(seed, segment.get_indices()) * len(anchors)).astype(np.int32)
    return segment.accumulate(labels, anchors, with_totals=True).statistics


def seed_by_partition(points: Points, n_clusters: int, seed: int) -> Centers:
    """Return the means of a random partition. A part without rows takes the overall mean."""
    anchors = points.build_unit_centers(n_clusters)
    statistics = points.map_reduce(Reduction("seeding", _sum_partition, Statistics.merge, (anchors, seed)))
    if not statistics.weights.any():
        raise ValueError(NO_ROWS_MESSAGE)
    means = statistics.compute_update(anchors).means
    means[statistics.weights == 0] = np.average(means, axis=0, weights=statistics.weights)
    return Centers(points.metric.project(means), points.metric)


def choose_initial_centers(
    points: Points, init: str | np.ndarray, n_clusters: int, seed: int, checkpoint: Checkpoint = NO_CHECKPOINT
) -> Centers:
    if isinstance(init, np.ndarray):
        return points.build_centers(init)
    if init == "k-means||":
        return seed_scalably(points, n_clusters, seed, checkpoint)
    if init == "k-means++":
        candidates = collect_rows(points, n_clusters, max(256 * n_clusters, 2**16), seed)
        return seed_greedily(candidates, points.metric, n_clusters, seed)
    if init == "random-partition":
        return seed_by_partition(points, n_clusters, seed)
    rows = draw_rows(points, n_clusters, seed)
    return points.build_centers(rows.rows[np.resize(np.arange(len(rows.indices)), n_clusters)])
