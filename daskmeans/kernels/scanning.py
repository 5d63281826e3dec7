"""The pruned search: each row's nearest centers, exactly, from a small part of the arithmetic.

Three stages exclude centers; see ``projection`` for the first two forms.

1. Every center's head is scored in bytes. A *key* is half the squared distance between two heads, plus at most 1,
   modulo 2**16 and minus 2**15. An overflow only lowers a key, so it never excludes a center wrongly.
2. The centers with the lowest keys get grid distances. These give a limit, and so do those whose keys meet it.
3. The centers that the grid's rounding cannot separate get exact costs.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, kernel, subroutine
from daskmeans.kernels.costs import (
    ExactCenters,
    compute_four_costs,
    finish_cost,
    get_quad,
    pad_list,
)
from daskmeans.kernels.projection import (
    GRID_LANES,
    HEAD_LIMIT,
    PANEL_SIZE,
    Grid,
    Heads,
    Projection,
    align_pointer,
    project_rows,
    quantize_rows,
    round_head,
)
from daskmeans.kernels.simd import Pointer, Vector
from daskmeans.kernels.tiles import DenseRows, get_four_rows, load_tile, prefetch_row, round_up

# The keys of this many rows and centers, 256 KiB, stay in the L2 cache between their computation and their scans.
_TILE_ROWS, _RANGE_SLOTS = 16, 8192
_MIN_KEY, _MAX_KEY = -(2**15), 2**15 - 1
_MAX_HEAD_LIMIT = 362.0  # Half its square is below 2**16.
_MIN_CLASS_COUNT = 4  # This gives about 8 first candidates. With fewer, the limit is often too wide.
_NO_DISTANCE = 2**31 - 1
_ROUNDING_ERROR = 0.51  # per coordinate of a grid form
_HEAD_MARGIN = 0.01  # head steps; it covers the float64 rounding of the remaining norm


class _Workspace(NamedTuple):
    """Pointers to the buffers of one tile, with an entry per row, and to the temporary ones of one row."""

    grids: Pointer
    is_in_range: Pointer
    heads: Pointer  # each int32 holds a pair of unsigned bytes twice
    head_biases: Pointer
    head_errors: Pointer
    keys: Pointer
    key_stride: int
    lowest: Pointer  # the `nearest_count` lowest squared grid distances so far, in increasing order
    nearest_count: int
    finalists: Pointer  # the slots that were within the limit when they were scored, then their squared distances
    finalist_stride: int
    finalist_counts: Pointer
    allowances: Pointer  # the grid distances that the row may still take; negative once its search is abandoned
    words: Pointer
    doubles: Pointer
    shorts: Pointer


class _RowState(NamedTuple):
    """One row's part of the workspace."""

    grid: Pointer
    lowest: Pointer
    slots: Pointer
    squares: Pointer
    finalist_count: Pointer
    nearest_count: int
    grid_margin: float  # twice the error of a grid distance


@subroutine
def _pack_tile(tile: Pointer, count: int, grid_map: Grid, projection: Projection, work: _Workspace) -> None:
    """Convert the tile's rows to their grid forms and heads, and reset their search."""
    grid_width, step_count = projection.grid_width, projection.head_size // 2
    quantize_rows(tile, count, grid_map, work.grids, work.is_in_range)
    project_rows(work.grids, count, projection, work.words)
    for row in range(count):
        grid, head = simd.advance(work.grids, row * grid_width), work.shorts
        dots = simd.advance(work.words, row * round_up(projection.head_size, GRID_LANES))
        work.head_biases[row], work.head_errors[row] = round_head(grid, dots, projection, work.doubles, head)
        for step in range(step_count):
            pair = head[2 * step] + HEAD_LIMIT | (head[2 * step + 1] + HEAD_LIMIT) << 8
            work.heads[row * step_count + step] = pair | pair << 16
        work.finalist_counts[row] = 0
    for index in range(count * work.nearest_count):
        work.lowest[index] = _NO_DISTANCE


