"""A whole swap search in one call: merge two clusters, split one, move single rows, and keep the result if better."""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import kernel, subroutine
from daskmeans.kernels.partition import (
    BATCH_ROWS,
    ROUNDING_MARGIN,
    PackedRows,
    Partition,
    Workspace,
    add_row,
    converge,
    copy_partition,
    copy_values,
    get_row,
    measure_square,
    move_row,
    select_label,
    sum_values,
    to_int64,
)
from daskmeans.kernels.random import draw_uniform

OUTLIER_COST_RATIO = 20  # to the cluster's mean cost; 4.5 standard deviations in one dimension
_SPLIT_STEPS = 2  # of 2-means; the sweeps of the trial finish the split
_SPLIT_ATTEMPTS = 2  # With heavy tails in many dimensions, the gain of a split depends much on its first row.
_DETACHMENT_PROBABILITY = 0.5
_NEIGHBOR_COUNT = 8  # A trial sweeps this many clusters around the merge and the split. A success sweeps all.
_FAILURE_PENALTY = 0.2  # per failed trial of a cluster, relative to its merge cost or split gain
_RESPLIT_PROBABILITY = 0.2  # that a trial splits the merged pair again, which turns the boundary between them
_SWEEP_TOLERANCE = 2e-4  # of the inertia; later trials continue the convergence
_MIN_SUCCESS_GAIN = 1e-5  # of the inertia; less is the same minimum, converged further
_STALE_COST_CHANGE = 0.03  # A cluster whose cost changes by this fraction gets new proposals.
SEPARATION_RATIO = 0.1  # No trial succeeds if every split gains less than this fraction of the cheapest merge.
# Ward's cost overestimates a merge, because rows then move to other neighbors too. A split that gains this fraction
# of it usually means a misplaced center, so the search exceeds its budget until such trials have failed a few times.
_LIKELY_GAIN_RATIO, _MAX_LIKELY_FAILURES = 0.8, 3


class Proposals(NamedTuple):
    """Each cluster's merge and split, and scratch space for computing them."""

    merge_costs: np.ndarray
    split_gains: np.ndarray
    split_seeds: np.ndarray  # int64; a seed reproduces its split
    failures: np.ndarray  # (2, clusters): the failed merges and splits of each cluster since it last changed
    squares: np.ndarray  # per cluster: the squared distance from the last one whose merge was proposed
    is_active: np.ndarray  # uint8, per cluster
    members: np.ndarray  # int32, per row and one more
    sides: np.ndarray  # bool, per member
    vectors: np.ndarray  # (2, features)


@subroutine
def _list_members(state: Partition, space: Workspace, proposals: Proposals, cluster: int) -> int:
    count, labels = to_int64(0), simd.get_pointer(state.labels)
    zeros, ones = simd.splat(np.int32(0), BATCH_ROWS), simd.splat(np.int32(1), BATCH_ROWS)
    for start in range(0, len(state.labels), BATCH_ROWS):
        if simd.is_any_less(zeros, select_label(simd.load(labels, start, BATCH_ROWS), cluster, ones, zeros)):
            for row in range(start, start + BATCH_ROWS):
                simd.get_pointer(proposals.members)[count] = row
                count += labels[row] == cluster
    space.work[0] += len(state.labels) // 4 + 2 * count
    return count


