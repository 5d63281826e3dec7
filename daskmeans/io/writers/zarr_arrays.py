"""Create the Zarr array of a column, and write it in whole chunks."""

import base64
import math
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numcodecs
import numpy as np
import zarr
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.system import CPU_COUNT
from dask.task_spec import TaskRef
from zarr.codecs import BloscCodec

from daskmeans.io.atomic import StagingDirectory
from daskmeans.io.source import Region
from daskmeans.io.writers.columns import Column
from daskmeans.io.writers.layout import Variable
from daskmeans.io.writers.output import Output, count_rows
from daskmeans.io.writers.streaming import BlockGraph, count_region, make_task
from daskmeans.progress import track_pass

CHUNK_BYTES = 4 * 2**20  # One request to an object store, and a quarter of a block of the readers.
# With bytes shuffled, labels compress better than with Zarr's default codec, in a seventh of the time.
_BLOSC_OPTIONS: dict[str, Any] = {"cname": "zstd", "clevel": 1}


def _choose_chunks(column: Column) -> tuple[int, ...]:
    """Return a chunk shape of at most CHUNK_BYTES, or one row, that follows the blocks of `column`."""
    row_shape = column.row_shape
    chunks = [max(1, int(size)) for size in getattr(column.values, "chunksize", row_shape)[: len(row_shape)]]
    limit = max(1, CHUNK_BYTES // column.encoding.row_bytes)
    while math.prod(chunks) > limit:
        axis = int(np.argmax(chunks))
        chunks[axis] = -(-chunks[axis] // 2)
    for axis in reversed(range(len(row_shape))):
        chunks[axis] = max(1, min(int(row_shape[axis]), chunks[axis] * (limit // math.prod(chunks))))
    return (*chunks, *column.encoding.item_shape)


def create_array(store: Any, variable: Variable, zarr_format: Any) -> zarr.Array:
    """Create an array with xarray's encoding of dimension names and ``_FillValue``."""
    dimensions, column, attributes = variable
    dtype = column.encoding.stored_dtype
    attributes = {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for key, value in attributes.items()
    }
    fill_value = attributes.pop("_FillValue", None)
    if zarr_format == 2:
        attributes["_ARRAY_DIMENSIONS"] = list(dimensions)
    elif fill_value is not None:
        is_float = dtype.kind == "f"
        attributes["_FillValue"] = base64.b64encode(struct.pack("<d", fill_value)).decode() if is_float else fill_value
    blosc = numcodecs.Blosc(**_BLOSC_OPTIONS) if zarr_format == 2 else BloscCodec(**_BLOSC_OPTIONS, shuffle="shuffle")
    return zarr.create_array(
        store,
        shape=column.shape,
        dtype=str if dtype.hasobject else dtype,
        chunks=_choose_chunks(column),
        compressors="auto" if dtype.hasobject else blosc,
        fill_value=fill_value,
        attributes=attributes,
        dimension_names=dimensions if dimensions and zarr_format == 3 else None,
        zarr_format=zarr_format,
        config={"write_empty_chunks": True},  # An absent chunk then always means a truncated copy.
    )


def _store_chunk(
    staging: StagingDirectory, array: zarr.Array, region: Region, encode: Callable[..., Any], block: Any
) -> None:
    """Write one whole chunk. No two tasks then write the same object, and no write outlives a failed call."""
    with staging.guard_task():
        array[region] = encode(block)


def _list_chunks(array: zarr.Array) -> list[Region]:
    return slices_from_chunks(normalize_chunks(array.chunks, array.shape))


def store_columns(output: Output, arrays: list[Any], staging: StagingDirectory) -> None:
    """Write each column to its array: by tasks if the output is lazy, and otherwise on threads."""
    if not math.prod(output.primary.shape):
        return
    if output.is_lazy:
        _store_lazy_columns(output, arrays, staging)
        return
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        for column, array in zip(output.columns.values(), arrays, strict=True):
            regions = _list_chunks(array)
            blocks = [column.values[region] for region in regions]
            encoders = [column.encoding.encode_block] * len(regions)
            list(pool.map(partial(_store_chunk, staging, array), regions, encoders, blocks))
    if output.partly_missing is not None:
        output.counts.append(count_rows(output.primary.values, output.partly_missing))


def _store_lazy_columns(output: Output, arrays: list[Any], staging: StagingDirectory) -> None:
    columns = [_convert_arrow_blocks(column) for column in output.columns.values()]
    chunked = [each.values.rechunk(array.chunks, method="tasks") for each, array in zip(columns, arrays, strict=True)]
    counted = [] if output.partly_missing is None else [output.primary.values, output.partly_missing]
    graph = BlockGraph(chunked + counted)
    tasks, row_counts = [], []
    for column, array, keys in zip(columns, arrays, graph.array_keys, strict=False):
        store = partial(_store_chunk, staging, array)
        for region, key in zip(_list_chunks(array), keys, strict=True):
            tasks.append(make_task("write", store, region, column.encoding.encode_block, TaskRef(key)))
            row_counts.append(count_region(region[: len(output.row_shape)]) if array is arrays[0] else 0)
    counters = [
        make_task("count", count_rows, *map(TaskRef, keys))
        for keys in zip(*graph.array_keys[len(arrays) :], strict=True)
    ]
    with closing(graph), track_pass("write", sum(row_counts)) as advance:
        results = graph.run_tasks(tasks + counters, row_counts + [0] * len(counters), advance)
    output.counts.extend(results[len(tasks) :])


def _convert_arrow_blocks(column: Column) -> Column:
    """Return `column` with NumPy blocks, which can be rechunked."""
    encoding, values = column.encoding, column.values
    if encoding.arrow_type is None:
        return column
    chunks = (*values.chunks, *((size,) for size in encoding.item_shape))
    meta = np.ma.zeros((0,) * len(chunks), encoding.dtype)
    new_axis = [1] if encoding.item_shape else None
    values = values.map_blocks(encoding.convert_to_numpy, chunks=chunks, new_axis=new_axis, meta=meta)
    return replace(column, values=values, encoding=replace(encoding, arrow_type=None))
