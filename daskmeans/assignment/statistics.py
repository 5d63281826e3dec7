"""The per-cluster totals that a pass reduces."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from daskmeans.assignment.base import NO_VECTOR
from daskmeans.assignment.centers import Centers
from daskmeans.kernels.costs import COST_COLUMN, COUNT_COLUMN, SCALAR_COLUMN_COUNT, WEIGHT_COLUMN
from daskmeans.kernels.moves import compute_means


class Update(NamedTuple):
    values: np.ndarray
    gains: np.ndarray  # per cluster: the inertia that the move saves with the labels unchanged
    means: np.ndarray  # in the data's units, before the metric's projection


@dataclass(frozen=True, eq=False, slots=True)
class Statistics:
    """A totals table as the kernels fill it, and the counts of omitted rows.

    The feature sums are residuals from the centers unless `is_sparse`. `missing_counts` has, per feature, the number of
    partly missing dense rows that lack it, or is None if there is no such row.
    """

    totals: np.ndarray
    is_sparse: bool
    omitted_count: int = 0
    partly_missing_count: int = 0
    missing_counts: np.ndarray | None = None

    def __sizeof__(self) -> int:
        return self.totals.nbytes

    def merge(self, other: Statistics) -> Statistics:
        left, right = self.missing_counts, other.missing_counts
        return Statistics(
            self.totals + other.totals,
            self.is_sparse,
            self.omitted_count + other.omitted_count,
            self.partly_missing_count + other.partly_missing_count,
            left if right is None else right if left is None else left + right,
        )

    @property
    def weights(self) -> np.ndarray:
        return self.totals[:, WEIGHT_COLUMN - SCALAR_COLUMN_COUNT]

    @property
    def costs(self) -> np.ndarray:
        return self.totals[:, COST_COLUMN - SCALAR_COLUMN_COUNT]

    @property
    def sizes(self) -> np.ndarray:
        return self.totals[:, COUNT_COLUMN - SCALAR_COLUMN_COUNT].astype(np.int64)

    @property
    def inertia(self) -> float:
        return float(self.costs.sum())

    def compute_update(self, centers: Centers) -> Update:
        """Return the best centers for the labels that `centers` gave. A cluster without weight keeps its center."""
        metric = centers.metric
        scale = NO_VECTOR if metric.scale is None else metric.scale
        means, gains = compute_means(self.totals, centers.values, scale, self.is_sparse)
        if metric.is_euclidean:
            return Update(means, gains, means)
        values = metric.project(means)
        return Update(values, self.weights * metric.compute_gains(means, centers.values, values), means)


class CompactStatistics(NamedTuple):
    """Statistics for rows that reach few of very many clusters, without a k x d table per segment.

    Each of `pieces` has the indices of some clusters and their statistics. Pieces are only collected until they have
    as many entries as a table, and then added to `table` in order, so the sums depend on the order of merging alone.
    """

    n_clusters: int
    table: Statistics | None
    pieces: list[tuple[np.ndarray, Statistics]]

    def merge(self, other: CompactStatistics) -> CompactStatistics:
        table = self.table.merge(other.table) if self.table and other.table else self.table or other.table
        merged = CompactStatistics(self.n_clusters, table, self.pieces + other.pieces)
        if sum(len(clusters) for clusters, _ in merged.pieces) < self.n_clusters:
            return merged
        return CompactStatistics(self.n_clusters, merged.expand(), [])

    def expand(self) -> Statistics:
        parts = [part for _, part in self.pieces]
        if self.table is None:
            totals = np.zeros((self.n_clusters, parts[0].totals.shape[1]))
        else:
            totals, parts = self.table.totals.copy() if parts else self.table.totals, [*parts, self.table]
        for clusters, part in self.pieces:
            totals[clusters] += part.totals
        counts = reduce(Statistics.merge, (replace(part, totals=NO_VECTOR) for part in parts))
        return replace(counts, totals=totals)
