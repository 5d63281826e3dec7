"""Points on a ``distributed`` cluster, which stay on the workers while they fit."""

import pickle
import uuid
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from daskmeans.assignment.metrics import Metric
from daskmeans.execution.cluster_executor import ClusterExecutor
from daskmeans.io.source import ReadableSource, Region, Source
from daskmeans.points.blocks import Block, BlockPlan
from daskmeans.points.groups import Regrouping
from daskmeans.points.local import MemoryPoints
from daskmeans.points.memory_plan import plan_memory
from daskmeans.points.shuffle import ShuffleGraph
from daskmeans.points.tasks import GraphPoints, PassPlan, Run, make_task_name

_CACHED_TASKS_PER_THREAD = 4  # A pass over cached rows can be as short as the scheduling of its tasks.
_MAX_SHARED_WEIGHT_BYTES = 2**20  # Sending this much with every pass costs less than a task per block.


def _should_ship_blocks(weights: ReadableSource) -> bool:
    """Return whether the client holds `weights` at full size, unlike a scalar or an array that is broadcast."""
    if not weights.is_in_memory:
        return False
    buffers: list[pickle.PickleBuffer] = []
    byte_count = len(pickle.dumps(weights, 5, buffer_callback=buffers.append)) + sum(
        buffer.raw().nbytes for buffer in buffers
    )
    return byte_count > max(_MAX_SHARED_WEIGHT_BYTES, weights.row_count * weights.row_bytes / 2)


def _select_block(run: Run, position: int) -> list[Block]:
    return [run[position]]


class ClusterPoints(GraphPoints):
    """If `is_reused`, the decision to cache is taken at the first read and whenever the workers have changed."""

    executor: ClusterExecutor

    def __init__(
        self,
        source: Source,
        weights: Source | None,
        plan: BlockPlan,
        metric: Metric,
        executor: ClusterExecutor,
        n_clusters: int,
        client_bytes: float,
        is_reused: bool,
    ) -> None:
        self._workers = executor.wait_for_workers()
        memory = plan_memory(source, n_clusters, executor.client, client_bytes=client_bytes)
        memory.check()
        super().__init__(source, weights, plan, metric, executor, memory, is_reused)
        self._n_clusters, self._is_reused = n_clusters, is_reused
        self._cached_runs: list[range] = []
        self._run_futures: list[Any] = []
        self._weight_futures: list[Any] = []
        if isinstance(weights, ReadableSource) and _should_ship_blocks(weights):
            keys = [(name, index) for name in [make_task_name("weights")] for index in range(plan.block_count)]
            graph = {key: DataNode(key, weights.read(plan.get_region(key[1]))) for key in keys}
            self._weight_futures = executor.persist(graph, keys)
            self.input_nodes[1], self.loader = list(map(TaskRef, keys)), replace(self.loader, weights=None)

    @property
    def is_cached(self) -> bool:
        return self._is_reused and self.memory.is_cached

    def release(self) -> None:
        super().release()
        futures, self._run_futures, self._weight_futures = self._run_futures + self._weight_futures, [], []
        self.executor.release(futures)

    def _read_blocks(self) -> MemoryPoints:
        self._update_cache()
        if not self._run_futures:
            return super()._read_blocks()
        runs = zip(self._run_futures, self._cached_runs, strict=True)
        return self.gather_runs({}, {future.key: self.count_rows(run) for future, run in runs})

    def plan_pass(self, regions: dict[int, Region] | None, returns_rows: bool) -> PassPlan:
        self._update_cache()
        if not self._run_futures:
            return super().plan_pass(regions, returns_rows)
        references = [TaskRef(future.key) for future in self._run_futures]
        if regions is None:
            return PassPlan({}, references, list(map(self.count_rows, self._cached_runs)), False)
        locations = (divmod(index, len(self._cached_runs[0])) for index in regions)
        nodes = [Task(None, _select_block, references[run], position) for run, position in locations]
        return PassPlan({}, nodes, [0] * len(nodes), False)

    def _process_groups(self, regrouping: Regrouping, receive: Callable[[int, Any, int], None]) -> None:
        graph, nodes, _, is_reading = self.plan_pass(None, returns_rows=True)
        shuffle = ShuffleGraph(graph, nodes, is_reading, regrouping, uuid.uuid4().hex)
        checksums, pending_keys = dict[int, int](), set[Hashable](shuffle.checksum_keys)
        finished: list[tuple[Any, ...]] = []

        def receive_value(key: Hashable, value: Any) -> None:
            if key in shuffle.group_keys:
                finished.append((shuffle.group_keys[key], *value))
            else:
                checksums.update(value)
                pending_keys.remove(key)
                if not pending_keys:
                    self._verify_checksums(checksums)
            while finished and not pending_keys:
                receive(*finished.pop())

        self.run_graph(regrouping.name, graph, [*shuffle.checksum_keys, *shuffle.group_keys], receive_value, {})

    def _update_cache(self) -> None:
        """Renew the memory plan if workers have joined or left, and fill or drop the cache as the plan says."""
        has_cache = bool(self._run_futures)
        if (workers := self.executor.wait_for_workers()) != self._workers:
            self._workers = workers
            self.memory = plan_memory(self.source, self._n_clusters, self.executor.client, has_cache=has_cache)
        self.thread_count = sum(workers.values())
        if has_cache and not self.memory.is_cached:
            futures, self._run_futures = self._run_futures, []
            self.executor.release(futures)
        elif self.is_cached and not has_cache:
            run_length = self.choose_run_length(returns_rows=True, tasks_per_thread=_CACHED_TASKS_PER_THREAD)
            graph, row_counts = self.build_load_graph(run_length)
            self._cached_runs = self.split_runs(run_length)
            self._run_futures = self.executor.persist(graph, list(row_counts))
            # Tasks of a pass that were submitted now would unbalance the placement of the runs.
            self.run_graph("read", {}, [], lambda *_: None, row_counts)
