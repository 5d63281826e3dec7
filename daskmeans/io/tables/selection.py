"""The rule that chooses a table's feature columns, for Python and the command line alike."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskmeans.io.arrays.stored import Columns, find_column_indices
from daskmeans.io.features import (
    describe_missing_features,
    format_names,
    get_vector_column,
    group_features,
    list_vector_features,
)
from daskmeans.io.tables.schema import Schema
from daskmeans.io.tables.table import Table

# These patterns match a name's words, in lower case and joined by spaces.
_ENTITIES = "row|record|serial|account|customer|client|member|patient|subject|sample|order|invoice|product|item|user"
_IDENTIFIER_NAME = re.compile(
    rf"(.* )?(id|uid|uuid|guid|identifier)|id .*|row( ?names?)?|({_ENTITIES}) ?(id|no|nr|num|number)"
)
# Such names also denote measurements, as in uv_index, so the values must be distinct too.
_POSSIBLE_IDENTIFIER_NAME = re.compile(r"(.* )?(idx|index|key|no|nr|number|code)")
_DATE_NAME = re.compile(
    r"(.* )?date( .*)?|.* (at|on|since)|day|dob|birthday|created|updated|joined|registered|sign ?up"
    r"|(first|last) (order|purchase|visit|login|seen|contact|activity)"
)
# The names under which pandas and Dask save a row index.
_ROW_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|level_0")

# The leading rows that decide whether a column with such a name is an identifier or a date.
_SAMPLE_ROW_COUNT = 10_000
_MIN_DISTINCT_SHARE = 0.9
# Spreadsheets count days from 1900; these are the years 1927 to 2064.
_SERIAL_DATE_RANGE = (10_000, 60_000)

# Calls such as partial_fit open frames with the same names over and over.
_CACHED_NAME_COUNT = 2**12

_IDENTIFIER, _SERIAL_DATE = "identifier", "date"


class FeatureChoice(NamedTuple):
    """The feature columns in order, the reason why each other column is skipped, and the findings to report."""

    schema: Schema
    skipped_columns: dict[str, str]
    notes: tuple[str, ...]

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(
            feature
            for name, column in self.schema.items()
            for feature in (
                (name,) if column.vector_length is None else list_vector_features(name, column.vector_length)
            )
        )

    @property
    def is_nullable(self) -> bool:
        return any(column.is_nullable for column in self.schema.values())

    @property
    def dtype(self) -> np.dtype:
        """The common dtype, which is floating-point if it must store NaN for a null."""
        return np.result_type(*{column.dtype for column in self.schema.values()}, *[np.float32] * self.is_nullable)


def choose_features(
    table: Table, columns: Columns, exclude: Collection[str], feature_names: Sequence[str] | None
) -> FeatureChoice:
    """Choose the columns of a model's `feature_names`, or else `columns`, or else the default ones.

    With both, the features are matched among `columns`. `exclude` removes any column but a model's feature.
    """
    available = list(table.schema)
    skipped = {name: "excluded" for name in available if name in exclude}
    names, default_reason = available, "not selected"
    if columns is not None:
        indices = find_column_indices(table.name, available, len(available), columns, exclude)
        names = available if indices is None else [available[index] for index in indices]
        if len(set(names)) < len(names):
            raise ValueError(f"columns names a column of {table.name} more than once; got {list(columns)!r}.")
    schema = table.select_schema(names)
    if feature_names is not None and table.has_names:
        schema, default_reason = _match_columns(table, schema, feature_names), "not a feature of the centers"
    elif columns is None:
        schema, default_reason = _choose_default_columns(table, skipped), "the vector column holds the features"
    skipped = {name: skipped.get(name, default_reason) for name in available if name not in schema}
    _check_features(table, schema, skipped)
    notes = tuple(
        f"Column {name!r} is left out as {'an identifier' if reason == _IDENTIFIER else 'a date'}. "
        "To use it as a feature, list it in columns (--columns)."
        for name, reason in skipped.items()
        if reason in (_IDENTIFIER, _SERIAL_DATE) and table.schema[name].is_numeric
    )
    return FeatureChoice(schema, skipped, notes)


def _check_features(table: Table, schema: Schema, skipped: dict[str, str]) -> None:
    for name, column in schema.items():
        if column.error or not column.is_numeric:
            raise ValueError(f"Column {name!r} of {table.name} {column.error or 'is not numeric'}.")
    if not schema:
        reasons = format_names([f"{name} ({reason})" for name, reason in skipped.items()])
        raise ValueError(f"{table.name} has no numeric feature column. Its columns are {reasons or 'none'}.")


def _choose_default_columns(table: Table, skipped: dict[str, str]) -> Schema:
    """Return the vector column, or else the numeric columns that are no identifiers. Add to `skipped`."""
    for name, column in table.schema.items():
        if reason := "row index" if _ROW_INDEX_NAME.fullmatch(name) else column.skip_reason:
            skipped.setdefault(name, reason)
        elif not (column.is_numeric or column.error):
            skipped.setdefault(name, "not numeric")
    schema = {name: column for name, column in table.schema.items() if name not in skipped}
    if vector_column := _find_vector_column(table.name, schema):
        return table.select_schema([vector_column])
    skipped |= _find_label_columns(table, schema)
    return {name: column for name, column in schema.items() if name not in skipped}


def _find_vector_column(source_name: str, schema: Schema) -> str | None:
    names = [name for name, column in schema.items() if column.vector_length is not None]
    if len(names) > 1:
        shapes = ", ".join(f"{name} ({schema[name].vector_length} values)" for name in names)
        raise ValueError(
            f"{source_name} has several list columns: {shapes}. "
            "Select one with columns (--columns), or append its name to the path."
        )
    return names[0] if names else None


def _match_columns(table: Table, schema: Schema, feature_names: Sequence[str]) -> Schema:
    """Return the columns of `schema` that supply `feature_names`. The only vector column may have another name."""
    if all(name in schema and schema[name].vector_length is None for name in feature_names):
        return table.select_schema(feature_names)
    groups = group_features(feature_names)
    if (vector_column := get_vector_column(feature_names)) is not None and vector_column not in schema:
        same_length = {name: column for name, column in schema.items() if column.vector_length == len(feature_names)}
        groups = [(_find_vector_column(table.name, same_length) or vector_column, len(feature_names))]
    if missing := [name for name, _ in groups if name not in schema]:
        raise ValueError(describe_missing_features(table.name, missing, list(schema)))
    matched = {}
    for name, length in groups:
        column = schema[name]
        if column.skip_reason == "empty" or not table.row_count:
            # Without values, a column does not reveal its type.
            column = column._replace(dtype=np.dtype(np.float32), vector_length=length, error=None)
        elif column.is_numeric and column.vector_length != length:
            raise ValueError(
                f"Column {name!r} of {table.name} has {column.vector_length or 1} value(s) in each row, but the "
                f"centers have {length or 1} for it."
            )
        matched[name] = column
    return matched


def _find_label_columns(table: Table, schema: Schema) -> dict[str, str]:
    """Return the columns of `schema` whose numbers are identifiers or spreadsheet dates, each with which it is."""
    reasons, undecided = {}, {}
    for name, column in schema.items():
        if column.dtype.kind == "b" or (words := _split_label_name(name)) is None:
            continue
        if _IDENTIFIER_NAME.fullmatch(words) and column.dtype.kind != "f":
            reasons[name] = _IDENTIFIER
        elif column.is_numeric:
            undecided[name] = words
    if undecided and table.row_count:
        rows = slice(0, min(table.row_count, _SAMPLE_ROW_COUNT))
        samples = table.read_columns(rows, table.select_schema(list(undecided)))
        for (name, words), sample in zip(undecided.items(), samples, strict=True):
            if reason := _classify_sample(words, np.ma.compressed(sample)):
                reasons[name] = reason
    return reasons


@lru_cache(_CACHED_NAME_COUNT)
def _split_label_name(name: str) -> str | None:
    """Return the words of `name` if it can denote an identifier or a date."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()
    patterns = (_IDENTIFIER_NAME, _POSSIBLE_IDENTIFIER_NAME, _DATE_NAME)
    return words if any(pattern.fullmatch(words) for pattern in patterns) else None


def _classify_sample(words: str, values: np.ndarray) -> str | None:
    values = values[np.isfinite(values)]
    if not len(values) or (values.dtype.kind == "f" and (values != np.round(values)).any()):
        return None
    if _IDENTIFIER_NAME.fullmatch(words):
        return _IDENTIFIER
    if _POSSIBLE_IDENTIFIER_NAME.fullmatch(words):
        return _IDENTIFIER if len(np.unique(values)) >= max(_MIN_DISTINCT_SHARE * len(values), 2) else None
    return (
        _SERIAL_DATE
        if _SERIAL_DATE_RANGE[0] <= int(values.min()) <= int(values.max()) <= _SERIAL_DATE_RANGE[1]
        else None
    )
