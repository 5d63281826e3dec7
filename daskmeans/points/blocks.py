"""The division of a source into blocks and segments, and the fixed tree that merges their results.

The plan depends on the source's metadata and on the number of clusters alone. Together with the tree it fixes the
order of every sum, whichever scheduler runs the pass.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from daskmeans.assignment.base import NO_VECTOR
from daskmeans.assignment.validation import check_weights
from daskmeans.execution.retries import call_with_retries
from daskmeans.io.source import ReadableSource, Region, check_block_shape, flatten_block
from daskmeans.kernels.exhaustive import is_exhaustive_faster
from daskmeans.kernels.tiles import EUCLIDEAN
from daskmeans.points.segment import Origin, Segment
from daskmeans.rows import Rows, RowShape

_SEGMENT_BYTES = 4 * 2**20  # bounds the temporary arrays of a kernel call
_MIN_SEGMENT_ROW_BYTES = 16  # Narrower rows still have a label, a cost and a weight.
_SEGMENT_OVERHEAD_SECONDS = 2e-4  # several times the overhead of a call on the thread pool
_MERGE_VALUE_SECONDS = 3e-9  # to clear and merge one of a segment's k * d sums
# A segment's rows should take this many times as long as its sums, as far as that leaves this many segments.
_MERGE_RATIOS_AND_SEGMENT_COUNTS = (40, 8), (6, 2)


class _RowCost(NamedTuple):
    """The seconds that a kernel takes per row, per value, per center, and per pair of a value and a center."""

    row: float
    value: float
    center: float
    pair: float

    def estimate_seconds(self, value_count: float, n_clusters: int) -> float:
        return self.row + self.value * value_count + n_clusters * (self.center + self.pair * value_count)


# Fitted to timings on one AVX2 core.
_SPARSE_COST = _RowCost(3e-8, 8e-9, 0, 1.5e-10)
_EXHAUSTIVE_COST = _RowCost(8e-9, 0, 0, 1e-10)
_FILTER_COST = _RowCost(1.5e-8, 6e-10, 1.3e-10, 1.6e-11)
_SPARSE_VALUE_BYTES = 8  # a float32 value and its int32 column
_EXHAUSTIVE_FEATURE_COUNTS = 2, 4  # The kernel takes as long for 1 as for 2, and one vector holds 4.


def estimate_row_seconds(shape: RowShape, n_clusters: int) -> float:
    """Return the time to assign one row on a nominal core. It is a unit of work: no clock affects a result."""
    if shape.is_sparse:
        return _SPARSE_COST.estimate_seconds(shape.row_bytes / _SPARSE_VALUE_BYTES, n_clusters)
    min_count, max_count = _EXHAUSTIVE_FEATURE_COUNTS
    if shape.feature_count <= max_count and is_exhaustive_faster(n_clusters, shape.feature_count, EUCLIDEAN):
        return _EXHAUSTIVE_COST.estimate_seconds(max(shape.feature_count, min_count), n_clusters)
    return _FILTER_COST.estimate_seconds(shape.feature_count, n_clusters)


def choose_segment_rows(shape: RowShape, n_clusters: int) -> int:
    row_seconds = estimate_row_seconds(shape, n_clusters)
    # Few segments idle cores, and many cost overhead, so their number grows as the square root of the work.
    seconds = max(math.sqrt(shape.row_count * row_seconds * _SEGMENT_OVERHEAD_SECONDS), _SEGMENT_OVERHEAD_SECONDS)
    row_count = min(seconds / row_seconds, _SEGMENT_BYTES / max(shape.row_bytes, _MIN_SEGMENT_ROW_BYTES))
    merge_rows = _MERGE_VALUE_SECONDS * n_clusters * shape.feature_count / row_seconds
    floors = (min(ratio * merge_rows, shape.row_count / count) for ratio, count in _MERGE_RATIOS_AND_SEGMENT_COUNTS)
    return math.ceil(max(row_count, *floors))


class Block(list[Segment]):
    """`whole` split into segments of equal size, which are views of it."""

    def __init__(self, whole: Segment, segment_rows: int, byte_count: float) -> None:
        count = max(round(len(whole) / segment_rows), 1)
        step = -(-len(whole) // (count + count % 2))  # an even count suits the usual numbers of cores
        super().__init__(
            [whole] if count == 1 else (whole.slice_rows(start, start + step) for start in range(0, len(whole), step))
        )
        self.whole, self.segment_rows, self.byte_count = whole, segment_rows, byte_count

    def __reduce__(self) -> tuple:
        return Block, (self.whole, self.segment_rows, self.byte_count)


@dataclass(frozen=True, eq=False)
class BlockPlan:
    offsets: tuple[tuple[int, ...], ...]  # the block boundaries along each row axis
    segment_rows: int
    shape: RowShape
    omits_nan: bool
    is_in_memory: bool  # whether the caller holds the input, so that any of its rows can be taken at no cost
    memo_bytes: float = 0

    @classmethod
    def from_chunks(
        cls, chunks: Iterable[Iterable[int]], shape: RowShape, n_clusters: int, omits_nan: bool, is_in_memory: bool
    ) -> BlockPlan:
        offsets = tuple(tuple(accumulate(sizes, initial=0)) for sizes in chunks)
        return cls(offsets, choose_segment_rows(shape, n_clusters), shape, omits_nan, is_in_memory)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(axis[-1] for axis in self.offsets)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return tuple(len(axis) - 1 for axis in self.offsets)

    @property
    def block_count(self) -> int:
        return math.prod(self.grid_shape)

    @property
    def max_block_rows(self) -> int:
        return math.prod(int(np.diff(axis).max()) for axis in self.offsets)

    def get_region(self, block_index: int) -> Region:
        region = []
        for axis in reversed(self.offsets):
            block_index, index = divmod(block_index, len(axis) - 1)
            region.append(slice(axis[index], axis[index + 1]))
        return tuple(reversed(region))

    def count_rows(self, block_index: int) -> int:
        return math.prod(axis.stop - axis.start for axis in self.get_region(block_index))

    def find_blocks(self, indices: np.ndarray) -> np.ndarray:
        """Return the index of the block of each row at `indices`."""
        axes = zip(self.offsets, np.unravel_index(indices, self.row_shape), strict=True)
        grid = [np.searchsorted(offsets, values, "right") - 1 for offsets, values in axes]
        return np.ravel_multi_index(grid, self.grid_shape)

    def locate_rows(self, indices: np.ndarray) -> dict[int, Region]:
        """Return, for each block that holds any of the rows at `indices`, the smallest region around them."""
        if len(self.offsets) == 1:
            ranges = enumerate(pairwise(indices.searchsorted(self.offsets[0]).tolist()))
            return {
                index: (slice(int(indices[start]), int(indices[stop - 1]) + 1),)
                for index, (start, stop) in ranges
                if stop > start
            }
        coordinates, block_indices = np.unravel_index(indices, self.row_shape), self.find_blocks(indices)
        regions = {}
        for index in np.unique(block_indices):
            selected = [values[block_indices == index] for values in coordinates]
            regions[int(index)] = tuple(slice(int(values.min()), int(values.max()) + 1) for values in selected)
        return regions

    def build_block(self, region: Region, rows: Rows, weights: Rows | None = None) -> Block:
        origin, row_count = Origin(region, self.row_shape), rows.shape[0]
        vector = NO_VECTOR if weights is None else check_weights(weights, origin.get_indices)
        whole = Segment(rows, vector, origin, range(row_count), self.omits_nan, self.memo_bytes)
        return Block(whole, self.segment_rows, row_count * (self.shape.row_bytes + self.memo_bytes) + vector.nbytes)


@dataclass(frozen=True, eq=False)
class BlockLoader:
    """Builds blocks. `rows` or `weights` is None where a Dask graph supplies them, or there are no weights."""

    plan: BlockPlan
    rows: ReadableSource | None
    weights: ReadableSource | None

    def load_region(self, region: Region, rows: Any = None, weights: Any = None) -> Block:
        """Return the block of `region`. `rows` and `weights` are the computed blocks of Dask arrays."""
        sizes = [axis.stop - axis.start for axis in region]
        if self.rows is None:
            rows = flatten_block(check_block_shape(rows, (*sizes, self.plan.shape.feature_count)))
        else:
            rows = call_with_retries(self.rows.read, region)
        if self.weights is not None:
            weights = call_with_retries(self.weights.read, region)
        elif weights is not None:
            check_block_shape(weights, (*sizes, 1))
        return self.plan.build_block(region, rows, weights)


def reduce_tree[Result](results: Iterable[Result], merge: Callable[[Result, Result], Result]) -> Result:
    """Merge `results` in a binary tree whose left subtrees are complete, holding one result per level.

    Reducing aligned runs of a power of two first, and then their results, performs the same merges.
    """
    stack: list[Result] = []
    for count, result in enumerate(results, 1):
        while count % 2 == 0:
            result, count = merge(stack.pop(), result), count // 2
        stack.append(result)
    result = stack.pop()
    while stack:
        result = merge(stack.pop(), result)
    return result
