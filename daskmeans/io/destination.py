"""The path of an output, and the rules for replacing what is already there."""

import json
import os
import posixpath
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsspec.core import strip_protocol

from daskmeans.io.location import Location, get_filesystem, is_http, is_local, parse_location
from daskmeans.io.provenance import find_inputs, trace_links
from daskmeans.io.redaction import redact_urls

type PathLike = str | os.PathLike[str]

# In the order of publication: a node opens once its last metadata object exists.
ZARR_METADATA_NAMES = (".zattrs", ".zarray", ".zgroup", ".zmetadata", "zarr.json")
_MAX_NAME_LENGTH = 50  # Characters of a name that, with a suffix, fit the 255 bytes of a path component.


def resolve_path(url: str) -> str:
    """Return one spelling for all paths of a file, without a protocol."""
    if is_local(url):
        return os.path.realpath(Path(url).expanduser())
    try:
        return strip_protocol(url).rstrip("/")
    except ImportError, ValueError:  # An input can be a Zarr store of a type that fsspec does not know.
        return url


def contains_path(parent: str, child: str) -> bool:
    return f"{child}/".startswith((f"{parent}/", f"{parent}{os.sep}"))


def get_zarr_node_type(filesystem: Any, path: str) -> str | None:
    """Return "array" or "group" if the directory `path` has metadata of either Zarr version."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return json.loads(filesystem.cat_file(f"{path}/zarr.json")).get("node_type")
    return next((kind for kind in ("array", "group") if filesystem.exists(f"{path}/.z{kind}")), None)


@dataclass(frozen=True, eq=False)
class Destination:
    """A file or store, and an optional array `name` inside it.

    `inputs` holds the source strings, ``Source`` objects and arrays that the output is computed from.
    """

    url: str
    name: str = ""
    format: str | None = None
    overwrite: bool = False
    inputs: Sequence[Any] = ()

    @classmethod
    def from_path(cls, path: PathLike, overwrite: bool, inputs: Sequence[Any] = ()) -> Self:
        """Return the destination of one whole file or directory, whatever its suffix."""
        return cls(str(parse_location(path)), overwrite=overwrite, inputs=inputs)

    def __str__(self) -> str:
        return self.describe(self.name)

    def describe(self, name: str = "") -> str:
        """Return the array `name` of the file or store as messages show it."""
        return redact_urls(str(Location(self.url, name, self.format)))

    @property
    def is_local(self) -> bool:
        return is_local(self.url)

    @cached_property
    def filesystem(self) -> Any:
        filesystem, _ = get_filesystem(self.url)
        filesystem.invalidate_cache()
        return filesystem

    @cached_property
    def path(self) -> str:
        """The path of the file or store in `filesystem`, with symbolic links resolved."""
        return get_filesystem(resolve_path(self.url) if self.is_local else self.url)[1]

    @cached_property
    def input_locations(self) -> list[Location]:
        return find_inputs(*self.inputs)

    def make_hidden_path(self, suffix: str = "partial", token: str | None = None) -> str:
        """Return a path beside the destination that no glob for finished outputs matches, by default a unique one."""
        directory, name = posixpath.split(self.path)
        return posixpath.join(directory, f".{name[:_MAX_NAME_LENGTH]}.{token or secrets.token_hex(4)}.{suffix}")

    def check_overwrite(self, name: str = "") -> None:
        """Check that the existing array `name`, by default the whole file or store, may be replaced."""
        targets = {resolve_path(posixpath.join(self.url, name))}
        if "/" in name:  # The group may be an HDF5 link.
            group, _, member = name.rpartition("/")
            links = trace_links(Location(self.url, group, self.format))
            targets |= {resolve_path(posixpath.join(link.url, link.name, member)) for link in links}
        for location in (link for source in self.input_locations for link in trace_links(source)):
            paths = (location.url, resolve_path(posixpath.join(location.url, location.name)))
            if any(contains_path(target, path) for target in targets for path in paths):
                raise ValueError(
                    f"Cannot write {self.describe(name)}: it is the input. Choose another path or array name."
                )
        if not self.overwrite:
            raise FileExistsError(f"{self.describe(name)} exists. Pass overwrite=True, or --overwrite, to replace it.")

    def has_file(self) -> bool:
        """Return whether the file exists, and refuse a directory or device at its path."""
        if not self.filesystem.exists(self.path):
            return False
        if not self.filesystem.isfile(self.path):
            raise FileExistsError(f"Cannot write {self}: {self.describe()} exists and is not a regular file.")
        return True

    def check_replaceable_file(self) -> None:
        if self.has_file():
            self.check_overwrite()

    def check_outside_zarr_array(self) -> None:
        """Refuse a path that Zarr would read as a chunk or as metadata."""
        parents = [str(parent) for parent in Path(self.path).parents if self.is_local or ".zarr" in str(parent)]
        node_types = [get_zarr_node_type(self.filesystem, parent) for parent in parents]
        if "array" in node_types or (any(node_types) and posixpath.basename(self.path) in ZARR_METADATA_NAMES):
            raise ValueError(f"Cannot write {self}: the path belongs to a Zarr store. Choose a path outside it.")

    def check_writable(self) -> None:
        """Create and delete a file beside the destination, where the output is staged."""
        try:
            if self.is_local:
                if Path(self.path).exists() and not os.access(self.path, os.W_OK):
                    raise PermissionError("it is read-only")
                tempfile.TemporaryFile(dir=next(filter(Path.exists, Path(self.path).parents))).close()
            elif not is_http(self.url):  # fsspec cannot delete by HTTP.
                self.filesystem.pipe_file(probe := self.make_hidden_path(), b"")
                self.filesystem.rm_file(probe)
        except Exception as error:  # Object store clients raise their own types for credentials and connections.
            raise OSError(
                f"Cannot write {self}: {getattr(error, 'strerror', None) or str(error) or repr(error)}."
            ) from error
        self.check_outside_zarr_array()
