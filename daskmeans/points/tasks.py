"""Points on a Dask scheduler: each pass is a task graph."""

import math
import operator
import tempfile
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, product
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from daskmeans.assignment.metrics import Metric
from daskmeans.execution.dask_internals import build_task
from daskmeans.execution.executors import Executor
from daskmeans.execution.graphs import Graph, Receiver, build_retrying_graph, inline_blocks
from daskmeans.execution.retries import check_cancellation
from daskmeans.io.source import BLOCK_BYTES, GraphSource, ReadableSource, Region, Source
from daskmeans.points.base import Points, Reduction
from daskmeans.points.blocks import Block, BlockLoader, BlockPlan, reduce_tree
from daskmeans.points.groups import Regrouping, load_spilled_group, spill_blocks
from daskmeans.points.local import MemoryPoints
from daskmeans.points.memory_plan import MemoryPlan, choose_memo_bytes
from daskmeans.progress import track_pass

MAX_TASK_COUNT = 4096  # that read, per pass over a readable source of any size

_TASKS_PER_THREAD = 8  # The last task of a pass then idles a thread for a sixteenth of its time, on average.
_FAN_IN = 16  # results per merge task, which saves tasks
_LARGE_RESULT_BYTES = 2**20  # Larger results are merged in pairs, so that a worker holds few.
_MAX_RETURNED_BYTES = 64 * 2**20  # of the rows in one result, which Dask spills and transfers whole


class Run(list[Block]):
    """The blocks that one task has read."""


class PassPlan(NamedTuple):
    """For each task of a pass, the node that yields its blocks, and their row count for the progress report."""

    graph: Graph
    nodes: list[Any]
    row_counts: list[int]
    is_reading: bool


@dask.sizeof.sizeof.register(Run)
def _get_run_size(run: Run) -> int:
    return int(sum(block.byte_count for block in run))


def _iterate_blocks(loader: BlockLoader, regions: Iterable[int | Region], inputs: Sequence[Any]) -> Iterator[Block]:
    for position, region in enumerate(regions):
        region = loader.plan.get_region(region) if isinstance(region, int) else region
        yield loader.load_region(region, *(inputs[position] if inputs else ()))


def _load_run(*arguments: Any) -> Run:
    return Run(map(_pass_unless_cancelled, _iterate_blocks(*arguments)))


def _pass_unless_cancelled(block: Block) -> Block:
    check_cancellation()
    return block


def _reduce_blocks(reduction: Reduction, blocks: Iterable[Block]) -> Any:
    # Unlike a loop variable, map drops each block before the next one is read.
    result = reduce_tree(map(reduction.reduce_block, map(_pass_unless_cancelled, blocks)), reduction.merge)
    return result if reduction.detach is None else reduction.detach(result)


def _merge_results(merge: Any, *results: Any) -> Any:
    return reduce_tree(results, merge)


def _select_parts(graph: Graph, keys: list[Any], position: int) -> list[Any]:
    """Add a task for one part of each of the detached results `keys`, and return their keys."""
    name = make_task_name("select")
    for index, key in enumerate(keys):
        graph[name, index] = Task((name, index), operator.getitem, TaskRef(key), position)
    return [(name, index) for index in range(len(keys))]


def make_task_name(name: str) -> str:
    """Return a name that the dashboard shows as ``daskmeans-<name>``. A reused key would return an old result."""
    return f"daskmeans-{name}-{uuid.uuid4().hex}"


