"""Sums over dense rows that involve no centers."""

import numpy as np

from daskmeans.kernels import simd
from daskmeans.kernels.compilation import kernel
from daskmeans.kernels.tiles import EUCLIDEAN, DenseRows, choose_tile_rows, load_tile, round_up


@kernel
def sum_powers(rows: DenseRows, weights: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the weighted sums of ``(row - shift) * scale`` and of its square, and its largest magnitude.

    Rows of weight 0 may hold NaN.
    """
    width = round_up(rows.feature_count, 4)
    tile_rows = choose_tile_rows(rows.row_count, width, 1)
    tile, sums = np.empty((tile_rows, width)), np.zeros((3, rows.feature_count))
    for start in range(0, rows.row_count, tile_rows):
        count = min(tile_rows, rows.row_count - start)
        load_tile(rows, start, count, EUCLIDEAN, shift[:0], simd.get_pointer(tile))
        for row in range(count):
            weight = weights[start + row]
            for feature in range(rows.feature_count if weight > 0 else 0):
                difference = (tile[row, feature] - shift[feature]) * scale[feature]
                sums[0, feature] += weight * difference
                sums[1, feature] += weight * difference * difference
                sums[2, feature] = max(sums[2, feature], abs(difference))
    return sums
