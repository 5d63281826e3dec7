"""Projections to fewer features, on which a search is much cheaper and nearly as good."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.moments import compute_moments
from daskmeans.algorithms.seeds import create_generator
from daskmeans.assignment.metrics import Euclidean, Metric
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import Rows, RowShape

_MIN_REDUCTION = 3  # of the features; less does not repay the projection and the check on all features
# Narrower or fewer rows are cheap already, and wider ones are embeddings or signals, without a dominant feature.
_MIN_DENSE_FEATURES, _MAX_DENSE_FEATURES, _MIN_DENSE_ROWS = 16, 256, 2048
_DOMINANT_VARIANCE = 0.999
# Enough features for each cluster of text to have its typical words among them.
_SPARSE_FEATURES_PER_CENTER, _MIN_SPARSE_FEATURES = 32, 2048


class Projection(NamedTuple):
    """A map of rows to fewer features, and the metric there."""

    map_rows: Callable[[Rows], Rows]
    metric: Metric

    def apply(self, rows: Rows, weights: np.ndarray, n_clusters: int) -> MemoryPoints:
        return MemoryPoints.from_rows(self.map_rows(rows), weights if len(weights) else None, self.metric, n_clusters)


def _count_kept_features(n_clusters: int) -> int:
    return max(_SPARSE_FEATURES_PER_CENTER * n_clusters, _MIN_SPARSE_FEATURES)


def may_project(shape: RowShape, metric: Metric, n_clusters: int) -> bool:
    """Return whether ``choose_projections`` is worth trying on rows of `shape`."""
    if shape.is_sparse:
        return _MIN_REDUCTION * _count_kept_features(n_clusters) <= shape.feature_count
    is_table = _MIN_DENSE_FEATURES <= shape.feature_count <= _MAX_DENSE_FEATURES
    return is_table and shape.row_count >= _MIN_DENSE_ROWS and metric.is_euclidean


def _select_dominant_features(rows: Rows, weights: np.ndarray, metric: Metric) -> list[Projection]:
    """Keep the features that hold nearly all the variance, as a few columns of an unscaled table do."""
    deviations = compute_moments(MemoryPoints.from_rows(rows, weights, metric, 1)).deviations
    variances = np.square(deviations if metric.scale is None else deviations * metric.scale)
    order = np.argsort(-variances, kind="stable")
    count = int(np.searchsorted(variances[order].cumsum(), _DOMINANT_VARIANCE * variances.sum()))
    features = np.sort(order[: (count // 4 + 1) * 4])  # The kernels pad rows to four features anyway.
    if _MIN_REDUCTION * len(features) > len(variances) or not variances.any():
        return []
    return [Projection(lambda rows: rows.take(features, axis=1), metric.select_features(features))]


def _hash_rare_features(rows: Rows, metric: Metric, n_clusters: int, seed: int) -> list[Projection]:
    """Keep the features with the largest sums of squares, and add each other one to a random shared column.

    The dense centers of wide sparse rows would cost more than the rows. Hashing keeps the expected distances
    (Weinberger et al. 2009), so a cluster that has only rare features remains visible. The hashed columns are
    mostly noise, so the first projection omits them, and the second checks its result.
    """
    from scipy.sparse import csr_array

    count, feature_count = _count_kept_features(n_clusters), rows.shape[1]
    factors = np.ones(feature_count) if metric.scale is None else metric.scale.copy()
    squares = np.bincount(rows.indices, np.square(rows.data, dtype=np.float64), feature_count) * np.square(factors)
    generator = create_generator(seed, "hashing")
    columns = generator.integers(count, count + count // 2, feature_count, np.int32)
    columns[np.argsort(-squares, kind="stable")[:count]] = np.arange(count)
    if metric.accepts_negative_values:
        factors *= generator.choice([-1.0, 1.0], feature_count)
    offsets = np.arange(feature_count + 1, dtype=np.int32)
    matrix = csr_array((factors, columns, offsets), (feature_count, count + count // 2))
    if metric.scale is None and np.can_cast(rows.dtype, np.float32):
        matrix = matrix.astype(np.float32)
    kept, metric = matrix[:, :count], type(metric)()
    # Under the KL divergence, a row cannot move to a center that lacks one of its features. The Hellinger distance,
    # which agrees with it for nearby rows, has no such barrier.
    hellinger = Projection(lambda rows: (rows @ kept).sqrt(), Euclidean())
    first = Projection(lambda rows: rows @ kept, metric) if metric.is_geometric else hellinger
    return [first, Projection(lambda rows: rows @ matrix, metric)]


def choose_projections(rows: Rows, weights: np.ndarray, metric: Metric, n_clusters: int, seed: int) -> list[Projection]:
    """Return the projections on which to search in turn, if there are any."""
    if isinstance(rows, np.ndarray):
        return _select_dominant_features(rows, weights, metric)
    return _hash_rare_features(rows, metric, n_clusters, seed)
