"""Move a finished Zarr node from its staging path to its final path."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from daskmeans.io.atomic import flush_to_disk, make_staging_name
from daskmeans.io.writers.destination import Destination

METADATA_NAMES = (".zattrs", ".zarray", ".zgroup", ".zmetadata", "zarr.json")


def list_objects(filesystem: AbstractFileSystem, path: str) -> list[list[str]]:
    """Return the objects below `path` in stages: all chunks, then each metadata object, the root's last."""
    filesystem.invalidate_cache()
    paths = filesystem.find(path)
    metadata = [path for path in paths if posixpath.basename(path) in METADATA_NAMES]
    metadata.sort(key=lambda path: (-path.count("/"), METADATA_NAMES.index(posixpath.basename(path))))
    chunks = sorted(set(paths) - set(metadata))
    return [stage for stage in (chunks, *([path] for path in metadata)) if stage]


def remove_node(filesystem: AbstractFileSystem, path: str) -> None:
    """Delete `path` if it exists. In an object store the metadata go first, so the remainder does not open."""
    if not isinstance(filesystem, LocalFileSystem):
        for stage in reversed(list_objects(filesystem, path)):
            filesystem.rm(stage)
    elif filesystem.exists(path):
        filesystem.rm(path, recursive=True)


def transfer_node(filesystem: AbstractFileSystem, source: str, target: str) -> None:
    """Rename a directory, or copy objects within their store with the metadata last."""
    if isinstance(filesystem, LocalFileSystem):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        Path(source).rename(target)
        flush_to_disk(Path(target).parent)
    else:
        for stage in list_objects(filesystem, source):
            filesystem.copy(stage, [target + path.removeprefix(source) for path in stage])


def make_sibling_path(destination: Destination) -> str:
    """Return a hidden path beside the store, where no reader of the store finds it."""
    directory, name = posixpath.split(destination.path)
    return posixpath.join(directory, make_staging_name(name))


@contextmanager
def stage_store(destination: Destination) -> Iterator[str]:
    """Yield a path on the destination's file system, and delete what remains there afterwards."""
    staging = make_sibling_path(destination)
    try:
        yield staging
    finally:
        with suppress(OSError):  # Tasks that are still running after an error may be adding chunks.
            remove_node(destination.filesystem, staging)


def publish_node(destination: Destination, source: str, target: str) -> None:
    """Replace `target` by `source`. An earlier node is restored after an error, and kept beside it after a kill."""
    filesystem = destination.filesystem
    if destination.is_local:
        for path in (*Path(source).rglob("*"), Path(source)):
            flush_to_disk(path)
    backup = make_sibling_path(destination).removesuffix(".partial") + ".backup"
    if has_backup := filesystem.exists(target):
        transfer_node(filesystem, target, backup)
    try:
        remove_node(filesystem, target)
        transfer_node(filesystem, source, target)
    except BaseException:
        remove_node(filesystem, target)
        if has_backup:
            transfer_node(filesystem, backup, target)
            remove_node(filesystem, backup)
        raise
    remove_node(filesystem, backup)
