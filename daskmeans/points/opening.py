"""Choice of the Points implementation for a source."""

from daskmeans.io.source import ReadableSource, Source
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockPlan
from daskmeans.points.loading import BlockLoader
from daskmeans.points.local import StreamedPoints
from daskmeans.points.memory import plan_memory
from daskmeans.points.metric import Metric


def open_points(
    source: Source, weights: Source | None, metric: Metric, n_clusters: int, omits_nan: bool, *, is_reused: bool = True
) -> Points:
    """Return points on the active client, or else on threads. If `is_reused`, data that fit are kept in memory."""
    plan = BlockPlan.from_source(source, n_clusters, omits_nan)
    points: Points | None = None
    if isinstance(source, ReadableSource) and (weights is None or isinstance(weights, ReadableSource)):
        points = StreamedPoints(source, BlockLoader(plan, source, weights), metric, is_monitored=True)
        if source.is_in_memory:
            return _hold_in_memory(points)

    from daskmeans.points.executors import ClusterExecutor, find_executor
    from daskmeans.points.graph import GraphPoints

    executor = find_executor()
    memory = plan_memory(source, n_clusters, executor.client if isinstance(executor, ClusterExecutor) else None)
    if not source.is_in_memory:
        memory.check()
    if points is None or executor.is_remote:
        points = GraphPoints(source, weights, plan, metric, executor, memory.center_bytes)
    if source.is_in_memory or (is_reused and memory.is_cached and not executor.is_remote):
        return _hold_in_memory(points)
    if is_reused and memory.is_cached and isinstance(points, GraphPoints):
        points.persist()
    return points


def _hold_in_memory(points: Points) -> Points:
    with points:
        gathered = points.gather()
    gathered.is_monitored = True
    return gathered
