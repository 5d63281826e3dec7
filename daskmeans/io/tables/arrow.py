"""Tables that yield Arrow columns, and the conversion of those to NumPy."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskmeans.io.extras import import_extra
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
    describe_strings,
    mark_row_index,
    merge_schemas,
)
from daskmeans.io.tables.table import Table

pa = import_extra("pyarrow", "tables")

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]


@dataclass(kw_only=True, eq=False, repr=False)
class ArrowBackedTable(Table):
    """A table whose values pass through Arrow."""

    @abstractmethod
    def read_stored(self, rows: slice, names: Sequence[str]) -> Any:
        """Return `rows` of the columns `names` as an Arrow table with the stored types."""

    def read_columns(self, rows: slice, schema: Schema) -> list[Any]:
        table = self.read_stored(rows, list(schema))
        return [convert_column(table[name], column, name, rows.start) for name, column in schema.items()]

    def iterate_stored(self, rows: slice, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Yield the name and values of each column of ``read_stored``."""
        table = self.read_stored(rows, names)
        return ((name, table[name]) for name in names)

    def read_arrow(self, rows: slice, arrow_schema: Any) -> Any:
        return cast_table(self.read_stored(rows, arrow_schema.names), arrow_schema)


@dataclass(kw_only=True, eq=False, repr=False)
class MemoryArrowTable(ArrowBackedTable):
    table: Any

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        return select_fields(self.table.schema, names)

    def read_stored(self, rows: slice, names: Sequence[str]) -> Any:
        return self.table.select(list(names))[rows]


def open_arrow_table(table: Any, name: str) -> MemoryArrowTable:
    return MemoryArrowTable(
        name=name,
        format="memory",
        schema=describe_table(table, name),
        row_count=len(table),
        row_chunks=1,
        is_in_memory=True,
        table=table,
    )


def select_fields(arrow_schema: Any, names: Sequence[str]) -> Any:
    return pa.schema([arrow_schema.field(name) for name in names])


def cast_table(table: Any, arrow_schema: Any) -> Any:
    """Return the columns of `arrow_schema` from a table or dictionary, in its types. A lossy cast is an error."""
    return pa.Table.from_arrays([table[field.name].cast(field.type) for field in arrow_schema], schema=arrow_schema)


