"""Moves of centers between regions, which Lloyd's algorithm cannot make, for ``algorithm="auto"``."""

import numpy as np

from daskmeans.algorithms.auto.splitting import Merges, Splits, merge_pair, propose_merges, propose_splits
from daskmeans.algorithms.balancing.sample import BoundedSample, Solution
from daskmeans.algorithms.balancing.transport import Duals
from daskmeans.algorithms.lloyd import Clustering, run_lloyd
from daskmeans.algorithms.seeds import create_generator, derive_seed
from daskmeans.assignment.centers import Centers

_MAX_REALLOCATION_ROUNDS = 12  # A round can double the centers of a region.
_VIOLATION_PENALTY = 2.0  # the cost, in mean cluster costs, of missing a bound by the mean cluster size
_TRIAL_TOLERANCE, _MAX_TRIAL_ITERATIONS = 3e-4, 12
_ABANDONMENT_GAINS = 15  # A trial ends when it trails the best inertia by this many times its next gain.
_CLUSTERS_PER_SWAP = 32  # Swaps among this many clusters each are far enough apart to succeed together.


def _pair_swaps(split_gains: np.ndarray, merges: Merges, max_count: int, is_forced: bool) -> list[tuple[int, int]]:
    """Return pairs of a cluster to merge and one to split, while they gain. If `is_forced`, the first need not."""
    is_used, swaps = np.zeros(len(split_gains), bool), list[tuple[int, int]]()
    splits = iter(np.argsort(-split_gains, kind="stable").tolist())
    removals = iter(np.argsort(merges.costs, kind="stable").tolist())
    while len(swaps) < max_count and (split := next((each for each in splits if not is_used[each]), None)) is not None:
        is_used[split] = True
        removed = next((each for each in removals if not (is_used[each] or is_used[merges.partners[each]])), None)
        if removed is None or not split_gains[split] - merges.costs[removed] > (-np.inf if is_forced else 0):
            break
        is_used[[removed, merges.partners[removed]]], is_forced = True, False
        swaps.append((removed, split))
    return swaps


def _apply_swaps(clustering: Clustering, splits: Splits, merges: Merges, swaps: list[tuple[int, int]]) -> Centers:
    values, weights = clustering.update.values.copy(), clustering.statistics.weights.copy()
    for removed, split in swaps:
        if weights[removed]:
            merge_pair(values, weights, removed, merges.partners[removed])
        values[[split, removed]] = splits.children[split]
    return clustering.centers.derive(clustering.centers.metric.project(values))


def reallocate_centers(sample: BoundedSample, centers: Centers, seed: int) -> Centers:
    """Split clusters far above the maximum size and merge those far below the minimum, without enforcing either."""
    points, limits = sample.points, sample.limits
    for round_index in range(_MAX_REALLOCATION_ROUNDS):
        clustering = run_lloyd(points, centers, min(round_index, 1), _TRIAL_TOLERANCE)
        centers, sizes, weights = clustering.centers, clustering.statistics.sizes, clustering.statistics.weights
        unit = _VIOLATION_PENALTY * clustering.inertia * len(centers) / len(sample) ** 2

        def compute_penalties(sizes: np.ndarray, unit: float = unit) -> np.ndarray:
            return unit * (sizes - sizes.clip(*limits)) ** 2

        splits = propose_splits(points, centers, derive_seed(seed, round_index), step_count=2)
        merges, penalties = propose_merges(centers, weights), compute_penalties(sizes)
        child_sizes = splits.weights * (sizes / np.where(weights > 0, weights, 1))[:, None]
        gains = splits.gains + penalties - compute_penalties(child_sizes).sum(axis=1)
        changes = compute_penalties(sizes + sizes[merges.partners]) - penalties - penalties[merges.partners]
        if not (swaps := _pair_swaps(gains, merges._replace(costs=merges.costs + changes), len(centers), False)):
            return clustering.get_updated_centers()
        centers = _apply_swaps(clustering, splits, merges, swaps)
    return centers


def search_swaps(sample: BoundedSample, best: Solution, iteration_count: int, seed: int) -> Solution:
    """Try merging some clusters and splitting others, for about `iteration_count` iterations, and keep what gains.

    A cluster's offset is the price of a row in it, so a center more or less is also worth offset * size.
    """
    generator, failure_count = create_generator(seed, "swaps"), 0

    def should_abandon(trial: Clustering) -> bool:
        excess = trial.updated_inertia - best.clustering.updated_inertia
        return len(trial.history) > 2 and excess > _ABANDONMENT_GAINS * trial.gain

    while iteration_count > 0 and best.clustering.inertia > 0:
        (centers, statistics, *_), (offsets, level) = best.clustering, best.duals
        if not failure_count:
            labeled = centers.apply_offsets(offsets)
            splits = propose_splits(sample.points, labeled, derive_seed(seed, iteration_count), step_count=2)
            merges, iteration_count = propose_merges(centers, statistics.weights), iteration_count - 1
        values = (offsets - level) * statistics.weights
        # Failures vary the rankings, by amounts that are comparable to the estimates' errors.
        noise = generator.normal(0, 0.25 * min(failure_count, 2) * statistics.costs.mean(), (2, len(centers)))
        ranked = merges._replace(costs=merges.costs + values + noise[0])
        max_count = max(len(centers) // _CLUSTERS_PER_SWAP >> failure_count, 1)
        if not (swaps := _pair_swaps(splits.gains + values + noise[1], ranked, max_count, True)):
            break
        (removed, split), offsets = np.transpose(swaps), offsets.copy()
        offsets[removed] = offsets[split]
        start = best._replace(clustering=best.clustering._replace(history=()), shift_range=0.0)
        trial = sample.assign(_apply_swaps(best.clustering, splits, merges, swaps), Duals(offsets, level), start)
        trial = sample.run_lloyd(trial, _MAX_TRIAL_ITERATIONS, _TRIAL_TOLERANCE, should_abandon)
        iteration_count, failure_count = iteration_count - len(trial.clustering.history), failure_count + 1
        if trial.clustering.updated_inertia < best.clustering.updated_inertia:
            best, failure_count = trial, 0
    return best
