"""NetCDF files. NetCDF4 is HDF5; in NetCDF3, SciPy parses the header, and each variable is a range of bytes."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from daskmeans.io.arrays.conventions import get_default_fill_value
from daskmeans.io.arrays.stored import StoredArray
from daskmeans.io.location import is_local, open_file
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers import hdf5
from daskmeans.io.readers.container import Container, Node
from daskmeans.io.readers.raw import RawArray, verify_reads
from daskmeans.io.source import Metadata
from daskmeans.io.versions import FileVersion

# The part of a remote file that is fetched for its header. Headers have some kilobytes.
_HEADER_BYTES = 2**20


class Netcdf3Container(Container):
    """The variables of a NetCDF3 file, which has no groups."""

    def __init__(self, url: str) -> None:
        self.url, self._version = url, FileVersion.from_url(url)
        self._variables: dict[str, tuple[Node, dict[str, Any]]] = {}
        with translate_errors(url), _open_header(url) as store:
            for name, variable in store.get_variables().items():
                dtype, attributes = variable.dtype.newbyteorder(">"), dict(variable.attrs)
                node = Node(attributes, variable.shape, dtype.kind in "iuf", variable.dims or None)
                node = node._replace(default_fill_value=get_default_fill_value(dtype))
                self._variables[name] = node, _locate_values(store.ds.variables[name].data) | {"dtype": dtype}

    def get_node(self, path: str) -> Node | None:
        return self._variables.get(path, (None,))[0] if path else Node({})

    def list_children(self, path: str) -> list[str]:
        return list(self._variables)

    def open_stored(self, path: str) -> StoredArray:
        node, fields = self._variables[path]
        shape, metadata = node.shape or (), Metadata(format="NetCDF3")
        name, chunks = self.get_name(path), (1,) * len(shape)
        array = RawArray(name=name, shape=shape, chunks=chunks, metadata=metadata, url=self.url, **fields)
        return verify_reads(array, self._version)


@contextmanager
def open_container(url: str) -> Iterator[Container]:
    with translate_errors(url), open_file(url) as file:
        signature = file.read(4)
        if signature == b"CDF\x05":
            raise ValueError("the CDF-5 variant of NetCDF3 is not supported. Convert it with nccopy -k netCDF-4.")
    if signature.startswith(b"CDF"):
        yield Netcdf3Container(url)
    else:
        with hdf5.open_container(url) as container:
            yield container


@contextmanager
def _open_header(url: str) -> Iterator[Any]:
    """Map a local file, or a sparse file with the size and header of a remote one. SciPy maps only local files."""
    from xarray.backends import ScipyDataStore

    with ExitStack() as stack:
        path = url
        if not is_local(url):
            path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/header.nc"
            with open_file(url) as remote, Path(path).open("wb") as local:
                local.write(remote.read(_HEADER_BYTES))
                local.truncate(remote.seek(0, 2))
        store = ScipyDataStore(path, mmap=True)
        try:
            yield store
        finally:
            # The traceback of an error can still refer to mapped values.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                store.close()


def _locate_values(values: np.ndarray) -> dict[str, Any]:
    """Return the position in the file of a view of its memory map. Records interleave the variables that have them."""
    mapped = values
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    record_bytes = None if values.flags.c_contiguous else values.strides[0]
    return {"offset": values.ctypes.data - mapped.ctypes.data, "record_bytes": record_bytes}
