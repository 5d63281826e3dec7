"""The checkpoint file of a fit, and the checks that it belongs to the same data and parameters."""

import logging
import os
import zlib
from functools import partial
from typing import Any

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT, Arrays, Checkpoint
from daskmeans.algorithms.fitting import Settings
from daskmeans.estimators.parameters import resolve_seed
from daskmeans.estimators.storage import encode_parameters
from daskmeans.io.archive import read_archive, write_archive
from daskmeans.io.source import Source
from daskmeans.points.base import Points
from daskmeans.rows import pack_row_set

_REMEDY = "Delete it, or choose another checkpoint path."

logger = logging.getLogger("daskmeans")


def _describe_job(estimator: Any, settings: Settings, source: Source, points: Points) -> dict[str, Any]:
    """Return the metadata that must be equal for a checkpoint to apply. The data's location is not among them."""
    job = encode_parameters(estimator)
    del job["checkpoint"], job["verbose"]
    if isinstance(settings.init, np.ndarray):
        job["init"] = f"an array with checksum {zlib.crc32(settings.init)}"
    blocks = points.plan.offsets, points.plan.segment_rows
    return job | {
        "the shape of X": [*points.plan.row_shape, points.feature_count],
        "the dtype of X": str(source.dtype) + ", sparse" * source.is_sparse,
        "the block layout of X": f"{points.plan.block_count} blocks with checksum {zlib.crc32(repr(blocks).encode())}",
    }


def _probe_rows(points: Points) -> int:
    """Return a checksum of three rows and their weights, which exposes most changes of the data before a pass."""
    rows_read, last = points.log.rows_read, points.row_count - 1
    rows = points.take(np.unique([0, last // 2, last]))
    points.log.rows_read = rows_read
    return zlib.crc32(b"".join(array.tobytes() for array in pack_row_set(rows).values()))


def _read_checkpoint(path: str, job: dict[str, Any]) -> tuple[dict[str, Any], Arrays]:
    try:
        header, arrays = read_archive(path, "checkpoint")
    except ValueError as error:
        raise ValueError(f"{error} Choose another checkpoint path.") from error
    saved = header["job"]
    if changed := [key for key in job if saved.get(key) != job[key]]:
        # The layout follows from the shape, the dtype and n_clusters, so it is named only if nothing else differs.
        changed = [key for key in changed if "layout" not in key] or changed
        differences = "; ".join(f"{key} was {saved.get(key)!r} and is {job[key]!r}" for key in changed)
        raise ValueError(f"The checkpoint {path} is from another fit: {differences}. {_REMEDY}")
    return header, arrays


def open_checkpoint(estimator: Any, settings: Settings, source: Source, points: Points) -> tuple[Checkpoint, int]:
    """Return the checkpoint and the seed of the fit, which an existing checkpoint file supplies.

    Metadata and a few rows are compared at once. The first pass compares a checksum of all rows and weights, and no
    state is saved before that.
    """
    seed = resolve_seed(estimator.random_state)
    if estimator.checkpoint is None:
        return NO_CHECKPOINT, seed
    path, job = os.fspath(estimator.checkpoint), _describe_job(estimator, settings, source, points)
    try:
        header, arrays = _read_checkpoint(path, job)
        logger.info("Resuming from %s after %.2f passes.", path, header["rows_read"] / points.row_count)
    except FileNotFoundError, NotADirectoryError:
        header, arrays = {"job": job, "seed": seed, "rows_read": points.log.rows_read}, {}
        write_archive(path, "checkpoint", header, arrays)  # An unwritable path must fail before the first pass.
    points.log.rows_read = header["rows_read"]

    def compare_checksum(name: str, checksum: int) -> None:
        if header.setdefault(name, checksum) != checksum:
            raise ValueError(
                f"The checkpoint {path} is from other data: the values of X or sample_weight differ. {_REMEDY}"
            )

    def write(state: Arrays) -> None:
        if points.log.verify_checksum is None:
            write_archive(path, "checkpoint", header | {"rows_read": points.log.rows_read}, state)

    compare_checksum("probe_checksum", _probe_rows(points))
    points.log.verify_checksum = partial(compare_checksum, "checksum")
    return Checkpoint(arrays, write), header["seed"]
