"""Labels with kept columns and nearest centers, centers, and chosen rows, in every format."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import anndata
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

from daskmeans.io.opening import open_source
from daskmeans.io.results import ResultWriter
from tests.io.test_writing import read_columns

ROWS = range(300)
VECTORS = np.random.default_rng(0).normal(size=(len(ROWS), 3)).astype(np.float32)
LABELS = np.arange(len(ROWS), dtype=np.int32) % 4 - 1
DISTANCES = np.linspace(1, 2, len(ROWS))
CENTERS = VECTORS[:3].astype(np.float64)
TIMES = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=row) for row in ROWS]
TABLE = pa.table(
    {
        "embedding": pa.array(VECTORS.tolist(), pa.list_(pa.float32())),
        "key": pa.array([2**62 + row for row in ROWS]),
        "price": pa.array([Decimal(10**19 + row) for row in ROWS], pa.decimal128(20, 0)),
        "time": pa.array(TIMES, pa.timestamp("us", "Asia/Tokyo")),
        "uuid": pa.array([uuid.uuid5(uuid.NAMESPACE_OID, str(row)).bytes for row in ROWS]),
        "count": pa.array([None, *ROWS[1:]], pa.uint32()),
        "offset": pa.array([-1, None, *ROWS[2:]], pa.int16()),
        "label": pa.array([None, *(f"é{row % 7}" for row in ROWS[1:])]).dictionary_encode(),
        "tags": pa.array([["a"] * (row % 3) for row in ROWS]),
    }
)
NAMES = ["source_label" if name == "label" else name for name in TABLE.column_names]


@pytest.fixture
def table_source(tmp_path, small_blocks):
    pq.write_table(TABLE, tmp_path / "input.parquet", row_group_size=100)
    source = open_source(tmp_path / "input.parquet")
    assert len(source.row_chunks[0]) > 1
    return source


def write_labels(source, path, labels=LABELS, distances=DISTANCES, **options):
    writer = ResultWriter(source, len(CENTERS), labels_path=path, **options)
    lazy = [da.from_array(array, 70) for array in (labels, distances, np.ones(len(ROWS), np.int32))]
    assert writer.write(CENTERS, *lazy) == (np.count_nonzero(LABELS < 0), len(ROWS))


def test_parquet_keeps_values_and_types(tmp_path, table_source, client):
    write_labels(table_source, tmp_path / "labels.parquet", keep_columns=TABLE.column_names)
    result, expected = pq.read_table(tmp_path / "labels.parquet"), pq.read_table(tmp_path / "input.parquet")
    assert result.schema.types[1:] == expected.schema.types
    assert result.to_pydict() == {"label": LABELS.tolist()} | expected.rename_columns(NAMES).to_pydict()


def test_partitions_keep_values(tmp_path, table_source):
    write_labels(table_source, tmp_path / "clusters", keep_columns=TABLE.column_names, partition_by_label=True)
    result = pq.read_table(tmp_path / "clusters").sort_by("key").to_pydict()
    assert (
        result == {"label": LABELS.tolist(), "distance": DISTANCES.tolist()} | TABLE.rename_columns(NAMES).to_pydict()
    )


@pytest.mark.parametrize("suffix", [".zarr", ".nc", ".h5", ".csv"])
def test_other_formats_keep_values_as_numbers_or_text(tmp_path, table_source, suffix):
    write_labels(table_source, path := tmp_path / f"labels{suffix}", keep_columns=TABLE.column_names)
    if suffix == ".csv":
        frame = pd.read_csv(path, dtype={"price": str}, keep_default_na=False)
        columns = {name: frame[name].to_numpy() for name in frame} | {"embedding": frame.filter(like="embedding_")}
    else:
        columns = read_columns(path)
    np.testing.assert_array_equal(np.float32(columns["embedding"]), VECTORS)
    assert columns["key"].tolist() == TABLE["key"].to_pylist()
    assert list(map(Decimal, columns["price"])) == TABLE["price"].to_pylist()
    assert list(map(datetime.fromisoformat, columns["time"])) == TIMES
    assert list(map(bytes.fromhex, columns["uuid"])) == TABLE["uuid"].to_pylist()
    assert list(map(json.loads, columns["tags"])) == TABLE["tags"].to_pylist()
    assert columns["source_label"][:2].tolist() == ["", "é1"]
    if suffix in (".zarr", ".nc"):
        dataset = xr.load_dataset(path, **({"consolidated": False} if suffix == ".zarr" else {}))
        assert dataset["key"].values.tolist() == TABLE["key"].to_pylist()
        for name in "count", "offset":
            np.testing.assert_array_equal(dataset[name], TABLE[name].to_numpy())


@pytest.mark.parametrize("is_lazy", [False, True])
def test_columns_of_a_frame(tmp_path, is_lazy):
    frame = pd.DataFrame({"x": VECTORS[:, 0], "y": VECTORS[:, 1], "name": [f"row {row}" for row in ROWS]})
    source = open_source(dd.from_pandas(frame, npartitions=3) if is_lazy else frame)
    ResultWriter(source, 3, labels_path=tmp_path / "labels.parquet", keep_columns=["name", "x"]).write(CENTERS, LABELS)
    assert pq.read_table(tmp_path / "labels.parquet").to_pydict() == {
        "label": LABELS.tolist(),
        "name": frame["name"].tolist(),
        "x": frame["x"].tolist(),
    }


@pytest.mark.parametrize("suffix", [".zarr", ".nc", ".h5", ".parquet", ".csv", ".h5ad"])
def test_nearest_centers_are_a_last_axis(tmp_path, suffix):
    path, labels, distances = tmp_path / f"labels{suffix}", np.c_[LABELS, LABELS[::-1]], np.c_[DISTANCES, DISTANCES + 1]
    if suffix == ".h5ad":
        anndata.AnnData(VECTORS).write_h5ad(path)
    writer = ResultWriter(open_source(VECTORS), 3, labels_path=path, distances=True, n_nearest=2)
    assert writer.write(CENTERS, da.from_array(labels, 70), distances, LABELS < 0) == (75, 75)
    if suffix == ".h5ad":
        obs = anndata.read_h5ad(path).obs
        result = (
            [obs[f"kmeans_{rank}"].cat.codes for rank in (0, 1)],
            [obs[f"kmeans_distance_{rank}"] for rank in (0, 1)],
        )
    elif suffix == ".csv":
        result = np.split(pd.read_csv(path).to_numpy().T, 2)
    else:
        result = [np.stack(read_columns(path)[name]).T for name in ("label", "distance")]
    np.testing.assert_array_equal(result, [labels.T, distances.T])


def test_arrays_beside_the_features_and_chosen_rows(tmp_path):
    with h5py.File(tmp_path / "input.h5", "w") as file:
        file["points"], file["name"] = VECTORS, [f"row {row}" for row in ROWS]
    X = tmp_path / "input.h5/points"
    writer = ResultWriter(open_source(X), 3, labels_path=tmp_path / "labels.zarr", keep_columns=["name", "points"], X=X)
    writer.write(CENTERS, LABELS)
    columns = read_columns(tmp_path / "labels.zarr")
    assert (columns["name"][7], columns["points"].tolist()) == ("row 7", VECTORS.tolist())
    writer.check_rows(tmp_path / "rows.parquet", {"index": np.arange(0)})
    writer.write_rows(tmp_path / "rows.parquet", {"index": np.array([9, 2, 9])})
    result = pq.read_table(tmp_path / "rows.parquet").to_pydict()
    assert result == {"index": [9, 2, 9], "name": ["row 9", "row 2", "row 9"], "points": VECTORS[[9, 2, 9]].tolist()}


def test_chosen_rows_of_a_table(tmp_path, table_source):
    writer, indices = ResultWriter(table_source, 3, keep_columns=["price", "label"]), np.array([250, 1, 250])
    with pytest.raises(ValueError, match="is the input"):
        writer.check_rows(tmp_path / "input.parquet", {"index": indices[:0], "label": LABELS[:0]})
    writer.write_rows(tmp_path / "rows.parquet", {"index": indices, "label": LABELS[indices]})
    expected = TABLE.rename_columns(NAMES).select(["price", "source_label"]).take(indices).to_pydict()
    assert (
        pq.read_table(tmp_path / "rows.parquet").to_pydict() == {"index": [250, 1, 250], "label": [1, 0, 1]} | expected
    )


def test_centers_of_a_vector_column_are_one_column(tmp_path, table_source):
    ResultWriter(table_source, 3, centers_path=tmp_path / "centers.parquet").write(CENTERS)
    assert pq.read_table(tmp_path / "centers.parquet").to_pydict() == {"embedding": CENTERS.tolist()}


def test_centers_keep_feature_names(tmp_path):
    names = [f"the gene with the number {index}" for index in range(5000)]
    source = open_source(pa.table(list(np.ones((5000, 2))), names))
    for suffix in ".zarr", ".h5", ".parquet", ".csv":
        ResultWriter(source, 2, centers_path=tmp_path / f"centers{suffix}").write(np.ones((2, 5000)))
    assert zarr.open_array(tmp_path / "centers.zarr").attrs["feature_names"] == names
    with h5py.File(tmp_path / "centers.h5") as file:
        assert file["center"].attrs["feature_names"].tolist() == names
    assert pq.read_schema(tmp_path / "centers.parquet").names == names
    assert pd.read_csv(tmp_path / "centers.csv").columns.tolist() == names


@pytest.mark.parametrize("centers_name", ["a.zarr/run_distance", "a.zarr/run_key", "a.zarr/run", "a.zarr"])
def test_centers_never_replace_an_array_of_the_labels(tmp_path, table_source, centers_name):
    paths = {"labels_path": tmp_path / "a.zarr/run", "centers_path": tmp_path / centers_name}
    with pytest.raises(ValueError, match="--labels and --centers"):
        ResultWriter(table_source, 3, keep_columns=["key"], distances=True, overwrite=True, **paths)
