"""xarray DataArrays and Datasets, in which NaN marks a missing value."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.io.arrays.axes import FeatureAxis
from daskmeans.io.arrays.combined import VARIABLE_DIMENSION, describe_stack, stack_arrays
from daskmeans.io.arrays.conventions import (
    VALID_RANGE_ATTRIBUTES,
    build_decoder,
    decode_array,
    get_default_fill_value,
    get_units,
    unpack_valid_range,
)
from daskmeans.io.arrays.dask_graph import GraphArray, open_graph_array
from daskmeans.io.arrays.stored import (
    Columns,
    Selection,
    StoredArray,
    format_selection,
    open_memory_array,
)
from daskmeans.io.coordinates import Coordinates, get_referenced_names
from daskmeans.io.features import format_names
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.source import Metadata


@dataclass(kw_only=True, eq=False, repr=False)
class BackendArray(StoredArray):
    """A variable that xarray reads from a file on demand."""

    variable: Any

    def read(self, selection: Selection) -> np.ndarray:
        with translate_errors(f"{format_selection(selection)} of {self.name}"):
            return self.variable[selection].to_numpy()


def is_loaded(data: Any) -> bool:
    """Whether a DataArray holds its values in memory. xarray has no public test that does not load them."""
    return data.variable._in_memory


def open_data_array(data: Any) -> StoredArray | GraphArray:
    name = "DataArray" if data.name is None else f"DataArray {data.name!r}"
    metadata = Metadata(format="xarray", coordinates=Coordinates.from_data_array(data), units=get_units(data.attrs))
    attributes = {key: value for key, value in data.attrs.items() if key not in VALID_RANGE_ATTRIBUTES}
    if "dtype" in data.encoding:
        # Arithmetic drops the encoding but keeps the attributes, whose range then no longer describes the values.
        attributes |= _get_valid_range(name, data)
    implicit_missing = [
        value for value in (np.nan, get_default_fill_value(data.dtype)) if value and data.dtype.kind == "f"
    ]
    if data.chunks is not None:
        array = data.data
        if decoder := build_decoder(name, data.dtype, attributes, implicit_missing):
            meta = np.ma.empty((0,) * array.ndim, decoder.dtype)
            array = array.map_blocks(decoder.decode_values, meta=meta, token="decode")
        return open_graph_array(array, name, metadata)
    stored: StoredArray
    if is_loaded(data):
        stored = open_memory_array(data.to_numpy(), name, is_numeric=False)
        stored.chunks = (1,) * data.ndim
    else:
        sizes = [data.encoding.get("preferred_chunks", {}).get(dimension) for dimension in data.dims]
        chunks = tuple(size if isinstance(size, int) else 1 for size in sizes)
        stored = BackendArray(name=name, shape=data.shape, dtype=data.dtype, chunks=chunks, variable=data.variable)
    stored.metadata = metadata
    return decode_array(stored, attributes, implicit_missing)


def _get_valid_range(name: str, data: Any) -> dict[str, Any]:
    if "scale_factor" in data.attrs or "add_offset" in data.attrs:  # xarray has not unpacked the values.
        return {key: data.attrs[key] for key in VALID_RANGE_ATTRIBUTES if key in data.attrs}
    return unpack_valid_range(name, data.encoding | data.attrs, np.dtype(data.encoding["dtype"]))


def open_dataset(dataset: Any, columns: Columns, exclude: Collection[str], feature_axis: FeatureAxis) -> Any:
    """Open the numeric data variables as features, or the only one if the caller names another feature axis."""
    has_feature_axis = feature_axis is not None and VARIABLE_DIMENSION not in np.atleast_1d(feature_axis).tolist()
    mappings = [name for data in dataset.values() for name in get_referenced_names(data.attrs.get("grid_mapping"))]
    dataset = dataset.set_coords([name for name in mappings if name in dataset])
    auxiliary = {*exclude, *(item.attrs.get("bounds") for item in dataset.coords.values())}
    names = [
        name for name, data in dataset.items() if data.ndim and data.dtype.kind in "biuf" and name not in auxiliary
    ]
    if has_feature_axis and len(names) == 1:
        return open_data_array(dataset[names[0]])
    selected = names if columns is None else list(columns)
    if has_feature_axis or not selected or not set(selected) <= set(names):
        raise ValueError(
            f"The numeric variables of the Dataset are {format_names(names) or 'none'}; got columns={columns!r}. "
            "Select variables as features with columns, or pass one variable and its feature_axis."
        )
    variables = {str(name): dataset[name] for name in selected}
    if all(data.chunks is None for data in variables.values()):
        arrays: dict[str, Any] = {name: open_data_array(data) for name, data in variables.items()}
        return stack_arrays("Dataset", arrays)
    if len({data.dims for data in variables.values()}) > 1:
        raise ValueError(
            f"The variables {format_names(list(variables))} differ in dimensions. Select some with columns."
        )
    graphs: list[Any] = [open_data_array(data.chunk()) for data in variables.values()]
    stacked: Any = np.stack([graph.array for graph in graphs], axis=-1)
    return GraphArray(
        "Dataset",
        stacked,
        describe_stack({name: graph.metadata for name, graph in zip(variables, graphs, strict=True)}),
    )
