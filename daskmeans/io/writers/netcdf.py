"""Define NetCDF4 dimensions and variables in an HDF5 file."""

from pathlib import Path

import h5py
import numpy as np

from daskmeans.io.writers.blocks import convert_block, is_text
from daskmeans.io.writers.layout import Layout

# NetCDF has no Boolean or half-precision type.
WIDER_DTYPES = {np.dtype(bool): np.dtype(np.int8), np.dtype(np.float16): np.dtype(np.float32)}


def create_variables(path: Path, layout: Layout) -> None:
    """Write the coordinates of `layout`, and create its results without values."""
    import h5netcdf

    with h5netcdf.File(path, "r+", phony_dims="access") as file:
        group = file[layout.group] if layout.group else file
        for name, (dimensions, values, attributes) in layout.variables.items():
            for dimension, size in zip(dimensions, values.shape, strict=True):
                if dimension not in group.dimensions:
                    group.dimensions[dimension] = size
                elif (existing := group.dimensions[dimension].size) != size:
                    raise ValueError(
                        f"Dimension {dimension!r} has size {existing} in the file, but {size} in {name!r}."
                    )
            variable = group.create_variable(
                name,
                dimensions,
                h5py.string_dtype() if is_text(values.dtype) else WIDER_DTYPES.get(values.dtype, values.dtype),
                fillvalue=attributes.get("_FillValue"),
                chunks=True if values.ndim > 1 and values.size else None,
            )
            variable.attrs.update({key: value for key, value in attributes.items() if key != "_FillValue"})
            if name in layout.coordinates:
                variable[...] = convert_block(values)
