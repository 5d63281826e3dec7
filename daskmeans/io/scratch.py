"""Temporary directories that are removed with their last reference, at exit, or by the next job after a crash."""

import os
import shutil
import socket
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
import filelock
import psutil

from daskmeans.execution.dask_internals import has_pending_futures

_LOCK_NAME = "owner.lock"
# Where the usual temporary directory is in memory, this one is on disk.
_DISK_DIRECTORY = "/var/tmp"
_POLL_SECONDS = 0.5


class ScratchDirectory:
    """A private directory. A pickled copy knows `path`, but does not own it.

    The directory outlasts the computations that are pending on `client`, which may read it.
    """

    def __init__(self, client: Any = None) -> None:
        parent, prefix = _choose_parent(), f"daskmeans-{socket.gethostname()}-"
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent, prefix)
        self.path = tempfile.mkdtemp(prefix=prefix, dir=parent)
        # Other jobs test the lock only after the marker file shows that it has been acquired.
        lock = filelock.FileLock(Path(self.path, _LOCK_NAME), thread_local=False)
        lock.acquire()
        Path(self.path, "locked").touch()
        # The second finalizer owns the lock, and runs at exit unless the first has called it.
        self.remove = weakref.finalize(lock, _remove_directory, self.path, lock, os.getpid())
        weakref.finalize(self, _remove_when_idle, self.remove, client).atexit = False

    def check_space(self, byte_count: int) -> None:
        if (free_bytes := shutil.disk_usage(self.path).free) < byte_count:
            raise OSError(
                f"The temporary store needs {byte_count / 2**30:.1f} GiB, but {Path(self.path).parent} has "
                f"{free_bytes / 2**30:.1f} GiB free. Set DASK_TEMPORARY_DIRECTORY to a directory on a larger disk."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}


def _choose_parent() -> Path:
    if configured := dask.config.get("temporary-directory", None):
        return Path(configured).absolute()
    directory = tempfile.gettempdir()
    is_in_memory = any(each.mountpoint == directory and each.fstype == "tmpfs" for each in psutil.disk_partitions(True))
    return Path(_DISK_DIRECTORY if is_in_memory and os.access(_DISK_DIRECTORY, os.W_OK) else directory)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for directory in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # filelock's Timeout is one: the owner is running.
            if (directory / "locked").exists():
                with filelock.FileLock(directory / _LOCK_NAME, timeout=0):
                    shutil.rmtree(directory, ignore_errors=True)


def _remove_directory(path: str, lock: Any, owner_id: int) -> None:
    if os.getpid() == owner_id:  # A forked process inherits the finalizers.
        lock.release()
        with suppress(OSError):  # After an error, tasks may still be running. They cannot write under the new name.
            shutil.rmtree(Path(path).rename(f"{path}-removed"), ignore_errors=True)


def _remove_when_idle(remove: Any, client: Any) -> None:
    def wait_and_remove() -> None:
        while has_pending_futures(client):
            time.sleep(_POLL_SECONDS)
        remove()

    if has_pending_futures(client):
        threading.Thread(target=wait_and_remove, daemon=True).start()
    else:
        remove()
