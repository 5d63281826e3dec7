"""Passes over more rows than a sample holds. They refine the centers and offsets, then meet the bounds exactly."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from daskmeans.algorithms.balancing.boundary import BoundaryRows, Labeling, estimate_quantiles, scan_boundary
from daskmeans.algorithms.balancing.sample import BoundedSample, Solution
from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.balancing.transport import Duals, Routing, solve_transport
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.lloyd import Clustering, Observer, build_clustering
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.candidates import NO_MOVED_ROWS, BalancedCenters, MovedRows
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.kernels.balancing.candidates import CANDIDATE_COUNT, recover_costs
from daskmeans.kernels.costs import COST_COLUMN, COUNT_COLUMN, SCALAR_COLUMN_COUNT, WEIGHT_COLUMN
from daskmeans.points.base import Points
from daskmeans.points.scans import RowValues

_MAX_MISMATCH = 0.01  # of the rows, whose final labels may differ from their predictions
# Of the rows. If more have to move, the means of the pass are not those of feasible clusters, and the centers stay.
_MAX_UPDATE_IMBALANCE = 0.15
_FIRST_SHIFT_LIMIT = 0.25  # of the mean cost: about the margin up to which a row's candidates are complete
_MAX_CORRECTION_PASSES = 6  # A correction across a gap can overshoot, and then needs two or three more.


class PassState(NamedTuple):
    """What the next pass starts from.

    Attributes
    ----------
    duals, quantiles, demands, moved_rows
        The labeling of the next pass.
    correction_count
        The passes since the centers last moved.
    least_imbalance, best_duals
        The fewest rows that any of those passes had to move, and its duals.
    sample_imbalance
        The rows that the very first pass had to move, which measures the error of offsets from the sample.
    best_inertia
        The inertia of the previous centers, within the bounds.
    is_stopped, is_forced
        Whether the centers are final, and whether the offsets are final too. Passes then add to `moved_rows`.
    """

    centers: Centers
    duals: Duals
    best_duals: Duals
    quantiles: np.ndarray
    demands: np.ndarray
    moved_rows: MovedRows = NO_MOVED_ROWS
    history: tuple[tuple[float, float], ...] = ()
    correction_count: int = 0
    least_imbalance: float = np.inf
    sample_imbalance: float = np.inf
    best_inertia: float = np.inf
    is_stopped: bool = False
    is_forced: bool = False

    def pack(self) -> dict[str, Any]:
        """Return plain arrays for a checkpoint."""
        arrays = self._asdict() | self.moved_rows._asdict() | {"centers": self.centers.values}
        del arrays["moved_rows"]
        return arrays | {name: np.append(*arrays[name]) for name in ("duals", "best_duals")}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], points: Points) -> PassState:
        duals, best = (Duals(arrays[name][:-1], float(arrays[name][-1])) for name in ("duals", "best_duals"))
        return cls(
            Centers(arrays["centers"], points.metric),
            duals,
            best,
            arrays["quantiles"],
            arrays["demands"],
            MovedRows(arrays["indices"], arrays["labels"]),
            tuple(map(tuple, arrays["history"].tolist())),
            **{name: array.item() for name, array in arrays.items() if not array.ndim},
        )


def estimate_state(sample: BoundedSample, solution: Solution) -> PassState:
    """Return the state with the centers of `solution`, and the offsets that are optimal for them on the `sample`."""
    (clustering, duals, *_), candidates = sample.optimize_labels(solution)
    quantiles = estimate_quantiles(candidates, np.ones(len(sample), np.int32), sample.n_clusters)
    return PassState(clustering.centers, duals, duals, quantiles, np.ones(sample.n_clusters, np.int64))


def _transfer_totals(statistics: Statistics, rows: BoundaryRows, routing: Routing, offsets: np.ndarray) -> Statistics:
    """Return the weights, costs and sizes after the `routing`. The feature sums stay those from before it."""
    totals = statistics.totals.copy()
    positions, slots = np.nonzero(routing.counts[:, 1:])
    counts = routing.counts[positions, slots + 1]
    for sign, entries in (-1, (positions, 0)), (1, (positions, slots + 1)):
        labels, weights = rows.labels[entries], counts * rows.weights[positions]
        costs = recover_costs(rows.scores[entries], offsets, rows.indices[positions], labels)
        for column, values in (WEIGHT_COLUMN, weights), (COST_COLUMN, weights * costs), (COUNT_COLUMN, counts):
            totals[:, column - SCALAR_COLUMN_COUNT] += sign * np.bincount(labels, values, len(totals))
    totals[:, -SCALAR_COLUMN_COUNT:].clip(0, out=totals[:, -SCALAR_COLUMN_COUNT:])  # differences of rounded sums
    return replace(statistics, totals=totals)


def _list_moved_rows(rows: BoundaryRows, routing: Routing) -> MovedRows:
    is_moved = routing.counts[:, 0] == 0
    return MovedRows(rows.indices[is_moved], routing.get_labels(rows.candidates)[is_moved])


def _choose_offsets(duals: Duals, routing: Routing, multiplicities: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the old or the new offsets, whichever predict more of the routed labels, and how many they miss."""
    is_moved = routing.counts[:, 0] == 0
    # The new offsets also move the rows that a moved row stands for, and a random candidate stands for all centers.
    factors = np.where(routing.counts[is_moved, -1], max(len(duals.offsets) - CANDIDATE_COUNT, 1), 1)
    unseen_count, moved_count = int((multiplicities[is_moved] * factors - 1).sum()), int(is_moved.sum())
    return (routing.duals.offsets, unseen_count) if unseen_count <= moved_count else (duals.offsets, moved_count)


