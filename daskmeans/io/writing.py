"""Checking and writing of array outputs in every supported format."""

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import dask.array as da
import numpy as np

from daskmeans.io.formats import FORMATS
from daskmeans.io.labeled import get_coordinates
from daskmeans.io.location import parse_location
from daskmeans.io.writers.blocks import is_text
from daskmeans.io.writers.destination import Destination, contains_path, resolve_url
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.stores import METADATA_NAMES

type PathLike = str | os.PathLike[str]

_WRITERS = {"zarr": "zarr", "hdf5": "hdf5", "netcdf": "hdf5", "npy": "npy", "parquet": "parquet", "csv": "csv"}
_READ_ONLY_SUFFIXES = (".zip", ".gz")


def write_array(array: Any, destination: PathLike, *, overwrite: bool = False) -> None:
    """Write an array to Zarr, HDF5, NetCDF4, AnnData, NPY, Parquet or CSV, streaming it if it is lazy.

    The output appears only when it is complete. Dask arrays are computed on the active ``distributed`` client if
    there is one, and otherwise on threads.

    Parameters
    ----------
    array : numpy.ndarray, dask.array.Array or xarray.DataArray
        The values, with at least one dimension; tables take one or two. Labels of a source with named dimensions
        are written with its coordinates.
    destination : str or path
        A file, store or URL, whose suffix selects the format, followed by an optional array name:
        ``"labels.zarr"``, ``"s3://lake/results.h5/run/labels"``, ``"cells.h5ad/obs/kmeans"``. A named array is added
        to an existing Zarr group or HDF5 file.
    overwrite : bool, default False
        Whether to replace an earlier output. The array's own input and other arrays are never replaced.

    Examples
    --------
    >>> import tempfile, numpy as np, zarr
    >>> path = f"{tempfile.mkdtemp()}/labels.zarr"
    >>> write_array(np.array([2, 0, 1]), path)
    >>> zarr.open_array(path)[:]
    array([2, 0, 1])
    """
    write_output(_describe_array(array), destination, overwrite=overwrite)


def write_output(output: Output, destination: PathLike, *, overwrite: bool = False) -> None:
    """Write all columns of `output` in one computation. See ``write_array`` for the parameters."""
    writer, target = _check_output(output, destination, overwrite, list(output.columns.values()))
    writer.write_output(output.align_chunks(), target)


def check_destination(
    output: Output, destination: PathLike, *, overwrite: bool = False, inputs: Sequence[Any] = ()
) -> None:
    """Raise the error that writing `output` would meet, using only its shapes, dtypes, names and coordinates.

    `inputs` holds the source strings, ``Source`` objects and arrays that must not be replaced.
    """
    _check_output(output, destination, overwrite, inputs)


def check_file(path: PathLike, *, overwrite: bool = False, inputs: Sequence[Any] = ()) -> None:
    """Check a path for ``open_atomic``, such as that of a model file, as ``check_destination`` does."""
    target = _make_destination(str(parse_location(path)), "", None, overwrite, inputs)
    target.check_writable()
    target.check_replaceable_file()


def check_disjoint(destinations: Mapping[str, PathLike]) -> None:
    """Check that no output replaces another. The keys name the outputs in the message."""
    locations = {key: parse_location(destination) for key, destination in destinations.items()}
    for (first_key, first), (second_key, second) in itertools.combinations(locations.items(), 2):
        if resolve_url(first.url) == resolve_url(second.url) and (
            first.format not in ("zarr", "hdf5", "netcdf")
            or contains_path(*sorted((first.name, second.name)))
            or second.name == f"{first.name}_distance"
        ):
            raise ValueError(f"{first_key} and {second_key} would both write {first}. Give them different paths.")


def _make_destination(
    url: str, name: str, format_name: str | None, overwrite: bool, inputs: Sequence[Any]
) -> Destination:
    from daskmeans.io.writers.inputs import find_inputs

    return Destination(url, name, format_name, overwrite, cache(lambda: find_inputs(*inputs)))


def _check_output(
    output: Output, destination: PathLike, overwrite: bool, inputs: Sequence[Any]
) -> tuple[ModuleType, Destination]:
    url, name, format_name = parse_location(destination)
    if format_name is None or url.lower().endswith(_READ_ONLY_SUFFIXES):
        suffixes = ", ".join(row.suffixes[0] for row in FORMATS.values())
        raise ValueError(f"Cannot write {destination}: its suffix names no output format. Use one of {suffixes}.")
    if name and {"", ".", "..", *METADATA_NAMES} & set(name.split("/")):
        raise ValueError(f"Cannot write {destination}: {name!r} is not a valid array name.")
    target = _make_destination(url, name, format_name, overwrite, inputs)
    target.check_writable()
    writer = import_module(f"daskmeans.io.writers.{_WRITERS[format_name]}")
    writer.check_output(output, target)
    return writer, target


def _describe_array(array: Any) -> Output:
    name, attributes, coordinates = None, {}, get_coordinates(array)
    if (xarray := sys.modules.get("xarray")) and isinstance(array, xarray.DataArray):
        from daskmeans.io.readers.xarray_objects import open_data_array

        name, attributes = array.name, dict(array.attrs)
        coordinates = open_data_array(array).metadata.coordinates
        array = (array if array.chunks or array.variable._in_memory else array.chunk("auto")).data
    elif hasattr(array, "to_dask_array"):
        array = array.to_dask_array()
    if not isinstance(array, da.Array):
        array = np.asanyarray(array)
    is_dense = isinstance(getattr(array, "_meta", array), np.ndarray)
    if not (is_dense and array.ndim and (array.dtype.kind in "biuf" or is_text(array.dtype))):
        raise ValueError(
            "array must be a dense array of real numbers, text or dates with at least one dimension; "
            f"got shape {array.shape} and dtype {array.dtype}{'' if is_dense else ' in sparse blocks'}."
        )
    default_name = "label" if array.dtype.kind in "iu" else "value"
    return Output({default_name if name is None else str(name): array}, coordinates, attributes=attributes)