@subroutine
def _score_heads(work: _Workspace, count: int, head_size: int, packed: Heads, first_slot: int, slot_count: int) -> None:
    """Write the keys of a range of slots."""
    heads, row_biases, keys, key_stride = work.heads, work.head_biases, work.keys, work.key_stride
    step_count, panels = head_size // 2, simd.cast_pointer(simd.get_pointer(packed.panels), np.int16)
    for slot in range(0, slot_count, PANEL_SIZE):
        panel = simd.advance(panels, (first_slot + slot) * step_count)
        biases = simd.load(simd.get_pointer(packed.biases), first_slot + slot, PANEL_SIZE)
        for row in range(0, count, 4):
            a, b, c, d = get_four_rows(heads, (row, row + 1, row + 2, row + 3), step_count)
            key_a = biases + simd.splat(row_biases[row], PANEL_SIZE)
            key_b = biases + simd.splat(row_biases[row + 1], PANEL_SIZE)
            key_c = biases + simd.splat(row_biases[row + 2], PANEL_SIZE)
            key_d = biases + simd.splat(row_biases[row + 3], PANEL_SIZE)
            for step in range(step_count):
                pairs = simd.load(panel, step * PANEL_SIZE, PANEL_SIZE)
                key_a = simd.multiply_add_bytes(simd.splat(a[step], 16), pairs, key_a)
                key_b = simd.multiply_add_bytes(simd.splat(b[step], 16), pairs, key_b)
                key_c = simd.multiply_add_bytes(simd.splat(c[step], 16), pairs, key_c)
                key_d = simd.multiply_add_bytes(simd.splat(d[step], 16), pairs, key_d)
            simd.store(keys, row * key_stride + slot, key_a)
            simd.store(keys, (row + 1) * key_stride + slot, key_b)
            simd.store(keys, (row + 2) * key_stride + slot, key_c)
            simd.store(keys, (row + 3) * key_stride + slot, key_d)


@inline
def _choose_first_key(keys: Pointer, slot_count: int, nearest_count: int, buffer: Pointer) -> int:
    """Return a key that a few more than `nearest_count` slots reach: the highest of the minima of as many classes."""
    minima = simd.load(keys, 0, PANEL_SIZE)
    for slot in range(PANEL_SIZE, slot_count, PANEL_SIZE):
        minima = simd.minimum(minima, simd.load(keys, slot, PANEL_SIZE))
    simd.store(buffer, 0, minima)
    class_count = PANEL_SIZE
    while class_count // 2 >= max(nearest_count, _MIN_CLASS_COUNT):
        class_count //= 2
        simd.store(buffer, 0, simd.minimum(simd.load(buffer, 0, 16), simd.load(buffer, class_count, 16)))
    key = _MIN_KEY
    for index in range(class_count):
        simd.prevent_unrolling(index)
        key = max(key, buffer[index])
    return key


@subroutine
def _list_slots(keys: Pointer, slot_count: int, low: int, high: int, masks: Pointer, slots: Pointer) -> int:
    """Write the offsets of the keys from `low` to `high` to `slots`, without branches, and return their count."""
    shift, span = (
        simd.splat(np.int16(_MIN_KEY - low), PANEL_SIZE),
        simd.splat(np.int16(_MIN_KEY + high - low), PANEL_SIZE),
    )
    mask_count = count = 0
    for slot in range(0, slot_count, PANEL_SIZE):
        mask = simd.mask_less(span, simd.load(keys, slot, PANEL_SIZE) + shift) ^ 0xFFFFFFFF
        masks[mask_count] = slot << 32 | mask
        mask_count += mask != 0
    while count < mask_count:  # A mask with further bits returns to the end of the queue.
        entry = masks[count]
        slots[count] = (entry >> 32) + simd.count_trailing_zeros(entry)
        masks[mask_count] = entry = entry & (entry - 1)
        mask_count += entry & 0xFFFFFFFF != 0
        count += 1
    return count


@inline
def _add_squares(row: Vector, center: Pointer, feature: int, total: Vector) -> Vector:
    differences = simd.reinterpret(row - simd.load(center, feature, GRID_LANES), np.int32)
    return simd.multiply_add_pairs(differences, differences, total)


@inline
def _get_limit(state: _RowState) -> float:
    """Return the grid distance beyond which a center is farther than `nearest_count` others."""
    return math.sqrt(state.lowest[state.nearest_count - 1]) + state.grid_margin


