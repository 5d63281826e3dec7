"""Parquet files, read by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.arrays.stored import format_selection
from daskmeans.io.extras import import_extra
from daskmeans.io.location import is_local
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers.arrow import convert_column, get_numpy_dtype, is_list_type, pa
from daskmeans.io.readers.raw import open_file
from daskmeans.io.readers.tables import Column, Table, check_distinct_names

pq = import_extra("pyarrow.parquet", "tables")


@dataclass(kw_only=True, eq=False, repr=False)
class ParquetTable(Table):
    """`name` is the file's URL, and `row_chunks` holds the sizes of its row groups."""

    def read_columns(self, rows: slice, names: Sequence[str]) -> list[np.ndarray]:
        overlaps = list(intersect_chunks(self.row_chunks, rows))
        with _open_parquet(self.name, f"rows {format_selection((rows,))} of {self.name}") as file:
            table = file.read_row_groups([index for index, *_ in overlaps], list(set(names)), use_threads=False)
            table = table.slice(overlaps[0][1].start if overlaps else 0, rows.stop - rows.start)
            return [convert_column(table[name], self.schema[name], name, rows.start) for name in names]


@contextmanager
def _open_parquet(url: str, subject: str) -> Iterator[Any]:
    with (
        translate_errors(subject, requires_errno=True),
        nullcontext(url) if is_local(url) else open_file(url) as source,
        pq.ParquetFile(source, pre_buffer=not is_local(url), page_checksum_verification=True) as file,
    ):
        yield file


def open_parquet(url: str) -> ParquetTable:
    with _open_parquet(url, url) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        arrow_schema = file.schema_arrow
        check_distinct_names("it", arrow_schema.names)
        index_names = (arrow_schema.pandas_metadata or {}).get("index_columns", ())
        leaves = {file.schema.column(index).path: index for index in range(file.metadata.num_columns)}
        schema = {}
        for field in arrow_schema:
            if not is_list_type(field.type):
                dtype = get_numpy_dtype(field.type)
                column = Column(
                    dtype, dtype.kind == "f" or (dtype.kind in "biu" and _has_nulls(groups, leaves.get(field.name)))
                )
            elif (dtype := get_numpy_dtype(field.type.value_type)).kind in "biuf":
                leaf = next((index for path, index in leaves.items() if path.startswith(f"{field.name}.")), None)
                column = Column(
                    dtype, dtype.kind == "f" or _has_nulls(groups, leaf), _find_list_length(file, field, leaf)
                )
            else:
                column = Column(dtype)
            schema[field.name] = column._replace(skip_reason="row index") if field.name in index_names else column
    sizes = tuple(group.num_rows for group in groups)
    return ParquetTable(name=url, schema=schema, row_count=sum(sizes), row_chunks=sizes or (0,))


def _has_nulls(groups: list[Any], leaf: int | None) -> bool:
    """Whether a column can hold nulls, which widen an integer dtype to floating point."""
    if leaf is None:
        return True
    statistics = (group.column(leaf).statistics for group in groups)
    return not all(item is not None and item.has_null_count and item.null_count == 0 for item in statistics)


def _find_list_length(file: Any, field: Any, leaf: int | None) -> int:
    """Return the length of a list column's rows, from metadata if possible, or else from its first non-null row."""
    if isinstance(field.type, pa.FixedSizeListType):
        return field.type.list_size
    if leaf is not None and file.num_row_groups and (group := file.metadata.row_group(0)).num_rows:
        length, remainder = divmod(group.column(leaf).num_values, group.num_rows)
        if not remainder and not _has_nulls([group], leaf):
            return length
    for batch in file.iter_batches(64, columns=[field.name], use_threads=False):
        for row in batch.column(0):
            if row.is_valid:
                return len(row)
    return 0
