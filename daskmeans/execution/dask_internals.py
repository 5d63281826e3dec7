"""Every use of a private or undocumented interface of Dask. ``tests/execution/test_dask_internals.py`` pins each.

``distributed`` and ``dask.array`` are imported inside functions, because a fit on threads may need neither.
"""

import operator
import queue
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from dask._task_spec import convert_legacy_graph
from dask.task_spec import GraphNode, Task

if TYPE_CHECKING:
    import dask.array as da
    from distributed import Client, Future


def build_task(key: Hashable, function: Callable[..., Any], /, *args: Any, is_data_producer: bool) -> Task:
    """Return a task. The scheduler queues a data producer until a worker has a free thread, whatever its inputs."""
    return Task(key, function, *args, _data_producer=is_data_producer)


def replace_function(task: Task, function: Callable[..., Any]) -> Task:
    return Task(task.key, function, *task.args, _data_producer=task.data_producer, **task.kwargs)


def convert_to_nodes(graph: Mapping[Any, Any]) -> dict[Any, GraphNode]:
    """Return `graph` with its tuples and literals as nodes, and without its futures, whose keys stay dependencies."""
    return convert_legacy_graph(dict(graph))


def is_shuffle_barrier(node: GraphNode | None) -> bool:
    """Return whether `node` separates the inputs of a P2P shuffle from its outputs. The scheduler finds it by key."""
    module = sys.modules.get("distributed.shuffle._core")
    return module is not None and isinstance(node, module.P2PBarrierTask)


def is_shuffle_rereadable(barrier: Any) -> bool:
    """Return whether the shuffle's outputs are on disk. Outputs in memory are discarded when they are first read."""
    return bool(barrier.spec.disk)


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool like the threaded scheduler's own, whose tasks see the caller's context variables."""
    from dask.threaded import ContextAwareThreadPoolExecutor

    return ContextAwareThreadPoolExecutor(thread_count)


def is_persisted(array: da.Array, max_block_count: int) -> bool:
    """Return whether `array` is at most `max_block_count` arrays or futures in memory, or a rechunking of them."""
    layers = [layer for name, layer in array.dask.layers.items() if not name.startswith("rechunk-")]
    if len(layers) != 1 or len(layers[0]) > max_block_count:
        return False
    return all(hasattr(value, "dtype") or hasattr(value, "add_done_callback") for value in layers[0].values())


def rechunk_without_copies(array: da.Array, chunks: tuple[Any, ...]) -> da.Array:
    """Rechunk `array` by tasks, so that the pieces of a split chunk are views of it, which Dask would copy."""
    from dask.array.chunk import getitem

    result = array.rechunk(chunks, method="tasks")
    for task in result.dask.layers[result.name].values() if result.name != array.name else ():
        if getattr(task, "func", None) is getitem:
            task.func = operator.getitem
    return result


def map_blocks_with_shapes(function: Callable[[Any, tuple[int, ...]], Any], array: da.Array) -> da.Array:
    """Apply ``function(block, declared_shape)``. The ``block_info`` of ``map_blocks`` would cost a dict per block."""
    import dask.array as da
    from dask.layers import ArrayChunkShapeDep

    axes, shapes = tuple(range(array.ndim)), ArrayChunkShapeDep(array.chunks)
    return da.blockwise(function, axes, array, axes, shapes, axes, meta=array, align_arrays=False)


def get_system_memory_limit() -> int:
    """Return the lowest of the physical memory, the cgroup's limit and the rlimit, in bytes."""
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT


class WorkerMemory(NamedTuple):
    """`limit_bytes` is 0 for a worker without a limit. `held_bytes` counts the results of every client."""

    limit_bytes: float
    thread_count: int
    held_bytes: float = 0


def _list_worker_memory(dask_scheduler: Any) -> list[WorkerMemory]:
    workers = dask_scheduler.workers.values()
    return [WorkerMemory(worker.memory_limit or 0, worker.nthreads, worker.nbytes) for worker in workers]


