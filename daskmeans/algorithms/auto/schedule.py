"""Which rows ``algorithm="auto"`` reads, and when it stops. Both follow from metadata alone."""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.auto.budget import MAX_GATHERED_BYTES, Budget, estimate_pass_seconds, plan_budget
from daskmeans.algorithms.auto.regions.rounds import count_rounds, is_region_search_faster, is_thinned
from daskmeans.algorithms.sampling import (
    count_affordable_rows,
    count_sampled_blocks,
    count_uniform_rows,
    is_sampled_by_blocks,
)
from daskmeans.assignment.metrics import Metric
from daskmeans.points.blocks import BlockPlan

DEFAULT_TOLERANCE = 1e-4
# The aim is an inertia within 0.1% of the converged one. After a large sample, one update removes nearly all of the
# excess, and the reassignment that follows gains about as much again.
_SAMPLE_TOLERANCE = 5e-4
_ROUND_TOLERANCE = 1e-3  # After rounds, a further pass gains less than the aim.
# The search by regions ends at the best peer's inertia, although its first exact pass shows a gain of about 0.15%.
_REGION_TOLERANCE = 2e-3
_MIN_COSTLY_REGION_PASS_SECONDS = 0.05  # nominal
_MIN_COSTLY_PASS_SECONDS = 0.02  # nominal; saving a shorter pass is not worth a looser result

# Centers that are fitted to m sampled rows exceed the optimum by about k / m of the inertia, and the update of a pass
# over all rows gains as much. This multiple of k / tolerance rows therefore meets the tolerance at the first pass.
_SAMPLE_FACTOR = 2
_MIN_SAMPLE_ROWS = 2**16  # With few centers the gain fluctuates, and so few rows take milliseconds.
_FREE_SAMPLE_FRACTION = 1 / 128  # Converging on this fraction of the rows costs far less than a pass.
_MAX_SAMPLE_FRACTION = 1 / 8  # Converging on more costs as much as the passes that it saves.
_MIN_FIRST_ROWS_PER_CENTER = 100  # A search on fewer rows is not worth the read that it saves.

_MAX_ROUND_PASSES = 2  # e-means is within 0.1% of its result after about two.
_ROUND_SAMPLE_RATIO = 2  # of the rows that rounds visit to a sufficient sample: the first half only moves the centers


class Schedule(NamedTuple):
    """The stages of one run.

    Attributes
    ----------
    budget
        The work of the search. Its `sample_rows` is the size of a priority sample, or the row count.
    first_rows
        The size of the uniform sample that is tried first, or 0.
    sufficient_rows
        Rounds of mini-batch updates follow the search on a sample that is smaller than this.
    tolerance
        The gain, relative to the inertia, at which the passes over all rows stop.
    region_passes
        The passes of the search by regions, which replaces the sample at large k, or 0.
    """

    budget: Budget
    first_rows: int
    sufficient_rows: float
    tolerance: float
    region_passes: int = 0

    def count_round_passes(self, row_count: int, is_first_sample: bool) -> float:
        """Return the passes that rounds take after the search on the uniform sample, or on a priority sample."""
        if (self.first_rows if is_first_sample else self.budget.sample_rows) >= self.sufficient_rows:
            return 0
        # Where blocks differ, only a whole pass stands for all rows.
        return min(_ROUND_SAMPLE_RATIO * self.sufficient_rows / row_count, _MAX_ROUND_PASSES) if is_first_sample else 1

    def predict_passes(self, plan: BlockPlan) -> tuple[float, float]:
        """Return the passes of a run if the blocks are alike, and if the rows are sorted or grouped."""
        row_count = plan.shape.row_count
        priority_passes = (self.region_passes or 1) + 1 + self.count_round_passes(row_count, False)
        if not self.first_rows:
            return priority_passes, priority_passes
        if not is_sampled_by_blocks(plan):
            return (passes := self.first_rows / row_count + self.count_round_passes(row_count, True) + 1), passes
        fraction = count_sampled_blocks(plan, self.first_rows) / plan.block_count
        return fraction + self.count_round_passes(row_count, True) + 1, fraction + priority_passes


def _relax_tolerance(tol: float, tolerance: float) -> float:
    """Return `tolerance`, unless `tol` is higher, or is below its default and so asks for more passes."""
    return tol if tol < DEFAULT_TOLERANCE else max(tol, tolerance)


def plan_schedule(plan: BlockPlan, metric: Metric, init: str | np.ndarray, n_clusters: int, tol: float) -> Schedule:
    shape = plan.shape
    if not (isinstance(init, str) and init == "k-means||" and is_region_search_faster(shape, n_clusters, metric)):
        return _plan_samples(plan, n_clusters, tol)
    is_costly = estimate_pass_seconds(shape, shape.row_count, n_clusters) >= _MIN_COSTLY_REGION_PASS_SECONDS
    return Schedule(
        plan_budget(shape, n_clusters, tol, shape.row_count),
        0,
        math.inf if is_thinned(shape, n_clusters) else 0,
        _relax_tolerance(tol, _REGION_TOLERANCE) if is_costly else tol,
        count_rounds(shape, n_clusters),
    )


def _plan_samples(plan: BlockPlan, n_clusters: int, tol: float) -> Schedule:
    shape, row_count = plan.shape, plan.shape.row_count
    budget = plan_budget(shape, n_clusters, tol)
    is_large = is_sampled_by_blocks(plan) or row_count * shape.row_bytes > MAX_GATHERED_BYTES
    is_costly = is_large or estimate_pass_seconds(shape, row_count, n_clusters) >= _MIN_COSTLY_PASS_SECONDS
    if budget.sample_rows >= row_count or not is_costly:
        return Schedule(budget, 0, 0, tol)

    tolerance, affordable_rows = _relax_tolerance(tol, _SAMPLE_TOLERANCE), count_affordable_rows(shape, n_clusters)
    most_rows = int(_SAMPLE_FACTOR * n_clusters / DEFAULT_TOLERANCE)
    sufficient_rows = int(_SAMPLE_FACTOR * n_clusters / min(max(tolerance, DEFAULT_TOLERANCE), _SAMPLE_TOLERANCE))
    max_rows = int(min(_MAX_SAMPLE_FRACTION * row_count, affordable_rows))
    can_use_rounds = is_large and not shape.is_sparse  # A round's dense totals would cost more than its sparse rows.
    if sufficient_rows <= max_rows:
        free_rows = min(int(_FREE_SAMPLE_FRACTION * row_count), most_rows)
        sample_rows = min(max(sufficient_rows, free_rows, _MIN_SAMPLE_ROWS), max_rows)
    elif can_use_rounds:
        sample_rows, tolerance = min(budget.sample_rows, affordable_rows), _relax_tolerance(tol, _ROUND_TOLERANCE)
    else:
        # Annealing leaves little of the slow convergence that a small gain could hide.
        return Schedule(budget, 0, 0, tolerance if is_large or budget.batch_count else tol)
    first_rows = count_uniform_rows(plan, sample_rows)
    return Schedule(
        plan_budget(shape, n_clusters, tol, sample_rows),
        first_rows if first_rows >= _MIN_FIRST_ROWS_PER_CENTER * n_clusters else 0,
        sufficient_rows if can_use_rounds else 0,
        tolerance,
    )
