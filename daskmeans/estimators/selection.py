"""Comparison of numbers of clusters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskmeans.algorithms.seeds import derive_seed
from daskmeans.algorithms.selection.consensus import (
    CONSENSUS,
    CRITERIA,
    CRITERION_CHOICES,
    choose_candidate,
    list_supporting_criteria,
)
from daskmeans.algorithms.selection.evaluation import converge_best_candidate, score_clusterings
from daskmeans.algorithms.selection.sweep import run_sweep
from daskmeans.estimators import parameters
from daskmeans.estimators.job import FitJob
from daskmeans.estimators.kmeans import KMeans
from daskmeans.estimators.notices import check_cluster_sizes
from daskmeans.io.arrays.axes import FeatureAxis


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
        "consensus", or the name of the score that chose `n_clusters`.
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
    supporting_criteria : tuple of str
        The criteria that rank `n_clusters` among their best three candidates (their best quarter, of under 12).
    has_consensus : bool
        Whether more than half of the criteria that are defined for `n_clusters` support it.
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
        indices = {name: choose_candidate(self.candidates, self.scores, name) for name in CRITERIA}
        return {name: int(self.candidates[index]) for name, index in indices.items() if index is not None}

    @property
    def boundary_optima(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, optimum in self.optima.items()
            if optimum in self.candidates[~np.isnan(getattr(self, name))][[0, -1]]
        )

    @property
    def supporting_criteria(self) -> tuple[str, ...]:
        return list_supporting_criteria(self.scores, self.candidates.tolist().index(self.n_clusters))

    @property
    def has_consensus(self) -> bool:
        index = self.candidates.tolist().index(self.n_clusters)
        return bool(2 * len(self.supporting_criteria) > sum(~np.isnan(self.scores[name][index]) for name in CRITERIA))

    def describe_recommendation(self) -> str:
        """Return the recommendation and its support as text, which says if the criteria disagree."""
        support = ", ".join(self.supporting_criteria) or "no criterion"
        text = f"Recommended by {self.criterion}: n_clusters={self.n_clusters}, supported by {support}."
        return text if self.has_consensus else f"{text} The criteria disagree, so X has no clear number of clusters."

    def __repr__(self) -> str:
        optima, boundary_optima = self.optima, self.boundary_optima
        columns = [["k", *map(str, self.candidates)]]
        for name, scores in self.scores.items():
            cells = list(map(_format_score, scores))
            markers = [" *" if count == optima.get(name) else "  " for count in self.candidates]
            columns.append([f"{name}  ", *map(str.__add__, cells, markers, strict=True)])
        columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        for name, optimum in optima.items():
            note = ", at the end of the range" * (name in boundary_optima)
            lines.append(f"* {name} ({CRITERIA[name]} is better): k={optimum}{note}")
        return "\n".join([*lines, self.describe_recommendation()])

    def _repr_html_(self) -> str:
        """Return the table for a notebook, with each optimum in bold. It holds no text from the input."""
        optima, rows = self.optima, ["".join(f"<th>{name}</th>" for name in ("k", *self.scores))]
        for index, count in enumerate(self.candidates):
            cells = [f"<th>{count}</th>"]
            for name, scores in self.scores.items():
                text = _format_score(scores[index])
                cells.append(f"<td><b>{text}</b></td>" if count == optima.get(name) else f"<td>{text}</td>")
            rows.append("".join(cells))
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table><p>{self.describe_recommendation()}</p>"


def _format_score(score: float) -> str:
    return "-" if np.isnan(score) else f"{score:.7g}"


def _check_candidates(candidates: Iterable[int]) -> list[int]:
    """Return the distinct candidates in increasing order."""
    counts, total = set[int](), 0
    for index, value in enumerate(candidates if np.iterable(candidates) else []):
        count = parameters.check_integer(f"candidates[{index}]", value, 1)
        total += count * (count not in counts)
        if total > parameters.MAX_CENTER_VALUES:  # Stop here: the iterable may be too long to hold.
            raise ValueError(
                f"The first {index + 1} candidates sum to {total}, above the limit of {parameters.MAX_CENTER_VALUES} "
                "center values. Pass fewer or smaller candidates."
            )
        counts.add(count)
    if not counts:
        raise ValueError(f"candidates must hold numbers of clusters, such as range(2, 31); got {candidates!r}.")
    return sorted(counts)


def select_n_clusters(
    X: Any,
    candidates: Iterable[int],
    *,
    criterion: str = CONSENSUS,
    sample_weight: Any = None,
    silhouette_sample_size: int = 3000,
    metric: str = "euclidean",
    tol: float = 1e-4,
    random_state: Any = None,
    feature_axis: FeatureAxis = None,
    columns: Sequence[str | int] | None = None,
    exclude: Sequence[str] = (),
    feature_weights: Any = None,
    nan_policy: str = "raise",
    standardize: bool = False,
    verbose: bool = False,
) -> ClusterCountSelection:
    """Cluster `X` with each number of clusters in `candidates`, score the results and recommend one.

    All candidates share three passes over the rows: one draws the sample on which their centers are fitted, and two
    score them on all rows. `standardize` adds a pass. If the recommended centers do not meet `tol` on all rows, further
    passes converge them and score them again.

    Parameters
    ----------
    X : array-like, sparse matrix, DataFrame, xarray object, Dask collection or path
    candidates : iterable of int
        The numbers of clusters to compare. For 1, only the inertia and the BIC are defined.
    criterion : {"consensus", "bic", "calinski_harabasz", "davies_bouldin", "silhouette"}, default "consensus"
        The score that chooses the recommendation. With "consensus", each of the four gives a candidate the
        reciprocal of its rank as votes; 1 is recommended if it is a candidate and has the lowest BIC.
    sample_weight : array-like or path, optional
        A non-negative weight per row, which counts like that many copies of it in every score.
    silhouette_sample_size : int, default 3000
        The silhouette is that of a random sample of this many rows, and exact if there are no more. Its time is
        quadratic in this number.
    metric : {"euclidean", "cosine"}, default "euclidean"
        With "cosine", the silhouette uses ``1 - cos``, and the other criteria describe the rows at unit length.
    tol, random_state, feature_axis, columns, exclude, feature_weights, nan_policy, standardize, verbose
        As in `KMeans`. With `standardize`, the scores describe the scaled rows.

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
    parameters.check_choice("criterion", criterion, CRITERION_CHOICES)
    parameters.check_choice("metric", metric, parameters.SCORED_METRICS)
    sample_size = parameters.check_integer("silhouette_sample_size", silhouette_sample_size, 3)
    model = KMeans(
        metric=metric,
        tol=tol,
        random_state=random_state,
        feature_axis=feature_axis,
        columns=columns,
        exclude=exclude,
        feature_weights=feature_weights,
        nan_policy=nan_policy,
        standardize=standardize,
        verbose=verbose,
    )
    job = FitJob(model, X, sample_weight)
    source = job.source
    parameters.check_cluster_count(counts[-1], source, "max(candidates)")
    parameters.check_center_values(sum(counts), source, "sum(candidates)")
    # A pass holds the centers and the sums of all candidates, so the memory plan counts them all.
    with job.open_points(sum(counts), max_clusters=counts[-1]) as points:
        clusterings = run_sweep(points, counts, float(tol), job.seed)
        parameters.check_total_weight(clusterings[0].statistics)
        score = partial(score_clusterings, points, sample_size=sample_size, seed=derive_seed(job.seed, "silhouette"))
        scores = score(clusterings)
        if (
            best := converge_best_candidate(points, clusterings, scores, score, criterion, model.max_iter, float(tol))
        ) is None:
            raise ValueError(
                f"criterion={criterion!r} is undefined for all candidates from {counts[0]} to {counts[-1]}. It needs "
                f"more rows than clusters{' and at least 2 distinct clusters' * (criterion not in ('bic', CONSENSUS))}."
            )
        check_cluster_sizes(clustering := clusterings[best])
        n_clusters = counts[best]
        model.set_params(n_clusters=n_clusters)
        job.store_clustering(points, clustering)
    return ClusterCountSelection(np.array(counts), **scores, criterion=criterion, n_clusters=n_clusters, model=model)
