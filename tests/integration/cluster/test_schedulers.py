"""Every scheduler and every form of input gives the result of threads."""

from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

from daskmeans import KMeans
from daskmeans.io.opening import open_source
from tests.support.faults import assert_identical
from tests.support.workload import CHUNK_ROWS, PARAMETERS

ALGORITHMS = ["lloyd", "auto"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", ["path", "dask", "persisted", "derived"])
@pytest.mark.usefixtures("client", "residency")
def test_cluster_matches_threads(store_path, rows, fit_undisturbed, kind, algorithm):
    lazy = da.from_zarr(store_path)
    X = {
        "path": lambda: store_path,
        "dask": lambda: lazy,
        "persisted": lambda: da.from_array(rows, (CHUNK_ROWS, -1)).persist(),
        "derived": lambda: lazy.rechunk((CHUNK_ROWS, 2)) + 0 * lazy[0, 0],
    }[kind]()
    parameters = {"algorithm": algorithm, "init": "random", "n_init": 1, "max_iter": 2}
    assert_identical(KMeans(**PARAMETERS | parameters).fit(X), fit_undisturbed(**parameters))


@pytest.mark.parametrize("kind", ["numpy", "shipped", "dask", "scalar"])
@pytest.mark.usefixtures("client", "residency")
def test_weights_with_a_remote_source(store_path, rows, fit_undisturbed, monkeypatch, kind):
    weights = np.full(len(rows), 2.5) if kind == "scalar" else np.abs(rows[:, 0])
    expected = fit_undisturbed(weights, init="k-means++")
    if kind == "shipped":
        monkeypatch.setattr("daskmeans.points.workers._MAX_SHARED_WEIGHT_BYTES", 0)
    weights = {"dask": da.from_array(weights, 5000), "scalar": 2.5}.get(kind, weights)
    assert_identical(KMeans(**PARAMETERS, init="k-means++").fit(store_path, sample_weight=weights), expected)


@pytest.mark.usefixtures("client")
def test_rows_in_memory_with_lazy_weights(rows):
    weights, model = np.abs(rows[:, 0]), KMeans(**PARAMETERS)
    expected = KMeans(**PARAMETERS).fit(rows, sample_weight=weights)
    assert_identical(model.fit(rows, sample_weight=da.from_array(weights, 5000)), expected)


@pytest.mark.usefixtures("client", "residency")
def test_sparse_blocks_on_a_cluster(rows):
    X = da.from_array(rows * (rows > 1), (8000, -1)).map_blocks(scipy.sparse.csr_array)
    with dask.config.set(scheduler="threads"):
        expected = KMeans(**PARAMETERS).fit(X)
    assert_identical(KMeans(**PARAMETERS).fit(X), expected)


@pytest.mark.parametrize("scheduler", ["sync", "custom", "executor"])
@pytest.mark.parametrize("open_input", [str, da.from_zarr])
@pytest.mark.usefixtures("residency")
def test_configured_scheduler(store_path, fit_undisturbed, scheduler, open_input):
    expected, calls = fit_undisturbed(), []

    def get(graph, keys):
        calls.append(keys)
        return dask.get(graph, keys)

    with (
        ThreadPoolExecutor(3) as pool,
        dask.config.set(scheduler={"custom": get, "executor": pool}.get(scheduler, "sync")),
    ):
        model = KMeans(**PARAMETERS).fit(open_input(store_path))
        assert calls or scheduler != "custom"
        assert_identical(model, expected)


@pytest.mark.usefixtures("residency")
def test_process_scheduler(store_path, rows, fit_undisturbed):
    parameters = {"init": rows[:6], "max_iter": 1}
    with dask.config.set(scheduler="processes", num_workers=1):
        model = KMeans(**PARAMETERS | parameters).fit(store_path)
    assert_identical(model, fit_undisturbed(**parameters))


def test_fits_inside_the_tasks_of_every_worker(client, store_path, fit_undisturbed):
    source = open_source(store_path)  # The workers would plan other blocks than this module's fixture.
    futures = [client.submit(KMeans(**PARAMETERS).fit, source, workers=each, pure=False) for each in client.nthreads()]
    for model in client.gather(futures):
        model.labels_ = model.predict(store_path)
        assert_identical(model, fit_undisturbed())


@pytest.mark.parametrize("open_input", [str, da.from_zarr])
@pytest.mark.usefixtures("client", "residency")
def test_concurrent_fits_do_not_interfere(store_path, fit_undisturbed, open_input):
    seeds = [0, 0, 1]
    expected, X = [fit_undisturbed(random_state=seed, init="k-means++") for seed in seeds], open_input(store_path)
    with ThreadPoolExecutor(len(seeds)) as pool:
        models = pool.map(lambda seed: KMeans(**PARAMETERS | {"random_state": seed}, init="k-means++").fit(X), seeds)
    for model, each in zip(models, expected, strict=True):
        assert_identical(model, each)
