"""Dimension names and coordinates. xarray holds them, and is imported only for sources that have them."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# The parts of xarray's encoding that describe values. The others describe the chunks and filters of one file.
_VALUE_ENCODING = ("units", "calendar", "dtype", "scale_factor", "add_offset", "_FillValue", "missing_value")


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The names and coordinates of some axes.

    Attributes
    ----------
    dataset
        Decoded coordinates, without data variables. A dimension need not have a coordinate.
    grid_mapping
        The CF attribute, which names scalar coordinates of `dataset`.
    """

    dimensions: tuple[str, ...]
    dataset: xr.Dataset
    grid_mapping: str | None = None

    @classmethod
    def from_variables(cls, dimensions: Sequence[str], variables: Mapping[Any, Any], grid_mapping: Any = None) -> Self:
        """Build coordinates from anything that ``xarray.Dataset`` accepts as `coords`."""
        import xarray as xr

        dataset = xr.Dataset(coords=variables).copy().load()
        for variable in dataset.variables.values():
            variable.attrs.pop("bounds", None)
            variable.encoding = {key: value for key, value in variable.encoding.items() if key in _VALUE_ENCODING}
        has_mapping = grid_mapping and all(name in dataset for name in get_referenced_names(grid_mapping))
        return cls(tuple(map(str, dimensions)), dataset, grid_mapping if has_mapping else None)

    @classmethod
    def from_data_array(cls, data: xr.DataArray) -> Self:
        # A MultiIndex has no stored form; its levels are coordinates of their own.
        stacked = [name for name in data.dims if name in data.indexes and data.indexes[name].nlevels > 1]
        variables = {
            name: item.variable.to_base_variable() for name, item in data.coords.items() if name not in stacked
        }
        grid_mapping = data.attrs.get("grid_mapping") or data.encoding.get("grid_mapping")
        # Operations of xarray drop the encoding, but keep the coordinate that rioxarray uses by default.
        return cls.from_variables(tuple(map(str, data.dims)), variables, grid_mapping or "spatial_ref")

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        import xarray as xr

        dataset = xr.load_dataset(io.BytesIO(content), engine="h5netcdf")
        dimensions, grid_mapping = json.loads(dataset.attrs["axes"])
        return cls.from_variables(dimensions, dataset.variables, grid_mapping)

    def to_bytes(self) -> bytes:
        """Return the coordinates as a NetCDF file."""
        from xarray.backends import H5NetCDFStore

        dataset = self.dataset.assign_attrs(axes=json.dumps([self.dimensions, self.grid_mapping]))
        # With a distributed client, to_netcdf would ask the scheduler for a lock on the buffer.
        with H5NetCDFStore.open(buffer := io.BytesIO(), mode="w", lock=False) as store:
            dataset.dump_to_store(store)
        return buffer.getvalue()

    def to_data_array(self, values: Any, name: str | None = None) -> xr.DataArray:
        """Return a NumPy or Dask array with these coordinates."""
        import xarray as xr

        data = xr.DataArray(values, self.dataset.coords, self.dimensions)
        data.name = name
        if self.grid_mapping:
            data.encoding["grid_mapping"] = self.grid_mapping
        return data

    def get_values(self, dimension: str) -> np.ndarray | None:
        """Return the coordinate of `dimension`, if it has one."""
        variable = self.dataset.variables.get(dimension)
        return variable.to_numpy() if variable is not None and variable.dims == (dimension,) else None

    def is_time(self, dimension: str) -> bool:
        variable = self.dataset.variables.get(dimension)
        is_declared = variable is not None and (
            variable.dtype.kind == "M"
            or variable.attrs.get("axis") == "T"
            or " since " in str(variable.attrs.get("units", variable.encoding.get("units")))
        )
        return is_declared or dimension.lower() in ("time", "year", "date")

    def select_axes(self, axes: Sequence[int]) -> Self:
        """Return the coordinates of `axes`, in that order, with the scalar ones."""
        dimensions = tuple(self.dimensions[axis] for axis in axes)
        dataset = self.dataset.drop_dims([name for name in self.dataset.dims if name not in dimensions])
        return replace(self, dimensions=dimensions, dataset=dataset)

    def select_indices(self, axis: int, indices: np.ndarray) -> Self:
        """Return the coordinates of the entries `indices` along `axis`."""
        return replace(self, dataset=self.dataset.isel({self.dimensions[axis]: indices}, missing_dims="ignore"))

    def get_mapping_attribute(self, key: str) -> Any:
        """Return an attribute of the grid mapping, such as ``crs_wkt``, or None."""
        names = get_referenced_names(self.grid_mapping)
        return self.dataset.variables[names[0]].attrs.get(key) if names else None


def get_referenced_names(attribute: Any) -> list[str]:
    """Return the variable names in a ``coordinates``, ``bounds`` or ``grid_mapping`` attribute."""
    return attribute.replace(":", " ").split() if isinstance(attribute, str) else []
