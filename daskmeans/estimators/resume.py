"""The checkpoint file of a fit, and the checks that it belongs to the same data and parameters."""

import logging
import os
import zlib
from typing import Any

import numpy as np

from daskmeans.algorithms.checkpoint import NO_CHECKPOINT, Arrays, Checkpoint
from daskmeans.algorithms.fitting import Settings
from daskmeans.estimators.parameters import resolve_seed
from daskmeans.estimators.storage import encode_parameters
from daskmeans.io.archive import read_archive, write_archive
from daskmeans.io.redaction import redact_urls
from daskmeans.io.source import Source
from daskmeans.points.base import Points
from daskmeans.points.scans import Checksums
from daskmeans.rows import pack_row_set

_REMEDY = "Delete it, or choose another checkpoint path."
_LAYOUT_KEY = "the block layout of X"
_CHECKSUMS_ENTRY = "block_checksums"

logger = logging.getLogger("daskmeans")


def _describe_job(estimator: Any, settings: Settings, source: Source, points: Points) -> dict[str, Any]:
    """Return the metadata that must be equal for a checkpoint to apply. The data's location is not among them."""
    job = encode_parameters(estimator)
    del job["checkpoint"], job["verbose"]
    if isinstance(settings.init, np.ndarray):
        job["init"] = f"an array with checksum {zlib.crc32(settings.init)}"
    if points.metric.deviations is not None:
        job["feature_weights"] = f"an array with checksum {zlib.crc32(points.metric.deviations)}"
    blocks = points.plan.offsets, points.plan.segment_rows
    return job | {
        "the shape of X": [*points.plan.row_shape, points.feature_count],
        "the dtype of X": str(source.dtype) + ", sparse" * source.is_sparse,
        _LAYOUT_KEY: f"{points.plan.block_count} blocks with checksum {zlib.crc32(repr(blocks).encode())}",
    }


def _probe_rows(points: Points) -> int:
    """Return a checksum of three rows and their weights, which exposes most changes of the data before a pass."""
    rows_read, last = points.log.rows_read, points.row_count - 1
    rows = points.take(np.unique([0, last // 2, last]))
    points.log.rows_read = rows_read
    return zlib.crc32(b"".join(array.tobytes() for array in pack_row_set(rows).values()))


class _CheckpointFile:
    """The file at `path`, which also records the checksum of each block that a pass has read.

    Nothing is written while the file has checksums that this process has not yet confirmed.
    """

    def __init__(self, path: str, job: dict[str, Any], seed: int, points: Points) -> None:
        self._path, self._points = path, points
        self._checksums: Checksums = {}
        self._saved_checksums: Checksums = {}
        self.header: dict[str, Any] = {"job": job, "seed": seed, "rows_read": points.log.rows_read}
        self.state: Arrays = {}
        try:
            self._read(job)
        except FileNotFoundError, NotADirectoryError:
            self._write()  # An unwritable path must fail before the first pass.

    def _read(self, job: dict[str, Any]) -> None:
        try:
            self.header, self.state = read_archive(self._path, "checkpoint")
        except ValueError as error:
            raise ValueError(f"{error} Choose another checkpoint path.") from error
        saved, self.header["job"] = self.header["job"], job
        changed = [key for key in job | saved if saved.get(key) != job.get(key)]
        if _CHECKSUMS_ENTRY in self.state:
            self._saved_checksums = dict(self.state.pop(_CHECKSUMS_ENTRY).tolist())
        elif changed == [_LAYOUT_KEY]:
            # Format version 1 may have had other blocks. Its centers apply, but not its one checksum of all segments.
            changed = []
            self.header.pop("checksum", None)
        if changed:
            # The layout follows from the shape, the dtype and n_clusters, so it is named only if nothing else differs.
            changed = [key for key in changed if key != _LAYOUT_KEY] or changed
            differences = "; ".join(f"{key} was {saved.get(key)!r} and is {job.get(key)!r}" for key in changed)
            raise ValueError(f"The checkpoint {redact_urls(self._path)} is from another fit: {differences}. {_REMEDY}")
        pass_count = self.header["rows_read"] / self._points.row_count
        logger.info("Resuming from %s after %.2f passes.", redact_urls(self._path), pass_count)

    def _write(self) -> None:
        if "checksum" not in self.header and self._saved_checksums.keys() <= self._checksums.keys():
            checksums = np.array(list(self._checksums.items()), np.int64).reshape(-1, 2)
            write_archive(self._path, "checkpoint", self.header, self.state | {_CHECKSUMS_ENTRY: checksums})

    def save_state(self, state: Arrays) -> None:
        self.header["rows_read"], self.state = self._points.log.rows_read, dict(state)
        self._write()

    def compare_checksum(self, saved: int, found: int) -> None:
        if saved != found:
            cause = "the values of X or sample_weight differ"
            raise ValueError(f"The checkpoint {redact_urls(self._path)} is from other data: {cause}. {_REMEDY}")

    def verify_checksums(self, checksums: Checksums) -> None:
        for start, checksum in checksums.items():
            self.compare_checksum(self._saved_checksums.get(start, checksum), checksum)
        self._checksums |= checksums
        if len(self._checksums) == self._points.plan.block_count:
            self._points.log.verify_checksums, total = None, sum(self._checksums.values())
            self.compare_checksum(self.header.pop("checksum", total), total)
            if len(self._saved_checksums) < len(self._checksums):
                self._write()


def open_checkpoint(estimator: Any, settings: Settings, source: Source, points: Points) -> tuple[Checkpoint, int]:
    """Return the checkpoint and the seed of the fit, which an existing checkpoint file supplies.

    Metadata and a few rows are compared at once, and each block's checksum when a pass first reads it.
    """
    seed = resolve_seed(estimator.random_state)
    if estimator.checkpoint is None:
        return NO_CHECKPOINT, seed
    job = _describe_job(estimator, settings, source, points)
    file = _CheckpointFile(os.fspath(estimator.checkpoint), job, seed, points)
    points.log.rows_read, probe_checksum = file.header["rows_read"], _probe_rows(points)
    file.compare_checksum(file.header.setdefault("probe_checksum", probe_checksum), probe_checksum)
    points.log.verify_checksums = file.verify_checksums
    return Checkpoint(dict(file.state), file.save_state), file.header["seed"]
