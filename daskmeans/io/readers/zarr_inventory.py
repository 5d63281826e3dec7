"""The chunks that a Zarr array had when it was opened.

zarr reads an absent chunk as the fill value, so without this record a store that is removed, rewritten or invisible
to a worker would read as valid data.
"""

import math
import os
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from daskmeans.io.arrays.stored import AxisChunks, Selection
from daskmeans.io.location import Location, is_http, is_local
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers import zarr_internals
from daskmeans.io.readers.chunked import iterate_chunks
from daskmeans.io.versions import CHANGED_MESSAGE, FileVersion, wait_for_clock_tick

# An HTTP server has no listing, so each chunk costs a request. This many take a few seconds on these threads.
_MAX_PROBED_CHUNKS, _PROBE_THREAD_COUNT = 4096, 32


@dataclass(kw_only=True, eq=False)
class ChunkInventory:
    """The stored chunks of one array. Those of a sharded array are its shards.

    Attributes
    ----------
    key_format
        Turns a chunk's grid index into its key below the array.
    run_edges
        The flat grid indices at which runs of stored chunks start and stop. None if the store cannot be listed.
    directory, latest_time
        For a local store, the array's path and the latest modification time of its chunks, in nanoseconds.
    versions
        Files whose versions change when the array is replaced.
    """

    name: str
    chunks: tuple[AxisChunks, ...]
    grid_shape: tuple[int, ...]
    key_format: str
    run_edges: np.ndarray | None = None
    directory: str | None = None
    latest_time: int = 0
    versions: tuple[FileVersion, ...] = ()

    @property
    def stored_count(self) -> int:
        return math.prod(self.grid_shape) if self.run_edges is None else int(np.diff(self.run_edges)[::2].sum())

    def check_files(self, selection: Selection) -> None:
        """Check that the array is not replaced, and that the local chunks of `selection` are unchanged."""
        for version in self.versions:
            version.check()
        if self.directory is None:
            return
        for key, was_stored, _ in self._iterate_keys(selection):
            try:
                is_unchanged = os.stat(f"{self.directory}/{key}").st_mtime_ns <= self.latest_time and was_stored  # noqa: PTH116
            except FileNotFoundError:
                if was_stored:
                    raise self._build_absence_error(key) from None
                continue
            if not is_unchanged:
                raise ValueError(f"Cannot read chunk {key} of {self.name}: {CHANGED_MESSAGE}")

    def check_values(self, array: zarr.Array, selection: Selection, values: np.ndarray) -> None:
        """Check that the store still has each chunk that was stored and has been read as `values` of the fill value."""
        if self.directory is not None or self.run_edges is None or values.dtype.kind not in "biuf":
            return
        fill_value = np.array(array.fill_value or 0, values.dtype)
        for key, was_stored, destination in self._iterate_keys(selection):
            piece = values[destination]
            if was_stored and all(_is_filled(part, fill_value) for part in (piece.flat[:1], piece)):
                with translate_errors(self.name):
                    is_stored = zarr_internals.has_key(array.store, posixpath.join(array.path, key))
                if not is_stored:
                    raise self._build_absence_error(key)

    def _iterate_keys(self, selection: Selection) -> Iterator[tuple[str, bool, Selection]]:
        overlaps = list(iterate_chunks(self.chunks, selection))
        if overlaps and self.run_edges is not None:
            flat = np.ravel_multi_index(tuple(np.array([index for index, *_ in overlaps]).T), self.grid_shape)
            are_stored = np.searchsorted(self.run_edges, flat, "right") % 2 == 1
            for (index, _, destination), was_stored in zip(overlaps, are_stored.tolist(), strict=True):
                yield self.key_format.format(*index), was_stored, destination

    def _build_absence_error(self, key: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"Cannot read chunk {key} of {self.name}: it existed when the array was opened, but it has been removed or "
            "this machine cannot see it."
        )


def _is_filled(values: np.ndarray, fill_value: np.ndarray) -> bool:
    return bool((np.isnan(values) if np.isnan(fill_value) else values == fill_value).all())


def list_chunks(array: Any, name: str, chunks: tuple[AxisChunks, ...], store_url: str | None) -> ChunkInventory:
    """List the `chunks` of `array`. `store_url` is None for a store that only its object gives access to."""
    inventory = ChunkInventory(
        name=name,
        chunks=chunks,
        grid_shape=tuple(
            len(size) if isinstance(size, tuple) else -(-length // size)
            for length, size in zip(array.shape, chunks, strict=True)
        ),
        key_format=array.metadata.encode_chunk_key((0,) * array.ndim).replace("0", "{}"),
    )
    if not (array.ndim and array.size):
        return inventory
    with translate_errors(name):
        keys = _list_keys(array, inventory, store_url)
    if keys is not None:
        pattern = re.compile(re.escape(inventory.key_format).replace(r"\{\}", r"\d+"))
        keys = list(filter(pattern.fullmatch, keys))
        inventory.run_edges = _find_run_edges(keys, inventory.grid_shape)
    if store_url is not None:
        files = [min(keys)] if keys else []
        if not (keys and is_local(store_url)):
            files.append("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")
        urls = [_make_key_url(store_url, array.path, file) for file in files]
        is_archive = type(array.store) is ZipStore or store_url.lower().endswith(".zip")
        inventory.versions = tuple(map(FileVersion.from_url, [store_url] if is_archive else urls))
    return inventory


def _make_key_url(store_url: str, array_path: str, key: str) -> str:
    return str(Location(store_url, posixpath.join(array_path, key), None))


def _list_keys(array: Any, inventory: ChunkInventory, store_url: str | None) -> list[str] | None:
    if type(array.store) is LocalStore:
        inventory.directory = str(array.store.root / array.path)
        times = dict(_scan_directory(inventory.directory, ""))
        inventory.latest_time = max(times.values(), default=0)
        wait_for_clock_tick(inventory.latest_time)
        return list(times)
    if store_url is not None and is_http(store_url) and not store_url.lower().endswith(".zip"):
        if math.prod(inventory.grid_shape) > _MAX_PROBED_CHUNKS:
            return None
        keys = [inventory.key_format.format(*index) for index in np.ndindex(inventory.grid_shape)]
        with ThreadPoolExecutor(_PROBE_THREAD_COUNT) as executor:
            are_stored = list(executor.map(_exists, [_make_key_url(store_url, array.path, key) for key in keys]))
        return [key for key, is_stored in zip(keys, are_stored, strict=True) if is_stored]
    if not array.store.supports_listing or "http" in getattr(getattr(array.store, "fs", None), "protocol", ()):
        return None
    prefix = f"{array.path}/" if array.path else ""
    return [key.removeprefix(prefix) for key in zarr_internals.collect_keys(array.store.list_prefix(prefix))]


def _scan_directory(directory: str, prefix: str) -> Iterator[tuple[str, int]]:
    """Yield the key and modification time of each file below `directory`."""
    for entry in os.scandir(directory):
        if entry.is_dir():
            yield from _scan_directory(entry.path, f"{prefix}{entry.name}/")
        elif entry.name[-1].isdecimal():
            yield prefix + entry.name, entry.stat().st_mtime_ns


def _exists(url: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(FileVersion.from_url(url))
    return False


def _find_run_edges(keys: list[str], grid_shape: tuple[int, ...]) -> np.ndarray:
    indices = np.array(re.findall(r"\d+", " ".join(keys)), np.int64).reshape(-1, len(grid_shape))
    flat = np.ravel_multi_index(tuple(indices[(indices < grid_shape).all(axis=1)].T), grid_shape)
    return np.setxor1d(flat, flat + 1)
