"""The memory plan, and what a fit leaves on the cluster."""

import gc
import threading
import tracemalloc
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from distributed import wait

from daskmeans import KMeans
from daskmeans.io.opening import open_source
from daskmeans.points import memory_plan
from daskmeans.points.blocks import BlockLoader
from daskmeans.points.memory_plan import MEMORY_LIMIT_KEY, plan_memory
from tests.support.faults import assert_identical, open_faulty_array, wait_until
from tests.support.workload import CHUNK_COUNT, CHUNK_ROWS, PARAMETERS

MIB = 2**20


@pytest.fixture
def default_blocks(monkeypatch):
    monkeypatch.undo()


def get_resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


def swap_peak_bytes():
    """Return the process's peak resident size since the previous call."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(line.split()[1])


@pytest.mark.parametrize("algorithm", ["lloyd", "auto"])
@pytest.mark.parametrize("n_clusters", [6, 40])
@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_data_that_fit_are_read_once(request, faulty_array, faults, scheduler, algorithm, n_clusters):
    if scheduler == "cluster":
        request.getfixturevalue("client")
    KMeans(**PARAMETERS | {"algorithm": algorithm, "n_clusters": n_clusters}).fit(faulty_array)
    assert faults.count_reads() == dict.fromkeys(range(CHUNK_COUNT), 1)


def test_configured_limit_bounds_the_cache(faulty_array, faults, fit_undisturbed):
    with dask.config.set({MEMORY_LIMIT_KEY: "2MiB"}):
        model = KMeans(**PARAMETERS).fit(faulty_array)
    assert faults.count_reads()[0] == model.n_passes_
    assert_identical(model, fit_undisturbed())


def test_memory_that_other_computations_hold_is_not_planned_for(client, store_path):
    source = open_source(store_path)
    assert plan_memory(source, 6, client).is_cached
    held = [client.submit(ReportedSize, 400 * MIB, workers=each, pure=False) for each in client.nthreads()]
    wait(held)
    assert not plan_memory(source, 6, client).is_cached


class ReportedSize(int):
    """A small object that Dask counts as its value in bytes."""


dask.sizeof.sizeof.register(ReportedSize)(int)


def test_cache_is_dropped_when_it_no_longer_fits(
    client, faulty_array, faults, before_pass, monkeypatch, fit_undisturbed
):
    expected, names, nthreads = fit_undisturbed(), [], client.nthreads

    def shrink_cluster(name):
        names.append(name)
        if len(names) == 3:
            monkeypatch.setattr(memory_plan, "_SPILL_FRACTION", 0)
            monkeypatch.setattr(client, "nthreads", lambda: dict([nthreads().popitem()]))

    before_pass(shrink_cluster)
    model = KMeans(**PARAMETERS).fit(faulty_array)
    assert faults.count_reads()[0] == 1 + len(names) - 3
    assert_identical(model, expected)


@pytest.mark.parametrize(
    ("shape", "chunk_rows", "n_clusters", "size"),
    [((2**26, 8), 2**25, 2, "largest block: 1.00 GiB"), ((2**20, 512), 64, 2**16, "centers: 256.00 MiB")],
)
@pytest.mark.usefixtures("client")
def test_job_that_cannot_fit_is_refused_before_any_read(tmp_path, faults, shape, chunk_rows, n_clusters, size):
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=(chunk_rows, shape[1]), dtype="f4")
    with pytest.raises(MemoryError, match=rf"needs [01]\.\d+ GiB to .*{size}.*limit is 1.00 GiB. Raise the limit to"):
        KMeans(n_clusters).fit(open_faulty_array(tmp_path / "x.zarr", faults))
    assert not faults.list_reads()


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("shape", "chunk_rows", "n_clusters"), [((2**22, 16), 2**21, 4), ((16_384, 384), 4096, 16_384)]
)
@pytest.mark.usefixtures("streamed")
def test_projection_covers_the_measured_peak(client, tmp_path, shape, chunk_rows, n_clusters):
    values = np.random.default_rng(0).random(shape, np.float32)
    array = zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(chunk_rows, shape[1]))
    KMeans(2, init=values[:2], algorithm="lloyd", max_iter=1).fit(
        da.from_array(values[:4096], 512)
    )  # loads the kernels
    plan, levels = plan_memory(open_source(array), n_clusters, client), client.run(get_resident_bytes)
    client.run(swap_peak_bytes)
    KMeans(n_clusters, init=values[:n_clusters], algorithm="lloyd", max_iter=1).fit(array)
    peaks = client.run(swap_peak_bytes)
    assert peaks.keys() == levels.keys()
    growth = max(peaks[address] - levels[address] for address in levels)
    # A worker that has not run a task yet grows by its imports too.
    assert (
        plan.required_bytes - memory_plan._MIN_WORKER_BYTES < growth < plan.peak_bytes - memory_plan._MIN_WORKER_BYTES
    )


def test_threads_are_lowered_to_fit(store_path, fit_undisturbed, monkeypatch):
    expected, source, loads = fit_undisturbed(), open_source(store_path), set()
    load_region = BlockLoader.load_region

    def record_thread(*arguments):
        loads.add(threading.current_thread().name.rpartition("_")[2])
        return load_region(*arguments)

    monkeypatch.setattr(BlockLoader, "load_region", record_thread)
    with dask.config.set({"num_workers": 1}):
        limit = int(plan_memory(source, 6).peak_bytes * 1.3)
    with dask.config.set({"num_workers": 64, MEMORY_LIMIT_KEY: limit}):
        assert plan_memory(source, 6).thread_count == 1
        model = KMeans(**PARAMETERS).fit(store_path)
    assert loads == {"0"}  # the first thread of each pass's pool
    assert_identical(model, expected)


@pytest.mark.parametrize("chunk_rows", [2**14, 2**18, 2**22])
@pytest.mark.usefixtures("default_blocks")
def test_persisted_array_on_threads_is_not_copied(chunk_rows):
    X = da.random.default_rng(0).random((2**21 + 2**18, 16), np.float32, chunks=(chunk_rows, -1)).persist()
    model = KMeans(2, init=np.eye(2, 16), algorithm="lloyd", max_iter=1).fit(X[:100])
    tracemalloc.start()
    try:
        model.fit(X)
        assert tracemalloc.get_traced_memory()[1] < X.nbytes / 4
    finally:
        tracemalloc.stop()


def test_failed_fit_releases_everything_while_its_traceback_lives(client, cluster, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("daskmeans.points.workers._MAX_SHARED_WEIGHT_BYTES", 0)
    values = rows.copy()
    values[30_000, 2] = np.nan
    array = zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(CHUNK_ROWS, -1))
    with pytest.raises(ValueError, match="NaN at row 30000") as caught:
        KMeans(**PARAMETERS).fit(array, sample_weight=np.ones(len(rows)))
    wait_until(lambda: not cluster.scheduler.tasks)
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))
    assert caught.tb is not None


@pytest.mark.parametrize("is_persisted", [False, True])
@pytest.mark.usefixtures("default_blocks")
def test_worker_memory_returns_to_its_level(client, is_persisted):
    X = da.random.default_rng(0).random((2**20, 12), chunks=(2**16, -1))
    X = X.persist() if is_persisted else X
    model = KMeans(4, algorithm="lloyd", max_iter=1, random_state=0).fit(X)
    key_count = X.npartitions * is_persisted
    wait_until(lambda: len(set().union(*client.run(lambda dask_worker: list(dask_worker.data)).values())) == key_count)
    level = sum(client.run(get_resident_bytes).values())
    for _ in range(2):
        model.fit(X)
    wait_until(lambda: sum(client.run(get_resident_bytes).values()) < level + X.nbytes / 2)
