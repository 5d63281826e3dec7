"""The task that improves the clusters of one region: it adds seeds, anneals the rows' labels and ranks merges."""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.regions.partition import decode_tags, relabel_tags
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.base import NO_VECTOR
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Euclidean, Metric
from daskmeans.kernels import annealing
from daskmeans.kernels.random import draw_uniforms
from daskmeans.kernels.tiles import describe_rows
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import RowSet

MAX_CLUSTER_COUNT = 4096  # per region; Ward's matrix then takes 64 MiB
_MAX_REPAIR_RATIO = 1.5  # of the clusters after seeding to those before; beyond it, seeds must cover all rows
_FRAME_CENTER_COUNT = 32  # The median of this many is near the middle of a region.


class Step(NamedTuple):
    """Add `seed_fraction` of the region's seeds, assign the rows, and sweep over them once per temperature."""

    seed_fraction: float
    temperatures: tuple[float, ...] = ()


class Task(NamedTuple):
    """A region's seeds are `seeds_per_row` times its rows plus `seeds_per_cost` times its inertia."""

    centers: Centers
    steps: tuple[Step, ...]
    seeds_per_row: float
    seeds_per_cost: float
    seed: int


class Clusters(NamedTuple):
    """Clusters of the rows that thinning has kept.

    Attributes
    ----------
    means, weights, sizes
        Per cluster. The means are in the units of the input, and the others are estimates for all rows.
    inertia
        The weighted sum of squared distances in the metric's space.
    indices, tags
        The sorted indices of the rows, and their labels and levels.
    merge_pairs, merge_costs
        The result of ``agglomerate_clusters``.
    """

    means: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray
    inertia: float
    indices: np.ndarray = np.empty(0, np.int64)
    tags: np.ndarray = np.empty(0, np.int32)
    merge_pairs: np.ndarray = np.empty((0, 2), np.int64)
    merge_costs: np.ndarray = np.empty(0)


class _Annealer:
    """Rows in float32, with their labels and the means and weights of their clusters."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray, labels: np.ndarray, means: np.ndarray) -> None:
        self.rows, self.weights, self.labels, self.means = rows, weights, labels, means
        self.cluster_weights = np.bincount(labels, weights, len(means))
        self._segment = MemoryPoints.from_rows(rows, None, Euclidean(), 1).blocks[0].whole
        self._lineage, self._costs = Centers(np.empty((0, 0)), Euclidean()), NO_VECTOR

    def compute_costs(self) -> np.ndarray:
        """Return each row's weighted cost."""
        if not len(self._costs):
            self._costs = (
                self.weights * self._segment.accumulate(self.labels, self._get_centers(), with_costs=True).costs
            )
        return self._costs

    def run_step(self, cluster_count: int, temperatures: tuple[float, ...], seed: int) -> None:
        """Drop the empty clusters, seed others up to `cluster_count`, assign the rows, and anneal their labels."""
        is_used = self.cluster_weights > 0
        previous, used_count = (is_used.cumsum(dtype=np.int32) - 1)[self.labels], int(is_used.sum())
        # A few more seeds are meant for the clusters that were missed, whose rows are few and very costly.
        seeds = self._draw_seeds(
            cluster_count - used_count, cluster_count < _MAX_REPAIR_RATIO * used_count, derive_seed(seed, "seeds")
        )
        self.means = np.concatenate([self.means[is_used], self.rows[seeds]])
        self.cluster_weights, self._costs = np.empty(len(self.means)), NO_VECTOR
        if not temperatures:
            self.labels = self._segment.get_labels(self._get_centers()).copy()
            self._update_means()
            return
        nearest = self._segment.find_nearest(self._get_centers(), min(annealing.CANDIDATE_COUNT, len(self.means)))[0]
        candidates = nearest.take(np.arange(annealing.CANDIDATE_COUNT), axis=1, mode="clip")
        # In many dimensions a single row is far from all others, so no row would list the seed of its own cluster.
        cluster_seeds = np.full(used_count, -1, np.int32)
        cluster_seeds[previous[seeds]] = used_count + np.arange(len(seeds))
        np.copyto(candidates[:, -1], cluster_seeds[previous], where=cluster_seeds[previous] >= 0)
        self.labels = nearest[:, 0].copy()
        self._update_means()
        order = np.argsort(self.labels, kind="stable")  # Rows of one cluster find their candidates in the cache.
        state = self.labels, self.means, self.cluster_weights
        annealing.anneal_rows(self.rows, self.weights, order, candidates, *state, np.array(temperatures, float), seed)
        self._update_means()

    def _draw_seeds(self, count: int, is_squared: bool, seed: int) -> np.ndarray:
        """Return up to `count` distinct rows, drawn in proportion to their cost or, if `is_squared`, its square."""
        if count <= 0:
            return np.empty(0, np.int64)
        uniforms = draw_uniforms(seed, np.arange(len(self.rows)))
        priorities = self.compute_costs() / (np.sqrt(uniforms) if is_squared else uniforms)
        return np.argsort(-priorities, kind="stable")[: min(count, np.count_nonzero(priorities))]

    def _get_centers(self) -> Centers:
        return self._lineage.derive(self.means.astype(np.float64))

    def _update_means(self) -> None:
        annealing.update_means(self.rows, self.weights, self.labels, self.means, self.cluster_weights)


