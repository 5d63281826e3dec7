"""A fitted model as xarray objects."""

from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.estimators.center_cache import check_fitted
from daskmeans.io.labeled import get_coordinates

if TYPE_CHECKING:
    import xarray as xr


def _name_dimensions(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{axis}" if axis else prefix for axis in range(count)]


def build_center_array(model: Any) -> xr.DataArray:
    """Return a copy of the centers along ``cluster`` and the feature axes."""
    import xarray as xr

    check_fitted(model)
    coordinates, names = model.feature_coordinates_, getattr(model, "feature_names_in_", None)
    values = model.cluster_centers_.reshape(len(model.cluster_centers_), *model.feature_shape_ or (-1,)).copy()
    dimensions = coordinates.dimensions if coordinates else _name_dimensions("feature", values.ndim - 1)
    centers = xr.DataArray(values, coordinates.dataset.coords if coordinates else None, ("cluster", *dimensions))
    if names is not None and dimensions[0] not in centers.coords:
        centers = centers.assign_coords({dimensions[0]: names.astype(str)})
    if coordinates and coordinates.grid_mapping and len(dimensions) > 1:
        centers.encoding["grid_mapping"] = coordinates.grid_mapping
    if model.feature_units_:
        centers.attrs["units"] = model.feature_units_
    return centers


def build_dataset(model: Any) -> xr.Dataset:
    import xarray as xr

    variables = {"center": build_center_array(model), "size": xr.DataArray(model.cluster_sizes_.copy(), dims="cluster")}
    if (labels := getattr(model, "labels_", None)) is not None:
        labels = labels.to_dask_array(lengths=True) if hasattr(labels, "to_dask_array") else labels
        coordinates = get_coordinates(labels)
        values = np.array(labels) if isinstance(labels, np.ndarray) else labels
        if coordinates is None:
            label = xr.DataArray(values, dims=_name_dimensions("row", labels.ndim))
        else:
            label = coordinates.to_data_array(values)
        label.attrs["_FillValue"] = np.int32(-1)  # rioxarray writes it as the raster's nodata value.
        variables = {"label": label} | variables
    return xr.Dataset(variables, {"cluster": np.arange(len(variables["size"]), dtype=np.int32)})
