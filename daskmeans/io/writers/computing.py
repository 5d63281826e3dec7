"""Compute chosen blocks of Dask arrays on the active scheduler, with progress."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import dask.array as da

from daskmeans.execution.executors import find_executor
from daskmeans.execution.graphs import build_retrying_graph


class BlockGraph:
    """The joint graph of Dask arrays with equal block counts, in which they share the tasks that read the input."""

    def __init__(self, arrays: Sequence[da.Array]) -> None:
        self.arrays = arrays  # They own the graph's futures.
        self.graph, self.array_keys = build_retrying_graph(arrays)

    def compute_blocks(self, indices: Sequence[int], report_block: Callable[[int], None]) -> list[list[Any]]:
        """Return each array's block for each C-order index, and call `report_block` as an index finishes."""
        index_by_key = {self.array_keys[0][index]: index for index in indices}
        blocks: dict[Hashable, Any] = {keys[index]: None for index in indices for keys in self.array_keys}
        find_executor().compute(
            self.graph, list(blocks), blocks.__setitem__, index_by_key, lambda key: report_block(index_by_key[key])
        )
        return [[blocks[keys[index]] for keys in self.array_keys] for index in indices]
