"""The bounds on cluster sizes, and the check that they are feasible."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np


class SizeBounds(NamedTuple):
    """The least and the greatest row count of a cluster. A `maximum` of None is no bound."""

    minimum: int
    maximum: int | None

    @classmethod
    def from_parameters(cls, min_cluster_size: Any, max_cluster_size: Any) -> SizeBounds | None:
        for name, value, least in ("min_cluster_size", min_cluster_size, 0), ("max_cluster_size", max_cluster_size, 1):
            is_integer = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (is_integer and value >= least):
                raise ValueError(f"{name} must be None or an integer of at least {least}, but is {value!r}.")
        if max_cluster_size is None:
            return cls(int(min_cluster_size), None) if min_cluster_size else None
        if (min_cluster_size or 0) > max_cluster_size:
            raise ValueError(f"min_cluster_size={min_cluster_size} exceeds max_cluster_size={max_cluster_size}.")
        return cls(int(min_cluster_size or 0), int(max_cluster_size))

    def check_row_count(
        self, row_count: int, n_clusters: int, *, may_omit: bool = False, omitted_count: int = 0
    ) -> None:
        """Refuse bounds that `row_count` rows cannot meet. If `may_omit`, a pass can still lower that count."""
        if self.minimum * n_clusters > row_count:
            parameter = f"min_cluster_size={self.minimum}"
        elif self.maximum is not None and self.maximum * n_clusters < row_count and not may_omit:
            parameter = f"max_cluster_size={self.maximum}"
        else:
            return
        omission = f" (after omitting {omitted_count})" if omitted_count else ""
        raise ValueError(
            f"{parameter} is infeasible for n_samples={row_count}{omission} and n_clusters={n_clusters}: "
            f"min_cluster_size must be at most {row_count // n_clusters}, "
            f"and max_cluster_size at least {-(-row_count // n_clusters)}."
        )

    def scale_limits(self, sample_count: int, row_count: int) -> tuple[int, int]:
        """Return the minimum and a finite maximum for `sample_count` of `row_count` rows, rounded outwards."""
        maximum = min(self.maximum or row_count, row_count)
        return self.minimum * sample_count // row_count, -(-maximum * sample_count // row_count)

    def count_violations(self, sizes: np.ndarray) -> int:
        """Return the sum of the rows by which clusters exceed or miss the bounds."""
        total = int(sizes.sum())
        return int(np.abs(sizes - sizes.clip(*self.scale_limits(total, total))).sum())
