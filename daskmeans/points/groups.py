"""Regrouping of rows, so that each group is an independent task: the parts that need no cluster."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from daskmeans.points.blocks import Block
from daskmeans.points.pool import map_threads, run_serially
from daskmeans.points.scans import Checksums, compute_checksums
from daskmeans.points.segment import Segment
from daskmeans.rows import Rows, RowSet, concatenate_rows, take_rows

type Splitter = Callable[[Segment, Any], tuple[np.ndarray, np.ndarray]]
type GroupProcessor[Result] = Callable[[RowSet, np.ndarray, Any], Result]

_GROUP_MEMORY_FACTOR = 3  # A group's rows, and twice their size to process them.


def sort_into_ranges(groups: np.ndarray, edges: Sequence[int]) -> list[np.ndarray]:
    """Return, for each range between two `edges`, the increasing positions of the `groups` within it."""
    ranges = np.searchsorted(edges, groups, "right").astype(np.min_scalar_type(len(edges)))  # narrow: a radix sort
    order, ends = np.argsort(ranges, kind="stable"), np.bincount(ranges, minlength=len(edges)).cumsum()
    return [order[start:stop] for start, stop in pairwise(ends[: len(edges)])]


class TaggedRows(NamedTuple):
    """The fields of a ``RowSet``, and each row's group and tag."""

    indices: np.ndarray
    rows: Rows
    weights: np.ndarray
    groups: np.ndarray
    tags: np.ndarray

    @classmethod
    def from_segment(cls, segment: Segment, selection: np.ndarray, groups: np.ndarray, tags: np.ndarray) -> TaggedRows:
        return cls(segment.get_indices(selection), *segment.take(selection), groups[selection], tags[selection])

    def select(self, selection: np.ndarray) -> TaggedRows:
        return TaggedRows(*(take_rows(field, selection) for field in self))

    def partition(self, edges: Sequence[int]) -> list[TaggedRows]:
        """Return the rows of each range of groups between two `edges`."""
        return list(map(self.select, sort_into_ranges(self.groups, edges)))


def join_tagged_rows(*pieces: TaggedRows) -> TaggedRows:
    """Return the rows of all `pieces` in index order."""
    joined = pieces[0] if len(pieces) == 1 else TaggedRows(*map(concatenate_rows, zip(*pieces, strict=True)))
    return joined if (joined.indices[1:] > joined.indices[:-1]).all() else joined.select(np.argsort(joined.indices))


def run_group(process_group: GroupProcessor, group: TaggedRows, argument: Any) -> tuple[Any, int]:
    """Return the group's result and its row count."""
    with run_serially():
        return process_group(RowSet(group.indices, group.rows, group.weights), group.tags, argument), len(group.tags)


class Regrouping(NamedTuple):
    """The arguments of ``Points.map_groups``."""

    name: str
    split_segment: Splitter
    argument: Any
    process_group: GroupProcessor
    group_arguments: Sequence[Any]
    has_checksums: bool

    def partition_blocks(self, blocks: Iterable[Block], edges: Sequence[int]) -> tuple[list[TaggedRows], Checksums]:
        """Return the rows of each range of groups between two `edges`, and the checksums if they are needed."""
        pieces, checksums = [], dict[int, int]()
        for block in blocks:
            checksums |= compute_checksums(block) if self.has_checksums else {}
            for segment in block:
                groups, tags = self.split_segment(segment, self.argument)
                pieces.append(TaggedRows.from_segment(segment, np.flatnonzero(groups >= 0), groups, tags))
        pieces = [join_tagged_rows(*pieces)]
        return pieces[0].partition(edges), checksums

    def process_on_threads(
        self,
        load_group: Callable[[int], TaggedRows],
        byte_counts: np.ndarray,
        spare_bytes: float,
        receive: Callable[[int, Any, int], None],
    ) -> None:
        """Load and process the groups, the largest first, on as many threads as `spare_bytes` allow."""
        order = np.argsort(-byte_counts, kind="stable").tolist()
        results = map_threads(
            lambda group: run_group(self.process_group, load_group(group), self.group_arguments[group]),
            order,
            max_thread_count=spare_bytes / (_GROUP_MEMORY_FACTOR * max(byte_counts.max(), 1)),
        )
        for group, (result, row_count) in zip(order, results, strict=True):
            receive(group, result, row_count)


def spill_blocks(
    regrouping: Regrouping, blocks: Iterable[Block], group_count: int, path: Path
) -> tuple[np.ndarray, Checksums]:
    """Write the rows of each group to `path`. Returns the offsets between the groups, and the checksums."""
    pieces, checksums = regrouping.partition_blocks(blocks, range(group_count + 1))
    with path.open("wb") as file:
        offsets = [0]
        for piece in pieces:
            pickle.dump(piece, file, protocol=5)
            offsets.append(file.tell())
    return np.array(offsets), checksums


def load_spilled_group(paths: Sequence[Path], offsets: np.ndarray) -> TaggedRows:
    pieces = []
    for path, offset in zip(paths, offsets, strict=True):
        with path.open("rb") as file:
            file.seek(offset)
            pieces.append(pickle.load(file))
    return join_tagged_rows(*pieces)
