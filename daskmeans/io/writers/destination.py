"""The path of an output, and the rules for replacing what is already there."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from daskmeans.io.atomic import make_staging_name
from daskmeans.io.location import Location, get_filesystem, is_local


def resolve_url(url: str) -> str:
    """Return one spelling for all paths of a file."""
    return os.path.realpath(Path(url).expanduser()) if is_local(url) else url.rstrip("/")


def contains_path(parent: str, child: str) -> bool:
    return not parent or f"{child}/".startswith(f"{parent}/")


@dataclass(frozen=True)
class Destination:
    """A file or store, and an optional array `name` inside it.

    `find_inputs` returns the arrays that the output is computed from. It is called only if something exists.
    """

    url: str
    name: str
    format: str | None
    overwrite: bool
    find_inputs: Callable[[], Iterable[Location]]

    def __str__(self) -> str:
        return str(Location(self.url, self.name, self.format))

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
        return get_filesystem(resolve_url(self.url))[1]

    def make_url(self, path: str) -> str:
        return path if self.is_local else self.filesystem.unstrip_protocol(path)

    def get_version(self) -> str:
        """Return a token that changes when the file does."""
        self.filesystem.invalidate_cache()
        return self.filesystem.ukey(self.path)

    def check_overwrite(self, name: str = "") -> None:
        """Check that the existing array `name`, by default the whole file or store, may be replaced."""
        url = resolve_url(self.url)
        target = Location(self.url, name, self.format)
        if any(contains_path(name, source.name) and resolve_url(source.url) == url for source in self.find_inputs()):
            raise ValueError(f"Cannot write {target}: it is the input. Choose another path or array name.")
        if not self.overwrite:
            raise FileExistsError(f"{target} exists. Pass overwrite=True, or --overwrite, to replace it.")

    def has_file(self) -> bool:
        """Return whether the file exists, and refuse a directory or device at its path."""
        if not self.filesystem.exists(self.path):
            return False
        if not self.filesystem.isfile(self.path):
            raise FileExistsError(f"Cannot write {self}: {self.url} exists and is not a regular file.")
        return True

    def check_replaceable_file(self) -> None:
        if self.has_file():
            self.check_overwrite()

    def check_writable(self) -> None:
        """Create and delete a file beside the destination, where the output is staged."""
        try:
            if self.is_local:
                if Path(self.path).exists() and not os.access(self.path, os.W_OK):
                    raise PermissionError("it is read-only")
                tempfile.TemporaryFile(dir=next(filter(Path.exists, Path(self.path).parents))).close()
            else:
                probe = posixpath.join(posixpath.dirname(self.path), make_staging_name("probe"))
                self.filesystem.pipe_file(probe, b"")
                self.filesystem.rm_file(probe)
        except Exception as error:  # Object store clients raise their own types for credentials and connections.
            raise OSError(f"Cannot write {self}: {getattr(error, 'strerror', None) or error}.") from error
