"""Opening of source strings: each file goes to the reader of its format."""

import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from daskmeans.io.location import Location, is_local, parse_location
from daskmeans.io.readers.combined import concatenate_arrays
from daskmeans.io.readers.container import Container
from daskmeans.io.readers.discovery import find_locations
from daskmeans.io.readers.errors import translate_errors
from daskmeans.io.readers.hierarchy import open_member, open_sibling
from daskmeans.io.readers.raw import open_file, open_npy
from daskmeans.io.readers.stored import Columns, Metadata, StoredArray
from daskmeans.io.readers.tables import open_table

# Opening a remote file mostly waits for the network.
_REMOTE_THREAD_COUNT = 32


def open_path(source: str | os.PathLike[str], columns: Columns, exclude: Collection[str]) -> StoredArray:
    return _open_each(source, lambda location: _open_location(location, columns, exclude))


def open_path_sibling(source: str | os.PathLike[str], name: str) -> StoredArray:
    """Open the dataset `name` that accompanies the array of `source` in each of its files."""

    def open_one(location: Location) -> StoredArray:
        if location.format == "npy":
            raise ValueError(f"{location.url} has no column {name!r}: an NPY file holds one unnamed array.")
        with _open_container(location) as container:
            return open_sibling(container, location.name, name)

    return _open_each(source, open_one)


def _open_each(source: str | os.PathLike[str], open_one: Callable[[Location], StoredArray]) -> StoredArray:
    locations = find_locations(source)
    if is_local(locations[0].url):
        parts = list(map(open_one, locations))
    else:
        with ThreadPoolExecutor(_REMOTE_THREAD_COUNT) as executor:
            parts = list(executor.map(open_one, locations))
    for location, part in zip(locations, parts, strict=True):
        part.metadata = replace(part.metadata, files=((location.url, part.shape[0] if part.shape else 1),))
    return parts[0] if len(parts) == 1 else concatenate_arrays(str(parse_location(source)), parts)


def _open_location(location: Location, columns: Columns, exclude: Collection[str]) -> StoredArray:
    url, name, format_name = location
    if format_name in ("zarr", "hdf5", "netcdf"):
        with _open_container(location) as container:
            return open_member(container, name, columns, exclude)
    if format_name == "npy":
        if name:
            raise ValueError(f"{url} has no array {name!r}: an NPY file holds one unnamed array.")
        return open_npy(url)
    if name and columns is not None:
        raise ValueError(f"{location} already names the column {name!r}; got columns={columns!r} too.")
    columns = [name] if name else columns
    if format_name == "parquet":
        from daskmeans.io.readers.parquet import open_parquet

        return open_table(open_parquet(url), Metadata(format="Parquet"), columns, exclude)
    from daskmeans.io.readers.csv import open_csv

    table, notes = open_csv(url)
    return open_table(table, Metadata(format="CSV", notes=notes, opening_passes=1.0), columns, exclude)


@contextmanager
def _open_container(location: Location) -> Iterator[Container]:
    if location.format == "zarr":
        from daskmeans.io.readers.zarr_store import ZarrContainer

        yield ZarrContainer.from_url(location.url)
        return
    from daskmeans.io.readers.hdf5 import Hdf5Container, open_hdf5

    if location.format == "netcdf":
        with translate_errors(location.url), open_file(location.url) as stream:
            if stream.read(3) == b"CDF":
                raise ValueError(
                    "it is a NetCDF3 file. Pass a variable of xarray.open_dataset, or convert it to NetCDF4"
                )
    with open_hdf5(location.url) as file:
        yield Hdf5Container(file, location.url)
