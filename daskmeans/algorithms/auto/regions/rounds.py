"""The rounds of the search at large k.

A round is one pass. It assigns every row, divides the clusters into regions, and improves each region in a task of
its own, at a cost per row that does not grow with k. The next round cuts elsewhere. Early rounds seed more clusters
than requested and keep Ward's best merges of all regions, which decides how many centers each part of the data gets.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskmeans.algorithms.auto.regions.improvement import Clusters, Step, Task, improve_region
from daskmeans.algorithms.auto.regions.merging import merge_across_regions, merge_within_regions
from daskmeans.algorithms.auto.regions.partition import (
    Layout,
    Thinning,
    divide_clusters,
    route_by_centers,
    route_by_tags,
)
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.lloyd import run_lloyd
from daskmeans.algorithms.priority import draw_rows
from daskmeans.algorithms.sampling import take_valid_rows
from daskmeans.algorithms.seeds import create_generator, derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.points.base import NO_ROWS_MESSAGE, Points
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import RowShape

MAX_REGION_BYTES = 48 * 2**20  # as float32; a task needs about three times as much, which suits 768 MiB workers
_REGION_CLUSTERS = 1400  # More would raise the cost per row, and fewer the share of rows at a region's boundary.
_MIN_CLUSTERS = 2048  # With fewer, a search among all centers is as fast.
_MAX_ROWS_PER_CENTER = 256  # More rows are thinned: beyond this, passes over all rows gain as much.
_MAX_KEPT_ROWS = 2**23  # unless k is larger still; every worker receives 12 bytes for each
_MIN_KEPT_ROWS = 32  # Thinning spares this many rows of each cluster.
_CELLS_PER_REGION, _ROWS_PER_CELL, _CELL_ITERATIONS = 12, 32, 4  # The first regions need only be compact and similar.


class _Round(NamedTuple):
    """Seeds raise the count of clusters to `seeded_ratio` times n_clusters, and merges lower it to `merged_ratio`.

    Unless `assigns_rows` among all centers, rows keep their labels, which costs almost nothing.
    """

    seeded_ratio: float
    merged_ratio: float
    steps: tuple[Step, ...]
    assigns_rows: bool = False


def _cool(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(np.linspace(first, last, count).tolist())


# A temperature is the largest relative loss of a move. Between 0.3 and 0.6 at the start, the result hardly changes.
# More rounds gain about 0.1% each. An assignment among all centers gains most once the temperature has halved.
_FIRST_ROUND = _Round(2, 1.2, (Step(0.35), Step(0.65, _cool(0.2, 0, 4))), assigns_rows=True)
_ROUNDS = (
    _FIRST_ROUND,
    _Round(1.4, 1.05, (Step(1, _cool(0.4, 0.3, 8)),), assigns_rows=True),
    _Round(1.1, 1.04, (Step(1, _cool(0.3, 0.2, 12)),)),
    _Round(1.1, 1, (Step(1, _cool(0.2, 0.15, 12)),), assigns_rows=True),
    _Round(1, 1, (Step(1, _cool(0.2, 0.12, 12)),)),
    _Round(1, 1, (Step(1, _cool(0.12, 0.06, 12)),)),
    _Round(1, 1, (Step(1, (*_cool(0.06, 0, 8), 0, 0)),)),
)
# Where most rows are thinned out, more rounds would fit the sample's noise, and passes over all rows gain more.
_SHORT_ROUNDS = _FIRST_ROUND, _Round(1.4, 1, (Step(0.7, _cool(0.3, 0.15, 8)), Step(0.3, _cool(0.15, 0, 8))), True)
# A cluster that a boundary cuts gets a center on each side, so merges within regions leave this many for all.
_MIN_REGIONAL_RATIO = 1.02
# Annealing lowers the inertia by about 2% a round. A fall below this ratio comes from clusters that had been missed.
_REPEAT_RATIO, _MAX_REPEATS = 0.93, 8


def _count_kept_rows(n_clusters: int) -> int:
    return max(min(_MAX_ROWS_PER_CENTER * n_clusters, _MAX_KEPT_ROWS), _MIN_KEPT_ROWS * n_clusters)


def is_thinned(shape: RowShape, n_clusters: int) -> bool:
    """Return whether the search sees only a small part of the rows, so that updates from all of them must follow."""
    return shape.row_count > 2 * _count_kept_rows(n_clusters)


def count_rounds(shape: RowShape, n_clusters: int) -> int:
    return len(_SHORT_ROUNDS if is_thinned(shape, n_clusters) else _ROUNDS)


def is_region_search_faster(shape: RowShape, n_clusters: int, metric: Metric) -> bool:
    return n_clusters >= _MIN_CLUSTERS and metric.is_geometric and not shape.is_sparse


def _count_region_rows(shape: RowShape, n_clusters: int, row_count: float) -> float:
    """Return the rows of one region, if all regions have `row_count`."""
    row_bytes = max(shape.row_bytes, 4 * shape.feature_count) + 64  # with weights, candidates and costs
    return max(min(MAX_REGION_BYTES / row_bytes, _REGION_CLUSTERS * row_count / n_clusters), 2 * _MIN_KEPT_ROWS)


def _find_cells(points: Points, n_clusters: int, seed: int) -> Clusters:
    """Return coarse clusters of a uniform sample, with estimates for all rows."""
    kept_count = min(points.row_count, _count_kept_rows(n_clusters))
    cell_count = _CELLS_PER_REGION * math.ceil(kept_count / _count_region_rows(points.shape, n_clusters, kept_count))
    generator, size = create_generator(seed, "cells"), min(_ROWS_PER_CELL * cell_count, points.row_count)
    _, rows, weights = take_valid_rows(points, np.sort(generator.choice(points.row_count, size, replace=False)))
    factor = points.row_count / size
    if not len(weights):  # Nearly all rows are omitted.
        (_, rows, weights), factor = draw_rows(points, size, seed), 1.0
    cells = points.build_centers(rows[generator.permutation(len(rows))[: min(cell_count, n_clusters)]])
    clustering = run_lloyd(MemoryPoints.from_rows(rows, weights, points.metric, len(cells)), cells, _CELL_ITERATIONS, 0)
    statistics, inertia = clustering.statistics, points.metric.convert_to_squares(clustering.inertia)
    return Clusters(clustering.centers.values, factor * statistics.weights, factor * statistics.sizes, factor * inertia)


def _run_round(points: Points, clusters: Clusters, n_clusters: int, plan: _Round, seed: int) -> Clusters:
    metric, sizes = points.metric, np.maximum(clusters.sizes, 1)
    centers, row_count = Centers(metric.project(clusters.means), metric), sizes.sum()
    kept = np.minimum(np.maximum(sizes * (_count_kept_rows(n_clusters) / row_count), _MIN_KEPT_ROWS), sizes)
    region_rows = _count_region_rows(points.shape, n_clusters, kept.sum())
    kept = np.minimum(kept, region_rows / 2)
    # A region of many small clusters counts as full, which bounds its matrix of merges.
    loads = np.maximum(kept, region_rows / (2 * _REGION_CLUSTERS))
    generator = create_generator(seed, "regions")
    regions = divide_clusters(centers.get_scaled_values(), loads, math.ceil(loads.sum() / region_rows), generator)
    cluster_regions, local_labels = np.empty((2, len(centers)), np.int32)
    # Half of the seeds follow the rows, and half the inertia.
    seed_count = max(plan.seeded_ratio * n_clusters - len(centers), 0) / 2
    shares = seed_count / row_count, seed_count / max(clusters.inertia, np.finfo(float).tiny * (1 + seed_count))
    tasks = []
    for index, members in enumerate(regions):
        cluster_regions[members], local_labels[members] = index, np.arange(len(members))
        tasks.append(Task(Centers(centers.values[members], metric), plan.steps, *shares, derive_seed(seed, index)))
    mean_cost = clusters.inertia / metric.convert_to_squares(1.0) / row_count
    layout, thinning = (
        Layout(cluster_regions, local_labels),
        Thinning(kept / sizes, mean_cost, derive_seed(seed, "rows")),
    )
    routing: tuple[Any, Any] = route_by_tags, (layout, clusters.indices, clusters.tags)
    if plan.assigns_rows:
        routing = route_by_centers, (layout, centers, thinning)
    results = [each for each in points.map_groups("search", *routing, improve_region, tasks) if len(each.means)]
    if not results:
        raise ValueError(NO_ROWS_MESSAGE)
    clusters = merge_within_regions(results, int(max(plan.merged_ratio, _MIN_REGIONAL_RATIO) * n_clusters))
    return merge_across_regions(clusters, metric, int(plan.merged_ratio * n_clusters))


def _choose_round(rounds: tuple[_Round, ...], estimates: tuple[float, ...]) -> _Round | None:
    """Return the round after those with these `estimates`. The last one with seeds repeats while it gains much."""
    index = 0
    for count, estimate in enumerate(estimates):
        is_repeatable = rounds[index].seeded_ratio > rounds[index].merged_ratio == 1 and count - index < _MAX_REPEATS
        index += not (is_repeatable and estimate < _REPEAT_RATIO * estimates[count - 1])
    return rounds[index] if index < len(rounds) else None


def search_regions(
    points: Points, n_clusters: int, seed: int, checkpoint: Checkpoint
) -> tuple[Centers, tuple[float, ...]]:
    """Return centers near a good minimum, and the estimated inertia after each round, which is also saved."""
    estimates: tuple[float, ...] = ()
    rounds = _SHORT_ROUNDS if is_thinned(points.shape, n_clusters) else _ROUNDS
    if state := checkpoint.restore():
        estimates = tuple(state.pop("estimates").tolist())
        clusters = Clusters(**state)  # type: ignore[arg-type]
    else:
        clusters = _find_cells(points, n_clusters, seed)
    while plan := _choose_round(rounds, estimates):
        clusters = _run_round(points, clusters, n_clusters, plan, derive_seed(seed, "round", len(estimates)))
        estimates += (clusters.inertia / points.metric.convert_to_squares(1.0),)
        checkpoint.save(estimates=estimates, **clusters._asdict())
    # Too few distinct rows leave fewer centers. Lloyd's algorithm relocates the repeated ones if it can.
    return points.build_centers(np.resize(clusters.means, (n_clusters, points.feature_count))), estimates
