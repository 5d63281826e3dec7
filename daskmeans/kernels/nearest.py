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
    compute_four_costs,
    compute_row_terms,
    finish_tile,
    gather_four,
    get_quad,
    measure_rows,
    pad_list,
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
from daskmeans.kernels.simd import Pointer
from daskmeans.kernels.tiles import KL, DenseRows, choose_tile_rows, load_tile, round_up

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
    candidates: Pointer  # the center with the lowest key, and then the nearest one
    candidate_costs: Pointer
    listed_rows: Pointer
    rival_keys: Pointer  # the second lowest key of all groups
    group_rows: Pointer
    group_row_counts: Pointer
    lowest_keys: Pointer
    runner_up_keys: Pointer
    row_numbers: Pointer  # 0, 1, 2, ...


@inline
def _list_rows(flags: Pointer, count: int, rows: Pointer) -> int:
    """Write the rows whose flag is 1 rather than 0, and return their count."""
    row_count = 0
    for row in range(count):
        rows[row_count] = row
        row_count += flags[row]
    pad_list(rows, row_count)
    return row_count


@subroutine
def _apply_bounds(
    work: Workspace,
    count: int,
    cost_unit: float,
    labels: Pointer,
    bounds: Pointer,
    drifts: np.ndarray,
    gaps: np.ndarray,
    unit_ratio: float,
) -> int:
    """Lower the bounds by the drifts, list the rows that each group must score, and count the active rows.

    A group is also no nearer than its gap to the row's center minus the row's distance to that center (Elkan 2003).
    """
    is_active = work.candidates
    for row in range(0, count, 8):
        squares = simd.convert(simd.load(work.costs, row, 8) * simd.splat(cost_unit, 8), np.float32)
        distances = simd.sqrt(squares + simd.splat(np.float32(1e-37), 8))
        simd.store(work.distances, row, distances * simd.splat(np.float32(_GROW), 8))
        simd.store(is_active, row, simd.splat(np.int32(0), 8))
    ratio, no_keys = simd.splat(np.float32(unit_ratio * _SHRINK), 8), simd.splat(np.int32(NO_KEY), 8)
    zeros, ones = simd.splat(np.int32(0), 8), simd.splat(np.int32(1), 8)
    for group in range(len(drifts)):
        offset, drift = group * work.tile_rows, simd.splat(drifts[group], 8)
        for row in range(0, count, 8):
            lowered = simd.load(bounds, offset + row, 8) * ratio - drift
            if len(gaps):
                table = simd.advance(simd.get_pointer(gaps), group * gaps.shape[1])
                spans = simd.join_halves(
                    gather_four(table, get_quad(labels, row)), gather_four(table, get_quad(labels, row + 4))
                )
                spans = spans - simd.load(work.distances, row, 8)
                lowered = simd.select_less(lowered, spans, spans, lowered)
            simd.store(bounds, offset + row, lowered)
            simd.store(work.lowest_keys, offset + row, no_keys)
            simd.store(work.runner_up_keys, offset + row, no_keys)
            is_needed = simd.select_less(simd.load(work.distances, row, 8), lowered, zeros, ones)
            simd.store(is_active, row, simd.load(is_active, row, 8) | is_needed)
            simd.store(work.rival_keys, row, is_needed)
        work.group_row_counts[group] = _list_rows(work.rival_keys, count, simd.advance(work.group_rows, offset))
    return _list_rows(is_active, count, work.active_rows)


@subroutine
def _rank_groups(work: Workspace, count: int, group_count: int, group_size: int) -> None:
    """Write each row's rival key, and to `candidates` the slot of its lowest key."""
    for row in range(0, count, 8):
        lowest = rival = simd.splat(np.int32(NO_KEY), 8)
        first_slots = simd.splat(np.int32(0), 8)
        for group in range(group_count):
            simd.prevent_unrolling(group)
            keys = simd.load(work.lowest_keys, group * work.tile_rows + row, 8)
            runner_up = simd.load(work.runner_up_keys, group * work.tile_rows + row, 8)
            rival = simd.minimum(simd.maximum(lowest, keys), simd.minimum(rival, runner_up))
            first_slots = simd.select_less(keys, lowest, simd.splat(np.int32(group * group_size), 8), first_slots)
            lowest = simd.minimum(lowest, keys)
        simd.store(work.candidates, row, first_slots + (lowest & simd.splat(np.int32(OFFSET_MASK), 8)))
        simd.store(work.rival_keys, row, rival)


@inline
def _is_nearer(cost: float, center: int, best_cost: float, best_center: int) -> bool:
    return (cost < best_cost) | ((cost == best_cost) & (center < best_center))


