"""Lloyd's algorithm under size bounds on rows in memory, with an optimal assignment in each iteration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.balancing.transport import Duals, Routing, solve_transport
from daskmeans.algorithms.lloyd import Clustering, build_clustering
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.candidates import Candidates
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.assignment.statistics import Statistics
from daskmeans.kernels.moves import extrapolate_centers
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import Reduction
from daskmeans.points.local import MemoryPoints
from daskmeans.points.pool import map_threads
from daskmeans.points.segment import Segment
from daskmeans.rows import RowSet

_MARGIN_FACTOR = 3  # The offsets seldom shift by more than this many times their last shift.
# In mean costs. Most problems end within the first few; the others have groups of rows that are far apart.
_SHIFT_LIMITS = (1, 1, 2, 2, 4, 4, 8, 16, 64, 1024, np.inf)
_MAX_GAIN_RATIO = 8  # of an iteration with momentum to the next update, where the assignments are optimal
_TIE_TOLERANCE = 2.0**-44  # relative to a score and its offset: above their accumulated rounding
_MAX_TIED_FRACTION = 1e-3  # of the rows: duplicates whose perturbations round to the same score
_NARROW_ROUNDS = 2  # enough for most data without duplicates
_MAX_LISTING_ROUNDS = 30  # Each lists three new candidates per row; a few suffice unless most rows are duplicates.


class Solution(NamedTuple):
    """Feasible `labels` of a sample, with their statistics and offsets."""

    clustering: Clustering
    duals: Duals
    labels: np.ndarray
    shift_range: float  # of the last change of the offsets


def _sum_labeled_rows(segment: Segment, argument: tuple[Centers, np.ndarray]) -> Statistics:
    centers, labels = argument
    labels = labels[segment.positions.start : segment.positions.stop]
    return segment.accumulate(labels, centers, with_totals=True).statistics


class BoundedSample:
    """Valid `rows`, drawn uniformly from `row_count` rows, with the `bounds` scaled to their number."""

    def __init__(self, rows: RowSet, row_count: int, bounds: SizeBounds, metric: Metric, n_clusters: int) -> None:
        weights = rows.weights if rows.weights.any() and not (rows.weights == 1).all() else None
        self.rows, self.n_clusters = rows, n_clusters
        self.points = MemoryPoints.from_rows(rows.rows, weights, metric, n_clusters)
        self.limits = bounds.scale_limits(len(self), row_count)

    def __len__(self) -> int:
        return len(self.rows.indices)

    def list_candidates(self, centers: Centers, duals: Duals, labels: np.ndarray) -> Candidates:
        """Return each row's candidates. They include its entry of `labels`."""
        candidates, centers = Candidates.allocate(len(self), self.n_clusters), centers.apply_offsets(duals.offsets)

        def fill_segment(segment: Segment) -> None:
            part = slice(segment.positions.start, segment.positions.stop)
            candidates.select(part).fill(segment.rows, self.rows.indices[part], centers, labels[part])

        for _ in map_threads(fill_segment, self.points.list_segments()):
            pass
        return candidates

    def _route(
        self, candidates: Candidates, duals: Duals, max_margin: float = np.inf, max_shift: float = np.inf
    ) -> Routing:
        sizes = np.bincount(candidates.labels[:, 0], minlength=self.n_clusters)
        routing = solve_transport(candidates, 1, sizes, duals, self.limits, max_margin, max_shift)
        if not (routing.is_optimal or routing.is_limited) and max_margin < np.inf:
            return self._route(candidates, duals, max_shift=max_shift)
        if not (routing.is_optimal or routing.is_limited or self._is_feasible(routing.sizes)):
            raise ValueError("The costs of rows to distant centers overflow float64. Scale down the values of X.")
        return routing

    def _is_feasible(self, sizes: np.ndarray) -> bool:
        return bool(self.limits[0] <= sizes.min() and sizes.max() <= self.limits[1])

    def _solve(
        self, centers: Centers, duals: Duals, candidates: Candidates, max_margin: float = np.inf
    ) -> tuple[Duals, np.ndarray, float]:
        """Return duals, feasible labels and the last shifts' range. `candidates` must include feasible labels.

        A few candidates describe the problem only near the offsets under which they were listed, and a distant one
        would set far too large an offset. So the shifts have a limit, and new candidates are added while it binds.
        """
        first, first_offsets = candidates, duals.offsets
        cost = 0.0  # With a row for each pair of clusters, some required candidate is near enough without a limit.
        if len(self) < self.n_clusters**2:
            cost = max(float((first.scores[:, 0] - first_offsets[first.labels[:, 0]]).mean()), 0.0)
        for factor in _SHIFT_LIMITS:
            routing = self._route(candidates, duals, max_margin, factor * cost if cost else np.inf)
            duals, labels, max_margin = routing.duals, routing.get_labels(candidates), np.inf
            if not routing.is_limited:
                break
            listed = self.list_candidates(centers, duals, labels)
            scores = np.maximum(first.scores + (duals.offsets - first_offsets)[first.labels], listed.scores[:, :1])
            scores[(first.labels[:, :, None] == listed.labels[:, None]).any(axis=2)] = np.inf
            candidates = Candidates(np.hstack([listed.labels, first.labels]), np.hstack([listed.scores, scores]))
        return duals, labels, float(np.ptp(routing.shifts))

    def _summarize(self, centers: Centers, labels: np.ndarray, history: tuple) -> Clustering:
        reduction = Reduction("balancing", _sum_labeled_rows, Statistics.merge, (centers, labels))
        return build_clustering(centers, self.points.map_reduce(reduction), history)

    def assign(self, centers: Centers, duals: Duals, previous: Solution | None = None) -> Solution:
        """Return the best labels among each row's candidates, which include those of a feasible assignment."""
        history: tuple[tuple[float, float], ...] = ()
        if previous is None:
            labels, max_margin = np.arange(len(self), dtype=np.int32) % self.n_clusters, np.inf
        else:
            labels, history = previous.labels, previous.clustering.history
            max_margin = _MARGIN_FACTOR * previous.shift_range or np.inf
        candidates = self.list_candidates(centers, duals, labels)
        duals, labels, shift_range = self._solve(centers, duals, candidates, max_margin)
        return Solution(self._summarize(centers, labels, history), duals, labels, shift_range)

    def optimize_labels(self, solution: Solution) -> tuple[Solution, Candidates]:
        """List candidates and solve in turn until no row prefers another center. Also returns the last candidates."""
        clustering, duals, labels, shift_range = solution
        for round_index in range(_MAX_LISTING_ROUNDS + 1):
            candidates = self.list_candidates(clustering.centers, duals, labels)
            if round_index == _MAX_LISTING_ROUNDS or _has_no_better_candidate(candidates, labels, duals):
                break
            if round_index >= _NARROW_ROUNDS:
                candidates = self._add_random_candidates(candidates, clustering.centers, duals, round_index)
            duals, labels, shift_range = self._solve(clustering.centers, duals, candidates)
        if round_index:
            clustering = self._summarize(clustering.centers, labels, clustering.history[:-1])
        return Solution(clustering, duals, labels, shift_range), candidates

    def _add_random_candidates(self, candidates: Candidates, centers: Centers, duals: Duals, seed: int) -> Candidates:
        """Duplicate rows list the same few centers. Without edges to the others, the offsets can oscillate."""
        labels = (draw_uniforms(derive_seed(seed), self.rows.indices) * self.n_clusters).astype(np.int32)
        pairs = zip(candidates, self.list_candidates(centers, duals, labels), strict=True)
        return Candidates(*(np.column_stack([listed, added[:, -1]]) for listed, added in pairs))

    def _relocate_empty_clusters(self, solution: Solution) -> np.ndarray:
        """Return the updated centers, with each empty one on the row of highest score of another cluster."""
        (centers, statistics, update, *_), labels = solution.clustering, solution.labels
        costs = self.points.blocks[0].whole.accumulate(labels, centers, with_costs=True).costs
        order = np.argsort(-(costs + solution.duals.offsets[labels]), kind="stable")
        empty, values = np.flatnonzero(statistics.sizes == 0), update.values.copy()
        rows = order[np.sort(np.unique(labels[order], return_index=True)[1])[: len(empty)]]
        values[empty[: len(rows)]] = self.points.build_centers(self.rows.select(rows).rows).values
        return values

    def run_lloyd(
        self, solution: Solution, max_iter: int, tol: float, observe: Callable[[Clustering], bool] | None = None
    ) -> Solution:
        """Update the centers at most `max_iter` times, until an update would gain at most `tol` times the inertia."""
        metric, steps = self.points.metric, np.zeros_like(solution.clustering.centers.values)
        last_gain = np.inf
        for _ in range(max_iter):
            clustering = solution.clustering
            if (observe is not None and observe(clustering)) or clustering.inertia == 0:
                break
            # New candidates can gain much more than new centers, so the last iteration must have gained little too.
            has_empty_clusters = not clustering.statistics.sizes.all()
            if max(clustering.gain, last_gain / _MAX_GAIN_RATIO) <= tol * clustering.inertia and not has_empty_clusters:
                break
            values, has_momentum = clustering.update.values, bool(steps.any())
            if has_empty_clusters:
                values, has_momentum, steps[:] = self._relocate_empty_clusters(solution), False, 0
            elif metric.is_geometric:
                values = metric.project(extrapolate_centers(clustering.centers.values, values, steps))
            trial = self.assign(clustering.centers.derive(values), solution.duals, solution)
            if trial.clustering.inertia < clustering.inertia:
                solution, last_gain = trial, clustering.inertia - trial.clustering.inertia
            elif has_momentum:
                steps[:] = 0
            else:  # This is a fixed point, or the weights, which the assignment ignores, have raised the inertia.
                break
        return solution


def _has_no_better_candidate(candidates: Candidates, labels: np.ndarray, duals: Duals) -> bool:
    rows = np.flatnonzero(candidates.labels[:, 0] != labels)
    if len(rows) > len(duals.offsets) + _MAX_TIED_FRACTION * len(labels):
        return False
    moved, labels = candidates.select(rows), labels[rows]
    scores = moved.scores[moved.labels == labels[:, None]]
    magnitudes = np.abs(scores) + np.abs(duals.offsets[labels]) + np.abs(duals.offsets[moved.labels[:, 0]])
    return bool((scores - moved.scores[:, 0] <= _TIE_TOLERANCE * magnitudes).all())
