"""The memory plan: whether a job fits its workers, and whether its data stay in memory between passes."""

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from daskmeans.io.source import GraphSource, Source
from daskmeans.points.blocks import choose_segment_rows
from daskmeans.points.pool import get_thread_count
from daskmeans.rows import RowShape

if TYPE_CHECKING:
    from distributed import Client

MEMORY_LIMIT_KEY = "daskmeans.memory-limit"

_MIB = 2**20
_MIN_WORKER_BYTES = 160 * _MIB  # an idle worker that has loaded the kernels from the compilation cache
_MAX_WORKER_BYTES = 310 * _MIB  # one that has compiled them, and imported scikit-learn
_TERMINATE_FRACTION = 0.95  # Dask restarts a worker above this fraction of its limit,
_PAUSE_FRACTION = 0.8  # pauses it above this one,
_SPILL_FRACTION = 0.6  # and spills to disk above this one.
_IMBALANCE_FACTOR = 1.25  # Cached blocks do not spread evenly.
_MAX_RUN_LENGTH = 16  # Longer runs save no measurable time.


def describe_shape(source: Source) -> RowShape:
    return RowShape(source.row_count, source.feature_count, source.row_bytes, source.is_sparse)


def choose_memo_bytes(shape: RowShape) -> float:
    """Return the bytes of distance bounds that a cached row may have: a quarter of its size, more for small data."""
    return min(max(shape.row_bytes / 4, 128 * _MIB / shape.row_count, 4), 256)


def format_bytes(byte_count: float) -> str:
    exponent = min(int(math.log(max(byte_count, 1), 1024)), 5)
    return f"{byte_count / 1024**exponent:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[exponent]}"


@dataclass(frozen=True)
class MemoryPlan:
    """Projected sizes in bytes, for the process with the least to spare: a worker or else the calling process.

    Attributes
    ----------
    peak_bytes
        The expected peak without cached rows, for blocks that are decompressed from a buffer of their own size.
    required_bytes
        The part of the peak that no format avoids. Only this refuses a job.
    limit_bytes
        The process's memory limit, or None while a cluster has no workers.
    max_run_length
        The number of blocks that one task may reduce.
    """

    data_bytes: float
    block_count: int
    block_bytes: float
    center_bytes: int
    thread_count: int
    process_count: int
    peak_bytes: float
    required_bytes: float
    limit_bytes: float | None
    max_run_length: int
    is_cached: bool

    @property
    def is_feasible(self) -> bool:
        return self.limit_bytes is None or self.required_bytes <= _TERMINATE_FRACTION * self.limit_bytes

    def check(self) -> None:
        """Raise ``MemoryError`` if the job cannot fit, and log a warning if it may not."""
        if self.limit_bytes is None or self.peak_bytes <= _TERMINATE_FRACTION * self.limit_bytes:
            return
        threads = "fewer threads per worker, " * (self.thread_count > 1)
        message = (
            f"The job needs {format_bytes(self.required_bytes)} to {format_bytes(self.peak_bytes)} per process "
            f"(threads: {self.thread_count}, largest block: {format_bytes(self.block_bytes)}, centers: "
            f"{format_bytes(self.center_bytes)}), but the memory limit is {format_bytes(self.limit_bytes)}. Raise the "
            f"limit to {format_bytes(self.peak_bytes / _PAUSE_FRACTION)}, or use {threads}smaller chunks or a lower "
            "n_clusters."
        )
        if not self.is_feasible:
            raise MemoryError(message)
        logging.getLogger("daskmeans").warning("%s", message)


class _Process(NamedTuple):
    limit_bytes: float
    thread_count: int
    held_bytes: float = 0  # results of any computation


def _list_workers(dask_scheduler: Any) -> list[_Process]:
    """Run on the scheduler, whose count of held bytes is current, unlike the workers' heartbeats."""
    return [_Process(each.memory_limit, each.nthreads, each.nbytes) for each in dask_scheduler.workers.values()]


