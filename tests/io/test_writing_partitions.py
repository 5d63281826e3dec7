"""Hive-partitioned Parquet against a NumPy sort, read back by pyarrow, DuckDB and Dask."""

import dask.array as da
import dask.dataframe as dd
import duckdb
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from daskmeans.io.opening import open_source
from daskmeans.io.results import ResultWriter
from daskmeans.io.writers import partitions

ROW_COUNT = 1200
RNG = np.random.default_rng(0)
POINTS = np.column_stack([np.arange(ROW_COUNT), RNG.normal(size=ROW_COUNT)]).astype(np.float32)
DISTANCES = RNG.random(ROW_COUNT)
ASSIGNMENTS = {
    "mixed": (RNG.integers(0, 12, ROW_COUNT), DISTANCES),
    "sorted": (np.arange(ROW_COUNT) // 500, np.sort(DISTANCES)),
    "duplicates": (np.zeros(ROW_COUNT), np.zeros(ROW_COUNT)),
    "omitted": (np.where(DISTANCES < 0.4, -1, 3), np.where(DISTANCES < 0.4, np.nan, DISTANCES.round(1))),
}


@pytest.fixture
def small_tasks(monkeypatch):
    for name, value in {"MAX_TASK_BYTES": 12_000, "BUCKET_BYTES": 6000, "MAX_BUCKET_COUNT": 3}.items():
        monkeypatch.setattr(partitions, name, value)


def write_partitions(path, labels, distances, **options):
    writer = ResultWriter(open_source(POINTS), 12, labels_path=path, partition_by_label=True, **options)
    labels, distances = da.from_array(labels.astype(np.int32), 100), da.from_array(distances, 100)
    return writer.write(np.zeros((12, 2)), labels, distances, da.ones(ROW_COUNT, dtype=np.int32))


def assert_sorted(directory, labels, distances):
    assert sorted(path.name for path in directory.iterdir()) == sorted(f"label={label:.0f}" for label in set(labels))
    for label in np.unique(labels):
        table, members = pq.read_table(directory / f"label={label:.0f}"), np.flatnonzero(labels == label)
        members = members[distances[members].argsort(kind="stable")]
        np.testing.assert_array_equal(table["distance"], distances[members])
        np.testing.assert_array_equal(table["vector"].to_pylist(), POINTS[members])


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_partitions_are_sorted_by_tasks_of_bounded_size(tmp_path, small_tasks, monkeypatch, name):
    sizes, read_fragments = [], partitions._Tasks._read_fragments

    def record_size(self, fragments):
        sizes.append(fragments["bytes"].sum())
        return read_fragments(self, fragments)

    monkeypatch.setattr(partitions._Tasks, "_read_fragments", record_size)
    labels, distances = ASSIGNMENTS[name]
    counts = write_partitions(tmp_path / "clusters", labels, distances, keep_columns=["vector"])
    assert_sorted(tmp_path / "clusters", labels, distances)
    assert counts == (np.count_nonzero(labels < 0), ROW_COUNT)
    assert len(sizes) > 4
    assert max(sizes) <= partitions.MAX_TASK_BYTES + 2000  # The metadata of one fragment
    assert list(tmp_path.iterdir()) == [tmp_path / "clusters"]


def test_partitions_from_a_cluster_open_in_each_reader(tmp_path, small_tasks, client):
    labels, distances = ASSIGNMENTS["mixed"]
    write_partitions(path := tmp_path / "clusters.parquet", labels, distances, keep_columns=["vector"])
    assert_sorted(path, labels, distances)
    frames = [
        pq.read_table(path).to_pandas(),
        duckdb.sql(f"from read_parquet('{path}/*/*.parquet')").df(),
        dd.read_parquet(path).compute(scheduler="sync"),
    ]
    for frame in frames:
        rows = np.stack(frame["vector"])[:, 0].astype(int)
        np.testing.assert_array_equal(np.sort(rows), np.arange(ROW_COUNT))
        np.testing.assert_array_equal(frame["label"].astype(int), labels[rows])


def test_nearest_centers_and_row_indices_in_s3(s3_bucket):
    labels, distances = RNG.integers(0, 2, (ROW_COUNT, 3)), np.sort(RNG.random((ROW_COUNT, 3)))
    write_partitions(url := f"{s3_bucket}/clusters", labels, distances, n_nearest=3)
    filesystem = fsspec.filesystem("s3")
    table = pq.read_table(url.removeprefix("s3://"), filesystem=filesystem).sort_by("row_index").to_pydict()
    assert (table["label"], table["distance"]) == (labels[:, 0].tolist(), distances[:, 0].tolist())
    assert (table["nearest_labels"], table["nearest_distances"]) == (labels.tolist(), distances.tolist())
    assert len(filesystem.ls(s3_bucket, refresh=True)) == 1
    assert filesystem.exists(f"{url}/_SUCCESS")


def test_only_earlier_partitions_are_replaced(tmp_path):
    path = tmp_path / "clusters"
    write_partitions(path, *ASSIGNMENTS["mixed"])
    with pytest.raises(FileExistsError, match="overwrite"):
        write_partitions(path, *ASSIGNMENTS["sorted"])
    write_partitions(path, *ASSIGNMENTS["sorted"], overwrite=True, keep_columns=["vector"])
    assert_sorted(path, *ASSIGNMENTS["sorted"])
    with pytest.raises(ValueError, match="is the input"):
        ResultWriter(open_source(path / "label=0"), 2, labels_path=path, partition_by_label=True, overwrite=True)
    (path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        write_partitions(path, *ASSIGNMENTS["sorted"], overwrite=True)
    with pytest.raises(ValueError, match="directory of Parquet files"):
        write_partitions(tmp_path / "clusters.zarr", *ASSIGNMENTS["sorted"])
