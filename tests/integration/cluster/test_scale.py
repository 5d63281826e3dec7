"""What the scheduler and the client see of a pass."""

import pickle

import dask.array as da
import pytest
import zarr
from dask.utils import key_split
from distributed import Client

from daskmeans import KMeans
from daskmeans.assignment.statistics import Statistics
from daskmeans.execution.cluster_executor import ClusterExecutor
from daskmeans.io.opening import open_source
from tests.support.faults import open_faulty_array
from tests.support.workload import CHUNK_ROWS, FEATURE_COUNT, PARAMETERS


@pytest.fixture
def submitted_graphs(monkeypatch):
    """The keys of each graph that the scheduler receives."""
    graphs, get = [], Client.get
    monkeypatch.setattr(Client, "get", lambda *args, **kwargs: (graphs.append(list(args[1])), get(*args, **kwargs))[1])
    return graphs


@pytest.mark.parametrize(("chunk_count", "block_count"), [(10, 1), (2000, 100), (100_000, 128), (10**6, 977)])
def test_small_chunks_give_a_moderate_block_count(monkeypatch, chunk_count, block_count):
    monkeypatch.undo()
    array = zarr.create_array({}, shape=(chunk_count * 128, 32), chunks=(128, 32), dtype="f4")
    assert len(open_source(array).row_chunks[0]) == block_count


@pytest.mark.parametrize("open_input", [str, da.from_zarr])
@pytest.mark.usefixtures("client", "residency")
def test_small_chunks_give_few_tasks(rows, tmp_path, submitted_graphs, open_input):
    zarr.create_array(tmp_path / "x.zarr", data=rows[:6400], chunks=(8, FEATURE_COUNT))
    KMeans(2, init=rows[:2], algorithm="lloyd", max_iter=1).fit(open_input(tmp_path / "x.zarr"))
    assert max(map(len, submitted_graphs)) < 80  # for 800 chunks


@pytest.mark.usefixtures("client", "streamed")
def test_task_count_has_a_limit(store_path, submitted_graphs, monkeypatch, fit_undisturbed):
    monkeypatch.setattr("daskmeans.points.tasks.MAX_TASK_COUNT", 4)
    assert KMeans(**PARAMETERS).fit(store_path).inertia_ == fit_undisturbed().inertia_
    assert max(sum(key_split(key) == "daskmeans-lloyd" for key in keys) for keys in submitted_graphs) == 3


@pytest.mark.usefixtures("client")
def test_tasks_have_readable_names(store_path, submitted_graphs):
    KMeans(**PARAMETERS).fit(store_path)
    names = {key_split(key) for keys in submitted_graphs for key in keys}
    assert names == {
        f"daskmeans-{name}" for name in ("source", "read", "centers", "sample", "seeding", "lloyd", "merge", "labels")
    }


@pytest.mark.usefixtures("client", "residency")
def test_client_receives_one_table_per_lloyd_pass(store_path, rows, monkeypatch):
    results, compute = [], ClusterExecutor.compute

    def record_results(executor, graph, keys, receive, *arguments):
        compute(executor, graph, keys, lambda key, value: (results.append(value), receive(key, value)), *arguments)

    monkeypatch.setattr(ClusterExecutor, "compute", record_results)
    model = KMeans(**PARAMETERS, init=rows[:6]).fit(store_path)
    tables = [each for each in results if getattr(each, "statistics", None) or isinstance(each, Statistics)]
    assert len(tables) == model.n_passes_
    assert max(len(pickle.dumps(table)) for table in tables) < 1024 + 16 * model.cluster_centers_.size
    assert sum(len(pickle.dumps(result)) for result in results) < 2 * len(rows) * model.n_passes_  # with the labels


@pytest.mark.usefixtures("client", "residency")
def test_two_blocks_go_to_two_workers(rows, tmp_path, faults):
    zarr.create_array(tmp_path / "x.zarr", data=rows[: 2 * CHUNK_ROWS], chunks=(CHUNK_ROWS, FEATURE_COUNT))
    KMeans(2, init=rows[:2], algorithm="lloyd", max_iter=1).fit(open_faulty_array(tmp_path / "x.zarr", faults))
    assert len({process_id for _, process_id in faults.list_reads()[:2]}) == 2
