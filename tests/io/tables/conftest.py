import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.io.reading import make_values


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


@pytest.fixture(
    params=[
        "pandas",
        "polars",
        "lazy polars",
        "pyarrow",
        "dask",
        "parquet",
        "parquet directory",
        "feather",
        "csv",
        "tsv",
        "csv.gz",
    ]
)
def table(request, small_blocks, frame, tmp_path):
    """`frame` as an object of each library, or as a path in each format."""
    path = tmp_path / f"table.{request.param.split()[0]}"
    match request.param:
        case "pandas":
            return frame
        case "polars":
            return pl.from_pandas(frame)
        case "lazy polars":
            return pl.from_pandas(frame).lazy()
        case "pyarrow":
            return pa.Table.from_pandas(frame)
        case "dask":
            return dd.from_pandas(frame, npartitions=4)
        case "parquet":
            frame.to_parquet(path, row_group_size=70)
        case "parquet directory":
            dd.from_pandas(frame, npartitions=11).to_parquet(path)
        case "feather":
            frame.to_feather(path, chunksize=70)
        case _:
            frame.to_csv(path, sep="\t" if request.param == "tsv" else ",")
    return path
