"""Find the stored arrays that lazy results read, so that no output replaces one."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import h5py
import numpy as np
import zarr

from daskmeans.io.arrays.stored import StoredArray
from daskmeans.io.location import Location, parse_location


class InputCollector(cloudpickle.Pickler):
    """Visits the objects in a Dask graph, closures included, by pickling everything but the data."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.sources: set[str] = set()

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, StoredArray):
            self.sources.add(value.name)
        elif isinstance(value, zarr.Array) and isinstance(store := value.store, zarr.storage.FsspecStore):
            self.sources.add(f"{store.fs.unstrip_protocol(store.path)}/{value.path}")
        elif isinstance(value, zarr.Array):
            self.sources.add(str(value.store_path))
        elif isinstance(value, h5py.Dataset) and value:
            self.sources.add(value.file.filename + (value.name or ""))
        elif isinstance(value, np.memmap) and value.filename:
            self.sources.add(str(value.filename))
        return 0 if isinstance(value, np.ndarray | zarr.Array | h5py.HLObject) else None


def find_inputs(*values: Any) -> list[Location]:
    """Return the locations that `values` read. Each is a source string, a ``Source`` or an array."""
    with Path(os.devnull).open("wb") as sink:
        collector = InputCollector(sink)
        for value in values:
            if isinstance(value, str | os.PathLike):
                collector.sources.add(os.fspath(value))
                continue
            for part in dict(value.dask).values() if hasattr(value, "dask") else [value]:
                with suppress(pickle.PicklingError, TypeError):  # Graphs for threads may hold locks and open files.
                    collector.dump(part)
    return [parse_location(source) for source in collector.sources if source]
