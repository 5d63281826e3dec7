"""Rewriting of the graphs of Dask arrays."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import Alias, DataNode, GraphNode, Task

from daskmeans.execution.dask_internals import convert_to_nodes, is_shuffle_barrier, replace_function
from daskmeans.execution.retries import call_with_retries

if TYPE_CHECKING:
    import dask.array as da

type Graph = dict[Any, Any]
"""Nodes by key. A dependency that is not among them is the key of a future."""

type Receiver = Callable[[Hashable, Any], None]
type Reporter = Callable[[Hashable], None]


@dataclass(frozen=True, eq=False)
class _RetryingFunction:
    """The function of a user's task, with the task's original key and its ``dask.annotate`` annotations."""

    key: Hashable
    function: Callable[..., Any]
    annotations: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_with_retries(self.function, *args, **kwargs)
        except OSError as error:
            error.add_note(f"It was raised by the Dask task {self.key!r}.")
            raise


def _get_annotations(node: GraphNode) -> dict[str, Any]:
    function = getattr(node, "func", None)
    return function.annotations if isinstance(function, _RetryingFunction) else {}


def _optimize_graph(graph: HighLevelGraph, keys: list[Any]) -> tuple[Graph, dict[Any, dict[str, Any]]]:
    """Return the nodes that `keys` need, and the annotations of each key that has any."""
    import dask.array as da
    from dask.blockwise import optimize_blockwise

    if not any(layer.annotations for layer in graph.layers.values()):
        return convert_to_nodes(da.optimize(graph, keys)), {}
    graph = optimize_blockwise(graph, keys).cull(set(keys))  # The other optimizations drop annotations.
    return convert_to_nodes(graph), {
        key: {name: value(key) if callable(value) else value for name, value in layer.annotations.items()}
        for layer in graph.layers.values()
        if layer.annotations
        for key in layer
    }


def can_inline(graph: Graph, key: Any) -> bool:
    """Return whether `key` is a node that any worker may run: neither annotated nor the output of a shuffle."""
    if key not in graph or _get_annotations(graph[key]):
        return False
    return not any(is_shuffle_barrier(graph.get(dependency)) for dependency in graph[key].dependencies)


def build_retrying_graph(arrays: Sequence[da.Array]) -> tuple[Graph, list[list[Any]]]:
    """Return the optimized joint graph of `arrays`, whose tasks retry transient errors, and each array's block keys.

    The tasks get new keys, so that no other computation supplies their results or shares their failures. The barrier
    of a shuffle must keep its key, and so do the tasks that it needs. The caller keeps `arrays` alive, because they
    own any futures.
    """
    array_keys = [list(flatten(array.__dask_keys__())) for array in arrays]
    joint_graph = HighLevelGraph.merge(*(array.dask for array in arrays))
    graph, annotations = _optimize_graph(joint_graph, list(flatten(array_keys)))
    kept = select_tasks(graph, [key for key, node in graph.items() if is_shuffle_barrier(node)])
    token = uuid.uuid4().hex
    names = {
        key: (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"
        for key in graph
        if key not in kept
    }
    renamed: Graph = {}
    for key, node in graph.items():
        if type(node) is Task:
            node = replace_function(node, _RetryingFunction(key, node.func, annotations.get(key, {})))
        name = names.get(key, key)
        renamed[name] = node if key in kept else node.substitute(names, key=name)
    return renamed, [[names.get(key, key) for key in keys] for keys in array_keys]


def inline_blocks(graph: Graph, keys: Sequence[Any]) -> list[GraphNode]:
    """Return a node for each of `keys`, to nest in the task that uses it.

    A node includes the reads that only it needs, so a block of many chunks is one task and is never transferred.
    """
    dependent_counts = Counter(keys) + Counter(key for node in graph.values() for key in node.dependencies)

    def is_exclusive(key: Any) -> bool:
        return dependent_counts[key] == 1 and can_inline(graph, key)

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
    return cull(graph, [key for key in keys if key in graph])[0]


def group_by_annotations(graph: Graph) -> HighLevelGraph:
    """Return `graph` with one layer per set of annotations. Unlike a dict, ``Client.get`` does not tokenize it."""
    groups: defaultdict[str, Graph] = defaultdict(dict)
    for key, node in graph.items():
        groups[repr(_get_annotations(node))][key] = node
    layers = {
        name: MaterializedLayer(nodes, annotations=_get_annotations(next(iter(nodes.values()))))
        for name, nodes in groups.items()
    }
    return HighLevelGraph(layers, {name: set() for name in layers})
