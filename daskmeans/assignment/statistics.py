"""The per-cluster totals that a pass reduces."""

from dataclasses import dataclass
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

    The feature sums are residuals from the centers unless `is_sparse`.
    """

    totals: np.ndarray
    is_sparse: bool
    omitted_count: int = 0
    partly_missing_count: int = 0

    def __sizeof__(self) -> int:
        return self.totals.nbytes

    def merge(self, other: Statistics) -> Statistics:
        return Statistics(
            self.totals + other.totals,
            self.is_sparse,
            self.omitted_count + other.omitted_count,
            self.partly_missing_count + other.partly_missing_count,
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
