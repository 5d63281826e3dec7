"""HDF5 and NetCDF4 datasets.

h5py holds one process-wide lock while it reads and decompresses, so common layouts are decoded outside it. A file
is open only during a read, because an open reader blocks writers.
"""

import math
import operator
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numcodecs import Fletcher32, Shuffle

from daskmeans.io.arrays.chunking import check_decoded_size
from daskmeans.io.arrays.conventions import get_default_fill_value
from daskmeans.io.arrays.stored import (
    Selection,
    StoredArray,
    format_selection,
    get_byte_count,
    get_fields,
    get_selection_shape,
    select_all,
)
from daskmeans.io.extras import import_extra
from daskmeans.io.hdf5_history import HISTORY_ATTRIBUTE, DatasetVersion
from daskmeans.io.location import is_local, open_file
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers import chunked
from daskmeans.io.readers.container import Container, Node, describe_absent_chunks
from daskmeans.io.readers.hdf5_links import count_mapped_values, list_virtual_sources
from daskmeans.io.readers.raw import RawArray, verify_reads
from daskmeans.io.source import BLOCK_BYTES, Metadata
from daskmeans.io.versions import FileVersion

_SHUFFLE, _FLETCHER32 = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32
_BLOSC, _ZSTD = 32001, 32015
# The index of Blosc's codec among the filter's parameters, and the one codec that numcodecs lacks.
_BLOSC_CODEC_PARAMETER, _BLOSC_SNAPPY = 6, 3
_DECOMPRESSORS = {
    h5py.h5z.FILTER_DEFLATE: chunked.decompress_zlib,
    _BLOSC: chunked.decompress_blosc,
    _ZSTD: chunked.decompress_zstd,
}
_INTERNAL_ATTRIBUTES = ("CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST")
_PLACEHOLDER_PREFIX = "This is a netCDF dimension but not a netCDF variable"

# Importing netCDF4 points HDF5 at plugins that were built for another copy of the library, and lack some codecs. So
# hdf5plugin's are registered now, before HDF5 loads those, or in their place. That fails for a filter that is in use.
if find_spec("hdf5plugin"):
    with suppress(RuntimeError):
        import_extra("hdf5plugin", "hdf5-filters").register(force="HDF5_PLUGIN_PATH" in os.environ)


@contextmanager
def open_hdf5(url: str, *, reads_chunks: bool = False) -> Iterator[h5py.File]:
    with ExitStack() as stack:
        with translate_errors(url, requires_errno=True):
            target: Any = url
            if not is_local(url):
                target = stack.enter_context(open_file(url, has_small_reads=reads_chunks))
                target.read(1)  # Fetches the leading metadata before h5py takes its lock.
            file = stack.enter_context(h5py.File(target, "r"))
        yield file


