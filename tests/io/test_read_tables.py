import gzip
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskmeans.io.inspection import describe_source, drop_identifier_columns
from daskmeans.io.opening import open_array, open_column, open_source, open_weights
from tests.io.reading import assert_rows_equal, make_values

CSV_TEXT = "name,height,weight\nAnn,1.5,60\nBob,1.75,80\nCy,2,95\n"
CSV_VALUES = np.array([[1.5, 60], [1.75, 80], [2, 95]])


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "customer_id": np.arange(1000, 1300),
            "city": [f'line\n"{row}", two' for row in range(300)],
            "age": pd.array([None if row == 250 else row % 60 for row in range(300)], "Int32"),
            "income": make_values(300, "f8"),
            "is_member": np.arange(300) % 3 == 0,
        }
    )


@pytest.fixture(params=["pandas", "dask", "parquet", "parquet directory", "csv", "tsv", "csv.gz"])
def table(request, small_blocks, frame, tmp_path):
    path = tmp_path / f"table.{request.param.split()[0]}"
    match request.param:
        case "pandas":
            return frame
        case "dask":
            return dd.from_pandas(frame, npartitions=4)
        case "parquet":
            frame.to_parquet(path, row_group_size=70)
        case "parquet directory":
            dd.from_pandas(frame, npartitions=11).to_parquet(path)
        case _:
            frame.to_csv(path, sep="\t" if request.param == "tsv" else ",")
    return path


def select_values(frame, names):
    return np.ma.masked_invalid(frame[list(names)].to_numpy("f8", na_value=np.nan))


def test_numeric_columns_are_the_features(table, frame):
    source = open_source(table)
    assert source.feature_names == ("customer_id", "age", "income", "is_member")
    assert source.skipped_columns["city"] == "not numeric"
    assert_rows_equal(source, select_values(frame, source.feature_names))


def test_column_selection(table, frame):
    source = open_source(table, columns=["income", "age"])
    assert source.feature_names == ("income", "age")
    assert_rows_equal(source, select_values(frame, source.feature_names))
    assert open_source(table, exclude=["income"]).feature_names == ("customer_id", "age", "is_member")
    assert open_array(table, columns=["income"]).shape == (300, 1)
    with pytest.raises(ValueError, match=r"no column 'salary'\. Its columns are .*'income'"):
        open_source(table, columns=["salary"])
    with pytest.raises(ValueError, match=r"Column 'city' of .* is not numeric"):
        open_source(table, columns=["city"])


def test_identifier_and_weight_columns(table, frame):
    source = open_source(table, exclude=["city", "income"])
    cities = open_column(table, "city", source)
    assert cities.chunks == source.row_chunks
    assert cities.compute().tolist() == frame["city"].tolist()
    assert_rows_equal(open_weights(open_column(table, "income", source), source), frame[["income"]].to_numpy())


def test_evident_identifiers_are_dropped(frame, tmp_path):
    frame.assign(store_id=np.arange(300) % 7, paid=np.arange(300)).to_parquet(tmp_path / "a.parquet")
    source = drop_identifier_columns(open_source(tmp_path / "a.parquet"))
    assert source.feature_names == ("age", "income", "is_member", "store_id", "paid")
    description = json.loads(json.dumps(describe_source(source)))
    assert description["skipped_columns"] == {"city": "not numeric", "customer_id": "identifier"}
    assert description["files"] == [{"path": str(tmp_path / "a.parquet"), "row_count": 300}]


def test_homogeneous_frame_is_read_as_views_and_nan_is_not_a_null():
    frame = pd.DataFrame([[1.0, np.nan], [3.0, 4.0]])
    source = open_source(frame)
    assert source.is_in_memory
    assert source.feature_names is None
    assert np.shares_memory(source.read((slice(0, 2),)), frame.to_numpy())
    assert_rows_equal(source, frame.to_numpy())


