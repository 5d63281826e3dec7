"""Points on a Dask scheduler: each pass is a task graph."""

import uuid
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import dask
from dask.task_spec import DataNode, Task, TaskRef

from daskmeans.io.source import GraphSource, ReadableSource, Region, Source
from daskmeans.points.base import Points, Reduction
from daskmeans.points.blocks import Block, BlockPlan, reduce_tree
from daskmeans.points.executors import Executor, Graph
from daskmeans.points.loading import BlockLoader
from daskmeans.points.local import MemoryPoints
from daskmeans.points.memory import choose_memo_bytes
from daskmeans.points.metric import Metric

_MAX_TASK_COUNT = 4096  # per pass over a readable source, whatever its size
_LARGE_RESULT_BYTES = 2**20


@dask.sizeof.sizeof.register(Block)
def _get_block_size(block: Block) -> int:
    return int(block.byte_count)


def _load_block(loader: BlockLoader, index: int, *inputs: Any) -> Block:
    return loader.load_region(loader.plan.get_region(index), *inputs)


def _reduce_region(reduction: Reduction, loader: BlockLoader, region: Region, *inputs: Any) -> Any:
    return reduction.reduce_block(loader.load_region(region, *inputs))


def _reduce_range(reduction: Reduction, loader: BlockLoader, indices: range) -> Any:
    return reduce_tree((reduction.reduce_block(_load_block(loader, index)) for index in indices), reduction.merge)


def _merge_results(merge: Any, *results: Any) -> Any:
    return reduce_tree(results, merge)


def _make_name(name: str) -> str:
    """Return a task name that the dashboard shows as ``daskmeans-<name>``. A reused key would return an old result."""
    return f"daskmeans-{name}-{uuid.uuid4().hex}"


class GraphPoints(Points):
    """Blocks that tasks read, or that come from Dask arrays. `persist` keeps them on the workers."""

    def __init__(
        self,
        source: Source,
        weights: Source | None,
        plan: BlockPlan,
        metric: Metric,
        executor: Executor,
        center_bytes: int,
    ) -> None:
        super().__init__(source, plan, metric, is_monitored=True)
        self.executor, self._has_large_results = executor, center_bytes > _LARGE_RESULT_BYTES
        self._cached_blocks: list[Any] = []
        self._input_graph: Graph = {}
        self._input_keys: list[list[Hashable] | None] = []
        readers: list[ReadableSource | None] = []
        for each in (source, weights):
            # Weights that the client holds travel block by block, not whole to every worker.
            is_graph = each is not None and (isinstance(each, GraphSource) or each.is_in_memory)
            readers.append(each if isinstance(each, ReadableSource) and not is_graph else None)
            self._input_keys.append(self._add_input(each) if each is not None and is_graph else None)
        self.loader = BlockLoader(plan, *readers)

    def _add_input(self, source: Source) -> list[Hashable]:
        array = source.to_dask()
        if source.row_chunks != self.source.row_chunks:
            array = array.rechunk((*self.source.row_chunks, -1))
        (array,) = dask.optimize(array)
        if source.is_in_memory:
            array = self.executor.persist_array(array)
        self._input_graph.update(array.__dask_graph__())
        return list(dask.core.flatten(array.__dask_keys__()))

    def _get_inputs(self, index: int) -> list[TaskRef | None]:
        return [None if keys is None else TaskRef(keys[index]) for keys in self._input_keys]

    def _build_load_graph(self, loader: BlockLoader) -> tuple[Graph, list[Hashable]]:
        name, source_key = _make_name("read"), _make_name("source")
        keys: list[Hashable] = [(name, index) for index in range(self.plan.block_count)]
        graph = {**self._input_graph, source_key: DataNode(source_key, loader)}
        for index, key in enumerate(keys):
            graph[key] = self._build_task(key, _load_block, TaskRef(source_key), index, *self._get_inputs(index))
        return graph, keys

    def _build_task(self, key: Hashable, *call: Any) -> Task:
        # Tasks that read are queued and spread over the workers, although they depend on the centers.
        return Task(key, *call, _data_producer=not self._input_graph and not self._cached_blocks)

    def _get_caching_loader(self) -> BlockLoader:
        return replace(self.loader, plan=replace(self.plan, memo_bytes=choose_memo_bytes(self.source)))

    def persist(self) -> None:
        self._cached_blocks = self.executor.persist(*self._build_load_graph(self._get_caching_loader()))

    def release(self) -> None:
        self._cached_blocks, self._input_graph = [], {}

    def gather(self) -> MemoryPoints:
        loader = self._get_caching_loader()
        graph, keys = self._build_load_graph(loader)
        if self._cached_blocks:
            graph = {
                key: Task(key, _merge_results, None, block)
                for key, block in zip(keys, self._cached_blocks, strict=True)
            }
        row_counts = {key: self.plan.count_rows(index) for index, key in enumerate(keys)}
        blocks = dict(self.executor.compute(graph, keys, "read", row_counts))
        return MemoryPoints(self.source, loader.plan, self.metric, [blocks[key] for key in keys])

    def _choose_blocks_per_task(self) -> int:
        """Return a power of two. Long runs save transfers of partial sums; short ones balance the load."""
        block_count = self.plan.block_count
        balanced = min(block_count // (8 * self.executor.count_threads()), 16 if self._has_large_results else 8)
        return 1 << max(max(balanced, 1).bit_length() - 1, ((block_count - 1) // _MAX_TASK_COUNT).bit_length())

    def _reduce[Result](self, reduction: Reduction[Result], regions: dict[int, Region] | None = None) -> Result:
        name, reduction_key, source_key = _make_name(reduction.name), _make_name("centers"), _make_name("source")
        graph: Graph = {reduction_key: DataNode(reduction_key, reduction)}
        arguments = TaskRef(reduction_key), TaskRef(source_key)
        if not self._cached_blocks:
            graph |= {**self._input_graph, source_key: DataNode(source_key, self.loader)}
        is_direct = not self._cached_blocks and not self._input_graph
        step = self._choose_blocks_per_task() if is_direct and regions is None else 1
        row_counts: dict[Hashable, int] = {}
        for start in range(0, self.plan.block_count, step) if regions is None else regions:
            key, indices = (name, start // step), range(start, min(start + step, self.plan.block_count))
            if self._cached_blocks:
                call = Reduction.reduce_block, arguments[0], self._cached_blocks[start]
            elif is_direct and regions is None:
                call = _reduce_range, *arguments, indices
            else:
                region = regions[start] if regions is not None and is_direct else self.plan.get_region(start)
                call = _reduce_region, *arguments, region, *self._get_inputs(start)
            graph[key], row_counts[key] = self._build_task(key, *call), sum(map(self.plan.count_rows, indices))
        keys = list(row_counts)
        if not (reduction.is_gathered and self.executor.is_remote):
            keys = [self._add_merge_tasks(graph, keys, reduction)]
        results = self.executor.compute(graph, keys, reduction.name, row_counts if regions is None else {})
        total = next(results)[1]
        for _, result in results:
            total = reduction.merge(total, result)
        return total

    def _add_merge_tasks(self, graph: Graph, keys: Sequence[Hashable], reduction: Reduction) -> Hashable:
        name, fan_in, level = _make_name("merge"), 2 if self._has_large_results else 16, 0
        while len(keys) > 1:
            groups = {(name, level, index): group for index, group in enumerate(batched(keys, fan_in, strict=False))}
            graph.update(
                {key: Task(key, _merge_results, reduction.merge, *map(TaskRef, group)) for key, group in groups.items()}
            )
            keys, level = list(groups), level + 1
        return keys[0]
