"""Results are bit-identical to an undisturbed fit on threads, whatever happens to the workers."""

import os
import signal

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

from daskmeans import KMeans, write_array
from daskmeans.algorithms.auto.regions import rounds
from tests.support.faults import assert_identical, wait_until
from tests.support.workload import CHUNK_COUNT, CHUNK_ROWS, CLUSTER_OPTIONS, PARAMETERS


def kill_workers(client, count):
    """Kill `count` workers without notice, and wait until the scheduler has removed them."""
    client.wait_for_workers(count, timeout=60)
    workers = dict(list(client.run(os.getpid).items())[:count])
    for process_id in workers.values():
        os.kill(process_id, signal.SIGKILL)
    wait_until(lambda: not workers.keys() & client.nthreads().keys())


@pytest.mark.parametrize(
    ("parameters", "stages"),
    [
        ({"standardize": True}, {"variance", "sample", "seeding", "lloyd"}),
        ({"algorithm": "auto", "n_clusters": 3}, {"take", "sample", "lloyd"}),
        ({"algorithm": "auto", "n_clusters": 40}, {"read"}),
        ({"init": np.arange(36.0).reshape(6, 6) ** 2, "max_iter": 1}, {"relocate"}),
    ],
)
@pytest.mark.usefixtures("streamed")
def test_worker_killed_during_each_stage(
    client, faulty_array, faults, before_pass, fit_undisturbed, parameters, stages
):
    expected, remaining = fit_undisturbed(**parameters), set(stages)

    def inject_kill(name):
        assert not faults.count_pending()
        if name in remaining:
            remaining.remove(name)
            faults.inject("kill", "any" if name == "take" else 20)

    before_pass(inject_kill)
    assert_identical(KMeans(**PARAMETERS | parameters).fit(faulty_array), expected)
    assert not remaining


@pytest.mark.usefixtures("streamed")
def test_worker_killed_while_rows_are_sent_to_their_regions(client, faulty_array, faults, fit_undisturbed, monkeypatch):
    monkeypatch.setattr(rounds, "_MIN_CLUSTERS", 100)
    monkeypatch.setattr(rounds, "_REGION_CLUSTERS", 40)
    monkeypatch.setattr(rounds, "_ROUNDS", rounds._SHORT_ROUNDS)
    parameters, run_round = {"algorithm": "auto", "n_clusters": 100, "init": "k-means||"}, rounds._run_round
    expected, injected_rounds = fit_undisturbed(**parameters), []

    def kill_and_run(points, clusters, n_clusters, plan, seed):
        if not injected_rounds:
            injected_rounds.append(plan)
            faults.inject("kill", 20)
        return run_round(points, clusters, n_clusters, plan, seed)

    monkeypatch.setattr(rounds, "_run_round", kill_and_run)
    assert_identical(KMeans(**PARAMETERS | parameters).fit(faulty_array), expected)
    assert injected_rounds
    assert not faults.count_pending()


def test_lost_cached_blocks_are_read_again(client, faulty_array, faults, before_pass, fit_undisturbed):
    expected, names = fit_undisturbed(), []

    def disturb(name):
        names.append(name)
        if len(names) == 1:
            faults.inject("kill", 30)
        elif name == "lloyd" and names.count(name) == 2:
            kill_workers(client, 2)

    before_pass(disturb)
    model = KMeans(**PARAMETERS).fit(faulty_array)
    counts = faults.count_reads()
    assert_identical(model, expected)
    assert min(counts.values()) >= 2
    assert counts.total() < 4 * CHUNK_COUNT


@pytest.mark.usefixtures("streamed")
def test_all_workers_replaced_during_a_pass(client, faulty_array, faults, before_pass, fit_undisturbed):
    expected, names, addresses = fit_undisturbed(init="random"), [], set(client.nthreads())

    def disturb(name):
        names.append(name)
        if len(names) == 3:
            faults.inject("kill", count=2)

    before_pass(disturb)
    assert_identical(KMeans(**PARAMETERS, init="random").fit(faulty_array), expected)
    assert not addresses & client.nthreads().keys()


