"""The inputs of the cluster benchmarks."""

import asyncio
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from zarr.storage import LocalStore, WrapperStore

from daskmeans.io.source import ReadableSource, Region

FEATURE_COUNT = 32
_DISTINCT_CHUNK_COUNT = 16

PATTERN = np.array([0, 10], np.uint8)
OUTLIER, OUTLIER_COUNT = 250, 3


def build_store(directory: Path, chunk_count: int, chunk_rows: int) -> Path:
    """Return a Zarr store of normal float32 rows with the default codecs. A few distinct chunks repeat."""
    path = directory / f"{chunk_count}x{chunk_rows}.zarr"
    if not path.exists():
        staging, shape = path.with_suffix(".partial"), (chunk_count * chunk_rows, FEATURE_COUNT)
        array = zarr.create_array(staging, shape=shape, chunks=(chunk_rows, FEATURE_COUNT), dtype="f4", overwrite=True)
        row_count = _DISTINCT_CHUNK_COUNT * chunk_rows
        array[:row_count] = np.random.default_rng(0).standard_normal((row_count, FEATURE_COUNT), np.float32)
        for index in range(_DISTINCT_CHUNK_COUNT, chunk_count):
            (staging / f"c/{index}").mkdir()
            shutil.copyfile(staging / f"c/{index % _DISTINCT_CHUNK_COUNT}/0", staging / f"c/{index}/0")
        staging.rename(path)
    return path


class SlowStore(WrapperStore):
    """A store whose every read waits 100 ms. Like an object store, it is read only asynchronously."""

    _supports_sync_io = False

    async def get(self, *args: Any, **kwargs: Any) -> Any:
        await asyncio.sleep(0.1)
        return await super().get(*args, **kwargs)


def open_slow_array(path: Path) -> zarr.Array:
    return zarr.open_array(SlowStore(LocalStore(path, read_only=True)), mode="r")


def _generate_block(row_count: int, block_info: dict) -> np.ndarray:
    start, stop = block_info[None]["array-location"][0]
    values = np.tile(PATTERN, (stop - start) // len(PATTERN) + 1)[: stop - start]
    values[max(row_count - OUTLIER_COUNT - start, 0) :] = OUTLIER
    return values[:, None]


def generate_rows(row_count: int) -> da.Array:
    """Return one lazy column that repeats `PATTERN` and ends in the outliers."""
    chunks = da.core.normalize_chunks((2**24, 1), (row_count, 1))
    return da.map_blocks(_generate_block, row_count, chunks=chunks, meta=np.empty((0, 0), np.uint8))


@dataclass(kw_only=True, eq=False, repr=False)
class TinyBlocks(ReadableSource):
    """Blocks that cost almost nothing, so that a pass measures the scheduler and the client."""

    def read(self, region: Region) -> np.ndarray:
        return np.ones((region[0].stop - region[0].start, self.feature_count), self.dtype)

    def to_dask(self) -> da.Array:
        return da.ones((self.row_count, self.feature_count), dtype=self.dtype, chunks=(*self.row_chunks, -1))


def open_tiny_blocks(block_count: int) -> TinyBlocks:
    return TinyBlocks(name="tiny", row_chunks=((1,) * block_count,), feature_count=FEATURE_COUNT, dtype=np.dtype("f4"))
