"""Checks that a sample stands for all rows, before the search on it and after the first pass."""

from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.training import TrainingSet, hold_sample
from daskmeans.algorithms.lloyd import Clustering
from daskmeans.algorithms.priority import rank_rows
from daskmeans.algorithms.sampling import compute_coverage, is_sampled_by_blocks
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.base import Points
from daskmeans.points.local import MemoryPoints, assign_rows
from daskmeans.rows import RowSet

# With a smaller effective sample size, as a fraction of the rows, a few costly rows decide the result. Exponentially
# distributed costs have 1/2.
_MIN_EFFECTIVE_FRACTION = 1 / 16
# Of the variance between blocks to that of independent rows. Above it, the blocks that were not read may differ too.
_MAX_DESIGN_EFFECT = 3
_CHI_SQUARE_MARGIN = 20  # keeps chance from exceeding the design effect at few degrees of freedom

_MIN_CLUSTER_ROWS = 16  # With fewer, the sample can overstate a cluster's weight severalfold, and waste a center on it.
_MAX_STANDARD_ERRORS = 4  # Chance exceeds this in one of 30,000 clusters.
_TRAINING_BIAS_ROWS = 4  # A center that is fitted to m rows understates their cost by up to this many of m.
_MOVED_COST_RATIO = 1.5  # Rounds move the centers, which changes a cluster's mean cost by less than this.
_MAX_ESTIMATE_ERROR = 0.03  # of the inertia, as a priority sample estimates it; its noise stays below this
_MAX_FIRST_GAIN = 2e-3  # of the inertia: eight times the expected gain after a sufficient sample
_MAX_MISSED_COST = 5e-4  # of the inertia: half of the aim for the result


def _has_even_costs(weighted_costs: np.ndarray) -> bool:
    """Return whether so many rows share the inertia that favoring the costly ones would gain little."""
    shares = weighted_costs / max(weighted_costs.max(), np.finfo(float).tiny)
    return shares.sum() ** 2 >= _MIN_EFFECTIVE_FRACTION * len(shares) * np.square(shares).sum()


def _has_similar_blocks(labels: np.ndarray, block_indices: np.ndarray) -> bool:
    """Return whether the rows' clusters are independent of their blocks, by Pearson's chi-square statistic."""
    (_, blocks), cluster_count = np.unique(block_indices, return_inverse=True), labels.max() + 1
    counts = np.bincount(blocks * cluster_count + labels, minlength=(blocks.max() + 1) * cluster_count)
    counts = counts.reshape(-1, cluster_count)[:, np.bincount(labels) > 0]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(labels)
    degrees_of_freedom = (len(counts) - 1) * (len(counts[0]) - 1)
    chi_square = float(((counts - expected) ** 2 / expected).sum())
    return chi_square <= _MAX_DESIGN_EFFECT * degrees_of_freedom + _CHI_SQUARE_MARGIN


def rank_if_representative(
    points: Points, rows: RowSet, centers: Centers, n_clusters: int, seed: int
) -> TrainingSet | None:
    """Return the uniform sample `rows` as a training set, unless its costs to a pilot's `centers` rule that out."""
    labels, costs = assign_rows(rows.rows, centers)
    if not _has_even_costs(rows.weights * costs):
        return None
    if is_sampled_by_blocks(points.plan) and not _has_similar_blocks(labels, points.plan.find_blocks(rows.indices)):
        return None
    coverage = compute_coverage(labels, rows.weights, len(centers))
    sample = rank_rows(rows, labels, costs, coverage, derive_seed(seed, "sample"))
    return hold_sample(sample, points, n_clusters, seed)


class ClusterEstimates(NamedTuple):
    """Each cluster's mean cost in a sample, its standard error, and the effective number of its rows."""

    mean_costs: np.ndarray
    errors: np.ndarray
    row_counts: np.ndarray

    @classmethod
    def from_sample(cls, sample: MemoryPoints, centers: Centers) -> ClusterEstimates:
        (labels, costs), weights = sample.assign(centers), sample.blocks[0].whole.weights
        labels, costs, weights = labels.astype(np.intp), np.ascontiguousarray(costs), weights / weights.max()

        def sum_clusters(values: np.ndarray) -> np.ndarray:
            return np.bincount(labels, values, len(centers))

        totals, squares = (np.maximum(sum_clusters(each), np.finfo(float).tiny) for each in (weights, weights**2))
        mean_costs, unit = sum_clusters(weights * costs) / totals, max(costs.max(), np.finfo(float).tiny)
        errors = unit * np.sqrt(sum_clusters((weights * (costs - mean_costs[labels]) / unit) ** 2)) / totals
        return cls(mean_costs, errors, totals**2 / squares)

    def has_rare_cluster(self) -> bool:
        """Return whether a cluster rests on too few rows. An empty one shows only a lack of distinct rows."""
        return bool(((self.row_counts > 0) & (self.row_counts < _MIN_CLUSTER_ROWS)).any())

    def compute_cost_limits(self, are_centers_final: bool) -> np.ndarray:
        """Return the highest mean cost that each cluster should have on all rows."""
        if not are_centers_final:
            return _MOVED_COST_RATIO * np.maximum(self.mean_costs, np.average(self.mean_costs, weights=self.row_counts))
        bias = _TRAINING_BIAS_ROWS / np.maximum(self.row_counts, 1)
        return self.mean_costs * (1 + bias) + _MAX_STANDARD_ERRORS * self.errors


def is_underestimated(statistics: Statistics, estimate: float, sample_rows: int) -> bool:
    """Return whether the inertia of all rows shows that a priority sample missed costly rows, beyond its own bias."""
    training_bias = _TRAINING_BIAS_ROWS * len(statistics.totals) / sample_rows
    return statistics.inertia > (1 + _MAX_ESTIMATE_ERROR + training_bias) * estimate


def has_moved_far(clustering: Clustering) -> bool:
    """Return whether the update on all rows gains far more than the noise of a sufficient sample explains."""
    return clustering.gain > _MAX_FIRST_GAIN * clustering.inertia


def has_missed_costly_rows(statistics: Statistics, cost_limits: np.ndarray) -> bool:
    """Return whether the clusters of all rows exceed their `cost_limits` by enough to matter."""
    excess = np.maximum(statistics.costs - statistics.weights * cost_limits, 0)
    return excess.sum() > _MAX_MISSED_COST * statistics.inertia
