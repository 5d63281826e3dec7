"""Round trips through every output format, read back by the format's own library."""

import csv
from urllib.parse import urlsplit

import dask
import dask.array as da
import fsspec
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from daskmeans import write_array
from daskmeans.io.writers import streaming, zarr_arrays
from daskmeans.io.writers.columns import Column
from daskmeans.io.writers.output import Output
from daskmeans.io.writing import write_table

SUFFIXES = [".zarr", ".h5", ".nc", ".npy", ".parquet", ".csv"]
LABELS = np.arange(-1, 99, dtype=np.int32)


def read_columns(url):
    url = str(url)
    if url.endswith(".zarr"):
        node = zarr.open(url, mode="r")
        return {name: array[...] for name, array in node.arrays()} if isinstance(node, zarr.Group) else {"": node[...]}
    with fsspec.open(url) as file:
        if url.endswith(".npy"):
            return {"": np.load(file)}
        if url.endswith(".h5"):
            with h5py.File(file) as root:
                return {name: (data.asstr() if data.dtype == object else data)[...] for name, data in root.items()}
        if url.endswith(".nc"):
            with netCDF4.Dataset("output.nc", memory=file.read()) as root:
                return {name: np.asarray(variable[...]) for name, variable in root.variables.items()}
        frame = pd.read_parquet(file) if url.endswith(".parquet") else pd.read_csv(file)
        return {name: column.to_numpy() for name, column in frame.items()}


def read_array(url):
    columns = list(read_columns(url).values())
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(streaming, "BATCH_BYTES", 128)
    monkeypatch.setattr(zarr_arrays, "CHUNK_BYTES", 128)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "array",
    [
        LABELS,
        LABELS[:0],
        da.from_array(LABELS, chunks=((7, 0, 1, 60, 32),)),
        da.from_array(LABELS, chunks=1),
        da.from_array(LABELS, chunks=9)[da.from_array(LABELS, chunks=9) % 30 > 12],
        np.asfortranarray(np.random.default_rng(0).normal(size=(20, 5))).astype(">f8"),
        da.random.default_rng(0).normal(size=(20, 5), chunks=((3, 17), (2, 3))),
    ],
    ids=["numpy", "empty", "irregular", "tiny", "unknown", "big-endian", "split-columns"],
)
@pytest.mark.usefixtures("small_batches")
def test_round_trip(tmp_path, suffix, array):
    path = tmp_path / "new" / f"output{suffix}"
    write_array(array, path)
    result, expected = read_array(path), np.asarray(array)
    np.testing.assert_array_equal(result, expected)
    assert suffix == ".csv" or result.dtype.name == expected.dtype.name
    assert list(path.parent.iterdir()) == [path]


