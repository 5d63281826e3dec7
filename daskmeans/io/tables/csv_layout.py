"""The layout of a CSV file: its dialect, which DuckDB detects, and the line that names its columns."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import numpy as np

from daskmeans.io.extras import import_extra
from daskmeans.io.tables.schema import NULL_SPELLINGS, NUMBER, check_distinct_names

# The sample ends after this many lines or, once it has the minimum number of lines, characters.
_SAMPLE_LINE_RANGE, _SAMPLE_CHARACTERS = (30, 300), 2**14
_BYTE_ORDER_MARK = "\xef\xbb\xbf"

_COMMA_NUMBER = re.compile(r" *[-+]?\d+,\d+([eE][-+]?\d+)? *")
_THOUSANDS = re.compile(r" *[-+]?[1-9]\d{0,2},\d{3} *")
_INTEGER = re.compile(r" *[-+]?\d+ *")
# A decimal comma in a field that a semicolon or tab delimits, which would pass for a delimiter.
_DELIMITED_COMMA_NUMBER = re.compile(r"(?m)(?:(?<=[;\t])|^(?=[^;\t\n]*[;\t]))[-+]?\d[\d.]*,\d+(?=[eE;\t]|$)")
_YEAR_RANGE = (1800, 2200)
# A value is far from a column's if it lies this many times their range outside it.
_FAR_FACTOR = 2


@dataclass(frozen=True, kw_only=True)
class CsvLayout:
    """How to parse a file. Its rows start at the byte `data_offset`.

    `has_initial_space` is whether a space follows each delimiter. Without a header, `names` are the positions.
    """

    delimiter: str
    escape_character: str | None
    decimal_separator: str
    has_initial_space: bool
    has_header: bool
    names: tuple[str, ...]
    data_offset: int


class _Record(NamedTuple):
    """The fields of one row, and the byte offsets of its start and end."""

    fields: list[str]
    start: int
    stop: int


def detect_layout(file: IO[bytes]) -> CsvLayout:
    lines = _read_sample(file)
    if any("\0" in line for line in lines[:1]):
        raise ValueError("the file is UTF-16 or binary; expected UTF-8 text")
    delimiter, escape_character = _sniff_dialect(lines)
    records = _split_records(lines, delimiter, escape_character)
    if not records:
        raise ValueError("the file is empty")
    decimal_separator = _find_decimal_separator(records) if delimiter != "," else "."
    rows = [[field.replace(decimal_separator, ".") for field in record.fields] for record in records]
    index, has_header = _find_first_row(rows)
    first = records[index]
    names = [str(position) for position in range(len(first.fields))]
    if has_header:
        names = [_decode_name(field) or f"Unnamed: {position}" for position, field in enumerate(first.fields)]
        check_distinct_names("it", names)
    return CsvLayout(
        delimiter=delimiter,
        escape_character=escape_character,
        decimal_separator=decimal_separator,
        has_initial_space=f"{delimiter} " in "".join(lines)[first.start : first.stop],
        has_header=has_header,
        names=tuple(names),
        data_offset=first.stop if has_header else first.start,
    )


def _read_sample(file: IO[bytes]) -> list[str]:
    """Return the first lines as Latin-1, in which an index is a byte offset. A byte order mark becomes blank lines."""
    text = io.TextIOWrapper(file, "latin-1", newline="")
    lines, character_count, quote_count = [], 0, 0
    # The doubled limit bounds the search for a closing quote after an unpaired one, such as an inch mark.
    for line in islice(text, 2 * _SAMPLE_LINE_RANGE[1]):
        lines.append(line)
        character_count, quote_count = character_count + len(line), quote_count + line.count('"')
        line_limit = _SAMPLE_LINE_RANGE[0 if character_count >= _SAMPLE_CHARACTERS else 1]
        if len(lines) >= line_limit and quote_count % 2 == 0:
            break
    text.detach()
    if lines and lines[0].startswith(_BYTE_ORDER_MARK):
        lines[:1] = [*"\n" * len(_BYTE_ORDER_MARK), lines[0].removeprefix(_BYTE_ORDER_MARK)]
    return lines


@cache
def _connect_duckdb() -> Any:
    return import_extra("duckdb", "tables").connect(config={"threads": 1})


def _sniff_dialect(lines: list[str]) -> tuple[str, str | None]:
    """Return the delimiter and the escape character.

    The other findings of ``sniff_csv`` are not used, because it takes data rows for titles or comments.
    """
    duckdb = import_extra("duckdb", "tables")
    sample = "\n".join(line.rstrip("\r\n") for line in lines if line.strip() and not line.startswith("sep="))
    sample = _DELIMITED_COMMA_NUMBER.sub("0.5", sample)
    query = (
        "SELECT len(Columns), Delimiter, Escape FROM sniff_csv(?, quote = '\"', comment = '', all_varchar = true, "
        "ignore_errors = ?, max_line_size = ?)"
    )
    with TemporaryDirectory() as directory, _connect_duckdb().cursor() as cursor:
        path = Path(directory, "sample.csv")
        line_limit = max(path.write_bytes(sample.encode() + b"\n"), 2**21)
        # The strict mode copes with title lines, and the other with malformed rows, which the scan then reports.
        for ignore_errors in (False, True):
            try:
                count, delimiter, escape = cursor.execute(query, [str(path), ignore_errors, line_limit]).fetchone()
            except duckdb.InvalidInputException:
                continue
            if count > 1:
                return delimiter, "\\" if escape == "\\" else None
    return ",", None


def _split_records(lines: list[str], delimiter: str, escape_character: str | None) -> list[_Record]:
    """Return the rows of `lines` that have a value."""
    offsets = np.cumsum([0, *map(len, lines)]).tolist()
    csv.field_size_limit(max(csv.field_size_limit(), offsets[-1]))
    reader = csv.reader(lines, delimiter=delimiter, escapechar=escape_character, skipinitialspace=True)
    records, start = [], 0
    for fields in reader:
        if "".join(fields).strip() and not fields[0].startswith("sep="):
            records.append(_Record([field.strip(" \t") for field in fields], start, offsets[reader.line_num]))
        start = offsets[reader.line_num]
    return records


def _decode_name(field: str) -> str:
    try:
        return field.encode("latin-1").decode().strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"the column name {field!r} is not UTF-8. Save the file as UTF-8") from error


def _find_decimal_separator(records: list[_Record]) -> str:
    """Return a comma if a number has one that cannot separate thousands."""
    fields = (field for record in records for field in record.fields)
    return "," if any(_COMMA_NUMBER.fullmatch(field) and not _THOUSANDS.fullmatch(field) for field in fields) else "."


def _find_first_row(rows: list[list[str]]) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether it is a header. Titles count only above a header."""
    width = Counter(map(len, rows[::-1])).most_common(1)[0][0]
    body = [row for row in rows if len(row) == width]
    start = next((index for index, row in enumerate(rows) if not _is_title(row, width)), 0)
    has_data_above = any(all(NUMBER.fullmatch(field) for field in row if field) for row in rows[:start])
    below = [row for row in rows[start + 1 :] if len(row) == width]
    if start and not has_data_above and _is_header(rows[start], below):
        return start, True
    start = next((index for index, row in enumerate(rows) if not row[0].startswith("#")), 0)
    if len(rows[start]) != width:
        # The scan reports the first row of another length.
        return start, not all(map(NUMBER.fullmatch, rows[start]))
    return start, _is_header(rows[start], body[1:])


