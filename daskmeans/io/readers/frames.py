"""pandas and Dask DataFrames. NA in a nullable dtype is a null; NaN in a NumPy dtype is an ordinary NaN."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmeans.io.arrays.dask_graph import GraphArray
from daskmeans.io.arrays.stored import Columns, StoredArray
from daskmeans.io.readers.tables import (
    Column,
    Table,
    check_distinct_names,
    choose_features,
    get_scalar_column,
    join_columns,
    open_table,
)
from daskmeans.io.source import Metadata

_NAME = "DataFrame"


@dataclass(kw_only=True, eq=False, repr=False)
class FrameTable(Table):
    frame: Any

    def read_columns(self, rows: slice, names: Sequence[str]) -> list[np.ndarray]:
        return [_convert_series(self.frame[name].iloc[rows], self.schema[name]) for name in names]

    def read_rows(self, rows: slice, names: Sequence[str], dtype: np.dtype) -> np.ndarray:
        frame = self.frame if list(names) == list(self.schema) else self.frame[list(names)]
        return _convert_frame(frame.iloc[rows], [self.schema[name] for name in names], dtype)


def open_frame(frame: Any, columns: Columns, exclude: Collection[str]) -> StoredArray:
    renamed, schema = _describe_frame(frame.infer_objects())
    table = FrameTable(name=_NAME, schema=schema, row_count=len(frame), row_chunks=1, is_in_memory=True, frame=renamed)
    array = open_table(table, Metadata(), columns, exclude)
    array.metadata = _drop_positional_names(array.metadata, frame)
    return array


def open_dask_frame(frame: Any, columns: Columns, exclude: Collection[str]) -> GraphArray:
    """Count the rows of each partition, which costs a pass."""
    renamed, schema = _describe_frame(frame)
    names, dtype, metadata = choose_features(_NAME, schema, Metadata(format="Dask DataFrame"), columns, exclude)
    selected = [schema[name] for name in names]
    array = _convert_partitions(renamed[list(names)], (len(names),), dtype, _convert_frame, selected, dtype)
    metadata = replace(_drop_positional_names(metadata, frame), opening_passes=1.0)
    return GraphArray(_NAME, array, metadata, has_selected_columns=True)


def open_dask_frame_column(frame: Any, name: str) -> GraphArray:
    renamed, schema = _describe_frame(frame)
    column = get_scalar_column(_NAME, schema, name)
    return GraphArray(name, _convert_partitions(renamed[name], (), column.dtype, _convert_series, column))


def convert_series(series: Any) -> np.ndarray:
    return _convert_series(series, _describe_dtype(series.dtype))


def _convert_partitions(frame: Any, row_shape: tuple[int, ...], dtype: np.dtype, convert: Any, *arguments: Any) -> Any:
    import dask
    import dask.array as da

    partitions = frame.to_delayed()
    lengths = dask.compute(*map(dask.delayed(len), partitions))
    blocks = [
        da.from_delayed(dask.delayed(convert)(partition, *arguments), (length, *row_shape), dtype)
        for partition, length in zip(partitions, lengths, strict=True)
    ]
    return da.concatenate(blocks)


def _describe_frame(frame: Any) -> tuple[Any, dict[str, Column]]:
    """Return `frame` with string column names, and its schema."""
    labels = frame.columns.tolist()
    names = [str(label) for label in labels]
    check_distinct_names(_NAME, names)
    schema = dict(zip(names, map(_describe_dtype, frame.dtypes), strict=True))
    if names != labels:
        frame = frame.copy(deep=False)
        frame.columns = names
    return frame, schema


def _drop_positional_names(metadata: Metadata, frame: Any) -> Metadata:
    """Follow scikit-learn: only string labels are feature names."""
    is_named = all(isinstance(label, str) for label in frame.columns.tolist())
    return metadata if is_named else replace(metadata, feature_names=None)


def _describe_dtype(dtype: Any) -> Column:
    if isinstance(dtype, np.dtype):
        return Column(dtype, error="is complex. Complex data not supported" if dtype.kind == "c" else None)
    if dtype.kind in "biuf":
        return Column(np.dtype(getattr(dtype, "numpy_dtype", np.float64)), is_nullable=True)
    return Column(np.dtype(object))


def _convert_series(series: Any, column: Column) -> np.ndarray:
    if column.is_nullable:
        return np.ma.MaskedArray(series.to_numpy(column.dtype, na_value=0), series.isna().to_numpy())
    return series.to_numpy(column.dtype)


def _convert_frame(frame: Any, columns: list[Column], dtype: np.dtype) -> np.ndarray:
    if not any(column.is_nullable for column in columns):
        return frame.to_numpy(dtype)
    return join_columns([_convert_series(frame.iloc[:, index], item) for index, item in enumerate(columns)], dtype)
