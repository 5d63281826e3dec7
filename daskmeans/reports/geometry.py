"""The sample and the centers in the space of the metric: their projection and the centers' profiles."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import euclidean_distances
from sklearn.preprocessing import StandardScaler

from daskmeans.assignment.centers import Centers
from daskmeans.points.local import assign_rows
from daskmeans.rows import Rows, RowSet, densify

# An outlier is this many times as far from the middle as the quantile. The other rows keep a quarter of an axis.
_OUTLIER_FACTOR, _INLIER_QUANTILE = 4, 0.95
_CONSTANT_TOLERANCE = 1e-12  # the relative deviation that rounding gives a constant feature


class Projection(NamedTuple):
    """Coordinates of shape (count, 2). With one feature, the second is the row index, and NaN for the centers."""

    rows: np.ndarray
    labels: np.ndarray
    centers: np.ndarray
    axis_names: list[str]

    def find_inliers(self) -> np.ndarray:
        """Return a mask of the rows that are no outliers on either axis."""
        return _find_inliers(np.abs(self.rows - np.median(self.rows, axis=0))).all(axis=1)


class Profiles(NamedTuple):
    """Each feature's difference between some centers and `mean`, the mean of all centers weighted by their sizes.

    The differences are in the units of the metric in `offsets`, and in standard deviations of the feature in `scores`.
    """

    mean: np.ndarray
    offsets: np.ndarray
    scores: np.ndarray


def _find_inliers(distances: np.ndarray) -> np.ndarray:
    quantile = np.quantile(distances, _INLIER_QUANTILE, axis=0, method="lower")
    return (distances <= _OUTLIER_FACTOR * quantile) | (quantile == 0)


def _remove_outliers(rows: Rows) -> Rows:
    def compute_distances(subset: Rows) -> np.ndarray:
        return euclidean_distances(rows, subset.mean(axis=0).reshape(1, -1))[:, 0]

    distances = compute_distances(rows)  # Outliers shift this mean, but not that of the nearer half.
    return rows[_find_inliers(compute_distances(rows[distances <= np.median(distances)]))]


def _convert_rows(rows: Rows, centers: Centers) -> Rows:
    return centers.metric.convert_rows(rows.astype(np.float64))


def _compute_variances(rows: Rows) -> np.ndarray:
    return StandardScaler(with_mean=False).fit(rows).var_


def project_sample(sample: RowSet, centers: Centers, get_feature_name: Callable[[int], str]) -> Projection:
    """Return one or two features as they are, and more as the principal components of the sample without outliers."""
    labels, _ = assign_rows(sample.rows, centers)
    rows = _convert_rows(sample.rows, centers)
    names = list(map(get_feature_name, range(min(rows.shape[1], 2))))
    if rows.shape[1] == 1:
        positions = np.column_stack([centers.values, np.full(len(centers), np.nan)])
        return Projection(np.column_stack([densify(rows), sample.indices]), labels, positions, [*names, "row"])
    scale = np.ones(rows.shape[1]) if centers.metric.scale is None else centers.metric.scale
    inliers = _remove_outliers(rows * scale)  # The product is element-wise for sparse arrays too.
    if rows.shape[1] == 2 or inliers.shape[0] < 3 or not _compute_variances(inliers).any():
        return Projection(densify(rows[:, :2]), labels, centers.values[:, :2], names)
    pca = PCA(2, svd_solver="randomized" if isinstance(inliers, np.ndarray) else "arpack", random_state=0).fit(inliers)
    basis, origin = (pca.components_ * scale).T, pca.components_ @ pca.mean_
    names = [f"component {i} ({share:.0%} of the variance)" for i, share in enumerate(pca.explained_variance_ratio_, 1)]
    return Projection(rows @ basis - origin, labels, centers.values @ basis - origin, names)


def compute_profiles(sample: RowSet, centers: Centers, sizes: np.ndarray, clusters: np.ndarray) -> Profiles:
    """Return the profiles of `clusters`."""
    shares = sizes / sizes.sum()
    mean = shares @ centers.values
    offsets = centers.values[clusters] - mean
    # The variance between clusters is a lower bound, and the only estimate for a feature that the sample lacks.
    variances = np.maximum(_compute_variances(_convert_rows(sample.rows, centers)), shares[clusters] @ offsets**2)
    is_variable = variances > (_CONSTANT_TOLERANCE * mean) ** 2
    scores = np.divide(offsets, np.sqrt(variances), out=np.zeros_like(offsets), where=is_variable)
    return Profiles(mean, offsets if centers.metric.scale is None else offsets * centers.metric.scale, scores)


def find_nearest_centers(centers: Centers, clusters: np.ndarray) -> np.ndarray:
    """Return, for each of `clusters`, the other center at the least Euclidean distance in the units of the metric."""
    values = centers.get_scaled_values()
    distances = euclidean_distances(values[clusters], values)
    distances[np.arange(len(clusters)), clusters] = np.inf
    return distances.argmin(axis=1)
