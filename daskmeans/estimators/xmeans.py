"""The XMeans estimator."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

from sklearn.exceptions import ConvergenceWarning

from daskmeans.algorithms.selection.scores import compute_bic
from daskmeans.algorithms.selection.xmeans import run_xmeans
from daskmeans.estimators import parameters
from daskmeans.estimators.base import CenterModel
from daskmeans.estimators.job import FitJob
from daskmeans.estimators.notices import check_cluster_sizes
from daskmeans.io.arrays.axes import FeatureAxis


class XMeans(CenterModel):
    """k-means that chooses the number of clusters by recursive two-way splits and the BIC.

    The search runs on a weighted sample, and passes over all rows confirm and finish its result. The BIC assumes
    spherical clusters of similar spread, so elongated clusters are split.

    Parameters
    ----------
    min_clusters : int, default 2
        The number of clusters if the BIC prefers fewer.
    max_clusters : int, default 100
        The upper limit. The search covers the whole range, up to half the number of rows.
    metric : {"euclidean", "cosine"}, default "euclidean"
    max_iter, tol, random_state, feature_axis, columns, exclude, feature_weights, nan_policy, standardize, verbose
        As in `KMeans`.

    Attributes
    ----------
    n_clusters_ : int
    bic_ : float
        The Bayesian information criterion of all rows; lower is better. NaN without more rows than clusters.
    reached_max_clusters_ : bool
        Whether `n_clusters_` is `max_clusters`, so that the data may have more. ``fit`` then warns.
    cluster_centers_, labels_, inertia_, cluster_sizes_, cluster_weights_, scale_, n_iter_, n_passes_, history_
        As in `KMeans`, and so are the counts of omitted rows and the feature names.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.repeat(20 * np.eye(5), 100, axis=0) + np.random.default_rng(0).normal(size=(500, 5))
    >>> XMeans(random_state=0).fit(X).n_clusters_
    5
    """

    def __init__(
        self,
        min_clusters: int = 2,
        max_clusters: int = 100,
        *,
        metric: str = "euclidean",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        feature_axis: FeatureAxis = None,
        columns: Sequence[str | int] | None = None,
        exclude: Sequence[str] = (),
        feature_weights: Any = None,
        nan_policy: str = "raise",
        standardize: bool = False,
        verbose: bool = False,
    ) -> None:
        self.min_clusters = min_clusters
        self.max_clusters = max_clusters
        self.metric = metric
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.feature_axis = feature_axis
        self.columns = columns
        self.exclude = exclude
        self.feature_weights = feature_weights
        self.nan_policy = nan_policy
        self.standardize = standardize
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Choose the number of clusters and compute their centers.

        The parameters are those of ``KMeans.fit``. The BIC takes the sum of `sample_weight` as the row count.
        """
        job = FitJob(self, X, sample_weight)
        source = job.source
        min_clusters, max_clusters = int(self.min_clusters), min(int(self.max_clusters), source.row_count)
        parameters.check_cluster_count(min_clusters, source, "min_clusters")
        parameters.check_cluster_count(max_clusters, source, "max_clusters")
        with job.open_points(max_clusters) as points:
            clustering = run_xmeans(points, min_clusters, max_clusters, int(self.max_iter), float(self.tol), job.seed)
            check_cluster_sizes(clustering)
            parameters.check_total_weight(clustering.statistics)
            job.store_clustering(points, clustering)
        self.n_clusters_, self.bic_ = len(clustering.centers), compute_bic(clustering)
        self.reached_max_clusters_ = self.n_clusters_ == int(self.max_clusters)
        if self.reached_max_clusters_ and self.min_clusters < self.max_clusters:
            message = f"The BIC is lowest at max_clusters={self.max_clusters}, so X may have more clusters."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def check_parameters(self) -> None:
        """Raise ``ValueError`` if a parameter is invalid for any input."""
        min_clusters = parameters.check_integer("min_clusters", self.min_clusters, 1)
        parameters.check_integer("max_clusters", self.max_clusters, min_clusters)
        parameters.check_choice("metric", self.metric, parameters.SCORED_METRICS)
        parameters.check_shared_parameters(self)
