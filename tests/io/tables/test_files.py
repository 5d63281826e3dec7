import json
from decimal import Decimal

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskmeans.io.opening import open_array, open_source
from daskmeans.io.tables.kept_columns import open_kept_columns
from tests.io.reading import assert_rows_equal, make_values

ROWS = make_values((6, 2), "f8")
SCALAR_TYPES = [pa.bool_(), pa.int8(), pa.uint16(), pa.int32(), pa.uint64(), pa.float16(), pa.float32(), pa.float64()]
LIST_TYPES = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda element: pa.list_(element, 3)]
SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": rows[:, 0], "y": rows[:, 1]}), path)


def write_table(table, directory, random, seed):
    """Write `table` as Parquet with random options, an IPC file or an IPC stream, and return its path."""
    batch_rows = int(random.integers(20, 60))
    if seed % 4 < 2:
        options = {"write_statistics": seed % 4 == 0, "use_dictionary": bool(random.integers(2))}
        pq.write_table(table, directory / "a.parquet", row_group_size=batch_rows, **options)
        return directory / "a.parquet"
    options = pa.ipc.IpcWriteOptions(compression=[None, "zstd"][random.integers(2)])
    with (pa.ipc.new_file if seed % 4 == 2 else pa.ipc.new_stream)(
        directory / "a.arrow", table.schema, options=options
    ) as writer:
        writer.write_table(table, batch_rows)
    return directory / "a.arrow"


@pytest.mark.parametrize("seed", range(16))
def test_random_scalar_columns_match_pyarrow(small_blocks, tmp_path, seed):
    random = np.random.default_rng(seed)
    null_share = 0.03 * (seed >= 8)
    columns = {
        f"c{index}": pa.array(
            random.uniform(0, 100, 300).astype(item.to_pandas_dtype()), mask=random.random(300) < null_share
        )
        for index, item in enumerate(random.choice(SCALAR_TYPES, 5))
    }
    columns["price"] = pa.array([Decimal(int(cents)) / 100 for cents in random.integers(10**6, size=300)])
    columns["word"] = pa.array(random.choice(["a", "b"], 300)).dictionary_encode() if seed % 8 < 4 else pa.nulls(300)
    table = pa.table(columns).select(random.permutation(list(columns)).tolist())
    path = write_table(table, tmp_path, random, seed)
    expected = np.array([column.to_pylist() for column in table.drop_columns("word")], "f8").T
    source = open_source(path)
    assert len(source.row_chunks[0]) > 1
    assert_rows_equal(source, np.ma.masked_invalid(expected))
    if not null_share and seed % 4 != 1:
        assert type(open_array(path).compute()) is np.ndarray


@pytest.mark.parametrize("seed", range(20))
def test_random_list_columns_match_pyarrow(small_blocks, tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = random.integers(100, size=(400, 3)).tolist()
    if seed % 3:
        rows[:70], rows[150], rows[207][1] = [None] * 70, None, None
    element = [pa.int8(), pa.float32(), pa.float64()][random.integers(3)]
    table = pa.table({"score": np.ones(400), "embedding": pa.array(rows, LIST_TYPES[seed % 5](element))})
    path = write_table(table, tmp_path, random, seed)
    expected = np.ma.masked_invalid(np.array([row or [None] * 3 for row in rows], "f8"))
    for data in (path, path / "embedding", table):
        assert_rows_equal(open_source(open_array(data)), expected)


def test_tensor_column(tmp_path):
    pq.write_table(
        pa.table({"a": pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS), "b": ROWS[:, 0]}), tmp_path / "a.pq"
    )
    assert_rows_equal(open_source(tmp_path / "a.pq"), ROWS)


@pytest.mark.parametrize("method", ["to_parquet", "to_feather"])
def test_stray_text_among_numbers_is_an_error(tmp_path, method):
    frame = pd.DataFrame({"zip": ["01234"] * 600, "income": ["0.5"] * 599 + ["pending"], "x": 1.0})
    getattr(frame, method)(tmp_path / "a")
    with pytest.raises(ValueError, match=r"'income' .* row 600 has 'pending'"):
        open_source(tmp_path / "a")


