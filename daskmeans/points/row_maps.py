"""Per-row results: NumPy arrays for in-memory sources and lazy Dask arrays for the others."""

import copy
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.io.source import Region, Source
from daskmeans.io.versions import FileVersion, list_versions
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockLoader
from daskmeans.points.factory import open_points, plan_blocks
from daskmeans.points.scans import decode_labels, encode_labels
from daskmeans.points.segment import Segment

ASSIGNMENT_DTYPE = np.dtype([("label", np.int32), ("distance", np.float64)])
# The sum of "partly_missing" over all rows is the number of partly missing rows; its single values mean nothing.
COUNTED_LABEL_DTYPE = np.dtype([("label", np.int32), ("partly_missing", np.int32)])
COUNTED_ASSIGNMENT_DTYPE = np.dtype([*COUNTED_LABEL_DTYPE.descr, ("distance", np.float64)])

_MAX_OUTPUT_BLOCK_BYTES = 64 * 2**20  # Results with a value per center can be far larger than their block of rows.


def fill_labels(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    output[:] = segment.get_labels(centers)


def _fill_fields(output: np.ndarray, centers: Centers, labels: np.ndarray, costs: np.ndarray, count: int) -> None:
    fields, output["label"] = output.dtype.names or (), labels
    if "distance" in fields:
        output["distance"] = centers.metric.convert_to_distances(costs)
    if "partly_missing" in fields:
        output["partly_missing"] = 0
        output["partly_missing"].flat[:1] = count


def fill_assignments(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    """Fill the fields that `output` has: "label", and "distance" or "partly_missing" or both."""
    labels, costs, statistics = segment.assign(centers, with_costs="distance" in (output.dtype.names or ()))
    _fill_fields(output, centers, labels, costs, statistics.partly_missing_count)


def fill_nearest(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    """Fill the fields of ``fill_assignments`` for as many nearest centers as `output` has columns."""
    _fill_fields(output, centers, *segment.find_nearest(centers, output.shape[1]))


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

    def apply(self, points: Points) -> np.ndarray:
        return points.map_rows(self.fill, self.centers, self.dtype, *self.width).reshape(
            *points.plan.row_shape, *self.width
        )


def map_source(source: Source, row_map: RowMap, omits_nan: bool) -> Any:
    """Return the results with the shape of the source's row axes, followed by `row_map.width`."""
    if not source.is_in_memory:
        return _map_lazily(source, row_map, omits_nan)
    with open_points(source, None, row_map.centers.metric, len(row_map.centers), omits_nan) as points:
        return row_map.apply(points)


def collect_labels(points: Points, source: Source, centers: Centers) -> Any:
    """Return the labels of the rows of `source`, after a pass of its `points` with `centers`.

    Unless the source is in memory, they are a Dask array. If the memory plan has room, its graph holds the labels
    themselves, which then need neither a read nor the cluster.
    """
    if source.is_in_memory:
        return RowMap(fill_labels, centers, np.int32).apply(points)
    latest, points.latest_labels = points.latest_labels, None
    if latest is not None and latest[0] == centers.token:
        codes = points.join_rows(latest[1])
    elif points.keeps_labels and points.is_cached:
        codes = points.map_rows(_fill_label_codes, centers, np.min_scalar_type(len(centers)))
    else:
        return _map_lazily(source, RowMap(fill_labels, copy.copy(centers), np.int32), points.plan.omits_nan)

    import dask.array as da
    from dask.task_spec import Task, TaskRef

    name, plan = f"daskmeans-labels-{uuid.uuid4().hex}", points.plan
    keys, codes = product([name], *map(range, plan.grid_shape)), codes.reshape(plan.row_shape)
    graph: dict[Any, Any] = {(check := f"check-{name}"): Task(check, _check_versions, list_versions(source))}
    for index, key in enumerate(keys):
        graph[key] = Task(key, _decode_block, codes[plan.get_region(index)], TaskRef(check))
    return da.Array(graph, name, source.row_chunks, meta=np.empty((0,) * codes.ndim, np.int32))


def _check_versions(versions: tuple[FileVersion, ...]) -> None:
    """Refuse labels whose source has been rewritten, because they would be joined to other rows. It may be absent."""
    for version in versions:
        with suppress(OSError):
            version.check()


def _decode_block(codes: np.ndarray, _check: None) -> np.ndarray:
    return decode_labels(codes)


def _fill_label_codes(segment: Segment, centers: Centers, output: np.ndarray) -> None:
    output[:] = encode_labels(segment.get_labels(centers), len(centers))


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
    loader = BlockLoader(plan_blocks(source, len(row_map.centers), omits_nan), None, None)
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
