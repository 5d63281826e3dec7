"""Block sizes from chunk sizes, and the chunks that a range intersects."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from daskmeans.io.arrays.stored import AxisChunks
from daskmeans.io.source import BLOCK_BYTES, MAX_BLOCK_BYTES

_MIN_BLOCK_CHUNKS = 20  # twice zarr's number of concurrent requests
_SPREAD_BLOCK_COUNT = 128
_MAX_SPREAD_FACTOR = 64  # Smaller blocks would slow the passes over cached rows.


def plan_blocks(
    shape: Sequence[int], chunks: Sequence[AxisChunks], element_bytes: float
) -> tuple[tuple[int, ...], ...]:
    """Group whole chunks into blocks of up to `BLOCK_BYTES`, growing the last axes first to keep reads contiguous."""
    element_limit = int(BLOCK_BYTES / max(element_bytes, 1))
    extents = [max(get_largest_chunk(*axis), 1) for axis in zip(shape, chunks, strict=True)]
    if (chunk_size := math.prod(extents)) > 1:
        # Each chunk can cost a request's latency, so many small chunks must spread over many workers.
        chunk_count = max(math.ceil(math.prod(shape) / chunk_size / _SPREAD_BLOCK_COUNT), _MIN_BLOCK_CHUNKS)
        element_limit = min(element_limit, max(chunk_count * chunk_size, element_limit // _MAX_SPREAD_FACTOR))
    blocks: list[tuple[int, ...]] = [()] * len(shape)
    for axis in reversed(range(len(shape))):
        limit = element_limit * extents[axis] // math.prod(extents)
        blocks[axis] = coalesce_chunks(shape[axis], chunks[axis], limit) or (0,)
        extents[axis] = max(*blocks[axis], 1)
    return tuple(blocks)


def coalesce_chunks(length: int, chunks: AxisChunks, limit: int) -> tuple[int, ...]:
    """Merge adjacent chunks up to the size `limit`, and drop empty ones."""
    if isinstance(chunks, int):
        return split_length(length, max(limit // chunks, 1) * chunks)
    sizes: list[int] = []
    for size in filter(None, chunks):
        if sizes and sizes[-1] + size <= limit:
            sizes[-1] += size
        else:
            sizes.append(size)
    return tuple(sizes)


def split_length(length: int, size: int) -> tuple[int, ...]:
    count, remainder = divmod(length, size)
    return (size,) * count + (remainder,) * bool(remainder)


def get_largest_chunk(length: int, chunks: AxisChunks) -> int:
    return min(chunks, length) if isinstance(chunks, int) else max(chunks, default=0)


def check_decoded_size(name: str, shape: Sequence[int], element_bytes: float) -> None:
    """Refuse an array whose chunks force a task to decode `shape` at once, if that exceeds `MAX_BLOCK_BYTES`."""
    if (size := math.prod(shape) * element_bytes) > MAX_BLOCK_BYTES:
        raise ValueError(
            f"The chunks of {name} require decoding {size / 2**30:.1f} GiB at once (shape {tuple(shape)}); the limit "
            f"is {MAX_BLOCK_BYTES / 2**30:g} GiB. Rewrite it with fewer rows per chunk or row group."
        )


def intersect_chunks(chunks: AxisChunks, selection: slice) -> Iterator[tuple[int, slice, slice]]:
    """Yield each chunk that `selection` overlaps: its index, the overlap within it, and within the selection."""
    edges: Sequence[int]
    edges = range(0, selection.stop + chunks, chunks) if isinstance(chunks, int) else [0, *accumulate(chunks)]
    index, start = bisect_right(edges, selection.start) - 1, selection.start
    while start < selection.stop:
        origin, stop = edges[index], min(edges[index + 1], selection.stop)
        if stop > start:
            yield index, slice(start - origin, stop - origin), slice(start - selection.start, stop - selection.start)
        index, start = index + 1, stop
