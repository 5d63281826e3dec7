import io
import pickle
import shutil
import sys
import zipfile

import anndata
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numcodecs import Blosc, Delta, Zlib
from scipy import sparse
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec

from daskmeans import KMeans
from daskmeans.io.extras import import_extra
from daskmeans.io.inspection import describe_source
from daskmeans.io.labeled import attach_coordinates
from daskmeans.io.opening import open_array, open_column, open_source
from daskmeans.io.source import ReadableSource
from daskmeans.io.writing import write_array
from tests.io.reading import assert_rows_equal, iterate_regions, make_values

ZARR_LAYOUTS = {
    "zstd": {},
    "uncompressed": {"compressors": None},
    "uncompressed oversized": {"compressors": None, "chunks": (200, 4)},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(1, 0))]},
    "sharded": {"shards": (32, 8)},
    "large shards": {"shards": (160, 8)},
    "columns": {"chunks": (300, 1)},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2": {"zarr_format": 2},
    "v2 blosc": {"zarr_format": 2, "compressors": Blosc()},
    "v2 zlib big-endian": {"zarr_format": 2, "compressors": Zlib(), "dtype": ">f4"},
    "v2 Fortran": {"zarr_format": 2, "order": "F"},
    "v2 filter": {"zarr_format": 2, "dtype": "i4", "filters": [Delta("i4")]},
    "rectilinear": {"chunks": [[10, 200, 90], [2, 4]]},
}
HDF5_LAYOUTS = {
    "contiguous": {},
    "big-endian": {"dtype": ">f4"},
    "chunked": {"chunks": (16, 4)},
    "oversized": {"chunks": (300, 6)},
    "gzip": {"chunks": (16, 6), "compression": "gzip"},
    "gzip shuffle checksum": {"chunks": (16, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"chunks": (16, 4), "compression": "lzf"},
    "zstd": {"chunks": (16, 4), **hdf5plugin.Zstd()},
    "blosc": {"chunks": (64, 6), **hdf5plugin.Blosc()},
    "lz4": {"chunks": (16, 4), **hdf5plugin.LZ4()},
}


def write_zarr(path, values, **options):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(path, **{"shape": values.shape, "dtype": values.dtype, "chunks": (16, 4)} | options)
    array[...] = values
    return array


def write_hdf5(path, values, name="x", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values, **options)


def read_blocks(source):
    return [source.read(region) for region in iterate_regions(source)]


def test_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[s3\]"'):
        import_extra("s3fs", "s3")


@pytest.mark.parametrize("layout", ZARR_LAYOUTS)
def test_zarr_layouts(small_blocks, tmp_path, layout):
    array = write_zarr(tmp_path / "x.zarr", make_values((300, 6)), **ZARR_LAYOUTS[layout])
    for data in (tmp_path / "x.zarr", array):
        source = open_source(data)
        assert source.notes == ()
        assert_rows_equal(source, array[...])
    np.testing.assert_array_equal(open_array(tmp_path / "x.zarr"), array[...])


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_hdf5_layouts(small_blocks, tmp_path, layout):
    values = make_values((300, 6)).round()
    write_hdf5(tmp_path / "a.h5", values, "group/x", **HDF5_LAYOUTS[layout])
    source = open_source(tmp_path / "a.h5")
    assert len(source.row_chunks[0]) > 1
    assert_rows_equal(source, values)
    with h5py.File(tmp_path / "a.h5", "r+") as file:  # No reader keeps the file open.
        assert_rows_equal(open_source(file["group/x"]), values)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), suffix=st.sampled_from(["zarr", "h5", "npy"]), is_variant=st.booleans())
