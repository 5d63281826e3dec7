"""Delimited text, parsed by pyarrow in byte ranges of whole rows."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from gzip import GzipFile
from tempfile import TemporaryFile
from typing import IO, Any, Self

import numpy as np

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.extras import import_extra
from daskmeans.io.location import get_filesystem, is_http, open_file, split_query
from daskmeans.io.source import BLOCK_BYTES
from daskmeans.io.tables.arrow import ArrowBackedTable, describe_type, pa, sample_values
from daskmeans.io.tables.csv_layout import CsvLayout, detect_layout
from daskmeans.io.tables.schema import (
    EMPTY,
    NULL_SPELLINGS,
    TEXT,
    Column,
    describe_non_number,
    describe_text,
    find_non_number,
    measure_number_share,
)

arrow_csv = import_extra("pyarrow.csv", "tables")
compute = import_extra("pyarrow.compute", "tables")

# pyarrow parses fastest in pieces that fit the cache, but no row may be longer than a piece.
_PARSER_BLOCK_BYTES = 2**20
# Each thread of the scan holds a range and its table, about 50 MiB.
_MAX_SCAN_THREAD_COUNT = 4
_TOTAL_LABEL = re.compile(r"\W*(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal)\b", re.IGNORECASE)
# With fewer rows above it, a last row can equal their sum by chance.
_MIN_TOTALED_ROW_COUNT = 8


@dataclass(kw_only=True, eq=False, repr=False)
class CsvTable(ArrowBackedTable):
    """`name` is the file's URL. Range `i` starts at byte ``offsets[i]`` and holds ``range_rows[i]`` rows."""

    layout: CsvLayout
    offsets: tuple[int, ...]
    range_rows: tuple[int, ...]
    supports_ranges: bool

    def keep_verbatim(self, names: Collection[str]) -> Self:
        return replace(self, schema={name: TEXT if name in names else item for name, item in self.schema.items()})

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        columns = self.select_schema(names).items()
        return pa.schema(
            {name: pa.from_numpy_dtype(item.dtype) if item.is_numeric else pa.string() for name, item in columns}
        )

    def read_stored(self, rows: slice, names: Sequence[str]) -> Any:
        arrow_schema = self.get_arrow_schema(names)
        tables = []
        with _open_text(self.name, self.supports_ranges) as file:
            for index, overlap, _ in intersect_chunks(self.range_rows, rows):
                file.seek(self.offsets[index])
                table = _parse(file.read(self.offsets[index + 1] - self.offsets[index]), self.layout, arrow_schema)
                if len(table) != self.range_rows[index]:
                    raise ValueError("the file has changed since it was opened")
                tables.append(table[overlap])
        return pa.concat_tables(tables) if tables else arrow_schema.empty_table()


def open_csv(url: str) -> CsvTable:
    """Scan the file once for its row counts and column types."""
    supports_ranges = _supports_ranges(url)
    with _open_text(url, supports_ranges) as file:
        layout = detect_layout(file)
        offsets = [file.seek(layout.data_offset)]
        range_rows: list[int] = []
        profiles = {name: _ColumnProfile(layout.decimal_separator) for name in layout.names}
        last_row: dict[str, Any] = {}
        for byte_count, table in _parse_ranges(file, layout):
            for name, profile in profiles.items():
                profile.add_values(table[name], sum(range_rows))
            last_row = _get_last_row(table) or last_row
            offsets.append(offsets[-1] + byte_count)
            range_rows.append(len(table))
        is_sequential = isinstance(file, GzipFile) or not supports_ranges
    row_count = sum(range_rows)
    _check_total_row(last_row, profiles, row_count)
    note = f"The first row of {url} has numbers, so it is read as data, not as column names."
    return CsvTable(
        name=url,
        format="CSV",
        schema={
            name: item.describe_column() if row_count else Column(np.dtype(float)) for name, item in profiles.items()
        },
        row_count=row_count,
        # A seek in a gzip stream or a download reads everything before the offset.
        row_chunks=(row_count,) if is_sequential or not row_count else tuple(range_rows),
        has_names=layout.has_header,
        notes=() if layout.has_header else (note,),
        opening_passes=1.0,
        layout=layout,
        offsets=tuple(offsets),
        range_rows=tuple(range_rows),
        supports_ranges=supports_ranges,
    )


