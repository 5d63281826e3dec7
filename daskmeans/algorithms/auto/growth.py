"""Growth of the centers by splits, with exchanges that are certain to gain, for passes too costly for trials."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.budget import scale_rows
from daskmeans.algorithms.auto.splitting import (
    Splits,
    list_disjoint_merges,
    merge_pair,
    propose_merges,
    propose_splits,
    split_centers,
)
from daskmeans.algorithms.lloyd import build_clustering
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.points.local import MemoryPoints

_GROWTH_FACTOR = 1.5  # per round, so that only the better half of the splits is used
# The last steps are small, so that the final centers go where a nearly converged solution needs them.
_MAX_STEP_FRACTION = 1 / 6  # of n_clusters
_BATCH_ROWS_PER_CENTER = 44  # With fewer, noise decides which clusters split and merge.
_MIN_BATCH_FRACTION = 1 / 4  # of the last batch; early rounds are cheap, and must see the small clusters
_MIN_EXCHANGE_ROUNDS, _MAX_EXCHANGE_ROUNDS = 2, 8  # with all centers
_MIN_EXCHANGE_GAIN = 2e-3  # of the inertia; a batch's noise alone gains about this much
# A rare cluster can be absent from a batch. It keeps this fraction of its weight, so that it is not merged for free.
_WEIGHT_MEMORY = 0.5


class Growth(NamedTuple):
    centers: Centers
    weights: np.ndarray
    exchange_gain: float  # the inertia that the pairs of a split and a merge save


def grow_centers(centers: Centers, weights: np.ndarray, splits: Splits, count: int) -> Growth:
    """Make the best `count` of the `splits` that gain, and pair further splits with merges that cost less."""
    merges, values, weights = propose_merges(centers, weights), centers.values.copy(), weights.copy()
    ranking = iter(np.argsort(-splits.gains, kind="stable")[: np.count_nonzero(splits.gains > 0)].tolist())
    chosen, is_used, removed, gain = list(islice(ranking, count)), np.zeros(len(centers), bool), [], 0.0
    is_used[chosen] = True
    for cluster in list_disjoint_merges(merges, is_used):
        target = next((each for each in ranking if not is_used[each]), None)
        if target is None or splits.gains[target] <= merges.costs[cluster]:
            break
        merge_pair(values, weights, cluster, merges.partners[cluster])
        is_used[target], gain = True, gain + splits.gains[target] - merges.costs[cluster]
        chosen.append(target)
        removed.append(cluster)
    values = split_centers(centers.move_to(values), splits, np.array(chosen, int)).values
    weights[chosen] = splits.weights[chosen, 0]
    weights = np.delete(np.concatenate([weights, splits.weights[chosen, 1]]), removed)
    return Growth(centers.derive(centers.metric.project(np.delete(values, removed, 0))), weights, gain)


def search_by_growth(
    points: MemoryPoints, centers: Centers, n_clusters: int, seed: int
) -> tuple[Centers, tuple[float, ...]]:
    """Grow `centers` to `n_clusters` and exchange them, with one pass over a batch of the rows per round.

    Only moves that are certain to gain are made, so no round is a trial. Returns the estimated inertias too.
    """
    rows_per_center = scale_rows(_BATCH_ROWS_PER_CENTER, points.shape)
    weights, estimates, exchange_rounds = np.zeros(len(centers)), [], 0
    # Growth takes about two rounds per doubling, and more where few clusters can be split.
    for round_index in range(_MAX_EXCHANGE_ROUNDS + 4 * n_clusters.bit_length()):
        batch_rows = rows_per_center * max(len(centers), int(_MIN_BATCH_FRACTION * n_clusters))
        batch_count = max(points.row_count // batch_rows, 1)
        batch = points.select_batch(round_index % batch_count, batch_count, len(centers))
        if not (statistics := batch.compute_statistics(centers)).weights.any():
            continue
        clustering = build_clustering(centers, statistics)
        estimates.append(clustering.inertia * batch_count)
        weights = np.maximum(statistics.weights * batch_count, _WEIGHT_MEMORY * weights)
        centers = clustering.get_updated_centers()
        if not round_index:  # Rows are poor centers in many dimensions, so their clusters are not worth splitting.
            continue
        step = int(min((_GROWTH_FACTOR - 1) * len(centers), _MAX_STEP_FRACTION * n_clusters)) + 1
        exchange_rounds += len(centers) == n_clusters
        splits = propose_splits(batch, clustering.centers, derive_seed(seed, round_index), step_count=2)
        centers, weights, gain = grow_centers(
            centers, weights / batch_count, splits, min(step, n_clusters - len(centers))
        )
        weights *= batch_count
        has_converged = exchange_rounds >= _MIN_EXCHANGE_ROUNDS and gain <= _MIN_EXCHANGE_GAIN * clustering.inertia
        if has_converged or exchange_rounds >= _MAX_EXCHANGE_ROUNDS:
            break
    # Too few distinct rows leave fewer centers. Lloyd's algorithm relocates the repeated ones if it can.
    return centers.derive(np.resize(centers.values, (n_clusters, points.feature_count))), tuple(estimates)
