"""Comparison of numbers of clusters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.algorithms.seeds import derive_seed
from daskmeans.algorithms.selection.evaluation import score_clusterings
from daskmeans.algorithms.selection.sweep import run_sweep
from daskmeans.estimators import parameters
from daskmeans.estimators.base import check_cluster_sizes
from daskmeans.estimators.job import FitJob
from daskmeans.estimators.kmeans import KMeans

# Each criterion with the direction in which it is better.
CRITERIA = {"bic": "lower", "calinski_harabasz": "higher", "davies_bouldin": "lower", "silhouette": "higher"}


def _find_optimum(candidates: np.ndarray, scores: np.ndarray, criterion: str) -> int | None:
    """Return the smallest candidate with the best score, or None if no score is defined."""
    if np.isnan(scores).all():
        return None
    return int(candidates[np.nanargmin(scores if CRITERIA[criterion] == "lower" else -scores)])


@dataclass(frozen=True, eq=False, repr=False)
class ClusterCountSelection:
    """The result of ``select_n_clusters``. It prints as a table.

    Each score is a float64 array with one value per candidate, and NaN where it is undefined.

    Attributes
    ----------
    candidates : numpy.ndarray of int64
        The numbers of clusters, in increasing order.
    inertia : numpy.ndarray
        The weighted sum of the rows' costs. It falls as clusters are added, so it has no optimum.
    bic : numpy.ndarray
        The Bayesian information criterion of Gaussians with one shared variance. Lower is better.
    calinski_harabasz : numpy.ndarray
        The ratio of the variance between clusters to the variance within them. Higher is better.
    davies_bouldin : numpy.ndarray
        The mean ratio of a cluster's spread to its distance from the most similar cluster. Lower is better.
    silhouette : numpy.ndarray
        The mean silhouette coefficient of a sample of the rows, from -1 to 1. Higher is better.
    criterion : str
        The name of the score that chose `n_clusters`.
    n_clusters : int
        The recommended number of clusters.
    model : KMeans
        The fitted model with `n_clusters` centers.
    scores : dict of str to numpy.ndarray
        The five arrays by name.
    optima : dict of str to int
        The best candidate by each criterion that is defined for any.
    boundary_optima : tuple of str
        The criteria whose optimum is the first or the last candidate for which they are defined.
    """

    candidates: np.ndarray
    inertia: np.ndarray
    bic: np.ndarray
    calinski_harabasz: np.ndarray
    davies_bouldin: np.ndarray
    silhouette: np.ndarray
    criterion: str
    n_clusters: int
    model: KMeans

    @property
    def scores(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("inertia", *CRITERIA)}

    @property
    def optima(self) -> dict[str, int]:
        optima = {name: _find_optimum(self.candidates, getattr(self, name), name) for name in CRITERIA}
        return {name: optimum for name, optimum in optima.items() if optimum is not None}

    @property
    def boundary_optima(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, optimum in self.optima.items()
            if optimum in self.candidates[~np.isnan(getattr(self, name))][[0, -1]]
        )

    def __repr__(self) -> str:
        optima, boundary_optima = self.optima, self.boundary_optima
        columns = [["k", *map(str, self.candidates)]]
        for name, scores in self.scores.items():
            cells = ["-" if np.isnan(score) else f"{score:.7g}" for score in scores]
            markers = [" *" if count == optima.get(name) else "  " for count in self.candidates]
            columns.append([f"{name}  ", *map(str.__add__, cells, markers, strict=True)])
        columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        for name, optimum in optima.items():
            note = ", at the end of the range" * (name in boundary_optima)
            lines.append(f"* {name} ({CRITERIA[name]} is better): k={optimum}{note}")
        return "\n".join([*lines, f"Recommended by {self.criterion}: n_clusters={self.n_clusters}"])


def _check_candidates(candidates: Iterable[int]) -> list[int]:
    """Return the distinct candidates in increasing order."""
    values = list(candidates) if np.iterable(candidates) else []
    if not values:
        raise ValueError(f"candidates must hold numbers of clusters, such as range(2, 31); got {candidates!r}.")
    return sorted({parameters.check_integer(f"candidates[{index}]", value, 1) for index, value in enumerate(values)})


def select_n_clusters(
    X: Any,
    candidates: Iterable[int],
    *,
    criterion: str = "bic",
    sample_weight: Any = None,
    silhouette_sample_size: int = 3000,
    metric: str = "euclidean",
    tol: float = 1e-4,
    random_state: Any = None,
    feature_axis: int | str | None = None,
    nan_policy: str = "raise",
    standardize: bool = False,
    verbose: bool = False,
) -> ClusterCountSelection:
    """Cluster `X` with each number of clusters in `candidates`, score the results and recommend one.

    All candidates share three passes over the rows: one draws the sample on which their centers are fitted, and two
    score them on all rows. `standardize` adds a pass.

    Parameters
    ----------
    X : array-like, sparse matrix, DataFrame, xarray object, Dask collection or path
    candidates : iterable of int
        The numbers of clusters to compare. For 1, only the inertia and the BIC are defined.
    criterion : {"bic", "calinski_harabasz", "davies_bouldin", "silhouette"}, default "bic"
        The score that chooses the recommendation.
    sample_weight : array-like or path, optional
        A non-negative weight per row, which counts like that many copies of it in every score.
    silhouette_sample_size : int, default 3000
        The silhouette is that of a random sample of this many rows, and exact if there are no more. Its time is
        quadratic in this number.
    metric : {"euclidean", "cosine"}, default "euclidean"
        With "cosine", the silhouette uses ``1 - cos``, and the other criteria describe the rows at unit length.
    tol, random_state, feature_axis, nan_policy, standardize, verbose
        As in `KMeans`. `tol` applies to the sample. With `standardize`, the scores describe the scaled rows.

    Returns
    -------
    ClusterCountSelection

    Examples
    --------
    >>> X = np.repeat(20 * np.eye(5), 100, axis=0) + np.random.default_rng(0).normal(size=(500, 5))
    >>> selection = select_n_clusters(X, range(2, 10), random_state=0)
    >>> selection.n_clusters, selection.optima["silhouette"], selection.model.cluster_sizes_.tolist()
    (5, 5, [100, 100, 100, 100, 100])
    """
    counts = _check_candidates(candidates)
    parameters.check_choice("criterion", criterion, CRITERIA)
    parameters.check_choice("metric", metric, parameters.SCORED_METRICS)
    sample_size = parameters.check_integer("silhouette_sample_size", silhouette_sample_size, 3)
    model = KMeans(
        metric=metric,
        tol=tol,
        random_state=random_state,
        feature_axis=feature_axis,
        nan_policy=nan_policy,
        standardize=standardize,
        verbose=verbose,
    )
    job = FitJob(model, X, sample_weight)
    source = job.source
    parameters.check_cluster_count(counts[-1], source, "max(candidates)")
    parameters.check_center_values(sum(counts), source, "sum(candidates)")
    # A pass holds the centers and the sums of all candidates, so the memory plan counts them all.
    with job.open_points(sum(counts)) as points:
        clusterings = run_sweep(points, counts, float(tol), job.seed)
        parameters.check_total_weight(clusterings[0].statistics)
        scores = score_clusterings(points, clusterings, sample_size, derive_seed(job.seed, "silhouette"))
        if (n_clusters := _find_optimum(np.array(counts), scores[criterion], criterion)) is None:
            raise ValueError(
                f"criterion={criterion!r} is undefined for all candidates from {counts[0]} to {counts[-1]}. It needs "
                f"more rows than clusters{' and at least 2 distinct clusters' * (criterion != 'bic')}."
            )
        check_cluster_sizes(clustering := clusterings[counts.index(n_clusters)])
        model.set_params(n_clusters=n_clusters)
        job.store_clustering(points, clustering)
    return ClusterCountSelection(np.array(counts), **scores, criterion=criterion, n_clusters=n_clusters, model=model)
