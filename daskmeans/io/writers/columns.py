"""One array of an output, and the conversion of its blocks to the types that a format can store."""

import json
import math
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from typing import Any, Self

import numpy as np

OMITTED_LABEL = -1
TEXT_KINDS = "OSUT"
_TEXT_ITEM_BYTES = 100  # An estimate for a Python string and its pointer.


def is_text(dtype: np.dtype) -> bool:
    """Return whether the formats without a date type store `dtype` as text."""
    return dtype.kind in TEXT_KINDS + "Mm"


@dataclass(frozen=True)
class Encoding:
    """The type of a column. It holds no values, so tasks can carry it.

    Attributes
    ----------
    dtype, item_shape
        The NumPy type of each row's value, and its shape: ``()``, or that of a vector.
    arrow_type
        If not None, the blocks are Arrow arrays of this type. Otherwise they are NumPy arrays, which may be masked.
    has_nulls
        Whether integers or Booleans may be missing, which array formats can store only as a reserved value.
    """

    dtype: np.dtype
    item_shape: tuple[int, ...] = ()
    arrow_type: Any = None
    has_nulls: bool = False

    @classmethod
    def from_arrow(cls, arrow_type: Any, has_nulls: bool, list_length: int | None = None) -> Self:
        """`list_length` is the length of every list, if that is known and `arrow_type` does not state it."""
        import pyarrow as pa

        value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
        if (length := getattr(arrow_type, "list_size", list_length)) and hasattr(arrow_type, "value_field"):
            value_type = arrow_type.value_type
        else:
            length = None
        if pa.types.is_integer(value_type) or pa.types.is_floating(value_type) or pa.types.is_boolean(value_type):
            return cls(np.dtype(value_type.to_pandas_dtype()), (length,) if length else (), arrow_type, has_nulls)
        return cls(np.dtype(object), (), arrow_type)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.item_shape) * (_TEXT_ITEM_BYTES if self.dtype.kind in "OT" else self.dtype.itemsize)

    @property
    def fill_value(self) -> int | None:
        """The stored value of a missing integer: -1 where no valid value can be negative, or else an extreme."""
        if not self.has_nulls or self.dtype.kind not in "biu":
            return None
        if self.dtype == np.uint64:
            return int(np.iinfo(np.uint64).max)
        return int(np.iinfo(np.int64).min) if self.dtype.kind == "i" else -1

    @property
    def stored_dtype(self) -> np.dtype:
        """The dtype of the results of `encode_block`."""
        if is_text(self.dtype):
            return np.dtype(object)
        return self.dtype if self.fill_value is None or self.dtype == np.uint64 else np.dtype(np.int64)

    def convert_to_numpy(self, block: Any) -> np.ndarray:
        """Return numbers, masked where they are missing, or an object array of ``str``, with None where missing."""
        if self.arrow_type is not None:
            return _convert_arrow_text(block) if is_text(self.dtype) else self._convert_arrow_numbers(block)
        if not is_text(self.dtype):
            return block
        values, is_missing = np.ma.getdata(block), np.ma.getmaskarray(block)
        if values.dtype.kind in "Mm":
            values, is_missing = values.astype(str), is_missing | np.isnat(values)
        text = np.array([_format_value(value) for value in values.flat], object).reshape(values.shape)
        text[is_missing] = None
        return text

    def list_scalar_names(self, name: str) -> list[str]:
        """Return one name per value of a row, for the formats without vectors."""
        return [f"{name}_{index}" for index in range(math.prod(self.item_shape))] if self.item_shape else [name]

    def split_items(self, block: Any) -> list[np.ndarray]:
        """Return the result of `convert_to_numpy` for one row axis, as one column per scalar name."""
        return list(self.convert_to_numpy(block).reshape(len(block), -1).T)

    def encode_block(self, block: Any) -> np.ndarray:
        """Return a plain array for a format without nulls, with NaN, empty text or `fill_value` for missing values."""
        values = self.convert_to_numpy(block)
        if is_text(self.dtype):
            return np.where(np.equal(values, np.array(None)), "", values)
        if self.fill_value is not None:
            values = values.astype(self.stored_dtype)
            if np.ma.filled(values == self.fill_value, False).any():
                raise ValueError(f"A column has the value {self.fill_value}, which marks its nulls. Write Parquet.")
            return np.ma.filled(values, self.fill_value)
        if np.ma.is_masked(values):
            return np.ma.filled(values, np.nan if self.dtype.kind == "f" else OMITTED_LABEL)
        return np.asarray(values)

    def get_arrow_type(self) -> Any:
        import pyarrow as pa

        if self.arrow_type is not None:
            return self.arrow_type
        value_type = pa.string() if self.dtype.kind in TEXT_KINDS else pa.from_numpy_dtype(self.dtype)
        return pa.list_(value_type, math.prod(self.item_shape)) if self.item_shape else value_type

    def convert_to_arrow(self, block: Any) -> Any:
        """Return the block of one row axis as an Arrow array, in which missing values are null."""
        import pyarrow as pa

        if self.arrow_type is not None:
            return block
        if self.dtype.kind in TEXT_KINDS:
            values = pa.array(self.convert_to_numpy(block).ravel(), pa.string())
        else:
            data = np.ma.getdata(block).astype(self.dtype.newbyteorder("="), copy=False).ravel()
            values = pa.array(data, mask=block.mask.ravel() if np.ma.is_masked(block) else None)
        return pa.FixedSizeListArray.from_arrays(values, math.prod(self.item_shape)) if self.item_shape else values

    def _convert_arrow_numbers(self, block: Any) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        values = pc.list_flatten(block) if self.item_shape else block.cast(pa.from_numpy_dtype(self.dtype))
        if not values.null_count and not block.null_count:
            return np.asarray(values).reshape(-1, *self.item_shape)
        data = np.asarray(values.fill_null(pa.array(np.zeros(1, self.dtype))[0]))
        present = np.ma.MaskedArray(data, np.asarray(values.is_null())).reshape(-1, *self.item_shape)
        if not self.item_shape:
            return present
        rows = np.ma.masked_all((len(block), *self.item_shape), self.dtype)
        rows[np.asarray(block.is_valid())] = present
        return rows


