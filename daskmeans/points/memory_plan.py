"""The memory plan: whether a job fits its workers, and whether its data stay in memory between passes."""

import logging
import math
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from daskmeans.io.source import GraphSource, Source
from daskmeans.points.blocks import choose_segment_rows
from daskmeans.points.pool import get_thread_count
from daskmeans.rows import RowShape

if TYPE_CHECKING:
    from distributed import Client

MEMORY_LIMIT_KEY = "daskmeans.memory-limit"
_MEMORY_LIMIT_VARIABLE = "DASK_DASKMEANS__MEMORY_LIMIT"

_MIB = 2**20
_MIN_WORKER_BYTES = 160 * _MIB  # an idle worker that has loaded the kernels from the compilation cache
_MAX_WORKER_BYTES = 310 * _MIB  # one that has compiled them, and imported scikit-learn
_TERMINATE_FRACTION = 0.95  # Dask restarts a worker above this fraction of its limit,
_PAUSE_FRACTION = 0.8  # pauses it above this one,
_SPILL_FRACTION = 0.6  # and spills to disk above this one.
_IMBALANCE_FACTOR = 1.25  # Cached blocks do not spread evenly.
_MAX_RUN_LENGTH = 16  # Longer runs save no measurable time.

# Copies of the centers that a process holds: the values, their exact form, and the filter's at a quarter of the size.
_PACKED_CENTER_COPIES = 2.25
_ROW_RESULT_BYTES = 32  # of a segment: each row's label, cost, index and random draw
_CACHED_ROW_BYTES = 12  # each cached row's weight and label
_MEMO_FRACTION = 0.25  # Distance bounds may take this fraction of the rows' size,
_FREE_MEMO_BYTES = 128 * _MIB  # or this much in all,
_MEMO_BYTE_RANGE = 4, 256  # but per row at least one float32, and no more than are faster to update than to ignore.
_LABEL_COPIES = 2  # those of the running pass and of the best run, or the pieces and their joined array
_MAX_LABEL_BYTES = 512 * _MIB  # They pass through the scheduler, and the client's memory must not grow without bound.
_MAX_UNPLANNED_BYTES = 2048 * _MIB  # Finding the system's limit takes half a second, which only a long job can hide.


def describe_shape(source: Source) -> RowShape:
    return RowShape(source.row_count, source.feature_count, source.row_bytes, source.is_sparse)


def choose_memo_bytes(shape: RowShape) -> float:
    """Return the bytes of distance bounds that a cached row may have: a quarter of its size, more for small data."""
    minimum, maximum = _MEMO_BYTE_RANGE
    return min(max(_MEMO_FRACTION * shape.row_bytes, _FREE_MEMO_BYTES / max(shape.row_count, 1), minimum), maximum)


