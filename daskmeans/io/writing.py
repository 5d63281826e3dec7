"""Checking and writing of outputs in every supported format."""

import itertools
import posixpath
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import dask.array as da
import numpy as np

from daskmeans.execution.environment import explain_shutdown_errors
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.destination import ZARR_METADATA_NAMES, Destination, PathLike, contains_path, resolve_path
from daskmeans.io.extras import import_extra
from daskmeans.io.formats import FORMATS
from daskmeans.io.labeled import get_coordinates, get_provenance
from daskmeans.io.location import parse_location
from daskmeans.io.redaction import redact_errors
from daskmeans.io.writers.columns import OMITTED_LABEL, Column, is_text
from daskmeans.io.writers.output import Output


def write_array(array: Any, destination: PathLike, *, overwrite: bool = False) -> None:
    """Write an array to Zarr, HDF5, NetCDF4, AnnData, NPY, Parquet, CSV or GeoTIFF, streaming it if it is lazy.

    The output appears only when it is complete. Dask arrays are computed on the active ``distributed`` client if
    there is one, and otherwise on threads.

    Parameters
    ----------
    array : numpy.ndarray, dask.array.Array, xarray.DataArray, or the result of ``assign`` or ``to_xarray``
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
    write_output(_describe_array(array), destination, overwrite=overwrite, inputs=[array])


def write_table(
    columns: Mapping[str, Any], destination: PathLike, *, overwrite: bool = False, inputs: Sequence[Any] = ()
) -> None:
    """Write arrays with equal lengths as the columns of a table, or the arrays of a file or store."""
    output = Output({name: Column.from_array(values, 1) for name, values in columns.items()})
    write_output(output, destination, overwrite=overwrite, inputs=inputs)


@redact_errors()
@explain_shutdown_errors()
def write_output(
    output: Output,
    destination: PathLike,
    *,
    overwrite: bool = False,
    inputs: Sequence[Any] = (),
    is_partitioned: bool = False,
) -> None:
    """Write all columns of `output` in one computation.

    `inputs` holds the source strings, ``Source`` objects and arrays that must not be replaced, besides those that the
    columns read. If `is_partitioned`, `destination` is a directory of Parquet files by label.
    """
    writer, target = _find_writer(output, destination, overwrite, inputs, is_partitioned)
    target.check_writable()
    output = output.align_chunks()
    writer.check_output(output, target)
    writer.write_output(output, target)


@redact_errors()
def check_destination(
    output: Output,
    destination: PathLike,
    *,
    overwrite: bool = False,
    inputs: Sequence[Any] = (),
    is_partitioned: bool = False,
) -> None:
    """Raise the error that ``write_output`` would meet, using only the shapes, dtypes, names and coordinates."""
    writer, target = _find_writer(output, destination, overwrite, inputs, is_partitioned)
    target.check_writable()
    writer.check_output(output, target)


@redact_errors()
def check_file(path: PathLike, *, overwrite: bool = False, inputs: Sequence[Any] = ()) -> None:
    """Check a path for ``open_atomic``, such as that of a model file, as ``check_destination`` does."""
    target = Destination.from_path(path, overwrite, inputs)
    target.check_writable()
    target.check_replaceable_file()


@redact_errors()
def check_disjoint(destinations: Mapping[str, PathLike]) -> None:
    """Check that no output replaces another or lies inside it. The keys name the outputs in the message."""
    paths = {}
    for key, destination in destinations.items():
        url, name, format_name = parse_location(destination)
        # The name in a table is that of a column, but table.parquet/part.parquet is a path.
        is_column = format_name is not None and not FORMATS[format_name].is_container
        paths[key] = resolve_path(url if is_column else posixpath.join(url, name))
    for (first_key, first), (second_key, second) in itertools.combinations(paths.items(), 2):
        outer, inner = sorted((first, second), key=len)
        if contains_path(outer, inner) or inner == f"{outer}_distance":
            raise ValueError(
                f"{first_key} and {second_key} would both write {destinations[second_key]}. Give them different paths."
            )


def _find_writer(
    output: Output, destination: PathLike, overwrite: bool, inputs: Sequence[Any], is_partitioned: bool
) -> tuple[ModuleType, Destination]:
    inputs = [*inputs, *(array for each in (output, *output.companions) for array in each.arrays)]
    url, name, format_name = parse_location(destination)
    if is_partitioned:
        if format_name not in (None, "parquet"):
            raise ValueError(f"Cannot write {destination}: partition_by_label writes a directory of Parquet files.")
        writer = import_extra("daskmeans.io.writers.partitions", "tables")
        return writer, Destination.from_path(destination, overwrite, inputs)
    if format_name is None or not FORMATS[format_name].can_write(url):
        suffixes = ", ".join(row.suffixes[0] for row in FORMATS.values() if row.writer)
        raise ValueError(f"Cannot write {destination}: its suffix names no output format. Use one of {suffixes}.")
    if name and {"", ".", "..", *ZARR_METADATA_NAMES} & set(name.split("/")):
        raise ValueError(f"Cannot write {destination}: {name!r} is not a valid array name.")
    if output.companions and (name or not FORMATS[format_name].is_container):
        raise ValueError(f"Cannot write {destination}: a Dataset needs a whole .zarr, .nc or .h5 destination.")
    return FORMATS[format_name].load_writer(), Destination(url, name, format_name, overwrite, inputs)


def _describe_array(array: Any) -> Output:
    if isinstance(array, tuple) and any(np.ndim(item) and hasattr(item, "dtype") for item in array):
        return _describe_assignment(array)
    if isinstance(array, getattr(sys.modules.get("xarray"), "DataArray", ())):
        return _describe_data_array(array)
    if isinstance(array, getattr(sys.modules.get("xarray"), "Dataset", ())):
        return _describe_dataset(array)
    coordinates, provenance = get_coordinates(array), get_provenance(array)
    values = _check_values(array.to_dask_array() if hasattr(array, "to_dask_array") else array)
    row_ndim = _get_row_ndim(array)
    if values.dtype.kind != "i":
        return Output({_choose_name(values): Column.from_array(values, row_ndim)}, coordinates)
    output = Output({"label": Column.from_labels(values, row_ndim)}, coordinates, is_labels=True)
    if provenance is None:
        return output
    return replace(output, cluster_count=provenance.cluster_count, row_names=provenance.row_names)


def _describe_data_array(array: Any) -> Output:
    # A variable that xarray may not have read yet is streamed.
    is_stored = {"source", "preferred_chunks"} & array.encoding.keys() and array.dtype.kind in "biuf"
    values = _check_values((array.chunk("auto") if is_stored and array.chunks is None else array).data)
    name = _choose_name(values) if array.name is None else str(array.name)
    column = Column.from_array(values, attributes=dict(array.attrs))
    is_labels = values.dtype.kind == "i" and (array.encoding | array.attrs).get("_FillValue") == OMITTED_LABEL
    return Output({name: column}, Coordinates.from_data_array(array), is_labels=bool(is_labels))


def _describe_dataset(dataset: Any) -> Output:
    if not dataset.data_vars:
        raise ValueError("array is a Dataset without data variables.")
    first, *others = map(_describe_data_array, dataset.values())
    return replace(first, companions=tuple(others))


def _describe_assignment(pair: tuple[Any, ...]) -> Output:
    arrays = [_check_values(item) for item in pair]
    if [array.dtype.kind for array in arrays] != ["i", "f"]:
        raise ValueError(
            "array must be one array, or the labels and distances that assign returns; "
            f"got a tuple of arrays with the dtypes {', '.join(str(array.dtype) for array in arrays)}."
        )
    output = _describe_array(pair[0])
    distances = Column.from_array(arrays[1], _get_row_ndim(pair[0]), item_dimension="neighbor")
    return replace(output, columns=output.columns | {"distance": distances})


def _get_row_ndim(array: Any) -> int | None:
    """Return the number of row axes of the source of `array`, if it is known. A further axis holds the neighbors."""
    if (coordinates := get_coordinates(array)) is not None:
        return len(coordinates.dimensions)
    return getattr(get_provenance(array), "row_ndim", None)


def _choose_name(values: Any) -> str:
    return "label" if values.dtype.kind in "iu" else "value"


def _check_values(array: Any) -> Any:
    """Return `array` as a Dask or NumPy array, and refuse one that no format can hold."""
    if not isinstance(array, da.Array):
        array = np.asanyarray(array)
    is_dense = isinstance(da.utils.meta_from_array(array), np.ndarray)
    if not (is_dense and array.ndim and (array.dtype.kind in "biuf" or is_text(array.dtype))):
        raise ValueError(
            "array must be a dense array of real numbers, text or dates with at least one dimension; "
            f"got shape {array.shape} and dtype {array.dtype}{'' if is_dense else ' in sparse blocks'}."
        )
    return array