def _count_demands(sizes: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    """Return the rows that each cluster lacks or, if the surplus of others exceeds those, that it can take."""
    deficits, surpluses = np.maximum(limits[0] - sizes, 0), np.maximum(sizes - limits[1], 0)
    return deficits if deficits.sum() >= surpluses.sum() else np.maximum(limits[1] - sizes, 0)


def _keep_labels(points: Points, parts: list[RowValues], moved_rows: MovedRows, centers: Centers) -> None:
    codes = moved_rows._replace(labels=moved_rows.labels + 1)
    for position, (origin, positions, values) in enumerate(parts):
        parts[position] = RowValues(origin, positions, values := values.copy())  # Received arrays can be read-only.
        codes.relabel_rows(origin.get_indices(np.arange(positions.start, positions.stop)), values)
    points.latest_labels = (centers.token, parts) if parts else None


class BoundedPasses(NamedTuple):
    """The passes over `points`, of which `row_count` are valid. The last four fields are as in ``run_lloyd``."""

    points: Points
    row_count: int
    bounds: SizeBounds
    get_sample: Callable[[], BoundedSample]
    max_iter: int
    tol: float
    seed: int
    observe: Observer | None

    def run(self, state: PassState, checkpoint: Checkpoint) -> Clustering:
        """Return a clustering that meets the bounds, whose centers are ``BalancedCenters``."""
        while True:
            checkpoint.save(**state.pack())
            if isinstance(result := self._run_pass(state), Clustering):
                return result
            state = result

    def _run_pass(self, state: PassState) -> PassState | Clustering:
        centers, duals, limits = state.centers, state.duals, self.bounds.scale_limits(self.row_count, self.row_count)
        seed = derive_seed(self.seed, len(state.history), state.correction_count)
        labeling = Labeling(centers.apply_offsets(duals.offsets), state.moved_rows, state.quantiles, state.demands)
        scan = scan_boundary(self.points, labeling, self.row_count, seed)
        statistics, (rows, multiplicities) = scan.get_statistics(), scan.collected.join_rows()
        if statistics.sizes.sum() != self.row_count:
            raise ValueError(f"X had {self.row_count} valid rows, but has {statistics.sizes.sum()} in a later pass.")
        clustering = build_clustering(centers, statistics, state.history)
        has_converged = clustering.gain <= self.tol * clustering.inertia or len(state.history) >= self.max_iter
        state = state._replace(correction_count=state.correction_count + 1)
        total_weight, max_shift = statistics.weights.sum(), np.inf
        # With few rows for each pair of clusters, a random candidate would set far too large an offset.
        if len(multiplicities) < len(centers) ** 2 and not state.is_forced:
            max_shift = _FIRST_SHIFT_LIMIT * state.correction_count * clustering.inertia / total_weight or np.inf
        if is_final := has_converged or state.is_stopped or state.is_forced:
            routing = solve_transport(rows.candidates, 1, statistics.sizes, duals, limits, max_shift=max_shift)
            offsets, mismatch_count = _choose_offsets(duals, routing, multiplicities)
            moved_rows = state.moved_rows.merge(_list_moved_rows(rows, routing))
            is_accurate = state.is_forced or mismatch_count <= _MAX_MISMATCH * self.row_count
            if is_accurate and not self.bounds.count_violations(routing.sizes):
                balanced = BalancedCenters(labeling.centers, offsets, moved_rows)
                _keep_labels(self.points, scan.labels, moved_rows, balanced)
                statistics = _transfer_totals(statistics, rows, routing, duals.offsets)
                history = (*state.history, (statistics.inertia, clustering.gain))
                return Clustering(balanced, statistics, clustering.update, history)
            if state.is_forced:
                quantiles = estimate_quantiles(rows.candidates, multiplicities, len(centers))
                demands = _count_demands(routing.sizes, limits)
                return state._replace(quantiles=quantiles, demands=demands, moved_rows=moved_rows)
        routing = solve_transport(rows.candidates, multiplicities, statistics.sizes, duals, limits, max_shift=max_shift)
        imbalance = max(int(routing.counts[:, 1:].sum()), self.bounds.count_violations(statistics.sizes) // 2)
        quantiles = estimate_quantiles(rows.candidates, multiplicities, len(centers))
        if not state.history and state.correction_count == 1:
            state = state._replace(sample_imbalance=imbalance)
        if imbalance < state.least_imbalance:
            state = state._replace(best_duals=duals, least_imbalance=imbalance)
        corrected = state._replace(duals=routing.duals, quantiles=quantiles)
        if is_final or imbalance > _MAX_UPDATE_IMBALANCE * self.row_count:
            return self._check_correction(corrected, imbalance)
        inertia = _transfer_totals(statistics, rows, routing, duals.offsets).inertia
        excesses, prices = routing.sizes - routing.sizes.clip(*limits), routing.duals.offsets - routing.duals.level
        inertia += float((excesses * prices).sum() * total_weight / self.row_count)  # what the shift limit left undone
        clustering = clustering._replace(history=(*state.history, (inertia, clustering.gain)))
        if inertia >= state.best_inertia or (self.observe is not None and self.observe(clustering)):
            return corrected._replace(is_stopped=True)
        corrected = corrected._replace(history=clustering.history, best_inertia=inertia, least_imbalance=np.inf)
        return corrected._replace(centers=clustering.get_updated_centers(), correction_count=0)

    def _check_correction(self, state: PassState, imbalance: int) -> PassState:
        """Return the corrected `state`, unless its correction of `imbalance` rows is unlikely to succeed."""
        if state.correction_count == 1 and imbalance > 2 * state.sample_imbalance:
            # The update has moved whole groups of duplicate rows, which then list few of the centers that they need.
            sample = self.get_sample()
            estimate = estimate_state(sample, sample.assign(state.centers, state.best_duals))
            return state._replace(duals=estimate.duals, quantiles=estimate.quantiles)
        if state.correction_count >= _MAX_CORRECTION_PASSES:
            return state._replace(duals=state.best_duals, is_forced=True)
        return state
