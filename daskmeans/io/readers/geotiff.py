"""GeoTIFF and Cloud Optimized GeoTIFF files, read by windows through rasterio."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import Interleaving, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.windows import Window

from daskmeans.io.arrays.chunking import check_decoded_size
from daskmeans.io.arrays.stored import Selection, StoredArray, format_selection, get_selection_shape, mask_values
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.location import Location, get_filesystem, is_local
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers.raw import verify_reads
from daskmeans.io.source import Metadata
from daskmeans.io.versions import FileVersion

_BAND_DIMENSION, _GRID_MAPPING = "band", "spatial_ref"
# Warning filters are global, so threads must change them one at a time.
_warnings_lock = threading.Lock()


@dataclass(kw_only=True, eq=False, repr=False)
class GeoTiffArray(StoredArray):
    """The bands of a raster, with the shape (band, y, x).

    Attributes
    ----------
    nodata
        The stored value that is missing, if any.
    has_mask
        Whether a mask band or an alpha band marks the missing pixels.
    packing
        The scale and the offset of each band, in an array of shape (2, band, 1, 1), or None.
    """

    stored_dtype: np.dtype
    nodata: Any
    has_mask: bool
    packing: np.ndarray | None
    is_pixel_interleaved: bool
    has_transform: bool

    def read(self, selection: Selection) -> np.ndarray:
        bands, window = list(range(selection[0].start + 1, selection[0].stop + 1)), Window.from_slices(*selection[1:])
        shape = get_selection_shape(selection)
        if self.is_pixel_interleaved:  # In the file's own order, GDAL copies whole pixels, which are also our rows.
            values = np.empty((*shape[1:], shape[0]), self.stored_dtype).transpose(2, 0, 1)
        else:
            values = np.empty(shape, self.stored_dtype)
        mask: Any = np.False_
        with _open_dataset(self.name, f"{format_selection(selection)} of {self.name}", self.has_transform) as dataset:
            dataset.read(bands, window=window, out=values)
            if self.has_mask:
                mask = dataset.read_masks(bands, window=window) == 0
        if self.nodata is not None:
            matches = np.isnan(values) if np.isnan(self.nodata) else values == self.nodata
            mask = matches | mask if self.has_mask else matches
        if self.packing is not None:
            scales, offsets = self.packing[:, selection[0]]
            values = values * scales
            values += offsets
        if values.dtype.kind == "f":
            return mask_values(values, mask)
        return np.ma.MaskedArray(values, mask) if mask.any() else values


@contextmanager
def _open_dataset(url: str, subject: str, has_transform: bool = False) -> Iterator[Any]:
    # Listing the directory for auxiliary files would make each read of a glob's files as slow as the glob is long.
    with translate_errors(subject), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), ExitStack() as stack:
        opener, path = (None, url) if is_local(url) else get_filesystem(url)
        try:
            with nullcontext() if has_transform else _ignore_missing_transform():
                dataset = stack.enter_context(rasterio.open(path, driver="GTiff", opener=opener))
            yield dataset
        except RasterioIOError as error:
            # GDAL does not tell a failed request, which a retry may cure, from corrupt data.
            raise (ValueError if is_local(url) else OSError)(str(error.__cause__ or error)) from error


@contextmanager
def _ignore_missing_transform() -> Iterator[None]:
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        yield


def open_geotiff(location: Location) -> StoredArray:
    url = location.url
    if location.name:
        raise ValueError(f"{url} has no array {location.name!r}: select the bands of a GeoTIFF with columns.")
    version = FileVersion.from_url(url)
    with _open_dataset(url, url) as dataset:
        if dataset.subdatasets:
            raise ValueError(f"it has {len(dataset.subdatasets)} pages; expected one raster, with any number of bands")
        stored_dtype = dtype = np.dtype(dataset.dtypes[0])
        packing = None
        if set(dataset.scales) != {1} or set(dataset.offsets) != {0}:
            dtype = np.result_type(dtype, np.float32)
            packing = np.array([dataset.scales, dataset.offsets], dtype)[..., np.newaxis, np.newaxis]
        has_mask = any(MaskFlags.per_dataset in flags for flags in dataset.mask_flag_enums)
        nodata = _convert_nodata(dataset.nodata, stored_dtype)
        is_pixel_interleaved = dataset.interleaving == Interleaving.pixel and dataset.count > 1
        compression = f", {dataset.compression.name}" if dataset.compression else ""
        array = GeoTiffArray(
            name=url,
            shape=(dataset.count, *dataset.shape),
            dtype=dtype,
            chunks=(dataset.count if is_pixel_interleaved else 1, *dataset.block_shapes[0]),
            is_masked=has_mask or nodata is not None,
            metadata=Metadata(
                format=f"GeoTIFF{compression}",
                coordinates=_build_coordinates(dataset),
                feature_dimension=_BAND_DIMENSION,
                units=dataset.units[0] if len(set(dataset.units)) == 1 else None,
            ),
            stored_dtype=stored_dtype,
            nodata=nodata,
            has_mask=has_mask,
            packing=packing,
            has_transform=not dataset.transform.is_identity,
            is_pixel_interleaved=is_pixel_interleaved,
        )
    check_decoded_size(url, np.ravel(array.chunks).tolist(), dtype.itemsize)
    return verify_reads(array, version)


def _convert_nodata(nodata: float | None, dtype: np.dtype) -> Any:
    """Return `nodata` in `dtype`, or None if no value of that dtype equals it."""
    if nodata is None:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        value = np.array(nodata).astype(dtype)[()]
    return value if dtype.kind == "f" or value == nodata else None


def _build_coordinates(dataset: Any) -> Coordinates:
    """Return the coordinates that rioxarray would, with the bands' descriptions in place of their numbers."""
    is_described = all(dataset.descriptions) and len(set(dataset.descriptions)) == dataset.count
    variables: dict[str, Any] = {_BAND_DIMENSION: np.array(dataset.descriptions if is_described else dataset.indexes)}
    transform, crs = dataset.transform, dataset.crs
    if crs or not transform.is_identity:
        attributes = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
        attributes |= dict.fromkeys(("crs_wkt", "spatial_ref"), crs.to_wkt()) if crs else {}
        variables[_GRID_MAPPING] = ((), 0, attributes)
        if transform.b == transform.d == 0:  # The axes of a rotated grid have no coordinates of their own.
            x_centers = transform.c + transform.a * (np.arange(dataset.width) + 0.5)
            y_centers = transform.f + transform.e * (np.arange(dataset.height) + 0.5)
            variables["y"] = ("y", y_centers, _describe_axis(crs, "y", "latitude", "degrees_north"))
            variables["x"] = ("x", x_centers, _describe_axis(crs, "x", "longitude", "degrees_east"))
    return Coordinates.from_variables((_BAND_DIMENSION, "y", "x"), variables, _GRID_MAPPING)


def _describe_axis(crs: Any, axis: str, geographic_name: str, geographic_units: str) -> dict[str, str]:
    attributes = {"axis": axis.upper()}
    if crs and crs.is_geographic:
        return attributes | {"standard_name": geographic_name, "units": geographic_units}
    if crs and crs.is_projected:
        return attributes | {"standard_name": f"projection_{axis}_coordinate", "units": crs.linear_units}
    return attributes
