"""One run under size bounds: the unbounded run, then growing samples, and then all rows."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.balancing.boundary import count_boundary_rows
from daskmeans.algorithms.balancing.sample import BoundedSample, Solution
from daskmeans.algorithms.balancing.search import reallocate_centers, search_swaps
from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.balancing.streaming import BoundedPasses, PassState, estimate_state
from daskmeans.algorithms.balancing.transport import Duals, separate_offsets
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.lloyd import Clustering, Observer
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.candidates import BalancedCenters, MovedRows
from daskmeans.assignment.centers import Centers
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import Points, Reduction
from daskmeans.points.local import assign_rows
from daskmeans.points.segment import Segment
from daskmeans.rows import RowSet, RowShape, concatenate_row_sets

MAX_SAMPLE_ROWS = 2**20
_PROBLEM_ROW_BYTES = 256  # a row's candidates and moves in the transportation problem
_CENTER_COPIES = 16  # centers, totals, updates and packed forms of the unbounded, the current and a trial solution
_MAX_SAMPLE_BYTES = 192 * 2**20  # of rows; joining the pieces doubles it briefly
_MIN_SAMPLE_ROWS_PER_CENTER = 4
_RANGE_COUNT, _MAX_RANGE_FRACTION = 32, 0.1  # Ranges replace a pass only if they skip most blocks.
_MAX_RANGE_DEVIATIONS = 5  # of the chi-squared statistic of the ranges' cluster sizes

_SEARCH_ROWS_PER_CENTER, _MIN_SEARCH_ROWS = 100, 1000
_LEVEL_FACTOR = 4  # between the row counts of successive samples
_LEVEL_TOLERANCE = 0.01  # of k / rows: converging beyond a fraction of the sampling error gains nothing
_MIN_LEVEL_TOLERANCE, _MAX_LEVEL_ITERATIONS = 1e-5, 100
_MIN_SEARCH_ITERATIONS, _MAX_SEARCH_ITERATIONS = 20, 300
_SAMPLE_TOLERANCE_FACTOR = 0.3  # of tol: under bounds, slow convergence hides gains of many times the next one
_PASS_TOLERANCE_FACTOR = 5  # of tol, for "auto": an update costs up to two passes
_SEPARATION = 1e-6  # of the mean cost: far above the perturbation of scores


def _count_sample_rows(shape: RowShape, n_clusters: int) -> int:
    affordable_count = min(MAX_SAMPLE_ROWS, int(_MAX_SAMPLE_BYTES / shape.row_bytes))
    return max(affordable_count, _MIN_SAMPLE_ROWS_PER_CENTER * n_clusters)


def estimate_bounded_bytes(shape: RowShape, n_clusters: int) -> float:
    """Return the client's memory for the sample, the transportation problem and the centers."""
    sample_bytes = min(_count_sample_rows(shape, n_clusters), shape.row_count) * shape.row_bytes
    problem_bytes = min(count_boundary_rows(n_clusters), shape.row_count) * _PROBLEM_ROW_BYTES
    return sample_bytes + max(sample_bytes, problem_bytes) + _CENTER_COPIES * 8 * n_clusters * shape.feature_count


