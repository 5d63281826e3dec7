"""Opening of source strings: each file goes to the reader of its format."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from daskmeans.execution.retries import call_with_retries
from daskmeans.io.arrays.alignment import Opened
from daskmeans.io.arrays.axes import FeatureAxis
from daskmeans.io.arrays.joining import join_files
from daskmeans.io.arrays.stored import Columns, StoredArray
from daskmeans.io.discovery import find_locations, map_files
from daskmeans.io.features import FeatureNames
from daskmeans.io.formats import FORMATS
from daskmeans.io.location import Location, parse_location
from daskmeans.io.readers.hierarchy import open_member, open_sibling
from daskmeans.io.tables.opening import open_table_files

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def open_path(
    source: Paths, columns: Columns, exclude: Collection[str], feature_axis: FeatureAxis, feature_names: FeatureNames
) -> Opened:
    locations = _find_all_locations(source)
    if all(FORMATS[str(location.format)].is_table for location in locations):
        return open_table_files(_name_source(source, locations), locations, columns, exclude, feature_names)
    # A group uses these only if all are its variables, and an array ignores them.
    variables = feature_names if columns is None else columns
    return _open_each(source, locations, lambda location: _open_location(location, variables, exclude), feature_axis)


def open_path_sibling(source: Paths, name: str) -> StoredArray:
    """Open the dataset `name` that accompanies the array of `source` in each of its files."""

    def open_one(location: Location) -> StoredArray:
        file_format = FORMATS[str(location.format)]
        if not file_format.is_container:
            raise ValueError(f"{location.url} has no column {name!r}: it holds one unnamed array.")
        with file_format.load_reader()(location.url) as container:
            return open_sibling(container, location.name, name)

    return _open_each(source, _find_all_locations(source), open_one, None)


def _find_all_locations(source: Paths) -> list[Location]:
    paths = [source] if isinstance(source, str | os.PathLike) else source
    return [location for path in paths for location in call_with_retries(find_locations, path)]


def _name_source(source: Paths, locations: list[Location]) -> str:
    if isinstance(source, str | os.PathLike):
        return str(parse_location(source))
    return f"{locations[0]} and {len(locations) - 1:,} more file(s)"


def _open_each(
    source: Paths, locations: list[Location], open_one: Callable[[Location], StoredArray], feature_axis: FeatureAxis
) -> StoredArray:
    parts = map_files(open_one, locations, locations[0].url)
    for location, part in zip(locations, parts, strict=True):
        part.metadata = replace(part.metadata, files=((location.url, part.shape[0] if part.shape else 1),))
    return parts[0] if len(parts) == 1 else join_files(_name_source(source, locations), parts, feature_axis)


def _open_location(location: Location, columns: Columns, exclude: Collection[str]) -> StoredArray:
    file_format = FORMATS[str(location.format)]
    if file_format.is_table:
        raise ValueError(f"{location.url} is a table, but other files of the source are arrays.")
    if not file_format.is_container:
        return file_format.load_reader()(location)
    with file_format.load_reader()(location.url) as container:
        return open_member(container, location.name, columns, exclude)
