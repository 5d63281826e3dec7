"""Dask DataFrames. Each partition is read as a pandas frame, whatever dtypes the frame declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.utils import get_default_shuffle_method

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.tables.arrow import describe_type, pa, unify_schemas
from daskmeans.io.tables.frames import FrameTable, append_index, name_columns, open_frame_table
from daskmeans.io.tables.schema import OPAQUE, Column, Schema, mark_row_index, merge_schemas
from daskmeans.io.tables.table import Table, concatenate_blocks

_NAME = "Dask DataFrame"
UNREAD = OPAQUE._replace(skip_reason="not selected")
"""A column that opening did not read."""


@dataclass(kw_only=True, eq=False, repr=False)
class DaskTable(Table):
    """`frame` has the keys of `schema` as its column names, and `row_chunks` holds its partitions' lengths.

    `feature_schema` describes the columns that are the features, once they are chosen.
    """

    frame: Any
    row_chunks: tuple[int, ...]
    feature_schema: Schema = field(default_factory=dict)

    is_graph: ClassVar[bool] = True

    def read_columns(self, rows: slice, schema: Schema) -> list[Any]:
        partitions = list_partitions(self.frame[list(schema)])
        overlaps = intersect_chunks(self.row_chunks, rows)
        tasks = [
            dask.delayed(_read_columns)(partitions[index], overlap, _Literal(schema)) for index, overlap, _ in overlaps
        ]
        return [concatenate_blocks(pieces) for pieces in zip(*dask.compute(*tasks), strict=True)]

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        """Cost a pass over the columns `names`, because the partitions' types can differ from the declared ones."""
        frame = self.frame[list(names)]
        tasks = [dask.delayed(_get_arrow_schema)(partition) for partition in list_partitions(frame)]
        found = unify_schemas(_NAME, dask.compute(*tasks))
        return pa.schema(
            item.with_type(pa.from_numpy_dtype(dtype)) if _has_hidden_nulls(dtype, describe_type(item.type)) else item
            for item, dtype in zip(found, frame.dtypes, strict=True)
        )

    def read_arrow(self, rows: slice, arrow_schema: Any) -> Any:
        return self.read_arrow_lazily([rows], arrow_schema)[0].compute()

    def read_arrow_lazily(self, ranges: Sequence[slice], arrow_schema: Any) -> list[Any]:
        """Return a delayed Arrow table for each range of rows."""
        partitions = list_partitions(self.frame[arrow_schema.names])
        return [
            dask.delayed(_concatenate_tables)(
                [
                    dask.delayed(_read_arrow)(partitions[index], overlap, arrow_schema)
                    for index, overlap, _ in intersect_chunks(self.row_chunks, rows)
                ],
                arrow_schema,
            )
            for rows in ranges
        ]

    def to_dask_array(self, schema: Schema, dtype: np.dtype, row_shape: tuple[int, ...]) -> da.Array:
        """Return the columns `schema` with one block per partition. An empty `row_shape` selects one scalar column."""
        meta = np.empty((0,) * (1 + len(row_shape)), dtype)
        blocks = [
            da.from_delayed(
                dask.delayed(_convert_partition)(partition, _Literal(schema), dtype if row_shape else None, length),
                (length, *row_shape),
                meta=np.ma.asanyarray(meta) if any(column.is_nullable for column in schema.values()) else meta,
            )
            for partition, length in zip(list_partitions(self.frame[list(schema)]), self.row_chunks, strict=True)
        ]
        return da.concatenate(blocks)

    def map_rows(self, function: Callable[[Any], np.ndarray], row_dtype: np.dtype, name: str, dtype: np.dtype) -> Any:
        """Return `function` of each partition's features, as a Dask Series with the frame's index."""
        mapper = _RowMapper(function, self.feature_schema, row_dtype, name, dtype)
        return self.frame[list(self.feature_schema)].map_partitions(mapper, meta=(name, dtype), enforce_metadata=False)


