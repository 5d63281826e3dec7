"""The checkpoint file of a fit, and the checks that it belongs to the same data and parameters."""

import logging
import os
import zlib
from typing import Any

import numpy as np

from daskmeans.algorithms.fitting import Settings
from daskmeans.estimators.parameters import resolve_seed
from daskmeans.estimators.storage import encode_parameters
from daskmeans.io.archive import read_archive, write_archive
from daskmeans.io.checkpoint import NO_CHECKPOINT, Arrays, Checkpoint
from daskmeans.points.base import Points, pack_row_set

logger = logging.getLogger("daskmeans")


def _describe_job(estimator: Any, settings: Settings, points: Points) -> dict[str, Any]:
    """Return what must be equal for a checkpoint to apply. The data's location is not part of it."""
    job = encode_parameters(estimator)
    del job["checkpoint"], job["verbose"]
    if isinstance(settings.init, np.ndarray):
        job["init"] = f"an array with checksum {zlib.crc32(settings.init)}"
    rows_read, last = points.rows_read, points.row_count - 1
    probe = points.take(np.unique([0, last // 2, last]))
    points.rows_read = rows_read
    return job | {
        "the shape of X": [*points.plan.row_shape, points.feature_count],
        "the dtype of X": str(points.source.dtype),
        "the checksum of the chunk layout": zlib.crc32(repr(points.plan.offsets).encode()),
        "the checksum of three rows and weights": zlib.crc32(
            b"".join(map(np.ndarray.tobytes, pack_row_set(probe).values()))
        ),
    }


def open_checkpoint(estimator: Any, settings: Settings, points: Points) -> tuple[Checkpoint, int]:
    """Return the checkpoint and the seed of the fit, which an existing checkpoint file supplies.

    Metadata and a few rows are compared at once. Every later pass compares a checksum of all rows and weights, before
    its result is saved or returned.
    """
    seed = resolve_seed(estimator.random_state)
    if estimator.checkpoint is None:
        return NO_CHECKPOINT, seed
    from fsspec import url_to_fs

    path, job = os.fspath(estimator.checkpoint), _describe_job(estimator, settings, points)
    header: dict[str, Any] = {"job": job, "seed": seed, "checksum": None}
    arrays: Arrays = {}
    remedy = "Delete it, or choose another checkpoint path."
    filesystem, name = url_to_fs(path)

    def write(state: Arrays) -> None:
        write_archive(path, "checkpoint", header | {"rows_read": points.rows_read}, state)

    def verify(checksum: int) -> None:
        if header["checksum"] not in (None, checksum):
            raise ValueError(
                f"The checkpoint {path} is from other data: the values of X or sample_weight differ. {remedy}"
            )
        header["checksum"] = checksum

    if filesystem.exists(name):
        header, arrays = read_archive(path, "checkpoint")
        saved = header["job"]
        if differences := [
            f"{key} was {saved.get(key)!r} and is {job[key]!r}" for key in job if saved.get(key) != job[key]
        ]:
            raise ValueError(f"The checkpoint {path} is from another fit: {'; '.join(differences)}. {remedy}")
        points.rows_read = header["rows_read"]
        logger.info("Resuming from %s after %.2f passes.", path, points.rows_read / points.row_count)
    else:
        write(arrays)  # An unwritable path must fail before the first pass.
    points.verify_checksum = verify
    return Checkpoint(arrays, write), header["seed"]
