"""The job: one call's use of its input, from opening it to the fitted attributes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT
from daskmeans.algorithms.fitting import Settings, plan_fit, standardize_points
from daskmeans.algorithms.lloyd import Clustering
from daskmeans.algorithms.online import update_scale
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.estimators import notices
from daskmeans.estimators.bounded_labels import restore_label_rules, store_label_rules
from daskmeans.estimators.center_cache import build_metric, describe_centers, get_packed_centers, store_centers
from daskmeans.estimators.features import remove_missing_features, resolve_feature_weights, store_features
from daskmeans.estimators.frame_results import is_dask_frame, map_frame
from daskmeans.estimators.initial_centers import check_centers
from daskmeans.estimators.inputs import Inputs, clarify_errors, open_query_inputs, open_training_inputs
from daskmeans.estimators.parameters import resolve_seed
from daskmeans.estimators.planning import build_default_settings
from daskmeans.estimators.resume import open_checkpoint
from daskmeans.io.provenance import mark_labels
from daskmeans.io.source import Source
from daskmeans.points.base import Points
from daskmeans.points.factory import open_points, plan_blocks
from daskmeans.points.row_maps import (
    ASSIGNMENT_DTYPE,
    COUNTED_LABEL_DTYPE,
    RowMap,
    collect_labels,
    fill_assignments,
    fill_labels,
    fill_nearest,
    map_source,
)
from daskmeans.progress import show_progress


class Job:
    """The input of one call under the parameters of `model`.

    Attributes
    ----------
    source
        The rows, with the features that the centers have: those that are missing in every row are left out.
    feature_weights
        The weight of each of those features, or None.
    """

    def __init__(self, model: Any, inputs: Inputs) -> None:
        self.model, self.inputs, self.omits_nan = model, inputs, model.nan_policy == "omit"
        self.source: Source = inputs.source
        self.feature_weights: np.ndarray | None = None

    @contextmanager
    def monitor(self) -> Iterator[None]:
        """Enclose passes: show their progress if the model asks for it, and keep credentials out of their errors."""
        with clarify_errors, show_progress() if self.model.verbose else nullcontext():
            yield

    def mark_rows[Array](self, values: Array, n_clusters: int) -> Array:
        """Return per-row `values` with the coordinates and provenance that ``write_array`` needs."""
        return mark_labels(values, self.inputs.source, n_clusters, self.inputs.X, self.inputs.sample_weight)

    def store_clustering(self, points: Points, clustering: Clustering) -> None:
        """Set the model's fitted attributes, all of which describe `clustering.centers`."""
        model, source, statistics = self.model, self.source, clustering.statistics
        notices.check_omitted_rows(source, statistics, may_lose_most=self.omits_nan or isinstance(self, QueryJob))
        if is_dask_frame(source) and clustering.centers.offsets is None:  # Bounded labels need the rows' positions.
            model.labels_ = self._map_frame_labels(clustering.centers.derive(clustering.centers.values))
        else:
            labels = collect_labels(points, source, clustering.centers)
            if is_dask_frame(source):  # ``frame.assign`` needs one block for each partition.
                labels = labels.rechunk((source.table.row_chunks,))
            model.labels_ = self.mark_rows(labels, len(clustering.centers))
        store_label_rules(model, points, clustering.centers)
        store_centers(model, clustering.centers, source, self.feature_weights)
        model.cluster_sizes_, model.cluster_weights_ = statistics.sizes, statistics.weights.copy()
        model.inertia_, model.n_labeled_ = statistics.inertia, int(model.cluster_sizes_.sum())
        model.n_omitted_, model.n_partly_missing_ = statistics.omitted_count, statistics.partly_missing_count
        model.n_iter_ = min(clustering.iteration_count, model.max_iter)
        model.n_passes_ = points.log.rows_read / source.row_count + source.opening_passes
        model.history_ = [{"stage": "search", "inertia": inertia} for inertia in clustering.estimates]
        model.history_ += [{"stage": "lloyd", "inertia": inertia, "gain": gain} for inertia, gain in clustering.history]

    def _map_frame_labels(self, centers: Centers) -> Any:
        return map_frame(self.source, RowMap(fill_assignments, centers, COUNTED_LABEL_DTYPE), "label", self.omits_nan)

    def _open_points(self, metric: Metric, n_clusters: int, *, is_reused: bool, client_bytes: float = 0) -> Points:
        arguments = self.source, self.inputs.weights, metric, n_clusters, self.omits_nan
        return open_points(*arguments, is_reused=is_reused, client_bytes=client_bytes)


