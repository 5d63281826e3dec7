"""Scores of a clustering. A weight counts like that many copies of its row.

Under the cosine metric they describe the rows scaled to unit length. The KL divergence has none of them.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from daskmeans.algorithms.lloyd import Clustering
from daskmeans.assignment.metrics import Euclidean, Metric
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads
from daskmeans.points.row_maps import fill_distances
from daskmeans.rows import Rows

_MAX_MATRIX_VALUES = 2**18  # per thread; 2 MiB stay in the cache
_MIN_VARIANCE_RATIO = 1e-20  # to the variance between clusters; anything less is taken for rounding


def _get_scaled_means(clustering: Clustering) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and the weights of the clusters that have any."""
    weights, scale = clustering.statistics.weights, clustering.centers.metric.scale
    return clustering.update.means[weights > 0] * (1.0 if scale is None else scale), weights[weights > 0]


def _sum_between_squares(means: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ np.square(means - weights @ means / weights.sum()).sum(axis=1))


def count_cluster_parameters(clustering: Clustering) -> int:
    """Return the free parameters per cluster: its share of the rows, and its center's coordinates."""
    return 1 + clustering.centers.metric.count_dimensions(clustering.centers.values.shape[1])


def compute_bic(clustering: Clustering) -> float:
    """Return ``p log n - 2 log L`` for Gaussians with one shared variance at the means (Pelleg and Moore 2000).

    Clusters without variance get a finite score, so that the fewest centers that fit the rows exactly score lowest.
    """
    means, weights = _get_scaled_means(clustering)
    total, n_clusters = float(weights.sum()), len(clustering.centers)
    if total <= n_clusters:
        return math.nan
    dimension = count_cluster_parameters(clustering) - 1
    squares = clustering.centers.metric.convert_to_squares(clustering.updated_inertia)
    floor = _MIN_VARIANCE_RATIO * _sum_between_squares(means, weights) / total + np.finfo(float).tiny
    variance = max(squares / (dimension * (total - len(weights))), floor)
    deviance = total * dimension * math.log(2 * math.pi * variance) + dimension * (total - len(weights))
    return deviance - 2 * float(weights @ np.log(weights / total)) + n_clusters * (dimension + 1) * math.log(total)


def compute_calinski_harabasz(clustering: Clustering, within_squares: float) -> float:
    """`within_squares` is the weighted sum of the squared distances to the means (Calinski and Harabasz 1974)."""
    means, weights = _get_scaled_means(clustering)
    if not 1 < len(weights) < weights.sum():
        return math.nan
    if not within_squares:
        return 1.0  # scikit-learn's convention
    return _sum_between_squares(means, weights) * (weights.sum() - len(weights)) / (within_squares * (len(weights) - 1))


def _map_distance_columns(rows: Rows, metric: Metric, score: Callable[[slice, np.ndarray], np.ndarray]) -> np.ndarray:
    """Join the results of ``score(columns, distances)``, for the distances of all `rows` to ``rows[columns]``."""
    points = MemoryPoints.from_rows(rows, None, metric, 1)
    step = max(_MAX_MATRIX_VALUES // max(rows.shape), 8)

    def score_columns(start: int) -> np.ndarray:
        columns = slice(start, start + step)
        centers = points.build_centers(rows[columns])
        fill_distances(points.blocks[0].whole, centers, distances := np.empty((points.row_count, len(centers))))
        np.fill_diagonal(distances[columns], 0)
        return score(columns, distances)

    return np.concatenate(list(map_threads(score_columns, range(0, points.row_count, step))))


def compute_davies_bouldin(clustering: Clustering, distance_sums: np.ndarray) -> float:
    """`distance_sums` has each cluster's weighted sum of distances to its mean (Davies and Bouldin 1979)."""
    means, weights = _get_scaled_means(clustering)
    if not 1 < len(weights) < weights.sum():
        return math.nan
    spreads = distance_sums[clustering.statistics.weights > 0] / weights

    def find_largest_ratios(columns: slice, distances: np.ndarray) -> np.ndarray:
        return ((spreads[:, None] + spreads[columns]) / np.where(distances > 0, distances, np.inf)).max(axis=0)

    return float(_map_distance_columns(means, Euclidean(), find_largest_ratios).mean())


def compute_silhouettes(
    rows: Rows, weights: np.ndarray, own_weights: np.ndarray, labelings: list[np.ndarray], metric: Metric
) -> np.ndarray:
    """Return the mean silhouette coefficient of each labeling, from one set of distances (Rousseeuw 1987).

    `own_weights` is the part of each weight that stands for the row itself, which is not its own neighbor.
    """
    # Number the clusters of all labelings consecutively, without the empty ones.
    labels = np.array([np.unique_inverse(each).inverse_indices for each in labelings])
    counts = labels.max(axis=1) + 1
    starts = counts.cumsum() - counts
    labels += starts[:, None]
    members = csr_array(
        (np.tile(weights, len(labels)), (labels.ravel(), np.tile(np.arange(len(weights)), len(labels))))
    )
    cluster_weights = members.sum(axis=1)
    other_weights = cluster_weights[labels] - own_weights
    has_neighbors = other_weights > 1e-9 * own_weights

    def compute_coefficients(columns: slice, distances: np.ndarray) -> np.ndarray:
        sums, own = members @ distances, (labels[:, columns], np.arange(distances.shape[1]))
        with np.errstate(divide="ignore", invalid="ignore"):
            inner = sums[own] / other_weights[:, columns]
            sums[own] = np.inf
            outer = np.minimum.reduceat(sums / cluster_weights[:, None], starts)
            return np.nan_to_num((outer - inner) / np.maximum(inner, outer) * has_neighbors[:, columns]).T

    scores = np.average(_map_distance_columns(rows, metric, compute_coefficients), axis=0, weights=weights)
    return np.where((counts > 1) & has_neighbors.any(axis=1), scores, np.nan)
