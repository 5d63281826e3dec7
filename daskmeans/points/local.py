"""Points on this process's thread pool."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric
from daskmeans.io.source import Region
from daskmeans.points.base import Points, Reduction
from daskmeans.points.blocks import Block, BlockPlan, reduce_tree
from daskmeans.points.loading import BlockLoader
from daskmeans.points.memory_plan import choose_memo_bytes
from daskmeans.points.pool import map_threads
from daskmeans.points.segment import Segment
from daskmeans.progress import track_pass
from daskmeans.rows import Rows, RowShape


class MemoryPoints(Points):
    """Blocks that this process holds. A pass costs about 50 microseconds beyond its kernels."""

    def __init__(self, plan: BlockPlan, metric: Metric, blocks: list[Block], is_monitored: bool = False) -> None:
        super().__init__(plan, metric, is_monitored)
        self.blocks = blocks

    @classmethod
    def from_rows(cls, rows: Rows, weights: np.ndarray | None, metric: Metric, n_clusters: int) -> MemoryPoints:
        """Return points for rows that are known to be valid, such as a sample."""
        shape = RowShape.from_rows(rows)
        plan = BlockPlan.from_chunks([[shape.row_count]], shape, n_clusters, True, choose_memo_bytes(shape))
        return cls(plan, metric, [plan.build_block(plan.get_region(0), rows, weights)])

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

    def assign(self, centers: Centers) -> tuple[np.ndarray, np.ndarray]:
        """Return the label and the cost of every row."""

        def fill(segment: Segment, centers: Centers, output: np.ndarray) -> None:
            output["label"], output["cost"], _ = segment.assign(centers, with_costs=True)

        result = self.map_rows(fill, centers, [("label", np.int32), ("cost", np.float64)])
        return result["label"], result["cost"]

    def select_batch(self, offset: int, stride: int, n_clusters: int) -> MemoryPoints:
        """Return every `stride`-th row from `offset`, so that sorted data give mixed batches."""
        if stride == 1:
            return self
        if len(self.blocks) > 1:
            _, rows, weights = self.take(np.arange(offset, self.row_count, stride))
        else:
            rows, weights = (each[offset::stride] for each in (self.blocks[0].whole.rows, self.blocks[0].whole.weights))
        return MemoryPoints.from_rows(rows, weights if len(weights) else None, self.metric, n_clusters)

    def list_segments(self) -> list[Segment]:
        return [segment for block in self.blocks for segment in block]

    def map_rows(
        self, fill: Callable[[Segment, Any, np.ndarray], None], argument: Any, dtype: Any, *width: int
    ) -> np.ndarray:
        """Return one value, or `width` values, per row. ``fill(segment, argument, output)`` writes a segment's."""
        output = np.empty((self.row_count, *width), dtype)

        def fill_segment(segment: Segment) -> None:
            if len(segment.origin.region) == 1 or len(self.blocks) == 1:
                start = segment.origin.region[0].start + segment.positions.start
                fill(segment, argument, output[start : start + len(segment)])
            else:
                fill(segment, argument, part := np.empty((len(segment), *width), dtype))
                output[segment.get_indices()] = part

        for _ in map_threads(fill_segment, self.list_segments()):
            pass
        return output


def assign_rows(rows: Rows, centers: Centers) -> tuple[np.ndarray, np.ndarray]:
    """Return the label and the cost of each of `rows`, which are known to be valid."""
    return MemoryPoints.from_rows(rows, None, centers.metric, len(centers)).assign(centers)


class StreamedPoints(Points):
    """Blocks that are read on every pass."""

    def __init__(self, loader: BlockLoader, metric: Metric) -> None:
        super().__init__(loader.plan, metric, is_monitored=True)
        self.loader = loader

    def release(self) -> None:
        """Nothing is cached."""

    def _read_blocks(self) -> MemoryPoints:
        loader = replace(self.loader, plan=replace(self.plan, memo_bytes=choose_memo_bytes(self.shape)))
        blocks = self._map_blocks(loader.load_region, self._get_regions(), "read", True)
        return MemoryPoints(loader.plan, self.metric, list(blocks))

    def _reduce[Result](self, reduction: Reduction[Result], regions: dict[int, Region] | None = None) -> Result:
        results = self._map_blocks(
            lambda region: reduction.reduce_block(self.loader.load_region(region)),
            self._get_regions() if regions is None else list(regions.values()),
            reduction.name,
            regions is None,
        )
        return reduce_tree(results, reduction.merge)

    def _get_regions(self) -> list[Region]:
        return list(map(self.plan.get_region, range(self.plan.block_count)))

    def _map_blocks[Result](
        self, function: Callable[[Region], Result], regions: list[Region], name: str, is_pass: bool
    ) -> Iterator[Result]:
        results = map_threads(function, regions)
        if is_pass:
            return _track_results(results, map(self.plan.count_rows, range(len(regions))), name, self.row_count)
        return results


def _track_results[Result](
    results: Iterator[Result], row_counts: Iterator[int], name: str, total: int
) -> Iterator[Result]:
    with track_pass(name, total) as advance:
        for result, row_count in zip(results, row_counts, strict=True):
            advance(row_count)
            yield result
