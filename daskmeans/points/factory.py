"""Choice of the Points implementation for a source."""

from dataclasses import replace

from daskmeans.assignment.metrics import Metric
from daskmeans.io.opening import open_weights
from daskmeans.io.source import GraphSource, ReadableSource, Source
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockLoader, BlockPlan
from daskmeans.points.local import MemoryPoints
from daskmeans.points.memory_plan import choose_memo_bytes, describe_shape, is_plan_needed, plan_memory
from daskmeans.points.pool import map_threads
from daskmeans.progress import is_progress_shown


def plan_blocks(source: Source, n_clusters: int, omits_nan: bool = False) -> BlockPlan:
    return BlockPlan.from_chunks(source.row_chunks, describe_shape(source), n_clusters, omits_nan, source.is_in_memory)


def open_points(
    source: Source,
    weights: Source | None,
    metric: Metric,
    n_clusters: int,
    omits_nan: bool,
    *,
    is_reused: bool = True,
    client_bytes: float = 0,
) -> Points:
    """Return points on the active client, or else on threads. Raises ``MemoryError`` if the job cannot fit.

    If `is_reused`, data that fit are kept in memory, and so are the labels of the latest pass. `client_bytes` is the
    memory that the algorithm needs in this process.
    """
    plan = plan_blocks(source, n_clusters, omits_nan)
    if source.is_in_memory:
        return _open_in_memory(source, weights, plan, metric, n_clusters, client_bytes)

    from daskmeans.execution.executors import LocalExecutor, find_executor
    from daskmeans.points.tasks import GraphPoints

    executor = find_executor()
    if not isinstance(executor, LocalExecutor):
        from daskmeans.points.workers import ClusterPoints

        return ClusterPoints(source, weights, plan, metric, executor, n_clusters, client_bytes, is_reused)
    memory = plan_memory(source, n_clusters, client_bytes=client_bytes)
    memory.check()
    executor.thread_count = memory.thread_count
    points = GraphPoints(source, weights, plan, metric, executor, memory, is_reused)
    if not (is_reused and memory.is_cached):
        return points
    with points:
        cached = points.cache_locally()
    cached.is_monitored = True
    return cached


def _open_in_memory(
    source: Source, weights: Source | None, plan: BlockPlan, metric: Metric, n_clusters: int, client_bytes: float
) -> MemoryPoints:
    memory = None
    if is_plan_needed(plan.shape, n_clusters, client_bytes):
        memory = plan_memory(source, n_clusters, client_bytes=client_bytes)
        memory.check()
    if memory is None or memory.is_cached:
        plan = replace(plan, memo_bytes=choose_memo_bytes(plan.shape))
    if isinstance(weights, GraphSource):
        weights = open_weights(weights.array[..., 0].compute(), source)
    assert isinstance(source, ReadableSource)
    assert weights is None or isinstance(weights, ReadableSource)
    loader = BlockLoader(plan, source, weights)
    blocks = map_threads(loader.load_region, list(map(plan.get_region, range(plan.block_count))))
    points = MemoryPoints(plan, metric, list(blocks), is_monitored=is_progress_shown())
    if memory is not None:
        points.spare_bytes = memory.spare_bytes
    return points
