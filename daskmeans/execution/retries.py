"""What runs inside a task: bounded retries of transient errors, and the check for cancellation."""

import errno
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

RETRY_DELAYS = (0.1, 0.5, 2.0)  # seconds

_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_EXHAUSTED_NOTE = "The error persisted through all retries."

logger = logging.getLogger("daskmeans")


def _is_transient(error: OSError) -> bool:
    is_exhausted = _EXHAUSTED_NOTE in getattr(error, "__notes__", ())  # Nested calls must not multiply the attempts.
    return not (isinstance(error, _PERMANENT_ERRORS) or error.errno in _PERMANENT_ERRNOS or is_exhausted)


def call_with_retries[Result](function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Return ``function(*args, **kwargs)``. A transient ``OSError`` is retried after each of `RETRY_DELAYS`."""
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if not _is_transient(error):
                raise
            if (delay := next(delays, None)) is None:
                error.add_note(_EXHAUSTED_NOTE)
                raise
            logger.info("Retrying in %g s: %s", delay, error)
        time.sleep(delay)
        check_cancellation()


def get_current_worker() -> Any:
    """Return the ``distributed`` worker whose task this thread runs, or None."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        return distributed.get_worker()
    except ValueError:
        return None


def check_cancellation() -> None:
    """End the current task if no client needs its result. Dask marks such a task, but cannot interrupt it."""
    if (worker := get_current_worker()) is None:
        return
    from distributed import Reschedule

    from daskmeans.execution.dask_internals import is_current_task_cancelled

    if is_current_task_cancelled(worker):
        raise Reschedule  # Unlike an error, this is harmless if the scheduler has requested the task again.