class _Literal:
    """A value that Dask passes to a task without searching it for collections."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(eq=False)
class _RowMapper:
    function: Callable[[Any], np.ndarray]
    schema: Schema
    row_dtype: np.dtype
    name: str
    dtype: np.dtype
    token: str = field(default_factory=lambda: uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token  # Hashing `function` would pickle the centers.

    def __call__(self, partition: Any) -> Any:
        rows = _wrap_partition(partition).read_rows(slice(0, len(partition)), self.schema, self.row_dtype)
        return pd.Series(self.function(rows) if len(partition) else [], partition.index, self.dtype, self.name)


def open_dask_table(frame: Any, names: Sequence[Any] | None = None) -> DaskTable:
    """Count and describe the rows of each partition, which costs a pass over the columns `names` or all columns."""
    frame, has_names = name_columns(frame, _NAME)
    frame, index_names = append_index(frame)
    is_subset = names is not None and set(names) <= set(frame.columns)
    described = frame[list(dict.fromkeys(names or ()))] if is_subset else frame
    results = dask.compute(*map(dask.delayed(_describe_partition), list_partitions(described)))
    lengths = tuple(length for length, _ in results)
    schemas = {f"partition {index}": schema.value for index, (length, schema) in enumerate(results) if length}
    schemas = schemas or {"": results[0][1].value}
    for schema in schemas.values():
        for name, dtype in described.dtypes.items():
            if _has_hidden_nulls(dtype, schema[name]):
                schema[name] = schema[name]._replace(is_nullable=True)
    found = merge_schemas(list(schemas.values()), list(schemas))
    unread = {name: UNREAD._replace(is_text=isinstance(dtype, pd.StringDtype)) for name, dtype in frame.dtypes.items()}
    return DaskTable(
        name=_NAME,
        format=_NAME,
        schema=mark_row_index(unread | found, index_names),
        row_count=sum(lengths),
        row_chunks=lengths,
        has_names=has_names,
        opening_passes=1.0,
        frame=frame,
    )


def list_partitions(frame: Any) -> list[Any]:
    """Return the delayed partitions of `frame`, with the same rows in the same order for any choice of its columns.

    Two of Dask's defaults break this: its tuning merges partitions by the width of the columns, and its shuffle on
    disk orders rows as their tasks finish.
    """
    method = get_default_shuffle_method()
    with dask.config.set(
        {"optimization.tune.active": False, "dataframe.shuffle.method": method.replace("disk", "tasks")}
    ):
        optimized = frame.optimize()
        if any(type(node).__name__ == "DiskShuffle" for node in optimized.expr.walk()):
            raise ValueError(
                f'The {_NAME} is shuffled with shuffle_method="disk", which orders its rows differently in each pass. '
                'Use the default or "tasks", or persist the frame.'
            )
        return optimized.to_delayed(optimize_graph=False)


def _has_hidden_nulls(declared_dtype: Any, column: Column) -> bool:
    """Whether a partition holds as floats what the frame declares as integers, as pandas does if it has a null."""
    return isinstance(declared_dtype, np.dtype) and declared_dtype.kind in "iu" and column.dtype.kind == "f"


def _wrap_partition(partition: Any) -> FrameTable:
    schema: Any = dict.fromkeys(partition.columns)
    return FrameTable(name=_NAME, format=_NAME, schema=schema, row_count=len(partition), row_chunks=1, frame=partition)


def _describe_partition(partition: Any) -> tuple[int, _Literal]:
    return len(partition), _Literal(open_frame_table(partition.reset_index(drop=True), _NAME).schema)


def _read_columns(partition: Any, rows: slice, schema: _Literal) -> list[Any]:
    return _wrap_partition(partition).read_columns(rows, schema.value)


def _convert_partition(partition: Any, schema: _Literal, dtype: np.dtype | None, length: int) -> Any:
    if len(partition) != length:
        raise ValueError(f"A partition of the {_NAME} has {len(partition)} rows, but had {length} when it was opened.")
    table, rows = _wrap_partition(partition), slice(0, length)
    return table.read_columns(rows, schema.value)[0] if dtype is None else table.read_rows(rows, schema.value, dtype)


def _get_arrow_schema(partition: Any) -> Any:
    return _wrap_partition(partition).get_arrow_schema(list(partition.columns))


def _read_arrow(partition: Any, rows: slice, arrow_schema: Any) -> Any:
    return _wrap_partition(partition).read_arrow(rows, arrow_schema)


def _concatenate_tables(tables: list[Any], arrow_schema: Any) -> Any:
    return pa.concat_tables(tables) if tables else arrow_schema.empty_table()
