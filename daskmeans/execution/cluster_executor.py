"""Execution on a ``distributed`` client."""

import logging
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, worker_client

from daskmeans.execution import dask_internals
from daskmeans.execution.cluster_setup import prepare_cluster
from daskmeans.execution.graphs import Graph, Receiver, Reporter, group_by_annotations, select_tasks
from daskmeans.execution.retries import get_current_worker

# Dask fails a task at its fourth worker death and at every later one. Preemption can cause that, but a task that
# always kills its worker must still end the job.
MAX_RESUBMISSIONS = 4

_GATHER_BATCH_SIZE = 16  # results per request; they pass through the scheduler's memory
_STALL_SECONDS = 2  # without a finished task, after which the workers are counted again
_RELEASE_POLL_SECONDS = 0.005
_RELEASE_POLL_COUNT = 200  # A second in all: another client may hold the same keys indefinitely.

logger = logging.getLogger("daskmeans")


class ClusterExecutor:
    """Runs graphs on the cluster of `client`. A shuffle in them runs once, and its outputs stay until `close`."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._address = getattr(client.scheduler, "address", "")
        self._shuffle_barriers: dict[Hashable, Future] = {}
        self._has_reported_absent_workers = False
        with self._detect_lost_scheduler():
            prepare_cluster(client)

    def close(self) -> None:
        while self._shuffle_barriers:
            self._shuffle_barriers.popitem()[1].release()

    def wait_for_workers(self) -> dict[str, int]:
        """Return each worker's thread count by address, once there is a worker."""
        with self._detect_lost_scheduler():
            while not (thread_counts := self.client.nthreads()):
                self._report_absent_workers()
                future = self.client.submit(int, pure=False)  # An adaptive cluster starts a worker only for a task.
                try:
                    self._drain_futures(pending := {future.key: future}, lambda _: pending.clear())
                finally:
                    future.release()
        return thread_counts

    def persist(self, graph: Graph, keys: Sequence[Hashable]) -> list[Future]:
        """Start computing `keys`. Unlike scattered data, the results are restored after a worker loss."""
        tasks = select_tasks(graph, keys)
        barriers = [
            key
            for key, node in tasks.items()
            if dask_internals.is_shuffle_barrier(node) and dask_internals.is_shuffle_rereadable(node)
        ]
        # The centers are a node of the graph, so a large graph is expected.
        with (
            self._detect_lost_scheduler(),
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "8 GiB"}),
        ):
            futures = self.client.get(group_by_annotations(tasks), [*keys, *barriers], sync=False)
        for future in futures[len(keys) :]:
            if self._shuffle_barriers.setdefault(future.key, future) is not future:
                future.release()
        return futures[: len(keys)]

    def release(self, futures: Sequence[Future]) -> None:
        """Release `futures`, and wait until the scheduler counts their memory as free, for the next memory plan."""
        for future in futures:
            future.release()
        client, keys = self.client, [future.key for future in futures]
        with suppress(OSError):
            for _ in range(_RELEASE_POLL_COUNT if keys else 0):
                if client.status != "running" or not dask_internals.is_any_key_held(client, keys):
                    break
                time.sleep(_RELEASE_POLL_SECONDS)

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

    def _drain_futures(self, pending: dict[Any, Future], collect: Callable[[list[Future]], None]) -> None:
        """Pass batches of finished futures to `collect`, which removes them from `pending`, until none is left."""
        completed, checked_workers = dask_internals.CompletionQueue(self.client, pending.values()), None
        while pending:
            if not (batch := completed.get_batch(_GATHER_BATCH_SIZE, _STALL_SECONDS)):
                has_changed = (workers := self.client.nthreads()) != checked_workers
                if not workers:
                    self._report_absent_workers()
                if has_changed:  # A worker's death can stall a pass.
                    checked_workers = workers
                    self._resubmit_failed_tasks(pending)
                continue
            batch = [future for future in batch if future.key in pending]
            try:
                for future in batch:
                    if future.status in ("error", "cancelled"):
                        future.result()
                collect([future for future in batch if future.status == "finished"])
            except KilledWorker:
                self._resubmit_failed_tasks(pending)
            completed.add_futures([future for future in batch if future.key in pending])

    def _resubmit_failed_tasks(self, keys: Collection[Hashable]) -> None:
        """Rerun the failed tasks that `keys` need, or raise ``RuntimeError`` for one that keeps losing its worker."""
        for key, failure_count in dask_internals.retry_failed_tasks(self.client, keys, MAX_RESUBMISSIONS):
            if failure_count > MAX_RESUBMISSIONS:
                raise RuntimeError(
                    f"Task {key} lost its worker in each of {failure_count} submissions. See the workers' logs. If "
                    "they ran out of memory, raise their limit, or use fewer threads per worker or smaller chunks."
                )
            if failure_count > 0:
                logger.warning("Resubmitting task %s, whose workers died.", key)

    def _report_absent_workers(self) -> None:
        """Log a warning once, or raise ``RuntimeError`` if no worker will join."""
        if dask_internals.has_lost_local_workers(self.client):
            raise RuntimeError(
                f"Every worker of the LocalCluster at {self._address} has exited, as after an interrupt. "
                "Close the client and the cluster, and start new ones."
            )
        if not self._has_reported_absent_workers:
            self._has_reported_absent_workers = True
            logger.warning("Waiting for a worker to join the scheduler at %s.", self._address)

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
        except dask_internals.get_disconnection_errors() as cause:
            raise error from cause