@dataclass(frozen=True, eq=False)
class Column:
    """A NumPy or Dask array with one value or vector per row. `item_dimension` names the axis of the vectors."""

    values: Any
    encoding: Encoding
    item_dimension: str = "feature"
    attributes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_array(cls, values: Any, row_ndim: int | None = None, **fields: Any) -> Self:
        """The first `row_ndim` axes of `values`, by default all, are row axes."""
        import dask.array as da

        has_nulls = np.ma.isMaskedArray(da.utils.meta_from_array(values)) and (
            isinstance(values, da.Array) or np.ma.is_masked(values)
        )
        item_shape = tuple(map(int, values.shape[row_ndim:])) if row_ndim else ()
        return cls(values, Encoding(values.dtype, item_shape, has_nulls=has_nulls), **fields)

    @classmethod
    def from_labels(cls, labels: Any, row_ndim: int | None = None) -> Self:
        """A masked label is stored as that of an omitted row."""
        column = cls.from_array(labels, row_ndim, item_dimension="neighbor")
        return replace(column, encoding=replace(column.encoding, has_nulls=False))

    @property
    def row_shape(self) -> tuple[int, ...]:
        is_flat = self.encoding.arrow_type is not None or not self.encoding.item_shape
        return self.values.shape if is_flat else self.values.shape[: -len(self.encoding.item_shape)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.row_shape + self.encoding.item_shape))


def _format_value(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _format_arrow_value(value: Any) -> str | None:
    match value:
        case None | str():
            return value
        case bytes():
            return value.hex()
        case Decimal():
            return format(value, "f")
        case date() | time():
            return value.isoformat()
        case list() | dict():
            return json.dumps(value, default=_format_arrow_value, ensure_ascii=False)
    return str(value)


def _convert_arrow_text(block: Any) -> np.ndarray:
    """Return text from which each value can be restored: ISO 8601, hexadecimal digits for bytes, JSON for nested."""
    return np.array([_format_arrow_value(value) for value in block.to_pylist()], object)
