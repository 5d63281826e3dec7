"""Local search that moves centers from where they save least to where they save most (Kanungo et al. 2004)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from daskmeans.algorithms.auto.budget import estimate_move_passes, scale_rows
from daskmeans.algorithms.auto.splitting import Merges, merge_pair, propose_merges, propose_splits, split_centers
from daskmeans.algorithms.lloyd import Clustering, build_clustering, run_lloyd
from daskmeans.algorithms.seeds import create_generator, derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.points.local import MemoryPoints

_TRIAL_TOLERANCE = 1e-3
_MAX_TRIAL_ITERATIONS = 12
_TYPICAL_TRIAL_PASSES = 4
_LARGE_GAIN = 0.01  # of the inertia; the search outlasts its budget while trials gain this much
_HOPELESS_GAINS = 30  # A trial ends when it trails the best inertia by this many times its next gain.
_SEPARATION = 0.1  # No trial succeeds if every split gains less than this fraction of the cheapest merge.

_GROWTH_FACTOR = 1.5
_EXCHANGE_ROWS_PER_CENTER = 44  # With fewer, noise decides which clusters split and merge.
_MIN_EXCHANGE_GAIN = 2e-3  # of the inertia
_MAX_EXCHANGE_ROUNDS = 8
_WEIGHT_MEMORY = 0.5


def _list_merges(merges: Merges, is_used: np.ndarray) -> Iterator[int]:
    """Yield clusters from the cheapest merge upwards, while neither they nor their partners are used."""
    for cluster in np.argsort(merges.costs, kind="stable").tolist():
        if merges.costs[cluster] < np.inf and not (is_used[cluster] or is_used[merges.partners[cluster]]):
            yield cluster


def merge_cheapest(centers: Centers, weights: np.ndarray, n_clusters: int, factors: Any = 1.0) -> Centers:
    """Merge pairs of clusters until `n_clusters` remain. `factors` scale each cluster's cost in the first round."""
    while len(centers) > n_clusters:
        merges, values, weights = propose_merges(centers, weights), centers.values.copy(), weights.copy()
        merges, factors = merges._replace(costs=merges.costs * factors), 1.0
        is_used, is_kept = np.zeros(len(values), bool), np.ones(len(values), bool)
        for _, cluster in zip(range(len(values) - n_clusters), _list_merges(merges, is_used), strict=False):
            merge_pair(values, weights, cluster, merges.partners[cluster])
            is_used[cluster] = is_used[merges.partners[cluster]] = True
            is_kept[cluster] = False
        centers, weights = Centers(centers.metric.project(values[is_kept]), centers.metric), weights[is_kept]
    return centers


