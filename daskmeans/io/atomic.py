"""Replace a local file or an object in a store only after its new content is complete."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fsspec import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def make_staging_name(name: str) -> str:
    """Return a unique hidden name that no glob for the finished output matches."""
    return f".{name[:50]}.{secrets.token_hex(4)}.partial"  # 50 characters keep it within 255 bytes.


def flush_to_disk(path: Path) -> None:
    """Call ``fsync`` on a file or directory. Only POSIX can open a directory."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def stage_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path of a local file to create, which replaces `path` if the block succeeds.

    `path` is a local path or an fsspec URL. Missing parent directories are created. The file for a URL is staged
    in the temporary directory and then uploaded, which object stores do atomically.
    """
    filesystem, target = url_to_fs(os.fspath(path))
    if not isinstance(filesystem, LocalFileSystem):
        with tempfile.TemporaryDirectory(prefix="daskmeans-") as directory:
            staging = Path(directory, "upload")
            yield staging
            filesystem.put_file(str(staging), target)
        return

    target = Path(target).resolve()  # Write through a symbolic link.
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it exists and is not a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(make_staging_name(target.name))
    try:
        yield staging
        flush_to_disk(staging)
        if target.exists():
            shutil.copymode(target, staging)
        staging.replace(target)
        flush_to_disk(target.parent)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a seekable binary file that replaces `path`, a local path or an fsspec URL, if the block succeeds."""
    with stage_file(path) as staging, staging.open("w+b") as file:
        yield file
