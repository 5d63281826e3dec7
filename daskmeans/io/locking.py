"""The lock under which one process at a time checks and changes a destination."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from daskmeans.io.destination import Destination
from daskmeans.io.location import is_http

# An object store cannot release the lock of a killed process, so the holder renews it, and a lock that misses six
# renewals has expired.
RENEWAL_SECONDS = 5
EXPIRY_SECONDS = 30
_POLL_SECONDS = 0.5  # Also the wait after which a message is logged.

logger = logging.getLogger("daskmeans")


@contextmanager
def lock_destination(destination: Destination, token: str = "lock") -> Iterator[None]:
    """Wait for the exclusive lock of the whole file or store. Each `token` names a lock of its own."""
    if is_http(destination.url):  # fsspec can neither create conditionally nor delete by HTTP.
        yield
        return
    path = destination.make_hidden_path(token=token)
    with (_lock_file if destination.is_local else _lock_object)(destination, path):
        destination.filesystem.invalidate_cache()
        yield


def _log_waiting(destination: Destination) -> None:
    logger.warning("Waiting for another process to finish writing %s.", destination.describe())


@contextmanager
def _lock_file(destination: Destination, path: str) -> Iterator[None]:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, mode=0o666)  # Other users of a shared directory open the same file.
    try:
        lock.acquire(timeout=_POLL_SECONDS)
    except Timeout:
        _log_waiting(destination)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # A waiting FileLock detects that its file was deleted.
            Path(path).unlink()
        lock.release()


@contextmanager
def _lock_object(destination: Destination, path: str) -> Iterator[None]:
    filesystem, is_released = destination.filesystem, threading.Event()

    def renew_lock() -> None:
        while not is_released.wait(RENEWAL_SECONDS):
            with suppress(OSError):  # The next renewal may succeed.
                filesystem.pipe_file(path, secrets.token_bytes())

    if not _create_object(filesystem, path):
        _log_waiting(destination)
        _wait_for_object(filesystem, path)
    renewer = threading.Thread(target=renew_lock, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        is_released.set()
        renewer.join()
        filesystem.rm_file(path)


def _create_object(filesystem: Any, path: str) -> bool:
    """Create the object `path` with a conditional request, and return False if it exists."""
    filesystem.invalidate_cache()
    try:
        filesystem.pipe_file(path, secrets.token_bytes(), mode="create")
    except FileExistsError:
        return False
    return True


def _wait_for_object(filesystem: Any, path: str) -> None:
    content, change_time = None, time.monotonic()
    while not _create_object(filesystem, path):
        with suppress(FileNotFoundError):
            if (current := filesystem.cat_file(path)) != content:
                content, change_time = current, time.monotonic()
            elif time.monotonic() > change_time + EXPIRY_SECONDS:
                filesystem.rm_file(path)
        time.sleep(_POLL_SECONDS)
