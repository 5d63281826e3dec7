"""Descriptions of columns, and their union over the files or partitions of a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from daskmeans.io.features import format_names

NULL_SPELLINGS = frozenset(
    r"|NA|N/A|n/a|#N/A|#N/A N/A|#NA|<NA>|NULL|null|None|NaN|nan|-NaN|-nan|1.#IND|-1.#IND|1.#QNAN|-1.#QNAN|\N".split("|")  # noqa: SIM905
)
"""The text that denotes a missing number: the spellings of pandas, and that of database dumps."""

NUMBER = re.compile(r" *[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[iI]nf(?:inity)?) *", re.ASCII)
WHOLE_NUMBER = f"^{NUMBER.pattern}$"
"""`NUMBER` for the regular expression engines of data frames, which search within a value."""

# A number with separators, a currency sign, a percent sign or accounting parentheses, such as 1.234,5 or ($12).
_FORMATTED_NUMBER = re.compile(
    r"[\s'(+\u2212-]*[$€£¥₹₽₩]?[\s-]*\d+(,\d\d|[.,'\u2019\s]\d{3})*([.,]\d+)?([eE][-+]?\d+)?[$€£¥₹₽₩%)\s-]*"
)
# The start of a printed list or NumPy array of decimals.
_PRINTED_VECTOR = re.compile(r"\s*[\[{]\s*(np\.float\d+\()?[-+]?\d+\.\d*([eE][-+]?\d+)?\)?[,\s]\s*(np\.|[-+]?\d)")

# Enough values to tell a column of mostly numbers from one of mostly text.
PROFILE_VALUE_COUNT = 256


class Column(NamedTuple):
    """The description of one column.

    Attributes
    ----------
    dtype
        The dtype of the values, or of the elements of a vector column. Text has the object dtype.
    is_nullable
        Whether it can hold nulls. Only numeric and empty columns record this.
    vector_length
        The number of features in each row of a vector column; None for scalars.
    sparse_value_count
        The number of values that a column of sparse vectors stores; None for other columns.
    is_text
        Whether it holds strings.
    skip_reason
        Why it is not a feature by default.
    error
        Why it can be neither a feature nor skipped silently, as a predicate of the column's name.
    """

    dtype: np.dtype
    is_nullable: bool = False
    vector_length: int | None = None
    sparse_value_count: int | None = None
    is_text: bool = False
    skip_reason: str | None = None
    error: str | None = None

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"


type Schema = dict[str, Column]

TEXT = Column(np.dtype(object), is_text=True)
OPAQUE = Column(np.dtype(object))
EMPTY = Column(np.dtype(np.float32), is_nullable=True, skip_reason="empty")
"""A column without values, whose type is unknown."""


def check_distinct_names(source_name: str, names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{source_name} has several columns named {format_names(repeated)}.")


def mark_row_index(schema: Schema, names: Sequence[object]) -> Schema:
    """Return `schema` with the columns `names` skipped, because they hold the row index."""
    return {
        name: column._replace(skip_reason="row index") if name in names else column for name, column in schema.items()
    }


def merge_schemas(schemas: Sequence[Schema], part_names: Sequence[str]) -> Schema:
    """Return the schema of the concatenation of tables that have rows. A column that one of them lacks is null."""
    if len(schemas) == 1:
        return schemas[0]
    merged = {}
    for name in dict.fromkeys(name for schema in schemas for name in schema):
        columns = [schema.get(name, EMPTY) for schema in schemas]
        merged[name] = _merge_columns(columns, dict(zip(columns[::-1], part_names[::-1], strict=True)))
    return merged


def _merge_columns(columns: list[Column], part_names: dict[Column, str]) -> Column:
    """`part_names` maps each distinct column to the first part that has it."""
    present = [column for column in dict.fromkeys(columns) if column != EMPTY]
    if not present:
        return EMPTY
    first = present[0]
    if failed := next((column for column in present if column.error), None):
        return failed._replace(error=f"({part_names[failed]}) {failed.error}")
    if other := next((column for column in present if _describe_type(column) != _describe_type(first)), None):
        return OPAQUE._replace(
            error=f"holds {_describe_type(first)} in {part_names[first]}, "
            f"but {_describe_type(other)} in {part_names[other]}"
        )
    dtypes = {column.dtype for column in present}
    counts = [column.sparse_value_count for column in columns]
    return first._replace(
        dtype=np.result_type(*dtypes) if first.is_numeric or len(dtypes) == 1 else np.dtype(object),
        is_nullable=any(column.is_nullable for column in part_names),
        sparse_value_count=None if None in counts else sum(filter(None, counts)),
    )


def _describe_type(column: Column) -> str:
    if column.vector_length is not None:
        return f"vectors of {column.vector_length} values"
    return "numbers" if column.is_numeric else "other values than numbers"


def measure_number_share(values: Sequence[object]) -> float:
    """Return the fraction of `values` that a person would read as numbers, leaving out spellings of null."""
    texts = [text for text in map(str, values) if text.strip() not in NULL_SPELLINGS]
    return sum(bool(NUMBER.fullmatch(text) or _FORMATTED_NUMBER.fullmatch(text)) for text in texts) / max(len(texts), 1)


def find_non_number(values: Iterable[tuple[int, object]]) -> tuple[int, str] | None:
    """Return the first of `values`, which are pairs of a row index and a value, that is neither a number nor null."""
    texts = ((row, str(value)) for row, value in values)
    return next((item for item in texts if item[1] not in NULL_SPELLINGS and not NUMBER.fullmatch(item[1])), None)


def describe_non_number(row: int, value: str) -> Column:
    """Return a column of numbers whose row `row` holds the text `value`."""
    return TEXT._replace(
        error=f"holds numbers, but data row {row + 1} has {value!r}. Write plain numbers, with one kind of decimal "
        "separator (point or decimal comma) and no thousands separator or unit, leave missing values empty, or select "
        "other columns"
    )


def describe_strings(sample: Sequence[object], list_values: Callable[[], Iterable[tuple[int, object]]]) -> Column:
    """Describe a column of strings by `sample`, which has no nulls.

    `list_values` returns row indices with their values, and may leave out the nulls and matches of `WHOLE_NUMBER`.
    Strings of digits alone are codes, but one other value among them suggests numbers that failed to convert.
    """
    if measure_number_share(sample) >= 0.5 and (non_number := find_non_number(list_values())):
        return describe_non_number(*non_number)
    return describe_text(sample)


def describe_text(sample: Sequence[object]) -> Column:
    """Return a text column with the values `sample`. Printed vectors are an error, because they may be the features."""
    if len(sample) and all(_PRINTED_VECTOR.match(str(value)) for value in sample):
        return TEXT._replace(
            error=f"holds vectors as text, such as {str(sample[0])[:30] + '...'!r}. Store them as a list column of "
            "Parquet, or select other columns. Dask converts lists to text unless dataframe.convert-string is False"
        )
    return TEXT


def check_vector_lengths(lengths: np.ndarray, expected: int, name: str, row_indices: np.ndarray) -> None:
    """Refuse the column `name` unless the vectors in its rows `row_indices` all have the length `expected`."""
    if (is_ragged := lengths != expected).any():
        index = is_ragged.argmax()
        raise ValueError(
            f"row {row_indices[index]} of column {name!r} has {lengths[index]} values; expected {expected}"
        )
