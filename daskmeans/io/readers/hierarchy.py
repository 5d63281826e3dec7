"""Selection and decoding of an array within an HDF5 or NetCDF file or Zarr store."""

import posixpath
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from daskmeans.io.arrays.combined import stack_arrays
from daskmeans.io.arrays.conventions import decode_array, get_units
from daskmeans.io.arrays.stored import Columns, StoredArray, broadcast_array
from daskmeans.io.coordinates import Coordinates, get_referenced_names
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers import anndata
from daskmeans.io.readers.container import Container, Node, is_sparse_matrix

_LISTING_LIMIT = 30


def open_member(container: Container, path: str, columns: Columns, exclude: Collection[str]) -> StoredArray:
    """Open the array `path`. For a group, open its variables `columns` as features, or its only candidate."""
    path = anndata.resolve_path(container, path)
    node = container.get_node(path)
    if node is None and not path:
        raise ValueError(f"{container.url} holds no Zarr array or group.")
    if node is None:
        raise ValueError(f"{container.url} has no array {path!r}. {_list_arrays(dict(container.walk_arrays('')))}")
    if node.shape is None and not is_sparse_matrix(node):
        paths = {
            str(column): anndata.resolve_path(container, posixpath.join(path, str(column))) for column in columns or ()
        }
        if paths and all((item := container.get_node(each)) and item.shape for each in paths.values()):
            variables = {column: open_member(container, each, None, ()) for column, each in paths.items()}
            return stack_arrays(container.get_name(path), variables)
        path, node = _find_only_array(container, path, node, exclude)
    if is_sparse_matrix(node):
        array = anndata.open_sparse_matrix(container, path, node)
    else:
        has_default = node.default_fill_value is not None and "_FillValue" not in node.attributes
        array = decode_array(container.open_stored(path), node.attributes, [node.default_fill_value] * has_default)
        if "MATLAB_class" in node.attributes:  # MATLAB stores its arrays in column-major order.
            array = broadcast_array(array, tuple(reversed(range(len(array.shape)))), array.shape[::-1])
        node = node._replace(dimensions=node.dimensions or _read_ome_axes(container, path, len(array.shape)))
    array.metadata = replace(
        array.metadata,
        coordinates=_read_coordinates(container, path, node),
        units=get_units(node.attributes),
        feature_names=anndata.read_variable_names(container, path),
    )
    return array


def open_sibling(container: Container, path: str, name: str) -> StoredArray:
    """Open `name` from the group that holds the array `path`, a group above it, or AnnData's ``obs``."""
    path = anndata.resolve_path(container, path)
    groups = [path] if (node := container.get_node(path)) and node.shape is None else []
    for group in groups + _list_ancestors(path):
        for candidate in (posixpath.join(group, name), posixpath.join(group, "obs", name)):
            resolved = anndata.resolve_path(container, candidate)
            if node := container.get_node(resolved):
                if column := anndata.open_encoded_column(container, resolved, node):
                    return column
                if node.shape is not None:
                    return open_member(container, resolved, None, ())
    raise ValueError(f"{container.url} has no array {name!r}. {_list_arrays(dict(container.walk_arrays('')))}")


def _list_ancestors(path: str) -> list[str]:
    """Return the groups above `path`, nearest first."""
    parent = posixpath.dirname(path)
    return [parent, *_list_ancestors(parent)] if path else []


def _find_only_array(container: Container, path: str, group: Node, exclude: Collection[str]) -> tuple[str, Node]:
    # AnnData's main matrix, or the full resolution of an OME-Zarr image
    names = ["X"] if anndata.is_anndata(container, path) else list(_get_ome_levels(group))[:1]
    if names and (node := container.get_node(main_path := posixpath.join(path, names[0]))):
        return main_path, node
    arrays = dict(container.walk_arrays(path))
    auxiliary_names = set(exclude)
    for node in arrays.values():
        for key in ("coordinates", "bounds", "grid_mapping"):
            auxiliary_names.update(get_referenced_names(node.attributes.get(key)))
    candidates = {
        name: node
        for name, node in arrays.items()
        if node.is_numeric
        and node.shape
        and auxiliary_names.isdisjoint((name, posixpath.basename(name)))
        and node.attributes.get("MATLAB_class") != "char"
        and not name.startswith("#refs#")
    }
    candidates = {name: node for name, node in candidates.items() if len(node.shape or ()) > 1} or candidates
    if len(candidates) == 1:
        return candidates.popitem()
    if not candidates:
        raise ValueError(f"{container.get_name(path)} holds no numeric array. {_list_arrays(arrays)}")
    raise ValueError(
        f"{container.get_name(path)} holds several arrays; append the name of one, as in "
        f"{container.get_name(next(iter(candidates)))}, or list those that are features in columns (--columns). "
        f"{_list_arrays(candidates)}"
    )