class GraphPoints(Points):
    """Blocks that tasks read on every pass. A task evaluates a whole subtree of the fixed tree: a run of blocks."""

    def __init__(
        self,
        source: Source,
        weights: Source | None,
        plan: BlockPlan,
        metric: Metric,
        executor: Executor,
        memory: MemoryPlan,
        is_reused: bool,
    ) -> None:
        super().__init__(plan, metric, is_monitored=True)
        self.source = source
        self.executor, self.memory, self.thread_count = executor, memory, memory.thread_count
        self.spare_bytes, self.keeps_labels = memory.spare_bytes, is_reused and memory.keeps_labels
        self._block_row_counts = list(map(math.prod, product(*source.row_chunks)))
        self.input_graph: Graph = {}
        self.input_nodes: list[list[Any] | None] = [None, None]  # per block, for the rows and for the weights
        sources = source, weights
        if arrays := {index: each.array for index, each in enumerate(sources) if isinstance(each, GraphSource)}:
            chunks = (*source.row_chunks, -1)
            self.input_graph, array_keys = build_retrying_graph([array.rechunk(chunks) for array in arrays.values()])
            nodes = inline_blocks(self.input_graph, [key for keys in array_keys for key in keys])
            for index, array_nodes in zip(arrays, batched(nodes, plan.block_count, strict=True), strict=True):
                self.input_nodes[index] = list(array_nodes)
        # Tasks that read are queued and spread over the workers. The others run where their rows are.
        dependencies = (key for node in self.input_nodes[0] or () for key in node.dependencies)
        self.is_reading = all(isinstance(self.input_graph.get(key), DataNode) for key in dependencies)
        self.loader = BlockLoader(plan, *(each if isinstance(each, ReadableSource) else None for each in sources))

    @property
    def is_cached(self) -> bool:
        return False

    def release(self) -> None:
        self.input_graph, self.input_nodes, self.latest_labels = {}, [None, None], None
        self.executor.close()

    def _read_blocks(self) -> MemoryPoints:
        return self.gather_runs(*self.build_load_graph(self.choose_run_length(returns_rows=True)))

    def gather_runs(self, graph: Graph, row_counts: dict[Hashable, int]) -> MemoryPoints:
        runs: dict[Hashable, Run] = {}
        self.run_graph("read", graph, list(row_counts), runs.__setitem__, row_counts)
        blocks = [block for key in row_counts for block in runs[key]]
        return MemoryPoints(self._get_caching_loader().plan, self.metric, blocks)

    def choose_run_length(
        self, returns_rows: bool, tasks_per_thread: int = _TASKS_PER_THREAD, block_count: int = 0
    ) -> int:
        """Return a power of two. Long runs save tasks and transfers of partial sums; short ones balance the load."""
        block_count, block_bytes = block_count or self.plan.block_count, self.memory.block_bytes
        length = min(block_count // (tasks_per_thread * self.thread_count), self.memory.max_run_length)
        if returns_rows:
            length = min(length, int(_MAX_RETURNED_BYTES / block_bytes))
        if self.loader.rows is None:
            # A task holds all its Dask blocks at once. Those that it does not read itself would have to move to it.
            length = min(length, int(BLOCK_BYTES / block_bytes) if self.is_reading else 1)
        else:
            length = max(length, 1 << ((block_count - 1) // MAX_TASK_COUNT).bit_length())
        return 1 << (max(length, 1).bit_length() - 1)

    def split_runs(self, run_length: int) -> list[range]:
        count = self.plan.block_count
        return [range(start, min(start + run_length, count)) for start in range(0, count, run_length)]

    def count_rows(self, indices: Iterable[int]) -> int:
        return sum(self._block_row_counts[index] for index in indices)

    def build_load_graph(self, run_length: int) -> tuple[Graph, dict[Hashable, int]]:
        """Return a graph that reads runs of blocks to keep, and the row count of each run by key."""
        graph, loader = self._start_graph(self._get_caching_loader())
        name, row_counts = make_task_name("read"), dict[Hashable, int]()
        for position, run in enumerate(self.split_runs(run_length)):
            key, inputs = (name, position), self._list_inputs(run)
            graph[key] = build_task(key, _load_run, loader, run, inputs, is_data_producer=self.is_reading)
            row_counts[key] = self.count_rows(run)
        return graph, row_counts

    def plan_pass(self, regions: dict[int, Region] | None, returns_rows: bool) -> PassPlan:
        graph, loader = self._start_graph(self.loader)
        parts: list[Sequence[Any]]
        if regions is None:
            parts = list(self.split_runs(self.choose_run_length(returns_rows)))
        elif any(self.input_nodes):
            parts = [[index] for index in regions]
        else:
            run_length = self.choose_run_length(returns_rows, block_count=len(regions))
            parts = list(batched(regions.values(), run_length, strict=False))
        nodes = [Task(None, _iterate_blocks, loader, part, self._list_inputs(part)) for part in parts]
        row_counts = [self.count_rows(part) if regions is None else 0 for part in parts]
        return PassPlan(graph, nodes, row_counts, self.is_reading)

    def _get_caching_loader(self) -> BlockLoader:
        return replace(self.loader, plan=replace(self.plan, memo_bytes=choose_memo_bytes(self.shape)))

    def _start_graph(self, loader: BlockLoader) -> tuple[Graph, TaskRef]:
        key = make_task_name("source")
        return {**self.input_graph, key: DataNode(key, loader)}, TaskRef(key)

    def _list_inputs(self, indices: Iterable[int]) -> Any:
        """Return the node that computes the rows and weights that the loader does not read."""
        if not any(self.input_nodes):
            return ()
        return List(*(List(*(nodes and nodes[index] for nodes in self.input_nodes)) for index in indices))

    def _reduce[Result](self, reduction: Reduction[Result], regions: dict[int, Region] | None = None) -> Result:
        graph, nodes, node_row_counts, is_reading = self.plan_pass(regions, reduction.is_gathered)
        name, reduction_key = make_task_name(reduction.name), make_task_name("centers")
        graph[reduction_key] = DataNode(reduction_key, reduction)
        keys: list[Any] = [(name, position) for position in range(len(nodes))]
        for key, node in zip(keys, nodes, strict=True):
            graph[key] = build_task(key, _reduce_blocks, TaskRef(reduction_key), node, is_data_producer=is_reading)
        row_counts = dict(zip(keys, node_row_counts, strict=True))
        if reduction.detach is not None:
            ordered_keys, gathered_keys = _select_parts(graph, keys, 0), _select_parts(graph, keys, 1)
            row_counts |= dict.fromkeys(ordered_keys, 0)
            keys = [self._add_merge_tree(graph, ordered_keys, reduction, row_counts), *gathered_keys]
        elif not (reduction.is_gathered and self.executor.client):
            keys = [self._add_merge_tree(graph, keys, reduction, row_counts)]
        totals: list[Result] = []

        def receive(_: Hashable, result: Result) -> None:
            totals.append(reduction.merge(totals.pop(), result) if totals else result)

        self.run_graph(reduction.name, graph, keys, receive, row_counts)
        return totals[0]

    def _add_merge_tree(self, graph: Graph, keys: list[Any], reduction: Reduction, row_counts: dict[Any, int]) -> Any:
        """Add the tasks that merge the results of `keys`, and return the key of the last."""
        name, level = make_task_name("merge"), 0
        fan_in = 2 if self.memory.center_bytes > _LARGE_RESULT_BYTES else _FAN_IN
        while len(keys) > 1:
            groups = list(batched(keys, fan_in, strict=False))
            keys, level = [(name, level, position) for position in range(len(groups))], level + 1
            for key, group in zip(keys, groups, strict=True):
                graph[key], row_counts[key] = Task(key, _merge_results, reduction.merge, *map(TaskRef, group)), 0
        return keys[0]

    def _process_groups(self, regrouping: Regrouping, receive: Callable[[int, Any, int], None]) -> None:
        """Write the rows, sorted by group, to one temporary file per task, and read each group when it is due."""
        graph, nodes, _, _ = self.plan_pass(None, returns_rows=True)
        name, shared_key = make_task_name("split"), make_task_name("centers")
        graph[shared_key] = DataNode(shared_key, regrouping._replace(group_arguments=()))
        keys: list[Any] = [(name, position) for position in range(len(nodes))]
        group_count, spills = len(regrouping.group_arguments), dict[Hashable, Any]()
        parent = dask.config.get("temporary-directory", None)
        with tempfile.TemporaryDirectory(prefix="daskmeans-", dir=parent) as directory:
            paths = [Path(directory, str(position)) for position in range(len(nodes))]
            for key, node, path in zip(keys, nodes, paths, strict=True):
                graph[key] = Task(key, spill_blocks, TaskRef(shared_key), node, group_count, path)
            self.run_graph("split", graph, keys, spills.__setitem__, {})
            self._verify_checksums({start: value for _, each in spills.values() for start, value in each.items()})
            offsets = np.array([spills[key][0] for key in keys])
            regrouping.process_on_threads(
                lambda group: load_spilled_group(paths, offsets[:, group]),
                np.diff(offsets).sum(axis=0),
                self.spare_bytes,
                receive,
            )

    def run_graph(
        self, name: str, graph: Graph, keys: list[Hashable], receive: Receiver, row_counts: dict[Hashable, int]
    ) -> None:
        with track_pass(name, sum(row_counts.values())) as advance:
            self.executor.compute(graph, keys, receive, row_counts, lambda key: advance(row_counts[key]))
