"""Execution on a ``distributed`` client."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from itertools import batched

import dask
from distributed import Client, Future, KilledWorker, as_completed, worker_client
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from daskmeans.execution.executors import Executor, Receiver, Reporter
from daskmeans.execution.graphs import Graph, select_tasks
from daskmeans.execution.retries import get_current_worker

# Dask fails a task at its fourth worker death and at every later one. Preemption can cause that, but a task that
# always kills its worker must still end the job.
MAX_RESUBMISSIONS = 4

_GATHER_BATCH_SIZE = 16  # results per request; they pass through the scheduler's memory
_POLL_SECONDS = 0.005
_RELEASE_POLL_COUNT = 200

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
                logger.warning("Waiting for a worker to join the scheduler at %s.", self._address)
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
        outputs, failure_counts = set(keys), Counter[Hashable]()
        futures = {future.key: future for future in self.persist(graph, list({*keys, *tracked}))}
        pending = dict(futures)

        def finish(key: Hashable) -> None:
            if pending.pop(key, None) is not None and key in tracked:
                report(key)

        def collect(batch: list[Future]) -> None:
            for future in batch:
                if future.status in ("error", "cancelled"):
                    future.result()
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
                while pending:
                    try:
                        for batch in as_completed(pending.values(), loop=self.client.loop).batches():
                            for part in batched(batch, _GATHER_BATCH_SIZE, strict=False):
                                collect([future for future in part if future.key in pending])
                    except KilledWorker as error:
                        failure_counts[error.task] += 1
                        if failure_counts[error.task] > MAX_RESUBMISSIONS:
                            raise RuntimeError(
                                f"Task {error.task} lost its worker {error.allowed_failures + 1 + MAX_RESUBMISSIONS} "
                                f"times, last {error.last_worker.address}. See that worker's log. If it ran out of "
                                "memory, raise its limit, or use fewer threads per worker or smaller chunks."
                            ) from error
                        logger.warning("Resubmitting task %s, whose workers died.", error.task)
                        self._resubmit(pending.values())
        finally:
            for future in futures.values():
                future.release()

    def _resubmit(self, futures: Iterable[Future]) -> None:
        """Rerun the failed `futures` and the failed tasks that they depend on."""
        errors = {future: future.exception() for future in futures if future.status == "error"}
        # Client.retry raises KeyError for a failed dependency that has no future.
        self.client.sync(self.client.scheduler.retry, keys=[future.key for future in errors])
        while any(future.status == "error" and future.exception() is error for future, error in errors.items()):
            time.sleep(_POLL_SECONDS)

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
