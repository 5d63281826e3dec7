"""The attributes from which a model reproduces the labels of its training rows within the size bounds."""

import zlib
from typing import Any

import numpy as np

from daskmeans.assignment.candidates import BalancedCenters, MovedRows
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import Points
from daskmeans.rows import densify

_PROBE_ROW_COUNT = 8  # The first moved rows are valid, unlike a fixed row of a masked raster, and lie in few blocks.


def _compute_checksum(points: Points, centers: BalancedCenters) -> int:
    """Return a checksum of the centers, the shape of the input and a few of its rows."""
    indices = centers.moved_rows.indices[:_PROBE_ROW_COUNT]
    rows = points.take(indices if len(indices) else np.unique([0, points.row_count // 2])).rows
    arrays = np.array(points.plan.row_shape, np.int64), np.nan_to_num(densify(rows)), centers.values, centers.offsets
    return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in arrays))


def store_label_rules(model: Any, points: Points, centers: Centers) -> None:
    for name in ("label_offsets_", "moved_rows_", "training_checksum_"):
        vars(model).pop(name, None)
    if isinstance(centers, BalancedCenters):
        model.label_offsets_, model.moved_rows_ = (
            np.array(centers.labeling.offsets),
            np.column_stack(centers.moved_rows),
        )
        rows_read, model.training_checksum_ = points.log.rows_read, _compute_checksum(points, centers)
        points.log.rows_read = rows_read


def restore_label_rules(model: Any, points: Points, centers: Centers) -> Centers:
    """Return the centers that give the bounded labels if `points` are the training rows, and otherwise `centers`."""
    if centers.offsets is None or points.row_count != model.cluster_sizes_.sum() + model.n_omitted_:
        return centers
    moved_rows = MovedRows(model.moved_rows_[:, 0].copy(), model.moved_rows_[:, 1].astype(np.int32))
    balanced = BalancedCenters(centers.apply_offsets(model.label_offsets_), centers.offsets, moved_rows)
    return balanced if _compute_checksum(points, balanced) == model.training_checksum_ else centers
