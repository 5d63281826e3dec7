"""The per-cluster totals that a pass reduces."""

from dataclasses import dataclass

import numpy as np

from daskmeans.kernels.costs import COST_COLUMN, COUNT_COLUMN, SCALAR_COLUMN_COUNT, WEIGHT_COLUMN
from daskmeans.points.centers import Centers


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

    def compute_means(self, centers: Centers) -> np.ndarray:
        """Return the weighted mean of each cluster in the data's units, or its center if it has no weight."""
        weights = self.weights[:, None]
        means = self.totals[:, : centers.values.shape[1]] / np.where(weights > 0, weights, 1.0)
        if centers.metric.scale is not None:
            means /= centers.metric.scale
        if self.is_sparse:
            return np.where(weights > 0, means, centers.values)
        means += centers.values
        return means
