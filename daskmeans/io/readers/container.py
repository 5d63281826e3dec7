"""The interface of formats that hold a hierarchy of named arrays."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from daskmeans.io.arrays.stored import StoredArray
from daskmeans.io.location import Location


class Node(NamedTuple):
    """A group (`shape` is None) or an array. `attributes` hold ``_FillValue`` as a number in every format.

    `identity` is equal for all paths of one object. `default_fill_value` marks values that were never written.
    """

    attributes: dict[str, Any]
    shape: tuple[int, ...] | None = None
    is_numeric: bool = False
    dimensions: tuple[str, ...] | None = None
    identity: Hashable = None
    default_fill_value: Any = None


class Container(ABC):
    """An open HDF5 or NetCDF file or Zarr store. Paths are relative to its root, whose path is ``""``."""

    url: str

    @abstractmethod
    def get_node(self, path: str) -> Node | None:
        """Return the node at `path`, or None if there is none."""

    @abstractmethod
    def list_children(self, path: str) -> list[str]:
        """Return the names of the members of a group."""

    @abstractmethod
    def open_stored(self, path: str) -> StoredArray:
        """Return the stored (not decoded) values of an array. The result outlives the container."""

    def get_name(self, path: str) -> str:
        return str(Location(self.url, path, None))

    def walk_arrays(self, path: str, visited: set[Hashable] | None = None) -> Iterator[tuple[str, Node]]:
        """Yield the arrays and sparse matrices below the group `path`, each under the first of its paths."""
        visited = set() if visited is None else visited
        for child in sorted(self.list_children(path)):
            child_path = posixpath.join(path, child)
            if (node := self.get_node(child_path)) is None or node.identity in visited:
                continue
            if node.identity is not None:
                visited.add(node.identity)
            if is_sparse_matrix(node):
                yield child_path, node._replace(shape=tuple(map(int, node.attributes["shape"])), is_numeric=True)
            elif node.shape is None:
                yield from self.walk_arrays(child_path, visited)
            else:
                yield child_path, node


def is_sparse_matrix(node: Node) -> bool:
    """Whether `node` is a sparse matrix in AnnData's encoding."""
    return node.attributes.get("encoding-type") in ("csr_matrix", "csc_matrix")


def describe_absent_chunks(name: str, stored_count: int, count: int, unit: str, fill_value: Any) -> tuple[str, ...]:
    if stored_count >= count:
        return ()
    return (
        f"{count - stored_count} of {count} {unit} of {name} are absent and read as the fill value {fill_value}. "
        "Writers may omit chunks that hold only that value, but a truncated copy looks the same.",
    )
