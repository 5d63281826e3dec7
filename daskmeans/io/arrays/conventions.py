"""Missing values and packing according to the CF conventions, which NetCDF and xarray's Zarr stores follow."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from daskmeans.io.arrays.stored import Selection, StoredArray, get_fields, mask_values

VALID_RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")

# What the NetCDF library stores where nothing was written. Its manual tells readers not to assume one for bytes.
_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


@dataclass(frozen=True)
class Decoder:
    """Converts stored values to `dtype`: ``stored * scale + offset``.

    The result is masked where the stored values equal a missing value or, viewed as `stored_dtype`, lie outside
    `valid_range`, either end of which can be None.
    """

    stored_dtype: np.dtype
    dtype: np.dtype
    missing_values: tuple[Any, ...]
    valid_range: tuple[Any, Any]
    scale: Any
    offset: Any

    @property
    def can_mask(self) -> bool:
        return bool(self.missing_values) or self.valid_range != (None, None)

    def decode_values(self, stored: np.ndarray) -> np.ndarray:
        stored = np.asarray(stored)
        values = stored.view(self.stored_dtype) if stored.dtype.kind != self.stored_dtype.kind else stored
        masks = [np.isnan(stored) if np.isnan(value) else stored == value for value in self.missing_values]
        minimum, maximum = self.valid_range
        masks += [] if minimum is None else [values < minimum]
        masks += [] if maximum is None else [values > maximum]
        mask: Any = reduce(operator.or_, masks) if masks else np.False_
        if self.scale is None and self.offset is None and self.dtype == stored.dtype and not mask.any():
            return stored
        if self.dtype.kind != "f":
            return np.ma.MaskedArray(values, mask)
        values = values.astype(self.dtype)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return mask_values(values, mask)


@dataclass(kw_only=True, eq=False, repr=False)
class DecodedArray(StoredArray):
    array: StoredArray
    decoder: Decoder

    def read(self, selection: Selection) -> np.ndarray:
        return self.decoder.decode_values(self.array.read(selection))


def get_default_fill_value(dtype: np.dtype) -> Any:
    value = _DEFAULT_FILL_VALUES.get(f"{dtype.kind}{dtype.itemsize}")
    return None if value is None else dtype.type(value)


def build_decoder(
    name: str, dtype: np.dtype, attributes: dict[str, Any], implicit_missing: Sequence[Any]
) -> Decoder | None:
    """Return the decoder that `attributes` call for, or None if stored values need no decoding.

    The values `implicit_missing` are missing too, but do not by themselves turn integers into floating point.
    """
    if dtype.kind not in "iuf":
        return None
    missing = [*_get_numbers(name, attributes, "_FillValue"), *_get_numbers(name, attributes, "missing_value")]
    scale, offset = _get_packing(name, attributes)
    is_unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
    stored_dtype = np.dtype(dtype.str.replace("i", "u")) if is_unsigned else dtype
    valid_range = _get_stored_range(name, attributes, stored_dtype)
    packing = [value for value in (scale, offset) if value is not None]
    is_declared = bool(missing or packing or is_unsigned or valid_range != (None, None))
    missing += [] if is_unsigned else implicit_missing
    if not (is_declared or missing):
        return None
    if dtype.kind == "f":
        # An attribute may have more precision than the values: float32(1e20) != 1e20.
        with np.errstate(over="ignore"):
            missing = [dtype.type(value) for value in missing]
            minimum, maximum = (None if value is None else dtype.type(value) for value in valid_range)
            valid_range = minimum, maximum
    decoded_dtype = np.result_type(dtype, np.float32, *packing) if is_declared or dtype.kind == "f" else dtype
    return Decoder(stored_dtype, decoded_dtype, tuple(np.unique(missing)), valid_range, scale, offset)


def decode_array(array: StoredArray, attributes: dict[str, Any], implicit_missing: Sequence[Any] = ()) -> StoredArray:
    decoder = build_decoder(array.name, array.dtype, attributes, implicit_missing)
    if decoder is None:
        return array
    fields = get_fields(array, dtype=decoder.dtype, is_masked=decoder.can_mask)
    return DecodedArray(**fields, array=array, decoder=decoder)


def unpack_valid_range(name: str, attributes: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Return ``valid_min`` and ``valid_max`` for values that were stored as `dtype` and are already unpacked."""
    is_unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
    ends = _get_stored_range(name, attributes, np.dtype(dtype.str.replace("i", "u")) if is_unsigned else dtype)
    scale, offset = _get_packing(name, attributes)
    scale, offset, margin = float(scale or 1), float(offset or 0), 0.5 * (dtype.kind != "f")
    keys = ("valid_min", "valid_max")[:: 1 if scale > 0 else -1]
    pairs = zip(keys, ends, (-margin, margin), strict=True)
    return {key: (float(end) + shift) * scale + offset for key, end, shift in pairs if end is not None}


def _get_packing(name: str, attributes: dict[str, Any]) -> tuple[Any, Any]:
    scale, offset = (next(iter(_get_numbers(name, attributes, key)), None) for key in ("scale_factor", "add_offset"))
    return scale, offset


def _get_stored_range(name: str, attributes: dict[str, Any], dtype: np.dtype) -> tuple[Any, Any]:
    """Return the valid range in the units of the stored values."""
    keys = [key for key in VALID_RANGE_ATTRIBUTES if not isinstance(attributes.get(key), str)]  # Text is a comment.
    pair, minimum, maximum = (
        _get_numbers(name, attributes if key in keys else {}, key) for key in VALID_RANGE_ATTRIBUTES
    )
    ends = list(pair) if len(pair) == 2 else [next(iter(minimum), None), next(iter(maximum), None)]
    scale, offset = _get_packing(name, attributes)
    is_packed = dtype.kind != "f" and (scale is not None or offset is not None)
    if is_packed and any(isinstance(end, np.floating) for end in ends):
        # CF gives the range the stored type. Where it has the unpacked type, as in NCEP's files, it has those units.
        ends = [None if end is None else np.round((float(end) - (offset or 0)) / (scale or 1)) for end in ends]
        ends = ends[::-1] if (scale or 1) < 0 else ends
    elif dtype.kind == "u" and "_Unsigned" in attributes:
        ends = [None if end is None else int(end) % 256**dtype.itemsize for end in ends]
    return ends[0], ends[1]


def get_units(attributes: dict[str, Any]) -> str | None:
    return str(attributes.get("units") or "").strip() or None


def _get_numbers(name: str, attributes: dict[str, Any], key: str) -> np.ndarray:
    value = attributes.get(key)
    numbers = np.ravel([] if value is None else value)
    try:
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(np.float64)
    except TypeError, ValueError:
        raise ValueError(f"The attribute {key} of {name} is {value!r}; expected a number.") from None
