"""The memory plan: whether a job fits its workers, and whether its data stay in memory between passes."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from daskmeans.io.source import Source
from daskmeans.points.blocks import choose_segment_rows
from daskmeans.points.pool import get_thread_count

if TYPE_CHECKING:
    from distributed import Client

MEMORY_LIMIT_KEY = "daskmeans.memory-limit"

_MIB = 2**20
_WORKER_BASE_BYTES = 280 * _MIB  # an idle worker after imports and compilation
_TERMINATE_FRACTION = 0.95  # Dask restarts a worker above this fraction of its limit,
_SPILL_FRACTION = 0.6  # and spills to disk above this one.


def choose_memo_bytes(source: Source) -> float:
    """Return the bytes of distance bounds that a cached row may have: a quarter of its size, more for small data."""
    return min(max(source.row_bytes / 4, 128 * _MIB / source.row_count, 4), 256)


def format_bytes(byte_count: float) -> str:
    exponent = min(int(math.log(max(byte_count, 1), 1024)), 5)
    return f"{byte_count / 1024**exponent:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[exponent]}"


@dataclass(frozen=True)
class MemoryPlan:
    """Projected sizes in bytes. A process is a worker or, without a cluster, the calling process.

    `limit_bytes` is the lowest limit of any process, and None while a cluster has no workers.
    """

    data_bytes: float
    block_count: int
    block_bytes: float
    center_bytes: int
    thread_count: int
    process_count: int
    peak_bytes: float
    limit_bytes: float | None
    is_cached: bool

    @property
    def is_feasible(self) -> bool:
        return self.limit_bytes is None or self.peak_bytes <= _TERMINATE_FRACTION * self.limit_bytes

    def check(self) -> None:
        if self.limit_bytes is not None and not self.is_feasible:
            raise MemoryError(
                f"The job needs about {format_bytes(self.peak_bytes)} per process ({self.thread_count} threads, blocks "
                f"of {format_bytes(self.block_bytes)}, centers of {format_bytes(self.center_bytes)}), but the memory "
                f"limit is {format_bytes(self.limit_bytes)}. Raise the limit to "
                f"{format_bytes(self.peak_bytes / _TERMINATE_FRACTION)}, or use fewer threads per worker, smaller "
                "chunks or a lower n_clusters."
            )


def _get_local_limit() -> float:
    import dask
    import psutil
    from dask.utils import parse_bytes

    if (configured := dask.config.get(MEMORY_LIMIT_KEY, None)) is not None:
        return parse_bytes(configured)
    from distributed.system import MEMORY_LIMIT  # the lowest of the physical memory, the cgroup's and the rlimit

    return min(psutil.virtual_memory().available, MEMORY_LIMIT - psutil.Process().memory_info().rss)


def plan_memory(source: Source, n_clusters: int, client: Client | None = None) -> MemoryPlan:
    """Project a fit's memory from metadata, for the workers of `client` or else for threads in this process."""
    block_count = math.prod(map(len, source.row_chunks))
    block_rows = math.prod(map(max, source.row_chunks))
    block_bytes, center_bytes = block_rows * source.row_bytes, 8 * n_clusters * source.feature_count
    segment_rows = min(choose_segment_rows(source, n_clusters), block_rows)
    # A thread holds a block as stored and as decoded, per-row results, and partial sums on three levels of the tree.
    task_bytes = 2 * block_bytes + 32 * segment_rows + 4 * center_bytes
    if client is None:
        processes, base_bytes = [(_get_local_limit(), get_thread_count())], 0
    else:
        workers = client.scheduler_info()["workers"].values()
        processes = [(worker["memory_limit"] or _get_local_limit(), worker["nthreads"]) for worker in workers]
        base_bytes = _WORKER_BASE_BYTES

    def project_peak(thread_count: int) -> float:
        return base_bytes + 3 * center_bytes + min(thread_count, block_count) * task_bytes

    limit, thread_count = min(processes, key=lambda each: each[0] - project_peak(each[1]), default=(None, 1))
    peak_bytes, data_bytes = project_peak(thread_count), source.row_count * source.row_bytes
    free_bytes = len(processes) * (_SPILL_FRACTION * (limit or 0) - peak_bytes)
    # Blocks do not spread evenly, and each row's weight, label and bounds are cached too.
    is_cached = 1.25 * (data_bytes + source.row_count * (12 + choose_memo_bytes(source))) <= free_bytes
    sizes = data_bytes, block_count, block_bytes, center_bytes
    return MemoryPlan(*sizes, thread_count, len(processes), peak_bytes, limit, is_cached)
