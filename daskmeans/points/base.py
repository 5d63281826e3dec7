"""The interface that every algorithm is written against."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.assignment.statistics import Statistics
from daskmeans.io.source import Region
from daskmeans.points.blocks import Block, BlockPlan, reduce_tree
from daskmeans.points.segment import Segment
from daskmeans.rows import Rows, RowSet, concatenate_row_sets

if TYPE_CHECKING:
    from daskmeans.points.local import MemoryPoints

NO_ROWS_MESSAGE = "X has no row to cluster: every row is omitted or has a sample_weight of zero."


@dataclass(frozen=True, eq=False)
class Reduction[Result]:
    """One pass: ``map_segment(segment, argument)`` on every segment, merged by ``merge(left, right)``.

    Neither function may modify its arguments. If `is_gathered`, the order of merging must not affect the result; the
    client then merges results as they arrive, so that no worker holds the total.
    """

    name: str
    map_segment: Callable[[Segment, Any], Result]
    merge: Callable[[Result, Result], Result]
    argument: Any
    is_gathered: bool = False

    def reduce_block(self, block: Block) -> Result:
        return reduce_tree((self.map_segment(segment, self.argument) for segment in block), self.merge)


def _sum_segment(segment: Segment, centers: Centers) -> Statistics:
    return segment.assign(centers, with_totals=True).statistics


def _map_with_checksum(map_segment: Callable[[Segment, Any], Any], segment: Segment, argument: Any) -> tuple[Any, int]:
    return map_segment(segment, argument), segment.get_checksum()


def _merge_with_checksum(
    merge: Callable[[Any, Any], Any], left: tuple[Any, int], right: tuple[Any, int]
) -> tuple[Any, int]:
    return merge(left[0], right[0]), left[1] + right[1]


def _take_segment_rows(segment: Segment, argument: tuple[np.ndarray, Centers]) -> list[RowSet]:
    indices, unit_center = argument
    first, last = segment.get_indices(np.array([0, len(segment) - 1]))
    indices = indices[indices.searchsorted(first) : indices.searchsorted(last, "right")]
    if len(segment.origin.region) == 1 or not len(indices):
        selection = indices - first
    else:
        selection = np.flatnonzero(np.isin(segment.get_indices(), indices))
    rows = RowSet(segment.get_indices(selection), *segment.take(selection))
    if len(selection):
        rows.weights[~segment.find_valid_rows(unit_center, selection)] = 0
    return [rows]


@dataclass(eq=False)
class PassLog:
    """The record of a job's passes, which all points that stand for its input share.

    Attributes
    ----------
    rows_read
        The rows that all passes have visited, whether or not they were cached.
    verify_checksum
        If set, it receives a checksum of all rows and weights after the next pass, and is then unset.
    """

    rows_read: int = 0
    verify_checksum: Callable[[int], None] | None = None

    def record_pass(self, row_count: int, get_checksum: Callable[[], int]) -> None:
        if self.verify_checksum is not None:
            self.verify_checksum(get_checksum())
            self.verify_checksum = None
        self.rows_read += row_count


class Points(ABC):
    """Rows and weights in blocks. Leaving the context releases what is cached."""

    def __init__(self, plan: BlockPlan, metric: Metric, is_monitored: bool = False) -> None:
        self.plan, self.metric, self.is_monitored = plan, metric, is_monitored
        self.shape, self.row_count, self.feature_count = plan.shape, plan.shape.row_count, plan.shape.feature_count
        self.log = PassLog()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def _reduce[Result](self, reduction: Reduction[Result], regions: dict[int, Region] | None = None) -> Result:
        """Reduce all blocks or, by block index, at least the `regions`."""

    @abstractmethod
    def _read_blocks(self) -> MemoryPoints:
        """Return the same blocks in this process's memory."""

    def gather(self) -> MemoryPoints:
        """Read the rows into this process's memory, as one pass. Passes over the result are not counted."""
        gathered = self._read_blocks()
        self.log.record_pass(self.row_count, lambda: sum(each.get_checksum() for each in gathered.list_segments()))
        return gathered

    def cache_locally(self) -> MemoryPoints:
        """Return the rows in this process's memory, as points whose passes count as passes over these."""
        cached = self._read_blocks()
        cached.log = self.log
        return cached

    def map_reduce[Result](self, reduction: Reduction[Result]) -> Result:
        if self.log.verify_checksum is None:
            result, checksum = self._reduce(reduction), 0
        else:
            map_segment = partial(_map_with_checksum, reduction.map_segment)
            merge = partial(_merge_with_checksum, reduction.merge)
            result, checksum = self._reduce(
                Reduction(reduction.name, map_segment, merge, reduction.argument, reduction.is_gathered)
            )
        self.log.record_pass(self.row_count, lambda: checksum)
        return result

    def compute_statistics(self, centers: Centers, name: str = "lloyd") -> Statistics:
        return self.map_reduce(Reduction(name, _sum_segment, Statistics.merge, centers))

    def take(self, indices: np.ndarray) -> RowSet:
        """Return the rows at the sorted, distinct `indices`, with weight 0 if omitted. Other blocks are not read."""
        reduction = Reduction(
            "take", _take_segment_rows, operator.add, (indices, self.build_unit_centers(1)), is_gathered=True
        )
        self.log.rows_read += len(indices)
        return concatenate_row_sets(self._reduce(reduction, self.plan.locate_rows(indices)))

    def build_centers(self, rows: Rows) -> Centers:
        """Return the centers that are nearest to `rows`."""
        return Centers.from_rows(rows, self.metric)

    def build_unit_centers(self, count: int) -> Centers:
        """Return centers of ones, which are valid under every metric, for passes that only sum or validate rows."""
        return Centers(np.ones((count, self.feature_count)), self.metric)
