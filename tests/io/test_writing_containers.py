"""Output with coordinates, and output into existing Zarr groups, HDF5, NetCDF and AnnData files."""

import pickle
import shutil

import anndata
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from daskmeans import open_array, write_array
from daskmeans.io.labeled import Coordinates, attach_coordinates, get_coordinates
from daskmeans.io.writers.output import Output
from daskmeans.io.writing import write_output

pytestmark = pytest.mark.filterwarnings("ignore:.*[Cc]onsolidated metadata")

LABELS = np.array([[0, 1, -1], [2, 0, 1]], np.int32)
COORDINATES = Coordinates.from_variables(
    ("time", "x"),
    {
        "time": (("time",), np.array([0, 31]), {"units": "days since 2020-01-01"}),
        "x": (("x",), np.array([0.0, 0.5, 1.0]), {"_FillValue": np.float64("nan")}),
        "station": (("x",), np.array(["a", "bb", "c"]), {}),
        "crs": ((), np.array(0), {"semi_major_axis": np.float64(6378137)}),
    },
    grid_mapping="crs",
)


def open_dataset(path):
    return xr.load_dataset(path, engine="zarr" if str(path).endswith(".zarr") else "netcdf4")


def make_cube():
    return xr.Dataset(
        {"heat": (("time", "x"), np.ones((2, 3)))},
        {"time": pd.to_datetime(["2020-01-01", "2020-02-01"]), "x": [0.0, 0.5, 1.0]},
        {"title": "cube"},
    )


def assert_labeled(labels):
    np.testing.assert_array_equal(labels, np.where(LABELS < 0, np.nan, LABELS))
    assert labels.dims == ("time", "x")
    assert labels.encoding["_FillValue"] == -1
    assert labels.time.dt.month.values.tolist() == [1, 2]
    assert labels.x.values.tolist() == [0, 0.5, 1]
    assert labels.station.values.tolist() == ["a", "bb", "c"]
    assert labels.coords[labels.attrs["grid_mapping"]].attrs["semi_major_axis"] == 6378137


@pytest.mark.parametrize("array", [LABELS, da.from_array(LABELS, chunks=2)], ids=["numpy", "dask"])
def test_only_the_array_itself_carries_coordinates(array):
    assert attach_coordinates(array, None) is array
    labeled = attach_coordinates(array, COORDINATES)
    assert get_coordinates(array) is None
    assert get_coordinates(pickle.loads(pickle.dumps(labeled))).dimensions == ("time", "x")
    assert [get_coordinates(derived) for derived in (labeled.T, labeled[:1], labeled.ravel())] == [None] * 3
    if isinstance(array, da.Array):
        assert get_coordinates(labeled.compute()) is get_coordinates(labeled.persist()) is COORDINATES


@pytest.mark.parametrize("suffix", [".zarr", ".nc", ".h5"])
def test_labels_open_in_xarray(tmp_path, suffix):
    path = tmp_path / f"labels{suffix}"
    labels = attach_coordinates(da.from_array(LABELS, chunks=2), COORDINATES)
    write_output(Output.from_labels(labels, labels / 2), path)
    assert open_dataset(path).distance.attrs["grid_mapping"] == "crs"
    write_array(labels, path, overwrite=True)
    assert list(open_dataset(path)) == ["label"]
    assert_labeled(open_dataset(path).label)


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_data_array(tmp_path, suffix):
    array = make_cube().heat.assign_attrs(units="K").where(LABELS >= 0)
    write_array(array.chunk(x=2), tmp_path / f"heat{suffix}")
    xr.testing.assert_identical(open_dataset(tmp_path / f"heat{suffix}").heat, array)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cube.zarr", {"zarr_format": 2}),
        ("cube.zarr", {"zarr_format": 3}),
        ("cube.nc", {"engine": "netcdf4", "unlimited_dims": ["time"]}),
        ("cube.nc", {"engine": "h5netcdf"}),
    ],
)
def test_add_to_xarray_dataset(tmp_path, name, options):
    path, cube = tmp_path / name, make_cube()
    (cube.to_zarr if name.endswith(".zarr") else cube.to_netcdf)(path, **options)
    write_array(attach_coordinates(LABELS * 0, COORDINATES), path / "cluster")
    write_array(attach_coordinates(LABELS, COORDINATES), path / "cluster", overwrite=True)
    write_array(np.zeros((4, 5)), path / "centers")
    result = open_dataset(path)
    assert_labeled(result.cluster)
    assert result.centers.shape == (4, 5)
    xr.testing.assert_identical(result[["heat"]].reset_coords(drop=True), cube)
    with pytest.raises(ValueError, match="different coordinate 'x'"):
        write_array(cube.heat.assign_coords(x=[7, 8, 9]), path / "shifted")


