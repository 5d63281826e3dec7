"""The interface that every algorithm is written against."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from typing import Any, NamedTuple, Self

import numpy as np

from daskmeans.io.source import Region, Rows, Source
from daskmeans.points.blocks import Block, BlockPlan, reduce_tree
from daskmeans.points.centers import Centers
from daskmeans.points.metric import Metric
from daskmeans.points.segment import Segment
from daskmeans.points.statistics import Statistics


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


class RowSet(NamedTuple):
    """Rows with their global indices and weights."""

    indices: np.ndarray
    rows: Rows
    weights: np.ndarray

    def select(self, selection: np.ndarray) -> RowSet:
        return RowSet(self.indices[selection], self.rows[selection], self.weights[selection])

    def merge(self, other: RowSet) -> RowSet:
        return concatenate_row_sets([self, other])


def concatenate_row_sets(row_sets: list[RowSet]) -> RowSet:
    """Return the rows of all sets, sorted by index."""
    row_sets = sorted((each for each in row_sets if len(each.indices)), key=lambda each: each.indices[0]) or row_sets[:1]
    indices, rows, weights = zip(*row_sets, strict=True)
    if isinstance(rows[0], np.ndarray):
        all_rows = np.concatenate(rows)
    else:
        from scipy.sparse import vstack

        all_rows = vstack(rows, format="csr")
    result = RowSet(np.concatenate(indices), all_rows, np.concatenate(weights))
    return result if (np.diff(result.indices) >= 0).all() else result.select(np.argsort(result.indices))


def densify(rows: Rows) -> np.ndarray:
    return np.array(rows if isinstance(rows, np.ndarray) else rows.toarray(), np.float64)


def _sum_segment(segment: Segment, centers: Centers) -> Statistics:
    return segment.assign(centers, with_totals=True).statistics


def _take_rows(segment: Segment, indices: np.ndarray) -> list[RowSet]:
    first, last = segment.get_indices(np.array([0, len(segment) - 1]))
    indices = indices[np.searchsorted(indices, first) : np.searchsorted(indices, last, "right")]
    if len(segment.origin.region) == 1:
        selection = indices - first
    else:
        selection = np.flatnonzero(np.isin(segment.get_indices(), indices)) if len(indices) else indices
    return [RowSet(segment.get_indices(selection), *segment.take(selection))]


class Points(ABC):
    """Rows and weights in blocks. Leaving the context releases what is cached.

    Attributes
    ----------
    rows_read
        The rows that all passes have visited, whether or not they were cached.
    """

    def __init__(self, source: Source, plan: BlockPlan, metric: Metric, is_monitored: bool = False) -> None:
        self.source, self.plan, self.metric, self.is_monitored = source, plan, metric, is_monitored
        self.row_count, self.feature_count = source.row_count, source.feature_count
        self.rows_read = 0
        self.wrap_reduction: Callable[[Reduction, Callable[[Reduction], Any]], Any] | None = None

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
    def gather(self) -> Points:
        """Return the same blocks in this process's memory."""

    def map_reduce[Result](self, reduction: Reduction[Result]) -> Result:
        result = self.wrap_reduction(reduction, self._reduce) if self.wrap_reduction else self._reduce(reduction)
        self.rows_read += self.row_count
        return result

    def compute_statistics(self, centers: Centers, name: str = "lloyd") -> Statistics:
        return self.map_reduce(Reduction(name, _sum_segment, Statistics.merge, centers))

    def take(self, indices: np.ndarray) -> RowSet:
        """Return the rows at the sorted, distinct `indices`, reading only blocks that hold them. Missing values are NaN."""
        reduction = Reduction("take", _take_rows, operator.add, indices, is_gathered=True)
        self.rows_read += len(indices)
        return concatenate_row_sets(self._reduce(reduction, self.plan.locate_rows(indices)))

    def build_centers(self, rows: Rows) -> Centers:
        """Return the centers that are nearest to `rows`."""
        return Centers(self.metric.project(densify(rows)), self.metric)
