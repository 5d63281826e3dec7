"""What all fitted estimators share: input handling, prediction and storage."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning

from daskmeans.algorithms.lloyd import Clustering
from daskmeans.assignment.metrics import METRICS, Metric
from daskmeans.estimators.center_cache import CentersAttribute, check_fitted, get_centers, remove_cache
from daskmeans.estimators.job import FitJob, Job, QueryJob
from daskmeans.estimators.storage import load_model, save_model
from daskmeans.io.archive import PathLike
from daskmeans.io.labeled import attach_coordinates
from daskmeans.points.row_maps import ASSIGNMENT_DTYPE, fill_assignments, fill_distances, fill_labels


class CenterModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Base class of the estimators whose model is a set of centers."""

    metric: str
    feature_axis: int | str | None
    nan_policy: str
    max_iter: int
    verbose: bool
    labels_: Any
    cluster_centers_ = CentersAttribute()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        tags.input_tags.positive_only = not METRICS.get(self.metric, Metric).accepts_negative_values
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if not isinstance(state.get("labels_"), np.ndarray):
            state.pop("labels_", None)  # Lazy labels refer to the input.
        remove_cache(self, state)
        return state

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def predict(self, X: Any) -> Any:
        """Return the index of each row's nearest center.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or path
            Rows with the features of the training data.

        Returns
        -------
        numpy.ndarray or dask.array.Array of int32
            One label per row, and -1 for omitted rows. It is lazy unless `X` is in memory.
        """
        job = QueryJob(self, X)
        return attach_coordinates(job.map_rows(fill_labels, np.int32), job.source.coordinates)

    def assign(self, X: Any) -> tuple[Any, Any]:
        """Return the labels of ``predict``, and each row's float64 distance to its own center (NaN if omitted).

        Lazy results that are computed together share one pass.
        """
        job = QueryJob(self, X)
        result = job.map_rows(fill_assignments, ASSIGNMENT_DTYPE)
        labels, distances = (
            attach_coordinates(result[name].copy(), job.source.coordinates) for name in ("label", "distance")
        )
        return labels, distances

    def transform(self, X: Any) -> Any:
        """Return each row's distance to every center: Euclidean, ``1 - cos`` or the KL divergence.

        Returns
        -------
        numpy.ndarray or dask.array.Array of shape (n_samples, n_clusters)
            float32 for float32 and float16 input, and float64 otherwise. Omitted rows are NaN.
        """
        job = QueryJob(self, X)
        is_narrow = job.source.dtype.kind == "f" and job.source.dtype.itemsize <= 4
        return job.map_rows(fill_distances, np.float32 if is_narrow else np.float64, len(job.centers))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative weighted inertia of `X`, so that higher is better. `y` is ignored."""
        job = QueryJob(self, X, sample_weight)
        with job.open_points() as points:
            return -points.compute_statistics(job.centers, "score").inertia

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model and return ``labels_``."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def save(self, path: PathLike) -> None:
        """Atomically write the model, without ``labels_``, to a local or remote .npz file that holds no pickle."""
        check_fitted(self)
        save_model(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Return the estimator that ``save`` wrote to `path`."""
        import daskmeans

        classes = {name: getattr(daskmeans, name) for name in daskmeans.__all__ if name.endswith("Means")}
        return load_model(classes | {cls.__name__: cls}, path)

    # To be removed once selection.py, xmeans.py and reports/ use the job.
    def _check_parameters(self) -> None:
        self.check_parameters()

    def _get_centers(self) -> Any:
        return get_centers(self)

    def _open_source(self, X: Any) -> Any:
        return Job(self, X).source

    def _open_query(self, X: Any) -> Any:
        return QueryJob(self, X).source

    def _open_points(self, source: Any, weights: Any, metric: Metric, count: int, *, is_reused: bool = True) -> Any:
        return Job(self, source, weights)._open_points(metric, count, is_reused)

    def _store_clustering(self, source: Any, points: Any, clustering: Clustering) -> None:
        FitJob(self, source).store_clustering(points, clustering)

    def check_parameters(self) -> None:
        self._check_parameters()


def check_cluster_sizes(clustering: Clustering) -> None:
    """Refuse a clustering of fewer rows than clusters, and warn of empty clusters."""
    sizes = clustering.statistics.sizes
    if sizes.sum() < len(sizes):
        omitted_count = clustering.statistics.omitted_count
        raise ValueError(
            f"n_samples={sizes.sum()} (after omitting {omitted_count}) should be >= n_clusters={len(sizes)}."
        )
    if not sizes.all():
        message = (
            f"Number of distinct clusters ({np.count_nonzero(sizes)}) found smaller than n_clusters ({len(sizes)})."
        )
        warnings.warn(f"{message} Possibly due to duplicate rows in X.", ConvergenceWarning, stacklevel=4)