def unify_schemas(source_name: str, arrow_schemas: Sequence[Any]) -> Any:
    """Return the narrowest types that hold the values of each of `arrow_schemas`."""
    try:
        return pa.unify_schemas(arrow_schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(f"The parts of {source_name} store a column in incompatible types. {error}") from error


def describe_table(table: Any, source_name: str) -> Schema:
    """Describe an Arrow table or record batch."""
    check_distinct_names(source_name, table.schema.names)
    schema = {name: describe_array(table[name]) for name in table.schema.names}
    return mark_index_columns(schema, table.schema)


def mark_index_columns(schema: Schema, arrow_schema: Any) -> Schema:
    """Return `schema` with the columns in which pandas saved its index marked as skipped."""
    return mark_row_index(schema, (arrow_schema.pandas_metadata or {}).get("index_columns", ()))


def describe_array(values: Any) -> Column:
    """Describe an Arrow array, which may be chunked, from its values."""
    if describe_type(values.type) == TEXT and not pa.types.is_dictionary(values.type):
        return describe_strings(sample_values(values), partial(_list_non_numbers, values))
    if isinstance(values, pa.ChunkedArray):
        chunks = [chunk for chunk in values.chunks if len(chunk)] or [pa.array([], values.type)]
        names = [f"chunk {index}" for index in range(len(chunks))]
        return merge_schemas([{"": describe_array(chunk)} for chunk in chunks], names)[""]
    values = _get_storage(values)
    column = describe_type(values.type)
    if not column.is_numeric:
        return column
    if len(values) and values.null_count == len(values):
        return EMPTY
    if column.vector_length is None:
        return column._replace(is_nullable=values.null_count > 0)
    length = measure_vector_length(values) or column.vector_length
    if is_spark_vector(values.type):
        stored_count = None if values.null_count else len(values.field("values").flatten())
        return column._replace(is_nullable=values.null_count > 0, vector_length=length, sparse_value_count=stored_count)
    return column._replace(is_nullable=values.null_count + values.flatten().null_count > 0, vector_length=length)


def _list_non_numbers(values: Any) -> Iterator[tuple[int, object]]:
    import pyarrow.compute as compute  # Workers that only read numbers need not import it.

    is_number = compute.match_substring_regex(values.cast(pa.large_string()), WHOLE_NUMBER).fill_null(True)
    return ((row, values[row].as_py()) for row in np.flatnonzero(~np.asarray(is_number)).tolist())


def sample_values(values: Any) -> list[Any]:
    """Return evenly spaced values of an Arrow array, without the nulls among them."""
    sample = (values[row].as_py() for row in range(0, len(values), len(values) // PROFILE_VALUE_COUNT + 1))
    return [value for value in sample if value is not None]


def describe_type(data_type: Any) -> Column:
    """Describe a column by its Arrow type alone. `vector_length` is 0 where only the values give it."""
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_null(data_type):
        return EMPTY
    if is_spark_vector(data_type):
        return Column(np.dtype(np.float64), vector_length=0)
    if isinstance(data_type, _LIST_TYPES):
        element = describe_type(data_type.value_type)
        if not element.is_numeric or element == EMPTY:
            return OPAQUE
        if element.vector_length is not None:
            return OPAQUE._replace(error="holds lists of lists. Flatten them to vectors, or select other columns")
        return element._replace(vector_length=getattr(data_type, "list_size", 0))
    if pa.types.is_decimal(data_type):
        return Column(np.dtype(np.float64))
    if pa.types.is_boolean(data_type):
        return Column(np.dtype(bool))
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        kind = "f" if pa.types.is_floating(data_type) else "i" if pa.types.is_signed_integer(data_type) else "u"
        return Column(np.dtype(f"{kind}{data_type.byte_width}"))
    if pa.types.is_timestamp(data_type):
        return Column(np.dtype(f"M8[{data_type.unit}]"))
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return TEXT if value_type in (pa.string(), pa.large_string(), pa.string_view()) else OPAQUE


def is_spark_vector(data_type: Any) -> bool:
    """Whether this is Spark ML's vector type: `type` 1 has all `values`, and `type` 0 those at `indices` of `size`."""
    return pa.types.is_struct(data_type) and data_type.names == _SPARK_VECTOR_FIELDS


def measure_vector_length(values: Any) -> int:
    """Return the length of the first vector of `values` that has elements, or 0."""
    for row in _get_storage(values):
        if row.is_valid and (
            length := (row["size"].as_py() or len(row["values"])) if is_spark_vector(row.type) else len(row)
        ):
            return length
    return 0


def convert_column(values: Any, column: Column, name: str, first_row: int) -> Any:
    """Return an Arrow array as a NumPy array that is masked where null, or as CSR rows if `column` is sparse."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    values, length = _get_storage(values), column.vector_length
    if column.is_numeric and values.null_count == len(values) and column.sparse_value_count is None:
        return np.ma.MaskedArray(np.zeros(len(values) if length is None else (len(values), length), column.dtype), True)
    if length is None:
        return _convert_scalars(values, column.dtype)
    is_valid = values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else None
    row_indices = first_row + (np.arange(len(values)) if is_valid is None else np.flatnonzero(is_valid))
    present = values if is_valid is None else values.drop_null()
    if is_spark_vector(values.type):
        rows = _convert_spark_vectors(present, length, name, row_indices)
        rows = rows.toarray() if column.sparse_value_count is None else rows
    else:
        if getattr(values.type, "list_size", None) != length:
            check_vector_lengths(_get_list_lengths(present), length, name, row_indices)
        rows = _convert_scalars(present.flatten(), column.dtype).reshape(-1, length)
    if is_valid is None:
        return rows
    result = np.ma.MaskedArray(np.zeros((len(values), length), column.dtype), True)
    result[is_valid] = rows
    return result


def _get_storage(values: Any) -> Any:
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _get_list_lengths(values: Any) -> np.ndarray:
    return values.value_lengths().fill_null(0).to_numpy()


def _convert_scalars(values: Any, dtype: np.dtype) -> np.ndarray:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if dtype.kind not in "biuf":
        return values.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # The direct cast is not correctly rounded.
    if values.type != (data_type := pa.from_numpy_dtype(dtype)):
        values = values.cast(data_type, safe=False)
    if not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    filled = values.fill_null(pa.array(np.zeros(1, dtype))[0]).to_numpy(zero_copy_only=False)
    return np.ma.MaskedArray(filled, values.is_null().to_numpy(zero_copy_only=False))


def _convert_spark_vectors(vectors: Any, length: int, name: str, row_indices: np.ndarray) -> Any:
    from scipy.sparse import csr_array

    kinds, sizes, indices, values = vectors.flatten()
    is_sparse, counts = kinds.to_numpy() == 0, _get_list_lengths(values)
    check_vector_lengths(np.where(is_sparse, sizes.fill_null(0).to_numpy(), counts), length, name, row_indices)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
    positions[np.repeat(is_sparse, counts)] = indices.filter(pa.array(is_sparse)).flatten().to_numpy()
    rows = csr_array((np.array(values.flatten(), np.float64), positions, offsets), (len(vectors), length))
    rows.check_format()
    rows.sum_duplicates()
    return rows
