"""The method of Hartigan and Wong (1979): move single rows while that lowers the inertia."""

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT, Checkpoint
from daskmeans.algorithms.lloyd import Clustering, Observer, run_lloyd
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.dense import DenseAssigner, load_dense
from daskmeans.assignment.statistics import Statistics
from daskmeans.kernels.hartigan import transfer_rows
from daskmeans.kernels.pairwise import pack_panels
from daskmeans.kernels.tiles import describe_rows
from daskmeans.points.base import Points
from daskmeans.points.local import MemoryPoints

_LLOYD_TOLERANCE = 1e-4  # Beyond it, few rows move in a pass, and single moves gain more.


def run_transfers(
    points: MemoryPoints,
    centers: Centers,
    statistics: Statistics,
    max_sweeps: int,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Centers:
    """Sweep over the dense rows, from their assignment to `centers`, until none moves, and return the means."""
    segments = points.list_segments()
    labels = [segment.get_labels(centers).copy() for segment in segments]
    exact = DenseAssigner(statistics.compute_update(centers).values, centers.metric, None, b"").get_exact()
    panels = pack_panels(exact)
    cluster_weights = np.full(len(panels) * panels.shape[2], np.nan)  # No comparison selects the padding.
    cluster_weights[: len(centers)] = statistics.weights
    change_steps, step = np.zeros(len(panels), np.int64), 0
    if saved := checkpoint.restore():
        panels, cluster_weights, change_steps = (saved[name].copy() for name in ("panels", "weights", "change_steps"))
        labels = np.split(saved["labels"].copy(), np.cumsum([len(segment) for segment in segments[:-1]], dtype=int))
        step = int(saved["step"])
    while step < max_sweeps * points.row_count:
        move_count = 0
        for segment, segment_labels in zip(segments, labels, strict=True):
            values = load_dense(segment.rows)
            arguments = segment_labels, panels, cluster_weights, change_steps, step, points.row_count
            move_count += transfer_rows(describe_rows(values), segment.weights, exact.scale, *arguments)
            step += len(segment)
        points.log.rows_read += points.row_count
        if not move_count:
            break
        if checkpoint.is_enabled:
            arrays = {"panels": panels, "weights": cluster_weights, "change_steps": change_steps}
            checkpoint.save(step=step, labels=np.concatenate(labels), **{name: arrays[name].copy() for name in arrays})
    means = panels.transpose(0, 2, 1).reshape(-1, panels.shape[1])[: len(centers), : points.feature_count]
    return centers.move_to(means.copy() if points.metric.scale is None else means / points.metric.scale)


def run_hartigan(
    points: Points, centers: Centers, max_iter: int, observe: Observer | None, checkpoint: Checkpoint
) -> Clustering:
    """Return a minimum from which no single row's move lowers the inertia, unless `max_iter` sweeps do not reach it.

    Lloyd's parallel passes, each of whose moves Hartigan's rule accepts too, do the bulk of the work first.
    """
    gathered = points.cache_locally()
    if state := checkpoint.restore():
        clustering = Clustering.unpack(state, gathered)
    else:
        clustering = run_lloyd(gathered, centers, max_iter, _LLOYD_TOLERANCE, checkpoint.enter("lloyd"), observe)
        checkpoint.save(**clustering.pack())
    centers = run_transfers(gathered, clustering.centers, clustering.statistics, max_iter, checkpoint.enter("sweeps"))
    # At a minimum every row is nearest to its own mean, so this pass reproduces the labels.
    result = run_lloyd(gathered, centers, 0, 0)
    return result._replace(history=(*clustering.history, *result.history))
