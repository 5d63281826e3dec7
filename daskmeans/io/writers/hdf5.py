"""Write HDF5 files, .h5ad and NetCDF4 among them.

HDF5 has no transactions, so a crash during a change can destroy a file. An existing file is therefore copied, and
the changed copy replaces it, all under the destination's lock. Readers keep the old file open meanwhile.
"""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

from daskmeans.io.atomic import make_staging_file, publish_file
from daskmeans.io.destination import Destination, resolve_path
from daskmeans.io.hdf5_history import record_update
from daskmeans.io.location import Location
from daskmeans.io.locking import lock_destination
from daskmeans.io.provenance import trace_links
from daskmeans.io.versions import FileVersion
from daskmeans.io.writers.anndata import Elements, collect_values, plan_elements, set_elements
from daskmeans.io.writers.layout import Layout, NodeKind, Variable, plan_layout
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.streaming import store_blocks

# NetCDF has no Boolean or half-precision type.
_NETCDF_DTYPES = {np.dtype(bool): np.dtype(np.int8), np.dtype(np.float16): np.dtype(np.float32)}
_DIMENSION_PLACEHOLDER = b"This is a netCDF dimension but not a netCDF variable"


@dataclass
class Hdf5Hierarchy:
    file: h5py.File

    def get_kind(self, path: str) -> NodeKind | None:
        node = self.file.get(f"/{path}")
        if isinstance(node, h5py.Group):
            return NodeKind.GROUP
        if isinstance(node, h5py.Dataset):
            is_dimension = node.is_scale and _DIMENSION_PLACEHOLDER in np.bytes_(node.attrs.get("NAME", b""))
            return NodeKind.DIMENSION if is_dimension else NodeKind.ARRAY
        parent, name = posixpath.split(f"/{path}")
        has_link = isinstance(group := self.file.get(parent), h5py.Group) and name in list(group)
        return NodeKind.OTHER if has_link else None

    def list_members(self, path: str) -> list[str]:
        return list(self.open_node(path))

    def get_attributes(self, path: str) -> dict[str, Any]:
        return dict(self.open_node(path).attrs)

    def get_dimension_sizes(self, path: str) -> dict[str, dict[str, int]]:
        group = self.open_node(path)
        if not any(getattr(group.get(name), "is_scale", False) for name in group):
            return {}
        import h5netcdf

        # A dimension belongs to the group, and outlives the variables that use it.
        root = h5netcdf.File(self.file, "r", phony_dims="access")
        return {"": {name: dimension.size for name, dimension in (root[path] if path else root).dimensions.items()}}

    def open_node(self, path: str) -> Any:
        return self.file[f"/{path}"]


def check_output(output: Output, destination: Destination) -> None:
    plan = _plan_output(output, destination)
    if isinstance(plan, Elements) or plan.keeps_container:
        directory = Path(destination.path).parent if destination.is_local else tempfile.gettempdir()
        required = destination.filesystem.size(destination.path)
        if (free := shutil.disk_usage(directory).free) < required:
            raise OSError(
                f"Cannot write {destination}: adding an array to an HDF5 file takes a temporary copy of its "
                f"{required:,} bytes, but {directory} has {free:,} bytes free. Write to a separate file."
            )
    with _exclude_hdf5_writers(destination):
        pass


def write_output(output: Output, destination: Destination) -> None:
    with lock_destination(destination), make_staging_file(destination) as staging:
        version = _read_version(destination)
        plan = _plan_output(output, destination)
        if is_update := isinstance(plan, Elements) or plan.keeps_container:
            destination.filesystem.get_file(destination.path, str(staging))
        if isinstance(plan, Elements):
            with collect_values(output, plan) as arrays, h5py.File(staging, "r+") as file:
                set_elements(file[f"/{plan.root}"], plan, arrays)
        else:
            _write_layout(staging, output, plan, destination.format == "netcdf" or plan.coordinates is not None)
        if is_update and version is not None:
            record_update(staging, version, plan.replaced_paths)
        with _exclude_hdf5_writers(destination):
            if _read_version(destination) != version:
                raise OSError(f"Cannot write {destination}: another program changed the file during the write.")
            publish_file(staging, destination)


def _plan_output(output: Output, destination: Destination) -> Elements | Layout:
    with _open_hierarchy(destination) as hierarchy:
        return plan_elements(hierarchy, output, destination) or plan_layout(hierarchy, output, destination)


