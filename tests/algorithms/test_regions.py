"""The search in regions, at a small scale: its quality beside scikit-learn, and its independence of the scheduler."""

import dask
import dask.array as da
import numpy as np
import pytest
from scipy.cluster.hierarchy import linkage
from sklearn import cluster
from sklearn.preprocessing import normalize

from daskmeans import KMeans
from daskmeans.algorithms.auto.regions import improvement, rounds
from daskmeans.algorithms.auto.regions.partition import divide_clusters
from daskmeans.kernels.annealing import agglomerate_clusters
from tests.support.faults import assert_identical
from tests.support.oracles import assert_consistent, compute_costs


@pytest.fixture(autouse=True)
def region_counts(monkeypatch):
    """Search in small regions from 100 clusters, and record the number of regions of each round."""
    counts = []

    def divide_and_record(*arguments):
        regions = divide_clusters(*arguments)
        counts.append(len(regions))
        return regions

    monkeypatch.setattr(rounds, "_MIN_CLUSTERS", 100)
    monkeypatch.setattr(rounds, "_REGION_CLUSTERS", 60)
    monkeypatch.setattr(rounds, "divide_clusters", divide_and_record)
    return counts


def make_rows(sizes, feature_count, spread, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return spread * rng.normal(size=(len(sizes), feature_count))[labels] + rng.normal(size=(len(labels), feature_count))


CASES = {
    "overlapping": lambda: make_rows([200] * 30, 20, 1),
    "separated": lambda: make_rows([30] * 150, 33, 10),
    "rare clusters": lambda: make_rows([600] * 10 + [3] * 140, 48, 10),
    "separated in three features": lambda: make_rows([30] * 150, 3, 1000),
    "periodic": lambda: make_rows([30] * 150, 16, 10).reshape(150, 30, -1).swapaxes(0, 1).reshape(-1, 16),
    "two features": lambda: make_rows([6000], 2, 1),
    "offset": lambda: 1e9 + make_rows([200] * 30, 8, 2),
    "heavy tails": lambda: np.random.default_rng(0).standard_cauchy((5000, 6)),
    "duplicates": lambda: np.concatenate([np.zeros((5000, 10)), make_rows([1000], 10, 1)]),
}


@pytest.mark.parametrize("name", CASES)
def test_inertia_is_at_most_that_of_scikit_learn(name, region_counts):
    X = CASES[name]()
    model = KMeans(150, random_state=0).fit(X)
    assert max(region_counts) > 1
    assert_consistent(model, X)
    assert model.inertia_ <= 1.001 * cluster.KMeans(150, random_state=0).fit(X).inertia_


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_result_does_not_depend_on_the_unit(scale):
    X = CASES["separated"]()
    expected = KMeans(150, random_state=0).fit(X).inertia_
    assert KMeans(150, random_state=0).fit(scale * X).inertia_ / scale**2 == pytest.approx(expected, rel=1e-3)


def test_weights_and_omitted_rows():
    X, rng = CASES["overlapping"](), np.random.default_rng(1)
    weights, is_valid = rng.lognormal(0, 2, len(X)) * (rng.random(len(X)) < 0.9), rng.random(len(X)) < 0.8
    expected = cluster.KMeans(120, random_state=0).fit(X[is_valid], sample_weight=weights[is_valid])
    X[~is_valid, 3] = np.nan
    assert KMeans(120, nan_policy="omit", random_state=0).fit(X, sample_weight=weights).inertia_ <= expected.inertia_


def test_cosine_and_standardized_rows():
    X = CASES["overlapping"]() * np.geomspace(1, 5, 20)
    peer_centers = normalize(cluster.KMeans(120, random_state=0).fit(normalize(X)).cluster_centers_)
    expected = compute_costs(X, peer_centers, "cosine").min(axis=1).sum()
    assert KMeans(120, metric="cosine", random_state=0).fit(X).inertia_ <= expected
    expected = cluster.KMeans(120, random_state=0).fit(X / X.std(axis=0)).inertia_
    assert KMeans(120, standardize=True, random_state=0).fit(X).inertia_ <= expected


def test_thinning_keeps_distant_rows(monkeypatch):
    monkeypatch.setattr(rounds, "_MAX_ROWS_PER_CENTER", 32)
    X = make_rows([400] * 100, 8, 10)
    X[-3:] += 1e4 * np.eye(3, 8)
    model = KMeans(103, random_state=0).fit(X)
    assert model.cluster_sizes_[model.labels_[-3:]].tolist() == [1, 1, 1]
    assert model.inertia_ <= 1.001 * cluster.KMeans(103, random_state=0).fit(X).inertia_


def test_fewer_distinct_rows_than_clusters():
    with pytest.warns(Warning, match=r"distinct clusters \(40\)"):
        model = KMeans(100, random_state=0).fit(np.tile(make_rows([40], 5, 1), (20, 1)))
    assert model.inertia_ == pytest.approx(0, abs=1e-20)


def test_cluster_and_threads_agree(client, monkeypatch):
    monkeypatch.setattr("daskmeans.io.arrays.dask_graph.BLOCK_BYTES", 2**16)
    X = da.from_array(CASES["overlapping"](), chunks=(1000, -1))
    model = KMeans(120, random_state=0).fit(X)
    assert model.labels_.numblocks == (6,)
    with dask.config.set(scheduler="threads"):
        expected = KMeans(120, random_state=0).fit(X)
        expected.labels_ = expected.labels_.compute()
    assert_identical(model, expected)


def test_resume_after_a_round(tmp_path, monkeypatch, region_counts):
    X, path = CASES["overlapping"](), tmp_path / "checkpoint.npz"
    expected, round_count = KMeans(120, random_state=0).fit(X), len(region_counts)

    def interrupt_fourth_round(*arguments):
        if len(region_counts) == round_count + 4:
            raise KeyboardInterrupt
        return improvement.improve_region(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "improve_region", interrupt_fourth_round)
        with pytest.raises(KeyboardInterrupt):
            KMeans(120, random_state=0, checkpoint=path).fit(X)
    assert_identical(KMeans(120, random_state=0, checkpoint=path).fit(X), expected)
    assert len(region_counts) == 2 * round_count + 1


@pytest.mark.parametrize("count", [1, 2, 37, 300])
def test_merges_are_those_of_scipy(count):
    rng = np.random.default_rng(count)
    means, weights = rng.normal(size=(count, 8)).astype(np.float32), rng.integers(1, 4, count)
    pairs, costs = agglomerate_clusters(means, weights.astype(float))
    assert sorted(pairs[:, 0]) == list(range(1, count))
    heights = linkage(np.repeat(means, weights, axis=0), "ward")[:, 2] if weights.sum() > 1 else np.empty(0)
    np.testing.assert_allclose(np.sort(costs), heights[heights > 0] ** 2 / 2, rtol=1e-4)


def test_regions_are_a_balanced_partition():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 50, 3000)
    regions = divide_clusters(rng.normal(size=(3000, 12)), sizes, 13, rng)
    assert sorted(np.concatenate(regions)) == list(range(3000))
    np.testing.assert_allclose([sizes[region].sum() for region in regions], sizes.sum() / 13, rtol=0.02)
