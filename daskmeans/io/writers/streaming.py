"""Computation of an output's blocks on the active scheduler, by tasks that write them or in batches for the client."""

import itertools
import math
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from dask.array.core import normalize_chunks, slices_from_chunks
from dask.task_spec import List, Task, TaskRef

from daskmeans.execution.executors import find_executor
from daskmeans.execution.graphs import build_retrying_graph, can_inline
from daskmeans.execution.retries import call_with_retries
from daskmeans.io.source import Region
from daskmeans.io.writers.output import Output, RowCounts, count_rows
from daskmeans.progress import Advance, track_pass

# The client holds one batch, or one block if that is larger. A batch holds 8 million labels.
BATCH_BYTES = 32 * 2**20
BATCH_BLOCKS = 2048  # Bounds the size of each graph when blocks are tiny.
_MAX_FUSED_NODES = 1024  # A larger computation behind one task is worth running in parallel.

type Block = tuple[Region, list[Any]]
"""A region of rows, and each column's values in it."""

type Converter = Callable[[list[Any]], list[Any]]


def make_task(name: str, function: Callable[..., Any], /, *arguments: Any) -> Task:
    """Return a task with a unique key that retries transient errors."""
    return Task(f"{name}-{uuid.uuid4().hex}", call_with_retries, function, *arguments)


def count_region(region: Region) -> int:
    return math.prod(part.stop - part.start for part in region)


class BlockGraph:
    """The joint graph of Dask arrays, in which they share the tasks that read the input. Close it after use.

    `array_keys` holds the keys of each array's blocks, in C order.
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = arrays  # They own the graph's futures.
        self._graph, self.array_keys = build_retrying_graph(arrays)
        self._executor = find_executor()

    def reference_blocks(self, index: int) -> List:
        """Return a task argument that becomes the list of each array's block `index`."""
        return List(*(TaskRef(keys[index]) for keys in self.array_keys))

    def fuse_tasks(self, tasks: Sequence[Task]) -> list[Task]:
        """Return `tasks`, each fused with the tasks that only it needs, so that their blocks are not transferred."""
        dependent_counts = Counter(key for node in (*self._graph.values(), *tasks) for key in node.dependencies)
        fused: list[Any] = []
        for task in tasks:
            nodes, references = [task], Counter[Any]()
            for node in nodes:
                references.update(node.dependencies)
                nodes += [
                    self._graph[key]
                    for key in node.dependencies
                    if references[key] == dependent_counts[key] and can_inline(self._graph, key)
                ]
            fused.append(Task.fuse(*nodes, key=task.key) if 1 < len(nodes) <= _MAX_FUSED_NODES else task)
        return fused

    def run_tasks(self, tasks: Sequence[Task], row_counts: Sequence[int], advance: Advance) -> list[Any]:
        """Return the results of `tasks`, which may depend on blocks, and report the rows of each as it finishes."""
        sizes: dict[Hashable, int] = {task.key: row_count for task, row_count in zip(tasks, row_counts, strict=True)}
        results: dict[Hashable, Any] = {}
        self._graph.update({task.key: task for task in tasks})
        self._executor.compute(self._graph, list(sizes), results.__setitem__, sizes, lambda key: advance(sizes[key]))
        for key in sizes:
            del self._graph[key]
        return [results[key] for key in sizes]

    def close(self) -> None:
        self._executor.close()


def list_row_regions(output: Output) -> dict[int, Region]:
    """Return the region of each block of a lazy output that has rows, by its index in C order."""
    regions = slices_from_chunks(output.primary.values.chunks[: len(output.row_shape)])
    return {index: region for index, region in enumerate(regions) if count_region(region)}


def iterate_batches(output: Output, convert: Converter | None = None) -> Iterator[list[Block]]:
    """Yield the non-empty blocks of an aligned output in C order. The blocks of a batch are computed in parallel.

    `convert` replaces the columns of each block, in the task that computes it.
    """
    if not math.prod(output.primary.shape):
        return
    for regions, results in (_compute_batches if output.is_lazy else _slice_batches)(output, convert):
        output.counts.extend(counts for _, counts in results)
        yield [(region, blocks) for region, (blocks, _) in zip(regions, results, strict=True)]


def store_blocks(output: Output, targets: Sequence[Any]) -> None:
    """Assign each column to its target, an array that supports slicing, from this process."""
    for region, blocks in itertools.chain.from_iterable(iterate_batches(output)):
        for target, column, block in zip(targets, output.columns.values(), blocks, strict=True):
            target[region] = column.encoding.encode_block(block)


def _collect_block(column_count: int, convert: Converter | None, blocks: list[Any]) -> tuple[list[Any], RowCounts]:
    columns, counters = blocks[:column_count], blocks[column_count:]
    return convert(columns) if convert else columns, count_rows(columns[0], *counters) if counters else RowCounts()


def _slice_batches(output: Output, convert: Converter | None) -> Iterator[tuple[list[Region], list[Any]]]:
    shape = output.row_shape
    length = max(1, BATCH_BYTES // (output.row_bytes * math.prod(shape[1:])))
    for region in slices_from_chunks(normalize_chunks((length, *shape[1:]), shape)):
        yield [region], [_collect_block(len(output.columns), convert, [array[region] for array in output.arrays])]


def _compute_batches(output: Output, convert: Converter | None) -> Iterator[tuple[list[Region], list[Any]]]:
    regions, collect = list_row_regions(output), partial(_collect_block, len(output.columns), convert)
    indices, block_rows = iter(regions), max(map(count_region, regions.values()))
    # The size of text is known only once it is read, so batches with Arrow columns start small.
    has_arrow_blocks = any(column.encoding.arrow_type is not None for column in output.columns.values())
    batch_size = 1 if has_arrow_blocks else _fit_batch_size(block_rows * output.row_bytes)
    row_bytes: float = 1 if convert else output.row_bytes
    with closing(BlockGraph(output.arrays)) as graph, track_pass("write", math.prod(output.row_shape)) as advance:
        while batch := {index: regions[index] for index in itertools.islice(indices, batch_size)}:
            tasks = [make_task("collect", collect, graph.reference_blocks(index)) for index in batch]
            row_counts = list(map(count_region, batch.values()))
            results = graph.run_tasks(tasks, row_counts, advance)
            batch_bytes = sum(block.nbytes for blocks, _ in results for block in blocks)
            row_bytes = max(row_bytes, batch_bytes / sum(row_counts))
            batch_size = _fit_batch_size(math.ceil(block_rows * row_bytes))
            yield list(batch.values()), results


def _fit_batch_size(block_bytes: int) -> int:
    return min(BATCH_BLOCKS, max(1, BATCH_BYTES // block_bytes))


def join_matrix_columns(output: Output) -> Output:
    """Return a matrix whose blocks hold whole rows."""
    values = output.primary.values
    if not output.is_lazy or values.numblocks[1] == 1:
        return output
    # Four blocks make a batch, so that they are computed in parallel.
    return output.rechunk_rows(normalize_chunks(("auto", -1), values.shape, BATCH_BYTES // 4, values.dtype))
