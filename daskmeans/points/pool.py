"""The process-wide thread pool."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba


@functools.cache
def get_thread_count() -> int:
    """Return the usable cores: those of the affinity mask and the cgroup quota, at most ``NUMBA_NUM_THREADS``."""
    from joblib import cpu_count

    return min(cpu_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count(), "daskmeans")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def map_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield the results in order, with a bounded number computed ahead."""
    if len(items) == 1 or (thread_count := get_thread_count()) == 1:
        yield from map(function, items)
    elif len(items) <= thread_count:
        # The calling thread takes a share, which saves a wake-up on passes of under a millisecond.
        others = _get_executor().map(function, items[1:])
        yield function(items[0])
        yield from others
    else:
        yield from _get_executor().map(function, items, buffersize=2 * thread_count + 2)
