"""Zarr v2 and v3 arrays in directories, ZIP files and object stores."""

import base64
import math
import os
import posixpath
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
import zarr
from zarr.errors import NodeNotFoundError, NodeTypeValidationError
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from daskmeans.io.arrays.chunking import check_decoded_size, get_largest_chunk
from daskmeans.io.arrays.stored import (
    Selection,
    StoredArray,
    format_selection,
    get_byte_count,
    get_fields,
    get_selection_shape,
)
from daskmeans.io.location import get_filesystem, is_http, is_local, split_query
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers import chunked, zarr_internals
from daskmeans.io.readers.container import Container, Node, describe_absent_chunks
from daskmeans.io.readers.raw import read_raw
from daskmeans.io.readers.zarr_inventory import ChunkInventory, list_chunks
from daskmeans.io.source import BLOCK_BYTES, Metadata

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")

_DECOMPRESSORS = {"zstd": chunked.decompress_zstd, "blosc": chunked.decompress_blosc, "zlib": chunked.decompress_zlib}
_thread_state = threading.local()


@dataclass(kw_only=True, eq=False, repr=False)
class ZarrArray(StoredArray):
    """An array that zarr decodes."""

    array: zarr.Array
    inventory: ChunkInventory

    def read(self, selection: Selection) -> np.ndarray:
        try:
            with translate_errors(f"the chunks at {format_selection(selection)} of {self.name}"):
                values = np.asarray(self.array[selection])
        finally:
            self.inventory.check_files(selection)
        self.inventory.check_values(self.array, selection, values)
        return values


