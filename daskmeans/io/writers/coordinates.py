"""The coordinates of an output as xarray writes them, and their comparison with those that a group already has."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from daskmeans.io.coordinates import Coordinates

_PACKING_ATTRIBUTES = ("units", "calendar", "dtype", "_FillValue", "missing_value", "scale_factor", "add_offset")


def merge_coordinates(parts: Sequence[Coordinates | None], result_names: Collection[str]) -> Any:
    """Return the coordinates of all `parts` but `result_names` as an ``xarray.Dataset``, or None if there is no part.

    Auxiliary coordinates are data variables, because the results name them in their own attribute.
    """
    if not (datasets := [part.dataset for part in parts if part is not None]):
        return None
    import xarray as xr

    variables = {
        name: xr.Variable(variable.dims, variable.to_numpy().astype(object), variable.attrs)
        if variable.dtype.kind in "UT"  # Zarr version 3 specifies only strings of variable length.
        else variable
        for dataset in datasets
        for name, variable in dataset.variables.items()
        if name not in result_names
    }
    return xr.Dataset(variables).copy()


def matches_stored_coordinate(expected: Any, stored: Any, is_grid_mapping: bool) -> bool:
    """Return whether the ``h5py`` or ``zarr`` array `stored` means the same as the decoded ``xarray.Variable``."""
    import xarray as xr

    if stored.shape != expected.shape:
        return False
    attributes = {key: _convert_attribute(value) for key, value in stored.attrs.items()}
    if is_grid_mapping:  # Its value is arbitrary.
        keys = expected.attrs.keys() & attributes.keys()
        return bool(keys) and all(
            np.array_equal(_convert_attribute(expected.attrs[key]), attributes[key]) for key in keys
        )
    values = np.asarray(stored[...])
    if values.dtype.kind in "OSUT":
        return np.array_equal(_decode_text(values), _decode_text(expected.to_numpy()))
    if isinstance(attributes.get("_FillValue"), str):  # xarray's Base64 text for Zarr version 3
        del attributes["_FillValue"]
    decoded, expected = _decode_variable(xr.Variable(expected.dims, values, attributes)), _decode_variable(expected)
    units = {variable.attrs["units"] for variable in (decoded, expected) if "units" in variable.attrs}
    return len(units) < 2 and decoded.equals(expected)


def _decode_variable(variable: Any) -> Any:
    """Return `variable` with its CF encoding applied, if it has not been yet."""
    import xarray as xr

    attributes = {key: value for key, value in variable.attrs.items() if key in _PACKING_ATTRIBUTES}
    return xr.decode_cf(xr.Dataset({"values": (variable.dims, variable.to_numpy(), attributes)}))["values"].variable


def _convert_attribute(value: Any) -> Any:
    """NetCDF stores text as bytes, and a number as an array of one element."""
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind != "O" else value
    return value.decode() if isinstance(value, bytes) else value


def _decode_text(values: np.ndarray) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values.flat]
