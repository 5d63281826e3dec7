"""Write one Parquet file."""

from typing import Any

import numpy as np

from daskmeans.io.atomic import open_atomic
from daskmeans.io.extras import import_extra
from daskmeans.io.writers.blocks import convert_block
from daskmeans.io.writers.destination import Destination
from daskmeans.io.writers.output import TEXT_KINDS, Output
from daskmeans.io.writers.tables import check_table, get_schema, iterate_table


def check_output(output: Output, destination: Destination) -> None:
    import_extra("pyarrow.parquet", "tables")
    check_table(output, destination)


def convert_column(column: np.ndarray) -> Any:
    """Return an Arrow array in which masked values and None are null."""
    import pyarrow as pa

    values, mask = np.ma.getdata(column), np.ma.getmaskarray(column)
    if values.dtype.kind in TEXT_KINDS:
        return pa.array(convert_block(values), pa.string(), mask=mask | np.equal(values.astype(object), np.array(None)))
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), mask=mask if mask.any() else None)


def write_output(output: Output, destination: Destination) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def convert_dtype(dtype: np.dtype) -> Any:
        return pa.string() if dtype.kind in TEXT_KINDS else pa.from_numpy_dtype(dtype)

    schema = pa.schema([(name, convert_dtype(dtype)) for name, dtype in get_schema(output, destination)])
    with open_atomic(destination.url) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for columns in iterate_table(output):
            writer.write_table(pa.table([convert_column(column) for column in columns], schema=schema))
