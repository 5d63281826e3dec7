"""Comma-separated and tab-separated text, parsed by pyarrow in byte ranges of whole lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from gzip import GzipFile
from typing import IO, Any

import numpy as np

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.arrays.stored import format_selection
from daskmeans.io.extras import import_extra
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.readers.arrow import convert_column, get_numpy_dtype, pa
from daskmeans.io.readers.raw import open_file
from daskmeans.io.readers.tables import Column, Table, check_distinct_names
from daskmeans.io.source import BLOCK_BYTES

arrow_csv = import_extra("pyarrow.csv", "tables")
compute = import_extra("pyarrow.compute", "tables")

_NUMBER = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
# A number with separators, a currency sign, a percent sign or accounting parentheses, such as 1.234,5 or ($12).
_FORMATTED_NUMBER = (
    r"^[\s\pZ'(+\x{2212}-]*\p{Sc}?[\s\pZ-]*"
    r"\d+(,\d\d|[.,'\x{2019}\pZ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?"
    r"[\p{Sc}%)\s\pZ-]*$"
)
_LAYOUT = (
    "Expected UTF-8 text with commas between fields (tabs in a .tsv file), decimal points, and the column names in "
    "the first row, with no title above them"
)


@dataclass(kw_only=True, eq=False, repr=False)
class CsvTable(Table):
    """`name` is the file's URL. Range `i` starts at byte ``offsets[i]`` and holds ``range_rows[i]`` rows."""

    offsets: tuple[int, ...]
    range_rows: tuple[int, ...]

    def keep_verbatim(self, name: str) -> Table:
        return replace(self, schema=self.schema | {name: Column(np.dtype(object))}) if name in self.schema else self

    def read_columns(self, rows: slice, names: Sequence[str]) -> list[np.ndarray]:
        dtypes = {name: self.schema[name].dtype for name in names}
        types = {
            name: pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype) for name, dtype in dtypes.items()
        }
        tables = [pa.schema(types).empty_table()]
        with translate_errors(f"rows {format_selection((rows,))} of {self.name}"), open_file(self.name) as file:
            text = _decompress(file, self.name)
            for index, overlap, _ in intersect_chunks(self.range_rows, rows):
                text.seek(self.offsets[index])
                data = text.read(self.offsets[index + 1] - self.offsets[index])
                table = _parse(data, self.name, list(self.schema), types)
                if len(table) != self.range_rows[index]:
                    raise ValueError("the file has changed since it was opened")
                tables.append(table[overlap])
            table = pa.concat_tables(tables[1:] or tables)
            return [convert_column(table[name], self.schema[name], name, rows.start) for name in names]


def open_csv(url: str) -> tuple[CsvTable, tuple[str, ...]]:
    """Scan the file once for its row counts and column types. Return it with the findings to report."""
    with translate_errors(url), open_file(url) as file:
        text = _decompress(file, url)
        names, notes = _read_header(text, url)
        offsets = [text.tell()]
        range_rows: list[int] = []
        profiles = {name: _ColumnProfile() for name in names}
        for data in _iterate_ranges(text, BLOCK_BYTES):
            table = _parse(data, url, names)
            for name, profile in profiles.items():
                profile.add_values(table[name], sum(range_rows))
            offsets.append(offsets[-1] + len(data))
            range_rows.append(len(table))
    row_count = sum(range_rows)
    schema = {name: profile.describe_column(name) for name, profile in profiles.items()}
    if not row_count:
        schema = dict.fromkeys(names, Column(np.dtype(np.float64)))
    # Seeking in a gzip stream decompresses everything before the offset.
    row_chunks = (row_count,) if isinstance(text, GzipFile) else tuple(range_rows)
    table = CsvTable(
        name=url,
        schema=schema,
        row_count=row_count,
        row_chunks=row_chunks,
        offsets=tuple(offsets),
        range_rows=tuple(range_rows),
    )
    return table, notes


