"""Missing values and packing according to the CF conventions, which NetCDF and xarray's Zarr stores follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.io.arrays.stored import Selection, StoredArray, get_fields, mask_values


@dataclass(frozen=True)
class Decoder:
    """Converts stored values to `dtype`: ``stored * scale + offset``, masked where they equal a missing value."""

    stored_dtype: np.dtype
    dtype: np.dtype
    missing_values: tuple[Any, ...]
    scale: Any
    offset: Any

    def decode_values(self, stored: np.ndarray) -> np.ndarray:
        stored = np.asarray(stored)
        mask = None
        for value in self.missing_values:
            matches = np.isnan(stored) if np.isnan(value) else stored == value
            mask = matches if mask is None else mask | matches
        is_unchanged = self.scale is None and self.offset is None and self.dtype == stored.dtype
        if is_unchanged and (mask is None or not mask.any()):
            return stored
        values = stored.view(self.stored_dtype).astype(self.dtype)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values if mask is None else mask_values(values, mask)


@dataclass(kw_only=True, eq=False, repr=False)
class DecodedArray(StoredArray):
    array: StoredArray
    decoder: Decoder

    def read(self, selection: Selection) -> np.ndarray:
        return self.decoder.decode_values(self.array.read(selection))


def build_decoder(name: str, dtype: np.dtype, attributes: dict[str, Any], is_nan_missing: bool) -> Decoder | None:
    """Return the decoder that `attributes` call for, or None if stored values need no decoding."""
    if dtype.kind not in "iuf":
        return None
    missing = [*_get_numbers(name, attributes, "_FillValue"), *_get_numbers(name, attributes, "missing_value")]
    scale = next(iter(_get_numbers(name, attributes, "scale_factor")), None)
    offset = next(iter(_get_numbers(name, attributes, "add_offset")), None)
    is_unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
    if dtype.kind == "f":
        # An attribute may have more precision than the values: float32(1e20) != 1e20.
        with np.errstate(over="ignore"):
            missing = [dtype.type(value) for value in missing + [np.nan] * is_nan_missing]
    packing = [value for value in (scale, offset) if value is not None]
    if not (missing or packing or is_unsigned):
        return None
    stored_dtype = np.dtype(dtype.str.replace("i", "u")) if is_unsigned else dtype
    decoded_dtype = np.result_type(dtype, np.float32, *packing)
    return Decoder(stored_dtype, decoded_dtype, tuple(np.unique(missing)), scale, offset)


def decode_array(array: StoredArray, attributes: dict[str, Any], *, is_nan_missing: bool = False) -> StoredArray:
    decoder = build_decoder(array.name, array.dtype, attributes, is_nan_missing)
    if decoder is None:
        return array
    fields = get_fields(array, dtype=decoder.dtype, is_masked=bool(decoder.missing_values))
    return DecodedArray(**fields, array=array, decoder=decoder)


def get_units(attributes: dict[str, Any]) -> str | None:
    return str(attributes.get("units") or "").strip() or None


def _get_numbers(name: str, attributes: dict[str, Any], key: str) -> np.ndarray:
    value = attributes.get(key)
    numbers = np.ravel([] if value is None else value)
    try:
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(np.float64)
    except TypeError, ValueError:
        raise ValueError(f"The attribute {key} of {name} is {value!r}; expected a number.") from None
