"""``algorithm="auto"``: search on a sample, then verify and finish on all rows.

A run makes attempts. The first takes a uniform sample, which costs no pass. If a check finds that it does not stand
for all rows, the next ones take a priority sample of all rows. Each attempt is a search, rounds of mini-batch updates
if the sample is small, and a pass over all rows that accepts or rejects the centers. At large k, the
search by regions sees every row, and needs neither a sample nor a second attempt.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskmeans.algorithms.auto.budget import Budget, plan_budget
from daskmeans.algorithms.auto.regions.rounds import search_regions
from daskmeans.algorithms.auto.rounds import STRONG_ANNEALING, WEAK_ANNEALING, run_rounds
from daskmeans.algorithms.auto.schedule import Schedule, plan_schedule
from daskmeans.algorithms.auto.search import refine_centers, search_centers
from daskmeans.algorithms.auto.training import TrainingSet, hold_sample, open_training_set, save_sample
from daskmeans.algorithms.auto.verification import (
    ClusterEstimates,
    has_missed_costly_rows,
    has_moved_far,
    is_underestimated,
    rank_if_representative,
)
from daskmeans.algorithms.checkpoint import Arrays, Checkpoint
from daskmeans.algorithms.lloyd import Clustering, Observer, build_clustering, enable_bounds, run_lloyd
from daskmeans.algorithms.priority import PrioritySample, Request, sample_segment
from daskmeans.algorithms.sampling import (
    choose_pilot_centers,
    complete_sample,
    count_affordable_rows,
    draw_uniform_sample,
    is_sampled_by_blocks,
    plan_request,
    select_pilot_rows,
)
from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.base import Points
from daskmeans.rows import RowSet

_UNIFORM_ATTEMPT = -1
_MAX_PRIORITY_ATTEMPTS = 3  # Each finds the rows that are costliest under the centers of the one before.
_MIN_VALID_FRACTION = 1 / 4  # of a uniform sample; where more rows are omitted, a pass draws enough of the others
_MEAN_TOLERANCE = 1e-15  # One update gives the mean; a second only repairs its rounding.
_MIN_REFINED_MAX_ITER = 100  # Given centers make up to this many updates on a sample, which a lower max_iter forbids.


class _Progress(NamedTuple):
    """The state of a run, as its checkpoint holds it.

    Attributes
    ----------
    centers
        The result of this attempt if `is_trained`, and otherwise that of the previous one, if there is any.
    round_passes, has_pending_rounds
        The passes of this attempt's rounds, and whether they are still to be made.
    cost_limits
        The highest mean cost that a uniform sample allows each cluster.
    request
        The priority sample that the verifying pass draws in case it rejects the centers.
    """

    attempt: int
    centers: Centers | None = None
    is_trained: bool = False
    estimates: tuple[float, ...] = ()
    round_passes: float = 0
    has_pending_rounds: bool = False
    cost_limits: np.ndarray | None = None
    request: Request | None = None

    def pack(self) -> dict[str, Any]:
        arrays = self._asdict() | {"centers": self.centers and self.centers.values, "request": None}
        arrays |= self.request._asdict() if self.request else {}
        return {name: value for name, value in arrays.items() if value is not None}

    @classmethod
    def unpack(cls, state: Arrays, points: Points) -> _Progress:
        """Format version 1 has only the first four fields."""
        request = None
        if "thresholds" in state:
            request = Request(int(state["seed"]), state["coverage"], state["thresholds"], int(state["limit"]))
        return cls(
            int(state["attempt"]),
            Centers(state["centers"], points.metric) if "centers" in state else None,
            bool(state["is_trained"]),
            tuple(state["estimates"].tolist()),
            float(state.get("round_passes", 0)),
            bool(state.get("has_pending_rounds", False)),
            state.get("cost_limits"),
            request,
        )


@dataclass(eq=False)
class _Run:
    """The stages of one run. `pilot` and `sample` are rows that one attempt leaves for the next."""

    points: Points
    init: str | Centers
    n_clusters: int
    max_iter: int
    tol: float
    seed: int
    checkpoint: Checkpoint
    schedule: Schedule
    pilot: RowSet | None = None
    sample: PrioritySample | None = None

    def train_centers(self, progress: _Progress) -> _Progress:
        """Draw this attempt's sample and search on it. Returns the next attempt, untrained, if the sample is unfit."""
        seed = derive_seed(self.seed, progress.attempt)
        if self.schedule.region_passes:
            return self._train_by_regions(progress, seed)
        if progress.attempt == _UNIFORM_ATTEMPT:
            return self._train_on_uniform_sample(seed)
        stage, budget, (sample, self.sample) = (
            self.checkpoint.enter("sample"),
            self.schedule.budget,
            (self.sample, None),
        )
        if sample is None:
            arguments = self.n_clusters, budget.sample_rows, seed, progress.centers, stage, self.pilot
            training = open_training_set(self.points, *arguments)
        else:
            save_sample(sample, stage)
            training = hold_sample(sample, self.points, self.n_clusters, seed)
        self.pilot = None
        # The centers of a rejected uniform sample may lack whole groups of rows, so they are no start.
        start = progress.centers if progress.attempt and progress.centers else self.init
        return self._search(progress.attempt, training, start, budget, seed)

    def _train_by_regions(self, progress: _Progress, seed: int) -> _Progress:
        if progress.centers is not None:  # from a checkpoint of format version 1
            return progress._replace(is_trained=True)
        centers, estimates = search_regions(self.points, self.n_clusters, seed, self.checkpoint.enter("regions"))
        round_passes = self.schedule.count_round_passes(self.points.row_count, is_first_sample=False)
        return _Progress(progress.attempt, centers, True, estimates, round_passes, round_passes > 0)

    def _train_on_uniform_sample(self, seed: int) -> _Progress:
        points, row_count = self.points, self.schedule.first_rows
        rows = draw_uniform_sample(points, row_count, seed)
        if len(rows.indices) < _MIN_VALID_FRACTION * row_count:
            return _Progress(0)
        self.pilot = select_pilot_rows(rows, seed)
        pilot_centers = choose_pilot_centers(self.pilot, points.metric, seed)
        if (training := rank_if_representative(points, rows, pilot_centers, self.n_clusters, seed)) is None:
            return _Progress(0)
        budget = plan_budget(points.shape, self.n_clusters, self.tol, row_count)
        progress = self._search(_UNIFORM_ATTEMPT, training, self.init, budget, seed)
        assert progress.centers is not None
        estimates, is_final = ClusterEstimates.from_sample(training.points, progress.centers), not progress.round_passes
        if is_final and estimates.has_rare_cluster():
            return _Progress(0, progress.centers)
        request = None
        if is_final and is_sampled_by_blocks(points.plan):  # Elsewhere a second pass needs no read.
            request = plan_request(points, self.pilot, progress.centers, self.schedule.budget.sample_rows, seed)
        self.pilot = None  # A resumed run would not have it.
        return progress._replace(cost_limits=estimates.compute_cost_limits(is_final), request=request)

    def _search(
        self, attempt: int, training: TrainingSet, start: str | Centers, budget: Budget, seed: int
    ) -> _Progress:
        round_passes = self.schedule.count_round_passes(self.points.row_count, attempt == _UNIFORM_ATTEMPT)
        round_passes, estimates = min(round_passes, self.max_iter), tuple[float, ...]()
        if isinstance(self.init, str):  # Moving given centers between clusters would lose their order.
            start, estimates = search_centers(training, start, self.n_clusters, budget, seed)
        assert isinstance(start, Centers)
        if not (round_passes and budget.batch_count and estimates):
            start, refined_estimates = refine_centers(training, start, budget, self.tol)
            estimates += refined_estimates
        return _Progress(attempt, start, True, estimates, round_passes, round_passes > 0)

    def update_in_rounds(self, progress: _Progress) -> _Progress:
        assert progress.centers is not None
        annealing = STRONG_ANNEALING if progress.attempt == _UNIFORM_ATTEMPT else WEAK_ANNEALING
        stage = self.checkpoint.enter("rounds")
        centers = run_rounds(self.points, progress.centers, progress.round_passes, annealing, self.seed, stage)
        return progress._replace(centers=centers, has_pending_rounds=False)

    def verify_centers(self, progress: _Progress, centers: Centers) -> Statistics | None:
        """Return the statistics of a pass over all rows, or None if they reject the attempt."""
        points, request, sample = self.points, progress.request, None
        if request is None:
            statistics = points.compute_statistics(centers)
        else:
            statistics, sample = points.scan(centers, "lloyd", partial(sample_segment, request=request))
        sample_rows = self.schedule.budget.sample_rows
        if progress.cost_limits is not None:
            is_rejected = has_missed_costly_rows(statistics, progress.cost_limits) or (
                not progress.round_passes and has_moved_far(build_clustering(centers, statistics))
            )
        else:
            can_retry = progress.attempt + 1 < _MAX_PRIORITY_ATTEMPTS and sample_rows < points.row_count
            sample_rows = min(sample_rows, count_affordable_rows(points.shape, self.n_clusters))
            is_rejected = can_retry and is_underestimated(statistics, progress.estimates[-1], sample_rows)
        if is_rejected and request is not None and sample is not None:
            self.sample = complete_sample(points, centers, request, sample.drain(request.limit))
        return None if is_rejected else statistics


