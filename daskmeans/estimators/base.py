"""What all fitted estimators share: input handling, prediction and storage."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from daskmeans.algorithms.lloyd import Clustering
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS, Metric
from daskmeans.estimators.storage import load_model, save_model
from daskmeans.io.archive import PathLike
from daskmeans.io.labeled import attach_coordinates
from daskmeans.io.opening import open_source, open_weights
from daskmeans.io.source import Source
from daskmeans.points.base import Points
from daskmeans.points.factory import open_points
from daskmeans.points.local import MemoryPoints
from daskmeans.points.row_maps import (
    ASSIGNMENT_DTYPE,
    RowMap,
    fill_assignments,
    fill_distances,
    fill_labels,
    map_source,
)
from daskmeans.progress import show_progress

logger = logging.getLogger("daskmeans")


class CenterModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Base class of the estimators whose model is a set of centers."""

    metric: str
    feature_axis: int | str | None
    nan_policy: str
    max_iter: int
    verbose: bool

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
        return state | ({"_cache": {}} if "_cache" in state else {})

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
        source = self._open_query(X)
        return attach_coordinates(self._map_rows(source, fill_labels, np.int32), source.coordinates)

    def assign(self, X: Any) -> tuple[Any, Any]:
        """Return the labels of ``predict``, and each row's float64 distance to its own center (NaN if omitted).

        Lazy results that are computed together share one pass.
        """
        source = self._open_query(X)
        result = self._map_rows(source, fill_assignments, ASSIGNMENT_DTYPE)
        labels, distances = (
            attach_coordinates(result[name].copy(), source.coordinates) for name in ("label", "distance")
        )
        return labels, distances

    def transform(self, X: Any) -> Any:
        """Return each row's distance to every center: Euclidean, ``1 - cos`` or the KL divergence.

        Returns
        -------
        numpy.ndarray or dask.array.Array of shape (n_samples, n_clusters)
            float32 for float32 and float16 input, and float64 otherwise. Omitted rows are NaN.
        """
        source = self._open_query(X)
        is_narrow = source.dtype.kind == "f" and source.dtype.itemsize <= 4
        return self._map_rows(
            source, fill_distances, np.float32 if is_narrow else np.float64, len(self.cluster_centers_)
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative weighted inertia of `X`, so that higher is better. `y` is ignored."""
        source, centers = self._open_query(X), self._get_centers()
        with self._open_points(source, sample_weight, centers.metric, len(centers), is_reused=False) as points:
            return -points.compute_statistics(centers, "score").inertia

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model and return ``labels_``."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def save(self, path: PathLike) -> None:
        """Atomically write the model, without ``labels_``, to a local or remote .npz file that holds no pickle."""
        self._get_centers()
        save_model(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Return the estimator that ``save`` wrote to `path`."""
        import daskmeans

        classes = {name: getattr(daskmeans, name) for name in daskmeans.__all__ if name.endswith("Means")}
        return load_model(classes | {cls.__name__: cls}, path)

    def _reset_cache(self) -> None:
        self._cache: dict[str, Any] = {}

    def _get_centers(self) -> Centers:
        """Return ``cluster_centers_``, packed once for as long as they are unchanged."""
        if "cluster_centers_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")
        values, scale = np.ascontiguousarray(self.cluster_centers_, np.float64), self.scale_
        centers = self._cache.get("centers")
        if not (
            centers is not None
            and centers.metric.name == self.metric
            and _has_same_values(centers.values, values)
            and _has_same_values(centers.metric.deviations, scale)
        ):
            metric = METRICS[self.metric](None if scale is None else np.array(scale, np.float64))
            centers = self._cache["centers"] = Centers(values.copy(), metric)
        return centers

    def _open_source(self, X: Any) -> Source:
        source = open_source(X, feature_axis=self.feature_axis)
        for note in source.notes:
            logger.warning("%s", note)
        return source

    def _open_query(self, X: Any) -> Source:
        """Open `X`, and check that it has the features of the training data."""
        if "cluster_centers_" not in vars(self):
            self._get_centers()
        source, expected = self._open_source(X), getattr(self, "feature_names_in_", None)
        if expected is not None and source.feature_names is not None and source.feature_names != tuple(expected):
            raise ValueError(_describe_name_mismatch(tuple(expected), source.feature_names))
        if source.feature_count != (count := self.cluster_centers_.shape[1]):
            name = type(self).__name__
            raise ValueError(
                f"X has {source.feature_count} features, but {name} is expecting {count} features as input."
            )
        return source

    @contextmanager
    def _open_points(
        self, source: Source, sample_weight: Any, metric: Metric, n_clusters: int, *, is_reused: bool = True
    ) -> Iterator[Points]:
        weights = None if sample_weight is None else open_weights(sample_weight, source)
        with (
            show_progress() if self.verbose else nullcontext(),
            open_points(source, weights, metric, n_clusters, self.nan_policy == "omit", is_reused=is_reused) as points,
        ):
            yield points

    def _map_rows(self, source: Source, fill: Any, dtype: Any, *width: int) -> Any:
        return map_source(source, RowMap(fill, self._get_centers(), dtype, width), self.nan_policy == "omit")

    def _store_clustering(
        self, source: Source, points: Points, clustering: Clustering, *, keeps_names: bool = False
    ) -> None:
        """Set the fitted attributes, all of which describe `clustering.centers`."""
        centers, statistics, _, history, estimates = clustering
        row_map = RowMap(fill_labels, centers, np.int32)
        if source.is_in_memory and isinstance(points, MemoryPoints):
            labels = row_map.apply(points)
        else:
            labels = map_source(
                source, RowMap(fill_labels, centers.move_to(centers.values), np.int32), points.plan.omits_nan
            )
        self._reset_cache()
        self.labels_ = attach_coordinates(labels, source.coordinates)
        self.cluster_centers_: np.ndarray = centers.values.copy()
        self.scale_: np.ndarray | None = None if (scale := points.metric.deviations) is None else scale.copy()
        self.cluster_sizes_, self.cluster_weights_ = statistics.sizes, statistics.weights.copy()
        self.inertia_, self.n_features_in_ = statistics.inertia, source.feature_count
        self.n_omitted_, self.n_partly_missing_ = statistics.omitted_count, statistics.partly_missing_count
        self.n_iter_ = min(len(history), self.max_iter)
        self.n_passes_ = points.log.rows_read / source.row_count + source.opening_passes
        self.history_ = [{"stage": "search", "inertia": inertia} for inertia in estimates]
        self.history_ += [{"stage": "lloyd", "inertia": inertia, "gain": gain} for inertia, gain in history]
        if not keeps_names:
            self.__dict__.pop("feature_names_in_", None)
            if source.feature_names is not None:
                self.feature_names_in_ = np.array(source.feature_names, object)
        if self.n_omitted_:
            logger.warning("Omitted %d rows, of which %d are partly missing.", self.n_omitted_, self.n_partly_missing_)


def _has_same_values(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and bool((first == second).all())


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


def _describe_name_mismatch(expected: tuple[str, ...], found: tuple[str, ...]) -> str:
    message = "The feature names should match those that were passed during fit.\n"
    differences = {
        "unseen at fit time": set(found) - set(expected),
        "seen at fit time, yet now missing": set(expected) - set(found),
    }
    for title, names in differences.items():
        if names:
            message += f"Feature names {title}:\n" + "".join(f"- {name}\n" for name in sorted(names)[:10])
    return message + (
        "" if any(differences.values()) else "Feature names must be in the same order as they were in fit.\n"
    )
