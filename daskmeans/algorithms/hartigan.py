"""The method of Hartigan and Wong (1979): move single rows while that lowers the inertia."""

import numpy as np

from daskmeans.kernels.hartigan import transfer_rows
from daskmeans.kernels.pairwise import pack_panels
from daskmeans.kernels.rows import describe_rows
from daskmeans.points.centers import Centers
from daskmeans.points.local import MemoryPoints
from daskmeans.points.segment import load_dense
from daskmeans.points.statistics import Statistics


def run_transfers(points: MemoryPoints, centers: Centers, statistics: Statistics, max_sweeps: int) -> tuple[Centers, int]:
    """Sweep over the dense rows, from their assignment to `centers`, until none moves.

    Returns the cluster means and the number of sweeps.
    """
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
    return centers.move_to(means.copy() if points.metric.scale is None else means / points.metric.scale), step // points.row_count