class FitJob(Job):
    """A job that computes new centers. The constructor checks the parameters and reads no rows.

    Attributes
    ----------
    seed, checkpoint, settings
        What the algorithm needs. ``open_points`` sets them.
    """

    settings: Settings

    def __init__(self, model: Any, X: Any, sample_weight: Any = None) -> None:
        super().__init__(model, open_training_inputs(model, X, sample_weight))
        self.seed, self.checkpoint = 0, NO_CHECKPOINT

    @contextmanager
    def open_points(
        self, n_clusters: int, settings: Settings | None = None, *, is_batch: bool = False, max_clusters: int = 0
    ) -> Iterator[Points]:
        """Yield the rows under the model's metric, scale and feature weights.

        With `settings`, the model's `checkpoint` applies, unless the rows are one batch of a stream. Without
        them, the memory is planned for a default search for `max_clusters` or else `n_clusters`.
        """
        model = self.model
        is_checkpointed = settings is not None and not is_batch and model.checkpoint is not None
        planned = settings or build_default_settings(max_clusters or n_clusters, model.tol)
        if isinstance(planned.init, str) and (settings is None or is_batch):
            planned = planned._replace(init="k-means++")  # These search a sample at any k, and never by regions.
        with self.monitor():
            self._select_features(settings)
            metric = build_metric(model.metric, None, self.feature_weights)
            client_bytes = plan_fit(plan_blocks(self.source, planned.n_clusters), planned, metric).client_bytes
            with (
                notices.explain_lack_of_rows(self.source),
                self._open_points(metric, n_clusters, is_reused=True, client_bytes=client_bytes) as points,
            ):
                if metric.is_euclidean and not model.standardize and self.feature_weights is None:
                    notices.warn_of_dominant_feature(self.source, points)
                if is_checkpointed:
                    checkpoint, self.seed = open_checkpoint(model, self.settings, self.source, points)
                else:
                    checkpoint, self.seed = NO_CHECKPOINT, resolve_seed(model.random_state)
                if model.standardize:
                    standardize_points(points, checkpoint.enter("variance"))
                    points.metric = build_metric(model.metric, points.metric.deviations, self.feature_weights)
                self.checkpoint = checkpoint.enter("fit")
                yield points

    def _select_features(self, settings: Settings | None) -> None:
        model = self.model
        self.source = source = remove_missing_features(self.inputs.prepare(), model.feature_axis, self.omits_nan)
        if source.feature_indices is not None:
            notices.report_missing_features(self.inputs.source, source.feature_indices)
        if model.feature_weights is not None:
            self.feature_weights = resolve_feature_weights(model.feature_weights, source)
        if settings is None:
            return
        if isinstance(init := settings.init, np.ndarray):
            init = init if source.feature_indices is None else init.take(source.feature_indices, axis=1)
            check_centers(init, model.metric, "init")
        self.settings = settings._replace(init=init)

    def store_clustering(self, points: Points, clustering: Clustering) -> None:
        super().store_clustering(points, clustering)
        store_features(self.model, self.inputs.source)

    def describe_progress(self, clustering: Clustering) -> dict[str, Any]:
        """Return the fitted attributes with which a copy of the model predicts by the centers of `clustering`."""
        attributes = describe_centers(self.model, clustering.centers, self.source, self.feature_weights)
        return attributes | {"inertia_": clustering.inertia, "n_features_in_": self.inputs.source.feature_count}


class QueryJob(Job):
    """A job on the `centers` of a fitted model, whose features the input must have."""

    def __init__(self, model: Any, X: Any, sample_weight: Any = None) -> None:
        super().__init__(model, open_query_inputs(model, X, sample_weight))
        self.centers, features = get_packed_centers(model)
        self.source, self.feature_weights = self.inputs.prepare(), model.feature_weights_
        if features is not None:
            self.source = self.source.select_features(features)
            self.feature_weights = None if self.feature_weights is None else self.feature_weights[features]

    @property
    def X(self) -> Any:
        return self.inputs.X

    @contextmanager
    def open_points(self, *, is_reused: bool = False) -> Iterator[Points]:
        """Yield the rows. If `is_reused`, data that fit are kept in memory between passes."""
        centers = self.centers
        with self.monitor(), self._open_points(centers.metric, len(centers), is_reused=is_reused) as points:
            yield points

    def get_member_centers(self) -> Centers:
        """Return the centers that define the clusters' members: for the training rows, within the size bounds."""
        centers = self.centers
        if "training_checksum_" not in vars(self.model):
            return centers
        with self.open_points() as points:
            return restore_label_rules(self.model, points, centers)

    def map_rows(self, fill: Callable[..., None], dtype: Any, *width: int) -> Any:
        """Return one result of ``fill(segment, centers, output)`` per row. It is lazy unless the input is in memory."""
        with clarify_errors:
            return map_source(self.source, RowMap(fill, self.centers, dtype, width), self.omits_nan)

    def compute_labels(self) -> Any:
        """Return the result of ``predict``."""
        if is_dask_frame(self.source):
            return self._map_frame_labels(self.centers)
        return self.mark_rows(self.map_rows(fill_labels, np.int32), len(self.centers))

    def compute_assignments(self, n_nearest: int) -> tuple[Any, Any]:
        """Return the result of ``assign``."""
        if n_nearest > 1:
            result = self.map_rows(fill_nearest, ASSIGNMENT_DTYPE, n_nearest)
        elif is_dask_frame(self.source):
            row_map = RowMap(fill_assignments, self.centers, ASSIGNMENT_DTYPE)
            return self._map_frame_labels(self.centers), map_frame(self.source, row_map, "distance", self.omits_nan)
        else:
            result = self.map_rows(fill_assignments, ASSIGNMENT_DTYPE)
        labels, distances = (self.mark_rows(result[name].copy(), len(self.centers)) for name in ("label", "distance"))
        return labels, distances

    def rescale_centers(self, points: Points) -> Centers:
        """Give `points` the scale of `standardize` over them and the model's earlier rows, and return the centers."""
        model, features = self.model, self.source.feature_indices
        if not model.standardize or model.scale_ is None:
            return self.centers
        scale = model.scale_ if features is None else model.scale_[features]
        scale = update_scale(points, self.centers, model.cluster_weights_, scale)
        points.metric = build_metric(model.metric, scale, self.feature_weights)
        return Centers(self.centers.values, points.metric)
