import gc
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

from daskmeans.io.arrays import rechunking
from daskmeans.io.opening import open_source
from daskmeans.io.source import GraphSource
from daskmeans.io.versions import list_versions
from tests.io.reading import assert_rows_equal, convert_to_dense, make_values

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


def write_cube(path, values, chunks, fill_value=None):
    attributes = {} if fill_value is None else {"_FillValue": fill_value}
    zarr.create_array(path, data=values, chunks=chunks, attributes=attributes)
    return path


def assert_rechunked(source, expected):
    prepared = source.prepare()
    assert (source.needs_preparation, prepared.needs_preparation) == (True, False)
    assert prepared.opening_passes == source.opening_passes + 1
    assert prepared.row_chunks == source.row_chunks
    assert np.prod([len(sizes) for sizes in source.row_chunks]) > 4
    assert np.prod([max(sizes) for sizes in source.row_chunks]) * source.row_bytes <= 1024
    assert_rows_equal(prepared, expected)


@pytest.mark.parametrize(
    ("order", "chunks", "feature_axis"),
    [
        ((0, 1, 2), (1, 13, 17), 0),
        ((0, 1, 2), (3, 7, 11), 0),
        ((1, 0, 2), (13, 1, 17), 1),
        ((1, 2, 0), (13, 17, 1), 2),
    ],
)
def test_store_with_few_steps_per_chunk(tmp_path, order, chunks, feature_axis):
    values = make_values((20, 13, 17))
    values[3, 4, 5], values[6, 7, 8] = -1, np.nan
    source = open_source(
        write_cube(tmp_path / "a.zarr", values.transpose(order), chunks, -1), feature_axis=feature_axis
    )
    assert_rechunked(source, np.ma.masked_equal(np.moveaxis(values, 0, -1), -1))


def test_several_feature_axes_and_a_subset_of_features(tmp_path):
    values = make_values((60, 5, 6))
    source = open_source(write_cube(tmp_path / "a.zarr", values, (60, 2, 2)), feature_axis=(2, 1))
    indices = np.array([0, 7, 29])
    assert_rechunked(source.select_features(indices), values.transpose(0, 2, 1).reshape(60, 30)[:, indices])


@pytest.mark.parametrize("dtype", ["f8", ">f4", "i2"])
def test_dask_array_with_one_chunk_per_step(dtype):
    values = np.ma.masked_less(make_values((24, 13, 17), dtype), 2)
    assert_rechunked(open_source(da.from_array(values, (1, -1, -1)), feature_axis=0), values.transpose(1, 2, 0))


def test_one_uncompressed_file_per_step(tmp_path):
    values = make_values((70, 5, 6))
    for step, grid in enumerate(values):
        np.save(tmp_path / f"step-{step}.npy", grid)
    source = open_source(tmp_path / "step-*.npy", feature_axis="file")
    assert_rechunked(source, values.transpose(1, 2, 0))
    assert len(list_versions(source.prepare())) == 70


def test_each_chunk_is_computed_once():
    values, block_ids = make_values((24, 13, 17)), []

    def record_block(block, block_id):
        block_ids.append(block_id)
        return block

    array = da.from_array(values, (1, -1, -1)).map_blocks(record_block, meta=values[:0])
    with dask.config.set(scheduler="synchronous"):
        prepared = open_source(array, feature_axis=0).prepare()
        for _ in range(2):
            prepared.to_dask().compute()
    assert sorted(block_ids) == [(step, 0, 0) for step in range(24)]


def test_blocks_of_whole_rows_are_not_rechunked(tmp_path):
    source = open_source(write_cube(tmp_path / "a.zarr", make_values((20, 13, 17)), (20, 3, 3)), feature_axis=0)
    assert source.prepare() is source


def test_store_lives_as_long_as_its_lazy_arrays(tmp_path, scratch_directory):
    values = make_values((20, 13, 17))
    lazy = open_source(xr.DataArray(values).chunk(dim_0=1), feature_axis=0).prepare().to_dask()
    gc.collect()
    np.testing.assert_array_equal(lazy.compute(scheduler="threads"), values.transpose(1, 2, 0))
    del lazy
    gc.collect()
    assert list(scratch_directory.iterdir()) == []


def test_store_is_removed_after_an_error(tmp_path, scratch_directory):
    path = write_cube(tmp_path / "a.zarr", make_values((20, 13, 17)), (1, 13, 17))
    source = open_source(path, feature_axis=0)
    (path / "c/11/0/0").unlink()
    with pytest.raises(FileNotFoundError, match="c/11/0/0"):
        source.prepare()
    assert list(scratch_directory.iterdir()) == []


def test_store_of_a_killed_process_is_removed_by_the_next_job(scratch_directory):
    script = (
        f"import dask, os; dask.config.set({{'temporary-directory': {str(scratch_directory)!r}}});"
        "from daskmeans.io.scratch import ScratchDirectory; directory = ScratchDirectory(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(scratch_directory.iterdir())) == 1
    first, second = rechunking.ScratchDirectory(), rechunking.ScratchDirectory()
    assert {str(path) for path in scratch_directory.iterdir()} == {first.path, second.path}


@pytest.mark.parametrize("is_shared", [True, False])
def test_rechunking_on_a_cluster(client, tmp_path, scratch_directory, monkeypatch, is_shared):
    if not is_shared:
        monkeypatch.setattr(rechunking, "_is_shared", lambda path, client: False)
    values = make_values((20, 13, 17))
    values[3, 4, 5], values[6, 7, 8] = -1, np.nan
    prepared = open_source(write_cube(tmp_path / "a.zarr", values, (1, 13, 17), -1), feature_axis=0).prepare()
    assert isinstance(prepared, GraphSource) != is_shared
    persisted = (prepared.to_dask() * 1).persist()
    del prepared
    gc.collect()
    expected = np.ma.masked_equal(np.moveaxis(values, 0, -1), -1)
    np.testing.assert_array_equal(convert_to_dense(persisted.compute()), convert_to_dense(expected))


def test_chunks_above_the_memory_limit_are_refused_before_any_read(tmp_path, scratch_directory):
    source = open_source(write_cube(tmp_path / "a.zarr", make_values((20, 32, 32)), (1, 32, 32)), feature_axis=0)
    with dask.config.set(scheduler="threads"), pytest.raises(MemoryError, match=r"needs 12\.00 kiB"):
        source.prepare(10_000)
    assert not scratch_directory.exists()
