"""Execution of a pass's graph, with progress, on a local Dask scheduler or a distributed client."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import dask
from dask.callbacks import Callback

from daskmeans.points.pool import get_thread_count
from daskmeans.progress import track_pass

if TYPE_CHECKING:
    import dask.array as da
    from distributed import Client

type Graph = dict[Hashable, Any]

# Dask fails a task after its fourth worker death. Preemption can cause that; a task that always kills its worker
# must still end the job.
_MAX_RESUBMISSIONS = 2

logger = logging.getLogger("daskmeans")


class Executor(ABC):
    is_remote = False

    def count_threads(self) -> int:
        return get_thread_count()

    def persist_array(self, array: da.Array) -> da.Array:
        return array

    @abstractmethod
    def persist(self, graph: Graph, keys: list[Hashable]) -> list[Any]:
        """Start computing `keys`, and return objects that tasks can take as arguments to get their values."""

    @abstractmethod
    def compute(
        self, graph: Graph, keys: list[Hashable], name: str, row_counts: dict[Hashable, int]
    ) -> Iterator[tuple[Hashable, Any]]:
        """Yield each of `keys` once with its value, in any order. Tasks in `row_counts` advance the progress."""


class LocalExecutor(Executor):
    def __init__(self, get: Callable[..., Any]) -> None:
        self.get = get

    def persist(self, graph: Graph, keys: list[Hashable]) -> list[Any]:
        return list(self.get(graph, keys))

    def compute(
        self, graph: Graph, keys: list[Hashable], name: str, row_counts: dict[Hashable, int]
    ) -> Iterator[tuple[Hashable, Any]]:
        with track_pass(name, sum(row_counts.values())) as advance:
            callback = Callback(posttask=lambda key, *_: advance(row_counts.get(key, 0)))
            # Passed as an argument, the callback cannot reach another thread's computation.
            return zip(keys, self.get(graph, keys, callbacks=[callback._callback, *Callback.active]), strict=True)


class ClusterExecutor(Executor):
    is_remote = True

    def __init__(self, client: Client) -> None:
        self.client = client

    def count_threads(self) -> int:
        # An adaptive cluster without workers grows with the number of tasks.
        return sum(self.client.nthreads().values()) or 1024

    def persist_array(self, array: da.Array) -> da.Array:
        with _allow_large_graph():
            return self.client.persist(array)

    def persist(self, graph: Graph, keys: list[Hashable]) -> list[Any]:
        with _allow_large_graph():
            return self.client.get(graph, keys, sync=False)

    def compute(
        self, graph: Graph, keys: list[Hashable], name: str, row_counts: dict[Hashable, int]
    ) -> Iterator[tuple[Hashable, Any]]:
        from distributed import KilledWorker, as_completed

        pending_outputs, pending_rows = set(keys), dict(row_counts)
        # Only `futures` refers to a future, so the scheduler drops a partial sum as soon as it is merged.
        futures = {future.key: future for future in self.persist(graph, list({**dict.fromkeys(keys), **row_counts}))}
        resubmissions = 0
        try:
            with track_pass(name, sum(row_counts.values())) as advance:
                while pending_outputs:
                    try:
                        for future in as_completed(futures.values(), loop=self.client.loop):
                            if future.status != "finished":
                                future.result()
                            advance(pending_rows.pop(future.key, 0))
                            if future.key in pending_outputs:
                                yield future.key, future.result()
                                pending_outputs.remove(future.key)
                            futures.pop(future.key).release()
                    except KilledWorker as error:
                        if (resubmissions := resubmissions + 1) > _MAX_RESUBMISSIONS:
                            raise
                        logger.warning("Resubmitting the pass: task %s lost its worker too often.", error.task)
                        self.client.retry(list(futures.values()))
        finally:
            # Releasing, unlike cancelling, spares tasks that other computations share.
            for future in futures.values():
                future.release()


def _allow_large_graph() -> Any:
    """The centers are a graph node, because Dask can restore one after a worker loss, unlike scattered data."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "8 GiB"})


def find_executor() -> Executor:
    """Return the executor for the active client, or for the scheduler that Dask's configuration selects."""
    get = dask.base.get_scheduler()
    if hasattr(client := getattr(get, "__self__", None), "scheduler_info"):
        return ClusterExecutor(client)
    from dask.threaded import get as get_threaded

    return LocalExecutor(get or get_threaded)
