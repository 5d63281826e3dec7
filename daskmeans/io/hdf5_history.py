"""The record of arrays that daskmeans has added to an HDF5 file, which lets open readers of other datasets continue."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from daskmeans.io.location import is_local, open_file
from daskmeans.io.versions import FileVersion, wait_for_clock_tick

HISTORY_ATTRIBUTE = "daskmeans_history"

# The number of updates that a reader can outlast. It keeps the attribute far below HDF5's 64 KiB.
_UPDATE_LIMIT = 100


@dataclass(frozen=True)
class DatasetVersion(FileVersion):
    """The version of the dataset `path`, which ``record_update`` changes only by naming it."""

    path: str = ""

    def accepts(self, token: str) -> bool:
        if token == self.token:
            return True
        with open_file(self.url) as stream, h5py.File(stream, "r") as file:
            updates = _read_updates(file, self.url)
        for previous_token, written_paths in reversed(updates):
            if any(f"/{self.path.strip('/')}/".startswith(f"/{path.strip('/')}/") for path in written_paths):
                return False
            if previous_token == self.token:
                return True
        return False


def record_update(staged_path: str | Path, version: FileVersion, written_paths: Sequence[str]) -> None:
    """Record in a closed copy of the file of `version` that it differs only in the arrays `written_paths`."""
    # The copy's present time, which its file system can store exactly. Any later change by a program sets another.
    os.utime(staged_path)
    modified = Path(staged_path).stat().st_mtime_ns
    with h5py.File(staged_path, "r+") as file:
        updates = [*_read_updates(file, version.url)[-_UPDATE_LIMIT + 1 :], [version.token, list(written_paths)]]
        file.attrs[HISTORY_ATTRIBUTE] = json.dumps({"modified": modified, "updates": updates})
    os.utime(staged_path, ns=(modified, modified))
    wait_for_clock_tick(modified)


def _read_updates(file: h5py.File, url: str) -> list[Any]:
    """Return each update's previous token and written paths, unless another program has changed the file since."""
    history = json.loads(file.attrs.get(HISTORY_ATTRIBUTE, "null"))
    if history is None or (is_local(url) and Path(url).stat().st_mtime_ns != history["modified"]):
        return []
    return history["updates"]
