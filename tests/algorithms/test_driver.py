"""The rows that the default algorithm reads from a store, and what it finds where a tenth of them is misleading."""

import dask
import numpy as np
import pytest
import zarr

from daskmeans import KMeans
from daskmeans.algorithms.fitting import Settings, plan_fit
from daskmeans.estimators import resume
from daskmeans.io.opening import open_source
from daskmeans.points.factory import plan_blocks
from tests.support.faults import Faults, assert_identical, open_faulty_array
from tests.support.oracles import assert_consistent, compute_costs, make_blobs

BLOCK_COUNT, BLOCK_ROWS, FEATURE_COUNT = 20, 10_000, 4
SAMPLED_CLUSTERS, ROUND_CLUSTERS = 4, 24  # A tenth of the rows is a sufficient sample for the first number only.


@pytest.fixture(autouse=True)
def _treat_stores_as_large(monkeypatch):
    monkeypatch.setattr("daskmeans.io.arrays.chunking.BLOCK_BYTES", 1)
    monkeypatch.setattr("daskmeans.algorithms.sampling._MIN_BLOCK_SAMPLING_BYTES", 0)
    monkeypatch.setattr("daskmeans.points.memory_plan._SPILL_FRACTION", 0)


def make_rows(order, n_clusters):
    """Return rows of `n_clusters` clusters, and their true centers."""
    blob_count = n_clusters - (order == "distant")
    X, centers = make_blobs(BLOCK_COUNT * BLOCK_ROWS, FEATURE_COUNT, blob_count, spread=20)
    if order == "sorted":
        X = X[compute_costs(X, centers).argmin(axis=1).argsort(kind="stable")]
    elif order == "distant":
        X[-20:] = centers[0] + 500 + np.random.default_rng(0).normal(size=(20, FEATURE_COUNT))
        centers = np.vstack([centers, X[-20:].mean(axis=0)])
    return X, centers


@pytest.fixture
def store_rows(tmp_path):
    def store(X):
        zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(BLOCK_ROWS, FEATURE_COUNT), compressors=None)
        array = open_faulty_array(tmp_path / "x.zarr", faults := Faults(tmp_path / "faults"))
        assert len(open_source(array).row_chunks[0]) == BLOCK_COUNT
        return array, faults

    return store


@pytest.mark.parametrize(
    ("order", "n_clusters", "max_passes"),
    [
        ("mixed", SAMPLED_CLUSTERS, 1.1),
        ("sorted", SAMPLED_CLUSTERS, 2.1),
        ("distant", SAMPLED_CLUSTERS, 2.1),
        ("mixed", ROUND_CLUSTERS, 2.1),
        ("sorted", ROUND_CLUSTERS, 3.1),
        ("distant", ROUND_CLUSTERS, 5.6),
    ],
)
def test_reads_up_to_the_labels(store_rows, order, n_clusters, max_passes):
    X, centers = make_rows(order, n_clusters)
    array, faults = store_rows(X)
    model = KMeans(n_clusters, random_state=0).fit(array)
    assert_consistent(model, X)
    assert model.inertia_ <= 1.001 * compute_costs(X, centers).min(axis=1).sum()
    assert model.n_passes_ <= len(faults.list_reads()) / BLOCK_COUNT + 0.1 <= max_passes + 0.1
    plan = plan_fit(
        plan_blocks(open_source(array), n_clusters), Settings(n_clusters, "k-means||", "auto", 1, 300, 1e-4)
    )
    if order != "distant":
        assert model.n_passes_ == pytest.approx(plan.pass_count if order == "mixed" else plan.max_pass_count, abs=0.06)


@pytest.mark.parametrize(("order", "n_clusters"), [("distant", SAMPLED_CLUSTERS), ("sorted", ROUND_CLUSTERS)])
def test_result_is_the_same_when_cached_on_a_cluster_and_resumed(
    store_rows, order, n_clusters, tmp_path, monkeypatch, request
):
    X, path = store_rows(make_rows(order, n_clusters)[0])[0], tmp_path / "checkpoint.npz"
    expected, states, write_archive = KMeans(n_clusters, random_state=0).fit(X), [], resume.write_archive
    model = KMeans(n_clusters, random_state=0, checkpoint=path)

    def write_and_record(*arguments, **options):
        write_archive(*arguments, **options)
        states.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(resume, "write_archive", write_and_record)
        assert_identical(model.fit(X), expected)
    assert len(states) >= 5
    for state in [*states[1:4], *states[4::4], states[-1]]:
        path.write_bytes(state)
        assert_identical(model.fit(X), expected)
    request.getfixturevalue("client")
    assert_identical(KMeans(n_clusters, random_state=0).fit(X), expected)
    monkeypatch.setattr("daskmeans.points.memory_plan._SPILL_FRACTION", 0.6)
    assert_identical(KMeans(n_clusters, random_state=0).fit(X), expected)