def test_ragged_list_column_names_the_row(tmp_path):
    pq.write_table(pa.table({"a": [[1.0, 2], [3.0], [4.0, 5, 6]]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet: row 1 of column 'a' has 1 values; expected 2"):
        open_source(tmp_path / "a.parquet").read((slice(0, 3),))


@pytest.mark.parametrize(("density", "has_null"), [(0.02, False), (0.02, True), (0.7, False)])
def test_spark_vectors(tmp_path, density, has_null):
    values = make_values((60, 50), "f8")
    values = np.ma.MaskedArray(values * (values < 100 * density), False)
    vectors = [
        {"type": 0, "size": 50, "indices": np.flatnonzero(row), "values": row[row != 0]}
        if index % 30 != 7
        else {"type": 1, "values": row}
        for index, row in enumerate(values.data)
    ]
    if has_null:
        vectors[0], values[0] = None, np.ma.masked
    table = pa.table({"label": np.ones(60), "features": pa.array(vectors, SPARK_VECTOR)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=25)
    source = open_source(tmp_path / "a.parquet")
    assert source.is_sparse == (density < 0.1 and not has_null)
    for data in (source, table, table.to_pandas()):
        assert_rows_equal(open_source(data), values)


def test_files_are_matched_by_column_name(tmp_path):
    parts = [{"a": [1], "b": [2]}, {"b": [4.5], "a": [3]}, {"a": [5], "b": pa.nulls(1)}, {"a": [6]}, {"c": pa.nulls(0)}]
    for index, part in enumerate(parts):
        pq.write_table(pa.table(part), tmp_path / f"{index}.parquet")
    assert_rows_equal(
        open_source(tmp_path / "*.parquet"), np.ma.masked_invalid([[1, 2], [3, 4.5], [5, np.nan], [6, np.nan]])
    )
    pq.write_table(pa.table({"a": [1], "b": ["2"]}), tmp_path / "9.parquet")
    with pytest.raises(ValueError, match=r"'b' .* holds numbers in .*0\.parquet, but other values .* in .*9\.parquet"):
        open_source(tmp_path / "*.parquet")


def test_list_of_paths_keeps_its_order(tmp_path):
    write_rows(tmp_path / "b.parquet", ROWS[:2])
    pd.DataFrame(ROWS[2:, ::-1], columns=["y", "x"]).to_csv(tmp_path / "a.csv", index=False)
    assert_rows_equal(open_source([tmp_path / "b.parquet", str(tmp_path / "a.csv")]), ROWS)


@pytest.mark.parametrize("source", ["table", "table/*", "table/**", "table/[0-9d]*"])
def test_directory_has_the_files_that_pyarrow_reads(tmp_path, source):
    write_rows(tmp_path / "table/2.parquet", ROWS[:1])
    write_rows(tmp_path / "table/000010_0", ROWS[1:3])
    write_rows(tmp_path / "table/day1.parquet/part.snappy", ROWS[3:])
    write_rows(tmp_path / "table/_temporary/0/part.parquet", -ROWS)
    (tmp_path / "table/_SUCCESS").touch()
    assert len(pq.read_table(tmp_path / "table")) == len(ROWS)
    assert_rows_equal(open_source(f"{tmp_path}/{source}"), ROWS)


def test_column_of_a_directory_below_a_hidden_name(tmp_path):
    write_rows(tmp_path / "_lake/table/part-0.parquet", ROWS)
    (tmp_path / "_lake/table/README.md").write_text("Notes")
    assert_rows_equal(open_source(tmp_path / "_lake/table/y"), ROWS[:, 1:])
    assert_rows_equal(open_source(tmp_path / "_lake/**/*.parquet"), ROWS)
    with pytest.raises(FileNotFoundError):
        open_source(tmp_path / "_lake/tabel")
    (tmp_path / "_lake/table/000001_0").write_text("truncated")
    with pytest.raises(ValueError, match="000001_0"):
        open_source(tmp_path / "_lake/table")


def test_partition_keys_are_columns_but_not_features(s3_filesystem, s3_bucket):
    table = pa.table({"x": ROWS[:, 0], "y": ROWS[:, 1], "year": [2023] * 3 + [2024] * 3, "code": ["01"] * 6})
    pq.write_to_dataset(table, f"{s3_bucket[5:]}/table", ["year", "code"], filesystem=s3_filesystem)
    source = open_source(f"{s3_bucket}/table")
    assert_rows_equal(source, ROWS)
    assert open_kept_columns(source, ["year", "code"]).read(slice(0, 6)) == table.select(["year", "code"])


def test_delta_table_has_its_current_rows(tmp_path):
    path = tmp_path / "table"
    deltalake.write_deltalake(
        path, pa.table({"x": [1.0, 2, 3], "day": [1, 1, 2], "site": ["a b"] * 3}), partition_by=["day", "site"]
    )
    added = pa.table({"x": [4.0, 5], "day": [3, None], "site": ["c", None], "y": [7.0, 8]})
    deltalake.write_deltalake(path, added, mode="append", schema_mode="merge")
    deltalake.DeltaTable(path).delete("x = 2")
    expected = (
        deltalake.DeltaTable(path).to_pandas(engine="datafusion")[["x", "day", "y"]].sort_values("x").to_numpy("f8")
    )
    rows = np.ma.filled(open_array(path, columns=["x", "day", "y"]).compute(), np.nan)
    np.testing.assert_array_equal(rows[rows[:, 0].argsort()], expected)
    for files in (path / "**/*.parquet", path / "day=1", tmp_path):
        with pytest.raises(ValueError, match="is a Delta table"):
            open_source(files)


def test_tables_written_by_spark(data_directory):
    assert sorted(open_array(data_directory / "files/delta_overwritten/id").compute().ravel()) == [5, 7, 9]
    vectors = open_array(data_directory / "files/spark_labeled_vectors").compute()
    assert (vectors.shape, vectors.sum()) == ((5, 3), pytest.approx(24.5))


@pytest.mark.parametrize("source", ["table", "table/data", "table/data/*/*.parquet"])
def test_iceberg_table_is_refused(tmp_path, source):
    write_rows(tmp_path / "table/data/day=1/0.parquet", ROWS)
    (tmp_path / "table/metadata").mkdir()
    (tmp_path / "table/metadata/00001-a.metadata.json").write_text(json.dumps({"format-version": 2}))
    with pytest.raises(ValueError, match="is an Iceberg table"):
        open_source(tmp_path / source)


@pytest.mark.parametrize("method", ["to_parquet", "to_feather", "to_csv"])
def test_file_rewritten_after_opening_is_an_error(tmp_path, method):
    path, frame = tmp_path / f"a.{method[3:]}", pd.DataFrame(ROWS, columns=["x", "y"])
    getattr(frame, method)(path)
    source = open_source(path)
    kept = open_kept_columns(source, ["x"])
    getattr(frame[::-1].reset_index(drop=True), method)(tmp_path / "new")
    (tmp_path / "new").replace(path)
    for read in (lambda: source.read((slice(0, 6),)), lambda: kept.read(slice(0, 6))):
        with pytest.raises(ValueError, match="changed"):
            read()