@dataclass(kw_only=True, eq=False, repr=False)
class Hdf5Array(StoredArray):
    """A dataset that is not a plain byte range.

    Attributes
    ----------
    url
        The file, or None if only `dataset` gives access to it.
    dataset
        The caller's open dataset, if any.
    filters
        The identifiers of the filters in the order of their application, or those of a virtual dataset's sources.
    is_direct
        Whether every chunk is stored and ``_decompress`` implements `filters`.
    """

    url: str | None
    path: str
    dataset: h5py.Dataset | None
    filters: tuple[int, ...]
    is_direct: bool

    def read(self, selection: Selection) -> np.ndarray:
        with ExitStack() as stack:
            file = (
                self.dataset.file if self.dataset else stack.enter_context(open_hdf5(str(self.url), reads_chunks=True))
            )
            with translate_errors(f"{format_selection(selection)} of {self.name}", requires_errno=True):
                dataset = file[self.path]
                if not self.is_direct:
                    return self._read_with_library(dataset, selection)
                chunk_shape = dataset.chunks
                overlaps = list(chunked.iterate_chunks(chunk_shape, selection))
                offsets = [tuple(map(operator.mul, index, chunk_shape, strict=True)) for index, *_ in overlaps]
                chunks = _read_encoded_chunks(dataset, offsets)
                # A writer can leave partial edge chunks unfiltered, which only their size reveals.
                chunk_bytes = get_byte_count(chunk_shape, self.dtype)
                if any(len(data) == chunk_bytes and not skip_mask for skip_mask, data in chunks):
                    return self._read_with_library(dataset, selection)
        out = np.empty(get_selection_shape(selection), self.dtype)
        for offset, (skip_mask, data), (_, overlap, destination) in zip(offsets, chunks, overlaps, strict=True):
            with translate_errors(f"the chunk at {offset} of {self.name}"):
                chunked.decode_chunk(partial(self._decompress, skip_mask), data, chunk_shape, overlap, out[destination])
        return out

    def _read_with_library(self, dataset: h5py.Dataset, selection: Selection) -> np.ndarray:
        _load_filter_plugins(self.filters)
        is_text = h5py.check_string_dtype(dataset.dtype) is not None
        return np.asarray((dataset.asstr("utf-8") if is_text else dataset)[selection], self.dtype)

    def _decompress(self, skip_mask: int, data: Any, out: np.ndarray) -> None:
        """Reverse the filters, except those whose bit in `skip_mask` says that the writer skipped them."""
        filters = [code for position, code in enumerate(self.filters) if not skip_mask >> position & 1]
        if _FLETCHER32 in filters:
            data = memoryview(Fletcher32().decode(data))
        decompress = next((_DECOMPRESSORS[code] for code in filters if code in _DECOMPRESSORS), chunked.copy_bytes)
        if _SHUFFLE in filters and self.dtype.itemsize > 1:
            decompress(data, shuffled := np.empty_like(out))
            Shuffle(self.dtype.itemsize).decode(shuffled, out)
        else:
            decompress(data, out)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"dataset": None} if self.url else {})


@dataclass(kw_only=True, eq=False, repr=False)
class PaddedArray(StoredArray):
    """A NetCDF variable that is shorter than its unlimited dimensions, extended to `shape` with `fill_value`."""

    array: StoredArray
    fill_value: Any

    def read(self, selection: Selection) -> np.ndarray:
        out = np.full(get_selection_shape(selection), self.fill_value, self.dtype)
        stored = tuple(
            slice(item.start, min(item.stop, length)) for item, length in zip(selection, self.array.shape, strict=True)
        )
        if min(stored_shape := get_selection_shape(stored)) > 0:
            out[select_all(stored_shape)] = self.array.read(stored)
        return out


