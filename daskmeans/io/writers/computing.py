"""Compute chosen blocks of Dask arrays on the active scheduler, with progress."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
import dask.array as da
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.core import flatten, get_dependencies
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT


class BlockGraph:
    """The joint graph of Dask arrays with equal block counts, in which they share the tasks that read the input."""

    def __init__(self, arrays: Sequence[da.Array]) -> None:
        self.array_keys = [list(flatten(array.__dask_keys__())) for array in arrays]
        self.graph = dict(da.optimize(HighLevelGraph.merge(*(array.dask for array in arrays)), self.array_keys))

    def compute_blocks(self, indices: Sequence[int], report_block: Callable[[int], None]) -> list[list[Any]]:
        """Return each array's block for each C-order index, and call `report_block` as an index finishes."""
        keys = [[keys[index] for keys in self.array_keys] for index in indices]
        index_by_key = {self.array_keys[0][index]: index for index in indices}
        graph = self._select_tasks(list(flatten(keys)))

        def report_key(key: Any, *_: Any) -> None:
            if key in index_by_key:
                report_block(index_by_key.pop(key))

        get: Any = get_scheduler(cls=da.Array)
        client: Any = getattr(get, "__self__", None)
        if not hasattr(client, "gather"):
            # Leaving the pool waits for running tasks, so that none writes after an error's clean-up.
            with ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool:
                return get(
                    graph, keys, pool=pool, callbacks=[Callback(posttask=report_key)._callback, *Callback.active]
                )

        from distributed import as_completed

        futures = client.get(graph, keys, sync=False)
        try:
            for future in as_completed(flatten(futures), loop=client.loop):
                if future.status != "finished":
                    future.result()
                report_key(future.key)
            return client.gather(futures)
        finally:
            for future in flatten(futures):
                future.release()

    def _select_tasks(self, keys: list[Any]) -> dict[Any, Any]:
        """Return the tasks that `keys` need, in time proportional to their number."""
        tasks = {}
        while keys:
            if (key := keys.pop()) not in tasks:
                tasks[key] = self.graph[key]
                keys.extend(get_dependencies(self.graph, key))
        return tasks
