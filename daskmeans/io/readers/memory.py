"""NumPy arrays, masked arrays and memory maps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.io.readers.stored import Selection, StoredArray


@dataclass(kw_only=True, eq=False, repr=False)
class MemoryArray(StoredArray):
    values: np.ndarray

    def read(self, selection: Selection) -> np.ndarray:
        return self.values[selection or ...]


def open_memory_array(values: Any, name: str, *, is_numeric: bool = True) -> MemoryArray:
    """Wrap an array without copying it, or convert a sequence. `is_numeric` converts Python objects to float64."""
    is_masked = type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray)
    values = values if is_masked else np.asarray(values)
    if is_numeric and values.dtype.kind == "O":
        values = values.astype(np.float64)
    return MemoryArray(
        name=name,
        shape=values.shape,
        dtype=values.dtype,
        # Rows of a matrix are views, so it needs no blocks; flattening more axes can copy.
        chunks=values.shape if values.ndim == 2 and values.size else (1,) * values.ndim,
        is_in_memory=True,
        is_masked=is_masked,
        values=values,
    )
