"""Parquet files, read by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched, islice
from typing import Any
from uuid import uuid4

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.extras import import_extra
from daskmeans.io.location import is_local, open_file
from daskmeans.io.tables.arrow import (
    ArrowBackedTable,
    describe_type,
    is_spark_vector,
    mark_index_columns,
    measure_vector_length,
    pa,
    select_fields,
)
from daskmeans.io.tables.schema import (
    EMPTY,
    PROFILE_VALUE_COUNT,
    TEXT,
    Column,
    check_distinct_names,
    describe_strings,
    describe_text,
    find_non_number,
    measure_number_share,
)

pq = import_extra("pyarrow.parquet", "tables")

# Parsing a footer for each of its row groups would take quadratic time. Tasks work through few files at a time.
_CACHED_FOOTER_COUNT = 4
# Columns are decoded a few at a time, so that they are still in the CPU cache when they are copied into a block.
_BATCH_VALUE_COUNT = 2**19
# Rows to decode at a time in search of the first vector.
_PROBE_ROW_COUNT = 64


@dataclass(kw_only=True, eq=False, repr=False)
class ParquetTable(ArrowBackedTable):
    """`name` is the file's URL, `row_chunks` has the sizes of its row groups, and `token` identifies this opening."""

    token: str = field(default_factory=lambda: uuid4().hex)

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        with _open_parquet(self.name) as file:
            return select_fields(file.schema_arrow, names)

    def read_stored(self, rows: slice, names: Sequence[str]) -> Any:
        return pa.table(dict(self.iterate_stored(rows, names)))

    def iterate_stored(self, rows: slice, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        overlaps = list(intersect_chunks(self.row_chunks, rows))
        groups, row_count = [index for index, *_ in overlaps], rows.stop - rows.start
        # One call for all columns lets pyarrow merge its requests to a remote file.
        batch_size = max(_BATCH_VALUE_COUNT // max(row_count, 1), 1) if is_local(self.name) else len(names)
        with _open_parquet(self.name, _read_footer(self.name, self.token)) as file:
            for batch in batched(names, batch_size, strict=False):
                table = file.read_row_groups(groups, list(batch), use_threads=False)
                for name in batch:
                    yield name, table[name].slice(overlaps[0][1].start if overlaps else 0, row_count)


def open_parquet(url: str) -> ParquetTable:
    with _open_parquet(url) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        arrow_schema = file.schema_arrow
        check_distinct_names("it", arrow_schema.names)
        # Parquet stores each primitive member of a nested column as a leaf column.
        leaves = file.reader.column_paths
        leaf_indices: dict[str, list[int]] = {}
        for index, path in enumerate(leaves):
            leaf_indices.setdefault(path[0], []).append(index)
        schema = {item.name: _describe_column(file, groups, item, leaf_indices[item.name]) for item in arrow_schema}
    sizes = tuple(group.num_rows for group in groups)
    return ParquetTable(
        name=url,
        format="Parquet",
        schema=mark_index_columns(schema, arrow_schema),
        row_count=sum(sizes),
        row_chunks=sizes or (0,),
    )


@contextmanager
def _open_parquet(url: str, footer: Any = None) -> Iterator[Any]:
    with (
        nullcontext(url) if is_local(url) else open_file(url) as source,
        pq.ParquetFile(source, metadata=footer, pre_buffer=not is_local(url), page_checksum_verification=True) as file,
    ):
        yield file


@lru_cache(_CACHED_FOOTER_COUNT)
def _read_footer(url: str, token: str) -> Any:
    with _open_parquet(url) as file:
        return file.metadata


def _describe_column(file: Any, groups: list[Any], arrow_field: Any, leaves: list[int]) -> Column:
    """Describe a column from the footer. Vectors, and text that resembles numbers, need their first rows."""
    column = describe_type(arrow_field.type)
    if column == TEXT and _may_hold_numbers(groups, leaves[0]):
        return _describe_strings(file, arrow_field.name)
    is_required = not file.schema.column(leaves[0]).max_definition_level
    null_count = 0 if is_required else _count_nulls(groups, leaves[0])
    if column.vector_length is None:
        is_empty = null_count and null_count == file.metadata.num_rows and len(leaves) == 1
        return EMPTY if is_empty else column._replace(is_nullable=null_count != 0)
    length = column.vector_length or _find_vector_length(file, arrow_field.name)
    if not length and file.metadata.num_rows:
        return EMPTY
    column = column._replace(is_nullable=null_count != 0, vector_length=length)
    if is_spark_vector(arrow_field.type) and not column.is_nullable:
        return column._replace(sparse_value_count=sum(group.column(leaves[-1]).num_values for group in groups))
    return column


def _may_hold_numbers(groups: list[Any], leaf: int) -> bool:
    """Whether the statistics of a text column show both a number and another value, or a printed vector."""
    statistics = (group.column(leaf).statistics for group in groups)
    bounds = [
        bound for item in statistics if item is not None and item.has_min_max for bound in (item.min_raw, item.max_raw)
    ]
    texts = [bound.decode(errors="replace") for bound in bounds]
    return (measure_number_share(texts) > 0 and find_non_number(enumerate(texts)) is not None) or describe_text(
        texts
    ) != TEXT


def _describe_strings(file: Any, name: str) -> Column:
    def iterate_values() -> Iterator[Any]:
        for batch in file.iter_batches(PROFILE_VALUE_COUNT, columns=[name], use_threads=False):
            yield from batch[name].to_pylist()

    sample = [value for value in islice(iterate_values(), PROFILE_VALUE_COUNT) if value is not None]
    return describe_strings(sample, lambda: enumerate(iterate_values()))


def _count_nulls(groups: list[Any], leaf: int) -> int | None:
    """Return the number of nulls in a leaf column, or None if a row group has no statistics."""
    statistics = [group.column(leaf).statistics for group in groups if group.num_rows]
    is_known = all(item is not None and item.has_null_count for item in statistics)
    return sum(item.null_count for item in statistics) if is_known else None


def _find_vector_length(file: Any, name: str) -> int:
    batches = file.iter_batches(_PROBE_ROW_COUNT, columns=[name], use_threads=False) if file.metadata.num_rows else ()
    return next(filter(None, (measure_vector_length(batch[name]) for batch in batches)), 0)