@dataclass
class _ColumnProfile:
    """What the scan has seen of one column. The counts of a range of text are estimates from a sample."""

    decimal_separator: str
    dtype: np.dtype | None = None
    has_nulls: bool = False
    number_count: float = 0
    text_count: float = 0
    total: float = 0
    text_column: Column = TEXT
    non_number: tuple[int, str] | None = None

    def add_values(self, values: Any, first_row: int) -> None:
        self.has_nulls |= values.null_count > 0
        if not (value_count := len(values) - values.null_count):
            return
        column = describe_type(values.type)
        if column.is_numeric:
            self.number_count += value_count
            self.total += compute.sum(values).as_py()
        else:
            self._add_text(values, first_row)
        dtype = column.dtype if column.is_numeric else TEXT.dtype
        if self.dtype is not None and {self.dtype.kind, dtype.kind} == {"b", "f"}:
            self.non_number = self.non_number or (first_row, str(values[0]))
            dtype = TEXT.dtype
        # A range of 0 and 1 alone is inferred as integers, which pyarrow also reads as booleans.
        is_boolean = self.dtype is not None and {self.dtype.kind, dtype.kind} == {"b", "i"}
        self.dtype = (
            dtype if self.dtype is None else np.dtype(bool) if is_boolean else np.result_type(self.dtype, dtype)
        )

    def _add_text(self, values: Any, first_row: int) -> None:
        present = values.drop_null()
        sample = sample_values(present)
        sample = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in sample]
        share = measure_number_share(sample)
        self.number_count += share * len(present)
        self.text_count += (1 - share) * len(present)
        self.text_column = describe_text(sample)
        if self.non_number is None and self.number_count:
            # Exchanging the separators makes a point invalid in a file with decimal commas.
            exchange = str.maketrans(f"{self.decimal_separator}.", f".{self.decimal_separator}")
            row, _ = find_non_number(enumerate(str(value.as_py() or "").translate(exchange) for value in values)) or (
                0,
                "",
            )
            self.non_number = (first_row + row, str(values[row]))

    def describe_column(self) -> Column:
        if self.dtype is None:
            return EMPTY
        if self.dtype != TEXT.dtype:
            return Column(self.dtype, self.has_nulls)
        if self.non_number and self.number_count >= self.text_count:
            return describe_non_number(*self.non_number)
        return self.text_column


def _get_last_row(table: Any) -> dict[str, Any] | None:
    """Return the last row that has a value."""
    has_value = np.zeros(len(table), bool)
    for values in table.columns:
        has_value |= values.is_valid().to_numpy()
        if len(table) and has_value[-1]:
            break
    return table.slice(int(np.flatnonzero(has_value)[-1]), 1).to_pylist()[0] if has_value.any() else None


def _check_total_row(last_row: dict[str, Any], profiles: dict[str, _ColumnProfile], row_count: int) -> None:
    """Refuse a file whose last row sums the others, because it would become a cluster."""
    is_sum = {
        name: abs(2 * value - profiles[name].total) <= 1e-6 * abs(value)
        for name, value in last_row.items()
        if type(value) in (int, float) and value
    }
    has_label = any(isinstance(value, str) and _TOTAL_LABEL.match(value) for value in last_row.values())
    # A column of flags or small counts matches by chance.
    are_all_sums = all(is_sum.values()) and any(abs(last_row[name]) >= row_count for name in is_sum)
    if any(is_sum.values()) and (has_label or (are_all_sums and row_count > _MIN_TOTALED_ROW_COUNT)):
        name = max(is_sum, key=is_sum.__getitem__)
        raise ValueError(
            f"its last row is a row of totals: {last_row[name]} in column {name!r} is the sum of the rows above. "
            "Remove that row"
        )


def _supports_ranges(url: str) -> bool:
    """Whether the file can be read from any offset. HTTP servers that export a table on request send it only whole."""
    if not is_http(url):
        return True
    with open_file(url) as file:
        try:
            file.seek(1)
            file.read(1)
        except ValueError:
            return False
    return True


@contextmanager
def _open_text(url: str, supports_ranges: bool) -> Iterator[Any]:
    with open_file(url) if supports_ranges else TemporaryFile() as file:
        if not supports_ranges:
            with get_filesystem(url)[0].open(url, "rb", block_size=0) as download:
                shutil.copyfileobj(download, file)
            file.seek(0)
        yield GzipFile(fileobj=file, mode="rb") if split_query(url)[0].lower().endswith(".gz") else file


