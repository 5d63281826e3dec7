"""Detection of files that change between opening and reading, whose stale offsets would select other bytes."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from daskmeans.io.location import get_filesystem, is_local
from daskmeans.io.read_errors import translate_errors

CHANGED_MESSAGE = "it has changed since it was opened. Open it again, or repeat the fit."

# The entries of fsspec's `info` that change with the content, in the spellings of its file systems.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime", "Last-Modified", "last_modified")
# The kernel's clock for modification times advances at least this often.
_CLOCK_TICK_NANOSECONDS = 10**7


@dataclass(frozen=True)
class FileVersion:
    """The state of the file at `url` when it was opened."""

    url: str
    token: str

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Record the current version. Call this before reading any metadata of the file."""
        with translate_errors(url):
            if is_local(url):
                wait_for_clock_tick(os.stat(url).st_mtime_ns)  # noqa: PTH116
            return cls(url, read_token(url))

    @contextmanager
    def verify(self) -> Iterator[None]:
        """Raise ``ValueError`` after the enclosed read, or instead of its error, if the file has changed."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def check(self) -> None:
        with translate_errors(self.url):
            if not self.accepts(read_token(self.url)):
                raise ValueError(CHANGED_MESSAGE)

    def accepts(self, token: str) -> bool:
        return token == self.token


def list_versions(source: Any) -> tuple[FileVersion, ...]:
    """Return the versions that opening `source` recorded. A Dask graph is not searched."""
    versions: dict[FileVersion, None] = {}
    pending, visited = [source], set()
    while pending:
        item = pending.pop()
        if isinstance(item, FileVersion):
            versions[item] = None
        elif isinstance(item, list | tuple):
            pending.extend(each for each in item if not isinstance(each, int | str))
        elif type(item).__module__.startswith("daskmeans.io.") and id(item) not in visited:
            visited.add(id(item))
            pending.extend(getattr(item, "__dict__", {}).values())
    return tuple(versions)


def wait_for_clock_tick(modification_time: int) -> None:
    """Wait until another write would get a later time than `modification_time`, in nanoseconds."""
    if 0 <= (age := time.time_ns() - modification_time) < _CLOCK_TICK_NANOSECONDS:
        time.sleep((_CLOCK_TICK_NANOSECONDS - age) / 1e9)


def read_token(url: str) -> str:
    """Return a string that changes with the file, and is the same on every machine that mounts it."""
    if is_local(url):
        status = os.stat(url)  # noqa: PTH116
        return f"{status.st_size} {status.st_mtime_ns}"
    filesystem, path = get_filesystem(url)
    filesystem.invalidate_cache(path)
    details: dict[str, Any] = filesystem.info(path)
    # The memory file system has only a creation time, which rewriting resets.
    values = [details.get(key) for key in _VERSION_KEYS]
    return " ".join(map(str, values if any(values[1:]) else [values[0], details.get("created")]))
