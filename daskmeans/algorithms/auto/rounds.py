"""Updates within a pass, where no sample in memory has enough rows per center.

A round assigns a part of the rows from all over the input, and a mini-batch step follows it. The steps shrink along a
cosine. At the end each center moves to the mean of the rows that it has attracted in the last pass, which gives every
part of the input its weight, however the rows are ordered.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.minibatch import update_online
from daskmeans.algorithms.seeds import create_generator
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import Statistics
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockPlan
from daskmeans.points.local import MemoryPoints
from daskmeans.progress import track_stage

_MIN_ROUND_BLOCKS = 2  # One block would leave every other thread idle.
_MIN_ROUND_ROWS_PER_CENTER = 16  # With fewer, the k x d values that a round moves cost more than its rows.
_MIN_MEMORY_ROWS = 8  # The center of a rare cluster would otherwise jump to a single row, and lose the others.


class Annealing(NamedTuple):
    """The size of the steps.

    Attributes
    ----------
    max_rounds
        Per pass. Each round ends in a barrier, and more rounds leave fewer blocks for the workers to share.
    first_memory, last_memory
        The fraction of its weight that a center keeps from one round to the next.
    prior_rounds
        The initial weight of a center, in rounds.
    """

    max_rounds: int
    first_memory: float
    last_memory: float
    prior_rounds: float


# The noise of independent rows frees centers from poor minima, so the first steps are nearly those of Lloyd.
STRONG_ANNEALING = Annealing(32, 0.2, 0.9, 1)
# Blocks that differ pull the centers towards themselves, so a center averages half a pass throughout.
WEAK_ANNEALING = Annealing(16, 0.9, 0.9, 4)


def _count_parts(plan: BlockPlan, n_clusters: int, pass_count: float, annealing: Annealing) -> int:
    """Return the number of parts into which the rows are divided. Each round takes one."""
    count = min(
        annealing.max_rounds / min(pass_count, 1),
        plan.shape.row_count / (_MIN_ROUND_ROWS_PER_CENTER * n_clusters),
        math.inf if plan.is_in_memory else plan.block_count / _MIN_ROUND_BLOCKS,
    )
    return max(int(count), 1)


def _divide_blocks(block_count: int, part_count: int, seed: int) -> list[np.ndarray]:
    """Return the blocks of each part, which has a random one of every `part_count` consecutive blocks."""
    strata = np.arange(-(-block_count // part_count) * part_count).reshape(-1, part_count)
    return [part[part < block_count] for part in create_generator(seed, "rounds").permuted(strata, axis=1).T]


def run_rounds(
    points: Points, centers: Centers, pass_count: float, annealing: Annealing, seed: int, checkpoint: Checkpoint
) -> Centers:
    """Visit `pass_count` times the dense rows of `points`, and return the updated centers."""
    part_count = _count_parts(points.plan, len(centers), pass_count, annealing)
    round_count = max(round(pass_count * part_count), 1)
    # Less than a pass is worth its rows only if the first half has moved the centers before the second is averaged.
    first_averaged = round_count - part_count if pass_count >= 1 else round_count // 2
    parts = [] if points.plan.is_in_memory else _divide_blocks(points.plan.block_count, part_count, seed)
    first_round, weights, totals = 0, np.zeros(len(centers)), np.empty((0, 0))
    if state := checkpoint.restore():
        first_round, weights, totals = int(state["round_count"]), state["weights"], state["totals"]
    centers = centers.derive(state["centers"] if state else centers.values)  # Bounds do not pay on rows seen once.

    def assign_part(part: int) -> Statistics:
        if parts:
            return points.compute_statistics(centers, "round", parts[part])
        assert isinstance(points, MemoryPoints)
        batch = points.select_batch(part, part_count, len(centers))
        points.log.rows_read += batch.row_count * (batch is not points)
        return batch.compute_statistics(centers)

    with track_stage("rounds", round_count - first_round, "rounds") as advance:
        for index in range(first_round, round_count):
            statistics = assign_part(index % part_count)
            progress = (1 - math.cos(math.pi * index / round_count)) / 2
            memory = annealing.first_memory + (annealing.last_memory - annealing.first_memory) * progress
            weights = (
                memory * weights if weights.any() else weights + annealing.prior_rounds * statistics.weights.mean()
            )
            floors = _MIN_MEMORY_ROWS * statistics.weights / np.maximum(statistics.sizes, 1)
            moved, weights = update_online(centers, np.maximum(weights, floors), statistics)
            if index >= first_averaged:
                totals = statistics.totals + totals if len(totals) else statistics.totals
                shifts = moved.get_scaled_values() - centers.get_scaled_values()
                # The sums are residuals, so they follow the centers.
                totals[:, : points.feature_count] -= Statistics(totals, False).weights[:, None] * shifts
            centers = moved
            checkpoint.save(round_count=index + 1, centers=centers.values, weights=weights, totals=totals)
            advance(1)
    return centers.move_to(Statistics(totals, False).compute_update(centers).values)
