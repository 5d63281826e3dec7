import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from daskmeans.io.hdf5_history import record_update
from daskmeans.io.opening import open_source
from daskmeans.io.versions import FileVersion, list_versions
from tests.io.readers.test_geotiff import write_raster
from tests.io.reading import make_values

VALUES = make_values((40, 4))
ZARR_LAYOUTS = [{}, {"shards": (20, 4)}, {"compressors": zarr.codecs.GzipCodec()}, {"zarr_format": 2}]


def write_hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)


WRITERS = {
    "a.npy": np.save,
    "a.h5": write_hdf5,
    "gzip.h5": lambda path, values: write_hdf5(path, values, compression="gzip"),
    "a.nc": lambda path, values: xr.DataArray(values, name="x").to_netcdf(path, format="NETCDF3_CLASSIC"),
    "a.zarr": lambda path, values: zarr.create_array(path, data=values, chunks=(10, 4), overwrite=True),
    "a.parquet": lambda path, values: pd.DataFrame(values, columns=list("wxyz")).to_parquet(path),
    "a.tif": lambda path, values: write_raster(path, values[None]),
}


def read_all(source):
    return source.read(tuple(slice(0, length) for length in source.row_shape))


@pytest.mark.parametrize("name", WRITERS)
def test_file_rewritten_with_the_same_layout_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name, VALUES)
    source = open_source(tmp_path / name)
    (version,) = list_versions(source)
    version.check()
    WRITERS[name](tmp_path / name, VALUES[::-1])
    with pytest.raises(ValueError, match="changed since it was opened"):
        version.check()
    with pytest.raises(ValueError, match="changed since it was opened"):
        read_all(source)


@pytest.mark.parametrize("options", ZARR_LAYOUTS)
def test_chunk_that_changes_or_vanishes_is_refused(tmp_path, options):
    array = zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(10, 4), **options)
    source = open_source(tmp_path / "a.zarr")
    array.attrs["comment"] = "Attributes do not change the values."
    np.testing.assert_array_equal(read_all(source), VALUES)
    array[35] = 1
    with pytest.raises(ValueError, match="changed since it was opened"):
        read_all(source)
    source = open_source(tmp_path / "a.zarr")
    array[20:] = 0  # zarr deletes chunks of the fill value.
    with pytest.raises(FileNotFoundError, match="existed when"):
        read_all(source)


def test_store_replaced_by_an_older_one_is_refused(tmp_path):
    WRITERS["a.zarr"](tmp_path / "old.zarr", VALUES[::-1])
    WRITERS["a.zarr"](tmp_path / "a.zarr", VALUES)
    source = open_source(tmp_path / "a.zarr")
    shutil.rmtree(tmp_path / "a.zarr")
    (tmp_path / "old.zarr").rename(tmp_path / "a.zarr")
    with pytest.raises(ValueError, match="changed since it was opened"):
        read_all(source)


def test_remote_store_that_loses_a_chunk_or_is_rewritten_is_refused(s3_filesystem, s3_bucket):
    url, values = f"{s3_bucket}/a.zarr", VALUES.copy()
    values[10:20] = 0
    WRITERS["a.zarr"](url, values)
    source = open_source(url)
    np.testing.assert_array_equal(read_all(source), values)
    s3_filesystem.rm_file(f"{url}/c/2/0")
    with pytest.raises(FileNotFoundError, match="c/2/0"):
        read_all(source)
    WRITERS["a.zarr"](url, values + 1)
    with pytest.raises(ValueError, match="changed since it was opened"):
        read_all(source)


def test_recorded_updates_of_other_datasets_are_accepted(tmp_path):
    def add_dataset(name):
        version = FileVersion.from_url(str(path))
        shutil.copy2(path, tmp_path / "staged")
        with h5py.File(tmp_path / "staged", "r+") as file:
            file.pop(name, None)
            file[name] = -VALUES
        record_update(tmp_path / "staged", version, [name])
        (tmp_path / "staged").replace(path)

    write_hdf5(path := tmp_path / "a.h5", VALUES)
    source = open_source(path / "x")
    add_dataset("x2")
    replaced = open_source(path / "x2")
    add_dataset("x2")
    np.testing.assert_array_equal(read_all(source), VALUES)
    with pytest.raises(ValueError, match="changed since"):
        read_all(replaced)
    with h5py.File(path, "r+") as file:
        file["x"][0] = 0
    with pytest.raises(ValueError, match="changed since"):
        read_all(source)