@dataclass(kw_only=True, eq=False, repr=False)
class LocalZarrArray(StoredArray):
    """A local array of regular C-order chunks with at most one compressor, read without zarr's copies."""

    inventory: ChunkInventory
    chunk_shape: tuple[int, ...]
    decompress: chunked.Decompressor | None
    fill_value: Any

    def read(self, selection: Selection) -> np.ndarray:
        out = np.empty(get_selection_shape(selection), self.dtype)
        try:
            for index, overlap, destination in chunked.iterate_chunks(self.chunk_shape, selection):
                key, target = self.inventory.key_format.format(*index), out[destination]
                try:
                    self._read_chunk(f"{self.inventory.directory}/{key}", overlap, target)
                except FileNotFoundError:
                    target[...] = self.fill_value
                except Exception:
                    with translate_errors(f"chunk {key} of {self.name}"):
                        raise
        finally:
            self.inventory.check_files(selection)
        return out

    def _read_chunk(self, path: str, overlap: Selection, target: np.ndarray) -> None:
        if self.decompress is None and (target.nbytes > BLOCK_BYTES // 16 or self.chunks != self.chunk_shape):
            values = target if target.flags.c_contiguous else np.empty_like(target, order="C")
            read_raw(path, 0, self.chunk_shape, overlap, values)
            if values is not target:
                target[...] = values
        else:
            decompress = self.decompress or chunked.copy_bytes
            chunked.decode_chunk(decompress, _read_into_thread_buffer(path), self.chunk_shape, overlap, target)


def _read_into_thread_buffer(path: str) -> memoryview:
    """Read a file into a buffer that the thread's next call overwrites, which saves its page faults."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        buffer = getattr(_thread_state, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size + size // 8, np.uint8).data
            if size <= 2 * BLOCK_BYTES:
                _thread_state.buffer = buffer
        return buffer[: file.readinto(buffer[:size])]


class ZarrContainer(Container):
    """`url` only names the store in messages, unless `has_url`."""

    def __init__(self, store: Any, url: str, has_url: bool = True) -> None:
        self.store, self.url, self._has_url = store, url, has_url
        self._members: dict[str, Any] = {}

    @classmethod
    def from_url(cls, url: str) -> ZarrContainer:
        store: Any
        if is_local(url):
            store = ZipStore(url, mode="r") if url.lower().endswith(".zip") else LocalStore(url, read_only=True)
        else:
            get_filesystem(url)
            base, query = split_query(url)
            options = {"use_listings_cache": False} | ({"params": parse_qsl(query[1:], True)} if query else {})
            if base.lower().endswith(".zip"):
                store = FsspecStore.from_url(f"zip://::{url}", {"use_listings_cache": False}, read_only=True)
            else:
                store = FsspecStore.from_url(base, options, read_only=True)
        return cls(store, url)

    @classmethod
    def from_object(cls, member: zarr.Array | zarr.Group) -> ZarrContainer:
        store, url = member.store, str(member.store)
        if type(store) is LocalStore:
            url = str(store.root.absolute())
            store = LocalStore(url, read_only=True)
        elif type(store) is ZipStore and store.read_only and store.path is not None:
            url = str(store.path.absolute())
            store = ZipStore(url, mode="r")
        container = cls(store, url, has_url=store is not member.store)
        if isinstance(member, zarr.Array):
            store_path = StorePath(store, member.path)
            container._members[member.path] = zarr_internals.build_array(member.metadata, store_path, member.config)
        return container

    def get_node(self, path: str) -> Node | None:
        member = self._open_member(path)
        if member is None:
            # Hierarchies may lack group metadata.
            return Node({}) if self.list_children(path) else None
        attributes = dict(member.attrs)
        if isinstance(member, zarr.Group):
            return Node(attributes)
        dimensions = attributes.pop("_ARRAY_DIMENSIONS", None)
        if member.metadata.zarr_format == 3:
            dimensions = member.metadata.dimension_names
        elif dimensions is not None and member.fill_value is not None:
            # In Zarr v2, xarray stores _FillValue as the fill value.
            attributes.setdefault("_FillValue", member.fill_value)
        if member.dtype.kind == "f" and isinstance(encoded := attributes.get("_FillValue"), str):
            # In Zarr v3, xarray stores it as the base64 form of a float64.
            with translate_errors(f"_FillValue of {self.get_name(path)}"):
                is_base64 = encoded.endswith("=")
                attributes["_FillValue"] = np.frombuffer(base64.b64decode(encoded))[0] if is_base64 else float(encoded)
        is_named = dimensions and all(dimensions)
        return Node(attributes, member.shape, member.dtype.kind in "biuf", tuple(dimensions) if is_named else None)

    def list_children(self, path: str) -> list[str]:
        if is_http(self.url) and (
            consolidated := getattr(getattr(self._open_member(""), "metadata", None), "consolidated_metadata", None)
        ):
            return [
                posixpath.basename(key) for key in consolidated.flattened_metadata if posixpath.dirname(key) == path
            ]
        with translate_errors(self.get_name(path)), suppress(FileNotFoundError, NotADirectoryError):
            names = zarr_internals.collect_keys(self.store.list_dir(path))
            return [name for name in names if name and name not in METADATA_FILES]
        return []

    def open_stored(self, path: str) -> StoredArray:
        array, name = self._open_member(path), self.get_name(path)
        chunks: Any = array.read_chunk_sizes if _is_rectilinear(array) else array.chunks
        is_sharded = any(codec["name"] == "sharding_indexed" for codec in array.metadata.to_dict().get("codecs", ()))
        if is_sharded and not _is_rectilinear(array) and get_byte_count(array.shards, array.dtype) <= 2 * BLOCK_BYTES:
            chunks = array.shards
        write_chunks = array.write_chunk_sizes if _is_rectilinear(array) else array.shards or array.chunks
        inventory = list_chunks(array, name, write_chunks, self.url if self._has_url else None)
        count, unit = math.prod(inventory.grid_shape), "shards" if is_sharded else "chunks"
        stored = ZarrArray(
            name=name,
            shape=array.shape,
            dtype=array.dtype,
            chunks=chunks,
            metadata=Metadata(
                format=f"Zarr v{array.metadata.zarr_format}" + ", sharded" * is_sharded,
                notes=describe_absent_chunks(name, inventory.stored_count, count, unit, array.fill_value),
            ),
            array=array,
            inventory=inventory,
        )
        local = _open_local_array(stored)
        # An edge chunk decodes to the full chunk shape.
        extents = [get_largest_chunk(2**62, sizes) for sizes in (local or stored).chunks]
        check_decoded_size(name, extents, array.dtype.itemsize)
        return local or stored

    def _open_member(self, path: str) -> Any:
        if path not in self._members:
            store_path, self._members[path] = StorePath(self.store, path), None
            with translate_errors(self.get_name(path)), suppress(NodeNotFoundError, FileNotFoundError):
                try:
                    self._members[path] = zarr_internals.open_array(store_path)
                except NodeNotFoundError, NodeTypeValidationError:
                    self._members[path] = zarr.Group.open(store_path, None)
        return self._members[path]


def open_container(url: str) -> AbstractContextManager[ZarrContainer]:
    return nullcontext(ZarrContainer.from_url(url))


def _is_rectilinear(array: Any) -> bool:
    return array.metadata.zarr_format == 3 and array.metadata.to_dict()["chunk_grid"]["name"] != "regular"


def _open_local_array(stored: ZarrArray) -> LocalZarrArray | None:
    """Return the direct reader for `stored`, if its store, grid and codecs allow one."""
    array: Any = stored.array
    is_regular = array.ndim and array.dtype.kind in "biuf" and not _is_rectilinear(array)
    if stored.inventory.directory is None or not is_regular or not array.config.read_missing_chunks:
        return None
    document, dtype = array.metadata.to_dict(), array.dtype
    if array.metadata.zarr_format == 2:
        if array.filters or array.order != "C":
            return None
        compressors = [codec.codec_id for codec in array.compressors]
    else:
        serializer, *codecs = document["codecs"]
        if serializer["name"] != "bytes" or document["chunk_key_encoding"]["name"] not in ("default", "v2"):
            return None
        dtype = dtype.newbyteorder(">" if serializer.get("configuration", {}).get("endian") == "big" else "<")
        compressors = [codec["name"] for codec in codecs]
    if len(compressors) > 1 or not set(compressors) <= _DECOMPRESSORS.keys():
        return None
    stored = replace(stored, dtype=np.dtype(dtype.str))
    if not compressors and get_byte_count(array.chunks, dtype) > BLOCK_BYTES:
        stored = replace(stored, chunks=(1,) * array.ndim)
    return LocalZarrArray(
        **get_fields(stored),
        inventory=stored.inventory,
        chunk_shape=array.chunks,
        decompress=_DECOMPRESSORS[compressors[0]] if compressors else None,
        fill_value=0 if array.fill_value is None else array.fill_value,
    )
