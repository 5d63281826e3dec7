"""The CRS and affine transform of a grid, from its CF coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rasterio import Affine
from rasterio.crs import CRS

from daskmeans.io.coordinates import Coordinates, get_referenced_names

# Dimension names, CF standard names and values of the attribute "axis", in lower case
_Y_NAMES = {"y", "lat", "latitude", "projection_y_coordinate", "grid_latitude"}
_X_NAMES = {"x", "lon", "longitude", "projection_x_coordinate", "grid_longitude"}
_LONGITUDE_NAMES = {"lon", "longitude", "degrees_east", "degree_east", "degrees_e", "degree_e"}
_CELL_TOLERANCE = 0.01  # The fraction of a cell by which a coordinate, often float32, may deviate from the grid.
_REMEDY = "Use a .nc or .zarr destination."


def find_grid_axes(coordinates: Coordinates, dimensions: Sequence[str]) -> tuple[int, int]:
    """Return the positions of y and x in `dimensions`: by their names and attributes, or else the last two."""
    descriptions = [_describe_dimension(coordinates, name, "axis", "standard_name") for name in dimensions]
    y_axes, x_axes = (
        [axis for axis, each in enumerate(descriptions) if each & names] for names in (_Y_NAMES, _X_NAMES)
    )
    if len(y_axes) == len(x_axes) == 1 and y_axes != x_axes:
        return y_axes[0], x_axes[0]
    return len(dimensions) - 2, len(dimensions) - 1


def get_crs(coordinates: Coordinates, x_dimension: str) -> CRS | None:
    """Return the CRS of the grid mapping. Without one, longitudes and latitudes are taken as WGS 84."""
    attributes = _get_mapping_attributes(coordinates)
    if text := attributes.get("crs_wkt") or attributes.get("spatial_ref"):
        return CRS.from_user_input(text)
    if "grid_mapping_name" in attributes:
        try:
            import pyproj
        except ImportError:
            raise ValueError(f"The grid mapping has no crs_wkt, and pyproj is not installed. {_REMEDY}") from None
        return CRS.from_user_input(pyproj.CRS.from_cf(attributes).to_wkt())
    is_geographic = _describe_dimension(coordinates, x_dimension, "standard_name", "units") & _LONGITUDE_NAMES
    return CRS.from_epsg(4326) if is_geographic else None


def get_transform(coordinates: Coordinates, y_dimension: str, x_dimension: str, crs: CRS | None) -> Affine | None:
    """Return the transform of the grid, or None if it has no coordinates.

    The stored ``GeoTransform`` is exact, but it is used only if it fits the coordinates: slicing leaves it unchanged.
    """
    dataset, text = coordinates.dataset, _get_mapping_attributes(coordinates).get("GeoTransform")
    stored = Affine.from_gdal(*map(float, text.split())) if text else None
    if stored is not None and (stored.b or stored.d):  # The coordinates of a rotated grid are not 1-D.
        return stored
    if y_dimension not in dataset.coords or x_dimension not in dataset.coords:
        if stored is None and any({y_dimension, x_dimension} & set(each.dims) for each in dataset.coords.values()):
            raise ValueError(f"A GeoTIFF needs coordinates along {y_dimension!r} and {x_dimension!r}. {_REMEDY}")
        return stored
    x_origin, x_step = _fit_axis(dataset[x_dimension], stored and (stored.c, stored.a), crs)
    y_origin, y_step = _fit_axis(dataset[y_dimension], stored and (stored.f, stored.e), crs)
    return Affine(x_step, 0, x_origin, 0, y_step, y_origin)


def _describe_dimension(coordinates: Coordinates, name: str, *keys: str) -> set[str]:
    attributes = coordinates.dataset[name].attrs if name in coordinates.dataset.coords else {}
    return {str(text).lower() for text in (name, *map(attributes.get, keys))}


def _get_mapping_attributes(coordinates: Coordinates) -> dict[str, Any]:
    names = get_referenced_names(coordinates.grid_mapping)
    return coordinates.dataset[names[0]].attrs if names else {}


def _fit_axis(coordinate: Any, stored: tuple[float, float] | None, crs: CRS | None) -> tuple[float, float]:
    """Return the outer edge of the first cell, and the step between the cell centers in `coordinate`."""
    if coordinate.dtype.kind in "iuf":
        values = coordinate.to_numpy().astype(np.float64)
        if coordinate.attrs.get("units") == "km" and crs is not None and crs.is_projected:
            values *= 1000 / crs.linear_units_factor[1]
        step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else stored[1] if stored else 0
        rounding = float(np.spacing(np.abs(coordinate.to_numpy()).max())) if coordinate.dtype.kind == "f" else 0
        for origin, size in filter(None, [stored, (values[0] - step / 2, step)]):
            deviations = np.abs(origin + size * (np.arange(len(values)) + 0.5) - values)
            if size and deviations.max() <= _CELL_TOLERANCE * abs(size) + rounding:
                return origin, size
    raise ValueError(f"A GeoTIFF needs a regular grid, but {coordinate.name!r} has no constant step. {_REMEDY}")