def test_four_worker_deaths_under_one_task(client, faulty_array, faults, fit_undisturbed, residency, caplog):
    expected = fit_undisturbed()
    faults.inject("kill", 20, count=4)
    assert_identical(KMeans(**PARAMETERS).fit(faulty_array), expected)
    assert not faults.count_pending()
    assert "Resubmitting" in caplog.text


def test_task_that_always_kills_its_worker_ends_the_fit(client, cluster, faulty_array, faults, monkeypatch):
    monkeypatch.setattr(cluster.scheduler, "allowed_failures", 0)
    monkeypatch.setattr("daskmeans.execution.cluster_executor.MAX_RESUBMISSIONS", 1)
    faults.inject("kill", 0, count=100)
    with pytest.raises(RuntimeError, match=r"daskmeans-\w+.* lost its worker in each of 2 submissions.*memory"):
        KMeans(**PARAMETERS).fit(faulty_array)


@pytest.mark.parametrize("name", ["labels.zarr", "labels.npy"])
def test_writing_labels_survives_killed_workers(
    client, cluster, faulty_array, faults, fit_undisturbed, monkeypatch, tmp_path, name
):
    expected, model = fit_undisturbed(), KMeans(**PARAMETERS).fit(faulty_array)
    monkeypatch.setattr(cluster.scheduler, "allowed_failures", 0)  # One death then fails a task, as four do by default.
    faults.inject("kill", 20)
    write_array(model.predict(faulty_array), tmp_path / name)
    assert not faults.count_pending()
    written = zarr.load(tmp_path / name) if name.endswith(".zarr") else np.load(tmp_path / name)
    np.testing.assert_array_equal(written, expected.labels_)


def test_adaptive_cluster_scales_from_zero(faulty_array, faults, fit_undisturbed):
    expected = fit_undisturbed()
    with LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=600)
        huge_chunks = zarr.create_array({}, shape=(2**26, 8), chunks=(2**25, 8), dtype="f4")
        with pytest.raises(MemoryError, match=r"limit is 1\.00 GiB"):
            KMeans(2).fit(huge_chunks)
        model = KMeans(**PARAMETERS).fit(faulty_array)
        assert faults.count_reads().total() == CHUNK_COUNT
        assert_identical(model, expected)


def test_workers_added_and_retired(client, cluster, faulty_array, before_pass, fit_undisturbed, residency):
    expected, names, addresses = fit_undisturbed(), [], list(client.nthreads())

    def disturb(name):
        names.append(name)
        if len(names) == 2:
            cluster.scale(3)
            client.wait_for_workers(3, timeout=60)
        elif name == "lloyd" and names.count(name) == 2:
            worker_name = cluster.scheduler.workers[addresses[0]].name
            client.retire_workers(addresses[:1], close_workers=False)
            cluster.sync(cluster.scale_down, [worker_name])

    before_pass(disturb)
    assert_identical(KMeans(**PARAMETERS).fit(faulty_array), expected)
    assert addresses[0] not in client.nthreads()


@pytest.mark.usefixtures("streamed")
def test_shuffle_restarts_after_losing_its_outputs(client, store_path, before_pass, fit_undisturbed):
    expected, names = fit_undisturbed(init="random", n_init=1), []
    X = da.from_zarr(store_path).rechunk((-1, 2)).rechunk((CHUNK_ROWS, -1), method="p2p")

    def disturb(name):
        names.append(name)
        if name == "lloyd" and names.count(name) == 2:
            kill_workers(client, 1)

    before_pass(disturb)
    assert_identical(KMeans(**PARAMETERS, init="random", n_init=1).fit(X), expected)
    assert names.count("lloyd") >= 2