@subroutine
def _propose_split(rows: PackedRows, state: Partition, space: Workspace, proposals: Proposals, cluster: int) -> int:
    """Run a few steps of 2-means in `cluster`. Writes its members, their sides and the gain, and returns their count.

    The first boundary is normal to the offset of a row drawn in proportion to its cost. It passes either through the
    mean, which leads to a split across the widest direction, or halfway to the row, which detaches distant rows.
    """
    count, seed, width = (
        _list_members(state, space, proposals, cluster),
        proposals.split_seeds[cluster],
        rows.values.shape[1],
    )
    mean, normal, sums = get_row(state.means, cluster), get_row(proposals.vectors, 0), get_row(proposals.vectors, 1)
    proposals.split_gains[cluster], total = 0.0, state.weights[cluster]
    if state.sizes[cluster] < 2:
        return to_int64(0)
    remaining, row, square = draw_uniform(seed, 0) * state.costs[cluster], 0, 0.0
    for index in range(count):
        row = proposals.members[index]
        square = measure_square(get_row(rows.values, row), mean, width)
        remaining -= rows.weights[row] * square
        if remaining < 0:
            break
    for feature in range(width):
        normal[feature] = rows.values[row, feature] - mean[feature]
    is_distant = square * total > OUTLIER_COST_RATIO * state.costs[cluster]
    threshold = square / 2 if is_distant or draw_uniform(seed, 1) < _DETACHMENT_PROBABILITY else 0.0
    for _step in range(_SPLIT_STEPS):
        weight = 0.0
        for feature in range(0, width, 4):
            simd.store(sums, feature, simd.splat(0.0, 4))
        for index in range(count):
            values, dots = get_row(rows.values, proposals.members[index]), simd.splat(0.0, 4)
            for feature in range(0, width, 4):
                simd.prevent_unrolling(feature)
                dots += (simd.load(values, feature, 4) - simd.load(mean, feature, 4)) * simd.load(normal, feature, 4)
            proposals.sides[index] = simd.sum_lanes(dots) > threshold
            factor = rows.weights[proposals.members[index]] * proposals.sides[index]
            weight += factor
            for feature in range(0, width, 4):
                simd.prevent_unrolling(feature)
                offsets = simd.load(values, feature, 4) - simd.load(mean, feature, 4)
                simd.store(sums, feature, simd.load(sums, feature, 4) + simd.splat(factor, 4) * offsets)
        space.work[0] += count * (15 + width)
        if not 0 < weight < total * (1 - ROUNDING_MARGIN):
            proposals.split_gains[cluster] = 0.0
            return to_int64(0)
        # The children are at sums / weight and -sums / (total - weight) from the mean.
        square = 0.0
        for feature in range(width):
            normal[feature] = sums[feature]
            square += sums[feature] * sums[feature]
        threshold = square * (1 / weight - 1 / (total - weight)) / 2
        proposals.split_gains[cluster] = square * (1 / weight + 1 / (total - weight))
    return count


@subroutine
def _propose_merge(state: Partition, space: Workspace, proposals: Proposals, cluster: int) -> int:
    """Write the squared distances from `cluster` to all others and its lowest Ward cost, and return that partner."""
    partner, best, weight, width = cluster, math.inf, state.weights[cluster], state.means.shape[1]
    for other in range(len(state.means)):
        square = measure_square(get_row(state.means, cluster), get_row(state.means, other), width)
        proposals.squares[other] = square
        cost = square * weight * state.weights[other] / (weight + state.weights[other])
        if cost < best and other != cluster and state.weights[other] > 0:
            partner, best = other, cost
    proposals.merge_costs[cluster] = best
    space.work[0] += len(state.means) * (15 + width)
    return partner


@subroutine
def _activate_neighbors(proposals: Proposals) -> None:
    """Mark the clusters of lowest ``proposals.squares`` as active."""
    for _ in range(min(_NEIGHBOR_COUNT, len(proposals.squares))):
        nearest = 0
        for other in range(len(proposals.squares)):
            nearest = other if proposals.squares[other] < proposals.squares[nearest] else nearest
        proposals.is_active[nearest], proposals.squares[nearest] = 1, math.inf


@subroutine
def _list_active_batches(state: Partition, space: Workspace, proposals: Proposals) -> int:
    count = to_int64(0)
    for batch in range(len(space.batches)):
        is_active = to_int64(0)
        for row in range(batch * BATCH_ROWS, (batch + 1) * BATCH_ROWS):
            is_active |= simd.get_pointer(proposals.is_active)[simd.get_pointer(state.labels)[row]]
        space.batches[count] = batch
        count += is_active
    space.work[0] += len(state.labels)
    return count


