"""HDF5 and NetCDF4 datasets.

h5py holds one process-wide lock while it reads and decompresses, so common layouts are decoded outside it. A file
is open only during a read, because an open reader blocks writers.
"""

import math
import operator
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numcodecs import Fletcher32, Shuffle

from daskmeans.io.arrays.chunking import check_decoded_size
from daskmeans.io.arrays.stored import Selection, StoredArray, format_selection, get_byte_count, get_selection_shape
from daskmeans.io.extras import import_extra
from daskmeans.io.location import is_local, open_file
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers import chunked
from daskmeans.io.readers.container import Container, Node, describe_absent_chunks
from daskmeans.io.readers.raw import RawArray
from daskmeans.io.source import BLOCK_BYTES, Metadata

_SHUFFLE, _FLETCHER32 = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32
_DECOMPRESSORS = {
    h5py.h5z.FILTER_DEFLATE: chunked.decompress_zlib,
    32001: chunked.decompress_blosc,
    32015: chunked.decompress_zstd,
}
_INTERNAL_ATTRIBUTES = ("CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST")
_PLACEHOLDER_PREFIX = "This is a netCDF dimension but not a netCDF variable"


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
        The identifiers of the filters, in the order in which they were applied.
    is_direct
        Whether every chunk is stored and ``_decompress`` implements `filters`.
    """

    url: str | None
    path: str
    dataset: h5py.Dataset | None
    filters: tuple[int, ...]
    is_direct: bool

    def read(self, selection: Selection) -> np.ndarray:
        if not self.is_direct:
            _load_filter_plugins(self.filters)
        with ExitStack() as stack:
            file = (
                self.dataset.file if self.dataset else stack.enter_context(open_hdf5(str(self.url), reads_chunks=True))
            )
            with translate_errors(f"{format_selection(selection)} of {self.name}", requires_errno=True):
                dataset = file[self.path]
                if not self.is_direct:
                    is_text = h5py.check_string_dtype(dataset.dtype) is not None
                    return np.asarray((dataset.asstr("utf-8") if is_text else dataset)[selection], self.dtype)
                chunk_shape = dataset.chunks
                overlaps = list(chunked.iterate_chunks(chunk_shape, selection))
                offsets = [tuple(map(operator.mul, index, chunk_shape, strict=True)) for index, *_ in overlaps]
                chunks = _read_encoded_chunks(dataset, offsets)
        out = np.empty(get_selection_shape(selection), self.dtype)
        for offset, (skip_mask, data), (_, overlap, destination) in zip(offsets, chunks, overlaps, strict=True):
            with translate_errors(f"the chunk at {offset} of {self.name}"):
                chunked.decode_chunk(partial(self._decompress, skip_mask), data, chunk_shape, overlap, out[destination])
        return out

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


class Hdf5Container(Container):
    """The open `file` at `url`, or a file that the caller opened if `url` is None."""

    def __init__(self, file: h5py.File, url: str | None = None) -> None:
        self.file, self._is_borrowed = file, url is None
        self._has_url = url is not None or (file.driver in ("sec2", "stdio") and Path(file.filename).is_file())
        self.url = url or (str(Path(file.filename).absolute()) if self._has_url else file.filename)
        if file.mode != "r":
            file.flush()

    def get_node(self, path: str) -> Node | None:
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
                if name not in _INTERNAL_ATTRIBUTES and not name.startswith(("_Netcdf4", "_NC", "_nc"))
            }
            if isinstance(member, h5py.Group):
                return Node(attributes)
            dimensions = _get_dimensions(member) if set(names) & set(_INTERNAL_ATTRIBUTES) else None
            return Node(attributes, member.shape or (), member.dtype.kind in "biuf", dimensions)

    def list_children(self, path: str) -> list[str]:
        with translate_errors(self.get_name(path), requires_errno=True):
            return list(self.file[f"/{path}"])

    def open_stored(self, path: str) -> StoredArray:
        name = self.get_name(path)
        with translate_errors(name, requires_errno=True):
            dataset = self.file[f"/{path}"]
            shape, chunk_shape, properties = dataset.shape or (), dataset.chunks, dataset.id.get_create_plist()
            filters = [properties.get_filter(index) for index in range(properties.get_nfilters())]
            is_text = h5py.check_string_dtype(dataset.dtype) is not None
            dtype = np.dtype(object if is_text else dataset.dtype)
            # The bytes are the values only for standard types; an external link leads to another file.
            is_plain = dtype.kind in "biuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
            is_in_file = self._has_url and dataset.file == self.file and dataset.id.get_storage_size() > 0
            offset = dataset.id.get_offset() if is_plain and is_in_file else None
            notes: tuple[str, ...] = ()
            if chunk_shape:
                count = math.prod(-(-length // size) for length, size in zip(shape, chunk_shape, strict=True))
                notes = describe_absent_chunks(name, dataset.id.get_num_chunks(), count, "chunks", dataset.fillvalue)
        codes = tuple(code for code, *_ in filters)
        is_splittable = not chunk_shape or (not codes and get_byte_count(chunk_shape, dtype) > BLOCK_BYTES)
        chunks = (1,) * len(shape) if is_splittable else chunk_shape
        check_decoded_size(name, chunks, dtype.itemsize)
        format_name = ", ".join(["HDF5", *(label.decode().partition(";")[0] for *_, label in filters if label)])
        fields: dict[str, Any] = {"name": name, "shape": shape, "dtype": dtype, "chunks": chunks}
        fields["metadata"] = Metadata(format=format_name, notes=notes)
        if offset is not None:
            return RawArray(**fields, url=self.url, offset=offset)
        is_direct = is_plain and not notes and _has_direct_decoder(codes)
        if not is_direct:
            _load_filter_plugins(codes)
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
    if url.lower().endswith(".nc"):
        with translate_errors(url), open_file(url) as stream:
            if stream.read(3) == b"CDF":
                raise ValueError("it is a NetCDF3 file. Pass a variable of xarray.open_dataset")
    with open_hdf5(url) as file:
        yield Hdf5Container(file, url)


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


def _has_direct_decoder(filters: tuple[int, ...]) -> bool:
    """Whether `filters` are one supported compressor, optionally after shuffling and before a checksum."""
    start, stop = filters[:1] == (_SHUFFLE,), len(filters) - (filters[-1:] == (_FLETCHER32,))
    return stop - start == 1 and filters[start] in _DECOMPRESSORS


def _load_filter_plugins(filters: tuple[int, ...]) -> None:
    if not all(map(h5py.h5z.filter_avail, filters)):
        import_extra("hdf5plugin", "hdf5-filters")


def _get_dimensions(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if dataset.is_scale and dataset.ndim == 1:
        return (posixpath.basename(dataset.name),)
    names = tuple(posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in dataset.dims)
    return names if names and all(names) else None


def _convert_attribute(value: Any) -> Any:
    """Return text as ``str`` and one-element arrays as scalars, as netCDF libraries do."""
    if isinstance(value, h5py.Empty):
        return ""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
