"""The default algorithm on data that defeat a uniform sample or a plain local search."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.cluster

from daskmeans import KMeans
from daskmeans.algorithms.auto import driver, training
from daskmeans.algorithms.auto.budget import plan_budget
from daskmeans.io.opening import open_source
from tests.support.oracles import assert_consistent, compute_costs, make_blobs


def compute_inertia(X, centers):
    return compute_costs(X, centers).min(axis=1).sum()


@pytest.mark.parametrize("seed", range(3))
def test_rows_sorted_by_cluster(seed):
    X, centers = make_blobs(400_000, 6, 25, seed)
    X = X[compute_costs(X, centers).argmin(axis=1).argsort()]
    rows = da.from_array(X, chunks=(30_000, -1))
    assert len(open_source(rows).row_chunks[0]) > 1
    model = KMeans(25, random_state=seed).fit(rows)
    assert model.inertia_ <= 1.001 * compute_inertia(X, centers)
    assert model.n_passes_ < 3.1


@pytest.mark.parametrize("start", [625_000, 3_333_333])  # inside and outside the pilot's ranges
def test_twenty_distant_rows_among_ten_million(start):
    X = np.random.default_rng(0).standard_normal((10_000_000, 2), np.float32)
    X[::2] += 10
    X[start : start + 20] += 3000
    model = KMeans(3, random_state=0).fit(X)
    assert sorted(model.cluster_sizes_) == [20, 4_999_990, 4_999_990]
    assert model.inertia_ == pytest.approx(2e7, rel=2e-3)


@pytest.mark.parametrize("kind", ["heavy tails", "duplicates", "skewed weights"])
def test_no_worse_than_scikit_learn(kind):
    rng = np.random.default_rng(0)
    X, weights = make_blobs(200_000, 4, 12, spread=3)[0], None
    if kind == "heavy tails":
        X = rng.standard_t(1.5, X.shape)
    elif kind == "duplicates":
        X[rng.random(len(X)) < 0.995] = X[0]
    else:
        weights = rng.pareto(0.8, len(X))
    model = KMeans(12, random_state=0).fit(X, sample_weight=weights)
    expected = sklearn.cluster.KMeans(12, n_init=3, random_state=0).fit(X, sample_weight=weights)
    assert model.inertia_ <= 1.001 * expected.inertia_
    assert_consistent(model, X, weights)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_growth_finds_many_clusters_in_many_dimensions(is_sorted):
    X, centers = make_blobs(30_000, 256, 600, spread=1)
    X[:3] += 100  # a rare cluster, absent from most batches
    labels = ((centers**2).sum(axis=1) - 2 * X @ centers.T).argmin(axis=1)
    optimum = sum(((X[3:][labels[3:] == j] - X[3:][labels[3:] == j].mean(axis=0)) ** 2).sum() for j in range(600))
    X = X[labels.argsort()] if is_sorted else X
    assert plan_budget(open_source(X), 604, 1e-4).trial_passes == 0
    assert KMeans(604, random_state=0).fit(X).inertia_ <= 1.002 * optimum


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "kl"])
@pytest.mark.parametrize("row_count", [2000, 80_000])
def test_sparse_rows_and_metrics_recover_topics(metric, row_count):
    rng = np.random.default_rng(0)
    topics = rng.integers(6, size=row_count)
    X = rng.poisson(0.02 + 6 * (np.arange(30) // 5 == topics[:, None])).astype(np.float32)
    for rows in (X, sp.csr_array(X)):
        model = KMeans(6, metric=metric, random_state=0).fit(rows)
        assert len(set(zip(model.labels_, topics, strict=True))) == 6
        assert_consistent(model, X)


@pytest.mark.parametrize("row_count", [500, 100_000])
def test_given_centers_keep_their_order(row_count):
    X, centers = make_blobs(row_count, 5, 8)
    model = KMeans(8, init=centers + 1).fit(X)
    np.testing.assert_allclose(model.cluster_centers_, centers, atol=0.6)


def test_small_inputs_end_at_the_cluster_means():
    X = np.random.default_rng(0).random((3000, 2))
    model = KMeans(20, random_state=0).fit(X)
    np.testing.assert_allclose(model.cluster_centers_, [X[model.labels_ == j].mean(axis=0) for j in range(20)])


def test_tol_zero_ends_at_the_cluster_means_of_all_rows():
    X = make_blobs(100_000, 3, 5, spread=2)[0]
    model = KMeans(5, tol=0, random_state=0).fit(X)
    np.testing.assert_allclose(model.cluster_centers_, [X[model.labels_ == j].mean(axis=0) for j in range(5)])
    inertias = [step["inertia"] for step in model.history_ if step["stage"] == "lloyd"]
    assert inertias == sorted(inertias, reverse=True)


def test_search_repeats_when_the_sample_misses_costly_rows(monkeypatch):
    X, centers = make_blobs(200_000, 3, 4, spread=30)
    blind_points = []

    def open_blind_set(points, *arguments):
        """Hide one cluster from the first sample."""
        if blind_points:
            return training.open_training_set(points, *arguments)
        visible = X[compute_costs(X, centers).argmin(axis=1) > 0]
        blind_points.append(type(points).from_rows(visible, None, points.metric, 4))
        return training.open_training_set(blind_points[0], *arguments)

    monkeypatch.setattr(driver, "open_training_set", open_blind_set)
    assert KMeans(4, random_state=0).fit(X).inertia_ <= 1.001 * compute_inertia(X, centers)


@pytest.mark.parametrize(("name", "n_clusters"), [("s1", 15), ("a3", 50), ("unbalance", 8), ("glass", 6)])
def test_public_data_match_ten_restarts(data_directory, name, n_clusters):
    X = np.load(data_directory / f"{name}.npz")["X"]
    expected = sklearn.cluster.KMeans(n_clusters, n_init=10, random_state=0).fit(X).inertia_
    assert np.median([KMeans(n_clusters, random_state=seed).fit(X).inertia_ for seed in range(5)]) <= 1.001 * expected


def test_wide_sparse_rows_are_searched_on_frequent_features():
    rng = np.random.default_rng(0)
    topics = rng.integers(12, size=6000)
    columns = np.hstack(
        [100 * topics[:, None] + rng.integers(100, size=(6000, 25)), rng.integers(20_000, size=(6000, 10))]
    )
    X = sp.csr_array((np.ones(columns.size), (np.repeat(np.arange(6000), 35), columns.ravel())), (6000, 20_000))
    for metric in ("euclidean", "cosine", "kl"):
        labels = KMeans(12, metric=metric, random_state=0).fit(X).labels_
        assert len(set(zip(labels, topics, strict=True))) == len(set(labels)) == 12


@pytest.mark.parametrize("has_structure_in_minor_features", [False, True])
def test_dominant_features_do_not_hide_structure(has_structure_in_minor_features):
    X, _ = make_blobs(5000, 40, 8, spread=3 * has_structure_in_minor_features)
    X[:, 0] = 1e4 * (np.arange(5000) % 2) if has_structure_in_minor_features else 1e3 * np.linspace(0, 16, 5000)
    expected = sklearn.cluster.KMeans(16, n_init=10, random_state=0).fit(X).inertia_
    assert KMeans(16, random_state=0).fit(X).inertia_ <= 1.001 * expected
