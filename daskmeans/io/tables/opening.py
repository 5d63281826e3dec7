"""Opening of table files and data frames as arrays. A table's libraries are imported only to read one."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from daskmeans.io.arrays.alignment import Opened
from daskmeans.io.arrays.chunking import coalesce_chunks
from daskmeans.io.arrays.dask_graph import GraphArray
from daskmeans.io.arrays.stored import Columns, open_memory_array
from daskmeans.io.features import FeatureNames, format_names, group_features
from daskmeans.io.location import Location
from daskmeans.io.source import BLOCK_BYTES, Metadata, Source
from daskmeans.io.tables.selection import choose_features
from daskmeans.io.tables.table import Table, TableArray, TableColumn

# A stored value of a CSR matrix takes a float64 and an index.
_SPARSE_VALUE_BYTES = 12
# Above this share of stored values, the dense kernels are faster.
_MAX_SPARSE_DENSITY = 0.1


def open_table_files(
    name: str,
    locations: Sequence[Location],
    columns: Columns,
    exclude: Collection[str],
    feature_names: FeatureNames = None,
) -> Opened:
    """Open the files of the source `name`, all of which are tables."""
    from daskmeans.io.tables.files import open_file_table

    first = locations[0]
    if first.name and columns is not None:
        raise ValueError(f"{first} already names the column {first.name!r}; got columns={columns!r} too.")
    if other := next((location for location in locations if location.name != first.name), None):
        raise ValueError(f"{first} and {other} do not name the same column.")
    table = open_file_table(name, locations)
    return _select_features(table, [first.name] if first.name else columns, exclude, feature_names)


def is_frame(data: Any) -> bool:
    """Whether `data` is a data frame or a single column of a library that narwhals supports, or of Dask."""
    package = type(data).__module__.partition(".")[0]
    if package in ("builtins", "numpy"):
        return False
    if package == "pyarrow":
        return hasattr(data, "slice")
    if _is_dask(data):
        return True
    import narwhals as nw

    return (
        nw.dependencies.is_pandas_dataframe(data)
        or nw.from_native(data, allow_series=True, pass_through=True) is not data
    )


def _is_dask(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame | module.Series)


def open_frame(data: Any, columns: Columns, exclude: Collection[str], feature_names: FeatureNames = None) -> Opened:
    """Open an object for which ``is_frame`` holds. A column of scalars gives a 1-D array."""
    from daskmeans.io.tables.frames import convert_to_frame, open_frame_table

    frame, is_column, is_named = convert_to_frame(data)
    if _is_dask(frame):
        from daskmeans.io.tables.dask_frames import open_dask_table

        needed = (
            columns if columns is not None or feature_names is None else [n for n, _ in group_features(feature_names)]
        )
        table: Table = open_dask_table(frame, needed)
    else:
        table = open_frame_table(frame, type(data).__name__)
    table.has_names &= is_named
    if not is_column:
        return _select_features(table, columns, exclude, feature_names)
    name, column = next(iter(table.schema.items()))
    if column.vector_length is not None:
        return _select_features(table, [name], (), feature_names)
    opened = open_table_column(table, name, is_verbatim=True)
    return (
        opened if isinstance(opened, GraphArray) else open_memory_array(opened.read_all(), table.name, is_numeric=False)
    )


def reselect_features(
    opened: Opened, columns: Columns, exclude: Collection[str], feature_names: FeatureNames = None
) -> Opened:
    """Apply further choices to an opened table. Columns that the caller listed before remain the only candidates."""
    if not isinstance(opened, TableArray) or (columns is None and not exclude and feature_names is None):
        return opened
    columns = list(opened.schema) if columns is None and opened.is_explicit else columns
    excluded = [name for name, reason in opened.metadata.skipped_columns.items() if reason == "excluded"]
    return _select_features(opened.table, columns, [*excluded, *exclude], feature_names)


def open_table_column(table: Any, name: str, is_verbatim: bool = False) -> Opened:
    """Open one scalar column of any dtype. If `is_verbatim`, a CSV column is text, so that 001 stays 001."""
    if name not in table.schema or table.schema[name].vector_length is not None:
        raise ValueError(
            f"{table.name} has no scalar column {name!r}. Its columns are {format_names(list(table.schema))}."
        )
    table = table.keep_verbatim([name]) if is_verbatim else table
    if table.is_graph:
        from daskmeans.io.tables.dask_frames import UNREAD, open_dask_table

        table = (
            open_dask_table(table.frame, [name])
            if table.schema[name].dtype == UNREAD.dtype and not table.schema[name].is_text
            else table
        )
    column = table.schema[name]
    if column.error and not is_verbatim:
        raise ValueError(f"Column {name!r} of {table.name} {column.error}.")
    if table.is_graph:
        return GraphArray(name, table.to_dask_array({name: column}, column.dtype, ()))
    return TableColumn(
        name=f"{table.name}/{name}",
        shape=(table.row_count,),
        dtype=column.dtype,
        chunks=(table.row_chunks,),
        is_in_memory=table.is_in_memory,
        is_masked=column.is_nullable and column.is_numeric,
        table=table,
        column=name,
    )


def map_frame_rows(source: Source, function: Callable[[Any], np.ndarray], name: str, dtype: Any) -> Any:
    """Return one value per row of a Dask DataFrame, as a Series that ``frame.assign`` accepts; else None.

    `function` receives the rows of one partition as a matrix, masked where null, and returns a vector of `dtype`.
    The Series derives from the frame's own expression, so that both share one computation and one row order.
    """
    if source.table is None or not source.table.is_graph:
        return None
    return source.table.map_rows(function, source.dtype, name, np.dtype(dtype))


def _select_features(table: Any, columns: Columns, exclude: Collection[str], feature_names: FeatureNames) -> Opened:
    choice = choose_features(table, columns, exclude, feature_names)
    names, schema = choice.feature_names, choice.schema
    metadata = Metadata(
        format=table.format,
        feature_names=names if table.has_names else None,
        skipped_columns=choice.skipped_columns,
        files=table.files,
        notes=table.notes + choice.notes,
        opening_passes=table.opening_passes,
        table=table,
    )
    shape, row_chunks = (table.row_count, len(names)), table.row_chunks
    stored_count = next(iter(schema.values())).sparse_value_count if len(schema) == 1 else None
    sparse_bytes = None
    if (
        stored_count is not None
        and stored_count < _MAX_SPARSE_DENSITY * shape[0] * shape[1]
        and not table.is_in_memory
        and not table.is_graph
    ):
        sparse_bytes = max(stored_count, shape[0]) * _SPARSE_VALUE_BYTES
        row_chunks = coalesce_chunks(shape[0], row_chunks, max(BLOCK_BYTES * shape[0] // sparse_bytes, 1))
    else:
        schema = {name: column._replace(sparse_value_count=None) for name, column in schema.items()}
    if table.is_graph:
        table.feature_schema = schema
        array = table.to_dask_array(schema, choice.dtype, shape[1:])
        return GraphArray(table.name, array, metadata)
    return TableArray(
        name=table.name,
        shape=shape,
        dtype=choice.dtype,
        chunks=(row_chunks, shape[1]),
        is_in_memory=table.is_in_memory,
        is_masked=choice.is_nullable,
        sparse_bytes=sparse_bytes,
        metadata=metadata,
        table=table,
        schema=schema,
        is_explicit=columns is not None,
    )