@subroutine
def _recheck_row(work: Workspace, row: int, group_count: int, centers: ExactCenters, packed: Filter) -> None:
    """Update the candidate and the cost of a row for which the filter leaves several centers."""
    for group in range(group_count):
        index, limit = group * work.tile_rows + row, work.costs[row] * packed.cost_unit
        key = work.lowest_keys[index]
        if key == NO_KEY or get_bound(key) > limit:
            continue
        first_slot = group * packed.group_size
        stop_slot = min(first_slot + packed.group_size, len(packed.center_slots))
        is_single = get_bound(work.runner_up_keys[index]) > limit
        if is_single:
            first_slot += key & OFFSET_MASK
            stop_slot = first_slot + 1
        bounds = simd.splat(np.float32(-math.inf), PANEL_SIZE)
        for slot in range(first_slot, stop_slot):
            if not is_single and slot % PANEL_SIZE == 0:
                bounds = score_panel(work.filter_rows, (row, row, row, row), packed, slot)[0]
            center = packed.slot_centers[slot] + 0
            if center != work.candidates[row] and not simd.get_lane(bounds, slot % PANEL_SIZE) > limit:
                labels = center, center, center, center
                costs = compute_four_costs(work.values, work.row_terms, (row, row, row, row), centers, labels)
                if _is_nearer(simd.get_lane(costs, 0), center, work.costs[row], work.candidates[row]):
                    work.costs[row], work.candidates[row] = simd.get_lane(costs, 0), center
                    limit = work.costs[row] * packed.cost_unit


@subroutine
def _resolve_labels(
    work: Workspace,
    row_count: int,
    active_count: int,
    group_count: int,
    centers: ExactCenters,
    packed: Filter,
    previous: Pointer,
    has_previous: bool,
) -> None:
    """Write the nearest center of each active row to `candidates`, and its cost.

    With `has_previous`, the costs hold those to the `previous` labels.
    """
    slot_centers, count = simd.get_pointer(packed.slot_centers), 0
    if has_previous:
        for position in range(active_count):
            simd.prevent_unrolling(position)
            row = work.active_rows[position]
            center = slot_centers[work.candidates[row]]
            is_changed = center != previous[row]
            work.candidates[row], work.listed_rows[count] = center, row
            count += is_changed
        pad_list(work.listed_rows, count)
    else:
        for row in range(active_count):
            work.candidates[row] = slot_centers[work.candidates[row]]
    rows, costs = (work.listed_rows, work.candidate_costs) if has_previous else (work.active_rows, work.costs)
    measure_rows(
        work.values, work.row_terms, rows, count if has_previous else active_count, centers, work.candidates, costs
    )
    for position in range(count):
        row = work.listed_rows[position]
        if _is_nearer(costs[row], work.candidates[row], work.costs[row], previous[row]):
            work.costs[row] = costs[row]
        else:
            work.candidates[row] = previous[row]
    # Inactive rows have no rival. The comparison is strict, so the margin includes ties.
    unit, mask = simd.splat(packed.cost_unit * _GROW, 8), simd.splat(np.int32(~OFFSET_MASK), 8)
    for first in range(0, row_count, 8):
        rivals = simd.convert(simd.reinterpret(simd.load(work.rival_keys, first, 8) & mask, np.float32), np.float64)
        if simd.is_any_less(rivals, simd.load(work.costs, first, 8) * unit + simd.splat(1e-300, 8)):
            for row in range(first, min(first + 8, row_count)):
                if get_bound(work.rival_keys[row]) <= work.costs[row] * packed.cost_unit:
                    _recheck_row(work, row, group_count, centers, packed)


