"""Write NumPy's .npy format."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from daskmeans.io.atomic import stage_file
from daskmeans.io.destination import Destination
from daskmeans.io.source import Region
from daskmeans.io.writers.columns import is_text
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.streaming import store_blocks


@dataclass
class FileArray:
    """A C-ordered array at `offset` in `file`. Unlike a memory map, it reports a full disk as an ``OSError``."""

    file: BinaryIO
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __setitem__(self, region: Region, block: np.ndarray) -> None:
        # The block is contiguous in the file from the last axis that it covers only in part.
        axis = max((axis for axis, size in enumerate(self.shape) if block.shape[axis] != size), default=0)
        strides = np.cumprod((self.dtype.itemsize, *self.shape[:0:-1]), dtype=np.int64)[::-1].tolist()
        start = self.offset + sum(part.start * stride for part, stride in zip(region, strides, strict=False))
        block = np.ascontiguousarray(block, self.dtype)
        for index in np.ndindex(block.shape[:axis]):
            self.file.seek(start + sum(position * stride for position, stride in zip(index, strides, strict=False)))
            self.file.write(block[index].view(np.uint8))


def check_output(output: Output, destination: Destination) -> None:
    if len(output.columns) > 1 or destination.name or is_text(output.primary.encoding.dtype):
        raise ValueError(
            f"Cannot write {', '.join(output.columns)} to {destination}: an .npy file holds one unnamed array of "
            "numbers. Use a .parquet, .csv, .zarr or .h5 destination."
        )
    destination.check_replaceable_file()


def write_output(output: Output, destination: Destination) -> None:
    shape, dtype = output.primary.shape, output.primary.encoding.stored_dtype
    with stage_file(destination) as staging, staging.open("wb") as file:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        store_blocks(output, [FileArray(file, file.tell(), shape, dtype)])
