"""Assembly of a selection from regular chunks that are decompressed straight into the result."""

import zlib
from collections.abc import Callable, Iterator
from compression.zstd import get_frame_info
from itertools import product
from typing import Any

import numpy as np
from numcodecs import Blosc, Zstd

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.arrays.stored import AxisChunks, Selection

type Decompressor = Callable[[Any, np.ndarray], None]
"""A function that decompresses a buffer into a byte array of exactly the decoded size, without the GIL."""

_ZSTD, _BLOSC = Zstd(), Blosc()
_ZSTD_HEADER_BYTES, _BLOSC_HEADER_BYTES = 18, 16
# zlib allocates its output. Dask workers return freed memory above 64 KiB, so larger pieces fault on every page.
_ZLIB_PIECE_BYTES = 24 * 2**10


def iterate_chunks(
    chunk_shape: tuple[AxisChunks, ...], selection: Selection
) -> Iterator[tuple[tuple[int, ...], Selection, Selection]]:
    """Yield each chunk that `selection` overlaps: its grid index, the overlap within it, and within the selection."""
    for overlaps in product(*map(intersect_chunks, chunk_shape, selection, strict=True)):
        yield tuple(zip(*overlaps, strict=True))


def decode_chunk(
    decompress: Decompressor, data: Any, chunk_shape: tuple[int, ...], overlap: Selection, target: np.ndarray
) -> None:
    """Store `overlap` of the compressed C-order chunk `data` in `target`."""
    is_direct = target.shape == chunk_shape and target.flags.c_contiguous
    chunk = target if is_direct else np.empty(chunk_shape, target.dtype)
    decompress(data, chunk.reshape(-1).view(np.uint8))
    if not is_direct:
        target[...] = chunk[overlap]


def copy_bytes(data: Any, out: np.ndarray) -> None:
    check_decoded_length(len(data), len(out))
    out[:] = np.frombuffer(data, np.uint8)


def decompress_zlib(data: Any, out: np.ndarray) -> None:
    decompressor, source, target, length = zlib.decompressobj(), memoryview(data), out.data, 0
    for start in range(0, len(source), _ZLIB_PIECE_BYTES):
        # The limit exceeds the remaining space by one byte, to detect a chunk that is too long.
        piece = decompressor.decompress(source[start : start + _ZLIB_PIECE_BYTES], len(out) - length + 1)
        if length + len(piece) > len(out):
            raise ValueError(f"the chunk holds more than the expected {len(out)} bytes")
        target[length : length + len(piece)] = piece
        length += len(piece)
    if not decompressor.eof:
        raise ValueError("the chunk is truncated")
    check_decoded_length(length, len(out))


def decompress_zstd(data: Any, out: np.ndarray) -> None:
    # numcodecs accepts an output buffer that is too large. Streamed frames do not declare their size.
    if get_frame_info(data[:_ZSTD_HEADER_BYTES]).decompressed_size == len(out):
        _ZSTD.decode(data, out)
    else:
        copy_bytes(_ZSTD.decode(data), out)


def decompress_blosc(data: Any, out: np.ndarray) -> None:
    _, decoded_bytes, _, encoded_bytes = np.frombuffer(data[:_BLOSC_HEADER_BYTES], "<u4")
    if encoded_bytes > len(data):
        raise ValueError(f"the chunk is truncated: expected {encoded_bytes} bytes, got {len(data)}")
    check_decoded_length(decoded_bytes, len(out))
    _BLOSC.decode(data, out)


def check_decoded_length(actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(f"the chunk holds {actual} bytes; expected {expected}")
