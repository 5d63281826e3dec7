"""AnnData's on-disk encodings of sparse matrices, variable names and ``obs`` columns.

They are read through the HDF5 and Zarr readers, so that tasks decompress in parallel and need not import anndata.
"""

import posixpath
from dataclasses import dataclass

import numpy as np

from daskmeans.io.arrays.stored import Selection, StoredArray, get_fields
from daskmeans.io.readers.container import Container, Node

# For each encoding with numbered members: the attribute or else the array of their names, and their prefix.
_NUMBERED_LAYOUTS = {
    ("dict", "0.2.0"): ("dict:keys", "keys", "item_"),
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column_"),
}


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


def is_anndata(container: Container, path: str) -> bool:
    """Whether the group `path` is AnnData. Before version 0.8, only its tables declare their encoding."""
    encodings = ((path, "anndata"), (posixpath.join(path, "obs"), "dataframe"))
    return any(
        (node := container.get_node(each)) and node.attributes.get("encoding-type") == name for each, name in encodings
    )


def resolve_path(container: Container, path: str) -> str:
    """Return the stored path of `path`, whose components can be names that AnnData 0.14 stores as numbered members."""
    if not path or container.get_node(path):
        return path
    parent, name = posixpath.split(path)
    parent = resolve_path(container, parent)
    if (group := container.get_node(parent)) and (layout := _NUMBERED_LAYOUTS.get(_get_encoding(group))):
        attribute, array_name, prefix = layout
        names = group.attributes.get(attribute)
        names = _read_column(container, posixpath.join(parent, array_name)) if names is None else list(names)
        if name in names:
            name = f"{prefix}{names.index(name)}"
        elif name == "_index" and "df:index" in group.attributes:
            name = f"{prefix}{group.attributes['df:index']}"
    return posixpath.join(parent, name)


def _get_encoding(node: Node) -> tuple[str, str]:
    return str(node.attributes.get("encoding-type")), str(node.attributes.get("encoding-version"))


def open_sparse_matrix(container: Container, path: str, node: Node) -> StoredArray:
    from daskmeans.io.arrays.sparse import open_compressed_matrix

    data, indices, indptr = (_open_child(container, path, name) for name in ("data", "indices", "indptr"))
    shape, is_row_major = tuple(map(int, node.attributes["shape"])), node.attributes["encoding-type"] == "csr_matrix"
    return open_compressed_matrix(container.get_name(path), shape, data, indices, indptr, is_row_major)


def open_encoded_column(container: Container, path: str, node: Node) -> StoredArray | None:
    """Open `path` if it is a categorical or nullable column."""
    encoding = str(node.attributes.get("encoding-type"))
    parent, name = posixpath.split(path)
    # Before version 0.8, a categorical column is its codes.
    is_codes = node.shape is not None and "categories" in node.attributes
    if encoding == "categorical" or (is_codes and container.get_node(posixpath.join(parent, "__categories", name))):
        codes = container.open_stored(path) if is_codes else _open_child(container, path, "codes")
        categories_path = (
            posixpath.join(parent, "__categories", name) if is_codes else posixpath.join(path, "categories")
        )
        categories = np.array([*_read_column(container, categories_path), None], object)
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
    if table is None or not table.attributes.keys() & {"_index", "df:index"}:
        return None
    index_path = resolve_path(container, posixpath.join(group, "var", table.attributes.get("_index", "_index")))
    return tuple(map(str, _read_column(container, index_path)))


def _read_column(container: Container, path: str) -> list[object]:
    node = container.get_node(path)
    column = node and open_encoded_column(container, path, node)
    return (column or _open_child(container, *posixpath.split(path))).read_all().tolist()


def _open_child(container: Container, path: str, name: str) -> StoredArray:
    node = container.get_node(posixpath.join(path, name))
    if node is None or node.shape is None:
        raise ValueError(f"{container.get_name(path)} is corrupt: it has no array {name!r}.")
    return container.open_stored(posixpath.join(path, name))
