import netCDF4
import numpy as np
import pytest
import xarray as xr

from daskmeans.io.opening import open_array, open_source
from tests.io.reading import assert_rows_equal, convert_to_dense, make_values

FILE_FORMATS = ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"]


def write_random_variable(path, file_format, generator):
    """Write a variable with unwritten steps, and with random packing, missing values and chunks."""
    dtype = np.dtype(generator.choice(["i2", "i4", "f4", "f8"]))
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        for name, length in {"time": generator.choice([None, 12]), "y": 9, "band": 5}.items():
            file.createDimension(name, length)
        file.createVariable("time", "i2", ("time",))[:12] = np.arange(12)
        options = {"fill_value": generator.choice([None, 17])}
        if file_format.startswith("NETCDF4") and generator.random() < 0.7:
            options |= {"chunksizes": generator.integers(1, 6, 3), "zlib": generator.random() < 0.5}
        variable = file.createVariable("v", dtype, ("time", "y", "band"), **options)
        variable[:10] = generator.integers(0, 100, (10, 9, 5))
        choices = [
            {"scale_factor": 0.25, "add_offset": -3.0},
            {"missing_value": dtype.type(23)},
            [{"valid_range": np.array([5, 90], dtype)}, {"valid_max": dtype.type(80)}][generator.integers(2)],
        ]
        for attributes in choices:
            variable.setncatts(attributes if generator.random() < 0.5 else {})


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_values_equal_those_of_netcdf4(small_blocks, tmp_path, file_format, seed):
    path = tmp_path / "a.nc"
    write_random_variable(path, file_format, np.random.default_rng([seed, FILE_FORMATS.index(file_format)]))
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:]
    array = open_array(path)
    assert array.npartitions > 1
    assert expected.mask[10:].all()
    np.testing.assert_array_equal(convert_to_dense(array.compute()), convert_to_dense(expected))
    assert open_source(path, feature_axis="band").coordinates.get_values("time").tolist() == list(range(12))


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4_CLASSIC"])
def test_names_in_character_arrays_and_a_remote_file(tmp_path, s3_filesystem, s3_bucket, file_format):
    data = xr.DataArray(make_values((7, 3), "i2"), {"band": ["red", "b", "nir"]}, ("row", "band"), "v")
    data.to_netcdf(tmp_path / "a.nc", format=file_format, unlimited_dims=["row"])
    s3_filesystem.put_file(tmp_path / "a.nc", f"{s3_bucket}/a.nc")
    for path in (tmp_path / "a.nc", f"{s3_bucket}/a.nc"):
        source = open_source(path)
        assert source.feature_names == ("red", "b", "nir")
        np.testing.assert_array_equal(source.read((slice(2, 6),)), data[2:6])


def test_valid_range_in_unpacked_units_applies_to_path_and_data_array(tmp_path):
    data = xr.DataArray([[200.0, 300], [100, 400]], name="air", attrs={"valid_range": np.float32([185, 331])})
    encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 250.0, "_FillValue": -32768}
    data.to_netcdf(tmp_path / "a.nc", encoding={"air": encoding})
    loaded = xr.load_dataarray(tmp_path / "a.nc")
    for source in (tmp_path / "a.nc", loaded):
        assert_rows_equal(open_source(source), np.ma.masked_outside(data.values, 185, 331))
    assert_rows_equal(open_source((loaded - 273).assign_attrs(data.attrs)), data.values - 273)


def test_white_pixels_of_a_byte_variable_are_data(tmp_path):
    xr.DataArray(np.uint8([[255, 0]]), name="v").to_netcdf(tmp_path / "a.nc")
    assert_rows_equal(open_source(tmp_path / "a.nc"), np.array([[255, 0]]))


def test_zero_fill_value_of_zarr_v2(tmp_path):
    data = xr.DataArray([[np.nan, 1], [2, 3]], {"x": [0, 1]}, ("x", "band"), "v")
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"v": {"dtype": "u2", "_FillValue": 0}})
    assert_rows_equal(open_source(tmp_path / "a.zarr"), np.ma.masked_invalid(data.values))


def test_truncated_and_cdf5_files_are_refused(tmp_path):
    data = xr.DataArray(make_values((7, 3)), name="v")
    data.to_netcdf(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    (tmp_path / "a.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"a\.nc"):
        open_array(tmp_path / "a.nc")
    netCDF4.Dataset(tmp_path / "b.nc", "w", format="NETCDF3_64BIT_DATA").close()
    with pytest.raises(ValueError, match="CDF-5"):
        open_array(tmp_path / "b.nc")
