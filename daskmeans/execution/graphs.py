"""Rewriting of the graphs of Dask arrays."""

import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dask._task_spec import convert_legacy_graph
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, GraphNode, Task

from daskmeans.execution.retries import call_with_retries

if TYPE_CHECKING:
    import dask.array as da

type Graph = dict[Any, Any]
"""Nodes by key. A dependency that is not among them is the key of a future."""


def _run_task(key: Hashable, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return call_with_retries(function, *args, **kwargs)
    except OSError as error:
        error.add_note(f"It was raised by the Dask task {key!r}.")
        raise


def build_retrying_graph(arrays: Sequence[da.Array]) -> tuple[Graph, list[list[Any]]]:
    """Return the optimized joint graph of `arrays`, whose tasks retry transient errors, and each array's block keys.

    The tasks get new keys, so that no other computation supplies their results or shares their failures. The caller
    keeps `arrays` alive, because they own any futures.
    """
    import dask.array as da

    array_keys = [list(flatten(array.__dask_keys__())) for array in arrays]
    graph = convert_legacy_graph(dict(da.optimize(HighLevelGraph.merge(*(array.dask for array in arrays)), array_keys)))
    token = uuid.uuid4().hex
    names = {key: (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}" for key in graph}
    renamed: Graph = {}
    for key, node in graph.items():
        if type(node) is Task:
            function = partial(_run_task, key, node.func)
            node = Task(key, function, *node.args, _data_producer=node.data_producer, **node.kwargs)
        renamed[names[key]] = node.substitute(names, key=names[key])
    return renamed, [[names.get(key, key) for key in keys] for keys in array_keys]


def inline_blocks(graph: Graph, keys: Sequence[Any]) -> list[GraphNode]:
    """Return a node for each of `keys`, to nest in the task that uses it.

    A node includes the reads that only it needs, so a block of many chunks is one task and is never transferred.
    """
    dependent_counts = Counter(keys) + Counter(key for node in graph.values() for key in node.dependencies)

    def is_exclusive(key: Any) -> bool:
        return dependent_counts[key] == 1 and key in graph

    def resolve_alias(key: Any) -> Any:
        while is_exclusive(key) and isinstance(graph[key], Alias):
            key = graph[key].target
        return key

    def is_read(key: Any) -> bool:
        return is_exclusive(key) and all(isinstance(graph.get(each), DataNode) for each in graph[key].dependencies)

    nodes: list[GraphNode] = []
    for key in map(resolve_alias, keys):
        if not is_exclusive(key):
            nodes.append(Alias(key))
            continue
        reads = {each: graph[target] for each in graph[key].dependencies if is_read(target := resolve_alias(each))}
        nodes.append(graph[key].substitute(reads))
    return nodes


def select_tasks(graph: Graph, keys: Iterable[Any]) -> Graph:
    """Return the nodes that `keys` need, in time proportional to their number."""
    tasks, stack = {}, list(keys)
    while stack:
        if (key := stack.pop()) not in tasks and key in graph:
            tasks[key] = graph[key]
            stack.extend(graph[key].dependencies)
    return tasks
