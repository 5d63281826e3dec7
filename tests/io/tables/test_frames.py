import subprocess
import sys
from datetime import date
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskmeans.io.opening import open_source, open_weights
from daskmeans.io.tables.kept_columns import open_kept_columns
from daskmeans.io.tables.opening import map_frame_rows
from tests.io.reading import assert_rows_equal, make_values

VECTORS = make_values((6, 3))


def test_homogeneous_frame_is_read_as_views_and_nan_is_not_a_null():
    frame = pd.DataFrame([[1.0, np.nan], [3.0, 4.0]])
    source = open_source(frame)
    assert source.is_in_memory
    assert source.feature_names is None
    assert np.shares_memory(source.read((slice(0, 2),)), frame.to_numpy())
    assert_rows_equal(source, frame.to_numpy())


def test_pandas_dtypes():
    numeric = {
        "objects": pd.Series([1.5, 2], dtype=object),
        "decimals": [Decimal("0.1"), None],
        "flags": [True, None],
        "nullable": pd.array([None, 3], "UInt8"),
        "arrow": pd.array([Decimal("0.3"), None], pd.ArrowDtype(pa.decimal128(3, 1))),
        "sparse": pd.arrays.SparseArray([0, 7]),
    }
    skipped = {
        "codes": ["01", "02"],
        "kind": pd.Categorical([1, 2]),
        "time": pd.to_datetime(["2024-01-01"] * 2, utc=True),
        "duration": pd.to_timedelta([1, 2]),
        "tags": [["a"], []],
        "nothing": [None, None],
    }
    source = open_source(pd.DataFrame(numeric | skipped))
    assert list(source.skipped_columns) == list(skipped)
    assert_rows_equal(source, np.ma.masked_invalid([[1.5, 0.1, 1, np.nan, 0.3, 0], [2, np.nan, np.nan, 3, np.nan, 7]]))


def test_polars_dtypes():
    columns = {
        "day": [date(2024, 1, 1)] * 2,
        "price": [Decimal("0.1"), None],
        "flag": [None, True],
        "count": [2**40, None],
    }
    source = open_source(pl.DataFrame(columns))
    assert_rows_equal(source, np.ma.masked_invalid([[0.1, np.nan, 2**40], [np.nan, 1, np.nan]]))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table, lambda columns: dd.from_dict(columns, 2)])
@pytest.mark.parametrize("value", ["pending", "1,234.5"])
def test_stray_text_among_numbers_is_an_error(convert, value):
    frame = convert({"income": ["0.5"] * 19 + [value], "mass": np.ones(20)})
    with pytest.raises(ValueError, match=f"'income' .* has '{value}'"):
        open_source(frame)
    assert open_source(frame, columns=["mass"]).feature_count == 1


@pytest.mark.parametrize("has_null", [False, True])
def test_vector_columns(has_null):
    expected, rows = np.ma.MaskedArray(VECTORS, False, copy=True), list(VECTORS)
    if has_null:
        rows[0], expected[0] = None, np.ma.masked
    lists = [None if row is None else row.tolist() for row in rows]
    table = pa.table({"score": np.ones(6), "embedding": pa.array(lists, pa.list_(pa.float32(), 3))})
    frames = [pd.DataFrame({"score": 1.0, "embedding": each}) for each in (rows, lists)]
    with dask.config.set({"dataframe.convert-string": False}):
        frames += [
            dd.from_pandas(frames[0], 6),
            table.to_pandas(types_mapper=pd.ArrowDtype),
            pl.from_arrow(table),
            table,
        ]
        for frame in frames:
            assert_rows_equal(open_source(frame), expected)
            assert_rows_equal(open_source(frame["embedding"]), expected)


def test_vectors_that_dask_converted_to_text_are_an_error():
    with pytest.raises(ValueError, match="convert-string"):
        open_source(dd.from_pandas(pd.DataFrame({"score": 1.0, "embedding": list(VECTORS)}), 2))


def test_polars_and_pandas_frames_need_no_pyarrow():
    script = (
        "import sys; sys.modules['pyarrow'] = None\n"
        "import pandas, polars; from daskmeans.io.opening import open_source\n"
        "for library in (pandas, polars):\n"
        "    source = open_source(library.DataFrame({'a': [1, 2], 'b': [0.5, 1.5], 'c': ['x', 'y']}))\n"
        "    assert source.read((slice(0, 2),)).tolist() == [[1, 0.5], [2, 1.5]]"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


def test_nulls_that_a_dask_frame_does_not_declare(tmp_path):
    pq.write_table(pa.table({"x": [1, 3], "flag": [True, False]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": [2, None], "flag": [None, True]}), tmp_path / "1.parquet")
    expected = np.ma.masked_invalid([[1, 1], [3, 0], [2, np.nan], [np.nan, 1]])
    assert_rows_equal(open_source(dd.read_parquet(tmp_path)), expected)


@pytest.fixture(params=["merge", "sort_values", "set_index"])
def shuffled_frame(request, tmp_path):
    """A frame whose columns `x` and `weight` are equal, after a shuffle of Parquet files that Dask would merge."""
    values = np.random.default_rng(0).permutation(300)
    frame = pd.DataFrame({"x": values / 2, "key": values, "group": values % 23, **dict.fromkeys("abcdef", 0.5)})
    dd.from_pandas(frame.assign(weight=frame["x"]), 5).to_parquet(tmp_path / "left")
    left = dd.read_parquet(tmp_path / "left")
    if request.param == "merge":
        return left.drop(columns="weight").merge(
            dd.from_pandas(frame[["key"]].assign(weight=frame["x"])[::-1], 3), on="key"
        )
    return getattr(left, request.param)("group")


def test_rows_of_a_shuffled_frame_keep_their_weights_and_labels(shuffled_frame):
    source = open_source(shuffled_frame[["x", "a"]])
    weights = open_weights(shuffled_frame["weight"], source)
    np.testing.assert_array_equal(source.to_dask().compute()[:, :1], weights.to_dask().compute())
    source = open_source(shuffled_frame, feature_names=["weight", "a"])
    labels = map_frame_rows(source, lambda rows: rows[:, 0] * 2, "label", np.int32)
    result = shuffled_frame.assign(label=labels)[["x", "label"]].compute()
    assert (len(result), result["label"].dtype) == (300, np.int32)
    np.testing.assert_array_equal(result["label"], result["x"] * 2)


def test_rows_of_a_shuffled_frame_keep_their_columns_on_a_cluster(client):
    left, right = (
        dd.from_dict({"key": np.arange(200)[::step], name: np.arange(200.0)[::step]}, 4)
        for name, step in (("x", 1), ("y", -1))
    )
    source = open_source(left.merge(right, on="key"), columns=["x"])
    kept = pa.concat_tables(dask.compute(*open_kept_columns(source, ["y"]).to_delayed()))
    np.testing.assert_array_equal(source.to_dask().compute()[:, 0], kept["y"])


def test_shuffle_without_a_stable_order_is_refused():
    frame = dd.from_dict({"x": np.arange(9.0)}, 3).shuffle("x", shuffle_method="disk")
    with pytest.raises(ValueError, match="orders its rows differently"):
        open_source(frame)