@subroutine
def _score_grids(state: _RowState, grid: Grid, grid_width: int, first_slot: int, offsets: Pointer, count: int) -> None:
    """Compute the grid distances to the slots at `offsets` from `first_slot`, and update the row's state."""
    grids, n_clusters = simd.advance(simd.get_pointer(grid.values), first_slot * grid_width), len(grid.slot_centers)
    limit = np.int32(min(_get_limit(state) ** 2 + 1, _NO_DISTANCE))
    pad_list(offsets, count)
    for position in range(0, count, 4):
        a, b, c, d = get_four_rows(grids, get_quad(offsets, position), grid_width)
        sum_a = sum_b = sum_c = sum_d = simd.splat(np.int32(0), 8)
        for feature in range(0, grid_width, GRID_LANES):
            row = simd.load(state.grid, feature, GRID_LANES)
            sum_a, sum_b = _add_squares(row, a, feature, sum_a), _add_squares(row, b, feature, sum_b)
            sum_c, sum_d = _add_squares(row, c, feature, sum_c), _add_squares(row, d, feature, sum_d)
        squares = simd.sum_four(
            simd.add_halves(sum_a), simd.add_halves(sum_b), simd.add_halves(sum_c), simd.add_halves(sum_d)
        )
        mask = simd.mask_less(squares, simd.splat(limit, 4)) & (1 << min(count - position, 4)) - 1
        while mask:
            lane, mask = simd.count_trailing_zeros(mask), mask & (mask - 1)
            slot, square = first_slot + offsets[position + lane], simd.get_lane(squares, lane)
            if slot >= n_clusters:
                continue
            index = state.finalist_count[0]
            state.slots[index], state.squares[index], state.finalist_count[0] = slot, square, index + 1
            for index in range(state.nearest_count):
                simd.prevent_unrolling(index)
                state.lowest[index], square = min(state.lowest[index], square), max(state.lowest[index], square)
            limit = np.int32(min(_get_limit(state) ** 2 + 1, _NO_DISTANCE))


@subroutine
def _search_range(
    work: _Workspace, row: int, grid: Grid, projection: Projection, heads: Heads, first_slot: int, slot_count: int
) -> None:
    """Update one row's finalists with a range of slots, unless that exceeds its allowance of grid distances."""
    grid_width, keys = projection.grid_width, simd.advance(work.keys, row * work.key_stride)
    state = _RowState(
        simd.advance(work.grids, row * grid_width),
        simd.advance(work.lowest, row * work.nearest_count),
        simd.advance(work.finalists, 2 * row * work.finalist_stride),
        simd.advance(work.finalists, (2 * row + 1) * work.finalist_stride),
        simd.advance(work.finalist_counts, row),
        work.nearest_count,
        4 * _ROUNDING_ERROR * math.sqrt(len(grid.origin)),
    )
    masks, low = simd.cast_pointer(work.doubles, np.int64), _MIN_KEY
    for is_limited in range(1 if first_slot else 0, 2):
        limit = _get_limit(state) * projection.head_unit + work.head_errors[row] + heads.error + _HEAD_MARGIN
        high = int(limit * limit / 2) + 1 + _MIN_KEY if limit < _MAX_HEAD_LIMIT else _MAX_KEY
        if not is_limited:
            high = _choose_first_key(keys, slot_count, work.nearest_count, work.shorts)
        if low <= high:
            count = _list_slots(keys, slot_count, low, high, masks, work.words)
            work.allowances[row] -= count
            if work.allowances[row] < 0:
                return
            _score_grids(state, grid, grid_width, first_slot, work.words, count)
            low = high + 1
    square_limit, kept_count = _get_limit(state) ** 2, 0
    for index in range(state.finalist_count[0]):
        simd.prevent_unrolling(index)
        slot, square = state.slots[index], state.squares[index]
        state.slots[kept_count], state.squares[kept_count] = slot, square
        kept_count += square <= square_limit
    state.finalist_count[0] = kept_count


@subroutine
def _list_candidates(work: _Workspace, row: int, values: Pointer, centers: ExactCenters, grid: Grid) -> int:
    """Write the centers that need exact costs to ``work.words``, and return their count, or 0 for a skipped row."""
    count = work.finalist_counts[row] + 0
    for index in range(count):
        simd.prevent_unrolling(index)
        work.words[index] = grid.slot_centers[work.finalists[2 * row * work.finalist_stride + index]]
    if not work.is_in_range[row]:
        cost = simd.get_lane(compute_four_costs(values, values, (0, 0, 0, 0), centers, (0, 0, 0, 0)), 0)
        count = 0 if math.isnan(cost) else len(grid.slot_centers)
        work.allowances[row] -= count
        for center in range(count):
            simd.prevent_unrolling(center)
            work.words[center] = center
    return count if work.allowances[row] >= 0 else 0


