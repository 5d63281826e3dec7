"""The parts of the search, against brute force."""

import itertools

import numpy as np
import pytest
from sklearn import datasets

from daskmeans import KMeans
from daskmeans.algorithms import minibatch
from daskmeans.algorithms.auto.outliers import move_centers_to_outliers
from daskmeans.algorithms.auto.packed import search_packed_rows
from daskmeans.algorithms.auto.splitting import propose_merges
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Euclidean
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import RowSet
from tests.support.oracles import compute_costs, make_blobs


def search_rows(X, weights, n_clusters, deviations=None):
    centers = Centers(X[:n_clusters].copy(), Euclidean(deviations))
    return search_packed_rows(RowSet(np.arange(len(X)), X, weights), centers, 0.01, seed=0)


@pytest.mark.parametrize("seed", range(6))
def test_packed_search_finds_the_optimum_of_a_few_weighted_rows(seed):
    rng = np.random.default_rng(seed)
    rows, weights, deviations = rng.normal(size=(9, seed + 1)), rng.lognormal(size=9), rng.lognormal(size=seed + 1)
    members = np.array(list(itertools.product(range(3), repeat=9)))[:, None] == np.arange(3)[:, None]
    totals = np.maximum(members @ weights, 1e-300)
    explained = (np.square(members * weights @ rows).sum(axis=2) / totals).sum(axis=1)
    optimum = weights @ np.square(rows).sum(axis=1) - explained.max()
    centers, inertias = search_rows(rows * deviations + 1000, weights, 3, deviations)
    assert inertias[-1] == pytest.approx(optimum)
    assert weights @ compute_costs(rows, (centers.values - 1000) / deviations).min(axis=1) == pytest.approx(optimum)


@pytest.mark.parametrize("magnitude", [1e-120, 1, 1e120])
def test_packed_search_repairs_centers_that_start_in_one_cluster(magnitude):
    X, true_centers = make_blobs(3001, 3, 40, spread=40)
    X = X[compute_costs(X, true_centers).argmin(axis=1).argsort()]
    centers, inertias = search_rows(X * magnitude, np.ones(len(X)), 40)
    inertia = compute_costs(X, centers.values / magnitude).min(axis=1).sum()
    assert inertia <= compute_costs(X, true_centers).min(axis=1).sum()
    assert inertias[-1] / magnitude**2 == pytest.approx(inertia, rel=1e-4)


def test_clusters_below_the_resolution_of_float32_are_searched_in_float64():
    X, true_centers = make_blobs(2000, 2, 10, spread=20)
    offsets = 1e10 * (compute_costs(X, true_centers).argmin(axis=1) % 2)[:, None]
    assert KMeans(10, random_state=0).fit(X + offsets).inertia_ <= compute_costs(X, true_centers).min(axis=1).sum()


@pytest.mark.parametrize(("load", "n_clusters"), [(datasets.load_wine, 7), (datasets.load_breast_cancer, 12)])
def test_seeds_agree_on_real_tables(load, n_clusters):
    X = load().data
    inertias = [KMeans(n_clusters, random_state=seed).fit(X).inertia_ for seed in range(10)]
    assert max(inertias) <= 1.002 * min(inertias)


@pytest.mark.parametrize("n_clusters", [30, 700])
def test_merges_have_the_lowest_ward_cost(n_clusters):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(n_clusters, 3)), rng.uniform(1, 1.5, n_clusters)
    weights[::7] = 0
    merges = propose_merges(Centers(values, Euclidean()), weights)
    costs = compute_costs(values, values) * weights[:, None] * weights / np.maximum(weights[:, None] + weights, 1)
    costs[:, weights == 0] = costs[np.diag_indices(n_clusters)] = np.inf
    np.testing.assert_allclose(merges.costs, costs.min(axis=1))
    np.testing.assert_allclose(merges.costs, costs[np.arange(n_clusters), merges.partners])


def test_annealing_on_held_batches_equals_that_on_drawn_ones(monkeypatch):
    X = make_blobs(12_000, 24, 30, spread=1)[0]
    points = MemoryPoints.from_rows(X, np.random.default_rng(0).uniform(size=len(X)), Euclidean(), 30)
    start = Centers(X[:30], Euclidean())
    centers, held = minibatch.anneal_centers(points, start, 1100, 25)
    monkeypatch.setattr(minibatch, "_MAX_HELD_BYTES", 0)
    expected, _ = minibatch.anneal_centers(points, start, 1100, 25)
    assert held.plan.block_count == 10
    np.testing.assert_array_equal(centers.values, expected.values)
    assert held.compute_statistics(centers).inertia == pytest.approx(points.compute_statistics(centers).inertia)


def test_redundant_centers_move_to_distant_rows_of_positive_weight():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(30_000, 8)), np.ones(30_000)
    X[::3000] += 300 * rng.normal(size=(10, 8))
    weights[0] = 0
    points = MemoryPoints.from_rows(X, weights, Euclidean(), 200)
    assert len(points.list_segments()) > 1
    centers = move_centers_to_outliers(points, Centers(X[1:13] / 10, Euclidean()), seed=0)
    costs = compute_costs(X[::3000], centers.values).min(axis=1)
    assert costs[1:].max() < 1e-12 < 1e4 < costs[0]
