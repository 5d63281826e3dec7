import pickle
from datetime import UTC, datetime
from decimal import Decimal

import dask
import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskmeans.io.opening import open_source
from daskmeans.io.tables.kept_columns import get_text_columns, open_kept_columns

ROWS = range(200)
TABLE = pa.table(
    {
        "price": pa.array([Decimal(10**20 + row) / 100 for row in ROWS], pa.decimal128(24, 2)),
        "time": pa.array([datetime.fromtimestamp(row, UTC) for row in ROWS], pa.timestamp("us", "Asia/Tokyo")),
        "digest": pa.array([bytes([row, 0]) for row in ROWS], pa.large_binary()),
        "key": pa.array([None if row == 150 else 2**63 + row for row in ROWS], pa.uint64()),
        "count": pa.array(ROWS, pa.int16()),
        "embedding": pa.array([[row, 0.5] for row in ROWS], pa.list_(pa.float32(), 2)),
    }
)


@pytest.mark.parametrize("kind", ["pyarrow", "polars", "pandas", "dask", "parquet"])
def test_values_and_types_are_unchanged(small_blocks, tmp_path, kind):
    frame = TABLE.to_pandas(types_mapper=pd.ArrowDtype)
    for start in range(0, 200, 50):
        pq.write_table(TABLE[start : start + 50], tmp_path / f"{start}.parquet", row_group_size=20)
    inputs = {"pyarrow": TABLE, "polars": pl.from_arrow(TABLE), "pandas": frame, "dask": dd.from_pandas(frame, 7)}
    source = open_source(inputs.get(kind, tmp_path))
    kept = open_kept_columns(source, TABLE.column_names)
    blocks = dask.compute(*kept.to_delayed())
    assert tuple(map(len, blocks)) == kept.row_chunks == source.row_chunks[0]
    assert len(blocks) > 1
    assert pa.concat_tables(blocks) == TABLE
    assert kept.take([199, 0, 150, 0]) == TABLE.take([199, 0, 150, 0])
    assert pickle.loads(pickle.dumps(kept)).read(slice(45, 160)) == TABLE[45:160]
    assert kept.nullable_names & {"key", "count"} == {"key"}


def test_text_of_every_kind_of_table(table, frame):
    source = open_source(table)
    assert get_text_columns(source) == ["city"]
    rows = open_kept_columns(source, ["city", "income", "city"]).take([299, 3])
    assert rows.to_pydict() == frame.loc[[299, 3], ["city", "income"]].to_dict("list")


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda frame: dd.from_pandas(frame, 3)])
def test_named_index_and_text_beside_the_features_of_a_model(frame, convert):
    data = convert(frame.rename(columns={"customer_id": "customer"}).set_index("customer"))
    assert open_source(data).skipped_columns["customer"] == "row index"
    source = open_source(data, feature_names=["income"])
    assert get_text_columns(source) == ["city"]
    assert open_kept_columns(source, ["customer"]).take([7]).to_pydict() == {"customer": [1007]}


def test_csv_identifiers_are_text(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n001,1.5\nNA,2\n,3\n")
    source = open_source(tmp_path / "a.csv")
    assert open_kept_columns(source, ["id", "x"]).read(slice(0, 3)).to_pydict() == {
        "id": ["001", "NA", None],
        "x": [1.5, 2, 3],
    }
    with pytest.raises(ValueError, match=r"no column 'y'\. Its columns are 'id', 'x'"):
        open_kept_columns(source, ["y"])
    with pytest.raises(IndexError, match="from 0 to 2; got -1"):
        open_kept_columns(source, ["x"]).take([-1])


def test_types_of_a_dask_frame_hold_every_partition(tmp_path):
    parts = [{"key": [1, 2], "price": [None, None]}, {"key": [3, None], "price": [Decimal("1.25"), Decimal("100.5")]}]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(
            lambda part: pd.DataFrame(part).assign(x=0.5),
            parts,
            meta={"key": "i8", "price": object, "x": "f8"},
            enforce_metadata=False,
        )
    kept = open_kept_columns(open_source(frame, columns=["x"]), ["key", "price"])
    assert kept.schema.types == [pa.int64(), pa.decimal128(5, 2)]
    assert kept.read(slice(1, 4)).to_pydict() == {"key": [2, 3, None], "price": [None, *parts[1]["price"]]}
