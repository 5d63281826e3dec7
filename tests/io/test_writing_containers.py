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
from daskmeans.io.hdf5_history import HISTORY_ATTRIBUTE
from daskmeans.io.labeled import Coordinates, attach_coordinates, get_coordinates
from daskmeans.io.opening import open_source
from daskmeans.io.provenance import mark_labels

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
    write_array((labels, labels / 2), path)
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
    result.attrs.pop(HISTORY_ATTRIBUTE, None)
    xr.testing.assert_identical(result[["heat"]].reset_coords(drop=True), cube)
    with pytest.raises(ValueError, match="different coordinate 'x'"):
        write_array(cube.heat.assign_coords(x=[7, 8, 9]), path / "shifted")


def test_add_to_netcdf_from_other_software(tmp_path, data_directory):
    path = shutil.copyfile(data_directory / "atlantic_profiles.nc", tmp_path / "profiles.nc")
    original = xr.load_dataset(path)
    write_array(original.theta.isel(depth=0, drop=True).notnull().astype(np.int32), path / "cluster")
    with netCDF4.Dataset(path) as file:
        assert file["cluster"].dimensions == ("lat", "lon")
    result = xr.load_dataset(path).drop_vars("cluster")
    del result.attrs[HISTORY_ATTRIBUTE]
    xr.testing.assert_identical(result, original)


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


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_integers_of_a_data_array_are_not_labels(tmp_path, suffix):
    array = xr.DataArray([-2, -1, 0], {"day": [1, 2, 3]}, name="anomaly")
    write_array(array, tmp_path / f"anomaly{suffix}")
    xr.testing.assert_identical(open_dataset(tmp_path / f"anomaly{suffix}").anomaly, array)


def make_series(start="2020-01-01", *, time_units=None, x_units="m", year=2020, crs="first"):
    coordinates = {
        "time": pd.date_range(start, periods=2),
        "x": ("x", [0.0, 0.5, 1.0], {"units": x_units}),
        "year": year,
        "crs": ((), 0, {"crs_wkt": crs}),
    }
    array = xr.DataArray(LABELS, coordinates, ("time", "x"), attrs={"grid_mapping": "crs"})
    array.time.encoding = {"units": time_units} if time_units else {}
    return array


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_coordinates_are_compared_by_meaning(tmp_path, suffix):
    path = tmp_path / f"results{suffix}"
    write_array(make_series(), path / "first")
    write_array(make_series(time_units="hours since 1990-01-01"), path / "second")
    changes = {
        "time": {"start": "2020-02-01"},
        "x": {"x_units": "km"},
        "year": {"year": 2021},
        "crs": {"crs": "second"},
    }
    for name, change in changes.items():
        with pytest.raises(ValueError, match=f"different coordinate '{name}'"):
            write_array(make_series(**change), path / "third")
    with pytest.raises(ValueError, match="'x' has size 3 in the group, but 2"):
        write_array(xr.DataArray([1, 2], dims="x"), path / "third")
    with pytest.raises(ValueError, match="'x' is a dimension"):
        write_array(np.arange(3), path / "x", overwrite=True)
    result = open_dataset(path)
    assert sorted(result) == ["first", "second"]
    np.testing.assert_array_equal(result.second.time, make_series().time)


def make_cells(names="abcdef"):
    obs = pd.DataFrame({"tissue": pd.Categorical(["lung", "skin"] * 3)}, index=list(names))
    return anndata.AnnData(np.arange(12.0).reshape(6, 2), obs=obs, uns={"threshold": 0.5})


def read_cells(path):
    return anndata.read_zarr(path) if path.suffix == ".zarr" else anndata.read_h5ad(path)