@subroutine
def _move_members(
    rows: PackedRows, state: Partition, space: Workspace, proposals: Proposals, count: int, target: int, shift: float
) -> None:
    """Move the members on the side `True` to `target`, which is at most `shift` farther than their center."""
    previous = -1
    for index in range(count):
        if proposals.sides[index]:
            move_row(rows, state, space, proposals.members[index], target, True)
            batch = proposals.members[index] // BATCH_ROWS
            for cluster in range(len(state.means) if batch != previous and shift > 0 else 0):
                state.gaps[batch, cluster] -= np.float32(shift)
            previous = batch


@subroutine
def _reset_bounds(state: Partition, space: Workspace, means: np.ndarray, moved: int, parent: int, count: int) -> None:
    """Let the gaps refer to `means`, in which the center `moved` has jumped to `parent`."""
    width = means.shape[1]
    copy_values(simd.get_pointer(means), simd.get_pointer(space.bound_means), means.size)
    copy_values(get_row(means, parent), get_row(space.bound_means, moved), width)
    for index in range(count):
        state.gaps[space.batches[index], moved] = -1


@subroutine
def _choose_swap(proposals: Proposals, seed: int, noise: float) -> tuple[int, int]:
    """Return a cluster that is cheap to merge and one whose split gains much, varied by `noise` and by failures."""
    removed = parent = to_int64(0)
    lowest, highest = math.inf, -math.inf
    for cluster in range(len(proposals.merge_costs)):
        cost = proposals.merge_costs[cluster] * (1 + noise * draw_uniform(seed, cluster))
        cost *= 1 + _FAILURE_PENALTY * proposals.failures[0, cluster]
        removed, lowest = (cluster, cost) if cost < lowest else (removed, lowest)
    for cluster in range(len(proposals.merge_costs)):
        gain = proposals.split_gains[cluster] / (1 + noise * draw_uniform(seed + 1, cluster))
        gain /= 1 + _FAILURE_PENALTY * proposals.failures[1, cluster]
        parent, highest = (cluster, gain) if gain > highest and cluster != removed else (parent, highest)
    return removed, parent


@subroutine
def _try_swap(
    rows: PackedRows,
    state: Partition,
    best: Partition,
    space: Workspace,
    proposals: Proposals,
    removed: int,
    parent: int,
) -> int:
    """Merge `removed`, split `parent`, and converge among their neighbors. Returns the count of batches involved."""
    for cluster in range(len(state.means)):
        proposals.is_active[cluster] = 0
    partner = _propose_merge(state, space, proposals, removed)
    shift = math.sqrt(proposals.squares[partner])
    _activate_neighbors(proposals)
    _propose_merge(state, space, proposals, parent)
    _activate_neighbors(proposals)
    proposals.is_active[removed] = proposals.is_active[partner] = proposals.is_active[parent] = 1
    batch_count, inertia = _list_active_batches(state, space, proposals), sum_values(state.costs)
    count = _list_members(state, space, proposals, removed) if partner != removed else to_int64(0)
    for index in range(count):
        proposals.sides[index] = True
    _move_members(rows, state, space, proposals, count, partner, shift)
    _move_members(rows, state, space, proposals, _propose_split(rows, state, space, proposals, parent), removed, 0.0)
    _reset_bounds(state, space, best.means, removed, parent, batch_count)
    converge(rows, state, space, batch_count, _SWEEP_TOLERANCE * inertia * batch_count / len(space.batches), inertia)
    return batch_count


@subroutine
def _renew_split(
    rows: PackedRows, state: Partition, space: Workspace, proposals: Proposals, cluster: int, seed: int
) -> None:
    """Keep the best of a few random splits of `cluster`."""
    best_gain, best_seed = -1.0, seed
    for attempt in range(_SPLIT_ATTEMPTS):
        proposals.split_seeds[cluster] = seed + 2 + _SPLIT_ATTEMPTS * cluster + attempt
        _propose_split(rows, state, space, proposals, cluster)
        if proposals.split_gains[cluster] > best_gain:
            best_gain, best_seed = proposals.split_gains[cluster], proposals.split_seeds[cluster]
    proposals.split_gains[cluster], proposals.split_seeds[cluster] = best_gain, best_seed