def test_blocks_hold_whole_chunks_in_any_layout(small_blocks, tmp_path_factory, data, suffix, is_variant):
    shape = data.draw(st.lists(st.integers(1, 14), min_size=2, max_size=3))
    chunks = tuple(data.draw(st.integers(1 + length // 4, length)) for length in shape)
    axis = data.draw(st.integers(0, len(shape) - 1))
    values, path = make_values(shape, "f8"), tmp_path_factory.mktemp("layout") / f"x.{suffix}"
    if suffix == "zarr":
        write_zarr(path, values, chunks=chunks, zarr_format=2 + is_variant)
    elif suffix == "h5":
        write_hdf5(path, values, chunks=chunks, compression="gzip", shuffle=is_variant)
    else:
        np.save(path, np.asfortranarray(values) if is_variant else values)
        chunks = (1,) * len(shape)
    source = open_source(path, feature_axis=axis)
    assert_rows_equal(source, np.moveaxis(values, axis, -1))
    for sizes, chunk in zip(source.row_chunks, np.delete(chunks, axis), strict=True):
        assert all(size % chunk == 0 for size in sizes[:-1])


def test_small_chunks_are_coalesced_and_the_source_pickles_compactly(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(12_800_000, 32), chunks=(128, 32), dtype="f4")
    source = open_source(tmp_path / "x.zarr")
    assert max(source.row_chunks[0]) == 782 * 128  # 128 blocks
    assert len(pickle.dumps(source)) < 2500


def test_files_of_other_software(data_directory):
    path = data_directory / "fortran_order_v2.zarr"
    assert_rows_equal(open_source(path), zarr.open_array(path, mode="r")[...])
    path = data_directory / "sharded_v3.zarr"
    for data in (path, path / "group/array"):
        assert_rows_equal(open_source(data), zarr.open_array(path / "group/array", mode="r")[...])


def test_anndata_file_of_other_software(small_blocks, data_directory):
    path = data_directory / "anndata_sparse.h5ad"
    expected = anndata.read_h5ad(path)
    assert open_source(path).feature_names == tuple(expected.var_names)
    assert_rows_equal(open_source(path), expected.X)
    for layer in ("csc_counts", "dense_X"):
        assert_rows_equal(open_source(path / "layers" / layer), expected.layers[layer])


def test_netcdf_file_of_other_software(data_directory):
    path = data_directory / "atlantic_profiles.nc"
    with netCDF4.Dataset(path) as file:
        salinity, theta, latitudes = file["salinity"][:], file["theta"][:], file["lat"][:]
    source = open_source(open_array(path / "salinity"), feature_axis="depth")
    assert isinstance(source, ReadableSource)
    assert source.coordinates.dimensions == ("lat", "lon")
    np.testing.assert_array_equal(source.coordinates.dataset.variables["lat"].values, latitudes)
    assert_rows_equal(source, salinity.transpose(1, 2, 0))
    assert np.isnan(open_array(path / "theta").compute().data).sum() == 33
    assert_rows_equal(open_source(path, columns=["theta", "salinity"]), np.ma.stack([theta, salinity], -1))
    with pytest.raises(ValueError, match=r"Arrays: salinity \(40, 6, 8\), theta \(40, 6, 8\)"):
        open_source(path)


@pytest.mark.parametrize("target", ["netcdf", "zarr2", "zarr3"])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -9999.0},
        {"_FillValue": None, "missing_value": 1e20},
        {"dtype": "i2", "_FillValue": -1, "scale_factor": 0.01, "add_offset": 5.0},
        {"dtype": "i2", "_FillValue": -1, "scale_factor": np.float32(0.01)},
    ],
)
def test_cf_encodings_match_xarray(tmp_path, target, encoding):
    values = make_values((4, 5, 3))
    values[1, 2, 0] = np.nan
    times = pd.date_range("2020-01-01", periods=4)
    coordinates = {"time": times, "height": (("time", "x"), np.ones((4, 5)))}
    dataset = xr.Dataset({"v": (("time", "x", "band"), values, {"grid_mapping": "crs"}), "crs": 0}, coordinates)
    path = tmp_path / ("a.nc" if target == "netcdf" else "a.zarr")
    if target == "netcdf":
        dataset.to_netcdf(path, encoding={"v": encoding})
    else:
        dataset.to_zarr(path, encoding={"v": encoding}, zarr_format=int(target[-1]), consolidated=False)
    expected = xr.load_dataset(path, **({} if target == "netcdf" else {"engine": "zarr", "consolidated": False}))
    source = open_source(path, feature_axis="band")
    assert_rows_equal(source, np.ma.masked_invalid(expected["v"].values))
    assert source.coordinates.dataset.variables.keys() == {"time", "height", "crs"}
    assert source.coordinates.grid_mapping == "crs"
    assert source.coordinates.dataset["time"].encoding["units"].startswith("days since 2020-01-01")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr", "zarr.zip"])
