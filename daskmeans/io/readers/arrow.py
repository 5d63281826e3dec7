"""Conversion of Arrow columns, which the Parquet and CSV readers produce."""

from typing import Any

import numpy as np

from daskmeans.io.extras import import_extra
from daskmeans.io.readers.tables import Column

pa = import_extra("pyarrow", "tables")


def is_list_type(data_type: Any) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def get_numpy_dtype(data_type: Any) -> np.dtype:
    """Return the dtype to which ``convert_column`` converts scalars of `data_type`."""
    if pa.types.is_decimal(data_type):
        return np.dtype(np.float64)
    if pa.types.is_boolean(data_type):
        return np.dtype(bool)
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        kind = "f" if pa.types.is_floating(data_type) else "i" if pa.types.is_signed_integer(data_type) else "u"
        return np.dtype(f"{kind}{data_type.byte_width}")
    return np.dtype(f"M8[{data_type.unit}]" if pa.types.is_timestamp(data_type) else object)


def convert_column(values: Any, column: Column, name: str, first_row: int) -> np.ndarray:
    """Return a chunked Arrow array as a NumPy array that is masked where values are null."""
    values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if column.list_length is None:
        return _convert_scalars(values, column.dtype)
    is_valid = values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else None
    if not isinstance(values.type, pa.FixedSizeListType):
        lengths = np.diff(values.offsets.to_numpy())
        is_ragged = (lengths != column.list_length) & (True if is_valid is None else is_valid)
        if is_ragged.any():
            row = int(is_ragged.argmax())
            raise ValueError(
                f"row {first_row + row} of column {name!r} has {lengths[row]} values; expected {column.list_length}"
            )
    rows = _convert_scalars(values.flatten(), column.dtype).reshape(-1, column.list_length)
    if is_valid is None:
        return rows
    result = np.ma.MaskedArray(np.zeros((len(values), column.list_length), column.dtype), True)
    result[is_valid] = rows
    return result


def _convert_scalars(values: Any, dtype: np.dtype) -> np.ndarray:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if dtype.kind not in "biuf":
        return values.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if values.type != (data_type := pa.from_numpy_dtype(dtype)):
        values = values.cast(data_type, safe=False)
    if not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    filled = values.fill_null(pa.array(np.zeros(1, dtype))[0]).to_numpy(zero_copy_only=False)
    return np.ma.MaskedArray(filled, values.is_null().to_numpy(zero_copy_only=False))
