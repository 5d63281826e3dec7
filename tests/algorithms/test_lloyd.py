"""``algorithm="lloyd"`` against plain NumPy and scikit-learn, and the invariants on any chunk layout."""

import math
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.cluster
import zarr
from hypothesis import given
from hypothesis import strategies as st

from daskmeans import KMeans
from daskmeans.io.opening import open_source
from tests.support.oracles import assert_consistent, compute_costs, make_blobs, run_lloyd


@pytest.fixture(autouse=True)
def _keep_chunks_apart(monkeypatch):
    """Plan a block per chunk of rows. Chunks as small as these would be coalesced."""
    monkeypatch.setattr("daskmeans.io.arrays.chunking.BLOCK_BYTES", 1)
    monkeypatch.setattr("daskmeans.io.arrays.dask_graph._RECHUNK_FACTOR", math.inf)


def check_blocks(X, expected_count):
    assert math.prod(map(len, open_source(X, feature_axis=-1).row_chunks)) == expected_count
    return X


INPUTS = {
    "numpy": lambda X: X,
    "dask": lambda X: check_blocks(da.from_array(X, chunks=(333, 3)), 7),
    "csr": sp.csr_array,
    "zarr": lambda X: check_blocks(zarr.create_array({}, data=X, chunks=(500, 4)), 4),
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "kl"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_matches_numpy(kind, metric, is_weighted):
    X = np.abs(make_blobs(2000, 7, 5, spread=2)[0])
    weights = np.random.default_rng(1).exponential(size=len(X)) if is_weighted else None
    model = KMeans(9, init=X[:9], algorithm="lloyd", metric=metric, tol=0, max_iter=12)
    model.fit(INPUTS[kind](X), sample_weight=weights)
    centers, labels, inertia = run_lloyd(X, X[:9], 12, weights, metric)
    np.testing.assert_allclose(model.cluster_centers_, centers, rtol=1e-11)
    np.testing.assert_array_equal(model.labels_, labels)
    assert model.inertia_ == pytest.approx(inertia, rel=1e-11)
    assert model.score(INPUTS[kind](X), sample_weight=weights) == pytest.approx(-inertia, rel=1e-11)
    costs = compute_costs(X, centers, metric) ** (0.5 if metric == "euclidean" else 1)
    np.testing.assert_allclose(model.transform(INPUTS[kind](X)), costs, rtol=1e-9)
    np.testing.assert_allclose(model.assign(INPUTS[kind](X))[1], costs.min(axis=1), rtol=1e-9)


@pytest.mark.parametrize("shape", [(3000, 2, 40), (2000, 50, 64), (40_000, 5, 8)])
@pytest.mark.parametrize("has_empty_cluster", [False, True])
def test_matches_scikit_learn(shape, has_empty_cluster):
    X, init = make_blobs(*shape, spread=2)[0], make_blobs(*shape, spread=2)[0][: shape[2]].copy()
    init[0] += 1000 * has_empty_cluster
    expected = sklearn.cluster.KMeans(len(init), init=init, tol=0).fit(X)
    model = KMeans(len(init), init=init, algorithm="lloyd", tol=0).fit(X)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-10)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    assert model.n_iter_ == expected.n_iter_
    assert model.n_passes_ == model.n_iter_ + has_empty_cluster


