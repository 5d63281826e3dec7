"""Steps between numbers of clusters, for the searches that compare several."""

import numpy as np

from daskmeans.algorithms.auto.growth import grow_centers
from daskmeans.algorithms.auto.outliers import propose_outlier_clusters
from daskmeans.algorithms.auto.splitting import merge_cheapest, propose_splits
from daskmeans.algorithms.lloyd import Clustering, run_lloyd
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.points.local import MemoryPoints

_STEP_ITERATIONS, _STEP_TOLERANCE = 4, 1e-3  # Later steps continue the convergence.
_MIN_GAIN_RATIO = 0.25  # to the largest gain; a cluster's children often gain more than such a split


def run_short_lloyd(points: MemoryPoints, centers: Centers) -> Clustering:
    """Run the few Lloyd iterations that follow a change of the number of clusters."""
    return run_lloyd(points, centers, _STEP_ITERATIONS, _STEP_TOLERANCE, has_momentum=True)


def fit_single_cluster(points: MemoryPoints) -> Clustering:
    return run_lloyd(points, points.build_unit_centers(1), _STEP_ITERATIONS, 0)


def add_clusters(points: MemoryPoints, clustering: Clustering, max_count: int, seed: int) -> Clustering | None:
    """Add up to `max_count` clusters, by splits or for distant rows. Returns None if none gains anything."""
    seed = derive_seed(seed, len(clustering.centers))
    splits = propose_splits(points, clustering.centers, seed)
    min_gain = max(splits.gains.max(), clustering.gain)
    if (outliers := propose_outlier_clusters(points, clustering.centers, seed, min_gain).values).size:
        return run_short_lloyd(points, clustering.centers.derive(np.vstack([clustering.update.values, outliers[0]])))
    count = min(max_count, int(np.count_nonzero(splits.gains > max(_MIN_GAIN_RATIO * splits.gains.max(), 0))))
    if not count:
        return None
    centers, weights = clustering.get_updated_centers(), clustering.statistics.weights
    return run_short_lloyd(points, grow_centers(centers, weights, splits, count).centers)


def remove_clusters(points: MemoryPoints, clustering: Clustering, n_clusters: int) -> Clustering:
    """Merge the cheapest pairs until `n_clusters` remain."""
    centers = merge_cheapest(clustering.get_updated_centers(), clustering.statistics.weights, n_clusters)
    return run_short_lloyd(points, centers)