class Hdf5Container(Container):
    """The open `file` at `url`, or a file that the caller opened if `url` is None."""

    def __init__(self, file: h5py.File, url: str | None = None, version: FileVersion | None = None) -> None:
        self.file, self._is_borrowed = file, url is None
        self._has_url = url is not None or (file.driver in ("sec2", "stdio") and Path(file.filename).is_file())
        self.url = url or (str(Path(file.filename).absolute()) if self._has_url else file.filename)
        self._is_netcdf = "_NCProperties" in file.attrs
        self._nodes: dict[str, Node | None] = {}
        if file.mode != "r":
            file.flush()
        elif version is None and self._has_url:
            version = FileVersion.from_url(self.url)
        self._version = version  # None for a file that the caller has open for writing, and so is free to change.

    def get_node(self, path: str) -> Node | None:
        if path not in self._nodes:
            self._nodes[path] = self._read_node(path)
        return self._nodes[path]

    def _read_node(self, path: str) -> Node | None:
        with translate_errors(self.get_name(path), requires_errno=True):
            member = self.file.get(f"/{path}")
            if not isinstance(member, h5py.Group | h5py.Dataset):
                return None
            names = list(member.attrs)
            if "NAME" in names and str(_convert_attribute(member.attrs["NAME"])).startswith(_PLACEHOLDER_PREFIX):
                return None
            attributes = {
                name: _convert_attribute(member.attrs[name])
                for name in names
                if name not in (*_INTERNAL_ATTRIBUTES, HISTORY_ATTRIBUTE)
                and not name.startswith(("_Netcdf4", "_NC", "_nc"))
            }
            if isinstance(member, h5py.Group):
                return Node(attributes, identity=hash(member))
            has_dimensions = not set(names).isdisjoint(_INTERNAL_ATTRIBUTES)
            dimensions = _get_dimensions(member) if has_dimensions else None
            shape = _get_full_shape(member) if has_dimensions else member.shape or ()
            is_netcdf = self._is_netcdf or any(name.startswith("_Netcdf4") for name in names)
            fill_value = get_default_fill_value(member.dtype)
            if not is_netcdf and (fill_value is None or member.fillvalue != fill_value):
                fill_value = None
            return Node(attributes, shape, member.dtype.kind in "biuf", dimensions, hash(member), fill_value)

    def list_children(self, path: str) -> list[str]:
        with translate_errors(self.get_name(path), requires_errno=True):
            return list(self.file[f"/{path}"])

    def open_stored(self, path: str) -> StoredArray:
        name = self.get_name(path)
        with translate_errors(name, requires_errno=True):
            dataset = self.file[f"/{path}"]
            versions: list[FileVersion] = [DatasetVersion(self.url, self._version.token, path)] if self._version else []
            is_local_file = self._has_url and is_local(self.url)
            if dataset.file != self.file or dataset.external:
                if not is_local_file:
                    raise ValueError("it is a link to another file, which HDF5 can open only locally. Name that file")
                target = FileVersion.from_url(str(Path(dataset.file.filename).absolute()))
                versions.append(DatasetVersion(target.url, target.token, dataset.name))
            sources = list(list_virtual_sources(dataset, is_local_file))
            versions.extend(source.version for source in sources)
            array = self._open_dataset(dataset, path, {code for source in sources for code in source.filters})
            if (shape := _get_full_shape(dataset)) != array.shape:
                fill_value = "" if array.dtype == object else dataset.fillvalue
                array = PaddedArray(**get_fields(array, shape=shape), array=array, fill_value=fill_value)
        check_decoded_size(name, np.ravel(array.chunks).tolist(), array.dtype.itemsize)
        return verify_reads(array, *versions)

    def _open_dataset(self, dataset: h5py.Dataset, path: str, source_filters: set[int]) -> StoredArray:
        name, shape, chunk_shape = self.get_name(path), dataset.shape or (), dataset.chunks
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(index) for index in range(properties.get_nfilters())]
        codes = tuple(code for code, *_ in filters)
        dtype = np.dtype(dataset.dtype if h5py.check_string_dtype(dataset.dtype) is None else object)
        # The bytes are the values only for standard types; an external link leads to another file.
        is_plain = dtype.kind in "biuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
        is_in_file = self._has_url and dataset.file == self.file and dataset.id.get_storage_size() > 0
        notes = _describe_absent_values(dataset, name)
        is_splittable = not chunk_shape or (not codes and get_byte_count(chunk_shape, dtype) > BLOCK_BYTES)
        format_name = ", ".join(
            [
                "NetCDF4" if self._is_netcdf else "HDF5",
                *(label.decode().partition(";")[0] for *_, label in filters if label),
            ]
        )
        fields: dict[str, Any] = {"name": name, "shape": shape, "dtype": dtype}
        fields["chunks"] = (1,) * len(shape) if is_splittable else chunk_shape
        fields["metadata"] = Metadata(format=format_name, notes=notes)
        if is_plain and is_in_file and (offset := dataset.id.get_offset()) is not None:
            return RawArray(**fields, url=self.url, offset=offset)
        is_direct = is_plain and not notes and _has_direct_decoder(filters)
        if not is_direct:
            _load_filter_plugins(codes := (*codes, *source_filters))
        return Hdf5Array(
            **fields,
            url=self.url if self._has_url else None,
            path=f"/{path}",
            dataset=dataset if self._is_borrowed and dataset.file == self.file else None,
            filters=codes,
            is_direct=is_direct,
        )