def test_anndata_matrices_and_columns(small_blocks, monkeypatch, tmp_path, suffix):
    monkeypatch.setattr("daskmeans.io.arrays.sparse._CSC_BLOCK_BYTES", 4096)
    matrix = sparse.random_array((200, 30), density=0.2, rng=0, format="csr", dtype="f4")
    table = pd.DataFrame({"batch": pd.Categorical(["a", "b"] * 100)}, [f"cell{index}" for index in range(200)])
    cells = anndata.AnnData(matrix, table, layers={"csc": matrix.tocsc()}, obsm={"pca": make_values((200, 4))})
    path = tmp_path / f"cells.{suffix}"
    if suffix == "h5ad":
        cells.write_h5ad(path, compression="gzip")
        assert_rows_equal(open_source(backed := anndata.read_h5ad(path, backed="r")), matrix)
        backed.file.close()
    else:
        cells.write_zarr(tmp_path / "cells.zarr")
        shutil.make_archive(tmp_path / "cells.zarr", "zip", tmp_path / "cells.zarr")
    source = open_source(path)
    assert len(source.row_chunks[0]) > 5
    assert_rows_equal(source, matrix)
    assert_rows_equal(open_source(cells), matrix)
    assert_rows_equal(open_source(path / "layers/csc"), matrix)
    assert_rows_equal(open_source(path / "obsm/pca"), cells.obsm["pca"])
    assert_rows_equal(open_source(path, columns=["7", "2"]), matrix[:, [7, 2]])
    assert (open_array(path).compute() != matrix).nnz == 0
    assert open_column(path, "batch", source).compute().tolist() == table["batch"].tolist()
    assert open_column(path, "_index", source).compute().tolist() == table.index.tolist()


def test_sparse_indices_out_of_range_are_refused(tmp_path):
    anndata.AnnData(sparse.eye_array(4, format="csr")).write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        file["X/indices"][2] = 4
    with pytest.raises(ValueError, match=r"rows \[0:4\] of .*a.h5ad/X"):
        read_blocks(open_source(tmp_path / "a.h5ad"))


def test_objects_that_exist_only_in_memory():
    values = make_values((20, 4))
    assert_rows_equal(open_source(zarr.create_array({}, data=values)), values)
    with h5py.File(io.BytesIO(), "w") as file:
        for options in ({}, {"compression": "gzip"}):
            dataset = file.create_dataset(f"x{len(options)}", data=values, **options)
            np.testing.assert_array_equal(open_source(dataset).to_dask().compute(scheduler="threads"), values)


def test_hdf5_links_user_blocks_and_unwritten_data(tmp_path):
    values = make_values((20, 4))
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["x"] = values
        file.create_dataset("unwritten", (20, 4), "f4", fillvalue=3)
        file.create_dataset("partial", (20, 4), "f4", chunks=(5, 4), compression="gzip")[:5] = 1
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["link"] = h5py.ExternalLink("a.h5", "x")
    assert_rows_equal(open_source(tmp_path / "a.h5/x"), values)
    assert_rows_equal(open_source(tmp_path / "b.h5/link"), values)
    assert_rows_equal(open_source(tmp_path / "a.h5/unwritten"), np.full((20, 4), 3))
    source = open_source(tmp_path / "a.h5/partial")
    assert "3 of 4 chunks" in source.notes[0]
    assert_rows_equal(source, np.repeat([[1] * 4, [0] * 4], [5, 15], axis=0))


def test_absent_zarr_chunks_are_data_and_are_reported(tmp_path):
    values = make_values((64, 4))
    write_zarr(tmp_path / "x.zarr", values)
    (tmp_path / "x.zarr/c/1/0").unlink()
    values[16:32] = 0
    source = open_source(tmp_path / "x.zarr")
    assert "1 of 4 chunks" in source.notes[0]
    assert_rows_equal(source, values)
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(FileNotFoundError, match=r"x\.zarr"):
        read_blocks(source)


