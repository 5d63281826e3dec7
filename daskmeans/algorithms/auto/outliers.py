"""Centers for small, distant clusters, which subsets of the rows and two-way splits overlook."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.splitting import list_disjoint_merges, merge_cheapest, propose_merges
from daskmeans.algorithms.greedy import seed_greedily
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads

# Two rows of one cluster are about twice its mean cost apart, so a row of lower cost gains nothing from a neighbor.
_MIN_COST_RATIO = 2
_OUTLIERS_PER_CANDIDATE, _MIN_OUTLIER_COUNT = 16, 256  # Seeding on these costs a small fraction of a pass.
# Candidates per center: few in the first round, which usually finds nothing, and then many.
_FIRST_CANDIDATE_FRACTION, _CANDIDATE_FRACTION = 1 / 8, 1 / 2
_MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT = 4, 512  # The upper limit keeps a round linear in k.
_SEEDING_TRIAL_COUNT = 2  # Distant rows dominate the draws, so more trials change little.
_MIN_ROUND_GAIN = 5e-4  # of the inertia; another round costs a pass
_MAX_ROUNDS = 16  # bounds the passes; a few rounds usually place all centers


class OutlierClusters(NamedTuple):
    """New centers by falling gain, with the weights that they attract, and the statistics of the existing centers."""

    values: np.ndarray
    weights: np.ndarray
    gains: np.ndarray  # lower bounds on the inertia that each saves
    statistics: Statistics


def propose_outlier_clusters(
    points: MemoryPoints, centers: Centers, seed: int, min_gain: float = 0, fraction: float = _FIRST_CANDIDATE_FRACTION
) -> OutlierClusters:
    """After one pass, fit `fraction` candidates per center to the costliest rows, and return those above `min_gain`."""
    segments = points.list_segments()
    results = list(map_threads(lambda segment: segment.assign(centers, with_costs=True, with_totals=True), segments))
    statistics = reduce(Statistics.merge, (result.statistics for result in results))
    threshold = _MIN_COST_RATIO * statistics.inertia / statistics.weights.sum()
    selections = [np.flatnonzero(result.costs > threshold) for result in results]
    for index, segment in enumerate(segments):
        if len(segment.weights):
            selections[index] = selections[index][segment.weights[selections[index]] > 0]
    costs = np.concatenate([result.costs[each] for result, each in zip(results, selections, strict=True)])
    indices = np.concatenate([segment.get_indices(each) for segment, each in zip(segments, selections, strict=True)])
    del results
    if not len(costs):
        return OutlierClusters(centers.values[:0], costs, costs, statistics)
    count = int(np.clip(fraction * len(centers), _MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT))
    limit = max(_OUTLIERS_PER_CANDIDATE * count, _MIN_OUTLIER_COUNT)
    rank = max(len(costs) - limit, 0)
    kept = np.flatnonzero(costs >= np.partition(costs, rank)[rank])
    kept = kept[np.lexsort((indices[kept], -costs[kept]))[:limit]]
    kept = kept[np.argsort(indices[kept])]
    outliers, costs = points.take(indices[kept]), costs[kept]

    candidates = seed_greedily(outliers, points.metric, min(count, len(costs)), seed, _SEEDING_TRIAL_COUNT, costs)
    rows = MemoryPoints.from_rows(outliers.rows, None, points.metric, len(candidates))
    labels, candidate_costs = rows.assign(candidates)
    weights = outliers.weights * (candidate_costs < costs)
    attracted = MemoryPoints.from_rows(outliers.rows, weights, points.metric, len(candidates)).compute_statistics(
        candidates
    )
    update = attracted.compute_update(candidates)
    gains = np.bincount(labels, weights * costs, len(candidates)) - attracted.costs + update.gains
    best = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > min_gain)]
    return OutlierClusters(update.values[best], attracted.weights[best], gains[best], statistics)


def move_centers_to_outliers(points: MemoryPoints, centers: Centers, seed: int) -> Centers:
    """Give distant rows the centers that merges free, while that is certain to gain. The others move to their means."""
    for round_index in range(_MAX_ROUNDS):
        values, weights, gains, statistics = propose_outlier_clusters(
            points,
            centers,
            derive_seed(seed, "outliers", round_index),
            fraction=_CANDIDATE_FRACTION if round_index else _FIRST_CANDIDATE_FRACTION,
        )
        centers = centers.move_to(statistics.compute_update(centers).values)
        if not len(gains):
            break
        merges = propose_merges(centers, statistics.weights)
        merge_costs = merges.costs[list(list_disjoint_merges(merges, np.zeros(len(centers), bool)))][: len(gains)]
        net_gains = gains[: len(merge_costs)] - merge_costs
        if not (net_gains > 0).any():
            break
        # Repeated merges free more centers than disjoint ones. They merge a new center back if that costs least.
        count = np.count_nonzero(gains > merge_costs[0])
        grown = centers.derive(np.concatenate([centers.values, values[:count]]))
        centers = merge_cheapest(grown, np.concatenate([statistics.weights, weights[:count]]), len(centers))
        if net_gains[net_gains > 0].sum() <= _MIN_ROUND_GAIN * statistics.inertia:
            break
    return centers
