"""Rechunking of an array whose chunks hold few features of many rows, such as a cube with one chunk per time step.

One pass copies it into a temporary store, from which a block of rows is read without decoding any other row. Where
the workers share no directory with the client, Dask's peer-to-peer rechunking takes the store's place.
"""

import math
import os
import uuid
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from daskmeans.io.arrays.chunking import Chunks, intersect_chunks
from daskmeans.io.arrays.stored import Selection, StoredArray, get_selection_shape
from daskmeans.io.read_errors import translate_errors
from daskmeans.io.scratch import ScratchDirectory
from daskmeans.io.source import check_block_shape
from daskmeans.io.versions import FileVersion

# A task holds its chunks compressed, decoded, and joined or with their masked values replaced.
_TASK_COPIES = 3
# The bits of a quiet NaN that no computation produces, by item size. It stands for a masked value.
_MASKED_BITS = {4: 0x7FC0_DA5C, 8: 0x7FF8_0000_0000_DA5C}


@dataclass(kw_only=True, eq=False, repr=False)
class TemporaryArray(StoredArray):
    """An array with its feature axes first, in one file per block of `file_chunks`.

    A file holds its part of each block of `row_chunks` contiguously, in the C order of those blocks. `versions` are
    those of the files that were copied.
    """

    directory: ScratchDirectory
    file_chunks: Chunks
    row_chunks: Chunks
    stored_dtype: np.dtype
    versions: tuple[FileVersion, ...] = ()

    @property
    def feature_ndim(self) -> int:
        return len(self.shape) - len(self.row_chunks)

    def write_file(self, block: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
        """Store one block of `file_chunks`, and return a placeholder."""
        check_block_shape(block, tuple(sizes[index] for sizes, index in zip(self.file_chunks, block_id, strict=True)))
        block, path = encode_mask(block, self.stored_dtype), Path(self._get_path(block_id))
        # A retried task can run beside the first attempt, so each writes a file of its own.
        staged_path = path.with_name(uuid.uuid4().hex)
        with staged_path.open("wb") as file:
            for piece in product(*self._list_pieces(block_id[self.feature_ndim :])):
                file.write(np.ascontiguousarray(block[(*(slice(None),) * self.feature_ndim, *piece)]).data)
        staged_path.replace(path)
        return np.zeros((1,) * block.ndim, bool)

    def read(self, selection: Selection) -> np.ndarray:
        features, rows = selection[: self.feature_ndim], selection[self.feature_ndim :]
        overlaps = list(product(*map(intersect_chunks, self.row_chunks, rows, strict=True)))
        out = None if len(overlaps) == 1 else np.empty(get_selection_shape(selection), self.stored_dtype)
        for overlap in overlaps:
            index, source, destination = zip(*overlap, strict=True)
            with translate_errors(f"the temporary copy of {self.name} in {self.directory.path}"):
                values = self._read_block(index)[*features, *source]
            if out is None:
                return decode_mask(values, self.dtype) if self.is_masked else values
            out[..., *destination] = values
        return decode_mask(np.asarray(out), self.dtype) if self.is_masked else np.asarray(out)

    def _read_block(self, index: tuple[int, ...]) -> np.ndarray:
        """Read all features of the block `index` of `row_chunks`."""
        feature_chunks = self.file_chunks[: self.feature_ndim]
        shape = [sizes[position] for sizes, position in zip(self.row_chunks, index, strict=True)]
        file_index, preceding_rows = self._locate_block(index, shape)
        out = np.empty((*self.shape[: self.feature_ndim], *shape), self.stored_dtype)
        row_count, feature_slices = math.prod(shape), [_list_slices(sizes) for sizes in feature_chunks]
        for feature_index, features in zip(
            np.ndindex(*map(len, feature_chunks)), product(*feature_slices), strict=True
        ):
            target = out[features]
            piece = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
            with open(self._get_path((*feature_index, *file_index)), "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(piece.nbytes // row_count * preceding_rows)
                if file.readinto(piece) != piece.nbytes:
                    raise ValueError("it is truncated")
            if piece is not target:
                target[...] = piece
        return out

    def _locate_block(self, index: tuple[int, ...], shape: list[int]) -> tuple[list[int], int]:
        """Return the index along the row axes of the files that hold a block, and the rows before it in each."""
        file_index, file_shape, starts = [], [], []
        for axis, file_sizes in enumerate(self.file_chunks[self.feature_ndim :]):
            start = sum(self.row_chunks[axis][: index[axis]])
            position, within_file, _ = next(intersect_chunks(file_sizes, slice(start, start + 1)))
            file_index.append(position)
            file_shape.append(file_sizes[position])
            starts.append(within_file.start)
        counts = (
            math.prod(shape[:axis]) * start * math.prod(file_shape[axis + 1 :]) for axis, start in enumerate(starts)
        )
        return file_index, sum(counts)

    def _list_pieces(self, file_index: tuple[int, ...]) -> list[list[slice]]:
        """Return, for each row axis, the blocks of `row_chunks` within a file."""
        pieces = []
        for sizes, file_sizes, index in zip(
            self.row_chunks, self.file_chunks[self.feature_ndim :], file_index, strict=True
        ):
            start = sum(file_sizes[:index])
            pieces.append([piece for *_, piece in intersect_chunks(sizes, slice(start, start + file_sizes[index]))])
        return pieces

    def _get_path(self, block_id: tuple[int, ...]) -> str:
        return f"{self.directory.path}/{'.'.join(map(str, block_id))}"


def _list_slices(sizes: tuple[int, ...]) -> list[slice]:
    return [slice(*pair) for pair in pairwise([0, *accumulate(sizes)])]


def encode_mask(block: np.ndarray, stored_dtype: np.dtype) -> np.ndarray:
    """Return `block` as a plain array of `stored_dtype`, with a particular NaN for each masked value."""
    if not np.ma.is_masked(block):
        return np.asarray(block, stored_dtype)
    if stored_dtype.kind != "f" or stored_dtype.itemsize not in _MASKED_BITS:
        raise ValueError(f"A block of dtype {block.dtype} is masked, but the meta of its Dask array is not.")
    values = np.array(np.ma.getdata(block), stored_dtype)
    np.copyto(values.view(f"u{values.itemsize}"), _MASKED_BITS[values.itemsize], where=np.ma.getmask(block))
    return values


def decode_mask(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Invert ``encode_mask``."""
    if values.dtype.kind != "f" or values.itemsize not in _MASKED_BITS:
        return values
    mask = values.view(f"u{values.itemsize}") == _MASKED_BITS[values.itemsize]
    with np.errstate(invalid="ignore"):
        values = values.astype(dtype, copy=False)
    return np.ma.MaskedArray(values, mask) if mask.any() else values


def rechunk_rows(
    array: da.Array, name: str, row_chunks: Chunks, memory_limit: float | None
) -> TemporaryArray | da.Array:
    """Rechunk `array`, whose feature axes come first, into `row_chunks`, which must subdivide its own.

    Return the temporary store, or a Dask array with the feature axes whole.
    """
    from daskmeans.execution.executors import find_executor

    is_masked, client = np.ma.isMaskedArray(meta_from_array(array)), find_executor().client
    dtype = array.dtype.newbyteorder("=")
    stored_dtype = np.result_type(dtype, np.float32) if is_masked else dtype
    task_bytes = _TASK_COPIES * math.prod(map(int, array.chunksize)) * stored_dtype.itemsize
    options = _plan_threads(name, task_bytes, memory_limit, client)
    directory = ScratchDirectory(client)
    if client is not None and not _is_shared(directory.path, client):
        directory.remove()
        chunks = (*(-1,) * (array.ndim - len(row_chunks)), *row_chunks)
        encoded = array.map_blocks(encode_mask, stored_dtype, meta=np.empty((0,) * array.ndim, stored_dtype))
        return encoded.rechunk(chunks, method="p2p").map_blocks(decode_mask, dtype, meta=array)
    store = TemporaryArray(
        name=name,
        shape=array.shape,
        dtype=dtype,
        chunks=(*array.shape[: -len(row_chunks)], *row_chunks),
        is_masked=is_masked or dtype.kind == "f",  # Dask's meta need not show that blocks are masked.
        directory=directory,
        file_chunks=array.chunks,
        row_chunks=row_chunks,
        stored_dtype=stored_dtype,
    )
    try:
        directory.check_space(array.size * stored_dtype.itemsize)
        meta = np.empty((0,) * array.ndim, bool)
        writes = array.map_blocks(
            store.write_file, chunks=(1,) * array.ndim, meta=meta, name=f"rechunk-{uuid.uuid4().hex}"
        )
        writes.compute(**options)
    except BaseException:
        directory.remove()
        raise
    return store


def _plan_threads(name: str, task_bytes: int, memory_limit: float | None, client: Any) -> dict[str, int]:
    """Return the options of a computation whose tasks fit in memory, or raise ``MemoryError``."""
    from daskmeans.execution.dask_internals import list_worker_memory

    limits = [(memory_limit, 1)] if client is None else [worker[:2] for worker in list_worker_memory(client)]
    for limit, thread_count in limits:
        if limit and limit < thread_count * task_bytes:
            raise MemoryError(
                f"Rechunking {name} needs {format_bytes(thread_count * task_bytes)} per process (threads: "
                f"{thread_count}), but the memory limit is {format_bytes(int(limit))}. Raise it, or use smaller chunks."
            )
    if client is not None or not memory_limit:
        return {}
    return {"num_workers": min(dask.config.get("num_workers", None) or CPU_COUNT, int(memory_limit // task_bytes))}


def _is_shared(path: str, client: Any) -> bool:
    """Whether the cluster has workers, and all of them can write to the client's directory `path`."""
    return set(client.run(os.access, path, os.W_OK).values()) == {True}
