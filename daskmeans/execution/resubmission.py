"""Resubmission of tasks that failed because their workers died."""

import logging
from collections.abc import Hashable, Iterable
from typing import Any

from distributed import Client

# Dask fails a task at its fourth worker death and at every later one. Preemption can cause that, but a task that
# always kills its worker must still end the job.
MAX_RESUBMISSIONS = 4


def _retry_failed_tasks(keys: list[Hashable], max_resubmissions: int, dask_scheduler: Any) -> list[tuple[Any, int]]:
    """Run on the scheduler. Retry the failed tasks unless one is past the limit, and return their failure counts.

    When a worker dies, Dask can leave a failed task's dependents waiting. No future then reports the failure, and
    ``Client.retry``, which follows only failed dependencies, does not find it.
    """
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


def resubmit_failed_tasks(client: Client, keys: Iterable[Hashable]) -> None:
    """Rerun the failed tasks that `keys` need, or raise ``RuntimeError`` for one that keeps losing its worker."""
    for key, failure_count in client.run_on_scheduler(_retry_failed_tasks, list(keys), MAX_RESUBMISSIONS):
        if failure_count > MAX_RESUBMISSIONS:
            raise RuntimeError(
                f"Task {key} lost its worker in each of {failure_count} submissions. See the workers' logs. If they "
                "ran out of memory, raise their limit, or use fewer threads per worker or smaller chunks."
            )
        if failure_count > 0:
            logging.getLogger("daskmeans").warning("Resubmitting task %s, whose workers died.", key)
