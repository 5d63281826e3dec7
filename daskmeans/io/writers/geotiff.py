"""Write GeoTIFF files. Two row axes are the grid; further row axes, vectors and columns become bands."""

import itertools
import math
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from rasterio.windows import Window

from daskmeans.io.atomic import stage_file
from daskmeans.io.colors import build_cluster_colors
from daskmeans.io.destination import Destination
from daskmeans.io.writers.columns import OMITTED_LABEL, Encoding
from daskmeans.io.writers.georeferencing import find_grid_axes, get_crs, get_transform
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.streaming import iterate_batches

# Deflate is the compression that every TIFF reader has. Higher levels take twice as long for a few percent.
_CREATION_OPTIONS = {
    "tiled": True,
    "compress": "deflate",
    "zlevel": 1,
    "interleave": "band",
    "bigtiff": "if_safer",
    "num_threads": "all_cpus",
}
# GDAL's cache assembles the tiles that several blocks share. This holds a row of them for 250,000 labels of one byte.
_CACHE_BYTES = 64 * 2**20
# GDAL would apply the statistics, overviews and mask of the replaced file to the new one.
_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")


class _Pixels(NamedTuple):
    """`color_count` is the number of labels in the color table, if the file has one."""

    dtype: np.dtype
    nodata: float | None
    color_count: int = 0


def check_output(output: Output, destination: Destination) -> None:
    if len(output.row_shape) < 2:
        raise ValueError(
            f"Cannot write {destination}: a GeoTIFF holds a grid, but the results have shape {output.row_shape}."
        )
    for name, column in output.rename_columns(destination.name, prefix_all=False).items():
        dtype = column.encoding.dtype
        is_inexact = (
            len(output.columns) > 1 and dtype.kind in "iu" and dtype.itemsize > 4 and column is not output.primary
        )
        if dtype.kind not in "biuf" or is_inexact:
            raise ValueError(f"Cannot write {name} to {destination}: a band cannot hold {dtype}. Use .zarr or .nc.")
    _describe_grid(output)
    destination.check_replaceable_file()