class _Frame(NamedTuple):
    """An origin and a unit with which float32 resolves a region's clusters, wherever they lie."""

    metric: Metric
    origin: np.ndarray
    unit: float

    @classmethod
    def from_centers(cls, centers: Centers) -> _Frame:
        values = centers.get_scaled_values()[:: max(len(centers) // _FRAME_CENTER_COUNT, 1)]
        origin = np.median(values, axis=0)  # A mean would follow distant centers.
        lengths = np.abs(values - origin).max(axis=1)
        return cls(centers.metric, origin, 1 / (np.median(lengths) or lengths.max() or np.abs(origin).max() or 1.0))

    def convert_rows(self, rows: np.ndarray) -> np.ndarray:
        padding = -rows.shape[1] % annealing.WIDTH_MULTIPLE
        scale = NO_VECTOR if self.metric.scale is None else np.pad(self.metric.scale, (0, padding))
        output, origin = np.empty((len(rows), rows.shape[1] + padding), np.float32), np.pad(self.origin, (0, padding))
        annealing.convert_rows(describe_rows(rows), self.metric.code, scale, origin, self.unit, output)
        return output

    def restore_means(self, means: np.ndarray) -> np.ndarray:
        values = self.origin + means[:, : len(self.origin)].astype(np.float64) / self.unit
        return values if self.metric.scale is None else values / self.metric.scale


def improve_region(row_set: RowSet, tags: np.ndarray, task: Task) -> Clusters:
    """Return the region's clusters, with its seeds, after the task's steps. Clusters without rows are dropped."""
    labels, multiplicities = decode_tags(tags)
    if not len(labels):
        return Clusters(task.centers.values[:0], np.empty(0), np.empty(0), 0.0)
    frame, weights = _Frame.from_centers(task.centers), row_set.weights * multiplicities
    weight_unit = float(weights.mean())
    cost_unit = weight_unit / frame.unit / frame.unit
    rows, means = frame.convert_rows(row_set.rows), frame.convert_rows(task.centers.values)
    annealer, cluster_count, seed_count = _Annealer(rows, weights / weight_unit, labels, means), float(len(means)), 0.0
    if task.seeds_per_row:
        inertia = annealer.compute_costs().sum() * cost_unit
        seed_count = task.seeds_per_row * multiplicities.sum() + task.seeds_per_cost * inertia
        seed_count = min(seed_count, max(MAX_CLUSTER_COUNT - len(means), 0))
    for index, (seed_fraction, temperatures) in enumerate(task.steps):
        cluster_count += seed_fraction * seed_count
        annealer.run_step(math.ceil(cluster_count), temperatures, derive_seed(task.seed, index))
    is_used = annealer.cluster_weights > 0
    means, cluster_weights = annealer.means[is_used], annealer.cluster_weights[is_used]
    clusters = Clusters(
        frame.restore_means(means),
        cluster_weights * weight_unit,
        np.bincount(annealer.labels, multiplicities, len(is_used))[is_used],
        float(annealer.compute_costs().sum() * cost_unit),
        row_set.indices,
        relabel_tags(tags, is_used.cumsum() - 1, annealer.labels),
    )
    if not task.seeds_per_row:
        return clusters
    pairs, costs = annealing.agglomerate_clusters(means, cluster_weights)
    return clusters._replace(merge_pairs=pairs, merge_costs=costs * cost_unit)
