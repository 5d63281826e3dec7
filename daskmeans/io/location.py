"""Source strings: a file, store or URL, followed by the name of an array inside it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from daskmeans.io.extras import import_extra
from daskmeans.io.formats import get_format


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
        return f"{self.url}/{self.name}" if self.name else self.url


def parse_location(source: str | os.PathLike[str]) -> Location:
    """Split `source` after the path component that names a file or store, which need not exist."""
    text = os.fspath(source).removeprefix("file://")
    if not text:
        raise ValueError("The path is empty.")
    text = os.path.abspath(Path(text).expanduser()) if is_local(text) else text.rstrip("/")  # noqa: PTH100
    components = text.split("/")
    location = Location(text, "", None)
    for index in range(1 if is_local(text) else 3, len(components)):
        if format_name := get_format(components[index]):
            location = Location("/".join(components[: index + 1]), "/".join(components[index + 1 :]), format_name)
            # Other suffixes also occur on directories, as in table.parquet/part-0.parquet.
            if format_name == "zarr" or (is_local(text) and Path(location.url).is_file()):
                break
    return location


def is_local(url: str) -> bool:
    return "://" not in url


def get_filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url` and the path within it."""
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3")
    return fsspec.url_to_fs(url)
