"""The KMeans estimator."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.callback import CallbackSupportMixin, with_callbacks

from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.fitting import Settings, run_restarts
from daskmeans.algorithms.lloyd import Clustering, Observer
from daskmeans.algorithms.online import choose_stream_centers, update_with_batch
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS
from daskmeans.estimators import parameters
from daskmeans.estimators.base import CenterModel
from daskmeans.estimators.center_cache import is_fitted
from daskmeans.estimators.features import store_features
from daskmeans.estimators.frame_results import check_row_order
from daskmeans.estimators.initial_centers import check_centers, open_centers, read_centers
from daskmeans.estimators.job import FitJob, Job, QueryJob
from daskmeans.estimators.notices import check_cluster_sizes
from daskmeans.io.archive import PathLike
from daskmeans.io.arrays.axes import FeatureAxis
from daskmeans.io.source import Source
from daskmeans.points.base import Points

_CUMULATIVE_ATTRIBUTES = ("cluster_sizes_", "n_iter_", "n_omitted_", "n_partly_missing_")


class KMeans(CallbackSupportMixin, CenterModel):
    """k-means clustering of data in memory, in files or in Dask arrays.

    Passes over lazy input run on the active ``distributed`` client if there is one, and otherwise on threads.

    Parameters
    ----------
    n_clusters : int, default 8
        The number of centers.
    init : {"k-means||", "k-means++", "random", "random-partition"}, array, path or model, default "k-means||"
        The seeding method, or initial centers, whose order is kept: an array of shape (n_clusters, n_features), a
        DataFrame, a source, a fitted model or a model file. Features that have names are matched by name.
    algorithm : {"auto", "lloyd", "hartigan"}, default "auto"
        "auto" searches on a weighted sample and finishes with Lloyd passes over all rows. "lloyd" runs every step on
        every row. "hartigan" ends where no single row's move lowers the inertia; it needs dense data that fit in
        memory, and the Euclidean metric.
    metric : {"euclidean", "cosine", "kl"}, default "euclidean"
        The cost of a row: the squared distance, ``1 - cos``, or the generalized Kullback-Leibler divergence.
    min_cluster_size, max_cluster_size : int, optional
        Hard bounds on the row count of every cluster in ``labels_``, whatever the weights. They apply to ``fit`` with
        the algorithms "auto" and "lloyd".
    n_init : int or "auto", default "auto"
        The number of runs, of which the lowest inertia is kept. "auto" is 10 for the two random seedings unless
        ``algorithm="auto"``, and otherwise 1.
    max_iter : int, default 300
        The maximum number of updates from passes over all rows, per run.
    tol : float, default 1e-4
        Stop when the next update gains at most this fraction of the inertia. 0 runs until the labels are stable.
    random_state : int, numpy.random.RandomState, numpy.random.Generator or None, default None
        With an integer, results are bit-identical for any scheduler, worker count and memory limit.
    feature_axis : int, str, tuple or None, default None
        The axis or dimension name of the features in N-D input, or a tuple of them. Labels and weights have the shape
        of the other axes. Features that are missing in every row are left out, and NaN in the centers.
    columns : sequence of str or int, optional
        The feature columns or variables. By default a table gives its vector column if it has one, and otherwise
        its numeric columns except identifiers.
    exclude : sequence of str, default ()
        Columns or variables to leave out of that default.
    feature_weights : array-like, mapping or path, optional
        A weight ``w`` of at least 0 per feature, for the cost ``sum(w * (x - c)**2)``. An array with dimension names is
        broadcast by name, and a mapping is matched to the feature names. It applies after `standardize`.
    nan_policy : {"raise", "omit"}, default "raise"
        What to do with NaN that the source does not declare missing. Omitted rows get the label -1.
    standardize : bool, default False
        Scale each feature to unit variance. The centers stay in the original units.
    checkpoint : path or None, default None
        A local or remote file that receives the state after each pass and stage. The same call resumes from it.
    verbose : bool, default False
        Report progress on standard error.

    Attributes
    ----------
    cluster_centers_ : numpy.ndarray of float64, shape (n_clusters, n_features)
    labels_ : numpy.ndarray or dask.array.Array of int32
        A Dask array unless the input is in memory, and a Dask Series for a Dask DataFrame without offsets.
    inertia_ : float
        The weighted sum of the rows' costs.
    cluster_sizes_, cluster_weights_ : numpy.ndarray of shape (n_clusters,)
        The number and the total weight of each cluster's rows.
    cluster_offsets_ : numpy.ndarray of shape (n_clusters,) or None
        If size bounds changed the result, what is added to each center's cost before the lowest is chosen.
    scale_ : numpy.ndarray of shape (n_features,) or None
        The standard deviations that `standardize` divides by.
    feature_weights_ : numpy.ndarray of shape (n_features,) or None
    n_iter_ : int
    n_passes_ : float
        The rows that passes visited, divided by the row count. Work on the sample is not counted.
    history_ : list of dict
        The "stage" and the "inertia" of each step. Entries of the "lloyd" stage have the next update's "gain" too.
    n_labeled_ : int
        The rows that `inertia_` describes: after ``partial_fit``, those of the last batch.
    n_omitted_, n_partly_missing_ : int
        The omitted rows, and those of them that had any value.
    n_features_in_ : int
    feature_names_in_ : numpy.ndarray of str
        Present if the input names its features.

    Examples
    --------
    >>> model = KMeans(2, random_state=0).fit([[0], [2], [10], [12]])
    >>> sorted(model.cluster_centers_.ravel().tolist()), model.inertia_
    ([1.0, 11.0], 4.0)
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means||",
        algorithm: str = "auto",
        metric: str = "euclidean",
        min_cluster_size: int | None = None,
        max_cluster_size: int | None = None,
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        feature_axis: FeatureAxis = None,
        columns: Sequence[str | int] | None = None,
        exclude: Sequence[str] = (),
        feature_weights: Any = None,
        nan_policy: str = "raise",
        standardize: bool = False,
        checkpoint: PathLike | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.algorithm = algorithm
        self.metric = metric
        self.min_cluster_size = min_cluster_size
        self.max_cluster_size = max_cluster_size
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.feature_axis = feature_axis
        self.columns = columns
        self.exclude = exclude
        self.feature_weights = feature_weights
        self.nan_policy = nan_policy
        self.standardize = standardize
        self.checkpoint = checkpoint
        self.verbose = verbose

    @classmethod
    def from_centers(cls, centers: Any, *, metric: str = "euclidean") -> Self:
        """Return a model that predicts and saves, from centers that were computed elsewhere.

        Parameters
        ----------
        centers : array-like, DataFrame, xarray.DataArray or path
            One center per row. They are copied, with their feature names and coordinates.
        metric : {"euclidean", "cosine", "kl"}, default "euclidean"
            Cosine centers are scaled to unit length, and zeros in KL centers are raised to the metric's floor.

        Returns
        -------
        KMeans
            Its sizes, weights and inertia are 0, because it has seen no rows.

        Examples
        --------
        >>> KMeans.from_centers([[0, 0], [10, 0]]).predict([[1, 1], [8, 2]]).tolist()
        [0, 1]
        """
        parameters.check_choice("metric", metric, METRICS)
        source = open_centers(centers)
        parameters.check_center_values(source.row_count, source, "len(centers)")
        values = read_centers(source)
        has_grid = len(source.feature_shape) > 1
        features = ~np.isnan(values).all(axis=0) if has_grid and not np.isnan(values).all() else slice(None)
        check_centers(values[:, features], metric, "centers")
        values[:, features] = METRICS[metric]().project(values[:, features])
        model = cls(len(values), metric=metric)
        if has_grid:
            coordinates = source.feature_coordinates
            model.feature_axis = coordinates.dimensions if coordinates else tuple(range(-len(source.feature_shape), 0))
        store_features(model, source)
        counts = dict.fromkeys(("n_iter_", "n_omitted_", "n_partly_missing_"), 0)
        model.__dict__.update(counts, cluster_centers_=values, scale_=None, inertia_=0.0, n_passes_=0.0, history_=[])
        model.cluster_sizes_, model.cluster_weights_ = np.zeros(len(values), np.int64), np.zeros(len(values))
        return model

    @with_callbacks
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Compute the centers.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame, xarray object, Dask collection or path
            The rows, of any real dtype. They are not modified.
        y : ignored
        sample_weight : array-like, path or str, optional
            A non-negative weight per row, which counts like that many copies of it. A string without a format's
            suffix names a column or sibling array of `X`, which is then not a feature.
        """
        job = FitJob(self, X, sample_weight)
        settings = self._resolve_settings(job.source)
        context = self._init_callback_context(max_subtasks=None)
        arguments = {"estimator": self, "X": X, "y": y}
        arguments["metadata"] = None if sample_weight is None else {"sample_weight": sample_weight}
        context.call_on_fit_task_begin(**arguments)
        with job.open_points(settings.n_clusters, settings) as points:
            observe = _build_observer(context, arguments, job) if hasattr(self, "_skl_callbacks") else None
            clustering = run_restarts(points, job.settings, job.seed, job.checkpoint, observe)
            check_cluster_sizes(clustering)
            job.store_clustering(points, clustering)
        context.call_on_fit_task_end(**arguments, reconstruction_attributes={})
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Move each center to the running mean of all rows that it has attracted (MacQueen 1967).

        The rows of a batch are assigned to the centers from before the call. An unfitted model starts from an `init`
        array, with no weight, or else from a short search in the first batch. With `standardize`, ``scale_``
        holds the deviations of all rows so far.

        ``cluster_weights_``, ``cluster_sizes_``, ``n_iter_`` and the counts of omitted rows accumulate. ``labels_``
        and ``inertia_`` describe this batch under the new centers. A failed call leaves the model unchanged.
        `checkpoint` and callbacks do not apply; ``save`` and ``load`` continue exactly. The parameters are those of
        ``fit``.

        Examples
        --------
        >>> model = KMeans(2, init=[[0], [10]]).partial_fit([[0], [12]]).partial_fit([[2], [4]])
        >>> model.cluster_centers_.ravel().tolist(), model.cluster_sizes_.tolist()
        ([2.0, 12.0], [3, 1])
        """
        if self._get_size_bounds() is not None:
            raise ValueError(
                "partial_fit (daskmeans update) cannot keep min_cluster_size or max_cluster_size, which bound the "
                "labels of one whole input. Call 'fit' on all rows, or set both parameters to None."
            )
        if is_fitted(self):
            self.check_parameters()
            query = QueryJob(self, X, sample_weight)
            if (count := len(query.centers)) != self.n_clusters:
                raise ValueError(f"n_clusters={self.n_clusters}, but the model has {count} centers. Call 'fit'.")
            if not query.source.row_count:  # an empty shard
                self.labels_, self.inertia_, self.n_labeled_ = query.compute_labels(), 0.0, 0
                return self
            with query.open_points(is_reused=True) as points:
                self._update_centers(query, points, query.rescale_centers(points), is_first=False)
            return self
        job = FitJob(self, X, sample_weight)
        settings = self._resolve_settings(job.source, is_batch=True)
        with job.open_points(settings.n_clusters, settings, is_batch=True) as points:
            self._update_centers(job, points, choose_stream_centers(points, job.settings, job.seed), is_first=True)
        return self

    def _update_centers(self, job: Job, points: Points, centers: Centers, *, is_first: bool) -> None:
        """Update `centers` with `points`. No attribute changes until every pass and check has succeeded."""
        weights = np.zeros(len(centers)) if is_first else self.cluster_weights_
        statistics, weights, clustering = update_with_batch(points, centers, weights)
        if is_first and parameters.is_seeding_method(self.init):
            check_cluster_sizes(clustering)
        totals = {name: 0 if is_first else getattr(self, name) for name in _CUMULATIVE_ATTRIBUTES}
        job.store_clustering(points, clustering)
        self.cluster_weights_, self.cluster_sizes_ = weights, statistics.sizes
        for name, total in totals.items():
            setattr(self, name, total + getattr(self, name))

    def check_parameters(self) -> None:
        """Raise ``ValueError`` if a parameter is invalid for any input."""
        parameters.check_integer("n_clusters", self.n_clusters, 1)
        parameters.check_choice("algorithm", self.algorithm, ("auto", "lloyd", "hartigan"))
        parameters.check_shared_parameters(self)
        if not (isinstance(self.n_init, str) and self.n_init == "auto"):
            parameters.check_integer("n_init", self.n_init, 1)
        if self._get_size_bounds() is not None and self.algorithm == "hartigan":
            raise ValueError(
                'algorithm="hartigan" moves single rows, which min_cluster_size and max_cluster_size can forbid. '
                'Use algorithm="auto" or "lloyd".'
            )

    def _get_size_bounds(self) -> SizeBounds | None:
        return SizeBounds.from_parameters(self.min_cluster_size, self.max_cluster_size)

    def _resolve_settings(self, source: Source, *, is_batch: bool = False) -> Settings:
        if not is_batch:
            parameters.check_cluster_count(self.n_clusters, source)
        elif parameters.is_seeding_method(self.init) and source.row_count < self.n_clusters:
            raise ValueError(
                f"The first batch has n_samples={source.row_count}, which should be >= n_clusters={self.n_clusters}. "
                "Pass a larger batch, or an array as init."
            )
        parameters.check_center_values(self.n_clusters, source, "n_clusters")
        if (size_bounds := self._get_size_bounds()) is not None:
            may_omit = self.nan_policy == "omit" or source.may_be_masked
            size_bounds.check_row_count(source.row_count, int(self.n_clusters), may_omit=may_omit)
            check_row_order(source)
        if self.algorithm == "hartigan":
            parameters.check_hartigan(source, self.n_clusters, self.metric)
        init = parameters.resolve_init(self.init, self.n_clusters, source)
        if isinstance(init, np.ndarray):
            n_init = 1  # Every run would be the same.
        elif isinstance(self.n_init, str):
            n_init = 10 if init.startswith("random") and self.algorithm != "auto" else 1
        else:
            n_init = self.n_init
        return Settings(
            int(self.n_clusters), init, self.algorithm, int(n_init), int(self.max_iter), float(self.tol), size_bounds
        )


def _build_observer(context: Any, arguments: dict[str, Any], job: FitJob) -> Observer:
    """Return the function that reports each pass over all rows to scikit-learn's callbacks."""

    def observe(clustering: Clustering) -> bool:
        iteration = context.subcontext(task_name="iteration").call_on_fit_task_begin(**arguments)
        return iteration.call_on_fit_task_end(**arguments, reconstruction_attributes=job.describe_progress(clustering))

    return observe