def _get_ome_levels(group: Node) -> dict[str, list[Any]]:
    """Return the axes of each resolution level of an OME-Zarr image by its path, starting with the finest."""
    attributes = group.attributes.get("ome", group.attributes)
    images = attributes.get("multiscales") if isinstance(attributes, dict) else None
    if not isinstance(images, list):
        return {}
    return {level["path"]: image.get("axes", []) for image in images for level in image.get("datasets", ())}


def _read_ome_axes(container: Container, path: str, ndim: int) -> tuple[str, ...] | None:
    parent, name = posixpath.split(path)
    group = container.get_node(parent) if path and ndim > 1 else None
    axes = _get_ome_levels(group).get(name, ()) if group else ()
    return (
        tuple(axis["name"] if isinstance(axis, dict) else axis for axis in axes) if axes and len(axes) == ndim else None
    )


def _list_arrays(arrays: dict[str, Node]) -> str:
    entries = [f"{name} {node.shape}" for name, node in arrays.items()]
    if len(entries) > _LISTING_LIMIT:
        entries[_LISTING_LIMIT:] = [f"{len(entries) - _LISTING_LIMIT} more"]
    return f"Arrays: {', '.join(entries) or 'none'}."


def _read_coordinates(container: Container, path: str, node: Node) -> Coordinates | None:
    if node.dimensions is None:
        return None
    grid_mapping = node.attributes.get("grid_mapping")
    names = [
        *node.dimensions,
        *get_referenced_names(node.attributes.get("coordinates")),
        *get_referenced_names(grid_mapping),
    ]
    variables = {}
    for name in dict.fromkeys(names):
        # CF resolves a name in the variable's group first, then in the groups above it.
        paths = (posixpath.join(group, name) for group in _list_ancestors(path))
        variable_path, variable = next(
            ((each, item) for each in paths if (item := container.get_node(each))), ("", None)
        )
        if variable is None or variable.shape is None:
            continue
        dimensions = variable.dimensions or ()
        if len(dimensions) == len(variable.shape) and set(dimensions[:-1]) <= set(node.dimensions):
            # Zero is the default fill value of Zarr v2, and no coordinate is missing because it is zero.
            attributes = {key: value for key, value in variable.attributes.items() if key != "_FillValue" or value}
            if set(dimensions) <= set(node.dimensions):
                variables[name] = (dimensions, container.open_stored(variable_path).read_all(), attributes)
            elif not variable.is_numeric:
                characters = container.open_stored(variable_path).read_all().astype(str)
                strings = np.char.strip(np.add.reduce(characters.astype(object), -1, keepdims=True).astype(str))
                variables[name] = (dimensions[:-1], strings[..., 0], attributes)
    with translate_errors(f"the coordinates of {container.get_name(path)}"):
        return Coordinates.from_variables(node.dimensions, _decode_variables(variables), grid_mapping)


def _decode_variables(variables: dict[str, Any]) -> dict[str, Any]:
    import xarray as xr

    dataset = xr.Dataset(coords=xr.Coordinates(variables, indexes={}))
    options: dict[str, Any] = {"decode_coords": False, "concat_characters": False, "decode_timedelta": False}
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        try:
            dataset = xr.decode_cf(dataset, **options).load()
        except ValueError, OverflowError:  # Units such as "months since" denote no dates, and stay numbers.
            dataset = xr.decode_cf(dataset, decode_times=False, **options)
    return {str(name): variable for name, variable in dataset.variables.items()}
