"""The interface of tables, and its adapters to ``StoredArray``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from daskmeans.io.arrays.stored import AxisChunks, Selection, StoredArray, mask_values
from daskmeans.io.tables.schema import Schema


@dataclass(kw_only=True, eq=False, repr=False)
class Table(ABC):
    """Named columns of equal length.

    Attributes
    ----------
    has_names
        False if the keys of `schema` are only positions, as in a CSV file without a header.
    format, notes, opening_passes
        As in ``Metadata``.
    """

    name: str
    format: str
    schema: Schema
    row_count: int
    row_chunks: AxisChunks
    is_in_memory: bool = False
    has_names: bool = True
    notes: tuple[str, ...] = ()
    opening_passes: float = 0.0

    is_graph: ClassVar[bool] = False
    """Whether a Dask graph computes the rows."""

    @property
    def files(self) -> tuple[tuple[str, int], ...]:
        """The URL and row count of each file that the table reads."""
        return ()

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(url for url, _ in self.files)

    @abstractmethod
    def read_columns(self, rows: slice, schema: Schema) -> list[Any]:
        """Return `rows` of the columns of `schema` in its dtypes, masked where null. A vector column is 2-D."""

    def read_rows(self, rows: slice, schema: Schema, dtype: np.dtype) -> Any:
        """Return `rows` of the numeric columns of `schema` side by side."""
        return join_columns(self.read_columns(rows, schema), dtype)

    @abstractmethod
    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        """Return the Arrow types in which the columns `names` are stored."""

    @abstractmethod
    def read_arrow(self, rows: slice, arrow_schema: Any) -> Any:
        """Return `rows` of the columns of `arrow_schema` as an Arrow table of that schema."""

    def keep_verbatim(self, names: Collection[str]) -> Self:
        """Return a table that reads the columns `names` as they are stored. Only a text format converts values."""
        return self

    def select_schema(self, names: Sequence[str]) -> Schema:
        return {name: self.schema[name] for name in names}


@dataclass(kw_only=True, eq=False, repr=False)
class TableArray(StoredArray):
    """The columns `schema` of `table` as a matrix. `is_explicit` is whether the caller listed them."""

    table: Table
    schema: Schema
    is_explicit: bool

    def read(self, selection: Selection) -> Any:
        rows = self.table.read_rows(selection[0], self.schema, self.dtype)
        return rows if selection[1] == slice(0, self.shape[1]) else rows[:, selection[1]]


@dataclass(kw_only=True, eq=False, repr=False)
class TableColumn(StoredArray):
    """The scalar column `column` of `table`, of any dtype."""

    table: Table
    column: str

    def read(self, selection: Selection) -> np.ndarray:
        return self.table.read_columns(selection[0], self.table.select_schema([self.column]))[0]


def concatenate_blocks(blocks: Sequence[Any]) -> Any:
    """Return arrays, masked arrays or CSR matrices one below the other."""
    if len(blocks) == 1:
        return blocks[0]
    if not isinstance(blocks[0], np.ndarray):
        from scipy.sparse import vstack

        return vstack(blocks, format="csr")
    return (np.ma if any(map(np.ma.isMaskedArray, blocks)) else np).concatenate(blocks)


def join_columns(columns: list[Any], dtype: np.dtype, allocate: Callable[..., np.ndarray] = np.empty) -> Any:
    """Return 1-D and 2-D `columns` side by side, masked with NaN where they are masked.

    `allocate` takes a shape and a dtype, and returns a C-contiguous array.
    """
    if not isinstance(columns[0], np.ndarray):
        return columns[0]  # A column of sparse vectors is the only feature column.
    pieces = [column if column.ndim == 2 else column[:, np.newaxis] for column in columns]
    is_masked = any(map(np.ma.is_masked, pieces))
    if len(pieces) == 1 and not is_masked:
        return (pieces[0].data if np.ma.isMaskedArray(pieces[0]) else pieces[0]).astype(dtype, copy=False)
    values = allocate((sum(piece.shape[1] for piece in pieces), len(pieces[0])), dtype).T
    np.concatenate([np.ma.getdata(piece) for piece in pieces], axis=1, out=values, casting="unsafe")
    return mask_values(values, np.hstack([np.ma.getmaskarray(piece) for piece in pieces])) if is_masked else values