@dataclass(frozen=True)
class MemoryPlan:
    """Projected sizes in bytes, for the process with the least to spare: a worker or else the calling process.

    The sizes of the calling process are its growth, so they leave out its libraries and an input that it holds.

    Attributes
    ----------
    peak_bytes
        The expected peak without cached rows, for blocks that are decompressed from a buffer of their own size.
    required_bytes
        The size below which a job is refused. A worker, whose limit Dask enforces, needs the part of the peak that no
        format avoids. The calling process needs the whole peak.
    limit_bytes
        The process's memory limit, or None while a cluster has no workers.
    client_bytes, client_limit_bytes
        What the algorithm needs in the calling process, such as a sample, and the limit of that process.
    spare_bytes
        The part of `client_limit_bytes` that is not planned for.
    max_run_length
        The number of blocks that one task may reduce.
    is_cached
        Whether the rows stay in memory between passes, with their labels and distance bounds.
    keeps_labels
        Whether the calling process holds the labels of the last pass, which otherwise take another read.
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
    client_bytes: float
    client_limit_bytes: float
    spare_bytes: float
    max_run_length: int
    is_cached: bool
    keeps_labels: bool

    @property
    def is_feasible(self) -> bool:
        fits_process = self.limit_bytes is None or self.required_bytes <= _TERMINATE_FRACTION * self.limit_bytes
        return fits_process and self.client_bytes <= self.client_limit_bytes

    def check(self) -> None:
        """Raise ``MemoryError`` if the job cannot fit, and log a warning if Dask may restart a worker."""
        from dask.utils import format_bytes

        if self.limit_bytes is not None and self.peak_bytes > _TERMINATE_FRACTION * self.limit_bytes:
            sizes = " to ".join(dict.fromkeys(map(format_bytes, map(int, (self.required_bytes, self.peak_bytes)))))
            threads = "fewer threads per worker, " * (self.thread_count > 1)
            message = (
                f"The job needs {sizes} per process (threads: {self.thread_count}, largest block: "
                f"{format_bytes(int(self.block_bytes))}, centers: {format_bytes(self.center_bytes)}), but the memory "
                f"limit is {format_bytes(int(self.limit_bytes))}. Raise the limit to "
                f"{format_bytes(int(self.peak_bytes / _PAUSE_FRACTION))}, or use {threads}smaller chunks or a lower "
                "n_clusters."
            )
            if self.required_bytes > _TERMINATE_FRACTION * self.limit_bytes:
                raise MemoryError(message)
            logging.getLogger("daskmeans").warning("%s", message)
        if self.client_bytes > self.client_limit_bytes:
            raise MemoryError(
                f"The job needs {format_bytes(int(self.client_bytes))} in the client for its sample and centers, but "
                f"the client's memory limit is {format_bytes(int(self.client_limit_bytes))}. Raise the limit to "
                f"{format_bytes(int(self.client_bytes / _PAUSE_FRACTION))}, or use a lower n_clusters."
            )


def get_local_limit() -> float:
    """Return the bytes by which this process may grow: the configured limit, or else the available memory."""
    import dask
    import psutil
    from dask.utils import parse_bytes

    from daskmeans.execution.dask_internals import get_system_memory_limit

    if (configured := dask.config.get(MEMORY_LIMIT_KEY, None)) is not None:
        return parse_bytes(configured)
    return min(psutil.virtual_memory().available, get_system_memory_limit() - psutil.Process().memory_info().rss)


def is_plan_needed(shape: RowShape, n_clusters: int, client_bytes: float) -> bool:
    """Return whether a job on input in memory is large or has a limit. Others would be slowed by importing Dask."""
    row_bytes = shape.row_count * (_CACHED_ROW_BYTES + choose_memo_bytes(shape))
    center_bytes = 2 * _PACKED_CENTER_COPIES * 8 * n_clusters * shape.feature_count
    if client_bytes + row_bytes + center_bytes > _MAX_UNPLANNED_BYTES or _MEMORY_LIMIT_VARIABLE in os.environ:
        return True
    config = sys.modules.get("dask.config")
    return config is not None and config.get(MEMORY_LIMIT_KEY, None) is not None


def plan_memory(
    source: Source, n_clusters: int, client: Client | None = None, *, client_bytes: float = 0, has_cache: bool = False
) -> MemoryPlan:
    """Project a fit's memory from metadata, for the workers of `client` or else for threads in this process.

    Threads are lowered to a number that fits. `client_bytes` is what the algorithm needs in this process. `has_cache`
    means that the workers already hold this fit's rows.
    """
    import dask

    from daskmeans.execution.dask_internals import WorkerMemory, is_persisted, list_worker_memory

    client = None if source.is_in_memory else client
    shape, client_limit = describe_shape(source), get_local_limit()
    block_count, block_rows = math.prod(map(len, source.row_chunks)), math.prod(map(max, source.row_chunks))
    block_bytes, center_bytes = block_rows * source.row_bytes, 8 * n_clusters * source.feature_count
    is_held = source.is_in_memory or (isinstance(source, GraphSource) and is_persisted(source.array, block_count))
    read_bytes, segment_rows = 0 if is_held else block_bytes, min(choose_segment_rows(shape, n_clusters), block_rows)
    task_count = -(-source.row_count // segment_rows) if source.is_in_memory else block_count
    if source.is_in_memory:
        client_bytes += source.row_count * np.dtype(np.int32).itemsize  # labels_

    def project_minimum(thread_count: int) -> float:
        # The packed centers, and per thread a block and its sums.
        base_bytes = client_bytes if client is None else _MIN_WORKER_BYTES
        shared_bytes = base_bytes + _PACKED_CENTER_COPIES * center_bytes
        return shared_bytes + min(thread_count, task_count) * (read_bytes + center_bytes)

    def project_peak(thread_count: int, run_length: int = 1) -> float:
        # Also the previous pass's centers, another task's sums, and per thread the stored block and a sum for each
        # level of its run's tree.
        base_bytes = 0 if client is None else _MAX_WORKER_BYTES - _MIN_WORKER_BYTES
        shared_bytes = base_bytes + (_PACKED_CENTER_COPIES + (task_count > 1)) * center_bytes
        thread_bytes = read_bytes + _ROW_RESULT_BYTES * segment_rows + (1 + run_length.bit_length()) * center_bytes
        return project_minimum(thread_count) + shared_bytes + min(thread_count, task_count) * thread_bytes

    if source.is_in_memory:
        processes = [WorkerMemory(client_limit, get_thread_count())]
    elif client is None:
        thread_count = dask.config.get("num_workers", None) or get_thread_count()
        while thread_count > 1 and project_peak(thread_count) > _PAUSE_FRACTION * client_limit:
            thread_count -= 1
        processes = [WorkerMemory(client_limit, thread_count)]
    else:
        processes = [each._replace(limit_bytes=each.limit_bytes or client_limit) for each in list_worker_memory(client)]
    limit, thread_count, _ = min(
        processes, key=lambda each: each.limit_bytes - project_minimum(each.thread_count), default=WorkerMemory(0, 1)
    )
    run_length = _MAX_RUN_LENGTH
    while run_length > 1 and project_peak(thread_count, run_length) > _PAUSE_FRACTION * limit:
        run_length //= 2
    peak_bytes = project_peak(thread_count, min(run_length, block_count))

    spare_bytes = client_limit - (peak_bytes if client is None else client_bytes)
    label_bytes = 0 if source.is_in_memory else source.row_count * np.min_scalar_type(n_clusters).itemsize
    keeps_labels = label_bytes <= min(_MAX_LABEL_BYTES, spare_bytes / _LABEL_COPIES)
    spare_bytes -= keeps_labels * _LABEL_COPIES * label_bytes
    free_bytes = sum(
        _SPILL_FRACTION * each.limit_bytes - project_peak(each.thread_count) - (0 if has_cache else each.held_bytes)
        for each in processes
    )
    # Persisted rows are not copied, but Dask counts them twice.
    row_bytes = _CACHED_ROW_BYTES + choose_memo_bytes(shape) + (0 if is_held and client is None else source.row_bytes)
    is_cached = _IMBALANCE_FACTOR * source.row_count * row_bytes <= free_bytes
    return MemoryPlan(
        data_bytes=source.row_count * source.row_bytes,
        block_count=block_count,
        block_bytes=block_bytes,
        center_bytes=center_bytes,
        thread_count=thread_count,
        process_count=len(processes),
        peak_bytes=peak_bytes,
        required_bytes=peak_bytes if client is None else project_minimum(thread_count),
        limit_bytes=limit if processes else None,
        client_bytes=client_bytes,
        client_limit_bytes=client_limit,
        spare_bytes=spare_bytes - (is_cached and client is None) * source.row_count * row_bytes,
        max_run_length=run_length,
        is_cached=is_cached,
        keeps_labels=keeps_labels,
    )
