"""The sample and the centers in the space of the metric: their projection and the centers' profiles."""

from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler, normalize

from daskmeans.assignment.centers import Centers
from daskmeans.io.source import Rows
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import RowSet, densify


class Projection(NamedTuple):
    """Coordinates of shape (count, 2). With one feature, the second is the row index, and NaN for the centers."""

    rows: np.ndarray
    labels: np.ndarray
    centers: np.ndarray
    axis_names: list[str]


class Profiles(NamedTuple):
    """Each feature's difference between some centers and the mean of all, with a row per entry of `clusters`.

    `offsets` is in the units of the metric, and `scores` in standard deviations of the feature.
    """

    clusters: np.ndarray
    offsets: np.ndarray
    scores: np.ndarray


def _convert_rows(rows: Rows, centers: Centers) -> Rows:
    """Return float64 rows in the units of the centers."""
    rows = rows.astype(np.float64)
    return normalize(rows) if centers.metric.name == "cosine" else rows


def _compute_variances(rows: Rows) -> np.ndarray:
    return StandardScaler(with_mean=False).fit(rows).var_


def project_sample(sample: RowSet, centers: Centers, feature_names: list[str]) -> Projection:
    """Return one or two features as they are, and more as the sample's first two principal components."""
    labels, _ = MemoryPoints.from_rows(sample.rows, None, centers.metric, len(centers)).assign(centers)
    rows = _convert_rows(sample.rows, centers)
    if len(feature_names) == 1:
        positions = np.column_stack([centers.values, np.full(len(centers), np.nan)])
        return Projection(np.column_stack([densify(rows), sample.indices]), labels, positions, [*feature_names, "row"])
    if len(feature_names) == 2:
        return Projection(densify(rows), labels, centers.values, feature_names)
    scale = np.ones(rows.shape[1]) if centers.metric.scale is None else centers.metric.scale
    scaled = rows * scale  # Element-wise for sparse arrays too.
    if len(labels) < 3 or not _compute_variances(scaled).any():  # The components are undefined.
        return Projection(densify(rows[:, :2]), labels, centers.values[:, :2], feature_names[:2])
    solver = "randomized" if isinstance(scaled, np.ndarray) else "arpack"
    pca = PCA(2, svd_solver=solver, random_state=0).fit(scaled)
    basis, origin = (pca.components_ * scale).T, pca.components_ @ pca.mean_
    names = [f"component {i} ({share:.0%} of the variance)" for i, share in enumerate(pca.explained_variance_ratio_, 1)]
    return Projection(rows @ basis - origin, labels, centers.values @ basis - origin, names)


def compute_profiles(sample: RowSet, centers: Centers, sizes: np.ndarray, cluster_limit: int) -> Profiles:
    """Return the profiles of the `cluster_limit` largest clusters, in the order of their indices."""
    clusters = np.sort(np.argsort(-sizes, kind="stable")[:cluster_limit])
    shares = sizes / sizes.sum()
    offsets = centers.values[clusters] - shares @ centers.values
    # The variance between clusters is a lower bound, and the only estimate for a feature that the sample lacks.
    variances = np.maximum(_compute_variances(_convert_rows(sample.rows, centers)), shares[clusters] @ offsets**2)
    is_variable = variances > (1e-12 * centers.values[clusters[0]]) ** 2  # beyond the rounding of a constant
    scores = np.divide(offsets, np.sqrt(variances), out=np.zeros_like(offsets), where=is_variable)
    return Profiles(clusters, offsets if centers.metric.scale is None else offsets * centers.metric.scale, scores)
