"""Compute an output in batches of bounded size, for the formats that only one process can write."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks

from daskmeans.io.source import Region
from daskmeans.io.writers.computing import BlockGraph
from daskmeans.io.writers.output import LABEL_FILL_VALUE, TEXT_KINDS, Output, count_block
from daskmeans.progress import track_pass

# The client holds one batch, or one block if that is larger. A batch holds 8 million labels.
BATCH_BYTES = 32 * 2**20
BATCH_BLOCKS = 2048
TEXT_ITEM_BYTES = 100  # An estimate for a Python string and its pointer.

type Block = tuple[Region, list[np.ndarray]]
"""A region and each column's values in it."""


def get_item_bytes(dtype: np.dtype) -> int:
    return TEXT_ITEM_BYTES if dtype.kind in "OT" else dtype.itemsize


def fill_masked(block: Any) -> np.ndarray:
    """Return a plain array, with NaN, -1 or None for masked values where the dtype can hold one of these."""
    if not np.ma.is_masked(block):
        return np.asarray(block)
    if block.dtype.kind == "O":
        return np.where(block.mask, np.array(None), block.data)
    return block.filled({"f": np.nan, "i": LABEL_FILL_VALUE, "U": "", "S": b""}.get(block.dtype.kind))


def is_text(dtype: np.dtype) -> bool:
    """Return whether the formats without a date type store `dtype` as text."""
    return dtype.kind in TEXT_KINDS + "Mm"


def format_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def convert_block(block: Any) -> np.ndarray:
    """Return numbers unchanged, and text and dates as an object array of ``str``, empty for a missing value."""
    block = fill_masked(block)
    if not is_text(block.dtype):
        return block
    if block.dtype.kind in "Mm":
        block = block.astype(str)
    return np.array([format_text(value) for value in block.flat], dtype=object).reshape(block.shape)


def get_block_sizes(array: da.Array) -> list[int]:
    """Return the number of values in each block, in C order."""
    return [math.prod(shape) for shape in itertools.product(*array.chunks)]


def iterate_batches(output: Output) -> Iterator[list[Block]]:
    """Yield the non-empty blocks of an aligned output in C order. The blocks of a batch are computed in parallel."""
    tallies = [] if output.tally is None else [output.tally]
    for batch in compute_batches([*output.columns.values(), *tallies]):
        if tallies:
            output.counts.extend(count_block(blocks[0], blocks.pop()) for _, blocks in batch)
        yield batch


def compute_batches(columns: Sequence[Any]) -> Iterator[list[Block]]:
    item_bytes = sum(get_item_bytes(column.dtype) for column in columns)
    if columns[0].size == 0:
        return
    if not isinstance(columns[0], da.Array):
        shape = columns[0].shape
        row_count = max(1, BATCH_BYTES // (item_bytes * math.prod(shape[1:])))
        for region in slices_from_chunks(normalize_chunks((row_count, *shape[1:]), shape)):
            yield [(region, [column[region] for column in columns])]
        return

    graph, regions, sizes = BlockGraph(columns), slices_from_chunks(columns[0].chunks), get_block_sizes(columns[0])
    batch_size = min(BATCH_BLOCKS, max(1, BATCH_BYTES // (max(sizes) * item_bytes)))
    with track_pass("write", sum(sizes)) as advance:
        for batch in itertools.batched((index for index, size in enumerate(sizes) if size), batch_size, strict=False):
            blocks = graph.compute_blocks(batch, lambda index: advance(sizes[index]))
            yield [(regions[index], list(values)) for index, values in zip(batch, blocks, strict=True)]


def store_blocks(output: Output, targets: Sequence[Any]) -> None:
    """Assign each column to its target, an array that supports slicing, from this process."""
    for region, blocks in itertools.chain.from_iterable(iterate_batches(output)):
        for target, block in zip(targets, blocks, strict=True):
            target[region] = convert_block(block)