def write_output(output: Output, destination: Destination) -> None:
    (y_axis, x_axis), grid = _describe_grid(output)
    pixels, columns = _choose_pixels(output), output.rename_columns(destination.name, prefix_all=False)
    other_axes = [axis for axis in range(len(output.row_shape)) if axis not in (y_axis, x_axis)]
    other_shape = [output.row_shape[axis] for axis in other_axes]
    names = [each for name, column in columns.items() for each in column.encoding.list_scalar_names(name)]
    bands = 1 + np.arange(math.prod(other_shape) * len(names)).reshape(*other_shape, len(names))
    profile = grid | _CREATION_OPTIONS | {"count": bands.size, "dtype": pixels.dtype, "nodata": pixels.nodata}
    convert = partial(_stack_blocks, [each.encoding for each in columns.values()], output.is_labels, pixels.dtype)
    has_earlier_file = destination.has_file()
    with (
        stage_file(destination) as staging,
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_PAM_ENABLED=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(staging, "w", "GTiff", **profile) as file:
            file.descriptions = [
                "_".join([name, *map(str, index)]) for index in np.ndindex(*other_shape) for name in names
            ]
            if pixels.color_count and bands.size == 1:  # TIFF has a color table only for a single band.
                file.write_colormap(1, _build_color_table(pixels))
            for region, (block,) in itertools.chain.from_iterable(iterate_batches(output, convert)):
                values = np.moveaxis(block, (y_axis, x_axis), (-2, -1))
                indexes = bands[tuple(region[axis] for axis in other_axes)].ravel().tolist()
                window = Window.from_slices(region[y_axis], region[x_axis])
                file.write(values.reshape(len(indexes), *values.shape[-2:]), indexes, window=window)
        _check_complete(staging, destination, grid.get("crs"))
    for suffix in _SIDECAR_SUFFIXES if has_earlier_file else ():
        with suppress(FileNotFoundError):
            destination.filesystem.rm_file(destination.path + suffix)


def _describe_grid(output: Output) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the row axes of y and x, and the part of a rasterio profile that describes them."""
    y_axis, x_axis = len(output.row_shape) - 2, len(output.row_shape) - 1
    grid = {}
    if (coordinates := output.coordinates) is not None:
        dimensions = output.dimensions or coordinates.dimensions
        y_axis, x_axis = find_grid_axes(coordinates, dimensions)
        crs = get_crs(coordinates, dimensions[x_axis])
        grid = {"crs": crs, "transform": get_transform(coordinates, dimensions[y_axis], dimensions[x_axis], crs)}
    return (y_axis, x_axis), grid | {"height": output.row_shape[y_axis], "width": output.row_shape[x_axis]}


def _choose_pixels(output: Output) -> _Pixels:
    """Labels take the narrowest type whose largest value, the nodata value, is no label."""
    encoding = output.primary.encoding
    if len(output.columns) > 1:  # All bands have one type.
        return _Pixels(np.dtype(np.float64), np.nan)
    if output.is_labels:
        count = output.cluster_count
        if count is None and not output.is_lazy and output.primary.values.min() >= OMITTED_LABEL:
            count = int(output.primary.values.max()) + 1
        for dtype in np.uint8, np.uint16:
            if count is not None and count <= np.iinfo(dtype).max:
                return _Pixels(np.dtype(dtype), np.iinfo(dtype).max, count)
        return _Pixels(encoding.dtype.newbyteorder("="), OMITTED_LABEL)
    if encoding.dtype.kind == "f":
        return _Pixels(np.promote_types(encoding.dtype, np.float32), np.nan)
    nodata = output.primary.attributes.get("_FillValue", encoding.fill_value)
    return _Pixels(
        np.dtype(np.uint8) if encoding.stored_dtype.kind == "b" else encoding.stored_dtype.newbyteorder("="), nodata
    )


def _stack_blocks(encodings: list[Encoding], is_labels: bool, dtype: np.dtype, blocks: list[Any]) -> list[np.ndarray]:
    """Return the values of all columns along a last axis. The cast to an unsigned type maps -1 to the nodata value."""
    parts: list[np.ndarray] = []
    for encoding, block in zip(encodings, blocks, strict=True):
        values = encoding.encode_block(block)
        missing = OMITTED_LABEL if is_labels and not parts else encoding.fill_value
        if len(blocks) > 1 and missing is not None:
            values = np.where(values == missing, np.nan, values)
        parts.append(values.astype(dtype).reshape(*values.shape[: values.ndim - len(encoding.item_shape)], -1))
    return parts if len(parts) == 1 else [np.concatenate(parts, axis=-1)]


def _build_color_table(pixels: _Pixels) -> dict[Any, tuple[int, ...]]:
    colors = build_cluster_colors(pixels.color_count).tolist()
    return {pixels.nodata: (0, 0, 0, 0)} | {label: (*color, 255) for label, color in enumerate(colors)}


def _check_complete(path: Path, destination: Destination, crs: Any) -> None:
    """GDAL writes its cached tiles when the file closes, and rasterio does not raise if that fails."""
    error = OSError(f"Cannot write {destination}: GDAL did not store every tile. The disk may be full.")
    try:
        with rasterio.open(path) as file:
            if crs and not file.crs:
                raise ValueError(f"Cannot write {destination}: GeoTIFF cannot express the CRS. Use .nc or .zarr.")
            file_size = path.stat().st_size
            for band, ((row, column), _) in itertools.product(file.indexes, file.block_windows(1)):
                offset, size = (
                    file.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", band) for item in ("OFFSET", "SIZE")
                )
                if offset is None or int(offset) + int(size) > file_size:
                    raise error
    except rasterio.errors.RasterioIOError as cause:
        raise error from cause
