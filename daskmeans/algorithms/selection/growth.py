"""Steps between numbers of clusters, for the searches that compare several."""

import numpy as np

from daskmeans.algorithms.auto.splitting import propose_splits, split_centers
from daskmeans.algorithms.auto.swaps import merge_cheapest
from daskmeans.algorithms.lloyd import Clustering, run_lloyd
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.points.local import MemoryPoints, assign_rows

_STEP_ITERATIONS, _STEP_TOLERANCE = 4, 1e-3  # Later steps continue the convergence.
_MIN_GAIN_RATIO = 0.25  # to the largest gain; a cluster's children often gain more than such a split


def run_short_lloyd(points: MemoryPoints, centers: Centers) -> Clustering:
    """Run the few Lloyd iterations that follow a change of the number of clusters."""
    return run_lloyd(points, centers, _STEP_ITERATIONS, _STEP_TOLERANCE, has_momentum=True)


def find_mean(points: MemoryPoints) -> Clustering:
    return run_lloyd(points, points.build_centers(np.ones((1, points.feature_count))), _STEP_ITERATIONS, 0)


def add_clusters(
    points: MemoryPoints, clustering: Clustering, finest: Clustering, max_count: int, seed: int
) -> Clustering | None:
    """Split up to `max_count` clusters where the gain is largest. Returns None if no split gains anything.

    ``propose_splits`` detaches a few distant rows only if its random draw hits one. A cluster of `finest`, which has
    many centers from k-means++, is therefore split off instead where that gains more.
    """
    centers = clustering.get_updated_centers()
    splits = propose_splits(points, clustering.centers, derive_seed(seed, len(centers)))
    _, costs = assign_rows(finest.update.values, centers)
    detachment_gains = finest.statistics.weights * costs
    if detachment_gains.max() > max(splits.gains.max(), 1e-9 * clustering.inertia) and clustering.updated_inertia > 0:
        values = np.concatenate([centers.values, finest.update.values[[detachment_gains.argmax()]]])
        return run_short_lloyd(points, Centers(values, points.metric))
    count = min(max_count, np.count_nonzero(splits.gains > max(_MIN_GAIN_RATIO * splits.gains.max(), 0)))
    if not count:
        return None
    return run_short_lloyd(points, split_centers(centers, splits, np.argsort(-splits.gains, kind="stable")[:count]))


def remove_clusters(points: MemoryPoints, clustering: Clustering, n_clusters: int) -> Clustering:
    """Merge the cheapest pairs until `n_clusters` remain."""
    centers = merge_cheapest(clustering.get_updated_centers(), clustering.statistics.weights, n_clusters)
    return run_short_lloyd(points, centers)
