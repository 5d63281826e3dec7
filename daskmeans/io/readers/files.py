"""Opening of source strings: each file goes to the reader of its format."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from daskmeans.io.arrays.combined import concatenate_arrays
from daskmeans.io.arrays.stored import Columns, StoredArray
from daskmeans.io.formats import FORMATS
from daskmeans.io.location import Location, is_local, parse_location
from daskmeans.io.readers.discovery import find_locations
from daskmeans.io.readers.hierarchy import open_member, open_sibling

# Opening a remote file mostly waits for the network.
_REMOTE_THREAD_COUNT = 32


def open_path(source: str | os.PathLike[str], columns: Columns, exclude: Collection[str]) -> StoredArray:
    return _open_each(source, lambda location: _open_location(location, columns, exclude))


def open_path_sibling(source: str | os.PathLike[str], name: str) -> StoredArray:
    """Open the dataset `name` that accompanies the array of `source` in each of its files."""

    def open_one(location: Location) -> StoredArray:
        file_format = FORMATS[str(location.format)]
        if not file_format.is_container:
            raise ValueError(f"{location.url} has no column {name!r}: it holds one unnamed array.")
        with file_format.load_reader()(location.url) as container:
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
    file_format = FORMATS[str(location.format)]
    if not file_format.is_container:
        return file_format.load_reader()(location, columns, exclude)
    with file_format.load_reader()(location.url) as container:
        return open_member(container, location.name, columns, exclude)
