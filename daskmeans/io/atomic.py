"""Staging and publication: an output appears at its path only when it is complete."""

import os
import posixpath
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fsspec.implementations.local import LocalFileSystem

from daskmeans.io.destination import ZARR_METADATA_NAMES, Destination, PathLike
from daskmeans.io.locking import lock_destination

COMPLETION_MARKER = "_SUCCESS"
_METADATA_NAMES = (*ZARR_METADATA_NAMES, COMPLETION_MARKER)
_PRIVATE_FILE_MODE, _PRIVATE_DIRECTORY_MODE = 0o600, 0o700
_FLUSH_THREAD_COUNT = 16  # Concurrent fsync calls share one commit of the file system's journal.


@contextmanager
def open_atomic(
    path: PathLike, *, overwrite: bool = True, inputs: Sequence[Any] = (), is_private: bool = False
) -> Iterator[BinaryIO]:
    """Yield a seekable binary file that replaces `path`, a local path or an fsspec URL, if the block succeeds.

    `overwrite` and `inputs` are those of ``Destination``. If `is_private`, only the owner can read a local file.
    """
    with stage_file(Destination.from_path(path, overwrite, inputs), is_private) as staging, staging.open("w+b") as file:
        yield file


@contextmanager
def stage_file(destination: Destination, is_private: bool = False) -> Iterator[Path]:
    """Yield the path of a local file to create. If the block succeeds, check the destination and publish the file."""
    destination.check_outside_zarr_array()
    with make_staging_file(destination) as staging:
        yield staging
        if not destination.is_local and destination.overwrite and not destination.inputs:
            publish_file(staging, destination)  # There is nothing to check, and an upload is atomic.
            return
        with lock_destination(destination):
            destination.check_replaceable_file()
            publish_file(staging, destination, is_private)


@contextmanager
def make_staging_file(destination: Destination) -> Iterator[Path]:
    """Yield a path in a private directory, which is beside the destination or, for a URL, in ``TMPDIR``."""
    if destination.is_local:
        directory = Path(destination.make_hidden_path())
        directory.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True)
    else:
        directory = Path(tempfile.mkdtemp(prefix="daskmeans-"))
    try:
        yield directory / "output"
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def publish_file(staging: Path, destination: Destination, is_private: bool = False) -> None:
    """Replace the destination by `staging`, which takes the permissions of an earlier file."""
    if not destination.is_local:
        destination.filesystem.put_file(str(staging), destination.path)
        return
    target = Path(destination.path)
    if target.exists():
        _copy_permissions(target, staging)
    if is_private:
        staging.chmod(_PRIVATE_FILE_MODE)
    _flush_to_disk(staging)
    staging.replace(target)
    _flush_to_disk(target.parent)


@dataclass(frozen=True)
class StagingDirectory:
    """A hidden directory on the destination's file system, in which tasks write."""

    filesystem: Any
    path: str

    @property
    def output_path(self) -> str:
        return f"{self.path}/output"

    @property
    def marker_path(self) -> str:
        """A file that exists until the client abandons the directory."""
        return f"{self.path}/active"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def make_directory(self, path: str) -> None:
        if not self.filesystem.async_impl:  # Object stores have no directories, and s3fs would create a bucket.
            self.filesystem.makedirs(path, exist_ok=True)

    def start_flush(self, path: str) -> None:
        """Let the disk write a finished file during the remaining tasks, so that publication need not wait for it."""
        if self.is_local and hasattr(os, "posix_fadvise"):
            with Path(path).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def guard_task(self) -> Iterator[None]:
        """Enclose the writes of a task. Dask cannot interrupt a task, so one that outlives a failure cleans up."""
        if not self._is_active():
            raise FileNotFoundError(
                f"A worker cannot see {self.path}, so its output is not visible to the client. "
                "Use a path on a file system that they share, or a URL."
            )
        try:
            yield
        finally:
            if not self._is_active():
                self.remove()

    def remove(self) -> None:
        with suppress(OSError):
            self.filesystem.rm_file(self.marker_path)
        with suppress(OSError):  # A running task may be adding a file; it then repeats the removal.
            remove_tree(self.filesystem, self.path)

    def _is_active(self) -> bool:
        self.filesystem.invalidate_cache(self.path)
        return self.filesystem.exists(self.marker_path)


@contextmanager
def stage_directory(destination: Destination) -> Iterator[StagingDirectory]:
    """Yield a directory beside the destination, and delete what remains in it afterwards."""
    staging = StagingDirectory(destination.filesystem, destination.make_hidden_path())
    try:
        if destination.is_local and Path(destination.path).exists():
            _make_private_directory(Path(staging.path), Path(destination.path))
        else:
            staging.make_directory(staging.path)
        staging.filesystem.pipe_file(staging.marker_path, b"")
        yield staging
    finally:
        staging.remove()


