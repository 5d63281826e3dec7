"""Breathing k-means (Fritzke 2020): trials that move several centers at once, for any metric and kind of rows."""

import numpy as np

from daskmeans.algorithms.auto.budget import estimate_move_passes
from daskmeans.algorithms.auto.splitting import Splits, merge_cheapest, propose_merges, propose_splits, split_centers
from daskmeans.algorithms.lloyd import Clustering, run_lloyd
from daskmeans.algorithms.seeds import create_generator, derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.kernels.partition import ROUNDING_MARGIN
from daskmeans.kernels.swaps import SEPARATION_RATIO
from daskmeans.points.local import MemoryPoints

_TRIAL_TOLERANCE, _MAX_TRIAL_ITERATIONS = 1e-3, 12  # enough to compare two minima; later trials converge further
_TYPICAL_TRIAL_PASSES = 4
_MAX_DEFICIT_GAINS = 30  # A trial ends when it trails the best inertia by this many times its next gain.
# Beyond its budget, the search continues while trials gain this fraction of the inertia, and the best split gains
# this multiple of the cheapest merge.
_LARGE_GAIN, _CERTAIN_GAIN_RATIO = 0.01, 1.5
# Trials cost little on few rows. On many, a few consecutive failures are good evidence of a minimum.
_MAX_CHEAP_ROWS, _MAX_CHEAP_FAILURES, _MAX_FAILURES = 8192, 20, 4
_MOVED_FRACTION, _MIN_MOVED_COUNT = 1 / 6, 4  # centers per trial; more mix good moves with bad ones
# Each failure, up to this count, adds these log-normal deviations to the rankings, and then the splits are renewed.
_NOISE_FAILURES, _SPLIT_NOISE, _MERGE_NOISE = 3, 0.3, 0.1
_PROTECTION_FACTOR = 100  # on the merge cost of a new center, which keeps it from being merged back


def _move_centers(
    points: MemoryPoints, best: Clustering, splits: Splits, failure_count: int, generator: np.random.Generator
) -> tuple[Centers, int]:
    """Split a few clusters and merge as many, more randomly after failures. Also returns the count of passes."""
    n_clusters, noise = len(best.centers), min(failure_count, _NOISE_FAILURES)
    max_count = min(max(int(_MOVED_FRACTION * n_clusters), _MIN_MOVED_COUNT), max(n_clusters // 2, 1))
    count = generator.integers(1, max_count + 1) if failure_count else max_count
    gains = splits.gains * generator.lognormal(0, _SPLIT_NOISE * noise, n_clusters)
    chosen = np.argsort(-gains, kind="stable")[: min(count, np.count_nonzero(gains > 0))]
    is_forced = failure_count % 2 == 1  # The cheapest merges often undo the splits, so every other trial keeps one.
    centers = split_centers(best.get_updated_centers(), splits, chosen)
    grown = run_lloyd(points, centers, 0 if is_forced else 1, _TRIAL_TOLERANCE)
    factors = generator.lognormal(0, _MERGE_NOISE * noise, len(grown.centers))
    if is_forced and len(chosen):
        factors[[chosen[0], n_clusters]] *= _PROTECTION_FACTOR
    return merge_cheapest(grown.get_updated_centers(), grown.statistics.weights, n_clusters, factors), len(
        grown.history
    )


def search_by_breathing(
    points: MemoryPoints, centers: Centers, max_passes: int, seed: int
) -> tuple[Centers, tuple[float, ...]]:
    """Add a few centers, run Lloyd's algorithm, remove as many, and keep the result if it is better.

    Stops after about `max_passes` passes, or when the clusters are too well separated for any trial to succeed.
    Returns the centers, and the inertia after each improvement.
    """
    generator = create_generator(seed, "breathing")
    best = run_lloyd(points, centers, 2, _TRIAL_TOLERANCE, has_momentum=True)
    split_passes, merge_passes = estimate_move_passes(points.shape, len(centers))
    estimates, pass_count, failure_count = [best.updated_inertia], float(len(best.history)), 0
    max_failures = _MAX_CHEAP_FAILURES if points.row_count <= _MAX_CHEAP_ROWS else _MAX_FAILURES

    def should_abandon(trial: Clustering) -> bool:
        return len(trial.history) > 1 and trial.updated_inertia - best.updated_inertia > _MAX_DEFICIT_GAINS * trial.gain

    while best.updated_inertia > 0 and failure_count < max_failures:
        is_affordable = pass_count + _TYPICAL_TRIAL_PASSES + merge_passes <= max_passes
        has_large_gain = len(estimates) == 1 or estimates[-1] < (1 - _LARGE_GAIN) * estimates[-2]
        if not is_affordable and (failure_count or not has_large_gain):
            break
        if failure_count % _NOISE_FAILURES == 0:
            split_seed = derive_seed(seed, len(estimates), failure_count)
            splits = propose_splits(points, best.centers, split_seed, step_count=2)
            pass_count += split_passes
        if not failure_count:
            lowest_cost = propose_merges(best.centers, best.statistics.weights).costs.min()
            pass_count += merge_passes
            if splits.gains.max() <= (SEPARATION_RATIO if is_affordable else _CERTAIN_GAIN_RATIO) * lowest_cost:
                break
        centers, move_passes = _move_centers(points, best, splits, failure_count, generator)
        trial = run_lloyd(
            points, centers, _MAX_TRIAL_ITERATIONS, _TRIAL_TOLERANCE, observe=should_abandon, has_momentum=True
        )
        pass_count += move_passes + len(trial.history) + merge_passes
        failure_count += 1
        if trial.updated_inertia < best.updated_inertia * (1 - ROUNDING_MARGIN):
            best, failure_count = trial, 0
            estimates.append(best.updated_inertia)
    return best.get_updated_centers(), tuple(estimates)
