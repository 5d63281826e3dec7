import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy import sparse

from daskmeans.io.arrays.axes import FeatureAxisError
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.opening import open_array, open_source, open_weights, read_feature_weights
from tests.io.reading import assert_rows_equal, make_values


@pytest.fixture
def cube():
    coordinates = {
        "time": pd.date_range("2024-01-01", periods=6, freq="36h"),
        "lat": [10.1, 20.2, 30.3, 40.4],
        "lon": [0.1, 90.1, 180.1, 270.1],
        "band": [1, 2, 3],
    }
    return xr.DataArray(make_values((6, 4, 4, 3)), coordinates, tuple(coordinates), "height", {"units": "m"})


def write_parts(directory, parts):
    for index, part in enumerate(parts):
        part.to_netcdf(directory / f"part-{index}.nc", engine="h5netcdf")
    return directory / "part-*.nc"


def convert_longitudes(data):
    return data.assign_coords(lon=((data["lon"] + 180) % 360 - 180).astype("f4")).sortby("lon")


@pytest.mark.parametrize("seed", range(4))
def test_files_in_any_order_of_axes_and_coordinates(small_blocks, tmp_path, cube, seed):
    generator = np.random.default_rng(seed)
    other = convert_longitudes(cube[3:]).isel(lat=generator.permutation(4), band=generator.permutation(3))
    pattern = write_parts(tmp_path, [cube[:3], other.transpose(*generator.permutation(cube.dims))])
    source = open_source(pattern, feature_axis="band")
    assert len(source.row_chunks[0]) > 1
    assert_rows_equal(source, cube.values)
    restored = Coordinates.from_bytes(source.coordinates.to_bytes())
    xr.testing.assert_equal(restored.to_data_array(cube.values[..., 0]), cube.isel(band=0, drop=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.assign_attrs(units="km"), "units 'km'"),
        (lambda data: data.assign_coords(lon=data["lon"] + 1), "coordinate 'lon'"),
        (lambda data: data.assign_coords(band=[1, 2, 4]), "coordinate 'band'.* '3'"),
        (lambda data: data.rename(lat="y"), "dimensions"),
    ],
)
def test_files_that_disagree_are_refused(tmp_path, cube, change, message):
    with pytest.raises(ValueError, match=message):
        open_array(write_parts(tmp_path, [cube[:3], change(cube[3:])]))


def test_curvilinear_grids_that_disagree_are_refused(tmp_path, cube):
    data = cube.drop_vars(["lat", "lon"]).assign_coords(nav_lat=(("lat", "lon"), make_values((4, 4))))
    with pytest.raises(ValueError, match="nav_lat"):
        open_array(write_parts(tmp_path, [data[:3], data[3:, ::-1]]))


@pytest.mark.parametrize("layout", ["periods", "periods last", "steps", "tiles"])
def test_time_as_the_features_of_a_glob(small_blocks, tmp_path, cube, layout):
    data = cube.isel(band=0, drop=True)
    parts = {
        "periods": [data[:2], data[2:]],
        "periods last": [part.transpose(..., "time") for part in (data[:2], data[2:])],
        "steps": list(data),
        "tiles": [data[..., :1], data[..., 1:]],
    }
    source = open_source(write_parts(tmp_path, parts[layout]), feature_axis="time")
    assert_rows_equal(source, data.transpose(..., "time").values)
    np.testing.assert_array_equal(source.feature_coordinates.get_values("time"), data["time"])
    np.testing.assert_array_equal(source.coordinates.get_values("lon"), data["lon"])


def test_times_of_a_model_calendar_are_converted(tmp_path, cube):
    data = cube.assign_coords(time=xr.date_range("2001-02-28", periods=6, calendar="360_day", use_cftime=True))
    source = open_source(write_parts(tmp_path, [data[:3], data[3:]]), feature_axis="band")
    np.testing.assert_array_equal(source.coordinates.get_values("time"), data["time"])


def test_list_of_paths_keeps_its_order(tmp_path, cube):
    write_parts(tmp_path, [cube[3:], cube[:3]])
    np.testing.assert_array_equal(open_array([tmp_path / "part-1.nc", tmp_path / "part-0.nc"]), cube)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_weights_follow_their_coordinates(cube, is_lazy):
    weights = cube[0, :, :, 0].drop_vars(["time", "band"])
    reordered = convert_longitudes(weights).assign_coords(lat=cube["lat"].astype("f4"))[::-1].T
    source = open_source(cube[:, 1:], feature_axis="band")
    opened = open_weights(reordered.chunk(2) if is_lazy else reordered, source)
    assert_rows_equal(opened, np.broadcast_to(weights.values[1:, :, None], (6, 3, 4, 1)))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_several_feature_axes(small_blocks, cube, is_lazy):
    source = open_source(cube.chunk(time=2, lat=3) if is_lazy else cube, feature_axis=("lon", "lat"))
    expected = cube.transpose("time", "band", "lon", "lat").values.reshape(6, 3, 16)
    assert (source.feature_shape, source.feature_coordinates.dimensions) == ((4, 4), ("lon", "lat"))
    assert_rows_equal(source, expected)
    subset = source.select_features(np.arange(2, 16)).select_features(np.array([0, 3]))
    assert_rows_equal(subset, expected[..., [2, 5]])
    assert np.argwhere(~np.isnan(subset.expand_features(np.ones((1, 2)))[0])).tolist() == [[0, 2], [1, 1]]
    assert read_feature_weights(cube["lat"][::-1], subset).tolist() == [30.3, 20.2]


