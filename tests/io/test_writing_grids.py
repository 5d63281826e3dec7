"""Labels and centers of gridded sources, read back by GDAL and xarray."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray  # noqa: F401  (It registers the accessor.)
import xarray as xr
from rasterio import Affine

from daskmeans import KMeans, write_array
from daskmeans.io.opening import open_source
from daskmeans.io.results import ResultWriter

pytestmark = pytest.mark.filterwarnings("ignore:.*[Cc]onsolidated metadata")

TRANSFORM = Affine(30, 0, 500_000, 0, -30, 4_100_000)
LABELS = np.random.default_rng(0).integers(-1, 4, (300, 270), np.int32)


def make_raster():
    coordinates = {"band": [1, 2], "y": 4_099_985 - 30.0 * np.arange(300), "x": 500_015 + 30.0 * np.arange(270)}
    raster = xr.DataArray(np.zeros((2, 300, 270), np.uint8), coordinates, tuple(coordinates))
    return raster.rio.write_crs(32633).rio.write_transform(TRANSFORM).rio.write_coordinate_system()


def write_labels(raster, path, labels=LABELS, cluster_count=4, distances=None, **options):
    source = open_source(raster, feature_axis="band")
    writer = ResultWriter(source, cluster_count, labels_path=path, distances=distances is not None, **options)
    writer.write(np.arange(2.0 * cluster_count).reshape(-1, 2), labels, distances)


@pytest.mark.parametrize(("cluster_count", "dtype"), [(255, "uint8"), (256, "uint16"), (2**16, "int32")])
def test_label_geotiff(tmp_path, cluster_count, dtype):
    labels = np.where(LABELS == 3, cluster_count - 1, LABELS)
    for name in "classes.tif", "classes.tif.ovr":
        (tmp_path / name).touch()
    write_labels(
        make_raster(), tmp_path / "classes.tif", da.from_array(labels, (70, 200)), cluster_count, overwrite=True
    )
    with rasterio.open(tmp_path / "classes.tif") as file:
        assert (file.crs.to_epsg(), file.transform, file.dtypes) == (32633, TRANSFORM, (dtype,))
        np.testing.assert_array_equal(file.read(1, masked=True).astype(int).filled(-1), labels)
        assert not 0 <= file.nodata < cluster_count
        if dtype != "int32":
            colors = file.colormap(1)
            assert len({colors[label] for label in range(cluster_count)}) == cluster_count
            assert colors[file.nodata][3] == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "classes.tif"]


def test_labels_keep_the_grid_of_a_geotiff_from_other_software(tmp_path, data_directory):
    source = open_source(path := data_directory / "files/landsat_rgb.tif")
    for name in "classes.tif", "classes.nc":
        ResultWriter(source, 2, labels_path=tmp_path / name).write(
            np.zeros((2, 3)), np.zeros(source.row_shape, np.int32)
        )
        with rasterio.open(path) as original, rasterio.open(tmp_path / name) as file:
            assert (file.crs, file.shape) == (original.crs, original.shape)
            assert file.transform.almost_equals(original.transform)


def test_transform_follows_the_coordinates_of_a_transposed_slice(tmp_path):
    raster = make_raster().isel(y=slice(10, None, 2), x=slice(5, None)).transpose("x", "band", "y")
    write_labels(raster, tmp_path / "classes.tif", LABELS[10::2, 5:].T)
    with rasterio.open(tmp_path / "classes.tif") as file:
        assert file.xy(3, 4) == (raster.x[4], raster.y[3])
        np.testing.assert_array_equal(file.read(1, masked=True).astype(int).filled(-1), LABELS[10::2, 5:])


def test_neighbors_and_distances_are_bands(tmp_path):
    labels = np.stack([LABELS, LABELS[::-1]], axis=-1)
    write_labels(make_raster(), tmp_path / "classes.tif", labels, distances=labels / 3, n_nearest=2)
    with rasterio.open(tmp_path / "classes.tif") as file:
        assert file.descriptions == ("label_0", "label_1", "distance_0", "distance_1")
        np.testing.assert_array_equal(file.read(2, masked=True).filled(-1), LABELS[::-1])
        np.testing.assert_array_equal(file.read(3), LABELS / 3)


def test_geographic_series_and_irregular_grids(tmp_path):
    coordinates = {"time": [0, 1], "lat": np.float32([10.1, 10.2, 10.3]), "lon": [0, 90, 180, 270]}
    array = xr.DataArray(np.arange(24.0).reshape(2, 3, 4), coordinates, tuple(coordinates))
    write_array(array.chunk(time=1), tmp_path / "series.tif")
    with rasterio.open(tmp_path / "series.tif") as file:
        assert (file.crs.to_epsg(), file.xy(2, 1)) == (4326, pytest.approx((90, 10.3)))
        np.testing.assert_array_equal(file.read(), array)
    with pytest.raises(ValueError, match="'lat' has no constant step"):
        write_array(array.assign_coords(lat=[0, 1, 5]), tmp_path / "irregular.tif")
    with pytest.raises(ValueError, match="holds a grid"):
        write_array(np.arange(3), tmp_path / "rows.tif")


@pytest.mark.parametrize("names", [("", ""), ("/label", "/center")], ids=["one-output", "two-arrays"])
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_labels_and_centers_in_one_file(tmp_path, suffix, names):
    path, raster = tmp_path / f"results{suffix}", make_raster()
    for cluster_count in 5, 4:
        options = {"centers_path": f"{path}{names[1]}", "overwrite": True}
        write_labels(raster, f"{path}{names[0]}", da.from_array(LABELS, 200), cluster_count, **options)
    result = xr.load_dataset(path, decode_coords="all")
    np.testing.assert_array_equal(result.label.fillna(-1), LABELS)
    assert result.center.sel(band=2).values.tolist() == [1, 3, 5, 7]
    assert result.center.dims[0].startswith("cluster")
    assert (result.label.rio.crs.to_epsg(), result.label.rio.transform()) == (32633, TRANSFORM)
    with rasterio.open(f'NETCDF:"{path}":label' if suffix == ".nc" else f'ZARR:"{path}":/label') as file:
        assert (file.crs.to_epsg(), file.transform, file.nodata) == (32633, TRANSFORM, -1)
        np.testing.assert_array_equal(file.read(1), LABELS)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_dataset_of_a_model(tmp_path, suffix):
    raster = make_raster().copy(data=np.stack([LABELS, -LABELS])).chunk(y=150)
    dataset = KMeans(5, feature_axis="band", random_state=0).fit(raster).to_xarray()
    write_array(dataset, path := tmp_path / f"results{suffix}")
    xr.testing.assert_equal(xr.load_dataset(path, mask_and_scale=False), dataset)
    write_array(dataset.label, tmp_path / "classes.tif")
    with rasterio.open(tmp_path / "classes.tif") as file:
        assert (file.transform, file.nodata) == (TRANSFORM, -1)
    with pytest.raises(ValueError, match="Dataset needs"):
        write_array(dataset, tmp_path / "results.tif")


def test_dates_of_the_rows_are_a_column_of_a_table(tmp_path):
    dates = pd.date_range("2020-01-01", periods=3)
    source = open_source(xr.DataArray(np.zeros((3, 2)), {"time": dates}, ("time", "band")))
    for name, read in ("labels.csv", pd.read_csv), ("labels.parquet", pd.read_parquet):
        ResultWriter(source, 3, labels_path=tmp_path / name).write(np.zeros((3, 2)), da.arange(3, chunks=2))
        frame = read(tmp_path / name)
        assert (frame["label"].tolist(), pd.to_datetime(frame["time"]).tolist()) == ([0, 1, 2], dates.tolist())


def test_centers_are_maps_with_nan_for_omitted_features(tmp_path):
    source = open_source(make_raster(), feature_axis=("y", "x")).select_features(np.array([1, 271]))
    for name in "centers.nc", "centers.tif":
        ResultWriter(source, 2, centers_path=tmp_path / name).write(np.array([[1.0, 2], [3, 4]]))
    centers = xr.load_dataset(tmp_path / "centers.nc").center
    assert (centers.dims, centers.count(), centers[1, 1, 1]) == (("cluster", "y", "x"), 4, 4)
    with rasterio.open(tmp_path / "centers.tif") as file:
        assert file.transform == TRANSFORM
        np.testing.assert_array_equal(file.read(), centers)
