"""Assignment of dense rows that skips most centers where the data have structure, and uses the filter elsewhere."""

import functools
import math
import threading
from collections import deque

import numpy as np

from daskmeans.assignment.base import NO_BOUNDS, NO_MATRIX, NO_VECTOR, Memo, Output
from daskmeans.assignment.dense import DenseAssigner, load_dense
from daskmeans.assignment.subspace import PROBE_ROW_COUNT, CostModel, Plan, plan_search
from daskmeans.kernels.projection import Grid, Heads, Projection, project_centers, quantize_centers
from daskmeans.kernels.scanning import find_nearest_centers
from daskmeans.kernels.tiles import describe_rows
from daskmeans.rows import take_rows

MIN_PRUNED_CENTERS = 64  # With fewer, the work per row exceeds that of scoring every center.
LINEAGE_BYTES = 8

_MAX_LINEAGE_COUNT = 64  # Each holds a basis of at most a few MiB. Threads that search regions use two each.
_PLANNING_RATIO = 25  # Planning waits for this many times its own work, which bounds its share if it is in vain.
_MIN_FILTER_RATIO = 3  # to the work per row of the smallest head; below it, pruning has too little to save
_PLAN_TOLERANCE = 1.5  # Time beyond this multiple of a plan's estimate counts towards a new plan.
_MIN_CALL_ROWS = 256  # A smaller call counts as this many rows: it serves a query, whose latency matters.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class _Lineage:
    """The plan that related centers share in this process, and the work that a better plan might have saved."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.avoidable_cycles = 0.0
        self.planning_ratio = _PLANNING_RATIO
        self.small_calls: deque[np.ndarray] = deque(maxlen=PROBE_ROW_COUNT)  # the first row of each, for the probe
        self.lock = threading.Lock()


@functools.lru_cache(_MAX_LINEAGE_COUNT)
def _get_lineage(*_key: object) -> _Lineage:
    return _Lineage()


class PrunedAssigner(DenseAssigner):
    """The search of ``kernels.scanning``. Which plan it has, if any, changes its time and never its result."""

    _expected_rows = 0

    def expect_rows(self, row_count: int) -> None:
        self._expected_rows = row_count

    def assign(
        self, rows: np.ndarray, weights: np.ndarray, output: Output, memo: Memo | None, memo_bytes: float
    ) -> tuple[int, np.ndarray]:
        model = CostModel(*self.values.shape)
        # After a few passes, bounds exclude more than heads do.
        if model.estimate_filter() < _MIN_FILTER_RATIO * model.estimate_heads(0) or self._can_keep_bounds(memo_bytes):
            return super().assign(rows, weights, output, memo, memo_bytes)
        lineage = self._update_lineage(values := load_dense(rows), 1)
        if lineage.plan is None or not lineage.plan.stages:
            lineage.avoidable_cycles += max(len(rows), _MIN_CALL_ROWS) * model.estimate_filter()
            return super().assign(values, weights, output, memo, memo_bytes)
        remaining, cycles = self._search(lineage.plan, values, output.labels.reshape(-1, 1), NO_MATRIX)
        invalid_count = 0
        if len(remaining):
            part = Output(np.zeros(len(remaining), np.int32), NO_VECTOR, NO_MATRIX)
            invalid_count, _ = super().assign(take_rows(values, remaining), NO_VECTOR, part, None, 0)
            output.labels[remaining] = part.labels
        cycles += (len(remaining) - invalid_count) * model.estimate_filter()
        excess = cycles - len(rows) * min(_PLAN_TOLERANCE * lineage.plan.cycles, model.estimate_filter())
        lineage.avoidable_cycles = max(lineage.avoidable_cycles + _PLANNING_RATIO / 2 * excess, 0)
        if len(output.costs) or len(output.totals):
            invalid_count = self.accumulate(values, weights, output)
        return invalid_count, NO_BOUNDS

    def find_nearest(self, rows: np.ndarray, labels: np.ndarray, costs: np.ndarray) -> int:
        if labels.shape[1] == 1:
            return self.assign(rows, NO_VECTOR, Output(labels.reshape(-1), costs.reshape(-1), NO_MATRIX), None, 0)[0]
        values = load_dense(rows)
        if (plan := self._update_lineage(values, labels.shape[1]).plan) is None:  # No row of the probe is valid.
            plan = plan_search(self.get_exact().values[:-1], self.get_exact().values[:1], labels.shape[1])
        return len(self._search(plan, values, labels, costs)[0])

    def _update_lineage(self, rows: np.ndarray, nearest_count: int) -> _Lineage:
        """Plan the search if that is required, or if enough work is ahead or was avoidable."""
        model = CostModel(*self.values.shape)
        lineage = _get_lineage(self.token[:LINEAGE_BYTES], len(self).bit_length(), model.feature_count, nearest_count)
        with lineage.lock:
            if 0 < len(rows) < PROBE_ROW_COUNT:
                lineage.small_calls.append(rows[:1].copy())
            cycles = lineage.avoidable_cycles
            if lineage.plan is None:
                cycles += (
                    max(self._expected_rows, len(rows)) * model.estimate_filter() if nearest_count == 1 else math.inf
                )
            if cycles >= lineage.planning_ratio * model.estimate_planning() and len(
                probe := self._select_probe(rows, lineage)
            ):
                with np.errstate(all="ignore"):
                    lineage.plan = plan_search(self.get_exact().values[:-1], probe, nearest_count)
                lineage.avoidable_cycles = 0
                lineage.planning_ratio *= 2 if lineage.plan.stages else 8  # Structure rarely appears later.
        return lineage

    def _select_probe(self, rows: np.ndarray, lineage: _Lineage) -> np.ndarray:
        """Return a few valid rows in the space and the width of the packed centers."""
        if len(rows) < PROBE_ROW_COUNT:
            rows = np.concatenate([rows, *lineage.small_calls])
        positions = np.unique((np.arange(PROBE_ROW_COUNT) * _GOLDEN_RATIO % 1 * len(rows)).astype(int))[: len(rows)]
        probe = np.zeros((len(positions), self.get_exact().values.shape[1]))
        with np.errstate(all="ignore"):
            scale = 1.0 if self.metric.scale is None else self.metric.scale
            probe[:, : rows.shape[1]] = self.metric.project(rows[positions].astype(np.float64)) * scale
        return probe[np.isfinite(probe).all(axis=1)]

    def _search(self, plan: Plan, rows: np.ndarray, labels: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, float]:
        """Run the stages. Returns the positions of the rows that none of them finished, and the estimated time."""
        remaining, cycles, model = np.arange(len(rows)), 0.0, CostModel(*self.values.shape)
        for index, stage in enumerate(plan.stages):
            if not len(remaining):
                break
            part = take_rows(rows, remaining) if index else rows
            part_labels = labels[remaining] if index else labels
            part_costs = costs[remaining] if index and len(costs) else costs
            arguments = self.get_exact(), *self._get_stage(plan, index), stage.allowance, part_labels, part_costs
            cycles += find_nearest_centers(describe_rows(part), *arguments) * model.estimate_distance()
            cycles += len(part) * model.estimate_heads(stage.projection.head_size)
            if index:
                labels[remaining] = part_labels
                if len(costs):
                    costs[remaining] = part_costs
            remaining = remaining[part_labels[:, 0] < 0]
        return remaining, cycles

    def _get_stage(self, plan: Plan, index: int) -> tuple[Grid, Projection, Heads]:
        def quantize() -> Grid:
            slot_centers = np.argsort(np.arange(len(self)) * _GOLDEN_RATIO % 1).astype(np.int32)
            unit, values = quantize_centers(self.get_exact(), plan.origin, slot_centers)
            return Grid(plan.origin, unit, slot_centers, values)

        def project() -> tuple[Grid, Projection, Heads]:
            grid = self._cache.get(plan.origin.tobytes(), quantize)
            projection = plan.stages[index].scale_to_grid(grid.unit)
            return grid, projection, Heads(*project_centers(grid, projection))

        return self._cache.get((plan, index), project)