def _is_title(row: list[str], width: int) -> bool:
    """Whether `row` is too short for a header. A spreadsheet pads a title with empty fields."""
    filled_count = sum(map(bool, row))
    is_comment = row[0].startswith("# ") and not all(row)
    return len(row) != width or is_comment or (not row[-1] and 2 * filled_count <= width)


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """Whether `row` names the columns of the rows `below`. Raises ``ValueError`` if it can be either names or data."""
    if not any(NUMBER.fullmatch(field) for field in row):
        return True
    numbers = [_get_numbers(values) for values in zip(*below, strict=True)]
    indices = [index for index, values in enumerate(numbers) if values]
    if any(row[index] not in NULL_SPELLINGS and not NUMBER.fullmatch(row[index]) for index in indices):
        return True
    fields, positions = [field for field in row if field], [str(index) for index in range(len(row))]
    if fields in (positions, positions[:-1]):
        return True  # pandas writes 0, 1, ... for columns without names.
    indices = [index for index in indices if NUMBER.fullmatch(row[index])]
    if not indices:
        return not all(map(NUMBER.fullmatch, fields))
    evidence = _count_header_signs([row[index] for index in indices], [numbers[index] for index in indices])
    if evidence == 1:
        raise ValueError(
            f"its first row ({', '.join(row[:6])}) can be column names or data. "
            "Start the file with column names that are not numbers"
        )
    return evidence > 1


def _get_numbers(fields: tuple[str, ...]) -> list[str]:
    """Return the numbers among `fields`, or none if most values are text."""
    numbers = [field for field in fields if NUMBER.fullmatch(field)]
    return numbers if 2 * len(numbers) >= sum(field not in NULL_SPELLINGS for field in fields) else []


def _count_header_signs(fields: list[str], columns: list[list[str]]) -> int:
    """Count the ways in which the numbers `fields` resemble wavelengths or years, and not the `columns` below them."""
    values = np.array(fields, np.float64)
    steps = np.diff(values)
    if not np.isfinite(values).all() or not ((steps > 0).all() or (steps < 0).all()):
        return 0
    numbers = [np.array(column, np.float64) for column in columns]
    low, high = np.array([[column.min(), column.max()] for column in numbers]).T
    distances = np.maximum(low - values, values - high)
    is_far = min(map(len, columns)) > 2 and bool((distances > _FAR_FACTOR * (high - low)).all())
    are_integers = all(map(_INTEGER.fullmatch, fields))
    # Programs that print 2.0 as 2 leave some integers among decimals, but seldom a whole row of them.
    are_decimals = min(map(len, columns)) > 2 and not any(
        _INTEGER.fullmatch(text) for column in columns for text in column
    )
    are_years = are_integers and _YEAR_RANGE[0] <= values.min() <= values.max() <= _YEAR_RANGE[1]
    is_regular = len(steps) > 1 and np.allclose(steps, steps[0])
    next_steps = np.diff([column[0] for column in numbers])
    is_only_regular_row = is_regular and not np.allclose(next_steps, next_steps[0])
    is_year_range = are_years and len(steps) > 0 and (np.abs(steps) == 1).all() and (np.abs(next_steps) != 1).any()
    return is_far + (are_integers and are_decimals) + is_only_regular_row + 2 * bool(is_year_range)
