"""The task graph that regroups rows on a cluster. Its tasks are ordinary, so Dask spills and recomputes them."""

import operator
from collections.abc import Hashable, Sequence
from itertools import batched, count, pairwise
from typing import Any

from dask.task_spec import DataNode, TaskRef

from daskmeans.execution.dask_internals import build_task
from daskmeans.execution.graphs import Graph
from daskmeans.points.groups import Regrouping, TaggedRows, join_tagged_rows, run_group

# The pieces into which a stage splits each of its inputs. A stage has this many tasks per input, and sends every row
# once; 4,096 groups take three stages.
MAX_FAN_OUT = 16


def _split_range(groups: range) -> list[int]:
    """Return the edges of up to `MAX_FAN_OUT` ranges of nearly equal length."""
    part_count = min(len(groups), MAX_FAN_OUT)
    return [groups.start + part * len(groups) // part_count for part in range(part_count + 1)]


def _partition_blocks(regrouping: Regrouping, blocks: Any, edges: list[int]) -> list[Any]:
    pieces, checksums = regrouping.partition_blocks(blocks, edges)
    return [*pieces, checksums]


def _partition_pieces(edges: list[int], *pieces: TaggedRows) -> list[TaggedRows]:
    return join_tagged_rows(*pieces).partition(edges)


class ShuffleGraph:
    """Adds a regrouping of the blocks that `nodes` yield to `graph`. The names of its tasks end in `token`.

    Attributes
    ----------
    group_keys
        The group of each key whose value is that of ``run_group``.
    checksum_keys
        The keys of the blocks' checksums, if the regrouping needs them.
    """

    def __init__(
        self, graph: Graph, nodes: Sequence[Any], is_reading: bool, regrouping: Regrouping, token: str
    ) -> None:
        self._graph, self._regrouping, self._token, self._numbers = graph, regrouping, token, count()
        self.group_keys: dict[Hashable, int] = {}
        groups = range(len(regrouping.group_arguments))
        shared = self._add_data(regrouping._replace(group_arguments=()))
        inputs = [
            self._add_task("split", _partition_blocks, shared, node, _split_range(groups), is_reading=is_reading)
            for node in nodes
        ]
        self.checksum_keys = [self._select(each, -1).key for each in inputs if regrouping.has_checksums]
        self._add_stage(inputs, groups)

    def _add_stage(self, inputs: list[TaskRef], groups: range) -> None:
        """Add the tasks for `groups`, whose rows each of `inputs` has partitioned by ``_split_range``."""
        edges = _split_range(groups)
        for position, (start, stop) in enumerate(pairwise(edges)):
            pieces, part = [self._select(each, position) for each in inputs], range(start, stop)
            if len(part) > 1:  # Joining one piece per range keeps the size of a task's rows.
                batches = batched(pieces, len(edges) - 1, strict=False)
                tasks = [self._add_task("split", _partition_pieces, _split_range(part), *each) for each in batches]
                self._add_stage(tasks, part)
                continue
            rows = self._add_task("join", join_tagged_rows, *pieces)  # A task of its own, which frees the pieces.
            argument = self._add_data(self._regrouping.group_arguments[start])
            result = self._add_task(self._regrouping.name, run_group, self._regrouping.process_group, rows, argument)
            self.group_keys[result.key] = start

    def _select(self, pieces: TaskRef, position: int) -> TaskRef:
        return self._add_task("select", operator.getitem, pieces, position)

    def _make_key(self, name: str) -> tuple[str, int]:
        return f"daskmeans-{name}-{self._token}", next(self._numbers)

    def _add_data(self, value: Any) -> TaskRef:
        key = self._make_key("centers")
        self._graph[key] = DataNode(key, value)
        return TaskRef(key)

    def _add_task(self, name: str, function: Any, *arguments: Any, is_reading: bool = False) -> TaskRef:
        key = self._make_key(name)
        self._graph[key] = build_task(key, function, *arguments, is_data_producer=is_reading)
        return TaskRef(key)