def _get_local_limit() -> float:
    import dask
    import psutil
    from dask.utils import parse_bytes

    if (configured := dask.config.get(MEMORY_LIMIT_KEY, None)) is not None:
        return parse_bytes(configured)
    from distributed.system import MEMORY_LIMIT  # the lowest of the physical memory, the cgroup's and the rlimit

    return min(psutil.virtual_memory().available, MEMORY_LIMIT - psutil.Process().memory_info().rss)


def _is_persisted(source: Source, block_count: int) -> bool:
    """Return whether the blocks of `source` are arrays or futures that are already in memory, or parts of them."""
    if not isinstance(source, GraphSource):
        return source.is_in_memory
    layers = [layer for name, layer in source.array.dask.layers.items() if not name.startswith("rechunk-")]
    if len(layers) != 1 or len(layers[0]) > block_count:
        return False
    return all(hasattr(value, "dtype") or hasattr(value, "add_done_callback") for value in layers[0].values())


def plan_memory(
    source: Source, n_clusters: int, client: Client | None = None, *, has_cache: bool = False
) -> MemoryPlan:
    """Project a fit's memory from metadata, for the workers of `client` or else for threads in this process.

    Threads are lowered to a number that fits. `has_cache` means that the workers already hold this fit's rows.
    """
    import dask

    block_count = math.prod(map(len, source.row_chunks))
    block_rows = math.prod(map(max, source.row_chunks))
    block_bytes, center_bytes = block_rows * source.row_bytes, 8 * n_clusters * source.feature_count
    is_persisted = _is_persisted(source, block_count)
    read_bytes = 0 if is_persisted else block_bytes
    row_result_bytes = 32 * min(choose_segment_rows(describe_shape(source), n_clusters), block_rows)

    def project_minimum(thread_count: int) -> float:
        # The centers and their packed forms, another block's sums, and per thread a block and its sums.
        shared_bytes = (0 if client is None else _MIN_WORKER_BYTES) + (2.25 + (block_count > 1)) * center_bytes
        return shared_bytes + min(thread_count, block_count) * (read_bytes + center_bytes)

    def project_peak(thread_count: int, run_length: int = 1) -> float:
        # Also sums that await their merge, and per thread the stored block and a sum for each level of its run's tree.
        shared_bytes = (0 if client is None else _MAX_WORKER_BYTES - _MIN_WORKER_BYTES) + 2.25 * center_bytes
        thread_bytes = read_bytes + row_result_bytes + (1 + run_length.bit_length()) * center_bytes
        return project_minimum(thread_count) + shared_bytes + min(thread_count, block_count) * thread_bytes

    if client is None:
        limit, thread_count = _get_local_limit(), dask.config.get("num_workers", None) or get_thread_count()
        while thread_count > 1 and project_peak(thread_count) > _PAUSE_FRACTION * limit:
            thread_count -= 1
        processes = [_Process(limit, thread_count)]
    else:
        workers = client.run_on_scheduler(_list_workers)
        processes = [each._replace(limit_bytes=each.limit_bytes or _get_local_limit()) for each in workers]
    limit, thread_count, _ = min(
        processes, key=lambda each: each.limit_bytes - project_minimum(each.thread_count), default=_Process(0, 1)
    )
    run_length = _MAX_RUN_LENGTH
    while run_length > 1 and project_peak(thread_count, run_length) > _PAUSE_FRACTION * limit:
        run_length //= 2
    free_bytes = sum(
        _SPILL_FRACTION * each.limit_bytes - project_peak(each.thread_count) - (0 if has_cache else each.held_bytes)
        for each in processes
    )
    # Each row's weight, label and bounds are cached too. Persisted rows are not copied, but Dask counts them twice.
    row_bytes = (
        12 + choose_memo_bytes(describe_shape(source)) + (0 if is_persisted and client is None else source.row_bytes)
    )
    return MemoryPlan(
        data_bytes=source.row_count * source.row_bytes,
        block_count=block_count,
        block_bytes=block_bytes,
        center_bytes=center_bytes,
        thread_count=thread_count,
        process_count=len(processes),
        peak_bytes=project_peak(thread_count, min(run_length, block_count)),
        required_bytes=project_minimum(thread_count),
        limit_bytes=limit if processes else None,
        max_run_length=run_length,
        is_cached=_IMBALANCE_FACTOR * source.row_count * row_bytes <= free_bytes,
    )
