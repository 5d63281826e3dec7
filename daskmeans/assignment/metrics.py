"""One class per metric: everything that is particular to it, except the costs that the kernels compute."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from daskmeans.kernels import tiles

# KL centers stay above this fraction of their mean coordinate, so that every divergence is finite.
_KL_RELATIVE_FLOOR = 1e-10
_KL_ABSOLUTE_FLOOR = 1e-100  # for a center of zeros


@dataclass(frozen=True, eq=False)
class Metric:
    """The cost of a row to a center. Each feature is first divided by its entry of `deviations`.

    Attributes
    ----------
    code
        The constant that selects the cost in the kernels.
    is_euclidean
        The cost is the squared distance between the rows themselves, and a cluster's best center is its mean.
    is_geometric
        The cost is proportional to a squared Euclidean distance, so the triangle inequality applies.
    accepts_negative_values, accepts_zero_rows
        The domain of rows and centers.
    """

    name: ClassVar[str]
    code: ClassVar[int]
    is_euclidean: ClassVar[bool] = False
    is_geometric: ClassVar[bool] = True
    accepts_negative_values: ClassVar[bool] = True
    accepts_zero_rows: ClassVar[bool] = True

    deviations: np.ndarray | None = None

    @cached_property
    def scale(self) -> np.ndarray | None:
        return None if self.deviations is None else 1 / self.deviations

    def select_features(self, features: np.ndarray) -> Self:
        return self if self.deviations is None else replace(self, deviations=self.deviations[features])

    def convert_rows[Rows](self, rows: Rows) -> Rows:
        """Return float64 `rows` in the units of the centers."""
        return rows

    def project(self, means: np.ndarray) -> np.ndarray:
        """Return the best valid center for each row of `means`."""
        return means

    def compute_gains(self, means: np.ndarray, centers: np.ndarray, new_centers: np.ndarray) -> np.ndarray:
        """Return the cost per unit weight that clusters save by moving to `new_centers`, their projected `means`."""
        shifts = (new_centers - centers) * (1.0 if self.scale is None else self.scale)
        return np.einsum("ij,ij->i", shifts, shifts)

    def convert_to_squares[Costs: (float, np.ndarray)](self, costs: Costs) -> Costs:
        """Return the squared Euclidean distances that the `costs` of a geometric metric stand for."""
        return costs

    def convert_to_distances(self, costs: np.ndarray) -> np.ndarray:
        """Return the distances that ``transform`` and ``assign`` report."""
        return np.sqrt(costs) if self.is_euclidean else costs

    def count_dimensions(self, feature_count: int) -> int:
        """Return the degrees of freedom of a center."""
        return feature_count


class Euclidean(Metric):
    """The squared Euclidean distance."""

    name, code = "euclidean", tiles.EUCLIDEAN
    is_euclidean = True


class Cosine(Metric):
    """``1 - cos``, which is half the squared distance between the rows at unit length."""

    name, code = "cosine", tiles.COSINE
    accepts_zero_rows = False

    def convert_rows[Rows](self, rows: Rows) -> Rows:
        from sklearn.preprocessing import normalize

        return normalize(rows)

    def project(self, means: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(means, axis=1, keepdims=True)
        # Every direction is equally good for rows that cancel.
        return np.divide(means, norms, out=np.full_like(means, means.shape[1] ** -0.5), where=norms > 0)

    def compute_gains(self, means: np.ndarray, centers: np.ndarray, new_centers: np.ndarray) -> np.ndarray:
        return super().compute_gains(means, centers, new_centers) * np.linalg.norm(means, axis=1) / 2

    def convert_to_squares[Costs: (float, np.ndarray)](self, costs: Costs) -> Costs:
        return 2 * costs

    def count_dimensions(self, feature_count: int) -> int:
        return max(feature_count - 1, 1)


class KullbackLeibler(Metric):
    """The generalized Kullback-Leibler divergence."""

    name, code = "kl", tiles.KL
    is_geometric = accepts_negative_values = False

    def project(self, means: np.ndarray) -> np.ndarray:
        return np.maximum(means, _KL_RELATIVE_FLOOR * np.abs(means).mean(axis=1, keepdims=True) + _KL_ABSOLUTE_FLOOR)

    def compute_gains(self, means: np.ndarray, centers: np.ndarray, new_centers: np.ndarray) -> np.ndarray:
        shifts = new_centers - centers
        is_small = np.abs(shifts) < centers / 2
        logarithms = np.where(is_small, np.log1p(shifts / centers * is_small), np.log(new_centers / centers))
        return np.maximum((new_centers * logarithms - shifts).sum(axis=1), 0)


METRICS: dict[str, type[Metric]] = {each.name: each for each in (Euclidean, Cosine, KullbackLeibler)}
