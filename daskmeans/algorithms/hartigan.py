"""The method of Hartigan and Wong (1979): move single rows while that lowers the inertia."""

import numpy as np

from daskmeans.algorithms.lloyd import Clustering, Observer, run_lloyd
from daskmeans.io.source import Source
from daskmeans.kernels.hartigan import transfer_rows
from daskmeans.kernels.pairwise import pack_panels
from daskmeans.kernels.rows import describe_rows
from daskmeans.points.base import Points
from daskmeans.points.centers import Centers
from daskmeans.points.local import MemoryPoints
from daskmeans.points.memory import format_bytes, plan_memory
from daskmeans.points.rows import load_dense
from daskmeans.points.statistics import Statistics


def check_hartigan(source: Source, n_clusters: int, metric: str) -> None:
    """Refuse, from metadata alone, what the method cannot do."""
    if metric != "euclidean" or source.is_sparse:
        found = "sparse rows" if source.is_sparse else f"metric={metric!r}"
        raise ValueError(
            f"algorithm='hartigan' needs dense rows and metric='euclidean'; got {found}. Use algorithm='auto'."
        )
    if not source.is_in_memory and not (memory := plan_memory(source, n_clusters)).is_cached:
        raise ValueError(
            f"algorithm='hartigan' moves one row at a time, so X ({format_bytes(memory.data_bytes)}) must fit well "
            f"within this process's memory ({format_bytes(memory.limit_bytes or 0)}). Use algorithm='auto'."
        )


def run_transfers(points: MemoryPoints, centers: Centers, statistics: Statistics, max_sweeps: int) -> Centers:
    """Sweep over the dense rows, from their assignment to `centers`, until none moves, and return the means."""
    segments = points.list_segments()
    labels = [segment.get_labels(centers).copy() for segment in segments]
    exact = centers.move_to(statistics.compute_update(centers).values).get_exact()
    panels = pack_panels(exact)
    cluster_weights = np.full(len(panels) * panels.shape[2], np.nan)  # No comparison selects the padding.
    cluster_weights[: len(centers)] = statistics.weights
    change_steps, step = np.zeros(len(panels), np.int64), 0
    while step < max_sweeps * points.row_count:
        move_count = 0
        for segment, segment_labels in zip(segments, labels, strict=True):
            values = load_dense(segment.rows)
            state = segment_labels, panels, cluster_weights, change_steps, step, points.row_count
            move_count += transfer_rows(describe_rows(values), segment.weights, exact.scale, *state)
            step += len(segment)
        if not move_count:
            break
    points.rows_read += step
    means = panels.transpose(0, 2, 1).reshape(-1, panels.shape[1])[: len(centers), : points.feature_count]
    return centers.move_to(means.copy() if points.metric.scale is None else means / points.metric.scale)


def run_hartigan(points: Points, centers: Centers, max_iter: int, observe: Observer | None) -> Clustering:
    """Return a minimum from which no single row's move lowers the inertia, unless `max_iter` sweeps do not reach it.

    Lloyd's parallel passes, each of whose moves Hartigan's rule accepts too, do the bulk of the work first.
    """
    gathered = points.gather()
    gathered.verify_checksum = points.verify_checksum
    clustering = run_lloyd(gathered, centers, max_iter, 1e-4, observe=observe)
    centers = run_transfers(gathered, clustering.centers, clustering.statistics, max_iter)
    # At a minimum every row is nearest to its own mean, so this pass reproduces the labels.
    result = run_lloyd(gathered, centers, 0, 0)
    points.rows_read += gathered.rows_read
    return result._replace(history=(*clustering.history, *result.history))
