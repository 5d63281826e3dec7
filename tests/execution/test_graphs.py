"""Users' graphs on a cluster: shuffles, annotations and objects that cannot be tokenized."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.task_spec import DataNode, Task, TaskRef
from distributed import get_worker
from numpy.testing import assert_array_equal

from daskmeans import KMeans, write_array
from daskmeans.execution.executors import find_executor
from daskmeans.execution.graphs import build_retrying_graph, select_tasks
from daskmeans.io.opening import open_source
from tests.support.faults import wait_until

ROW_COUNT = 36_000  # Four partitions of this size are too large to be merged into one block.
ROWS = np.random.default_rng(0).normal(size=(ROW_COUNT, 8)) + 30 * np.eye(8)[np.arange(ROW_COUNT) % 3]
COLUMNS = list("abcdefgh")


def build_shuffled_input(kind):
    if kind == "rechunk":
        return da.from_array(ROWS, chunks=(-1, 2)).rechunk((ROW_COUNT // 4, -1), method="p2p")
    table = pd.DataFrame(ROWS, columns=COLUMNS).assign(key=np.random.default_rng(1).permutation(ROW_COUNT))
    frame = dd.from_pandas(table, npartitions=4)
    if kind == "sort":
        return frame.sort_values("key")[COLUMNS]
    return frame[["key", *COLUMNS[:4]]].merge(frame[["key", *COLUMNS[4:]]], on="key", broadcast=False)[COLUMNS]


@pytest.mark.parametrize(("kind", "is_cached"), [("rechunk", True), ("sort", False), ("merge", False)])
def test_shuffled_input(client, cluster, tmp_path, monkeypatch, kind, is_cached):
    if not is_cached:
        monkeypatch.setattr("daskmeans.points.memory_plan._SPILL_FRACTION", 0)
    X = build_shuffled_input(kind)
    assert len(open_source(X).row_chunks[0]) > 1
    rows = np.asarray(X.compute())
    model = KMeans(3, algorithm="lloyd", init="random", n_init=1, max_iter=3, random_state=0).fit(X)
    expected = KMeans(**model.get_params()).fit(rows)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-9)
    write_array(model.labels_, tmp_path / "labels.npy")
    assert_array_equal(np.load(tmp_path / "labels.npy"), expected.labels_)
    assert_array_equal(model.predict(X).compute(), expected.labels_)
    wait_until(lambda: not cluster.scheduler.tasks)


def compute_values(executor, graph, keys):
    values = {}
    executor.compute(graph, keys, values.__setitem__, (), print)
    return [values[key] for key in keys]


def record_read(block, path):
    with path.open("a") as file:
        file.write("x")
    return block


def test_shuffle_runs_once_per_executor(client, cluster, tmp_path):
    columns = da.from_array(ROWS[:8], chunks=(-1, 4)).map_blocks(record_read, tmp_path / "reads", meta=ROWS[:0, :0])
    graph, [keys] = build_retrying_graph([columns.rechunk((4, -1), method="p2p")])
    executor = find_executor()
    for index in 0, 1, 0:
        assert_array_equal(compute_values(executor, graph, [keys[index]])[0], ROWS[4 * index : 4 * index + 4])
    assert (tmp_path / "reads").read_text() == "xx"
    executor.close()
    wait_until(lambda: not cluster.scheduler.tasks)


def check_worker(block, address):
    assert get_worker().address == address
    return block


def test_annotations_restrict_the_users_tasks(client):
    parts = []
    for address, part in zip(sorted(client.nthreads()), np.split(ROWS, 2), strict=True):
        array = da.from_array(part, chunks=(ROW_COUNT // 4, -1))
        with dask.annotate(workers=[address]):
            parts.append(array.map_blocks(check_worker, address, meta=ROWS[:0, :0]))
    model = KMeans(3, random_state=0).fit(da.concatenate(parts))
    assert model.cluster_sizes_.tolist() == [ROW_COUNT // 3] * 3


class Untokenizable:
    def __dask_tokenize__(self):
        raise AssertionError("the graph was tokenized")


def test_graph_is_not_tokenized(client):
    graph = {"value": DataNode("value", Untokenizable()), "result": Task("result", bool, TaskRef("value"))}
    assert compute_values(find_executor(), graph, ["result"]) == [True]


def test_selected_tasks_exclude_futures_and_unneeded_nodes():
    graph = {"a": DataNode("a", 1), "b": Task("b", max, TaskRef("a"), TaskRef("future")), "c": DataNode("c", 2)}
    assert select_tasks(graph, ["b", "future"]).keys() == {"a", "b"}
