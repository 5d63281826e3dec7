"""Expansion of a source string into the existing files and stores that it names."""

import glob
import os
import posixpath
import re
from typing import Any

from daskmeans.io.formats import SIGNATURE_BYTES, get_format, identify_format
from daskmeans.io.location import Location, get_filesystem, is_local, parse_location
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers.raw import open_file

_ZARR_GROUP_FILES = ("zarr.json", ".zgroup")


def find_locations(source: str | os.PathLike[str]) -> list[Location]:
    """Return the files or stores of `source` in natural order, each with its format."""
    location = parse_location(source)
    with translate_errors(location.url):
        filesystem, path = get_filesystem(location.url)
        filesystem.invalidate_cache()
        # A directory of Parquet files can have the suffix of one, and a glob can select arrays of one Zarr group.
        if glob.has_magic(location.name) and filesystem.isdir(path):
            matches = [parse_location(match) for match in _expand_glob(str(location))]
        elif not location.url.startswith("http") and glob.has_magic(path) and not filesystem.exists(path):
            matches = [location._replace(url=match) for match in _expand_glob(location.url)]
        else:
            matches = None
    if matches is None:
        return _resolve_location(location)
    if not matches:
        raise FileNotFoundError(f"No file matches {location}.")
    return [item for match in matches for item in ([match] if match.format else _resolve_location(match))]


def _resolve_location(location: Location) -> list[Location]:
    """Check that `location` exists, expand a Parquet directory, and identify a format that has no suffix."""
    filesystem, _ = get_filesystem(location.url)
    url, name, format_name = location
    if format_name == "zarr" and url.startswith("http"):
        return [location]  # HTTP servers need not answer for directories.
    with translate_errors(str(location) if format_name is None else url):
        # Without a suffix, the file is the longest prefix that exists.
        while not filesystem.exists(url):
            parent, child = posixpath.split(url)
            if format_name or parent == url or parent.endswith(":") or filesystem.isdir(parent):
                raise FileNotFoundError(url)
            url, name = parent, posixpath.join(child, name).rstrip("/")
        if format_name not in (None, "parquet"):
            return [location]
        if not filesystem.isdir(url):
            return [Location(url, name, format_name or _identify_file(url))]
        if _has_any_file(filesystem, url, (*_ZARR_GROUP_FILES, ".zarray")):
            while _has_any_file(filesystem, parent := posixpath.dirname(url), _ZARR_GROUP_FILES) and parent != url:
                url, name = parent, posixpath.join(posixpath.basename(url), name).rstrip("/")
            return [Location(url, name, "zarr")]
        files = [file for file in _expand_glob(f"{glob.escape(url)}/**") if get_format(file) == "parquet"]
        files = [file for file in files if not re.search(r"/[._]", file.removeprefix(url)) and file != url]
        if not files:
            raise ValueError("the directory is no Zarr store and holds no Parquet file. Name its files with a glob")
    return [Location(file, name, "parquet") for file in files]


def _has_any_file(filesystem: Any, directory: str, names: tuple[str, ...]) -> bool:
    return not directory.endswith(":") and any(filesystem.exists(f"{directory}/{name}") for name in names)


def _identify_file(url: str) -> str:
    with open_file(url) as file:
        return identify_format(file.read(SIGNATURE_BYTES))


def _expand_glob(pattern: str) -> list[str]:
    if is_local(pattern):
        matches = [match.rstrip("/") for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    else:
        filesystem, path = get_filesystem(pattern)
        matches = [filesystem.unstrip_protocol(match) for match in filesystem.glob(path)]
    return sorted(matches, key=_get_natural_key)


def _get_natural_key(path: str) -> tuple[list[Any], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))], path
