"""Block sizes from chunk sizes, and the chunks that a range intersects."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from daskmeans.io.arrays.stored import AxisChunks, StoredArray
from daskmeans.io.source import BLOCK_BYTES, MAX_BLOCK_BYTES

type Chunks = tuple[tuple[int, ...], ...]
"""The size of every chunk along each axis, in Dask's notation."""

# A source is rechunked if whole chunks would make a block this many times larger than both BLOCK_BYTES and a chunk.
_MAX_BLOCK_FACTOR = 4
# It is also rechunked if a block would open more files than this.
_MAX_FEATURE_PARTS = 64
# Rechunking groups small chunks of rows so that a block still has room for this many features.
_FEATURES_PER_READ = 16
# Reads from the temporary store grow as the square of its number of files, so above this many they double in size.
_SMALL_FILE_COUNT = 256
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


def split_blocks(chunks: Chunks, element_bytes: float) -> Chunks:
    """Split `chunks` into blocks of up to `BLOCK_BYTES`, none of which spans two of them."""
    largest = tuple(map(max, chunks))
    limits = [sizes[0] for sizes in plan_blocks(largest, (1,) * len(largest), element_bytes)]
    return tuple(
        tuple(piece for size in sizes for piece in split_length(size, limit))
        for sizes, limit in zip(chunks, limits, strict=True)
    )


def needs_rechunking(array: StoredArray, feature_axes: tuple[int, ...]) -> bool:
    """Whether the chunks of `array` hold too few features of too many rows for a block to consist of whole chunks."""
    extents = list(map(get_largest_chunk, array.shape, array.chunks, strict=True))
    block_size = math.prod(array.shape[axis] if axis in feature_axes else size for axis, size in enumerate(extents))
    limit = _MAX_BLOCK_FACTOR * BLOCK_BYTES
    if block_size * array.element_bytes > limit and block_size >= _MAX_BLOCK_FACTOR * math.prod(extents):
        return block_size > math.prod(array.shape[axis] for axis in feature_axes)
    part_count = math.prod(len(sizes) for axis in feature_axes if isinstance(sizes := array.chunks[axis], tuple))
    is_split = len(array.metadata.files) > _MAX_FEATURE_PARTS and part_count > _MAX_FEATURE_PARTS
    return is_split and math.prod(array.shape) * array.element_bytes > limit


def plan_rechunked_rows(shape: Sequence[int], chunks: Sequence[AxisChunks], item_bytes: float) -> Chunks:
    """Return the groups of whole chunks along the row axes that rechunking reads at once."""
    return plan_blocks(shape, chunks, item_bytes * _FEATURES_PER_READ)


def plan_rechunked_features(
    shape: Sequence[int], chunks: Sequence[AxisChunks], row_chunks: Chunks, item_bytes: float
) -> Chunks:
    """Return the groups of whole chunks along the feature axes that rechunking reads with a block of `row_chunks`."""
    is_large = math.prod(shape) * math.prod(map(sum, row_chunks)) * item_bytes > _SMALL_FILE_COUNT * BLOCK_BYTES
    return plan_blocks(shape, chunks, math.prod(map(max, row_chunks)) * item_bytes / (2 if is_large else 1))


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
