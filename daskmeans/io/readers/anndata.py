"""AnnData's on-disk encodings of sparse matrices, variable names and ``obs`` columns.

They are read through the HDF5 and Zarr readers, so that tasks decompress in parallel and need not import anndata.
"""

import posixpath
from dataclasses import dataclass

import numpy as np

from daskmeans.io.arrays.stored import Selection, StoredArray, get_fields
from daskmeans.io.readers.container import Container, Node


@dataclass(kw_only=True, eq=False, repr=False)
class CategoricalColumn(StoredArray):
    """`categories` ends with None, which the code -1 of a missing value selects."""

    codes: StoredArray
    categories: np.ndarray

    def read(self, selection: Selection) -> np.ndarray:
        return self.categories[self.codes.read(selection)]


@dataclass(kw_only=True, eq=False, repr=False)
class NullableColumn(StoredArray):
    values: StoredArray
    mask: StoredArray

    def read(self, selection: Selection) -> np.ndarray:
        values, mask = self.values.read(selection), self.mask.read(selection)
        return np.ma.MaskedArray(values, mask) if mask.any() else values


def is_anndata(node: Node | None) -> bool:
    return node is not None and node.attributes.get("encoding-type") == "anndata"


def open_sparse_matrix(container: Container, path: str, node: Node) -> StoredArray:
    from daskmeans.io.arrays.sparse import open_compressed_matrix

    data, indices, indptr = (_open_child(container, path, name) for name in ("data", "indices", "indptr"))
    shape, is_row_major = tuple(map(int, node.attributes["shape"])), node.attributes["encoding-type"] == "csr_matrix"
    return open_compressed_matrix(container.get_name(path), shape, data, indices, indptr, is_row_major)


def open_encoded_column(container: Container, path: str, node: Node) -> StoredArray | None:
    """Open the group `path` if it is a categorical or nullable column."""
    encoding = str(node.attributes.get("encoding-type"))
    if encoding == "categorical":
        codes = _open_child(container, path, "codes")
        categories = np.array([*_read_column(container, posixpath.join(path, "categories")), None], object)
        return CategoricalColumn(**get_fields(codes, dtype=categories.dtype), codes=codes, categories=categories)
    if encoding.startswith("nullable"):
        values, mask = _open_child(container, path, "values"), _open_child(container, path, "mask")
        return NullableColumn(**get_fields(values, is_masked=True), values=values, mask=mask)
    return None


def read_variable_names(container: Container, path: str) -> tuple[str, ...] | None:
    """Return ``var_names`` if `path` is the ``X`` or a layer of an AnnData group."""
    group, name = posixpath.split(path)
    if posixpath.basename(group) == "layers":
        group = posixpath.dirname(group)
    elif name != "X":
        return None
    table = container.get_node(posixpath.join(group, "var"))
    if table is None or "_index" not in table.attributes:
        return None
    return tuple(map(str, _read_column(container, posixpath.join(group, "var", table.attributes["_index"]))))


def _read_column(container: Container, path: str) -> list[object]:
    node = container.get_node(path)
    column = node and open_encoded_column(container, path, node)
    return (column or _open_child(container, *posixpath.split(path))).read_all().tolist()


def _open_child(container: Container, path: str, name: str) -> StoredArray:
    node = container.get_node(posixpath.join(path, name))
    if node is None or node.shape is None:
        raise ValueError(f"{container.get_name(path)} is corrupt: it has no array {name!r}.")
    return container.open_stored(posixpath.join(path, name))
