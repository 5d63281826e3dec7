"""What all fitted estimators share: the methods that use their centers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from daskmeans.algorithms import members
from daskmeans.assignment.metrics import METRICS, Metric
from daskmeans.estimators import parameters
from daskmeans.estimators.center_cache import CentersAttribute, adopt_centers, get_centers, remove_cache
from daskmeans.estimators.inputs import open_query_inputs
from daskmeans.estimators.job import QueryJob
from daskmeans.estimators.labeled_results import build_dataset
from daskmeans.estimators.small_queries import label_few_rows
from daskmeans.estimators.storage import is_replaceable, load_model, save_model
from daskmeans.io.archive import PathLike
from daskmeans.io.coordinates import Coordinates
from daskmeans.points.row_maps import fill_distances

if TYPE_CHECKING:
    import xarray as xr


class CenterModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Base class of the estimators whose model is a set of centers."""

    metric: str
    feature_axis: Any
    nan_policy: str
    max_iter: int
    verbose: bool
    labels_: Any
    cluster_weights_: np.ndarray
    cluster_centers_ = CentersAttribute()

    # The values of a model whose file or pickle has none.
    columns: Any = None
    exclude: Any = ()
    feature_weights: Any = None
    min_cluster_size: int | None = None
    max_cluster_size: int | None = None
    cluster_offsets_: np.ndarray | None = None
    feature_shape_: tuple[int, ...] = ()
    feature_coordinates_: Coordinates | None = None
    feature_units_: str | None = None
    feature_weights_: np.ndarray | None = None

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        adopt_centers(self)

    @property
    def _n_features_out(self) -> int:
        return len(vars(self)["cluster_centers_"])

    def predict(self, X: Any) -> Any:
        """Return the index of each row's nearest center.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or path
            Rows with the features of the training data.

        Returns
        -------
        numpy.ndarray or dask.array.Array of int32
            One label per row, and -1 for omitted rows. It is lazy unless `X` is in memory. The labels of a Dask
            DataFrame are a Dask Series, which can be assigned to that frame.
        """
        labels = label_few_rows(self, X)
        return QueryJob(self, X).compute_labels() if labels is None else labels

    def assign(self, X: Any, n_nearest: int = 1) -> tuple[Any, Any]:
        """Return the labels of ``predict``, and each row's float64 distance to its own center (NaN if omitted).

        If `n_nearest` exceeds 1, both have a last axis of that many centers: the nearest first, and ties by the
        lowest index. Lazy results that are computed together share one pass.

        Examples
        --------
        >>> from daskmeans import KMeans
        >>> KMeans.from_centers([[0], [4], [10]]).assign([[3], [9]], n_nearest=2)
        (array([[1, 0],
               [2, 1]], dtype=int32), array([[1., 3.],
               [1., 5.]]))
        """
        n_nearest = parameters.check_nearest_count(n_nearest, len(get_centers(self)))
        return QueryJob(self, X).compute_assignments(n_nearest)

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
            return -points.compute_statistics(job.centers, "score").inertia if points.row_count else 0.0

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model and return ``labels_``."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def write_labels(
        self,
        X: Any,
        destination: PathLike,
        *,
        keep_columns: Sequence[str] = (),
        distances: bool = False,
        n_nearest: int = 1,
        partition_by_label: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Assign the rows of `X` and write their labels, in one pass. The output appears only when it is complete.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or path
        destination : str or path
            A file, store or URL, as for ``write_array``.
        keep_columns : sequence of str, default ()
            Columns of `X`, or arrays beside it, to copy next to the labels. They may include the features.
        distances : bool, default False
            Add each row's distance to its center.
        n_nearest : int, default 1
            The number of centers per row, as in ``assign``.
        partition_by_label : bool, default False
            Write Hive directories ``label=3/`` of Parquet files, whose rows are sorted by ``distance``.
        overwrite : bool, default False
            Whether to replace an earlier output. An input is never replaced.
        """
        from daskmeans.estimators.outputs import Outputs, OutputWriter

        outputs = Outputs(
            labels=destination,
            keep_columns=keep_columns,
            distances=distances,
            n_nearest=n_nearest,
            partition_by_label=partition_by_label,
            overwrite=overwrite,
        )
        OutputWriter(outputs, open_query_inputs(self, X), len(get_centers(self))).write(self)

    def find_exemplars(self, X: Any, n_rows: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Return each cluster's `n_rows` members that are nearest to its center, from one pass over `X`.

        Returns
        -------
        indices : numpy.ndarray of int64, shape (n_clusters, n_rows)
            Row positions, the nearest first and ties by the lowest position. The rows of N-D input count in C order.
            A cluster with fewer members has -1 in the rest.
        distances : numpy.ndarray of float64, shape (n_clusters, n_rows)
            The distances of ``assign``, and NaN where the index is -1.

        Examples
        --------
        >>> from daskmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).find_exemplars([[3], [9], [1], [2]], n_rows=2)[0].tolist()
        [[2, 3], [1, -1]]
        """
        n_rows = parameters.check_exemplar_count(n_rows, len(get_centers(self)), "n_rows")
        job = QueryJob(self, X)
        with job.open_points() as points:
            return members.find_exemplars(points, job.get_member_centers(), n_rows)

    def sample_clusters(self, X: Any, rows_per_cluster: int, *, random_state: Any = None) -> np.ndarray:
        """Return the sorted positions of a uniform sample of each cluster's rows, from one pass over `X`.

        Rows are drawn without replacement, and a cluster with fewer than `rows_per_cluster` gives all of them. With an
        integer `random_state`, the sample is the same for any chunking and scheduler.
        """
        rows_per_cluster = parameters.check_integer("rows_per_cluster", rows_per_cluster, 1)
        seed, job = parameters.resolve_seed(random_state), QueryJob(self, X)
        with job.open_points() as points:
            return members.sample_clusters(points, job.get_member_centers(), rows_per_cluster, seed)[0]

    def to_xarray(self) -> xr.Dataset:
        """Return ``label``, ``center`` and ``size`` with the source's coordinates and the dimension ``cluster``.

        ``label`` is as lazy as ``labels_``, declares -1 as its ``_FillValue``, and is absent from a loaded model.
        ``center`` has the feature axes of the source.
        """
        return build_dataset(self)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Atomically write the model, without ``labels_``, to a local or remote .npz file that holds no pickle.

        An earlier model at `path` is replaced. Any other file is replaced only with `overwrite`.
        """
        save_model(self, path, overwrite=overwrite or is_replaceable(path))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Return the estimator that ``save`` wrote to `path`."""
        import daskmeans

        classes = {name: getattr(daskmeans, name) for name in daskmeans.__all__ if name.endswith("Means")}
        return load_model(classes | {cls.__name__: cls}, path)
