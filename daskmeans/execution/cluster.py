"""Execution on a ``distributed`` client."""

import logging
import queue
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, as_completed, worker_client
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from daskmeans.execution.executors import Executor, Receiver, Reporter
from daskmeans.execution.graphs import Graph, select_tasks
from daskmeans.execution.resubmission import resubmit_failed_tasks
from daskmeans.execution.retries import get_current_worker

_GATHER_BATCH_SIZE = 16  # results per request; they pass through the scheduler's memory
_STALL_SECONDS = 2
_POLL_SECONDS = 0.005
_RELEASE_POLL_COUNT = 200
_NO_WORKER_MESSAGE = "Waiting for a worker to join the scheduler at %s."

logger = logging.getLogger("daskmeans")


class ClusterExecutor(Executor):
    client: Client

    def __init__(self, client: Client) -> None:
        self.client = client
        self._address = getattr(client.scheduler, "address", "")

    def wait_for_workers(self) -> dict[str, int]:
        """Return each worker's thread count by address, once there is a worker."""
        with self._detect_lost_scheduler():
            while not (thread_counts := self.client.nthreads()):
                logger.warning(_NO_WORKER_MESSAGE, self._address)
                # An adaptive cluster starts a worker only for a pending task.
                futures = [self.client.submit(int, pure=False)]
                try:
                    futures[0].result()
                finally:
                    futures[0].release()
        return thread_counts

    def persist(self, graph: Graph, keys: Sequence[Hashable]) -> list[Future]:
        """Start computing `keys`. Unlike scattered data, the results are restored after a worker loss."""
        # The centers are a node of the graph, so a large graph is expected.
        with (
            self._detect_lost_scheduler(),
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "8 GiB"}),
        ):
            return self.client.get(select_tasks(graph, keys), list(keys), sync=False)

    def release(self, futures: Sequence[Future]) -> None:
        """Release `futures`, and wait until the scheduler counts their memory as free, for the next memory plan."""
        for future in futures:
            future.release()
        client, keys = self.client, [future.key for future in futures]
        with suppress(OSError):
            for _ in range(_RELEASE_POLL_COUNT if keys else 0):
                if client.status != "running" or not any(client.sync(client.scheduler.who_has, keys=keys).values()):
                    break
                time.sleep(_POLL_SECONDS)

    def compute(
        self, graph: Graph, keys: Sequence[Hashable], receive: Receiver, tracked: Collection[Hashable], report: Reporter
    ) -> None:
        outputs, futures = set(keys), {future.key: future for future in self.persist(graph, list({*keys, *tracked}))}
        pending: dict[Any, Future] = dict(futures)

        def finish(key: Hashable) -> None:
            if pending.pop(key, None) is not None and key in tracked:
                report(key)

        def collect(batch: list[Future]) -> None:
            finished_outputs = [future for future in batch if future.key in outputs]
            values = self.client.gather(finished_outputs) if finished_outputs else []
            for future in batch:
                finish(future.key)
                # A tracked result is held until its dependent finishes, so a resubmission repeats no finished work.
                for key in graph[future.key].dependencies if future.key in graph else ():
                    if key in futures and key not in outputs:
                        finish(key)
                        futures[key].release()
            for future, value in zip(finished_outputs, values, strict=True):
                future.release()
                receive(future.key, value)

        try:
            # A fit inside a task yields its thread, which the tasks of the pass may need.
            with self._detect_lost_scheduler(), worker_client() if get_current_worker() else nullcontext():
                self._drain_futures(pending, collect)
        finally:
            for future in futures.values():
                future.release()

    def _drain_futures(self, pending: dict[Hashable, Future], collect: Callable[[list[Future]], None]) -> None:
        """Pass batches of finished futures to `collect`, which removes them from `pending`, until none is left."""
        completed, checked_workers = as_completed(pending.values(), loop=self.client.loop), None
        while pending:
            try:
                batch = [completed.queue.get(timeout=_STALL_SECONDS)]
            except queue.Empty:
                if (workers := self.client.nthreads()) != checked_workers:  # A worker's death can stall a pass.
                    if not (checked_workers := workers):
                        logger.warning(_NO_WORKER_MESSAGE, self._address)
                    resubmit_failed_tasks(self.client, pending)
                continue
            batch += [completed.queue.get() for _ in range(min(completed.queue.qsize(), _GATHER_BATCH_SIZE - 1))]
            batch = [future for future in batch if future.key in pending]
            try:
                for future in batch:
                    if future.status in ("error", "cancelled"):
                        future.result()
                collect([future for future in batch if future.status == "finished"])
            except KilledWorker:
                resubmit_failed_tasks(self.client, pending)
            completed.update([future for future in batch if future.key in pending])

    @contextmanager
    def _detect_lost_scheduler(self) -> Iterator[None]:
        error = ConnectionError(
            f"Lost the connection to the Dask scheduler at {self._address}, or the scheduler dropped the job's tasks. "
            "Run the job again; with a checkpoint, it resumes."
        )
        if self.client.status != "running":  # A request would wait for the client's reconnection timeout.
            raise error
        try:
            yield
        except (CancelledError, ClosedClientError, CommClosedError) as cause:
            raise error from cause
