"""Source strings: a file, store or URL, followed by the name of an array inside it."""

import os
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

from daskmeans.io.extras import import_extra
from daskmeans.io.formats import get_format

# Sizes of the requests for remote files: for scattered metadata, and for many small reads of adjacent data.
_READAHEAD_BYTES, _CACHE_BLOCK_BYTES = 2**18, 2**21


class Location(NamedTuple):
    """A parsed source string.

    Attributes
    ----------
    url
        The absolute local path or the URL of the file or store. It may be a glob.
    name
        The array or column inside it, or ``""``.
    format
        A key of ``formats.FORMATS``, or None if no path component has a known suffix. `url` is then the whole string.
    """

    url: str
    name: str
    format: str | None

    def __str__(self) -> str:
        base, query = split_query(self.url)
        return f"{base}/{self.name}{query}" if self.name else self.url


def parse_location(source: str | os.PathLike[str]) -> Location:
    """Split `source` after the path component that names a file or store, which need not exist."""
    text, query = split_query(os.fspath(source).removeprefix("file://"))
    if not text:
        raise ValueError("The path is empty.")
    text = make_absolute(text) if is_local(text) else text.rstrip("/")
    components = text.split("/")
    location = Location(text + query, "", None)
    for index in range(1 if is_local(text) else 3, len(components)):
        if format_name := get_format(components[index]):
            url, name = "/".join(components[: index + 1]), "/".join(components[index + 1 :])
            location = Location(url + query, name, format_name)
            # Other suffixes also occur on directories, as in table.parquet/part-0.parquet.
            if format_name == "zarr" or (is_local(text) and Path(url).is_file()):
                break
    return location


def make_absolute(path: str, path_module: ModuleType = os.path) -> str:
    """Return the absolute path, with forward slashes, of the file that the operating system opens for `path`."""
    path = path_module.expanduser(path).replace(path_module.sep, "/")
    components = path.split("/")
    if ".." in components:
        # The parent of a symbolic link is the parent of its target.
        end = len(components) - components[::-1].index("..")
        path = path_module.join(path_module.realpath("/".join(components[:end])), *components[end:])
    return path_module.abspath(path).replace(path_module.sep, "/")


def is_local(url: str) -> bool:
    return "://" not in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """Return `url` without its HTTP query, and the query with its question mark or ``""``."""
    base, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return base, mark + query


def get_filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url` and the path within it."""
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3")
    return fsspec.url_to_fs(url)


def make_url(reference_url: str, path: str) -> str:
    """Return the URL of `path` in the file system of `reference_url`, whose host and credentials it keeps."""
    if is_local(reference_url) or not is_local(path):
        return path
    filesystem, reference_path = get_filesystem(reference_url)
    prefix = reference_url.rstrip("/").removesuffix(reference_path.strip("/"))
    return prefix + path.lstrip("/") if prefix.endswith("/") else filesystem.unstrip_protocol(path)


def open_file(url: str, *, has_small_reads: bool = False) -> IO[bytes]:
    if is_local(url):
        return open(url, "rb")  # noqa: PTH123
    filesystem, path = get_filesystem(url)
    if has_small_reads:
        return filesystem.open(path, "rb", block_size=_CACHE_BLOCK_BYTES, cache_type="blockcache")
    return filesystem.open(path, "rb", block_size=_READAHEAD_BYTES, cache_type="readahead")
