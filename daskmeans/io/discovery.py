"""Expansion of a source string into the existing files and stores that it names."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from dask.utils import natural_sort_key

from daskmeans.execution.retries import call_with_retries
from daskmeans.io.formats import FORMATS, SIGNATURE_BYTES, get_format, identify_format
from daskmeans.io.location import Location, get_filesystem, is_http, is_local, make_url, open_file, parse_location
from daskmeans.io.read_errors import translate_errors

# Opening a remote file mostly waits for the network.
_REMOTE_THREAD_COUNT = 32

_ZARR_GROUP_FILES = ("zarr.json", ".zgroup")
# Hadoop, Spark and pyarrow ignore the files and directories with these prefixes: markers, logs and uncommitted output.
_HIDDEN_PREFIXES = ("_", ".")
_PARTITION_DIRECTORIES = re.compile(r"(/[^/=]+=[^/]*)*$")


def find_locations(source: str | os.PathLike[str]) -> list[Location]:
    """Return the files or stores of `source` in natural order, each with its format."""
    location = parse_location(source)
    if is_http(location.url):
        # A server need not answer for directories, and reading reports any HTTP error.
        return [location if location.format else _identify_file(location)]
    with translate_errors(str(location) if location.format is None else location.url):
        filesystem, path = get_filesystem(location.url)
        filesystem.invalidate_cache()
        # A directory of Parquet files can have the suffix of one, and a glob can select arrays of one Zarr group.
        if glob.has_magic(location.name) and filesystem.isdir(path):
            pattern, name = str(location), ""
        elif glob.has_magic(path) and not filesystem.exists(path):
            pattern, name = location.url, location.name
        else:
            return _resolve_location(location)
        locations = _expand_pattern(pattern, name)
    if not locations:
        raise FileNotFoundError(f"No file matches {location}.")
    return locations


def map_files[Item, Result](function: Callable[[Item], Result], items: Sequence[Item], url: str) -> list[Result]:
    """Apply `function` to `items`, which are files beside `url`: concurrently and with retries if that is remote."""
    if is_local(url):
        return list(map(function, items))
    with ThreadPoolExecutor(_REMOTE_THREAD_COUNT) as executor:
        return list(executor.map(partial(call_with_retries, function), items))


def _expand_pattern(pattern: str, name: str) -> list[Location]:
    """Return the locations that match `pattern`, with the array or column `name`."""
    matches = {}
    for url, is_directory in _expand_glob(pattern).items():
        location = parse_location(url)
        location = location if location.format == "zarr" else Location(url, "", get_format(url))
        if not _is_hidden_match(location, pattern):
            matches[location._replace(name=location.name or name)] = is_directory

    def resolve_match(location: Location) -> list[Location]:
        if not matches[location]:
            return [location if location.format else _identify_file(location)]
        is_table_directory = location.format == "parquet" or (location.format is None and not _is_zarr(location.url))
        return [] if is_table_directory and pattern.endswith("**") else _resolve_location(location)

    locations = list(
        dict.fromkeys(item for items in map_files(resolve_match, list(matches), pattern) for item in items)
    )
    _check_unmanaged([location.url for location in locations if location.format == "parquet"])
    return locations


def _is_hidden_match(location: Location, pattern: str) -> bool:
    """Whether a wildcard of `pattern` matched a name that the writers of tables hide."""
    explicit = [part for part in pattern.split("/") if part.startswith(_HIDDEN_PREFIXES)]
    hidden = [
        part
        for part in location.url.split("/")
        if part.startswith(_HIDDEN_PREFIXES) and not any(fnmatchcase(part, each) for each in explicit)
    ]
    return bool(hidden) if location.format in (None, "parquet") else "_temporary" in hidden


def _resolve_location(location: Location) -> list[Location]:
    """Check that `location` exists, expand a table's directory, and identify a format that has no suffix."""
    filesystem, _ = get_filesystem(location.url)
    url, name, format_name = location
    # Without a suffix, the file is the longest prefix that exists.
    while not filesystem.exists(url):
        parent, child = posixpath.split(url)
        if format_name or parent == url or parent.endswith(":"):
            raise FileNotFoundError(url)
        if filesystem.isdir(parent) and (name or not _is_table_directory(parent)):
            raise FileNotFoundError(url)
        url, name = parent, posixpath.join(child, name).rstrip("/")
    if format_name not in (None, "parquet"):
        return [location]
    if not filesystem.isdir(url):
        return [location if format_name else _identify_file(Location(url, name, None))]
    if _is_zarr(url):
        while _has_any_file(parent := posixpath.dirname(url), _ZARR_GROUP_FILES) and parent != url:
            url, name = parent, posixpath.join(posixpath.basename(url), name).rstrip("/")
        return [Location(url, name, "zarr")]
    if _has_any_file(url, ["_delta_log"]):
        return [Location(url, name, "delta")]
    return [Location(file, name, "parquet") for file in _list_parquet_files(url)]


