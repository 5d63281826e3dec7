"""Write HDF5 files, .h5ad and NetCDF4 among them.

HDF5 has no transactions, so a crash during a change can destroy a file. An existing file is therefore copied, and
the changed copy replaces it. Readers keep the old file open meanwhile, so their locks do not matter.
"""

import shutil
import tempfile
from pathlib import Path

import h5py

from daskmeans.io.atomic import stage_file
from daskmeans.io.writers import netcdf
from daskmeans.io.writers.blocks import is_text, store_blocks
from daskmeans.io.writers.destination import Destination
from daskmeans.io.writers.layout import Layout, plan_layout
from daskmeans.io.writers.output import Output


def read_layout(output: Output, destination: Destination) -> Layout:
    if not destination.has_file():
        if destination.url.lower().endswith(".h5ad"):
            raise FileNotFoundError(f"Cannot write {destination}: results are only added to an existing .h5ad file.")
        return plan_layout(None, output, destination)
    with destination.filesystem.open(destination.path, "rb") as file:
        try:
            root = h5py.File(file, "r")
        except OSError as error:
            file.seek(0)
            if destination.name or file.read(3) == b"CDF":
                raise ValueError(f"Cannot write {destination}: the file is not readable HDF5 or NetCDF4.") from error
            destination.check_overwrite()
            return plan_layout(None, output, destination)
        with root:
            return plan_layout(root, output, destination)


def needs_dimensions(output: Output, destination: Destination, layout: Layout) -> bool:
    return bool(layout.dimensions) and (destination.format == "netcdf" or output.coordinates is not None)


def check_output(output: Output, destination: Destination) -> None:
    layout = read_layout(output, destination)
    if layout.keeps_container:
        directory = Path(destination.path).parent if destination.is_local else tempfile.gettempdir()
        required = destination.filesystem.size(destination.path)
        if (free := shutil.disk_usage(directory).free) < required:
            raise OSError(
                f"Cannot write {destination}: adding an array to an HDF5 file takes a temporary copy of its "
                f"{required:,} bytes, but {directory} has {free:,} bytes free. Write to a separate file."
            )


def delete_dataset(group: h5py.Group, name: str) -> None:
    """Delete a dataset together with the references that its dimension scales hold to it."""
    for dimension in group[name].dims:
        for scale in dimension.values():
            dimension.detach_scale(scale)
    del group[name]


def create_datasets(path: Path, layout: Layout) -> None:
    with h5py.File(path, "r+") as file:
        for name, (_, values, attributes) in layout.results.items():
            dataset = file[layout.group or "/"].create_dataset(
                name,
                values.shape,
                h5py.string_dtype() if is_text(values.dtype) else values.dtype,
                chunks=True if values.ndim > 1 and values.size else None,
                track_order=True,  # Permits attributes above 64 KiB, such as long lists of feature names.
            )
            dataset.attrs.update(attributes)


def write_output(output: Output, destination: Destination) -> None:
    layout = read_layout(output, destination)
    with stage_file(destination.url) as staging:
        if layout.keeps_container:
            version = destination.get_version()
            destination.filesystem.get_file(destination.path, str(staging))
        with h5py.File(staging, "a", track_order=True) as file:
            group = file.require_group(layout.group or "/")
            group.attrs.update(layout.group_attributes)
            for name in layout.results.keys() & group.keys():
                delete_dataset(group, name)
        if needs_dimensions(output, destination, layout):
            netcdf.create_variables(staging, layout)
        else:
            create_datasets(staging, layout)
        with h5py.File(staging, "r+") as file:
            group = file[layout.group or "/"]
            store_blocks(output, [group[name] for name in layout.results])
        if layout.keeps_container and destination.get_version() != version:
            raise OSError(f"Cannot write {destination}: another program changed the file during the write.")