@subroutine
def _store_bounds(
    work: Workspace, count: int, active_count: int, group_count: int, packed: Filter, labels: Pointer, bounds: Pointer
) -> None:
    """Raise the bound of each scored group to its nearest center other than the row's own."""
    center_slots, center_groups = simd.get_pointer(packed.center_slots), simd.get_pointer(packed.center_groups)
    for position in range(active_count):
        row = work.active_rows[position]
        label, group = work.candidates[row], center_groups[work.candidates[row]]
        index = group * work.tile_rows + row
        if work.lowest_keys[index] & OFFSET_MASK == center_slots[label] - group * packed.group_size:
            work.lowest_keys[index] = work.runner_up_keys[index]
        if labels[row] != label:
            index = center_groups[labels[row]] * work.tile_rows + row
            bounds[index] = min(bounds[index], np.float32(work.distances[row] * _SHRINK**3 - 1e-18))
    no_keys, zeros = simd.splat(np.int32(NO_KEY), 8), simd.splat(np.int32(0), 8)
    for group in range(group_count):
        for index in range(group * work.tile_rows, group * work.tile_rows + count, 8):
            keys = simd.load(work.lowest_keys, index, 8)
            squares = simd.reinterpret(simd.maximum(keys, zeros) & simd.splat(np.int32(~OFFSET_MASK), 8), np.float32)
            scored = simd.select_less(keys, no_keys, simd.reinterpret(simd.sqrt(squares), np.int32), zeros)
            bits = simd.cast_pointer(bounds, np.int32)
            simd.store(bits, index, simd.maximum(scored, simd.load(bits, index, 8)))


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
    gaps: np.ndarray,
    unit_ratio: float,
) -> int:
    """Write each row's nearest center to `labels`, and return the count of invalid rows, whose label is -1.

    Every array but `labels` may be empty; see ``finish_tile`` for the outputs. `bounds`
    receives each row's distance to the other centers of each group. If `drifts` is given, `labels` and `bounds` hold
    the results for earlier centers in the same slots, whose length unit was this filter's divided by `unit_ratio`.
    """
    width = centers.values.shape[1]
    tile_rows = choose_tile_rows(rows.row_count, width, len(packed.center_slots))
    group_count = (len(packed.biases) + packed.group_size - 1) // packed.group_size
    filter_width = width // 2 if packed.is_quantized else width
    doubles = np.empty(tile_rows * (width + 3) + 8)
    words = np.empty(tile_rows * (filter_width + 8 + 3 * group_count) + group_count, np.int32)
    # Aligned vectors do not straddle cache lines.
    values = simd.advance(simd.get_pointer(doubles), -(np.int64(doubles.ctypes.data) // 8) % 8)
    integers = simd.advance(simd.get_pointer(words), tile_rows * filter_width)
    floats = simd.cast_pointer(simd.advance(integers, 5 * tile_rows), np.float32)
    per_group, group_stride = simd.advance(integers, 8 * tile_rows), group_count * tile_rows
    has_previous, row_numbers = len(drifts) > 0, simd.advance(integers, 4 * tile_rows)
    work = Workspace(
        tile_rows,
        values,
        simd.advance(values, tile_rows * width),
        simd.advance(values, tile_rows * (width + 1)),
        FilterRows(simd.get_pointer(words), floats, simd.advance(floats, tile_rows), filter_width),
        simd.advance(floats, 2 * tile_rows),
        integers if has_previous else row_numbers,
        simd.advance(integers, tile_rows),
        simd.advance(values, tile_rows * (width + 2)),
        simd.advance(integers, 3 * tile_rows),
        simd.advance(integers, 2 * tile_rows),
        per_group,
        simd.advance(per_group, 3 * group_stride),
        simd.advance(per_group, group_stride),
        simd.advance(per_group, 2 * group_stride),
        row_numbers,
    )
    for row in range(tile_rows):
        work.row_numbers[row] = row
    invalid_count = 0
    for start in range(0, rows.row_count, tile_rows):
        active_count = count = min(tile_rows, rows.row_count - start)
        tile_labels = simd.advance(simd.get_pointer(labels), start)
        tile_bounds = simd.advance(simd.get_pointer(bounds), start * group_count)
        pad_list(work.row_numbers, count)
        load_tile(rows, start, count, centers.metric, centers.scale, values)
        if centers.metric == KL:
            compute_row_terms(values, count, width, work.row_terms)
        if has_previous:
            for row in range(count):
                tile_labels[row] = work.listed_rows[row] = max(tile_labels[row], 0)
            for row in range(count, round_up(count, 8)):
                work.listed_rows[row] = 0
            measure_rows(values, work.row_terms, work.row_numbers, count, centers, tile_labels, work.costs)
            active_count = _apply_bounds(
                work, count, packed.cost_unit, work.listed_rows, tile_bounds, drifts, gaps, unit_ratio
            )
        pack_rows(values, work.row_terms, work.active_rows, active_count, centers, packed, work.filter_rows)
        for group in range(group_count):
            offset = group * tile_rows
            indices = simd.advance(work.group_rows, offset) if has_previous else work.active_rows
            lowest, runner_up = simd.advance(work.lowest_keys, offset), simd.advance(work.runner_up_keys, offset)
            row_count = work.group_row_counts[group] if has_previous else count
            score_group(work.filter_rows, indices, row_count, packed, group, lowest, runner_up)
        _rank_groups(work, count, group_count, packed.group_size)
        _resolve_labels(work, count, active_count, group_count, centers, packed, tile_labels, has_previous)
        if len(bounds):
            previous_labels = tile_labels if has_previous else work.candidates
            _store_bounds(work, count, active_count, group_count, packed, previous_labels, tile_bounds)
        for position in range(active_count if has_previous else 0):
            simd.prevent_unrolling(position)
            tile_labels[work.active_rows[position]] = work.candidates[work.active_rows[position]]
        for row in range(0 if has_previous else count):
            tile_labels[row] = work.candidates[row]
        invalid_count += finish_tile(
            rows, values, start, count, work.costs, centers, weights, tile_labels, costs, totals
        )
    simd.keep_alive(doubles, words)
    return invalid_count
