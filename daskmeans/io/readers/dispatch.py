"""Choice of a reader by the type of the input. A library is imported only when its objects or files are read."""

import os
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from daskmeans.io.arrays.alignment import Opened
from daskmeans.io.arrays.axes import FeatureAxis
from daskmeans.io.arrays.dask_graph import open_graph_array
from daskmeans.io.arrays.stored import Columns, open_memory_array
from daskmeans.io.features import FeatureNames
from daskmeans.io.tables.opening import is_frame, open_frame, open_table_column, reselect_features


def open_input(
    data: Any,
    columns: Columns,
    exclude: Collection[str],
    feature_axis: FeatureAxis = None,
    feature_names: FeatureNames = None,
) -> Opened:
    """Open any supported input. `columns`, `exclude` and `feature_names` apply here to tables and to groups."""
    name = type(data).__name__
    if isinstance(columns, str) or isinstance(exclude, str):
        raise TypeError(f"columns and exclude must be lists of names; got columns={columns!r}, exclude={exclude!r}.")
    if isinstance(data, np.ndarray):
        return open_memory_array(data, name)
    if _is_path(data):
        from daskmeans.io.readers.files import open_path

        return open_path(data, columns, exclude, feature_axis, feature_names)
    if _is_instance(data, "dask.array", "Array"):
        stored = data.get_stored() if _is_instance(data, "daskmeans.io.arrays.lazy", "OpenedArray") else None
        if stored is not None and stored.metadata.table is not None:
            return reselect_features(stored, columns, exclude, feature_names)
        return stored or open_graph_array(data, "Dask array")
    if _is_instance(data, "scipy.sparse", "sparray", "spmatrix") or _is_instance(data, "sparse", "SparseArray"):
        from daskmeans.io.arrays.sparse import open_memory_sparse

        return open_memory_sparse(data, name)
    if container := _get_container(data):
        from daskmeans.io.readers.hierarchy import open_member

        return open_member(
            container, (data.name or "").strip("/"), feature_names if columns is None else columns, exclude
        )
    if _is_instance(data, "xarray", "DataArray", "Dataset"):
        from daskmeans.io.readers.xarray_objects import open_data_array, open_dataset

        is_dataset = _is_instance(data, "xarray", "Dataset")
        if is_dataset and columns is None and feature_names is not None and set(feature_names) <= set(data.data_vars):
            columns = feature_names
        return open_dataset(data, columns, exclude, feature_axis) if is_dataset else open_data_array(data)
    if _is_instance(data, "anndata", "AnnData"):
        if data.X is None:
            raise ValueError("The AnnData object has no X. Pass one of its layers or obsm entries.")
        opened = open_input(data.X, None, ())
        opened.metadata.feature_names = tuple(map(str, data.var_names))
        return opened
    if _is_instance(data, "anndata.abc", "CSRDataset", "CSCDataset"):
        return open_input(data.group, None, ())
    if is_frame(data):
        return open_frame(data, columns, exclude, feature_names)
    if isinstance(data, list | tuple | range | int | float | np.generic) or hasattr(data, "__array__"):
        return open_memory_array(data, name)
    raise TypeError(f"Expected an array, a sparse matrix, a DataFrame or a path; got {name}.")


def open_companion(data: Any, table: Any, name: str, is_verbatim: bool) -> Opened:
    """Open the column or dataset `name` that accompanies `data`, whose `table` is None unless it is one."""
    if table is not None:
        return open_table_column(table, name, is_verbatim)
    if _is_path(data):
        from daskmeans.io.readers.files import open_path_sibling

        return open_path_sibling(data, name)
    if container := _get_container(data):
        from daskmeans.io.readers.hierarchy import open_sibling

        return open_sibling(container, data.name.strip("/"), name)
    if _is_instance(data, "anndata", "AnnData") and name in data.obs:
        return open_frame(data.obs[name], None, ())
    if _is_instance(data, "xarray", "DataArray", "Dataset") and (
        name in data.coords or name in getattr(data, "data_vars", ())
    ):
        return open_input(data[name], None, ())
    raise ValueError(f"The {type(data).__name__} has no column {name!r}.")


def _is_instance(data: Any, module_name: str, *class_names: str) -> bool:
    """Test for classes of a module without importing it: no instance exists until it has been imported."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(data, tuple(getattr(module, name, ()) for name in class_names))


def _get_container(data: Any) -> Any:
    if _is_instance(data, "zarr", "Array", "Group"):
        from daskmeans.io.readers.zarr_store import ZarrContainer

        return ZarrContainer.from_object(data)
    if _is_instance(data, "h5py", "Dataset", "Group"):
        from daskmeans.io.readers.hdf5 import Hdf5Container

        if not data:
            raise ValueError("The HDF5 object belongs to a closed file.")
        return Hdf5Container(data.file)
    return None


def _is_path(data: Any) -> bool:
    """Whether `data` is a source string, or a list of them."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)
