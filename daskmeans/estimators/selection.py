"""Comparison of numbers of clusters."""

from dataclasses import dataclass

import numpy as np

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
        for name in ("inertia", *CRITERIA):
            cells = ["-" if np.isnan(score) else f"{score:.7g}" for score in getattr(self, name)]
            markers = [" *" if count == optima.get(name) else "  " for count in self.candidates]
            columns.append([f"{name}  ", *map(str.__add__, cells, markers)])
        columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        for name, optimum in optima.items():
            note = ", at the end of the range" * (name in boundary_optima)
            lines.append(f"* {name} ({CRITERIA[name]} is better): k={optimum}{note}")
        return "\n".join([*lines, f"Recommended by {self.criterion}: n_clusters={self.n_clusters}"])
