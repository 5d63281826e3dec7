"""The interface that every algorithm is written against."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.assignment.statistics import Statistics
from daskmeans.io.source import Region
from daskmeans.points.blocks import Block, BlockPlan, reduce_tree
from daskmeans.points.groups import GroupProcessor, Regrouping, Splitter
from daskmeans.points.scans import (
    Checksums,
    Collector,
    RowValues,
    Scan,
    ScanRequest,
    compute_checksums,
    fill_segment,
    merge_checksums,
    scan_segment,
    sum_segment,
)
from daskmeans.points.segment import Segment
from daskmeans.progress import track_pass
from daskmeans.rows import Rows, RowSet, drain_row_sets

if TYPE_CHECKING:
    from daskmeans.points.local import MemoryPoints

NO_ROWS_MESSAGE = "X has no row to cluster: every row is omitted or has a sample_weight of zero."

_MIN_COMPACT_TABLE_BYTES = 4 * 2**20  # A smaller table of totals stays in the CPU's cache, so clearing it is cheap.


@dataclass(frozen=True, eq=False)
class Reduction[Result]:
    """One pass: ``map_segment(segment, argument)`` on every segment, merged by ``merge(left, right)``.

    Neither function may modify its arguments.

    Attributes
    ----------
    is_gathered
        The result holds rows, and the order of merging does not affect it. The client then merges results as they
        arrive, so that no worker holds the total.
    detach
        Splits a result in two: the part that is merged in the fixed tree, and the part that is gathered.
    """

    name: str
    map_segment: Callable[[Segment, Any], Result]
    merge: Callable[[Result, Result], Result]
    argument: Any
    is_gathered: bool = False
    detach: Callable[[Result], tuple[Result, Result]] | None = None

    def reduce_block(self, block: Block) -> Result:
        return reduce_tree((self.map_segment(segment, self.argument) for segment in block), self.merge)

    def add_checksums(self) -> Reduction[tuple[Result, Checksums]]:
        functions: dict[str, Any] = {
            "map_segment": partial(_map_with_checksums, self.map_segment),
            "merge": partial(_merge_with_checksums, self.merge),
            "detach": self.detach and partial(_detach_with_checksums, self.detach),
        }
        return replace(self, **functions)  # type: ignore[return-value]


def _map_with_checksums(map_segment: Callable, segment: Segment, argument: Any) -> tuple[Any, Checksums]:
    return map_segment(segment, argument), compute_checksums([segment])


def _merge_with_checksums(merge: Callable, left: tuple, right: tuple) -> tuple[Any, Checksums]:
    return merge(left[0], right[0]), merge_checksums(left[1], right[1])


def _detach_with_checksums(detach: Callable, result: tuple) -> tuple[tuple, tuple]:
    ordered, gathered = detach(result[0])
    return (ordered, result[1]), (gathered, {})


def _take_segment_rows(segment: Segment, argument: tuple[np.ndarray, Centers]) -> list[RowSet]:
    indices, unit_center = argument
    first, last = segment.get_indices(np.array([0, len(segment) - 1]))
    indices = indices[indices.searchsorted(first) : indices.searchsorted(last, "right")]
    if len(segment.origin.region) == 1 or not len(indices):
        selection = indices - first
    else:
        selection = np.flatnonzero(np.isin(segment.get_indices(), indices))
    return [segment.take_validated(selection, unit_center)]


@dataclass(eq=False)
class PassLog:
    """The record of a job's passes, which all points that stand for its input share.

    Attributes
    ----------
    rows_read
        The rows that all passes have visited, whether or not they were cached.
    verify_checksums
        While it is set, it receives the checksums of the blocks that each pass has read, before the pass returns.
    """

    rows_read: int = 0
    verify_checksums: Callable[[Checksums], None] | None = None


class Points(ABC):
    """Rows and weights in blocks. Leaving the context releases what is cached.

    Attributes
    ----------
    spare_bytes
        The memory of this process that the plan leaves unused.
    keeps_labels
        Whether the memory plan has room for every row's label in this process.
    latest_labels
        The token of the centers of the latest pass that had to read its rows, and the labels that it found.
    """

    def __init__(self, plan: BlockPlan, metric: Metric, is_monitored: bool = False) -> None:
        self.plan, self.metric, self.is_monitored = plan, metric, is_monitored
        self.shape, self.row_count, self.feature_count = plan.shape, plan.shape.row_count, plan.shape.feature_count
        self.log = PassLog()
        self.spare_bytes, self.keeps_labels = math.inf, False
        self.latest_labels: tuple[bytes, list[RowValues]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    @abstractmethod
    def is_cached(self) -> bool:
        """Whether a pass finds its rows in memory. No result may depend on it."""

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def _reduce[Result](self, reduction: Reduction[Result], regions: dict[int, Region] | None = None) -> Result:
        """Reduce all blocks or, by block index and in their order, at least the `regions`."""

    @abstractmethod
    def _read_blocks(self) -> MemoryPoints:
        """Return the same blocks in this process's memory."""

    @abstractmethod
    def _process_groups(self, regrouping: Regrouping, receive: Callable[[int, Any, int], None]) -> None:
        """Call ``receive(group, result, row_count)`` for each group, in any order, after ``_verify_checksums``."""

    def _verify_checksums(self, checksums: Checksums) -> None:
        if self.log.verify_checksums is not None:
            self.log.verify_checksums(checksums)

    def gather(self) -> MemoryPoints:
        """Read the rows into this process's memory, as one pass. Passes over the result are not counted."""
        gathered = self._read_blocks()
        if self.log.verify_checksums is not None:
            self.log.verify_checksums(compute_checksums(gathered.list_segments()))
        self.log.rows_read += self.row_count
        gathered.spare_bytes = self.spare_bytes
        return gathered

    def cache_locally(self) -> MemoryPoints:
        """Return the rows in this process's memory, as points whose passes count as passes over these."""
        cached = self._read_blocks()
        cached.log, cached.spare_bytes, cached.keeps_labels = self.log, self.spare_bytes, self.keeps_labels
        return cached

    def map_reduce[Result](self, reduction: Reduction[Result], block_indices: Iterable[int] | None = None) -> Result:
        """Run one pass over all blocks, or over those at `block_indices`."""
        if block_indices is None:
            regions, row_count = None, self.row_count
        else:
            regions = {index: self.plan.get_region(index) for index in sorted(map(int, block_indices))}
            row_count = sum(map(self.plan.count_rows, regions))
        if self.log.verify_checksums is None:
            result = self._reduce(reduction, regions)
        else:
            result, checksums = self._reduce(reduction.add_checksums(), regions)
            self._verify_checksums(checksums)
        self.log.rows_read += row_count
        return result

    def compute_statistics(
        self, centers: Centers, name: str = "lloyd", block_indices: Iterable[int] | None = None
    ) -> Statistics:
        """Assign the rows of all blocks, or of those at `block_indices`, and return the clusters' totals."""
        if self._has_compact_totals(centers) or (self.keeps_labels and not self.is_cached):
            return self.scan(centers, name, None, block_indices)[0]
        return self.map_reduce(Reduction(name, sum_segment, Statistics.merge, centers), block_indices)

    def scan(
        self, centers: Centers, name: str, collect: Collector | None, block_indices: Iterable[int] | None = None
    ) -> tuple[Statistics, Any]:
        """Return ``compute_statistics``, and the merged results of ``collect(segment, labels, costs)``, from one pass.

        Those results have a method ``merge(other)`` whose order has no effect. They go to the client as they finish.
        """
        with_labels = self.keeps_labels and not self.is_cached and block_indices is None
        if with_labels:
            self.latest_labels = None
        request = ScanRequest(centers, self._has_compact_totals(centers), with_labels, collect)
        detach = Scan.detach if with_labels or collect is not None else None
        reduction = Reduction(name, scan_segment, Scan.merge, request, collect is not None, detach)
        scan = self.map_reduce(reduction, block_indices)
        if with_labels:
            self.latest_labels = centers.token, scan.labels
        return scan.get_statistics(), scan.collected

    def _has_compact_totals(self, centers: Centers) -> bool:
        """Return whether a segment leaves most of a large table of totals untouched."""
        return centers.values.nbytes >= _MIN_COMPACT_TABLE_BYTES and 2 * self.plan.segment_rows <= len(centers)

    def map_rows(
        self, fill: Callable[[Segment, Any, np.ndarray], None], argument: Any, dtype: Any, *width: int
    ) -> np.ndarray:
        """Return one value, or `width` values, per row. ``fill(segment, argument, output)`` writes a segment's.

        It does not count as a pass.
        """
        request = fill, argument, dtype, width
        parts = self._reduce(Reduction("labels", fill_segment, operator.add, request, is_gathered=True))
        return self.join_rows(parts)

    def join_rows(self, parts: list[RowValues]) -> np.ndarray:
        """Return the values of all rows in one array. `parts` is emptied meanwhile, which frees its memory."""
        output = np.empty((self.row_count, *parts[0].values.shape[1:]), parts[0].values.dtype)
        while parts:
            origin, positions, values = parts.pop()
            output[origin.locate(positions)] = values
        return output

    def map_groups[Result](
        self,
        name: str,
        split_segment: Splitter,
        argument: Any,
        process_group: GroupProcessor[Result],
        group_arguments: Sequence[Any],
        observe: Callable[[int, Result], None] | None = None,
    ) -> list[Result]:
        """Regroup the rows, and return the result of each group, which is an independent task. It is one pass.

        Parameters
        ----------
        split_segment
            ``split_segment(segment, argument)`` returns an int32 group index for each row, or -1 to drop the row, and
            an int32 tag.
        process_group
            ``process_group(row_set, tags, group_arguments[group])`` receives a group's rows, possibly none, in index
            order. Passes that it makes over ``MemoryPoints`` run in its own thread.
        observe
            Called in this thread with each group's index and result as it finishes, in any order.
        """
        has_checksums = self.log.verify_checksums is not None
        regrouping = Regrouping(name, split_segment, argument, process_group, group_arguments, has_checksums)
        results: list[Any] = [None] * len(group_arguments)
        with track_pass(name, self.row_count) as advance:

            def receive(group: int, result: Result, row_count: int) -> None:
                results[group] = result
                advance(row_count)
                if observe is not None:
                    observe(group, result)

            self._process_groups(regrouping, receive)
        self.log.rows_read += self.row_count
        return results

    def take(self, indices: np.ndarray) -> RowSet:
        """Return the rows at the sorted, distinct `indices`, with weight 0 if omitted. Other blocks are not read."""
        reduction = Reduction(
            "take", _take_segment_rows, operator.add, (indices, self.build_unit_centers(1)), is_gathered=True
        )
        self.log.rows_read += len(indices)
        return drain_row_sets(self._reduce(reduction, self.plan.locate_rows(indices)))

    def build_centers(self, rows: Rows) -> Centers:
        """Return the centers that are nearest to `rows`."""
        return Centers.from_rows(rows, self.metric)

    def build_unit_centers(self, count: int) -> Centers:
        """Return centers of ones in scaled units, valid under every metric, for passes that only sum or validate."""
        deviations = self.metric.deviations
        return Centers(np.full((count, self.feature_count), 1.0 if deviations is None else deviations), self.metric)
