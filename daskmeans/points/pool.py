"""The process-wide thread pool."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numba

_is_serial = ContextVar("is_serial", default=False)


@functools.cache
def get_thread_count() -> int:
    """Return the usable cores: those of the affinity mask and the cgroup quota, at most ``NUMBA_NUM_THREADS``."""
    from joblib import cpu_count

    return min(cpu_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    # A thread of the pool that waited for other tasks of the pool could deadlock it.
    return ThreadPoolExecutor(get_thread_count(), "daskmeans", initializer=_is_serial.set, initargs=(True,))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def run_serially() -> AbstractContextManager[Any]:
    """Return a context in which ``map_threads`` uses only the calling thread."""
    return _is_serial.set(True)


def map_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_thread_count: float = math.inf
) -> Iterator[Result]:
    """Yield the results in order, with a bounded number computed ahead."""
    if len(items) == 1 or min(thread_count := get_thread_count(), max_thread_count) < 2 or _is_serial.get():
        yield from map(function, items)
    elif max_thread_count < thread_count:  # The awaited call runs beside those in the buffer.
        yield from _get_executor().map(function, items, buffersize=int(max_thread_count) - 1)
    elif len(items) <= thread_count:
        # The calling thread takes a share, which saves a wake-up on passes of under a millisecond.
        others = _get_executor().map(function, items[1:])
        yield function(items[0])
        yield from others
    else:
        yield from _get_executor().map(function, items, buffersize=2 * thread_count + 2)
