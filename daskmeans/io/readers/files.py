"""Opening of source strings: each file goes to the reader of its format."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from daskmeans.execution.retries import call_with_retries
from daskmeans.io.arrays.axes import FeatureAxis
from daskmeans.io.arrays.joining import join_files
from daskmeans.io.arrays.stored import Columns, StoredArray
from daskmeans.io.formats import FORMATS
from daskmeans.io.location import Location, is_local, parse_location
from daskmeans.io.readers.discovery import find_locations
from daskmeans.io.readers.hierarchy import open_member, open_sibling

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Opening a remote file mostly waits for the network.
_REMOTE_THREAD_COUNT = 32


def open_path(source: Paths, columns: Columns, exclude: Collection[str], feature_axis: FeatureAxis) -> StoredArray:
    return _open_each(source, lambda location: _open_location(location, columns, exclude), feature_axis)


def open_path_sibling(source: Paths, name: str) -> StoredArray:
    """Open the dataset `name` that accompanies the array of `source` in each of its files."""

    def open_one(location: Location) -> StoredArray:
        file_format = FORMATS[str(location.format)]
        if not file_format.is_container:
            raise ValueError(f"{location.url} has no column {name!r}: it holds one unnamed array.")
        with file_format.load_reader()(location.url) as container:
            return open_sibling(container, location.name, name)

    return _open_each(source, open_one, None)


def _open_each(source: Paths, open_one: Callable[[Location], StoredArray], feature_axis: FeatureAxis) -> StoredArray:
    locations = call_with_retries(find_locations, source)
    if is_local(locations[0].url):
        parts = list(map(open_one, locations))
    else:
        with ThreadPoolExecutor(_REMOTE_THREAD_COUNT) as executor:
            parts = list(executor.map(partial(call_with_retries, open_one), locations))
    for location, part in zip(locations, parts, strict=True):
        part.metadata = replace(part.metadata, files=((location.url, part.shape[0] if part.shape else 1),))
    if len(parts) == 1:
        return parts[0]
    is_list = isinstance(source, list | tuple)
    name = f"{locations[0]} and {len(parts) - 1:,} more file(s)" if is_list else str(parse_location(source))
    return join_files(name, parts, feature_axis)


def _open_location(location: Location, columns: Columns, exclude: Collection[str]) -> StoredArray:
    file_format = FORMATS[str(location.format)]
    if not file_format.is_container:
        return file_format.load_reader()(location, columns, exclude)
    with file_format.load_reader()(location.url) as container:
        return open_member(container, location.name, columns, exclude)
