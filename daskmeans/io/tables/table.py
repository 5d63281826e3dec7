"""The interface of tables, and its adapters to ``StoredArray``."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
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
        """Return `rows` of the numeric columns of `schema` side by side, masked over NaN where null."""
        if len(schema) == 1:
            (values,) = self.read_columns(rows, schema)
            values = values if values.ndim == 2 else values[:, np.newaxis]
            if np.ma.isMaskedArray(values):
                return mask_values(values.data.astype(dtype), np.ma.getmaskarray(values))
            return values.astype(dtype, copy=False)
        edges = [0, *accumulate(column.vector_length or 1 for column in schema.values())]
        spans = dict(zip(schema, starmap(slice, pairwise(edges)), strict=True))
        # Column-major order makes the copy of each column contiguous.
        result = self.allocate((edges[-1], rows.stop - rows.start), dtype).T
        mask = None
        for target, name, values in self.iterate_pieces(rows, schema):
            values = values if values.ndim == 2 else values[:, np.newaxis]
            result[target, spans[name]] = np.ma.getdata(values)
            if np.ma.is_masked(values):
                mask = np.zeros_like(result, bool) if mask is None else mask
                mask[target, spans[name]] = values.mask
        return result if mask is None else mask_values(result, mask)

    def iterate_pieces(self, rows: slice, schema: Schema) -> Iterator[tuple[slice, str, Any]]:
        """Yield the values of ``read_columns`` in pieces, each with its range within `rows` and its column."""
        for name, values in zip(schema, self.read_columns(rows, schema), strict=True):
            yield slice(None), name, values

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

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