def test_tol_bounds_the_gain_of_the_next_update():
    X = np.random.default_rng(0).random((5000, 2))
    model = KMeans(30, init=X[:30], algorithm="lloyd", tol=1e-3).fit(X)
    means = np.array([X[model.labels_ == label].mean(axis=0) for label in range(30)])
    gain = model.inertia_ - ((X - means[model.labels_]) ** 2).sum()
    assert 0 < gain <= 1e-3 * model.inertia_
    assert model.history_[-1]["gain"] == pytest.approx(gain)
    assert all(step["gain"] > 1e-3 * step["inertia"] for step in model.history_[:-1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=8).filter(lambda sizes: sum(sizes) >= 8),
    st.integers(1, 8),
    st.sampled_from(["k-means||", "k-means++", "random", "random-partition"]),
    st.sampled_from(["auto", "lloyd", "hartigan"]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_outputs_are_consistent_on_any_chunks(chunks, n_clusters, init, algorithm, standardize, seed):
    rng, row_count = np.random.default_rng(seed), sum(chunks)
    X = rng.normal(size=(row_count, 3))[rng.integers(rng.integers(1, row_count), size=row_count)]  # with duplicates
    weights = np.append(1, rng.integers(3, size=row_count - 1)).astype(float)
    original = X.copy()
    model = KMeans(n_clusters, init=init, algorithm=algorithm, standardize=standardize, n_init=2, random_state=seed)
    blocks = check_blocks(da.from_array(X, chunks=(tuple(chunks), (1, 2))), np.count_nonzero(chunks))
    model.fit(blocks, sample_weight=weights)
    assert_consistent(model, X, weights)
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    np.testing.assert_array_equal(X, original)


@pytest.mark.parametrize("algorithm", ["auto", "lloyd"])
@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random", "random-partition"])
def test_chunking_only_changes_rounding(algorithm, init):
    X = make_blobs(600_000, 8, 12, spread=2)[0]
    tiles = da.from_array(X.reshape(600, 1000, 8), chunks=(600, 300, 8))
    inputs = X, check_blocks(da.from_array(X, chunks=(170_001, -1)), 4), check_blocks(tiles, 4)
    parameters = {"init": init, "algorithm": algorithm, "n_init": 1, "max_iter": 3, "feature_axis": -1}
    first, *others = (KMeans(6, random_state=0, **parameters).fit(each) for each in inputs)
    for other in others:
        np.testing.assert_allclose(other.cluster_centers_, first.cluster_centers_, atol=1e-9)
        np.testing.assert_array_equal(np.ravel(other.labels_), first.labels_)


@pytest.mark.parametrize("algorithm", ["auto", "lloyd"])
def test_results_are_identical_on_every_scheduler(algorithm, cluster, tmp_path):
    from distributed import Client

    X, path = make_blobs(700_000, 8, 10, spread=2)[0], tmp_path / "points.zarr"
    check_blocks(zarr.create_array(path, data=X, chunks=(100_000, 8), compressors=None), 7)

    def fit():
        model = KMeans(7, algorithm=algorithm, max_iter=4, random_state=0).fit(path)
        return model.cluster_centers_.tobytes(), model.inertia_, model.n_passes_, np.asarray(model.labels_).tobytes()

    expected = fit()
    with dask.config.set({"daskmeans.memory-limit": "120MB"}):
        assert fit() == expected
    with Client(cluster):
        assert fit() == expected


def test_integer_weights_equal_repeated_rows():
    X, counts = make_blobs(500, 3, 4)[0], np.random.default_rng(0).integers(4, size=500)
    weighted = KMeans(4, init=X[:4], algorithm="lloyd", tol=0, standardize=True).fit(X, sample_weight=counts)
    repeated = KMeans(4, init=X[:4], algorithm="lloyd", tol=0, standardize=True).fit(np.repeat(X, counts, axis=0))
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_)


@pytest.mark.parametrize("kind", INPUTS)
def test_standardize_equals_scaled_input(kind):
    X = make_blobs(2000, 4, 5)[0] * [1, 1e4, 1e-3, 0] + [0, 1e6, 0, 0.1]
    deviations = np.append(X.std(axis=0)[:3], 1)
    model = KMeans(5, init=X[:5], algorithm="lloyd", tol=0, standardize=True).fit(INPUTS[kind](X))
    centers, labels, inertia = run_lloyd(X / deviations, X[:5] / deviations, 60)
    np.testing.assert_allclose(model.scale_, deviations)
    np.testing.assert_allclose(model.cluster_centers_, centers * deviations)
    np.testing.assert_array_equal(model.labels_, labels)
    assert model.inertia_ == pytest.approx(inertia)
    assert model.n_iter_ < 60


@pytest.mark.parametrize("dtype", ["f2", "u1", "i2", "f4"])
@pytest.mark.parametrize("algorithm", ["auto", "lloyd"])
def test_input_is_not_copied_whole(dtype, algorithm):
    X = np.resize(np.abs(make_blobs(10_007, 128, 4)[0]).astype(dtype), (2**20 if dtype != "f4" else 2**19, 128))
    model = KMeans(4, algorithm=algorithm, max_iter=2, random_state=0).fit(X[:50_000])
    tracemalloc.start()
    try:
        model.fit(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2
