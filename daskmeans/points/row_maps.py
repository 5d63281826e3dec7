"""Per-row results: NumPy arrays for in-memory sources and lazy Dask arrays for the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.io.source import Region, Source
from daskmeans.points.blocks import BlockPlan
from daskmeans.points.factory import open_points
from daskmeans.points.loading import BlockLoader
from daskmeans.points.local import MemoryPoints
from daskmeans.points.memory_plan import describe_shape
from daskmeans.points.segment import Segment

ASSIGNMENT_DTYPE = np.dtype([("label", np.int32), ("distance", np.float64)])
# The sum of "partly_missing" over all rows is the number of partly missing rows; its single values mean nothing.
COUNTED_LABEL_DTYPE = np.dtype([("label", np.int32), ("partly_missing", np.int32)])
COUNTED_ASSIGNMENT_DTYPE = np.dtype([*COUNTED_LABEL_DTYPE.descr, ("distance", np.float64)])

_MAX_OUTPUT_BLOCK_BYTES = 64 * 2**20


def fill_labels(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    output[:] = segment.get_labels(centers)


def fill_assignments(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    """Fill the fields that `output` has: "label", and "distance" or "partly_missing" or both."""
    fields = output.dtype.names or ()
    output["label"], costs, statistics = segment.assign(centers, with_costs="distance" in fields)
    if "distance" in fields:
        output["distance"] = centers.metric.convert_to_distances(costs)
    if "partly_missing" in fields:
        output["partly_missing"] = 0
        output["partly_missing"][:1] = statistics.partly_missing_count


def fill_distances(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    segment.compute_costs(centers, centers.metric.is_euclidean, output)


def fill_costs(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    segment.compute_costs(centers, False, output)


@dataclass(frozen=True, eq=False)
class RowMap:
    """``fill(segment, centers, output)`` writes one element of shape `width` for each row."""

    fill: Callable[[Segment, Centers, np.ndarray], None]
    centers: Centers
    dtype: Any
    width: tuple[int, ...] = ()

    def apply(self, points: MemoryPoints) -> np.ndarray:
        return points.map_rows(self.fill, self.centers, self.dtype, *self.width).reshape(
            *points.plan.row_shape, *self.width
        )


def map_source(source: Source, row_map: RowMap, omits_nan: bool) -> Any:
    """Return the results with the shape of the source's row axes, followed by `row_map.width`."""
    if not source.is_in_memory:
        return _map_lazily(source, row_map, omits_nan)
    with open_points(source, None, row_map.centers.metric, len(row_map.centers), omits_nan) as points:
        assert isinstance(points, MemoryPoints)
        return row_map.apply(points)


def _map_block(rows: Any, job: tuple[RowMap, BlockLoader], block_info: dict) -> np.ndarray:
    row_map, loader = job
    region: Region = tuple(slice(*bounds) for bounds in block_info[0]["array-location"][:-1])
    output = np.empty((*rows.shape[:-1], *row_map.width), row_map.dtype)
    flat_output = output.reshape(-1, *row_map.width)
    for segment in loader.load_region(region, rows):
        row_map.fill(segment, row_map.centers, flat_output[segment.positions.start : segment.positions.stop])
    return output


def _map_lazily(source: Source, row_map: RowMap, omits_nan: bool) -> Any:
    import dask

    array = source.to_dask()
    row_bytes = np.dtype(row_map.dtype).itemsize * np.prod((*row_map.width, *array.chunksize[1:-1]), dtype=int)
    if array.chunksize[0] > (limit := max(_MAX_OUTPUT_BLOCK_BYTES // int(row_bytes), 1)) and row_map.width:
        sizes = [min(limit, size - start) for size in array.chunks[0] for start in range(0, size, limit)]
        array = array.rechunk({0: tuple(sizes)})
    plan = BlockPlan.from_chunks(source.row_chunks, describe_shape(source), len(row_map.centers), omits_nan)
    loader = BlockLoader(plan, None, None)
    name = f"daskmeans-{row_map.fill.__name__.removeprefix('fill_')}"
    token = dask.tokenize.tokenize(array.name, row_map.centers.token, name, row_map.dtype, omits_nan)
    job = dask.delayed((row_map, loader), name=f"daskmeans-centers-{token}", traverse=False)
    return array.map_blocks(
        _map_block,
        job,
        name=f"{name}-{token}",
        chunks=(*array.chunks[:-1], *((size,) for size in row_map.width)),
        drop_axis=() if row_map.width else array.ndim - 1,
        dtype=row_map.dtype,
        meta=np.empty((0,) * (array.ndim - 1 + len(row_map.width)), row_map.dtype),
    )
