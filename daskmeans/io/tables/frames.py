"""Data frames in memory, through narwhals. Numeric columns and pandas objects need no pyarrow.

NaN in a NumPy dtype is an ordinary NaN; a missing value of any other dtype is a null.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from daskmeans.io.tables.schema import (
    EMPTY,
    OPAQUE,
    PROFILE_VALUE_COUNT,
    TEXT,
    WHOLE_NUMBER,
    Column,
    Schema,
    check_distinct_names,
    check_vector_lengths,
    describe_non_number,
    describe_strings,
    find_non_number,
    mark_row_index,
    measure_number_share,
)
from daskmeans.io.tables.table import Table

_NUMBER_TYPES = (Real, Decimal, np.bool_)
_VECTOR_TYPES = (list, tuple, np.ndarray)


@dataclass(kw_only=True, eq=False, repr=False)
class FrameTable(Table):
    """`frame` is a native data frame whose column names are the keys of `schema`."""

    frame: Any

    def read_columns(self, rows: slice, schema: Schema) -> list[Any]:
        frame = nw.from_native(self.frame, eager_only=True)
        return [_convert_series(frame.get_column(name)[rows], column, rows.start) for name, column in schema.items()]

    def read_rows(self, rows: slice, schema: Schema, dtype: np.dtype) -> Any:
        is_plain = not any(column.is_nullable or column.vector_length is not None for column in schema.values())
        if is_plain and nw.dependencies.is_pandas_dataframe(self.frame):
            # pandas can hold columns of one dtype as a matrix, of which this is a view.
            frame = self.frame.iloc[rows]
            return (frame if list(schema) == list(self.schema) else frame[list(schema)]).to_numpy(dtype)
        return super().read_rows(rows, schema, dtype)

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        from daskmeans.io.tables.arrow import pa

        frame = nw.from_native(self.frame, eager_only=True)
        return pa.schema({name: _get_arrow_type(frame.get_column(name)) for name in names})

    def read_arrow(self, rows: slice, arrow_schema: Any) -> Any:
        from daskmeans.io.tables.arrow import cast_table, pa

        frame = nw.from_native(self.frame, eager_only=True)
        arrays = {name: _convert_to_arrow(frame.get_column(name)[rows]) for name in arrow_schema.names}
        return cast_table(pa.table(arrays), arrow_schema)


def convert_to_frame(data: Any) -> tuple[Any, bool, bool]:
    """Return `data` as a native frame, whether it is a single column, and whether that column has a name."""
    if getattr(data, "ndim", None) == 1:  # pandas or Dask
        return data.to_frame("values" if data.name is None else str(data.name)), True, data.name is not None
    if type(data).__module__.startswith("pyarrow"):
        from daskmeans.io.tables.arrow import pa

        is_column = isinstance(data, pa.Array | pa.ChunkedArray)
        return pa.table({"values": data} if is_column else data), is_column, not is_column
    if not nw.dependencies.is_pandas_dataframe(data) and nw.dependencies.is_into_series(data):
        series = nw.from_native(data, series_only=True)
        return series.alias(series.name or "values").to_frame().to_native(), True, bool(series.name)
    return data, False, True


def open_frame_table(native: Any, name: str) -> Table:
    """Open a data frame of any library that narwhals supports. A lazy frame is collected."""
    has_names = True
    index_names: list[str] = []
    if nw.dependencies.is_pandas_dataframe(native):
        native, has_names = name_columns(native.infer_objects(), name)
        native, index_names = append_index(native)
    elif isinstance(frame := nw.from_native(native), nw.LazyFrame):
        native = frame.collect().to_native()
    if nw.dependencies.is_pyarrow_table(native):
        from daskmeans.io.tables.arrow import open_arrow_table

        return open_arrow_table(native, name)
    return FrameTable(
        name=name,
        format="memory",
        schema=mark_row_index(_describe_frame(native), index_names),
        row_count=len(native),
        row_chunks=1,
        is_in_memory=True,
        has_names=has_names,
        frame=native,
    )


def name_columns(frame: Any, source_name: str) -> tuple[Any, bool]:
    """Return a pandas or Dask frame with strings as column labels, and whether those are more than positions."""
    labels = frame.columns.tolist()
    names = [str(label) for label in labels]
    check_distinct_names(source_name, names)
    if names != labels:
        frame = frame.copy(deep=False)
        frame.columns = names
    return frame, labels != list(range(len(labels)))


def append_index(frame: Any) -> tuple[Any, list[str]]:
    """Return a pandas or Dask frame with its named index as a last column, and the names of the added columns."""
    name = frame.index.name
    return (
        (frame.assign(**{name: frame.index}), [name])
        if isinstance(name, str) and name not in frame.columns
        else (frame, [])
    )


def _describe_frame(native: Any) -> Schema:
    frame = nw.from_native(native, eager_only=True)
    # Building a narwhals series for each column would dominate a prediction on a wide pandas frame.
    dtypes: Any = native.dtypes if frame.implementation.is_pandas() else [None] * len(frame.columns)
    return {
        name: Column(dtype) if _is_numpy_dtype(dtype, "biufM") else _describe_series(frame.get_column(name))
        for name, dtype in zip(frame.columns, dtypes, strict=True)
    }


def _is_numpy_dtype(dtype: Any, kinds: str) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in kinds


def _describe_series(series: Any) -> Column:
    native_dtype = series.to_native().dtype
    if _is_numpy_dtype(native_dtype, "c"):
        return OPAQUE._replace(error="is complex. Complex data not supported")
    if len(series) and (null_count := series.null_count()) == len(series):
        return EMPTY
    has_nulls = len(series) > 0 and null_count > 0
    if series.dtype in (nw.String, nw.Object):
        return _describe_objects(series, has_nulls)
    if series.dtype in (nw.Categorical, nw.Enum):
        return TEXT if isinstance(next(iter(series.drop_nulls()), None), str) else OPAQUE
    if _needs_arrow(series):
        from daskmeans.io.tables.arrow import describe_array

        return describe_array(_convert_to_arrow(series))
    if series.dtype.is_numeric() or series.dtype == nw.Boolean:
        return Column(np.dtype(getattr(native_dtype, "numpy_dtype", None) or series[:0].to_numpy().dtype), has_nulls)
    if hasattr(native_dtype, "subtype") and _is_numpy_dtype(native_dtype.subtype, "biuf") and native_dtype.kind != "O":
        return Column(native_dtype.subtype, has_nulls)  # A sparse column of pandas.
    return OPAQUE


def _needs_arrow(series: Any) -> bool:
    return series.dtype in (nw.List, nw.Array, nw.Struct, nw.Decimal) or (
        series.dtype == nw.Unknown and hasattr(series.to_native().dtype, "pyarrow_dtype")
    )


def _describe_objects(series: Any, has_nulls: bool) -> Column:
    """Describe a column of strings or Python objects."""
    present = series.drop_nulls() if has_nulls else series
    sample = present.gather_every(len(present) // PROFILE_VALUE_COUNT + 1).to_list()
    if not sample:
        return TEXT
    if isinstance(sample[0], dict):
        return _describe_dictionaries(sample, has_nulls)
    if all(isinstance(value, _VECTOR_TYPES) for value in sample):
        return _describe_vectors(present.to_list(), has_nulls)
    if all(isinstance(value, str) for value in sample):
        return describe_strings(sample, partial(_list_non_numbers, series))
    if measure_number_share(sample) < 0.5 and not all(isinstance(value, _NUMBER_TYPES) for value in sample):
        return OPAQUE
    for row, (value, is_null) in enumerate(zip(series.to_list(), series.is_null().to_list(), strict=True)):
        if not is_null and not isinstance(value, _NUMBER_TYPES):
            return describe_non_number(*find_non_number(enumerate(series.to_list())) or (row, str(value)))
    return Column(np.dtype(np.float64), has_nulls)


def _list_non_numbers(series: Any) -> Iterable[tuple[int, object]]:
    if series.dtype != nw.String:
        return enumerate(series.to_list())
    rows = np.flatnonzero(~series.fill_null("0").str.contains(WHOLE_NUMBER).to_numpy().astype(bool))
    return zip(rows.tolist(), series[rows].to_list(), strict=True) if len(rows) else ()


def _describe_dictionaries(sample: list[Any], has_nulls: bool) -> Column:
    """Describe a column of dictionaries, as which pandas reads the vectors of Spark ML."""
    if list(sample[0]) != ["type", "size", "indices", "values"]:
        return OPAQUE
    size = sample[0]["size"] if sample[0]["type"] == 0 else len(sample[0]["values"])
    return Column(np.dtype(np.float64), has_nulls, int(size))


def _describe_vectors(vectors: list[Any], has_nulls: bool) -> Column:
    first = next((vector for vector in vectors if len(vector)), None)
    if first is None or not isinstance(first[0], (*_NUMBER_TYPES, *_VECTOR_TYPES, type(None))):
        return OPAQUE
    if isinstance(first[0], _VECTOR_TYPES):
        return OPAQUE._replace(error="holds lists of lists. Flatten them to vectors, or select other columns")
    dtypes = {getattr(vector, "dtype", np.dtype(object)) for vector in vectors}
    dtype = np.result_type(*dtypes) if all(_is_numpy_dtype(dtype, "biuf") for dtype in dtypes) else np.dtype(np.float64)
    return Column(dtype, has_nulls, len(first))


def _convert_series(series: Any, column: Column, first_row: int) -> Any:
    """Return `series` as ``Table.read_columns`` does."""
    if not column.is_numeric:
        return series.to_numpy().astype(column.dtype, copy=False)
    if _needs_arrow(series) or (column.vector_length and isinstance(next(iter(series.drop_nulls()), None), dict)):
        from daskmeans.io.tables.arrow import convert_column

        return convert_column(_convert_to_arrow(series), column, series.name, first_row)
    is_null = series.is_null().to_numpy().astype(bool) if column.is_nullable else np.zeros(len(series), bool)
    present = series.filter(~series.is_null()) if is_null.any() else series
    if column.vector_length is None:
        values = np.asarray(present.to_numpy()).astype(column.dtype, copy=False)
    else:
        vectors = present.to_list()
        lengths = np.array([len(vector) if isinstance(vector, _VECTOR_TYPES) else 1 for vector in vectors], np.intp)
        check_vector_lengths(lengths, column.vector_length, series.name, first_row + np.flatnonzero(~is_null))
        values = np.array(vectors, column.dtype).reshape(-1, column.vector_length)
    if not is_null.any():
        return values
    result = np.ma.MaskedArray(np.zeros((len(series), *values.shape[1:]), column.dtype), True)
    result[~is_null] = values
    return result


def _get_arrow_type(series: Any) -> Any:
    from daskmeans.io.tables.arrow import pa

    native = series.to_native()
    if _is_numpy_dtype(native.dtype, "O"):
        return pa.infer_type(native.to_numpy(), from_pandas=True)
    return _convert_to_arrow(series[:1]).type


def _convert_to_arrow(series: Any) -> Any:
    from daskmeans.io.tables.arrow import pa

    if not series.implementation.is_pandas():
        return series.to_arrow()
    return pa.array(series.to_native())