@dataclass
class _ColumnProfile:
    """What the scan has seen of one column. `text_example` is the row and value of a non-numeric entry."""

    dtype: np.dtype | None = None
    has_nulls: bool = False
    number_count: int = 0
    text_count: int = 0
    text_example: tuple[int, str] | None = None

    def add_values(self, values: Any, first_row: int) -> None:
        self.has_nulls |= values.null_count > 0
        value_count = len(values) - values.null_count
        if not value_count:
            return
        dtype = get_numpy_dtype(values.type)
        if dtype.kind in "biuf":
            self.number_count += value_count
        elif pa.types.is_string(values.type):
            is_text = compute.invert(compute.match_substring_regex(values, _NUMBER))
            is_like_number = compute.or_(
                compute.invert(is_text), compute.match_substring_regex(values, _FORMATTED_NUMBER)
            )
            number_count = compute.sum(is_like_number).as_py()
            self.number_count += number_count
            self.text_count += value_count - number_count
            row = max(compute.index(is_text, True).as_py(), 0)
            self.text_example = self.text_example or (first_row + row, values[row].as_py())
        else:
            self.text_count += value_count
        is_compatible = self.dtype is None or (self.dtype.kind == "b") == (dtype.kind == "b")
        dtype = dtype if dtype.kind in "biuf" and is_compatible else np.dtype(object)
        self.dtype = dtype if self.dtype is None else np.result_type(self.dtype, dtype)

    def describe_column(self, name: str) -> Column:
        if self.dtype is None:
            return Column(np.dtype(object), skip_reason="empty")
        column = Column(self.dtype, self.has_nulls and self.dtype.kind != "O")
        if re.fullmatch(r"Unnamed: \d+", name):
            return column._replace(skip_reason="unnamed, as a row index is")
        if self.text_example and self.number_count >= self.text_count:
            row, value = self.text_example
            return column._replace(
                error=f"holds numbers, but data row {row + 1} has {value!r}. Write numbers with a decimal point and no "
                "decimal comma, thousands separator or unit, leave missing values empty, or select other columns"
            )
        return column


def _read_header(text: IO[bytes], url: str) -> tuple[list[str], tuple[str, ...]]:
    """Return the column names, and leave `text` at the first data row."""
    start, line = 0, b""
    for line in _iterate_ranges(text, 0):
        if line.strip(b'\xef\xbb\xbf\r\n\t ,"'):
            break
        start += len(line)
    else:
        raise ValueError("the file is empty")
    if b"\0" in line or b"\r" in line.rstrip(b"\r\n").replace(b"\r\n", b""):
        raise ValueError(f"the file is UTF-16 or binary, or its lines end with a bare carriage return. {_LAYOUT}")
    fields = [name.strip() for name in _parse(line.rstrip(b"\r\n") + b"\n", url, None).column_names]
    if len(fields) == 1 and (separator := re.search(r"[;\t|]", fields[0])):
        raise ValueError(f"the fields are separated by {separator[0]!r}. {_LAYOUT}")
    positions = [str(index) for index in range(len(fields))]
    # pandas writes 0, 1, ... as the names of unnamed columns.
    is_default_header = [field for field in fields if field] in (positions, positions[:-1])
    if all(re.match(_NUMBER, field) for field in fields if field) and not is_default_header:
        text.seek(start)
        return positions, (f"The first row of {url} holds only numbers, so it is read as data, not as column names.",)
    if len(fields) > 2 and not any(fields[1:]):
        raise ValueError(f"the first row is a title: {fields[0]!r}. {_LAYOUT}")
    names = [field or f"Unnamed: {index}" for index, field in enumerate(fields)]
    check_distinct_names("it", names)
    return names, ()


def _iterate_ranges(text: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield consecutive ranges of at least `size` bytes that end at a line break outside quotes."""
    while data := text.read(size) + text.readline():
        lines, quote_count, extra_bytes = [data], data.count(b'"'), 0
        # The limit bounds the search after an unpaired quote, such as an inch mark.
        while quote_count % 2 and extra_bytes < BLOCK_BYTES and (line := text.readline()):
            lines.append(line)
            quote_count, extra_bytes = quote_count + line.count(b'"'), extra_bytes + len(line)
        yield b"".join(lines)


def _decompress(file: IO[bytes], url: str) -> Any:
    return GzipFile(fileobj=file) if url.lower().endswith(".gz") else file


def _parse(data: bytes, url: str, names: list[str] | None, types: dict[str, Any] | None = None) -> Any:
    """Parse all columns with inferred types, or only the columns `types`. Without `names`, `data` has a header."""
    delimiter = "\t" if url.lower().removesuffix(".gz").endswith(".tsv") else ","
    conversion = arrow_csv.ConvertOptions(
        column_types=types, include_columns=list(types or ()), strings_can_be_null=True
    )
    if types and all(map(pa.types.is_string, types.values())):
        conversion.null_values = [""]  # NA and null are valid identifiers.
    try:
        return arrow_csv.read_csv(
            pa.BufferReader(data),
            # Tasks already run in parallel; only the scan uses pyarrow's threads.
            arrow_csv.ReadOptions(column_names=names, use_threads=types is None),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=b'"' in data, invalid_row_handler=_skip_blank_row
            ),
            conversion,
        )
    except (pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise ValueError(f"{error}. {_LAYOUT}") from error


def _skip_blank_row(row: Any) -> str:
    return "error" if row.text.strip() else "skip"