def run_auto(
    points: Points,
    init: str | np.ndarray,
    n_clusters: int,
    max_iter: int,
    tol: float,
    seed: int,
    checkpoint: Checkpoint,
    observe: Observer | None,
) -> Clustering:
    if n_clusters == 1:
        return run_lloyd(points, points.build_unit_centers(1), max_iter, _MEAN_TOLERANCE, checkpoint, observe)
    schedule, stage = plan_schedule(points.plan, points.metric, init, n_clusters, tol), checkpoint.enter("lloyd")
    start = init if isinstance(init, str) else points.build_centers(init)
    is_sampled = schedule.budget.sample_rows < points.row_count
    if isinstance(start, Centers) and (not is_sampled or max_iter < _MIN_REFINED_MAX_ITER):
        tolerance = 0 if schedule.budget.is_small else tol
        return run_lloyd(points, start, max_iter, tolerance, stage, observe, has_momentum=True)

    run, statistics = _Run(points, start, n_clusters, max_iter, tol, seed, checkpoint, schedule), None
    progress = _Progress(_UNIFORM_ATTEMPT if schedule.first_rows else 0)
    if state := checkpoint.restore():
        progress = _Progress.unpack(state, points)
    while not stage.restore():
        if not progress.is_trained:
            progress = run.train_centers(progress)
        elif progress.has_pending_rounds:
            progress = run.update_in_rounds(progress)
        else:
            assert progress.centers is not None
            # Only a sufficient sample makes a second pass unlikely, which bounds would shorten.
            centers = enable_bounds(points, progress.centers) if not schedule.first_rows else progress.centers
            if (statistics := run.verify_centers(progress, centers)) is not None:
                progress = progress._replace(centers=centers)
                break
            progress = _Progress(progress.attempt + 1, centers)
        # An untrained attempt is written with its sample, which a resumed run could not draw without another pass.
        (checkpoint.save if progress.is_trained else checkpoint.update)(**progress.pack())
    assert progress.centers is not None
    round_passes = math.ceil(progress.round_passes)
    clustering = run_lloyd(
        points,
        progress.centers,
        max_iter - round_passes,
        schedule.tolerance,
        stage,
        observe,
        has_momentum=True,
        statistics=statistics,
    )
    return clustering._replace(estimates=progress.estimates, round_passes=round_passes)
