"""The files of one source as one table, whose columns are matched by name."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.discovery import map_files
from daskmeans.io.formats import FORMATS
from daskmeans.io.location import Location, split_query
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.tables.arrow import (
    ArrowBackedTable,
    convert_column,
    describe_array,
    pa,
    unify_schemas,
)
from daskmeans.io.tables.schema import EMPTY, Schema, merge_schemas
from daskmeans.io.tables.table import Table, concatenate_blocks
from daskmeans.io.versions import FileVersion

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _Part(NamedTuple):
    """One file, and the Arrow scalars of the columns that are constant in it and stored only in its path."""

    table: ArrowBackedTable
    version: FileVersion
    partition_values: dict[str, Any]
    is_hive: bool = False

    def iterate_columns(
        self, rows: slice, names: Collection[str], convert: Callable[[str, Any], Any]
    ) -> Iterator[tuple[str, Any]]:
        """Yield each of `names`, in any order, with ``convert(name, values)`` of its Arrow array."""
        subject = f"rows {rows.start}:{rows.stop} of {self.table.name}"
        with self.version.verify(), translate_errors(subject, requires_errno=True):
            if stored_names := [name for name in names if name in self.table.schema]:
                for name, values in self.table.iterate_stored(rows, stored_names):
                    yield name, convert(name, values)
            for name in names:
                if name not in self.table.schema:
                    yield name, convert(name, pa.repeat(self.partition_values.get(name), rows.stop - rows.start))

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        with self.version.verify(), translate_errors(self.table.name, requires_errno=True):
            stored = self.table.get_arrow_schema([name for name in names if name in self.table.schema])
        return pa.schema(
            stored.field(name).with_nullable(True)
            if name in self.table.schema
            else pa.field(name, pa.scalar(self.partition_values.get(name)).type)
            for name in names
        )


@dataclass(kw_only=True, eq=False, repr=False)
class FileTable(Table):
    """`parts` one after the other. A column that a file lacks is null there."""

    parts: Sequence[_Part]
    lengths: tuple[int, ...]

    @property
    def files(self) -> tuple[tuple[str, int], ...]:
        return tuple((part.table.name, part.table.row_count) for part in self.parts)

    def read_columns(self, rows: slice, schema: Schema) -> list[Any]:
        pieces: dict[str, list[Any]] = {name: [] for name in schema}
        for _, name, values in self.iterate_pieces(rows, schema):
            pieces[name].append(values)
        return list(map(concatenate_blocks, pieces.values()))

    def iterate_pieces(self, rows: slice, schema: Schema) -> Iterator[tuple[slice, str, Any]]:
        for part, overlap, target in self._find_parts(rows):
            for name, values in part.iterate_columns(overlap, schema, partial(_convert_column, schema, overlap.start)):
                yield target, name, values

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Allocate from Arrow's pool, which reuses pages that a Dask worker's ``malloc`` returns to the system."""
        return np.frombuffer(pa.allocate_buffer(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        parts = [part for part in self.parts if part.table.row_count] or self.parts[:1]
        return unify_schemas(self.name, [part.get_arrow_schema(names) for part in parts])

    def read_arrow(self, rows: slice, arrow_schema: Any) -> Any:
        def cast_column(name: str, values: Any) -> Any:
            return values.cast(arrow_schema.field(name).type)

        parts = self._find_parts(rows)
        return pa.concat_tables(
            pa.table(dict(part.iterate_columns(overlap, arrow_schema.names, cast_column)), arrow_schema)
            for part, overlap, _ in parts
        )

    def keep_verbatim(self, names: Collection[str]) -> Self:
        parts = [part._replace(table=part.table.keep_verbatim(names)) for part in self.parts]
        return replace(self, parts=parts, schema=_merge_parts(parts))

    def _find_parts(self, rows: slice) -> list[tuple[_Part, slice, slice]]:
        """Return each part that `rows` overlaps, with the overlap within the part and within `rows`."""
        overlaps = list(intersect_chunks(self.lengths, rows)) or [(0, slice(0, 0), slice(0, 0))]
        return [(self.parts[index], overlap, target) for index, overlap, target in overlaps]


def _convert_column(schema: Schema, first_row: int, name: str, values: Any) -> Any:
    return convert_column(values, schema[name], name, first_row)


def open_file_table(name: str, locations: Sequence[Location]) -> FileTable:
    files = [file for location in locations for file in _list_files(location)]
    parts = map_files(lambda file: _open_part(*file), files, files[0][0])
    if not any(location.format == "delta" for location in locations):
        parts = _add_hive_partitions(parts)
    tables = [part.table for part in parts]
    named = next((table for table in tables if table.has_names and table.row_count), None)
    if named and (unnamed := next((table for table in tables if not table.has_names), None)):
        raise ValueError(f"{named.name} has column names, but {unnamed.name} has none.")
    return FileTable(
        name=tables[0].name if len(tables) == 1 else name,
        format=tables[0].format,
        schema=_merge_parts(parts),
        row_count=sum(table.row_count for table in tables),
        row_chunks=tuple(size for table in tables for size in np.atleast_1d(table.row_chunks).tolist() if size) or (0,),
        has_names=all(table.has_names for table in tables),
        notes=next((table.notes for table in tables if table.notes), ()),
        opening_passes=max(table.opening_passes for table in tables),
        parts=parts,
        lengths=tuple(table.row_count for table in tables),
    )


def _list_files(location: Location) -> list[tuple[str, str, dict[str, Any]]]:
    """Return the URL, format and partition values of each file of `location`."""
    if location.format != "delta":
        return [(location.url, str(location.format), {})]
    with translate_errors(location.url):
        return [(url, "parquet", values) for url, values in FORMATS["delta"].load_reader()(location.url).items()]


def _open_part(url: str, format_name: str, partition_values: dict[str, Any]) -> _Part:
    version = FileVersion.from_url(url)
    with translate_errors(url, requires_errno=True):
        return _Part(FORMATS[format_name].load_reader()(url), version, partition_values)


def _add_hive_partitions(parts: list[_Part]) -> list[_Part]:
    """Return `parts` with a column for each directory name of the form ``key=value``. It holds integers or text."""
    paths = [PurePosixPath(split_query(part.table.name)[0]) for part in parts]
    pairs = ([name.partition("=") for name in path.parent.parts if "=" in name] for path in paths)
    keys = [{unquote(key): unquote(value) for key, _, value in parts} for parts in pairs]
    columns = {}
    for name in dict.fromkeys(name for values in keys for name in values):
        texts = [None if (text := values.get(name, _HIVE_NULL)) == _HIVE_NULL else text for values in keys]
        are_integers = all(text is None or (text.isdecimal() and str(int(text)) == text[:18]) for text in texts)
        columns[name] = pa.array(texts, pa.string()).cast(pa.int64() if are_integers else pa.string())
    return [
        part._replace(partition_values={name: values[index] for name, values in columns.items()}, is_hive=True)
        for index, part in enumerate(parts)
    ]


def _merge_parts(parts: Sequence[_Part]) -> Schema:
    # A file without rows may not reveal its column types.
    parts = [part for part in parts if part.table.row_count] or parts[:1]
    schemas = [dict(part.table.schema) for part in parts]
    for part, schema in zip(parts, schemas, strict=True):
        for name, value in part.partition_values.items():
            column = describe_array(pa.repeat(value, 1))
            schema.setdefault(
                name, column._replace(skip_reason="partition key") if part.is_hive and column != EMPTY else column
            )
    return merge_schemas(schemas, [part.table.name for part in parts])
