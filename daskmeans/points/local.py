"""Points on this process's thread pool."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.io.source import Region
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import Points, Reduction
from daskmeans.points.blocks import Block, BlockPlan, reduce_tree
from daskmeans.points.groups import Regrouping, TaggedRows, join_tagged_rows, sort_into_ranges
from daskmeans.points.memory_plan import choose_memo_bytes
from daskmeans.points.pool import map_threads
from daskmeans.points.scans import compute_checksums
from daskmeans.points.segment import Segment
from daskmeans.progress import track_pass
from daskmeans.rows import Rows, RowShape, take_rows


def choose_stratified_rows(indices: slice | np.ndarray, stride: int, seed: int, offset: int = 0) -> np.ndarray:
    """Return the positions in `indices` of the rows that a draw of one in every `stride`, from row 0, selects."""
    if isinstance(indices, slice):
        strata = np.arange(indices.start // stride, -(-indices.stop // stride))
    else:
        strata = indices // stride
    chosen = strata * stride + ((draw_uniforms(seed, strata) * stride).astype(np.int64) + offset) % stride
    if not isinstance(indices, slice):
        return np.flatnonzero(chosen == indices)
    return chosen[chosen.searchsorted(indices.start) : chosen.searchsorted(indices.stop)] - indices.start


class MemoryPoints(Points):
    """Blocks that this process holds. A pass costs about 50 microseconds beyond its kernels."""

    def __init__(self, plan: BlockPlan, metric: Metric, blocks: list[Block], is_monitored: bool = False) -> None:
        super().__init__(plan, metric, is_monitored)
        self.blocks = blocks

    @classmethod
    def from_rows(cls, rows: Rows, weights: np.ndarray | None, metric: Metric, n_clusters: int) -> MemoryPoints:
        """Return points for rows that are known to be valid, such as a sample."""
        shape = RowShape.from_rows(rows)
        plan = BlockPlan.from_chunks([[shape.row_count]], shape, n_clusters, True, True)
        plan = replace(plan, memo_bytes=choose_memo_bytes(shape))
        return cls(plan, metric, [plan.build_block(plan.get_region(0), rows, weights)])

    @property
    def is_cached(self) -> bool:
        return True

    def release(self) -> None:
        self.blocks = []

    def _read_blocks(self) -> MemoryPoints:
        return MemoryPoints(self.plan, self.metric, self.blocks)

    def _reduce[Result](self, reduction: Reduction[Result], regions: dict[int, Region] | None = None) -> Result:
        blocks = self.blocks if regions is None else [self.blocks[index] for index in regions]
        segments = [segment for block in blocks for segment in block]
        results = map_threads(lambda segment: reduction.map_segment(segment, reduction.argument), segments)
        if self.is_monitored and regions is None:
            results = _track_results(results, map(len, segments), reduction.name, self.row_count)
        block_results = (reduce_tree(islice(results, len(block)), reduction.merge) for block in blocks)
        result = reduce_tree(block_results, reduction.merge)
        next(results, None)  # ends the progress report
        return result

    def _process_groups(self, regrouping: Regrouping, receive: Callable[[int, Any, int], None]) -> None:
        segments, edges = self.list_segments(), range(len(regrouping.group_arguments) + 1)
        if regrouping.has_checksums:
            self._verify_checksums(compute_checksums(segments))
        splits = map_threads(lambda segment: regrouping.split_segment(segment, regrouping.argument), segments)
        fields = [list(map(np.concatenate, zip(*islice(splits, len(block)), strict=True))) for block in self.blocks]
        selections = [sort_into_ranges(groups, edges) for groups, _ in fields]

        def load_group(group: int) -> TaggedRows:
            parts = zip(self.blocks, selections, fields, strict=True)
            return join_tagged_rows(
                *(TaggedRows.from_segment(block.whole, selection[group], *field) for block, selection, field in parts)
            )

        row_counts = np.sum([list(map(len, selection)) for selection in selections], axis=0)
        regrouping.process_on_threads(load_group, row_counts * self.shape.row_bytes, self.spare_bytes, receive)

    def assign(self, centers: Centers) -> tuple[np.ndarray, np.ndarray]:
        """Return the label and the cost of every row."""

        def fill(segment: Segment, centers: Centers, output: np.ndarray) -> None:
            output["label"], output["cost"], _ = segment.assign(centers, with_costs=True)

        result = self.map_rows(fill, centers, [("label", np.int32), ("cost", np.float64)])
        return result["label"], result["cost"]

    def select_batch(self, offset: int, stride: int, n_clusters: int) -> MemoryPoints:
        """Return one pseudo-random row of every `stride` consecutive rows. The offsets partition the rows.

        Neither sorted nor periodic rows give a biased batch.
        """
        if stride == 1:
            return self
        indices = choose_stratified_rows(slice(0, self.row_count), stride, 0, offset)
        if len(self.blocks) > 1:
            _, rows, weights = self._read_blocks().take(indices)  # The caller counts the rows, if it should.
        else:
            whole = self.blocks[0].whole
            rows, weights = take_rows(whole.rows, indices), whole.weights[indices if len(whole.weights) else slice(0)]
        return MemoryPoints.from_rows(rows, weights if len(weights) else None, self.metric, n_clusters)

    def list_segments(self) -> list[Segment]:
        return [segment for block in self.blocks for segment in block]

    def map_rows(
        self, fill: Callable[[Segment, Any, np.ndarray], None], argument: Any, dtype: Any, *width: int
    ) -> np.ndarray:
        output = np.empty((self.row_count, *width), dtype)

        def fill_segment(segment: Segment) -> None:
            part = output[indices := segment.origin.locate(segment.positions)]
            fill(segment, argument, part)
            if not isinstance(indices, slice):
                output[indices] = part

        for _ in map_threads(fill_segment, self.list_segments()):
            pass
        return output


def assign_rows(rows: Rows, centers: Centers) -> tuple[np.ndarray, np.ndarray]:
    """Return the label and the cost of each of `rows`, which are known to be valid."""
    return MemoryPoints.from_rows(rows, None, centers.metric, len(centers)).assign(centers)


def _track_results[Result](
    results: Iterator[Result], row_counts: Iterator[int], name: str, total: int
) -> Iterator[Result]:
    with track_pass(name, total) as advance:
        for result, row_count in zip(results, row_counts, strict=True):
            advance(row_count)
            yield result