def search_by_breathing(points: MemoryPoints, centers: Centers, pass_count: int, seed: int) -> Clustering:
    """Add a few centers, run Lloyd's algorithm, remove as many, and keep the result if it is better (Fritzke 2020).

    Stops after about `pass_count` passes, or when the clusters are too well separated for any trial to succeed.
    """
    n_clusters, generator = len(centers), create_generator(seed, "breathing")
    best = run_lloyd(points, centers, 2, _TRIAL_TOLERANCE, has_momentum=True)
    split_passes, merge_passes = estimate_move_passes(points.shape, n_clusters)
    estimates, spent, failure_count = [best.updated_inertia], float(len(best.history)), 0
    max_count = min(max(n_clusters // 6, 4), max(n_clusters // 2, 1))
    # Trials cost little on few rows. On many, repeated failures are good evidence of a minimum.
    max_failures = 4 if points.row_count > 8192 else 20

    def should_abandon(trial: Clustering) -> bool:
        return len(trial.history) > 1 and trial.updated_inertia - best.updated_inertia > _HOPELESS_GAINS * trial.gain

    while best.updated_inertia > 0 and failure_count < max_failures:
        is_affordable = spent + _TYPICAL_TRIAL_PASSES + merge_passes <= pass_count
        has_large_gain = not failure_count and (
            len(estimates) == 1 or estimates[-1] < (1 - _LARGE_GAIN) * estimates[-2]
        )
        if not (is_affordable or has_large_gain):
            break
        if failure_count % 3 == 0:
            splits = propose_splits(
                points, best.centers, derive_seed(seed, len(estimates), failure_count), step_count=2
            )
            spent += split_passes
        if not failure_count:
            cheapest, spent = propose_merges(best.centers, best.statistics.weights).costs.min(), spent + merge_passes
            # Beyond the budget, only a certain and large gain justifies a trial.
            if splits.gains.max() <= (_SEPARATION * cheapest if is_affordable else 1.5 * cheapest):
                break
        # After failures, vary the number of splits and the rankings.
        count = generator.integers(1, max_count + 1) if failure_count else max_count
        ranks = splits.gains * generator.lognormal(0, 0.3 * min(failure_count, 3), n_clusters)
        chosen = np.argsort(-ranks, kind="stable")[: min(count, np.count_nonzero(ranks > 0))]
        is_forced = failure_count % 2 == 1
        centers = split_centers(best.get_updated_centers(), splits, chosen)
        grown = run_lloyd(points, centers, 0 if is_forced else 1, _TRIAL_TOLERANCE)
        factors = generator.lognormal(0, 0.1 * min(failure_count, 3), len(grown.centers))
        if is_forced and len(chosen):  # The cheapest merges often undo the splits, so protect the first.
            factors[[chosen[0], n_clusters]] *= 100
        centers = merge_cheapest(grown.get_updated_centers(), grown.statistics.weights, n_clusters, factors)
        trial = run_lloyd(
            points, centers, _MAX_TRIAL_ITERATIONS, _TRIAL_TOLERANCE, observe=should_abandon, has_momentum=True
        )
        spent += len(grown.history) + len(trial.history) + merge_passes
        failure_count += 1
        if trial.updated_inertia < best.updated_inertia * (1 - 1e-9):
            best, failure_count = trial, 0
            estimates.append(best.updated_inertia)
    return best._replace(estimates=tuple(estimates))


def _exchange_centers(
    points: MemoryPoints, clustering: Clustering, weights: np.ndarray, n_clusters: int, seed: int
) -> tuple[Centers, np.ndarray, float]:
    """Split clusters until there are `n_clusters`, and pair further splits with merges that cost less.

    Returns the new centers, their weights, and the inertia that the pairs save.
    """
    centers, weights = clustering.get_updated_centers(), weights.copy()
    splits, merges = propose_splits(points, clustering.centers, seed, step_count=2), propose_merges(centers, weights)
    ranking = iter(np.argsort(-splits.gains, kind="stable")[: np.count_nonzero(splits.gains > 0)].tolist())
    chosen = [cluster for _, cluster in zip(range(n_clusters - len(centers)), ranking, strict=False)]
    values, is_used, removed, gain = centers.values.copy(), np.zeros(len(centers), bool), [], 0.0
    is_used[chosen] = True
    for cluster in _list_merges(merges, is_used):
        is_used[cluster] = is_used[merges.partners[cluster]] = True
        target = next((each for each in ranking if not is_used[each]), None)
        if target is None or splits.gains[target] <= merges.costs[cluster]:
            break
        merge_pair(values, weights, cluster, merges.partners[cluster])
        is_used[target], gain = True, gain + splits.gains[target] - merges.costs[cluster]
        chosen.append(target)
        removed.append(cluster)
    values = split_centers(centers.move_to(values), splits, np.array(chosen, int)).values
    weights[chosen] = splits.weights[chosen, 0]
    weights = np.concatenate([weights, splits.weights[chosen, 1]])
    return (
        Centers(centers.metric.project(np.delete(values, removed, 0)), centers.metric),
        np.delete(weights, removed),
        gain,
    )


def search_by_growth(
    points: MemoryPoints, centers: Centers, n_clusters: int, seed: int
) -> tuple[Centers, tuple[float, ...]]:
    """Grow `centers` to `n_clusters` and exchange them, with one pass over a part of the rows per round.

    Only moves that are certain to gain are made, so no round is a trial. Returns the estimated inertias too.
    """
    rows_per_center = scale_rows(_EXCHANGE_ROWS_PER_CENTER, points.shape)
    weights, estimates, full_rounds = np.zeros(len(centers)), [], 0
    for round_index in range(_MAX_EXCHANGE_ROUNDS + 4 * n_clusters.bit_length()):
        part_count = max(points.row_count // (rows_per_center * max(len(centers), n_clusters // 4)), 1)
        batch = points.select_batch(round_index % part_count, part_count, len(centers))
        if not (statistics := batch.compute_statistics(centers)).weights.any():
            continue
        clustering = build_clustering(centers, statistics)
        estimates.append(clustering.inertia * part_count)
        # A rare cluster can be absent from a batch. Its remembered weight keeps it from being merged for free.
        weights = np.maximum(statistics.weights * part_count, _WEIGHT_MEMORY * weights)
        if not round_index:  # Rows are poor centers in many dimensions, so their clusters are not worth splitting.
            centers = clustering.get_updated_centers()
            continue
        # The last steps are small, so that the final centers go where a nearly converged solution needs them.
        count = min(int(_GROWTH_FACTOR * len(centers)) + 1, len(centers) + n_clusters // 6 + 1, n_clusters)
        full_rounds += len(centers) == n_clusters
        centers, weights, gain = _exchange_centers(
            batch, clustering, weights / part_count, count, derive_seed(seed, round_index)
        )
        weights *= part_count
        if full_rounds >= _MAX_EXCHANGE_ROUNDS or (
            full_rounds >= 2 and gain <= _MIN_EXCHANGE_GAIN * clustering.inertia
        ):
            break
    # Too few distinct rows leave fewer centers. Lloyd's algorithm relocates the repeated ones if it can.
    return Centers(np.resize(centers.values, (n_clusters, points.feature_count)), points.metric), tuple(estimates)
