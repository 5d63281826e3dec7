"""The columns of a source that `keep_columns` names, as columns of an output."""

import posixpath
import uuid
from collections.abc import Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from daskmeans.io.opening import open_column
from daskmeans.io.source import Source
from daskmeans.io.writers.columns import Column, Encoding

VECTOR_NAME = "vector"
"""The name of the features of a dense source that is no table. The name of their array serves too."""


def open_columns(source: Source, X: Any, names: Sequence[str]) -> dict[str, Column]:
    """Return lazy columns with the rows of `source`, which was opened from `X`."""
    if source.table is not None:
        from daskmeans.io.tables.kept_columns import open_kept_columns

        kept = open_kept_columns(source, names)
        arrays = _split_tables(kept.to_delayed(), kept.row_chunks, names)
        lengths = {source.vector_column: source.feature_count}
        return {
            field.name: Column(
                arrays[field.name],
                Encoding.from_arrow(field.type, field.name in kept.nullable_names, lengths.get(field.name)),
            )
            for field in kept.schema
        }
    columns = {}
    for name in names:
        if name not in (VECTOR_NAME, posixpath.basename(source.name)):
            columns[name] = Column.from_array(open_column(source.name if X is None else X, name, source))
        elif source.is_sparse:
            raise ValueError(f"keep_columns cannot include {name!r}: the features of {source.name} are sparse.")
        else:
            columns[name] = Column.from_array(source.to_dask(), len(source.row_shape))
    return columns


def take_rows(source: Source, columns: dict[str, Column], indices: np.ndarray) -> dict[str, Column]:
    """Return the rows `indices`, flat and in any order, of the result of ``open_columns``."""
    if source.table is not None:
        from daskmeans.io.tables.kept_columns import open_kept_columns

        table = open_kept_columns(source, list(columns)).take(indices)
        delayed = dask.delayed(table, name=f"rows-{uuid.uuid4().hex}", traverse=False)
        arrays = _split_tables([delayed], (len(table),), list(columns))
    elif len(indices):
        points = np.unravel_index(indices, source.row_shape)
        arrays = {name: column.values.vindex[points] for name, column in columns.items()}
    else:
        arrays = {name: np.empty((0, *item.encoding.item_shape), item.encoding.dtype) for name, item in columns.items()}
    return {name: replace(column, values=arrays[name]) for name, column in columns.items()}


def _split_tables(tables: Sequence[Any], row_chunks: Sequence[int], names: Sequence[str]) -> dict[str, Any]:
    """Return Dask arrays whose blocks are the Arrow columns of delayed `tables`, so they share one read per block."""
    arrays = {}
    for name in names:
        key = f"column-{uuid.uuid4().hex}"
        layer: dict[Any, Task] = {
            (key, index): Task((key, index), getitem, TaskRef(table.key), name) for index, table in enumerate(tables)
        }
        graph = HighLevelGraph.from_collections(key, layer, tables)
        arrays[name] = da.Array(graph, key, (tuple(row_chunks),), dtype=object)
    return arrays