@pytest.mark.parametrize("layout", ["zstd", "uncompressed", "blosc", "gzip", "sharded", "v2 zlib big-endian"])
def test_corrupt_zarr_chunk_is_named(small_blocks, tmp_path, layout):
    write_zarr(tmp_path / "x.zarr", make_values((256, 4)), **ZARR_LAYOUTS[layout])
    chunk = tmp_path / "x.zarr" / ("2.0" if layout.startswith("v2") else "c/2/0")
    chunk.write_bytes(chunk.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"(chunk (c/2/0|2\.0)|chunks at \[\d+:\d+, 0:4\]) of .*x\.zarr"):
        read_blocks(open_source(tmp_path / "x.zarr"))


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_corrupt_hdf5_chunk_is_named(tmp_path, compression):
    write_hdf5(tmp_path / "a.h5", np.ones((64, 4)), chunks=(16, 4), compression=compression)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["x"].id.write_direct_chunk((16, 0), b"\xff" * 20)
    with pytest.raises(ValueError, match=r"(chunk at \(16, 0\)|\[0:64, 0:4\]) of .*a\.h5/x"):
        read_blocks(open_source(tmp_path / "a.h5"))


def test_refusals_from_metadata(tmp_path):
    zarr.create_array(tmp_path / "huge.zarr", shape=(2**28, 4), chunks=(2**28, 2), dtype="f4")
    with pytest.raises(ValueError, match=r"4\.0 GiB at once .* the limit is 2 GiB"):
        open_source(tmp_path / "huge.zarr")
    np.save(tmp_path / "x.npy", np.ones((4, 4)))
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"x\.npy: the file is truncated"):
        open_source(tmp_path / "x.npy")