def test_add_to_netcdf_from_other_software(tmp_path, data_directory):
    path = shutil.copyfile(data_directory / "atlantic_profiles.nc", tmp_path / "profiles.nc")
    original = xr.load_dataset(path)
    write_array(original.theta.isel(depth=0, drop=True).notnull().astype(np.int32), path / "cluster")
    with netCDF4.Dataset(path) as file:
        assert file["cluster"].dimensions == ("lat", "lon")
    xr.testing.assert_identical(xr.load_dataset(path).drop_vars("cluster"), original)


def test_add_to_the_hdf5_input_while_it_is_open(tmp_path, client):
    path = tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file["points"] = np.arange(20).reshape(10, 2)
    with h5py.File(path, "r") as reader:
        labels = open_array(f"{path}/points")[:, 0]
        write_array(labels, path / "results/labels")
        assert reader["points"][9, 1] == 19
    with h5py.File(path) as file:
        assert file["points"][...].ravel().tolist() == list(range(20))
        assert file["results/labels"][...].tolist() == labels.compute().tolist() == list(range(0, 20, 2))


def test_add_to_groups_in_s3(s3_bucket):
    for name in "first", "nested/second":
        write_array(LABELS, f"{s3_bucket}/results.zarr/{name}")
        write_array(LABELS, f"{s3_bucket}/results.h5/{name}")
    for name in "first", "nested/second":
        np.testing.assert_array_equal(zarr.open_group(f"{s3_bucket}/results.zarr", mode="r")[name][...], LABELS)
        np.testing.assert_array_equal(open_array(f"{s3_bucket}/results.h5/{name}"), LABELS)


@pytest.mark.parametrize("zarr_format", [None, 2, 3], ids=["h5ad", "zarr2", "zarr3"])
def test_labels_become_an_obs_column(tmp_path, data_directory, zarr_format):
    path = shutil.copyfile(data_directory / "anndata_sparse.h5ad", tmp_path / "cells.h5ad")
    original = anndata.read_h5ad(path)
    if zarr_format:
        path = tmp_path / "cells.zarr"
        root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
        anndata.io.write_elem(root, "/", original)
        zarr.consolidate_metadata(path)
    labels = da.arange(50, chunks=20, dtype=np.int32)
    write_array(labels * 0, path)
    identifiers = ("name", np.array([f"cell{index}" for index in range(50)]))
    write_output(Output.from_labels(labels, labels / 2, identifiers), path / "obs/kmeans", overwrite=True)
    write_array(np.ones((3, 100)), path / "uns/centers")
    for name, message in ("obs/short", "50 rows"), ("kmeans", "obs/kmeans"):
        with pytest.raises(ValueError, match=message):
            write_array(labels[:3], path / name)

    result = anndata.read_zarr(path) if zarr_format else anndata.read_h5ad(path)
    assert result.obs.pop("kmeans").tolist() == list(range(50))
    assert result.obs.pop("kmeans_distance").iloc[-1] == 24.5
    assert result.obs.pop("kmeans_name").iloc[-1] == "cell49"
    assert result.uns["centers"].shape == (3, 100)
    pd.testing.assert_frame_equal(result.obs, original.obs)
    assert (result.X != original.X).nnz == 0