@subroutine
def _accept_partition(
    rows: PackedRows,
    state: Partition,
    best: Partition,
    space: Workspace,
    proposals: Proposals,
    inertia: float,
    seed: int,
) -> float:
    """Converge on all batches, renew the proposals of the clusters that changed, and copy `state` to `best`.

    `inertia` is that before the trial. Returns the new one.
    """
    inertia = converge(rows, state, space, len(space.batches), _SWEEP_TOLERANCE * inertia, inertia)
    for cluster in range(len(state.means)):
        if abs(state.costs[cluster] - best.costs[cluster]) >= _STALE_COST_CHANGE * state.costs[cluster]:
            proposals.failures[0, cluster] = proposals.failures[1, cluster] = 0
            _propose_merge(state, space, proposals, cluster)
            _renew_split(rows, state, space, proposals, cluster, seed)
    copy_partition(state, best, space, len(space.batches))
    return inertia


@kernel
def search_swaps(
    rows: PackedRows,
    state: Partition,
    best: Partition,
    space: Workspace,
    proposals: Proposals,
    seed: int,
    max_work: float,
    max_failures: int,
) -> bool:
    """Improve the partition of ``state.labels``, whose totals are zero, and leave the result in `best`.

    Stops after `max_failures` consecutive trials without a gain, when the clusters are too well separated for any
    trial to succeed, or else after about `max_work` cycles. Returns whether `max_work` stopped it.
    """
    n_clusters, width = state.means.shape
    for row in range(len(state.labels)):
        if rows.weights[row] > 0:
            values, label = get_row(rows.values, row), to_int64(state.labels[row])
            add_row(
                values,
                rows.weights[row],
                measure_square(values, get_row(state.means, label), width),
                state,
                space,
                label,
            )
    inertia = _accept_partition(rows, state, best, space, proposals, sum_values(state.costs), seed)
    trial, failure_count = to_int64(0), 0
    while inertia > 0 and failure_count < max_failures:
        lowest_cost, highest_gain = math.inf, 0.0
        for cluster in range(n_clusters):
            lowest_cost = min(lowest_cost, proposals.merge_costs[cluster])
            highest_gain = max(highest_gain, proposals.split_gains[cluster])
        if failure_count and highest_gain <= SEPARATION_RATIO * lowest_cost:
            break
        is_likely = highest_gain > _LIKELY_GAIN_RATIO * lowest_cost and failure_count < _MAX_LIKELY_FAILURES
        if space.work[0] > max_work and not (is_likely and trial < n_clusters):
            return True
        trial, trial_seed = trial + 1, to_int64(draw_uniform(seed, trial) * 2**52)
        removed, parent = _choose_swap(proposals, trial_seed, 0.0 if is_likely and not failure_count else 1.0)
        if not is_likely and draw_uniform(trial_seed, n_clusters) < _RESPLIT_PROBABILITY:
            parent = _propose_merge(state, space, proposals, removed)
        batch_count = _try_swap(rows, state, best, space, proposals, removed, parent)
        if sum_values(state.costs) < inertia * (1 - _MIN_SUCCESS_GAIN * batch_count / len(space.batches)):
            for batch in range(len(space.batches)):
                space.batches[batch] = batch
            _reset_bounds(state, space, best.means, removed, parent, len(space.batches))
            inertia, failure_count = _accept_partition(rows, state, best, space, proposals, inertia, trial_seed), 0
        else:
            copy_partition(best, state, space, batch_count)
            failure_count += 1
            proposals.failures[0, removed] += 1
            proposals.failures[1, parent] += 1
            _propose_merge(state, space, proposals, parent)
            _renew_split(rows, state, space, proposals, parent, trial_seed)
    return False
