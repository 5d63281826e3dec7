"""Checks of values. They run during the passes, so that no pass is spent on validation alone."""

from collections.abc import Callable

import numpy as np

from daskmeans.assignment.metrics import Metric
from daskmeans.rows import Rows


def describe_row(index: int, row_shape: tuple[int, ...]) -> str:
    if len(row_shape) == 1:
        return f"row {index}"
    return f"row {index} (position {tuple(map(int, np.unravel_index(index, row_shape)))})"


def _test_any(rows: Rows, predicate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return whether each row has a value that satisfies `predicate`, which must be false for 0."""
    if isinstance(rows, np.ndarray):
        return np.ma.filled(predicate(rows), False).any(axis=1)
    return np.diff(np.concatenate([[0], np.cumsum(predicate(rows.data))])[rows.indptr]) > 0


def check_invalid_rows(
    rows: Rows, indices: np.ndarray, row_shape: tuple[int, ...], metric: Metric, omits_nan: bool
) -> int:
    """Raise for the first of the `rows`, which have no finite cost, that may not be omitted.

    Returns the count of partly missing rows.
    """
    is_dense = isinstance(rows, np.ndarray)
    mask = np.ma.getmaskarray(rows) if is_dense else np.zeros((len(indices), 1), bool)
    if mask.all():
        return 0
    has_nan, is_declared = _test_any(rows, np.isnan), mask.any(axis=1)
    is_zero = ~_test_any(rows, lambda values: values != 0) & (not metric.accepts_zero_rows)
    is_omitted = is_declared | ((has_nan | is_zero) & omits_nan)
    if not is_omitted.all():
        position = is_omitted.argmin()
        row, location = rows[position : position + 1], describe_row(indices[position], row_shape)
        remedy = 'Pass nan_policy="omit" (--nan-policy omit) to leave such rows out.'
        if has_nan[position]:
            raise ValueError(f"Input X contains NaN at {location}. {remedy}")
        if _test_any(row, np.isinf)[0]:
            raise ValueError(f"Input X contains infinity at {location}.")
        if is_zero[position]:
            raise ValueError(f'Input X has only zeros at {location}, so metric="{metric.name}" is undefined. {remedy}')
        if not metric.accepts_negative_values and _test_any(row, lambda values: values < 0)[0]:
            raise ValueError(
                f'Negative values in data at {location}: metric="{metric.name}" requires values of at least 0.'
            )
        raise ValueError(f"The values of X at {location} are outside the range in which float64 can square them.")
    is_whole = (mask | np.isnan(np.ma.getdata(rows))).all(axis=1) if is_dense else False
    return int(((has_nan | is_declared) & ~np.asarray(is_whole)).sum())


def check_weights(weights: Rows, get_indices: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return a block's weights as a float64 vector. Missing weights, valid only in omitted rows, become NaN."""
    values = np.require(np.ma.filled(weights.astype(np.float64, copy=False), np.nan).reshape(-1), None, ["C", "W", "E"])
    if len(invalid := np.flatnonzero((values < 0) | (values == np.inf))):
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {values[invalid[0]]} "
            f"at row {get_indices(invalid[:1])[0]}."
        )
    return values