def list_worker_memory(client: Client) -> list[WorkerMemory]:
    """Ask the scheduler, whose count of held bytes is current, unlike the heartbeats in ``scheduler_info``."""
    return client.run_on_scheduler(_list_worker_memory)


def is_any_key_held(client: Client, keys: list[Any]) -> bool:
    """Return whether a worker holds any of `keys`. ``Client.who_has`` accepts only unreleased futures."""
    return any(client.sync(client.scheduler.who_has, keys=keys).values())


def has_pending_futures(client: Client | None) -> bool:
    """Return whether `client` is connected and waits for any task."""
    states = list(client.futures.values()) if client and client.status == "running" else []
    return any(state.status == "pending" for state in states)


def has_lost_local_workers(client: Client) -> bool:
    """Return whether the client's ``LocalCluster`` had workers, and will not start another."""
    from distributed import LocalCluster, Status

    cluster = client.cluster
    if not isinstance(cluster, LocalCluster) or cluster._adaptive is not None:
        return False
    workers = [cluster.workers.get(name) for name in list(cluster.worker_spec)]
    has_had_workers = any(thread_count for _, thread_count in cluster.scheduler.total_nthreads_history)
    return has_had_workers and all(worker is not None and worker.status == Status.closed for worker in workers)


def get_disconnection_errors() -> tuple[type[BaseException], ...]:
    """Return the exceptions that a client raises once it has lost its scheduler."""
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    return CancelledError, ClosedClientError, CommClosedError


class CompletionQueue:
    """Futures in order of completion. Unlike the timeout of ``as_completed``, that of `get_batch` is per call."""

    def __init__(self, client: Client, futures: Iterable[Future]) -> None:
        from distributed import as_completed

        self._completed = as_completed(futures, loop=client.loop)

    def add_futures(self, futures: Iterable[Future]) -> None:
        self._completed.update(futures)

    def get_batch(self, max_count: int, timeout: float) -> list[Future]:
        """Return up to `max_count` finished futures, or none if none finishes within `timeout` seconds."""
        finished = self._completed.queue
        try:
            first = finished.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(finished.get() for _ in range(min(finished.qsize(), max_count - 1)))]


def _retry_failed_tasks(keys: list[Hashable], max_resubmissions: int, dask_scheduler: Any) -> list[tuple[Any, int]]:
    stack = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
    unfinished = set()
    while stack:
        if (task := stack.pop()) not in unfinished and task.state != "memory":
            unfinished.add(task)
            stack.extend(task.dependencies)
    failed = [task for task in unfinished if task.state == "erred"]
    if all(task.suspicious <= dask_scheduler.allowed_failures + max_resubmissions for task in failed):
        for task in unfinished.difference(failed):
            task.exception_blame = None  # It would fail the dependents of a later pass.
        if failed:
            dask_scheduler.stimulus_retry([task.key for task in failed])
    return [(task.key, task.suspicious - dask_scheduler.allowed_failures) for task in failed]


def retry_failed_tasks(client: Client, keys: Iterable[Hashable], max_resubmissions: int) -> list[tuple[Any, int]]:
    """Retry the failed tasks that `keys` need, unless one is past `max_resubmissions`.

    When a worker dies, Dask can leave a failed task's dependents waiting. No future then reports the failure, and
    ``Client.retry``, which follows only failed dependencies, does not find it.

    Returns
    -------
    list of tuple
        Each failed task's key, and the number of its submissions that worker deaths have ended.
    """
    return client.run_on_scheduler(_retry_failed_tasks, list(keys), max_resubmissions)


def is_current_task_cancelled(worker: Any) -> bool:
    """Return whether no client needs the result of the task that this thread of `worker` runs."""
    task = worker.state.tasks.get(worker.active_threads.get(threading.get_ident()))
    return task is not None and task.state == "cancelled"
