"""The private behavior of Dask that daskmeans relies on. A failure here means that a Dask release has changed it."""

import contextvars
import operator
import os

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, Event, LocalCluster, get_worker, wait

from daskmeans.execution import dask_internals
from daskmeans.execution.graphs import group_by_annotations
from tests.support.faults import wait_until

IN_PROCESS_OPTIONS = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def wait_for_event(name, *_):
    return Event(name).wait(60)


@pytest.mark.parametrize("is_data_producer", [False, True])
def test_scheduler_queues_only_data_producers(client, cluster, is_data_producer):
    name = f"queued-{is_data_producer}"
    graph = {f"input-{index}": DataNode(f"input-{index}", index) for index in range(5)}
    references, keys = list(map(TaskRef, graph)), [(name, index) for index in range(12)]
    for key in keys:
        task = dask_internals.build_task(key, int, name, *references, is_data_producer=is_data_producer)
        graph[key] = dask_internals.replace_function(task, wait_for_event)
    futures, tasks = client.get(group_by_annotations(graph), keys, sync=False), cluster.scheduler.tasks
    try:
        wait_until(lambda: all(key in tasks and tasks[key].state in ("queued", "processing") for key in keys))
        assert any(tasks[key].state == "queued" for key in keys) == is_data_producer
    finally:
        Event(name).set()
    assert all(client.gather(futures))


def test_tuples_and_literals_become_nodes_and_futures_stay_dependencies(client):
    future = client.submit(int, 3)
    nodes = dask_internals.convert_to_nodes({"one": 1, future.key: future, "sum": (operator.add, "one", future.key)})
    assert {key: type(node) for key, node in nodes.items()} == {"one": DataNode, "sum": Task}
    assert nodes["sum"]({"one": 1, future.key: 3}) == 4


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_shuffle_has_one_barrier(is_on_disk):
    with dask.config.set({"distributed.p2p.storage.disk": is_on_disk}):
        array = da.ones((8, 2), chunks=(8, 1)).rechunk((2, 2), method="p2p")
    [barrier] = filter(dask_internals.is_shuffle_barrier, dask_internals.convert_to_nodes(array.dask).values())
    assert dask_internals.is_shuffle_rereadable(barrier) == is_on_disk


def test_thread_pool_copies_the_context():
    variable = contextvars.ContextVar("variable")
    with variable.set(3), dask_internals.create_thread_pool(1) as pool:
        assert pool.submit(variable.get).result() == 3


def test_persisted_arrays_are_recognized(client):
    lazy = da.ones((8, 2), chunks=(4, 2))
    assert not dask_internals.is_persisted(lazy, 2)
    for persisted in lazy.persist(), lazy.persist(scheduler="sync"):
        assert dask_internals.is_persisted(persisted.rechunk((2, 2)), 4)
        assert not dask_internals.is_persisted(persisted + 1, 2)
        assert not dask_internals.is_persisted(persisted, 1)


def test_split_chunks_are_views():
    persisted = da.ones((64, 2), chunks=-1).persist(scheduler="sync")
    [chunk], pieces = persisted.dask.values(), dask_internals.rechunk_without_copies(persisted, (8, 2))
    assert np.shares_memory(dask.get(dict(pieces.dask), (pieces.name, 3, 0)), chunk)


def test_blocks_are_paired_with_their_declared_shapes():
    array = da.zeros((5, 1), chunks=((3, 2), 1))
    result = dask_internals.map_blocks_with_shapes(lambda block, shape: block + shape[0], array)
    assert result.compute(scheduler="sync").ravel().tolist() == [3, 3, 3, 2, 2]


def test_system_memory_limit():
    assert 0 < dask_internals.get_system_memory_limit() <= psutil.virtual_memory().total


def test_worker_memory_counts_held_results_until_their_release(client):
    future = client.submit(np.ones, 10**6)
    wait(future)
    workers = dask_internals.list_worker_memory(client)
    assert [worker[:2] for worker in workers] == [(2**30, 1)] * 2
    assert sum(worker.held_bytes for worker in workers) >= 8 * 10**6
    assert dask_internals.is_any_key_held(client, [future.key])
    future.release()
    wait_until(lambda: not dask_internals.is_any_key_held(client, [future.key]))


def test_completion_queue_has_a_timeout_per_batch(client):
    blocked, finished = client.submit(wait_for_event, "completion"), client.scatter([1, 2, 3])
    completed = dask_internals.CompletionQueue(client, [blocked])
    assert completed.get_batch(2, timeout=0.01) == []
    assert dask_internals.has_pending_futures(client)
    Event("completion").set()
    completed.add_futures(finished)
    batches = []
    while sum(map(len, batches)) < 4:
        batches.append(completed.get_batch(2, timeout=60))
    assert {len(batch) for batch in batches} <= {1, 2}
    assert {future for batch in batches for future in batch} == {blocked, *finished}
    wait_until(lambda: not dask_internals.has_pending_futures(client))


def fail_once(path):
    if not path.exists():
        path.touch()
        raise ValueError("first attempt")
    return os.fspath(path)


def test_failed_dependency_is_retried(client, tmp_path):
    failed = client.submit(fail_once, tmp_path / "marker")
    dependent = client.submit(str.upper, failed)
    wait(dependent)
    assert (failed.key, -3) in dask_internals.retry_failed_tasks(client, [dependent.key], 1)
    wait_until(lambda: dependent.status == "finished")
    assert dependent.result().endswith("MARKER")


def wait_for_cancellation():
    Event("started").set()
    wait_until(lambda: dask_internals.is_current_task_cancelled(get_worker()))
    Event("cancelled").set()


def test_running_task_sees_its_cancellation(client):
    future = client.submit(wait_for_cancellation)
    assert Event("started").wait(60)
    assert not Event("cancelled").is_set()
    future.release()
    assert Event("cancelled").wait(60)


def test_lost_workers_and_closed_client():
    with LocalCluster(n_workers=1, **IN_PROCESS_OPTIONS) as cluster:
        with Client(cluster) as client:
            assert not dask_internals.has_lost_local_workers(client)
            cluster.sync(cluster.workers[0].close)
            assert dask_internals.has_lost_local_workers(client)
            cluster.adapt(minimum=0, maximum=0)
            assert not dask_internals.has_lost_local_workers(client)
        with pytest.raises(dask_internals.get_disconnection_errors()):
            client.submit(int)
