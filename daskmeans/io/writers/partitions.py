"""Write Hive-partitioned Parquet, sorted by distance within each label, by an external distribution sort.

Rows are ordered by label, distance and row index, which is unique. Quantiles of a sample of these keys split them into
buckets, and Arrow's partitioning writer shuffles each task's rows into one *fragment* per bucket in the staging
directory. A bucket that is too large for one task is shuffled again. Each final bucket is sorted, and written as one
file per label. A task therefore holds a bounded number of bytes, whatever the number and sizes of the clusters.
"""

import itertools
import math
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from dask.array.core import normalize_chunks
from dask.task_spec import List

from daskmeans.io.atomic import COMPLETION_MARKER, StagingDirectory, publish_trees, remove_tree, stage_directory
from daskmeans.io.destination import Destination
from daskmeans.io.locking import lock_destination
from daskmeans.io.writers.columns import Encoding
from daskmeans.io.writers.output import Output, RowCounts, check_unique_names, count_rows
from daskmeans.io.writers.parquet import build_table, choose_options
from daskmeans.io.writers.streaming import BlockGraph, count_region, list_row_regions, make_task
from daskmeans.io.writers.tables import append_coordinates
from daskmeans.progress import track_pass

# A task holds about three copies of its rows, so the larger size suits 1 GiB workers with two threads.
MAX_TASK_BYTES = 64 * 2**20
# Half of it leaves room for the sampling error of the quantiles.
BUCKET_BYTES = MAX_TASK_BYTES // 2
# The fragments of a task are then at least 256 KiB on average, and stay below the usual limit of 1,024 open files.
MAX_BUCKET_COUNT = 256
# The first sample computes blocks that the shuffle computes again, which costs 3% of a pass.
_SAMPLE_STRIDE = 32
_MAX_SAMPLE_PARTS = 64
_SAMPLE_ROWS = 4096  # Per part: one alone gives each of MAX_BUCKET_COUNT buckets 16 keys.

_ROW_INDEX, _BUCKET = "__daskmeans_row_index", "__daskmeans_bucket"
_KEY_DTYPE = np.dtype([("label", np.int32), ("distance", np.float64), (_ROW_INDEX, np.int64)])
_FRAGMENT_DTYPE = np.dtype([("task", np.int32), ("bucket", np.int32), ("bytes", np.int64), ("rows", np.int64)])
_PARTITION_KEY = re.compile(rf"label=-?\d+/part-\d+\.parquet|{COMPLETION_MARKER}")


def check_output(output: Output, destination: Destination) -> None:
    if len(output.row_shape) > 1:
        raise ValueError(f"partition_by_label needs one row axis; the rows have the shape {output.row_shape}.")
    check_unique_names([name for name, _ in _get_encodings(output)])
    filesystem, path = destination.filesystem, destination.path
    if not filesystem.isdir(path):
        destination.check_replaceable_file()
    elif keys := [key.removeprefix(f"{path}/") for key in filesystem.find(path)]:
        if other := next(itertools.filterfalse(_PARTITION_KEY.fullmatch, keys), None):
            raise FileExistsError(f"Cannot write {destination}: the directory holds other files, such as {other}.")
        destination.check_overwrite()


