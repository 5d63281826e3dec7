"""Conversion of dense rows to float64 tiles.

The dtype is a run-time value, so that each kernel compiles once for all dtypes. A tile's rows are padded with zeros
to a multiple of four features, so that no later loop has a remainder. A tile has room for a multiple of 8 rows.
Most loops process four rows at once, which hides the latency of their sums and vectorizes the work per row.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import inline, subroutine
from daskmeans.kernels.simd import CONVERTS_FLOAT16, Pointer, Vector

type Quad = tuple[Any, Any, Any, Any]

EUCLIDEAN, COSINE, KL = range(3)

_FLOAT32, _FLOAT64, _UINT8, _FLOAT16 = range(4)
_DTYPE_CODES = {np.dtype("f4"): _FLOAT32, np.dtype("f8"): _FLOAT64, np.dtype("u1"): _UINT8}
if CONVERTS_FLOAT16:
    _DTYPE_CODES[np.dtype("f2")] = _FLOAT16

_CACHE_LINE_BYTES = 64


class DenseRows(NamedTuple):
    """The location of rows, with strides in bytes. The array must outlive this record."""

    address: int
    row_count: int
    row_stride: int
    feature_stride: int
    feature_count: int
    item_size: int
    dtype_code: int


def make_loadable(values: np.ndarray) -> np.ndarray:
    """Return `values`, or an exact C-order copy in a dtype that the kernels read."""
    if values.dtype in _DTYPE_CODES:
        return values
    return np.ascontiguousarray(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)


def describe_rows(values: np.ndarray) -> DenseRows:
    (row_count, feature_count), (row_stride, feature_stride) = values.shape, values.strides
    code = _DTYPE_CODES[values.dtype]
    return DenseRows(values.ctypes.data, row_count, row_stride, feature_stride, feature_count, values.itemsize, code)


@inline
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@inline
def choose_tile_rows(row_count: int, width: int, n_clusters: int) -> int:
    """Return a multiple of 8 rows: few enough to stay in the cache, and enough to amortize reading the centers."""
    size = min(max(min(4096 // width, 128), n_clusters // 2), 256, 2**18 // width)
    return round_up(max(min(size, row_count), 1), 8)


@inline
def prefetch_row(rows: DenseRows, row: int) -> None:
    """Start loading a row into the L2 cache. The row need not exist."""
    address = rows.address + row * rows.row_stride
    row_bytes = rows.feature_count * rows.item_size if rows.feature_stride == rows.item_size else 0
    for offset in range(0, row_bytes, _CACHE_LINE_BYTES):
        simd.prevent_unrolling(offset)
        simd.prefetch(address + offset)


@inline
def _gather_rows(rows: DenseRows, start: int, count: int, tile: Pointer, dtype: type) -> None:
    """Convert rows whose features are not contiguous, such as those of a table, four columns at a time."""
    width, last = round_up(rows.feature_count, 4), rows.feature_count - 1
    for feature in range(0, width, 4):
        first = rows.address + start * rows.row_stride + feature * rows.feature_stride
        b, c, d = min(1, last - feature), min(2, last - feature), min(3, last - feature)
        columns, limits = simd.build_vector(feature, feature + 1, feature + 2, feature + 3), simd.splat(last + 1, 4)
        for row in range(count):
            simd.prevent_unrolling(row)
            address = first + row * rows.row_stride
            values = simd.build_vector(
                simd.cast_pointer(address, dtype)[0],
                simd.cast_pointer(address + b * rows.feature_stride, dtype)[0],
                simd.cast_pointer(address + c * rows.feature_stride, dtype)[0],
                simd.cast_pointer(address + d * rows.feature_stride, dtype)[0],
            )
            simd.prefetch(address + row % 4 * rows.feature_stride + count * rows.row_stride)
            padded = simd.select_less(columns, limits, simd.convert(values, np.float64), simd.splat(0.0, 4))
            simd.store(tile, row * width + feature, padded)


@inline
def _convert_rows(rows: DenseRows, start: int, count: int, tile: Pointer, dtype: type) -> None:
    if rows.feature_stride != rows.item_size:
        _gather_rows(rows, start, count, tile, dtype)
        return
    width, whole = round_up(rows.feature_count, 4), rows.feature_count // 4 * 4
    for row in range(count):
        address = rows.address + (start + row) * rows.row_stride
        values, output = simd.cast_pointer(address, dtype), simd.advance(tile, row * width)
        for feature in range(0, whole // 16 * 16, 16):
            simd.prevent_unrolling(feature)
            simd.store(output, feature, simd.convert(simd.load(values, feature, 16), np.float64))
        for feature in range(whole // 16 * 16, whole, 4):
            simd.prevent_unrolling(feature)
            simd.store(output, feature, simd.convert(simd.load(values, feature, 4), np.float64))
        if whole < width:
            remainder = simd.load_partial(values, whole, 4, rows.feature_count - whole)
            simd.store(output, whole, simd.convert(remainder, np.float64))


@inline
def get_four_rows(matrix: Pointer, indices: Quad, width: int) -> Quad:
    a, b, c, d = indices
    return (
        simd.advance(matrix, a * width),
        simd.advance(matrix, b * width),
        simd.advance(matrix, c * width),
        simd.advance(matrix, d * width),
    )


@inline
def compute_four_dots(first: Quad, second: Quad, width: int) -> Vector:
    a = b = c = d = simd.splat(0.0, 4)
    for feature in range(0, width, 4):
        simd.prevent_unrolling(feature)
        a += simd.load(first[0], feature, 4) * simd.load(second[0], feature, 4)
        b += simd.load(first[1], feature, 4) * simd.load(second[1], feature, 4)
        c += simd.load(first[2], feature, 4) * simd.load(second[2], feature, 4)
        d += simd.load(first[3], feature, 4) * simd.load(second[3], feature, 4)
    return simd.sum_four(a, b, c, d)


@subroutine
def load_tile(rows: DenseRows, start: int, count: int, metric: int, scale: np.ndarray, tile: Pointer) -> None:
    """Write `count` rows from `start` to `tile`, multiplied by `scale` unless it is empty.

    The cosine metric normalizes them; a row without a finite, positive length becomes NaN.
    """
    if rows.dtype_code == _FLOAT32:
        _convert_rows(rows, start, count, tile, np.float32)
    elif rows.dtype_code == _FLOAT64:
        _convert_rows(rows, start, count, tile, np.float64)
    elif rows.dtype_code == _UINT8:
        _convert_rows(rows, start, count, tile, np.uint8)
    elif CONVERTS_FLOAT16:
        _convert_rows(rows, start, count, tile, np.uint16)
    width = round_up(rows.feature_count, 4)
    if len(scale):
        factors = simd.get_pointer(scale)
        for row in range(count):
            values = simd.advance(tile, row * width)
            for feature in range(0, width, 4):
                simd.prevent_unrolling(feature)
                simd.store(values, feature, simd.load(values, feature, 4) * simd.load(factors, feature, 4))
    if metric == COSINE:
        for row in range(0, count, 4):
            quad = get_four_rows(tile, (row, row + 1, row + 2, row + 3), width)
            squares = compute_four_dots(quad, quad, width)
            inverses = simd.splat(1.0, 4) / simd.sqrt(squares)
            inverses = simd.select_less(squares, simd.splat(math.inf, 4), inverses, simd.splat(math.nan, 4))
            for lane in range(4):
                factor = simd.splat(simd.get_lane(inverses, lane), 4)
                for index in range((row + lane) * width, (row + lane + 1) * width, 4):
                    simd.prevent_unrolling(index)
                    simd.store(tile, index, simd.load(tile, index, 4) * factor)