@contextmanager
def open_container(url: str) -> Iterator[Hdf5Container]:
    version = FileVersion.from_url(url)
    if url.lower().endswith(".mat"):
        with translate_errors(url), open_file(url) as stream:
            if stream.read(10) != b"MATLAB 7.3":
                raise ValueError("only MAT files of version 7.3 are supported. Save it with the option -v7.3.")
    with open_hdf5(url) as file:
        yield Hdf5Container(file, url, version)


def _describe_absent_values(dataset: h5py.Dataset, name: str) -> tuple[str, ...]:
    if dataset.is_virtual:
        return describe_absent_chunks(name, count_mapped_values(dataset), dataset.size, "values", dataset.fillvalue)
    if dataset.chunks:
        count = math.prod(-(-length // size) for length, size in zip(dataset.shape, dataset.chunks, strict=True))
        stored_count = dataset.id.get_num_chunks()
        return (
            describe_absent_chunks(name, stored_count, count, "chunks", dataset.fillvalue)
            if stored_count < count
            else ()
        )
    if dataset.id.get_storage_size() or not dataset.size:
        return ()
    return (f"{name} was never written, so all of it reads as the fill value {dataset.fillvalue}.",)


def _get_full_shape(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Return the shape in NetCDF, where an unlimited dimension is as long as its longest variable."""
    shape = list(dataset.shape or ())
    for axis, limit in enumerate(dataset.maxshape if dataset.chunks else ()):
        if limit is None and (dataset.is_scale or len(dataset.dims[axis])):
            scale = dataset if dataset.is_scale else dataset.dims[axis][0]
            if "_Netcdf4Dimid" in scale.attrs:
                users = scale.attrs.get("REFERENCE_LIST", ())
                lengths = [dataset.file[reference].shape[index] for reference, index in users]
                shape[axis] = max(shape[axis], scale.shape[0], *lengths)
    return tuple(shape)


def _read_encoded_chunks(dataset: h5py.Dataset, offsets: list[tuple[int, ...]]) -> list[tuple[int, Any]]:
    """Return each chunk's filter mask and bytes. One large buffer faults far fewer pages than one per chunk."""
    # Incompressible data grow slightly. Pages beyond the bytes that are read are never touched.
    capacity = len(offsets) * (2 * get_byte_count(dataset.chunks, dataset.dtype) + 1024)
    buffer, chunks = np.empty(capacity, np.uint8), []
    for offset in offsets:
        skip_mask, data = dataset.id.read_direct_chunk(offset, out=buffer)
        chunks.append((skip_mask, buffer[: len(data)].data))
        buffer = buffer[len(data) :]
    return chunks


def _has_direct_decoder(filters: list[tuple[Any, ...]]) -> bool:
    """Whether `filters` are one supported compressor, optionally after shuffling and before a checksum."""
    codes = [code for code, *_ in filters]
    start, stop = codes[:1] == [_SHUFFLE], len(codes) - (codes[-1:] == [_FLETCHER32])
    if stop - start != 1 or codes[start] not in _DECOMPRESSORS:
        return False
    return codes[start] != _BLOSC or filters[start][2][_BLOSC_CODEC_PARAMETER:][:1] != (_BLOSC_SNAPPY,)


def _load_filter_plugins(filters: tuple[int, ...]) -> None:
    if not all(map(h5py.h5z.filter_avail, filters)):
        import_extra("hdf5plugin", "hdf5-filters")


def _get_dimensions(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if dataset.is_scale and dataset.ndim == 1:
        return (posixpath.basename(dataset.name),)
    if dataset.is_scale and dataset.ndim == 2 and dataset.dtype == "S1":
        return posixpath.basename(dataset.name), "characters"  # No scale can be attached to a scale.
    names = tuple(posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in dataset.dims)
    return names if names and all(names) else None


def _convert_attribute(value: Any) -> Any:
    """Return text as ``str`` and one-element arrays as scalars, as netCDF libraries do."""
    if isinstance(value, h5py.Empty):
        return ""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