def _list_parquet_files(directory: str) -> list[str]:
    """Return the files that pyarrow reads from `directory`, except those that are evidently of another kind."""
    matches = _expand_glob(f"{glob.escape(directory)}/**")
    files = [
        url
        for url, is_directory in matches.items()
        if not is_directory
        and not any(part.startswith(_HIDDEN_PREFIXES) for part in url.removeprefix(directory).split("/"))
    ]
    files = [
        url for url, is_parquet in zip(files, map_files(_is_parquet_part, files, directory), strict=True) if is_parquet
    ]
    if not files:
        raise ValueError("the directory is no Zarr store and holds no Parquet file. Name its files with a glob")
    _check_unmanaged(files)
    return files


def _is_parquet_part(url: str) -> bool:
    if format_name := get_format(url):
        return format_name == "parquet"
    # Hive numbers its files, as in 000001_0. If such a file is not Parquet, opening it fails, and no rows go missing.
    if re.fullmatch(r"(part-)?[\d_-]+", posixpath.basename(url)) and ".zarr/" not in url:
        return True
    with open_file(url) as file:
        return file.read(SIGNATURE_BYTES).startswith(FORMATS["parquet"].signatures)


def _check_unmanaged(urls: Sequence[str]) -> None:
    """Refuse Parquet files of a table whose log decides which of them are current."""
    for directory in dict.fromkeys(_PARTITION_DIRECTORIES.sub("", posixpath.dirname(url)) for url in urls):
        if _has_any_file(directory, ["_delta_log"]):
            raise ValueError(
                f"{directory} is a Delta table, whose files include removed rows. Name that directory alone"
            )
        root, separator, _ = f"{directory}/".rpartition("/data/")
        is_iceberg = bool(separator and _expand_glob(f"{glob.escape(root)}/metadata/*.metadata.json*"))
        if is_iceberg or _has_any_file(directory, [".hoodie"]):
            raise ValueError(
                f"{root if is_iceberg else directory} is an {'Iceberg' if is_iceberg else 'Apache Hudi'} table, whose "
                "files include removed rows. Pass a list of its current data files, or a data frame"
            )


def _is_table_directory(url: str) -> bool:
    """Whether a name that follows the directory `url` can be a column."""
    filesystem, path = get_filesystem(url)
    names = [posixpath.basename(entry.rstrip("/")) for entry in filesystem.ls(path, detail=False)]
    visible = [name for name in names if not name.startswith(_HIDDEN_PREFIXES)]
    is_part = (get_format(name) == "parquet" or re.fullmatch(r"[^=]+=.*|\d+_\d+", name) for name in visible)
    return "_delta_log" in names or (any(is_part) and set(map(get_format, visible)) <= {"parquet", None})


def _is_zarr(directory: str) -> bool:
    return _has_any_file(directory, (*_ZARR_GROUP_FILES, ".zarray"))


def _has_any_file(directory: str, names: Sequence[str]) -> bool:
    if directory.endswith((":", ":/")):
        return False
    filesystem, _ = get_filesystem(directory)
    return any(filesystem.exists(f"{directory}/{name}") for name in names)


def _identify_file(location: Location) -> Location:
    with translate_errors(location.url), open_file(location.url) as file:
        return location._replace(format=identify_format(file.read(SIGNATURE_BYTES)))


def _expand_glob(pattern: str) -> dict[str, bool]:
    """Return the URLs that match `pattern` in natural order, each with whether it is a directory."""
    matches: dict[str, Any]
    if is_local(pattern):
        paths = (match.replace(os.sep, "/").rstrip("/") for match in glob.glob(pattern, recursive=True))  # noqa: PTH207
        matches = {path: os.path.isdir(path) for path in paths}  # noqa: PTH112
    else:
        filesystem, path = get_filesystem(pattern)
        entries = filesystem.glob(path, detail=True).items()
        matches = {make_url(pattern, match): details["type"] == "directory" for match, details in entries}
    return {url: matches[url] for url in sorted(sorted(matches), key=natural_sort_key)}
