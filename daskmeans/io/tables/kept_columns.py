"""Columns of a table that accompany its labels, with their values and Arrow types unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any
from uuid import uuid4

import dask
import numpy as np

from daskmeans.execution.retries import call_with_retries
from daskmeans.io.features import format_names
from daskmeans.io.source import Source
from daskmeans.io.tables.arrow import pa


@dataclass(frozen=True, eq=False)
class KeptColumns:
    """The columns `schema`, an Arrow schema, of a source's `table`.

    `row_chunks` holds the lengths of the source's blocks, and `nullable_names` the columns that may have a null.
    """

    table: Any
    schema: Any
    row_chunks: tuple[int, ...]
    nullable_names: frozenset[str]

    def read(self, rows: slice) -> Any:
        """Return a range of rows as an Arrow table."""
        return call_with_retries(self.table.read_arrow, rows, self.schema)

    def to_delayed(self) -> list[Any]:
        """Return a delayed Arrow table for each of `row_chunks`."""
        ranges = [slice(*pair) for pair in pairwise([0, *accumulate(self.row_chunks)])]
        if self.table.is_graph:
            return self.table.read_arrow_lazily(ranges, self.schema)
        if self.table.is_in_memory:
            # Each worker receives its own rows, and not the whole frame.
            return [_wrap_value(self.read(rows)) for rows in ranges]
        reader = _wrap_value(self)
        return [dask.delayed(KeptColumns.read)(reader, rows) for rows in ranges]

    def take(self, indices: Any) -> Any:
        """Return the rows `indices`, in that order, as an Arrow table. Only the blocks that hold them are read."""
        indices, edges = np.asarray(indices, np.int64).ravel(), np.cumsum([0, *self.row_chunks])
        if (is_outside := (indices < 0) | (indices >= edges[-1])).any():
            raise IndexError(f"indices must be from 0 to {edges[-1] - 1}; got {indices[is_outside][0]}.")
        if not len(indices):
            return self.schema.empty_table()
        distinct, order = np.unique(indices, return_inverse=True)
        groups = [
            (block, group - edges[block])
            for block, group in enumerate(np.split(distinct, np.searchsorted(distinct, edges[1:-1])))
            if len(group)
        ]
        if self.table.is_in_memory:
            pieces = [_take_rows(self.read(slice(*edges[block : block + 2].tolist())), rows) for block, rows in groups]
        else:
            blocks = self.to_delayed()
            pieces = list(dask.compute(*(dask.delayed(_take_rows)(blocks[block], rows) for block, rows in groups)))
        return _take_rows(pa.concat_tables(pieces), order)


def open_kept_columns(source: Source, names: Sequence[str]) -> KeptColumns:
    """Open the columns `names` of a table. A CSV column that is no feature is text, so that 001 stays 001."""
    table, names = source.table, list(dict.fromkeys(names))
    if missing := [name for name in names if name not in table.schema]:
        raise ValueError(
            f"{source.name} has no column {format_names(missing)}. Its columns are {format_names(list(table.schema))}."
        )
    table = table.keep_verbatim(set(names) & set(source.skipped_columns))
    columns = table.select_schema(names).items()
    nullable_names = frozenset(name for name, column in columns if column.is_nullable or not column.is_numeric)
    return KeptColumns(table, table.get_arrow_schema(names), source.row_chunks[0], nullable_names)


def get_text_columns(source: Source) -> list[str]:
    """Return the names of the text columns of `source`, which need not be a table."""
    return [] if source.table is None else [name for name, column in source.table.schema.items() if column.is_text]


def _wrap_value(value: Any) -> Any:
    return dask.delayed(value, name=f"columns-{uuid4().hex}", traverse=False)


def _take_rows(table: Any, rows: np.ndarray) -> Any:
    try:
        return table.take(rows)
    except pa.ArrowNotImplementedError:  # View and run-end encoded types have no kernel.
        return pa.concat_tables(table.slice(row, 1) for row in rows.tolist()).combine_chunks()