@subroutine
def _rank_exactly(
    row: Pointer, centers: ExactCenters, candidates: Pointer, count: int, labels: Pointer, costs: Pointer, size: int
) -> None:
    """Write the `size` nearest of the `candidates`, with ties to the lowest index, and their costs.

    Without as many finite costs, all become -1 and NaN.
    """
    for index in range(size):
        labels[index], costs[index] = 0, math.inf
    pad_list(candidates, count)
    for position in range(0, count, 4):
        quad_costs = compute_four_costs(row, row, (0, 0, 0, 0), centers, get_quad(candidates, position))
        for lane in range(min(count - position, 4)):
            cost, label, index = simd.get_lane(quad_costs, lane), candidates[position + lane], size
            while index and (cost < costs[index - 1] or (cost == costs[index - 1] and label < labels[index - 1])):
                index -= 1
                if index + 1 < size:
                    labels[index + 1], costs[index + 1] = labels[index], costs[index]
            if index < size:
                labels[index], costs[index] = label, cost
    for index in range(size):
        simd.prevent_unrolling(index)
        is_valid = costs[size - 1] < math.inf
        labels[index] = labels[index] if is_valid else -1
        costs[index] = finish_cost(costs[index], centers.metric) if is_valid else math.nan


@kernel
def find_nearest_centers(
    rows: DenseRows,
    centers: ExactCenters,
    grid: Grid,
    projection: Projection,
    heads: Heads,
    allowance: int,
    labels: np.ndarray,
    costs: np.ndarray,
) -> int:
    """Write each row's nearest centers under a geometric metric to its row of the C-order `labels`, nearest first.

    `costs` has the same shape, or is empty if there is one column. A row that is invalid, or that needs more than
    `allowance` distances beyond its heads, gets -1 and NaN. Returns the count of those distances for the other rows.
    """
    width, head_size, slot_count, nearest_count = (
        len(grid.origin),
        projection.head_size,
        len(heads.biases),
        labels.shape[1],
    )
    grid_width, component_count = round_up(width, GRID_LANES), round_up(head_size, GRID_LANES)
    key_stride = min(slot_count, _RANGE_SLOTS) + PANEL_SIZE  # The padding spreads the rows over the cache's sets.
    doubles = np.empty(_TILE_ROWS * (width + 1) + component_count + key_stride + 8)
    shorts = np.empty(_TILE_ROWS * (key_stride + grid_width + 1) + component_count + 3 * PANEL_SIZE, np.int16)
    words = np.empty(_TILE_ROWS * (2 * component_count + nearest_count + 3) + slot_count + 8, np.int32)
    finalists = np.empty(_TILE_ROWS * 2 * slot_count, np.int32)  # Only the first few of each row are usually touched.
    tile, keys, integers = align_pointer(doubles), align_pointer(shorts), simd.get_pointer(words)
    head_errors, grids = simd.advance(tile, _TILE_ROWS * width), simd.advance(keys, _TILE_ROWS * key_stride)
    work = _Workspace(
        grids,
        integers,
        simd.advance(integers, 3 * _TILE_ROWS),
        simd.advance(grids, _TILE_ROWS * grid_width),
        head_errors,
        keys,
        key_stride,
        simd.advance(integers, _TILE_ROWS * (3 + component_count)),
        nearest_count,
        simd.get_pointer(finalists),
        slot_count,
        simd.advance(integers, _TILE_ROWS),
        simd.advance(integers, 2 * _TILE_ROWS),
        simd.advance(integers, _TILE_ROWS * (3 + component_count + nearest_count)),
        simd.advance(head_errors, _TILE_ROWS),
        simd.advance(grids, _TILE_ROWS * (grid_width + 1)),
    )
    for index in range(_TILE_ROWS * grid_width):
        grids[index] = 0  # the padding
    distance_count = 0
    for start in range(0, rows.row_count, _TILE_ROWS):
        count = min(_TILE_ROWS, rows.row_count - start)
        load_tile(rows, start, count, centers.metric, centers.scale, tile)
        _pack_tile(tile, count, grid, projection, work)
        for row in range(count):
            work.allowances[row] = allowance
        for first_slot in range(0, slot_count, _RANGE_SLOTS):
            size = min(_RANGE_SLOTS, slot_count - first_slot)
            _score_heads(work, count, head_size, heads, first_slot, size)
            for row in range(count):
                prefetch_row(rows, start + count + row)
                if work.is_in_range[row] and work.allowances[row] >= 0:
                    _search_range(work, row, grid, projection, heads, first_slot, size)
        for row in range(count):
            values, first = simd.advance(tile, row * width), (start + row) * nearest_count
            candidate_count = _list_candidates(work, row, values, centers, grid)
            distance_count += allowance - work.allowances[row] if candidate_count else 0
            row_labels = simd.advance(simd.get_pointer(labels), first)
            if candidate_count == 1 and not len(costs):
                row_labels[0] = work.words[0]
                continue
            row_costs = simd.advance(simd.get_pointer(costs), first) if len(costs) else work.doubles
            _rank_exactly(values, centers, work.words, candidate_count, row_labels, row_costs, nearest_count)
    simd.keep_alive(doubles, shorts, words, finalists)
    return distance_count
