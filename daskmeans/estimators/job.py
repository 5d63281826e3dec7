"""The job: one call's use of its input, from opening it to the fitted attributes."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT
from daskmeans.algorithms.fitting import Settings, standardize_points
from daskmeans.algorithms.lloyd import Clustering
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS, Metric
from daskmeans.estimators.center_cache import check_fitted, get_centers, store_centers
from daskmeans.estimators.parameters import resolve_seed
from daskmeans.estimators.resume import open_checkpoint
from daskmeans.io.labeled import attach_coordinates
from daskmeans.io.opening import open_source, open_weights
from daskmeans.points.base import Points
from daskmeans.points.factory import open_points
from daskmeans.points.local import MemoryPoints
from daskmeans.points.row_maps import RowMap, fill_labels, map_source
from daskmeans.progress import show_progress

logger = logging.getLogger("daskmeans")


class Job:
    """The opened input of one call, under the parameters of `model`. Opening makes no pass over the rows."""

    def __init__(self, model: Any, X: Any, sample_weight: Any = None) -> None:
        self.model, self.omits_nan = model, model.nan_policy == "omit"
        self.source = open_source(X, feature_axis=model.feature_axis)
        self.weights = None if sample_weight is None else open_weights(sample_weight, self.source)
        for note in self.source.notes:
            logger.warning("%s", note)

    @contextmanager
    def _open_points(self, metric: Metric, n_clusters: int, is_reused: bool) -> Iterator[Points]:
        with (
            show_progress() if self.model.verbose else nullcontext(),
            open_points(self.source, self.weights, metric, n_clusters, self.omits_nan, is_reused=is_reused) as points,
        ):
            yield points

    def _map_rows(self, row_map: RowMap) -> Any:
        return map_source(self.source, row_map, self.omits_nan)

    def store_clustering(self, points: Points, clustering: Clustering) -> None:
        """Set the model's fitted attributes, all of which describe `clustering.centers`."""
        model, source = self.model, self.source
        centers, statistics, _, history, estimates = clustering
        if source.is_in_memory and isinstance(points, MemoryPoints):
            labels = RowMap(fill_labels, centers, np.int32).apply(points)
        else:
            labels = self._map_rows(RowMap(fill_labels, centers.move_to(centers.values), np.int32))
        model.labels_ = attach_coordinates(labels, source.coordinates)
        store_centers(model, centers)
        model.cluster_sizes_, model.cluster_weights_ = statistics.sizes, statistics.weights.copy()
        model.inertia_, model.n_features_in_ = statistics.inertia, source.feature_count
        model.n_omitted_, model.n_partly_missing_ = statistics.omitted_count, statistics.partly_missing_count
        model.n_iter_ = min(len(history), model.max_iter)
        model.n_passes_ = points.log.rows_read / source.row_count + source.opening_passes
        model.history_ = [{"stage": "search", "inertia": inertia} for inertia in estimates]
        model.history_ += [{"stage": "lloyd", "inertia": inertia, "gain": gain} for inertia, gain in history]
        if model.n_omitted_:
            logger.warning(
                "Omitted %d rows, of which %d are partly missing.", model.n_omitted_, model.n_partly_missing_
            )


class FitJob(Job):
    """A job that computes new centers.

    Attributes
    ----------
    seed, checkpoint
        The seed of the fit and the checkpoint of its algorithm, which ``open_points`` sets.
    """

    def __init__(self, model: Any, X: Any, sample_weight: Any = None) -> None:
        model.check_parameters()
        super().__init__(model, X, sample_weight)
        self.seed, self.checkpoint = 0, NO_CHECKPOINT

    @contextmanager
    def open_points(self, n_clusters: int, settings: Settings | None = None) -> Iterator[Points]:
        """Yield the rows, standardized if the model asks for it. With `settings`, its `checkpoint` applies."""
        with self._open_points(METRICS[self.model.metric](), n_clusters, is_reused=True) as points:
            if settings is None:
                checkpoint, self.seed = NO_CHECKPOINT, resolve_seed(self.model.random_state)
            else:
                checkpoint, self.seed = open_checkpoint(self.model, settings, self.source, points)
            if self.model.standardize:
                standardize_points(points, checkpoint.enter("variance"))
            self.checkpoint = checkpoint.enter("fit")
            yield points

    def store_clustering(self, points: Points, clustering: Clustering) -> None:
        super().store_clustering(points, clustering)
        vars(self.model).pop("feature_names_in_", None)
        if self.source.feature_names is not None:
            self.model.feature_names_in_ = np.array(self.source.feature_names, object)


class QueryJob(Job):
    """A job on the `centers` of a fitted model, whose features the input must have."""

    def __init__(self, model: Any, X: Any, sample_weight: Any = None) -> None:
        check_fitted(model)
        super().__init__(model, X, sample_weight)
        self.centers: Centers = get_centers(model)
        source, expected = self.source, getattr(model, "feature_names_in_", None)
        if expected is not None and source.feature_names is not None and source.feature_names != tuple(expected):
            raise ValueError(_describe_name_mismatch(tuple(expected), source.feature_names))
        if source.feature_count != (count := self.centers.values.shape[1]):
            name = type(model).__name__
            raise ValueError(
                f"X has {source.feature_count} features, but {name} is expecting {count} features as input."
            )

    def open_points(self, *, is_reused: bool = False) -> AbstractContextManager[Points]:
        """Return a context manager for the rows. If `is_reused`, data that fit are kept in memory between passes."""
        return self._open_points(self.centers.metric, len(self.centers), is_reused)

    def map_rows(self, fill: Any, dtype: Any, *width: int) -> Any:
        """Return one result of ``fill(segment, centers, output)`` per row. It is lazy unless the input is in memory."""
        return self._map_rows(RowMap(fill, self.centers, dtype, width))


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