def test_features_are_aligned_with_those_of_a_model(cube):
    fitted = open_source(cube, feature_axis=("lat", "lon"))
    query = convert_longitudes(cube)[:, ::-1]
    source = open_source(query, feature_axis=("lon", "lat"), feature_coordinates=fitted.feature_coordinates)
    assert_rows_equal(source, cube.transpose("time", "band", ...).values.reshape(6, 3, 16))
    with pytest.raises(ValueError, match=r"coordinate 'lat' .* the model"):
        open_source(cube[:, 1:], feature_axis=("lat", "lon"), feature_coordinates=fitted.feature_coordinates)
    next_year = cube.assign_coords(time=cube["time"] + pd.Timedelta(days=366))
    times = open_source(cube, feature_axis="time").feature_coordinates
    assert_rows_equal(
        open_source(next_year, feature_axis="time", feature_coordinates=times), np.moveaxis(cube.values, 0, -1)
    )


def test_integer_bands_are_feature_names(cube):
    source = open_source(cube.sel(band=[3, 1, 2]), feature_axis="band", feature_names=["1", "2", "3"])
    assert_rows_equal(source, cube.values)
    assert read_feature_weights({3: 0.5, 1: 2, 2: 1}, source).tolist() == [2, 1, 0.5]
    assert_rows_equal(open_source(cube, feature_axis="band", columns=["0", "1"]), cube.values[..., :2])


def test_array_without_feature_axis_is_described(cube):
    with pytest.raises(FeatureAxisError) as raised:
        open_source(cube)
    description = raised.value.description
    assert (description["shape"], description["dimensions"]) == ([6, 4, 4, 3], list(cube.dims))
    assert description["coordinate_ranges"]["time"] == ["2024-01-01", "2024-01-08T12:00"]


@pytest.mark.parametrize("feature_axis", [(), (0, 0), (0, 1, 2, 3), ("lat", "depth")])
def test_bad_feature_axes(cube, feature_axis):
    with pytest.raises(ValueError, match="feature_axis"):
        open_source(cube, feature_axis=feature_axis)


def test_blocks_are_masked_only_where_a_value_is_missing(small_blocks):
    values = np.ma.masked_array(make_values((4, 100, 2)), False)
    assert not np.ma.isMaskedArray(open_array(values).compute())
    values[2, 50, 1] = np.ma.masked
    array = open_array(values)
    assert array.npartitions > 1
    np.testing.assert_array_equal(array.compute().mask, values.mask)
    np.testing.assert_allclose(array.mean(axis=(0, 1)).compute(), values.mean(axis=(0, 1)), rtol=1e-5)


def test_block_that_is_longer_than_declared_is_refused(small_blocks):
    array = da.from_delayed(dask.delayed(np.ones((3000, 2))), (2000, 2), float)
    with pytest.raises(ValueError, match=r"shape \(3000, 2\)"):
        open_source(array).to_dask().compute()


@pytest.mark.parametrize("matrix_type", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("shift", [-1, 1])
def test_sparse_indices_outside_the_shape_are_refused(matrix_type, shift):
    matrix = matrix_type(np.eye(3))
    matrix.indices += shift
    with pytest.raises(ValueError, match="allows 0 to 2"):
        open_source(matrix)


@pytest.mark.parametrize("is_file", [False, True])
def test_series_of_several_variables(tmp_path, cube, is_file):
    dataset = cube.assign_coords(band=list("abc")).to_dataset("band")
    data = write_parts(tmp_path, [dataset]) if is_file else dataset
    source = open_source(data, columns=["c", "a"], feature_axis=("variable", "time"))
    assert_rows_equal(source, cube.values[..., [2, 0]].transpose(1, 2, 3, 0).reshape(4, 4, 12))
    with pytest.raises(ValueError, match="variable"):
        open_source(data, columns=["c", "a"], feature_axis="time")


def test_distant_steps_are_read_without_those_between(tmp_path):
    values = make_values((9, 4, 5))
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(1, 4, 5))
    (tmp_path / "a.zarr/c/4/0/0").write_bytes(b"corrupt")
    source = open_source(tmp_path / "a.zarr", feature_axis=0, columns=[8, 0, 1])
    assert_rows_equal(source, values[[8, 0, 1]].transpose(1, 2, 0))


def test_coordinates_are_serialized_while_a_client_is_active(client, cube):
    data = cube.assign_coords(band=["r", "g", "nir"], spatial_ref=((), 0, {"crs_wkt": "WKT"}))
    restored = Coordinates.from_bytes(Coordinates.from_data_array(data).to_bytes())
    xr.testing.assert_equal(restored.to_data_array(data.values), data)
    assert restored.get_mapping_attribute("crs_wkt") == "WKT"