class BoundedRun(NamedTuple):
    """`is_automatic` lets the centers converge on samples, and `may_swap` lets them change their regions too."""

    points: Points
    bounds: SizeBounds
    is_automatic: bool
    may_swap: bool
    max_iter: int
    tol: float
    seed: int
    observe: Observer | None

    def run(self, run_unbounded: Callable[[Checkpoint, Observer], Clustering], checkpoint: Checkpoint) -> Clustering:
        """Return the result of `run_unbounded` if it meets the bounds, and otherwise continue from it."""
        if state := checkpoint.restore():
            unbounded = Clustering.unpack(state, self.points)
        else:
            unbounded = run_unbounded(checkpoint.enter("unbounded"), self._observe_unbounded)
            self._check_row_count(unbounded)
            if not self.bounds.count_violations(unbounded.statistics.sizes):
                return unbounded
            checkpoint.save(**unbounded.pack())
        self.points.latest_labels = None
        row_count = int(unbounded.statistics.sizes.sum())
        sample_count = _count_sample_rows(self.points.shape, len(unbounded.centers))
        if row_count <= sample_count:
            return self._fit_in_memory(unbounded, row_count)
        return self._fit_by_passes(unbounded, row_count, sample_count, checkpoint.enter("passes"))

    def _check_row_count(self, clustering: Clustering) -> None:
        statistics, n_clusters = clustering.statistics, len(clustering.centers)
        self.bounds.check_row_count(int(statistics.sizes.sum()), n_clusters, omitted_count=statistics.omitted_count)

    def _observe_unbounded(self, clustering: Clustering) -> bool:
        self._check_row_count(clustering)
        return self.observe is not None and self.observe(clustering)

    def _fit_levels(self, whole: BoundedSample, row_count: int, centers: Centers) -> Solution:
        """Fit nested subsets of a sample of `row_count` rows, and return a solution on the `whole` sample.

        Each subset's offsets leave few rows for the next one's transportation problem to move.
        """
        n_clusters, rows, total = len(centers), whole.rows, len(whole)
        counts = [max(_SEARCH_ROWS_PER_CENTER * n_clusters, _MIN_SEARCH_ROWS)]
        while 2 * counts[-1] <= total:
            counts.append(_LEVEL_FACTOR * counts[-1])
        uniforms = draw_uniforms(derive_seed(self.seed, "levels"), rows.indices)
        centers, duals = centers.derive(centers.values), Duals(np.zeros(n_clusters))
        for level, count in enumerate([*counts[:-1], total]):
            sample = whole
            if count < total:
                subset = rows.select(np.flatnonzero(uniforms < count / total))
                sample = BoundedSample(subset, row_count, self.bounds, centers.metric, n_clusters)
            is_searched = self.may_swap and level == 0
            solution = sample.assign(reallocate_centers(sample, centers, self.seed) if is_searched else centers, duals)
            if self.is_automatic and (is_searched or count < row_count):
                tol = max(_LEVEL_TOLERANCE * n_clusters / count, _MIN_LEVEL_TOLERANCE)
                solution = sample.run_lloyd(solution, _MAX_LEVEL_ITERATIONS, tol)
                if is_searched:
                    solution = search_swaps(sample, solution, _count_search_iterations(count, total), self.seed)
                centers = solution.clustering.get_updated_centers()
            duals = solution.duals
        return solution

    def _fit_in_memory(self, unbounded: Clustering, row_count: int) -> Clustering:
        rows = _draw_uniform_rows(self.points, 1.0, self.seed)
        sample = BoundedSample(rows, row_count, self.bounds, self.points.metric, len(unbounded.centers))
        solution = self._fit_levels(sample, row_count, unbounded.centers)
        solution = solution._replace(clustering=solution.clustering._replace(history=solution.clustering.history[-1:]))
        tol = self.tol * (_SAMPLE_TOLERANCE_FACTOR if self.is_automatic else 1)
        solution = sample.run_lloyd(solution, self.max_iter, tol, self.observe)
        (clustering, (offsets, _), labels, _), candidates = sample.optimize_labels(solution)
        is_moved, statistics = labels != candidates.labels[:, 0], clustering.statistics
        max_gap = _SEPARATION * statistics.inertia / statistics.weights.sum()
        centers = BalancedCenters(
            clustering.centers.apply_offsets(offsets),
            separate_offsets(candidates, labels, offsets, max_gap),
            MovedRows(rows.indices[is_moved], labels[is_moved]),
        )
        return clustering._replace(centers=centers, statistics=replace(unbounded.statistics, totals=statistics.totals))

    def _fit_by_passes(
        self, unbounded: Clustering, row_count: int, sample_count: int, checkpoint: Checkpoint
    ) -> Clustering:
        points, centers = self.points, unbounded.centers

        @functools.cache
        def get_sample() -> BoundedSample:
            rows = _read_ranges(points, unbounded, sample_count)
            rows = rows or _draw_uniform_rows(points, sample_count / row_count, self.seed)
            return BoundedSample(rows, row_count, self.bounds, points.metric, len(centers))

        if arrays := checkpoint.restore():
            state = PassState.unpack(arrays, points)
        else:
            state = estimate_state(get_sample(), self._fit_levels(get_sample(), row_count, centers))
            get_sample.cache_clear()  # Only data with many duplicates need it again.
        tol = self.tol * (_PASS_TOLERANCE_FACTOR if self.is_automatic else 1)
        passes = BoundedPasses(points, row_count, self.bounds, get_sample, self.max_iter, tol, self.seed, self.observe)
        return passes.run(state, checkpoint)


def _count_search_iterations(search_rows: int, sample_rows: int) -> int:
    """Return the iterations on the smallest subset that cost as much as four on the whole sample."""
    return min(max(4 * sample_rows // search_rows, _MIN_SEARCH_ITERATIONS), _MAX_SEARCH_ITERATIONS)


def _draw_segment_rows(segment: Segment, request: tuple[Centers, float, int]) -> list[RowSet]:
    unit_center, fraction, seed = request
    indices = segment.get_indices()
    selection = np.flatnonzero(segment.find_valid_rows(unit_center) & (draw_uniforms(seed, indices) < fraction))
    return [RowSet(indices[selection], *segment.take(selection))]


def _draw_uniform_rows(points: Points, fraction: float, seed: int) -> RowSet:
    """Draw `fraction` of the valid rows, whatever their weights, in one pass."""
    request = points.build_unit_centers(1), fraction, derive_seed(seed, "uniform")
    reduction = Reduction("sample", _draw_segment_rows, operator.add, request, is_gathered=True)
    return concatenate_row_sets(points.map_reduce(reduction))


def _read_ranges(points: Points, unbounded: Clustering, sample_count: int) -> RowSet | None:
    """Return the valid rows of evenly spaced ranges, if they hold each unbounded cluster in its true proportion."""
    if sample_count > _MAX_RANGE_FRACTION * points.row_count:
        return None
    starts = np.arange(_RANGE_COUNT) * (points.row_count // _RANGE_COUNT)
    rows = points.take((starts[:, None] + np.arange(sample_count // _RANGE_COUNT + 1)).ravel())
    labels, sizes = assign_rows(rows.rows, unbounded.centers)[0], unbounded.statistics.sizes
    counts = np.bincount(labels + 1, minlength=len(sizes) + 1)[1:]
    expected = sizes * (counts.sum() / sizes.sum())
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    if 2 * counts.sum() < sample_count or statistic > len(sizes) + _MAX_RANGE_DEVIATIONS * math.sqrt(2 * len(sizes)):
        return None
    return rows if counts.sum() == len(labels) else rows.select(np.flatnonzero(labels >= 0))
