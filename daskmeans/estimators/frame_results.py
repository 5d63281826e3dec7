"""Per-row results of a Dask DataFrame, as Series that can be assigned to it. Workers import this module."""

from functools import partial
from typing import Any

import numpy as np

from daskmeans.io.opening import open_source
from daskmeans.io.source import GraphSource, Source
from daskmeans.points.row_maps import RowMap, map_source


def is_dask_frame(source: Source) -> bool:
    return source.table is not None and isinstance(source, GraphSource)


def check_row_order(source: Source) -> None:
    """Refuse a Dask DataFrame whose row order can differ between computations. Bounded labels go by position."""
    if not is_dask_frame(source):
        return
    operations = (type(each).__name__ for each in source.table.frame.expr.lower_completely().walk())
    if any("Shuffle" in name or "P2P" in name for name in operations):
        raise ValueError(
            "min_cluster_size and max_cluster_size label rows by position, but X is a Dask DataFrame with a shuffle "
            "(as in merge, set_index or sort_values), whose row order can change in each computation. "
            "Pass X.persist(), or write X to Parquet first."
        )


def _map_partition(row_map: RowMap, field: str, features: np.ndarray | None, omits_nan: bool, rows: Any) -> np.ndarray:
    source = open_source(rows)
    try:
        return map_source(source if features is None else source.select_features(features), row_map, omits_nan)[field]
    except ValueError as error:
        raise ValueError(f"{error} Rows are counted within their partition of the Dask DataFrame.") from None


def map_frame(source: Source, row_map: RowMap, field: str, omits_nan: bool) -> Any:
    """Return the `field` of the structured results of `row_map`, as a Series with the frame's index.

    A Dask array would be assigned by position, and a shuffled frame has another row order in each computation.
    """
    from daskmeans.io.tables.opening import map_frame_rows

    function = partial(_map_partition, row_map, field, source.feature_indices, omits_nan)
    return map_frame_rows(source, function, field, np.dtype(row_map.dtype)[field])
