"""What the algorithms need to know about a metric, beyond the costs that the kernels compute."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskmeans.kernels.rows import COSINE, EUCLIDEAN, KL

METRIC_CODES = {"euclidean": EUCLIDEAN, "cosine": COSINE, "kl": KL}

# KL centers stay above this fraction of their mean coordinate, so that every divergence is finite.
_KL_RELATIVE_FLOOR = 1e-10
_KL_ABSOLUTE_FLOOR = 1e-100


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric by name. Each feature is divided by its entry of `deviations` before distances are taken."""

    name: str = "euclidean"
    deviations: np.ndarray | None = None

    @cached_property
    def scale(self) -> np.ndarray | None:
        return None if self.deviations is None else 1 / self.deviations

    def project(self, means: np.ndarray) -> np.ndarray:
        """Return the best valid center for each row of `means`."""
        if self.name == "cosine":
            norms = np.linalg.norm(means, axis=1, keepdims=True)
            # Every direction is equally good for rows that cancel.
            return np.divide(means, norms, out=np.full_like(means, means.shape[1] ** -0.5), where=norms > 0)
        if self.name == "kl":
            return np.maximum(
                means, _KL_RELATIVE_FLOOR * np.abs(means).mean(axis=1, keepdims=True) + _KL_ABSOLUTE_FLOOR
            )
        return means

    def compute_gains(self, means: np.ndarray, centers: np.ndarray, new_centers: np.ndarray) -> np.ndarray:
        """Return the cosine or KL cost per unit weight that clusters save by moving to their projected `means`."""
        shifts = new_centers - centers
        if self.name == "kl":
            is_small = np.abs(shifts) < centers / 2
            logarithms = np.where(is_small, np.log1p(shifts / centers * is_small), np.log(new_centers / centers))
            return np.maximum((new_centers * logarithms - shifts).sum(axis=1), 0)
        return np.einsum("ij,ij->i", shifts, shifts) * np.linalg.norm(means, axis=1) / 2