@settings(max_examples=15)
@given(st.tuples(*[st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any).map(tuple)] * 3))
def test_tiled_cube(tmp_path_factory, chunks):
    shape = tuple(map(sum, chunks))
    expected = np.arange(np.prod(shape)).reshape(shape)
    for suffix in ".npy", ".h5", ".zarr":
        path = tmp_path_factory.mktemp("cube") / f"cube{suffix}"
        write_array(da.from_array(expected, chunks=chunks), path)
        np.testing.assert_array_equal(read_array(path), expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.usefixtures("small_batches")
def test_cluster_computes_the_blocks(tmp_path, suffix, client):
    def require_worker(block):
        from distributed import get_worker

        get_worker()
        return block

    labels = da.from_array(LABELS, chunks=13).map_blocks(require_worker, meta=LABELS[:0])
    write_array(labels, tmp_path / f"labels{suffix}")
    np.testing.assert_array_equal(read_array(tmp_path / f"labels{suffix}"), LABELS)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_s3_write_and_overwrite(s3_bucket, suffix):
    url = f"{s3_bucket}/labels{suffix}"
    write_array(da.from_array(LABELS, chunks=30), url)
    with pytest.raises(FileExistsError):
        write_array(LABELS, url)
    np.testing.assert_array_equal(read_array(url), LABELS)
    write_array(LABELS[:5], url, overwrite=True)
    np.testing.assert_array_equal(read_array(url), LABELS[:5])
    assert len(fsspec.filesystem("s3").ls(s3_bucket, refresh=True)) == 1


@pytest.mark.parametrize("suffix", [".zarr", ".h5", ".nc", ".parquet", ".csv"])
@pytest.mark.parametrize("identifiers", [LABELS.astype(np.int64) + 2**60, np.array([f"é,{i}" for i in LABELS], object)])
@pytest.mark.usefixtures("small_batches")
def test_columns_share_one_pass(tmp_path, suffix, identifiers):
    reads = []

    @dask.delayed
    def read_block(start):
        reads.append(start)
        return LABELS[start : start + 25]

    rows = da.concatenate([da.from_delayed(read_block(start), (25,), np.int32) for start in range(0, 100, 25)])
    path = tmp_path / f"labels{suffix}"
    write_table({"label": rows + 0, "distance": rows / 4, "key": da.from_array(identifiers, chunks=40)}, path)
    expected = {"label": LABELS, "distance": LABELS / 4, "key": identifiers}
    assert {name: values.tolist() for name, values in read_columns(path).items()} == {
        name: values.tolist() for name, values in expected.items()
    }
    assert sorted(reads) == [0, 25, 50, 75]


def test_batches_are_bounded(small_batches):
    batches = list(
        streaming.iterate_batches(Output({"label": Column.from_array(da.zeros(1000, chunks=10, dtype=np.int32))}))
    )
    sizes = [sum(columns[0].nbytes for _, columns in batch) for batch in batches]
    assert sum(sizes) == 4000
    assert max(sizes) <= streaming.BATCH_BYTES


def test_zarr_stores_chunks_that_equal_the_fill_value(tmp_path, small_batches):
    write_array(da.zeros(100, chunks=10, dtype=np.int32), tmp_path / "labels.zarr")
    array = zarr.open_array(tmp_path / "labels.zarr", mode="r")
    assert array.nchunks_initialized == array.nchunks > 1


@pytest.mark.parametrize("suffix", [".zarr", ".h5", ".parquet", ".csv"])
def test_pair_of_labels_and_distances_has_one_row_per_point(tmp_path, suffix):
    write_array((LABELS, LABELS / 4), path := tmp_path / f"labels{suffix}")
    columns = {name: values.tolist() for name, values in read_columns(path).items()}
    assert columns == {"label": LABELS.tolist(), "distance": (LABELS / 4).tolist()}
    with pytest.raises(ValueError, match="tuple of arrays"):
        write_array((LABELS, LABELS, LABELS), path, overwrite=True)


def test_url_keeps_its_host():
    class HostFileSystem(MemoryFileSystem):
        protocol = "hostfs"

        def __init__(self, host):
            assert host == "server"
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(urlsplit(path).path)

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": urlsplit(url).hostname}

    fsspec.register_implementation("hostfs", HostFileSystem, clobber=True)
    write_array(da.from_array(LABELS), "hostfs://server/results/labels.zarr")
    np.testing.assert_array_equal(read_array("hostfs://server/results/labels.zarr"), LABELS)


def test_csv_text_is_never_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1"]
    plain = ["-12", "a=b", 'say "a"', "two\nlines", "a\r=1"]
    identifiers = np.array(formulas + plain)
    write_table({"label": LABELS[:12], "=id": identifiers}, tmp_path / "labels.csv")
    with (tmp_path / "labels.csv").open(newline="") as file:
        labels, text = zip(*csv.reader(file), strict=True)
    assert list(text) == ["'=id", *(f"'{formula}" for formula in formulas), *plain]
    assert labels[1] == "-1"


def test_missing_identifiers_are_null_in_tables(tmp_path):
    for identifiers in np.ma.masked_equal([7, 0], 0), np.array(["7", None]):
        columns = {"label": LABELS[:2], "id": identifiers}
        write_table(columns, tmp_path / "labels.parquet", overwrite=True)
        write_table(columns, tmp_path / "labels.csv", overwrite=True)
        assert pq.read_table(tmp_path / "labels.parquet")["id"].to_pylist() == identifiers.tolist()
        assert (tmp_path / "labels.csv").read_text() == "label,id\n-1,7\n0,\n"