@contextmanager
def _open_hierarchy(destination: Destination) -> Iterator[Hdf5Hierarchy | None]:
    """Yield the content of the file, or None if there is no HDF5 file whose content could be kept."""
    if not destination.has_file():
        yield None
        return
    for link in trace_links(Location(destination.url, posixpath.dirname(destination.name), destination.format)):
        if resolve_path(link.url) != resolve_path(destination.url):
            raise ValueError(f"Cannot write {destination}: its group is a link to {link}. Write to that file.")
    with destination.filesystem.open(destination.path, "rb") as stream:
        try:
            file = h5py.File(stream, "r")
        except OSError as error:
            stream.seek(0)
            if destination.name or stream.read(3) == b"CDF" or h5py.is_hdf5(destination.path):
                raise ValueError(f"Cannot write {destination}: the file is not readable HDF5 or NetCDF4.") from error
            destination.check_overwrite()
            yield None
            return
        with file:
            yield Hdf5Hierarchy(file)


def _read_version(destination: Destination) -> FileVersion | None:
    destination.filesystem.invalidate_cache()
    return FileVersion.from_url(destination.url) if destination.has_file() else None


@contextmanager
def _exclude_hdf5_writers(destination: Destination) -> Iterator[None]:
    """Refuse a file that a program has open for writing, whose later writes would go to the replaced file.

    The shared lock is the one that HDF5 takes for reading. Programs that have disabled locking are found by their
    open files, if they run on this machine.
    """
    if not (destination.is_local and destination.has_file()):
        yield
        return
    error = OSError(f"Cannot write {destination}: a program has the file open for writing. Close it first.")
    with Path(destination.path).open("rb") as file:
        if os.name == "posix":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise error from None
            except OSError:
                pass  # The file system has no locks.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                modes = [getattr(each, "mode", "r") for each in process.open_files() if each.path == destination.path]
                if set(modes) - {"r"}:
                    raise error
        yield


def _write_layout(path: Path, output: Output, layout: Layout, has_dimensions: bool) -> None:
    with h5py.File(path, "a", track_order=True) as file:
        group = file.require_group(f"/{layout.group}")
        group.attrs.update(layout.group_attributes)
        for name in layout.results.keys() & group.keys():
            _delete_dataset(group, name)
        for name, variable in () if has_dimensions else layout.results.items():
            # Tracking the order permits attributes above 64 KiB, such as long lists of feature names.
            dataset = group.create_dataset(name, variable.column.shape, **_choose_options(variable), track_order=True)
            dataset.attrs.update(variable.attributes)
    if has_dimensions:
        _create_netcdf_variables(path, layout)
    with h5py.File(path, "r+") as file:
        datasets = [file[f"/{layout.group}"][name] for name in layout.results]
        for part, targets in output.split_targets(datasets):
            store_blocks(part, targets)


def _choose_options(variable: Variable) -> dict[str, Any]:
    dtype, shape = variable.column.encoding.stored_dtype, variable.column.shape
    is_tiled = len(variable.column.row_shape) > 1 and all(shape)  # Blocks of one row axis are contiguous.
    return {"dtype": h5py.string_dtype() if dtype.hasobject else dtype, "chunks": True if is_tiled else None}


def _delete_dataset(group: h5py.Group, name: str) -> None:
    """Delete a dataset together with the references that its dimension scales hold to it. A link is only unlinked."""
    if isinstance(group.get(name, getlink=True), h5py.HardLink):
        for dimension in group[name].dims:
            for scale in dimension.values():
                dimension.detach_scale(scale)
    del group[name]


def _create_netcdf_variables(path: Path, layout: Layout) -> None:
    """Write the coordinates of `layout`, and create its results without values."""
    import h5netcdf

    with h5netcdf.File(path, "r+", phony_dims="access") as file:
        group = file[layout.group] if layout.group else file
        for dimension, size in layout.dimension_sizes.items():
            if dimension not in group.dimensions:
                group.dimensions[dimension] = size
        if layout.coordinate_names:
            from xarray.backends import H5NetCDFStore

            layout.coordinates.dump_to_store(H5NetCDFStore(group, mode="a"))
        for name, variable in layout.results.items():
            options, attributes = _choose_options(variable), dict(variable.attributes)
            options["dtype"] = _NETCDF_DTYPES.get(options["dtype"], options["dtype"])
            fill_value = attributes.pop("_FillValue", None)
            group.create_variable(name, variable.dimensions, fillvalue=fill_value, **options).attrs.update(attributes)