def publish_trees(
    destination: Destination, targets: Mapping[str, str], commit: Callable[[], None] | None = None
) -> None:
    """Move each staged directory to its target in `targets`, and then call `commit`. The caller holds the lock.

    Earlier directories are restored after an error, and remain in a hidden ``.backup`` directory after a kill.
    """
    filesystem, backup_directory = destination.filesystem, destination.make_hidden_path("backup")
    with ExitStack() as rollback:
        rollback.callback(_remove_empty_directory, filesystem, backup_directory)
        for source, target in targets.items():
            if destination.is_local:
                target = os.path.realpath(target)
                _prepare_tree(Path(source), Path(target))
            if filesystem.exists(target):
                if destination.is_local:
                    Path(backup_directory).mkdir(_PRIVATE_DIRECTORY_MODE, exist_ok=True)
                backup = posixpath.join(backup_directory, posixpath.basename(source))
                _transfer_tree(filesystem, target, backup)
                rollback.callback(_restore_tree, filesystem, backup, target)
            rollback.callback(remove_tree, filesystem, target)
            remove_tree(filesystem, target)
            _transfer_tree(filesystem, source, target)
        if commit is not None:
            commit()
        rollback.pop_all()
    remove_tree(filesystem, backup_directory)


def remove_tree(filesystem: Any, path: str) -> None:
    """Delete `path` if it exists. In an object store the metadata go first, so the remainder does not open."""
    if not isinstance(filesystem, LocalFileSystem):
        for stage in reversed(_list_objects(filesystem, path)):
            filesystem.rm(stage)
    if filesystem.exists(path):
        filesystem.rm(path, recursive=True)


def _make_private_directory(directory: Path, store: Path) -> None:
    """Create `directory` with access for the users who can write to `store`, because workers may run as those."""
    mode = store.stat().st_mode
    directory.mkdir(_PRIVATE_DIRECTORY_MODE)
    if store.is_dir() and mode & (stat.S_IWGRP | stat.S_IWOTH):
        _copy_permissions(store, directory)
        if not mode & stat.S_IWOTH:
            directory.chmod(directory.stat().st_mode & ~stat.S_IRWXO)


def _list_objects(filesystem: Any, path: str) -> list[list[str]]:
    """Return the objects below `path` in stages: all data, then each metadata object, the root's last."""
    filesystem.invalidate_cache()
    paths = filesystem.find(path)
    metadata = [path for path in paths if posixpath.basename(path) in _METADATA_NAMES]
    metadata.sort(key=lambda path: (-path.count("/"), _METADATA_NAMES.index(posixpath.basename(path))))
    data = sorted(set(paths) - set(metadata))
    return [stage for stage in (data, *([path] for path in metadata)) if stage]


def _transfer_tree(filesystem: Any, source: str, target: str) -> None:
    """Rename a directory, or copy objects within their store with the metadata last."""
    if isinstance(filesystem, LocalFileSystem):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        Path(source).rename(target)
        _flush_to_disk(Path(target).parent)
    else:
        for stage in _list_objects(filesystem, source):
            filesystem.copy(stage, [target + path.removeprefix(source) for path in stage])


def _restore_tree(filesystem: Any, backup: str, target: str) -> None:
    _transfer_tree(filesystem, backup, target)
    remove_tree(filesystem, backup)


def _remove_empty_directory(filesystem: Any, path: str) -> None:
    if not _list_objects(filesystem, path):
        remove_tree(filesystem, path)


def _prepare_tree(source: Path, target: Path) -> None:
    """Give the staged directory the permissions of the one that it replaces, and flush it to disk."""
    paths = [*source.rglob("*"), source]
    if target.is_dir():
        earlier_file = next(filter(Path.is_file, target.rglob("*")), None)
        for path in paths:
            if template := target if path.is_dir() else earlier_file:
                _copy_permissions(template, path)
    with ThreadPoolExecutor(_FLUSH_THREAD_COUNT) as pool:
        list(pool.map(_flush_to_disk, paths))


def _copy_permissions(template: Path, path: Path) -> None:
    """Copy the mode, the access control list, the group and, if this process may assign it, the owner."""
    status, own_status = template.stat(), path.stat()
    shutil.copystat(template, path)
    os.utime(path, ns=(own_status.st_atime_ns, own_status.st_mtime_ns))
    if os.name == "posix":
        with suppress(PermissionError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
        if path.stat().st_gid != status.st_gid:  # The permissions were granted to another group.
            path.chmod(status.st_mode & ~stat.S_IRWXG)


def _flush_to_disk(path: Path) -> None:
    """Call ``fsync`` on a file or directory. Only POSIX can open a directory."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