@pytest.mark.parametrize("compat", ["0.13", "0.14"])
@pytest.mark.parametrize("zarr_format", [None, 2, 3], ids=["h5ad", "zarr2", "zarr3"])
def test_results_become_anndata_elements(tmp_path, zarr_format, compat):
    path, original = tmp_path / ("cells.zarr" if zarr_format else "cells.h5ad"), make_cells()
    if zarr_format:
        anndata.io.write_elem(zarr.open_group(path, mode="w", zarr_format=zarr_format), "/", original, compat=compat)
        zarr.consolidate_metadata(path)
    else:
        original.write_h5ad(path, compat=compat)
    labels = da.from_array(np.array([10, 2, -1, 2, 0, 10], np.int32), chunks=4)
    write_array((labels, labels / 2), path)
    with pytest.raises(FileExistsError, match="overwrite"):
        write_array(labels, path / "obs/tissue")
    write_array(labels * 0, path / "obs/tissue", overwrite=True)
    write_array(np.ones((3, 2)), path / "uns/centers")
    write_array(da.ones((6, 3), chunks=2), path / "obsm/distances")
    for name, message in ("obs/short", "6 rows"), ("kmeans", "obs/kmeans"):
        with pytest.raises(ValueError, match=message):
            write_array(labels[:3], path / name)

    result = read_cells(path)
    expected = pd.Categorical(["10", "2", None, "2", "0", "10"], ["0", "2", "10"])
    assert result.obs["kmeans"].array.equals(expected)
    assert result.obs["kmeans_distance"].tolist() == [5, 1, -0.5, 1, 0, 5]
    assert result.obs["tissue"].tolist() == ["0"] * 6
    assert list(result.obs) == ["tissue", "kmeans", "kmeans_distance"]
    assert list(result.obs_names) == list("abcdef")
    assert (result.uns["threshold"], result.uns["centers"].shape) == (0.5, (3, 2))
    np.testing.assert_array_equal(result.obsm["distances"], np.ones((6, 3)))
    np.testing.assert_array_equal(result.X, original.X)


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("name", ["anndata_sparse.h5ad", "files/anndata_0_7_8.h5ad"])
def test_add_to_anndata_from_other_software(tmp_path, data_directory, name):
    path = shutil.copyfile(data_directory / name, tmp_path / "cells.h5ad")
    original = anndata.read_h5ad(path)
    write_array(labels := np.arange(original.n_obs) % 3, path)
    result = anndata.read_h5ad(path)
    assert result.obs.pop("kmeans").astype(int).tolist() == labels.tolist()
    pd.testing.assert_frame_equal(result.obs, original.obs)
    assert (result.X != original.X).nnz == 0


def test_add_to_a_nested_anndata(tmp_path):
    with h5py.File(path := tmp_path / "sample.h5", "w") as file:
        anndata.io.write_elem(file.create_group("tables"), "cells", make_cells())
        anndata.io.write_elem(file, "frame", make_cells().obs)
    write_array(np.arange(6), path / "tables/cells/obs/kmeans")
    with pytest.raises(ValueError, match="AnnData element of type 'dataframe'"):
        write_array(np.arange(6), path / "frame/kmeans")
    with h5py.File(path) as file:
        assert list(anndata.io.read_elem(file["tables/cells"]).obs) == ["tissue", "kmeans"]


@pytest.mark.parametrize("is_stored", [True, False])
def test_labels_follow_the_names_of_the_cells(tmp_path, is_stored):
    for names in "abcdef", "cabfed", "abcdeX":
        make_cells(names).write_h5ad(tmp_path / f"{names}.h5ad")
    X = tmp_path / "abcdef.h5ad" if is_stored else make_cells()
    labels = mark_labels(np.arange(6, dtype=np.int32), open_source(X), 7, X)
    write_array(labels, tmp_path / "cabfed.h5ad")
    column = anndata.read_h5ad(tmp_path / "cabfed.h5ad").obs["kmeans"]
    assert column[list("abcdef")].tolist() == list("012345")
    assert len(column.cat.categories) == 7
    with pytest.raises(ValueError, match="such as 'X'"):
        write_array(labels, tmp_path / "abcdeX.h5ad")
