"""The interface that runs a graph, and its implementation for Dask's local schedulers."""

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT

from daskmeans.execution.dask_internals import create_thread_pool
from daskmeans.execution.environment import check_array_implementation
from daskmeans.execution.graphs import Graph, Receiver, Reporter, select_tasks

if TYPE_CHECKING:
    from distributed import Client

    from daskmeans.execution.cluster_executor import ClusterExecutor


class Executor(Protocol):
    @property
    def client(self) -> Client | None: ...

    def compute(
        self, graph: Graph, keys: Sequence[Hashable], receive: Receiver, tracked: Collection[Hashable], report: Reporter
    ) -> None:
        """Pass each of `keys` with its value to `receive`, and each of the `tracked` keys to `report` as it finishes.

        Both are called once per key, in any order, in the calling thread.
        """

    def close(self) -> None:
        """Release what the executor has kept between computations."""


class LocalExecutor:
    """Runs graphs with `get`. Dask's threaded scheduler gets `thread_count` threads."""

    client = None

    def __init__(self, get: Callable[..., Any]) -> None:
        self.get = get
        self.thread_count: int = dask.config.get("num_workers", None) or CPU_COUNT

    def close(self) -> None:
        """Do nothing: a local scheduler keeps no results."""

    @property
    def uses_threads(self) -> bool:
        """Whether any thread pool will do, because the user has configured no other scheduler and no pool."""
        return self.get is dask.threaded.get and dask.config.get("pool", None) is None

    def compute(
        self, graph: Graph, keys: Sequence[Hashable], receive: Receiver, tracked: Collection[Hashable], report: Reporter
    ) -> None:
        unreported = set(tracked)

        def report_once(key: Hashable, *_: Any) -> None:
            if key in unreported:
                unreported.remove(key)
                report(key)

        options: dict[str, Any] = {}
        if self.get in dask.base.named_schedulers.values():  # A custom function need not accept options.
            # The fourth function is `posttask`. Passed as an argument, it cannot reach another thread's computation.
            options["callbacks"] = [(None, None, None, report_once, None), *Callback.active]
        with ExitStack() as stack:
            if self.uses_threads:
                # Leaving the pool waits for running tasks, so that none writes after an error's clean-up.
                options["pool"] = stack.enter_context(create_thread_pool(self.thread_count))
            values = self.get(select_tasks(graph, keys), list(keys), **options)
        for key in unreported:
            report(key)
        for key, value in zip(keys, values, strict=True):
            receive(key, value)


def find_executor() -> LocalExecutor | ClusterExecutor:
    """Return the executor for the active client, or for the scheduler that Dask's configuration selects."""
    check_array_implementation()
    # Looking for a client imports distributed, which takes longer than a small fit.
    is_default = "distributed" not in sys.modules and not dask.config.get("scheduler", None)
    get = None if is_default else dask.base.get_scheduler()
    client: Any = getattr(get, "__self__", None)
    if hasattr(client, "scheduler_info"):
        from daskmeans.execution.cluster_executor import ClusterExecutor

        return ClusterExecutor(client)
    return LocalExecutor(get or dask.threaded.get)
