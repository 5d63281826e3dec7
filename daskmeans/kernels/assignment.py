"""Fused assignment and accumulation of dense rows.

Each tile passes through three stages, each of which only excludes centers that cannot be the nearest: distance
bounds from the previous pass (Yinyang k-means, Ding et al. 2015), the reduced-precision filter, and exact costs.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import (
    ExactCenters,
    compute_cost,
    compute_row_terms,
    compute_squared_distance,
    finish_tile,
)
from daskmeans.kernels.filtering import (
    NO_KEY,
    OFFSET_MASK,
    PANEL_SIZE,
    Filter,
    FilterRows,
    get_bound,
    pack_rows,
    score_group,
    score_panel,
)
from daskmeans.kernels.rows import KL, DenseRows, choose_tile_rows, load_tile
from daskmeans.kernels.simd import Pointer

# Bounds are float32. Each update widens them by more than its rounding error.
_SHRINK, _GROW = 1 - 2.0**-20, 1 + 2.0**-20


class Workspace(NamedTuple):
    """Pointers to the buffers of one tile. Those per group hold `tile_rows` elements for each."""

    tile_rows: int
    values: Pointer
    row_terms: Pointer
    costs: Pointer
    filter_rows: FilterRows
    distances: Pointer  # upper bound on the distance to the previous center
    active_rows: Pointer  # rows that any group must score
    best_groups: Pointer
    rival_keys: Pointer  # the second lowest key of all groups
    group_rows: Pointer
    group_row_counts: Pointer
    lowest_keys: Pointer
    runner_up_keys: Pointer


@kernel
def measure_drifts(previous: ExactCenters, centers: ExactCenters, packed: Filter, drifts: np.ndarray) -> None:
    """Raise `drifts` to the largest distance that a center of each group has moved, in the filter's unit."""
    width = centers.values.shape[1]
    for center, slot in enumerate(packed.center_slots):
        before = simd.advance(simd.get_pointer(previous.values), center * width)
        after = simd.advance(simd.get_pointer(centers.values), center * width)
        drift = math.sqrt(compute_squared_distance(before, after, width)) * packed.length_unit * _GROW
        drifts[slot // packed.group_size] = max(drifts[slot // packed.group_size], drift)


@subroutine
def _apply_bounds(
    work: Workspace,
    count: int,
    centers: ExactCenters,
    packed: Filter,
    labels: Pointer,
    bounds: Pointer,
    drifts: np.ndarray,
    unit_ratio: float,
) -> int:
    """Lower the bounds by the drifts, list the rows that each group must score, and count the active rows."""
    width, is_active = centers.values.shape[1], work.best_groups
    for row in range(count):
        cost = compute_cost(simd.advance(work.values, row * width), 0.0, centers, max(labels[row], 0))
        work.costs[row], work.distances[row] = cost, cost * packed.cost_unit
    for row in range(0, count, 8):
        distances = simd.sqrt(simd.load(work.distances, row, 8) + simd.splat(np.float32(1e-37), 8))
        simd.store(work.distances, row, distances * simd.splat(np.float32(_GROW), 8))
        simd.store(is_active, row, simd.splat(np.int32(0), 8))
    ratio, no_keys = simd.splat(np.float32(unit_ratio * _SHRINK), 8), simd.splat(np.int32(NO_KEY), 8)
    zeros, ones = simd.splat(np.int32(0), 8), simd.splat(np.int32(1), 8)
    for group in range(len(drifts)):
        offset, drift = group * work.tile_rows, simd.splat(drifts[group], 8)
        group_rows, row_count = simd.advance(work.group_rows, offset), 0
        for row in range(0, count, 8):
            lowered = simd.load(bounds, offset + row, 8) * ratio - drift
            simd.store(bounds, offset + row, lowered)
            simd.store(work.lowest_keys, offset + row, no_keys)
            simd.store(work.runner_up_keys, offset + row, no_keys)
            is_needed = simd.select_less(simd.load(work.distances, row, 8), lowered, zeros, ones)
            simd.store(is_active, row, simd.load(is_active, row, 8) | is_needed)
            simd.store(work.rival_keys, row, is_needed)
        for row in range(count):
            group_rows[row_count] = row
            row_count += work.rival_keys[row]
        work.group_row_counts[group] = row_count
    active_count = 0
    for row in range(count):
        work.active_rows[active_count] = row
        active_count += is_active[row]
    return active_count


@subroutine
def _rank_groups(work: Workspace, count: int, group_count: int) -> None:
    for row in range(0, count, 8):
        lowest = rival = simd.splat(np.int32(NO_KEY), 8)
        best_groups = simd.splat(np.int32(0), 8)
        for group in range(group_count):
            keys = simd.load(work.lowest_keys, group * work.tile_rows + row, 8)
            runner_up = simd.load(work.runner_up_keys, group * work.tile_rows + row, 8)
            rival = simd.minimum(simd.maximum(lowest, keys), simd.minimum(rival, runner_up))
            best_groups = simd.select_less(keys, lowest, simd.splat(np.int32(group), 8), best_groups)
            lowest = simd.minimum(lowest, keys)
        simd.store(work.best_groups, row, best_groups)
        simd.store(work.rival_keys, row, rival)


@inline
def _is_nearer(cost: float, center: int, best_cost: float, best_center: int) -> bool:
    return (cost < best_cost) | ((cost == best_cost) & (center < best_center))


@subroutine
def _recheck_row(
    work: Workspace, row: int, group_count: int, centers: ExactCenters, packed: Filter, label: int
) -> int:
    """Return the nearest center of a row for which the filter leaves several, and update its cost."""
    values = simd.advance(work.values, row * centers.values.shape[1])
    for group in range(group_count):
        key, runner_up = work.lowest_keys[group * work.tile_rows + row], work.runner_up_keys[group * work.tile_rows + row]
        if key == NO_KEY or get_bound(key) > work.costs[row] * packed.cost_unit:
            continue
        first_slot = group * packed.group_size
        stop_slot = min(first_slot + packed.group_size, len(packed.center_slots))
        is_single = get_bound(runner_up) > work.costs[row] * packed.cost_unit
        if is_single:
            first_slot += key & OFFSET_MASK
            stop_slot = first_slot + 1
        bounds = simd.splat(np.float32(-math.inf), PANEL_SIZE)
        for slot in range(first_slot, stop_slot):
            if not is_single and slot % PANEL_SIZE == 0:
                bounds = score_panel(work.filter_rows, (row, row, row, row), packed, slot)[0]
            center = packed.slot_centers[slot]
            if center != label and not simd.get_lane(bounds, slot % PANEL_SIZE) > work.costs[row] * packed.cost_unit:
                cost = compute_cost(values, work.row_terms[row], centers, center)
                if _is_nearer(cost, center, work.costs[row], label):
                    work.costs[row], label = cost, center
    return label


@subroutine
def _resolve_labels(
    work: Workspace,
    active_count: int,
    group_count: int,
    centers: ExactCenters,
    packed: Filter,
    labels: Pointer,
    has_previous: bool,
) -> None:
    """Write the labels and costs of the active rows. With `has_previous`, both hold the previous center's."""
    width, slot_centers = centers.values.shape[1], simd.get_pointer(packed.slot_centers)
    for position in range(active_count):
        row = work.active_rows[position]
        group = work.best_groups[row]
        label = slot_centers[group * packed.group_size + (work.lowest_keys[group * work.tile_rows + row] & OFFSET_MASK)]
        if not has_previous or label != labels[row]:
            cost = compute_cost(simd.advance(work.values, row * width), work.row_terms[row], centers, label)
            if has_previous and labels[row] >= 0 and _is_nearer(work.costs[row], labels[row], cost, label):
                label = labels[row]
            else:
                work.costs[row] = cost
        if get_bound(work.rival_keys[row]) <= work.costs[row] * packed.cost_unit and work.costs[row] == work.costs[row]:
            label = _recheck_row(work, row, group_count, centers, packed, label)
        work.best_groups[row] = label


@subroutine
def _store_bounds(
    work: Workspace, count: int, active_count: int, group_count: int, packed: Filter, labels: Pointer, bounds: Pointer
) -> None:
    """Set the bound of each scored group to its nearest center other than the row's own."""
    center_slots, group_size = simd.get_pointer(packed.center_slots), np.uint32(packed.group_size)
    for position in range(active_count):
        row = work.active_rows[position]
        slot = np.uint32(center_slots[work.best_groups[row]])
        group = np.int32(slot // group_size)
        index = group * work.tile_rows + row
        if work.lowest_keys[index] & OFFSET_MASK == np.int32(slot) - group * packed.group_size:
            work.lowest_keys[index] = work.runner_up_keys[index]
        if labels[row] >= 0 and labels[row] != work.best_groups[row]:
            index = center_slots[labels[row]] // packed.group_size * work.tile_rows + row
            bounds[index] = min(bounds[index], np.float32(work.distances[row] * _SHRINK**3 - 1e-18))
    no_keys, zeros = simd.splat(np.int32(NO_KEY), 8), simd.splat(np.int32(0), 8)
    for group in range(group_count):
        for index in range(group * work.tile_rows, group * work.tile_rows + count, 8):
            keys = simd.load(work.lowest_keys, index, 8)
            squares = simd.reinterpret(simd.maximum(keys, zeros) & simd.splat(np.int32(~OFFSET_MASK), 8), np.float32)
            simd.store(bounds, index, simd.select_less(keys, no_keys, simd.sqrt(squares), simd.load(bounds, index, 8)))


def count_bounds(row_count: int, group_count: int) -> int:
    """Return the length of the `bounds` argument of ``assign_rows``, whose last tile may be partial."""
    return (row_count + 256) * group_count


@kernel
def assign_rows(
    rows: DenseRows,
    weights: np.ndarray,
    centers: ExactCenters,
    packed: Filter,
    labels: np.ndarray,
    costs: np.ndarray,
    totals: np.ndarray,
    bounds: np.ndarray,
    drifts: np.ndarray,
    unit_ratio: float,
) -> int:
    """Write each row's nearest center to `labels`, and return the count of invalid rows, whose label is -1.

    `weights`, `costs`, `totals`, `bounds` and `drifts` may be empty; see ``finish_tile`` for the outputs. `bounds`
    receives each row's distance to the other centers of each group. If `drifts` is given, `labels` and `bounds` hold
    the results for earlier centers in the same slots, whose length unit was this filter's divided by `unit_ratio`.
    """
    width = centers.values.shape[1]
    tile_rows = choose_tile_rows(rows.row_count, width)
    group_count = (len(packed.biases) + packed.group_size - 1) // packed.group_size
    filter_width = width // 2 if packed.is_quantized else width
    doubles = np.empty(tile_rows * (width + 2) + 8)
    words = np.empty(tile_rows * (filter_width + 6 + 3 * group_count) + group_count, np.int32)
    # Aligned vectors do not straddle cache lines.
    values = simd.advance(simd.get_pointer(doubles), -(np.int64(doubles.ctypes.data) // 8) % 8)
    integers = simd.advance(simd.get_pointer(words), tile_rows * filter_width)
    floats = simd.cast_pointer(simd.advance(integers, 3 * tile_rows), np.float32)
    per_group, group_stride = simd.advance(integers, 6 * tile_rows), group_count * tile_rows
    work = Workspace(
        tile_rows,
        values,
        simd.advance(values, tile_rows * width),
        simd.advance(values, tile_rows * (width + 1)),
        FilterRows(simd.get_pointer(words), floats, simd.advance(floats, tile_rows), filter_width),
        simd.advance(floats, 2 * tile_rows),
        integers,
        simd.advance(integers, tile_rows),
        simd.advance(integers, 2 * tile_rows),
        per_group,
        simd.advance(per_group, 3 * group_stride),
        simd.advance(per_group, group_stride),
        simd.advance(per_group, 2 * group_stride),
    )
    has_previous, invalid_count = len(drifts) > 0, 0
    for start in range(0, rows.row_count, max(tile_rows, 1)):
        active_count = count = min(tile_rows, rows.row_count - start)
        tile_labels = simd.advance(simd.get_pointer(labels), start)
        tile_bounds = simd.advance(simd.get_pointer(bounds), start * group_count)
        load_tile(rows, start, count, centers.metric, centers.scale, values)
        if centers.metric == KL:
            compute_row_terms(values, count, width, work.row_terms)
        if has_previous:
            active_count = _apply_bounds(work, count, centers, packed, tile_labels, tile_bounds, drifts, unit_ratio)
        else:
            for row in range(count):
                work.active_rows[row], tile_labels[row] = row, -1
        pack_rows(values, work.row_terms, work.active_rows, active_count, centers, packed, work.filter_rows)
        for group in range(group_count):
            offset = group * tile_rows
            indices = simd.advance(work.group_rows, offset) if has_previous else work.active_rows
            lowest, runner_up = simd.advance(work.lowest_keys, offset), simd.advance(work.runner_up_keys, offset)
            row_count = work.group_row_counts[group] if has_previous else count
            score_group(work.filter_rows, indices, row_count, packed, group, lowest, runner_up)
        _rank_groups(work, count, group_count)
        _resolve_labels(work, active_count, group_count, centers, packed, tile_labels, has_previous)
        if len(bounds):
            _store_bounds(work, count, active_count, group_count, packed, tile_labels, tile_bounds)
        for position in range(active_count):
            row = work.active_rows[position]
            tile_labels[row] = work.best_groups[row]
        invalid_count += finish_tile(values, start, count, work.costs, centers, weights, tile_labels, costs, totals)
    simd.keep_alive(doubles, words)
    return invalid_count


@kernel
def assign_children(
    rows: DenseRows,
    weights: np.ndarray,
    centers: ExactCenters,
    child_count: int,
    labels: np.ndarray,
    costs: np.ndarray,
    totals: np.ndarray,
) -> int:
    """Replace each label p by the nearest of the centers ``p * child_count`` to ``(p + 1) * child_count - 1``."""
    width = centers.values.shape[1]
    tile_rows = choose_tile_rows(rows.row_count, width)
    buffer = np.empty(tile_rows * (width + 2))
    values, invalid_count = simd.get_pointer(buffer), 0
    row_terms, tile_costs = simd.advance(values, tile_rows * width), simd.advance(values, tile_rows * (width + 1))
    for start in range(0, rows.row_count, max(tile_rows, 1)):
        count, tile_labels = min(tile_rows, rows.row_count - start), simd.advance(simd.get_pointer(labels), start)
        load_tile(rows, start, count, centers.metric, centers.scale, values)
        if centers.metric == KL:
            compute_row_terms(values, count, width, row_terms)
        for row in range(count):
            first = label = max(tile_labels[row], 0) * child_count
            best_cost = math.inf
            for center in range(first, first + child_count):
                cost = compute_cost(simd.advance(values, row * width), row_terms[row], centers, center)
                label, best_cost = (center, cost) if cost < best_cost else (label, best_cost)
            tile_labels[row], tile_costs[row] = label, best_cost
        invalid_count += finish_tile(values, start, count, tile_costs, centers, weights, tile_labels, costs, totals)
    simd.keep_alive(buffer)
    return invalid_count
