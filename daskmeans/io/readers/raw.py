"""Uncompressed arrays at a byte offset of a file: NPY, contiguous HDF5 and uncompressed Zarr chunks."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.io.arrays.stored import Selection, StoredArray, format_selection, get_fields, get_selection_shape
from daskmeans.io.location import Location, get_filesystem, is_local, open_file
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.source import Metadata
from daskmeans.io.versions import FileVersion


def read_raw(
    url: str,
    offset: int,
    shape: tuple[int, ...],
    selection: Selection,
    out: np.ndarray,
    record_bytes: int | None = None,
) -> None:
    """Fill the C-contiguous array `out` with `selection` of the C-order array of `shape` at `offset`.

    `record_bytes` is the stride of the first axis, if other data lie between its entries.
    """
    if not out.size:
        return
    strides = [math.prod(shape[axis + 1 :]) * out.itemsize for axis in range(len(shape))]
    # Each index of the axes before the last partially selected one starts a contiguous run.
    run_axis = max((axis for axis, length in enumerate(shape) if out.shape[axis] != length), default=0)
    if record_bytes is not None:
        strides[0], run_axis = record_bytes, max(run_axis, 1)
    starts = np.array([offset], np.int64)
    for axis, item in enumerate(selection[: run_axis + 1]):
        indices = np.arange(item.start, item.stop if axis < run_axis else item.start + 1)
        starts = np.add.outer(starts, indices * strides[axis]).ravel()
    runs = out.reshape(len(starts), -1).view(np.uint8)
    if is_local(url):
        with open_file(url) as file:
            for start, run in zip(starts.tolist(), runs, strict=True):
                file.seek(start)
                _check_length(file.readinto(run), len(run), start)  # type: ignore[attr-defined]
        return
    filesystem, path = get_filesystem(url)
    pieces = filesystem.cat_ranges([path] * len(starts), starts.tolist(), (starts + runs.shape[1]).tolist())
    for start, run, piece in zip(starts, runs, pieces, strict=True):
        if isinstance(piece, Exception):
            raise piece
        _check_length(len(piece), len(run), start)
        run[:] = np.frombuffer(piece, np.uint8)


def _check_length(actual: int, expected: int, offset: int) -> None:
    if actual != expected:
        raise ValueError(f"the file is truncated: expected {expected} bytes at offset {offset}, got {actual}")


@dataclass(kw_only=True, eq=False, repr=False)
class RawArray(StoredArray):
    url: str
    offset: int
    is_fortran_order: bool = False
    record_bytes: int | None = None

    def read(self, selection: Selection) -> np.ndarray:
        step = -1 if self.is_fortran_order else 1
        out = np.empty(get_selection_shape(selection)[::step], self.dtype)
        with translate_errors(f"{format_selection(selection)} of {self.name}"):
            read_raw(self.url, self.offset, self.shape[::step], selection[::step], out, self.record_bytes)
        return out.T if self.is_fortran_order else out


@dataclass(kw_only=True, eq=False, repr=False)
class VerifiedArray(StoredArray):
    """`array`, whose reads fail once a file of `versions` has changed."""

    array: StoredArray
    versions: tuple[FileVersion, ...]

    def read(self, selection: Selection) -> Any:
        with ExitStack() as stack:
            for version in self.versions:
                stack.enter_context(version.verify())
            return self.array.read(selection)


def verify_reads(array: StoredArray, *versions: FileVersion) -> StoredArray:
    return VerifiedArray(**get_fields(array), array=array, versions=versions) if versions else array


def open_npy(location: Location) -> StoredArray:
    url = location.url
    if location.name:
        raise ValueError(f"{url} has no array {location.name!r}: an NPY file holds one unnamed array.")
    version = FileVersion.from_url(url)
    with translate_errors(url), open_file(url) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects")
        offset = file.tell()
        expected_bytes = math.prod(shape) * dtype.itemsize
        _check_length(min(file.seek(0, 2) - offset, expected_bytes), expected_bytes, offset)
    array = RawArray(
        name=url,
        shape=shape,
        dtype=dtype,
        chunks=(1,) * len(shape),
        metadata=Metadata(format="NPY"),
        url=url,
        offset=offset,
        is_fortran_order=is_fortran_order,
    )
    return verify_reads(array, version)