def write_output(output: Output, destination: Destination) -> None:
    keeps_row_index = output.columns.keys() == {"label", "distance"}  # Nothing else may identify a row.
    output = append_coordinates(output)
    if not output.is_lazy:
        output = output.rechunk_rows(normalize_chunks(max(1, BUCKET_BYTES // output.row_bytes), output.row_shape))
    with stage_directory(destination) as staging, closing(BlockGraph(output.arrays)) as graph:
        tasks = _Tasks(staging, _get_encodings(output), keeps_row_index)
        sorter = _Sorter(graph, tasks)
        sorter.write_buckets(sorter.split_buckets(sorter.shuffle_blocks(output)))
        if not destination.is_local:  # An object store has no rename, so this object is published last.
            staging.filesystem.pipe_file(f"{staging.output_path}/{COMPLETION_MARKER}", b"")
        remove_tree(staging.filesystem, tasks.fragment_directory)
        with lock_destination(destination):
            check_output(output, destination)
            publish_trees(destination, {staging.output_path: destination.path})


def _get_encodings(output: Output) -> list[tuple[str, Encoding]]:
    """Return the columns of the table. Those of the further nearest centers follow the scalar key."""
    encodings = [(name, column.encoding) for name, column in output.columns.items()]
    if not output.primary.encoding.item_shape:
        return encodings
    (_, labels), (_, distances), *kept = encodings
    key = [("label", Encoding(labels.dtype)), ("distance", Encoding(distances.dtype))]
    return [*key, ("nearest_labels", labels), ("nearest_distances", distances), *kept]


@dataclass(frozen=True, eq=False)
class _Tasks:
    """What runs on the workers. Each method writes the same files when it is repeated."""

    staging: StagingDirectory
    encodings: list[tuple[str, Encoding]]
    keeps_row_index: bool

    @property
    def fragment_directory(self) -> str:
        return f"{self.staging.path}/fragments"

    def sample_block(self, start: int, blocks: list[Any]) -> tuple[np.ndarray, float]:
        """Return a sample of the keys of a block, and its bytes per row."""
        table, _ = self._build_table(start, blocks)
        return _sample_keys(table), table.nbytes / len(table)

    def sample_fragments(self, fragments: np.ndarray) -> np.ndarray:
        return np.concatenate([_sample_keys(self._read_fragment(fragment)) for fragment in fragments])

    def shuffle_blocks(
        self, task: int, splitters: np.ndarray, starts: Sequence[int], blocks: list[list[Any]]
    ) -> tuple[np.ndarray, tuple[RowCounts, ...]]:
        tables, counts = zip(*map(self._build_table, starts, blocks, strict=True), strict=True)
        return self._shuffle_table(task, splitters, pa.concat_tables(tables)), counts

    def shuffle_fragments(self, task: int, splitters: np.ndarray, fragments: np.ndarray) -> np.ndarray:
        return self._shuffle_table(task, splitters, self._read_fragments(fragments))

    def write_bucket(self, file_name: str, fragments: np.ndarray) -> None:
        table = self._read_fragments(fragments).combine_chunks()
        order = pc.sort_indices(table, [(name, "ascending") for name in _KEY_DTYPE.names or ()]).to_numpy()
        labels, starts = np.unique(table["label"].to_numpy()[order], return_index=True)
        table = table.drop_columns("label")
        table = (
            table.rename_columns({_ROW_INDEX: "row_index"}) if self.keeps_row_index else table.drop_columns(_ROW_INDEX)
        )
        options = choose_options(table.schema) | {"sorting_columns": [pq.SortingColumn(0)]}
        with self.staging.guard_task():
            for label, indices in zip(labels, np.split(order, starts[1:]), strict=True):
                self.staging.make_directory(directory := f"{self.staging.output_path}/label={label}")
                path = f"{directory}/{file_name}"
                pq.write_table(table.take(indices), path, filesystem=self.staging.filesystem, **options)
                self.staging.start_flush(path)

    def _build_table(self, start: int, blocks: list[Any]) -> tuple[Any, RowCounts]:
        labels, distances = blocks[:2]
        if labels.ndim > 1:
            blocks = [labels[:, 0], distances[:, 0], *blocks]
        columns, counters = blocks[: len(self.encodings)], blocks[len(self.encodings) :]
        table = build_table(self.encodings, columns)
        table = table.cast(pa.schema([field.with_type(_get_plain_type(field.type)) for field in table.schema]))
        table = table.append_column(_ROW_INDEX, pa.array(np.arange(start, start + len(table))))
        return table, count_rows(labels, *counters) if counters else RowCounts()

    def _shuffle_table(self, task: int, splitters: np.ndarray, table: Any) -> np.ndarray:
        # Blocks from other workers are unaligned, and Arrow would print a warning for each.
        os.environ.setdefault("ACERO_ALIGNMENT_HANDLING", "reallocate")
        buckets = _find_buckets(_get_keys(table), splitters)
        fragments = np.zeros(len(splitters) + 1, _FRAGMENT_DTYPE)
        fragments["task"], fragments["bucket"] = task, np.arange(len(fragments))
        fragments["rows"] = np.bincount(buckets, minlength=len(fragments))

        def record_size(file: Any) -> None:
            fragments["bytes"][int(posixpath.basename(file.path).partition("_")[0])] = file.size

        with self.staging.guard_task():
            self.staging.make_directory(directory := f"{self.fragment_directory}/{task}")
            ds.write_dataset(
                table.append_column(_BUCKET, pa.array(buckets, pa.int32())),
                directory,
                format="ipc",
                partitioning=ds.partitioning(pa.schema([(_BUCKET, pa.int32())]), flavor="filename"),
                basename_template="{i}.arrow",
                filesystem=self.staging.filesystem,
                create_dir=False,
                existing_data_behavior="overwrite_or_ignore",
                file_visitor=record_size,
                use_threads=False,
            )
        return fragments[fragments["rows"] > 0]

    def _read_fragment(self, fragment: np.void) -> Any:
        path = f"{self.fragment_directory}/{fragment['task']}/{fragment['bucket']}_0.arrow"
        # Arrow reuses its buffers, whereas a worker's allocator returns those of Python to the system each time.
        with (
            pa.OSFile(path)
            if self.staging.is_local
            else pa.BufferReader(self.staging.filesystem.cat_file(path)) as file
        ):
            table = pa.ipc.open_file(file).read_all()
        if len(table) != fragment["rows"]:
            raise OSError(f"{path} has {len(table)} rows; expected {fragment['rows']}.")
        return table

    def _read_fragments(self, fragments: np.ndarray) -> Any:
        return pa.concat_tables(map(self._read_fragment, fragments))


class _Sorter:
    """What runs on the client. A bucket is an array of its fragments, and a list of buckets is in key order."""

    def __init__(self, graph: BlockGraph, tasks: _Tasks) -> None:
        self._graph, self._tasks, self._task_numbers = graph, tasks, itertools.count()

    def shuffle_blocks(self, output: Output) -> list[np.ndarray]:
        regions = list_row_regions(output)
        indices, row_counts = np.array(list(regions)), np.array(list(map(count_region, regions.values())))
        sampled = _spread_items(indices, math.ceil(len(indices) / _SAMPLE_STRIDE))
        arguments: list[Any] = [(regions[index][0].start, self._graph.reference_blocks(index)) for index in sampled]
        keys, row_bytes = zip(*self._run("sample", self._tasks.sample_block, arguments), strict=True)
        splitters = _choose_splitters(np.concatenate(keys), float(np.mean(row_bytes)) * row_counts.sum())
        groups = list(_group_items(row_counts * max(row_bytes), MAX_TASK_BYTES))
        arguments = [
            (
                next(self._task_numbers),
                splitters,
                [regions[index][0].start for index in indices[group]],
                List(*map(self._graph.reference_blocks, indices[group])),
            )
            for group in groups
        ]
        results = self._run(
            "partition", self._tasks.shuffle_blocks, arguments, [row_counts[each].sum() for each in groups]
        )
        output.counts.extend(block_counts for _, counts in results for block_counts in counts)
        return _collect_buckets([fragments for fragments, _ in results])

    def split_buckets(self, buckets: list[np.ndarray]) -> list[np.ndarray]:
        """Return `buckets` with each that exceeds MAX_TASK_BYTES replaced by smaller ones."""
        while large := [
            position
            for position, bucket in enumerate(buckets)
            if bucket["bytes"].sum() > MAX_TASK_BYTES and bucket["rows"].sum() > 1
        ]:
            parts = [(_spread_items(buckets[position], _MAX_SAMPLE_PARTS),) for position in large]
            samples = self._run("sample", self._tasks.sample_fragments, parts)
            owners, arguments = [], []
            for position, keys in zip(large, samples, strict=True):
                splitters = _choose_splitters(keys, buckets[position]["bytes"].sum())
                for group in _group_items(buckets[position]["bytes"], MAX_TASK_BYTES):
                    owners.append(position)
                    arguments.append((next(self._task_numbers), splitters, buckets[position][group]))
            row_counts = [fragments["rows"].sum() for *_, fragments in arguments]
            results = self._run("repartition", self._tasks.shuffle_fragments, arguments, row_counts)
            replacements = {
                position: _collect_buckets([fragments for _, fragments in items])
                for position, items in itertools.groupby(zip(owners, results, strict=True), lambda item: item[0])
            }
            buckets = [part for position, bucket in enumerate(buckets) for part in replacements.get(position, [bucket])]
        return buckets

    def write_buckets(self, buckets: list[np.ndarray]) -> None:
        groups = _group_items([bucket["bytes"].sum() for bucket in buckets], BUCKET_BYTES)
        merged = [np.concatenate(buckets[group]) for group in groups]
        digit_count = max(5, len(str(len(merged))))  # Readers that sort the names as text keep the order.
        arguments = [(f"part-{number:0{digit_count}}.parquet", bucket) for number, bucket in enumerate(merged)]
        self._run("write", self._tasks.write_bucket, arguments, [bucket["rows"].sum() for bucket in merged])

    def _run(
        self, name: str, function: Any, arguments: Sequence[tuple[Any, ...]], row_counts: Sequence[Any] = ()
    ) -> list[Any]:
        """Run one task per tuple of `arguments`. With `row_counts`, they show as a pass."""
        tasks = self._graph.fuse_tasks([make_task(name, function, *each) for each in arguments])
        counts = list(map(int, row_counts)) or [0] * len(tasks)
        with track_pass(name, sum(counts)) as advance:
            return self._graph.run_tasks(tasks, counts, advance)


def _get_plain_type(data_type: Any) -> Any:
    """Return a type with the same values whose rows Arrow can select, and whose blocks share no dictionary."""
    if pa.types.is_dictionary(data_type):
        return _get_plain_type(data_type.value_type)
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(data_type) else data_type


def _get_keys(table: Any) -> np.ndarray:
    keys = np.empty(len(table), _KEY_DTYPE)
    for name in _KEY_DTYPE.names or ():
        keys[name] = table[name].to_numpy()
    keys["distance"][np.isnan(keys["distance"])] = 0  # Omitted rows
    return keys


def _sample_keys(table: Any) -> np.ndarray:
    # A stride would miss most of the keys of periodic rows.
    indices = np.random.default_rng(0).choice(len(table), min(len(table), _SAMPLE_ROWS), replace=False)
    return _get_keys(table.select(_KEY_DTYPE.names).take(indices))


def _choose_splitters(keys: np.ndarray, total_bytes: float) -> np.ndarray:
    """Return the first key of each bucket but the first. None is the lowest of `keys`, so a split always shrinks."""
    bucket_count = min(math.ceil(total_bytes / BUCKET_BYTES), MAX_BUCKET_COUNT, len(keys))
    order = np.lexsort([keys[name] for name in reversed(_KEY_DTYPE.names or ())])
    return keys[order[np.arange(1, bucket_count) * len(keys) // bucket_count]]


def _find_buckets(keys: np.ndarray, splitters: np.ndarray) -> np.ndarray:
    """Return ``splitters.searchsorted(keys, "right")``, which NumPy computes far faster for complex numbers."""
    pairs, splitter_pairs = (each["label"] + 1j * each["distance"] for each in (keys, splitters))
    buckets = splitter_pairs.searchsorted(pairs)
    is_tied = np.append(splitter_pairs, np.nan)[buckets] == pairs
    buckets[is_tied] = splitters.searchsorted(keys[is_tied], "right")
    return buckets


def _collect_buckets(task_fragments: list[np.ndarray]) -> list[np.ndarray]:
    fragments = np.concatenate(task_fragments)
    fragments = fragments[fragments["bucket"].argsort(kind="stable")]
    return np.split(fragments, np.flatnonzero(np.diff(fragments["bucket"])) + 1)


def _spread_items(items: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` and _MAX_SAMPLE_PARTS evenly spaced items."""
    count = min(count, _MAX_SAMPLE_PARTS, len(items))
    return items[(2 * np.arange(count) + 1) * len(items) // (2 * count)]


def _group_items(sizes: Any, limit: float) -> Iterator[slice]:
    """Yield runs of consecutive items whose `sizes` sum to at most `limit`, or that are one item."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))