def test_search_on_a_tenth_is_not_resumed_for_other_rows(store_rows, tmp_path, monkeypatch):
    X, path = make_rows("mixed", SAMPLED_CLUSTERS)[0], tmp_path / "checkpoint.npz"
    array, model = store_rows(X)[0], KMeans(SAMPLED_CLUSTERS, random_state=0, checkpoint=path)
    with monkeypatch.context() as patch:
        patch.delattr("daskmeans.algorithms.auto.driver._Run.verify_centers")
        with pytest.raises(AttributeError):
            model.fit(array)
    content = path.read_bytes()
    assert "fit/run/centers" in np.load(path)
    zarr.open_array(tmp_path / "x.zarr", mode="r+")[5::BLOCK_ROWS] = 0
    with pytest.raises(ValueError, match="from other data"):
        model.fit(array)
    assert path.read_bytes() == content


def test_rounds_in_memory_count_as_updates(monkeypatch):
    monkeypatch.setattr("daskmeans.algorithms.auto.schedule.MAX_GATHERED_BYTES", 0)
    X, centers = make_rows("sorted", ROUND_CLUSTERS)
    model = KMeans(ROUND_CLUSTERS, max_iter=1, tol=1e-4, random_state=0).fit(X)
    assert model.inertia_ <= 1.001 * compute_costs(X, centers).min(axis=1).sum()
    assert (model.n_iter_, sum(step["stage"] == "lloyd" for step in model.history_)) == (1, 1)
    assert 2 < model.n_passes_ < 2.3


def test_tol_below_its_default_is_met(store_rows):
    model = KMeans(SAMPLED_CLUSTERS, tol=1e-7, random_state=0).fit(store_rows(make_rows("mixed", 2)[0])[0])
    assert model.history_[-1]["gain"] <= 1e-7 * model.inertia_


@pytest.mark.parametrize("row_count", [3000, 100_000])
def test_max_iter_bounds_the_updates_of_given_centers(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 3))
    model, labels = KMeans(5, init=X[:5], max_iter=1).fit(X), compute_costs(X, X[:5]).argmin(axis=1)
    np.testing.assert_allclose(model.cluster_centers_, [X[labels == label].mean(axis=0) for label in range(5)])
    assert model.n_iter_ == 1


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_memory_limit_that_is_named_gives_the_same_result(store_rows, is_in_memory):
    X = make_rows("mixed", SAMPLED_CLUSTERS)[0]
    array, faults = store_rows(X)
    X, model = X if is_in_memory else array, KMeans(SAMPLED_CLUSTERS, random_state=0)
    with dask.config.set({"daskmeans.memory-limit": "1MiB"}), pytest.raises(MemoryError) as caught:
        model.fit(X)
    assert not faults.list_reads()
    with dask.config.set({"daskmeans.memory-limit": str(caught.value).split("limit to ")[1].split(",")[0]}):
        assert_identical(model.fit(X), KMeans(SAMPLED_CLUSTERS, random_state=0).fit(X))


@pytest.mark.parametrize("row_count", [4000, 20_000])  # The search by regions keeps all rows, or thins them.
def test_search_by_regions_is_scheduled_at_large_k(row_count, monkeypatch):
    monkeypatch.setattr("daskmeans.algorithms.auto.regions.rounds._MIN_CLUSTERS", ROUND_CLUSTERS)
    monkeypatch.setattr("daskmeans.algorithms.auto.schedule._MIN_COSTLY_REGION_PASS_SECONDS", 0)
    X, centers = make_blobs(row_count, FEATURE_COUNT, ROUND_CLUSTERS, spread=20)
    array = zarr.create_array({}, data=X, chunks=(row_count // 4, FEATURE_COUNT))
    blocks, model = plan_blocks(open_source(array), ROUND_CLUSTERS), KMeans(ROUND_CLUSTERS, random_state=0).fit(array)
    assert blocks.block_count == 4
    assert_consistent(model, X)
    assert model.inertia_ <= compute_costs(X, centers).min(axis=1).sum()
    plan = plan_fit(blocks, Settings(ROUND_CLUSTERS, "k-means||", "auto", 1, 300, 1e-4))
    assert model.n_passes_ == pytest.approx(plan.pass_count, abs=0.3)