@pytest.mark.parametrize(
    "name", ["a.zarr", "a.zarr/x", "a.zip", "a.h5/x", "a.npy", "a.parquet", "a.csv", "a/b", "*.h5"]
)
def test_missing_path_creates_nothing(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=str(tmp_path)):
        open_source(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.zarr", "a.zip", "a.h5", "a.nc", "a.npy", "a.parquet", "a.txt"])
def test_file_of_another_format(tmp_path, name):
    (tmp_path / name).write_text("This is plain text.")
    with pytest.raises(ValueError, match=name):
        open_source(tmp_path / name)


def test_array_names_and_paths_without_suffix(tmp_path):
    values = make_values((20, 4))
    group = zarr.open_group(tmp_path / "store")
    group.create_array("a/x", data=values)
    group.create_array("a/weights", data=values[:, 0])
    group.create_array("b", data=values[:5])
    write_hdf5(tmp_path / "file", values)
    for data in (tmp_path / "store/a/x", tmp_path / "store/a", group["a"], tmp_path / "file", tmp_path / "file/x"):
        assert_rows_equal(open_source(data), values)
    source = open_source(tmp_path / "store", exclude=["b"])
    np.testing.assert_array_equal(open_column(tmp_path / "store/a/x", "weights", source), values[:, 0])
    with pytest.raises(ValueError, match=r"several arrays.*a/x \(20, 4\), b \(5, 4\)"):
        open_source(tmp_path / "store")
    with pytest.raises(ValueError, match=r"no array 'y'. Arrays: x \(20, 4\)"):
        open_source(tmp_path / "file/y")


def test_zip_archive_with_a_top_level_directory(tmp_path):
    values = make_values((20, 4))
    write_zarr(tmp_path / "x.zarr", values)
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        for path in (tmp_path / "x.zarr").rglob("*"):
            archive.write(path, path.relative_to(tmp_path))
    source = open_source(tmp_path / "x.zip")
    assert source.notes == ()
    assert_rows_equal(source, values)


def test_glob_concatenates_in_natural_order(small_blocks, tmp_path):
    values, edges = make_values((200, 4)), {1: (0, 7), 2: (7, 7), 3: (7, 20), 10: (20, 200)}
    for number, (start, stop) in edges.items():
        write_hdf5(tmp_path / f"part-{number}.h5", values[start:stop], "embeddings")
        write_hdf5(tmp_path / f"part-{number}.h5", np.array([b"r%d" % row for row in range(start, stop)], "S4"), "id")
    pattern = tmp_path / "part-*.h5/embeddings"
    source = open_source(pattern)
    assert_rows_equal(source, values)
    assert describe_source(source)["files"] == [
        {"path": str(tmp_path / f"part-{number}.h5"), "row_count": stop - start}
        for number, (start, stop) in edges.items()
    ]
    identifiers = open_column(pattern, "id", source)
    assert identifiers.chunks == source.row_chunks
    assert identifiers.compute().tolist() == [f"r{row}" for row in range(200)]
    write_hdf5(tmp_path / "part-4.h5", values[:, :3], "embeddings")
    with pytest.raises(ValueError, match=r"part-4\.h5/embeddings has shape \(200, 3\)"):
        open_source(pattern)


def test_workers_read_relative_paths_and_rewritten_stores(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = make_values((40, 4))
    write_hdf5("a.h5", values, chunks=(8, 4), **hdf5plugin.LZ4())
    array = write_zarr("x.zarr", values, shards=(32, 4))
    with h5py.File("a.h5") as file:
        for data in ("a.h5", file["x"], "x.zarr", array):
            np.testing.assert_array_equal(open_array(data).compute(), values)
    persisted = open_array("x.zarr").persist()
    np.testing.assert_array_equal(persisted.compute(), values)
    array[...] = 1
    assert (open_array("x.zarr").compute() == 1).all()


def test_s3_sources(small_blocks, tmp_path, s3_filesystem, s3_bucket):
    values = make_values((100, 4))
    write_zarr(tmp_path / "x.zarr", values, chunks=(50, 4))
    shutil.make_archive(tmp_path / "x.zarr", "zip", tmp_path / "x.zarr")
    for number, part in ((2, values[:30]), (10, values[30:])):
        np.save(tmp_path / f"part-{number}.npy", np.asfortranarray(part))
        write_hdf5(tmp_path / f"part-{number}.h5", part, compression="gzip" if number == 2 else None)
        pd.DataFrame(part).rename(columns="c{}".format).to_parquet(tmp_path / f"part-{number}.parquet")
        pd.DataFrame(part.astype("f8")).to_csv(tmp_path / f"part-{number}.csv", index=False)
    s3_filesystem.put(f"{tmp_path}/", f"{s3_bucket}/lake", recursive=True)
    for name in ("x.zarr", "x.zarr.zip", "part-*.npy", "part-*.h5/x", "part-*.parquet", "part-*.csv"):
        source = open_source(f"{s3_bucket}/lake/{name}")
        assert source.notes == ()
        assert_rows_equal(source, values)
    for name in ("absent.zarr", "absent-*.npy", "absent"):
        with pytest.raises(FileNotFoundError, match="absent"):
            open_source(f"{s3_bucket}/lake/{name}")


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_coordinates_reach_the_output(tmp_path, data_directory, suffix):
    path = shutil.copyfile(data_directory / "atlantic_profiles.nc", tmp_path / "input.nc")
    with netCDF4.Dataset(path, "a") as file:
        file.createVariable("crs", "S1").grid_mapping_name = "latitude_longitude"
        file["theta"].grid_mapping = "crs"
    source = open_source(tmp_path / "input.nc/theta", feature_axis="depth")
    write_array(attach_coordinates(np.zeros(source.row_shape, "i4"), source.coordinates), tmp_path / f"a.{suffix}")
    options = {"consolidated": False} if suffix == "zarr" else {}
    labels, expected = xr.load_dataset(tmp_path / f"a.{suffix}", **options), xr.load_dataset(path)
    for name in ("lat", "lon", "time"):
        np.testing.assert_array_equal(labels[name], expected[name])
    assert labels["crs"].attrs["grid_mapping_name"] == "latitude_longitude"


def test_column_subset_does_not_enlarge_reads(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(1_000_000, 1024), chunks=(1024, 1024), dtype="f4")
    assert max(open_source(tmp_path / "x.zarr", columns=[0, 1023]).row_chunks[0]) == 4096


def test_gzip_chunks_that_span_several_pieces(tmp_path):
    values = make_values((40_000, 4))
    values[10_000:30_000] = 0
    write_hdf5(tmp_path / "a.h5", values, chunks=(25_000, 4), compression="gzip")
    assert_rows_equal(open_source(tmp_path / "a.h5"), values)


def test_fit_omits_declared_fill_values(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[[0], [2], [-9999], [10], [12]]).attrs["_FillValue"] = -9999
    model = KMeans(2, init=np.array([[0.0], [12.0]]), tol=0).fit(tmp_path / "a.h5")
    assert model.cluster_centers_.tolist() == [[1], [11]]
    assert np.asarray(model.labels_).tolist() == [0, 0, -1, 1, 1]