@pytest.mark.parametrize("list_type", [pa.list_(pa.float32()), pa.large_list(pa.float16()), pa.list_(pa.int8(), 3)])
def test_parquet_list_columns(small_blocks, tmp_path, list_type):
    expected = np.ma.MaskedArray(make_values((200, 3), "i1"), False)
    rows = expected.tolist()
    rows[0] = rows[150] = rows[7][1] = None
    expected[0] = expected[150] = expected[7, 1] = np.ma.masked
    table = pa.table({"id": np.arange(200), "embedding": pa.array(rows).cast(list_type)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=60)
    for path in (tmp_path / "a.parquet", tmp_path / "a.parquet/embedding"):
        assert_rows_equal(open_source(open_array(path)), expected)


def test_ragged_and_ambiguous_list_columns(tmp_path):
    pq.write_table(pa.table({"a": [[1.0, 2], [3.0], [4.0, 5, 6]], "b": [[1]] * 3}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"several list columns: a \(2 values\), b \(1 values\)"):
        open_source(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet: row 1 of column 'a' has 1 values; expected 2"):
        open_source(tmp_path / "a.parquet/a").read((slice(0, 3),))


def test_glob_matches_columns_by_name(tmp_path):
    pd.DataFrame({"a": [1], "b": [2]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"b": [4.5], "a": [3]}).to_parquet(tmp_path / "2.parquet")
    assert_rows_equal(open_source(tmp_path / "*.parquet"), np.array([[1, 2], [3, 4.5]]))
    pd.DataFrame({"a": [1], "c": [2]}).to_parquet(tmp_path / "3.parquet")
    with pytest.raises(ValueError, match=r"3\.parquet .* has the columns 'b', 'c'"):
        open_source(tmp_path / "*.parquet")


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\n\n"),
        CSV_TEXT.replace("\nBob", "\n  \nBob"),
        CSV_TEXT.replace(",", ", "),
        CSV_TEXT.rstrip(),
        "\ufeff" + CSV_TEXT,
        "\n,,\n" + CSV_TEXT,
    ],
)
def test_csv_forms_with_the_same_result(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, newline="")
    source = open_source(tmp_path / "a.csv")
    assert source.feature_names == ("height", "weight")
    assert source.opening_passes == 1
    assert_rows_equal(source, CSV_VALUES)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CSV_TEXT.replace(",", ";").encode(), "separated by ';'"),
        (CSV_TEXT.replace(",", "\t").encode(), r"separated by '\\t'"),
        (CSV_TEXT.replace("1.5", '"1,5"').encode(), "'height' .* row 1 has '1,5'.* decimal comma"),
        (CSV_TEXT.replace("80", "unknown").encode(), "'weight' .* row 2 has 'unknown'"),
        (b"Survey\n" + CSV_TEXT.encode(), "title"),
        (b"Survey,,\n" + CSV_TEXT.encode(), "the first row is a title"),
        (CSV_TEXT.encode("utf-16"), "UTF-16"),
        (b"a,a\n1,2\n", "several columns named 'a'"),
        (b"a,b\n", r"0 sample\(s\)"),
        (b"", "empty"),
    ],
)
def test_csv_forms_that_are_refused(tmp_path, data, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path / "a.csv")


def test_csv_without_header_keeps_its_first_row(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1.5,60\n1.75,80\n2,95\n"))
    source = open_source(tmp_path / "a.csv.gz")
    assert "read as data" in source.notes[0]
    assert_rows_equal(source, CSV_VALUES)


def test_csv_column_types_come_from_every_row(small_blocks, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n" + "1,\n" * 2000 + "0.5,7\n")
    assert_rows_equal(open_source(tmp_path / "a.csv"), np.ma.masked_invalid(pd.read_csv(tmp_path / "a.csv").to_numpy()))


def test_glob_accepts_files_without_rows(tmp_path):
    (tmp_path / "1.csv").write_text("name,height,weight\n")
    (tmp_path / "2.csv").write_text(CSV_TEXT)
    assert_rows_equal(open_source(tmp_path / "*.csv"), CSV_VALUES)
    table = pa.table({"embedding": CSV_VALUES.tolist()})
    pq.write_table(table[:0], tmp_path / "1.parquet")
    pq.write_table(table, tmp_path / "2.parquet")
    assert_rows_equal(open_source(tmp_path / "*.parquet"), CSV_VALUES)


def test_csv_dates_and_empty_fields(tmp_path):
    (tmp_path / "a.csv").write_text("day,time,x,comment\n15.01.2024,2024-01-15 10:00,1,\n,,,\n16.01.2024,,2,\n")
    source = open_source(tmp_path / "a.csv")
    assert source.skipped_columns == {"day": "not numeric", "time": "not numeric", "comment": "empty"}
    assert_rows_equal(source, np.ma.masked_invalid([[1], [np.nan], [2]]))


def test_object_columns_of_numbers_are_features():
    frame = pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]}, dtype=object)
    assert_rows_equal(open_source(frame), np.array([[1.5], [2]]))
    with pytest.raises(TypeError, match="lists of names; got columns='a'"):
        open_source(frame, columns="a")


def test_columns_longer_than_a_transposition_tile(tmp_path):
    values = make_values((10_000, 64))
    pd.DataFrame(values).rename(columns="c{}".format).to_parquet(tmp_path / "a.parquet")
    assert_rows_equal(open_source(tmp_path / "a.parquet"), values)