def _parse_ranges(file: IO[bytes], layout: CsvLayout) -> Iterator[tuple[int, Any]]:
    """Yield the length in bytes and the Arrow table of each range of the rest of `file`."""
    thread_count = min(os.process_cpu_count() or 1, _MAX_SCAN_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as executor:
        ranges = _iterate_ranges(file, layout)
        yield from executor.map(lambda data: (len(data), _parse(data, layout)), ranges, buffersize=thread_count)


def _iterate_ranges(file: IO[bytes], layout: CsvLayout) -> Iterator[bytes]:
    """Yield consecutive ranges of about `BLOCK_BYTES` that end at a line break outside quotes."""
    data = b""
    while piece := file.read(BLOCK_BYTES):
        data += piece
        if len(piece) == BLOCK_BYTES and (end := _find_last_row_end(data, layout)):
            yield data[:end]
            data = data[end:]
    if data:
        yield data


def _find_last_row_end(data: bytes, layout: CsvLayout) -> int:
    """Return the offset after the last complete row of `data`, which starts with a row, or 0."""
    if b'"' not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    delimiter, escape = re.escape(layout.delimiter.encode()), rb"\\" if layout.escape_character else b""
    quoted = rb'"(?:[^"%s]++|""%s)*+"' % (escape, escape and rb"|\\.")
    # A quote opens a field only at its start; elsewhere it is text, such as an inch mark.
    start = rb"(?<![^%s\r\n%s])" % (delimiter, b" " * layout.has_initial_space)
    rows = re.compile(rb'(?:(?:[^"\r\n]++|%s%s|(?!%s)")*+[\r\n])*+' % (start, quoted, start), re.DOTALL)
    return match.end() if (match := rows.match(data)) else 0


def _parse(data: bytes, layout: CsvLayout, arrow_schema: Any = None) -> Any:
    """Parse the columns of `arrow_schema`, or else all columns with inferred types."""
    if layout.has_initial_space:
        data = re.sub(rb'("[^"]*")|(?<=%s) +' % re.escape(layout.delimiter.encode()), rb"\1", data)
    conversion = arrow_csv.ConvertOptions(
        column_types=arrow_schema,
        include_columns=None if arrow_schema is None else arrow_schema.names,
        null_values=list(NULL_SPELLINGS),
        # NA and null are valid identifiers in a text column.
        strings_can_be_null=arrow_schema is None,
        decimal_point=layout.decimal_separator,
    )
    malformed_rows = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip():
            malformed_rows.append(row)
        return "error" if malformed_rows else "skip"

    parsing = arrow_csv.ParseOptions(
        delimiter=layout.delimiter,
        escape_char=layout.escape_character or False,
        newlines_in_values=b'"' in data,
        invalid_row_handler=handle_invalid_row,
    )
    # pyarrow's own threads outlive a failed call, and one that still holds a Python object can block the exit.
    reading = arrow_csv.ReadOptions(column_names=layout.names, use_threads=False, block_size=_choose_block_bytes(data))
    try:
        table = arrow_csv.read_csv(pa.BufferReader(data), reading, parsing, conversion)
    except pa.ArrowInvalid as error:
        if not malformed_rows:
            raise
        row = malformed_rows[0]
        raise ValueError(
            f"the row {row.text[:80]!r} has {row.actual_columns} field(s) separated by {layout.delimiter!r}, but the "
            f"first row ({', '.join(layout.names[:6])}) has {row.expected_columns}. Remove any title or footer, and "
            "quote the values that contain the separator or a decimal comma"
        ) from error
    if arrow_schema is None:
        return table
    columns = [_convert_empty_to_null(values) if values.type == pa.string() else values for values in table.columns]
    return pa.Table.from_arrays(columns, schema=arrow_schema)


def _choose_block_bytes(data: bytes) -> int:
    """Return `_PARSER_BLOCK_BYTES` if every row of `data` is certainly shorter, and otherwise its whole length."""
    step = _PARSER_BLOCK_BYTES // 2
    has_short_rows = all(data.find(b"\n", start, start + step) >= 0 for start in range(0, len(data) - step, step))
    return _PARSER_BLOCK_BYTES if has_short_rows and b'"' not in data else len(data) + 1


def _convert_empty_to_null(values: Any) -> Any:
    return compute.if_else(compute.equal(values, ""), None, values)
