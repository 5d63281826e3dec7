"""The stored arrays that results are computed from, which no output may replace."""

import os
import pickle
import posixpath
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from daskmeans.io.arrays.stored import StoredArray
from daskmeans.io.formats import get_format
from daskmeans.io.labeled import attach_coordinates, get_provenance
from daskmeans.io.location import Location, is_local, parse_location
from daskmeans.io.source import Source

_MAX_PATH_LENGTH = 4096  # PATH_MAX of Linux; longer strings are data.
_MAX_LINK_DEPTH = 16  # HDF5's own limit, which also ends a cycle of links.


@dataclass(frozen=True, eq=False)
class Provenance:
    """What labels keep of their fit. Blocks in memory have no graph that shows it.

    `row_names` are the ``obs_names`` of an input that is an AnnData object.
    """

    inputs: tuple[Location, ...]
    cluster_count: int
    row_ndim: int
    row_names: Any = None


def mark_labels[Array](labels: Array, source: Source, cluster_count: int, *inputs: Any) -> Array:
    """Return `labels` with the coordinates and provenance that ``write_array`` needs.

    `inputs` are the objects that the caller passed as ``X`` and ``sample_weight``. Labels of a plain array in memory
    are returned unchanged.
    """
    if not source.is_in_memory:
        locations = find_inputs(source, *inputs)
    elif source.table is None and not all(isinstance(value, np.ndarray | list | None) for value in inputs):
        locations = find_inputs(source)  # An object can wrap a memory map.
    else:  # This is fast enough for a prediction of one row.
        locations = [parse_location(path) for value in inputs if (path := _get_mapped_path(value))]
    row_names = get_row_names(*inputs)
    is_plain = not locations and row_names is None and source.coordinates is None
    provenance = None if is_plain else Provenance(tuple(locations), cluster_count, len(source.row_shape), row_names)
    return attach_coordinates(labels, source.coordinates, provenance)


def get_row_names(*inputs: Any) -> Any:
    """Return the ``obs_names`` of the first AnnData object among `inputs`, or None."""
    return next((value.obs_names for value in inputs if _is_instance(value, "anndata", "AnnData")), None)


def find_inputs(*values: Any) -> list[Location]:
    """Return the locations that `values` read, in order. Each is a source string, a ``Source`` or any input object."""
    with Path(os.devnull).open("wb") as sink:
        collector = _InputCollector(sink)
        for value in values:
            if isinstance(value, str | os.PathLike):
                collector.add_path(os.fspath(value))
            else:
                with suppress(pickle.PicklingError, RecursionError):
                    collector.dump(value)
    return list(collector.locations)


def trace_links(location: Location, depth: int = 0) -> Iterator[Location]:
    """Yield `location` and what it refers to by HDF5's links, virtual datasets and external storage."""
    yield location
    url, name, format_name = location
    if not name or format_name == "zarr" or not is_local(url) or depth > _MAX_LINK_DEPTH:
        return
    import h5py

    targets = []
    with suppress(OSError, KeyError), h5py.File(url, "r") as file:  # Other formats have no links.
        components = name.split("/")
        for count in range(1, len(components) + 1):
            link = file.get("/".join(components[:count]), getlink=True)
            if isinstance(link, h5py.SoftLink | h5py.ExternalLink):
                parent = "" if isinstance(link, h5py.ExternalLink) else "/".join(components[: count - 1])
                targets.append((getattr(link, "filename", "."), posixpath.join(parent, link.path, *components[count:])))
                break
        else:
            if isinstance(dataset := file[name], h5py.Dataset):
                sources = dataset.virtual_sources() if dataset.is_virtual else ()
                targets += [(source.file_name, source.dset_name) for source in sources]
                targets += [(file_name, "") for file_name, *_ in dataset.external or ()]
    for file_name, path in dict.fromkeys(targets):
        # HDF5 searches the directory of the linking file, and then the working directory.
        candidates = [Path(url)] if file_name == "." else [Path(url).parent / file_name, Path(file_name).absolute()]
        for candidate in filter(Path.exists, dict.fromkeys(candidates)):
            yield from trace_links(
                Location(str(candidate), posixpath.normpath(f"/{path}").strip("/"), "hdf5"), depth + 1
            )


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _get_mapped_path(value: Any) -> str | None:
    """Return the file of a memory map, or of a view of one."""
    while isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        value = value.base
    return os.fspath(value.filename) if isinstance(value, np.memmap) and value.filename else None


class _InputCollector(cloudpickle.Pickler):
    """Visits the objects in a Dask graph, closures included, by pickling everything but the data.

    Readers of other libraries hold their files as strings, so every string that looks like a path is an input.
    """

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.locations: dict[Location, None] = {}
        self._strings: set[str] = set()

    def add_path(self, path: str) -> None:
        self.locations[parse_location(path)] = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) or type(value) in self.dispatch_table:
            return super().reducer_override(value)
        try:
            reduced = value.__reduce_ex__(self.proto)
        except Exception:  # Graphs for threads may hold locks and open files, which raise errors of any type.
            return tuple, ()
        return (tuple, ()) if isinstance(reduced, str) else reduced  # A string names a global, which holds no path.

    def persistent_id(self, value: Any) -> int | None:
        """Record `value`. Return None to visit its members too."""
        if isinstance(value, str):
            self._add_string(value)
        elif isinstance(value, StoredArray):
            self._add_string(value.name)
            return None
        elif isinstance(value, np.ndarray):
            self._add_string(_get_mapped_path(value) or "")
        elif _is_instance(value, "zarr", "Array") or _is_instance(value, "zarr", "Group"):
            store = value.store
            while _is_instance(store, "zarr.storage", "WrapperStore"):
                store = store._store  # Zarr has no public attribute for it.
            is_remote = _is_instance(store, "zarr.storage", "FsspecStore")
            self._add_string(f"{store.fs.unstrip_protocol(store.path) if is_remote else store}/{value.path}")
        elif _is_instance(value, "h5py", "HLObject"):
            if value:  # The file is open.
                self.locations[
                    Location(os.path.realpath(value.file.filename), (value.name or "").strip("/"), "hdf5")
                ] = None
        elif _is_instance(value, "xarray.backends", "BackendArray") and hasattr(value, "datastore"):
            group = getattr(value.datastore, "_group", None) or ""  # xarray has no public attribute for it.
            name = posixpath.join(group, value.variable_name).strip("/")
            self.locations |= {file._replace(name=name): None for file in find_inputs(value.datastore)}
        elif _is_instance(value, "dask.dataframe", "DataFrame"):
            self.locations |= dict.fromkeys(find_inputs(dict(value.optimize().dask)))
        else:
            if provenance := _is_instance(value, "dask.array", "Array") and get_provenance(value):
                self.locations |= dict.fromkeys(provenance.inputs)
            return None
        if provenance := get_provenance(value):
            self.locations |= dict.fromkeys(provenance.inputs)
        return 0

    def _add_string(self, text: str) -> None:
        if len(text) > _MAX_PATH_LENGTH or text in self._strings or "\0" in text:
            return
        self._strings.add(text)
        if os.path.isabs(text) or any(map(get_format, text.split("/"))):  # noqa: PTH117
            self.add_path(text)
            if is_local(text) and not os.path.isabs(text):  # noqa: PTH117
                self.locations[Location(text, "", None)] = None  # Arrow and fsspec hold object keys without a protocol.
