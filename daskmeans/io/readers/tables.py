"""Tables: the choice of feature columns, and their conversion to rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskmeans.io.arrays.stored import (
    AxisChunks,
    Columns,
    Selection,
    StoredArray,
    find_column_indices,
    format_names,
    mask_values,
)
from daskmeans.io.source import Metadata


class Column(NamedTuple):
    """The description of one column.

    Attributes
    ----------
    dtype
        The dtype of the values, or of the elements of a list column. Text has the object dtype.
    is_nullable
        Whether it can hold nulls.
    list_length
        The number of features in each row of a list column; None for scalars.
    skip_reason
        Why it is not a feature by default.
    error
        Why it can be neither a feature nor skipped silently.
    """

    dtype: np.dtype
    is_nullable: bool = False
    list_length: int | None = None
    skip_reason: str | None = None
    error: str | None = None

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"


@dataclass(kw_only=True, eq=False, repr=False)
class Table(ABC):
    """Named columns of equal length."""

    name: str
    schema: dict[str, Column]
    row_count: int
    row_chunks: AxisChunks
    is_in_memory: bool = False

    @abstractmethod
    def read_columns(self, rows: slice, names: Sequence[str]) -> list[np.ndarray]:
        """Return `rows` of each column, masked where null. A list column is 2-D."""

    def read_rows(self, rows: slice, names: Sequence[str], dtype: np.dtype) -> np.ndarray:
        return join_columns(self.read_columns(rows, names), dtype)

    def keep_verbatim(self, name: str) -> Table:
        """Return a table that reads the column `name` as it is stored. Only a text format converts values."""
        return self


@dataclass(kw_only=True, eq=False, repr=False)
class TableArray(StoredArray):
    """The columns `names` of `table` as a matrix."""

    table: Table
    names: tuple[str, ...]

    def read(self, selection: Selection) -> np.ndarray:
        return self.table.read_rows(selection[0], self.names, self.dtype)[:, selection[1]]

    def select_columns(self, columns: Columns, exclude: Collection[str], axis: int) -> StoredArray:
        skipped = self.metadata.skipped_columns
        array = open_table(self.table, self.metadata, self.names if columns is None else columns, exclude)
        if columns is None:
            array.metadata.skipped_columns.update(skipped)
        return array


@dataclass(kw_only=True, eq=False, repr=False)
class TableColumn(StoredArray):
    """One scalar column of `table`, of any dtype."""

    table: Table
    column: str

    def read(self, selection: Selection) -> np.ndarray:
        return self.table.read_columns(selection[0], [self.column])[0].astype(self.dtype, copy=False)


def open_table(table: Table, metadata: Metadata, columns: Columns, exclude: Collection[str]) -> TableArray:
    names, dtype, metadata = choose_features(table.name, table.schema, metadata, columns, exclude)
    feature_count = len(metadata.feature_names or ())
    return TableArray(
        name=table.name,
        shape=(table.row_count, feature_count),
        dtype=dtype,
        chunks=(table.row_chunks, feature_count),
        is_in_memory=table.is_in_memory,
        is_masked=any(table.schema[name].is_nullable for name in names),
        metadata=metadata,
        table=table,
        names=names,
    )


def open_table_column(table: Table, name: str) -> TableColumn:
    column = get_scalar_column(table.name, table.schema, name)
    return TableColumn(
        name=f"{table.name}/{name}",
        shape=(table.row_count,),
        dtype=column.dtype,
        chunks=(table.row_chunks,),
        is_in_memory=table.is_in_memory,
        is_masked=column.is_nullable,
        table=table,
        column=name,
    )


def get_scalar_column(source_name: str, schema: dict[str, Column], name: str) -> Column:
    if name not in schema or schema[name].list_length is not None:
        raise ValueError(f"{source_name} has no scalar column {name!r}. Its columns are {format_names(list(schema))}.")
    return schema[name]


def choose_features(
    source_name: str, schema: dict[str, Column], metadata: Metadata, columns: Columns, exclude: Collection[str]
) -> tuple[tuple[str, ...], np.dtype, Metadata]:
    """Return the feature columns, their common dtype, and `metadata` with the used and skipped names."""
    available = list(schema)
    skipped = {name: "excluded" for name in available if name in exclude}
    if columns is None:
        for name, column in schema.items():
            if name not in skipped and (column.skip_reason or not (column.is_numeric or column.error)):
                skipped[name] = column.skip_reason or "not numeric"
        lists = [name for name in available if name not in skipped and schema[name].list_length is not None]
        if len(lists) > 1:
            shapes = ", ".join(f"{name} ({schema[name].list_length} values)" for name in lists)
            raise ValueError(f"{source_name} has several list columns: {shapes}. Append the name of one to the path.")
        names = lists or [name for name in available if name not in skipped]
        default_reason = "the list column holds the features"
    else:
        indices = find_column_indices(source_name, available, len(available), columns, exclude)
        names = available if indices is None else [available[index] for index in indices]
        default_reason = "not selected"
    for name in names:
        if schema[name].error or not schema[name].is_numeric:
            raise ValueError(f"Column {name!r} of {source_name} {schema[name].error or 'is not numeric'}.")
    if not names:
        raise ValueError(f"{source_name} has no numeric feature column. Its columns are {format_names(available)}.")
    used = set(names)
    skipped = {name: skipped.get(name, default_reason) for name in available if name not in used}
    dtype = np.result_type(*{schema[name].dtype for name in names})
    if any(schema[name].is_nullable for name in names):
        dtype = np.result_type(dtype, np.float32)
    feature_names = tuple(feature for name in names for feature in _get_feature_names(name, schema[name]))
    return tuple(names), dtype, replace(metadata, feature_names=feature_names, skipped_columns=skipped)


def check_distinct_names(source_name: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name in dict.fromkeys(names) if names.count(name) > 1]
        raise ValueError(f"{source_name} has several columns named {format_names(repeated)}.")


def join_columns(columns: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Return 1-D and 2-D `columns` side by side, masked with NaN where they are masked."""
    pieces = [column if column.ndim == 2 else column[:, np.newaxis] for column in columns]
    is_masked = any(map(np.ma.is_masked, pieces))
    if len(pieces) == 1 and not is_masked:
        return np.asarray(pieces[0], dtype)
    values = np.empty((len(pieces[0]), sum(piece.shape[1] for piece in pieces)), dtype, order="F")
    np.concatenate([np.ma.getdata(piece) for piece in pieces], axis=1, out=values)
    return mask_values(values, np.hstack([np.ma.getmaskarray(piece) for piece in pieces])) if is_masked else values


def _get_feature_names(name: Any, column: Column) -> list[str]:
    return [name] if column.list_length is None else [f"{name}[{index}]" for index in range(column.list_length)]
