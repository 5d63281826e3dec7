"""Choice of the Points implementation for a source."""

from daskmeans.assignment.metrics import Metric
from daskmeans.io.opening import open_weights
from daskmeans.io.source import GraphSource, ReadableSource, Source
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockPlan
from daskmeans.points.loading import BlockLoader
from daskmeans.points.local import MemoryPoints, StreamedPoints
from daskmeans.points.memory_plan import choose_memo_bytes, describe_shape, plan_memory
from daskmeans.points.pool import get_thread_count, map_threads
from daskmeans.progress import is_progress_shown


def open_points(
    source: Source, weights: Source | None, metric: Metric, n_clusters: int, omits_nan: bool, *, is_reused: bool = True
) -> Points:
    """Return points on the active client, or else on threads. If `is_reused`, data that fit are kept in memory."""
    shape = describe_shape(source)
    memo_bytes = choose_memo_bytes(shape) if source.is_in_memory else 0
    plan = BlockPlan.from_chunks(source.row_chunks, shape, n_clusters, omits_nan, memo_bytes)
    if source.is_in_memory and isinstance(weights, GraphSource):
        weights = open_weights(weights.array[..., 0].compute(), source)
    streamed = None
    if isinstance(source, ReadableSource) and (weights is None or isinstance(weights, ReadableSource)):
        loader = BlockLoader(plan, source, weights)
        if source.is_in_memory:
            blocks = map_threads(loader.load_region, list(map(plan.get_region, range(plan.block_count))))
            return MemoryPoints(plan, metric, list(blocks), is_monitored=is_progress_shown())
        streamed = StreamedPoints(loader, metric)

    from daskmeans.execution.executors import LocalExecutor, find_executor
    from daskmeans.points.tasks import GraphPoints

    executor = find_executor()
    if not isinstance(executor, LocalExecutor):
        from daskmeans.points.workers import ClusterPoints

        return ClusterPoints(source, weights, plan, metric, executor, n_clusters, is_reused)
    memory = plan_memory(source, n_clusters)
    memory.check()
    executor.thread_count = memory.thread_count
    points: Points
    if streamed is not None and executor.uses_threads and memory.thread_count == get_thread_count():
        points = streamed
    else:
        points = GraphPoints(source, weights, plan, metric, executor, memory)
    return _hold_in_memory(points) if is_reused and memory.is_cached else points


def _hold_in_memory(points: Points) -> Points:
    with points:
        gathered = points.cache_locally()
    gathered.is_monitored = True
    return gathered
